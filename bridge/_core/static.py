"""Static values: snapshots that compare by type and value, and so can key a `jit` cache."""

from __future__ import annotations

import copy
import dataclasses
import decimal
import enum
import fractions
import functools
import pathlib
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from bridge._core.errors import BridgeValueError

_OWN_KEY = frozenset({type(None), str, bytes, type, types.FunctionType})
ATOMS = _OWN_KEY | {bool, int, float, complex}
_BY_VALUE = (
    *(str, bytes, int, range, type, enum.Enum, np.dtype, pathlib.PurePath),
    *(decimal.Decimal, fractions.Fraction),
    *(jax.sharding.PartitionSpec, jax.sharding.Sharding),
    *(jax.sharding.Mesh, jax.sharding.AbstractMesh),
)


class _Opaque:
    """A value that is not looked into: equal to itself, or by `==` where that is the contract."""

    __slots__ = ("by_equality", "value")

    def __init__(self, value: object, by_equality: bool) -> None:
        self.value = value
        self.by_equality = by_equality and not isinstance(value, jax.Array)

    def __hash__(self) -> int:
        return hash(type(self.value)) if self.by_equality else id(self.value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Opaque) or type(self.value) is not type(other.value):
            return False
        if self.value is other.value or not self.by_equality:
            return self.value is other.value
        try:
            return bool(self.value == other.value)
        except (TypeError, ValueError):
            return False


def _attributes(value: Any) -> dict[str, object]:
    found = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if type(value).__hash__ in (None, object.__hash__):
        # Without a hash of its own, the class has not said that its fields are all that matters.
        found.update(getattr(value, "__dict__", {}))
    return found


def _fingerprint(value: Any, by_equality: bool) -> Hashable:
    kind: type = type(value)
    if kind in _OWN_KEY:
        return value
    if kind is bool or kind is int:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *[_fingerprint(item, by_equality) for item in value]
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)  # Tells 0.0 from -0.0, and makes NaN equal to itself.
    if isinstance(value, _BY_VALUE):
        return kind, value
    if kind is Static or kind is Metadata:
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return kind, value.shape, _fingerprint(value.tolist(), by_equality)
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, set | frozenset):
        return kind, frozenset(_fingerprint(item, by_equality) for item in value)
    parts: object
    if isinstance(value, dict) or (isinstance(value, Mapping) and kind.__hash__ is not None):
        parts = list(value.items())
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, sorted(value.keywords.items())
    elif kind is types.MethodType:
        parts = value.__func__, value.__self__
    elif kind is slice:
        parts = value.start, value.stop, value.step
    elif kind is jax.tree_util.PyTreeDef:
        return kind, _fingerprint((value.node_data(), value.children()), True)
    elif dataclasses.is_dataclass(value):
        parts = _attributes(value)
    else:
        return _Opaque(value, by_equality)
    return kind, _fingerprint(parts, by_equality)


def fingerprint(value: object, *, by_equality: bool = False) -> Hashable:
    """A hashable key, equal only for values that no computation could tell apart.

    `by_equality` trusts the `==` of unknown objects, as JAX does for a pytree's own static data.
    """
    try:
        return _fingerprint(value, by_equality)
    except RecursionError:
        raise BridgeValueError(
            f"A static {type(value).__name__} holds itself, so it cannot be compared. "
            "Remove the reference that closes the loop."
        ) from None


def snapshot(value: Any) -> Any:
    """A copy of the mutable containers in `value`; `value` itself if it has none."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if isinstance(value, tuple):
        items = [snapshot(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return tuple.__new__(kind, items)
    if isinstance(value, list | dict | set | np.ndarray):
        duplicate: Any = copy.copy(value)
        if isinstance(value, list):
            duplicate[:] = map(snapshot, value)
        elif isinstance(value, dict) and kind.__hash__ is None:
            duplicate.update({key: snapshot(item) for key, item in value.items()})
        return duplicate
    if kind is functools.partial:
        parts = (value.args, tuple(value.keywords.items()))
        copied = snapshot(parts)
        return value if copied is parts else kind(value.func, *copied[0], **dict(copied[1]))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _snapshot_dataclass(value)
    return value


def _snapshot_dataclass(value: Any) -> Any:
    changed = {
        name: copied
        for name, item in _attributes(value).items()
        if (copied := snapshot(item)) is not item
    }
    immutable = value.__dataclass_params__.frozen or type(value).__hash__ not in (
        None,
        object.__hash__,
    )
    if immutable and not changed:
        return value
    if hasattr(value, "__dict__"):
        duplicate = object.__new__(type(value))
        vars(duplicate).update(vars(value))
    else:
        duplicate = copy.copy(value)
    for name, item in changed.items():
        object.__setattr__(duplicate, name, item)
    return duplicate


class Keyed:
    """Equality and a cached hash, by a key that is fixed at construction."""

    __slots__ = ("_hash", "_key")

    def __init__(self, key: Hashable) -> None:
        self._key = key
        self._hash = hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Keyed) and self._hash == other._hash and self._key == other._key
        )


class Static(Keyed):
    """A snapshot of any value, hashable and compared by type and value."""

    __slots__ = ("_mutable", "_value")

    def __init__(self, value: object, by_equality: bool = False) -> None:
        super().__init__(fingerprint(value, by_equality=by_equality))
        self._value = snapshot(value)
        self._mutable = self._value is not value

    def get(self) -> Any:
        """The value, copied again if the caller could change it."""
        return snapshot(self._value) if self._mutable else self._value

    def __reduce__(self) -> tuple[object, ...]:
        return Static, (self._value,)

    def __repr__(self) -> str:
        return repr(self._value)


class Metadata(Keyed, Mapping[str, Any]):
    """A read-only, hashable mapping of what a framework stores beside an array."""

    __slots__ = ("_items",)

    def __init__(self, items: Mapping[str, object]) -> None:
        super().__init__(fingerprint(sorted(items.items())))
        self._items = snapshot(dict(items))

    def __getitem__(self, name: str) -> Any:
        return snapshot(self._items[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        return self._items == other if isinstance(other, dict) else Keyed.__eq__(self, other)

    __hash__ = Keyed.__hash__

    def __reduce__(self) -> tuple[object, ...]:
        return Metadata, (self._items,)

    def __repr__(self) -> str:
        return repr(self._items)


NO_METADATA = Metadata({})
