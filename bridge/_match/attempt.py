"""Finding a plan: search on one input after another, then write down what was found."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge._core.errors import listing
from bridge._core.leaves import is_inexact, is_key, to_host
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._graph.domains import Domain
from bridge._graph.examples import Examples
from bridge._graph.function import Function
from bridge._graph.nodes import Graph as Captured
from bridge._graph.nodes import first_uses
from bridge._graph.statistics import settled, statistics_of
from bridge._match import crossing, probes, statistics
from bridge._match.derive import Derivation
from bridge._match.search import BudgetSpent, Search
from bridge._match.side import Side, bits
from bridge._match.trace import Graph
from bridge._match.units import Unit
from bridge._plan import steps as recipes
from bridge._plan.plan import Plan


class Task(NamedTuple):
    """Each tuple is the source's, then the target's. `hints` has source paths by target path."""

    functions: tuple[Function, Function]
    graphs: tuple[Captured, Captured]
    examples: Examples
    domains: Mapping[int, Domain]
    hints: Mapping[str, str]


class Obstacle(NamedTuple):
    """Why a search that reached the outputs still gives no plan."""

    sentence: str
    source_path: str | None = None
    target_path: str | None = None


class Guess(NamedTuple):
    """How far a failed search got: its input, and both models' arrays by path.

    Attributes:
        homeless: The target's weights at that depth which nothing in the source fits.
        spent_budget: The number of tries, if they ran out.
    """

    inputs: Mapping[int, np.ndarray]
    arrays: tuple[dict[str, Any], dict[str, Any]]
    homeless: list[str]
    spent_budget: int | None


@dataclasses.dataclass(frozen=True)
class Match:
    """A plan, which is only partial if there is a `guess` or an `obstacle`."""

    plan: Plan
    guess: Guess | None = None
    obstacle: Obstacle | None = None
    leftovers: Sequence[str] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()


def match(task: Task, progress: Progress) -> Match:
    rng = np.random.default_rng(1)
    inputs = {i: d.typical(rng, task.graphs[0].inputs[i].shape) for i, d in task.domains.items()}
    first = _Attempt(task, inputs, progress)
    attempts = _retries(task, first, progress)
    attempt = first if first.found else next((each for each in attempts if each.found), first)
    progress(stage="Writing the plan")
    return attempt.result() if attempt.found else attempt.failure()


def _retries(task: Task, first: _Attempt, progress: Progress) -> Iterator[_Attempt]:
    """What failed may be the probe itself, or only what a mask excludes."""
    given, domains = task.examples.arrays[0], task.domains
    unmasked = {i: domains[i].without_holes(value) for i, value in first.inputs.items()}
    if any(not np.array_equal(unmasked[i], first.inputs[i]) for i in unmasked):
        yield _Attempt(task, unmasked, progress)
    # Probes can overflow, or disturb a fixed table.
    buffers = [_buffers(function.model) for function in task.functions]
    if first.search.saw_non_finite:
        yield _Attempt(task, {i: given[i] for i in domains}, progress, buffers, gentle=True)
    elif any(buffers):
        yield _Attempt(task, first.inputs, progress, buffers)


def _floats(model: Model) -> set[int]:
    return {i for i, array in enumerate(model._arrays) if is_inexact(array)}


def _buffers(model: Model) -> list[int]:
    entries = model._layout.entries
    return [i for i in _floats(model) if entries[i].collection not in ("params", "batch_stats")]


class _Attempt:
    """One search. `fixed` has the float arrays that are taken as constants, on each side."""

    def __init__(
        self,
        task: Task,
        inputs: Mapping[int, np.ndarray],
        progress: Progress,
        fixed: Sequence[list[int]] = ([], []),
        gentle: bool = False,
    ) -> None:
        self.task, self.inputs, self._fixed = task, inputs, fixed
        self.models = task.functions[0].model, task.functions[1].model
        self.arrays = [settled(model, model._arrays) for model in self.models]
        self.source, self.target = self._side(0), self._side(1)
        self.integers = self._pair_integers()
        if self.integers:
            self.target = self._side(1)
        probes.fill_with_probes(self.source, self.arrays[0], gentle)
        self.search = Search(self.source, self.target, task.hints, task.examples.transposed)
        progress(stage="Matching weights")
        try:
            self.found, self.spent = self.search.run(progress), False
        except BudgetSpent:
            self.found, self.spent = False, True

    def _side(self, number: int) -> Side:
        model, examples = self.models[number], self.task.examples
        data = [
            examples.target_array(i, self.inputs) if number else self.inputs.get(i, given)
            for i, given in enumerate(examples.arrays[number])
        ]
        weights = _floats(model).difference(self._fixed[number])
        graph = Graph(self.task.graphs[number], self.arrays[number], weights, data)
        return Side(graph, model.paths(), model._layout.entries)

    def _pair_integers(self) -> dict[str, str]:
        """Integer arrays that the output reads pair up by hint, else by shape and order of use."""
        groups: dict[Any, tuple[list[str], list[str]]] = {}
        for number, (side, model) in enumerate(
            zip((self.source, self.target), self.models, strict=True)
        ):
            counters = {s.counter for s in statistics_of(model).values()}
            captured, read = self.task.graphs[number], first_uses(self.task.graphs[number])
            for name, leaf in sorted(
                zip(model.paths(), side.graph.leaves, strict=True),
                key=lambda item: read.get(captured.weights[item[0]], 0),
            ):
                is_data = not (leaf.is_float or is_key(leaf.value) or name in counters)
                if is_data and captured.weights[name] in read and model[name].collection != "rngs":
                    groups.setdefault((leaf.shape, leaf.dtype), ([], []))[number].append(name)
        found: dict[str, str] = {}
        hints = self.task.hints
        for theirs, ours in groups.values():
            if len(theirs) == len(ours):
                found.update(zip(ours, theirs, strict=True))
            found.update({name: hints[name] for name in ours if hints.get(name) in theirs})
        for ours_name, theirs_name in found.items():
            self.arrays[1][self.models[1]._layout.index[ours_name]] = self.models[0][
                theirs_name
            ].value
        return found

    def _leftovers(self, derived: Derivation) -> tuple[list[str], list[str]]:
        """The source's parameters that are not used, and the target's that are not filled."""
        layout = self.models[1]._layout
        names = (layout.names[i] for i in layout.by_collection.get("params", ()))
        return derived.unused(self.models[0]), [name for name in names if name not in derived.steps]

    def failure(self) -> Match:
        search = self.search
        # Not zeros, with which a residual branch would vanish and seem to agree.
        store = self.target.machine.store
        store[:] = np.random.default_rng(2).random(len(store), np.float32) / 8
        for choices in (*(decision.choices for decision in search.best), search.guess):
            for number, choice in choices.items():
                search.fill(number, choice)
        derived = Derivation(self.source, self.target, search.best)
        for addresses, value in derived.silenced:
            self.source.machine.store[addresses] = value
        placed = {number for decision in search.best for number in decision.choices} | set(
            search.guess
        )
        upstream = bits(self.target.upstream[search.checkpoints[len(search.best)].node])
        homeless = (self.target.name_of(self.target.units[i]) for i in upstream if i not in placed)
        guess = Guess(
            self.inputs,
            (self._probed(0, self.source), self._probed(1, self.target)),
            list(dict.fromkeys(homeless)),
            search.budget if self.spent else None,
        )
        return Match(
            derived.plan(*self.models), guess, leftovers=_listed(*self._leftovers(derived))
        )

    def _probed(self, number: int, side: Side) -> dict[str, Any]:
        machine, arrays = side.machine, []
        for leaf, array in zip(side.graph.leaves, self.arrays[number], strict=True):
            if leaf in machine.start:
                array = (
                    machine.region(leaf) if leaf.dtype.kind == "c" else machine.region(leaf).real
                )
            arrays.append(array)
        model = self.models[number]
        return dict(zip(model.paths(), settled(model, arrays), strict=True))

    def _undetermined(self) -> list[str]:
        """Units that the example reaches but does not depend on, so that any choice passes."""
        ends = [*self.target.graph.outputs.values(), *self.target.graph.branches]
        found: list[str] = []
        for decision in self.search.decisions:
            inert = (
                n for n in decision.inert if not self.search.matters(n, decision.choices[n], ends)
            )
            units = [
                self.target.units[n]
                for n in inert
                if not self.search._is_hinted(self.target.units[n])
            ]
            # One product alone is what is left over.
            if len(units) > 1 or not all(isinstance(unit, Unit) for unit in units):
                found += map(self.target.name_of, units)
        return list(dict.fromkeys(found))

    def result(self) -> Match:
        source, target = self.models
        undetermined = self._undetermined()
        derived = Derivation(self.source, self.target, self.search.decisions)
        for ours, theirs in self.integers.items():
            derived.steps[ours] = [{"op": "source", "path": theirs}]
        warnings = derived.follow_hints({**self._namesakes(), **self.task.hints}, source, target)
        crossing.uncross(derived.steps, self.task.functions, self.task.hints)
        notes = statistics.complete(derived.steps, source, target)
        plan = derived.plan(source, target)
        if undetermined:
            sentence = (
                f"the output does not depend on {listing(undetermined)} for this example, so "
                "their place cannot be told. Give a longer or more varied example, or hints="
            )
            return Match(plan, obstacle=Obstacle(sentence, target_path=undetermined[0]))
        if obstacle := self._unpaired(derived) or _lost(plan, source):
            return Match(plan, obstacle=obstacle)
        one_sided = _one_sided(plan, derived.invented, target)
        return Match(plan, warnings=[*warnings, *one_sided[0]], notes=[*notes, *one_sided[1]])

    def _namesakes(self) -> dict[str, str]:
        """Parameters that neither model reads, and that both hold under one path."""
        unread = [
            {(path, leaf.shape) for path, leaf in graph.weights.items() if leaf not in read}
            for graph, read in zip(self.task.graphs, map(first_uses, self.task.graphs), strict=True)
        ]
        paths = sorted(path for path, _ in unread[0] & unread[1])
        return {path: path for path in paths if self.models[1][path].collection == "params"}

    def _unpaired(self, derived: Derivation) -> Obstacle | None:
        """What only one model holds and never reads is no obstacle: the checker reports it."""
        leftovers = self._leftovers(derived)
        is_read = any(
            graph.weights[name] in first_uses(graph)
            for graph, names in zip(self.task.graphs, leftovers, strict=True)
            for name in names
        )
        if not (derived.problems or is_read or all(leftovers)):
            return None
        sentence = "; ".join(derived.problems) or (
            "some parameters have no counterpart. A layer is missing or of another size, or "
            "the example never reaches them: then name each pair, as "
            "hints={target_path: source_path}"
        )
        return Obstacle(f"{sentence}. {'. '.join(_listed(*leftovers))}")


def _listed(unused: list[str], unfilled: list[str]) -> list[str]:
    lists = {"Target parameters not filled": unfilled, "Source parameters not used": unused}
    return [f"{title}: {listing(names, 40)}" for title, names in lists.items() if names]


def _lost(plan: Plan, source: Model) -> Obstacle | None:
    for steps, value in plan._requirements:
        (name,) = recipes.sources_of(steps)
        if (recipes.run(steps, lambda path: to_host(source[path].value), np) != value).any():
            sentence = (
                f"the target has no place for {name}, which is not all {value:g}, so weights "
                "would be lost. Add that bias or layer to the target"
            )
            return Obstacle(sentence, source_path=name)
    return None


def _one_sided(plan: Plan, invented: list[str], target: Model) -> tuple[list[str], list[str]]:
    """Warnings and notes on the arrays that only one model has."""
    warnings = [
        f"The target has no place for {recipes.sources_of(steps)[0]}. It is all {value:g} and is "
        "dropped, but could have changed in training."
        for steps, value in plan._requirements
    ]
    warnings += [
        f"The source has no counterpart for {name}, or for part of it. That is filled so as to "
        "have no effect, but can change in training."
        for name in dict.fromkeys(invented)
    ]
    kept = {name: target[name].collection for name in target if name not in plan._steps}
    if state := [name for name, collection in kept.items() if collection not in ("rngs", "params")]:
        warnings.append(
            "This state has no counterpart that the example reaches, and keeps the target's own "
            f"values: {listing(state)}."
        )
    streams = [name for name, collection in kept.items() if collection == "rngs"]
    notes = [f"Random streams keep the target's own values: {listing(streams, 4)}."]
    return warnings, notes if streams else []
