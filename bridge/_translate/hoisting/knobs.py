"""The settings inside a model's configuration, and copies of it with one of them changed."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from bridge._core.leaves import is_array
from bridge._translate import records
from bridge._translate.draft import Example
from bridge._translate.hoisting.fitting import is_integer

Path = tuple[Hashable, ...]


class Knob(NamedTuple):
    path: Path
    value: object

    @property
    def name(self) -> str:
        names = [key[-1] if isinstance(key, tuple) else key for key in self.path]
        return next(str(name) for name in reversed(names) if isinstance(name, str))


def _parts(value: object, read: set[str]) -> Mapping[Any, object]:
    if isinstance(value, type):
        return {}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, functools.partial):
        return value.keywords
    if records.is_configuration(type(value)):
        return records.settings(value, read)
    if dataclasses.is_dataclass(value):
        fields = (f.name for f in dataclasses.fields(value) if f.init)
        return {n: getattr(value, n) for n in fields if n not in ("parent", "name")}
    if hasattr(value, "_asdict") or "Namespace" in type(value).__name__:
        return value._asdict() if hasattr(value, "_asdict") else vars(value)
    if isinstance(value, list | tuple) and not all(map(is_integer, value)):
        return dict(enumerate(value))
    return {}


def knobs_in(value: object, path: Path, read: set[str]) -> Iterator[Knob]:
    if parts := _parts(value, read):
        for key, part in parts.items():
            yield from knobs_in(part, (*path, key), read)
    elif value is None or isinstance(value, int | str | list | tuple):
        yield Knob(path, value)


def changed(value: Any, path: Path, new: object) -> Any:
    if not path:
        return new
    key: Any = path[0]  # A field's name, an index, or any key of a mapping.
    is_item = isinstance(value, Mapping | list) or type(value) is tuple
    if isinstance(value, functools.partial):
        old = value.keywords[key]
    else:
        old = value[key] if is_item else getattr(value, key)
    part = changed(old, path[1:], new)
    if isinstance(value, functools.partial):
        return functools.partial(value, **{key: part})
    if isinstance(value, Mapping):
        kind: Callable[..., object] = type(value)
        return kind({**value, key: part})
    if is_item:
        return type(value)([*value[:key], part, *value[key + 1 :]])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return (
            value.clone(**{key: part})
            if hasattr(value, "clone")
            else dataclasses.replace(value, **{key: part})
        )
    if hasattr(value, "_replace"):
        return value._replace(**{key: part})
    value = copy.copy(value)
    setattr(value, key, part)
    return value


def resized_example(example: Example, sizes: Mapping[int, int], axes: slice) -> Example:
    """With those of its arrays' axes that have one of the sizes changed."""

    def resized(leaf: object) -> object:
        if not is_array(leaf) or not leaf.ndim:
            return leaf
        chosen = range(leaf.ndim)[axes]
        shape = [sizes.get(n, n) if axis in chosen else n for axis, n in enumerate(leaf.shape)]
        return leaf if tuple(shape) == leaf.shape else np.resize(np.asarray(leaf), shape)

    return Example(*jax.tree.map(resized, (example.args, example.kwargs)))
