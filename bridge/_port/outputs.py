"""Pairing two models' outputs, and measuring how far apart they are."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bridge._core.leaves import to_host
from bridge._core.path import parse


class Pairing(NamedTuple):
    target: str
    source: str | None
    axes: tuple[int, ...]
    error: float


def _as_numbers(value: Any) -> np.ndarray:
    host = to_host(value)
    return host if host.dtype.kind in "fc" and host.itemsize >= 4 else host.astype(np.float32)


def error_between(ours: Any, theirs: Any) -> float:
    """The largest difference, relative to the largest finite value of `theirs`."""
    a, b = _as_numbers(ours), _as_numbers(theirs)
    if a.shape != b.shape:
        return np.inf
    with np.errstate(all="ignore"):
        difference = np.where(a == b, 0, np.abs(a - b))
    size = np.abs(b)
    # A mask's huge constant, equal on both sides, must not set the scale.
    scale = size.max(initial=0, where=np.isfinite(size) & ((size < 1e4) | (a != b)))
    worst = float(difference.max(initial=0))
    return np.inf if np.isnan(worst) else worst / float(scale or 1)


def best_layout(ours: Any, theirs: Any, transposed: bool) -> tuple[tuple[int, ...], float]:
    """The order of their axes that fits best, and its error. Axes of size 1 do not count.

    Equal shapes are compared as they are, unless the models take their inputs `transposed`.
    """
    a, b = _as_numbers(ours).squeeze(), _as_numbers(theirs).squeeze()
    same = tuple(range(b.ndim))
    orders = (
        [same]
        if (a.shape == b.shape and not transposed) or b.ndim > 5
        else itertools.permutations(same)
    )
    errors = [(axes, error_between(a, b.transpose(axes))) for axes in orders]
    return min(errors, key=lambda found: found[1])


def counterparts(name: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """Their outputs that ours could be: by name, else by position, else any."""
    if set(ours) == set(theirs) or (name in theirs and _is_named(name)):
        return [name]
    if len(ours) == len(theirs) and not any(map(_is_named, (*ours, *theirs))):
        return [list(theirs)[list(ours).index(name)]]
    return list(theirs)


def _is_named(name: str) -> bool:
    return any(isinstance(key, str) for key in parse(name)[0])


def pair(ours: Mapping[str, Any], theirs: Mapping[str, Any], transposed: bool) -> list[Pairing]:
    pairings: list[Pairing] = []
    for name, value in ours.items():
        taken = {pairing.source for pairing in pairings}
        options = [
            Pairing(name, other, *best_layout(value, theirs[other], transposed))
            for other in counterparts(name, ours, theirs)
            if other not in taken
        ]
        pairings.append(
            min(options, key=lambda p: p.error, default=Pairing(name, None, (), np.inf))
        )
    return pairings
