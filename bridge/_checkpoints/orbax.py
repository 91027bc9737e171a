"""Orbax directories. Orbax lays them out, and arrays go in and out through its TensorStore."""

from __future__ import annotations

import ctypes
import json
import os
import pathlib
import shutil
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bridge._checkpoints import metadata, processes
from bridge._checkpoints.stored import (
    Source,
    Stored,
    check_count,
    check_depth,
    checked_shape,
    dtype_named,
    reading,
)
from bridge._checkpoints.streaming import Advance, assembled
from bridge._checkpoints.tiling import grids_of
from bridge._checkpoints.trees import nested
from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.buffers import aligned_empty
from bridge._core.errors import BridgeError, BridgeOSError, BridgeValueError, printable
from bridge._core.files import parse_json
from bridge._core.lazy import Lazy, Origin
from bridge._core.path import Keys
from bridge._core.registry import require

_WHAT = "an Orbax checkpoint"
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")
_MARKS = ("_METADATA", "_CHECKPOINT_METADATA")
_OTHER_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_MAX_WHOLE_BYTES = 2**16  # Smaller arrays are not worth streaming.


def _json(path: pathlib.Path) -> Any:
    source = Source(path, _WHAT)
    return parse_json(source.read(source.size), printable(path))


def items_in(folder: pathlib.Path) -> dict[Keys, pathlib.Path]:
    """The trees under `folder`: itself, a step's items, or those of a manager's latest step."""
    if (folder / "_METADATA").is_file():
        return {(): folder}
    children = sorted(
        child
        for child in folder.iterdir()
        if child.is_dir() and "orbax-checkpoint-tmp" not in child.name
    )
    steps = {int(number): c for c in children if (number := c.name.rpartition("_")[2]).isdecimal()}
    if steps and not (folder / "_CHECKPOINT_METADATA").is_file():
        return items_in(steps[max(steps)])
    items = [child for child in children if (child / "_METADATA").is_file()]
    return {(item.name,) if len(items) > 1 else (): item for item in items}


def _spec(folder: pathlib.Path, name: str, index: dict[str, Any]) -> dict[str, Any]:
    if ".." in pathlib.PurePath(name).parts or name.startswith("/"):
        raise ValueError(f"the array name {name!r} leaves its folder")
    base = {"driver": "file", "path": f"{folder.resolve()}/"}
    is_database = index.get("use_ocdbt", (folder / "manifest.ocdbt").exists())
    store = {"driver": "ocdbt", "base": base} if is_database else base
    return {"driver": "zarr3" if index.get("use_zarr3") else "zarr", "kvstore": store, "path": name}


def _open(folder: pathlib.Path, name: str, index: dict[str, Any]) -> Any:
    # A chunk that is absent must be an error, not zeros.
    spec = {**_spec(folder, name, index), "fill_missing_data_reads": False}
    return require("tensorstore", "orbax").open(spec, read=True)


def _stored(folder: pathlib.Path, keys: Keys, array: Any) -> Stored:
    shape, dtype = checked_shape(array.shape), dtype_named(array.dtype.name)

    def read(box: Box) -> np.ndarray:
        with reading(folder, _WHAT):
            result = aligned_empty(boxes.extent(box), dtype)
            target = require("tensorstore", "orbax").array(result, copy=False, write=True)
            target.write(array[boxes.index(box)]).result()
        return result

    chunk = tuple(array.chunk_layout.read_chunk.shape or shape)
    return Stored(keys, Lazy.reading(Origin(shape, dtype, read, chunk)))


def _read_item(folder: pathlib.Path, prefix: Keys) -> list[Stored]:
    index, step = _json(folder / "_METADATA"), folder / "_CHECKPOINT_METADATA"
    own = (_json(step).get("custom_metadata") or {}).get("bridge") if step.is_file() else None
    records = metadata.records_in(own) if own else {}
    check_count(len(index["tree_metadata"]))
    impls = {
        entry["array_metadata"]["param_name"]: (
            entry["array_metadata"].get("ext_metadata") or {}
        ).get("random_key_impl")
        for file in folder.glob("array_metadatas/process_*")
        for entry in _json(file)["array_metadatas"]
    }
    opening = {}
    for entry in index["tree_metadata"].values():
        keys, value = (
            tuple(str(key["key"]) for key in entry["key_metadata"]),
            entry["value_metadata"],
        )
        check_depth(len(keys))
        if value["value_type"] in _ARRAYS:
            if value.get("skip_deserialize"):
                raise ValueError(
                    "it has arrays in Orbax's old aggregate file; restore it with Orbax and save "
                    "it again"
                )
            opening[keys] = _open(folder, ".".join(keys), index)
    found = []
    for keys, future in opening.items():
        item = _stored(folder, (*prefix, *keys), future.result())
        item.key_impl = impls.get(".".join(keys))
        found.append(metadata.restored(item, records.pop(json.dumps(keys), None)))
    empty = [record for record in records.values() if 0 in record["shape"]]
    return found + [
        metadata.restored(Stored.of((), np.empty(r["shape"], dtype_named(r["dtype"]))), r)
        for r in empty
    ]


def read(folder: pathlib.Path) -> list[Stored]:
    return [item for prefix, path in items_in(folder).items() for item in _read_item(path, prefix)]


def _exchange(new: pathlib.Path, old: pathlib.Path) -> None:
    """Swap two directories in one step, where the system can."""
    library: Any = ctypes.CDLL(None) if sys.platform in ("linux", "darwin") else None
    names, here, swap = (os.fsencode(new), os.fsencode(old)), -100, 2
    if (
        hasattr(library, "renameat2")
        and library.renameat2(here, names[0], here, names[1], swap) == 0
    ):
        return
    if hasattr(library, "renamex_np") and library.renamex_np(*names, swap) == 0:
        return
    aside = old.with_name(f"{old.name}.previous-{os.getpid()}")
    old.rename(aside)
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)


def _storable(item: Stored) -> Lazy:
    is_known = item.dtype.type.__module__ == "numpy" or item.dtype.name in _OTHER_DTYPES
    return item.data if is_known else item.data.view(metadata.disguise(item)[1])


def _value(item: Stored, live: Any) -> Any:
    """What Orbax is given for an array that is in memory."""
    dtype = _storable(item).dtype
    # Orbax writes each shard from the process that holds it.
    is_shared = isinstance(live, jax.Array) and (
        jax.process_count() == 1 or not live.is_fully_addressable
    )
    return live if is_shared and dtype == item.dtype else item.read().view(dtype)


def _write_chunks(folder: pathlib.Path, arrays: Mapping[str, Lazy], advance: Advance) -> None:
    """Put `arrays` in the place of their stand-ins, since Orbax itself takes only whole arrays."""
    tensorstore, index = require("tensorstore", "orbax"), _json(folder / "_METADATA")
    context = tensorstore.Context()
    requests, stores = [], []
    for (name, array), chunks in zip(arrays.items(), grids_of(list(arrays.values())), strict=True):
        spec = _spec(folder, name, index)
        stand_in = tensorstore.open(spec, context=context).result()
        store = tensorstore.open(
            {**spec, "store_data_equal_to_fill_value": True},
            context=context,
            create=True,
            delete_existing=True,
            dtype=stand_in.dtype,
            codec=stand_in.codec,
            shape=array.shape,
            chunk_layout=tensorstore.ChunkLayout(chunk_shape=boxes.extent(chunks[0])),
        ).result()
        requests += [(array, chunk) for chunk in chunks]
        stores += [store] * len(chunks)
    pending = None  # One chunk is compressed while the next is computed.
    try:
        for i, value in assembled(requests, advance):
            if pending is not None:
                pending.result()
            part = stores[i][boxes.index(requests[i][1])]
            pending = part.write(value, can_reference_source_data_indefinitely=True)
    finally:
        if pending is not None:
            pending.result()


def write(
    path: pathlib.Path, items: Mapping[str, Stored], live: Mapping[str, Any], advance: Advance
) -> None:
    """`live` has the arrays that are in memory. Under `jax.distributed`, all processes call it."""
    ocp = require("orbax.checkpoint", "orbax")
    final = pathlib.Path(os.path.realpath(path))
    is_replaceable = final.is_dir() and (
        any((final / mark).is_file() for mark in _MARKS) or not any(final.iterdir())
    )
    if final.exists() and not is_replaceable:
        raise BridgeOSError(
            f"Will not replace {printable(path)}, which is not {_WHAT}. Choose another path."
        )
    _, places = nested(items)
    records = {json.dumps(places[name]): metadata.record_of(item) for name, item in items.items()}
    tree: dict[str, Any] = {}
    streamed, streamed_bytes = {}, 0
    for name, item in items.items():
        if not item.nbytes:  # Orbax refuses empty arrays, so their records stand for them.
            continue
        level = tree
        for key in places[name][:-1]:
            level = level.setdefault(key, {})
        if name in live or item.nbytes <= _MAX_WHOLE_BYTES:
            level[places[name][-1]] = _value(item, live.get(name))
        else:
            array = streamed[".".join(places[name])] = _storable(item)
            streamed_bytes += item.nbytes
            level[places[name][-1]] = np.zeros([1] * len(array.shape), array.dtype)
    if not tree:
        raise BridgeValueError(
            f"Cannot write {printable(path)}: Orbax needs at least one array that is not empty."
        )
    staging = final.with_name(f".{final.name[:100]}.{processes.shared_token()}.tmp")

    def finish() -> None:
        advance(sum(item.nbytes for item in items.values()) - streamed_bytes)
        if streamed:
            _write_chunks(staging / "new", streamed, advance)
        if final.exists():
            _exchange(staging / "new", final)
        else:
            (staging / "new").rename(final)

    try:
        ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(
            staging / "new",
            args=ocp.args.StandardSave(tree),
            custom_metadata={"bridge": metadata.document(records)},
        )
        processes.once(finish)
    except BridgeError:
        raise
    except ValueError as error:  # How TensorStore reports a full disk.
        raise BridgeOSError(
            f"Cannot write {printable(path)}: {printable(str(error)[:300])}"
        ) from error
    finally:
        if jax.process_index() == 0:
            shutil.rmtree(staging, ignore_errors=True)
