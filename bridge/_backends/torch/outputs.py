"""What a PyTorch model returns, as a pytree that `jit` can return."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import torch

from bridge._core.errors import BridgeAttributeError, listing
from bridge._core.foreign import ForeignObject
from bridge._core.static import Static
from bridge._core.types import PyTree

# What an exported program computes. All else in an output is the same at every call.
Computed = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
_Fixed = tuple[type, tuple[str, ...], Static]  # A record's class, field names and settings.


@jax.tree_util.register_pytree_with_keys_class
class Record(ForeignObject):
    """Stands for an object that holds tensors, such as a cache of keys and values.

    It has that object's attributes, and becomes one again when it is passed to a PyTorch model.
    """

    def __init__(self, kind: type, fields: dict[str, PyTree], settings: Static) -> None:
        self._kind, self._fields, self._settings = kind, fields, settings

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_settings" not in vars(self):
            raise AttributeError(name)
        attributes = self._attributes()
        if name not in attributes:
            raise BridgeAttributeError(
                f"Outside PyTorch, a {self._kind.__name__} has only its data: "
                f"{listing(attributes)}. It has no {name!r}."
            )
        return attributes[name]

    def _attributes(self) -> dict[str, object]:
        return {**self._settings.get(), **self._fields}

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._fields.items())
        return f"{self._kind.__name__}({fields})"

    def __reduce__(self) -> tuple[object, ...]:
        return _instance, (self._kind, self._attributes())

    def tree_flatten_with_keys(
        self,
    ) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], _Fixed]:
        children = [(jax.tree_util.GetAttrKey(k), value) for k, value in self._fields.items()]
        return children, (self._kind, tuple(self._fields), self._settings)

    @classmethod
    def tree_unflatten(cls, data: _Fixed, children: Iterable[PyTree]) -> Record:
        kind, names, settings = data
        return cls(kind, dict(zip(names, children, strict=True)), settings)


def _instance(kind: type, attributes: dict[str, object]) -> object:
    obj: object = object.__new__(kind)
    vars(obj).update(attributes)
    return obj


def _mapping(kind: type[dict], keys: Iterable[Hashable], values: Iterable[PyTree]) -> PyTree:
    """Without its constructor, which may look for tensors. Its keys may be attributes too."""
    mapping = dict.__new__(kind) if kind.__new__ is dict.__new__ else kind.__new__(kind)
    base = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    for key, value in zip(keys, values, strict=True):
        base.__setitem__(mapping, key, value)
        if key in getattr(kind, "__dataclass_fields__", ()):
            object.__setattr__(mapping, str(key), value)
    return mapping


@functools.cache
def _register(kind: type) -> None:
    def flatten(
        mapping: dict[Hashable, PyTree],
    ) -> tuple[list[tuple[jax.tree_util.DictKey, PyTree]], Hashable]:
        return [(jax.tree_util.DictKey(k), v) for k, v in mapping.items()], tuple(mapping.keys())

    with contextlib.suppress(ValueError):  # JAX knows it already.
        jax.tree_util.register_pytree_with_keys(kind, flatten, functools.partial(_mapping, kind))


@functools.cache
def _named_tuple(kind: type) -> type:
    return collections.namedtuple(kind.__name__, kind.__match_args__)  # type: ignore[attr-defined]


def as_pytree(value: object, inside: frozenset[int] = frozenset()) -> PyTree:
    """The same values, in containers that JAX can look into."""
    if isinstance(value, Computed | type | torch.nn.Module) or id(value) in inside:
        return value
    convert = functools.partial(as_pytree, inside=inside | {id(value)})
    kind: type = type(value)
    if isinstance(value, tuple) and hasattr(kind, "__match_args__"):
        # What `torch.max` and its kin return is no named tuple to JAX.
        kind = kind if hasattr(kind, "_fields") else _named_tuple(kind)
        return tuple.__new__(kind, map(convert, value))
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(convert, value))
    if isinstance(value, dict):
        _register(kind)
        return _mapping(kind, value.keys(), map(convert, value.values()))
    attributes = getattr(value, "__dict__", {})
    converted = {name: convert(each) for name, each in attributes.items()}
    fields = {name: each for name, each in converted.items() if _holds_tensors(each)}
    if not fields:
        return value
    settings = {name: each for name, each in attributes.items() if name not in fields}
    return Record(kind, fields, Static(settings, by_equality=True))


def _holds_tensors(tree: PyTree) -> bool:
    return any(isinstance(leaf, Computed) for leaf in jax.tree.leaves(tree))
