"""The classes and functions that a model uses."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator

import torch

from bridge._translate import records
from bridge._translate.draft import Untranslatable
from bridge._translate.libraries import is_library
from bridge._translate.pytorch import plumbing
from bridge._translate.pytorch.folding import Folding
from bridge._translate.pytorch.names import Function, is_overload
from bridge._translate.pytorch.recipes.fingerprint import attributes
from bridge._translate.pytorch.stock import is_own_gradient, is_stock
from bridge._translate.source import MISSING, Definition, Source, definition_of, own_functions

_ALWAYS = {"__init__", "__post_init__", "__call__", "__getitem__", "__len__", "__iter__", "forward"}

_MOST_DEFINITIONS = 400
_TOO_MUCH = (
    f"this leads to over {_MOST_DEFINITIONS} classes and functions, as a library's registry does. "
    "Name the class that the model uses"
)


class Program(Folding):
    def __init__(self) -> None:
        super().__init__()
        self.used = set(_ALWAYS)  # The names that the code reads as attributes.
        self._seen: dict[int, object] = {}
        self._read: set[ast.AST] = set()

    def gather(self, model: torch.nn.Module, arguments: object) -> None:
        self.settings = plumbing.settings(model)
        self.used |= plumbing.called(model)
        self._held = {type(each) for each in model.modules()}
        self.add(arguments)
        for module in model.modules():
            self.add(type(module))
            self.add([value for value in attributes(module).values() if callable(value)])
        while parts := [part for part in self.parts() if part not in self._read]:
            for part in parts:
                self._read.add(part)
                for node in self.live(part):
                    if isinstance(node, ast.Attribute):
                        self.used.add(node.attr)
                    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
                        self.add(self.resolve(node))
                    if len(self.definitions) > _MOST_DEFINITIONS:
                        raise Untranslatable(self.definition(node).source.problem(node, _TOO_MUCH))

    def add(self, value: object) -> None:
        if id(value) in self._seen or value is MISSING or len(self.definitions) > _MOST_DEFINITIONS:
            return
        self._seen[id(value)] = value
        if plumbing.helper_for(value) or records.is_configuration(value):
            return
        if isinstance(value, type) and plumbing.is_activation(value):
            return
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            self.add([type(value), *vars(value).values()] if hasattr(value, "__dict__") else [])
        elif isinstance(value, functools.partial):
            self.add([value.func, value.args, value.keywords])
        elif isinstance(value, dict) or type(value) is list or type(value) is tuple:
            for each in dict.values(value) if isinstance(value, dict) else value:
                self.add(each)
        elif isinstance(value, type) or inspect.isfunction(value):
            if is_stock(value) or is_library(value.__module__) or records.is_output(value):
                return
            try:
                self.index(definition_of(value))
            except Untranslatable:  # It is reported if the written code needs it.
                return
            self.used |= {"backward"} if is_own_gradient(value) else set()
            self.add(list(getattr(value, "__bases__", ())))

    def has(self, value: object) -> bool:
        return id(value) in self._seen or records.is_configuration(value)

    def index(self, definition: Definition) -> None:
        if definition.node not in self._parents:
            self._parents.update(definition.source.parents)
        if definition.node not in self.definitions:
            self.definitions[definition.node] = definition
            for each in (self.scopes, self.resolve, self.folded, self.classes, self._by_line):
                each.cache_clear()

    def parts(self) -> Iterator[ast.AST]:
        """The functions, and the statements of classes, apart from methods that nothing names."""
        for node in list(self.definitions):
            if isinstance(node, ast.ClassDef):
                yield from (each for each in node.body if not self.is_unused(each))
            elif not any(isinstance(each, Function) for each in self.ancestors(node)) or (
                self.holder(self._parents[node]) is None
            ):
                yield node

    def is_unused(self, node: ast.AST) -> bool:
        return isinstance(node, ast.FunctionDef) and (
            node.name not in self.used or is_overload(node)
        )

    def functions(self) -> Iterator[tuple[types.FunctionType, Source]]:
        for each in self.definitions.values():
            is_class = isinstance(each.value, type)
            for function in own_functions(each.value) if is_class else [inspect.unwrap(each.value)]:
                yield function, each.source

    def live(self, node: ast.AST) -> Iterator[ast.AST]:
        """`ast.walk`, without annotations, decorators and what cannot run in JAX."""
        yield node
        if isinstance(node, ast.expr) and self.folded(node) is not None:
            return
        if isinstance(node, ast.Subscript) and self.resolve(node) is not MISSING:
            return
        if isinstance(node, ast.Tuple) and any(map(self.is_absent, node.elts)):
            yield from (each for each in node.elts if not self.is_absent(each))
            return
        skipped = [getattr(node, name, None) for name in ("annotation", "returns")]
        skipped += getattr(node, "decorator_list", ())
        children = [each for each in ast.iter_child_nodes(node) if each not in skipped]
        if isinstance(node, ast.If | ast.IfExp) and (answer := self.folded(node.test)) is not None:
            branch = node.body if answer else node.orelse
            children = [*branch] if isinstance(branch, list) else [branch]
        for child in children:
            yield from self.live(child)
