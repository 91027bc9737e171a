"""The old model's source: its files, and the statements that define its classes and functions."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import linecache
import sys
import types
import weakref
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from bridge._translate.draft import Problem, Untranslatable

MISSING: object = object()
_ALIVE: weakref.WeakSet[Source] = weakref.WeakSet()


class Source:
    """One file, or one cell of a notebook."""

    def __init__(self, path: str, lines: tuple[str, ...]) -> None:
        self.path = path
        self.lines = lines
        self.text = "".join(lines)
        self.tree = ast.parse(self.text, path)
        self.parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }
        _ALIVE.add(self)

    def problem(self, node: ast.AST, reason: str) -> Problem:
        construct = ast.unparse(node).splitlines()[0] if not hasattr(node, "decorator_list") else ""
        line = getattr(node, "lineno", 1)
        return Problem(self.path, line, (construct or self.lines[line - 1].strip())[:100], reason)

    def first_line(self, node: ast.stmt) -> int:
        """Where a statement starts, with its decorators and the comments right above it."""
        line = min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
        while line > 1 and self.lines[line - 2].lstrip().startswith("#"):
            line -= 1
        return line if line > 1 or not self.lines[0].startswith("#") else node.lineno

    def statement(self, node: ast.stmt) -> str:
        """A statement's text with its comments, moved to the left margin."""
        lines = self.lines[self.first_line(node) - 1 : node.end_lineno]
        margin = self.lines[node.lineno - 1][: node.col_offset]
        return "".join(line.removeprefix(margin) for line in lines).rstrip() + "\n"

    def top_level(self) -> Iterator[ast.stmt]:
        """The module's statements, also those under its `if` and `try`."""
        pending = list(reversed(self.tree.body))
        while pending:
            node = pending.pop()
            if isinstance(node, ast.If | ast.Try):
                pending += reversed([*node.body, *node.orelse])
            else:
                yield node


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """A `class`, a `def` or an assignment, and what the names in it mean."""

    name: str
    value: Any
    source: Source
    node: ast.stmt
    namespace: Mapping[str, object]

    @property
    def text(self) -> str:
        return self.source.statement(self.node)

    def resolve(self, node: ast.AST) -> Any:
        """The value of a dotted global name, or `MISSING`. The caller rules out local names."""
        if isinstance(node, ast.Name):
            return self.namespace.get(node.id, MISSING)
        if isinstance(node, ast.Attribute):
            owner = self.resolve(node.value)
            if isinstance(owner, types.ModuleType | type):
                return getattr(owner, node.attr, MISSING)
        return MISSING


@functools.lru_cache(maxsize=64)
def _parsed(path: str, lines: tuple[str, ...]) -> Source:
    return Source(path, lines)


def source_at(path: str, namespace: Mapping[str, object] | None = None) -> Source | None:
    linecache.checkcache(path)
    lines = linecache.getlines(path, dict(namespace) if namespace else None)
    try:
        return _parsed(path, tuple(lines)) if lines else None
    except SyntaxError:
        return None


def source_with(node: ast.AST) -> Source | None:
    return next((source for source in _ALIVE if node in source.parents), None)


def source_of_module(module: types.ModuleType) -> Source | None:
    path = getattr(module, "__file__", None) or ""
    return source_at(path, vars(module)) if path.endswith(".py") else None


def closure_of(function: types.FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The enclosing function has not assigned it.
            continue
    found.pop("__class__", None)
    return found


def own_functions(cls: type) -> list[types.FunctionType]:
    """The functions that the body of a class defines, without their decorators."""
    found = []
    for member in vars(cls).values():
        member = member.fget if isinstance(member, property) else member
        member = getattr(member, "__func__", member)
        function = inspect.unwrap(member) if inspect.isfunction(member) else None
        if inspect.isfunction(function):
            owner = function.__code__.co_qualname.split(".")[-2:-1]
            if owner == [cls.__name__]:
                found.append(function)
    return found


def node_of_code(code: types.CodeType, source: Source) -> ast.FunctionDef | ast.Lambda | None:
    found = [
        node
        for node in ast.walk(source.tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        if getattr(node, "name", "<lambda>") == code.co_name
        if min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
        == code.co_firstlineno
    ]
    if len(found) > 1:  # Several lambdas on one line.
        spans = {(line, column) for line, _, column, _ in code.co_positions()}
        lambdas = (n for n in found if isinstance(n, ast.Lambda))
        found = [n for n in lambdas if (n.body.lineno, n.body.col_offset) in spans]
    return found[0] if found else None


def definition_of(value: object) -> Definition:
    """The statement that defined a class or a function, at any depth of its file."""
    found = _class(value) if isinstance(value, type) else _function(value)
    if found is None:
        name = getattr(value, "__qualname__", type(value).__name__)
        reason = "its source cannot be read. Define it in a file or a notebook"
        raise Untranslatable(Problem(str(getattr(value, "__module__", "?")), 0, name, reason))
    return found


def _function(value: object) -> Definition | None:
    function = inspect.unwrap(value) if callable(value) else None
    if not inspect.isfunction(function):
        return None
    source = source_at(function.__code__.co_filename, function.__globals__)
    node = node_of_code(function.__code__, source) if source else None
    if source is None or node is None:
        return None
    namespace = ChainMap(closure_of(function), function.__globals__)
    # A lambda stands in for a statement: it has a place and a text, which is all that is read.
    return Definition(function.__code__.co_name, value, source, node, namespace)  # type: ignore[arg-type]


def _class(cls: type) -> Definition | None:
    functions = own_functions(cls)
    module = sys.modules.get(cls.__module__)
    if functions:
        names = functions[0].__globals__
        source = source_at(functions[0].__code__.co_filename, names)
    else:
        names, source = (vars(module), source_of_module(module)) if module else ({}, None)
    if source is None:
        return None
    nodes = [
        node
        for node in ast.walk(source.tree)
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__
    ]
    if functions:
        line = functions[0].__code__.co_firstlineno
        nodes = [n for n in nodes if n.lineno <= line <= (n.end_lineno or line)]
    if not nodes:
        return None
    closures = {name: v for f in functions for name, v in closure_of(f).items()}
    # A class inside a function names its bases without closing over them.
    bases: dict[str, object] = {
        node.id: base
        for node, base in zip(nodes[0].bases, cls.__bases__, strict=False)
        if isinstance(node, ast.Name)
    }
    return Definition(cls.__name__, cls, source, nodes[0], ChainMap(closures, names, bases))
