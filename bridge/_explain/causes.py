"""Naming what differs between two stretches of computation.

Whatever follows a difference looks different too, so of the explanations that the rules offer,
the one that applies earliest wins.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from bridge._check.findings import Cause, Difference
from bridge._core.errors import listing
from bridge._explain.readings import Reading
from bridge._explain.rules import RULES, Explanation, first_of
from bridge._graph.nodes import Kind, Node, ancestors, unmoved

# Inside a recurrent cell, any of these is more usefully told as another cell.
_OF_GATES = {Cause.OPERATION, Cause.WEIGHTS, Cause.AXIS, Cause.SCALE, Cause.CONSTANT} | {
    Cause.ACTIVATION,
    Cause.LAYER,
}


def explain(difference: Difference, statistics: Collection[Node]) -> Explanation:
    """The likeliest reason. `statistics` holds both models' weights that are not parameters."""
    theirs, ours = (
        Reading(side, difference.values, difference.pair.random)
        for side in (difference.source, difference.target)
    )

    def depth(found: Explanation) -> int:
        sides = (theirs, found.source), (ours, found.target)
        return max(1, min(side.depth.get(node, 0) for side, node in sides if node is not None))

    offers = [found for rule in RULES if (found := rule(theirs, ours)) is not None]
    found = min(offers, key=depth) if offers else _otherwise(theirs, ours, statistics)
    if difference.state is not None:
        found = _state(theirs, ours)
    elif found.cause in _OF_GATES and _is_another_cell(ours, difference.pair.nodes):
        sentence = (
            "another recurrent cell: its gates are applied differently. A GRU that resets the "
            "state before its matrix, as Haiku's does, is not the function that the others compute"
        )
        found = Explanation(Cause.RECURRENCE, sentence)
    elif (theirs.branches or ours.branches) and not difference.is_ordinary:
        found = Explanation(
            Cause.BRANCH,
            f"another branch, which the example does not take; there, {found.sentence}",
            found.source or first_of(theirs.branches),
            found.target or first_of(ours.branches),
        )
    if found.source is None and found.target is None:
        return found._replace(source=theirs.first, target=ours.first)
    in_target = {twin: node for node, twin in difference.twins.items()}
    return found._replace(
        source=found.source
        or _left_out(found.target, ours, difference.twins)
        or theirs.last_shared,
        target=found.target or _left_out(found.source, theirs, in_target) or ours.last_shared,
    )


def _left_out(node: Node | None, side: Reading, twins: Mapping[Node, Node]) -> Node | None:
    """Where the other model has the value that only this one goes on to use in `node`."""
    behind = ancestors([node] if node else [], side.start.__contains__)
    shared = [each for each in behind if each in side.start and each.kind is Kind.ACTIVATION]
    return twins.get(shared[-1]) if shared else None


def _otherwise(theirs: Reading, ours: Reading, statistics: Collection[Node]) -> Explanation:
    """When no rule has a name for it."""
    if not theirs.steps and not ours.steps:
        sentence = "the same values come out in another order or under other names"
        return Explanation(Cause.AXIS, sentence)
    if not theirs.steps or not ours.steps:
        longer, shorter = ("source", "target") if theirs.steps else ("target", "source")
        sentence = f"a missing layer: the {longer} goes on from the value where the {shorter} ends"
        return Explanation(Cause.LAYER, sentence)
    counts = Counter(theirs.operations.values()), Counter(ours.operations.values())
    only_theirs, only_ours = counts[0] - counts[1], counts[1] - counts[0]
    if only_theirs or only_ours:
        sentence = (
            f"another operation: the source has {listing(only_theirs, 4)}, where the target has "
            f"{listing(only_ours, 4)}"
        )
        a, b = _first_unlike(theirs, ours)
        return Explanation(
            Cause.OPERATION, sentence, a if only_theirs else None, b if only_ours else None
        )
    weights = [*_weights_of(theirs.first), *_weights_of(ours.first)]
    if any(node in statistics for node in weights):
        sentence = "other running statistics: they differ, or mean and variance are read crosswise"
        return Explanation(Cause.STATISTICS, sentence)
    if weights:
        sentence = "other weights: the same operations on the same input give other values"
        return Explanation(Cause.WEIGHTS, sentence)
    sentence = "the same operations give other values: an axis, an order or the wiring differs"
    return Explanation(Cause.AXIS, sentence)


def _first_unlike(theirs: Reading, ours: Reading) -> tuple[Node | None, Node | None]:
    """The first steps, in order, at which the two do other things."""
    a, b = list(theirs.operations), list(ours.operations)
    while a and b and theirs.operations[a[0]] == ours.operations[b[0]]:
        del a[0], b[0]
    return next(iter(a), None), next(iter(b), None)


def _weights_of(node: Node | None) -> list[Node]:
    operands = ancestors(node.inputs if node else (), lambda each: Kind.DATA in each.kind)
    return [each for each in operands if each.op == "weight"]


def _is_another_cell(reading: Reading, sides: Sequence[Sequence[Node]]) -> bool:
    """Whether the stretch is in a loop, in which only one model gates its state before a matrix."""

    def matrix(layer: Node) -> Node:
        return next(each for each in layer.inputs if each.kind is Kind.WEIGHTS)

    def is_gated(layer: Node) -> bool:
        factors = [
            x for each in map(unmoved, layer.inputs) if each.op == "mul" for x in each.inputs
        ]
        ops = [unmoved(factor).op for factor in factors]
        return "logistic" in ops and "tanh" not in ops  # An LSTM's output is the two together.

    near = ancestors([*reading.nodes[-1:], *reading.start], lambda node: node.is_layer)
    layers = [[node for node in side if node.is_layer] for side in sides]
    uses = Counter(map(matrix, layers[1]))
    is_in_a_loop = any(uses[matrix(node)] > 1 for node in near if node.is_layer)
    return is_in_a_loop and any(map(is_gated, layers[0])) != any(map(is_gated, layers[1]))


def _state(theirs: Reading, ours: Reading) -> Explanation:
    def momentum(side: Reading) -> str:
        kept = (f"{by:.4g}" for node, by in side.factors.items() if node.kind is Kind.WEIGHTS)
        return listing(dict.fromkeys(kept)) if side.steps else "no update"

    sentence = (
        f"a training step writes other state. The momentum is {momentum(theirs)} in the source "
        f"and {momentum(ours)} in the target; if those agree, the statistic itself differs, as "
        "PyTorch's unbiased running variance does from the others'"
    )
    return Explanation(Cause.STATE, sentence, theirs.nodes[-1], ours.nodes[-1])
