"""Naming what differs between two stretches of computation.

Each rule looks at both readings, and may offer an explanation. Whatever follows a difference also
looks different, so the explanation that applies earliest wins, and among equals the first rule's.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from bridge._check.findings import Cause, Difference
from bridge._core.errors import listing
from bridge._explain.readings import Found, Reading
from bridge._graph.nodes import Kind, Node, ancestors, unmoved


class Explanation(NamedTuple):
    cause: Cause
    sentence: str
    source: Node | None = None
    target: Node | None = None


def _first(found: Found) -> Node | None:
    return next(iter(found), None)


def _unlike(theirs: Found, ours: Found) -> tuple[Node | None, Node | None] | None:
    """On each side, the first node whose reading the other side lacks; `None` if they are alike."""
    a = next((node for node, value in theirs.items() if value not in ours.values()), None)
    b = next((node for node, value in ours.items() if value not in theirs.values()), None)
    return (a, b) if a or b else None


def _only(a: Node | None) -> str:
    return "source" if a else "target"


def _window(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = _first(theirs.windows), _first(ours.windows)
    x, y = theirs.windows.get(a, {}), ours.windows.get(b, {})  # type: ignore[arg-type]
    if x != y and "pooling" in {**x, **y}:
        values = [side.get("pooling", "none") for side in (x, y)]
        is_padding = values[0].rpartition("padding")[0] == values[1].rpartition("padding")[0]
        sentence = f"another pooling: {values[0]} in the source, {values[1]} in the target"
        return Explanation(Cause.PADDING if is_padding else Cause.POOLING, sentence, a, b)
    if a and b and x != y:
        word = next(word for word in x if x[word] != y[word])
        sentence = f"another padding, stride or dilation: {word} {x[word]} in the source, {word} {y[word]} in the target"
        return Explanation(Cause.PADDING, sentence, a, b)
    if unlike := _unlike(theirs.pads, ours.pads):
        values = [
            side.pads.get(node, "none") for side, node in zip((theirs, ours), unlike, strict=True)
        ]  # type: ignore[arg-type]
        return Explanation(
            Cause.PADDING,
            f"another padding: {values[0]} in the source, {values[1]} in the target",
            *unlike,
        )
    if any(unmoved(node).op == "reduce_window_sum" for node in (*theirs.start, *ours.start)) and (
        theirs.factors or ours.factors or theirs.positions
    ):
        return Explanation(
            Cause.POOLING,
            "another pooling: the two averages count padded cells differently",
            theirs.first,
            ours.first,
        )
    if (
        a
        and b
        and "pooling" in x
        and not theirs.depth[a] > 1 < ours.depth[b]
        and a.shape != b.shape
    ):
        return Explanation(
            Cause.POOLING, "another pooling: the windows are alike, but not their axes", a, b
        )
    return None


def _heads(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = _first(theirs.heads), _first(ours.heads)
    if a is None or b is None or theirs.heads[a][0] == ours.heads[b][0]:
        return None
    (their_size, their_count), (our_size, our_count) = theirs.heads[a], ours.heads[b]
    sentence = (
        f"another head count: heads of size {their_size} in the source and {our_size} in the "
        f"target ({their_count} and {our_count} heads, counted over the batch)"
    )
    return Explanation(Cause.HEADS, sentence, a, b)


def _dropout(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = _first(theirs.dropouts), _first(ours.dropouts)
    if a is None and b is None:
        return None
    if a is None or b is None:
        return Explanation(
            Cause.DROPOUT, f"another dropout: only the {_only(a)} drops units here", a, b
        )
    (their_rate, their_count), (our_rate, our_count) = theirs.dropouts[a], ours.dropouts[b]
    if abs(their_rate - our_rate) > 4e-3:
        sentence = f"another dropout rate: {their_rate:g} in the source, {our_rate:g} in the target"
    elif their_count != our_count:
        sentence = f"another dropout: {their_count} independent draws in the source, {our_count} in the target"
    elif scale := _scale(theirs, ours):
        return Explanation(
            Cause.DROPOUT,
            f"another dropout: what is kept has {scale.sentence}",
            scale.source or a,
            scale.target or b,
        )
    else:
        return None
    return Explanation(Cause.DROPOUT, sentence, theirs.first, ours.first)


def _mask(theirs: Reading, ours: Reading) -> Explanation | None:
    if not (unlike := _unlike(theirs.masks, ours.masks)):
        a, b = _first(theirs.masks), _first(ours.masks)
        # Equal values went in, so masks that hide as much must hide other positions.
        if a is None or b is None or a is not theirs.first or b is not ours.first:
            return None
        unlike = a, b
    if theirs.masks and ours.masks:
        sentence = "another mask: the two leave out different positions"
        return Explanation(
            Cause.MASK, sentence, unlike[0] or _first(theirs.masks), unlike[1] or _first(ours.masks)
        )
    return Explanation(
        Cause.MASK, f"another mask: only the {_only(unlike[0])} masks values here", *unlike
    )


def _positions(theirs: Reading, ours: Reading) -> Explanation | None:
    unlike = _unlike(theirs.positions, ours.positions)
    if not unlike and theirs.first in theirs.positions and ours.first in ours.positions:
        unlike = theirs.first, ours.first
    if not unlike:
        return None
    if not (theirs.are_waves or ours.are_waves):
        return Explanation(
            Cause.CONSTANT, "another constant: an array of fixed numbers differs", *unlike
        )
    if theirs.positions and ours.positions:
        sentence = "other positions: they are counted, scaled or rotated differently"
        return Explanation(
            Cause.POSITIONS,
            sentence,
            unlike[0] or _first(theirs.positions),
            unlike[1] or _first(ours.positions),
        )
    return Explanation(
        Cause.POSITIONS,
        f"other positions: only the {_only(unlike[0])} applies positions here",
        *unlike,
    )


def _limit(theirs: Reading, ours: Reading) -> Explanation | None:
    if not (unlike := _unlike(theirs.limits, ours.limits)):
        return None
    a, b = unlike
    if a and b:
        detail = f"{theirs.limits[a]:g} in the source, {ours.limits[b]:g} in the target"
    else:
        detail = f"only the {_only(a)} limits its values to {theirs.limits[a] if a else ours.limits[b]:g}"  # type: ignore[index]
    return Explanation(Cause.LIMIT, f"another limit on an activation: {detail}", a, b)


def _activation(theirs: Reading, ours: Reading) -> Explanation | None:
    if not (unlike := _unlike(theirs.curves, ours.curves)):
        return None
    names = [listing(dict.fromkeys(side.curves.values()), 2) for side in (theirs, ours)]
    return Explanation(
        Cause.ACTIVATION,
        f"another activation: {names[0]} in the source, {names[1]} in the target",
        *unlike,
    )


def _norm(theirs: Reading, ours: Reading) -> Explanation | None:
    if bool(theirs.roots) != bool(ours.roots):
        a, b = theirs.first if theirs.roots else None, ours.first if ours.roots else None
        return Explanation(
            Cause.NORMALISATION, f"a missing layer: only the {_only(a)} normalises here", a, b
        )
    if (unlike := _unlike(theirs.roots, ours.roots)) and unlike[0] and unlike[1]:
        a, b = unlike
        sentence = (
            f"another epsilon: {theirs.roots[a]:g} in the source, {ours.roots[b]:g} in the target"
        )
        if max(theirs.roots[a], ours.roots[b]) >= 5e-3:  # A smaller one is only ever a warning.
            return Explanation(Cause.EPSILON, sentence, unmoved(a.inputs[0]), unmoved(b.inputs[0]))
    return None


def _scale(theirs: Reading, ours: Reading) -> Explanation | None:
    totals = [math.prod(side.factors.values()) for side in (theirs, ours)]
    if math.isclose(*totals, rel_tol=1e-2):
        return None
    a, b = _unlike(theirs.factors, ours.factors) or (_first(theirs.factors), _first(ours.factors))
    x, y = theirs.factors.get(a), ours.factors.get(b)  # type: ignore[arg-type]
    values = ["none" if number is None else f"{number:.4g}" for number in (x, y)]
    return Explanation(
        Cause.SCALE, f"another scale: {values[0]} in the source, {values[1]} in the target", a, b
    )


def _axis(theirs: Reading, ours: Reading) -> Explanation | None:
    for (a, (shape, x)), (b, (other, y)) in zip(
        theirs.reductions.items(), ours.reductions.items(), strict=False
    ):
        if a.op == b.op and (a.size != b.size or (shape == other and x != y)):
            sentence = f"another axis: the source reduces {shape} over {x}, and the target {other} over {y}"
            return Explanation(Cause.AXIS, sentence, a, b)
    return None


def _literal(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = _unlike(theirs.literals, ours.literals) or (None, None)
    if a is None or b is None or a.op != b.op:
        return None
    return Explanation(
        Cause.CONSTANT,
        f"another constant: {theirs.literals[a]} in the source, {ours.literals[b]} in the target",
        a,
        b,
    )


RULES: list[Callable[[Reading, Reading], Explanation | None]] = [
    _window,
    _heads,
    _dropout,
    _positions,
    _mask,
    _limit,
    _activation,
    _norm,
    _scale,
    _axis,
    _literal,
]


def _is_recurrent(reading: Reading, nodes: Collection[Node]) -> bool:
    """Whether the stretch is in a gated cell whose matrix is used again and again."""

    def matrix(layer: Node) -> Node:
        return next(each for each in layer.inputs if each.kind is Kind.WEIGHTS)

    near = {
        matrix(n)
        for n in ancestors([*reading.nodes[-1:], *reading.start], lambda n: n.is_layer)
        if n.is_layer
    }
    uses = Counter(matrix(node) for node in nodes if node.is_layer)
    is_gated = {"logistic", "tanh"} <= {node.op for node in nodes}
    return is_gated and any(uses[each] > 1 for each in near)


def _otherwise(theirs: Reading, ours: Reading, statistics: Collection[Node]) -> Explanation:
    """When no rule has a name for it."""
    if not theirs.steps and not ours.steps:
        return Explanation(
            Cause.AXIS, "the same values come out in another order or under other names"
        )
    if not theirs.steps or not ours.steps:
        longer, shorter = ("source", "target") if theirs.steps else ("target", "source")
        return Explanation(
            Cause.LAYER,
            f"a missing layer: the {longer} goes on from the value where the {shorter} ends",
        )
    counts = [Counter(side.operations.values()) for side in (theirs, ours)]
    own = [counts[0] - counts[1], counts[1] - counts[0]]
    if any(own):
        a, b = (
            next((n for n, name in side.operations.items() if name in names), None)
            for side, names in zip((theirs, ours), own, strict=True)
        )
        sentence = f"another operation: the source has {listing(own[0], 4)}, where the target has {listing(own[1], 4)}"
        return Explanation(Cause.OPERATION, sentence, a, b)
    first_weights = [
        n
        for side in (theirs, ours)
        if side.first
        for n in ancestors(side.first.inputs, lambda n: Kind.DATA in n.kind)
        if n.op == "weight"
    ]
    if any(node in statistics for node in first_weights):
        return Explanation(
            Cause.STATISTICS,
            "other running statistics: they differ, or the mean and the variance are read crosswise",
        )
    if first_weights:
        return Explanation(
            Cause.WEIGHTS, "other weights: the same operations on the same input give other values"
        )
    return Explanation(
        Cause.AXIS, "the same operations give other values: an axis, an order or the wiring differs"
    )


def explain(
    difference: Difference, target: Collection[Node], statistics: Collection[Node]
) -> Explanation:
    """The likeliest reason. `target` holds all the target's nodes; `statistics`, both models'."""
    theirs, ours = (
        Reading(side, difference.values, difference.pair.random)
        for side in (difference.source, difference.target)
    )

    def depth(found: Explanation) -> int:
        sides = ((theirs, found.source), (ours, found.target))
        return max(1, min(side.depth.get(node, 0) for side, node in sides if node is not None))

    offers = [found for rule in RULES if (found := rule(theirs, ours)) is not None]
    found = min(offers, key=depth) if offers else _otherwise(theirs, ours, statistics)
    is_vague = found.cause in (
        Cause.OPERATION,
        Cause.WEIGHTS,
        Cause.AXIS,
        Cause.SCALE,
        Cause.CONSTANT,
    )
    if difference.state is not None:
        found = _state(theirs, ours)
    elif (is_vague or found.cause in (Cause.ACTIVATION, Cause.LAYER)) and _is_recurrent(
        ours, target
    ):
        sentence = (
            "another recurrent cell: its gates are applied differently. A GRU that resets the "
            "state before its matrix, as Haiku's does, is not the function that the others compute"
        )
        found = Explanation(Cause.RECURRENCE, sentence)
    elif (theirs.branches or ours.branches) and not difference.is_ordinary:
        sentence = f"another branch, which the example does not take; there, {found.sentence}"
        found = Explanation(
            Cause.BRANCH,
            sentence,
            found.source or _first(theirs.branches),
            found.target or _first(ours.branches),
        )
    if found.source is None and found.target is None:
        return found._replace(source=theirs.first, target=ours.first)
    return found._replace(
        source=found.source or theirs.last_shared, target=found.target or ours.last_shared
    )


def _state(theirs: Reading, ours: Reading) -> Explanation:
    def momentum(side: Reading) -> str:
        kept = (
            f"{factor:.4g}" for node, factor in side.factors.items() if node.kind is Kind.WEIGHTS
        )
        return listing(dict.fromkeys(kept)) if side.steps else "no update"

    sentence = (
        f"a training step writes other state. The momentum is {momentum(theirs)} in the source "
        f"and {momentum(ours)} in the target; if those agree, the statistic itself differs"
    )
    return Explanation(Cause.STATE, sentence, *(side.nodes[-1] for side in (theirs, ours)))
