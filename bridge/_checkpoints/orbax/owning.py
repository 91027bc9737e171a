"""Which files of a folder are its checkpoint. A save may replace those, and no others."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from bridge._checkpoints.orbax.folder import AGGREGATE, MANIFEST, STEP, UNDO, WHAT, Folder
from bridge._checkpoints.orbax.index import Index, index_of
from bridge._checkpoints.stored import reading
from bridge._core.errors import BridgeOSError, BridgeValueError, listing
from bridge._core.places import Place, children_of, name_of
from bridge._core.urls import Url

# Every save writes the same small files again, and its data under new names.
SMALL = re.compile(
    r"_METADATA|_CHECKPOINT_METADATA|_sharding|_strings\.json|commit_success\.txt"
    r"|array_metadatas/process_\d+|(ocdbt\.process_\w+/)?manifest\.ocdbt"
)
_DATA = re.compile(r"(ocdbt\.process_\w+/)?(d|ocdbt_data|ocdbt_meta)/[0-9a-f]{32}")
_FOLDERS = re.compile(r"array_metadatas|ocdbt\.process_\w+|(ocdbt\.process_\w+/)?(d|ocdbt_\w+)")
# The same for what is in the folder of one array.
_ZARR = re.compile(r"\.zarray|zarr\.json|\d+(\.\d+)*|c(/\d+)*")


class Owned(NamedTuple):
    """Names in a folder, with slashes.

    Attributes:
        files: The checkpoint's.
        folders: Those that its files are in.
        others: The files and folders that are no part of it.
    """

    files: list[str]
    folders: list[str]
    others: list[str]


def _parents(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name.rstrip("/")).rstrip("/"):
        yield name


def _old_index(place: Place) -> Index | None:
    try:
        with reading(place, WHAT):
            folder = Folder(place)
            return index_of(folder) if folder.is_tree() else None
    except BridgeValueError:  # A damaged checkpoint can be saved over too.
        return None


def _sorted_out(place: Place, index: Index | None) -> Owned:
    arrays: set[str] = set()  # Without OCDBT, each has a folder.
    if index is not None and not index.settings.get("use_ocdbt"):
        arrays = {leaf for leaf in index.leaves.values() if isinstance(leaf, str)}
    on_the_way = arrays | {parent for name in arrays for parent in _parents(name)}

    def is_zarr(name: str) -> bool:
        return any(p in arrays and _ZARR.fullmatch(name[len(p) + 1 :]) for p in _parents(name))

    def is_own_file(name: str) -> bool:
        if name == AGGREGATE:
            return index is not None and index.has_aggregate
        return bool(SMALL.fullmatch(name) or _DATA.fullmatch(name)) or is_zarr(name)

    owned, pending = Owned([], [], []), [""]
    while pending:
        inside = pending.pop()
        for child, is_folder in children_of(place / inside if inside else place).items():
            name = posixpath.join(inside, child.name)
            if not is_folder:
                (owned.files if is_own_file(name) else owned.others).append(name)
            elif not isinstance(child, Url) and os.path.islink(child):
                owned.others.append(name)
            elif _FOLDERS.fullmatch(name) or name in on_the_way or is_zarr(name):
                owned.folders.append(name)
                pending.append(name)
            else:
                owned.others.append(name)
    return owned


def owned_in(place: Place) -> Owned:
    return _sorted_out(place, _old_index(place))


def replaceable_in(place: Place, own_name: str = "") -> Owned:
    """What a save to `place` replaces. It is an error if that is no place for a checkpoint.

    `own_name` is the folder that this save is staged in, which may be in `place`.
    """
    if place.is_file():
        raise BridgeOSError(
            f"Will not replace {name_of(place)}, which is not {WHAT}. Choose another path."
        )
    index = _old_index(place)
    owned = _sorted_out(place, index)
    names = [name for name in (*owned.files, *owned.others) if name != own_name]
    # A file named `checkpoint` does not say on its own who wrote it.
    is_tree = index is not None and (index.settings or len(owned.files) > 1)
    if not names or is_tree or UNDO in names or {STEP, MANIFEST} <= set(names):
        if AGGREGATE in owned.others:
            raise BridgeOSError(
                f"Will not save to {name_of(place)}: {AGGREGATE!r} in it is no part of its "
                "checkpoint, but Orbax would restore arrays from it. Rename that, or choose "
                "another path."
            )
        return owned
    if STEP in names and owned.others:
        raise BridgeOSError(
            f"Will not replace {name_of(place)}, which is a step with items of its own: "
            f"{listing(owned.others)}. Save to one of those, such as "
            f"{name_of(place / owned.others[0])}, or choose another path."
        )
    raise BridgeOSError(
        f"Will not replace {name_of(place)}, which is not {WHAT}. It holds: {listing(names)}. "
        "Choose another path."
    )
