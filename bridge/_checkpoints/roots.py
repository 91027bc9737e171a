"""The roots of a file: the keys above a model's own, such as `params` or `state.ema_params`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable

from bridge._checkpoints.checkpoint import Checkpoint
from bridge._checkpoints.stored import Stored
from bridge._checkpoints.trees import as_paths
from bridge._core.errors import BridgeValueError, listing, printable
from bridge._core.path import Keys, parse_leniently, split_name, write

Words = tuple[str, ...]
_SEPARATOR = re.compile(r"[./]+|_(?=\d+(?:$|[./]))")


def loose(keys: Iterable[object]) -> Words:
    """So that `layers_0`, `layers/0` and `layers.0` are all alike."""
    return tuple(word for key in keys for word in _SEPARATOR.split(str(key)))


def _parts(keys: Keys) -> Keys:
    return tuple(part for key in keys for part in split_name(str(key), "[./]+"))


def spelt(keys: Keys, root: Words) -> str:
    """`root` as the file spells it, from the keys of an array under it."""
    parts = _parts(keys)
    cut = next((n for n in range(len(parts) + 1) if loose(parts[:n]) == root), None)
    return write(root if cut is None else parts[:cut])


def _below(keys: Keys, root: Words) -> Keys | None:
    for each in (keys, _parts(keys)):
        for cut in range(1, min(len(each), len(root)) + 1):
            if loose(each[:cut]) == root:
                return each[cut:]
    return None


def _by_path(item: Stored, root: Words) -> Stored | None:
    below = (_below(keys, root) for keys in (item.keys, *item.aliases))
    if not (paths := [keys for keys in below if keys is not None]):
        return None
    keys, aliases = paths[0], tuple(paths[1:])
    if item.collection is None:
        return dataclasses.replace(item, keys=keys, aliases=aliases, spelling=())
    outer = item.spelling[:1] if _is_under_collection(item) else ()
    return dataclasses.replace(item, keys=keys, aliases=aliases, spelling=(*outer, *keys))


def _is_under_collection(item: Stored) -> bool:
    """Whether the file has its collection's name before its path."""
    return item.spelling[: len(item.keys) + 1] == (item.collection, *item.keys)


def _as_written(item: Stored, root: Words) -> Stored | None:
    if not _is_under_collection(item) and (found := _by_path(item, root)):
        return found
    if (keys := _below(item.spelling, root)) is None:
        return None
    return dataclasses.replace(item, keys=keys, collection=None, spelling=())


def _by_collection(item: Stored, root: Words) -> Stored | None:
    below = (_below((item.collection or "", *keys), root) for keys in (item.keys, *item.aliases))
    if not (paths := [keys for keys in below if keys is not None]):
        return None
    return dataclasses.replace(
        item, keys=paths[0], aliases=tuple(paths[1:]), collection=None, spelling=()
    )


def _has_copies(items: list[Stored], collection: str) -> bool:
    """Whether other collections repeat the paths of that one, which is then what was meant."""
    own = {item.keys for item in items if item.collection == collection}
    return any(item.keys in own and item.collection != collection for item in items)


def words_of_root(root: str | int) -> Words:
    return loose(parse_leniently(str(root))[0])


def split_at(checkpoint: Checkpoint, root: str | int) -> tuple[Checkpoint, Checkpoint]:
    """What is under `root`, with paths that start there, and the rest."""
    if checkpoint.format == "eqx":
        raise BridgeValueError(
            f"{checkpoint.name} is an .eqx file, which has no names to choose by."
        )
    words, items = words_of_root(root), list(checkpoint.stored.values())
    # One meaning for the whole file: `params` may be a key, and the collection of its neighbours.
    for rerooted in (_as_written, _by_path, _by_collection):
        found = [rerooted(item, words) for item in items]
        inside = [item for item in found if item is not None]
        if inside and not _has_copies(inside, "".join(words[:1])):
            break
    outside = [item for item, moved in zip(items, found, strict=True) if moved is None]
    if not inside:
        raise BridgeValueError(
            f"{checkpoint.name} has nothing under {printable(root)!r}. Its roots are "
            f"{listing(_nearest_roots(outside, words))}."
        )
    name, format = checkpoint.name, checkpoint.format
    return Checkpoint(name, format, as_paths(inside)), Checkpoint(name, format, outside)


def _nearest_roots(items: list[Stored], root: Words) -> list[str]:
    """The choices at the first key of `root` that the file lacks."""
    written = [_parts(item.spelling or item.keys) for item in items]
    for depth in range(len(root) - 1, 0, -1):
        if found := [keys for keys in written if loose(keys[:depth]) == root[:depth]]:
            return list(dict.fromkeys(write(keys[: depth + 1]) for keys in found))
    return list(dict.fromkeys(write(keys[:1]) for keys in written))
