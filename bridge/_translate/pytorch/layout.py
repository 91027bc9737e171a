"""Where the channels are last.

NNX's convolutions, norms and pools need them there, and most other code needs PyTorch's order.
Every expression, variable, parameter and result is a node, and is linked to what it flows into by
the cost of a `moveaxis` between them. A minimum cut then places the conversions.
"""

from __future__ import annotations

import ast
from typing import Any

from bridge._translate.pytorch import axes
from bridge._translate.pytorch.code import Refused
from bridge._translate.pytorch.cut import FIRST, FIXED, LAST, Node
from bridge._translate.pytorch.inference import Inference, Operator
from bridge._translate.pytorch.kinds import Array, Layer, Many, arrays_in, has, rank_of
from bridge._translate.pytorch.links import Links, parameters
from bridge._translate.pytorch.program import Function
from bridge._translate.pytorch.rules import Layout, bind, rule_for

Variables = dict[str, Node]

_ANY_LAYOUT = {"dtype", "device", "ndim", "is_cuda", "requires_grad"}
_PASSING = (reversed, list, tuple, zip, enumerate, sum, iter, next)
_ADDING = {"append", "extend", "insert"}


class Layouts(Links):
    """Attributes:
    held: The node of each expression's value.
    wanted: The node of what each expression flows into.
    operands: For an operator that works in either layout, the node of its operands.
    trailing: Operands that lack only the batch axis, with their operator's node.
    orders: The order of axes that each `permute` or `transpose` makes.
    """

    def __init__(self, inference: Inference, root: Layer) -> None:
        super().__init__(inference)
        self.held: dict[ast.AST, Node] = {}
        self.operands: dict[ast.AST, Node] = {}
        self.trailing: dict[ast.AST, Node] = {}
        self.orders: dict[ast.AST, list[int]] = {}
        self._functions: list[Function] = []
        self._variables: Variables = {}
        self._bindings: list[tuple[Function | None, str, Node]] = []
        self._loops: list[list[Variables]] = []
        self._public = {m for c in self.program.classes(root.cls) for m in c.body}
        for node in self.program.definitions:
            if not any(each in self.program.definitions for each in self.program.ancestors(node)):
                self._block(node.body if isinstance(node, ast.ClassDef) else [node])
        self._finish(root)

    def _finish(self, root: Layer) -> None:
        for end in self._through(root):
            self.graph.link(end, FIRST)
        for function in self._functions:
            is_public = function in self._public and not function.name.startswith("_")  # type: ignore[union-attr]
            if function not in self._called or is_public:
                for end in (("out", function), *(("in", p) for p in parameters(function))):
                    self.graph.link(end, FIRST, 4 if function in self._called else FIXED)
        read = set(self.held.values())
        for scope, name, node in self._bindings:  # For a read from an inner function.
            if (scope, name) in read:
                self.graph.link((scope, name), node)
        self.graph.solve()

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

    def _block(self, statements: list[Any]) -> bool:
        """Returns whether its end can be reached."""
        return all([self._statement(each) for each in statements])  # noqa: C419

    def _merge(self, others: list[Variables]) -> None:
        merged: Variables = {}
        for variables in others:
            for name, node in variables.items():
                self.graph.link(merged.setdefault(name, node), node)
        self._variables = merged

    def _statement(self, node: ast.AST) -> bool:
        match node:
            case ast.FunctionDef() | ast.Lambda():
                self._function(node)
            case ast.Assign() | ast.AnnAssign() if node.value is not None:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                self._assign([*targets], node.value)
            case ast.AugAssign(target=ast.Name() as name):
                self._pointwise(node, [node.value], [name])
                self.graph.link(self._flow(name), node)
            case ast.Return(value=value):
                if value is not None:
                    self._want(value, ("out", self.program.scopes(node)[0]))
                return False
            case ast.Expr():
                self.held[node.value] = self._flow(node.value)
                operator = self.inference.operator(node.value)
                if operator and operator.args:  # Its result replaces the operand.
                    self.graph.link(self.held[node.value], self.held.get(operator.args[0], FIRST))
            case ast.If():
                self._want(node.test, FIRST)
                before, ends = self._variables, []
                answer = self.program.folded(node.test)
                for branch in {
                    None: (node.body, node.orelse),
                    True: (node.body,),
                    False: (node.orelse,),
                }[answer]:
                    self._variables = dict(before)
                    if self._block(branch):
                        ends.append(self._variables)
                self._merge(ends or [before])
                return bool(ends)
            case ast.For() | ast.While():
                self._loops.append([dict(self._variables)])
                if isinstance(node, ast.For):
                    self._iterate(node.target, node.iter)
                else:
                    self._want(node.test, FIRST)
                self._block(node.body)
                self._merge([*self._loops.pop(), self._variables])
                self._block(node.orelse)
            case ast.Break() | ast.Continue():
                self._loops[-1].append(dict(self._variables))
            case _:
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.expr):
                        self._want(child, FIRST)
                    else:
                        self._statement(child)
                return not isinstance(node, ast.Raise)
        return True

    def _function(self, function: Function) -> None:
        outer, self._variables = self._variables, {}
        self._functions.append(function)
        for parameter in parameters(function):
            self._bind(function, parameter.arg, parameter)
            seen, counts = self.inference.seen, self.inference.facts.counts
            reads = [n for n in ast.walk(function) if isinstance(n, ast.Name) and seen(n)]
            reads = [each for each in reads if each.id == parameter.arg]
            first = min(reads, key=lambda each: each.lineno, default=None)
            # Converting on entry is right only if the first read is of what was passed.
            stores = [
                n for n in ast.walk(function) if isinstance(n, ast.Name) and n.id == parameter.arg
            ]
            is_passed = first and all(n.lineno >= first.lineno for n in stores)
            cost = self._cost(seen(first), counts[first]) if first and is_passed else FIXED
            if isinstance(function, ast.Lambda) or not 0 < cost < FIXED:
                cost = FIXED
            elif function in self._public:
                cost -= 2  # Of equal places, the model's first line is the best.
            self.graph.link(("in", parameter), parameter, cost)
        if isinstance(function, ast.Lambda):
            self._want(function.body, ("out", function))
        else:
            self._block(function.body)
        self._variables = outer

    def _bind(self, function: Function | None, name: str, node: Node) -> None:
        self._variables[name] = node
        self._bindings.append((function, name, node))

    def _target(self, target: ast.expr, node: Node) -> None:
        if isinstance(target, ast.Name):
            self._bind(self.program.scope_of(target), target.id, node)
        elif isinstance(target, ast.Tuple | ast.List | ast.Starred):
            for each in [target.value] if isinstance(target, ast.Starred) else target.elts:
                self._target(each, node)
        elif isinstance(target, ast.Subscript) and not self.inference.is_array(target.value):
            self.graph.link(self._flow(target.value), node)
        else:
            self.graph.link(node, FIRST)
            for child in ast.iter_child_nodes(target):
                if isinstance(child, ast.expr):
                    self._pin(child)

    def _pin(self, node: ast.expr) -> None:
        """What is written to cannot be converted."""
        self.graph.link(self._flow(node), FIRST)

    def _assign(self, targets: list[ast.expr], value: ast.expr) -> None:
        tensor, names = self.shape_of(value), getattr(targets[0], "elts", ())
        if tensor is not None and len(names) > 2 and not has(names, ast.Starred):
            self._want(tensor, value)  # The names can be put in another order.
            self.operands[value] = value
            self._target(targets[0], FIRST)
            return
        self._want(value, ("stored", value))
        for target in targets:
            self._target(target, ("stored", value))

    def _iterate(self, target: ast.expr, source: ast.expr) -> None:
        is_tensor = self.inference.is_array(source)
        self._want(source, FIRST if is_tensor else target)
        self._target(target, FIRST if is_tensor else target)

    def shape_of(self, node: ast.AST) -> ast.expr | None:
        """The `x` of `x.shape` or `x.size()`."""
        if isinstance(node, ast.Call) and not node.args and not node.keywords:
            node = node.func
        is_shape = isinstance(node, ast.Attribute) and node.attr in ("shape", "size")
        return node.value if is_shape and self.inference.is_array(node.value) else None  # type: ignore[attr-defined]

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
            first = axes.literal(index.lower if is_tail else index)  # type: ignore[attr-defined]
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

    def _pointwise(self, node: ast.AST, operands: list[Any], others: Any = ()) -> Node:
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
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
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
        for each in callees:
            self._enter(node, each)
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
        rank = self._rank(operand) if operand is not None else None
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


def _order(name: str, bound: dict[str, Any], rank: int) -> list[int] | None:
    if name == "permute":
        given = [axes.literal(each) for each in bound.get("order") or [bound.get("dims")]]
        return axes.as_axes(given[0] if len(given) == 1 else given)
    pair = axes.as_axes([axes.literal(bound.get(key)) for key in ("dim0", "dim1")])
    if pair is None:
        return None
    order = list(range(rank))
    order[pair[0]], order[pair[1]] = order[pair[1]], order[pair[0]]
    return order
