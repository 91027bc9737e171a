"""Agreeing across the processes of `jax.distributed`. With one process, these do nothing."""

from __future__ import annotations

import concurrent.futures
import secrets
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from bridge._core.errors import BridgeOSError

# What the first process tells the others in `once`, beside the numbers of tasks.
_DONE, _FAILED, _BUSY = -1, -2, -3
_PULSE = 2  # Seconds.


def from_first(value: int) -> int:
    return (
        value
        if jax.process_count() == 1
        else int(multihost_utils.broadcast_one_to_all(np.int32(value)))
    )


def shared_token() -> str:
    return f"{from_first(secrets.randbits(31)):08x}"


def once(action: Callable[[], object], follow: Callable[[int], object] = lambda task: None) -> None:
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


def patiently(action: Callable[[], object]) -> None:
    """Inside `once`, run a long step that needs no other process, and keep them waiting."""
    if jax.process_count() == 1:
        action()
        return
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(action)
        while not concurrent.futures.wait([running], _PULSE).done:
            keep_waiting()
        running.result()


def everywhere(action: Callable[[], object]) -> None:
    """Run `action` in every process. All return once all have finished, or all raise."""
    if jax.process_count() == 1:
        action()
        return
    has_failed = True
    try:
        action()
        has_failed = False
    finally:
        failures = np.flatnonzero(multihost_utils.process_allgather(np.int32(has_failed)))
    if failures.size:
        raise BridgeOSError(f"Process {failures[0]} could not write the checkpoint; see its error.")
