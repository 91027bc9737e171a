"""Flax's msgpack. Its structure is scanned here, so that no array is read until it is needed."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, TypeAlias, cast

import msgpack
import numpy as np

from bridge._checkpoints import metadata, rowmajor
from bridge._checkpoints.extras import FLAX_NOTES, Blank, Extras, Names, merged
from bridge._checkpoints.stored import (
    Source,
    Stored,
    check_count,
    check_depth,
    checked_shape,
    dtype_named,
)
from bridge._checkpoints.streaming import Advance, fill
from bridge._checkpoints.trees import as_paths
from bridge._core.lazy import Lazy
from bridge._core.types import Shape

# What a file's bytes stand for, unchecked: dicts, lists, text, numbers, and `Stored` for arrays.
Unpacked: TypeAlias = Any
_Tree: TypeAlias = "dict[str, _Tree | Stored | Blank]"  # What is written.

# bridge's metadata is the only key of a map under this key, so that it adds no leaf to the tree.
# Flax refuses a struct or a list with a key too many, so that pair is in turn the value of the
# root's first key, which the root has again: msgpack's readers keep the later value.
_OWN = "__bridge__"
_SKIPPED = object()  # Bytes, and arrays of text.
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
        self.hidden: Unpacked = None  # What is under `_OWN`, if a later value replaces it.

    def head(self) -> tuple[str, Unpacked]:
        """The next value's type, with its size, or with the value itself if it is small."""
        (marker,) = self.source.read(1)
        if marker in _SIZED:
            return _SIZED[marker][0], int.from_bytes(self.source.read(_SIZED[marker][1]))
        if marker in _NUMBERS:
            layout = struct.Struct(">" + _NUMBERS[marker])
            return "value", layout.unpack(self.source.read(layout.size))[0]
        # Short maps, lists and strings have their size in the marker's low bits.
        if 0x80 <= marker < 0x90:
            return "map", marker & 15
        if 0x90 <= marker < 0xA0:
            return "list", marker & 15
        if 0xA0 <= marker < 0xC0:
            return "str", marker & 31
        if 0xD4 <= marker <= 0xD8:
            return "ext", 1 << (marker - 0xD4)
        if marker == 0xC1:
            raise ValueError("it holds a byte that msgpack never uses")
        return "value", {0xC0: None, 0xC2: False, 0xC3: True}.get(
            marker, marker if marker < 0x80 else marker - 256
        )

    def value(self, depth: int) -> Unpacked:
        check_depth(depth)
        check_count(next(self.count) // 10)
        kind, size = self.head()
        if kind in ("list", "map"):
            check_count(size)
            if kind == "list":
                return [self.value(depth + 1) for _ in range(size)]
            return self._map(size, depth)
        if kind == "bin":
            self.source.skip(size)
            return _SKIPPED
        if kind == "str":
            return self.source.read(size).decode()
        return size if kind == "value" else self._extension(size, depth)

    def _map(self, size: int, depth: int) -> Unpacked:
        pairs = [(self.value(depth + 1), self.value(depth + 1)) for _ in range(size)]
        if depth == 0 and size > 1 and pairs[0][0] == pairs[1][0]:
            first = pairs[0][1]
            if isinstance(first, dict) and list(first) == [_OWN]:
                self.hidden, pairs = first[_OWN], pairs[1:]
        found = dict(pairs)
        if len(found) < len(pairs):
            raise ValueError("a map in it has one key twice")
        return self._joined(found) if _CHUNKED in found else found

    def tree(self) -> Unpacked:
        tree = self.value(0)
        if self.source.file.tell() != self.source.size:
            raise ValueError("it has bytes after its end")
        return tree

    def _extension(self, size: int, depth: int) -> Unpacked:
        (code,), end = self.source.read(1), self.source.file.tell() + size
        # Flax's codes: 1 is an array, 2 a complex number, and 3 a NumPy scalar.
        if code == 2:
            return complex(*self.value(depth + 1))
        if code == 4:  # A tuple, as Orbax wrote it.
            return self.value(depth + 1)
        if code not in (1, 3) or self.head() != ("list", 3):
            raise ValueError(f"it holds the extension {code}, which is not an array of Flax's")
        shape, name, (kind, count) = self.value(depth + 1), self.value(depth + 1), self.head()
        offset = self.source.skip(count)
        if kind != "bin" or offset + count != end:
            raise ValueError("an array's size disagrees with its contents")
        if name.startswith(("str", "bytes")):
            return _SKIPPED
        item = self.source.array((), offset, count, shape, dtype_named(name))
        self.offsets[item] = offset
        return item

    def _joined(self, record: dict[str, Unpacked]) -> Stored:
        sizes, chunks = (
            [record[part][str(i)] for i in range(len(record[part]))] for part in ("shape", "chunks")
        )
        shape, dtype = checked_shape(sizes), chunks[0].dtype
        is_flat = all(c in self.offsets and c.dtype == dtype and len(c.shape) == 1 for c in chunks)
        if not is_flat or sum(chunk.shape[0] for chunk in chunks) != math.prod(shape):
            raise ValueError("the chunks of an array do not add up to its shape")
        parts = [(rowmajor.shifted(self.source.read_at, self.offsets[c]), c.nbytes) for c in chunks]
        return Stored((), self.source.lazy(rowmajor.chained(parts), shape, dtype))


def tree_in(source: Source) -> Unpacked:
    """The file's dicts and lists, with a `Stored` for each array."""
    return _Scanner(source).tree()


def _leaves(tree: Unpacked, names: Names) -> Iterator[tuple[Names, Unpacked]]:
    if not isinstance(tree, dict | list):
        yield names, tree
    elif not tree:
        yield names, {}
    else:
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(child, (*names, str(key)))


def read(source: Source) -> list[Stored]:
    scanner = _Scanner(source)
    tree, own = scanner.tree(), scanner.hidden
    if own is None and isinstance(tree, dict):
        own = tree.pop(_OWN, None)  # Where the first release put it.
    document = json.loads(next(iter(own))) if own else None
    records = metadata.records_in(document) if document else {}
    found: dict[Names, Stored] = {}
    blanks: dict[Names, Blank] = {}
    for names, leaf in _leaves(tree, ()):
        record = records.get(json.dumps(names))
        if isinstance(leaf, Stored):
            found[names] = metadata.restored(dataclasses.replace(leaf, keys=names), record)
        elif isinstance(leaf, int | float | complex) and scanner.hidden is None:
            found[names] = metadata.restored(Stored.of(names, leaf), record)
        elif leaf is not _SKIPPED:
            blanks[names] = leaf
    items = as_paths(list(found.values()))
    notes: Mapping[str, str] = {}
    if document:
        notes = metadata.extras_in(document).notes
    elif all(item.keys == item.spelling for item in items):  # Their paths are Flax's flat names.
        notes = FLAX_NOTES
    places = {(item.keys, item.collection): names for item, names in zip(items, found, strict=True)}
    extras = Extras(notes, places=places, blanks=blanks)
    return [dataclasses.replace(item, extras=extras) for item in items]


def _reserve_record(file: BinaryIO, shape: Shape, dtype: np.dtype) -> rowmajor.Access:
    size = math.prod(shape) * dtype.itemsize
    head = b"\x93" + msgpack.packb(shape) + msgpack.packb(dtype.name)
    head += struct.pack(">BI", 0xC6, size)
    file.write(struct.pack(">BIb", 0xC9, len(head) + size, 1) + head)
    return rowmajor.reserve(file, size)


def _reserve_array(file: BinaryIO, item: Stored) -> rowmajor.Access:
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
    return rowmajor.chained(parts)


def _lay_out(
    file: BinaryIO, pairs: list[tuple[str, object]]
) -> Iterator[tuple[Lazy, rowmajor.Access]]:
    """Write all of a map but the arrays' bytes, and yield the gaps that are left for those."""
    file.write(msgpack.Packer().pack_map_header(len(pairs)))
    for key, child in pairs:
        file.write(msgpack.packb(key))
        if isinstance(child, Stored):
            yield child.data, _reserve_array(file, child)
        elif isinstance(child, dict):
            yield from _lay_out(file, list(child.items()))
        else:
            file.write(msgpack.packb(child))


def _put(tree: _Tree, names: Names, value: Stored | Blank) -> bool:
    """False if something else is in the way."""
    if not names or _CHUNKED in names:
        return False
    for name in names[:-1]:
        if not isinstance(inner := tree.setdefault(name, {}), dict):
            return False
        tree = cast(_Tree, inner)  # An empty blank is a branch like any other.
    return tree.setdefault(names[-1], value) is value


def _nested(items: Mapping[str, Stored], extras: Extras) -> tuple[_Tree, list[Names]]:
    """Flax's state dict, and where each array is in it."""
    places = [
        extras.places.get((item.keys, item.collection), tuple(map(str, item.spelling)))
        for item in items.values()
    ]
    tree: _Tree = {}
    if not all(_put(tree, *pair) for pair in zip(places, items.values(), strict=True)):
        tree = {f"array_{i}": item for i, item in enumerate(items.values())}
        return tree, [(name,) for name in tree]
    # Not those of a file whose arrays have moved since.
    if not extras.places or all((i.keys, i.collection) in extras.places for i in items.values()):
        for names, blank in extras.blanks.items():
            _put(tree, names, {} if isinstance(blank, dict) else blank)
    return tree, places


def write(file: BinaryIO, items: Mapping[str, Stored], advance: Advance) -> None:
    arrays = list(items.values())
    if len(arrays) == 1 and not (arrays[0].keys or arrays[0].key_impl):  # It is the whole tree.
        return fill([(arrays[0].data, _reserve_array(file, arrays[0]))], advance)
    tree, places = _nested(items, merged(item.extras for item in arrays))
    records = {
        json.dumps(names): metadata.record_of(item)
        for names, item in zip(places, arrays, strict=True)
    }
    pairs: list[tuple[str, object]] = list(tree.items())
    if pairs:
        pairs.insert(0, (pairs[0][0], {_OWN: {json.dumps(metadata.document(records, arrays)): {}}}))
    fill(list(_lay_out(file, pairs)), advance)
