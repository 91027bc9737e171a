"""Whether every branch of a segment has gone both ways."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from bridge._graph import kernels
from bridge._graph.domains import is_wrap
from bridge._graph.evaluate import Array, Run
from bridge._graph.nodes import Kind, Node, literals_of, unmoved

_NEAR_ZERO = 1e-5


def _is_branch(node: Node) -> bool:
    if node.kind is Kind.CONSTANT or node.op not in (*kernels.COMPARISONS, "max", "min", "clamp"):
        return False
    # Guards against NaN, infinity and negative indices are for values outside the domain.
    is_guard = len(set(node.inputs)) == 1 or not all(map(math.isfinite, literals_of(node)))
    is_epsilon = any(each.params.get("role") == "epsilon" for each in node.inputs)
    if is_guard or is_epsilon or _guards_a_softmax(node):
        return False
    return not (is_wrap(node) or node.inputs[0].dtype.kind == "c")


def _guards_a_softmax(node: Node) -> bool:
    """A sum of exponentials reaches zero only by underflow, or by a mask, which draws do vary."""
    sums = [x for x in map(unmoved, node.inputs) if x.op == "reduce_sum"]
    is_near_zero = any(abs(number) < _NEAR_ZERO for number in literals_of(node))
    return is_near_zero and any(unmoved(each.inputs[0]).op == "exp" for each in sums)


class Coverage:
    """The ways that each branch has not gone: a comparison's results, a limit's operands."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._missing = {
            node: {0, 1} if node.op in kernels.COMPARISONS else set(range(len(node.inputs)))
            for node in nodes
            if _is_branch(node)
        }

    def record(self, run: Run) -> None:
        for node, ways in self._missing.items():
            if not ways or (
                node not in run.values and not all(x in run.values for x in node.inputs)
            ):
                continue
            result = run.compute(node)
            operands = [run.value(each) for each in node.inputs]
            if node.op not in kernels.COMPARISONS:
                ways -= {way for way in ways if np.isclose(result, operands[way], 1e-9, 0).any()}
            elif node.op not in ("eq", "ne") and (operands[0] == operands[1]).any():
                ways.clear()  # A bound that is met but never passed, as a square's zero is.
            else:
                ways -= set(np.unique(result).astype(int).tolist())

    @property
    def unreached(self) -> list[Node]:
        return [node for node, ways in self._missing.items() if ways]

    def forced(self, run: Run) -> dict[Node, Array]:
        """The value that each unreached branch would have if it went the other way."""
        found = {}
        for node in self.unreached:
            way = min(self._missing[node])
            value = (
                np.asarray(bool(way))
                if node.op in kernels.COMPARISONS
                else run.value(node.inputs[way])
            )
            found[node] = np.broadcast_to(value, node.shape)
        return found
