"""The values of an expression: those that runs showed, or else what the source implies."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import types
from collections.abc import Sequence
from typing import NamedTuple

import torch

from bridge._translate.pytorch import axes, plumbing
from bridge._translate.pytorch.kinds import Array, Layer, Many, arrays_in, has, layers_in, rank_of
from bridge._translate.pytorch.names import Function
from bridge._translate.pytorch.program import Program
from bridge._translate.pytorch.recording import Facts
from bridge._translate.pytorch.rules import Layout, rule_for
from bridge._translate.pytorch.stock import (
    CONTAINERS,
    is_own_gradient,
    is_stock,
    stock_base,
    stock_name,
)
from bridge._translate.source import MISSING

_NOT_TENSORS = {"size", "dim", "numel", "item", "tolist", "finfo", "iinfo", "device", "Size"}
_SEVERAL = {"chunk", "split", "unbind", "topk", "sort", "meshgrid"}
_OTHERS_METHODS = {name for kind in (list, dict, set, str) for name in vars(kind)}


class Operator(NamedTuple):
    """A call of PyTorch's, written as such. A method's receiver is the first of `args`."""

    name: str
    args: list[ast.expr]


class Inference:
    def __init__(self, program: Program, facts: Facts) -> None:
        self.program, self.facts = program, facts
        self._known: dict[ast.AST, list[object]] = {}
        self.stores = functools.cache(self._stores)
        self._walk = functools.cache(lambda node: list(ast.walk(node)))

    def seen(self, node: ast.AST) -> list[object]:
        return list(self.facts.values.get(node, {}).values())

    def values(self, node: ast.AST) -> list[object]:
        if node not in self._known:
            self._known[node] = []  # A variable may be defined by itself.
            self._known[node] = self.seen(node) or self._implied(node)
        return self._known[node]

    def is_array(self, node: ast.AST) -> bool:
        return has(self.values(node), Array)

    def operator(self, node: ast.AST) -> Operator | None:
        if not isinstance(node, ast.Call):
            return None
        if is_own_gradient(self.program.resolve(getattr(node.func, "value", node))) or self.base(
            node
        ):
            return None
        if (name := stock_name(self.program.resolve(node.func))) is not None:
            return Operator(name, node.args)
        if not isinstance(node.func, ast.Attribute):
            return None
        receiver, name = node.func.value, node.func.attr
        values = [each for each in self.values(receiver) if each is not None]
        is_text = any(isinstance(getattr(each, "value", 0), str) for each in node.args[:1])
        is_theirs = name in _OTHERS_METHODS and (name != "split" or is_text or not node.args)
        is_likely = not values and hasattr(torch.Tensor, name) and not is_theirs
        if has(values, Array) or (is_likely and self.program.resolve(receiver) is MISSING):
            return Operator(f"Tensor.{name}", [receiver, *node.args])
        return None

    def callees(self, call: ast.Call) -> Sequence[object]:
        """Layers, classes, nodes of the program's functions, and other values."""
        function, program = call.func, self.program
        if isinstance(function, ast.Attribute) and (base := self.base(call)):
            found = program.member(base, function.attr)
            return [found] if found else [Layer(stock_base(base))] * (function.attr == "forward")
        if isinstance(function, ast.Attribute) and self.is_super(function.value):
            owner = program.owner(call) or object
            method = program.member(owner, function.attr, after=owner)
            if method is None and function.attr == "forward":
                return [Layer(stock_base(owner))]
            return [method] if method else []
        if isinstance(function, ast.Attribute) and function.attr == "forward":
            return layers_in(self.values(function.value)) or self.nodes(self.values(function))
        values = self.values(function)
        if self.seen(function):  # Another configuration may put something else there.
            sites = {getattr(each, "site", None) for each in values}
            implied = self._implied(function) if isinstance(function, ast.Attribute) else []
            values = [*values, *(v for v in implied if getattr(v, "site", 0) not in sites)]
        return self.nodes(values)

    def nodes(self, values: list[object]) -> list[object]:
        found = []
        for value in values:
            while isinstance(value, functools.partial):
                value = value.func
            found.append(self.program.node_of(value) or value)
        return [each for each in found if callable(each) or isinstance(each, Layer | Function)]

    def assigned(self, node: ast.expr) -> list[ast.expr]:
        """What its function assigns to a variable. Any other expression stands for itself."""
        if not isinstance(node, ast.Name) or (scope := self.program.scope_of(node)) is None:
            return [node]
        stores = (each for each in self._walk(scope) if isinstance(each, ast.Assign))
        return [each.value for each in stores if ast.unparse(each.targets[0]) == node.id]

    def base(self, call: ast.Call) -> type | None:
        """The class in `Base.method(self, ...)`, which is the old spelling of `super()`."""
        cls = self.program.resolve(getattr(call.func, "value", call))
        if not (isinstance(cls, type) and call.args and self.is_self(call.args[0])):
            return None
        return cls if issubclass(self.program.owner(call) or object, cls) else None

    def arguments(self, call: ast.Call) -> list[ast.expr]:
        """The positional ones, without `self`."""
        return call.args[1:] if self.base(call) else call.args

    def is_super(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and self.program.resolve(node.func) is super

    def is_self(self, node: ast.AST) -> bool:
        method = self.program.method(node)
        return bool(
            method and method.args.args and getattr(node, "id", 0) == method.args.args[0].arg
        )

    def parts(self, layer: Layer) -> list[list[object]]:
        """For each child of a container, its values."""
        if layer.instance is not None:
            return [
                [self.facts.layer(m)] for m in layer.instance._modules.values() if m is not None
            ]
        if layer.site is None or not is_stock(layer.cls):
            return []
        found: list[list[object]] = []
        for each in layer.site.args:
            values = self.values(each.value if isinstance(each, ast.Starred) else each)
            items = [[item] for many in values if isinstance(many, Many) for item in many.items]
            found += items or [values]
        return found

    def _stores(self, cls: type, name: str) -> list[ast.expr]:
        """What the class and its bases assign to `self.name`."""
        found = []
        for node in (n for each in self.program.classes(cls) for n in self._walk(each)):
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                owners = [
                    t.value for t in targets if isinstance(t, ast.Attribute) and t.attr == name
                ]
                if any(map(self.is_self, owners)):
                    found.append(node.value)
            elif isinstance(node, ast.Call) and self.registered(node) == name:
                found.append(node)
        return found

    def registered(self, node: ast.AST) -> str | None:
        """The name in a call such as `self.register_buffer("name", ...)`."""
        kinds = ("register_buffer", "register_parameter", "add_module")
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in kinds and node.args:
            return getattr(node.args[0], "value", None)
        return None

    def _implied(self, node: ast.AST) -> list[object]:
        if (value := self.program.resolve(node)) is not MISSING:
            return [self.facts.summary(value)]
        match node:
            case ast.Constant(value=value):
                return [value]
            case ast.Name():
                return self._variable(node)
            case ast.Attribute():
                return [
                    v for base in self.values(node.value) for v in self._member(base, node.attr)
                ]
            case ast.Call():
                return self._result(node)
            case ast.Lambda():
                return [node]
            case ast.IfExp():
                return [*self.values(node.body), *self.values(node.orelse)]
            case ast.BoolOp():
                return [value for each in node.values for value in self.values(each)]
            case ast.List() | ast.Tuple():
                return [Many(list, tuple(v for e in node.elts for v in self.values(e)[:1]))]
            case ast.Dict():
                items = [(self.values(each) or [MISSING])[0] for each in node.values]
                return [Many(dict, tuple(items), tuple(map(axes.literal, node.keys)))]
            case ast.ListComp():
                return [Many(list, tuple(self.values(node.elt)))]
            case ast.Subscript() if plumbing.is_activations(self.program.resolve(node.value)):
                return [Layer(torch.nn.ReLU)]  # Any of them works on each element.
            case ast.Subscript():
                return self._items(self.values(node.value), node.slice)
            case ast.BinOp() | ast.UnaryOp() | ast.Compare():
                if has(getattr(node, "ops", ()), (ast.Is, ast.IsNot, ast.In, ast.NotIn)):
                    return [False]
                operands = [
                    self.values(each)
                    for each in ast.iter_child_nodes(node)
                    if isinstance(each, ast.expr)
                ]
                return _combined(operands)
        return []

    def _items(self, values: list[object], index: ast.expr | None) -> list[object]:
        if has(values, Array):
            return [Array()]
        if isinstance(index, ast.Slice):
            return values
        containers = [each for each in layers_in(values) if issubclass(each.cls, CONTAINERS)]
        found = [v for layer in containers for part in self.parts(layer) for v in part]
        return found + [item for each in values if isinstance(each, Many) for item in each.items]

    def _variable(self, name: ast.Name) -> list[object]:
        if self.is_self(name):
            return [Layer(self.program.owner(name) or object)]
        if narrowed := self._narrowed(name):
            return narrowed
        scope, found = self.program.scope_of(name), list[object]()
        for node in self._walk(scope) if scope else ():
            parent = self.program.parent(node)
            if isinstance(node, ast.FunctionDef) and node.name == name.id and node is not scope:
                found.append(node)
            elif isinstance(node, ast.arg) and node.arg == name.id:
                found += self._parameter(node)
            elif isinstance(node, ast.Name) and node.id == name.id:
                found += self.seen(node)
                if isinstance(parent, ast.Assign | ast.AnnAssign) and node is not parent.value:
                    found += self.values(parent.value) if parent.value else []
                elif isinstance(parent, ast.For | ast.comprehension) and node is parent.target:
                    found += self._items(self.values(parent.iter), None)
                elif isinstance(parent, ast.Tuple) and isinstance(node.ctx, ast.Store):
                    source = getattr(self.program.parent(parent), "value", None)
                    found += self._items(self.values(source), None) if source else []
        # A variable that held a tensor of one rank may hold another here.
        return [each for each in found if each is not None]

    def _parameter(self, node: ast.arg) -> list[object]:
        if node.annotation is not None and "Tensor" in (text := ast.unparse(node.annotation)):
            return (
                [Many(tuple, (Array(),))]
                if "list[" in text.lower() or "tuple[" in text.lower()
                else [Array()]
            )
        arguments = self.program.parent(node)
        assert isinstance(arguments, ast.arguments)
        defaults = dict(zip(reversed(arguments.args), reversed(arguments.defaults), strict=False))
        default = {
            **defaults,
            **dict(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)),
        }.get(node)
        return self.values(default) if default else []

    def _narrowed(self, name: ast.Name) -> list[object]:
        """The classes of the `if isinstance(name, ...)` that this is under."""
        chain = [name, *self.program.ancestors(name)]
        for child, parent in itertools.pairwise(chain):
            if isinstance(parent, ast.If) and child not in parent.orelse:
                for test in ast.walk(parent.test):
                    if not isinstance(test, ast.Call) or ast.unparse(test.func) != "isinstance":
                        continue
                    if ast.unparse(test.args[0]) == name.id and test not in chain:
                        classes = map(self.program.resolve, ast.walk(test.args[1]))
                        return [
                            Array() if cls is torch.Tensor else Layer(cls)
                            for cls in classes
                            if isinstance(cls, type)
                            if issubclass(cls, torch.nn.Module | torch.Tensor)
                        ]
        return []

    def _member(self, base: object, name: str) -> list[object]:
        if isinstance(base, Array):
            known = {"shape": Many(tuple, (1,)), "dtype": torch.float32, "ndim": 1, "data": base}
            known["device"] = torch.device("cpu")
            return [known[name]] if name in known else [Array()] if name in ("T", "mT") else []
        if not isinstance(base, Layer):
            value = (
                getattr(base, name, MISSING) if not isinstance(base, Many | ast.AST) else MISSING
            )
            return [] if value is MISSING else [self.facts.summary(value)]
        found = [value for node in self.stores(base.cls, name) for value in self.values(node)]
        if base.instance is not None and hasattr(base.instance, name):
            found.append(self.facts.summary(getattr(base.instance, name)))
        elif inspect.isfunction(method := getattr(base.cls, name, None)):
            found.append(method)
        elif name in ("weight", "bias") and not found:
            found.append(Array(weight=0))
        for node in self.stores(base.cls, name):
            if isinstance(node, ast.Call) and self.registered(node) and len(node.args) > 1:
                found += self.values(node.args[1])
        return found

    def _result(self, call: ast.Call) -> list[object]:
        if (operator := self.operator(call)) is not None:
            space, _, name = operator.name.partition(".")
            if name == "Parameter":
                return [Array(weight=0)]
            if space == "nn":
                return [Layer(self.program.resolve(call.func), call)]
            if name in _NOT_TENSORS:
                return [1] if name != "size" or call.args else [Many(tuple, (1,))]
            rule = rule_for(operator.name)
            keeps_rank = rule is not None and rule.layout in (Layout.POINTWISE, Layout.LAST)
            result = _combined([self.values(e) for e in operator.args[:1]]) if keeps_rank else []
            return [Many(tuple, (Array(),))] if name in _SEVERAL else result or [Array()]
        found: list[object] = []
        for callee in self.callees(call):
            if isinstance(callee, type) and issubclass(callee, torch.nn.Module):
                found.append(Layer(callee, call))
            elif isinstance(callee, Layer):
                found += self._output(callee)
            elif isinstance(callee, Function):
                found += self._returned(callee)
            elif isinstance(callee, types.BuiltinFunctionType) and is_stock(callee):
                found.append(Array())
        return found

    def _output(self, layer: Layer) -> list[object]:
        if layer.instance in self.facts.passed:
            return [self.facts.passed[layer.instance][1]]
        if forward := self.program.member(layer.cls, "forward"):
            return self._returned(forward)
        name = stock_base(layer.cls).__name__
        is_spatial = name[-2:] in ("1d", "2d", "3d") and name != "BatchNorm1d"
        return [Array(int(name[-2]) + 2 if is_spatial else None)]

    def _returned(self, function: Function) -> list[object]:
        if isinstance(function, ast.Lambda):
            return self.values(function.body)
        returns = [n.value for n in self._walk(function) if isinstance(n, ast.Return) and n.value]
        return [value for each in returns for value in self.values(each)]


def _combined(operands: list[list[object]]) -> list[object]:
    """The result of a pointwise operator."""
    tensors = [each for each in operands if has(each, Array)]
    if not tensors:
        return [each for each in operands[0] if all(operands)] if operands else []
    ranks = [rank_of(arrays_in(each)) for each in tensors]
    return [Array(None if None in ranks or not all(operands) else max(r or 0 for r in ranks))]
