"""What the checker is asked about."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from bridge._core.types import Leaf
from bridge._graph.domains import Domain
from bridge._graph.examples import Examples
from bridge._graph.function import Function
from bridge._graph.nodes import Graph, ancestors
from bridge._plan.plan import Plan


@dataclasses.dataclass(frozen=True)
class Subject:
    """Two models, and how their weights are related. Each tuple is the source's, then the target's.

    Attributes:
        functions: To trace the models at other shapes, and to run them.
        graphs: At the example's shapes.
        domains: Of the source's inputs that are varied, by position.
        arrays: By path, with running statistics settled. They are used wherever no plan
            relates the two models.
        plan: With one, the question is about all weights; without, about `arrays` alone.
        with_state: Whether the state that a call writes counts as an output.
    """

    functions: tuple[Function, Function]
    graphs: tuple[Graph, Graph]
    examples: Examples
    domains: Mapping[int, Domain]
    arrays: tuple[Mapping[str, Leaf], Mapping[str, Leaf]]
    plan: Plan | None
    with_state: bool = False

    @property
    def draws(self) -> bool:
        """Whether either model draws random numbers."""
        return any(node.op == "draw" for graph in self.graphs for node in ancestors(graph.roots))
