"""The ways in which one unit of the target could be filled from the source."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bridge._match.machine import read
from bridge._match.side import Side
from bridge._match.sites import Site, Vector
from bridge._match.trace import Node
from bridge._match.units import Bias, Unit

_CHUNK = 2**21
NEUTRAL = {"added": 0.0, "multiplied": 1.0}
# For each source site that reads the same input: pairs of the target's rows and the source's.
Located = dict[Site, list[tuple[np.ndarray, np.ndarray]]]


class Copy(NamedTuple):
    """`target = scale * source + offset`, by address. Without a source, just the offset."""

    target: np.ndarray
    source: np.ndarray | None
    scale: float = 1.0
    offset: float = 0.0
    adds: bool = False  # Whether it adds to an earlier copy, as a second bias does.

    def values(self, store: np.ndarray) -> Any:
        if self.source is None:
            return self.offset
        found = read(store, self.source)
        return found if (self.scale, self.offset) == (1, 0) else found * self.scale + self.offset


def _run(indices: np.ndarray) -> np.ndarray | slice:
    """A slice for consecutive indices, which keeps the addresses a view."""
    is_run = (np.diff(indices) == 1).all()
    return slice(indices[0], indices[-1] + 1) if is_run else indices


class Block(NamedTuple):
    """Part of one matrix that goes into another. Addresses are made on demand, in chunks."""

    target: Site
    target_rows: np.ndarray
    target_columns: np.ndarray
    source: Site
    source_rows: np.ndarray
    source_columns: np.ndarray
    scale: float
    offset: float

    def copies(self) -> Iterator[Copy]:
        ours, theirs = self.target.matrix(), self.source.matrix()
        step = max(1, _CHUNK // len(self.target_columns))
        for start in range(0, len(self.target_rows), step):
            rows = slice(start, start + step)
            yield Copy(
                ours[_run(self.target_rows[rows])][:, _run(self.target_columns)],
                theirs[_run(self.source_rows[rows])][:, _run(self.source_columns)],
                *(self.scale, self.offset),
            )


class Whole(NamedTuple):
    """One view that goes into another, with the source's axes permuted."""

    sides: tuple[Side, Side]
    target: Node
    source: Node
    axes: tuple[int, ...]
    order: np.ndarray | None
    scale: float
    offset: float

    def copies(self) -> Iterator[Copy]:
        ours = self.sides[0].machine.addresses(self.target).reshape(-1)
        theirs = (
            self.sides[1].machine.addresses(self.source).squeeze().transpose(self.axes).reshape(-1)
        )
        theirs = theirs if self.order is None else theirs[self.order]
        for start in range(0, len(ours), _CHUNK):
            a, b = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
            stored = slice(None) if min(a.min(), b.min()) >= 0 else (a >= 0) & (b >= 0)
            yield Copy(a[stored], b[stored], self.scale, self.offset)


@dataclasses.dataclass
class Choice:
    """One way to fill a unit.

    Attributes:
        source: The number of the source's unit, or `None` if it is filled with a constant.
        dropped: The source's biases that have no place in the target.
    """

    source: int | None
    parts: list[Block | Whole | Copy]
    dropped: list[Bias] = dataclasses.field(default_factory=list)
    overreaches: bool = False  # It takes more of the source than that one unit.

    def copies(self) -> Iterator[Copy]:
        for part in self.parts:
            yield from [part] if isinstance(part, Copy) else part.copies()


def _folds(ours: tuple[float, float], theirs: tuple[float, float]) -> list[tuple[float, float]]:
    """A factor or shift on one side's weights is either folded in, or made up for elsewhere."""
    folded = (theirs[0] / ours[0], (theirs[1] - ours[1]) / ours[0])
    return [(1.0, 0.0)] if np.allclose(folded, (1, 0), 1e-6, 1e-12) else [folded, (1.0, 0.0)]


def _pair_rows(
    ours: Unit, theirs: Unit, located: dict[Site, Located | None], known: dict[Site, np.ndarray]
) -> list[tuple[Site, np.ndarray, Site, np.ndarray]] | None:
    free = {site: np.ones(site.rows, bool) for site in theirs.terms}
    pairs, spare = [], []
    for site in ours.terms:
        open_rows = np.ones(site.rows, bool)
        for other, matches in (located.get(site) or {}).items():
            for our_rows, their_rows in matches if other in free else ():
                if open_rows[our_rows].all() and free[other][their_rows].all():
                    open_rows[our_rows] = free[other][their_rows] = False
                    pairs.append((site, our_rows, other, their_rows))
        if site in known and (open_rows & known[site]).any():
            return None
        spare.append((site, np.flatnonzero(open_rows)))
    # Rows whose input is still zero, as a first recurrent state is, pair up in order.
    left = [(site, np.flatnonzero(rows)) for site, rows in free.items() if rows.any()]
    for site, rows in spare:
        while len(rows):
            other, available = left.pop(0)
            count = min(len(rows), len(available))
            pairs.append((site, rows[:count], other, available[:count]))
            rows = rows[count:]
            left[:0] = [(other, available[count:])] if count < len(available) else []
    return pairs


def _bias_copies(
    ours: Unit, theirs: Unit, orders: tuple[np.ndarray, np.ndarray], twins: set[tuple[Site, Site]]
) -> list[Copy]:
    if not ours.biases:
        return []
    remaining = list(theirs.biases)
    paired: list[list[Bias]] = [[] for _ in ours.biases]
    for by_site in (True, False):
        for bias, sources in zip(ours.biases, paired, strict=True):
            fitting = [
                i for i, b in enumerate(remaining) if not by_site or (bias.site, b.site) in twins
            ]
            if fitting and not sources:
                sources.append(remaining.pop(fitting[0]))
    paired[0] += remaining
    shift = theirs.constant - ours.constant
    shift += sum(b.affine[1] for b in theirs.biases) - sum(b.affine[1] for b in ours.biases)
    copies = []
    for bias, sources in zip(ours.biases, paired, strict=True):
        target, factor = bias.addresses[orders[0]], bias.affine[0]
        each: list[Bias | None] = [*sources] or [None]
        for i, source in enumerate(each):
            addresses, scale = (
                (source.addresses[orders[1]], source.affine[0]) if source else (None, factor)
            )
            copies.append(Copy(target, addresses, scale / factor, shift / factor, i > 0))
            shift = 0.0
    return copies


def unit_choices(
    ours: Unit,
    theirs: Unit,
    number: int,
    located: dict[Site, Located | None],
    known: dict[Site, np.ndarray],
) -> Iterator[Choice]:
    """Ways to fill `ours` from `theirs`."""
    sizes = [(unit.size, sum(site.rows for site in unit.terms)) for unit in (ours, theirs)]
    pairs = _pair_rows(ours, theirs, located, known) if sizes[0] == sizes[1] else None
    if pairs is None:
        return
    plain = np.arange(ours.size)
    orders = [(plain, plain)] + [(ours.order, theirs.order)] * (
        not np.array_equal(ours.order, theirs.order)
    )
    folds = [_folds(site.view.affine, other.view.affine) for site, _, other, _ in pairs]
    for order, variant in itertools.product(orders, range(max(map(len, folds)))):
        blocks: list[Block | Whole | Copy] = [
            Block(
                site,
                rows,
                ours.terms[site][order[0]],
                other,
                their_rows,
                theirs.terms[other][order[1]],
                *fold[-variant],
            )
            for (site, rows, other, their_rows), fold in zip(pairs, folds, strict=True)
        ]
        biases = _bias_copies(ours, theirs, order, {(site, other) for site, _, other, _ in pairs})
        yield Choice(number, [*blocks, *biases], [] if ours.biases else theirs.biases)


def squeezed(node: Node) -> tuple[int, ...]:
    return tuple(size for size in node.shape if size != 1)


def layouts(ours: tuple[int, ...], theirs: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The permutations of their axes worth trying, the likeliest first."""
    every = (
        list(itertools.permutations(range(len(theirs))))
        if len(theirs) < 6
        else [tuple(range(len(theirs)))]
    )
    return [axes for axes in every if tuple(theirs[i] for i in axes) == ours] or every


def vector_choices(
    sides: tuple[Side, Side],
    ours: Vector,
    theirs: Vector,
    number: int,
    relaxed: bool,
    order: np.ndarray | None,
) -> Iterator[Choice]:
    folds = _folds(ours.affine, theirs.affine)
    if "under a root" in (ours.role, theirs.role):
        folds = [(1.0, 0.0)]  # Folding an epsilon into a variance would be right in eval only.
    elif relaxed and ours.role == theirs.role == "multiplied":
        folds += [(1.0, 1.0), (1.0, -1.0)]  # As in `x + x * w`.
    alike = ((a, b) for a in ours.extents for b in theirs.extents if a.size == b.size)
    if (extents := next(alike, None)) is None:
        return
    a, b = extents
    regroup = order if order is not None and squeezed(b) == (len(order),) else None
    for axes, fold in itertools.product(layouts(squeezed(a), squeezed(b)), folds):
        yield Choice(
            number,
            [Whole(sides, a, b, axes, regroup, *fold)],
            overreaches=b is not theirs.extents[0],
        )


def neutral_choice(side: Side, ours: Vector) -> list[Choice]:
    """Zeros for a bias, or ones for a scale, that the source does not have."""
    if ours.role not in NEUTRAL or len(squeezed(ours.extents[0])) > 1:
        return []
    addresses = side.machine.addresses(ours.extents[0]).ravel()
    value = (NEUTRAL[ours.role] - ours.affine[1]) / ours.affine[0]
    return [Choice(None, [Copy(addresses[addresses >= 0], None, 1.0, value + 0.0)])]
