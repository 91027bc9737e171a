"""Calling the constructor of a base class, which may be a stock layer."""

from __future__ import annotations

import ast

from bridge._translate.hoisting import calls
from bridge._translate.hoisting.dialect import Given, Unsupported
from bridge._translate.hoisting.fitting import needed
from bridge._translate.hoisting.printer import Context, Printer
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Unit
from bridge._translate.hoisting.syntax import (
    bind,
    is_super_call,
    positional_names,
)


def base_call(printer: Printer, unit: Unit, node: ast.AST) -> str | None:
    """`super().__init__(...)`, or nothing if the base class is the framework's own."""
    call = node.value if isinstance(node, ast.Expr) else node
    if not isinstance(node, ast.Expr) or not any(
        is_super_call(call, n) for n in (printer.scope.name, "__init__")
    ):
        return None
    assert isinstance(call, ast.Call)
    if printer.scope.name != "__init__":
        return ""
    if unit.stock is not None:
        given = printer.given(call, positional_names(unit.stock.cls))
        if given.spread:
            raise Unsupported("spell out the arguments that ** passes to the stock layer")
        return stock_base(printer.context, unit, given)
    if unit.base is None or unit.base.cls is None:
        return ""
    found = bind(call, positional_names(unit.base.cls))
    keeps = calls.keeps_name(unit.base)
    named = {n: printer(v) for n, v in found.named.items() if n != "name" or keeps}
    count = found.positional.index("name") if "name" in found.positional and not keeps else None
    positional = [named.pop(name) for name in found.positional[:count]]
    spread = [f"**{printer(value)}" for value in found.spread]
    return call_text(
        "super().__init__",
        [*positional, *map(printer, found.rest)],
        named | forwarded(unit.base),
        *spread,
    )


def stock_base(context: Context, unit: Unit, given: Given) -> str:
    """The call of a stock layer's constructor, in its subclass."""
    assert unit.stock is not None
    given.callee = "super().__init__"
    given.args.pop("name", None)
    given.widths = stock_need(context, unit)
    return unit.stock.make(given)


def stock_need(context: Context, unit: Unit) -> dict[str, str]:
    if unit.stock is None or unit.cls is None or not unit.stock.needs_width:
        return {}
    facts = context.program.facts
    uses = [use for key, every in facts.uses.items() for use in every if key is not None]
    uses = [u for u in uses if isinstance(u.module, unit.cls) and u.method == "__call__"]
    widths = {use.key: unit.stock.widths(use)["in_features"] for use in uses}
    first = next(iter(uses[0].arguments), "") if uses else ""
    need = needed(unit, ("__call__", first), "in_features", widths, is_input=True)
    return {"in_features": need.name}


def forwarded(base: Unit) -> dict[str, str]:
    return {need.name: need.name for need in base.needs.values()} | {"rngs": "rngs"}
