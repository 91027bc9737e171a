"""Plain copies on disk of sources whose order does not suit their targets.

A compressed array is read in order. If its first axis becomes the target's last, each value is then
a write of its own; if its rows are shuffled, each tile decodes all of it. A copy has no order.
"""

from __future__ import annotations

import math
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from bridge._checkpoints import rowmajor
from bridge._checkpoints.tiling import Request, Tile, has_order, tiles_of
from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.files import explaining
from bridge._core.lazy import Origin

_CALL_BYTES = 2**12  # As many can be copied in the time of one short read or write.
_NEAR_BYTES = 2**24  # What was read this little before is usually still kept.
_WORTH = 4  # A copy must save the time of this many passes over its source.


def _waste(
    requests: Sequence[Request], tiles: Sequence[Tile], copied: Collection[Origin], writes: bool
) -> Counter[Origin]:
    """The time that each origin's order costs, as bytes: in short calls, and in going back."""
    waste, positions = Counter[Origin](), Counter[Origin]()
    for tile in tiles:
        runs = boxes.run_count(requests[tile.request][0].shape, tile.box) if writes else 0
        for origin, box in tile.reads:
            if not has_order(origin) or not all(box):
                continue
            waste[origin] += _CALL_BYTES * runs * boxes.volume(box) // tile.held
            if origin in copied:
                waste[origin] += _CALL_BYTES * boxes.run_count(origin.shape, box)
            elif origin.is_sequential:
                start, stop = (_offset(origin, [span[end] for span in box]) for end in (0, -1))
                if start < positions[origin] - _NEAR_BYTES:
                    waste[origin] += stop
                positions[origin] = stop
    return waste


def _offset(origin: Origin, index: Sequence[int]) -> int:
    flat = sum(i * math.prod(origin.shape[axis + 1 :]) for axis, i in enumerate(index))
    return flat * origin.dtype.itemsize


def with_copies(
    requests: Sequence[Request], limit: int, writes: bool
) -> tuple[list[Tile], set[Origin]]:
    """The tiles, and the origins to copy for them. `writes` is whether they go to a file."""

    def is_worth(origin: Origin, saved: int) -> bool:
        return saved > _NEAR_BYTES + _WORTH * math.prod(origin.shape) * origin.dtype.itemsize

    tiles = tiles_of(requests, limit)
    before = _waste(requests, tiles, (), writes)
    if not (tried := {origin for origin, waste in before.items() if is_worth(origin, waste)}):
        return tiles, set()
    others = tiles_of(requests, limit, tried)
    after = _waste(requests, others, tried, writes)
    copied = {origin for origin in tried if is_worth(origin, before[origin] - after[origin])}
    return others if copied == tried else tiles_of(requests, limit, copied), copied


class Copy:
    """Boxes of `origin` in a temporary file, which is gone when this is dropped."""

    def __init__(self, origin: Origin, parts: Iterable[tuple[Box, np.ndarray]]) -> None:
        self._origin, self._file = origin, tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for box, value in parts:
            with explaining("keep a copy in TMPDIR, which is", tempfile.gettempdir()):
                rowmajor.transfer(rowmajor.writing(self._file), origin.shape, box, value)
                self._file.flush()

    def _access(self, offset: int, data: memoryview) -> None:
        self._file.seek(offset)
        self._file.readinto(data)

    def read(self, box: Box) -> np.ndarray:
        return rowmajor.read_box(self._access, self._origin.shape, self._origin.dtype, box)
