"""Making functions report the value of each of their expressions, for a while."""

from __future__ import annotations

import ast
import contextlib
import sys
import threading
import types
from collections.abc import Iterable, Iterator

import torch

from bridge._translate.edits import bound_names
from bridge._translate.source import Source

_MARK = "<the recorder>"  # A constant, for which the recorder is put in after compiling.
_WATCHED = (
    *(ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.Compare),
    *(ast.BoolOp, ast.IfExp, ast.List, ast.Tuple, ast.Dict, ast.ListComp, ast.DictComp),
)
_lock = threading.RLock()


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def written_name(statement: ast.stmt) -> ast.Name | None:
    """The variable that a statement may change in place, as `x[0] = 1` and `x.add_(1)` do."""
    node: ast.expr | None = None
    if isinstance(statement, ast.Assign | ast.AugAssign):
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        node = target if isinstance(target, ast.Subscript) else None
    elif isinstance(statement, ast.Expr):
        node = statement.value
        if not (isinstance(node, ast.Call) and is_in_place(getattr(node.func, "attr", ""))):
            return None
        while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            is_function = ast.unparse(node.func.value).endswith(("init", "torch")) and node.args
            node = node.args[0] if is_function else node.func.value
    while isinstance(node, ast.Subscript):
        node = node.value
    return node if isinstance(node, ast.Name) else None


class _Watching(ast.NodeTransformer):
    def __init__(self, numbers: dict[ast.AST, int]) -> None:
        self.numbers = numbers
        self.locals: set[str] = set()

    def _call(self, method: str, node: ast.AST, *args: ast.expr) -> ast.expr:
        function = ast.Attribute(ast.Constant(_MARK), method, ast.Load())
        call = ast.Call(function, [ast.Constant(self.numbers[node]), *args], [])
        return ast.copy_location(call, node)

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        if isinstance(node, ast.pattern | ast.arg):
            return node
        outer = self.locals
        if isinstance(node, ast.FunctionDef):
            shared = [n.names for n in ast.walk(node) if isinstance(n, ast.Global | ast.Nonlocal)]
            self.locals = bound_names(node).difference(*shared)
        written = written_name(node) if isinstance(node, ast.stmt) else None
        self.generic_visit(node)
        self.locals = outer
        if isinstance(node, _WATCHED) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return self._call("see", node, node)
        if not isinstance(node, ast.stmt) or not self.locals:
            return node
        before: list[ast.stmt] = [ast.Expr(self._call("reach", node))]
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            before.append(
                ast.Expr(self._call("see", node.target, ast.Name(node.target.id, ast.Load())))
            )
        if written is not None and written.id in self.locals:
            value = self._call("own", node, ast.Name(written.id, ast.Load()))
            before.append(ast.Assign([ast.Name(written.id, ast.Store())], value))
        return [*(ast.copy_location(each, node) for each in before), node]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _holding(code: types.CodeType, recorder: object) -> types.CodeType:
    constants = [
        _holding(each, recorder) if isinstance(each, types.CodeType) else each
        for each in code.co_consts
    ]
    return code.replace(
        co_consts=tuple(recorder if type(c) is str and c == _MARK else c for c in constants)
    )


def _place(code: types.CodeType) -> tuple[object, ...]:
    """Tells apart the lambdas of one line by where their bodies end."""
    ends = [(line, column) for _, line, _, column in code.co_positions() if line and column]
    last = max(ends, default=None) if code.co_name == "<lambda>" else None
    return code.co_name, code.co_firstlineno, code.co_freevars, last


@contextlib.contextmanager
def watched(
    functions: Iterable[tuple[types.FunctionType, Source]], recorder: object, nodes: list[ast.AST]
) -> Iterator[None]:
    """The functions call `recorder` with positions in `nodes`, which this fills."""
    compiled: dict[Source, dict[tuple[object, ...], types.CodeType]] = {}
    originals: dict[types.FunctionType, types.CodeType] = {}
    with _lock:
        try:
            for function, source in functions:
                if source not in compiled:
                    tree = ast.parse(source.text)
                    numbers = {node: len(nodes) + i for i, node in enumerate(ast.walk(tree))}
                    nodes.extend(ast.walk(source.tree))
                    _Watching(numbers).visit(tree)
                    ast.fix_missing_locations(tree)
                    code = _holding(compile(tree, source.path, "exec", dont_inherit=True), recorder)
                    compiled[source] = {_place(each): each for each in _codes(code)}
                new = compiled[source].get(_place(function.__code__))
                if new is not None and function not in originals:
                    originals[function], function.__code__ = function.__code__, new
            yield
        finally:
            for function, code in originals.items():
                function.__code__ = code


@contextlib.contextmanager
def unscripted(model: torch.nn.Module) -> Iterator[None]:
    """In the model's files, each name of a `torch.jit.script` function means its Python source."""
    homes = {sys.modules.get(type(each).__module__) for each in model.modules()}
    with _lock, contextlib.ExitStack() as undo:
        for names in (vars(home) for home in homes if home):
            for name, value in list(names.items()):
                if type(value) is torch.jit.ScriptFunction:
                    undo.callback(names.__setitem__, name, value)
                    names[name] = getattr(value, "_torchdynamo_inline", value)
        yield
