"""The state that a call writes, as pairs of nodes that should be equal."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from bridge._check.subject import Subject
from bridge._graph.evaluate import Array
from bridge._graph.nodes import Node, Origin
from bridge._graph.statistics import statistics_of
from bridge._plan import steps as recipes
from bridge._plan.plan import entries_of


def written(subject: Subject, side: int) -> dict[str, Node]:
    """The new value of each float array that the call writes, but for running sums."""
    graph, model = subject.graphs[side], subject.functions[side].model
    sums = {s.hidden for s in statistics_of(model).values() if s.hidden != s.value}
    return {
        path: node
        for path, node in graph.state.items()
        if node.is_float and path in graph.weights and path not in sums
    }


def state_pairs(subject: Subject) -> dict[str, tuple[Node, Node]]:
    """The plan must make the target's new state of the source's. What it lacks is pooled."""
    (source, target), theirs, ours = subject.graphs, written(subject, 0), written(subject, 1)
    sums = {
        s.hidden for s in statistics_of(subject.functions[1].model).values() if s.hidden != s.value
    }
    found, carried = {}, set()
    for path, steps in entries_of(subject.plan).steps.items() if subject.plan else ():
        names, leaf = recipes.sources_of(steps), target.weights[path]
        new = [source.state.get(name, source.weights[name]) for name in names]
        is_written = path in ours or not theirs.keys().isdisjoint(names)
        if (
            not is_written
            or not leaf.is_float
            or path in sums
            or ours.get(path, leaf).shape != leaf.shape
        ):
            continue

        def planned(
            *arrays: Array, names: list[str] = names, steps: recipes.Steps = steps
        ) -> Array:
            return np.asarray(
                recipes.run(steps, dict(zip(names, arrays, strict=True)).__getitem__, np)
            )

        found[path] = (
            _applied(planned, new, leaf.shape),
            _applied(np.asarray, [ours.get(path, leaf)], leaf.shape),
        )
        carried.update(names)
    rest = (
        [
            node
            for path, node in theirs.items()
            if path not in carried and _changes(subject, 0, path)
        ],
        [node for path, node in ours.items() if path not in found and _changes(subject, 1, path)],
    )
    if any(rest):
        name = next((path for path in ours if path not in found), next(iter(theirs), ""))
        found[name] = _pooled(rest[0]), _pooled(rest[1])
    return found


def _changes(subject: Subject, side: int, path: str) -> bool:
    """A framework's `scan` hands back every array, taken apart and stacked again."""
    pending = [subject.graphs[side].state[path]]
    while pending:
        node = pending.pop()
        if node.inputs and not node.moved:
            return True
        pending += node.moved
    return False


def _pooled(nodes: Sequence[Node]) -> Node:
    """All their values in order of size, since one model may stack what the other keeps apart."""

    def pool(*arrays: Array) -> Array:
        return np.sort(np.concatenate([np.zeros(0), *(array.ravel() for array in arrays)]))

    return _applied(pool, nodes, (sum(node.size for node in nodes),))


def _applied(
    function: Callable[..., Array], inputs: Sequence[Node], shape: tuple[int, ...]
) -> Node:
    dtype = np.dtype(next((node.dtype for node in inputs if node.is_float), np.float32))
    origin = inputs[0].origin if inputs else Origin()
    return Node("apply", tuple(inputs), {"function": function}, shape, dtype, origin)
