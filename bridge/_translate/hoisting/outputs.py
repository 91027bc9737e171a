"""The `out_features` that a module sets for a parent that cannot tell them otherwise."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

from bridge._translate.hoisting import fitting
from bridge._translate.hoisting.facts import (
    Step,
    first_width,
)
from bridge._translate.hoisting.fitting import Term, matching
from bridge._translate.hoisting.program import Site
from bridge._translate.hoisting.syntax import (
    last_name,
    own_attribute,
    targets_of,
)
from bridge._translate.hoisting.vocabulary import Vocabulary
from bridge._translate.hoisting.widths import Widths
from bridge._translate.source import MISSING


def output_width(widths: Widths) -> str:
    """The width of the module's output, as the end of its constructor can tell it."""
    samples = []
    for activation in widths.scope.activations:
        uses = [u for u in widths.facts.uses.get(activation.key, ()) if u.method == "__call__"]
        samples += [(activation.steps[-1], first_width(use.output)) for use in uses[:1]]
    if not samples:
        reason = "no example calls this module, so the width of its output cannot be told"
        widths.scope.refuse(widths.scope.node, reason)
        return "None"
    sites = [s for s in reversed(widths.scope.sites.values()) if s.kind == "layer"]
    words = Vocabulary(widths.scope, widths.scope.body[-1], samples)
    terms = [
        *(t for s in sites for t in widths.outputs(s)),
        *words.convincing(samples),
        *widths.known(),
    ]
    term = matching(samples, terms) or fitting.piecewise(
        samples, words.conditions(), lambda part: matching(part, terms)
    )
    term = term or matching(samples, _told_at_the_end(widths, sites))
    term = term or fitting.combined(samples, terms)
    return term.text() if term else widths.argument(widths.scope.node, "out_features", samples)


def _told_at_the_end(widths: Widths, sites: list[Site]) -> Iterator[Term]:
    """The `out_features` of each of the model's own layers, or of the last in a list."""
    by_holder: dict[str, list[Site]] = {}
    for site in (s for s in sites if s.stock is None and all(u.cls for u in s.units)):
        statement = widths.scope.statement_of(site.node)
        value = getattr(statement, "value", statement)
        is_added = isinstance(value, ast.Call) and last_name(value) == "append"
        for target in [vars(value)["func"].value] if is_added else targets_of(statement):
            is_item = is_added or isinstance(value, ast.List | ast.ListComp)
            if own_attribute(target) and widths.scope.source.parents[site.node] in (
                (value,) if is_item else (statement,)
            ):
                holder = ast.unparse(target) + ("[-1]" if is_item else "")
                by_holder.setdefault(holder, []).append(site)
    for holder, makers in by_holder.items():
        nodes = {site.node for site in makers}
        term = Term(f"{holder}.out_features".format, functools.partial(_last_width, widths, nodes))
        for site in makers:
            term = widths.telling(site, term)
        yield term


def _last_width(widths: Widths, nodes: set[ast.expr], step: Step) -> object:
    made = [m for m in step.activation.made if m.node in nodes]
    use = widths.facts.first_use(made[-1]) if made else None
    return first_width(use.output) if use else MISSING
