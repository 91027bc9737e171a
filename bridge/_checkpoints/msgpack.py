"""Flax's msgpack. Its structure is scanned here, so that no array is read until it is needed."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgpack
import numpy as np

from bridge._checkpoints import metadata
from bridge._checkpoints.stored import (
    Index,
    Source,
    Stored,
    aligned_empty,
    bytes_of,
    check_count,
    check_depth,
    checked_shape,
    dtype_named,
)
from bridge._checkpoints.trees import nested
from bridge._core.path import Keys

_OWN = "__bridge__"
_CHUNKED = "__msgpack_chunked_array__"
MAX_CHUNK_BYTES = 2**30
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# The marker of each sized type, with the width of its size field.
_SIZED = {
    **{0xC4 + i: ("bin", 1 << i) for i in range(3)},
    **{0xC7 + i: ("ext", 1 << i) for i in range(3)},
    **{0xD9 + i: ("str", 1 << i) for i in range(3)},
    **{0xDC: ("list", 2), 0xDD: ("list", 4), 0xDE: ("map", 2), 0xDF: ("map", 4)},
}


class _Scanner:
    def __init__(self, source: Source) -> None:
        self.source, self.count = source, itertools.count()

    def head(self) -> tuple[str, Any]:
        """The next value's type, with its size, or with the value itself if it is small."""
        (marker,) = self.source.read(1)
        if marker in _SIZED:
            return _SIZED[marker][0], int.from_bytes(self.source.read(_SIZED[marker][1]))
        if marker in _NUMBERS:
            layout = struct.Struct(">" + _NUMBERS[marker])
            return "value", layout.unpack(self.source.read(layout.size))[0]
        if 0x80 <= marker < 0xC0:
            return (
                ("str", marker & 31)
                if marker >= 0xA0
                else ("list" if marker >= 0x90 else "map", marker & 15)
            )
        if 0xD4 <= marker <= 0xD8:
            return "ext", 1 << marker - 0xD4
        if marker == 0xC1:
            raise ValueError("it holds a byte that msgpack never uses")
        return "value", {0xC0: None, 0xC2: False, 0xC3: True}.get(
            marker, marker if marker < 0x80 else marker - 256
        )

    def value(self, depth: int) -> Any:
        check_depth(depth)
        check_count(next(self.count) // 10)
        kind, size = self.head()
        if kind in ("list", "map"):
            check_count(size)
            if kind == "list":
                return [self.value(depth + 1) for _ in range(size)]
            found = {self.value(depth + 1): self.value(depth + 1) for _ in range(size)}
            if len(found) < size:
                raise ValueError("a map in it has one key twice")
            return _joined(found) if _CHUNKED in found else found
        if kind == "bin":
            self.source.skip(size)
            return None
        if kind == "str":
            return self.source.read(size).decode()
        return size if kind == "value" else self._extension(size, depth)

    def _extension(self, size: int, depth: int) -> Any:
        (code,), end = self.source.read(1), self.source.file.tell() + size
        if code == 2:
            return complex(*self.value(depth + 1))
        if code not in (1, 3) or self.head() != ("list", 3):
            raise ValueError(f"it holds the extension {code}, which is not an array of Flax's")
        shape, name, (kind, count) = self.value(depth + 1), self.value(depth + 1), self.head()
        offset = self.source.skip(count)
        if kind != "bin" or offset + count != end:
            raise ValueError("an array's size disagrees with its contents")
        return (
            None
            if name.startswith(("str", "bytes"))
            else self.source.array((), offset, count, shape, dtype_named(name))
        )


def _joined(record: dict[str, Any]) -> Stored:
    shape, chunks = (
        [record[part][str(i)] for i in range(len(record[part]))] for part in ("shape", "chunks")
    )
    shape, dtype = list(checked_shape(shape)), chunks[0].dtype
    is_flat = all(chunk.dtype == dtype and len(chunk.shape) == 1 for chunk in chunks)
    if not is_flat or sum(chunk.shape[0] for chunk in chunks) != math.prod(shape):
        raise ValueError("the chunks of an array do not add up to its shape")

    def read(index: Index) -> np.ndarray:
        flat, at = aligned_empty([math.prod(shape)], dtype), 0
        for chunk in chunks:
            for start in range(0, chunk.shape[0], 2**22):
                piece = chunk.read((slice(start, start + 2**22),))
                flat[at : (at := at + len(piece))] = piece
        return flat.reshape(shape)[index or ...]

    return Stored((), tuple(shape), dtype, read)


def _leaves(tree: Any, keys: Keys) -> Iterator[Stored]:
    if isinstance(tree, dict | list):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(child, (*keys, str(key)))
    elif isinstance(tree, Stored):
        yield dataclasses.replace(tree, keys=keys)
    elif isinstance(tree, int | float | complex):
        yield Stored.of(keys, tree)


def read(source: Source) -> list[Stored]:
    tree = _Scanner(source).value(0)
    if source.file.tell() != source.size:
        raise ValueError("it has bytes after its end")
    own = tree.pop(_OWN, None) if isinstance(tree, dict) else None
    records = metadata.records_in(json.loads(next(iter(own)))) if own else {}
    return [
        metadata.restored(item, records.get(json.dumps(item.keys))) for item in _leaves(tree, ())
    ]


def _write_array(file: BinaryIO, array: np.ndarray) -> None:
    head = (
        b"\x93"
        + msgpack.packb(array.shape)
        + msgpack.packb(array.dtype.name)
        + struct.pack(">BI", 0xC6, array.nbytes)
    )
    file.write(struct.pack(">BIb", 0xC9, len(head) + array.nbytes, 1) + head)
    file.write(bytes_of(array))


def _write_value(file: BinaryIO, value: Any) -> None:
    if isinstance(value, Stored):
        value = value.read(None)
        if value.nbytes > MAX_CHUNK_BYTES:
            chunks = np.array_split(value.reshape(-1), -(-value.nbytes // MAX_CHUNK_BYTES))
            value = {
                _CHUNKED: True,
                "shape": dict(enumerate(value.shape)),
                "chunks": dict(enumerate(chunks)),
            }
    if isinstance(value, dict):
        file.write(msgpack.Packer().pack_map_header(len(value)))
        for key, child in value.items():
            file.write(msgpack.packb(str(key)))
            _write_value(file, child)
    elif isinstance(value, np.ndarray):
        _write_array(file, value)
    else:
        file.write(msgpack.packb(value))


def write(file: BinaryIO, items: dict[str, Stored]) -> None:
    tree, places = nested(items)
    records = {json.dumps(places[name]): metadata.record_of(item) for name, item in items.items()}
    # As a key over an empty dict, it adds no leaf to the tree that Flax restores.
    _write_value(file, {**tree, _OWN: {json.dumps(metadata.document(records)): {}}})
