"""A width that runs through a constructor's loop."""

from __future__ import annotations

import ast
import itertools

from bridge._translate.hoisting import fitting
from bridge._translate.hoisting.candidates import Candidates
from bridge._translate.hoisting.facts import (
    Step,
)
from bridge._translate.hoisting.fitting import Samples, Term, matching
from bridge._translate.hoisting.lines import Line
from bridge._translate.hoisting.program import Site
from bridge._translate.hoisting.syntax import (
    COMPREHENSIONS,
    atom,
    unused_name,
)
from bridge._translate.hoisting.units import fields_of
from bridge._translate.hoisting.vocabulary import Vocabulary
from bridge._translate.source import MISSING


def running_width(
    widths: Candidates, site: Site, samples: Samples, producers: list[Term]
) -> Term | None:
    """A variable that starts before the loop, and that each layer leaves for the next."""
    around = list(widths.scope.ancestors(site.node))
    loops = [node for node in around if isinstance(node, ast.For | ast.While)]
    statement = widths.scope.statement_of(site.node)
    is_list = (
        isinstance(getattr(statement, "value", None), ast.ListComp)
        and around[0] is vars(statement)["value"]
    )
    items = next((node for node in around if isinstance(node, COMPREHENSIONS)), None)
    if items is not None and not (is_list and widths.scope.role in ("constructor", "factory")):
        is_list = False  # Only there can a comprehension become a loop.
        if (term := _along_comprehension(widths, site, items, samples, producers)) is not None:
            return term
    if not (loops or is_list):
        return None
    top = loops[-1] if loops else statement
    runs = [list(run) for _, run in itertools.groupby(samples, lambda s: s[0].activation)]
    starts = [
        (next(step for step in run[0][0].activation.steps if step.node is top), run[0][1])
        for run in runs
    ]
    updates = [(a[0], b[1]) for run in runs for a, b in itertools.pairwise(run)]
    current = dict(samples)
    if all(fitting.equal(current[step], value) for step, value in updates):
        return None
    own = Term(lambda: name, lambda step: current.get(step, MISSING))
    words = Vocabulary(widths.scope, site.node, updates)
    siblings = [
        s
        for s in widths.scope.sites.values()
        if top in widths.scope.ancestors(s.node) and s.kind == "layer"
    ]
    givers = [*widths.outputs(site), *producers, *(t for s in siblings for t in widths.outputs(s))]
    update = matching(updates, [*givers, *words.convincing(updates)])
    update = update or fitting.combined(updates, [own, *givers, *words.integers()])
    if update is None:
        return None
    name, first = _free_name(widths), _start(widths, site, top, starts, producers)
    widths.before.setdefault(top, []).append(Line(f"{name} = {first}", width=name))
    place = site.node if site in widths.holders else statement
    widths.after.setdefault(place, []).append(Line(f"{name} = {update.text()}", width=name))
    last = {run[-1][0].activation: (run[-1][0].time, update.value(run[-1][0])) for run in runs}

    def final(step: Step) -> object:
        time, value = last.get(step.activation, (step.time, MISSING))
        return (
            value if time < step.time and top not in widths.scope.ancestors(step.node) else MISSING
        )

    widths.running.insert(0, Term(lambda: name, final))
    return own


def _along_comprehension(
    widths: Candidates,
    site: Site,
    items: ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp,
    samples: Samples,
    producers: list[Term],
) -> Term | None:
    """Each layer is as wide as the item before it says. The comprehension is given both."""
    scope, generator = widths.scope, items.generators[0]
    statement = scope.statement_of(site.node)
    if len(items.generators) > 1 or generator.ifs or generator.iter in widths.rewritten:
        return None

    def beginning(sample: tuple[Step, object]) -> Step:
        steps = (s for s in sample[0].activation.steps if s.time < sample[0].time)
        return [s for s in steps if s.node in (statement, scope.node)][-1]

    runs = {step: list(run) for step, run in itertools.groupby(samples, beginning)}
    updates = [(a[0], b[1]) for run in runs.values() for a, b in itertools.pairwise(run)]
    siblings = [scope.sites[node] for node in ast.walk(items) if node in scope.sites]
    givers = [term for s in siblings if s.kind == "layer" for term in widths.outputs(s)]
    words = Vocabulary(scope, site.node, updates)
    update = matching(updates, [*givers, *words.convincing(updates)]) if updates else None
    if update is None:
        return None
    starts = [(step, run[0][1]) for step, run in runs.items()]
    name, first = _free_name(widths), _start(widths, site, statement, starts, producers)
    target, source = ast.unparse(generator.target), widths.printer(generator.iter)
    if update.text() == target:
        pairs = f"itertools.pairwise(({first}, *{atom(source)}))"
    else:
        before = f"({first}, *({update.text()} for {target} in {source}))"
        pairs = f"zip({before}, {source}, strict=False)"
    widths.rewritten |= {generator.target: f"{name}, {target}", generator.iter: pairs}
    current = dict(samples)
    term = Term(lambda: name, lambda step: current.get(step, MISSING))
    widths.running.insert(0, term)
    return term


def _start(
    widths: Candidates, site: Site, top: ast.AST, starts: Samples, producers: list[Term]
) -> str:
    words = Vocabulary(widths.scope, top, starts)
    terms = [*producers, *widths.running, *widths.known(), *words.convincing(starts)]
    terms += widths.inputs(starts[0][0])
    term = matching(starts, terms) or matching(starts, widths.told(site, starts))
    if term is None and fitting.varies(starts):
        term = fitting.combined(starts, [*terms, *words.integers()])
    elif term is None:
        term = fitting.constant(starts[0][1])
    return term.text() if term else widths.argument(site, "in_features", starts)


def _free_name(widths: Candidates) -> str:
    taken = {line.width or "" for lines in widths.before.values() for line in lines}
    return unused_name("features", {*taken, *widths.scope.locals, *fields_of(widths.unit)})
