"""Evaluating a graph on demand, over one flat store of weights that can be edited."""

from __future__ import annotations

import bisect
import dataclasses
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from bridge._graph import kernels
from bridge._match.trace import Graph, Kind, Node, ancestors

_CACHE_BYTES = 192 * 2**20


# The unbroken runs of addresses that are alive. A NumPy view of one is a regular grid.
_lines: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def _grid(flat: np.ndarray, addresses: np.ndarray) -> np.ndarray | None:
    """`flat[addresses]` as a view, where that is possible. Indexing is many times slower."""
    if (
        addresses.base is None
        or _lines.get(id(addresses.base)) is not addresses.base
        or not addresses.size
    ):
        return None
    strides = [step // addresses.itemsize * flat.itemsize for step in addresses.strides]
    return np.lib.stride_tricks.as_strided(flat[addresses.flat[0] :], addresses.shape, strides)


def read(flat: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    """The values at `addresses`. They may share memory with `flat`."""
    grid = _grid(flat, addresses)
    return flat[addresses] if grid is None else grid


def write(flat: np.ndarray, addresses: np.ndarray, values: Any) -> None:
    if (grid := _grid(flat, addresses)) is None:
        flat[addresses] = values
    else:
        grid[...] = values


class _Cache:
    """Keeps the newest arrays up to a total size."""

    def __init__(self) -> None:
        self.items: OrderedDict[Node, Any] = OrderedDict()
        self._bytes = 0

    def put(self, node: Node, value: Any) -> None:
        self.drop(node)
        self.items[node] = value
        self._bytes += 4 * node.size

    def drop(self, node: Node) -> None:
        if self.items.pop(node, None) is not None:
            self._bytes -= 4 * node.size

    def trim(self, keep: int) -> None:
        while self._bytes > _CACHE_BYTES and len(self.items) > keep:
            self.drop(next(iter(self.items)))


class Machine:
    """A graph with its weights. Every weight element has an address in `store`.

    Args:
        graph: The graph.
        names: The path of each of the model's arrays.
        roots: The values of interest; all else is ignored.
        composites: Whether a matrix that is computed from weights counts as a weight itself.
    """

    def __init__(
        self, graph: Graph, names: Sequence[str], roots: Iterable[Node], composites: bool = False
    ) -> None:
        self.graph = graph
        self.names = {node: names[i] for i, node in enumerate(graph.leaves) if node.op == "weight"}
        self.formulas: dict[Node, Node] = {}
        roots = list(roots)
        self.reached = {node for node in ancestors(roots) if not node.inputs}
        if composites:
            self._store_composites(ancestors(roots))
        self.nodes = ancestors(roots)
        self.consumers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for each in dict.fromkeys(node.inputs):
                self.consumers[each].append(node)
        self.leaves = list(self.names)
        self.starts = np.cumsum([0, *(leaf.size for leaf in self.leaves)]).tolist()
        self.start = dict(zip(self.leaves, self.starts, strict=False))
        is_complex = any(leaf.dtype.kind == "c" for leaf in self.leaves)
        self.store = np.zeros(self.starts[-1], np.complex64 if is_complex else np.float32)
        self.address_dtype = np.int32 if self.starts[-1] < 2**31 else np.int64
        self._values, self._addresses = _Cache(), _Cache()
        self._computed: set[Node] = set()

    def _store_composites(self, nodes: list[Node]) -> None:
        """Turn each computed matrix, such as a normalised one, into a leaf with a formula."""
        matrices = [node.inputs[node.weight_side] for node in nodes if node.weight_side is not None]

        def is_formula(node: Node) -> bool:
            return node.kind is Kind.DERIVED and node.op not in kernels.LAYOUT

        below = ancestors(matrices, lambda node: node.kind is not Kind.DERIVED or is_formula(node))
        for node in filter(is_formula, below):
            self.formulas[node] = dataclasses.replace(node)
            parts = [self.names[each] for each in ancestors([node]) if each in self.names]
            self.names[node] = " with ".join(parts)
            node.op, node.inputs = "weight", ()
        for node in below:
            if node.kind is Kind.DERIVED:
                node.kind = Kind.VIEW

    def region(self, leaf: Node) -> np.ndarray:
        return self.store[self.start[leaf] : self.start[leaf] + leaf.size].reshape(leaf.shape)

    def leaf_at(self, address: Any) -> Node:
        return self.leaves[bisect.bisect_right(self.starts, int(address)) - 1]

    def leaves_at(self, addresses: np.ndarray) -> list[Node]:
        low, high = self.leaf_at(addresses.min()), self.leaf_at(addresses.max())
        if low is high:
            return [low]
        return [
            self.leaves[i - 1] for i in np.unique(np.searchsorted(self.starts, addresses, "right"))
        ]

    def addresses(self, view: Node) -> np.ndarray:
        """Where each element of a view is stored; -1 for a constant that was joined to it."""
        if view.kind is Kind.CONSTANT:
            return np.broadcast_to(self.address_dtype(-1), view.shape)
        if view.op == "weight":
            if view not in self._addresses.items:
                start = self.start[view]
                line = np.arange(start, start + view.size, dtype=self.address_dtype)
                _lines[id(line)] = line
                self._addresses.put(view, line)
                self._addresses.trim(1)
            return self._addresses.items[view].reshape(view.shape)
        if view.op in kernels.LAYOUT:
            return move(view, self.addresses, self.address_dtype)
        (inner,) = (each for each in view.inputs if each.kind is Kind.VIEW)
        return np.broadcast_to(self.addresses(inner), view.shape)

    def _read(self, node: Node) -> Any:
        if node.value is not None:
            return node.value
        if node.op == "weight":
            region = self.region(node)
            return region if node.dtype.kind == "c" else region.real
        return self.compute(node) if node.is_weights else self._values.items[node]

    def compute(self, node: Node) -> Any:
        return kernels.run(
            node.op, node.params, node.eqn, list(map(self._read, node.inputs)), node.dtype
        )

    def value(self, node: Node) -> Any:
        def is_ready(each: Node) -> bool:
            return each.value is not None or each.is_weights or each in self._values.items

        pending = [node]
        while pending:
            top = pending[-1]
            if is_ready(top):
                pending.pop()
            elif missing := [each for each in top.inputs if not is_ready(each)]:
                pending.extend(missing)
            else:
                self._values.put(top, self.compute(top))
                self._computed.add(top)
        result = self._read(node)
        self._values.trim(64)
        return result

    def outputs(self) -> dict[str, Any]:
        return {name: self.value(node) for name, node in self.graph.outputs.items()}

    def invalidate(self, changed: Iterable[Node]) -> None:
        """Forget the values of `changed`, and of all that was computed from them."""
        pending = list(changed)
        while pending:
            node = pending.pop()
            if node in self._computed or node.is_weights:
                self._computed.discard(node)
                self._values.drop(node)
                pending.extend(self.consumers[node])

    def reset(self) -> None:
        self._values, self._addresses, self._computed = _Cache(), _Cache(), set()


def move(node: Node, of: Callable[[Node], np.ndarray], dtype: Any = np.int32) -> np.ndarray:
    """Send integer labels, one for each element of its operands, through a layout operation."""
    indices = [each.value for each in node.inputs[len(node.moved) :]]
    labels = [of(each) for each in node.moved]
    return kernels.run(node.op, {**node.params, "fill_value": -1}, None, [*labels, *indices], dtype)
