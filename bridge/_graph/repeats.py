"""Finding stretches of a graph that repeat, so that work on them is done once."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from bridge._graph.nodes import Kind, Node


def fingerprint(nodes: Sequence[Node], border: Collection[Node]) -> Hashable:
    """Equal for two stretches with the same operations, shapes and constants.

    `nodes` are in order, and `border` holds those whose values come from outside. Weights count
    by their shape alone, so the layers of a stack are repeats of each other.
    """
    position: dict[Node, int] = {}
    parts: list[Hashable] = []
    for node in nodes:
        position[node] = len(position)
        if node in border or (node.kind is Kind.WEIGHTS and node.op == "weight"):
            parts.append((node.kind, node.shape, node.dtype))
        else:
            inputs = tuple(position.get(each) for each in node.inputs)
            parts.append((node.op, inputs, node.shape, node.dtype, settings_of(node)))
    return tuple(parts)


def settings_of(node: Node) -> Hashable:
    value = node.params.get("value")
    if isinstance(value, np.ndarray):
        return (
            hashlib.blake2b(value.tobytes()).digest(),
            node.params.get("role"),
            node.params.get("how"),
        )
    settings = tuple(node.params.items())
    try:
        hash(settings)
    except TypeError:
        return node
    return settings
