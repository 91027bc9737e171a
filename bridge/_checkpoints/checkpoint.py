"""Opening a checkpoint of any format, recognised by its content."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from bridge._checkpoints import msgpack, npy, orbax, pickles, safetensors
from bridge._checkpoints.stored import Source, Stored, reading
from bridge._checkpoints.trees import as_paths
from bridge._core.errors import BridgeValueError, listing, printable
from bridge._core.files import explaining
from bridge._core.layout import Entry, Layout
from bridge._core.places import FilePath, Place, children_of, name_of, place_of
from bridge._core.urls import Url

_USUAL_NAME = "model.safetensors"
_SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d{5,})-of-(?P<count>\d{5,})(?P<suffix>\.\w+)")
READERS: dict[str, Callable[[Source], list[Stored]]] = {
    "safetensors": safetensors.read,
    "sharded safetensors": safetensors.read_sharded,
    "msgpack": msgpack.read,
    "npz": npy.read_npz,
    "eqx": npy.read_eqx,
    "pickle": pickles.read,
}


class Checkpoint(Mapping[str, np.ndarray]):
    """A checkpoint's arrays by path. Each is read when it is asked for, and not kept."""

    def __init__(self, name: str, format: str, items: list[Stored]) -> None:
        self.name, self.format = printable(name), format
        self._layout = Layout(
            tuple(Entry(i.keys, i.collection or "params", aliases=i.aliases) for i in items)
        )
        self.stored = dict(zip(self._layout.names, items, strict=True))

    def __getitem__(self, path: str) -> np.ndarray:
        return self.stored[self._layout.names[self._layout.position(path)]].read()

    def __contains__(self, path: Any) -> bool:
        try:
            return self._layout.find(path) is not None
        except (TypeError, ValueError):
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint {self.name} of {len(self)} arrays>"


def _recognise(start: bytes, size: int) -> str:
    """Raises `ValueError` with what the file is instead."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        raise ValueError("it is empty")
    if npy.MAGIC.startswith(start):  # The first four of those bytes are also valid msgpack.
        raise ValueError("it is truncated")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start[8:9] == b"{" and (
        start[4:8] == bytes(4) or (start[9:10] == b'"' and b"data_offsets" in start)
    ):
        return "safetensors"
    if start.startswith(b"PK"):
        return "npz"
    if start.startswith(npy.MAGIC) or start.partition(b"\n")[2].startswith(npy.MAGIC):
        return "eqx"
    if b'"weight_map"' in start.replace(b"\0", b""):
        return "sharded safetensors"
    if (start[0] == 0x80 and size > 1) or start.startswith(
        (b"(d", b"(l", b"((", b"}q", b"]q", b"(}", b"ccopy_reg")
    ):
        return "pickle"
    if 0x80 <= start[0] <= 0x9F or start[0] in (0xC7, 0xC8, 0xC9, 0xDC, 0xDD, 0xDE, 0xDF):
        return "msgpack"
    known = {
        b"\x1f\x8b": "compressed with gzip; unpack it first",
        b"<": "a web page, so its download failed",
        b"{": "JSON, not weights",
    }
    what = next((what for magic, what in known.items() if text.startswith(magic)), None)
    raise ValueError(
        f"it is {what or 'not safetensors, msgpack, npz, a pickle or .eqx, or is truncated'}"
    )


def _format_of(source: Source) -> str:
    start = source.file.read(4096)
    try:
        return _recognise(start, source.size)
    except ValueError:  # An index or an .eqx file may start with a long stretch of JSON.
        return _recognise(start + source.file.read(2**20), source.size)
    finally:
        source.file.seek(0)


def _file_in(folder: Place) -> Place:
    files = [child for child, is_folder in children_of(folder).items() if not is_folder]
    if not files and isinstance(folder, Url):  # A web server lists nothing.
        usual = folder / _USUAL_NAME
        files = [file for file in (safetensors.index_of(usual), usual) if file.is_file()]
    for suffix in (".safetensors.index.json", ".safetensors"):
        if len(found := [file for file in files if file.name.lower().endswith(suffix)]) == 1:
            _check_indexed(found[0], has_index=False)
            return found[0]
    for file in files if not safetensors.indexes_in(folder) else ():
        _check_indexed(file, has_index=False)
    raise BridgeValueError(
        f"{name_of(folder)} is neither a finished Orbax checkpoint nor a folder of one "
        f"safetensors model. Name the file to read. It holds: {listing(f.name for f in files)}."
    )


def _check_indexed(file: Place, has_index: bool | None = None) -> None:
    """Refuse a shard that could be taken for the whole checkpoint."""
    shard = _SHARD_NAME.fullmatch(file.name)
    if not shard or int(shard["count"]) < 2:
        return
    index = safetensors.index_of(file.with_name(shard["stem"] + shard["suffix"]))
    if has_index is None:
        has_index = bool(safetensors.indexes_in(file.parent)) or index.is_file()
    if not has_index:
        raise BridgeValueError(
            f"{name_of(file)} is shard {int(shard['number'])} of {int(shard['count'])}, and "
            f"{printable(index.name)} is not beside it. Copy or download the index and all the "
            "shards. To read this part alone, give it a name without those numbers."
        )


def open_checkpoint(path: FilePath | Url) -> Checkpoint:
    place = place_of(path)
    with explaining("read", place):
        if isinstance(place, Url):
            place = place.pinned()
        if place.is_dir():
            with reading(place, "an Orbax checkpoint"):
                place = orbax.latest_step(place)
                if place.is_dir() and orbax.items_in(place):
                    return Checkpoint(str(place), "orbax", as_paths(orbax.read(place)))
            place = _file_in(place) if place.is_dir() else place
        elif place.exists():
            _check_indexed(place)
        elif safetensors.index_of(place).is_file():
            place = safetensors.index_of(place)
        source = Source(place, "a checkpoint")
    with reading(place, source.what):
        source.what = _format_of(source)
    with reading(place, source.what):
        return Checkpoint(str(place), source.what, as_paths(READERS[source.what](source)))
