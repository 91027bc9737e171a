"""Compiling what verification runs only once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import jax

from bridge._core.types import PyTree

Result = TypeVar("Result")
_WISHES = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_llvm_disable_expensive_passes": True,
}


@functools.cache
def hasty_options() -> dict[str, int]:
    """Those of the compiler's options that save it time, and that this version of it knows."""
    known = {}
    for name, value in _WISHES.items():
        with contextlib.suppress(Exception):
            jax.jit(lambda x: x + 1, compiler_options={name: value})(0)
            known[name] = value
    return known


def run_once(function: Callable[..., Result], *args: PyTree) -> Result:
    """Compiled as a whole, and with no time spent on making it fast."""
    return jax.jit(function, compiler_options=hasty_options())(*args)
