"""Opening a checkpoint of any format, recognised by its content."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import numpy as np

from bridge._checkpoints import formats, orbax, safetensors
from bridge._checkpoints.stored import Source, Stored, reading
from bridge._checkpoints.trees import as_paths
from bridge._core.errors import BridgeValueError, listing, printable
from bridge._core.files import explaining
from bridge._core.layout import Entry, Layout
from bridge._core.places import FilePath, Place, children_of, name_of, place_of
from bridge._core.urls import Url

_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
_SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d{5,})-of-(?P<count>\d{5,})(?P<suffix>\.\w+)")


class Checkpoint(Mapping[str, np.ndarray]):
    """A checkpoint's arrays by path. Each is read when it is asked for, and not kept."""

    def __init__(self, name: str, format: str, items: list[Stored]) -> None:
        self.name, self.format = printable(name), format
        self.layout = Layout(
            tuple(Entry(i.keys, i.collection or "params", aliases=i.aliases) for i in items)
        )
        self.stored = dict(zip(self.layout.names, items, strict=True))

    def __getitem__(self, path: str) -> np.ndarray:
        return self.stored[self.layout.names[self.layout.position(path)]].read()

    def __contains__(self, path: object) -> bool:
        try:
            return self.layout.find(path) is not None
        except (TypeError, ValueError):
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint {self.name} of {len(self)} arrays>"


def _file_in(folder: Place) -> Place:
    files = [child for child, is_folder in children_of(folder).items() if not is_folder]
    if not files and isinstance(folder, Url):  # A web server lists nothing.
        names = (name + end for name in _USUAL_NAMES for end in (".index.json", ""))
        files = [folder / name for name in names if (folder / name).is_file()]
    # Transformers prefers safetensors too. Other `.bin` files beside a model are not weights.
    has_safetensors = any(".safetensors" in file.name.lower() for file in files)
    ending = ".safetensors" if has_safetensors else "pytorch_model.bin"
    for suffix in (f"{ending}.index.json", ending):
        if len(found := [file for file in files if file.name.lower().endswith(suffix)]) == 1:
            _check_indexed(found[0], has_index=False)
            return found[0]
    for file in files if not safetensors.indexes_in(folder) else ():
        _check_indexed(file, has_index=False)
    raise BridgeValueError(
        f"{name_of(folder)} is neither a finished Orbax checkpoint nor a folder of one "
        f"safetensors or PyTorch model. Name the file to read. It holds: "
        f"{listing(file.name for file in files)}."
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
    format, items = formats.read(source)
    with reading(place, format):
        return Checkpoint(str(place), format, as_paths(items))
