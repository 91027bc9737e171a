"""Keeping Python's cycle collector out of work that makes many objects and few cycles."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

# The graphs of a model of 30 layers, at a few shapes.
_OBJECTS_PER_COLLECTION = 1_000_000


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


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    """For work that keeps most of its objects, but makes some cycles that hold memory."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _OBJECTS_PER_COLLECTION), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
