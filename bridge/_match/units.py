"""Cutting products into units: sets of output columns that go the same way.

A unit holds every product and bias that is summed into its columns. That makes fused and split
attention projections, and the gates of any recurrent cell, look alike.
"""

from __future__ import annotations

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from bridge._graph import kernels
from bridge._graph.axes import dot_axes, grouped
from bridge._match.machine import Machine, move
from bridge._match.sites import Site, Vector, find_sites, find_vectors
from bridge._match.trace import Kind, Node

_SUMS = ("add", "add_any", "sub")


class Bias(NamedTuple):
    addresses: np.ndarray  # One for each column; -1 where there is none.
    affine: tuple[float, float]
    site: Site


@dataclasses.dataclass(eq=False)
class Unit:
    """Columns of one or more sites that are summed, with their biases.

    Attributes:
        terms: Each site's columns, in matching order.
        constant: A number that is added at run time, such as a forget gate's 1.
        order: The columns in the order in which their consumer reads them.
        fate: The operations that they meet first, as a clue to which unit this is.
    """

    terms: dict[Site, np.ndarray]
    biases: list[Bias]
    constant: float
    order: np.ndarray
    fate: tuple[str, ...]

    @property
    def size(self) -> int:
        return len(self.order)

    @property
    def uses(self) -> list[Node]:
        return [use for site in self.terms for use in site.uses]


class _Flow:
    """Follows one site's columns forward, until they mix with other values."""

    def __init__(self, site: Site, parameters: Collection[Node]) -> None:
        self.site, self.machine, self.parameters = site, site.machine, parameters
        self.marks: list[np.ndarray] = []
        self.fates: list[tuple[str, np.ndarray]] = []
        self.biases: list[Bias] = []
        self.constants: dict[tuple[bytes, float], np.ndarray] = {}
        self.sums: list[tuple[Node, np.ndarray]] = []
        self.partner = np.arange(site.columns)  # Columns that a rotation mixes stay together.
        self.rank = np.full(site.columns, -1)
        self._labels = {site.uses[0]: site.column_labels()}
        self._linear = {site.uses[0]}
        self._follow()
        self._labels.clear()

    def _present(self, labels: np.ndarray) -> np.ndarray:
        mask = np.zeros(self.site.columns + 1, bool)
        mask[labels[tuple(slice(None) if step else slice(1) for step in labels.strides)]] = True
        return mask[:-1]

    def _follow(self) -> None:
        start = self.site.uses[0]
        queue, queued = [(start.number, start)], {start}
        outputs = set(self.machine.graph.outputs.values())
        while queue:
            _, node = heapq.heappop(queue)
            labels = self._labels[node] if node is start else self._step(node)
            if labels is None:
                continue
            self._labels[node] = labels
            if node in outputs:
                self.marks.append(self._present(labels))
            for consumer in self.machine.consumers[node]:
                if consumer not in queued:
                    queued.add(consumer)
                    heapq.heappush(queue, (consumer.number, consumer))

    def _step(self, node: Node) -> np.ndarray | None:
        labelled = [each for each in node.inputs if each in self._labels]
        consumers = self.machine.consumers[labelled[0]]
        linear = all(each in self._linear for each in labelled) and (
            len(consumers) == 1 or all(each.op in kernels.LAYOUT for each in consumers)
        )
        if node.op in kernels.LAYOUT and self._has_fixed_indices(node):
            labels = move(
                node, lambda x: self._labels.get(x, np.broadcast_to(np.int32(-1), x.shape))
            )
            self._linear.update([node] if linear else [])
            return labels if labels.size and labels.max() >= 0 else None
        if node.op not in kernels.ELEMENTWISE:
            return self._end(node, labelled)
        first, *rest = (np.broadcast_to(self._labels[each], node.shape) for each in labelled)
        others = [each for each in node.inputs if each not in self._labels]
        if any(not np.array_equal(first, each) for each in rest):
            if node.op not in (*_SUMS, "complex"):
                return self._end(node, labelled)
            both = (first >= 0) & (rest[0] >= 0)
            low = np.minimum(self.partner[first[both]], self.partner[rest[0][both]])
            for labels in (first, rest[0]):
                np.minimum.at(self.partner, labels[both], low)
            return np.where(first >= 0, first, rest[0])
        if linear and len(others) == 1 and node.op in _SUMS and self._add(node, first, others[0]):
            self._linear.add(node)
            return first
        if any(each.kind is Kind.ACTIVATION for each in others):
            return self._end(node, labelled)
        if len(node.inputs) == 1:
            self.fates.append((node.op, self._present(first)))
        return first

    @staticmethod
    def _has_fixed_indices(node: Node) -> bool:
        return all(each.kind is Kind.CONSTANT for each in node.inputs[len(node.moved) :])

    def _add(self, node: Node, labels: np.ndarray, other: Node) -> bool:
        """Note what a sum adds to the columns. Returns whether they are still one linear part."""
        if node.op == "sub" and (other is node.inputs[0] or other.kind is not Kind.CONSTANT):
            return False
        if (number := other.number_value()) is not None:
            mask = self._present(labels)
            self.constants[mask.tobytes(), -number if node.op == "sub" else number] = mask
        elif other.kind is Kind.VIEW:
            per_column = by_column(labels, self.machine.addresses(other), self.site.columns)
            if per_column is None or per_column.max() < 0:
                return False
            stored = per_column[per_column >= 0]
            distinct = len(np.unique(stored)) == len(stored)
            if not distinct or any(
                leaf not in self.parameters for leaf in self.machine.leaves_at(stored)
            ):
                return False
            self.biases.append(Bias(per_column, other.affine, self.site))
        elif other.kind is Kind.ACTIVATION:
            self.sums.append((node, labels))
        return True

    def _end(self, node: Node, labelled: list[Node]) -> np.ndarray | None:
        for each in labelled:
            labels, side = self._labels[each], node.inputs.index(each)
            self.marks.append(self._present(labels))
            self.fates.append(
                (f"{node.op} {side if node.op in kernels.PRODUCTS else ''}", self.marks[-1])
            )
            if node.op == "conv_general_dilated" and side == 0:
                batch, feature, *spatial = node.params["dimension_numbers"][0]
                leading, rest = spatial, [batch, feature]
            elif node.op == "dot_general":
                leading, free, summed = dot_axes(node.params, side, labels.ndim)
                rest = free + summed
            else:
                continue
            rows = grouped(labels, leading, rest)
            first = np.full(self.site.columns + 1, -1)
            first[rows[::-1]] = np.arange(len(rows))[::-1, None]
            self.rank = np.where(self.rank < 0, first[:-1], self.rank)
        return None


def by_column(labels: np.ndarray, values: np.ndarray, columns: int) -> np.ndarray | None:
    """The one value that each column meets (-1 if none), or `None` if some column meets several."""
    values = np.broadcast_to(values, labels.shape)
    repeated = zip(labels.strides, values.strides, strict=True)
    compact = tuple(slice(None) if a or b else slice(1) for a, b in repeated)
    labels, values = labels[compact], values[compact]
    table = np.full(columns + 1, -1, values.dtype)
    table[labels] = values
    return table[:-1] if ((table[labels] == values) | (labels < 0)).all() else None


def _linked(flows: list[_Flow], starts: np.ndarray) -> np.ndarray:
    """For each column of every site, a number shared by the columns that are summed with it."""
    meetings = defaultdict(list)
    for i, flow in enumerate(flows):
        for node, labels in flow.sums:
            meetings[node].append((i, labels))
    ends: list[np.ndarray] = [np.zeros((2, 0), int)]
    for (i, ours), *others in meetings.values():
        for j, theirs in others:
            table = by_column(ours, theirs, flows[i].site.columns)
            if table is not None and len(np.unique(table[table >= 0])) == (table >= 0).sum():
                ends.append(
                    np.stack(
                        [starts[i] + np.flatnonzero(table >= 0), starts[j] + table[table >= 0]]
                    )
                )
    edges = np.concatenate(ends, axis=1)
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(starts[-1], starts[-1]))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def _units_of(flows: list[_Flow], classes: list[np.ndarray]) -> list[Unit]:
    """The units of sites that are summed with each other."""
    numbers, inverse = np.unique(np.concatenate(classes), return_inverse=True)
    local = np.split(inverse, np.cumsum([len(each) for each in classes])[:-1])
    label = np.zeros(len(numbers), int)
    for flow, members in zip(flows, local, strict=True):
        masks = [
            np.isin(flow.partner, flow.partner[mask])
            for mask in {m.tobytes(): m for m in flow.marks}.values()
        ]
        masks += [
            np.ones(len(members), bool),
            *flow.constants.values(),
            *(b.addresses >= 0 for b in flow.biases),
        ]
        for mask in {mask.tobytes(): mask for mask in masks}.values():
            marked = np.zeros(len(numbers), bool)
            marked[members[mask]] = True
            label = np.unique(2 * label + marked, return_inverse=True)[1]
    units = []
    for value in dict.fromkeys(label.tolist()):
        terms: dict[Site, np.ndarray] = {}
        biases: dict[int, Bias] = {}
        constants: set[float] = set()
        for flow, members in zip(flows, local, strict=True):
            columns = np.flatnonzero(label[members] == value)
            if not len(columns):
                continue
            columns = terms[flow.site] = columns[np.argsort(members[columns], kind="stable")]
            for bias in flow.biases:
                if bias.addresses[columns[0]] >= 0:  # It belongs with the latest product before it.
                    biases[bias.addresses[columns[0]]] = bias._replace(
                        addresses=bias.addresses[columns]
                    )
            constants |= {
                number for (_, number), mask in flow.constants.items() if mask[columns[0]]
            }
            order = np.lexsort((columns, flow.partner[columns], flow.rank[flow.partner[columns]]))
            fate = tuple(name for name, mask in flow.fates if mask[columns[0]])[:2]
        units.append(Unit(terms, list(biases.values()), sum(constants), order, fate))
    return units


def find_units(
    machine: Machine, parameters: Collection[Node]
) -> tuple[list[Site], list[Unit | Vector]]:
    """A model's sites, and all its units and vectors in the order in which they take effect."""
    sites = find_sites(machine)
    flows = []
    for site in sites:
        flows.append(_Flow(site, parameters))
        site.is_summed = bool(flows[-1].sums)
    starts = np.cumsum([0, *(site.columns for site in sites)])
    classes = np.split(_linked(flows, starts), starts[1:-1]) if sites else []
    family = list(range(len(sites)))
    owner = np.full(starts[-1], -1)
    for i, members in enumerate(classes):
        joined = {family[j] for j in set(owner[members].tolist()) - {-1}}
        family = [i if f in joined else f for f in family] if joined else family
        owner[members] = i
    families = defaultdict(list)
    for i, name in enumerate(family):
        families[name].append(i)
    units: list[Unit | Vector] = [
        unit
        for members in families.values()
        for unit in _units_of([flows[i] for i in members], [classes[i] for i in members])
    ]
    attached = np.zeros(len(machine.store) + 1, bool)
    attached[-1] = True
    for bias in (bias for flow in flows for bias in flow.biases):
        attached[bias.addresses] = True
    units += find_vectors(machine, attached)
    return sites, sorted(
        units, key=lambda u: (u.uses[0] if isinstance(u, Unit) else u.anchor).number
    )
