"""The classes to write, what their constructors gain, and the sites that make layers."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING

from bridge._translate.draft import Problem
from bridge._translate.hoisting.dialect import Stock
from bridge._translate.hoisting.facts import Made
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.syntax import (
    is_super_call,
)
from bridge._translate.source import Definition

if TYPE_CHECKING:
    from bridge._translate.hoisting.program import Scope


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


def calls_base(unit: Unit, constructor: str) -> bool:
    """Whether a class's layers include those that its base class makes."""
    if unit.base is None:
        return False
    own = {scope.name: scope for scope in unit.scopes}
    makers = [
        scope.name
        for base in unit.base.lineage()
        for scope in base.scopes
        if scope.role in ("constructor", "method") or base.stock
    ]
    return (
        not makers
        or any(
            name not in own or any(is_super_call(node, name) for node in own[name].nodes)
            for name in makers
        )
        or constructor == "__init__"
    )


def fields_of(unit: Unit) -> Mapping[str, dataclasses.Field[object]]:
    """A Linen class's fields."""
    if unit.cls is None or not dataclasses.is_dataclass(unit.cls):
        return {}
    fields = dataclasses.fields(unit.cls)
    return {f.name: f for f in fields if f.init and f.name not in ("parent", "name")}


def extends_stock(unit: Unit) -> bool:
    """Whether a subclass of a stock layer still runs that layer."""
    own = next((scope for scope in unit.scopes if scope.name == "__call__"), None)
    return unit.stock is not None and (
        own is None or any(is_super_call(n, "__call__") for n in own.nodes)
    )


def adjusts_weights(scope: Scope) -> bool:
    """Whether it is a stock layer's `param`, overridden to change the weights in each call."""
    owner = scope.owner
    is_stock = owner is not None and owner.stock is not None and not owner.method("__call__")
    return is_stock and scope.is_method and scope.name == "param"
