"""Between a file's nested keys and bridge's paths."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Mapping

from bridge._checkpoints.stored import Stored
from bridge._core.path import Keys, parse_leniently, split_name, write
from bridge._core.types import PyTree

OPTIMIZER_KEYS = frozenset({"opt_state", "optimizer", "optimizer_state", "opt", "step"})


def nested(items: Mapping[str, Stored]) -> tuple[dict[str, PyTree], dict[str, tuple[str, ...]]]:
    """The arrays as nested dicts, laid out as their framework would, and the keys of each."""
    places = {name: tuple(map(str, item.spelling)) for name, item in items.items()}
    # Orbax names an array by its keys joined with dots, so no such name may start another.
    joined = sorted(".".join(keys) + "." for keys in places.values())
    clashes = any(b.startswith(a) for a, b in itertools.pairwise(joined))
    is_odd = any(
        not key or key in (".", "..") or key.startswith("__bridge") or not key.isprintable()
        for keys in places.values()
        for key in keys
    )
    if clashes or is_odd or not all(places.values()):
        places = {name: (f"array_{i}",) for i, name in enumerate(items)}
    tree: dict[str, PyTree] = {}
    for name, keys in places.items():
        level = tree
        for key in keys[:-1]:
            level = level.setdefault(key, {})
        level[keys[-1]] = items[name]
    return tree, places


def _split(keys: Keys) -> Keys:
    text = "/".join(map(str, keys))
    if '"' in text and write(written := parse_leniently(text)[0]) == text:
        return written  # One of bridge's paths, in which a quoted key keeps its slashes.
    return tuple(
        part for key in keys for part in (split_name(key, "/+") if isinstance(key, str) else (key,))
    )


def as_paths(items: list[Stored]) -> list[Stored]:
    """Read another tool's keys as a view would: split at slashes, without the wrappers."""
    foreign = [item for item in items if not item.spelling and item.collection is None]
    spelt: dict[Stored, Keys] = {item: _split(item.keys) for item in foreign}
    tops = {keys[0] if len(keys) > 1 else None for keys in spelt.values()}
    has_collections = bool(tops & {"params", "batch_stats"}) and all(
        isinstance(top, str) and top not in OPTIMIZER_KEYS for top in tops
    )
    siblings = Counter(keys[:-1] for keys in spelt.values())
    result = []
    for item in items:
        if item in spelt:
            keys = spelt[item]
            collection, path = (str(keys[0]), keys[1:]) if has_collections else (None, keys)
            if len(path) > 1 and path[-1] == "value" and siblings[keys[:-1]] == 1:
                path = path[:-1]  # A box, with nothing else in it.
            item = dataclasses.replace(item, keys=path, collection=collection, spelling=keys)
        result.append(item)
    return result
