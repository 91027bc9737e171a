"""Trying other shapes: which axes are free, at which sizes, and the smallest that differs."""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from bridge._check import landmarks
from bridge._check.cuts import Cuts
from bridge._check.divergence import first_difference
from bridge._check.findings import OtherShape, Shapes
from bridge._check.judge import judge_models
from bridge._check.masks import nothing_excluded
from bridge._check.pair import Pair, cuts_at_outputs
from bridge._check.weights import Point
from bridge._check.witness import VISIBLE
from bridge._graph import outputs
from bridge._graph.capture import TooLong, capture
from bridge._graph.domains import domains_of
from bridge._graph.nodes import Graph, ancestors
from bridge._graph.thinning import CannotThin, thinned

# The axes that change together, as (position of the source's input, axis).
Axes = tuple[tuple[int, int], ...]

# In nanoseconds of evaluation: what any shape may take, and what one that a literal points at may.
_CHEAP, _AFFORDABLE = 2e8, 6e9
_WORTH_THINNING = 3e7
# All shapes together may take this much, or so many times the example's work.
_BUDGET, _BUDGET_IN_EXAMPLES = 8e9, 6
# Loops over the axis are unrolled, so a long one is traced only up to this many operations.
_MOST_OPERATIONS = 60_000
_MOST_INPUT_ELEMENTS = 2**25
# Up to here every size is tried for the smallest that differs, since parity is not monotonic.
_COUNTED = 12


class _Result(NamedTuple):
    """`error` is `None` where the models could not be evaluated."""

    error: float | None
    pair: Pair | None = None
    point: Point | None = None
    is_thin: bool = False


class OtherShapes:
    """The check at other shapes, for models that agree at the example's.

    Attributes:
        agreed: The shapes at which they agree too.
        skipped: Those that were too costly.
        one_sided: For each axis that only the source can change, one such shape.
        found: The smallest that differs, along the first free axis where one does.
    """

    def __init__(self, cuts: Cuts) -> None:
        self._base, self._weights = cuts.pair, cuts.point.weights
        self._subject, self._leaves = cuts.pair.subject, cuts.pair.graphs[0].inputs
        self._sizes = {size for side in cuts.pair.nodes for node in side for size in node.shape}
        self._traces: dict[tuple[Axes, int], tuple[Graph, Graph] | None] = {}
        self._left = max(_BUDGET, _BUDGET_IN_EXAMPLES * cuts.pair.work)
        self.agreed: list[Shapes] = []
        self.skipped: list[Shapes] = []
        self.found: list[OtherShape] = []
        self.one_sided: list[Shapes] = []
        self._refused: list[Shapes] = []
        for axes, size in self._free_axes():
            self._climb(axes, size)
            if self.found:
                break

    def _size(self, axes: Axes) -> int:
        return self._leaves[axes[0][0]].shape[axes[0][1]]

    def _shapes(self, axes: Axes, size: int) -> Shapes:
        return {
            i: tuple(
                size if (i, axis) in axes else n for axis, n in enumerate(self._leaves[i].shape)
            )
            for i in self._base.domains
        }

    def _free_axes(self) -> Iterator[tuple[Axes, int]]:
        """Each group of axes with which both models trace at another size, and that size."""
        every = [
            (i, axis) for i in self._base.domains for axis in range(len(self._leaves[i].shape))
        ]
        done: set[tuple[int, int]] = set()
        for first in every:
            size = self._size((first,))
            if first in done or not size:
                continue
            # Of the other parity, and if possible unlike every width, so that it can be followed.
            other = next(
                (n for n in range(size + 1, size + 8, 2) if n not in self._sizes), size + 1
            )
            self._refused.clear()
            alike = [each for each in every if each not in done and self._size((each,)) == size]
            for axes in _groups(first, alike, {i: len(self._leaves[i].shape) for i, _ in alike}):
                # A size may have to be a multiple, as an image's is of its patches.
                larger = next(
                    (n for n in dict.fromkeys((other, 2 * size)) if self._trace(axes, n)), None
                )
                if larger is not None:
                    done.update(axes)
                    yield axes, larger
                    break
            else:
                self.one_sided += self._refused[:1]

    def _trace(self, axes: Axes, size: int) -> tuple[Graph, Graph] | None:
        if (axes, size) not in self._traces:
            self._traces[axes, size] = self._captured(self._shapes(axes, size))
        return self._traces[axes, size]

    def _captured(self, shapes: Shapes) -> tuple[Graph, Graph] | None:
        examples, sides = (
            self._subject.examples,
            [[x.shape for x in g.inputs] for g in self._base.graphs],
        )
        for i, shape in shapes.items():
            sides[0][i] = shape
        for i, link in examples.links.items():
            if link.source in shapes:
                if (resized := link.resized(shapes[link.source])) is None:
                    return None
                sides[1][i] = resized.layout.shape
        graphs = []
        limit = max(_MOST_OPERATIONS, 4 * max(map(len, self._base.nodes)))
        for function, base, side in zip(
            self._subject.functions, self._base.graphs, sides, strict=True
        ):
            data = [
                old if leaf.shape == shape else jax.ShapeDtypeStruct(shape, leaf.dtype)
                for old, leaf, shape in zip(
                    function.inputs.arrays(), base.inputs, side, strict=True
                )
            ]
            try:
                with warnings.catch_warnings(action="ignore"):
                    graphs.append(capture(function, data, limit))
            except TooLong:
                self.skipped.append(shapes)
                return None
            except Exception:  # The user's code, which may refuse a shape in any way.
                self._refused += [shapes] if graphs else []
                return None
        is_empty = any(not node.size for graph in graphs for node in graph.outputs.values())
        return None if is_empty else (graphs[0], graphs[1])

    def _climb(self, axes: Axes, larger: int) -> None:
        size, graphs = self._size(axes), self._trace(axes, larger)
        assert graphs is not None
        nodes = [ancestors(graph.outputs.values()) for graph in graphs]
        traits = landmarks.traits_of(self._base.nodes, nodes, size, larger)
        agreed, reach = [size], 0

        def attempt(n: int, limit: float) -> bool:
            """Whether to go on."""
            nonlocal reach
            result = self._evaluate(axes, n, limit)
            if result.error and result.is_thin and not self._is_thinning_fair(axes):
                result = self._evaluate(axes, n, limit, may_thin=False)
            if result.error:
                self.found.append(self._smallest(axes, agreed, n, result))
            elif result.error is not None:
                agreed.append(n)
                reach = max(reach, n if result.is_thin else 0)
                self.agreed.append(self._shapes(axes, n))
            elif result.pair is not None:
                self.skipped.append(self._shapes(axes, n))
            return not result.error

        cheap = max(_CHEAP, 4 * self._base.work)
        if not all(attempt(n, cheap) for n in landmarks.small_sizes(traits, size, larger)):
            return
        if not traits.has_positions:
            return
        far = landmarks.far_size(traits, size, larger)
        if far and not attempt(far, cheap):
            return
        # What shows at a limit shows beyond it too, so the largest goes first.
        far_graphs = self._traces.get((axes, far or 0))
        later = [ancestors(graph.outputs.values()) for graph in far_graphs or ()]
        for n in landmarks.limit_sizes([*nodes, *later], size, larger, far or 0):
            if n > reach and n not in agreed and not attempt(n, _AFFORDABLE):
                return

    def _is_ambiguous(self, size: int) -> bool:
        """Whether an axis of this size could not be told from the model's own widths."""
        return any(other and other % size == 0 for other in self._sizes)

    def _evaluate(
        self, axes: Axes, size: int, limit: float, may_thin: bool = True, must_thin: bool = False
    ) -> _Result:
        is_huge = sum(map(math.prod, self._shapes(axes, size).values())) > _MOST_INPUT_ELEMENTS
        graphs = self._trace(axes, size)
        if graphs is None:
            return _Result(None)
        pair = whole = self._pair(graphs)
        is_thin = False
        if (
            may_thin
            and (must_thin or pair.work > max(_WORTH_THINNING, 2 * self._base.work))
            and not self._is_ambiguous(size)
        ):
            positions = landmarks.positions(pair.nodes, size)
            try:
                pair = self._pair(
                    (thinned(graphs[0], size, positions), thinned(graphs[1], size, positions))
                )
                is_thin = True
            except CannotThin:
                pass
        if is_huge or pair.work > min(limit, self._left) or (must_thin and not is_thin):
            return _Result(None, whole)
        self._left -= pair.work
        point = Point(pair.typical_inputs(size), self._weights)
        return _Result(_error(pair, point), pair, point, is_thin)

    def _pair(self, graphs: tuple[Graph, Graph]) -> Pair:
        domains = domains_of(self._subject.examples, *graphs)
        # A longer input allows longer lengths. Otherwise inputs are what they were.
        domains = {
            i: domains[i] if i in domains and domains[i].sort is d.sort else d
            for i, d in self._base.domains.items()
        }
        pair = Pair(self._subject, graphs, domains)
        return (
            Pair(self._subject, graphs, domains, nothing_excluded(pair))
            if self._base.is_pinned
            else pair
        )

    def _is_thinning_fair(self, axes: Axes) -> bool:
        """Thinning can tell two equal models apart, but then it does at a small size too."""
        size = next(
            n for n in itertools.count(landmarks.SHORTEST_THINNED) if not self._is_ambiguous(n)
        )
        self._left += _AFFORDABLE
        if not self._evaluate(axes, size, _AFFORDABLE, must_thin=True).error:
            return True
        return bool(self._evaluate(axes, size, _AFFORDABLE, may_thin=False).error)

    def _smallest(
        self, axes: Axes, agreed: Sequence[int], size: int, result: _Result
    ) -> OtherShape:
        self._left = math.inf

        def differs(n: int) -> bool:
            nonlocal size, result
            found = self._evaluate(
                axes, n, _CHEAP if self._is_ambiguous(n) and n > 64 else _AFFORDABLE, result.is_thin
            )
            if found.error is None and found.pair is not None and self._is_ambiguous(n):
                return False
            if found.error:
                size, result = n, found
            return bool(found.error)

        if not any(differs(n) for n in range(1, min(size, _COUNTED + 1)) if n not in agreed):
            low = max(n for n in (*agreed, min(size - 1, _COUNTED)) if n < size)
            assert result.pair is not None
            # Most differences begin right at a literal, which saves the halving.
            for guess in landmarks.limits_of(result.pair.nodes, low):
                for n in (guess + 2, guess + 1, guess, guess - 1):
                    if low < n < size and not differs(n):
                        low = n
            while size - low > 1:
                middle = (low + size) // 2
                middle += self._is_ambiguous(middle) and middle + 1 < size
                low = low if differs(middle) else middle
        assert result.pair is not None and result.point is not None and result.error
        self._left = _BUDGET
        difference = first_difference(Cuts(result.pair, result.point), result.error)
        return OtherShape(
            self._shapes(axes, size), size, dataclasses.replace(difference, point=result.point)
        )


def _groups(
    first: tuple[int, int], alike: list[tuple[int, int]], ranks: dict[int, int]
) -> Iterator[Axes]:
    """Axes of one size may be one axis or several. The likeliest groups come first."""
    others = [each for each in alike if each[0] != first[0]]
    from_end = first[1] - ranks[first[0]]
    options = [
        [each for each in others if each[1] == first[1]],
        [each for each in others if each[1] > 0 or ranks[each[0]] < ranks[first[0]]],
        [each for each in others if each[1] - ranks[each[0]] == from_end],
        [],
        others,
        [each for each in alike if each != first and each[1] > 0],
        [each for each in alike if each[0] == first[0] and each[1] == first[1] + 1],
    ]
    yield from dict.fromkeys((first, *option) for option in options)


def _error(pair: Pair, point: Point) -> float | None:
    run = pair.run(point, pair.lenient)
    theirs, ours = (
        {name: run.value(n) for name, n in graph.outputs.items()} for graph in pair.graphs
    )
    if pair.is_outside_tables(run):
        return 0.0
    pairings = outputs.pair(ours, theirs, pair.subject.examples.transposed)
    ends = cuts_at_outputs(pair, pairings)
    if not len(ends) == len(ours) == len(theirs):
        return np.inf
    theirs_usual, ours_usual = (graph.outputs for graph in pair.subject.graphs)
    for target, source, _, _ in pairings:  # As when one squeezes a batch of one away.
        if (
            theirs_usual[source or ""].shape == ours_usual[target].shape
            and theirs[source or ""].shape != ours[target].shape
        ):
            return np.inf
    if max(cut.error for cut in ends) <= VISIBLE:
        return 0.0
    error = judge_models(pair, ends, point).error
    return error if error > VISIBLE else 0.0
