"""Allocating and copying host arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

_STRIP = 128


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Aligned so that JAX can use the memory as it is on CPU, without a second copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def copy_into(out: np.ndarray, value: np.ndarray) -> np.ndarray:
    """`out[...] = value`, but faster where `value` is transposed."""
    target, value = out.squeeze(), value.squeeze()
    if value.dtype == target.dtype and value.itemsize in (1, 2):
        # NumPy copies its own types faster than those of ml_dtypes.
        target, value = target.view(f"u{value.itemsize}"), value.view(f"u{value.itemsize}")
    if value.ndim < 2 or value.size < 2**14 or abs(value.strides[-1]) <= 64:
        target[...] = value
        return out
    # Each element of a row is on a cache line of its own. A strip's lines stay in the cache.
    for start in range(0, value.shape[-1], _STRIP):
        target[..., start : start + _STRIP] = value[..., start : start + _STRIP]
    return out


def contiguous(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous:
        return array
    return copy_into(np.empty(array.shape, array.dtype), array)


def bytes_of(array: np.ndarray) -> memoryview:
    return contiguous(array).reshape(-1).view(np.uint8).data


def native_order(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
