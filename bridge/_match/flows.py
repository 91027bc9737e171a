"""Following one matrix's columns forward, until they mix with other values."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from bridge._graph import kernels
from bridge._graph.axes import dot_axes, grouped
from bridge._graph.nodes import Kind, Node
from bridge._match.slots import Site, Slot
from bridge._match.views import Views

_SUMS = ("add", "sub")
_NONE = np.int32(-1)


class Added(NamedTuple):
    """A bias. `positions` has its flat place in the slot by member and column, or -1 for none."""

    slot: Slot
    positions: np.ndarray


class End(NamedTuple):
    """The last node that holds some columns unmixed, and which ones."""

    node: Node
    use: Node | None
    columns: np.ndarray


class Flow:
    """What becomes of one site's columns.

    Attributes:
        fates: The operations that they meet, each with the columns that do.
        constants: The columns that a number is added to, by that number.
        sums: Each sum with other activations, with the columns' labels there.
        partner: The first of the columns that a rotation mixes, which stay together.
        rank: The group, such as the head, in which a later product reads each column.
    """

    def __init__(
        self, site: Site, views: Views, biases: Mapping[Node, Slot], outputs: Collection[Node]
    ) -> None:
        self.site, self._views, self._candidates = site, views, biases
        self.ends: list[End] = []
        self.fates: list[tuple[str, np.ndarray]] = []
        self.biases: list[Added] = []
        self.constants: dict[tuple[bytes, float], np.ndarray] = {}
        self.sums: list[tuple[Node, np.ndarray]] = []
        self.partner = np.arange(site.columns)
        self.rank = np.full(site.columns, -1)
        start = site.layers[0].use
        self._labels = {start: site.layers[0].column_labels()}
        self._linear = {start}
        self._follow(start, outputs)
        self._labels.clear()

    def _present(self, labels: np.ndarray) -> np.ndarray:
        mask = np.zeros(self.site.columns + 1, bool)
        mask[_compact(labels)] = True
        return mask[:-1]

    def _follow(self, start: Node, outputs: Collection[Node]) -> None:
        queue, queued = [(start.number, start)], {start}
        while queue:
            _, node = heapq.heappop(queue)
            labels = self._labels[node] if node is start else self._step(node)
            if labels is None:
                continue
            self._labels[node] = labels
            if node in outputs:
                self.ends.append(End(node, None, self._present(labels)))
            for consumer in self._views.consumers[node]:
                if consumer not in queued:
                    queued.add(consumer)
                    heapq.heappush(queue, (consumer.number, consumer))

    def _step(self, node: Node) -> np.ndarray | None:
        labelled = [each for each in node.inputs if each in self._labels]
        consumers = self._views.consumers[labelled[0]]
        is_linear = self._linear.issuperset(labelled) and (
            len(consumers) == 1 or all(each.op in kernels.LAYOUT for each in consumers)
        )
        indices = node.inputs[len(node.moved) :]
        if node.moved and all(each.kind is Kind.CONSTANT for each in indices):
            moved = [self._labels.get(x, np.broadcast_to(_NONE, x.shape)) for x in node.moved]
            fixed = map(self._views.constants.value, indices)
            labels = kernels.moved(node.op, {**node.params, "fill_value": -1}, [*moved, *fixed])
            if is_linear:
                self._linear.add(node)
            return labels if labels.size and _compact(labels).max() >= 0 else None
        if node.op not in kernels.ELEMENTWISE:
            return self._end(node, labelled)
        first, *rest = (np.broadcast_to(self._labels[each], node.shape) for each in labelled)
        others = [each for each in node.inputs if each not in self._labels]
        if any(each is not first and not np.array_equal(first, each) for each in rest):
            is_rotation = node.op in (*_SUMS, "complex")
            return self._mix(first, rest[0]) if is_rotation else self._end(node, labelled)
        if is_linear and len(others) == 1 and node.op in _SUMS and self._add(node, first, *others):
            self._linear.add(node)
            return first
        if any(each.kind is Kind.ACTIVATION for each in others):
            return self._end(node, labelled)
        if len(node.inputs) == 1 and node.op != "cast":
            self.fates.append((node.op, self._present(first)))
        return first

    def _mix(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        both = (first >= 0) & (second >= 0)
        low = np.minimum(self.partner[first[both]], self.partner[second[both]])
        for labels in (first, second):
            np.minimum.at(self.partner, labels[both], low)
        return np.where(first >= 0, first, second)

    def _add(self, node: Node, labels: np.ndarray, other: Node) -> bool:
        """Note what a sum adds to the columns. Returns whether they are still one linear part."""
        if node.op == "sub" and (other is node.inputs[0] or other.kind is not Kind.CONSTANT):
            return False
        chain = self._views.chain(other)
        is_picked = self.site.members > 1 and any(map(self._views.is_picked, chain))
        if (number := self._views.number(other)) is not None:
            mask = self._present(labels)
            self.constants[mask.tobytes(), -number if node.op == "sub" else number] = mask
        elif other in self._views or is_picked:
            return self._add_bias(labels, other, chain[-1])
        elif other.kind is Kind.ACTIVATION:
            self.sums.append((node, labels))
        return True

    def _add_bias(self, labels: np.ndarray, view: Node, base: Node) -> bool:
        slot, rows = self._candidates.get(base), []
        if slot is None:
            return False
        for member in range(self.site.members):
            places = self._views.positions(view, base, member)
            varied = {
                axis
                for p in places.parts
                for f in p.factors
                for axis in np.flatnonzero(np.array(f.shape) > 1)
            }
            thin = places[
                tuple(slice(None) if i in varied else slice(1) for i in range(places.ndim))
            ]
            if (row := by_column(labels, thin.dense(), self.site.columns)) is None:
                return False
            rows.append(row)
        positions = np.stack(rows)
        is_stored = np.append(slot.addresses.dense().ravel() >= 0, False)[positions]
        stored = positions[is_stored]
        if not stored.size or len(np.unique(stored)) < stored.size:
            return False
        self.biases.append(Added(slot, np.where(is_stored, positions, -1)))
        return True

    def _end(self, node: Node, labelled: list[Node]) -> np.ndarray | None:
        for each in labelled:
            labels, side = self._labels[each], node.inputs.index(each)
            self.ends.append(End(each, node, self._present(labels)))
            name = f"{node.op} {side}" if node.op in kernels.PRODUCTS else node.op
            self.fates.append((name, self.ends[-1].columns))
            if node.op == "conv_general_dilated" and side == 0:
                batch, feature, *spatial = node.params["dimension_numbers"][0]
                leading, rest = spatial, [batch, feature]
            elif node.op == "dot_general":
                leading, free, summed = dot_axes(node.params, side, labels.ndim)
                rest = free + summed
            else:
                continue
            rows = grouped(_compact(labels), leading, rest)
            first = np.full(self.site.columns + 1, -1)
            first[rows[::-1]] = np.arange(len(rows))[::-1, None]
            self.rank = np.where(self.rank < 0, first[:-1], self.rank)
        return None


def _compact(labels: np.ndarray) -> np.ndarray:
    return np.asarray(labels[tuple(slice(None) if step else slice(1) for step in labels.strides)])


def by_column(labels: np.ndarray, values: np.ndarray, columns: int) -> np.ndarray | None:
    """The one value that each column meets (-1 if none), or `None` if some column meets several."""
    labels, values = np.broadcast_arrays(_compact(labels), _compact(values))
    table = np.full(columns + 1, -1, values.dtype)
    table[labels] = values
    return table[:-1] if ((table[labels] == values) | (labels < 0)).all() else None
