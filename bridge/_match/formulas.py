"""Matrices that are computed from weights before use, such as normalised or low-rank ones.

Where the other model holds a plain matrix, such a one is taken as an array of its own. A source's
is then computed by the plan, and a target's is solved for its ingredients.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from bridge._graph import kernels
from bridge._graph.indexmap import squeezed
from bridge._graph.nodes import Graph, Kind, Node, ancestors
from bridge._match.layers import is_product
from bridge._match.plain import rewritten
from bridge._match.recipes import recipe_of
from bridge._match.views import Affine, Views
from bridge._plan.addresses import Addresses, Origin
from bridge._plan.infer import steps_for
from bridge._plan.steps import Steps


@dataclasses.dataclass(frozen=True)
class Formula:
    """Stands for an array's path."""

    node: Node

    @property
    def paths(self) -> list[str]:
        return [each.params["path"] for each in ancestors([self.node]) if each.op == "weight"]

    def __str__(self) -> str:
        return " with ".join(self.paths)


def _main_views(node: Node, views: Views) -> Iterator[Node]:
    """The arrays of which each element goes into one of the node's."""
    if node in views:
        if views.chain(node)[-1].size >= node.size:
            yield node
    elif node.op in kernels.ELEMENTWISE or (node.moved and node.inputs[0].size == node.size):
        for each in dict.fromkeys(node.inputs):
            if each.kind is Kind.WEIGHTS and each.size == node.size:
                yield from _main_views(each, views)


def find(graph: Graph) -> list[Node]:
    """Unlike a learned input after a layer, each is a matrix of weights that was adjusted."""
    nodes = graph.nodes
    matrices = [
        each
        for use in nodes
        if use.kind is Kind.ACTIVATION and (is_product(use) or use.op == "gather")
        for each in use.inputs
        if each.kind is Kind.WEIGHTS
    ]
    if all(node.moved or node.op in ("weight", "cast") for node in ancestors(matrices)):
        return []
    views = Views(nodes)
    below = ancestors(matrices, lambda node: node in views or not node.moved)
    computed = (n for n in below if n.kind is Kind.WEIGHTS and n not in views and not n.moved)
    return [n for n in computed if len(squeezed(n.shape)) > 1 and any(_main_views(n, views))]


def as_arrays(graph: Graph) -> Graph:
    formulas = set(find(graph))

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in formulas:
            return None
        params = {"path": Formula(node)}
        return Node("weight", (), params, node.shape, node.dtype, node.origin, Kind.WEIGHTS)

    return rewritten(graph, rule)


class Recipe:
    """Stands for an array that steps compute."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps


def steps_of(name: Hashable) -> Steps:
    """Those that give the array of an origin."""
    if isinstance(name, Formula):
        return recipe_of(name.node)
    return list(name.steps) if isinstance(name, Recipe) else [{"op": "source", "path": name}]


class Solution(NamedTuple):
    """What goes into a formula's ingredients.

    Attributes:
        landed: By path.
        zeroed: The paths of those that are set to zero; `free` has those that then have no effect.
    """

    landed: list[tuple[Origin, Addresses]]
    zeroed: list[str]
    free: list[str]


def solve(formula: Formula, matrix: Addresses, is_zero: Callable[[str], bool]) -> Solution | None:
    """Ingredients with which a sum, or a normalised matrix with a gain, comes out as `matrix`."""
    views, found = Views(ancestors([formula.node])), Solution([], [], [])
    main = next(_main_views(formula.node, views))

    def store(view: Node, value: Addresses) -> None:
        scale, offset = views.affine[view]
        value = value.broadcast_to(view.shape).scaled(1 / scale, -offset / scale)
        found.landed.extend(value.sent_to(views.addresses(view)))

    terms, factors = (dict(_operands(formula.node, op, views)) for op in ("add", "mul"))
    if terms.pop(main, None) and terms:
        for term in terms:
            parts = _multiplied(term, views)
            if not parts:
                return None
            # As when training starts: the factor that is zero in the target, else the last.
            paths = {part: Formula(part).paths for part in parts}
            zero = next((x for x in parts if all(map(is_zero, paths[x]))), parts[-1])
            store(zero, Addresses.of_number(0.0, zero.shape))
            found.zeroed.extend(paths.pop(zero))
            found.free.extend(path for each in paths.values() for path in each)
    else:
        base = views.chain(main)[-1]
        gains = [x for x in factors if x in views and views.chain(x)[-1] is not base]
        if factors.pop(main, None) != 1 or len(gains) != 1 or factors.pop(gains[0]) != 1:
            return None
        if views.affine[main] != Affine() or not factors:
            return None
        ((_, stored),) = Addresses.of_array("", main.shape).sent_to(views.positions(main, base))
        given = {base: steps_for(stored, lambda _: steps_for(matrix, steps_of))}
        if not all(_depends_only_on(base, factor) for factor in factors):
            return None
        inverses = [_inverse(factor, power, given) for factor, power in factors.items()]
        gain = functools.reduce(lambda a, b: [{"op": "multiply", "inputs": [a, b]}], inverses)
        shape = np.broadcast_shapes(*(factor.shape for factor in factors))
        if np.broadcast_shapes(shape, gains[0].shape) != gains[0].shape:
            return None
        store(gains[0], Addresses.of_array(Recipe(gain), shape))
    store(main, matrix)
    return found


def _operands(node: Node, op: str, views: Views, power: int = 1) -> Iterator[tuple[Node, int]]:
    """The terms of a sum, or the factors of a product with 1 or -1 for their powers."""
    is_split = node.op == op or (op, node.op) == ("mul", "div")
    if node in views or node.kind is Kind.CONSTANT or not is_split:
        yield node, power
    else:
        yield from _operands(node.inputs[0], op, views, power)
        yield from _operands(node.inputs[1], op, views, -power if node.op == "div" else power)


def _multiplied(node: Node, views: Views) -> list[Node]:
    """The views of which any, if it is zero, makes the node zero."""
    if node in views:
        return [node]
    is_product = node.op in ("mul", "dot_general")
    operands = (
        node.inputs if is_product else node.inputs[: node.op == "div" or len(node.moved) == 1]
    )
    return [view for each in operands for view in _multiplied(each, views)]


def _depends_only_on(base: Node, node: Node) -> bool:
    return all(x.op != "weight" or x is base for x in ancestors([node], lambda x: x is base))


def _inverse(factor: Node, power: int, given: dict[Node, Steps]) -> Steps:
    steps = recipe_of(factor, given)
    return steps if power < 0 else [*steps, {"op": "power", "value": -1.0}]
