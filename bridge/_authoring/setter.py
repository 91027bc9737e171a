"""Replacing the value at a path, in any immutable tree."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping

from bridge._core.errors import BridgeValueError, MissingFieldError, listing
from bridge._core.path import Key, Keys, write
from bridge._core.types import PyTree


class _UnknownFieldError(MissingFieldError, ValueError, TypeError):
    pass


def with_fields(node: PyTree, updates: Mapping[str, object], done: Keys = ()) -> PyTree:
    """A copy of a dataclass with new field values. Runs no constructor, so checks no values."""
    names = [field.name for field in dataclasses.fields(node)]
    _require(updates, names, node, done)
    duplicate = copy.copy(node)
    for name, value in updates.items():
        object.__setattr__(duplicate, name, value)
    return duplicate


def _require(keys: Iterable[Key], names: Collection[Hashable], node: object, done: Keys) -> None:
    for key in keys:
        if key not in names:
            raise _UnknownFieldError(
                f"Cannot replace {write((*done, key))!r}: {type(node).__name__} has no field "
                f"{key!r}. It has: {listing(names)}."
            )


def set_at(node: PyTree, keys: Keys, value: PyTree, done: Keys = ()) -> PyTree:
    """`node` with `value` at `keys`. A name that meets a list goes on into each element."""
    if not keys:
        return value
    key, rest = keys[0], keys[1:]

    def below(child: PyTree) -> PyTree:
        return set_at(child, rest, value, (*done, key))

    # A `State`, which is known by its methods since its module imports this one.
    if hasattr(type(node), "replace_child") and node.has_child(key):
        return node.replace_child(key, below(node.get_child_state(key)))
    if hasattr(type(node), "replace_child"):
        return node.replace(**{str(key): below(node[key])})
    if dataclasses.is_dataclass(node):
        _require([key], [field.name for field in dataclasses.fields(node)], node, done)
        return with_fields(node, {str(key): below(getattr(node, str(key)))})
    if isinstance(node, tuple) and key in getattr(node, "_fields", ()):
        return node._replace(**{str(key): below(getattr(node, str(key)))})  # type: ignore[attr-defined]
    if isinstance(node, dict):
        _require([key], list(node), node, done)
        duplicate = copy.copy(node)
        duplicate[key] = below(node[key])
        return duplicate
    if type(node) not in (list, tuple):
        _require([key], getattr(node, "_fields", ()), node, done)
    if isinstance(key, int):
        _require([key], range(len(node)), node, done)
        return type(node)(below(item) if i == key else item for i, item in enumerate(node))
    values = value if type(value) in (list, tuple) else [value] * len(node)
    if len(values) != len(node):
        raise BridgeValueError(
            f"Cannot replace {write((*done, *keys))!r}: {write(done)!r} has {len(node)} elements, "
            f"but {len(values)} values were given. Give one for each, or a single value for all."
        )
    pairs = enumerate(zip(node, values, strict=True))
    return type(node)(set_at(item, keys, each, (*done, i)) for i, (item, each) in pairs)
