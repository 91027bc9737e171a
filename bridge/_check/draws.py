"""Values to test a segment on: many magnitudes, zeros, ties, and both sides of every literal."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bridge._check.cuts import Cuts, Segment
from bridge._check.weights import Point
from bridge._core.types import Shape
from bridge._graph import kernels
from bridge._graph.domains import Domain, Sort
from bridge._graph.evaluate import Array
from bridge._graph.nodes import Kind, Node, ancestors, literals_of
from bridge._plan import steps as recipes
from bridge._plan.plan import entries_of

_SCALES = (10.0, 1e-2, 1e2, 1e-4, 3.0, 1e4, 0.1, 1e-7, 30.0, 1e6, 1e-3, 1e3)
# Larger arrays keep their probe values: a product is linear in its matrix anyway.
_LARGEST_VARIED_WEIGHTS = 2**16
_WEIGHT_FACTORS = (1.0, 1.0, 10.0, -1.0, 1.0, 0.0, 1.0, -10.0, 1e-3, 1.0, 1e3)
_MOST_LITERALS = 12
# At most this many draws are added to go through every value of an integer.
_MOST_SWEEPS = 48


class Style(NamedTuple):
    make: Callable[[np.random.Generator, Shape], Array]
    is_extreme: bool = False


class Draw(NamedTuple):
    point: Point
    free: dict[Node, Array]
    is_extreme: bool


def _scaled(scale: float) -> Style:
    return Style(lambda rng, shape: scale * rng.standard_normal(shape), scale != 1)


def _signed(scale: float) -> Style:
    return Style(lambda rng, shape: scale * rng.uniform(0.2, 1.8, shape), abs(scale) != 1)


def _around(numbers: Sequence[float]) -> Style:
    steps = np.array([1, 1 + 1e-5, 1 - 1e-5, 1.02, 0.98, 1.5, 0.6])
    choices = np.outer([*numbers, *(-n for n in numbers)], steps).ravel()
    return Style(lambda rng, shape: np.asarray(rng.choice(choices, shape)), True)


def _spikes(rng: np.random.Generator, shape: Shape) -> Array:
    """Few large values among small ones, which is what takes a norm to its bounds."""
    return np.asarray(
        rng.standard_normal(shape) * np.where(rng.random(shape) < 1 / max((2, *shape)), 1e3, 0.01)
    )


def _styles(literals: Sequence[float]) -> list[Style]:
    """The most telling first, since a costly segment gets only the first few."""
    styles = [
        _scaled(1.0),
        *map(_scaled, _SCALES[:4]),
        Style(lambda rng, shape: np.zeros(shape)),
        Style(lambda rng, shape: rng.integers(-2, 3, shape).astype(np.float64)),
        _around([1.0, *literals]),
        Style(lambda rng, shape: rng.integers(-40, 41, shape) / 16),  # Halves, for rounding.
        *map(_signed, (1.0, -1.0, 100.0, -100.0)),
        Style(_spikes, True),
        *map(_scaled, _SCALES[4:]),
        Style(lambda rng, shape: np.ones(shape)),
        *map(_signed, (1e-3, -1e-3, 1e5, -1e5)),
    ]
    for number in literals:
        styles += [
            _around([number]),
            _signed(4 * number),
            _signed(-4 * number),
            _scaled(1 / number),
        ]
        styles += [_scaled(1e3 * number)] if abs(number) > 1 else []
    return styles


def inner_nodes(nodes: Sequence[Node]) -> list[Node]:
    """`nodes`, and those inside their loops."""
    loops = [node.params["loop"] for node in nodes if node.op == "while"]
    inside = [inner_nodes(ancestors([loop.goes_on, *loop.carried])) for loop in loops]
    return [*nodes, *(node for each in inside for node in each)]


def literals_in(nodes: Sequence[Node]) -> list[float]:
    """Those at which something switches come first."""
    varying = [node for node in inner_nodes(nodes) if node.kind is not Kind.CONSTANT]
    switches = (*kernels.COMPARISONS, "max", "min", "clamp")
    numbers = (
        abs(n)
        for node in sorted(varying, key=lambda n: n.op not in switches)
        for n in literals_of(node)
    )
    return [n for n in dict.fromkeys(numbers) if 1e-30 < n < 1e30 and n != 1][:_MOST_LITERALS]


def mask_values(domain: Domain, rng: np.random.Generator, shape: Shape, turn: int) -> Array:
    """Holes, nothing or all left out, and padding at either end."""
    if turn % 8 in (5, 6) and shape:
        kept = np.arange(shape[-1]) < rng.integers(1, shape[-1] + 1, (*shape[:-1], 1))
        return domain.mask(kept if turn % 8 == 5 else kept[..., ::-1])
    share = (0.0, 0.7, 1.0, 0.2, 0.5, 0.5, 0.5, 0.9)[turn % 8]
    return domain.mask(np.asarray(rng.random(shape) < share))


def _integer_values(domain: Domain, rng: np.random.Generator, shape: Shape, turn: int) -> Array:
    low, high, size = int(domain.low), int(domain.high), math.prod(shape)
    if turn % 2:  # The odd turns go through every value.
        values = low + (turn // 2 * size + rng.permutation(size)) % (high - low + 1)
        return values.reshape(shape)
    special = [number + step for number in (*domain.literals, low, high) for step in (0, 1, -1)]
    special = [*map(int, domain.rare), *dict.fromkeys(np.clip(special, low, high).tolist())]
    share = (0.4, 1.0, 0.15)[turn // 2 % 3]
    return np.where(
        rng.random(shape) < share, special[turn // 2 % len(special)], domain.typical(rng, shape)
    )


def inputs_of(cuts: Cuts, nodes: Sequence[Node]) -> list[int]:
    """The positions of the source's varied inputs that `nodes` read, in either graph."""
    return sorted({i for i in map(cuts.pair.position, nodes) if i is not None})


def weights_of(cuts: Cuts, nodes: Sequence[Node]) -> list[str]:
    """The paths of the source's probe weights that `nodes` read, in either graph."""
    pair, found = cuts.pair, []
    steps = entries_of(pair.subject.plan).steps if pair.subject.plan else {}
    for node in nodes:
        if node.op == "weight" and node in pair.in_source:
            found.append(node.params["path"])
        elif node.op == "weight" and node.params["path"] in steps:
            found += recipes.sources_of(steps[node.params["path"]])
    return [path for path in dict.fromkeys(found) if path in cuts.point.weights.spreads]


def draws(cuts: Cuts, segment: Segment, most: int) -> Iterator[Draw]:
    """First each style for all the segment's inputs, then each input in a style of its own."""
    pair, nodes = cuts.pair, [*segment.source, *segment.target]
    leaves, positions = pair.graphs[0].inputs, inputs_of(cuts, nodes)
    paths = [
        p
        for p in weights_of(cuts, nodes)
        if pair.graphs[0].weights[p].size <= _LARGEST_VARIED_WEIGHTS
    ]
    styles, rng = _styles(literals_in(nodes)), np.random.default_rng(0)
    integers = [i for i in positions if pair.domains[i].sort is Sort.INTEGER]
    sweeps = max(
        ((pair.domains[i].high - pair.domains[i].low) // leaves[i].size + 1 for i in integers),
        default=0,
    )
    is_several = len(segment.free) + len(positions) + len(paths) > 1
    count = max(len(styles) + 24 * is_several, 2 * int(min(sweeps, _MOST_SWEEPS)))
    for turn in range(min(count, most)):
        reals = _Reals(styles, turn, rng)
        inputs = dict(cuts.point.inputs)
        for i in positions:
            domain = pair.domains[i]
            if domain.sort is Sort.REAL:
                inputs[i] = reals.draw(leaves[i])
                for number in domain.rare if turn % 6 == 0 else ():
                    inputs[i] = np.where(rng.random(leaves[i].shape) < 0.2, number, inputs[i])
            else:
                make = mask_values if domain.sort is Sort.MASK else _integer_values
                inputs[i] = make(domain, rng, leaves[i].shape, turn)
        free = {node: reals.draw(node) for node in segment.free}
        factor = _WEIGHT_FACTORS[turn % len(_WEIGHT_FACTORS)] if paths else 1.0
        weights = cuts.point.weights
        if turn % 4 == 3:  # Weights meet literals too, as a clipped temperature does.
            weights = weights.replaced({p: reals.draw(pair.graphs[0].weights[p]) for p in paths})
        elif factor != 1:
            weights = weights.scaled(paths, factor)
        yield Draw(Point(inputs, weights), free, abs(factor) != 1 or reals.is_extreme)


class _Reals:
    """The real values of one draw."""

    def __init__(self, styles: Sequence[Style], turn: int, rng: np.random.Generator) -> None:
        self._styles, self._turn, self._rng = styles, turn, rng
        self.is_extreme = False

    def draw(self, node: Node) -> Array:
        rng, number = self._rng, self._turn
        if number >= len(self._styles):
            # The plain style is favoured, so that one extreme does not drown the rest.
            number = int(rng.integers(len(self._styles))) if rng.random() < 0.6 else 0
        style = self._styles[number]
        self.is_extreme |= style.is_extreme
        value = np.asarray(style.make(rng, node.shape))
        return value + 1j * style.make(rng, node.shape) if node.dtype.kind == "c" else value
