"""What the search has decided so far, and both models' values under it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bridge._match.products import Location
from bridge._match.side import Side
from bridge._match.slots import Site
from bridge._match.values import Fill, Values


class Choice(NamedTuple):
    """One way to fill some of the target's pieces.

    Attributes:
        ours: The set of those pieces; likewise `theirs`, the source's that it accounts for.
        pins: Source weights that the target has no place for, each held at its fill's offset.
        style: Equal for the same choice in another block.
    """

    ours: int = 0
    theirs: int = 0
    fills: Sequence[Fill] = ()
    pins: Sequence[Fill] = ()
    style: Hashable = None


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """A choice, after those of its `parent`. Going back is only taking up an earlier state.

    Attributes:
        assigned: The set of the target's pieces that are filled; likewise `used`, of the source's.
        located: Where the source reads the input of each of the target's sites.
    """

    parent: State | None
    choice: Choice
    assigned: int
    used: int
    located: Mapping[Site, Location]
    length: int = 0

    def then(self, choice: Choice, located: Mapping[Site, Location] | None = None) -> State:
        return State(
            self,
            choice,
            self.assigned | choice.ours,
            self.used | choice.theirs,
            {**self.located, **located} if located else self.located,
            self.length + 1,
        )

    def choices(self, since: State | None = None) -> list[Choice]:
        """In the order in which they were made."""
        return [state.choice for state in self._back_to(since)][::-1]

    def origin_of(self, ours: int) -> int:
        """The set of the source's pieces that went into one of the target's, if it is filled."""
        choices = (state.choice for state in self._back_to(None)) if ours & self.assigned else ()
        return next((choice.theirs for choice in choices if choice.ours & ours), 0)

    def _back_to(self, end: State | None) -> Iterator[State]:
        state: State | None = self
        while state is not None and state is not end:
            yield state
            state = state.parent


class Models:
    """Both sides, and their values at whichever state was last asked for.

    Attributes:
        own: Each side on its model's own arrays.
        optional: The source's pieces that a hint carries, and so need no place.
    """

    def __init__(
        self,
        sides: tuple[Side, Side],
        values: tuple[Values, Values],
        own: tuple[Values, Values],
        optional: int,
    ) -> None:
        self.source, self.target = sides
        self.values, self.own, self.optional = values, own, optional
        given = [p for p in self.target.pieces if all(map(values[1].is_given, p.slots))]
        self.start = self._current = State(None, Choice(), self.target.mask(given), 0, {})

    def unused(self, mask: int, state: State) -> int:
        """Those of a set of the source's pieces that still need a place."""
        return mask & ~state.used & ~self.optional

    def at(self, state: State) -> tuple[Values, Values]:
        old, new, added = self._current, state, []
        while old is not new:
            assert old.parent is not None or new.parent is not None
            if old.length >= new.length:
                for values, fills in zip(
                    self.values, (old.choice.pins, old.choice.fills), strict=True
                ):
                    for fill in fills:
                        values.remove(fill)
                old = old.parent or old
            else:
                added.append(new.choice)
                new = new.parent or new
        for choice in reversed(added):
            for values, fills in zip(self.values, (choice.pins, choice.fills), strict=True):
                for fill in fills:
                    values.add(fill)
        self._current = state
        return self.values
