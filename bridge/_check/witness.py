"""From values on which a segment differs to inputs and weights on which the models do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bridge._check.cuts import Cuts, Segment
from bridge._check.draws import Draw, inputs_of, literals_in, weights_of
from bridge._check.judge import Verdict, is_short, judge, judge_models
from bridge._check.weights import Point
from bridge._graph.domains import Sort
from bridge._graph.lowrank import LowRank
from bridge._graph.nodes import Kind, Node, ancestors
from bridge._graph.outputs import typical_size

# A smaller difference is lost in float32, so the models themselves could not show it.
VISIBLE = 1e-6
# One this large shows in bfloat16 too, so the search ends there.
_PLAIN = 0.1
_FACTORS = (4.0, 16.0, -4.0, 100.0, 0.0, 0.05, -1.0, 1e3, 1e-3, -100.0, -1e3, 1e5, -1e5, 1e-6)
# Nanoseconds of evaluation that one search may take, and the tries that it gets anyway.
_BUDGET, _FEWEST_TRIES = 2e9, 8
_TRIES_AFTER_A_FIND = 6
_TRIES_WITHOUT_EFFECT = 5
_EXACT_TRIES = 6


class Failure(NamedTuple):
    """`is_on_exact_values` if it takes a tie or a half to differ, which no rescaling would hit."""

    draw: Draw
    verdict: Verdict
    is_on_exact_values: bool


class Search(NamedTuple):
    """`is_reached` says whether the segment differed at a real point, whatever the outputs did."""

    point: Point | None
    error: float
    is_reached: bool


def find_witness(cuts: Cuts, segment: Segment, failures: Sequence[Failure]) -> Search:
    pair = cuts.pair
    best, reached, since = Search(None, 0.0, False), 0, 0
    tries = max(_FEWEST_TRIES, int(_BUDGET / pair.work))
    for (point, is_extreme), _ in zip(_points(cuts, segment, failures), range(tries), strict=False):
        if judge(cuts.trial(segment, point, is_extreme=is_extreme)).differs:
            reached += 1
            error = judge_models(pair, cuts.ends, point, is_extreme).error
            if error > max(best.error, VISIBLE):
                best = Search(point, error, True)
        since += best.point is not None
        if best.error > _PLAIN or since > _TRIES_AFTER_A_FIND:
            break
        if best.point is None and reached >= _TRIES_WITHOUT_EFFECT * (1 if tries < 50 else 4):
            break
    return best._replace(is_reached=bool(reached))


def _producers(free: Sequence[Node]) -> list[Node]:
    """Back to the nearest weights or inputs that the values are proportional to."""

    def is_scaled_by_weights(node: Node) -> bool:
        scales = node.op in ("mul", "gather") and any(x.kind is Kind.WEIGHTS for x in node.inputs)
        return node.kind is Kind.ACTIVATION and (node.is_layer or scales)

    nodes = ancestors(free, is_scaled_by_weights)
    factors = [x for node in nodes for x in node.inputs if x.kind is Kind.WEIGHTS]
    return [*nodes, *ancestors(factors)]


def _points(
    cuts: Cuts, segment: Segment, failures: Sequence[Failure]
) -> Iterator[tuple[Point, bool]]:
    """Each failing draw's own inputs and weights, with what makes the free values rescaled."""
    pair, producers = cuts.pair, _producers(segment.free)
    spreads = cuts.point.weights.spreads
    paths = [path for path in weights_of(cuts, producers) if not spreads[path].is_positive]
    reals = [i for i, domain in pair.domains.items() if domain.sort is Sort.REAL]
    near = [i for i in inputs_of(cuts, producers) if i in reals]

    def rescaled(point: Point, factor: float) -> Iterator[Point]:
        def inputs(positions: list[int]) -> dict[int, np.ndarray]:
            return {i: factor * x if i in positions else x for i, x in point.inputs.items()}

        if paths:
            yield Point(inputs(near), point.weights.scaled(paths, factor))
        if reals and (not paths or factor in _FACTORS[:4]):
            yield Point(inputs(reals), point.weights)

    for draw, *_ in failures:
        yield draw.point, draw.is_extreme
    if not segment.free:
        return
    small = [path for path in paths if not isinstance(cuts.point.weights.source(path), LowRank)]
    for failure in [each for each in failures if each.is_on_exact_values][:1]:
        for point in _exact_points(failure.draw, paths, small, reals):
            yield point, False
    aims = list(_aims(cuts, segment, failures))
    ladder = [(f.draw.point, factor) for f in failures[:2] for factor in _FACTORS]
    for point, factor in (*aims[:3], *ladder[:4], *aims[3:], *ladder[4:]):
        for each in rescaled(point, factor):
            yield each, True
    # One-sided values, for a branch on a sum or on all of them.
    for factor in (1.0, -1.0, 30.0, -30.0, 1e4, -1e4):
        point = failures[0].draw.point
        positive = {i: np.abs(x) if i in reals else x for i, x in point.inputs.items()}
        offsets = {path: factor * np.abs(point.weights.source(path)) for path in small}
        yield Point(positive, point.weights.replaced(offsets)), True


def _exact_points(
    draw: Draw, paths: list[str], small: list[str], reals: list[int]
) -> Iterator[Point]:
    """Points at which the free values are picked from the draw's own, without any rounding."""
    rng, weights = np.random.default_rng(0), draw.point.weights
    pool = np.unique(np.concatenate([value.real.ravel() for value in draw.free.values()]))
    shapes = {path: weights.source(path).shape for path in small}
    # A narrow layer takes several points to go through the pool.
    narrowest = min((max(shape, default=1) for shape in shapes.values()), default=len(pool))
    for some in np.array_split(
        rng.permutation(pool), min(_EXACT_TRIES, -(-len(pool) // narrowest))
    ):
        # The biases alone give the values, whatever comes before the layer.
        vectors = {path: np.resize(some, shape) for path, shape in shapes.items() if len(shape) < 2}
        yield Point(draw.point.inputs, weights.scaled(paths, 0.0).replaced(vectors))
        # Without biases, an input with a single one reads a row of the matrix.
        short = some[is_short(some)] if is_short(some).any() else some
        picked = {path: rng.choice(short, shape) for path, shape in shapes.items()}
        inputs = {i: _one_hot(x) if i in reals else x for i, x in draw.point.inputs.items()}
        yield Point(inputs, weights.replaced(picked | {path: 0 * x for path, x in vectors.items()}))


def _one_hot(x: np.ndarray) -> np.ndarray:
    return np.asarray(x == x.max(-1 if x.ndim else None, keepdims=True), np.float64)


def _aims(
    cuts: Cuts, segment: Segment, failures: Sequence[Failure]
) -> Iterator[tuple[Point, float]]:
    """Factors that give the free values the failing ones' size, or put one right at a literal."""
    usual = {node: cuts.run.value(node).real for node in segment.free[-2:]}
    for draw, *_ in failures:
        for node, value in usual.items():
            if size := typical_size(value):
                yield draw.point, typical_size(draw.free[node]) / size
    for value in usual.values():
        largest = float(value.flat[np.argmax(np.abs(value))])
        for number in literals_in([*segment.source, *segment.target]) if largest else ():
            yield failures[0].draw.point, number / largest
            yield failures[0].draw.point, -number / largest
