"""The model's code as classes to write, scopes and sites, with what the traces saw in each."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
from collections.abc import Hashable, Iterator
from typing import Any

from bridge._translate.draft import Problem, Untranslatable
from bridge._translate.hoisting.dialect import Dialect, Stock
from bridge._translate.hoisting.facts import Facts, Made, Step
from bridge._translate.hoisting.instrument import Instruments
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.printing import text_of
from bridge._translate.hoisting.syntax import (
    Function,
    camel_case,
    inside,
    is_name,
    local_names,
    own_attribute,
    root_of,
    targets_of,
    unused_name,
)
from bridge._translate.source import MISSING, Definition, definition_of


@dataclasses.dataclass(eq=False)
class Need:
    """An argument that a constructor gains, because only its caller can know the value.

    Attributes:
        input: The method and parameter whose width it is, if it is one.
        values: By the key of each instance that was traced.
    """

    name: str
    input: tuple[str, str] | None
    values: dict[Hashable, object]
    is_optional: bool = False
    annotation: str = "int"


@dataclasses.dataclass(eq=False)
class Unit:
    """A module class, a function that becomes one, or a factory, which stays a function.

    Attributes:
        moving: The arguments whose values are known only when it is called.
        carried: By argument that is a factory, the flags that its layers must be called with.
        attributes: The names taken on `self`, and for the parameters and state, their kind.
        lines: What its methods add to `__init__`.
        fault: Why it cannot be written at all.
    """

    name: str
    definition: Definition
    cls: type | None = None
    base: Unit | None = None
    stock: Stock | None = None
    scopes: list[Scope] = dataclasses.field(default_factory=list)
    needs: dict[Hashable, Need] = dataclasses.field(default_factory=dict)
    moving: set[str] = dataclasses.field(default_factory=set)
    carried: dict[str, set[str]] = dataclasses.field(default_factory=dict)
    attributes: dict[str, str] = dataclasses.field(default_factory=dict)
    lines: list[Line] | None = None
    uses_rngs: bool = False
    fault: Problem | None = None

    def lineage(self) -> Iterator[Unit]:
        unit: Unit | None = self
        while unit is not None:
            yield unit
            unit = unit.base

    def method(self, name: str) -> Scope | None:
        return next((s for u in self.lineage() for s in u.scopes if s.name == name), None)


@dataclasses.dataclass(eq=False)
class Site:
    """An expression that makes a layer, a parameter or a piece of state.

    Attributes:
        kind: `layer`, `param`, `state`, `cache` or `dropout`. A `function` is a call of a function
            that makes layers, and a `reference` hands such a function to something else.
        others: The stock layers that it makes in other configurations, in place of `stock`.
        transforms: The `scan`, `vmap`, `stack` and `remat` calls around it, outermost first.
        passed: Keywords that each call of the layer gains: old nodes, or text.
        viewed: Likewise for layers that are inside it, and cannot be passed any.
        reference: How the method refers to it, once it is hoisted.
    """

    node: ast.expr
    scope: Scope
    kind: str
    units: list[Unit] = dataclasses.field(default_factory=list)
    stock: Stock | None = None
    cls: type | None = None
    transforms: list[tuple[str, ast.expr]] = dataclasses.field(default_factory=list)
    made: list[Made] = dataclasses.field(default_factory=list)
    passed: dict[str, ast.expr | str] = dataclasses.field(default_factory=dict)
    viewed: dict[str, ast.expr | str] = dataclasses.field(default_factory=dict)
    others: list[Stock] = dataclasses.field(default_factory=list)
    attribute: str = ""
    reference: str = ""


class Scope:
    """One function of the model."""

    def __init__(
        self,
        program: Program,
        node: Function,
        definition: Definition,
        parent: Scope | None = None,
        owner: Unit | None = None,
    ) -> None:
        self.program, self.node, self.definition = program, node, definition
        self.parent, self.owner = parent, owner
        self.source, self.text = definition.source, text_of(definition.source)
        self.nodes = list(inside(node))
        self.locals = local_names(node)
        self.activations = program.facts.activations.get(node, [])
        # `constructor`, `factory`, `method`, `layer` or `plain`; found with the sites.
        self.role = ""
        self.sites: dict[ast.AST, Site] = {}
        self.unit: Unit | None = owner
        self.dynamic: set[str] = set()
        self.modal: set[str] = set()
        self.carried: dict[str, dict[str, ast.expr | str]] = {}
        self._samples: dict[ast.AST, list[tuple[Step, object]]] = {}
        self._callees: dict[ast.AST, list[object]] = {}
        program.scopes[node] = self
        self.children = [
            Scope(program, inner, definition, self, owner)
            for inner in self.nodes
            if isinstance(inner, Function)
        ]

    @property
    def name(self) -> str:
        if isinstance(self.node, ast.FunctionDef):
            return self.node.name
        targets = targets_of(self.source.parents[self.node])
        return (getattr(targets[0], "id", "") if targets else "") or (
            "model" if self.node is self.program.entry else "layer"
        )

    @property
    def is_method(self) -> bool:
        return self.owner is not None and self.parent is None

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        """A lambda's one expression stands as a `return`."""
        if isinstance(self.node, ast.FunctionDef):
            return self.node.body
        return [ast.copy_location(ast.Return(self.node.body), self.node.body)]

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def with_inner(self) -> list[Scope]:
        """The functions inside it, and then itself."""
        return [*(inner for child in self.children for inner in child.with_inner()), self]

    def home_of(self, name: str) -> Scope | None:
        return next((scope for scope in self.outwards() if name in scope.locals), None)

    def resolve(self, node: ast.AST) -> Any:
        """The value of a dotted name that is not local, or `MISSING`."""
        return MISSING if self.home_of(root_of(node)) else self.definition.resolve(node)

    def kind_of(self, node: ast.AST) -> str | None:
        """The framework's word for a call, or for a decorator."""
        function = node.func if isinstance(node, ast.Call) else node
        if self.resolve(function) is functools.partial and isinstance(node, ast.Call) and node.args:
            kind = self.kind_of(node.args[0])
            return kind if kind in ("scan", "vmap", "remat", "jit") else None
        method = own_attribute(function)
        if method is not None and self.owner is not None and self.owner.method(method):
            return None
        return self.program.dialect.kind_of(self.resolve(function), method)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """What is around `node`, up to but without this function."""
        while (node := self.source.parents.get(node, self.node)) is not self.node:
            yield node

    def statement_of(self, node: ast.AST) -> ast.stmt:
        found = (n for n in [node, *self.ancestors(node)] if isinstance(n, ast.stmt))
        return next(found, self.body[0])

    def steps(self, node: ast.AST) -> list[Step]:
        """Each run of the statement, or of the comprehension's element, that `node` is in."""
        inner = node
        for outer in [] if isinstance(node, ast.stmt) else self.ancestors(node):
            if inner is getattr(outer, "elt", None) or (
                isinstance(outer, ast.DictComp) and inner is outer.value
            ):
                return self.program.facts.steps.get(vars(outer)["generators"][0], [])
            inner = outer
            if isinstance(outer, ast.stmt):
                break
        is_whole = isinstance(self.node, ast.Lambda) or not isinstance(inner, ast.stmt)
        return self.program.facts.steps.get(self.node if is_whole else inner, [])

    def samples(self, node: ast.AST) -> list[tuple[Step, object]]:
        if node not in self._samples:
            found = ((step, step.value(node)) for step in self.steps(node))
            self._samples[node] = [(step, value) for step, value in found if value is not MISSING]
        return self._samples[node]

    def values(self, node: ast.AST) -> list[object]:
        return [value for _, value in self.samples(node)]

    def callees(self, call: ast.AST) -> list[object]:
        """What a call called. Of the layers that one site made, the first stands for all."""
        if call not in self._callees:
            facts = self.program.facts
            found: dict[object, object] = {}
            for callee in (step.callees[call] for step in self.steps(call) if call in step.callees):
                kind: object = id(callee)
                if inspect.ismethod(callee):
                    kind = type(callee.__self__), callee.__func__
                found.setdefault(facts.origins.get(facts.keys.get(id(callee))) or kind, callee)
            self._callees[call] = list(found.values())
        return self._callees[call]

    def assignments(self, target: ast.AST) -> list[tuple[Scope, ast.expr]]:
        """What is assigned to a local name, or to an attribute of `self`, and where."""
        if isinstance(target, ast.Name):
            scopes = [home] if (home := self.home_of(target.id)) else []
        elif own_attribute(target) and self.owner is not None:
            scopes = [scope for unit in self.owner.lineage() for scope in unit.scopes]
        else:
            return []
        text = target.id if isinstance(target, ast.Name) else f"self.{own_attribute(target)}"
        return [(s, value) for s in scopes for value in s.assigned.get(text, ())]

    @functools.cached_property
    def assigned(self) -> dict[str, list[ast.expr]]:
        found: dict[str, list[ast.expr]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                for target in targets_of(node):
                    found.setdefault(ast.unparse(target), []).append(node.value)
        return found

    def refuse(self, node: ast.AST, reason: str) -> None:
        self.program.problems.setdefault(self, []).append(self.source.problem(node, reason))


class Program:
    """Attributes: exposed: The classes and functions that tell their output's width."""

    def __init__(
        self, dialect: Dialect, facts: Facts, instruments: Instruments, exposed: set[ast.AST]
    ) -> None:
        self.dialect, self.facts, self.instruments = dialect, facts, instruments
        self.exposed = exposed
        self.entry: ast.AST | None = None
        self.scopes: dict[ast.AST, Scope] = {}
        self.units: dict[ast.AST, Unit] = {}
        self.problems: dict[Scope, list[Problem]] = {}
        self.makers: dict[Hashable, Site] = {}
        self.read_outside: set[str] = set()
        self._classes: dict[type, Unit] = {}

    def class_unit(self, cls: type) -> Unit:
        cls = self.dialect.written_class(cls)
        if cls not in self._classes:
            definition = definition_of(cls)
            if definition.node not in self.units:
                self._add_class(cls, definition)
            self._classes[cls] = self.units[definition.node]
        return self._classes[cls]

    def _add_class(self, cls: type, definition: Definition) -> None:
        unit = self.units[definition.node] = Unit(cls.__name__, definition, cls)
        for base in cls.__bases__:
            if (stock := self.dialect.stock(base)) is not None:
                unit.stock = stock
            elif self.dialect.is_module_class(base) and not self.dialect.is_foreign(base):
                unit.base = unit.base or self.class_unit(base)
        assert isinstance(definition.node, ast.ClassDef)
        unit.scopes = [
            Scope(self, node, definition, owner=unit)
            for node in definition.node.body
            if isinstance(node, ast.FunctionDef)
        ]
        for scope in unit.scopes:
            for node in scope.nodes:
                if isinstance(node, ast.Attribute) and not is_name(node.value, "self"):
                    self.read_outside.add(node.attr)

    def scope_of(self, function: object) -> Scope | None:
        """The scope of one of the model's own functions or methods."""
        if inspect.ismethod(function) and self.dialect.is_module(function.__self__):
            cls = self.dialect.written_class(type(function.__self__))
            if self.dialect.stock(cls) or self.dialect.is_foreign(cls):
                return None
            return self.class_unit(cls).method(function.__name__)
        inner = inspect.unwrap(function) if inspect.isfunction(function) else None
        if not inspect.isfunction(inner) or self.dialect.is_library(inner.__globals__["__name__"]):
            return None
        if (node := self.instruments.known(inner)) in self.scopes:
            return self.scopes[node]
        try:
            definition = definition_of(function)
        except Untranslatable:  # It is reported if the written code names it.
            return None
        return self.function_scope(definition)

    def function_scope(self, definition: Definition) -> Scope:
        node = definition.node
        assert isinstance(node, Function)
        return self.scopes.get(node) or Scope(self, node, definition)

    def function_unit(self, scope: Scope) -> Unit:
        if scope.node not in self.units:
            name = scope.name
            if scope.role == "layer":
                taken = {unit.name for unit in self.units.values()} | {*scope.definition.namespace}
                name = camel_case(name.removesuffix("_fn")) or "Layer"
                taken -= {scope.name}
                name = unused_name(name if name not in taken else f"{name}Module", taken)
            self.units[scope.node] = Unit(name, scope.definition, scopes=[scope])
        return self.units[scope.node]
