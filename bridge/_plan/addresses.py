"""Where each element of an array comes from: an index map, whatever the array's size."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from bridge._core.types import Shape
from bridge._plan.factored import Factored, Part, axes_of

# So far below zero that no sum of addresses makes up for it.
_ABSENT = -(2**52)


class Origin(NamedTuple):
    """`scale * array + offset`, for the array of this name and shape. Without one, the offset."""

    name: Hashable
    shape: Shape = ()
    scale: float = 1.0
    offset: float = 0.0


def groups_of(factors: Iterable[np.ndarray]) -> list[list[int]]:
    """The axes that vary, in the smallest groups that hold each factor's axes together."""
    groups: list[set[int]] = []
    for axes in {frozenset(axes_of(factor)) for factor in factors} - {frozenset()}:
        touched = [group for group in groups if group & axes]
        groups = [group for group in groups if not group & axes] + [set(axes).union(*touched)]
    return sorted(map(sorted, groups))


class Addresses(Factored):
    """For each element, an origin and a flat position in it. Elements may have none.

    A part's tag is its `Origin`, and its factors add up to the position. Where parts overlap, the
    first counts.
    """

    _combine = np.add
    _NEUTRAL, _ABSENT = np.int64(0), np.int64(_ABSENT)
    dtype = np.dtype(np.int64)

    @classmethod
    def of_array(cls, name: Hashable, shape: Shape) -> Self:
        return cls(shape, [Part(Origin(name, shape), _lines_of(shape))] if math.prod(shape) else [])

    @classmethod
    def of_number(cls, number: float, shape: Shape) -> Self:
        return cls(shape, [Part(Origin(None, offset=number), ())])

    @classmethod
    def of(cls, array: Factored | np.ndarray) -> Self:
        """A NumPy array comes from nowhere."""
        return array if isinstance(array, cls) else cls(array.shape, [])

    @classmethod
    def overlaid(cls, layers: Sequence[Self]) -> Self:
        return cls(layers[0].shape, (part for layer in layers for part in layer.parts))

    def _is_absent(self, factor: np.ndarray) -> bool:
        return bool(factor.max() < 0)

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(origin_of(part) for part in self.parts))

    def dense(self) -> np.ndarray:
        """The positions alone, with -1 for none."""
        found = np.full(self.shape, -1, np.int64)
        for _, factors in reversed(self.parts):
            positions = np.asarray(sum(factor[..., 0] for factor in factors))
            found = np.where(positions >= 0, positions, found)
        return found

    def retagged(self, change: Callable[[Origin], Origin]) -> Self:
        return type(self)(self.shape, (Part(change(origin_of(p)), p.factors) for p in self.parts))

    def scaled(self, scale: float, offset: float = 0.0) -> Self:
        """The origins of `scale * array + offset`."""
        return self.retagged(
            lambda o: o._replace(
                scale=o.scale * scale if o.name is not None else 1.0,
                offset=o.offset * scale + offset,
            )
        )

    def presence(self, part: Part, axis: int) -> np.ndarray:
        """At which positions along an axis a part has any element."""
        for factor in part.factors:
            if factor.shape[axis] == factor.size > 1:
                return factor.ravel() >= 0
            if factor.shape[axis] > 1:
                return np.asarray(
                    factor.max(tuple(i for i in range(factor.ndim) if i != axis)) >= 0
                )
        return np.ones(self.shape[axis], bool)

    def is_whole(self) -> bool:
        """Whether every element has an origin."""
        if any(map(is_everywhere, self.parts)) or not self.size:
            return True
        if not self.parts:
            return False
        # Positions at which the same parts are present count as one, which leaves few.
        marks = np.random.default_rng(0).random(len(self.parts))
        counts = np.ones(len(self.parts), bool)
        for axes in groups_of(factor for part in self.parts for factor in part.factors):
            present = np.stack([self.joined(p.factors, axes)[0].ravel() >= 0 for p in self.parts])
            present = present[:, np.diff(present, prepend=~present[:, :1]).any(0)]
            kinds = present[:, np.unique(marks @ present, return_index=True)[1]]
            counts = counts[..., None] & np.expand_dims(kinds, tuple(range(1, counts.ndim)))
        return bool(counts.any(0).all())

    def whole_array(self) -> Origin | None:
        """The origin, if these are plainly all its elements, each once."""
        if len(self.parts) != 1 or not is_everywhere(self.parts[0]):
            return None
        origin, factors = origin_of(self.parts[0]), self.parts[0].factors
        span, lines = 1, [f.ravel() for f in factors if f.size > 1]
        for line in sorted(lines, key=lambda line: line[1] - line[0]):
            if not np.array_equal(line, np.arange(0, len(line) * span, span)):
                return None
            span *= len(line)
        return origin if origin.name is not None and span == math.prod(origin.shape) else None

    def sent_to(self, places: Addresses) -> Iterator[tuple[Origin, Addresses]]:
        """The inverse of `places`, composed with these: what lands where in each of its arrays."""
        for place in places.parts:
            for part in self.parts:
                if (landed := self._landed(part, place)) is not None:
                    yield origin_of(place), Addresses(origin_of(place).shape, [landed])

    def _landed(self, part: Part, place: Part) -> Part | None:
        shape = origin_of(place).shape
        groups = groups_of([*part.factors, *place.factors])
        lines = [
            [self.joined(each.factors, axes)[0].ravel() for each in (part, place)]
            for axes in groups
        ]
        lines.append([np.array([_constant(each)]) for each in (part, place)])
        factors, fixed, varied = [], np.zeros(len(shape), np.int64), set()
        for ours, theirs in lines:
            if (run := _run_along_axis(theirs, shape)) is not None and ours.min() >= 0:
                axis, first = run
                fixed += first
                line = ours
                if len(ours) < shape[axis]:
                    line = np.full(shape[axis], _ABSENT)
                    line[first[axis] : first[axis] + len(ours)] = ours
                factors.append(
                    line.reshape([-1 if i == axis else 1 for i in range(len(shape) + 1)])
                )
                varied.add(axis)
                continue
            both = (ours >= 0) & (theirs >= 0)
            if not both.any():
                return None
            # Each axis of the array is in one factor, so each can be unravelled by itself.
            index = np.unravel_index(theirs[both], shape) if shape else ()
            axes = {axis for axis, line in enumerate(index) if line.min() < line.max()}
            fixed += np.array([line[0] for line in index], np.int64)
            factor = np.full([*(n if i in axes else 1 for i, n in enumerate(shape)), 1], _ABSENT)
            where = tuple(line if i in axes else 0 * line for i, line in enumerate(index))
            factor[(*where, np.zeros(both.sum(), int))] = ours[both]
            factors.append(factor)
            varied |= axes
        for axis in (i for i, size in enumerate(shape) if size > 1 and i not in varied):
            line = np.where(np.arange(shape[axis]) == fixed[axis], 0, _ABSENT)
            factors.append(line.reshape([-1 if i == axis else 1 for i in range(len(shape) + 1)]))
        return Part(part.tag, tuple(factors))

    def layers(self) -> dict[Origin, Addresses]:
        """The parts of each origin."""
        found = defaultdict(list)
        for part in self.parts:
            found[origin_of(part)].append(part)
        return {origin: Addresses(self.shape, parts) for origin, parts in found.items()}

    def agrees_with(self, whole: Part) -> bool:
        """Whether, wherever there is a part, it has the positions of `whole`."""
        for part in self.parts:
            shift = _constant(part) - _constant(whole)
            for axes in groups_of([*part.factors, *whole.factors]):
                ours, theirs = (self.joined(each.factors, axes)[0] for each in (part, whole))
                gaps = (ours - theirs)[ours >= 0]
                if gaps.min() != gaps.max():
                    return False
                shift += int(gaps[0])
            if shift:
                return False
        return True


@functools.lru_cache(32)  # The layers of a model have the same few shapes.
def _lines_of(shape: Shape) -> tuple[np.ndarray, ...]:
    """For each axis, how far each of its positions is from the first."""
    indices = np.indices((*shape, 1), np.int64, sparse=True)[:-1]
    lines = tuple(line * math.prod(shape[axis + 1 :]) for axis, line in enumerate(indices))
    for line in lines:
        line.flags.writeable = False
    return lines


def _run_along_axis(positions: np.ndarray, shape: Shape) -> tuple[int, np.ndarray] | None:
    """The axis and the first index, if the flat positions are neighbours along one axis."""
    if len(positions) < 2 or positions[0] < 0:
        return None
    first, step = np.array(np.unravel_index(positions[0], shape)), positions[1] - positions[0]
    for axis, size in enumerate(shape):
        if step == math.prod(shape[axis + 1 :]) and first[axis] + len(positions) <= size:
            return (axis, first) if (np.diff(positions) == step).all() else None
    return None


def origin_of(part: Part) -> Origin:
    assert isinstance(part.tag, Origin)
    return part.tag


def is_everywhere(part: Part) -> bool:
    return all(factor.min() >= 0 for factor in part.factors)


def _constant(part: Part) -> int:
    return sum(factor.item() for factor in part.factors if factor.size == 1)
