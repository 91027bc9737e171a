"""Widening a segment to what makes its free inputs, since it may never get some values of them."""

from __future__ import annotations

from collections.abc import Collection

from bridge._check.cuts import Cuts, Segment
from bridge._graph import kernels
from bridge._graph.nodes import Kind, Node, ancestors, only_moves, scalar_of

# A residual stream leads back through every layer, so widening along it must stop somewhere.
_MOST_OPENED = 200


def constrained(segment: Segment) -> list[Node]:
    """Its free inputs that cannot be just anything, in order."""
    return [node for node in segment.free if not _can_be_anything(node, segment.free)]


def _can_be_anything(node: Node, free: Collection[Node]) -> bool:
    """Whether some weights give it any value, whatever the other free values are."""
    while True:
        has_weights = any(x.kind is Kind.WEIGHTS and x.is_float for x in node.inputs)
        activations = [x for x in node.inputs if x.kind is Kind.ACTIVATION]
        if node.is_layer or (has_weights and node.op in ("mul", "gather")):
            return True
        is_sum = node.op in ("add", "sub")
        if is_sum and has_weights and not any(x in free for x in activations):
            return True
        is_moved = only_moves(node) and node.size <= node.inputs[0].size
        is_scaled = node.op in ("mul", "div") and scalar_of(node.inputs[1])
        if not activations or not (is_sum or is_moved or is_scaled):
            return False
        # Of a residual sum, the branch comes last.
        node = max(activations, key=lambda each: each.number)
        if node in free:
            return False


def masked(cuts: Cuts, segment: Segment) -> set[Node]:
    """The cuts between a mask's fill and the segment. No draw is like a masked value."""

    def follows_a_fill(node: Node) -> bool:
        behind = ancestors([node], lambda each: each.op in kernels.PRODUCTS)
        return any(each.params.get("role") == "fill" for each in behind)

    opened: set[Node] = set()
    while more := list(filter(follows_a_fill, segment.free)):
        opened.update(more)
        segment = cuts.segment(segment.cut, opened)
    return opened


def _opened_fully(cuts: Cuts, segment: Segment) -> set[Node]:
    opened: set[Node] = set()
    while more := constrained(segment):
        opened.update(more)
        segment = cuts.segment(segment.cut, opened)
    return opened


def fully(cuts: Cuts, segment: Segment) -> Segment:
    """Back to values that may be anything: the results of layers, and the inputs."""
    return cuts.segment(segment.cut, _opened_fully(cuts, segment))


def through_layers(cuts: Cuts, segment: Segment) -> Segment:
    """Past the nearest layers too, whose results can depend on each other."""
    opened = _opened_fully(cuts, segment)
    wide = cuts.segment(segment.cut, opened)
    while len(opened) < _MOST_OPENED and (more := [n for n in wide.free if not n.is_layer]):
        opened.update(more)
        wide = cuts.segment(segment.cut, opened)
    return cuts.segment(segment.cut, {*opened, *wide.free})
