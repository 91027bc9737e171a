"""Decorators that do nothing to a model, and would bring their library along."""

from __future__ import annotations

import ast
import inspect

from bridge._translate.libraries import (
    is_library,
)
from bridge._translate.source import (
    MISSING,
    Definition,
)


def without_notes(text: str, definition: Definition) -> str:
    """`text` without the decorators that only edit a docstring or enter a name in a registry."""
    lines = text.splitlines(keepends=True)
    dropped: set[int] = set()
    for node in ast.walk(ast.parse(text)):
        for decorator in getattr(node, "decorator_list", ()):
            if _is_note(decorator, definition):
                dropped.update(range(decorator.lineno - 1, decorator.end_lineno))
    return "".join(line for i, line in enumerate(lines) if i not in dropped)


def _is_note(decorator: ast.expr, definition: Definition) -> bool:
    function = definition.resolve(getattr(decorator, "func", decorator))
    if function is MISSING or is_library(getattr(function, "__module__", "builtins")):
        return False
    text = ast.unparse(decorator)
    for node in ast.walk(definition.node):
        if text in map(ast.unparse, getattr(node, "decorator_list", ())):
            if isinstance(node, ast.ClassDef):
                return True  # If it did more, verification shows it.
            value = definition.value
            value = (
                vars(value).get(getattr(node, "name", "")) if node is not definition.node else value
            )
            while inspect.isfunction(value):
                home = value.__globals__.get("__name__", "")
                if value.__code__.co_name == getattr(node, "name", ""):
                    return True
                if home.partition(".")[0] not in ("flax", "haiku"):
                    return False
                value = getattr(value, "__wrapped__", None)
    return False
