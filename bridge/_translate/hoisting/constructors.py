"""A class's `__init__`: its signature, the arguments that it keeps, and its base's call."""

from __future__ import annotations

import ast
import dataclasses
import re

from flax import nnx

from bridge._core.modes import MODE_FLAGS
from bridge._translate.hoisting import calls, flow
from bridge._translate.hoisting.bases import forwarded, stock_base
from bridge._translate.hoisting.body import Body
from bridge._translate.hoisting.classes import Parts
from bridge._translate.hoisting.dialect import Given, Unsupported
from bridge._translate.hoisting.fields import field_parameters
from bridge._translate.hoisting.lines import Line, as_text
from bridge._translate.hoisting.polish import polished
from bridge._translate.hoisting.printer import Context, Printer
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Unit
from bridge._translate.hoisting.signatures import (
    Parameter,
    listed,
    own_parameters,
    with_needs,
)
from bridge._translate.hoisting.syntax import mentions, negated, own_attribute
from bridge._translate.hoisting.units import calls_base, extends_stock, fields_of

# In a docstring, with the lines that continue it.
_NAME_ENTRY = re.compile(r'^( +)name: [^"\n]*\n(?:\1 +[^"\n]+\n)*', re.MULTILINE)


def constructor(context: Context, unit: Unit, parts: Parts, methods: list[Line]) -> list[Line]:
    own = [s for s in unit.scopes if s.role == "constructor"]
    printer = Printer(context, own[0]) if own else context.printer_at(unit.definition, ast.Pass())
    lines, start, fields = list(unit.lines or ()), [], fields_of(unit)
    base = (
        unit.base if unit.base and calls_base(unit, context.program.dialect.constructor) else None
    )
    if unit.cls is None:
        given = parts.given
    elif context.program.dialect.constructor != "__init__" or (
        fields and not unit.method("__init__")
    ):
        given = field_parameters(context, unit)
    elif own:
        given = [
            p for p in own_parameters(printer)[1:] if p.name != "name" or calls.keeps_name(unit)
        ]
    else:
        given = [Parameter("args", stars="*"), Parameter("kwargs", stars="**")] if base else []
    if unit in context.modal and not flow.mode_fields(unit):
        parts.mode = parts.mode or "False"
    is_same = base is not None and list(fields.items()) == list(fields_of(base).items())
    if (is_same or (unit.stock and not fields)) and not (lines or unit.uses_rngs or parts.mode):
        return []
    if own and own[0].name == "__init__":
        fields = {}
    if base is not None and fields:
        names = {p.name: p.name for p in field_parameters(context, base)}
        start.append(Line(call_text("super().__init__", [], names | forwarded(base))))
    elif base is not None and not own:
        start.append(Line(call_text("super().__init__", ["*args"], forwarded(base), "**kwargs")))
    elif fields and extends_stock(unit) and unit.stock is not None:
        names = {
            p.name: p.name
            for p in given
            if p.name in fields_of(Unit("", unit.definition, unit.stock.cls))
        }
        try:
            start.append(Line(stock_base(context, unit, Given(names, printer.helper))))
        except Unsupported as error:
            printer.scope.refuse(unit.definition.node, str(error))
    text = lines[:1] if own and ast.get_docstring(ast.Module(own[0].body, [])) else []
    if text and "name" not in [p.name for p in given]:
        text = [dataclasses.replace(text[0], text=_NAME_ENTRY.sub("", text[0].text))]
    lines = polished(lines[len(text) :], [p.name for p in given], unit)
    if fields or unit.cls is None:
        start = [*_stores(context, unit, printer, given, as_text([*lines, *methods])), *start]
    if parts.mode is not None:
        lines.append(
            Line(f"self.deterministic = {parts.mode}", beside="# train() and eval() set this.")
        )
    if unit.uses_rngs:
        lines.append(Line("self.rngs = rngs.fork()"))
    signature = listed([Parameter("self"), *with_needs(given, unit)])
    return [Line(f"def __init__({signature})", [*text, *start, *lines], above=[""])]


def _stores(
    context: Context, unit: Unit, printer: Printer, given: list[Parameter], code: str
) -> list[Line]:
    """The arguments that are read later become attributes."""
    lines, modules = [], context.program.facts.modules.values()
    instances = [m for m in modules if unit.cls and isinstance(m, unit.cls)]
    family = [
        u
        for u in context.program.units.values()
        if u is not unit and (unit in u.lineage() or u in unit.lineage())
    ]
    shared = {own_attribute(n) for u in family for s in u.scopes for n in s.nodes}
    inherited = (
        fields_of(unit.base)
        if unit.base and calls_base(unit, context.program.dialect.constructor)
        else {}
    )
    for name in (p.name for p in given if p.name not in inherited):
        values = [getattr(m, name, None) for m in instances]
        if unit.cls is None:
            values = [a.steps[0].names.get(name) for a in unit.scopes[0].activations]
        is_read = (
            mentions(code, f"self.{name}") or (name in shared and unit.cls) or name == "config"
        )
        if name in flow.mode_fields(unit):
            value = negated(name) if MODE_FLAGS[name] else name
            lines.append(
                Line(f"self.deterministic = {value}", beside="# train() and eval() set this.")
            )
        elif is_read or (unit.cls and _is_read_outside(context, unit, name)):
            if name in dir(nnx.Module):
                printer.scope.refuse(
                    unit.definition.node, f"NNX has a method named {name}. Rename the field"
                )
            lines.append(Line(f"self.{name} = {Body(printer).contained(name, values)}"))
    return lines


def _is_read_outside(context: Context, unit: Unit, name: str) -> bool:
    if name not in context.program.read_outside:
        return False
    for scope in list(context.program.scopes.values()):
        for node in scope.nodes:
            if (
                isinstance(node, ast.Attribute) and node.attr == name and not own_attribute(node)
            ) and any(isinstance(value, unit.cls or ()) for value in scope.values(node.value)[:4]):
                return True
    return False
