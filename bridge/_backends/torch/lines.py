"""The line of the user's PyTorch code that an operator comes from."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch

from bridge._core.jaxprs import is_plumbing

T = TypeVar("T")

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules", "")


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def users_line(frames: Iterable[tuple[types.FrameType, int]]) -> Line | None:
    """Of frames from the innermost out: the first outside PyTorch, else that of a stock layer."""
    layer = None
    for frame, number in frames:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if is_plumbing(file) and function == "forward":  # Where the model was entered.
            break
        if file.startswith(_LAYERS) and not file.endswith("module.py"):
            layer = layer or Line(file, number, function)
        if not (is_plumbing(file) or file.startswith((_TORCH, "<eval_with_key"))):
            return Line(file, number, function)
    return layer


def at(line: Line | None) -> str:
    return f" at {line}" if line else ""


@functools.lru_cache(maxsize=4096)
def caller_at(line: Line | None) -> Callable[[Callable[[], T]], T]:
    """A function that calls its argument from `line`, so that JAX's traces point there too."""
    call = lambda function: function()  # noqa: E731
    if line is None:
        return call
    code = call.__code__.replace(
        co_filename=line.file,
        co_firstlineno=line.number,
        co_name=line.function,
        co_qualname=line.function,
    )
    return types.FunctionType(code, {})
