"""Integer arrays that the output reads, such as a permutation. They are copied as they are."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

from bridge._core.leaves import is_key
from bridge._graph.nodes import first_uses
from bridge._graph.statistics import statistics_of
from bridge._match.task import Task


def paired_integers(task: Task, weights: Sequence[Collection[str]]) -> dict[str, str]:
    """The source's path by the target's: by hint, else by shape and order of use."""
    groups: dict[Hashable, tuple[list[str], list[str]]] = {}
    for side, (graph, function) in enumerate(zip(task.graphs, task.functions, strict=True)):
        counters = {s.counter for s in statistics_of(function.model).values()}
        read = first_uses(graph)
        for leaf in sorted(read, key=read.__getitem__):
            path = leaf.params["path"]
            is_stream = is_key(leaf) or function.model[path].collection == "rngs"
            if not (is_stream or path in weights[side] or path in counters):
                groups.setdefault((leaf.shape, leaf.dtype), ([], []))[side].append(path)
    found: dict[str, str] = {}
    hints = task.hints.paths
    for theirs, ours in groups.values():
        if len(theirs) == len(ours):
            found.update(zip(ours, theirs, strict=True))
        found.update({path: hints[path] for path in ours if hints.get(path) in theirs})
    return found
