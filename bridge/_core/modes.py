"""Mode flags: which ones a call gets, and the ways to pass them."""

from __future__ import annotations

import contextvars
import dataclasses
import warnings
from collections.abc import Container, Mapping
from inspect import Parameter, Signature

import numpy as np

from bridge._core.errors import BridgeWarning
from bridge._core.protocol import Call
from bridge._core.rehearsing import rehearsing

# The value of each flag in training.
MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "inference": False,
    "use_running_average": False,
}
# These speak for the whole model. The other two are for dropout alone, and for statistics alone.
WHOLE_MODE = frozenset({"train", "training", "is_training", "inference"})

# Set by code that puts a model in a mode for its own ends, and reports on that in its own way.
unasked: contextvars.ContextVar[bool] = contextvars.ContextVar("unasked", default=False)


class EvalCall(Call):
    """A call of a model that is in eval mode."""


def flags_for(mode: str, names: Container[str]) -> dict[str, bool]:
    """The mode flags among `names`, with their values."""
    return {name: value == (mode == "train") for name, value in MODE_FLAGS.items() if name in names}


def positional_names(signature: Signature) -> list[str]:
    parameters = signature.parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def given_flags(signature: Signature, call: Call) -> dict[str, object]:
    """The mode flags that `call` sets. `None` sets nothing: it defers to the model."""
    given = dict(zip(positional_names(signature), call.args, strict=False)) | call.kwargs
    return {name: given[name] for name in MODE_FLAGS if given.get(name) is not None}


def is_flag(value: object, expected: bool) -> bool:
    """Whether `value` is known to be `expected`, which a traced one never is."""
    return isinstance(value, int | np.bool_) and bool(value) == expected


def may_give_a_flag(call: Call) -> bool:
    """Whether the caller may have chosen the mode, by a flag of any name."""
    values = (*call.args, *call.kwargs.values())
    has_bool = any(isinstance(value, bool | np.bool_) for value in values)
    return has_bool or not MODE_FLAGS.keys().isdisjoint(call.kwargs)


def warn_of_no_flag(mode: str, problem: str, stacklevel: int) -> None:
    if not (rehearsing.get() or unasked.get()):
        warnings.warn(
            f"{mode}() found no mode flag that reaches every layer: {problem}. Give the function a "
            "parameter such as `is_training`, or name its flag with view(..., modes="
            f'{{"{mode}": {{keyword: value}}}}). If this is intended, leave those keywords empty.',
            BridgeWarning,
            stacklevel=stacklevel + 1,
        )


def overrules(given: Mapping[str, object], mode: str) -> bool:
    """Whether the flags ask for another mode than `mode`, or may do so."""
    expected = flags_for(mode, WHOLE_MODE.intersection(given))
    return not all(is_flag(given[name], value) for name, value in expected.items())


def declared_flags(mode: str, signature: Signature, call: Call) -> dict[str, bool]:
    """The values for the flags that `signature` names."""
    parameters = signature.parameters
    flags = flags_for(mode, parameters)
    if overrules(given_flags(signature, call), mode):  # A second flag could undo the caller's.
        return {n: value for n, value in flags.items() if parameters[n].default is Signature.empty}
    if {"inference", "deterministic"} <= set(flags) and parameters["deterministic"].default is None:
        del flags["deterministic"]  # Equinox's old name for `inference`.
    return flags


def spellings(call: Call, signature: Signature, flags: Mapping[str, object]) -> list[Call]:
    """The ways to add `flags` to `call`, the likeliest first.

    A transformed function shows the signature of the function inside. But `static_argnums` and
    `in_axes` count positions, and a flag that they do not cover would be traced.
    """
    added = {name: value for name, value in flags.items() if not call.gives(signature, name)}
    by_keyword = dataclasses.replace(call, kwargs={**added, **call.kwargs})
    parameters = signature.parameters
    others = []
    if (by_position := _by_position(by_keyword, signature, {*flags, *MODE_FLAGS})) is not None:
        others.append(by_position)
    if added and all(n in parameters and parameters[n].default is v for n, v in added.items()):
        others.append(call)
    moved = by_keyword.kwargs.keys() - by_position.kwargs.keys() if by_position else ()
    if any(parameters[name].kind is Parameter.POSITIONAL_ONLY for name in moved):
        return others
    return [by_keyword, *others]


def _by_position(call: Call, signature: Signature, flags: Container[str]) -> Call | None:
    names = positional_names(signature)[len(call.args) :]
    while names and not (names[-1] in flags and names[-1] in call.kwargs):
        names.pop()
    kwargs = dict(call.kwargs)
    values = [kwargs.pop(name, signature.parameters[name].default) for name in names]
    if not values or any(value is Signature.empty for value in values):
        return None
    return dataclasses.replace(call, args=(*call.args, *values), kwargs=kwargs)
