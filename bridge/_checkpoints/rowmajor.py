"""Boxes of an array whose bytes are stored in row-major order."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import BinaryIO

import numpy as np

from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.buffers import aligned_empty, bytes_of
from bridge._core.types import Shape

BLOCK_BYTES = 2**20
_SHORT_ROW = 512  # In bytes. Reading such a row whole is far cheaper than picking from it.
REMOTE_BYTES = 2**23  # A request takes about as long as receiving this many.

# Reads or writes all of a buffer, at an offset in bytes.
Access = Callable[[int, memoryview], None]


def transfer(access: Access, shape: Shape, box: Box, value: np.ndarray) -> None:
    """Read or write `value` as the `box` of an array of `shape`."""
    if value.size:
        starts, length = boxes.runs(shape, box)
        data, itemsize, size = bytes_of(value), value.itemsize, length * value.itemsize
        for at, start in zip(range(0, len(data), size), starts, strict=True):
            access(start * itemsize, data[at : at + size])


def read_box(
    access: Access, shape: Shape, dtype: np.dtype, box: Box, is_remote: bool = False
) -> np.ndarray:
    short_row, block = (REMOTE_BYTES, REMOTE_BYTES) if is_remote else (_SHORT_ROW, BLOCK_BYTES)
    out, wide = aligned_empty(boxes.extent(box), dtype), box
    for axis in range(1, len(shape)):
        if math.prod(shape[axis:]) * dtype.itemsize <= short_row:
            wide = boxes.with_span(wide, axis, range(shape[axis]))
    if wide == box or not out.size:
        transfer(access, shape, box, out)
        return out
    step = max(1, block // (boxes.volume(wide[1:]) * dtype.itemsize))
    for start in range(0, len(out), step):
        span = box[0][start : start + step]
        rows = np.empty((len(span), *boxes.extent(wide[1:])), dtype)
        transfer(access, shape, (span, *wide[1:]), rows)
        out[start : start + step] = rows[boxes.index((span, *box[1:]), (span, *wide[1:]))]
    return out


def shifted(access: Access, start: int) -> Access:
    return lambda offset, data: access(start + offset, data)


def chained(parts: Sequence[tuple[Access, int]]) -> Access:
    """Parts, each with its size in bytes, as one stretch."""
    starts = [0, *itertools.accumulate(size for _, size in parts)]

    def access(offset: int, data: memoryview) -> None:
        while len(data):
            i = bisect.bisect_right(starts, offset) - 1
            count = min(len(data), starts[i + 1] - offset)
            parts[i][0](offset - starts[i], data[:count])
            offset, data = offset + count, data[count:]

    return access


def writing(file: BinaryIO) -> Access:
    def write(offset: int, data: memoryview) -> None:
        file.seek(offset)
        file.write(data)

    return write


def reserve(file: BinaryIO, count: int) -> Access:
    """Leave a gap of `count` bytes in `file`, and return what writes into it."""
    start = file.tell()
    file.seek(start + count)
    return shifted(writing(file), start)
