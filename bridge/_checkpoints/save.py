"""`save`: a model or its arrays in any writable format, atomically."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
import warnings
from collections.abc import Callable, Mapping
from typing import BinaryIO

import jax
import numpy as np

from bridge._checkpoints import msgpack, npy, orbax, processes, safetensors, shards
from bridge._checkpoints.checkpoint import Checkpoint
from bridge._checkpoints.extras import FLAX_NOTES, NO_EXTRAS, Extras
from bridge._checkpoints.numbers import Numbers
from bridge._checkpoints.outline import blanks_of
from bridge._checkpoints.positional import Records
from bridge._checkpoints.readback import Checksums
from bridge._checkpoints.stored import Stored
from bridge._checkpoints.streaming import Advance
from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.buffers import native_order
from bridge._core.errors import BridgeValueError, BridgeWarning, listing
from bridge._core.files import explaining, replacing
from bridge._core.inside import arrays_of, layout_of
from bridge._core.layout import Entry
from bridge._core.lazy import Lazy, Origin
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
from bridge._core.places import FilePath, Place, name_of, place_of
from bridge._core.progress import Progress
from bridge._core.types import Leaf, NativeModel, Number
from bridge._core.view import as_model

# A writer lays out the file, and has `streaming.fill` put in the arrays' bytes. It keeps ties,
# typed keys and collections with `metadata.record_of`, and notes with `metadata.document`. The
# format's entry in `formats.READERS` reads each new file back before it replaces the old one.
_WRITERS: dict[str, Callable[[BinaryIO, Mapping[str, Stored], Advance], None]] = {
    "safetensors": safetensors.write,
    "msgpack": msgpack.write,
    "npz": npy.write_npz,
    "eqx": npy.write_eqx,
}
FORMATS = (*_WRITERS, "orbax")
_PYTORCH = ("pt", "pth", "bin", "ckpt", "pytorch", "torch")


def format_for(path: FilePath, format: str | None) -> str:
    chosen = (format or place_of(path).suffix or "orbax").lower().lstrip(".")
    if chosen in _PYTORCH:
        raise BridgeValueError(
            f"Cannot write {name_of(path)} as {chosen!r}: bridge reads PyTorch's files, but does "
            "not write them. Name a .safetensors file, which safetensors.torch.load_file and "
            "Transformers read."
        )
    if chosen not in FORMATS:
        raise BridgeValueError(
            f"Cannot write {name_of(path)} as {chosen!r}. Use one of {listing(FORMATS)} as its "
            "suffix or as the format; a path without a suffix is an Orbax directory."
        )
    return chosen


def in_memory(
    name: str, value: Leaf | Number, before_reading: Callable[[], object] = lambda: None
) -> Stored:
    """An array of a model, as a checkpoint's. It comes to the host whole, when it is read."""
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
    impl = None
    if isinstance(value, jax.Array) and is_key(value):
        impl = str(jax.random.key_impl(value))

    def read(box: Box) -> np.ndarray:
        before_reading()
        return native_order(to_host(value))[boxes.index(box)]

    shape = shape_of(spec)
    return Stored((), Lazy.reading(Origin(shape, dtype, read, chunk=shape)), key_impl=impl)


def _native_keys(model: Model, entry: Entry, format: str) -> Keys:
    """Where the model's own framework would put the array in a nested file."""
    boxed = ("value",) if entry.kind is not None else ()
    if model.backend == "linen":
        return (entry.collection, *entry.path, *boxed)
    if model.backend == "haiku":
        keys = "/".join(map(str, entry.path[:-1])), *entry.path[-1:]
        if len(model.collections) == 1:
            return keys
        return ("params" if entry.collection == "params" else "state", *keys)
    if model.backend == "nnx" and format == "orbax":
        return (*entry.path, *boxed)
    # Linen's boxes are structs, and have their field in a state dict wherever they are.
    is_struct = format == "msgpack" and dataclasses.is_dataclass(entry.kind)
    return (*entry.path, *boxed) if is_struct else entry.path


def _extras_of(model: Model, format: str) -> Extras:
    if format == "msgpack":
        return Extras(blanks=blanks_of(model))
    is_flat_tree = format == "safetensors" and model.backend == "pytree"
    return Extras(FLAX_NOTES) if is_flat_tree else NO_EXTRAS


def _checkpoint_items(source: Checkpoint, format: str) -> dict[str, Stored]:
    if format == "eqx" and source.format != "eqx":
        raise BridgeValueError(
            "An .eqx file has no names, only a model's order. Load into the model, and save that."
        )
    numeric = {
        name: item
        for name, item in source.stored.items()
        if item.dtype.kind not in "US" or format == "npz"
    }
    if skipped := source.stored.keys() - numeric.keys():
        warnings.warn(
            f"{format} holds only numbers, so these are left out: {listing(sorted(skipped))}.",
            BridgeWarning,
            stacklevel=3,
        )
    return numeric


def save_model(
    path: FilePath, model: Model, streamed: Mapping[str, Stored], format: str, limit: int | None
) -> None:
    """Save `model`, with the arrays in `streamed` in the place of its own at those paths."""
    live: dict[str, Leaf | Number] = {}

    def item(name: str, own_path: str, value: Leaf | Number) -> Stored:
        if own_path in streamed:
            return streamed[own_path]
        task, live[name] = len(live), value
        if format == "orbax":  # There, every process reads for itself.
            return in_memory(own_path, value)
        # Gathering an array takes every process.
        return in_memory(own_path, value, lambda: processes.from_first(task))

    paths, items = model.paths(), {}
    if format == "eqx":
        records = Records(model)
        for i, (name, position, value) in enumerate(
            zip(records.names, records.positions, records.values, strict=True)
        ):
            if position is None and isinstance(value, NUMBERS):
                value = np.asarray(value)  # With all its bits, as Equinox writes it.
            items[str(i)] = item(str(i), name if position is None else paths[position], value)
    else:
        for name, entry, value in zip(
            paths, layout_of(model).entries, arrays_of(model), strict=True
        ):
            items[name] = dataclasses.replace(
                item(name, name, value),
                keys=entry.path,
                collection=entry.collection,
                aliases=entry.aliases,
                spelling=_native_keys(model, entry, format),
            )
        items |= Numbers(model).items()
        extras = _extras_of(model, format)
        items = {name: dataclasses.replace(each, extras=extras) for name, each in items.items()}
    _write(path, items, live, format, limit)


def _write(
    path: FilePath,
    items: dict[str, Stored],
    live: dict[str, Leaf | Number],
    format: str,
    limit: int | None,
) -> None:
    place = place_of(path)
    with explaining("write", path), Progress(f"Writing {name_of(path)}") as progress:
        count = progress.counting_bytes(sum(item.nbytes for item in items.values()))

        def advance(done: int) -> None:
            count(done)
            if len(live) < len(items):  # Or each gathering keeps the other processes waiting.
                processes.keep_waiting()

        if format == "orbax":
            return orbax.write(place, items, live, advance)
        arrays = list(live.values())
        processes.once(
            lambda: _write_files(place, items, format, limit, advance),
            lambda task: to_host(arrays[task]),
        )


def _write_files(
    path: Place, items: dict[str, Stored], format: str, limit: int | None, advance: Advance
) -> None:
    checksums = Checksums(safetensors.by_names_in_file(items) if format == "safetensors" else items)

    def check(staged: pathlib.Path, names: list[str]) -> None:
        checksums.check(staged, format, names, path)

    if limit is not None:
        path = shards.named_file(path)
        if len(groups := shards.grouped(checksums.items, limit)) > 1:
            return shards.write(path, groups, advance, check)
    with contextlib.ExitStack() as swap:
        staged = swap.enter_context(replacing(path))
        with open(staged, "w+b") as file:
            _WRITERS[format](file, checksums.items, advance)
        processes.patiently(lambda: check(staged, list(checksums.items)))
        processes.patiently(swap.close)  # It may be a long upload.
    if format == "safetensors":
        shards.remove_stale(path)


def save(
    path: FilePath,
    model_or_arrays: Model | NativeModel | Checkpoint,
    *,
    format: str | None = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Write a checkpoint that the format's own library opens too.

    An existing checkpoint is replaced only once the new one has been read back and is on disk.
    Under `jax.distributed`, every process calls this.

    Args:
        path: A local path or a URL. Its suffix picks the format: `.safetensors`, `.msgpack`,
            `.npz`, `.eqx`, and `.orbax` or none for an Orbax directory.
        model_or_arrays: A `Model`, what `view` takes alone, or what `load` returned.
        format: The format's name, whatever the suffix.
        max_shard_size: Bytes, or a size such as `"5GB"` or `"2GiB"`. A larger safetensors
            checkpoint is written as shards and an index, named after `path` as Hugging Face
            names them. `load(path)` reads them.

    Raises:
        ValueError: The suffix names no format, or the format cannot hold the model.
        OSError: The file cannot be written. The old one is then as it was.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> bridge.save("layer.safetensors", layer)
        >>> sorted(bridge.load("layer.safetensors"))
        ['bias', 'kernel']
    """
    format = format_for(path, format)
    limit = shards.shard_limit(path, format, max_shard_size)
    if isinstance(model_or_arrays, Checkpoint):
        _write(path, _checkpoint_items(model_or_arrays, format), {}, format, limit)
    else:
        save_model(path, as_model(model_or_arrays)[0], {}, format, limit)
