"""Two graphs at one set of shapes, ready to be evaluated side by side."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bridge._check import rounding
from bridge._check.state import state_pairs
from bridge._check.subject import Subject
from bridge._check.weights import Point
from bridge._graph.domains import Domain, Sort
from bridge._graph.evaluate import Array, Disturbance, Links, Run, stored, wide_dtype
from bridge._graph.indexmap import IndexMap
from bridge._graph.nodes import Graph, Kind, Node, ancestors, work_of
from bridge._graph.outputs import Pairing


class Cut(NamedTuple):
    """The target's node has the values of the source's, in this layout."""

    source: Node
    target: Node
    layout: IndexMap
    error: float


class Pair:
    """The subject's graphs, or the same models' graphs at other shapes.

    Attributes:
        state: The source's and the target's value of each piece of state, by the target's path.
        nodes: The source's and the target's, in order.
        given: Values that replace their nodes in every run.
        lenient: Whether the epsilons or GELU forms differ, so that values meet only without them.
    """

    def __init__(
        self,
        subject: Subject,
        graphs: tuple[Graph, Graph],
        domains: Mapping[int, Domain],
        pinned: Mapping[Node, Array] | None = None,
    ) -> None:
        self.subject, self.graphs, self.domains = subject, graphs, domains
        self.state = state_pairs(subject) if subject.with_state and graphs is subject.graphs else {}
        self.nodes = tuple(
            ancestors([*graph.outputs.values(), *(ends[side] for ends in self.state.values())])
            for side, graph in enumerate(graphs)
        )
        self.in_source = frozenset((*self.nodes[0], *graphs[0].inputs))
        self.is_pinned = bool(pinned)
        self.given = {**rounding.unrounded(*self.nodes), **(pinned or {})}
        self.lenient = any(
            _are_unlike(self.nodes[0], self.nodes[1], read) for read in (epsilon_of, gelu_of)
        )

    @functools.cached_property
    def work(self) -> float:
        return sum(map(work_of, self.nodes))

    @functools.cached_property
    def random(self) -> frozenset[Node]:
        """The random numbers, and what is computed from them alone."""
        found: set[Node] = set()
        for node in (*self.nodes[0], *self.nodes[1]):
            varying = [each for each in node.inputs if each.kind is not Kind.CONSTANT]
            if node.op == "draw" or (varying and found.issuperset(varying)):
                found.add(node)
        return frozenset(found)

    def slack(self, source: Sequence[Node], target: Sequence[Node]) -> dict[Node, float]:
        found = rounding.slack_of(source, target)
        if self.subject.plan is None:
            found |= rounding.slack_of_weights(source, target)
        return {node: slack for node, slack in found.items() if node not in self.given}

    def leaf(self, point: Point, node: Node) -> Array:
        examples, is_in_source = self.subject.examples, node in self.in_source
        if node.op == "weight":
            read = point.weights.source if is_in_source else point.weights.target
            return read(node.params["path"])
        position = node.params["index"]
        if is_in_source:
            value = point.inputs.get(position, examples.arrays[0][position])
        else:
            value = examples.target_array(position, point.inputs)
        return (
            np.asarray(stored(value), wide_dtype(node.dtype))
            if isinstance(node.dtype, np.dtype)
            else value
        )

    def run(
        self,
        point: Point,
        lenient: bool = False,
        given: Mapping[Node, Array] | None = None,
        links: Links | None = None,
        disturb: Disturbance | None = None,
    ) -> Run:
        leaf = functools.partial(self.leaf, point)
        return Run(leaf, {**self.given, **(given or {})}, links, lenient, disturb)

    def position(self, leaf: Node) -> int | None:
        """Of the source's varied input that a node of either graph is, if it is one."""
        if leaf.op != "input":
            return None
        position: int = leaf.params["index"]
        if leaf not in self.in_source:
            link = self.subject.examples.links.get(position)
            position = -1 if link is None else link.source
        return position if position in self.domains else None

    def sort_of(self, leaf: Node) -> Sort | None:
        position = self.position(leaf)
        return None if position is None else self.domains[position].sort

    def typical_inputs(self, seed: int) -> dict[int, Array]:
        rng = np.random.default_rng(seed)
        leaves = self.graphs[0].inputs
        return {i: domain.typical(rng, leaves[i].shape) for i, domain in self.domains.items()}

    def is_outside_tables(self, run: Run) -> bool:
        """Whether both models read past the end of a table, which neither was written for."""
        return len({node in self.in_source for node in run.out_of_range}) == 2


def cuts_at_outputs(pair: Pair, pairings: Sequence[Pairing]) -> list[Cut]:
    """One for each of the target's outputs that has a counterpart."""
    theirs, ours = (graph.outputs for graph in pair.graphs)
    return [
        Cut(theirs[source], ours[target], layout, error)
        for target, source, layout, error in pairings
        if source is not None and layout is not None
    ]


def epsilon_of(node: Node) -> Hashable:
    is_epsilon = node.op == "constant" and node.params.get("role") == "epsilon"
    return (float(node.params["value"]), node.params["how"]) if is_epsilon else None


def gelu_of(node: Node) -> Hashable:
    return tuple(node.params.values()) if node.op == "gelu_gate" else None


def _are_unlike(
    source: Sequence[Node], target: Sequence[Node], read: Callable[[Node], Hashable]
) -> bool:
    theirs, ours = (Counter(filter(None, map(read, side))) for side in (source, target))
    if read is gelu_of and not (theirs and ours):
        return False  # The other may spell the same GELU in a way that has no name here.
    return theirs != ours and not (len(theirs) == 1 and set(theirs) == set(ours))
