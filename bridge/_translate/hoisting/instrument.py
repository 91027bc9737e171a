"""Copies of the model's functions that tell an observer about each statement and value.

While it is traced, a function runs the copy's code in place of its own. Which functions those are
is found as they are called.
"""

from __future__ import annotations

import ast
import inspect
import types
from collections.abc import Callable

from bridge._translate.hoisting.syntax import Function
from bridge._translate.source import Source, node_of_code, source_at

_OBSERVER = "<the observer>"
# Other special methods would be run by the observer itself, as it looks at values.
_WATCHED = ("__init__", "__post_init__", "__call__")
_VALUES = (ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.UnaryOp)


class _Instrumenter(ast.NodeTransformer):
    def __init__(self, numbers: dict[ast.AST, int]) -> None:
        self.numbers = numbers
        self.function: int | None = None
        self.step = -1

    def tell(self, event: str, at: ast.AST, *args: ast.expr | int | None) -> ast.expr:
        values = [a if isinstance(a, ast.expr) else ast.Constant(a) for a in args]
        method = ast.Attribute(ast.Constant(_OBSERVER), event, ast.Load())
        return ast.copy_location(ast.Call(method, values, []), at)

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            return self.definition(node)
        if isinstance(node, ast.ClassDef) and self.function is not None:
            function, self.function = self.function, None
            self.generic_visit(node)
            self.function = function
            return node
        if self.function is None:
            return self.generic_visit(node)
        if isinstance(node, ast.JoinedStr | ast.pattern | ast.Global | ast.Nonlocal):
            return node
        number = self.numbers.get(node)
        if isinstance(node, ast.stmt):
            outer, self.step = self.step, self.numbers[node]
            self.generic_visit(node)
            if isinstance(node, ast.If):
                node.test = self.tell("test", node.test, self.function, self.step, node.test)
            self.step = outer
            return [ast.Expr(self.tell("step", node, self.function, number)), node]
        if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.DictComp):
            self.comprehension(node)
        elif isinstance(node, ast.Call):
            self.generic_visit(node)
            node.func = self.tell("callee", node, self.function, self.step, number, node.func)
        else:
            self.generic_visit(node)
        is_read = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Load)
        is_value = is_read or isinstance(node, (ast.Call, ast.ListComp, *_VALUES))
        if is_value and isinstance(node, ast.expr):
            return self.tell("value", node, self.function, self.step, number, node)
        return node

    def comprehension(self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp) -> None:
        """Each element is a step of its own, which the first generator's node stands for."""
        field = "value" if isinstance(node, ast.DictComp) else "elt"
        outer, own = self.step, self.numbers[node.generators[0]]
        self.generic_visit(node.generators[0])
        self.step = own
        element = self.visit(getattr(node, field))
        assert isinstance(element, ast.expr)
        self.step = outer
        begin = self.tell("step", node, self.function, own)
        setattr(node, field, self.tell("last", node, begin, element))

    def definition(self, node: Function) -> ast.AST:
        outer = self.function, self.step
        number = self.function = self.step = self.numbers[node]
        # The second constant tells, in the compiled code, which function it is.
        enter = self.tell("enter", node, number, ast.Constant(f"{_OBSERVER}{number}"))
        if isinstance(node, ast.Lambda):
            body = self.visit(node.body)
            assert isinstance(body, ast.expr)
            node.body = self.tell("leave", node.body, enter, body)
        elif not any(isinstance(n, ast.Yield | ast.YieldFrom) for n in ast.walk(node)):
            block = ast.Module(node.body, [])
            self.generic_visit(block)
            for inner in ast.walk(block):
                if isinstance(inner, ast.Return) and inner.value and inner in self.numbers:
                    inner.value = self.tell("result", inner, inner.value)
                    del self.numbers[inner]
            leave = ast.Expr(self.tell("leave", node))
            node.body = [ast.Expr(enter), ast.Try(block.body, [], [], [leave])]
        self.function, self.step = outer
        return node


class Instruments:
    """Swaps functions' code for copies that call `observer`, until `restore`."""

    def __init__(self, observer: object, is_library: Callable[[str], bool]) -> None:
        self.nodes: list[ast.AST] = []
        self.sources: dict[ast.AST, Source] = {}
        self._observer, self._is_library = observer, is_library
        self._copies: dict[Source, dict[Function, types.CodeType]] = {}
        self._origins: dict[int, Function] = {}
        self._swapped: dict[types.FunctionType, types.CodeType] = {}
        self._seen: set[object] = set()

    def node_of(self, function: object) -> Function | None:
        """The `def` or `lambda` of a function or method of the model, which is then watched."""
        function = getattr(function, "__func__", function)
        if not inspect.isfunction(function):
            return None
        function = inspect.unwrap(function)
        if not inspect.isfunction(function):
            return None
        if id(function.__code__) not in self._origins and function not in self._seen:
            self._seen.add(function)
            self._swap(function)
        return self.known(function)

    def known(self, function: types.FunctionType) -> Function | None:
        """The node of a function that was made while its enclosing one was watched."""
        return self._origins.get(id(function.__code__))

    def restore(self) -> None:
        for function, code in self._swapped.items():
            function.__code__ = code
        self._swapped.clear()
        self._seen.clear()

    def _swap(self, function: types.FunctionType) -> None:
        code = function.__code__
        is_hook = code.co_name.startswith("__") and code.co_name not in _WATCHED
        if is_hook or self._is_library(function.__globals__.get("__name__", "")):
            return
        source = source_at(code.co_filename, function.__globals__)
        node = node_of_code(code, source) if source else None
        if source is None or node is None:
            return
        copy = self._compiled(source).get(node)
        if copy is not None and copy.co_freevars == code.co_freevars:
            self._swapped[function] = code
            function.__code__ = copy

    def _compiled(self, source: Source) -> dict[Function, types.CodeType]:
        if source in self._copies:
            return self._copies[source]
        tree, numbers = ast.parse(source.text), {}
        for original, node in zip(ast.walk(source.tree), ast.walk(tree), strict=True):
            numbers[node] = len(self.nodes)
            self.nodes.append(original)
            self.sources[original] = source
        ast.fix_missing_locations(_Instrumenter(numbers).generic_visit(tree))
        copies = self._copies[source] = {}

        def linked(code: types.CodeType) -> types.CodeType:
            constants = [
                linked(c) if inspect.iscode(c) else self._observer if c == _OBSERVER else c
                for c in code.co_consts
            ]
            new = code.replace(co_consts=tuple(constants))
            for mark in constants:
                if isinstance(mark, str) and mark.startswith(_OBSERVER):
                    function = self.nodes[int(mark.removeprefix(_OBSERVER))]
                    assert isinstance(function, Function)
                    copies[function], self._origins[id(new)] = new, function
            return new

        linked(compile(tree, source.path, "exec", dont_inherit=True))
        return copies
