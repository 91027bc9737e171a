"""A graph without what the search has no use for: casts, dropout, state and integer arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping

import numpy as np

from bridge._core.leaves import is_key, to_host
from bridge._core.types import Array, Leaf
from bridge._graph.evaluate import Run
from bridge._graph.function import concrete
from bridge._graph.nodes import Graph, Kind, Node, ancestors, consumers_in, descendants, only_moves
from bridge._match.layers import is_product

# From a node and its new inputs to the node that replaces it, if it is not just copied.
Rule = Callable[[Node, tuple[Node, ...]], Node | None]


def rewritten(graph: Graph, rule: Rule) -> Graph:
    """A copy of all that the outputs depend on."""
    made: dict[Node, Node] = {}
    for node in ancestors(graph.outputs.values(), lambda each: each.op == "draw"):
        inputs = tuple(made[each] for each in node.inputs if node.op != "draw")
        is_kept = node.op in ("input", "weight", "constant")
        made[node] = rule(node, inputs) or (
            node if is_kept else dataclasses.replace(node, inputs=inputs)
        )
    outputs = {name: made[node] for name, node in graph.outputs.items()}
    return dataclasses.replace(graph, outputs=outputs, state={})


def weights_in(graph: Graph) -> set[str]:
    """The paths of the float arrays, and of quantised matrices. Other integers are indices."""
    consumers = consumers_in(graph.nodes)

    def is_quantised(leaf: Node) -> bool:
        if not isinstance(leaf.dtype, np.dtype) or leaf.dtype == bool or leaf.dtype.itemsize > 1:
            return False
        uses = [use for use in descendants(leaf, consumers, only_moves) if not only_moves(use)]
        return len(leaf.shape) > 1 and all(use.is_layer or use.is_float for use in uses)

    return {path for path, leaf in graph.weights.items() if leaf.is_float or is_quantised(leaf)}


def plain(graph: Graph, weights: Collection[str], arrays: Mapping[str, Leaf]) -> Graph:
    """Arrays that are not among `weights` become constants."""
    outputs = set(graph.outputs.values())

    def constant(like: Node, value: Array, kind: Kind = Kind.CONSTANT) -> Node:
        return Node("constant", (), {"value": value}, like.shape, like.dtype, like.origin, kind)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op == "weight" and node.params["path"] not in weights:
            array = concrete(arrays[node.params["path"]])
            return constant(node, array if is_key(array) else to_host(array))
        if node.op == "draw":  # Dropout keeps every unit.
            return constant(node, np.full(node.shape, 1.99 if node.params["flipped"] else 1.01))
        if is_product(node) and {each.kind for each in inputs} == {Kind.CONSTANT, Kind.WEIGHTS}:
            # A first recurrent state is an input like the later ones, though it is constant.
            operands = (x if x.kind else constant(x, Run().value(x), Kind.DATA) for x in inputs)
            return dataclasses.replace(node, inputs=tuple(operands))
        return inputs[0] if node.op == "cast" and node not in outputs else None

    return rewritten(graph, rule)
