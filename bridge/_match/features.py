"""Recognising a product's input in the other model, and the order of its features."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

# A concatenation has at most this many parts that come from one input of the other model.
_MOST_RUNS = 8
_SAMPLED = 32
_LONGEST_CHECK = 16


class Overlap(NamedTuple):
    """Features of ours that are features of theirs, and the largest difference."""

    ours: np.ndarray
    theirs: np.ndarray
    error: float


class Profile:
    """Four numbers for each feature, which ignore zeros, repeats and the order of positions."""

    def __init__(self, values: np.ndarray) -> None:
        if values.dtype.kind == "c":
            values = values.real + 0.7 * values.imag
        values = values.astype(np.float64, copy=False)
        sizes = np.abs(values)
        with np.errstate(all="ignore"):
            total = sizes.sum(0) + 1e-300
            means = [np.einsum("pf,pf->f", sizes, each) / total for each in (sizes, values)]
        self.numbers = np.stack([*means, values.max(0, initial=0), values.min(0, initial=0)], 1)
        self.is_finite = bool(np.isfinite(self.numbers).all())
        self.scale = float(np.abs(self.numbers).max(initial=0))
        self.is_usable = self.is_finite and self.scale > 0
        self.live: np.ndarray = np.asarray(self.numbers.any(1))

    def __len__(self) -> int:
        return len(self.numbers)

    @functools.cached_property
    def tree(self) -> KDTree:
        return KDTree(self.numbers, balanced_tree=False)


def regroupings(size: int, depth: int = 3) -> Iterator[np.ndarray]:
    """The orders that flattening the same axes in another order gives."""
    line = np.arange(size)
    divisors = [d for d in range(2, size) if size % d == 0]
    for first in divisors:
        yield line.reshape(first, -1).T.ravel()
    for first, second in itertools.product(divisors, divisors if depth > 2 else ()):
        if size % (first * second) == 0 and first * second < size:
            for axes in ((0, 2, 1), (1, 0, 2), (2, 1, 0)):
                yield line.reshape(first, second, -1).transpose(axes).ravel()


def whole_overlap(ours: Profile, theirs: Profile, tolerance: float) -> list[Overlap]:
    """All of ours as all of theirs, in some order."""
    if len(ours) != len(theirs) or not (ours.is_usable and theirs.is_usable):
        return []
    # Scaled to 1, since a constant factor may stand before the product or after it.
    found = _aligned(ours.numbers / ours.scale, theirs.numbers / theirs.scale, tolerance)
    return [] if found is None else [found]


def _aligned(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> Overlap | None:
    same = np.arange(len(ours))

    def tried(order: np.ndarray) -> Overlap | None:
        if np.abs(ours[:_SAMPLED] - theirs[order[:_SAMPLED]]).max() > tolerance:
            return None
        error = float(np.abs(ours - theirs[order]).max())
        return Overlap(same, order, error) if error <= tolerance else None

    if found := tried(same):
        return found
    if np.abs(np.sort(ours, 0) - np.sort(theirs, 0)).max() > tolerance:
        return None
    # Features that are equal, as dead ones are, cannot be paired by value: prefer a regular order.
    return next(filter(None, map(tried, regroupings(len(ours)))), None)


def overlaps(ours: Profile, theirs: Profile, tolerance: float) -> list[Overlap]:
    """All features if possible, else the runs of them that both have."""
    if (whole := whole_overlap(ours, theirs, tolerance)) or not (
        ours.is_usable and theirs.is_usable
    ):
        return whole
    scale = min(ours.scale, theirs.scale)
    narrow, wide = sorted((ours, theirs), key=len)
    # Among many features, one alone is often near another by chance. A few in a row are not.
    ahead = np.arange(1, 2 + min(len(narrow) // _SAMPLED, _LONGEST_CHECK))
    starts = np.flatnonzero(narrow.live)[:: max(1, narrow.live.sum() // _SAMPLED)]
    gaps, nearest = wide.tree.query(narrow.numbers[starts], 1, 0, np.inf, tolerance * scale)
    is_near = np.isfinite(gaps)
    after = (
        each.numbers[np.minimum(i[is_near, None] + ahead, len(each) - 1)]
        for each, i in ((narrow, starts), (wide, nearest))
    )
    goes_on = np.abs(next(after) - next(after)).max((1, 2), initial=0) <= tolerance * scale
    if not (goes_on.any() or (gaps <= tolerance * scale / len(wide)).any()):
        return []
    live = np.flatnonzero(ours.live)
    gaps, nearest = theirs.tree.query(ours.numbers[live], 1, 0, np.inf, tolerance * scale)
    live, nearest, gaps = (each[np.isfinite(gaps)] for each in (live, nearest, gaps))
    found, is_open = [], np.ones(len(ours), bool)
    for shift, _ in Counter((nearest - live).tolist()).most_common(_MOST_RUNS):
        line = np.arange(max(0, -shift), min(len(ours), len(theirs) - shift))
        errors = np.abs(ours.numbers[line] - theirs.numbers[line + shift]).max(1) / scale
        fits = np.flatnonzero((errors <= tolerance) & is_open[line])
        for run in np.split(fits, np.flatnonzero(np.diff(fits) > 1) + 1):
            if ours.live[line[run]].sum() >= min(2, len(narrow)):
                found.append(Overlap(line[run], line[run] + shift, float(errors[run].max())))
                is_open[line[run]] = False
    # The rest one by one, if each is far nearer to one feature than chance would put it.
    single = is_open[live] & (gaps <= tolerance * scale / len(theirs))
    if single.any() and len(np.unique(nearest[single])) == single.sum():
        found.append(Overlap(live[single], nearest[single], float(gaps[single].max()) / scale))
    return found
