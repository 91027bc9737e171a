"""Constants that two equal models may hold with different rounding."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from bridge._graph.evaluate import Array, stored
from bridge._graph.nodes import Node, scalar_of
from bridge._graph.normal import rounding_of

# People type a constant such as 1 / sqrt(8) to six or seven digits.
_TYPED = 2e-6
# A table that was computed in float32, as sines of positions are, loses about this much for each
# row that it has.
_TABLE_ROW = 2.0**-23
# Weights that went through float32 arithmetic on their way to the other model.
_CARRIED = 1e-5
# Two literals of one narrow type that are this close are the same literal, changed.
_SAME_LITERAL = 0.05


def _constants(nodes: Sequence[Node]) -> list[Node]:
    return [
        n for n in nodes if n.op == "constant" and n.is_float and n.size and "role" not in n.params
    ]


def _content(node: Node) -> Hashable:
    """The same for two arrays of the same numbers, whatever their signs, order and repeats."""
    value = np.abs(stored(node.params["value"]))
    return (
        float(value.flat[0]) if value.size == 1 else np.unique(value).astype(np.float64).tobytes()
    )


def _unshared(source: Sequence[Node], target: Sequence[Node]) -> list[tuple[Node, list[Node]]]:
    """Each constant that only one side holds, with those that only the other side holds."""
    contents = [{node: _content(node) for node in _constants(side)} for side in (source, target)]
    known = [set(side.values()) for side in contents]
    own = [[n for n, content in contents[i].items() if content not in known[1 - i]] for i in (0, 1)]
    return [(node, own[1 - i]) for i in (0, 1) for node in own[i]]


def unrounded(source: Sequence[Node], target: Sequence[Node]) -> dict[Node, Array]:
    """For each literal that is one of the other model's rounded to a narrow type, that literal."""
    found = {}
    for node, others in _unshared(source, target):
        wider = (other for other in others if other.dtype.itemsize > node.dtype.itemsize)
        for number in map(scalar_of, wider) if node.size == 1 else ():
            with np.errstate(over="ignore"):
                if number is not None and float(np.asarray(number, node.dtype)) == scalar_of(node):
                    found[node] = np.full(node.shape, number)
    return found


def slack_of(source: Sequence[Node], target: Sequence[Node]) -> dict[Node, float]:
    """How far off each constant that only one side holds may be, relative to its size."""
    found = {}
    for node, others in _unshared(source, target):
        value, rounding = stored(node.params["value"]), rounding_of(node.dtype)
        if _is_exact(value, rounding):
            continue
        if node.size > 1:
            found[node] = rounding + _TABLE_ROW * max(16, *node.shape)
        elif rounding < _TYPED:
            found[node] = _TYPED
        elif not any(_is_changed(node, other) for other in others):
            found[node] = rounding
    return found


def _is_exact(value: Array, rounding: float) -> bool:
    """Whole numbers are, and fractions such as 0.5 that use few of a wide type's digits."""
    sizes = np.abs(value)
    steps = np.where((sizes < 16) & (rounding < _TYPED), 256, 1)
    return bool(((np.round(sizes * steps) == sizes * steps) & (sizes <= 1 / rounding)).all())


def _is_changed(node: Node, other: Node) -> bool:
    a, b = scalar_of(node), scalar_of(other)
    if a is None or b is None or node.dtype != other.dtype or abs(a - b) > _SAME_LITERAL * abs(a):
        return False
    return abs(a * b - 1) > 4 * rounding_of(node.dtype)  # Unless one is the other's reciprocal.


def slack_of_weights(source: Sequence[Node], target: Sequence[Node]) -> dict[Node, float]:
    """Without a plan, weights are constants too. They are rounded if the models' types differ."""
    leaves = [[n for n in side if n.op == "weight" and n.is_float] for side in (source, target)]
    types = [{leaf.dtype for leaf in side} for side in leaves]
    return {
        leaf: _CARRIED if types[1 - i] <= {leaf.dtype} else max(_CARRIED, rounding_of(leaf.dtype))
        for i in (0, 1)
        for leaf in leaves[i]
    }
