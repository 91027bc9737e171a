"""`save`: a model or its arrays in any writable format, atomically."""

from __future__ import annotations

import dataclasses
import itertools
import pathlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bridge._checkpoints import msgpack, npy, orbax, processes, safetensors
from bridge._checkpoints.checkpoint import Checkpoint
from bridge._checkpoints.positional import Records
from bridge._checkpoints.stored import Index, Stored, native_order
from bridge._core.errors import BridgeValueError, listing, printable
from bridge._core.files import FilePath, explaining, replacing
from bridge._core.layout import Entry
from bridge._core.leaves import (
    NUMBERS,
    dtype_of,
    is_abstract,
    is_array,
    is_key,
    is_traced,
    shape_of,
    to_host,
)
from bridge._core.model import Model
from bridge._core.path import Keys
from bridge._core.progress import Progress
from bridge._core.view import as_model

_WRITERS: dict[str, Callable[..., None]] = {
    "safetensors": safetensors.write,
    "msgpack": msgpack.write,
    "npz": npy.write_npz,
    "eqx": lambda file, items: npy.write_eqx(file, items.values()),
}
FORMATS = (*_WRITERS, "orbax")


def format_for(path: FilePath, format: str | None) -> str:
    chosen = (format or pathlib.Path(path).suffix or "orbax").lower().lstrip(".")
    if chosen not in FORMATS:
        raise BridgeValueError(
            f"Cannot write {printable(path)} as {chosen!r}. Use one of {listing(FORMATS)} as its "
            "suffix or as the format; a path without a suffix is an Orbax directory."
        )
    return chosen


def _item(name: str, value: Any, **facts: Any) -> Stored:
    if (
        is_abstract(value)
        or is_traced(value)
        or not (is_array(value) or isinstance(value, NUMBERS))
    ):
        raise BridgeValueError(
            f"Cannot save {name!r}, which has no values. Save a filled model, outside jit."
        )
    spec = jax.eval_shape(jax.random.key_data, value) if is_key(value) else value
    dtype = np.dtype(getattr(spec, "dtype", dtype_of(spec))).newbyteorder("=")
    impl = str(jax.random.key_impl(value)) if is_key(value) else None
    return Stored(
        shape=shape_of(spec),
        dtype=dtype,
        read=lambda index: native_order(to_host(value)),
        key_impl=impl,
        **facts,
    )


def _native_keys(model: Model, entry: Entry, format: str) -> Keys:
    """Where the model's own framework would put the array in a nested file."""
    boxed = ("value",) if entry.kind is not None else ()
    if model.backend == "linen":
        return (entry.collection, *entry.path, *boxed)
    if model.backend == "haiku":
        outer = ("params" if entry.collection == "params" else "state",) * (
            len(model.collections) > 1
        )
        return (*outer, "/".join(map(str, entry.path[:-1])), *entry.path[-1:])
    return (*entry.path, *boxed) if model.backend == "nnx" and format == "orbax" else entry.path


def _items(source: Any, format: str) -> tuple[dict[str, Stored], dict[str, Any]]:
    """What to write, and the arrays behind it that are on devices."""
    if isinstance(source, Checkpoint):
        if format == "eqx" and source.format != "eqx":
            raise BridgeValueError(
                "An .eqx file has no names, only a model's order. Load into the model, and save "
                "that."
            )
        numeric = {
            n: item
            for n, item in source.stored.items()
            if item.dtype.kind not in "US" or format == "npz"
        }
        if skipped := source.stored.keys() - numeric.keys():
            warnings.warn(
                f"{format} holds only numbers, so these are left out: {listing(sorted(skipped))}.",
                stacklevel=3,
            )
        return numeric, {}
    model, _ = as_model(source)
    if format == "eqx":
        records = Records(model)
        return {
            str(i): _item(name, value, keys=())
            for i, (name, value) in enumerate(zip(records.names, records.values, strict=True))
        }, {}
    live = dict(zip(model.paths(), model._arrays, strict=True))
    return {
        name: _item(
            name,
            live[name],
            keys=e.path,
            collection=e.collection,
            aliases=e.aliases,
            spelling=_native_keys(model, e, format),
        )
        for name, e in zip(live, model._layout.entries, strict=True)
    }, live


def save(path: FilePath, model_or_arrays: Any, *, format: str | None = None) -> None:
    """Write a checkpoint that the format's own library opens too.

    An existing checkpoint is replaced only once the new one is complete. Under
    `jax.distributed`, every process calls this.

    Args:
        path: Its suffix picks the format: `.safetensors`, `.msgpack`, `.npz`, `.eqx`, and
            `.orbax` or none for an Orbax directory.
        model_or_arrays: A `Model`, what `view` takes alone, or what `load` returned.
        format: The format's name, whatever the suffix.
    """
    format = format_for(path, format)
    items, live = _items(model_or_arrays, format)
    if format == "orbax":
        with explaining("write", path):
            return orbax.write(pathlib.Path(path), items, live)
    names, done = list(items), itertools.count()
    with Progress(f"Writing {path}") as progress:

        def counted(position: int, name: str) -> Stored:
            def read(index: Index) -> np.ndarray:
                progress(next(done), len(items))
                processes.from_first(position)  # Gathering an array takes every process.
                return items[name].read(index)

            return dataclasses.replace(items[name], read=read)

        def follow() -> None:
            while (position := processes.from_first(-1)) >= 0:
                items[names[position]].read(None)

        def write() -> None:
            try:
                with replacing(path) as temporary, open(temporary, "wb") as file:
                    _WRITERS[format](file, {name: counted(i, name) for i, name in enumerate(names)})
            finally:
                processes.from_first(-1)

        processes.once(write, follow)
