"""What bridge stores beside the arrays, for what a format cannot say itself."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from bridge._checkpoints.extras import Extras, merged
from bridge._checkpoints.stored import Stored, checked_shape, dtype_named
from bridge._core.boxes import Box
from bridge._core.buffers import contiguous
from bridge._core.lazy import Lazy, Region
from bridge._core.path import parse, write
from bridge._core.types import Json, Shape

VERSION = 1


def record_of(item: Stored) -> dict[str, Json]:
    record = {"path": write(item.keys), "dtype": item.dtype.name, "shape": list(item.shape)}
    extras = {
        "collection": item.collection,
        "aliases": list(map(write, item.aliases)),
        "key_impl": item.key_impl,
    }
    return record | {name: value for name, value in extras.items() if value}


def document(records: dict[str, Json], items: Iterable[Stored] = ()) -> dict[str, Json]:
    """`records` are by each array's name in the file. The notes of `items` go with them."""
    found = {"version": VERSION, "arrays": records}
    notes = merged(item.extras for item in items).notes
    return {**found, "notes": notes} if notes else found


def extras_in(data: Json) -> Extras:
    return Extras({str(name): str(text) for name, text in data.get("notes", {}).items()})


def records_in(data: Json) -> dict[str, Json]:
    if data["version"] != VERSION:
        raise ValueError(
            f"its bridge metadata has version {data['version']!r}, but this bridge reads version "
            f"{VERSION}; upgrade jax-bridge"
        )
    return dict(data["arrays"])


def disguise(item: Stored) -> tuple[Shape, np.dtype]:
    """The shape and dtype of `item` as plain bits, for a format that lacks its dtype."""
    size = item.dtype.itemsize
    return (item.shape if size <= 8 else (*item.shape, size // 8)), np.dtype(f"u{min(size, 8)}")


def restored(item: Stored, record: Json) -> Stored:
    """`item` with what its record says of it."""
    if record is None:
        return item
    shape, dtype = checked_shape(record["shape"]), dtype_named(record["dtype"])
    texts = [
        record["path"],
        record.get("collection", ""),
        record.get("key_impl", ""),
        *record.get("aliases", ()),
    ]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("its bridge metadata is malformed")
    try:
        keys, *aliases = (parse(text)[0] for text in (record["path"], *record.get("aliases", ())))
    except ValueError as error:
        raise ValueError(f"its bridge metadata is malformed: {error}") from None
    result = dataclasses.replace(
        item,
        keys=keys,
        spelling=keys,
        aliases=tuple(aliases),
        collection=record.get("collection"),
        key_impl=record.get("key_impl"),
    )
    is_disguise = item.dtype != dtype and (item.dtype.kind in "uV" or item.dtype.name == "bfloat16")
    if not is_disguise or math.prod(shape) * dtype.itemsize != item.nbytes:
        return result  # Another tool may have cast or resized it since; the array itself is right.
    return result.holding(_as_dtype(item.data, dtype).reshaped(shape))


def _as_dtype(bits: Lazy, dtype: np.dtype) -> Lazy:
    if bits.dtype.itemsize == dtype.itemsize:
        return bits.view(dtype)
    words, rest = divmod(dtype.itemsize, bits.dtype.itemsize)
    if rest:
        raise ValueError("its bridge metadata is malformed")
    count = math.prod(bits.shape) // words
    rows = bits.reshaped((count, words))

    def region(box: Box) -> Region:
        return rows.region((*box, range(words))).then(lambda x: contiguous(x).view(dtype)[:, 0])

    return Lazy((count,), dtype, region)
