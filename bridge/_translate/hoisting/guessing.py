"""The width of a layer that no trace called."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from bridge._translate.hoisting.facts import (
    first_width,
)
from bridge._translate.hoisting.fitting import matching, needed
from bridge._translate.hoisting.sites import arguments
from bridge._translate.hoisting.syntax import (
    own_attribute,
    targets_of,
)
from bridge._translate.hoisting.units import Site
from bridge._translate.hoisting.vocabulary import Vocabulary
from bridge._translate.source import MISSING

if TYPE_CHECKING:
    from bridge._translate.hoisting.widths import Widths


def guessed(widths: Widths, site: Site) -> str:
    """For a layer that no trace called: by the layer whose result the source hands to it."""
    statement = widths.scope.statement_of(site.node)
    name = next(filter(None, map(own_attribute, targets_of(statement))), None)
    for method in widths.unit.scopes if name else ():
        calls = [n for n in method.nodes if isinstance(n, ast.Call) and own_attribute(n.func)]
        mine = next((c for c in calls if own_attribute(c.func) == name and c.args), None)
        wanted = (
            {n.id for n in ast.walk(mine.args[0]) if isinstance(n, ast.Name)} if mine else set()
        )
        for call in reversed(calls[: calls.index(mine)] if mine else []):
            result = {ast.unparse(t) for t in targets_of(method.statement_of(call))}
            if not result & wanted and call not in ast.walk(mine or call):
                continue
            for home, value in method.assignments(call.func):
                other = home.sites.get(value)
                out = (
                    arguments(other).named.get(other.stock.out or "")
                    if other and other.stock
                    else None
                )
                if out is not None and out.lineno < site.node.lineno:
                    return widths.printer(out)
                if out is not None and all(
                    n.id == "self" for n in ast.walk(out) if isinstance(n, ast.Name)
                ):
                    return widths.printer(out)
    earlier = [s for s in widths.scope.sites.values() if s.node.lineno < site.node.lineno]
    if name is None:  # Layers that are kept in a list tend to run in the order of their making.
        for other in (
            s for s in reversed(earlier) if s.stock and s.stock.out in arguments(s).named
        ):
            return widths.outputs(other)[0].text()
    if widths.chosen:
        return widths.chosen[0]
    for other in reversed(earlier):
        used = [
            (m.step, first_width(u.output)) for m in other.made if (u := widths.facts.first_use(m))
        ]
        used = [(step, width) for step, width in used if width is not None]
        words = Vocabulary(widths.scope, other.node, used)
        if used and (term := matching(used, words.convincing(used))) is not None:
            return term.text()
    activations = widths.scope.activations
    if activations:
        steps = [(a, a.steps[0]) for a in activations]
        for term in widths.inputs(steps[0][1])[:1]:
            samples = [(s, v) for _, s in steps if (v := term.value(s)) is not MISSING]
            words = Vocabulary(widths.scope, site.node, samples)
            return (matching(samples, words.convincing(samples)) or term).text()
    return needed(widths.unit, ("__call__", ""), "in_features", {}).name


def remark_on(site: Site | None) -> str:
    """The comment for a layer whose width no trace saw."""
    if site is None or site.stock is None or not site.stock.needs_width:
        return ""
    is_seen = any(map(site.scope.program.facts.first_use, site.made))
    return "" if is_seen else "# Never run, so its input width is a guess."
