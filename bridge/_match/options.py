"""The ways in which one piece of the target could be filled, the likeliest first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bridge._graph.indexmap import transpositions
from bridge._graph.nodes import Kind, Node, ancestors, only_moves, unmoved
from bridge._match import arrays, products
from bridge._match.side import Side, bits
from bridge._match.state import Choice, Models, State
from bridge._match.units import Piece, Unit, Vector
from bridge._match.values import Fill
from bridge._match.views import Affine
from bridge._plan.factored import densely

# How many of the source's arrays or constants of the right size are tried.
_NEAREST = 8
# After this many pieces that lie deeper, none at the current depth is expected.
_LOOK_AHEAD = 64


class Rule(NamedTuple):
    """How far afield to look.

    Attributes:
        is_relaxed: Whether weights may change their role, or be constants on one side.
        order: Another order for the elements of vectors of its length.
    """

    is_relaxed: bool = False
    order: np.ndarray | None = None


def _size(piece: Piece) -> int:
    return math.prod(piece.shape)


class Options:
    """Lists choices.

    Attributes:
        habits: The style that last worked for each kind of piece. Blocks repeat, so it goes first.
    """

    def __init__(self, models: Models, hints: Mapping[str, str]) -> None:
        self._models, self._hints = models, hints
        self._source, self._target = models.source, models.target
        self.habits: dict[Hashable, Hashable] = {}
        self._reused = self._source.mask(
            [p for p in self._source.pieces if isinstance(p, Vector) and p.is_reused]
        )

    def remember(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            for i in bits(choice.ours):
                self.habits[self._target.kinds[self._target.pieces[i]]] = choice.style

    def of(self, piece: Piece, state: State, rule: Rule) -> list[Choice]:
        found = list(self._products(piece, state, rule)) if isinstance(piece, Unit) else []
        made_up = list(self._made_up(piece, state, rule)) if isinstance(piece, Vector) else []
        if isinstance(piece, Vector) and piece.positions is not None:
            found, made_up = made_up, []  # Its unit was filled from one that has no bias.
        found += [*self._arrays(piece, state, rule), *made_up]
        habit = self.habits.get(self._target.kinds[piece])
        found.sort(key=lambda choice: (bool(choice.theirs & state.used), choice.style != habit))
        return [self._unhinted(choice) for choice in found if self._obeys_hints(choice)]

    def is_hinted(self, piece: Piece) -> bool:
        return any(path in self._hints for slot in piece.slots for path in slot.paths)

    def _obeys_hints(self, choice: Choice) -> bool:
        for fill in choice.fills if self._hints else ():
            read = {path for slot in fill.sources for path in slot.paths}
            wanted = [self._hints.get(str(path)) for path in fill.place.slot.paths]
            if all(wanted) and read.isdisjoint(wanted):
                return False
        return True

    def _unhinted(self, choice: Choice) -> Choice:
        is_given = self._models.values[1].is_given
        return choice._replace(fills=[f for f in choice.fills if not is_given(f.place.slot)])

    def _ready(self, mask: int, state: State) -> Iterator[Piece]:
        """Those of a set of the source's pieces that come after no product without a place."""
        source, waiting = self._source, 0
        for piece in (source.pieces[i] for i in bits(mask)):
            before = source.owners.get(piece, 0)
            for node in piece.anchor.inputs:
                before |= source.upstream[node]
            if not self._models.unused(before & source.units & ~source.mask([piece]), state):
                yield piece
            elif (waiting := waiting + 1) > _LOOK_AHEAD:
                return

    def _groups(
        self, ours: Piece, theirs: Piece, state: State
    ) -> list[tuple[list[Piece], list[Piece]]]:
        """Pieces on each side with as many weights: each of the two with its siblings, or alone."""
        a, b = _size(ours), _size(theirs)
        is_used = state.used & self._source.mask([theirs])
        here = _open_siblings(self._target, ours, state.assigned)
        there = _open_siblings(self._source, theirs, 0 if is_used else state.used)
        counts = [(len(here), len(there)), (max(1, b // a), max(1, a // b))]
        return [
            (here[:i], there[:j])
            for i, j in dict.fromkeys(counts)
            if a * i == b * j and i <= len(here) and j <= len(there)
        ]

    def _products(self, ours: Unit, state: State, rule: Rule) -> Iterator[Choice]:
        source, twins = self._source, 0
        for site in ours.terms:
            for other in state.located[site].rows if site in state.located else ():
                twins |= source.in_slot[other]
        others = [source.pieces[i] for i in bits(twins)]
        if not twins or rule.is_relaxed:
            others += self._ready(source.units & ~state.used & ~twins, state)
        units = [unit for unit in others if isinstance(unit, Unit)]
        for theirs in sorted(units, key=lambda unit: unit.fate != ours.fate):
            ways = (
                (groups, way)
                for groups in self._groups(ours, theirs, state)
                for way in products.ways(*groups, state.located, rule.is_relaxed)  # type: ignore[arg-type]
            )
            for number, (groups, way) in enumerate(ways):
                placed = self._target.mask(way.ours) & state.assigned
                shared = {bias.slot for bias in way.ours if placed & self._target.mask([bias])}
                yield Choice(
                    self._target.mask([*groups[0], *way.ours]),
                    source.mask([*groups[1], *way.theirs]),
                    [fill for fill in way.fills if fill.place.slot not in shared],
                    style=("product", source.kinds[theirs], number),
                )

    def _arrays(self, ours: Piece, state: State, rule: Rule) -> Iterator[Choice]:
        if isinstance(ours, Unit) and len(ours.terms) > 1:
            return
        source, count = self._source, 0
        is_open = ((1 << len(source.pieces)) - 1) & ~state.used
        reused = (source.pieces[i] for i in bits(self._reused & state.used))
        others = [*self._ready(is_open, state), *reused]
        others = [p for p in others if isinstance(p, Vector) or len(p.terms) == 1]
        ranked = [
            (rank, p) for p in others if (rank := self._unlikeness(ours, p, rule)) is not None
        ]
        # Of two norms side by side, take the one after the layer that ours comes after.
        before = state.origin_of(self._target.units_before(ours))
        ranked.sort(key=lambda each: (each[0], not source.units_before(each[1]) & before))
        for _, theirs in ranked:
            ways = [
                (groups, fills)
                for groups in self._groups(ours, theirs, state)
                for fills in arrays.ways(*groups, *rule)
            ]
            if isinstance(ours, Vector) and isinstance(theirs, Vector):
                ways += [(([ours], [theirs]), fills) for fills in arrays.at_an_offset(ours, theirs)]
            choices = [
                Choice(
                    self._target.mask(here),
                    source.mask(there),
                    fills,
                    style=("array", source.kinds[theirs], number),
                )
                for number, ((here, there), fills) in enumerate(ways)
            ]
            yield from choices
            if (count := count + bool(choices)) >= _NEAREST and not self.is_hinted(ours):
                return

    def _unlikeness(self, ours: Piece, theirs: Piece, rule: Rule) -> int | None:
        """`None` if the two are too unlike to try under this rule."""
        if isinstance(ours, Vector) and isinstance(theirs, Vector):
            is_alike = self._target.is_parameter(ours.slot) == self._source.is_parameter(
                theirs.slot
            )
            if is_alike and ours.role == theirs.role:
                return 0
            # A plain function, for one, has its running statistics among its parameters.
            if ours.role == theirs.role and ours.role in ("subtracted", "under a root"):
                return 1
        vectors = [piece for piece in (ours, theirs) if isinstance(piece, Vector)]
        if vectors and all(len(vector.shape) > 1 for vector in vectors):
            return 1
        return 2 if rule.is_relaxed or self.is_hinted(ours) else None

    def _made_up(self, ours: Vector, state: State, rule: Rule) -> Iterator[Choice]:
        """Weights that the source lacks: they have no effect, or are a constant there."""
        place, mask = arrays.place_of(ours), self._target.mask([ours])
        neutral = arrays.neutral_value(ours)
        if neutral is not None and self._target.is_parameter(ours.slot):
            yield Choice(mask, 0, [Fill(place, offset=neutral)], style="neutral")
        if not rule.is_relaxed:
            return
        if self._models.own[1].is_given(ours.slot):
            value = densely(place.of(self._models.own[1].weights(ours.slot)))
            yield Choice(mask, 0, [Fill(place, offset=value)], style="own")
        scale, offset = ours.slot.used
        for number, node in enumerate(itertools.islice(self._constants(ours, state), _NEAREST)):
            value = self._source.views.constants.value(node)
            for layout in transpositions(node.shape, ours.shape):
                stored = ((layout.apply(value) - offset) / scale).reshape(place.shape)
                yield Choice(mask, 0, [Fill(place, offset=stored)], style=("constant", number))

    def _constants(self, ours: Vector, state: State) -> Iterator[Node]:
        """The source's constants of this size up to the current depth, the latest first."""
        source, seen, size = self._source, set(), _size(ours)
        for use in reversed(source.nodes):
            if use.kind is Kind.CONSTANT or self._models.unused(
                source.upstream[use] & source.units, state
            ):
                continue
            constants = ancestors(x for x in use.inputs if x.kind is Kind.CONSTANT)
            for node in reversed(constants):
                is_number = node.is_float and node.dtype.kind != "c" and "role" not in node.params
                is_new = node not in seen and not (only_moves(node) and node.inputs[0].size == size)
                if is_number and is_new and node.size == size and unmoved(node).size >= size:
                    seen.add(node)
                    yield node

    def pins(self, mask: int, recent: Sequence[Choice], rule: Rule) -> Iterator[Choice]:
        """Ways to do without a set of the source's vectors, after these choices."""
        source, own = self._source, self._models.own[0]
        vectors = [p for i in bits(mask) if isinstance(p := source.pieces[i], Vector)]
        made_up = [
            piece
            for choice in recent
            if not choice.theirs
            for i in bits(choice.ours)
            if isinstance(piece := self._target.pieces[i], Vector)
        ]

        def held(vector: Vector, value: float | np.ndarray) -> Fill:
            place = arrays.place_of(vector)
            return products.copy(place, place, Affine(-1.0))._replace(offset=value)

        # What is made up on one side and dropped on the other was misplaced, and is not missing.
        neutral = [
            None if any(v.role == other.role for other in made_up) else arrays.neutral_value(v)
            for v in vectors
        ]
        if None not in neutral:
            pins = [held(v, value or 0.0) for v, value in zip(vectors, neutral, strict=True)]
            yield Choice(0, mask, pins=pins, style="neutral")
        is_misplaced = any((v.role, v.shape) == (o.role, o.shape) for v in vectors for o in made_up)
        if rule.is_relaxed and not is_misplaced and all(own.is_given(v.slot) for v in vectors):
            pins = [held(v, densely(arrays.place_of(v).of(own.weights(v.slot)))) for v in vectors]
            yield Choice(0, mask, pins=pins, style="own")


def _open_siblings(side: Side, first: Piece, taken: int) -> list[Piece]:
    """Those that are not taken, if `first` is the first of them. Otherwise it is alone."""
    found = [piece for piece in side.siblings[first] if not taken >> side.number[piece] & 1]
    return found if found and found[0] is first else [first]
