"""A constructor's arguments as a tree, in which one place at a time is changed."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Iterator
from typing import Any, NoReturn, SupportsIndex, TypeVar

import torch

from bridge._translate.pytorch.recipes.guesses import (
    Fields,
    Slot,
    Used,
    parameters_of,
)

_Made = TypeVar("_Made")
Arguments = dict[str, Any]  # The user's, which may be anything.


class Call(Arguments):
    """An argument that is an object, such as a block's settings, as the call that makes it."""

    def __init__(self, cls: type, arguments: Arguments) -> None:
        super().__init__(arguments)
        self.cls = cls


def make(cls: type[_Made], arguments: Arguments) -> _Made:
    args, kwargs = as_call(cls, arguments)
    return cls(*args, **kwargs)


def as_call(cls: type, arguments: Arguments) -> tuple[list[object], Arguments]:
    """By keyword, unless the class takes `*args`."""
    parameters, args, kwargs = list(parameters_of(cls).values()), [], dict(arguments)
    for i, each in enumerate(parameters):
        if each.kind is each.VAR_POSITIONAL:
            args += kwargs.pop(each.name, ())
        elif each.kind is each.POSITIONAL_ONLY or any(
            later.kind is later.VAR_POSITIONAL and kwargs.get(later.name)
            for later in parameters[i:]
        ):
            args.append(kwargs.pop(each.name, each.default))
    return args, kwargs


def value_at(tree: Any, slot: Slot) -> Any:
    return value_at(tree[slot[0]], slot[1:]) if slot else tree


def with_value(tree: Any, slot: Slot, value: object) -> Any:
    if not slot:
        return value
    new: Any = list(tree) if isinstance(tree, tuple) else copy.copy(tree)
    new[slot[0]] = with_value(tree[slot[0]] if slot[1:] else None, slot[1:], value)
    return tuple(new) if isinstance(tree, tuple) else new


def slots_of(tree: object, slot: Slot = ()) -> Iterator[Slot]:
    if slot:
        yield slot
    if isinstance(tree, dict | list | tuple) and type(tree) in (dict, Fields, Call, list, tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from slots_of(value, (*slot, key))


class _Namespace(types.SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Used(self._slot, "object", name)


class _Mapping(dict[str, object]):
    slot: Slot

    def __missing__(self, key: str) -> NoReturn:
        raise Used(self.slot, "mapping", key)


class _Sequence(list[object]):
    slot: Slot

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, int) and not -len(self) <= index < len(self):
            raise Used(self.slot, "longer")
        return super().__getitem__(index)


def for_trial(value: object, slot: Slot) -> Any:
    """A copy for the constructor, which may change it."""
    if type(value) is list:
        sequence = _Sequence(for_trial(each, (*slot, i)) for i, each in enumerate(value))
        sequence.slot = slot
        return sequence
    if type(value) is tuple:
        return tuple(for_trial(each, (*slot, i)) for i, each in enumerate(value))
    if type(value) is Call:
        return make(value.cls, {key: for_trial(each, (*slot, key)) for key, each in value.items()})
    if type(value) is dict or type(value) is Fields:
        items = {key: for_trial(each, (*slot, key)) for key, each in value.items()}
        if isinstance(value, Fields):
            return _Namespace(_slot=slot, **items)
        mapping = _Mapping(items)
        mapping.slot = slot
        return mapping
    if isinstance(value, torch.nn.Module | torch.Tensor) or dataclasses.is_dataclass(value):
        return copy.deepcopy(value)
    return value
