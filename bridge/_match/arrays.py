"""Filling pieces as whole arrays, with their axes in any order."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from bridge._graph.axes import Moved
from bridge._graph.indexmap import IndexMap, transpositions
from bridge._graph.lowrank import LARGE
from bridge._match.products import folds
from bridge._match.units import NEUTRAL, Piece, Unit, Vector
from bridge._match.values import Fill, Place, Read
from bridge._match.views import Affine
from bridge._plan.factored import Shape

_MOST_AXES = 4
# Tables keep a few first rows for padding and the like.
_LARGEST_OFFSET = 8


def place_of(piece: Piece) -> Place:
    """A unit must have one term."""
    if isinstance(piece, Unit):
        ((site, columns),) = piece.terms.items()
        return Place(site, site.shape, (slice(None), columns))
    if piece.positions is None:
        return Place(piece.slot, piece.shape)
    return Place(piece.slot, (piece.slot.addresses.size,), (piece.positions,))


def _stacked(pieces: Sequence[Piece]) -> Shape:
    return pieces[0].shape if len(pieces) == 1 else (len(pieces), *pieces[0].shape)


def _layouts(theirs: Shape, ours: Shape) -> list[IndexMap]:
    """If no order of the axes fits, some are split or merged."""
    found = list(transpositions(theirs, ours))
    if found or math.prod(ours) >= LARGE or max(len(theirs), len(ours)) > _MOST_AXES:
        return found or [IndexMap.reshaping(ours)]
    found = [IndexMap(theirs, axes, ours) for axes in itertools.permutations(range(len(theirs)))]
    for axes in list(itertools.permutations(range(len(ours))))[1:]:
        grid = tuple(ours[axis] for axis in axes)
        found.append(IndexMap(grid, tuple(np.argsort(axes).tolist()), ours))
    return found


def _affines(ours: Piece, theirs: Piece, is_relaxed: bool) -> list[Affine]:
    found = folds(ours.slots[0].used, theirs.slots[0].used)
    roles = {piece.role if isinstance(piece, Vector) else "" for piece in (ours, theirs)}
    if "under a root" in roles:
        return [Affine()]  # Folding a number into a variance would be right in eval only.
    if roles == {"subtracted"}:  # One side may negate and add, where the other subtracts.
        found.sort(key=lambda affine: affine.scale < 0)
    if is_relaxed and roles == {"multiplied"}:
        found += [Affine(1.0, 1.0), Affine(1.0, -1.0)]  # As in `x + x * w`.
    return found


def ways(
    ours: Sequence[Piece],
    theirs: Sequence[Piece],
    is_relaxed: bool = False,
    order: np.ndarray | None = None,
) -> Iterator[list[Fill]]:
    """Both hold as many weights. With an `order`, a line of that length is taken in it."""
    sources = [place_of(piece) for piece in theirs]
    places = [place_of(piece) for piece in ours]
    layouts = _layouts(_stacked(theirs), _stacked(ours))
    if order is not None and _stacked(theirs) == order.shape:
        layouts = [IndexMap(order.shape, (0,), _stacked(ours), order)]

    def take(layout: IndexMap, member: int, read: Read[Moved]) -> Moved:
        members = [source.of(read(source.slot)) for source in sources]
        # `Addresses` go through NumPy's layout functions as arrays do.
        array = layout.apply(members[0] if len(members) == 1 else cast(Moved, np.stack(members, 0)))
        return (array[member] if len(places) > 1 else array).reshape(places[member].shape)

    slots = tuple(source.slot for source in sources)
    for layout, affine in itertools.product(layouts, _affines(ours[0], theirs[0], is_relaxed)):
        yield [
            Fill(place, slots, functools.partial(take, layout, i), *affine)
            for i, place in enumerate(places)
        ]


def at_an_offset(ours: Vector, theirs: Vector) -> Iterator[list[Fill]]:
    """Two tables that end together, of which one has a few more rows at its start."""
    if len(ours.shape) != len(theirs.shape) or any(v.positions is not None for v in (ours, theirs)):
        return
    for axes in itertools.permutations(range(len(ours.shape))) if len(ours.shape) > 1 else ():
        gaps = [theirs.shape[axis] - size for axis, size in zip(axes, ours.shape, strict=True)]
        if np.count_nonzero(gaps) != 1 or abs(sum(gaps)) > _LARGEST_OFFSET:
            continue

        def take(read: Read[Moved], axes: Shape = axes, gaps: list[int] = gaps) -> Moved:
            table = read(theirs.slot).reshape(theirs.shape).transpose(axes)
            return table[tuple(slice(max(gap, 0), None) for gap in gaps)]

        place = Place(ours.slot, ours.shape, tuple(slice(max(-gap, 0), None) for gap in gaps))
        for affine in folds(ours.slot.used, theirs.slot.used):
            yield [Fill(place, (theirs.slot,), take, *affine)]


def neutral_value(vector: Vector) -> float | None:
    """As stored: zeros for a bias, and ones for a scale."""
    if vector.role not in NEUTRAL or len(vector.shape) > 1:
        return None
    return (NEUTRAL[vector.role] - vector.slot.used.offset) / vector.slot.used.scale + 0.0
