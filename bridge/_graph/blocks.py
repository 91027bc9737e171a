"""Runs of equal blocks in one graph, and the graph without some of them."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bridge._graph.nodes import Graph, Kind, Node
from bridge._graph.repeats import settings_of

# How many lengths of a block are tried.
_PERIODS = 6


class Block(NamedTuple):
    """The activations from `start` on, of which the next `length` are the same again."""

    start: int
    length: int


class Sequenced:
    """A graph's activations, in order.

    Two blocks are equal if they have the same operations, shapes and constants, and are wired
    alike. Their weights count by their shape alone.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = [node for node in graph.nodes if node.kind is Kind.ACTIVATION]
        self.weights = {node for node in graph.nodes if node.kind is Kind.WEIGHTS}
        self._position = {node: i for i, node in enumerate(self.nodes)}
        numbers: dict[Hashable, int] = {}
        form: dict[Node, int] = {}  # Activations have none here: they count by their wiring.
        forms = []
        for node in graph.nodes:
            operands = tuple(map(form.get, node.inputs))
            key = node.op, operands, node.shape, node.dtype, int(node.kind), _settings(node)
            number = numbers.setdefault(key, len(numbers))
            if node in self._position:
                forms.append(number)
            else:
                form[node] = number
        self._forms = np.array(forms, int)
        reads = [[self._position[x] for x in n.inputs if x in self._position] for n in self.nodes]
        counts = np.array(list(map(len, reads)), int)
        self._first_edge = np.cumsum(counts) - counts
        self._readers = np.repeat(np.arange(len(self.nodes)), counts)
        self._read = np.fromiter(itertools.chain.from_iterable(reads), int)
        self._last_use = np.arange(len(self.nodes))
        np.maximum.at(self._last_use, self._read, self._readers)
        ends = [self._position[x] for x in graph.outputs.values() if x in self._position]
        self._last_use[ends] = len(self.nodes)

    def _periods(self) -> list[int]:
        """The distances at which layers come again, the commonest first."""
        seen: dict[int, list[int]] = defaultdict(list)
        distances = Counter[int]()
        for i, node in enumerate(self.nodes):
            if node.is_layer:
                distances.update(i - earlier for earlier in seen[self._forms[i]][-8:])
                seen[self._forms[i]].append(i)
        return [period for period, _ in distances.most_common(_PERIODS)]

    def _runs(self, period: int) -> Iterator[tuple[int, int]]:
        """The stretches in which each activation is like the one a period later."""
        alike = self._forms[:-period] == self._forms[period:]
        ours = np.flatnonzero(np.isin(self._readers, np.flatnonzero(alike)))
        readers = self._readers[ours]
        later = ours - self._first_edge[readers] + self._first_edge[readers + period]
        gaps = self._read[later] - self._read[ours]
        alike[readers[(gaps != 0) & (gaps != period)]] = False
        edges = np.flatnonzero(np.diff(alike, prepend=False, append=False))
        yield from ((a, b) for a, b in edges.reshape(-1, 2).tolist() if b - a >= 2 * period)

    def blocks(self) -> Iterator[Block]:
        """Those that start where the fewest values are carried from one to the next."""
        for period in self._periods():
            counts = self._counts_carried(period)
            for low, high in self._runs(period):
                carried = counts[low + period : low + 2 * period]
                for phase in np.flatnonzero(carried == carried.min()).tolist():
                    for start in range(low + phase, high - period + 1, period):
                        yield Block(start, period)

    def _counts_carried(self, length: int) -> np.ndarray:
        """For a block of this length at each start, how many values `carried` gives."""
        made, size = np.arange(len(self.nodes)), len(self.nodes) + 2
        last = np.minimum(self._last_use, made + length)
        return np.cumsum(
            np.bincount(made + 1, minlength=size) - np.bincount(last + 1, minlength=size)
        )

    def carried(self, block: Block) -> list[Node]:
        """What a block takes from the one before it."""
        first = max(0, block.start - block.length)
        is_used = self._last_use[first : block.start] >= block.start
        return [self.nodes[first + i] for i in np.flatnonzero(is_used)]

    def is_closed(self, block: Block) -> bool:
        """Whether it reads only the last block or what all share, and only the next reads it."""
        start, length = block
        if self._last_use[start : start + length].max() >= start + 2 * length:
            return False
        first, middle = self._first_edge[[start, start + length]]
        ours, theirs = self._read[first:middle], self._read[middle : 2 * middle - first]
        return bool(((ours == theirs) | (ours >= start - length)).all())

    def inside(self, block: Block) -> list[Node]:
        return self.nodes[block.start : block.start + block.length]

    def without(self, dropped: Sequence[Block]) -> tuple[Graph, dict[Node, Node]]:
        """The graph without these blocks, and the node that stands for each that changed."""
        made: dict[Node, Node] = {}
        earlier = {
            node: self.nodes[block.start + i - block.length]
            for block in dropped
            for i, node in enumerate(self.inside(block))
        }
        for node in self.nodes:
            if node in earlier:
                made[node] = made.get(earlier[node], earlier[node])
            elif not made.keys().isdisjoint(node.inputs):
                inputs = tuple(made.get(each, each) for each in node.inputs)
                made[node] = dataclasses.replace(node, inputs=inputs)
        outputs = {name: made.get(node, node) for name, node in self.graph.outputs.items()}
        return dataclasses.replace(self.graph, outputs=outputs, state={}), made


def _settings(node: Node) -> Hashable:
    if node.op == "weight":
        return None if node.is_float else node
    if node.op == "input":
        return node
    return None if node.op == "slice" and node.kind is Kind.WEIGHTS else settings_of(node)
