"""Cutting both graphs at the values that they share.

The target is evaluated in order. Whenever one of its values is one of the source's, it goes on
from the source's, so that errors never add up and each segment starts from equal inputs.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bridge._check.judge import Trial, judge
from bridge._check.pair import Cut, Pair, cuts_at_outputs
from bridge._check.weights import Point
from bridge._graph import indexmap, outputs
from bridge._graph.evaluate import FILL, Array, is_fill, is_picked_matrices
from bridge._graph.indexmap import IndexMap
from bridge._graph.nodes import Kind, Node, ancestors

# Two spellings of one value agree to this in float64, with room for a few cancelled digits.
_EQUAL = 1e-9
# How much the few operations between two cuts can magnify the rounding of a constant.
_MAGNIFIED = 8
_CANDIDATES = 4
# After a small real difference every later value is close, and each costs more to rule out.
_MOST_MISSES = 24


class Segment(NamedTuple):
    """What both graphs compute between earlier cuts and this one.

    Attributes:
        free: The source's nodes at the earlier cuts.
        source: Its other nodes, in order; likewise `target`.
        border: The target's nodes at the earlier cuts.
    """

    cut: Cut
    free: list[Node]
    source: list[Node]
    target: list[Node]
    border: list[Node]


class Cuts:
    """The cuts that show at one point. Each is a guess until its segment has been checked.

    Attributes:
        run: The values there, with the target's taken from the source's at each cut.
        inner: The cuts, by the target's node, in its order.
        ends: Those at the outputs, and then at the state.
        outputs: Which output is which.
    """

    def __init__(self, pair: Pair, point: Point) -> None:
        self.pair, self.point = pair, point
        self.inner: dict[Node, Cut] = {}
        self.links: dict[Node, tuple[Node, IndexMap]] = {}
        self.sources: Counter[Node] = Counter()
        self.run = pair.run(point, pair.lenient, links=self.links)
        slack = max(pair.slack(*pair.nodes).values(), default=0.0)
        self._tolerance = max(_EQUAL, _MAGNIFIED * slack)
        self._layouts: dict[tuple[tuple[int, ...], ...], list[IndexMap]] = defaultdict(list)
        self._misses = 0
        self._cut()
        theirs, ours = (
            {name: self.run.value(node) for name, node in graph.outputs.items()}
            for graph in pair.graphs
        )
        self.outputs = outputs.pair(ours, theirs, pair.subject.examples.transposed)
        self.ends = cuts_at_outputs(pair, self.outputs)
        for source, target in pair.state.values():
            if source.shape == target.shape:
                error = outputs.error_between(self.run.value(target), self.run.value(source))
                self.ends.append(Cut(source, target, IndexMap.reshaping(target.shape), error))

    @property
    def twins(self) -> dict[Node, Node]:
        return {node: cut.source for node, cut in self.inner.items()}

    @property
    def are_ends_paired(self) -> bool:
        counts = {len(graph.outputs) + len(self.pair.state) for graph in self.pair.graphs}
        return counts == {len(self.ends)}

    def _can_be_cut(self, node: Node) -> bool:
        if not (node.is_float and Kind.DATA in node.kind and node.inputs and node.size):
            return False
        if node.op in ("cast", "apply") or node in self.pair.given or node in self.pair.random:
            return False
        if is_picked_matrices(node):
            return False
        is_rearranged = len(node.moved) == 1 and node.inputs[0].size <= node.size
        return not is_rearranged or node.op == "gather"

    def _cut(self) -> None:
        by_size: dict[int, list[Node]] = defaultdict(list)
        for node in filter(self._can_be_cut, self.pair.nodes[0]):
            by_size[node.size].append(node)
        tables = {
            size: np.array([_summary(self.run.value(node)) for node in nodes])
            for size, nodes in by_size.items()
        }
        for node in filter(self._can_be_cut, self.pair.nodes[1]):
            if node.size not in tables or not (summary := _summary(self.run.value(node)))[0]:
                continue
            distances = (np.abs(tables[node.size] - summary) / summary[[0, 1, 1]]).max(1)
            near = [
                (distances[i], by_size[node.size][i])
                for i in np.flatnonzero(distances <= self._tolerance)
            ]
            # Of equal values, such as a ReLU's and a cap's that is not reached, take the likest.
            near.sort(
                key=lambda c: (max(c[0], _EQUAL / 100), c[1].op != node.op, self.sources[c[1]])
            )
            candidates = (
                self._match(other, node, distance) for distance, other in near[:_CANDIDATES]
            )
            if cut := next(filter(None, candidates), None):
                self.inner[node], self.links[node] = cut, (cut.source, cut.layout)
                self.sources[cut.source] += 1
                del self.run.values[node]

    def _match(self, source: Node, target: Node, distance: float) -> Cut | None:
        theirs, ours = self.run.value(source), self.run.value(target)
        known = self._layouts[source.shape, target.shape]

        def layouts() -> Iterator[IndexMap]:
            yield IndexMap.reshaping(target.shape)
            yield from known
            yield from itertools.islice(indexmap.transpositions(source.shape, target.shape), 24)
            if distance <= _EQUAL and (layout := indexmap.by_rank(theirs, ours)):
                yield layout

        floor = _summary(theirs)[1] / source.size
        for layout in layouts():
            moved = layout.apply(theirs)
            corner = (slice(3),) * ours.ndim  # Most wrong layouts show at once.
            if _error(ours[corner], moved[corner], floor) > self._tolerance:
                continue
            cut = Cut(source, target, layout, _error(ours, moved, floor))
            if cut.error <= _EQUAL or (cut.error <= self._tolerance and self._is_rounding(cut)):
                if not layout.keeps_order and layout not in known:
                    known.insert(0, layout)
                return cut
        return None

    def _is_rounding(self, cut: Cut) -> bool:
        """Whether the rounded constants since the last cuts explain an error of this size."""
        if self._misses > _MOST_MISSES:
            return False
        segment = self.segment(cut)
        free = {node: self.run.value(node) for node in segment.free}
        differs = judge(self.trial(segment, self.point, free)).differs
        self._misses = self._misses + 1 if differs else 0
        return not differs

    def trial(
        self,
        segment: Segment,
        point: Point,
        free: Mapping[Node, Array] | None = None,
        lenient: bool | None = None,
        is_extreme: bool = False,
    ) -> Trial:
        """A segment at a point. Without `free` values, it gets those that the source computes."""
        lenient = self.pair.lenient if lenient is None else lenient
        nodes = segment.source, segment.target
        return Trial(
            self.pair, [segment.cut], nodes, point, free or {}, self.links, lenient, is_extreme
        )

    def drop(self, cut: Cut) -> None:
        """Two values that were equal by chance."""
        del self.inner[cut.target], self.links[cut.target]
        self.sources -= Counter([cut.source])

    def segment(self, cut: Cut, opened: Collection[Node] = ()) -> Segment:
        """At the source's nodes in `opened`, the segment goes on to the cuts before them."""

        def is_border(node: Node) -> bool:
            return node is not cut.target and node in self.links

        ours = ancestors([cut.target], is_border)
        border = list(filter(is_border, ours))
        twins = {self.links[node][0] for node in border}

        def is_free(node: Node) -> bool:
            return (
                node in self.sources
                and node not in opened
                and (node is not cut.source or node in twins)
            )

        theirs = ancestors([cut.source, *twins], is_free)
        return Segment(
            cut,
            list(filter(is_free, theirs)),
            list(itertools.filterfalse(is_free, theirs)),
            list(itertools.filterfalse(is_border, ours)),
            border,
        )


def _summary(value: Array) -> Array:
    """Three sums that do not depend on the layout. A mask's fills are left out."""
    flat = (
        (value.real + value.imag if value.dtype.kind == "c" else value)
        .ravel("K")
        .astype(np.float64, copy=False)
    )
    with np.errstate(all="ignore"):
        if not (square := flat @ flat) < FILL:
            flat = flat[~(is_fill(flat) | np.isnan(flat))]
            square = flat @ flat
    return np.array([square**0.5, np.abs(flat).sum(), flat.sum()])


def _error(ours: Array, theirs: Array, floor: float) -> float:
    with np.errstate(all="ignore"):
        error = (np.abs(ours - theirs) / (np.abs(theirs) + floor)).max()
    return float(error) if np.isfinite(error) else outputs.error_between(ours, theirs)
