"""Arrays of four-bit values, two to a byte, the first in the low bits."""

from __future__ import annotations

import math

import numpy as np

from bridge._core.boxes import Box
from bridge._core.lazy import Lazy, Region

_BYTE = np.dtype(np.uint8)


def packed(array: Lazy) -> Lazy:
    """The bytes of `array`, which has an even number of values."""
    count = math.prod(array.shape) // 2
    pairs = array.view(_BYTE).reshaped((count, 2))

    def region(box: Box) -> Region:
        return pairs.region((*box, range(2))).then(lambda x: x[:, 0] & 15 | x[:, 1] << 4)

    return Lazy((count,), _BYTE, region)


def unpacked(data: Lazy, shape: tuple[int, ...], dtype: np.dtype) -> Lazy:
    def region(box: Box) -> Region:
        shifts = np.array([4 * half for half in box[1]], _BYTE)
        return data.region(box[:1]).then(lambda x: x[:, None] >> shifts & 15)

    return Lazy((*data.shape, 2), _BYTE, region).view(dtype).reshaped(shape)
