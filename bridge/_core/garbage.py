"""Keeping Python's cycle collector out of work that makes many objects and no cycles."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Or a large model sets off full collections, each of which visits the whole process."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        (young, *_), (allowed, *_) = gc.get_count(), gc.get_threshold()
        gc.enable()
        if young > allowed > 0:  # One is due. This one visits the new objects once, not twice.
            gc.collect(1)
