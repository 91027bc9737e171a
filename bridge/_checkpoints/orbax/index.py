"""Which leaves a tree has, and where each is, in the layouts of every Orbax from 0.2 on."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from bridge._checkpoints import msgpack
from bridge._checkpoints.orbax.folder import AGGREGATE, INDEX, STRINGS, WHAT, Folder, is_msgpack
from bridge._checkpoints.stored import Source, Stored, check_count, check_depth
from bridge._core.types import Json

Names = tuple[str, ...]
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")


class Index(NamedTuple):
    """The leaves of one tree.

    Attributes:
        settings: Its `_METADATA`. The oldest have none.
        leaves: An array of the aggregate file, or the name of one in TensorStore.
        custom: The types of the leaves that a handler of the user's own wrote.
        has_aggregate: Whether the file named `checkpoint` is part of it.
    """

    settings: dict[str, Json]
    leaves: dict[Names, Stored | str]
    custom: dict[Names, str]
    has_aggregate: bool


def _leaves(tree: object, keys: Names) -> Iterator[tuple[Names, Stored | str]]:
    if isinstance(tree, dict | list):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(child, (*keys, str(key)))
    elif isinstance(tree, Stored):
        yield keys, dataclasses.replace(tree, keys=keys)
    elif isinstance(tree, int | float | complex):
        yield keys, Stored.of(keys, tree)
    elif isinstance(tree, str) and tree.startswith(_PLACEHOLDERS):
        yield keys, tree.partition("://")[2]


def _aggregated(folder: Folder) -> dict[Names, Stored | str]:
    return dict(_leaves(msgpack.tree_in(Source(folder.place / AGGREGATE, WHAT)), ()))


def _without_settings(folder: Folder) -> Index:
    strings = folder.json(STRINGS) or {}
    leaves = {
        keys: leaf
        for keys, leaf in _aggregated(folder).items()
        if isinstance(leaf, Stored) or leaf not in strings
    }
    return Index({}, leaves, {}, has_aggregate=True)


def index_of(folder: Folder) -> Index:
    if (settings := folder.json(INDEX)) is None:
        return _without_settings(folder)
    check_count(len(settings["tree_metadata"]))
    entries = {
        tuple(str(key["key"]) for key in entry["key_metadata"]): entry["value_metadata"]
        for entry in settings["tree_metadata"].values()
    }
    # Later releases, which always say whether they use OCDBT, write no aggregate file.
    has_aggregate = "use_ocdbt" not in settings and is_msgpack(folder.place / AGGREGATE)
    aggregated = _aggregated(folder) if has_aggregate else {}
    leaves: dict[Names, Stored | str] = {}
    custom = {}
    for keys, value in entries.items():
        check_depth(len(keys))
        kind = value["value_type"]
        if not value.get("skip_deserialize"):
            if kind != "string":
                leaves[keys] = ".".join(keys)
            if kind not in (*_ARRAYS, "string"):
                custom[keys] = kind
        elif isinstance(aggregated.get(keys), Stored):
            leaves[keys] = aggregated[keys]
        elif kind in _ARRAYS:
            raise ValueError(f"{'.'.join(keys)} should be in its file {AGGREGATE!r}, and is not")
    return Index(settings, leaves, custom, has_aggregate)
