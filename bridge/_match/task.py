"""What the matcher is asked, and what it answers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bridge._core.types import Leaf
from bridge._graph.domains import Domain
from bridge._graph.examples import Examples
from bridge._graph.function import Function
from bridge._graph.nodes import Graph
from bridge._match.hints import Hints
from bridge._plan.plan import Plan


class Task(NamedTuple):
    """Each tuple is the source's, then the target's. `arrays` may be abstract."""

    functions: tuple[Function, Function]
    graphs: tuple[Graph, Graph]
    arrays: tuple[Mapping[str, Leaf], Mapping[str, Leaf]]
    examples: Examples
    domains: Mapping[int, Domain]
    hints: Hints


class Obstacle(NamedTuple):
    """Why a search that reached the outputs still gives no plan."""

    sentence: str
    source_path: str | None = None
    target_path: str | None = None


class Guess(NamedTuple):
    """How far a failed search got.

    Attributes:
        inputs: Those of the source's that it ran on, by position.
        plan: What it found, with the rest filled as seemed likeliest.
        homeless: The target's weights at that depth which nothing in the source fits.
        spent_budget: The number of tries, if they ran out.
    """

    inputs: Mapping[int, np.ndarray]
    plan: Plan
    homeless: list[str]
    spent_budget: int | None


@dataclasses.dataclass(frozen=True)
class Match:
    """A plan, which is only partial if there is a `guess` or an `obstacle`."""

    plan: Plan
    guess: Guess | None = None
    obstacle: Obstacle | None = None
    leftovers: Sequence[str] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
