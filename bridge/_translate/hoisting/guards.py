"""Making a layer only in the configurations that call it."""

from __future__ import annotations

import ast

from bridge._translate.edits import reads
from bridge._translate.hoisting import fitting
from bridge._translate.hoisting.flow import is_dynamic
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.syntax import own_attribute, targets_of
from bridge._translate.hoisting.vocabulary import Vocabulary


def guarded(printer: Printer, node: ast.stmt, lines: list[Line]) -> list[Line]:
    """The old frameworks give no weights to a layer that is never called, but NNX would."""
    site = printer.scope.sites.get(getattr(node, "value", node))
    name = next(filter(None, map(own_attribute, targets_of(node))), None)
    if site is None or name is None or site.kind != "layer" or not site.made:
        return lines
    if site.stock is not None and not site.stock.has_weights:
        return lines
    uses = printer.scope.program.facts.uses
    samples = [(made.step, made.key in uses and made.key is not None) for made in site.made]
    if all(is_used for _, is_used in samples):
        return lines
    if _is_only_applied(printer, name):
        if site.stock is not None and site.stock.new == "nnx.Linear":
            return []  # Its uses are written as products.
        made = lines[-1].text.removeprefix(f"self.{name} = ")
        lines[-1].text = f"self.{name} = {printer.helper('without_weights')}({made})"
        return lines
    conditions = _conditions_on(printer, name)
    if fitting.varies(samples):
        conditions += Vocabulary(printer.scope, node, samples).conditions()
    term = fitting.matching(samples, [*conditions, *map(fitting.opposite, conditions)])
    if term is None:
        return lines
    guard = Line(f"if {term.text()}", lines, above=lines[0].above)
    lines[0].above = []
    return [guard]


def _conditions_on(printer: Printer, name: str) -> list[fitting.Term]:
    """The tests of the module's settings under which its methods call a layer."""
    methods = [
        s
        for s in (printer.scope.owner.scopes if printer.scope.owner else [])
        if s is not printer.scope
    ]
    calls = [
        (m, n) for m in methods for n in m.nodes if own_attribute(getattr(n, "func", None)) == name
    ]
    tests = [
        {
            ast.unparse(a.test)
            for a in m.ancestors(n)
            if isinstance(a, ast.If | ast.IfExp)
            and reads(a.test) == {"self"}
            and not is_dynamic(m, a.test, or_modal=True)
        }
        for m, n in calls
    ]
    common = set.intersection(*tests) if tests else set()
    return [fitting.expression(test) for test in sorted(common) if f"self.{name}" not in test]


def _is_only_applied(printer: Printer, name: str) -> bool:
    """Whether the layer only ever runs on another's weights."""
    methods = [
        s
        for s in (printer.scope.owner.scopes if printer.scope.owner else [])
        if s is not printer.scope
    ]
    found = [m.source.parents[n] for m in methods for n in m.nodes if own_attribute(n) == name]
    return bool(found) and all(getattr(parent, "attr", "") == "apply" for parent in found)
