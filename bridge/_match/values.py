"""Evaluating a graph while the search changes what its slots hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from bridge._graph.axes import Moved
from bridge._graph.evaluate import Array, Run, stored, wide_dtype
from bridge._graph.lowrank import LARGE, LowRank, standing_in
from bridge._graph.nodes import Node
from bridge._match.side import Side
from bridge._match.slots import Slot
from bridge._plan.factored import Line, Shape, densely

# Gives a slot of the source's: its values during the search, and its addresses after it.
Read = Callable[[Slot], Moved]


class Take(Protocol):
    """Picks and arranges part of the source's slots, whichever way they are read."""

    def __call__(self, read: Read[Moved], /) -> Moved: ...


class Place(NamedTuple):
    """Part of a slot: reshaped to `grid`, the positions in `lines` along each leading axis."""

    slot: Slot
    grid: Shape
    lines: tuple[Line, ...] = ()

    def of(self, array: Moved) -> Moved:
        array = array.reshape(self.grid)
        for axis, line in enumerate(self.lines):
            array = array[(slice(None),) * axis + (line,)]
        return array

    @property
    def shape(self) -> Shape:
        sizes = [len(np.arange(n)[line]) for n, line in zip(self.grid, self.lines, strict=False)]
        return (*sizes, *self.grid[len(sizes) :])

    def spread(self, value: Array) -> Array:
        """The whole slot, with `value` here and zeros elsewhere."""
        if isinstance(value, LowRank) or np.prod(self.grid) >= LARGE:
            if not self.lines:
                return value.reshape(self.slot.shape)
            wide = LowRank.of(value).broadcast_to(self.shape)
            for axis, line in enumerate(self.lines):
                wide = wide.scattered(axis, line, self.grid[axis])
            return standing_in(wide.reshape(self.slot.shape))
        whole, lines = np.zeros(self.grid, np.result_type(value, np.float64)), self.lines
        whole[np.ix_(*lines) if sum(isinstance(x, np.ndarray) for x in lines) > 1 else lines] = (
            value
        )
        return whole.reshape(self.slot.shape)


class Fill(NamedTuple):
    """`scale * take(source) + offset` goes into a place of the target's. Fills add up.

    Attributes:
        sources: The slots that `take` reads.
        take: Without it, there is only the offset, which may then be an array.
        term: Its number among the fills of one place, as of two biases that become one.
    """

    place: Place
    sources: tuple[Slot, ...] = ()
    take: Take | None = None
    scale: float = 1.0
    offset: float | Array = 0.0
    term: int = 0

    def value(self, read: Read[Array]) -> Array:
        if self.take is None:
            return np.broadcast_to(self.offset, self.place.shape)
        taken = self.take(read)
        return taken if (self.scale, self.offset) == (1, 0) else taken * self.scale + self.offset


class Values(Run):
    """One side's values, at one input.

    Args:
        side: The model.
        data: Its inputs, by position.
        arrays: Its weights, by path. Those that it lacks are zero until they are filled.
        read: Gives the source's slots.
    """

    def __init__(
        self,
        side: Side,
        data: Sequence[Array],
        arrays: Mapping[Hashable, Array],
        read: Read[Array] | None = None,
    ) -> None:
        def leaf(node: Node) -> Array:
            if node.op == "input":
                value = data[node.params["index"]]
                is_number = isinstance(node.dtype, np.dtype)
                return np.asarray(stored(value), wide_dtype(node.dtype)) if is_number else value
            found = arrays.get(node.params["path"])
            if found is None and node.size >= LARGE and node.is_float:
                return standing_in(LowRank(node.shape, []))
            return np.zeros(node.shape, wide_dtype(node.dtype)) if found is None else found

        super().__init__(leaf, lenient=True)
        self._consumers, self._read = side.views.consumers, read or self.weights
        self._unfilled = Run(leaf, lenient=True)
        self._slots: dict[Node, list[Slot]] = defaultdict(list)
        self._fills: dict[Slot, list[Fill]] = defaultdict(list)
        self._weights: dict[Slot, Array] = {}
        self._given = {slot for slot in side.slots if all(p in arrays for p in slot.paths)}
        for slot in side.slots:
            self._slots[slot.node].append(slot)

    def weights(self, slot: Slot) -> Array:
        """What a slot holds before any fill, as it is stored."""
        if slot not in self._weights:
            value, (scale, offset) = self._unfilled.value(slot.node), slot.stored
            if (scale, offset) != (1, 0):
                value = (value + -offset) * (1 / scale)
            self._weights[slot] = slot.from_node(value)
        return self._weights[slot]

    def is_given(self, slot: Slot) -> bool:
        return slot in self._given

    def add(self, fill: Fill) -> None:
        self._fills[fill.place.slot].append(fill)
        self._forget(fill.place.slot.node)

    def remove(self, fill: Fill) -> None:
        slot = fill.place.slot
        self._fills[slot] = [each for each in self._fills[slot] if each is not fill]
        self._forget(slot.node)

    def _forget(self, start: Node) -> None:
        pending = [start]
        while pending:
            if self.values.pop(node := pending.pop(), None) is not None:
                pending += self._consumers[node]

    def compute(self, node: Node) -> Array:
        value = super().compute(node)
        for slot in self._slots.get(node, ()):
            parts = [fill.place.spread(fill.value(self._read)) for fill in self._fills[slot]]
            if not parts:
                continue
            filled = sum(parts[1:], parts[0])
            if not slot.is_whole:  # Constants were joined to the weights.
                filled = densely(filled) * (slot.addresses.dense() >= 0)
            filled = slot.to_node(filled if slot.stored.scale == 1 else filled * slot.stored.scale)
            value = _added(value, filled) if node.is_float else densely(filled).astype(node.dtype)
        return value


def _added(value: Array, filled: Array) -> Array:
    """Zeros that stand for a large array are not worth writing out."""
    if isinstance(value, LowRank) and not value.parts:
        return filled
    return value + filled if isinstance(filled, LowRank) else densely(value) + filled
