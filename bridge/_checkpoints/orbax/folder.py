"""The folder of one tree: its small files, as the last finished save left them.

A tree is described by a few small files with fixed names, and its data is in files with random
names. A save that cannot swap the whole folder adds the new data beside the old, and then replaces
the small files one by one. For as long as that takes, the *undo file* holds the old small files,
and readers take them from there. Removing it is the one step that makes the save count.
"""

from __future__ import annotations

import msgpack

from bridge._checkpoints.stored import MAX_HEADER_BYTES
from bridge._core.files import exists, parse_json, read_bytes
from bridge._core.places import Place, name_of
from bridge._core.reader import Reader
from bridge._core.types import Json

WHAT = "an Orbax checkpoint"
INDEX = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
MANIFEST = "manifest.ocdbt"
AGGREGATE = "checkpoint"  # Up to Orbax 0.5: a msgpack of the tree, with some or all of its arrays.
STRINGS = "_strings.json"
COMMITTED = "commit_success.txt"
UNDO = "_BRIDGE_UNDO"

_UNDO_VERSION = 1
_MAX_UNDO_BYTES = 2**31

Contents = dict[str, bytes | None]  # By name. `None` is a file that is not there.


def packed_undo(contents: Contents) -> bytes:
    return bytes(msgpack.packb({"version": _UNDO_VERSION, "files": contents}))


def contents_of(file: Place, limit: int = MAX_HEADER_BYTES) -> bytes | None:
    try:
        return read_bytes(file, limit)
    except FileNotFoundError:
        return None


def is_msgpack(file: Place) -> bool:
    """Whether it starts as a tree does. TensorFlow has a text file named `checkpoint` too."""
    if not file.is_file():
        return False
    reader = Reader(file)  # It closes its file when it is dropped.
    start = reader.file.read(1)
    return b"\x80" <= start <= b"\x9f" or b"\xdc" <= start <= b"\xdf"


class Folder:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.undo: Contents | None = None
        if (data := contents_of(place / UNDO, _MAX_UNDO_BYTES)) is not None:
            record = msgpack.unpackb(data)
            if record["version"] != _UNDO_VERSION:
                raise ValueError(f"its {UNDO} is of a later bridge; upgrade jax-bridge")
            self.undo = dict(record["files"])

    def has(self, name: str) -> bool:
        if self.undo and name in self.undo:
            return self.undo[name] is not None
        return (self.place / name).is_file()

    def read(self, name: str) -> bytes | None:
        if self.undo and name in self.undo:
            return self.undo[name]
        return contents_of(self.place / name)

    def json(self, name: str) -> Json:
        data = self.read(name)
        return None if data is None else parse_json(data, name_of(self.place / name))

    def is_tree(self) -> bool:
        return self.has(INDEX) or is_msgpack(self.place / AGGREGATE)

    def is_unfinished(self) -> bool:
        """Whether the first save to it has begun and not ended."""
        return self.undo is not None and not self.is_tree()

    def is_being_replaced(self) -> bool:
        """Whether a save has begun since it was opened."""
        return self.undo is None and exists(self.place / UNDO)
