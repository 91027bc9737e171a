"""Choosing a layout for each value, so that the conversions between them cost least."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

FIRST, LAST = "channels first", "channels last"
FIXED = 2**24  # The cost of a conversion where none can be written.

Node = Hashable


class Graph:
    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {LAST: 0, FIRST: 1}
        self._costs: dict[tuple[int, int], int] = {}
        self._last: set[int] = {0}

    def link(self, a: Node, b: Node, cost: int = FIXED) -> None:
        """It costs this much if the two have different layouts."""
        i, j = (self._numbers.setdefault(each, len(self._numbers)) for each in (a, b))
        if i != j:
            for pair in ((i, j), (j, i)):
                self._costs[pair] = min(FIXED, self._costs.get(pair, 0) + cost)

    def solve(self) -> None:
        """A minimum cut. Of equal ones, it leaves the most values in PyTorch's order."""
        if not self._costs:
            return
        size, costs = len(self._numbers), np.array(list(self._costs.values()), np.int32)
        places = tuple(np.array(list(self._costs), np.int32).T)
        capacity = sparse.csr_array((costs, places), shape=(size, size))
        left = (capacity - csgraph.maximum_flow(capacity, 0, 1).flow) > 0
        self._last = set(csgraph.breadth_first_order(left, 0, return_predecessors=False).tolist())

    def is_last(self, node: Node) -> bool:
        return self._numbers.get(node) in self._last
