"""Writing a checkpoint into an empty local folder, and reading it back."""

from __future__ import annotations

import contextlib
import json
import pathlib
import tempfile
import time
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from bridge._checkpoints import metadata, processes
from bridge._checkpoints.orbax.drivers import on_disk
from bridge._checkpoints.orbax.folder import COMMITTED, STEP
from bridge._checkpoints.orbax.reading import Tree
from bridge._checkpoints.orbax.stores import tensorstore
from bridge._checkpoints.stored import Stored
from bridge._checkpoints.streaming import Advance, assembled
from bridge._checkpoints.tiling import chunks_of, grids_of
from bridge._checkpoints.trees import nested
from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.buffers import contiguous
from bridge._core.lazy import Lazy, Region
from bridge._core.path import write
from bridge._core.registry import require
from bridge._core.types import Array, Leaf, Number, PyTree

_MAX_WHOLE_BYTES = 2**16  # Smaller arrays are not worth streaming.


def _storable(item: Stored) -> Lazy:
    """`item` in its own type if TensorStore has that, and as plain bits if not."""
    if isinstance(getattr(tensorstore(), item.dtype.name, None), tensorstore().dtype):
        return item.data
    shape, bits = metadata.disguise(item)
    if shape == item.shape:
        return item.data.view(bits)

    def region(box: Box) -> Region:  # Each value is several words, along a new last axis.
        words = slice(box[-1].start, box[-1].stop)
        values = item.data.region(box[:-1])
        return values.then(lambda x: contiguous(np.asarray(x)[..., None]).view(bits)[..., words])

    return Lazy(shape, bits, region)


def _value(item: Stored, live: object) -> Array:
    """What Orbax is given for an array that it writes itself."""
    array = _storable(item)
    if array.dtype != item.dtype:
        return item.holding(array).read()
    if isinstance(live, jax.Array) and (jax.process_count() == 1 or not live.is_fully_addressable):
        return live  # Orbax writes each shard from the process that holds it.
    return item.read()


@contextlib.contextmanager
def _plainly_named(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """`folder`, by a path that Orbax can take. It uses paths as patterns without escaping them."""
    if not set("*?[") & set(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="bridge-") as temporary:
        (link := pathlib.Path(temporary, "staged")).symlink_to(folder, target_is_directory=True)
        yield link


class Staging:
    """One save. Orbax writes the arrays in `live`, and stand-ins for the large ones of the rest.

    Orbax's handler is called without its `Checkpointer`, whose barriers would leave the other
    processes waiting for one that has failed.
    """

    def __init__(self, items: Mapping[str, Stored], live: Mapping[str, Leaf | Number]) -> None:
        self._items, self._live = items, live
        self._places = nested(items)[1]
        self._streamed = {
            name: _storable(item)
            for name, item in items.items()
            if name not in live and item.nbytes > _MAX_WHOLE_BYTES
        }
        self._handler = require("orbax.checkpoint", "orbax").StandardCheckpointHandler()
        self._start = time.time_ns()

    def _tree(self) -> dict[str, PyTree]:
        tree: dict[str, PyTree] = {}
        for name, item in self._items.items():
            if not item.nbytes:  # Orbax refuses empty arrays, so their records stand for them.
                continue
            level, (*outer, last) = tree, self._places[name]
            for key in outer:
                level = level.setdefault(key, {})
            if array := self._streamed.get(name):
                level[last] = np.zeros([1] * len(array.shape), array.dtype)
            else:
                level[last] = _value(item, self._live.get(name))
        return tree

    def write_share(self, folder: pathlib.Path) -> None:
        """Write what this process holds."""
        arguments = require("orbax.checkpoint", "orbax").args.StandardSave(self._tree())
        with _plainly_named(folder) as path:
            self._handler.save(require("etils.epath", "orbax").Path(path), args=arguments)

    def finish(self, folder: pathlib.Path, advance: Advance) -> None:
        """In the first process, once all have written their shares."""
        with _plainly_named(folder) as path:
            joining = require("etils.epath", "orbax").Path(path)
            processes.patiently(lambda: self._handler.finalize(joining))
        advance(sum(i.nbytes for name, i in self._items.items() if name not in self._streamed))
        if self._streamed:
            arrays = {".".join(self._places[name]): a for name, a in self._streamed.items()}
            _write_chunks(folder, arrays, advance)
        records = {
            json.dumps(self._places[name]): metadata.record_of(item)
            for name, item in self._items.items()
        }
        step = {
            "item_handlers": self._handler.typestr(),
            "metrics": {},
            "performance_metrics": {},
            "init_timestamp_nsecs": self._start,
            "commit_timestamp_nsecs": time.time_ns(),
            "custom_metadata": {"bridge": metadata.document(records, self._items.values())},
        }
        (folder / STEP).write_text(json.dumps(step), encoding="utf-8")
        (folder / COMMITTED).write_text("Checkpoint commit was successful.", encoding="utf-8")

    def read_back(self, folder: pathlib.Path) -> None:
        """Raises `ValueError` unless every array is there, and every chunk of it can be decoded."""

        def described(item: Stored) -> tuple[str, str, tuple[int, ...], str]:
            return write(item.keys), item.collection or "", item.shape, item.dtype.name

        found = Tree(folder).arrays()
        if wrong := set(map(described, found)) ^ set(map(described, self._items.values())):
            raise ValueError(f"{min(wrong)[0]} is not as it was written")
        origins = {
            origin
            for item in found
            for origin, _ in item.data.region(boxes.whole(item.shape)).reads
        }
        requests = [
            (Lazy.reading(origin), chunk)
            for origin in origins
            for chunk in chunks_of(origin.shape, origin.chunk or origin.shape)
        ]
        for _, value in assembled(requests):
            del value  # Or it is held while the next is read.


def _write_chunks(folder: pathlib.Path, arrays: Mapping[str, Lazy], advance: Advance) -> None:
    """Put `arrays` in the place of their stand-ins, since Orbax itself takes only whole arrays."""
    context = tensorstore().Context({"cache_pool#index": {"total_bytes_limit": 2**24}})
    spec = {"driver": "ocdbt", "base": on_disk(folder), "cache_pool": "cache_pool#index"}
    database = tensorstore().KvStore.open(spec, context=context).result()
    requests, stores = [], []
    for (name, array), chunks in zip(arrays.items(), grids_of(list(arrays.values())), strict=True):
        where = {"kvstore": database / f"{name}/", "context": context}
        stand_in = tensorstore().open({"driver": "zarr"}, **where).result()
        opening = tensorstore().open(
            {"driver": "zarr", "store_data_equal_to_fill_value": True},
            **where,
            create=True,
            delete_existing=True,
            dtype=stand_in.dtype,
            codec=stand_in.codec,
            shape=array.shape,
            chunk_layout=tensorstore().ChunkLayout(chunk_shape=boxes.extent(chunks[0])),
        )
        requests += [(array, chunk) for chunk in chunks]
        stores += [opening.result()] * len(chunks)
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
