"""What a plan does to each parameter, in the terms that matter to an optimizer."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter

from bridge._core.types import Shape
from bridge._plan import steps as recipes
from bridge._plan.entries import Entries
from bridge._plan.steps import Steps

_ONE_TO_ONE = {"source", "reshape", "transpose", "flip", "part", "take", "concatenate", "stack"}


@dataclasses.dataclass(frozen=True)
class Route:
    """How one of the target's parameters is made.

    Attributes:
        is_whole: It holds all of one source and nothing else, perhaps scaled or shifted.
        axes: If it only reorders that source's axes, the source's axis for each of its own.
            An axis of size 1 that it adds is `None`.
        flipped: Its axes that run backwards.
    """

    name: str
    steps: Steps
    shape: Shape
    sources: dict[str, Shape]
    ops: frozenset[str]
    is_whole: bool
    axes: tuple[int | None, ...] | None
    flipped: tuple[int, ...]

    @property
    def source(self) -> str:
        return next(iter(self.sources))

    @property
    def scales(self) -> list[float]:
        return [step["value"] for step in recipes.walk(self.steps) if step["op"] == "scale"]

    @property
    def is_regrouped(self) -> bool:
        return not self.is_whole and bool(self.ops & {"concatenate", "stack", "part", "take"})

    @property
    def is_in_place(self) -> bool:
        """Whether each element is where it was."""
        return self.ops <= {"source", "scale", "shift"}


def _axes(steps: Steps, shape: Shape) -> tuple[tuple[int | None, ...] | None, tuple[int, ...]]:
    axes: list[int | None] = list(range(len(shape)))
    flipped: set[int | None] = set()
    for step in steps:
        if step["op"] == "transpose":
            axes = [axes[i] for i in step["axes"]]
        elif step["op"] == "flip":
            flipped ^= {axes[i] for i in step["axes"]}
        elif step["op"] == "reshape":
            long = [axis for axis in axes if axis is not None and shape[axis] != 1]
            if [shape[axis] for axis in long] != [n for n in step["shape"] if n != 1]:
                return None, ()
            axes = [None if n == 1 else long.pop(0) for n in step["shape"]]
        elif step["op"] not in ("source", "scale", "shift"):
            return None, ()
    return tuple(axes), tuple(i for i, axis in enumerate(axes) if axis in flipped)


def routes_of(plan: Entries) -> dict[str, Route]:
    routes = {}
    for name, steps in plan.steps.items():
        if plan.targets[name].collection != "params":
            continue
        shape, ops = plan.targets[name].shape, frozenset(s["op"] for s in recipes.walk(steps))
        sources = {source: plan.sources[source].shape for source in recipes.sources_of(steps)}
        sizes = [math.prod(each) for each in sources.values()]
        is_whole = sizes == [math.prod(shape)] and ops - {"scale", "shift"} <= _ONE_TO_ONE
        axes, flipped = _axes(steps, *sources.values()) if is_whole else (None, ())
        routes[name] = Route(name, steps, shape, sources, ops, is_whole, axes, flipped)
    return routes


def copies(routes: dict[str, Route]) -> list[str]:
    """The parameters that hold more values than the one source that they share."""
    alone = [r for r in routes.values() if len(r.sources) == 1 and not r.ops & {"full", "constant"}]
    used: Counter[str] = Counter()
    for route in alone:
        used[route.source] += math.prod(route.shape)
    return [r.name for r in alone if used[r.source] > math.prod(r.sources[r.source])]
