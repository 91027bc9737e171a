"""From what the search chose, element by element, to a plan of whole arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from bridge._core.errors import listing
from bridge._core.leaves import dtype_of, shape_of
from bridge._core.model import Model
from bridge._match import formulas
from bridge._match.candidates import Choice, Copy, layouts
from bridge._match.machine import Machine
from bridge._match.search import Decision, Silenced
from bridge._match.side import Side
from bridge._match.trace import Node, ancestors
from bridge._plan import steps as recipes
from bridge._plan.infer import Origin, Sources, strided
from bridge._plan.inverse import requirement
from bridge._plan.plan import Plan, Requirement, Slot
from bridge._plan.steps import Steps


def _by_leaf(machine: Machine, addresses: np.ndarray) -> Iterator[tuple[Node, np.ndarray | slice]]:
    leaves = machine.leaves_at(addresses) if addresses.size else []
    for leaf in leaves:
        start = machine.start[leaf]
        yield (
            leaf,
            slice(None)
            if len(leaves) == 1
            else (addresses >= start) & (addresses < start + leaf.size),
        )


def slots(model: Model) -> dict[str, Slot]:
    return {
        name: Slot(shape_of(array), str(dtype_of(array)), entry.collection)
        for name, entry, array in zip(
            model.paths(), model._layout.entries, model._arrays, strict=True
        )
    }


class Derivation:
    """The search's decisions, gathered by target array.

    Attributes:
        steps: The recipe of each target array that is wholly filled.
        problems: Why the others are not, where more can be said than that.
    """

    def __init__(self, source: Side, target: Side, decisions: Iterable[Decision]) -> None:
        self._source, self._target = source.machine, target.machine
        self.steps: dict[str, Steps] = {}
        self.requirements: list[Requirement] = []
        self.problems: list[str] = []
        self.invented: list[str] = []
        self._taken = np.zeros(len(source.machine.store), bool)
        self._open: dict[Node, list[Sources]] = {}
        self._behind: dict[Node, dict[Node, None]] = {}
        self.silenced: list[Silenced] = []
        try:
            for decision in decisions:
                self.silenced += decision.silenced
                for choice in decision.choices.values():
                    self.silenced += [
                        Silenced(b.addresses, -b.affine[1] / b.affine[0] + 0.0)
                        for b in choice.dropped
                    ]
                    self._record(choice)
            for ours, theirs in self._behind.items():
                self._record(Choice(None, list(formulas.solve(target, source, ours, list(theirs)))))
        except formulas.Unsupported as error:
            self.problems.append(str(error))
        for leaf in list(self._open):
            self._extend(leaf)
        for addresses, value in self.silenced:
            self._taken[addresses] = True
            for leaf, inside in _by_leaf(self._source, addresses):
                index = addresses[inside] - self._source.start[leaf]
                self.requirements.append(
                    requirement(self._source.names[leaf], leaf.shape, index, value)
                )

    def _origin(self, leaf: Node, copy: Copy) -> Origin:
        for part in (
            ancestors([self._source.formulas[leaf]]) if leaf in self._source.formulas else ()
        ):
            if part in self._source.start:
                self._taken_of(part)[:] = True
        return Origin(formulas.as_steps(self._source, leaf), leaf.shape, copy.scale, copy.offset)

    def _taken_of(self, leaf: Node) -> np.ndarray:
        return self._taken[self._source.start[leaf] :][: leaf.size]

    def _record(self, choice: Choice) -> None:
        touched = set()
        for copy in choice.copies():
            ours, theirs = copy.target.ravel(), None if copy.source is None else copy.source.ravel()
            for leaf, inside in _by_leaf(self._target, ours):
                if leaf in self._target.formulas:
                    behind = [] if theirs is None else self._source.leaves_at(theirs[inside])
                    self._behind.setdefault(leaf, {}).update(dict.fromkeys(behind))
                    continue
                touched.add(leaf)
                where = ours[inside] - self._target.start[leaf]
                layers = self._open.setdefault(leaf, [])
                if not layers or (copy.adds and all(layer.code[where].any() for layer in layers)):
                    layers.append(Sources(leaf.shape, self._source.address_dtype))
                layer = next(each for each in layers if not copy.adds or not each.code[where].any())
                if theirs is None:
                    layer.put(where, None, Origin(None, offset=copy.offset), 0)
                    self.invented.append(self._target.names[leaf])
                    continue
                self._taken[theirs[inside]] = True
                for other, part in _by_leaf(self._source, theirs[inside]):
                    layer.put(
                        where[part],
                        other,
                        self._origin(other, copy),
                        theirs[inside][part] - self._source.start[other],
                    )
        for leaf in touched:
            if self._open[leaf][0].code.all():  # Done early, since these tables are large.
                self._close(leaf)

    def _close(self, leaf: Node) -> None:
        first, *added = (layer.steps() for layer in self._open.pop(leaf))
        self.steps[self._target.names[leaf]] = (
            [{"op": "add", "inputs": [first, *added]}] if added else first
        )

    def _extend(self, leaf: Node) -> None:
        """Carry a whole table, when the example read only some of it."""
        found = self._open[leaf][0]
        origin, known = found.origins[-1], found.code > 0
        names = {name: node for node, name in self._source.names.items()}
        other = names.get(recipes.sources_of(origin.steps)[0]) if origin.steps else None
        if len(found.origins) != 2 or other is None or other.size != leaf.size:
            return
        whole = np.arange(other.size, dtype=found.index.dtype).reshape(other.shape).squeeze()
        for axes in layouts(tuple(n for n in leaf.shape if n != 1), whole.shape):
            index = whole.transpose(axes).ravel()
            if np.array_equal(index[known], found.index[known]):
                found.code[:], found.index = 1, index
                self._taken_of(other)[:] = True
                return self._close(leaf)

    def follow_hints(self, hints: Mapping[str, str], source: Model, target: Model) -> list[str]:
        """Fill arrays that the example never reached. Returns warnings, since none is verified."""
        warnings, theirs, ours = [], slots(source), slots(target)
        evidence = dict(self.steps)
        for name, origin in hints.items():
            if name in self.steps:
                continue
            shapes = ours[name].shape, theirs[origin].shape
            index = np.arange(int(np.prod(shapes[1]))).reshape(shapes[1]).squeeze()
            orders = (
                layouts(tuple(n for n in shapes[0] if n != 1), index.shape)
                if index.size == np.prod(shapes[0])
                else []
            )
            if index.ndim != sum(n != 1 for n in shapes[0]):
                orders = orders[:1] if not orders or index.ndim < 2 else orders
            elif sorted(index.shape) != sorted(n for n in shapes[0] if n != 1):
                orders = []
            options = [
                strided(index.transpose(axes).reshape(shapes[0]), shapes[1]) or []
                for axes in orders
            ]
            # A square array could go in several ways: follow the verified arrays of its kind.
            for same_name in (True, False):
                seen = {
                    _shapeless(steps[1:])
                    for other, steps in evidence.items()
                    if steps[0]["op"] == "source"
                    and (len(ours[other].shape), len(theirs[steps[0]["path"]].shape))
                    == tuple(map(len, shapes))
                    and (
                        not same_name
                        or target._layout.entries[target._layout.index[other]].path[-1:]
                        == target._layout.entries[target._layout.index[name]].path[-1:]
                    )
                }
                if len(options) > 1 and len(seen) == 1:
                    options = [o for o in options if _shapeless(o) in seen][:1] or options
            if len(options) != 1:
                self.problems.append(
                    f"the hint fills {name} {shapes[0]} from {origin} {shapes[1]}, but its layout "
                    "cannot be told without running it; give an example that reaches it"
                )
                continue
            self.steps[name] = [{"op": "source", "path": origin}, *options[0]]
            for leaf in (leaf for leaf, path in self._source.names.items() if path == origin):
                self._taken_of(leaf)[:] = True
            warnings.append(
                f"{name} is filled from {origin} by its name or a hint "
                f"({recipes.summary(self.steps[name])}). The example does not reach it, so that "
                "is not verified."
            )
        return warnings

    def unused(self, source: Model) -> list[str]:
        """The source's parameters that are not wholly carried."""
        leaves = {
            name: leaf
            for leaf, name in self._source.names.items()
            if leaf not in self._source.formulas
        }
        copied = {path for steps in self.steps.values() for path in recipes.sources_of(steps)}
        return [
            name
            for name, slot in slots(source).items()
            if slot.collection == "params"
            and not (self._taken_of(leaves[name]).all() if name in leaves else name in copied)
        ]

    def plan(self, source: Model, target: Model) -> Plan:
        ours = {name: slot for name, slot in slots(target).items() if name in self.steps}
        return Plan(
            slots(source), ours, {name: self.steps[name] for name in ours}, self.requirements
        )


def _shapeless(steps: Steps) -> str:
    return listing(f"{step['op']}{step.get('axes', '')}" for step in steps)
