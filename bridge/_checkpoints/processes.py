"""Agreeing across the processes of `jax.distributed`. With one process, these do nothing."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from bridge._core.errors import BridgeOSError

# What the first process tells the others in `once`, beside the numbers of tasks.
_DONE, _FAILED, _BUSY = -1, -2, -3


def from_first(value: int) -> int:
    return (
        value
        if jax.process_count() == 1
        else int(multihost_utils.broadcast_one_to_all(np.int32(value)))
    )


def shared_token() -> str:
    return f"{from_first(secrets.randbits(31)):08x}"


def once(action: Callable[[], Any], follow: Callable[[int], Any] = lambda task: None) -> None:
    """Run `action` in the first process. Every process returns after it, or raises with it.

    Whenever `action` calls `from_first(task)`, the other processes call `follow(task)`.
    """
    if jax.process_index() == 0:
        outcome = _FAILED
        try:
            action()
            outcome = _DONE
        finally:
            from_first(outcome)
        return
    while (message := from_first(0)) != _DONE:
        if message == _FAILED:
            raise BridgeOSError("The first process could not write the checkpoint; see its error.")
        if message != _BUSY:
            follow(message)


def keep_waiting() -> None:
    """For a long `action` of `once` to call often, so that the other processes do not time out."""
    from_first(_BUSY)
