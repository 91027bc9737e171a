"""Values as source text."""

from __future__ import annotations

import builtins
import dataclasses
import enum
import functools
import inspect
import logging
import math
from collections.abc import Callable, Iterable, Mapping

import jax
import numpy as np

from bridge._translate.libraries import public_name
from bridge._translate.source import closure_of

_LARGEST_ARRAY = 4096


class Unspellable(Exception):
    """A value has no source text. The message says what kind of value it is."""


def spell(value: object, other: Callable[[object], str | None]) -> str:
    """Source for `value`. `other` is asked first about classes, functions and objects."""

    def each(item: object) -> str:
        return spell(item, other)

    def call(function: str, args: Iterable[object], kwargs: Mapping[str, object]) -> str:
        parts = [*map(each, args), *(f"{name}={each(item)}" for name, item in kwargs.items())]
        return f"{function}({', '.join(parts)})"

    kind = type(value)
    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    if (
        value is None
        or value is ...
        or kind in (bool, int, float, complex, str, bytes, range, slice)
    ):
        return repr(value)
    if isinstance(value, tuple | list) and kind in (tuple, list):
        if len(value) > 4 and all(is_same(item, value[0]) for item in value):
            return f"{each(value[:1])} * {len(value)}"
        items = ", ".join(map(each, value))
        return f"[{items}]" if kind is list else f"({items}{',' if len(value) == 1 else ''})"
    if isinstance(value, set | frozenset) and kind in (set, frozenset):
        return f"{kind.__name__}([{', '.join(sorted(map(each, value)))}])"
    if kind is not dict and (text := public_name(value) or other(value)) is not None:
        return text
    if getattr(builtins, getattr(value, "__name__", "?"), None) is value:
        return str(getattr(value, "__name__", value))
    if isinstance(value, enum.Enum):
        return f"{each(kind)}.{value.name}"
    if isinstance(value, np.generic):
        return each(value.item())
    if isinstance(value, np.ndarray | jax.Array) and value.size <= _LARGEST_ARRAY:
        return f"np.array({each(np.asarray(value).tolist())}, {each(value.dtype)})"
    if isinstance(value, functools.partial):
        return call("partial", (value.func, *value.args), value.keywords)
    if isinstance(value, logging.Logger):
        return "logging.getLogger(__name__)"
    if isinstance(value, jax.sharding.PartitionSpec):
        return call("jax.sharding.PartitionSpec", value, {})
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return call(each(kind), (), value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        given = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.init and not is_same(getattr(value, field.name), field.default)
        }
        return call(each(kind), (), given)
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{each(key)}: {each(item)}' for key, item in value.items())}}}"
    if (made := _made_by(value)) is not None:
        return call(made[0], (), made[1])
    if inspect.isfunction(init := vars(kind).get("__init__")):
        names = list(inspect.signature(init).parameters)[1:]
        if all(hasattr(value, name) for name in names):
            return call(each(kind), (), {name: getattr(value, name) for name in names})
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return call(each(kind), (), vars(value))
    raise Unspellable(f"a {kind.__name__} cannot be written as source")


def is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str, tuple) and a == b)


def _made_by(function: object) -> tuple[str, dict[str, object]] | None:
    """The initializer factory whose closure `function` is, and the arguments that it was given."""
    if not inspect.isfunction(function):
        return None
    factory = function.__globals__.get(function.__code__.co_qualname.partition(".")[0])
    name = public_name(factory)
    if name is None or factory is None or factory is function:
        return None
    held, given = closure_of(function), {}
    for parameter in inspect.signature(factory).parameters.values():
        if parameter.name not in held and parameter.default is parameter.empty:
            return None
        if parameter.name in held and not is_same(held[parameter.name], parameter.default):
            given[parameter.name] = held[parameter.name]
    return name, given
