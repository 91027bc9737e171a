"""What each name in the model's source means, and where each node is."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from bridge._translate.edits import bound_names
from bridge._translate.source import MISSING, Definition

Function = ast.FunctionDef | ast.Lambda


def is_overload(function: ast.FunctionDef) -> bool:
    """Whether this is only a signature, for a type checker or for TorchScript."""
    return any("overload" in ast.unparse(each) for each in function.decorator_list)


class Names:
    def __init__(self) -> None:
        self.definitions: dict[ast.AST, Definition] = {}
        self.settings: dict[str, object] = {}
        self._parents: dict[ast.AST, ast.AST] = {}
        self._bound = functools.cache(bound_names)
        # Each is asked many times about every node.
        self.scopes, self.resolve = functools.cache(self._scopes), functools.cache(self._resolve)
        self.classes = functools.cache(self._classes)
        self._by_line = functools.cache(self._functions_by_line)

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def holder(self, node: ast.AST) -> Definition | None:
        """The innermost definition that holds `node`."""
        found = (self.definitions.get(each) for each in (node, *self.ancestors(node)))
        return next(filter(None, found), None)

    def definition(self, node: ast.AST) -> Definition:
        """Likewise, for a node that is in the program."""
        found = self.holder(node)
        assert found is not None
        return found

    def _scopes(self, node: ast.AST) -> list[Function]:
        """The written functions whose bodies hold `node`, from the innermost out."""
        chain, found = [node, *self.ancestors(node)], []
        last = max((i for i, each in enumerate(chain) if each in self.definitions), default=0)
        for child, parent in itertools.pairwise(chain[: last + 1]):
            if isinstance(parent, Function) and not isinstance(child, ast.arguments):
                found.append(parent)
        return found

    def method(self, node: ast.AST) -> ast.FunctionDef | None:
        """The method of a module that holds `node`, if it has a `self`."""
        outer = self.scopes(node)[-1:]
        if not outer or not isinstance(outer[0], ast.FunctionDef) or not self.is_method(outer[0]):
            return None
        return outer[0] if issubclass(self.owner(outer[0]) or object, torch.nn.Module) else None

    def is_method(self, function: Function) -> bool:
        decorators = [ast.unparse(each) for each in getattr(function, "decorator_list", ())]
        return isinstance(self.parent(function), ast.ClassDef) and "staticmethod" not in decorators

    def owner(self, node: ast.AST) -> type | None:
        classes = (self.definitions.get(each) for each in (node, *self.ancestors(node)))
        return next((c.value for c in classes if c and isinstance(c.node, ast.ClassDef)), None)

    def scope_of(self, name: ast.Name) -> Function | None:
        """The function whose variable this is."""
        return next((f for f in self.scopes(name) if name.id in self._bound(f)), None)

    def _resolve(self, node: ast.AST) -> Any:
        """The value of a dotted global name, or `MISSING`."""
        if isinstance(node, ast.Subscript) and getattr(node.slice, "attr", "") in self.settings:
            table = self.resolve(node.value)  # Of a class for each kernel.
            return (
                table.get(self.settings[vars(node.slice)["attr"]], MISSING)
                if type(table) is dict
                else MISSING
            )
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        definition = self.holder(node)
        if not isinstance(root, ast.Name) or definition is None or self.scope_of(root):
            return MISSING
        value = definition.resolve(node)
        return getattr(builtins, root.id, MISSING) if value is MISSING and root is node else value

    def node_of(self, function: object) -> Function | None:
        """The source of a function or a method, if the program has it."""
        function = getattr(function, "__func__", function)
        if isinstance(function, Function):
            return function
        if not inspect.isfunction(function):
            return None
        code = inspect.unwrap(function).__code__
        found = self._by_line().get((code.co_filename, code.co_firstlineno), [])
        found = [node for node in found if getattr(node, "name", "<lambda>") == code.co_name]
        if len(found) > 1:
            spans = {(line, column) for line, _, column, _ in code.co_positions()}
            found = [
                n
                for n in found
                if isinstance(n, ast.Lambda) and (n.body.lineno, n.body.col_offset) in spans
            ]
        return found[0] if found else None

    def _functions_by_line(self) -> dict[tuple[str, int], list[Function]]:
        found: dict[tuple[str, int], list[Function]] = {}
        for definition in self.definitions.values():
            for node in ast.walk(definition.node):
                if isinstance(node, Function):
                    line = min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
                    nodes = found.setdefault((definition.source.path, line), [])
                    nodes += [] if node in nodes else [node]
        return found

    def _classes(self, cls: type) -> list[ast.ClassDef]:
        """The statements of a class and its bases."""
        nodes = {d.value: n for n, d in self.definitions.items() if isinstance(n, ast.ClassDef)}
        return [nodes[base] for base in cls.__mro__ if base in nodes]

    def member(self, cls: type, name: str, after: type | None = None) -> ast.FunctionDef | None:
        """The method of this name, as `super()` in `after` finds it."""
        order = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
        base = next((each for each in order if name in vars(each)), None)
        for node in self.classes(base)[:1] if base else ():
            if self.definitions[node].value is base:
                methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
                named = (each for each in methods if each.name == name)
                return next((each for each in named if not is_overload(each)), None)
        return None
