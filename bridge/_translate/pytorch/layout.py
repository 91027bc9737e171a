"""Where the channels are last.

NNX's convolutions, norms and pools need them there, and most other code needs PyTorch's order.
Every expression, variable, parameter and result is a node, and is linked to what it flows into by
the cost of a `moveaxis` between them. A minimum cut then places the conversions.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from bridge._translate.pytorch.cut import FIRST, FIXED, Node
from bridge._translate.pytorch.flows import Flows, Variables
from bridge._translate.pytorch.inference import Inference
from bridge._translate.pytorch.kinds import Layer, has
from bridge._translate.pytorch.links import parameters
from bridge._translate.pytorch.names import Function

# Callers count on the order at the model's public methods, so it gives way only to what is fixed.
_KEPT = FIXED // 16


class Layouts(Flows):
    def __init__(self, inference: Inference, root: Layer) -> None:
        super().__init__(inference)
        self.root = root
        self._functions: list[Function] = []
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
            is_public = function in self._public and not getattr(function, "name", "").startswith(
                "_"
            )
            if function not in self._called or is_public:
                for end in (("out", function), *(("in", p) for p in parameters(function))):
                    self.graph.link(end, FIRST, _KEPT if function in self._called else FIXED)
        read = set(self.held.values())
        for scope, name, node in self._bindings:  # For a read from an inner function.
            if (scope, name) in read:
                self.graph.link((scope, name), node)
        self.graph.solve()

    def with_channels_last(self) -> Iterator[ast.FunctionDef]:
        """The methods and top-level functions that take or return an array in the new order."""
        for function in self._functions:
            if isinstance(function, ast.FunctionDef) and not self.program.scopes(function):
                ends = (("out", function), *(("in", p) for p in parameters(function)))
                if any(map(self.graph.is_last, ends)) and function.name != "__init__":
                    yield function

    def _block(self, statements: Sequence[ast.AST]) -> bool:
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
