"""Any box of a strided view of a file's bytes."""

from __future__ import annotations

import numpy as np

from bridge._checkpoints import rowmajor
from bridge._checkpoints.stored import Source, reading
from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.buffers import aligned_empty, bytes_of
from bridge._core.lazy import Lazy, Origin
from bridge._core.types import Shape

Strides = tuple[int, ...]  # In values, not bytes.
# So many bytes are read at once, whatever share of them is wanted.
_LOCAL_BYTES, _REMOTE_BYTES = 2**16, 2**23


def reach(shape: Shape, strides: Strides) -> int:
    """How many values lie from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _dense_order(shape: Shape, strides: Strides) -> list[int] | None:
    """The axes from the slowest to the fastest, if the view has no gaps and no repeats."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    by_stride, expected = sorted(long, key=lambda axis: strides[axis]), 1
    for axis in by_stride:
        if strides[axis] != expected:
            return None
        expected *= shape[axis]
    return [axis if size == 1 else by_stride.pop() for axis, size in enumerate(shape)]


def _gather(
    access: rowmajor.Access, first: int, strides: Strides, out: np.ndarray, span: int
) -> None:
    """Fill `out`, halving it along its widest stride until little is read in vain."""
    count, size = reach(out.shape, strides), out.itemsize
    if count * size <= max(span, min(2 * out.nbytes, _REMOTE_BYTES)):
        access(first * size, bytes_of(flat := np.empty(count, out.dtype)))
        out[...] = np.ndarray(out.shape, out.dtype, flat, strides=[n * size for n in strides])
        return
    axis = max((i for i in range(out.ndim) if out.shape[i] > 1), key=lambda i: strides[i])
    low, high = np.split(out, [half := out.shape[axis] // 2], axis)
    _gather(access, first, strides, low, span)
    _gather(access, first + half * strides[axis], strides, high, span)


def strided(
    source: Source, access: rowmajor.Access, shape: Shape, strides: Strides, dtype: np.dtype
) -> Lazy:
    """The view that starts at the first byte of `access`."""
    if 0 in shape:
        return Lazy.of(np.empty(shape, dtype))
    if (order := _dense_order(shape, strides)) is not None:
        stored = tuple(shape[axis] for axis in order)
        # In order, so that a checksum is checked and nothing is inflated twice.
        dense = source.lazy(access, stored, dtype, is_sequential=True)
        back = [order.index(axis) for axis in range(len(shape))]
        return dense if order == sorted(order) else dense.transposed(back)
    steps = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))

    def read(box: Box) -> np.ndarray:
        first = sum(span.start * step for span, step in zip(box, steps, strict=True))
        out = aligned_empty(boxes.extent(box), dtype)
        with reading(source.name, source.what):
            bits = out.view(f"V{dtype.itemsize}")
            _gather(access, first, steps, bits, _REMOTE_BYTES if source.is_remote else _LOCAL_BYTES)
            source.check_unchanged()
        return out

    return Lazy.reading(Origin(shape, dtype, read))
