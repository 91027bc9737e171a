"""Cutting arrays into tiles that each need little memory, in an order that reads a file once."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.lazy import Lazy, Origin, Read
from bridge._core.types import Shape

TILE_VALUES = 2**22
# In bytes. A short stretch of a file is read as part of a wide one, if its neighbours are wanted.
_SHORT_RUN, _WIDE_RUN = 1024, 8192
# What one call of the operating system costs, as the bytes that could be copied in that time.
_READ_CALL, _WRITE_CALL = 2**14, 2**16

Request = tuple[Lazy, Box]


class Tile(NamedTuple):
    """A box of one request.

    Attributes:
        needs: The boxes that it is computed from.
        reads: The same, each widened to what is worth reading at once.
        work: How many values computing it takes, in its needs or in itself.
        held: How many values its reads hold.
        cost: The time to read and to write it, in bytes.
    """

    request: int
    box: Box
    needs: Sequence[Read]
    reads: Sequence[Read]
    work: int
    held: int
    cost: int


def tiles_of(
    requests: Sequence[Request], limit: int = TILE_VALUES, copied: Collection[Origin] = ()
) -> list[Tile]:
    """Tiles of about `limit` values, with those that read the same part of a file side by side.

    The origins in `copied` are read from plain copies, in any order.
    """
    tiler = _Tiler(requests, limit, _WRITE_CALL, copied)
    tiles = [
        tile for i, (_, box) in enumerate(requests) for tile in tiler.split(tiler.tile(i, box))
    ]
    # Origins go by their first use, so that few requests are unfinished at any time.
    ranks: dict[Origin | None, int] = {}

    def place(tile: Tile) -> tuple[int, list[int]]:
        origin, box = max(tile.reads, key=lambda read: boxes.volume(read[1]), default=(None, ()))
        return ranks.setdefault(origin, len(ranks)), [span.start for span in box]

    return sorted(tiles, key=place)


def grids_of(arrays: Sequence[Lazy]) -> Iterator[list[Box]]:
    """For each array, boxes of one shape, but for the edges, that can each be made as one tile."""
    requests = [(array, boxes.whole(array.shape)) for array in arrays]
    # Each box is written in one call. They are small, as a writer holds several at once.
    tiler = _Tiler(requests, TILE_VALUES // 2, write_call=0)
    for i, (_, box) in enumerate(requests):
        largest = max((tile.box for tile in tiler.split(tiler.tile(i, box))), key=boxes.volume)
        yield chunks_of(boxes.extent(box), boxes.extent(largest))


def chunks_of(shape: Shape, chunk: Shape) -> list[Box]:
    """An array of `shape`, cut into boxes of the shape `chunk`, but for the edges."""
    spans = [
        [range(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, chunk, strict=True)
    ]
    return list(itertools.product(*spans))


def has_order(origin: Origin) -> bool:
    """Whether some orders of reading it cost far more than others."""
    return origin.chunk is not None or origin.is_sequential


def is_whole_chunks(origin: Origin, box: Box) -> bool:
    """Whether `origin` is stored in chunks, and `box` cuts through none of them."""
    return origin.chunk is not None and boxes.is_aligned(box, origin.chunk, origin.shape)


def _is_scattered(origin: Origin, box: Box) -> bool:
    count = boxes.run_count(origin.shape, box)
    return count > 1 and boxes.volume(box) * origin.dtype.itemsize < count * _SHORT_RUN


class _Tiler:
    def __init__(
        self,
        requests: Sequence[Request],
        limit: int,
        write_call: int,
        copied: Collection[Origin] = (),
    ) -> None:
        self.requests, self.limit, self.write_call = requests, limit, write_call
        self.copied = copied
        # How far a read may be widened: never past what some request wants.
        self.bounds: dict[Origin, Box] = {}
        for array, request in requests:
            for origin, box in array.region(request).reads:
                if (has_order(origin) and origin not in copied) or _is_scattered(origin, box):
                    self.bounds[origin] = boxes.hull(box, self.bounds.get(origin, box))

    def widened(self, origin: Origin, box: Box) -> Box:
        if origin not in self.bounds or not all(boxes.overlap(box, self.bounds[origin])):
            return box
        bounds = boxes.hull(box, self.bounds[origin])
        is_sequential = origin.is_sequential and origin not in self.copied
        if origin.chunk is not None and not origin.is_sequential and origin not in self.copied:
            return boxes.overlap(tuple(map(boxes.aligned, box, origin.chunk)), bounds)
        for axis in reversed(range(len(box))):
            inner = boxes.volume(box[axis + 1 :]) * origin.dtype.itemsize
            is_long = not is_sequential and len(box[axis]) * inner >= _SHORT_RUN
            if is_long or boxes.volume(box[:axis]) == 1:
                break
            # Aligned, so that neighbours come to the same read.
            size = origin.shape[axis] if is_sequential else -(-_WIDE_RUN // inner)
            box = boxes.overlap(boxes.with_span(box, axis, boxes.aligned(box[axis], size)), bounds)
            if box[axis] != bounds[axis]:
                break
        return box

    def tile(self, request: int, box: Box) -> Tile:
        array = self.requests[request][0]
        needs = list(dict.fromkeys(array.region(box).reads))
        reads = list(dict.fromkeys((origin, self.widened(origin, part)) for origin, part in needs))
        work = max(boxes.volume(box), sum(boxes.volume(part) for _, part in needs))
        held = sum(boxes.volume(part) for _, part in reads)
        cost = self.write_call * boxes.run_count(array.shape, box)
        for origin, part in reads:
            cost += boxes.volume(part) * origin.dtype.itemsize
            cost += _READ_CALL * boxes.run_count(origin.shape, part)
        return Tile(request, box, needs, reads, work, held, cost)

    def split(self, tile: Tile) -> Iterator[Tile]:
        """Halve it along the cheapest axis, for as long as that makes it need less memory."""
        is_large = max(tile.work, tile.held) > self.limit
        axes = [axis for axis, span in enumerate(tile.box) if len(span) > 1] if is_large else []
        options = [self._halves(tile, axis) for axis in axes]
        options = [halves for halves in options if self._is_progress(tile, halves)]
        if not options:
            yield tile
            return
        for half in min(options, key=lambda halves: sum(half.cost for half in halves)):
            yield from self.split(half)

    def _halves(self, tile: Tile, axis: int) -> list[Tile]:
        span = tile.box[axis]
        middle = (len(span) + 1) // 2
        return [
            self.tile(tile.request, boxes.with_span(tile.box, axis, half))
            for half in (span[:middle], span[middle:])
        ]

    def _is_progress(self, tile: Tile, halves: list[Tile]) -> bool:
        work, held = max(half.work for half in halves), max(half.held for half in halves)
        return (tile.work > self.limit and work < 0.9 * tile.work) or (
            tile.held > self.limit and held < 0.9 * tile.held
        )
