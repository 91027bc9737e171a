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


def _rerooted(item: Stored, root: Words) -> Stored | None:
    below = (_below(keys, root) for keys in (item.keys, *item.aliases))
    if paths := [keys for keys in below if keys is not None]:
        keys, aliases = paths[0], tuple(paths[1:])
        if item.collection is None:
            return dataclasses.replace(item, keys=keys, aliases=aliases, spelling=())
        outer = item.spelling[:1] if item.spelling[:1] == (item.collection,) else ()
        return dataclasses.replace(item, keys=keys, aliases=aliases, spelling=(*outer, *keys))
    for written in (item.spelling, (item.collection or "", *item.keys)):
        if (found := _below(written, root)) is not None:
            return dataclasses.replace(item, keys=found, collection=None, spelling=())
    return None


def words_of_root(root: str | int) -> Words:
    return loose(parse_leniently(str(root))[0])


def split_at(checkpoint: Checkpoint, root: str | int) -> tuple[Checkpoint, Checkpoint]:
    """What is under `root`, with paths that start there, and the rest."""
    if checkpoint.format == "eqx":
        raise BridgeValueError(
            f"{checkpoint.name} is an .eqx file, which has no names to choose by."
        )
    words, inside, outside = words_of_root(root), [], []
    for item in checkpoint.stored.values():
        if found := _rerooted(item, words):
            inside.append(found)
        else:
            outside.append(item)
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
