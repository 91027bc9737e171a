"""Computing lazy arrays tile by tile. What is read is kept for as long as a later tile needs it."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from typing import NamedTuple

import numpy as np

from bridge._checkpoints import rowmajor
from bridge._checkpoints.copies import Copy, with_copies
from bridge._checkpoints.tiling import TILE_VALUES, Request, Tile, is_whole_chunks, tiles_of
from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.buffers import aligned_empty, copy_into
from bridge._core.lazy import Lazy, Origin, Read

MAX_KEPT_BYTES = 48 * 2**20
_THREADS = 16  # More than a small machine has cores, as a read may be waiting for a server.

Advance = Callable[[int], None]  # Told how many more bytes are done.


class _Piece(NamedTuple):
    box: Box
    value: np.ndarray
    last_use: int


class _Reader:
    """Reads for tiles that are known in advance, and that come in their order."""

    def __init__(self, tiles: Sequence[Tile], copied: Collection[Origin] = ()) -> None:
        uses = defaultdict(list)
        for position, tile in enumerate(tiles):
            for origin, box in tile.needs:
                uses[origin].append([position, *(s.start for s in box), *(s.stop for s in box)])
        self._uses = {origin: np.array(rows) for origin, rows in uses.items()}
        self._kept: dict[Origin, list[_Piece]] = {}
        self._copied, self._copies = copied, dict[Origin, Copy]()

    def _read(self, origin: Origin, box: Box) -> np.ndarray:
        if origin not in self._copied:
            return origin.read(box)
        if origin not in self._copies:
            starts, stops = np.hsplit(self._uses[origin][:, 1:], 2)
            wanted = [(Lazy.reading(origin), tuple(map(range, starts.min(0), stops.max(0))))]
            parts = _computed(wanted, tiles_of(wanted), ())
            self._copies[origin] = Copy(origin, ((part, value) for _, part, value in parts))
        return self._copies[origin].read(box)

    def _last_use(self, origin: Origin, box: Box) -> int:
        uses = self._uses[origin]
        starts, stops = uses[:, 1 : 1 + len(box)], uses[:, 1 + len(box) :]
        overlaps = (starts < [span.stop for span in box]) & (stops > [span.start for span in box])
        return int(uses[overlaps.all(1), 0].max(initial=-1))

    def prepare(self, position: int, tile: Tile) -> None:
        for origin, box in tile.reads:
            pieces = self._kept.setdefault(origin, [])
            for part in boxes.without(box, [piece.box for piece in pieces]):
                if (last_use := self._last_use(origin, part)) >= position:
                    pieces.append(_Piece(part, self._read(origin, part), last_use))

    def fetch(self, origin: Origin, box: Box) -> np.ndarray:
        shares = [(piece, boxes.overlap(piece.box, box)) for piece in self._kept[origin]]
        for piece, share in shares:
            if share == box:
                return piece.value[boxes.index(box, piece.box)]
        out = np.empty(boxes.extent(box), origin.dtype)
        for piece, share in shares:
            if all(share):
                out[boxes.index(share, box)] = piece.value[boxes.index(share, piece.box)]
        return out

    def release(self, position: int) -> None:
        room = MAX_KEPT_BYTES
        kept: dict[Origin, list[_Piece]] = {}
        pieces = [(o, p) for o, each in self._kept.items() for p in each if p.last_use > position]
        for origin, piece in sorted(pieces, key=lambda pair: pair[1].last_use):
            # Any other piece is a chunk. It stays, or each tile would decode all of it.
            if origin.chunk is None or origin.is_sequential or origin in self._copied:
                if piece.value.nbytes > room:
                    continue
                room -= piece.value.nbytes
            kept.setdefault(origin, []).append(piece)
        self._kept = kept
        self._copies = {o: c for o, c in self._copies.items() if self._uses[o][-1, 0] > position}


def stream(
    requests: Sequence[Request], limit: int = TILE_VALUES, writes: bool = False
) -> Iterator[tuple[int, Box, np.ndarray]]:
    """Each tile's request, box and values. The values must not be changed.

    `writes` is whether each goes to its place in a file, where a scattered one is slow.
    """
    return _computed(requests, *with_copies(requests, limit, writes))


def _computed(
    requests: Sequence[Request], tiles: Sequence[Tile], copied: Collection[Origin]
) -> Iterator[tuple[int, Box, np.ndarray]]:
    reader = _Reader(tiles, copied)
    for position, tile in enumerate(tiles):
        reader.prepare(position, tile)
        array = requests[tile.request][0]
        yield tile.request, tile.box, array.region(tile.box).compute(reader.fetch)
        reader.release(position)


def _bytes_of(read: Read) -> int:
    origin, box = read
    return boxes.volume(box) * origin.dtype.itemsize


def _side_by_side(
    reads: Mapping[int, Read], room: int, advance: Advance
) -> Iterator[tuple[int, np.ndarray]]:
    """Each of `reads` by its number. Those under way fit in `room` bytes, or are only one."""
    waiting = deque(reads)
    running: dict[futures.Future[np.ndarray], int] = {}
    with futures.ThreadPoolExecutor(_THREADS) as pool:
        while waiting or running:
            while waiting and len(running) < _THREADS:
                origin, box = read = reads[waiting[0]]
                if running and _bytes_of(read) > room:
                    break
                room -= _bytes_of(read)
                running[pool.submit(origin.read, box)] = waiting.popleft()
            done = futures.wait(running, return_when=futures.FIRST_COMPLETED).done
            while done:
                i = running.pop(future := done.pop())
                yield i, future.result()
                del future  # It holds the values.
                room += _bytes_of(reads[i])
                advance(_bytes_of(reads[i]))


def assembled(
    requests: Sequence[Request], advance: Advance = lambda count: None, ahead: int = 0
) -> Iterator[tuple[int, np.ndarray]]:
    """Each request's number and its values, as soon as they are complete.

    Chunks take time to decode, so up to `ahead` bytes of them are read side by side.
    """
    uses = Counter(array.origin for array, _ in requests)
    repeats = Counter((array.origin, box) for array, box in requests)
    tiled, chunked = [], {}
    for i, (array, box) in enumerate(requests):
        origin = array.origin
        if (
            origin is None
            or not all(box)
            or repeats[origin, box] > 1
            or (uses[origin] > 1 and not is_whole_chunks(origin, box))
        ):
            tiled.append(i)
        elif ahead and origin.chunk is not None:
            chunked[i] = origin, box
        else:
            yield i, origin.read(box)  # Straight into its final memory.
            advance(_bytes_of((origin, box)))
    yield from _side_by_side(chunked, ahead, advance)
    unfinished: dict[int, np.ndarray] = {}
    missing = {i: boxes.volume(requests[i][1]) for i in tiled}
    for number, tile, value in stream([requests[i] for i in tiled]):
        array, box = requests[i := tiled[number]]
        if i not in unfinished:
            unfinished[i] = aligned_empty(boxes.extent(box), array.dtype)
        copy_into(unfinished[i][boxes.index(tile, box)], value)
        missing[i] -= value.size
        advance(value.nbytes)
        del value  # It may be a view that holds a whole chunk.
        if not missing[i]:
            yield i, unfinished.pop(i)


def fill(gaps: Sequence[tuple[Lazy, rowmajor.Access]], advance: Advance) -> None:
    """Write each array's bytes, in whatever order reads least."""
    requests = [(array, boxes.whole(array.shape)) for array, _ in gaps]
    for i, tile, value in stream(requests, writes=True):
        array, access = gaps[i]
        rowmajor.transfer(access, array.shape, tile, value)
        advance(value.nbytes)
        del value  # It may be a view that holds a whole chunk.


def read_whole(array: Lazy) -> np.ndarray:
    return next(assembled([(array, boxes.whole(array.shape))]))[1]


def is_anywhere(mask: Lazy) -> bool:
    return any(value.any() for _, _, value in stream([(mask, boxes.whole(mask.shape))]))
