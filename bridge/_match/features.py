"""Recognising a product's input in the other model, and the order of its features."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bridge._graph.axes import grouped
from bridge._match.machine import move
from bridge._match.sites import Site, as_features, input_of
from bridge._match.trace import Node


class Segment(NamedTuple):
    """Rows of a site's matrix, as `[window, features]`, and where their inputs are."""

    rows: np.ndarray
    features: slice | None  # `None` for the patches of a convolution that tiles its input.
    is_whole: bool


def segments_of(site: Site) -> list[Segment]:
    """All rows, then each block of rows if the input is a concatenation."""
    use, rows = site.uses[0], np.arange(site.rows).reshape(site.window, site.width)
    segments = [Segment(rows, slice(None), True)]
    if site.groups > 1:
        return segments
    if site.window > 1 and _patch_shape(use):
        segments.append(Segment(rows.reshape(1, -1), None, True))

    def origins(node: Node, depth: int) -> np.ndarray:
        if depth and node.op in (
            "reshape",
            "transpose",
            "squeeze",
            "broadcast_in_dim",
            "concatenate",
        ):
            return move(node, lambda each: origins(each, depth - 1))
        return np.broadcast_to(np.int32(next(counter)), node.shape)

    counter = itertools.count()
    labels = origins(input_of(use), 4)
    if next(counter) > 1:
        edges = [0, *(np.flatnonzero(np.diff(as_features(use, labels)[0])) + 1), site.width]
        if 2 < len(edges) < 10:
            segments += [
                Segment(rows[:, a:b], slice(a, b), False) for a, b in itertools.pairwise(edges)
            ]
    return segments


def _patch_shape(use: Node) -> list[int] | None:
    params = use.params
    window = tuple(use.inputs[1].shape[i] for i in params["dimension_numbers"][1][2:])
    sizes = [use.inputs[0].shape[i] for i in params["dimension_numbers"][0][2:]]
    plain = not np.any(params["padding"]) and {
        *params["lhs_dilation"],
        *params["rhs_dilation"],
    } == {1}
    if not plain or window != tuple(params["window_strides"]) or np.any(np.mod(sizes, window)):
        return None
    return [part for n, k in zip(sizes, window, strict=True) for part in (n // k, k)]


def profile(site: Site, uses: list[Node], segment: Segment) -> np.ndarray:
    """Four numbers for each feature, which ignore zeros (padding) and the order of positions."""
    parts = []
    for use in uses:
        value = site.machine.value(input_of(use))
        values = as_features(
            use, value.real + 0.7 * value.imag if value.dtype.kind == "c" else value
        )
        if segment.features is None:
            split = values.reshape(-1, *(_patch_shape(use) or ()), site.width)
            within = [*range(2, split.ndim, 2), split.ndim - 1]
            parts.append(grouped(split, [0, *range(1, split.ndim - 1, 2)], within))
        else:
            parts.append(values[:, segment.features])
    values = np.concatenate(parts).astype(np.float32, copy=False)
    above, below = np.maximum(values, 0), np.maximum(-values, 0)
    sums = np.stack([above.sum(0, np.float64), below.sum(0, np.float64)], 1)
    peaks = np.stack([above.max(0, initial=0), below.max(0, initial=0)], 1)
    # Scaled to 1, since a constant factor may stand before the product or after it.
    with np.errstate(all="ignore"):
        return np.concatenate([part / (part.max() or 1) for part in (sums, peaks)], 1)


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


def align(
    ours: np.ndarray, theirs: np.ndarray, tolerance: float, reorder: bool
) -> tuple[np.ndarray, float] | None:
    """For each of our features its place among theirs, and the largest difference."""
    if ours.shape != theirs.shape:
        return None
    if (error := float(np.abs(ours - theirs).max())) <= tolerance:
        return np.arange(len(ours)), error
    if not reorder or not np.abs(np.sort(ours, 0) - np.sort(theirs, 0)).max() <= tolerance:
        return None
    # Features that are equal, as dead ones are, cannot be paired by value: prefer a regular order.
    for order in regroupings(len(ours)):
        if (error := float(np.abs(ours - theirs[order]).max())) <= tolerance:
            return order, error
    mix = np.array([1, -0.7, 0.3, -0.2])
    if np.diff(np.sort(ours @ mix)).min() > tolerance:
        order = np.argsort(theirs @ mix)[np.argsort(np.argsort(ours @ mix))]
        if (error := float(np.abs(ours - theirs[order]).max())) <= tolerance:
            return order, error
    return None
