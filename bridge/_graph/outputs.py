"""Pairing two models' outputs, and measuring how far apart they are."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from bridge._core.leaves import to_host
from bridge._core.path import parse
from bridge._core.types import Array
from bridge._graph.indexmap import IndexMap, squeezed, transpositions


class Pairing(NamedTuple):
    """One of the target's outputs. Without a `layout`, the source has none of its shape."""

    target: str
    source: str | None
    layout: IndexMap | None
    error: float


def as_numbers(value: Array) -> np.ndarray:
    host = to_host(value)
    if host.dtype.kind in "fc" and host.itemsize >= 4:
        return host
    return host.astype(np.float64 if host.dtype.kind in "iu" else np.float32)


def typical_size(values: np.ndarray) -> float:
    """The median size of the finite values that are not zero, which outliers do not move."""
    sizes = np.abs(values.flat[:: max(1, values.size // 4096) | 1])
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]
    return float(np.sort(sizes)[(len(sizes) - 1) // 2]) if len(sizes) else 0.0


def errors_between(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Each element's difference, relative to its own size plus the array's typical size.

    It is zero where `theirs` is NaN, since that is outside the source's domain.
    """
    with np.errstate(all="ignore"):
        floor = typical_size(theirs) or typical_size(ours) or 1.0
        errors = np.abs(ours - theirs) / (np.abs(theirs) + floor)
    errors = np.where(np.isnan(errors), np.inf, errors)
    return np.where((ours == theirs) | np.isnan(theirs), 0.0, errors)


def error_between(ours: Array, theirs: Array) -> float:
    a, b = as_numbers(ours), as_numbers(theirs)
    return float(errors_between(a, b).max(initial=0)) if a.shape == b.shape else np.inf


def best_layout(ours: Array, theirs: Array, transposed: bool) -> tuple[IndexMap | None, float]:
    """The order of their axes that fits best, and its error. Axes of size 1 do not count.

    Equal shapes are compared as they are, unless the models take their inputs `transposed`.
    """
    a, b = as_numbers(ours), as_numbers(theirs)
    layouts = list(transpositions(b.shape, a.shape))
    if squeezed(a.shape) == squeezed(b.shape) and not transposed:
        del layouts[1:]
    errors = [(layout, error_between(a, layout.apply(b))) for layout in layouts]
    return min(errors, key=lambda found: found[1]) if errors else (None, np.inf)


def counterparts(name: str, ours: Collection[str], theirs: Collection[str]) -> list[str]:
    """Their outputs that ours could be: by name, else by position, else any."""
    if set(ours) == set(theirs) or (name in theirs and _is_named(name)):
        return [name]
    if len(ours) == len(theirs) and not any(map(_is_named, (*ours, *theirs))):
        return [list(theirs)[list(ours).index(name)]]
    return list(theirs)


def _is_named(name: str) -> bool:
    return any(isinstance(key, str) for key in parse(name)[0])


def pair(ours: Mapping[str, Array], theirs: Mapping[str, Array], transposed: bool) -> list[Pairing]:
    """A pairing for each of our outputs. The closest are paired first."""
    options = [
        Pairing(name, other, *best_layout(value, theirs[other], transposed))
        for name, value in ours.items()
        for other in counterparts(name, ours, theirs)
    ]
    found: dict[str, Pairing] = {}
    for option in sorted(options, key=lambda p: (p.error, p.layout is None)):
        if option.target not in found and all(p.source != option.source for p in found.values()):
            found[option.target] = option
    return [found.get(name, Pairing(name, None, None, np.inf)) for name in ours]
