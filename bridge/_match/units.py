"""Cutting a model's weights into the pieces that the search places: units and vectors.

A unit is a set of output columns that go the same way, with every product that is summed into
them. That makes fused and split attention projections, and the gates of any recurrent cell, alike.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array, csgraph

from bridge._graph.indexmap import squeezed
from bridge._graph.nodes import Kind, Node, only_moves, unmoved
from bridge._match.flows import End, Flow, by_column
from bridge._match.layers import is_product
from bridge._match.slots import Site, Slot, Slots
from bridge._match.views import Views

_ROLES = {
    **dict.fromkeys(("add", "gather", "dynamic_slice", "concatenate"), "added"),
    **dict.fromkeys(("mul", "div"), "multiplied"),
    **dict.fromkeys(("sqrt", "rsqrt", "pow"), "under a root"),
    "sub": "subtracted",
}
# The value with which weights in these roles have no effect.
NEUTRAL = {"added": 0.0, "multiplied": 1.0}


@dataclasses.dataclass(eq=False)
class Vector:
    """Weights that are used in any way but as one product's matrix, such as a scale or a table.

    Attributes:
        positions: Their flat places in the slot, if they are a unit's bias and not all of it.
        nodes: The values that they first affect.
        anchor: The first activation or product that they affect.
    """

    slot: Slot
    positions: np.ndarray | None
    role: str
    nodes: list[Node]
    anchor: Node

    @property
    def shape(self) -> tuple[int, ...]:
        return squeezed(self.slot.shape if self.positions is None else self.positions.shape)

    @property
    def slots(self) -> list[Slot]:
        return [self.slot]

    @property
    def is_reused(self) -> bool:
        return self.positions is None and len(self.nodes) > 1


@dataclasses.dataclass(eq=False)
class Unit:
    """Columns of one or more sites that are summed.

    Attributes:
        terms: Each site's columns, in matching order.
        biases: Each with the latest product before it.
        constant: A number that is added at run time, such as a forget gate's 1.
        order: The columns in the order in which their consumer reads them.
        fate: The operations that they meet first, as a clue to which unit this is.
        is_branch: Whether they are added to other activations.
    """

    terms: dict[Site, np.ndarray]
    biases: list[tuple[Site, Vector]]
    constant: float
    order: np.ndarray
    fate: tuple[str, ...]
    ends: list[End]
    is_branch: bool

    @property
    def size(self) -> int:
        return len(self.order)

    @property
    def rows(self) -> int:
        return sum(site.rows for site in self.terms)

    @property
    def shape(self) -> tuple[int, ...]:
        """As one array."""
        site = next(iter(self.terms))
        is_whole = len(self.terms) == 1 and self.size == site.shape[1]
        return squeezed(site.grid if is_whole else (self.rows, self.size))

    @property
    def slots(self) -> list[Slot]:
        return list(self.terms)

    @property
    def anchor(self) -> Node:
        return next(iter(self.terms)).layers[0].use

    @property
    def nodes(self) -> list[Node]:
        later = [layer.use for site in self.terms for layer in site.layers[1:]]
        return [*(end.node for end in self.ends), *later]


Piece = Unit | Vector


def find_pieces(
    views: Views, slots: Slots, biases: Collection[Slot], outputs: Collection[Node], summed: bool
) -> list[Piece]:
    """In the order in which they take effect. Without `summed`, each unit has one term."""
    candidates = {
        slot.node: slot for slot in biases if all(use.op == "add" for use, _ in slots.arrays[slot])
    }
    flows = [Flow(site, views, candidates, outputs) for site in slots.sites]
    made: dict[tuple[Slot, bytes], Vector] = {}
    units = [
        unit
        for family in _families(flows, summed)
        for unit in _units_of(*zip(*family, strict=True), made)  # type: ignore[call-arg]
        if unit.ends
    ]
    attached = list(dict.fromkeys(bias for unit in units for _, bias in unit.biases))
    taken = {bias.slot for bias in attached}
    vectors = [
        _vector(views, slot, uses) for slot, uses in slots.arrays.items() if slot not in taken
    ]
    pieces: list[Piece] = [*units, *attached, *vectors]
    return sorted(pieces, key=lambda piece: piece.anchor.number)


def _vector(views: Views, slot: Slot, uses: list[tuple[Node, Node]]) -> Vector:
    anchor, view = uses[0]
    role = _ROLES.get(anchor.op, anchor.op)
    if anchor.op == "sub" and anchor.inputs[0] is view and anchor.kind is Kind.WEIGHTS:
        role = "added"
    if role == "added" and slot.used.scale < 0:
        role = "subtracted"
    if len(uses) == 1 and _is_a_folded_mean(views, *uses[0]):
        role = "subtracted"
    if anchor.op == "dot_general":  # A table that a one-hot product reads, or an outer product.
        role = "added" if anchor.params["dimension_numbers"][0][0] else "multiplied"
    while anchor.kind is not Kind.ACTIVATION and not is_product(anchor) and views.consumers[anchor]:
        anchor = views.consumers[anchor][0]
    return Vector(slot, None, role, [use for use, _ in uses], anchor)


def _is_a_folded_mean(views: Views, use: Node, view: Node) -> bool:
    """Whether it is the `m` in `x * s - m * s`, which is `(x - m) * s` worked out in advance."""

    def scales_data(node: Node) -> bool:
        later = views.consumers[node]
        is_direct = any(each.op == "mul" and each.kind is Kind.ACTIVATION for each in later)
        return is_direct or any(map(scales_data, filter(only_moves, later)))

    others = [unmoved(each) for each in use.inputs if each is not view]
    is_product_of_weights = use.op == "mul" and use.kind is Kind.WEIGHTS
    return is_product_of_weights and not scales_data(use) and any(map(scales_data, others))


def _families(flows: list[Flow], summed: bool) -> Iterator[list[tuple[Flow, np.ndarray]]]:
    """The sites that are summed with each other, each with a number for every column's sum."""
    meetings = defaultdict(list)
    for i, flow in enumerate(flows if summed else ()):
        for node, labels in flow.sums:
            meetings[node, flow.site.members].append((i, labels))
    links = []
    for (i, ours), *others in meetings.values():
        for j, theirs in others:
            table = by_column(ours, theirs, flows[i].site.columns)
            if table is not None and len(np.unique(table[table >= 0])) == (table >= 0).sum():
                links.append((i, j, table))
    family = _components(len(flows), [[i for i, _, _ in links], [j for _, j, _ in links]])
    for number in dict.fromkeys(family.tolist()):
        members = np.flatnonzero(family == number).tolist()
        ends = np.cumsum([0, *(flows[i].site.columns for i in members)])
        start = dict(zip(members, ends, strict=False))
        edges = [
            [start[i] + np.flatnonzero(table >= 0), start[j] + table[table >= 0]]
            for i, j, table in links
            if i in start
        ]
        sums = _components(ends[-1], np.concatenate(edges, 1)) if edges else np.arange(ends[-1])
        yield list(zip((flows[i] for i in members), np.split(sums, ends[1:-1]), strict=True))


def _components(count: int, edges: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
    pairs = np.asarray(edges, int)
    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1] if count else [])


def _labels(flows: Sequence[Flow], sums: Sequence[np.ndarray]) -> np.ndarray:
    """For each sum, a number that it shares with those to which all the same happens."""
    rng, label = np.random.default_rng(0), np.zeros(max(each.max() for each in sums) + 1, np.int64)
    for flow, members in zip(flows, sums, strict=True):
        masks = [np.ones(len(members), bool), *flow.constants.values()]
        masks += [bias.positions[0] >= 0 for bias in flow.biases]
        for mask in {end.columns.tobytes(): end.columns for end in flow.ends}.values():
            reached = np.zeros(len(members), bool)
            reached[flow.partner[mask]] = True
            masks.append(reached[flow.partner])
        for mask in masks:
            label[members[mask]] += rng.integers(2**40)
    return label


def _units_of(
    flows: Sequence[Flow], sums: Sequence[np.ndarray], made: dict[tuple[Slot, bytes], Vector]
) -> Iterator[Unit]:
    label = _labels(flows, sums)
    for value in label[np.sort(np.unique(label, return_index=True)[1])]:
        terms: dict[Site, np.ndarray] = {}
        added: dict[tuple[Slot, bytes], tuple[Site, np.ndarray]] = {}
        constants: set[float] = set()
        ends: list[End] = []
        for flow, members in zip(flows, sums, strict=True):
            columns = np.flatnonzero(label[members] == value)
            if not len(columns):
                continue
            columns, site = columns[np.argsort(members[columns], kind="stable")], flow.site
            terms[site] = _for_each_member(columns, site.members, site.columns)
            for slot, positions in flow.biases:
                if (found := positions[:, columns].ravel())[0] >= 0:
                    added[slot, found.tobytes()] = site, found
            constants |= {n for (_, n), mask in flow.constants.items() if mask[columns[0]]}
            ends += [end for end in flow.ends if end.columns[columns].any()]
            partner = flow.partner[columns]
            order = np.lexsort((columns, partner, flow.rank[partner]))
            order = _for_each_member(order, site.members, len(order))
            fate = tuple(name for name, mask in flow.fates if mask[columns[0]])[:2]
        unit = Unit(terms, [], sum(constants), order, fate, ends, any(f.sums for f in flows))
        for key, (site, positions) in added.items() if ends else ():
            bias = made.setdefault(key, Vector(key[0], positions, "added", [], site.layers[0].use))
            bias.nodes += unit.nodes
            unit.biases.append((site, bias))
        yield unit


def _for_each_member(line: np.ndarray, members: int, step: int) -> np.ndarray:
    return np.asarray((np.arange(members)[:, None] * step + line).ravel())
