"""The graph of layouts within an expression."""

from __future__ import annotations

import abc
import ast
from collections.abc import Sequence

from bridge._translate.pytorch import axes
from bridge._translate.pytorch.code import Refused
from bridge._translate.pytorch.cut import FIRST, FIXED, LAST, Node
from bridge._translate.pytorch.inference import Inference, Operator
from bridge._translate.pytorch.kinds import Array, Many, arrays_in, has, rank_of
from bridge._translate.pytorch.links import Links
from bridge._translate.pytorch.names import Function
from bridge._translate.pytorch.rules import Bound, Layout, bind, rule_for

Variables = dict[str, Node]

_ANY_LAYOUT = {"dtype", "device", "ndim", "is_cuda", "requires_grad"}
_PASSING = (reversed, list, tuple, zip, enumerate, sum, iter, next)


class Flows(Links, abc.ABC):
    """Attributes:
    held: The node of each expression's value.
    wanted: The node of what each expression flows into.
    operands: For an operator that works in either layout, the node of its operands.
    trailing: Operands that lack only the batch axis, with their operator's node.
    orders: The order of axes that each `permute` or `transpose` makes.
    """

    def __init__(self, inference: Inference) -> None:
        super().__init__(inference)
        self.held: dict[ast.AST, Node] = {}
        self.operands: dict[ast.AST, Node] = {}
        self.trailing: dict[ast.AST, Node] = {}
        self.orders: dict[ast.AST, list[int]] = {}
        self._variables: Variables = {}

    @abc.abstractmethod
    def _function(self, function: Function) -> None:
        """Link all that is in a function."""

    @abc.abstractmethod
    def _iterate(self, target: ast.expr, source: ast.expr) -> None:
        """Link a loop's variables with what it goes over."""

    def is_last(self, node: ast.AST) -> bool:
        """Whether this operator's operands have their channels last."""
        return self.graph.is_last(self.operands.get(node))

    def _want(self, node: ast.AST, target: Node) -> None:
        source = self.held[node] = self._flow(node)
        if isinstance(node, ast.Constant | ast.Lambda | ast.Slice):
            return
        inner = node.value if isinstance(node, ast.Starred) else node
        cost = self._cost(self.inference.values(inner), self.inference.facts.counts[inner])
        if cost:
            self.graph.link(source, target, FIXED if inner is not node else cost)
            self.wanted[node] = target

    def shape_of(self, node: ast.AST) -> ast.expr | None:
        """The `x` of `x.shape` or `x.size()`."""
        if isinstance(node, ast.Call) and not node.args and not node.keywords:
            node = node.func
        if isinstance(node, ast.Attribute) and node.attr in ("shape", "size"):
            return node.value if self.inference.is_array(node.value) else None
        return None

    def _rank(self, node: ast.AST) -> int | None:
        return rank_of(self.inference.values(node))

    def _flow(self, node: ast.AST) -> Node:
        inference = self.inference
        match node:
            case ast.Name():
                scope = self.program.scope_of(node)
                found = self._variables.get(node.id, (scope, node.id) if scope else FIRST)
                self.held[node] = found
                return found
            case ast.Lambda():
                self._function(node)
                return FIRST
            case ast.Starred():
                return self._flow(node.value)
            case ast.Call():
                return self._call(node)
            case ast.Attribute() if node.attr in _ANY_LAYOUT:
                self._flow(node.value)
                return FIRST
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                self._flow(node.left)
                return FIRST
            case ast.Subscript() if (found := self._subscript(node)) is not None:
                return found
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() if not isinstance(
                getattr(node, "op", None), ast.MatMult | ast.Not
            ):
                operands = [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
                return self._pointwise(node, operands)
            case ast.IfExp() | ast.BoolOp() | ast.List() | ast.Tuple() | ast.Dict():
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.expr):
                        self._want(child, FIRST if child is getattr(node, "test", 0) else node)
                return node
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                outer = dict(self._variables)
                for each in node.generators:
                    self._iterate(each.target, each.iter)
                    for test in each.ifs:
                        self._want(test, FIRST)
                self._want(node.value if isinstance(node, ast.DictComp) else node.elt, node)
                self._variables = outer
                return node
            case ast.Attribute() if node.attr == "values" and inference.operator(node.value):
                return self._flow(node.value)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self._want(child, FIRST)
        return FIRST

    def _subscript(self, node: ast.Subscript) -> Node | None:
        tensor, index = self.shape_of(node.value), node.slice
        if tensor is not None and (rank := self._rank(tensor)):
            is_tail = isinstance(index, ast.Slice) and not (index.upper or index.step)
            first = axes.literal(getattr(index, "lower", None) if is_tail else index)
            if type(first) is not int or (is_tail and first % rank < 2):
                return None
            self._want(tensor, self.operands.setdefault(node, node))
            return FIRST
        self._want(index, FIRST)
        if has(self.inference.values(node.value), Many):
            return self._flow(node.value)
        rank = self._rank(node.value)
        is_either = rank and axes.index_items(index, rank) is not None
        self._want(node.value, self.operands.setdefault(node, node) if is_either else FIRST)
        return node if is_either else FIRST

    def _pointwise(
        self, node: ast.AST, operands: Sequence[ast.expr], others: Sequence[ast.expr] = ()
    ) -> Node:
        values = {each: self.inference.values(each) for each in (*operands, *others)}
        tensors = {
            each: rank_of(held) if has(held, Array) else None
            for each, held in values.items()
            if has(held, Array) or not held
        }
        ranks = [rank for rank in tensors.values() if rank != 0]
        top = max(filter(None, ranks), default=0)
        lower = [each for each, rank in tensors.items() if rank == top - 1 and top > 2]
        for each, rank in tensors.items():
            is_scalar = values[each] and all(
                a.shape and max(a.shape) == 1 and a.rank == 1 for a in arrays_in(values[each])
            )
            fits = rank == top or each in lower or rank == 0 or (is_scalar and rank == 1)
            if len(ranks) > 1 and (not fits or (each in others and each in lower)):
                self.graph.link(node, FIRST)
        for each in operands:
            self._want(each, FIRST if each in lower else node)
            if each in lower:
                self.trailing[each] = node
        return node

    def _call(self, node: ast.Call) -> Node:
        inference, function = self.inference, node.func
        given = [*inference.arguments(node), *(keyword.value for keyword in node.keywords)]
        if (operator := inference.operator(node)) is not None:
            return self._operator(node, operator)
        callee = self.program.resolve(function)
        if callee in (isinstance, len) and node.args:
            self._flow(node.args[0])
            return FIRST
        if getattr(callee, "__module__", "") == "einops.einops" and len(node.args) > 1:
            return self._reorder(node, axes.sides(axes.literal(node.args[1])) is not None, given)
        if any(callee is each for each in _PASSING) and not any(map(inference.is_array, given)):
            for each in given:
                self._want(each, node)
            return node
        if isinstance(function, ast.Attribute) and has(inference.values(function.value), Many):
            container = self._flow(function.value)
            for each in given:
                self._want(each, container)
            return container
        self._want(function, FIRST)
        callees = inference.callees(node)
        for reached in callees:
            self._enter(node, reached)
        for each in given:
            self._want(each, ("given", each) if callees else FIRST)
        return node if callees else FIRST

    def _reorder(self, node: ast.Call, is_known: bool, given: list[ast.expr]) -> Node:
        """A transposition can take either layout, and give either."""
        is_known = is_known and self.inference.is_array(given[0])
        for i, each in enumerate(given):
            self._want(each, ("operand", node) if is_known and not i else FIRST)
        if is_known:
            self.operands[node] = ("operand", node)
        return node if is_known else FIRST

    def _operator(self, node: ast.Call, operator: Operator) -> Node:
        given = [*operator.args, *(keyword.value for keyword in node.keywords)]
        found, name = rule_for(operator.name), operator.name.partition(".")[2]
        try:
            bound = bind(found, operator.args, node.keywords) if found else {}
        except Refused:
            bound = {}
        operand = bound.get("input")
        result: Node = FIRST
        rank = self._rank(operand) if isinstance(operand, ast.expr) else None
        layout = found.layout if found and bound and not operator.name.startswith("nn.") else None
        target: Node = FIRST
        if name in ("to", "type_as", "type", "dim", "numel") or name.startswith("new_"):
            for each in given[name in ("to", "type_as", "type") :]:
                self._flow(each)
            if name in ("to", "type_as", "type"):
                return self._pointwise(node, given[:1])
            return FIRST
        if layout is Layout.POINTWISE:
            is_unary = sum(map(self.inference.is_array, given)) < 2 and name in (
                "dropout",
                "leaky_relu",
            )
            for each in given[1:] if is_unary else ():
                self._flow(each)
            return self._pointwise(node, given[:1] if is_unary else given)
        if layout is Layout.LAST:
            target = result = LAST
        elif rank is None or rank < 3:
            pass
        elif name in ("permute", "transpose"):
            order = _order(name, bound, rank)
            if order is not None:
                self.orders[node] = order
            return self._reorder(node, order is not None, given)
        elif name == "flatten":
            limits = [axes.literal(bound.get(key)) for key in ("start_dim", "end_dim")]
            if limits[0] == 2 and limits[1] in (None, -1, rank - 1):
                target = result = node
        elif name == "pad" and len(getattr(bound.get("pad"), "elts", ())) in (2, 4, 6):
            target = result = node
        elif name == "size" or layout in (Layout.ALONG, Layout.REDUCING):
            assert found is not None
            default = getattr(found.signature.parameters.get("dim"), "default", None)
            along = axes.as_axes(axes.literal(bound["dim"]) if "dim" in bound else default)
            along = [each % rank for each in along] if along else None
            is_kept = layout is Layout.ALONG or axes.literal(bound.get("keepdim")) is True
            if (
                along
                and (is_kept or name == "size" or 0 not in along)
                and (is_kept or "keepdim" not in bound or axes.literal(bound["keepdim"]) is False)
            ):
                target, result = node, node if is_kept or 1 not in along else FIRST
        self.operands[node] = target
        for each in given:
            self._want(each, target if each is operand else FIRST)
        return result


def _order(name: str, bound: Bound, rank: int) -> list[int] | None:
    if name == "permute":
        nodes = bound.get("order") or bound.get("dims")
        given = [*map(axes.literal, nodes if isinstance(nodes, tuple) else [nodes])]
        return axes.as_axes(given[0] if len(given) == 1 else given)
    pair = axes.as_axes([axes.literal(bound.get(key)) for key in ("dim0", "dim1")])
    if pair is None:
        return None
    order = list(range(rank))
    order[pair[0]], order[pair[1]] = order[pair[1]], order[pair[0]]
    return order
