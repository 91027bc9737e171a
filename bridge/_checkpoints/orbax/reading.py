"""A checkpoint's arrays, each read when it is asked for."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from bridge._checkpoints import metadata
from bridge._checkpoints.orbax import chunks
from bridge._checkpoints.orbax.drivers import explained
from bridge._checkpoints.orbax.folder import AGGREGATE, INDEX, MANIFEST, STEP, WHAT, Folder
from bridge._checkpoints.orbax.index import Names, index_of
from bridge._checkpoints.orbax.steps import items_in
from bridge._checkpoints.orbax.stores import Stores, tensorstore
from bridge._checkpoints.stored import Stored, checked_shape, dtype_named, reading
from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.buffers import aligned_empty
from bridge._core.errors import BridgeError, BridgeWarning, listing
from bridge._core.garbage import uncollected
from bridge._core.lazy import Lazy, Origin
from bridge._core.path import Keys
from bridge._core.places import Place, name_of
from bridge._core.reader import Reader
from bridge._core.urls import Url, replaced

if TYPE_CHECKING:
    import tensorstore as ts


class Tree:
    """One saved tree. It gives the values of the save that it opened, or an error."""

    def __init__(self, place: Place) -> None:
        self._folder = folder = Folder(place)
        # Every save replaces this file. One that is under way may have removed it.
        marks = [INDEX if folder.has(INDEX) else AGGREGATE]
        if isinstance(place, Url):  # A store tells versions by content, and that one's may recur.
            marks += filter(folder.has, (STEP, MANIFEST))
        self._marks = [Reader(place / name) for name in marks if folder.undo is None]
        self._index = index_of(folder)
        self._stores = Stores(folder, self._index.settings)

    def _check_current(self) -> None:
        if not self._marks:
            is_current = Folder(self._folder.place).undo is not None
        else:
            is_current = not self._folder.is_being_replaced() and all(
                mark.is_current() for mark in self._marks
            )
        if not is_current:
            raise replaced(name_of(self._folder.place))

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        with reading(self._folder.place, WHAT):
            try:
                yield
            except ValueError as error:
                self._check_current()
                if isinstance(self._folder.place, Url) and not isinstance(error, BridgeError):
                    raise explained(self._folder.place, error) from None
                raise

    def _stored(self, keys: Names, array: ts.TensorStore) -> Stored:
        shape, dtype = checked_shape(array.shape), dtype_named(array.dtype.name)

        sizes = array.chunk_layout.read_chunk.shape or shape
        chunk = tuple(whole if n is None else n for n, whole in zip(sizes, shape, strict=True))

        def decode(box: Box, out: np.ndarray) -> None:
            tensorstore().array(out, copy=False, write=True).write(array[boxes.index(box)]).result()

        large = None
        is_large = math.prod(chunk) * dtype.itemsize >= chunks.LARGE_BYTES
        if is_large and (layout := chunks.layout_of(array, self._stores)):
            is_remote = isinstance(self._folder.place, Url)
            large = chunks.LargeChunks(layout, chunk, dtype, is_remote, decode)

        def read(box: Box) -> np.ndarray:
            with self._asking():
                if large is None or boxes.is_aligned(box, chunk, shape):
                    decode(box, result := aligned_empty(boxes.extent(box), dtype))
                else:
                    result = large.read(box)
                if not self._stores.is_pinned:
                    self._check_current()
            return result

        origin = Origin(shape, dtype, read, chunk, is_sequential=large is not None)
        return Stored(keys, Lazy.reading(origin))

    def _key_impls(self) -> dict[str, str]:
        found = {}
        for process in itertools.count():
            if (file := self._folder.json(f"array_metadatas/process_{process}")) is None:
                break
            for entry in (each["array_metadata"] for each in file["array_metadatas"]):
                if impl := (entry.get("ext_metadata") or {}).get("random_key_impl"):
                    found[entry["param_name"]] = impl
        return found

    def _leaves(self) -> Iterator[Stored]:
        leaves, custom, impls = self._index.leaves, self._index.custom, self._key_impls()
        opening = {
            keys: self._stores.open(leaf) for keys, leaf in leaves.items() if isinstance(leaf, str)
        }
        unknown = []
        for keys, leaf in leaves.items():
            if isinstance(leaf, Stored):
                yield leaf
            elif keys in custom and "NOT_FOUND" in str(opening[keys].exception()):
                unknown.append(f"{leaf} ({custom[keys]})")
            else:
                item = self._stored(keys, opening[keys].result())
                item.key_impl = impls.get(leaf)
                yield item
        if unknown:
            warnings.warn(
                f"{name_of(self._folder.place)}: left out what only the handler that wrote it can "
                f"read: {listing(unknown)}.",
                BridgeWarning,
                stacklevel=2,
            )

    def arrays(self) -> list[Stored]:
        own = ((self._folder.json(STEP) or {}).get("custom_metadata") or {}).get("bridge")
        records = metadata.records_in(own) if own else {}
        with self._asking():
            found = [
                metadata.restored(item, records.pop(json.dumps(item.keys), None))
                for item in self._leaves()
            ]
        self._check_current()
        for record in records.values():
            if 0 in record["shape"]:  # Orbax refuses empty arrays, so their records stand for them.
                empty = np.empty(record["shape"], dtype_named(record["dtype"]))
                found.append(metadata.restored(Stored.of((), empty), record))
        if own:
            extras = metadata.extras_in(own)
            for item in found:
                item.extras = extras
        return found


def _under(prefix: Keys, item: Stored) -> Stored:
    if not prefix:
        return item
    return dataclasses.replace(
        item,
        keys=(*prefix, *item.keys),
        aliases=tuple((*prefix, *alias) for alias in item.aliases),
        spelling=(*prefix, *item.spelling) if item.spelling else (),
    )


def read(step: Place) -> list[Stored]:
    with uncollected():
        return [
            _under(prefix, item)
            for prefix, place in items_in(step).items()
            for item in Tree(place).arrays()
        ]
