"""Every way of choosing arrays, reduced to a set of positions."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType
from typing import Any

from bridge._core.errors import BridgeTypeError, BridgeValueError, BridgeWarning, listing, nearest
from bridge._core.layout import Entry, Layout
from bridge._core.param import Param, ReadOnlyParam
from bridge._core.path import Key, Keys, Path, Wildcard, collection_name, parse, write
from bridge._core.registry import active_backends
from bridge._core.types import Shaped

# A list holds selectors. A predicate's `Any` is a `Param` that passes for its holder's class.
Selector = (
    str
    | re.Pattern[str]
    | type
    | Callable[[str, Any], object]
    | Sequence[object]
    | EllipsisType
    | bool
)
Collections = str | Iterable[str] | None

_STANDARD = ("params", "batch_stats", "rngs", "state", "cache")


def _joined(keys: Keys) -> str:
    """Each key ends in NUL, since a dot may be part of one."""
    return "".join(str(key).replace("\0", "\1") + "\0" for key in keys)


def _glob_pattern(keys: Keys) -> re.Pattern[str]:
    def piece(key: Key) -> str:
        if not isinstance(key, Wildcard):
            return re.escape(_joined((key,)))
        if key == "**":
            return "(?:[^\0]*\0)*"
        return "[^\0]*".join(map(re.escape, re.split(r"\*+", key))) + "\0"

    return re.compile("".join(map(piece, keys)))


def _by_glob(glob: str, layout: Layout, among: Sequence[int]) -> set[int]:
    if layout.index.get(glob) is not None:
        return {layout.index[glob]}.intersection(among)
    keys, collection = parse(glob, glob=True)
    for attempt in (keys, keys[:-1]) if keys[-1:] == ("value",) else (keys,):
        if attempt is not keys and any(isinstance(key, Wildcard) for key in attempt[-1:]):
            break  # "**.value" must not become "**".
        pattern = _glob_pattern(attempt)
        found = {
            i
            for i in among
            if collection in (None, (entry := layout.entries[i]).collection)
            and any(pattern.fullmatch(_joined(path)) for path in (entry.path, *entry.aliases))
        }
        if found:
            return found
    return set()


class _Seen(ReadOnlyParam):
    """What a predicate gets. `isinstance(param, nnx.LoRAParam)` asks about the array's holder."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return vars(self).get("_kind") or ReadOnlyParam


def _seen(entry: Entry, array: Shaped) -> Param:
    param = _Seen.of(entry, array)
    vars(param)["_kind"] = entry.kind
    return param


def _is_of_class(entry: Entry, array: Shaped, cls: type) -> bool:
    return isinstance(array, cls) if entry.kind is None else issubclass(entry.kind, cls)


def _is_predicate(selector: Callable[..., object]) -> bool:
    try:
        inspect.signature(selector).bind("path", "param")
    except TypeError:
        return False
    except ValueError:  # A built-in function may not show its signature.
        pass
    return True


def _framework_filter(selector: object, layout: Layout) -> Callable[..., object] | None:
    for backend in active_backends():
        if (test := backend._predicate(selector, layout.entries)) is not None:
            return test
    return None


def matching(
    selector: object,
    layout: Layout,
    arrays: Sequence[Shaped],
    among: Sequence[int],
    *,
    required: bool = True,
) -> set[int]:
    """The positions of `among` that `selector` picks. An error if it is no `Selector`."""

    def names(i: int) -> list[str]:
        return [layout.names[i], *map(write, layout.entries[i].aliases)]

    if selector is ... or isinstance(selector, bool):
        return set(among) if selector else set()
    if isinstance(selector, Path):
        selector = str(selector)
    if isinstance(selector, str):
        text, found = selector, _by_glob(selector, layout, among)
        # In NNX, a string picks the Variables that have it as their tag.
        found = found or {i for i in among if layout.entries[i].metadata.get("tag") == selector}
    elif isinstance(selector, re.Pattern):
        text = selector.pattern
        found = {i for i in among if any(map(selector.search, names(i)))}
    elif isinstance(selector, list | tuple | set | frozenset):
        if len(selector) > 1 and all(isinstance(each, bool) for each in selector):
            raise BridgeTypeError(
                f"{selector!r} is a mask, not a selector. List the paths that it stands for."
            )
        parts = (each for each in selector if each is not None)
        return set().union(*(matching(p, layout, arrays, among, required=required) for p in parts))
    elif (test := _framework_filter(selector, layout)) is not None:
        return {i for i in among if test(layout.entries[i], arrays[i])}
    elif isinstance(selector, type):
        return {i for i in among if _is_of_class(layout.entries[i], arrays[i], selector)}
    elif callable(selector) and _is_predicate(selector):
        seen = ((i, _seen(layout.entries[i], arrays[i])) for i in among)
        return {i for i, param in seen if any(selector(name, param) for name in names(i))}
    else:
        raise BridgeTypeError(
            f"{selector!r} is not a selector. Use a glob, a compiled regex, a Param or Variable "
            "class, an NNX filter, a predicate of (path, param), or a list of these."
        )
    if not found:
        scope = sorted({layout.entries[i].collection for i in among})
        message = (
            f"The selector {text!r} matches no array in {listing(scope)}. `*` stays within one "
            f"key and `**` spans any number. {nearest(text, [layout.names[i] for i in among])}"
        )
        if required:
            raise BridgeValueError(message)
        warnings.warn(message, BridgeWarning, stacklevel=4)
    return found


def collection_names(collection: str | Iterable[str]) -> list[str]:
    if isinstance(collection, str) or not isinstance(collection, Iterable):
        names = [collection]
    else:
        names = list(collection)
    if not all(isinstance(name, str) for name in names):
        raise BridgeTypeError(
            f"A collection is named by a string, not {collection!r}. To select by class or "
            "by a filter, use where=."
        )
    return [collection_name(name) for name in names]


def select(
    layout: Layout,
    arrays: Sequence[Shaped],
    collection: Collections = None,
    where: Selector | None = None,
    exclude: Selector | None = None,
) -> Sequence[int]:
    """The chosen positions, in order."""
    everything = range(len(arrays))
    chosen: Sequence[int] = everything
    if collection is not None:
        names = set(collection_names(collection))
        if unknown := names.difference(_STANDARD, layout.by_collection):
            raise BridgeValueError(
                f"The model has no collection {listing(sorted(unknown))}. "
                f"It has: {listing(layout.by_collection)}."
            )
        chosen = sorted(i for name in names for i in layout.by_collection.get(name, ()))
    if where is not None:
        chosen = sorted(matching(where, layout, arrays, chosen))
    if exclude is not None:
        excluded = matching(exclude, layout, arrays, everything, required=False)
        chosen = [i for i in chosen if i not in excluded]
    return chosen
