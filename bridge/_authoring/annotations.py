"""Reading from a type annotation whether a field holds arrays."""

from __future__ import annotations

import builtins
import collections.abc
import dataclasses
import sys
import typing
from collections.abc import Mapping

import jax

from bridge._core.model import Model
from bridge._core.param import BaseParam

# The names around each class where it was defined, for annotations that are strings.
LOCAL_NAMES = "_struct_local_names"
_NOT_CONTAINERS = (collections.abc.Callable, type, typing.Literal, typing.ClassVar)


def _evaluate(text: str, owner: type) -> object:
    module = sys.modules.get(owner.__module__)
    names = {
        **{"jax": jax, "Array": jax.Array},  # Often imported for type checkers only.
        **vars(builtins),
        **(vars(module) if module else {}),
        **vars(owner).get(LOCAL_NAMES, {}),
        owner.__name__: owner,
    }
    return eval(text, names)  # As typing.get_type_hints does, but one field at a time.


def holds_arrays(hint: object, owner: type, seen: frozenset[int | str] = frozenset()) -> bool:
    """Raises `NameError` for a string annotation whose names cannot be found."""
    if isinstance(hint, typing.ForwardRef):
        hint = hint.__forward_arg__
    marker = hint if isinstance(hint, str) else id(hint)
    if marker in seen:
        return False
    seen |= {marker}
    if isinstance(hint, str):
        return holds_arrays(_evaluate(hint, owner), owner, seen)
    if (origin := typing.get_origin(hint)) is not None:
        if origin in _NOT_CONTAINERS:
            return False
        arguments = typing.get_args(hint)
        parts = arguments[:1] if origin is typing.Annotated else (origin, *arguments)
        return any(holds_arrays(part, owner, seen) for part in parts)
    # jaxtyping's arrays and trees, `type` aliases, NewType and TypeVar each wrap another hint.
    for attribute in ("array_type", "leaftype", "__value__", "__supertype__", "__bound__"):
        if (inner := getattr(hint, attribute, None)) is not None and inner is not hint:
            return holds_arrays(inner, owner, seen)
    if not isinstance(hint, type):
        return False
    if hint is jax.Array or issubclass(hint, jax.Array | BaseParam | Model):
        return True
    if dataclasses.is_dataclass(hint):
        return any(is_data(field, hint, seen) for field in dataclasses.fields(hint))
    is_record = issubclass(hint, tuple) or typing.is_typeddict(hint)
    members: Mapping[str, object] = getattr(hint, "__annotations__", {}) if is_record else {}
    return any(holds_arrays(member, hint, seen) for member in members.values())


def is_data(
    field: dataclasses.Field[object], cls: type, seen: frozenset[int | str] = frozenset()
) -> bool:
    if field.metadata.get("static") is not None:
        return not field.metadata["static"]
    if field.metadata.get("stack"):
        return True
    declaring = (
        c
        for c in reversed(cls.__mro__)
        if getattr(c, "__dataclass_fields__", {}).get(field.name) is field
    )
    return holds_arrays(field.type, next(declaring, cls), seen)
