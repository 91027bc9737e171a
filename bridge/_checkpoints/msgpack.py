"""Flax's msgpack. Its structure is scanned here, so that no array is read until it is needed."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import msgpack
import numpy as np

from bridge._checkpoints import linear, metadata
from bridge._checkpoints.stored import (
    Source,
    Stored,
    check_count,
    check_depth,
    checked_shape,
    dtype_named,
)
from bridge._checkpoints.streaming import Advance, fill
from bridge._checkpoints.trees import nested
from bridge._core.lazy import Lazy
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
        self.offsets: dict[Stored, int] = {}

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
            return self._joined(found) if _CHUNKED in found else found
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
        if name.startswith(("str", "bytes")):
            return None
        item = self.source.array((), offset, count, shape, dtype_named(name))
        self.offsets[item] = offset
        return item

    def _joined(self, record: dict[str, Any]) -> Stored:
        sizes, chunks = (
            [record[part][str(i)] for i in range(len(record[part]))] for part in ("shape", "chunks")
        )
        shape, dtype = checked_shape(sizes), chunks[0].dtype
        is_flat = all(c in self.offsets and c.dtype == dtype and len(c.shape) == 1 for c in chunks)
        if not is_flat or sum(chunk.shape[0] for chunk in chunks) != math.prod(shape):
            raise ValueError("the chunks of an array do not add up to its shape")
        parts = [(linear.shifted(self.source.read_at, self.offsets[c]), c.nbytes) for c in chunks]
        return Stored((), self.source.lazy(linear.chained(parts), shape, dtype))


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


def _reserve_record(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype[Any]) -> linear.Access:
    size = math.prod(shape) * dtype.itemsize
    head = b"\x93" + msgpack.packb(shape) + msgpack.packb(dtype.name)
    head += struct.pack(">BI", 0xC6, size)
    file.write(struct.pack(">BIb", 0xC9, len(head) + size, 1) + head)
    return linear.reserve(file, size)


def _reserve_array(file: BinaryIO, item: Stored) -> linear.Access:
    if item.nbytes <= MAX_CHUNK_BYTES:
        return _reserve_record(file, item.shape, item.dtype)
    count, step = math.prod(item.shape), MAX_CHUNK_BYTES // item.dtype.itemsize
    lengths = [min(step, count - start) for start in range(0, count, step)]
    pack, parts = msgpack.Packer(), []
    shape = {str(axis): size for axis, size in enumerate(item.shape)}
    file.write(pack.pack_map_header(3))
    file.writelines(map(pack.pack, (_CHUNKED, True, "shape", shape, "chunks")))
    file.write(pack.pack_map_header(len(lengths)))
    for i, length in enumerate(lengths):
        file.write(pack.pack(str(i)))
        parts.append((_reserve_record(file, (length,), item.dtype), length * item.dtype.itemsize))
    return linear.chained(parts)


def _lay_out(file: BinaryIO, tree: dict[str, Any]) -> Iterator[tuple[Lazy, linear.Access]]:
    """Write all but the arrays' bytes, and yield the gaps that are left for those."""
    file.write(msgpack.Packer().pack_map_header(len(tree)))
    for key, child in tree.items():
        file.write(msgpack.packb(key))
        if isinstance(child, Stored):
            yield child.data, _reserve_array(file, child)
        else:
            yield from _lay_out(file, child)


def write(file: BinaryIO, items: Mapping[str, Stored], advance: Advance) -> None:
    tree, places = nested(items)
    records = {json.dumps(places[name]): metadata.record_of(item) for name, item in items.items()}
    # As a key over an empty dict, it adds no leaf to the tree that Flax restores.
    tree[_OWN] = {json.dumps(metadata.document(records)): {}}
    fill(list(_lay_out(file, tree)), advance)
