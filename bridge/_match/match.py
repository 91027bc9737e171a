"""Finding a plan: search under one reading of the models after another, and write down the best."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bridge._core.progress import Progress
from bridge._graph.nodes import Graph
from bridge._graph.shortening import shortened
from bridge._match import adapters, formulas
from bridge._match.attempt import Attempt, Reading
from bridge._match.integers import paired_integers
from bridge._match.outcome import Outcome
from bridge._match.plain import plain, weights_in
from bridge._match.task import Match, Task
from bridge._match.units import Unit


def match(task: Task, progress: Progress) -> Match:
    weights = [weights_in(graph) for graph in task.graphs]
    integers = paired_integers(task, weights)
    ours = {**task.arrays[1], **{path: task.arrays[0][origin] for path, origin in integers.items()}}
    graphs = (
        plain(task.graphs[0], weights[0], task.arrays[0]),
        plain(task.graphs[1], weights[1], ours),
    )
    rng = np.random.default_rng(1)
    inputs = {i: d.typical(rng, task.graphs[0].inputs[i].shape) for i, d in task.domains.items()}
    best: Attempt | None = None
    for forms in _forms(graphs, bool(task.hints.steps)):
        attempt = _without_repeats(task, Reading(forms, inputs), progress)
        attempt = attempt or Attempt(task, Reading(forms, inputs), progress)
        best = attempt if best is None or attempt.reach > best.reach else best
        if best.is_found:
            break
    assert best is not None
    if not best.is_found:
        retries = (Attempt(task, reading, progress) for reading in _retries(task, best))
        best = next((attempt for attempt in retries if attempt.is_found), best)
    progress(stage="Writing the plan")
    outcome = Outcome(task, integers)
    return outcome.success(best) if best.is_found else outcome.failure(best)


def _without_repeats(task: Task, reading: Reading, progress: Progress) -> Attempt | None:
    """A search of each distinct block once. Hints may tell one block from another."""
    short = None if any(task.hints) else shortened(reading.graphs)
    if short is None:
        return None
    attempt = Attempt(task, reading._replace(short=short), progress)
    return attempt if attempt.is_found and not attempt.uses_constants else None


def _forms(graphs: tuple[Graph, Graph], has_recipes: bool) -> Iterator[tuple[Graph, Graph]]:
    """The graphs as they are, and with the matrices that they compute taken as arrays."""
    source, target = (adapters.folded(graph) or graph for graph in graphs)
    computes = [bool(formulas.find(graph)) for graph in (source, target)]
    as_arrays = (formulas.as_arrays(source), formulas.as_arrays(target)) if any(computes) else None
    if as_arrays and not all(computes) and not has_recipes:
        yield as_arrays
        as_arrays = None
    yield graphs
    if all(computes) and (source, target) != graphs:
        yield source, target
    if as_arrays:
        yield as_arrays


def _retries(task: Task, failed: Attempt) -> Iterator[Reading]:
    """What failed may be only what a mask excludes, the probe itself, or the way to a sum."""
    reading, given = failed.reading, task.examples.arrays[0]
    unmasked = {i: task.domains[i].without_holes(value) for i, value in reading.inputs.items()}
    if any(not np.array_equal(unmasked[i], reading.inputs[i]) for i in unmasked):
        yield reading._replace(inputs=unmasked)
    if failed.checker.saw_non_finite:
        yield reading._replace(inputs={i: given[i] for i in task.domains}, gentle=True)
    sums = [
        sorted(
            len(piece.terms)
            for piece in side.pieces
            if isinstance(piece, Unit) and len(piece.terms) > 1
        )
        for side in (failed.models.source, failed.models.target)
    ]
    if sums[0] != sums[1]:
        yield reading._replace(summed=False)
