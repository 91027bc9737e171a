"""One search: on one input, and with both graphs read in one way."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bridge._core.leaves import is_abstract, to_host
from bridge._core.progress import Progress
from bridge._core.types import Leaf
from bridge._graph.evaluate import Array, stored
from bridge._graph.lowrank import run_recipe
from bridge._graph.nodes import Graph, Kind, Node, unmoved
from bridge._graph.outputs import error_between
from bridge._graph.shortening import Shortened
from bridge._match.arrays import place_of
from bridge._match.checkpoints import Checker
from bridge._match.derive import Placement
from bridge._match.formulas import Formula
from bridge._match.options import Options
from bridge._match.probes import probes
from bridge._match.search import TIGHT, Search
from bridge._match.side import Side, bits
from bridge._match.slots import Slot
from bridge._match.state import Choice, Models, State
from bridge._match.task import Task
from bridge._match.units import Piece, Unit
from bridge._match.values import Fill, Values
from bridge._plan import steps as recipes
from bridge._plan.addresses import Addresses


class Reading(NamedTuple):
    """How to read the two models.

    Attributes:
        summed: Whether products that are added up count as one unit.
        gentle: Whether probe weights stay close to the source's own.
        short: The graphs without their repeats, to search in those.
    """

    graphs: tuple[Graph, Graph]
    inputs: Mapping[int, np.ndarray]
    summed: bool = True
    gentle: bool = False
    short: Shortened | None = None


class _Own(Mapping[Hashable, Array]):
    """A model's real arrays, brought to the host as they are read."""

    def __init__(self, arrays: Mapping[str, Leaf]) -> None:
        self._arrays: dict[Hashable, Leaf] = {p: a for p, a in arrays.items() if not is_abstract(a)}

    def __getitem__(self, path: Hashable) -> Array:
        return stored(to_host(self._arrays[path]))

    def __contains__(self, path: object) -> bool:
        return path in self._arrays

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class Attempt:
    """A search that has ended.

    Attributes:
        is_found: Whether it filled the whole target.
    """

    def __init__(self, task: Task, reading: Reading, progress: Progress) -> None:
        self.reading = reading
        source, target = sides = self._side(task, 0), self._side(task, 1)
        given = task.examples.arrays
        theirs = [reading.inputs.get(i, array) for i, array in enumerate(given[0])]
        ours = [task.examples.target_array(i, reading.inputs) for i in range(len(given[1]))]
        hinted = {path for s in task.hints.steps.values() for path in recipes.sources_of(s)}
        leaves = [leaf for path, leaf in task.graphs[0].weights.items() if path in hinted]
        arrays = probes(source, leaves, task.arrays[0], reading.gentle)
        made: dict[Hashable, Array] = {
            path: run_recipe(steps, arrays.__getitem__) for path, steps in task.hints.steps.items()
        }
        values = Values(source, theirs, arrays)
        optional = [p for p in source.pieces if any(hinted & set(s.paths) for s in p.slots)]
        self.models = Models(
            sides,
            (values, Values(target, ours, made, values.weights)),
            (
                Values(source, theirs, _Own(task.arrays[0])),
                Values(target, ours, _Own(task.arrays[1])),
            ),
            source.mask(optional),
        )
        self._options = Options(self.models, task.hints.paths)
        self.checker = Checker(self.models, task.examples.transposed)
        self.search = Search(self.models, self._options, self.checker)
        progress(stage="Matching weights")
        self.is_found = self.search.run(progress)

    def _side(self, task: Task, number: int) -> Side:
        model, graph = task.functions[number].model, self.reading.graphs[number]
        parameters = {path for path in model.paths() if model[path].collection == "params"}
        short = self.reading.short
        return Side(
            short.graphs[number] if short else graph, graph, parameters, self.reading.summed
        )

    @property
    def state(self) -> State:
        return self.search.best[-1].state

    def placements(self, state: State) -> Iterator[Placement]:
        """The state's choices, and those of a kept block again for each that was left out."""
        yield Placement(state.choices(), lambda slot: slot.addresses)
        sides = self.models.source, self.models.target
        views = {slot: side.views for side in sides for slot in side.slots}
        for source, target in self.reading.short.repeats if self.reading.short else ():
            for theirs, ours in zip(source.dropped, target.dropped, strict=True):
                twins = source.twins(theirs) | target.twins(ours)

                def is_repeated(fill: Fill, twins: Mapping[Node, Node] = twins) -> bool:
                    return twins.get(node := fill.place.slot.node, node) is not node

                def addresses(slot: Slot, twins: Mapping[Node, Node] = twins) -> Addresses:
                    return slot.from_node(views[slot].addresses(twins.get(slot.node, slot.node)))

                choices = [
                    c._replace(
                        fills=[*filter(is_repeated, c.fills)], pins=[*filter(is_repeated, c.pins)]
                    )
                    for c in state.choices()
                ]
                yield Placement(choices, functools.cache(addresses))

    @property
    def uses_constants(self) -> bool:
        """Whether weights are constants on one side. Those may be others in each block."""
        fills = (fill for choice in self.state.choices() for fill in (*choice.fills, *choice.pins))
        return any(np.ndim(fill.offset) for fill in fills)

    @property
    def reach(self) -> float:
        """The share of the target that it got through."""
        return len(self.search.best) / (len(self.search.checkpoints) + 1)

    def undetermined(self) -> list[str]:
        """Units that the example reaches but does not depend on, so that any choice passes."""
        target, search = self.models.target, self.search
        ends = [*target.graph.outputs.values(), *_branches(target.nodes)]
        found: list[Piece] = []
        seen: set[Hashable] = set()
        for point, before, after in zip(
            search.checkpoints, search.best, search.best[1:], strict=False
        ):
            pieces = (target.pieces[i] for i in bits(after.state.assigned & ~before.state.assigned))
            # Siblings go in the order in which they stand, and one unit alone is what is left over.
            units = [
                piece
                for piece in pieces
                if isinstance(piece, Unit) and len(target.siblings[piece]) == 1
                if not self._options.is_hinted(piece)
            ]
            kind = tuple(target.kinds[unit] for unit in units)
            if len(units) > 1 and kind not in seen:
                seen.add(kind)
                inert = [
                    u for u in units if not any(self._matters(u, e) for e in ([point.node], ends))
                ]
                found += inert if len(inert) > 1 else []
        return names_of(found)

    def _matters(self, unit: Unit, nodes: list[Node]) -> bool:
        before = list(map(self.models.at(self.state)[1].value, nodes))
        site, columns = next(iter(unit.terms.items()))
        place = place_of(Unit({site: columns}, [], 0.0, unit.order, (), [], False))
        noise = np.random.default_rng(0).standard_normal(len(columns)) / site.rows**0.5
        shaken = self.state.then(Choice(fills=[Fill(place, offset=noise)]))
        after = map(self.models.at(shaken)[1].value, nodes)
        return any(error_between(a, b) > TIGHT for a, b in zip(after, before, strict=True))


def _branches(nodes: list[Node]) -> list[Node]:
    """The results of each branch of a `cond`, taken or not."""
    choices = (n for n in nodes if n.op == "select_n" and unmoved(n.inputs[0]).size == 1)
    return [each for node in choices for each in node.inputs[1:] if each.kind is Kind.ACTIVATION]


def names_of(pieces: list[Piece]) -> list[str]:
    names = (name for piece in pieces for slot in piece.slots for name in slot.paths)
    paths = (p for name in names for p in (name.paths if isinstance(name, Formula) else [name]))
    return list(dict.fromkeys(map(str, paths)))
