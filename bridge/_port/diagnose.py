"""Finding the first value of the target that the source does not compute."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np

from bridge._port import causes, kernels
from bridge._port.causes import Difference
from bridge._port.machine import Machine
from bridge._port.report import Divergence, Layer
from bridge._port.sites import input_of, weights_of
from bridge._port.trace import Kind, Node, ancestors

_STRETCH = 80


class Values:
    """A few numbers for each value of a graph, which ignore layout and zero padding."""

    def __init__(self, machine: Machine, roots: Sequence[Node]) -> None:
        self.machine = machine
        self.summary: dict[Node, np.ndarray] = {}
        for node in ancestors(roots):
            if node.kind in (Kind.DATA, Kind.ACTIVATION) and node.is_float and node.size:
                is_moved = (
                    node.op in ("reshape", "transpose", "squeeze")
                    and node.inputs[0] in self.summary
                )
                self.summary[node] = (
                    self.summary[node.inputs[0]] if is_moved else _summarise(machine.value(node))
                )
        self._nodes = sorted(
            (n for n, s in self.summary.items() if np.isfinite(s).all()),
            key=lambda n: self.summary[n][0],
        )
        self._table = np.array([self.summary[node] for node in self._nodes]).reshape(-1, 5)
        self._norms = self._table[:, 0].copy()

    def near(self, summary: np.ndarray, tolerance: float) -> list[tuple[float, Node]]:
        low, high = np.searchsorted(
            self._norms, summary[0] * np.array([1 - tolerance, 1 + tolerance])
        )
        scale = [summary[0], *[summary[1:3].sum()] * 2, *[summary[3:].max()] * 2]
        distances = (np.abs(self._table[low:high] - summary) / (np.array(scale) + 1e-30)).max(
            1, initial=0
        )
        found = [
            (float(distances[i]), self._nodes[low + i])
            for i in np.flatnonzero(distances <= tolerance)
        ]
        return sorted(found, key=lambda item: (item[0], item[1].number))


def _summarise(value: np.ndarray) -> np.ndarray:
    flat = (np.abs(value) if value.dtype.kind == "c" else value).ravel()
    flat = np.where(np.abs(flat) < 1e4, flat, 0) if not np.abs(flat).max() < 1e4 else flat  # Masks.
    above, below = np.maximum(flat, 0), np.maximum(-flat, 0)
    norm = np.sqrt(np.square(flat).sum(dtype=np.float64))
    return np.array(
        [norm, above.sum(dtype=np.float64), below.sum(dtype=np.float64), above.max(), below.max()]
    )


def nearest_weights(machine: Machine, node: Node | None) -> str | None:
    """The path of the weights that `node` uses, else of the last ones before it."""
    queue, seen = [(-node.number, node)] if node else [], set()
    while queue:
        _, current = heapq.heappop(queue)
        views = (
            [current]
            if current.is_weights
            else [each for each in current.inputs if each.is_weights]
        )
        if views:
            return next(machine.names[each] for each in ancestors(views) if each in machine.names)
        for each in current.inputs:
            if each.kind is Kind.ACTIVATION and each not in seen:
                seen.add(each)
                heapq.heappush(queue, (-each.number, each))
    return None


def located(difference: Difference, source: Machine, target: Machine) -> Divergence:
    def place(machine: Machine, node: Node | None) -> tuple[str | None, str | None]:
        path, ahead = nearest_weights(machine, node), node
        while path is None and ahead is not None:  # Before any weights, name the first ones after.
            ahead = next(iter(machine.consumers[ahead]), None)
            path = nearest_weights(machine, ahead)
        return path, node.line() if node else None

    return Divergence(
        difference.cause, *place(target, difference.target), *place(source, difference.source)
    )


class Diagnosis:
    """Two graphs side by side, up to `roots` in the target."""

    def __init__(
        self, source: Machine, target: Machine, roots: Sequence[Node], tolerance: float
    ) -> None:
        self.source, self.target, self.roots, self.tolerance = source, target, roots, tolerance
        self._theirs = Values(source, list(source.graph.outputs.values()))
        self._ours = Values(target, roots)

    def _twins(self, node: Node, ours: bool) -> list[Node]:
        own, other = (self._ours, self._theirs) if ours else (self._theirs, self._ours)
        summary = own.summary.get(node)
        return (
            []
            if summary is None or not summary.any()
            else [n for _, n in other.near(summary, self.tolerance)]
        )

    def _unmatched(self, roots: Sequence[Node], ours: bool) -> list[Node]:
        """What leads to `roots` since the last values that both models compute."""

        def settled(node: Node) -> bool:
            return (
                node.kind not in (Kind.DATA, Kind.ACTIVATION)
                or not node.inputs
                or bool(self._twins(node, ours))
            )

        return [
            n
            for n in ancestors(roots, settled)
            if not settled(n) and (n.is_float or n.kind is Kind.ACTIVATION)
        ]

    @staticmethod
    def _stretch(machine: Machine, starts: list[Node], region: list[Node]) -> list[Node]:
        """From `starts` on through the region, up to the next product with weights."""
        found, inside = set(starts), set(region)
        for node in region:
            if (
                node.weight_side is None
                and any(each in found for each in node.inputs)
                and len(found) < _STRETCH
            ):
                found.add(node)
        derived = [
            each
            for node in found
            for each in ancestors(node.inputs, lambda n: n.kind is not Kind.DERIVED)
            if each.kind is Kind.DERIVED
        ]
        return sorted({*found & inside, *derived}, key=lambda node: node.number)

    def first_divergence(self) -> Divergence:
        ours = self._unmatched(self.roots, True)
        theirs = self._unmatched(list(self.source.graph.outputs.values()), False)
        live = [n for n in ours if n.op not in kernels.LAYOUT] or ours
        agreed = (
            [
                x
                for x in ancestors(live[:1], lambda n: n not in ours)
                if x not in ours and x in self._ours.summary
            ]
            if live
            else self.roots
        )
        twins = {twin for node in agreed for twin in self._twins(node, True)}
        starts = [node for node in theirs if not twins.isdisjoint(node.inputs)] or theirs[:1]
        their_stretch = self._stretch(self.source, starts, theirs)
        if not live:
            cause = (
                "a missing layer: the source goes on from the value where the target ends"
                if theirs
                else "the same values come out in another order or under other names"
            )
            after = next(
                (
                    n
                    for n in theirs
                    if n.weight_side is not None and starts and n.number >= starts[0].number
                ),
                None,
            )
            last = after or next(iter(starts or self.source.graph.outputs.values()))
            return located(Difference(cause, last, self.roots[0]), self.source, self.target)
        stretch = self._stretch(
            self.target,
            [n for n in ours if n is live[0] or not set(agreed).isdisjoint(n.inputs)],
            ours,
        )
        cause, source, target = causes.explain(their_stretch, stretch, self._is_recurrent(live[0]))
        if cause.startswith("other") and any(
            node.op == "reduce_window_sum" for node in (*agreed, *twins)
        ):
            cause = "another pooling: the two averages count padded cells differently"
        their_first = next(
            (n for n in their_stretch if n.op not in kernels.LAYOUT and not n.is_weights), None
        )
        if not theirs:
            cause = "a missing layer: the target goes on from the value where the source ends"
        fallback = (
            their_first or next(iter(twins), None) or next(iter(self.source.graph.outputs.values()))
        )
        return located(
            Difference(cause, source or fallback, target or live[0]), self.source, self.target
        )

    def _is_recurrent(self, node: Node) -> bool:
        """Whether `node` is in a gated cell whose matrix is used again and again."""

        def is_product(each: Node) -> bool:
            return each.weight_side is not None

        def start(use: Node) -> int:
            return (
                int(self.target.addresses(weights_of(use)).flat[0])
                if weights_of(use).kind is Kind.VIEW
                else -use.number
            )

        near = {start(use) for use in filter(is_product, ancestors([node], is_product))}
        uses = [start(use) for use in filter(is_product, self.target.nodes)]
        gated = {"logistic", "tanh"} <= {each.op for each in self.target.nodes}
        return gated and any(uses.count(first) > 1 for first in near)

    def layers(self) -> list[Layer]:
        """The error at the first use of each matrix: of its result, else of its input."""
        diverged, found = set(self._unmatched(self.roots, True)), {}
        for node, summary in self._ours.summary.items():
            if node.weight_side is None or weights_of(node) in found or not summary.any():
                continue
            matches = self._theirs.near(summary, self.tolerance)
            if not matches and input_of(node) in self._ours.summary:
                same_input = self._theirs.near(self._ours.summary[input_of(node)], self.tolerance)
                users = [
                    (d, use)
                    for d, n in same_input
                    for use in self.source.consumers[n]
                    if use.weight_side is not None
                ]
                matches = users if node not in diverged else []
            if not matches and node in diverged:
                matches = [
                    m for m in self._theirs.near(summary, 1.0) if m[1].weight_side is not None
                ]
            if matches or node in diverged:
                error, twin = matches[0] if matches else (1.0, None)
                source = nearest_weights(self.source, twin) if error <= self.tolerance else None
                found[weights_of(node)] = Layer(
                    nearest_weights(self.target, weights_of(node)) or "",
                    source or "no equal",
                    error,
                )
        return list(found.values())
