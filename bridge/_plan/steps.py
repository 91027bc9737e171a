"""A recipe for one array: a list of steps, each `{"op": name, ...}`. Checking and running it."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from bridge._core.errors import listing
from bridge._core.types import Array, Json
from bridge._plan import operations

Step = dict[str, Json]
Steps = list[Step]

FUNCTIONS = dict(inspect.getmembers(operations, inspect.isfunction))
PARAMETERS = {name: list(inspect.signature(f).parameters)[1:] for name, f in FUNCTIONS.items()}
PARAMETERS["source"] = ["path"]
MOVES = frozenset(
    {
        "source",
        "full",
        "constant",
        "concatenate",
        "stack",
        "reshape",
        "transpose",
        "part",
        "flip",
        "take",
        "broadcast",
    }
)
_MAX_DEPTH = 32


def _is_integer(value: object) -> bool:
    return type(value) is int and abs(value) < 2**62


def _is_number(value: object) -> bool:
    return _is_integer(value) or (type(value) is float and math.isfinite(value))


_CHECKS: dict[str, tuple[str, Callable[[Json], object]]] = {
    **dict.fromkeys(("axis", "start", "stop"), ("an integer", _is_integer)),
    **dict.fromkeys(
        ("shape", "axes", "indices"),
        ("a list of integers", lambda v: type(v) is list and all(map(_is_integer, v))),
    ),
    **dict.fromkeys(("value", "momentum"), ("a finite number", _is_number)),
    "values": ("a list of finite numbers", lambda v: type(v) is list and all(map(_is_number, v))),
    "path": ("a string", lambda v: type(v) is str),
    "subscripts": (
        "like ab,bc->ac",
        lambda v: type(v) is str and re.fullmatch(r"[a-z]*,[a-z]*->[a-z]*", v),
    ),
    "inputs": ("a list of lists of steps", lambda v: type(v) is list and v),
}


def check(steps: Json, depth: int = 0) -> None:
    """Raises `ValueError` unless `steps` is well formed."""
    if type(steps) is not list or not steps or depth > _MAX_DEPTH:
        raise ValueError(
            f"steps must be a list that is not empty, nested at most {_MAX_DEPTH} deep"
        )
    for position, step in enumerate(steps):
        op = step.get("op") if type(step) is dict else None
        if type(op) is not str or op not in PARAMETERS:
            raise ValueError(
                f"step {position + 1} has no known op; there are {listing(sorted(PARAMETERS), 30)}"
            )
        wanted = [name for name in PARAMETERS[op] if name != "x"]
        if set(step) != {"op", *wanted}:
            raise ValueError(
                f"{op} takes {listing(wanted)}, not {listing(k for k in step if k != 'op')}"
            )
        if ("x" in PARAMETERS[op]) != (position > 0):
            raise ValueError(f"{op} {'must' if position else 'cannot'} be the first step")
        for name in wanted:
            if not _CHECKS[name][1](step[name]):
                raise ValueError(f"{name} of {op} must be {_CHECKS[name][0]}")
        for inner in step.get("inputs", ()):
            check(inner, depth + 1)


def walk(steps: Steps) -> Iterator[Step]:
    for step in steps:
        for inner in step.get("inputs", ()):
            yield from walk(inner)
        yield step


def sources_of(steps: Steps) -> list[str]:
    return list(dict.fromkeys(step["path"] for step in walk(steps) if step["op"] == "source"))


def only_moves(steps: Steps) -> bool:
    return all(step["op"] in MOVES for step in walk(steps))


@overload
def widened(array: np.ndarray) -> np.ndarray: ...
@overload
def widened(array: jax.Array) -> jax.Array: ...
def widened(array: Array) -> Array:
    """Arithmetic runs in float32 at least."""
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype("float32") if narrow else array


def run(steps: Steps, read: Callable[[str], Any], np: object, widen: bool | None = None) -> Any:
    """The recipe's value. `np` is NumPy, `jax.numpy` or what acts as one; `read` gives its arrays.

    Sources are widened if there is arithmetic, unless `widen` says otherwise.
    """
    if widen is None:
        ops = {step["op"] for step in walk(steps)}
        widen = not ops <= MOVES - {"full", "constant"}
    value = None
    for step in steps:
        arguments = {name: item for name, item in step.items() if name != "op"}
        if step["op"] == "source":
            value = widened(read(step["path"])) if widen else read(step["path"])
            continue
        if "inputs" in step:
            arguments["inputs"] = [run(inner, read, np, widen) for inner in step["inputs"]]
        if value is not None:
            arguments["x"] = value
        value = FUNCTIONS[step["op"]](np, **arguments)
    return value


def summary(steps: Steps) -> str:
    """The operations in a few words, such as `part, transpose`."""
    names = dict.fromkeys(
        f"{s['op']} {s['value']:g}" if "value" in s else s["op"]
        for s in walk(steps)
        if s["op"] != "source"
    )
    return ", ".join(names) or "copy"
