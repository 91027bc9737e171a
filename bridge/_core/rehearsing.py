"""Tracing a call again, only to learn about it."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")

# Set meanwhile, since such a call must leave no mark.
rehearsing: contextvars.ContextVar[bool] = contextvars.ContextVar("rehearsing", default=False)
# Set while a model is traced for the matcher and the checker to read, and not to run.
capturing: contextvars.ContextVar[bool] = contextvars.ContextVar("capturing", default=False)
# Set while a port is checked, so that a backend that translates its framework runs the original.
natively: contextvars.ContextVar[bool] = contextvars.ContextVar("natively", default=False)


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def rehearsal() -> contextlib.AbstractContextManager[None]:
    return holding(rehearsing, True)
