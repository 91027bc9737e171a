"""Arrays of which any box can be computed alone, from boxes of the arrays that they come from."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.buffers import contiguous, copy_into
from bridge._core.types import Shape

# Scattered pieces with fewer values than this are fetched as one box, with what lies between.
MIN_PIECE = 2**14


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """An array that is read rather than computed.

    Attributes:
        chunk: The shape of the blocks it is stored in, if part of one costs as much as all of it.
        is_sequential: Whether it is best read from its start to its end. Then so is each chunk,
            and the parts of one cost no more than all of it, if they come in order.
    """

    shape: Shape
    dtype: np.dtype
    read: Callable[[Box], np.ndarray]
    chunk: Shape | None = None
    is_sequential: bool = False


Read = tuple[Origin, Box]
Fetch = Callable[[Origin, Box], np.ndarray]


class Region(NamedTuple):
    """One box of a lazy array: what it needs, and how to compute it from that."""

    reads: Sequence[Read]
    compute: Callable[[Fetch], np.ndarray]

    def then(self, function: Callable[[np.ndarray], np.ndarray]) -> Region:
        return Region(self.reads, lambda fetch: function(self.compute(fetch)))


def combined(regions: Sequence[Region], function: Callable[..., np.ndarray]) -> Region:
    return Region(
        [read for region in regions for read in region.reads],
        lambda fetch: np.asarray(function(*(region.compute(fetch) for region in regions))),
    )


def joined(regions: Sequence[Region], axis: int, box: Box, dtype: np.dtype) -> Region:
    """The region `box`, which `regions` make up side by side along `axis`."""
    if len(regions) == 1:
        return regions[0].then(lambda value: value.astype(dtype, copy=False))

    def compute(fetch: Fetch) -> np.ndarray:
        out, start = np.empty(boxes.extent(box), dtype), 0
        for region in regions:
            value = region.compute(fetch)
            stop = start + value.shape[axis]
            copy_into(out[(slice(None),) * axis + (slice(start, stop),)], value)
            start = stop
        return out

    return Region([read for region in regions for read in region.reads], compute)


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    """An array that is known by its regions. `origin` is set if it is just that origin."""

    shape: Shape
    dtype: np.dtype
    _region: Callable[[Box], Region]
    origin: Origin | None = None

    @classmethod
    def reading(cls, origin: Origin) -> Lazy:
        def region(box: Box) -> Region:
            return Region([(origin, box)], lambda fetch: fetch(origin, box))

        return cls(origin.shape, origin.dtype, region, origin)

    @classmethod
    def of(cls, array: np.ndarray) -> Lazy:
        def region(box: Box) -> Region:
            return Region([], lambda fetch: array[boxes.index(box)])

        return cls(array.shape, array.dtype, region)

    def region(self, box: Box) -> Region:
        if all(box):
            return self._region(box)
        return Region([], lambda fetch: np.empty(boxes.extent(box), self.dtype))

    def mapped(self, function: Callable[[np.ndarray], np.ndarray], dtype: np.dtype) -> Lazy:
        """With an elementwise `function` applied, which gives `dtype`."""
        return Lazy(self.shape, dtype, lambda box: self.region(box).then(function))

    def astype(self, dtype: np.dtype) -> Lazy:
        return self if dtype == self.dtype else self.mapped(lambda x: x.astype(dtype), dtype)

    def view(self, dtype: np.dtype) -> Lazy:
        """The same bits as a `dtype` of the same size."""
        return self if dtype == self.dtype else self.mapped(lambda x: x.view(dtype), dtype)

    def transposed(self, axes: Sequence[int]) -> Lazy:
        axes = [axis % len(self.shape) for axis in axes]
        back = [axes.index(axis) for axis in range(len(axes))]

        def region(box: Box) -> Region:
            return self.region(tuple(box[i] for i in back)).then(lambda x: x.transpose(axes))

        return Lazy(tuple(self.shape[axis] for axis in axes), self.dtype, region)

    def reshaped(self, shape: Shape) -> Lazy:
        if shape == self.shape:
            return self
        if 0 in shape:
            return Lazy.of(np.empty(shape, self.dtype))
        # Axes are merged and split group by group, so that a box stays narrow on the others.
        old, new = [n for n in self.shape if n != 1], [n for n in shape if n != 1]
        result, axis = self._with_ones(tuple(old)), 0
        while old:
            merged, split = [old.pop(0)], [new.pop(0)]
            while math.prod(merged) != math.prod(split):
                if math.prod(merged) < math.prod(split):
                    merged.append(old.pop(0))
                else:
                    split.append(new.pop(0))
            if len(merged) > 1:
                result = result._merged(axis, tuple(merged))
            if len(split) > 1:
                result = result._split(axis, tuple(split))
            axis += len(split)
        return result._with_ones(shape)

    def _with_ones(self, shape: Shape) -> Lazy:
        """Reshaped to `shape`, which differs only in axes of size 1."""

        def region(box: Box) -> Region:
            spans = (span for span, size in zip(box, shape, strict=True) if size != 1)
            inner = tuple(range(1) if size == 1 else next(spans) for size in self.shape)
            return self.region(inner).then(lambda x: x.reshape(boxes.extent(box)))

        return self if shape == self.shape else Lazy(shape, self.dtype, region)

    def _merged(self, axis: int, sizes: Shape) -> Lazy:
        """With the axes of `sizes`, which start at `axis`, as one."""

        def region(box: Box) -> Region:
            before, after = box[:axis], box[axis + 1 :]
            flat = (*boxes.extent(before), -1, *boxes.extent(after))
            pieces = [
                self.region((*before, *piece, *after)).then(lambda x: contiguous(x).reshape(flat))
                for piece in boxes.covering(sizes, box[axis])
            ]
            return joined(pieces, axis, box, self.dtype)

        shape = (*self.shape[:axis], math.prod(sizes), *self.shape[axis + len(sizes) :])
        return Lazy(shape, self.dtype, region)

    def _split(self, axis: int, sizes: Shape) -> Lazy:
        """With `axis` as several axes of `sizes`."""
        end = axis + len(sizes)

        def region(box: Box) -> Region:
            before, inner, after = box[:axis], box[axis:end], box[end:]
            while (count := boxes.run_count(sizes, inner)) > 1 and (
                boxes.volume((*before, *inner, *after)) < count * MIN_PIECE
            ):
                last = boxes.run_axis(sizes, inner)
                inner = boxes.with_span(inner, last, range(sizes[last]))
            starts, length = boxes.runs(sizes, inner)
            pieces = [self.region((*before, range(at, at + length), *after)) for at in starts]
            wide = (*before, *inner, *after)
            flat = joined(pieces, axis, (*before, range(count * length), *after), self.dtype)
            return flat.then(lambda x: x.reshape(boxes.extent(wide))[boxes.index(box, wide)])

        return Lazy((*self.shape[:axis], *sizes, *self.shape[axis + 1 :]), self.dtype, region)
