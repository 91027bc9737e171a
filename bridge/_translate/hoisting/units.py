"""Questions about the classes to write: their fields and their bases."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from bridge._translate.hoisting.program import Scope, Unit
from bridge._translate.hoisting.syntax import (
    is_super_call,
)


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
