"""From the search's choices to a recipe for each of the target's arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bridge._graph.indexmap import transpositions
from bridge._match import formulas
from bridge._match.formulas import Formula, Recipe, steps_of
from bridge._match.recipes import LARGEST_LITERAL, Inexpressible
from bridge._match.slots import Slot
from bridge._match.state import Choice
from bridge._match.values import Fill
from bridge._plan.addresses import Addresses
from bridge._plan.entries import Requirement
from bridge._plan.infer import steps_for
from bridge._plan.inverse import equal_to, literal
from bridge._plan.steps import Steps


class Placement(NamedTuple):
    """Choices, with where each slot is in its model's arrays."""

    choices: Sequence[Choice]
    addresses: Callable[[Slot], Addresses]


class Derivation:
    """The choices, gathered by array. Each list has paths.

    Attributes:
        steps: The recipe of each of the target's arrays that has one.
        problems: Why others have none, where more can be said than that.
        invented: The target's that are filled so as to have no effect, at least in part.
        padded: The target's of which a part is never read, and is filled with zeros.
        constant: The target's that the source holds as constants.
        kept: The target's that need no recipe, and keep their own values.
        taken: The source's that are accounted for.
        cut: The source's of which a part is never read, and is dropped.
        held: The source's that the target holds as constants.
    """

    def __init__(self, placements: Iterable[Placement], is_zero: Callable[[str], bool]) -> None:
        self.steps: dict[str, Steps] = {}
        self.requirements: list[Requirement] = []
        self.problems: list[str] = []
        self.invented: list[str] = []
        self.padded: list[str] = []
        self.constant: list[str] = []
        self.kept: list[str] = []
        self.held: list[str] = []
        self.taken: set[str] = set()
        # By array, and then by the number of the term in a sum.
        self._landed: dict[Hashable, dict[int, list[Addresses]]] = defaultdict(dict)
        self._read: dict[Hashable, list[Addresses]] = defaultdict(list)
        for choices, addresses in placements:
            for choice in choices:
                for fill in choice.fills:
                    self._record(fill, addresses, choice.style == "neutral")
                for pin in choice.pins:
                    self._require(pin, pin.place.of(addresses(pin.place.slot)))
        for formula in [name for name in self._landed if isinstance(name, Formula)]:
            self._solve(formula, is_zero)
        for path in self._landed:
            self._close(str(path))
        self.cut = [
            name
            for name, parts in self._read.items()
            if isinstance(name, str) and not Addresses.overlaid(parts).is_whole()
        ]

    def _land(self, name: Hashable, addresses: Addresses, term: int = 0) -> None:
        self._landed[name].setdefault(term, []).append(addresses)

    def _take(self, addresses: Addresses) -> None:
        if (whole := addresses.whole_array()) is not None:
            self._read[whole.name].append(Addresses.of_number(0, whole.shape))
            self.taken.update(_paths(whole.name))
            return
        for origin, read in Addresses.of_number(0, addresses.shape).sent_to(addresses):
            self._read[origin.name].append(read)
            self.taken.update(_paths(origin.name))

    def _record(self, fill: Fill, addresses: Callable[[Slot], Addresses], is_neutral: bool) -> None:
        places = fill.place.of(addresses(fill.place.slot))
        paths = [path for origin in places.origins for path in _paths(origin.name)]
        if fill.take is not None:
            taken = fill.take(addresses)
            self._take(taken)
            # Where the source has a constant among its weights, it is taken to be zero.
            nothing = [] if taken.is_whole() else [Addresses.of_number(0, taken.shape)]
            value = Addresses.overlaid([taken, *nothing]).scaled(fill.scale, float(fill.offset))
        elif np.ndim(fill.offset) == 0 or np.ptp(fill.offset) == 0:
            value = Addresses.of_number(float(np.ravel(fill.offset)[0]), places.shape)
            (self.invented if is_neutral else self.constant).extend(paths)
        elif places.size <= LARGEST_LITERAL and np.isfinite(fill.offset).all():
            value = Addresses.of_array(Recipe(literal(np.asarray(fill.offset))), places.shape)
            self.constant += paths
        else:
            self.kept += paths
            return
        for origin, landed in value.sent_to(places):
            self._land(origin.name, landed, fill.term)

    def _require(self, pin: Fill, places: Addresses) -> None:
        self._take(places)
        if np.ndim(pin.offset) == 0:
            for part in places.layers().values():
                whole = (
                    part if part.is_whole() else part.reshape(-1)[np.flatnonzero(part.dense() >= 0)]
                )
                self.requirements.append(Requirement(steps_for(whole, steps_of), float(pin.offset)))
            return
        value = np.asarray(pin.offset)
        for origin, landed in Addresses.of_array("", places.shape).sent_to(places):
            self.held += _paths(origin.name)
            is_small = landed.size <= LARGEST_LITERAL and np.isfinite(value).all()
            if isinstance(origin.name, str) and is_small and landed.is_whole():
                self.requirements.append(equal_to(origin.name, value.ravel()[landed.dense()]))

    def _solve(self, formula: Formula, is_zero: Callable[[str], bool]) -> None:
        matrix = Addresses.overlaid(self._landed.pop(formula)[0])
        try:
            found = formulas.solve(formula, matrix, is_zero)
        except Inexpressible:
            found = None
        if found is None:
            self.problems.append(
                f"the target computes a matrix from {formula}, but the source does not compute its "
                "own in the same way, so those weights cannot be recovered"
            )
            return
        for origin, landed in found.landed:
            self._land(origin.name, landed)
        self.invented += found.zeroed
        self.kept += found.free

    def _close(self, path: str) -> None:
        first, *added = (Addresses.overlaid(each) for _, each in sorted(self._landed[path].items()))
        if not first.is_whole():
            first = self._extended(first, path)
        try:
            terms = [steps_for(each, steps_of) for each in (first, *added)]
        except Inexpressible as error:
            self.problems.append(
                f"the source computes a matrix with {error}, which a plan cannot express; compute "
                "it the same way in the target"
            )
            return
        self.steps[path] = [{"op": "add", "inputs": terms}] if added else terms[0]

    def _extended(self, found: Addresses, path: str) -> Addresses:
        """An array of which only a part is read is carried whole, if its twin has its shape."""
        for origin in found.origins if len(found.origins) == 1 else ():
            for layout in transpositions(origin.shape, found.shape):
                whole = layout.apply(Addresses.of_array(origin.name, origin.shape))
                if origin.name is not None and found.agrees_with(whole.parts[0]):
                    self._take(whole)
                    return whole.scaled(origin.scale, origin.offset)
        self.padded.append(path)
        return found


def _paths(name: Hashable) -> list[str]:
    return name.paths if isinstance(name, Formula) else [str(name)]
