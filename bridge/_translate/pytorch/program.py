"""The classes and functions that a model uses, and the names in them."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from bridge._translate import records
from bridge._translate.draft import Untranslatable
from bridge._translate.edits import bound_names
from bridge._translate.libraries import is_library
from bridge._translate.pytorch import plumbing
from bridge._translate.pytorch.fingerprint import attributes
from bridge._translate.pytorch.stock import is_stock, stock_name
from bridge._translate.source import MISSING, Definition, Source, definition_of, own_functions

Function = ast.FunctionDef | ast.Lambda

_ALWAYS = {"__init__", "__post_init__", "__call__", "__getitem__", "__len__", "__iter__", "forward"}
# Questions about how PyTorch is running, whose answer in JAX is no.
_NEVER = {
    f"torch.{name}"
    for name in [
        "is_scripting",
        "is_tracing",
        "is_compiling",
        "is_dynamo_compiling",
        "is_exporting",
        "is_available",
        "is_initialized",
        "is_autocast_enabled",
        "is_in_onnx_export",
    ]
}


class Program:
    def __init__(self) -> None:
        self.definitions: dict[ast.AST, Definition] = {}
        self.used = set(_ALWAYS)  # The names that the code reads as attributes.
        self.settings: dict[str, object] = {}
        self._parents: dict[ast.AST, ast.AST] = {}
        self._seen: dict[int, object] = {}
        self._constants: dict[Function, dict[str, bool | None]] = {}
        self._held: set[type] = set()
        self._read: set[ast.AST] = set()
        self._bound = functools.cache(bound_names)
        # Each is asked many times about every node.
        self.scopes, self.resolve = functools.cache(self._scopes), functools.cache(self._resolve)
        self.folded, self.classes = functools.cache(self._folded), functools.cache(self._classes)
        self._by_line = functools.cache(self._functions_by_line)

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

    def add(self, value: Any) -> None:
        if id(value) in self._seen or value is MISSING:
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
        elif type(value) in (list, tuple) or isinstance(value, dict):
            for each in dict.values(value) if isinstance(value, dict) else value:
                self.add(each)
        elif isinstance(value, type) or inspect.isfunction(value):
            if is_stock(value) or is_library(value.__module__) or records.is_output(value):
                return
            try:
                self.index(definition_of(value))
            except Untranslatable:  # It is reported if the written code needs it.
                return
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
                self.definition(self._parents[node], None) is None
            ):
                yield node

    def is_unused(self, node: ast.AST) -> bool:
        return isinstance(node, ast.FunctionDef) and node.name not in self.used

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

    def _folded(self, node: ast.expr) -> bool | None:
        """The answer to a question about PyTorch itself, or about a device."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            answer = self.folded(node.operand)
            return None if answer is None else not answer
        if isinstance(node, ast.BoolOp):
            answers, decides = list(map(self.folded, node.values)), isinstance(node.op, ast.Or)
            return decides if decides in answers else None if None in answers else not decides
        if isinstance(node, ast.Name):
            return self._constant(node)
        if isinstance(node, ast.Attribute):
            setting = False if node.attr == "is_cuda" else self.settings.get(node.attr)
            return setting if isinstance(setting, bool) and isinstance(node.ctx, ast.Load) else None
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            return self._compared(node.left, node.ops[0], node.comparators[0])
        if not isinstance(node, ast.Call):
            return None
        function = self.resolve(node.func)
        if function is isinstance:
            return (
                False
                if all(map(self.is_absent, getattr(node.args[1], "elts", node.args[1:])))
                else None
            )
        if function is hasattr and isinstance(node.args[1], ast.Constant):
            owner = self.resolve(node.args[0])
            is_known = isinstance(owner, types.ModuleType) and is_stock(owner)
            return hasattr(owner, str(node.args[1].value)) if is_known else None
        return False if stock_name(function) in _NEVER or plumbing.is_never(function) else None

    def is_absent(self, node: ast.expr) -> bool:
        """Whether this names another whole model of the same file, which this one does not hold."""
        value = self.resolve(node)
        is_whole = isinstance(value, type) and plumbing.is_pretrained(value)
        return is_whole and not any(issubclass(each, value) for each in self._held)

    def _constant(self, name: ast.Name) -> bool | None:
        """A variable that is assigned once, an answer of that kind."""
        scope = self.scope_of(name) if isinstance(name.ctx, ast.Load) else None
        return self._answers(scope).get(name.id) if scope else None

    def _answers(self, scope: Function) -> dict[str, bool | None]:
        if scope not in self._constants:
            found = self._constants[scope] = {}
            names = [
                getattr(n, "id", None) or n.arg  # type: ignore[union-attr]
                for n in ast.walk(scope)
                if isinstance(n, ast.arg)
                or (isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
            ]
            for node in ast.walk(scope):
                if (
                    isinstance(node, ast.Assign)
                    and names.count(name := getattr(node.targets[0], "id", "")) == 1
                ):
                    found[name] = self.folded(node.value)
        return self._constants[scope]

    def _compared(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> bool | None:
        settings: Mapping[str, object] = self.settings
        value = settings.get(getattr(left, "attr", ""), MISSING)
        if ast.unparse(left).endswith("device.type"):
            value = "cpu"
        if value is MISSING or not isinstance(operator, ast.Eq | ast.NotEq | ast.In | ast.NotIn):
            return None
        try:
            other = ast.literal_eval(right)
        except ValueError:
            return None
        is_equal = value in other if isinstance(operator, ast.In | ast.NotIn) else value == other
        return is_equal == isinstance(operator, ast.Eq | ast.In)

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def definition(self, node: ast.AST, *default: None) -> Any:
        """The innermost definition that holds `node`."""
        found = (self.definitions.get(each) for each in (node, *self.ancestors(node)))
        return next(filter(None, found), *default)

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
            )  # type: ignore[attr-defined]
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        definition = self.definition(node, None)
        if not isinstance(root, ast.Name) or definition is None or self.scope_of(root):
            return MISSING
        value = definition.resolve(node)
        return getattr(builtins, root.id, MISSING) if value is MISSING and root is node else value

    def node_of(self, function: Any) -> Function | None:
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
            found = [n for n in found if (n.body.lineno, n.body.col_offset) in spans]  # type: ignore[union-attr]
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
                return next((each for each in methods if each.name == name), None)
        return None
