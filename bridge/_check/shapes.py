"""Comparing the models at other shapes, and finding the smallest at which they differ."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bridge._check import landmarks
from bridge._check.cuts import Cuts
from bridge._check.divergence import first_difference
from bridge._check.findings import OtherShape, Shapes
from bridge._check.judge import judge_models
from bridge._check.masks import nothing_excluded
from bridge._check.pair import Pair, cuts_at_outputs
from bridge._check.resizing import AllLarger, Axes, Resizer
from bridge._check.weights import Point
from bridge._check.witness import VISIBLE
from bridge._graph import outputs
from bridge._graph.domains import domains_of
from bridge._graph.nodes import Graph
from bridge._graph.shortening import shortened
from bridge._graph.thinning import CannotThin, thinned

# In nanoseconds of evaluation: what any shape may take, and what one that a literal points at may.
_CHEAP, _AFFORDABLE = 2e8, 6e9
_WORTH_THINNING = 3e7
# All shapes together may take this much, or so many times the example's work.
_BUDGET, _BUDGET_IN_EXAMPLES = 8e9, 6
_MOST_INPUT_ELEMENTS = 2**25
# Up to here every size is tried for the smallest that differs, since parity is not monotonic.
_COUNTED = 12


class _Way(NamedTuple):
    """How to evaluate a shape.

    Attributes:
        limit: The most work that it may take.
        has_holes: Whether masks exclude anything. A hole could hide the edge of a window.
        thin: Whether to keep only a few positions; with `None`, if that saves much.
    """

    limit: float
    has_holes: bool = False
    thin: bool | None = None


class _Grown(NamedTuple):
    """Both models' nodes with some axes at a larger size, and what that changed."""

    axes: Axes
    size: int
    nodes: landmarks.Sides
    traits: landmarks.Traits


class _Result(NamedTuple):
    error: float
    pair: Pair
    point: Point
    is_thin: bool


class OtherShapes:
    """The check at other shapes, for models that agree at the example's.

    Attributes:
        agreed: The shapes at which they agree too.
        skipped: Those that were too costly.
        one_sided: Some that only the source takes.
        found: The smallest that differs, along the first free axis where one does.
    """

    def __init__(self, cuts: Cuts, may_shorten: bool) -> None:
        self._may_shorten = may_shorten
        self._base, self._weights = cuts.pair, cuts.point.weights
        self._resizer = Resizer(cuts.pair)
        self._left = max(_BUDGET, _BUDGET_IN_EXAMPLES * cuts.pair.work)
        self.agreed: list[Shapes] = []
        self.skipped: list[Shapes] = []
        self.found = next(filter(None, self._climbs()), None)
        self.skipped += self._resizer.too_long
        self.one_sided = self._resizer.one_sided

    def _nodes(self, axes: Axes, size: int) -> landmarks.Sides:
        return _nodes_of(self._resizer.trace(axes, size) or ())

    def _climbs(self) -> Iterator[OtherShape | None]:
        # For a deep model, tracing is most of the work, so one trace stands for several.
        if self._may_shorten and (larger := self._resizer.all_larger()):
            nodes = _nodes_of(larger.graphs)
            grown = [self._grown(axes, size, nodes) for axes, size in larger.sizes.items()]
            # If a loop or a window changed, the axes are tried one by one.
            is_plain = not any(each.traits.has_loops or each.traits.has_strides for each in grown)
            if is_plain and self._agree_when_all_grow(larger):
                yield from (self._climb(each, is_larger_done=True) for each in grown)
                return
        for axes, size in self._resizer.free_axes():
            each = self._grown(axes, size, self._nodes(axes, size))
            yield self._climb(each, is_larger_done=False)

    def _grown(self, axes: Axes, larger: int, nodes: landmarks.Sides) -> _Grown:
        size = self._resizer.size(axes[0])
        traits = landmarks.traits_of(self._resizer.nodes, nodes, size, larger)
        return _Grown(axes, larger, nodes, traits)

    def _agree_when_all_grow(self, larger: AllLarger) -> bool:
        short = shortened(larger.graphs)
        if short is None or (pair := self._pair(short.graphs)).work > self._left:
            return False
        self._left -= pair.work
        if _error(pair, Point(pair.typical_inputs(1), self._weights)) != 0:
            return False
        self.agreed.append(larger.shapes)
        return True

    def _climb(self, grown: _Grown, is_larger_done: bool) -> OtherShape | None:
        axes, larger, nodes, traits = grown
        size = self._resizer.size(axes[0])
        cheap = max(_CHEAP, 4 * self._base.work)
        ladder = [
            (n, _Way(cheap, n == larger)) for n in landmarks.small_sizes(traits, size, larger)
        ]
        if traits.has_positions:
            if far := landmarks.far_size(traits, size, larger):
                ladder.append((far, _Way(cheap)))
                nodes = [*nodes, *self._nodes(axes, far)]
            limits = landmarks.limit_sizes(nodes, size, larger, far or 0)
            ladder += [(n, _Way(_AFFORDABLE)) for n in limits]
        agreed, reach = [size, larger] if is_larger_done else [size], 0
        for n, way in ladder:
            # A thinned sequence keeps both sides of each limit, so it stands for shorter ones.
            if n in agreed or n < reach:
                continue
            result = self._evaluate(axes, n, way)
            if result and result.error and result.is_thin and not self._is_thinning_fair(axes):
                way = way._replace(thin=False)
                result = self._evaluate(axes, n, way)
            if result and result.error:
                return self._smallest(axes, agreed, n, result, way)
            if result:
                agreed.append(n)
                reach = n if result.is_thin and n > larger else reach
                self.agreed.append(self._resizer.shapes(axes, n))
        return None

    def _is_ambiguous(self, size: int) -> bool:
        """Whether an axis of this size could not be told from the model's own widths."""
        return any(width and width % size == 0 for width in self._resizer.widths)

    def _evaluate(self, axes: Axes, size: int, way: _Way) -> _Result | None:
        """`None` if the models do not take that size, or if it costs too much."""
        if (graphs := self._resizer.trace(axes, size)) is None:
            return None
        if self._may_shorten and (short := shortened(graphs)) is not None:
            result = self._evaluated(short.graphs, axes, size, way)
            if result is None or not result.error:
                return result
            way = way._replace(limit=math.inf)  # A difference counts only in the whole models.
            self._left = math.inf
        return self._evaluated(graphs, axes, size, way)

    def _evaluated(
        self, graphs: tuple[Graph, Graph], axes: Axes, size: int, way: _Way
    ) -> _Result | None:
        pair = whole = self._pair(graphs)
        is_long = whole.work > max(_WORTH_THINNING, 2 * self._base.work)
        if (is_long if way.thin is None else way.thin) and not self._is_ambiguous(size):
            kept = landmarks.positions(whole.nodes, size)
            with contextlib.suppress(CannotThin):
                pair = self._pair((thinned(graphs[0], size, kept), thinned(graphs[1], size, kept)))
        shapes = self._resizer.shapes(axes, size)
        is_huge = sum(map(math.prod, shapes.values())) > _MOST_INPUT_ELEMENTS
        if is_huge or pair.work > min(way.limit, self._left):
            self.skipped.append(shapes)
            return None
        self._left -= pair.work
        inputs = pair.typical_inputs(size)
        if not way.has_holes:
            inputs = {i: pair.domains[i].without_holes(value) for i, value in inputs.items()}
        point = Point(inputs, self._weights)
        error = _error(pair, point)
        return None if error is None else _Result(error, pair, point, pair is not whole)

    def _pair(self, graphs: tuple[Graph, Graph]) -> Pair:
        subject, domains = self._base.subject, dict(self._base.domains)
        # A longer input allows longer lengths. Otherwise inputs are what they were.
        for i, domain in domains_of(subject.examples, *graphs).items():
            if i in domains and domain.sort is domains[i].sort:
                domains[i] = domain
        pair = Pair(subject, graphs, domains)
        if self._base.is_pinned:
            return Pair(subject, graphs, domains, nothing_excluded(pair))
        return pair

    def _is_thinning_fair(self, axes: Axes) -> bool:
        """Thinning can tell two equal models apart, but then it does at a small size too."""
        sizes = itertools.count(landmarks.SHORTEST_THINNED)
        size = next(itertools.filterfalse(self._is_ambiguous, sizes))
        self._left += _AFFORDABLE

        def differs(thin: bool) -> bool:
            result = self._evaluate(axes, size, _Way(_AFFORDABLE, thin=thin))
            return result is not None and result.error > 0

        return not differs(True) or differs(False)

    def _smallest(
        self, axes: Axes, agreed: list[int], size: int, result: _Result, way: _Way
    ) -> OtherShape:
        skipped, self._left = list(self.skipped), math.inf

        def differs(n: int) -> bool:
            """If it does, `n` is the smallest so far."""
            nonlocal size, result
            limit = _CHEAP if self._is_ambiguous(n) and n > _COUNTED else _AFFORDABLE
            found = self._evaluate(axes, n, way._replace(limit=max(limit, 4 * self._base.work)))
            if found is None or not found.error:
                return False
            size, result = n, found
            return True

        counted = range(1, min(size, _COUNTED + 1))
        if not any(differs(n) for n in counted if n not in agreed):
            low = max(n for n in (0, *agreed, *counted) if n < size)
            # Most differences begin right at a literal, which saves the halving.
            for limit in landmarks.limits_of(result.pair.nodes, low):
                for n in (limit + 2, limit + 1, limit, limit - 1):
                    if low < n < size and not differs(n):
                        low = n
            while size - low > 1:
                middle = (low + size) // 2
                if self._is_ambiguous(middle) and middle + 1 < size:
                    middle += 1
                low = low if differs(middle) else middle
        self.skipped = skipped
        difference = first_difference(Cuts(result.pair, result.point), result.error)
        return OtherShape(self._resizer.shapes(axes, size), size, difference)


def _nodes_of(graphs: Iterable[Graph]) -> landmarks.Sides:
    return [graph.nodes for graph in graphs]


def _error(pair: Pair, point: Point) -> float | None:
    """Zero if the outputs agree; `None` if the size is beyond both models' tables."""
    run = pair.run(point, pair.lenient)
    theirs, ours = (
        {name: run.value(node) for name, node in graph.outputs.items()} for graph in pair.graphs
    )
    if pair.is_outside_tables(run):
        return None
    pairings = outputs.pair(ours, theirs, pair.subject.examples.transposed)
    ends = cuts_at_outputs(pair, pairings)
    if not len(ends) == len(ours) == len(theirs):
        return np.inf
    usual = [{node.shape for node in graph.outputs.values()} for graph in pair.subject.graphs]
    if usual[0] == usual[1] and any(len(cut.source.shape) != len(cut.target.shape) for cut in ends):
        return np.inf  # As when one squeezes a batch of one away.
    if max(cut.error for cut in ends) <= VISIBLE:
        return 0.0
    error = judge_models(pair, ends, point).error
    return error if error > VISIBLE else 0.0
