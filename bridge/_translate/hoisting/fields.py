"""A dataclass module's fields, as the parameters of its constructor."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import inspect
import re

from flax import nnx

from bridge._translate.edits import reads
from bridge._translate.hoisting.body import Body
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.printer import Context, Printer
from bridge._translate.hoisting.program import Unit
from bridge._translate.hoisting.signatures import (
    Parameter,
    annotation,
)
from bridge._translate.hoisting.syntax import own_attribute
from bridge._translate.hoisting.units import fields_of
from bridge._translate.source import MISSING
from bridge._translate.values import Unspellable, is_same


def field_parameters(context: Context, unit: Unit) -> list[Parameter]:
    """A Linen class's fields, as parameters."""
    found = []
    written = {
        ast.unparse(node.target): (member, node)
        for member in reversed(list(unit.lineage()))
        for node in vars(member.definition.node)["body"]
        if isinstance(node, ast.AnnAssign)
    }
    for name, field in fields_of(unit).items():
        member, node = written.get(name, (None, None))
        if node is None and not _keeps_stock_field(context, unit, name, field):
            continue
        is_near = member is not None and member.definition.source is unit.definition.source
        printer = context.printer_at(
            member.definition if member and is_near else unit.definition,
            node if node and is_near else ast.Pass(),
        )
        parameter = Parameter(name, is_keyword=field.kw_only is True)
        if node is not None and is_near:
            parameter.annotation = annotation(printer, node.annotation)
            lines = printer.scope.text.commented(node, [Line("")])
            comments = [c.lstrip("# ") for c in [*lines[0].above, lines[0].beside] if c]
            parameter.comment = f"# {' '.join(comments)}" if comments else ""
        parameter.default = _default(
            context, printer, field, node.value if node and is_near else None, unit
        )
        found.append(parameter)
    return sorted(found, key=lambda p: p.is_keyword)


def _default(
    context: Context,
    printer: Printer,
    field: dataclasses.Field[object],
    node: ast.expr | None,
    unit: Unit,
) -> str | None:
    factory = field.default_factory
    if field.default is dataclasses.MISSING and factory is dataclasses.MISSING:
        return None
    namespace = printer.scope.definition.namespace
    names = (
        reads(node) - {a.arg for a in ast.walk(node) if isinstance(a, ast.arg)} if node else set()
    )
    is_known = all(namespace.get(n, MISSING) is not MISSING or hasattr(builtins, n) for n in names)
    if node is not None and is_known and not re.search(r"\bfield\(", ast.unparse(node)):
        return Body(printer).printer(node)
    try:
        return printer.spell(field.default if factory is dataclasses.MISSING else factory())
    except Unspellable as error:
        printer.scope.refuse(node or unit.definition.node, str(error))
        return "..."


def _keeps_stock_field(
    context: Context, unit: Unit, name: str, field: dataclasses.Field[object]
) -> bool:
    """Of a stock layer's fields, a subclass keeps those that it has a use for."""
    stock = next((member.stock for member in unit.lineage() if member.stock), None)
    if any(own_attribute(n) == name for u in unit.lineage() for s in u.scopes for n in s.nodes):
        return True
    instances = (m for m in context.program.facts.modules.values() if isinstance(m, unit.cls or ()))
    if any(not is_same(getattr(m, name), field.default) for m in instances):
        return True
    new = getattr(nnx, stock.new.removeprefix("nnx."), None) if stock else None
    is_plain = not callable(field.default) and not name.endswith(("general", "dilated", "_cls"))
    return new is not None and is_plain and name in inspect.signature(new.__init__).parameters
