"""What a global name of the old code stands for: a definition to copy, or an import."""

from __future__ import annotations

import ast
import importlib.util
import inspect
import logging
import sys
import types
from collections.abc import Iterator, Mapping

import jax

from bridge._translate import records
from bridge._translate.edits import bound_names
from bridge._translate.libraries import (
    is_imported,
    is_library,
    public_name,
)
from bridge._translate.source import (
    MISSING,
    Definition,
    Source,
    definition_of,
    source_of_module,
)


def binding(
    name: str, value: object, source: Source | None, namespace: Mapping[str, object]
) -> Definition | tuple[str, str | None] | None:
    """The definition to copy for a name, or the library module and member to import."""
    if isinstance(value, logging.Logger):
        return None
    if isinstance(value, types.ModuleType):
        if not is_imported(value.__name__):
            return None
        parent, _, last = value.__name__.rpartition(".")
        return (parent, last) if parent and last == name else (value.__name__, None)
    statements = list(source.top_level()) if source else []
    is_global = getattr(namespace, "maps", [{}])[0].get(name, MISSING) is MISSING
    for node in reversed(statements if is_global else []):
        if isinstance(node, ast.ImportFrom):
            members = [a.name for a in node.names if (a.asname or a.name) == name]
            if not members:
                continue
            relative = "." * node.level + (node.module or "")
            module = importlib.util.resolve_name(relative, str(namespace.get("__package__")))
            if is_imported(module) and not records.is_configuration(value):
                return module, members[0]
            if (owner := sys.modules.get(module)) is not None and not public_name(value):
                return binding(members[0], value, source_of_module(owner), vars(owner))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and name in bound_names(node):
            uses = [n for n in statements if not hasattr(n, "body") and _changes(n, name)]
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            is_alone = len(uses) == 1 and [ast.unparse(t) for t in targets] == [name]
            if source and is_alone and source.parents[node] is source.tree:
                is_computed = any(isinstance(n, ast.Call) for n in ast.walk(node))
                if not (is_computed and type(value) in (bool, int, float, str)):
                    return Definition(name, value, source, node, namespace)
            break
    is_function = callable(value) and inspect.isfunction(inspect.unwrap(value))
    is_code = is_function or isinstance(value, type)
    if is_code and not is_library(value.__module__) and not public_name(value):
        found = definition_of(value)
        return None if isinstance(found.node, ast.Lambda) else found
    return None


def _changes(node: ast.stmt, name: str) -> bool:
    """Whether a top-level statement binds `name`, or may change its value in place."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return first_name(node.value.func) == name
    stored = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store))
    return any(first_name(getattr(n, "value", n)) == name for n in stored)


def first_name(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def derivative_rules(definition: Definition) -> Iterator[Definition]:
    """The `f.defvjp(...)` or `@f.defjvp` without which a custom derivative is incomplete."""
    if not isinstance(definition.value, jax.custom_jvp | jax.custom_vjp):
        return
    source, namespace = definition.source, definition.namespace
    for node in source.top_level():
        marks = node.decorator_list if isinstance(node, ast.FunctionDef) else []
        marks = [getattr(node.value, "func", node.value)] if isinstance(node, ast.Expr) else marks
        for text in map(ast.unparse, marks):
            if text.startswith(f"{definition.name}.def"):
                name = getattr(node, "name", text)
                yield Definition(name, namespace.get(name), source, node, namespace)
