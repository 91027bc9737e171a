"""Finding the axes of the inputs that are free, and tracing both models at other sizes of them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from bridge._check.findings import Shapes
from bridge._check.pair import Pair
from bridge._graph.capture import TooLong, capture
from bridge._graph.nodes import Graph

Axis = tuple[int, int]  # The position of one of the source's inputs, and an axis of it.
Axes = tuple[Axis, ...]  # Those that change together.

# Loops over an axis are unrolled, so a long one is traced only up to this many operations.
_MOST_OPERATIONS = 60_000


class AllLarger(NamedTuple):
    sizes: dict[Axes, int]
    shapes: Shapes
    graphs: tuple[Graph, Graph]


class Resizer:
    """Both models at other shapes than the example's.

    Attributes:
        nodes: Each model's, at the example's shapes.
        widths: The size of every axis of every value, at the example's shapes.
        too_long: Shapes at which a loop had too many steps to unroll.
        one_sided: For each axis that only the source can change, one such shape.
    """

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._example = {i: pair.graphs[0].inputs[i].shape for i in pair.domains}
        self._traces: dict[tuple[Axes, int], tuple[Graph, Graph] | None] = {}
        self._refused_by_target: list[Shapes] = []
        self.nodes = [graph.nodes for graph in pair.subject.graphs]
        self.widths = {size for side in self.nodes for node in side for size in node.shape}
        self.too_long: list[Shapes] = []
        self.one_sided: list[Shapes] = []

    def size(self, axis: Axis) -> int:
        return self._example[axis[0]][axis[1]]

    def shapes(self, axes: Axes, size: int) -> Shapes:
        return self._resized(dict.fromkeys(axes, size))

    def _resized(self, sizes: Mapping[Axis, int]) -> Shapes:
        return {
            i: tuple(sizes.get((i, axis), n) for axis, n in enumerate(shape))
            for i, shape in self._example.items()
        }

    def _axes(self) -> list[Axis]:
        return [(i, axis) for i, shape in self._example.items() for axis in range(len(shape))]

    def _options(self, first: Axis, left: Sequence[Axis]) -> Iterator[tuple[Axes, int]]:
        """The axes that may change with this one, each with a larger size. The likeliest first."""
        size, ranks = self.size(first), {i: len(shape) for i, shape in self._example.items()}
        # Of the other parity, and if possible unlike every width, so that it can be followed.
        other = next((n for n in range(size + 1, size + 8, 2) if n not in self.widths), size + 1)
        alike = [axis for axis in left if self.size(axis) == size]
        # A size may have to be a multiple, as an image's is of its patches.
        return ((axes, n) for axes in _groups(first, alike, ranks) for n in (other, 2 * size))

    def free_axes(self) -> Iterator[tuple[Axes, int]]:
        """Each group of axes with which both models trace at a larger size, and that size."""
        left = self._axes()
        for first in tuple(left):
            if first not in left:
                continue
            self._refused_by_target.clear()
            options = self._options(first, left)
            if found := next((option for option in options if self.trace(*option)), None):
                left = [axis for axis in left if axis not in found[0]]
                yield found
            else:
                self.one_sided += self._refused_by_target[:1]

    def all_larger(self) -> AllLarger | None:
        """Both models with every axis larger at once, if they take that, as most text models do."""
        left, sizes = self._axes(), {}
        while left:
            axes, size = next(self._options(left[0], left))
            sizes[axes] = size
            left = [axis for axis in left if axis not in axes]
        # An axis is followed through the graphs by its size.
        if len(sizes) < 2 or len(set(sizes.values())) < len(sizes):
            return None
        shapes = self._resized({axis: n for axes, n in sizes.items() for axis in axes})
        graphs = self._both(shapes)
        return graphs and AllLarger(sizes, shapes, graphs)

    def trace(self, axes: Axes, size: int) -> tuple[Graph, Graph] | None:
        """`None` unless both models take that size, and give something for it."""
        if (axes, size) not in self._traces:
            self._traces[axes, size] = self._both(self.shapes(axes, size))
        return self._traces[axes, size]

    def _both(self, shapes: Shapes) -> tuple[Graph, Graph] | None:
        ours = {}
        for i, link in self._pair.subject.examples.links.items():
            if link.source in shapes:
                if (resized := link.resized(shapes[link.source])) is None:
                    return None
                ours[i] = resized.layout.shape
        graphs: list[Graph] = []
        try:
            for side, changed in enumerate((shapes, ours)):
                graphs.append(self._captured(side, changed))
        except TooLong:
            self.too_long.append(shapes)
            return None
        except Exception:  # The user's code, which may refuse a shape in any way.
            if graphs:
                self._refused_by_target.append(shapes)
            return None
        is_empty = any(not node.size for graph in graphs for node in graph.outputs.values())
        return None if is_empty else (graphs[0], graphs[1])

    def _captured(self, side: int, shapes: Shapes) -> Graph:
        function = self._pair.subject.functions[side]
        data = function.inputs.arrays()
        for i, shape in shapes.items():
            if shape != data[i].shape:
                data[i] = jax.ShapeDtypeStruct(shape, self._pair.graphs[side].inputs[i].dtype)
        limit = max(_MOST_OPERATIONS, 4 * len(self.nodes[side]))
        with warnings.catch_warnings(action="ignore"):
            return capture(function, data, limit)


def _groups(first: Axis, alike: Sequence[Axis], ranks: Mapping[int, int]) -> Iterator[Axes]:
    """Axes of one size may be one axis or several. The likeliest groups come first."""
    position, number = first
    others = [(i, axis) for i, axis in alike if i != position]
    options = [
        [(i, axis) for i, axis in others if axis == number],
        [(i, axis) for i, axis in others if axis > 0 or ranks[i] < ranks[position]],
        [(i, axis) for i, axis in others if axis - ranks[i] == number - ranks[position]],
        [],
        others,
        [(i, axis) for i, axis in alike if (i, axis) != first and axis > 0],
        [each for each in alike if each == (position, number + 1)],
    ]
    yield from dict.fromkeys((first, *option) for option in options)
