"""Agreeing across the processes of `jax.distributed`. With one process, these do nothing."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from bridge._core.errors import BridgeOSError


def from_first(value: int) -> int:
    return (
        value
        if jax.process_count() == 1
        else int(multihost_utils.broadcast_one_to_all(np.int32(value)))
    )


def shared_token() -> str:
    return f"{from_first(secrets.randbits(31)):08x}"


def once(action: Callable[[], Any], elsewhere: Callable[[], Any] = lambda: None) -> None:
    """Run `action` in the first process. Every process returns after it, or raises with it."""
    succeeded = False
    try:
        (action if jax.process_index() == 0 else elsewhere)()
        succeeded = True
    finally:
        succeeded = bool(from_first(succeeded))
    if not succeeded:
        raise BridgeOSError("The first process could not write the checkpoint; see its error.")
