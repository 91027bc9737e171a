"""Where a node is, in the user's terms: the nearest weights, a line, and a step of a scan."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bridge._graph.nodes import Kind, Node, ancestors, consumers_in, descendants


class Place(NamedTuple):
    path: str | None = None
    line: str | None = None
    step: int | None = None


def _weights_at(node: Node) -> str | None:
    operands = (
        [node] if node.kind is Kind.WEIGHTS else [x for x in node.inputs if x.kind is Kind.WEIGHTS]
    )
    leaves = [each for each in ancestors(operands) if each.op == "weight" and each.is_float]
    return str(leaves[0].params["path"]) if leaves else None


def _before(node: Node) -> Iterator[Node]:
    """The node and the activations that it is computed from, the latest first."""
    queue, seen = [(-node.number, node)], {node}
    while queue:
        _, current = heapq.heappop(queue)
        yield current
        for each in current.inputs:
            if each.kind is Kind.ACTIVATION and each not in seen:
                seen.add(each)
                heapq.heappush(queue, (-each.number, each))


def _after(node: Node, consumers: Mapping[Node, list[Node]]) -> Iterator[Node]:
    while uses := consumers.get(node):
        node = uses[0]
        yield node


def nearest_weights(node: Node) -> str | None:
    """The path of the weights that `node` uses, else of the last ones before it."""
    return next(filter(None, map(_weights_at, _before(node))), None)


def _scale_after(node: Node, nodes: Sequence[Node]) -> str | None:
    """The path of the weights that a norm ends by multiplying with."""
    later = descendants(node, consumers_in(nodes), lambda each: not _weights_at(each))
    use = next(filter(_weights_at, later), None)
    return _weights_at(use) if use is not None and use.op == "mul" else None


def place_of(node: Node | None, nodes: Sequence[Node], is_in_norm: bool = False) -> Place:
    """`nodes` are those around it, for a node that comes before its layer's weights."""
    if node is None:
        return Place()
    path, steps = nearest_weights(node), node.origin.steps
    if is_in_norm and not _weights_at(node):
        path = _scale_after(node, nodes) or path
    if path is None or not node.inputs:
        later = list(_after(node, consumers_in(nodes)))
        # A mask or a table of positions belongs to the layer that first uses it.
        user = next((each for each in later if each.kind is Kind.ACTIVATION), node)
        path, steps = path or nearest_weights(user), steps or user.origin.steps
        node = node if node.origin.equations else next(iter(later), node)
    return Place(path, node.origin.line, steps[0] if steps else None)
