"""Parts of large chunks. TensorStore would hold all of a chunk, twice, to give any part of it.

Orbax makes each array or shard one chunk, so that one may be most of a checkpoint. Its bytes are
in row-major order, either plain or as one zstd stream, and are fetched here block by block.
"""

from __future__ import annotations

import io
import itertools
import math
import struct
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bridge._checkpoints import rowmajor
from bridge._checkpoints.orbax.stores import Stores
from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.buffers import aligned_empty, copy_into
from bridge._core.types import Json, Shape

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

if TYPE_CHECKING:
    import tensorstore as ts
    from _typeshed import WriteableBuffer

LARGE_BYTES = 2**24
_MAX_CURSORS = 8  # For one chunk. A plan may take its rows from several places in turn.

Cell = tuple[int, ...]  # The place of a chunk in the grid.


class Layout(NamedTuple):
    """How an array's chunks are stored. `locate` gives the store and the key of one."""

    is_compressed: bool
    locate: Callable[[Cell], tuple[ts.KvStore, str | bytes]]


def _zarr2(store: ts.KvStore, settings: Json) -> Layout | None:
    compressor = (settings["compressor"] or {}).get("id")
    if settings["order"] != "C" or settings["dtype"][0] == ">" or compressor not in (None, "zstd"):
        return None
    separator = settings["dimension_separator"]
    return Layout(compressor == "zstd", lambda cell: (store, separator.join(map(str, cell))))


def _zarr3(store: ts.KvStore, settings: Json, stores: Stores) -> Layout | None:
    """Orbax always wraps the chunks in zarr's shards: files that end with an index."""
    codecs = settings["codecs"]
    if [codec["name"] for codec in codecs] != ["sharding_indexed"]:
        return None
    sharding = codecs[0]["configuration"]
    names = [codec["name"] for codec in sharding["codecs"]]
    if (
        names not in (["bytes"], ["bytes", "zstd"])
        or sharding["codecs"][0].get("configuration", {}).get("endian") == "big"
        or settings["chunk_key_encoding"] != {"name": "default"}
    ):
        return None
    shard_shape = settings["chunk_grid"]["configuration"]["chunk_shape"]
    grid = [size // part for size, part in zip(shard_shape, sharding["chunk_shape"], strict=True)]
    spec = {
        "driver": "zarr3_sharding_indexed",
        "grid_shape": grid,
        "index_codecs": sharding["index_codecs"],
        "index_location": sharding.get("index_location", "end"),
    }

    def locate(cell: Cell) -> tuple[ts.KvStore, bytes]:
        outer, inner = np.divmod(cell, grid)
        shard = store / "/".join(["c", *map(str, outer)])
        return stores.within(shard, spec), struct.pack(f">{len(cell)}I", *inner)

    return Layout("zstd" in names, locate)


class _Value(io.RawIOBase):
    """The value of one key, as a file. TensorStore does not tell its size."""

    def __init__(self, store: ts.KvStore, key: str | bytes) -> None:
        self._store, self._key = store, key
        self._position, self._size = 0, math.inf

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def _bytes_to(self, stop: int | None) -> bytes:
        return self._store.read(self._key, byte_range=slice(self._position, stop)).result().value

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        if self._position >= self._size:
            return 0
        try:
            # One more, so that no read starts at the very end, which a web server refuses.
            data = self._bytes_to(self._position + len(view) + 1)[:-1]
        except ValueError as error:
            if not str(error).startswith("OUT_OF_RANGE"):
                raise
            data = self._bytes_to(None)
            self._size = self._position + len(data)
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Chunk:
    """The `size` decoded bytes of one chunk. Each read goes on from the nearest one before it."""

    def __init__(self, opened: Callable[[], io.BufferedIOBase], size: int) -> None:
        self._opened, self._size = opened, size
        self._cursors: list[io.BufferedIOBase] = []

    def read(self, offset: int, data: memoryview) -> None:
        if before := [cursor for cursor in self._cursors if cursor.tell() <= offset]:
            self._cursors.remove(cursor := max(before, key=lambda each: each.tell()))
        else:
            cursor = self._opened()
        cursor.seek(offset)
        for at in range(0, len(data), rowmajor.BLOCK_BYTES):
            block = data[at : at + rowmajor.BLOCK_BYTES]
            if cursor.readinto(block) < len(block):
                raise ValueError("a chunk is shorter than its shape says")
        if cursor.tell() < self._size:
            self._cursors = [*self._cursors[1 - _MAX_CURSORS :], cursor]
        elif cursor.read(1):
            raise ValueError("a chunk is longer than its shape says")


class LargeChunks:
    """Reads boxes of one array. `decode` has TensorStore fill an array with a box."""

    def __init__(
        self,
        layout: Layout,
        chunk: Shape,
        dtype: np.dtype,
        is_remote: bool,
        decode: Callable[[Box, np.ndarray], None],
    ) -> None:
        self._layout, self._chunk, self._dtype, self._decode = layout, chunk, dtype, decode
        self._block = rowmajor.REMOTE_BYTES if is_remote else rowmajor.BLOCK_BYTES
        self._found: dict[Cell, _Chunk | None] = {}
        self._lock = threading.Lock()

    def _find(self, cell: Cell) -> _Chunk | None:
        store, key = self._layout.locate(cell)
        if store.read(key, byte_range=slice(0, 1)).result().state == "missing":
            return None

        def opened() -> io.BufferedIOBase:
            file = io.BufferedReader(_Value(store, key), self._block)
            return zstd.ZstdFile(file) if self._layout.is_compressed else file

        return _Chunk(opened, math.prod(self._chunk) * self._dtype.itemsize)

    def _fill(self, cell: Cell, part: Box, out: np.ndarray) -> None:
        if cell not in self._found:
            self._found[cell] = self._find(cell)
        if (chunk := self._found[cell]) is None:
            self._decode(part, out)  # TensorStore knows whether it is all zeros, or lost.
            return
        inside = tuple(
            range(span.start - i * size, span.stop - i * size)
            for span, i, size in zip(part, cell, self._chunk, strict=True)
        )
        if out.flags.c_contiguous and boxes.run_count(self._chunk, inside) == 1:
            rowmajor.transfer(chunk.read, self._chunk, inside, out)
        else:
            copy_into(out, rowmajor.read_box(chunk.read, self._chunk, self._dtype, inside))

    def read(self, box: Box) -> np.ndarray:
        out = aligned_empty(boxes.extent(box), self._dtype)
        cells = [
            range(span.start // size, -(-span.stop // size))
            for span, size in zip(box, self._chunk, strict=True)
        ]
        with self._lock:
            for cell in itertools.product(*cells) if out.size else ():
                bounds = (range(i * n, (i + 1) * n) for i, n in zip(cell, self._chunk, strict=True))
                part = boxes.overlap(box, tuple(bounds))
                self._fill(cell, part, out[boxes.index(part, box)])
        return out


def layout_of(array: ts.TensorStore, stores: Stores) -> Layout | None:
    """`None` for the codecs that Orbax no longer writes, or never did."""
    settings = array.spec().to_json()["metadata"]
    assert array.kvstore is not None
    if settings["zarr_format"] == 2:
        return _zarr2(array.kvstore, settings)
    return _zarr3(array.kvstore, settings, stores)
