"""Boxes: rectangular parts of an array, as one range for each axis."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from types import EllipsisType

import numpy as np

from bridge._core.types import Shape

Box = tuple[range, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def extent(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def with_span(box: Box, axis: int, span: range) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def index(box: Box, within: Box | None = None) -> tuple[slice | EllipsisType, ...]:
    """What picks `box` from the whole array, or from an array that holds only `within`."""
    starts = [0] * len(box) if within is None else [span.start for span in within]
    slices = (slice(s.start - at, s.stop - at) for s, at in zip(box, starts, strict=True))
    return (*slices, ...)  # With the ellipsis, an array of no axes stays an array.


def overlap(a: Box, b: Box) -> Box:
    return tuple(
        range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )


def hull(a: Box, b: Box) -> Box:
    return tuple(
        range(min(x.start, y.start), max(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )


def aligned(span: range, size: int) -> range:
    """`span`, widened to multiples of `size`."""
    return range(span.start // size * size, -(-span.stop // size) * size)


def is_aligned(box: Box, chunk: Shape, shape: Shape) -> bool:
    """Whether `box` cuts through none of the chunks of an array of `shape`."""
    return box == overlap(tuple(map(aligned, box, chunk)), whole(shape))


def without(box: Box, holes: Iterable[Box]) -> list[Box]:
    """Disjoint boxes that cover what `holes` leave of `box`."""
    rest = [box]
    for hole in holes:
        rest = [part for each in rest for part in _around(each, overlap(each, hole))]
    return rest


def _around(box: Box, hole: Box) -> Iterator[Box]:
    if not all(hole):
        yield box
        return
    for axis, (span, gap) in enumerate(zip(box, hole, strict=True)):
        for side in (range(span.start, gap.start), range(gap.stop, span.stop)):
            if side:
                yield (*hole[:axis], side, *box[axis + 1 :])


def run_axis(shape: Shape, box: Box) -> int:
    """The first of the axes over which `box` is contiguous in row-major order."""
    return max((i for i, size in enumerate(shape) if len(box[i]) < size), default=0)


def run_count(shape: Shape, box: Box) -> int:
    return volume(box[: run_axis(shape, box)])


def runs(shape: Shape, box: Box) -> tuple[list[int], int]:
    """Where each contiguous stretch of `box` starts in the flat array, and their one length."""
    axis = run_axis(shape, box)
    starts = np.zeros((), np.int64)
    for i, (size, span) in enumerate(zip(shape, box, strict=True)):
        starts = starts[..., None] * size + np.arange(
            span.start, span.stop if i < axis else span.start + 1
        )
    return starts.ravel().tolist(), volume(box[axis:])


def covering(shape: Shape, flat: range) -> list[Box]:
    """The few boxes that, in order, hold the stretch `flat` of the flat array."""
    if not flat:
        return []
    if len(shape) == 1:
        return [(flat,)]
    row = math.prod(shape[1:])

    def within_row(i: int, start: int, stop: int) -> list[Box]:
        inner = covering(shape[1:], range(start - i * row, stop - i * row))
        return [(range(i, i + 1), *box) for box in inner]

    first, last = -(-flat.start // row), flat.stop // row  # The rows between are complete.
    if first > last:
        return within_row(last, flat.start, flat.stop)
    complete = [(range(first, last), *whole(shape[1:]))] if first < last else []
    return [
        *within_row(first - 1, flat.start, first * row),
        *complete,
        *within_row(last, last * row, flat.stop),
    ]
