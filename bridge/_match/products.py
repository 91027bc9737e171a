"""Filling units from units: any number of the target's from any number of the source's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bridge._graph.axes import Moved
from bridge._match.slots import Site
from bridge._match.units import Unit, Vector
from bridge._match.values import Fill, Place, Read
from bridge._match.views import Affine
from bridge._plan.factored import Line


class Location(NamedTuple):
    """Where the source reads a site's input.

    Attributes:
        rows: For each of its sites that does, pairs of our rows and its rows. There are none if
            either is in groups.
    """

    rows: Mapping[Site, list[tuple[np.ndarray, np.ndarray]]]


class Term(NamedTuple):
    site: Site
    rows: np.ndarray
    columns: np.ndarray


class Strip(NamedTuple):
    """Some columns of a unit. Each bias comes with its site and its positions for them."""

    terms: list[Term]
    biases: list[tuple[Site, Vector, np.ndarray]]
    constant: float

    @property
    def size(self) -> int:
        return len(self.terms[0].columns)

    def cut(self, part: Line) -> Strip:
        terms = [term._replace(columns=term.columns[part]) for term in self.terms]
        return Strip(terms, [(s, bias, at[part]) for s, bias, at in self.biases], self.constant)


class Way(NamedTuple):
    """Fills, with the biases that they place: the target's, and the source's."""

    fills: list[Fill]
    ours: list[Vector]
    theirs: list[Vector]


def folds(ours: Affine, theirs: Affine) -> list[Affine]:
    """A factor or shift on one side's weights is either folded in, or made up for elsewhere."""
    folded = Affine(theirs.scale / ours.scale, (theirs.offset - ours.offset) / ours.scale)
    is_none = abs(folded.scale - 1) < 1e-6 and abs(folded.offset) < 1e-12
    return [Affine()] if is_none else [folded, Affine()]


def _strip(unit: Unit, is_ordered: bool) -> Strip:
    terms = [Term(site, np.arange(site.rows), columns) for site, columns in unit.terms.items()]
    biases = [(site, bias, bias.positions) for site, bias in unit.biases]
    strip = Strip(terms, biases, unit.constant)  # type: ignore[arg-type]
    return strip.cut(unit.order) if is_ordered else strip


def _unsummed(strip: Strip, count: int) -> list[Strip]:
    """The terms of a sum over heads or experts, which the other model adds up later."""
    sites = np.concatenate([np.full(len(term.rows), i) for i, term in enumerate(strip.terms)])
    rows = np.concatenate([term.rows for term in strip.terms])
    return [
        Strip([strip.terms[i]._replace(rows=at[which == i]) for i in np.unique(which)], [], 0.0)
        for which, at in zip(np.split(sites, count), np.split(rows, count), strict=True)
    ]


def _cut_alike(ours: list[Strip], theirs: list[Strip]) -> Iterator[tuple[Strip, Strip]]:
    ours, theirs = list(ours), list(theirs)
    while ours:
        size = min(ours[0].size, theirs[0].size)
        yield ours[0].cut(slice(size)), theirs[0].cut(slice(size))
        for strips in (ours, theirs):
            strips[:1] = [strips[0].cut(slice(size, None))] if strips[0].size > size else []


def _paired_rows(
    ours: Strip, theirs: Strip, located: Mapping[Site, Location]
) -> list[tuple[Term, Term]] | None:
    """`None` if some of our rows are known to be elsewhere in the source."""

    def mask(term: Term) -> np.ndarray:
        found = np.zeros(term.site.rows, bool)
        found[term.rows] = True
        return found

    others = {term.site: (term, mask(term)) for term in theirs.terms}
    pairs, spare = [], []
    for term in ours.terms:
        is_open, is_known = mask(term), np.zeros(term.site.rows, bool)
        places = located[term.site].rows if term.site in located else {}
        for site, (here, there) in ((s, each) for s, found in places.items() for each in found):
            is_known[here] = True
            if site in others and (fits := is_open[here] & others[site][1][there]).any():
                other, is_free = others[site]
                is_open[here[fits]] = is_free[there[fits]] = False
                pairs.append((term._replace(rows=here[fits]), other._replace(rows=there[fits])))
        is_grouped = any(places.get(site) == [] for site in others)
        if (is_open & is_known).any() and not is_grouped:
            return None
        spare.append(term._replace(rows=np.flatnonzero(is_open)))
    # Rows whose input is unknown or still zero, as a first recurrent state is, pair up in order.
    left = [t._replace(rows=np.flatnonzero(free)) for t, free in others.values() if free.any()]
    for term in spare:
        left.sort(key=lambda other: _is_fed_back(other) != _is_fed_back(term))
        while len(term.rows):
            count = min(len(term.rows), len(left[0].rows))
            pairs.append(
                (term._replace(rows=term.rows[:count]), left[0]._replace(rows=left[0].rows[:count]))
            )
            term, rest = term._replace(rows=term.rows[count:]), left[0].rows[count:]
            left[:1] = [left[0]._replace(rows=rest)] if len(rest) else []
    return pairs


def _is_fed_back(term: Term) -> bool:
    """Whether its input is a recurrent state, which is of another kind at the first step."""
    return term.site.layers[0].input.kind != term.site.layers[-1].input.kind


def _place(term: Term) -> Place:
    return Place(term.site, term.site.shape, (_run(term.rows), _run(term.columns)))


def _run(line: np.ndarray) -> Line:
    """A slice for consecutive positions, which is far quicker."""
    is_run = line[-1] - line[0] == len(line) - 1 and (np.diff(line) == 1).all()
    return slice(int(line[0]), int(line[-1]) + 1) if is_run else line


def copy(ours: Place, theirs: Place, affine: Affine, term: int = 0) -> Fill:
    def take(read: Read[Moved]) -> Moved:
        return theirs.of(read(theirs.slot))

    return Fill(ours, (theirs.slot,), take, *affine, term)


def _biases(ours: Strip, theirs: Strip, twins: set[tuple[Site, Site]]) -> Way:
    """Where only one side has any, they are left to be placed or dropped as vectors."""
    shift = theirs.constant - ours.constant
    if not ours.biases or not (theirs.biases or shift):
        return Way([], [], [])
    remaining, paired = list(theirs.biases), [[] for _ in ours.biases]  # type: ignore[var-annotated]
    for by_site in (True, False):
        for (site, _, _), sources in zip(ours.biases, paired, strict=True):
            fitting = (i for i, b in enumerate(remaining) if not by_site or (site, b[0]) in twins)
            if not sources and (i := next(fitting, None)) is not None:
                sources.append(remaining.pop(i))
    paired[0] += remaining
    for sign, strip in ((1, theirs), (-1, ours)):
        shift += sign * sum(bias.slot.used.offset for _, bias, _ in strip.biases)
    fills = []
    for (_, bias, positions), sources in zip(ours.biases, paired, strict=True):
        place, factor = _flat(bias, positions), bias.slot.used.scale
        if not sources:
            fills.append(Fill(place, offset=shift / factor))
        for term, (_, other, at) in enumerate(sources):
            affine = Affine(other.slot.used.scale / factor, 0.0 if term else shift / factor)
            fills.append(copy(place, _flat(other, at), affine, term))
        shift = 0.0
    return Way(fills, [bias for _, bias, _ in ours.biases], [bias for _, bias, _ in theirs.biases])


def _flat(bias: Vector, positions: np.ndarray) -> Place:
    return Place(bias.slot, (bias.slot.addresses.size,), (_run(positions),))


def ways(
    ours: Sequence[Unit], theirs: Sequence[Unit], located: Mapping[Site, Location], is_relaxed: bool
) -> Iterator[Way]:
    """Both hold as many weights. The columns go as they lie, or as their consumers read them."""
    rows = ours[0].rows, theirs[0].rows
    count = max(rows) // min(rows)
    if max(rows) % min(rows) or (count > 1 and len((theirs, ours)[rows[0] > rows[1]]) > 1):
        return
    is_plain = all((np.diff(unit.order) == 1).all() for unit in (*ours, *theirs))
    is_same = len(ours) == len(theirs) == 1 and np.array_equal(ours[0].order, theirs[0].order)
    for is_ordered in (False,) if is_plain or is_same else (False, True):
        strips = [[_strip(unit, is_ordered) for unit in units] for units in (ours, theirs)]
        if count > 1:
            strips[rows[0] < rows[1]] = _unsummed(strips[rows[0] < rows[1]][0], count)
        matched = [(a, b, _paired_rows(a, b, located)) for a, b in _cut_alike(*strips)]
        if any(pairs is None for _, _, pairs in matched):
            return
        blocks = [pair for _, _, pairs in matched for pair in pairs or ()]
        biases = [
            _biases(a, b, {(x.site, y.site) for x, y in pairs or ()}) for a, b, pairs in matched
        ]
        options = [folds(a.site.used, b.site.used) for a, b in blocks]
        for variant in range(max(map(len, options))):
            fills = [
                copy(_place(a), _place(b), fold[-variant])
                for (a, b), fold in zip(blocks, options, strict=True)
            ]
            rest = (list(itertools.chain(*each)) for each in zip(*biases, strict=True))
            way = Way([*fills, *next(rest)], next(rest), next(rest))
            yield way
            if is_relaxed and all(_is_a_plain_gate(unit) for unit in (*ours, *theirs)):
                yield way._replace(fills=[f._replace(scale=-f.scale) for f in way.fills])


def _is_a_plain_gate(unit: Unit) -> bool:
    """One model's gate may be 1 minus the other's, which is the same gate with negated weights."""
    is_shifted = unit.constant or any(bias.slot.used.offset for _, bias in unit.biases)
    return unit.fate[:1] == ("logistic",) and not is_shifted
