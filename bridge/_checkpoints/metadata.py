"""What bridge stores beside the arrays, for what a format cannot say itself."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from bridge._checkpoints.stored import Index, Stored, checked_shape, dtype_named
from bridge._core.path import parse, write

VERSION = 1


def record_of(item: Stored) -> dict[str, Any]:
    record = {"path": write(item.keys), "dtype": item.dtype.name, "shape": list(item.shape)}
    extras = {
        "collection": item.collection,
        "aliases": list(map(write, item.aliases)),
        "key_impl": item.key_impl,
    }
    return record | {name: value for name, value in extras.items() if value}


def document(records: dict[str, Any]) -> dict[str, Any]:
    """`records` are by each array's name in the file."""
    return {"version": VERSION, "arrays": records}


def records_in(data: Any) -> dict[str, Any]:
    if data["version"] != VERSION:
        raise ValueError(
            f"its bridge metadata has version {data['version']!r}, but this bridge reads version "
            f"{VERSION}; upgrade jax-bridge"
        )
    return dict(data["arrays"])


def disguised(item: Stored, dtype: Any = None) -> Stored:
    """`item` as plain bits, for a format that lacks its dtype."""
    size = item.dtype.itemsize
    plain = np.dtype(dtype or f"u{min(size, 8)}")
    shape = (*item.shape, *[size // plain.itemsize] * (size > plain.itemsize))
    return dataclasses.replace(
        item,
        shape=shape,
        dtype=plain,
        read=lambda index: (
            np.ascontiguousarray(item.read(None)).reshape(-1).view(plain).reshape(shape)
        ),
    )


def restored(item: Stored, record: Any) -> Stored:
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
    if not is_disguise or dataclasses.replace(item, shape=shape, dtype=dtype).nbytes != item.nbytes:
        return result  # Another tool may have cast or resized it since; the array itself is right.

    def read(index: Index) -> np.ndarray:
        if shape == item.shape:
            return item.read(index).view(dtype)
        return item.read(None).reshape(-1).view(dtype).reshape(shape)[index or ...]

    return dataclasses.replace(result, shape=shape, dtype=dtype, read=read)
