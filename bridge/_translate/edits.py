"""Replacing nodes in source text. All other text, comments included, stays as it is."""

from __future__ import annotations

import ast
import symtable
from collections.abc import Iterable, Sequence


def replaced(text: str, edits: Iterable[tuple[ast.AST, str]]) -> str:
    """`text` with each node's text replaced. The nodes are from `ast.parse(text)`, and disjoint."""
    data = text.encode()
    starts = line_starts(data)
    for (start, end), new in sorted(((span(n, starts), new) for n, new in edits), reverse=True):
        data = data[:start] + new.encode() + data[end:]
    return data.decode()


def line_starts(data: bytes) -> list[int]:
    starts = [0]
    for line in data.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))
    return starts


def span(node: ast.AST, starts: Sequence[int]) -> tuple[int, int]:
    """A node's range in bytes."""
    first, last = vars(node)["lineno"], vars(node)["end_lineno"]
    return (
        starts[first - 1] + vars(node)["col_offset"],
        starts[last - 1] + vars(node)["end_col_offset"],
    )


def global_names(text: str) -> list[str]:
    """The names that `text` reads from its module, sorted."""
    top = symtable.symtable(text, "<written>", "exec")
    found = {s.get_name() for s in top.get_symbols() if s.is_referenced()}
    pending = top.get_children()
    while pending:
        table = pending.pop()
        pending += table.get_children()
        for symbol in table.get_symbols():
            # In a class body, `dtype: dtype = ...` reads the module's name before it binds its own.
            if symbol.is_referenced() and symbol.is_global():
                found.add(symbol.get_name())
    return sorted(found - {"__annotations__", "__conditional_annotations__", "__classdict__"})


def reads(node: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def bound_names(node: ast.AST) -> set[str]:
    """The names that anything inside `node` binds, in any scope."""
    found = set()
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name) and not isinstance(inner.ctx, ast.Load):
            found.add(inner.id)
        elif isinstance(inner, ast.arg):
            found.add(inner.arg)
        elif isinstance(inner, ast.FunctionDef | ast.ClassDef) and inner is not node:
            found.add(inner.name)
    return found
