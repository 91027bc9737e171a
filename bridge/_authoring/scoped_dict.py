"""A dict whose keys are scoped names."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping, MutableMapping, Sequence, ValuesView
from typing import Any

import jax

from bridge._core.errors import BridgeValueError, PathError, nearest
from bridge._core.types import PyTree


def full_key(scopes: Sequence[str], name: str) -> str:
    return f"{'.'.join(scopes)}.{name}"


class ScopedDict(MutableMapping[str, PyTree]):
    """A pytree of values by full key: `a.b.z` inside scopes, and `.x` at the root.

    `d[name]` and `in` look in the current scope, and also take a full key. `keys`, `values`,
    `items` and `to_dict` give full keys.

    Examples:
        >>> net = context.transform(lambda: context.get_parameter("w", init=1.0))
        >>> list(net.init(None).params.keys())
        ['.w']
    """

    def __init__(self, values: Mapping[str, PyTree] | None = None) -> None:
        self._values = dict((values or {}).items())
        self._scopes: list[str] = []

    def push_scope(self, name: str) -> None:
        """Enter a scope."""
        self._scopes.append(name)

    def pop_scope(self) -> None:
        """Leave the innermost scope.

        Raises:
            ValueError: No scope was entered.
        """
        if not self._scopes:
            raise BridgeValueError("There is no scope to leave: pop_scope follows push_scope.")
        self._scopes.pop()

    def to_dict(self) -> dict[str, PyTree]:
        """A plain dict by full key."""
        return dict(self._values)

    def _key(self, name: str) -> str:
        scoped = full_key(self._scopes, name)
        return name if name in self._values and scoped not in self._values else scoped

    def __getitem__(self, name: str) -> PyTree:
        key = self._key(name)
        if key not in self._values:
            raise PathError(f"There is no entry {key!r}. {nearest(key, self._values)}")
        return self._values[key]

    def __contains__(self, name: Any) -> bool:
        return self._key(name) in self._values

    def __setitem__(self, name: str, value: PyTree) -> None:
        self._values[self._key(name)] = value

    def __delitem__(self, name: str) -> None:
        del self._values[self._key(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def items(self) -> ItemsView[str, PyTree]:
        """The pairs of full key and value."""
        return self._values.items()

    def values(self) -> ValuesView[PyTree]:
        """The values of every scope."""
        return self._values.values()

    def __repr__(self) -> str:
        return f"ScopedDict({self._values!r})"


def _flatten_with_keys(
    scoped: ScopedDict,
) -> tuple[list[tuple[jax.tree_util.DictKey, PyTree]], tuple[str, ...]]:
    keys = tuple(sorted(scoped._values))
    return [(jax.tree_util.DictKey(key), scoped._values[key]) for key in keys], keys


jax.tree_util.register_pytree_with_keys(
    ScopedDict,
    _flatten_with_keys,
    lambda keys, values: ScopedDict(dict(zip(keys, values, strict=True))),
)
