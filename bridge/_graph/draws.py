"""Random numbers as a function of the values that they are applied to.

Two frameworks never draw the same dropout mask, nor in the same layout. So each uniform number
becomes a hash of the activations that it meets. Equal models then draw alike, while another rate,
a missing rescale or a mask that is shared along another axis still shows.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from bridge._graph import kernels
from bridge._graph.evaluate import Run
from bridge._graph.nodes import Kind, Node, ancestors, descendants, scalar_of

_GENERATORS = ("random_bits", "threefry2x32", "rng_bit_generator")
_LABEL = np.dtype(np.int64)


def share_draws(nodes: Sequence[Node], consumers: Mapping[Node, list[Node]]) -> None:
    random: set[Node] = set()  # Raw bits, before they are made floats.
    uses: Counter[Node] = Counter()
    for node in nodes:
        if node.op in _GENERATORS or (not node.is_float and not random.isdisjoint(node.inputs)):
            random.add(node)
        elif node.op == "bitcast_convert_type" and node.inputs[0] in random and _is_seeded(node):
            _share(node, consumers, uses)


def _is_seeded(node: Node) -> bool:
    """Numbers from a key that is written into the model are the same at every call."""
    keys = (each for each in ancestors([node]) if each.params.get("role") == "key")
    return node.kind is not Kind.CONSTANT or any(keys)


def _share(uniform: Node, consumers: Mapping[Node, list[Node]], uses: Counter[Node]) -> None:
    """`uniform` is JAX's number between 1 and 2, from which it makes every distribution."""
    chain = {uniform}

    def may_be_alone(node: Node) -> bool:
        return node.kind in (uniform.kind, Kind.CONSTANT) or not node.is_float

    # In order, so that the chain holds all of a node's inputs by the time it is asked about.
    meeting = None
    for node in descendants(uniform, consumers, may_be_alone):
        if chain.isdisjoint(node.inputs):
            continue
        if not all(each in chain or each.kind is Kind.CONSTANT for each in node.inputs):
            meeting = node
            break
        if node.op in kernels.ELEMENTWISE or len(node.moved) == 1:
            chain.add(node)
    if meeting is None or meeting.op not in kernels.ELEMENTWISE:
        return  # The key decides, as it does in the models themselves.
    mask = next(x for x in meeting.inputs if x in chain)
    partner = _unscaled(
        next(x for x in meeting.inputs if x not in chain and x.kind is not Kind.CONSTANT)
    )
    params = {
        "shape": uniform.shape,
        "salt": uses[partner],
        "flipped": _keeps_high(uniform, mask, meeting),
    }
    uses[partner] += 1
    uniform.op, uniform.params = "draw", params
    uniform.inputs = partner, _labels(mask, uniform, chain)


def _unscaled(node: Node) -> Node:
    """Rescaling before or after the mask is the same dropout."""
    while True:
        varying = [each for each in node.inputs if scalar_of(each) is None]
        is_scaling = node.op == "mul" or (node.op == "div" and varying == [node.inputs[0]])
        if len(varying) != 1 or not (is_scaling or node.op == "cast"):
            return node
        node = varying[0]


def _labels(node: Node, uniform: Node, chain: set[Node]) -> Node:
    """For each element of `node`, the position of the random number that it was made from."""
    if node is uniform:
        line = Node("iota", (), {"shape": (node.size,), "dimension": 0}, (node.size,), _LABEL)
        return Node(
            "reshape", (line,), {"new_sizes": node.shape, "dimensions": None}, node.shape, _LABEL
        )
    inner = _labels(next(x for x in node.inputs if x in chain), uniform, chain)
    if node.op in kernels.ELEMENTWISE:
        return inner
    return dataclasses.replace(node, inputs=(inner, *node.inputs[1:]), dtype=_LABEL)


def _keeps_high(uniform: Node, mask: Node, meeting: Node) -> bool:
    """Whether large random numbers keep the value, as with a mask of what to drop."""
    steps = ancestors([mask], lambda each: each is uniform or each.op == "draw")
    others = {each: np.broadcast_to(1.5, each.shape) for each in steps if each.op == "draw"}
    if not mask.size or not any(each.op in (*kernels.COMPARISONS, "floor") for each in steps):
        return False

    def mask_at(number: float) -> float:
        run = Run(given={**others, uniform: np.broadcast_to(number, uniform.shape)})
        return abs(float(run.value(mask).flat[0]))

    low, high = mask_at(1.0001), mask_at(1.9999)
    if meeting.op != "select_n" or mask is not meeting.inputs[0]:
        return high > low
    kept = [case.kind is not Kind.CONSTANT for case in meeting.inputs[1:]]
    return kept[int(high)] and not kept[int(low)]
