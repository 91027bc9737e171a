"""Keeping a running mean out of a running variance's place.

A target that reads the two crosswise equals the source in eval if the plan crosses them too, and
is ruined by its first training step. Such a plan is put straight, so that the checker sees the
models as they are.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection

from bridge._core.inside import layout_of
from bridge._core.model import Model
from bridge._graph.capture import capture
from bridge._graph.function import Function
from bridge._graph.nodes import Kind, Node, ancestors, unmoved
from bridge._plan import steps as recipes
from bridge._plan.steps import Steps

_AVERAGING = ("add", "sub", "mul", "div", "max", "reduce_sum", "cast", "select_n")


def uncross(
    steps: dict[str, Steps], functions: tuple[Function, Function], hints: Collection[str]
) -> None:
    source, target = functions[0].model, functions[1].model
    origin, by_shape = {}, defaultdict(list)
    for path, recipe in steps.items():
        names = recipes.sources_of(recipe)
        if names and path not in hints and target[path].collection != "params":
            origin[path] = names[0]
            by_shape[_keys(target, path)[:-1], target[path].value.shape].append(path)
    pairs = [pair for paths in by_shape.values() for pair in itertools.combinations(paths, 2)]
    if not pairs:
        return
    theirs, ours = map(_second_moments, functions)
    for a, b in pairs:
        there: list[object]
        here: list[object]
        if {a, b} <= ours.keys() and {origin[a], origin[b]} <= theirs.keys():
            there, here = [theirs[origin[a]], theirs[origin[b]]], [ours[a], ours[b]]
        else:  # Nothing updates them, so only the names that both models use can tell.
            there = [_name(source, origin[a]), _name(source, origin[b])]
            here = [_name(target, a), _name(target, b)]
        if there != here and there == here[::-1]:
            steps[a], steps[b] = steps[b], steps[a]


def _name(model: Model, path: str) -> str | None:
    """The last key, unless it is only a position."""
    return next((key for key in _keys(model, path)[-1:] if isinstance(key, str)), None)


def _keys(model: Model, path: str) -> tuple[object, ...]:
    return tuple(layout_of(model).entries[layout_of(model).index[path]].path)


def _second_moments(function: Function) -> dict[str, bool]:
    """For each array that a training step updates from its input: whether with squares of it."""
    try:
        graph = capture(Function(function.model.train(), function.inputs, function.key))
    except Exception:  # The user's code may need more for training than the example gives.
        return {}
    return {
        path: _averages_squares(node)
        for path, node in graph.state.items()
        if Kind.DATA in node.kind
    }


def _averages_squares(update: Node) -> bool:
    def is_square(node: Node) -> bool:
        return node.op in ("square", "integer_pow") or (
            node.op == "mul" and len(set(map(unmoved, node.inputs))) == 1
        )

    def ends_the_average(node: Node) -> bool:
        is_product = node.op in ("mul", "div") and all(Kind.DATA in x.kind for x in node.inputs)
        return is_product or Kind.DATA not in node.kind or not (node.moved or node.op in _AVERAGING)

    return any(
        is_square(node) and Kind.DATA in node.kind for node in ancestors([update], ends_the_average)
    )
