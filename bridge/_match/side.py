"""One of the two models in a port, with all that the search needs to know of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bridge._match.features import segments_of
from bridge._match.machine import Machine
from bridge._match.sites import Site, Vector
from bridge._match.trace import Graph, Node
from bridge._match.units import Unit, find_units


def bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class Side:
    """Sets of units are integers, with one bit for each."""

    def __init__(self, graph: Graph, names: Sequence[str], entries: Sequence[Any]) -> None:
        self.graph = graph
        self.machine = Machine(graph, names, graph.outputs.values(), composites=True)
        pairs = zip(graph.leaves, entries, strict=True)
        self.parameters = {leaf for leaf, entry in pairs if entry.collection == "params"}
        self.sites, self.units = find_units(self.machine, self.parameters)
        self.segments = {site: segments_of(site) for site in self.sites}
        self.products = sum(1 << i for i, unit in enumerate(self.units) if isinstance(unit, Unit))
        self.reused = [
            i for i, u in enumerate(self.units) if isinstance(u, Vector) and len(u.uses) > 1
        ]
        self.of_site: dict[Site, int] = defaultdict(int)
        self.vectors_in: dict[Node, list[int]] = defaultdict(list)
        self.upstream: dict[Node, int] = defaultdict(int)
        for i, unit in enumerate(self.units):
            for site in unit.terms if isinstance(unit, Unit) else ():
                self.of_site[site] |= 1 << i
            for leaf in self.leaves_of(unit) if isinstance(unit, Vector) else ():
                self.vectors_in[leaf].append(i)
            for use in unit.uses:
                self.upstream[use] |= 1 << i
        for node in self.machine.nodes:
            for each in node.inputs:
                self.upstream[node] |= self.upstream[each]

    def leaves_of(self, unit: Unit | Vector) -> list[Node]:
        if isinstance(unit, Vector):
            addresses = self.machine.addresses(unit.extents[0])
            return self.machine.leaves_at(
                addresses if addresses.min() >= 0 else addresses[addresses >= 0]
            )
        corners = [
            site.matrix()[[0, -1]][:, columns].ravel() for site, columns in unit.terms.items()
        ]
        return self.machine.leaves_at(
            np.concatenate([*corners, *(b.addresses for b in unit.biases)])
        )

    def name_of(self, unit: Unit | Vector) -> str:
        return ", ".join(self.machine.names[leaf] for leaf in self.leaves_of(unit))
