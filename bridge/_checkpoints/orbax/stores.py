"""Opening a folder's arrays in TensorStore, which reads only the chunks that are asked for."""

from __future__ import annotations

import pathlib
import posixpath
from types import ModuleType
from typing import TYPE_CHECKING

from bridge._checkpoints.orbax.drivers import RETRIES, Spec, files_at
from bridge._checkpoints.orbax.folder import MANIFEST, Folder
from bridge._core.registry import require
from bridge._core.types import Json

if TYPE_CHECKING:
    import tensorstore as ts

_MAX_INDEX_BYTES = 2**28  # What is kept of a database's index. The arrays' chunks are not kept.


def tensorstore() -> ModuleType:
    return require("tensorstore", "orbax")


class Stores:
    """The arrays of one tree, by Orbax's names for them. `index` is its `_METADATA`, or empty."""

    def __init__(self, folder: Folder, index: dict[str, Json]) -> None:
        self._folder, self._index = folder, index
        self._files = files_at(folder.place, self)
        self._context = tensorstore().Context(
            {"cache_pool#index": {"total_bytes_limit": _MAX_INDEX_BYTES}, **RETRIES}
        )
        self._opened: dict[str, ts.KvStore | None] = {}
        self._plain = tensorstore().KvStore.open(self._files, context=self._context).result()
        # Whether every array is read from one save, whatever happens to the folder later.
        self.is_pinned = True

    def _database(self, inside: str) -> ts.KvStore | None:
        """The OCDBT database in that subfolder, if any. All arrays share it, and so its index."""
        if inside not in self._opened:
            manifest = self._folder.read(posixpath.join(inside, MANIFEST))
            self._opened[inside] = None if manifest is None else self._pinned(inside, manifest)
        return self._opened[inside]

    def _pinned(self, inside: str, manifest: bytes) -> ts.KvStore:
        def opened(spec: Spec) -> ts.KvStore:
            return tensorstore().KvStore.open(spec, context=self._context).result()

        # With the manifest in memory, a later save to the folder cannot mix its arrays in.
        memory = {"driver": "memory", "path": posixpath.join(inside, "")}
        opened(memory).write(MANIFEST, manifest).result()
        base = {**self._files, "path": posixpath.join(self._files["path"], inside, "")}
        return opened(
            {"driver": "ocdbt", "base": base, "manifest": memory, "cache_pool": "cache_pool#index"}
        )

    def within(self, value: ts.KvStore, spec: Spec) -> ts.KvStore:
        """The store that `spec` finds inside one value of another."""
        spec = {**spec, "base": value.spec().to_json(), "cache_pool": "cache_pool#index"}
        return tensorstore().KvStore.open(spec, context=self._context).result()

    def _place_of(self, name: str) -> ts.KvStore:
        is_database = self._index.get("use_ocdbt")
        inside, last = posixpath.split(name)
        # Orbax 0.2 took a slash in a name for a subfolder, and started another database there.
        if inside and is_database is None and (store := self._database(inside)) is not None:
            return store / f"{last}/"
        if is_database is not False and (store := self._database("")) is not None:
            return store / f"{name}/"
        if is_database:
            raise ValueError(f"its {MANIFEST} is missing")
        self.is_pinned = False
        return self._plain / f"{name}/"

    def open(self, name: str) -> ts.Future[ts.TensorStore]:
        """A future of the array."""
        if ".." in pathlib.PurePath(name).parts or name.startswith("/"):
            raise ValueError(f"the array name {name!r} leaves its folder")
        is_zarr3 = bool(self._index.get("use_zarr3"))
        # A chunk that is absent is an error, except where Orbax left out those that are all zeros.
        is_sparse = is_zarr3 and not self._index.get("store_array_data_equal_to_fill_value")
        spec = {
            "driver": "zarr3" if is_zarr3 else "zarr",
            "fill_missing_data_reads": is_sparse,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
        }
        store = self._place_of(name)
        return tensorstore().open(spec, kvstore=store, context=self._context, read=True)
