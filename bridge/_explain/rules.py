"""One rule for each cause: it looks at both models' readings, and may offer an explanation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from bridge._check.findings import Cause
from bridge._core.errors import listing
from bridge._explain.readings import Found, Reading
from bridge._graph.nodes import Node, unmoved
from bridge._graph.normal import LARGEST_EPSILON

# bfloat16 rounds a rate or a factor by less than this.
_ROUNDED = 1e-2
# People type a factor to more digits than this.
_TYPED = 1e-5


class Explanation(NamedTuple):
    """A node is `None` for the model that lacks what the sentence names."""

    cause: Cause
    sentence: str
    source: Node | None = None
    target: Node | None = None


def first_of(found: Found) -> Node | None:
    return next(iter(found), None)


def _at(found: Found, node: Node | None, otherwise: object = "none") -> object:
    return otherwise if node is None else found[node]


def _unlike(theirs: Found, ours: Found) -> tuple[Node | None, Node | None]:
    """On each side, the first node whose reading the other side lacks."""
    a = next((node for node, value in theirs.items() if value not in ours.values()), None)
    b = next((node for node, value in ours.items() if value not in theirs.values()), None)
    return a, b


def _both(theirs: object, ours: object) -> str:
    return f"{theirs} in the source, {ours} in the target"


def _only(in_source: object) -> str:
    return f"only the {'source' if in_source else 'target'}"


def _convolution(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = first_of(theirs.convolutions), first_of(ours.convolutions)
    is_one_layer = (
        a and b and a.inputs[1].size == b.inputs[1].size and theirs.depth[a] == ours.depth[b]
    )
    if a and b and is_one_layer and (x := theirs.convolutions[a]) != (y := ours.convolutions[b]):
        word = next(word for word in x if x[word] != y[word])
        values = _both(f"{word} {x[word]}", f"{word} {y[word]}")
        return Explanation(Cause.PADDING, f"another padding, stride or dilation: {values}", a, b)
    # One may pad by itself what the other's convolution pads.
    are_alike = bool(a) == bool(b)
    a, b = _unlike(theirs.pads, ours.pads)
    if are_alike and (a or b):
        values = _both(_at(theirs.pads, a), _at(ours.pads, b))
        return Explanation(Cause.PADDING, f"another padding: {values}", a, b)
    return None


def _pooling(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = first_of(theirs.poolings), first_of(ours.poolings)
    x, y = str(_at(theirs.poolings, a)), str(_at(ours.poolings, b))
    if x != y:
        is_padding = a and b and x.rpartition("padding")[0] == y.rpartition("padding")[0]
        cause = Cause.PADDING if is_padding else Cause.POOLING
        return Explanation(cause, f"another pooling: {_both(x, y)}", a, b)
    follows_a_sum = any(unmoved(node).op == "reduce_window_sum" for node in theirs.start)
    if follows_a_sum and (theirs.factors or ours.factors or theirs.positions):
        sentence = "another pooling: the two averages count padded cells differently"
        return Explanation(Cause.POOLING, sentence, theirs.first, ours.first)
    if a and a is theirs.first and b is ours.first:
        sentence = "another pooling: the windows are alike, but not their axes"
        return Explanation(Cause.POOLING, sentence, a, b)
    return None


def _heads(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = first_of(theirs.heads), first_of(ours.heads)
    if a is None or b is None or theirs.heads[a][0] == ours.heads[b][0]:
        return None
    (their_size, their_count), (our_size, our_count) = theirs.heads[a], ours.heads[b]
    sentence = (
        f"another head count: heads of size {their_size} in the source and {our_size} in the "
        f"target ({their_count} and {our_count} heads, counted over the batch)"
    )
    return Explanation(Cause.HEADS, sentence, a, b)


def _dropout(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = first_of(theirs.dropouts), first_of(ours.dropouts)
    if a is None and b is None:
        return None
    if a is None or b is None:
        sentence = f"another dropout: {_only(a)} drops units here"
        return Explanation(Cause.DROPOUT, sentence, a and theirs.first, b and ours.first)
    (their_rate, their_count), (our_rate, our_count) = theirs.dropouts[a], ours.dropouts[b]
    if abs(their_rate - our_rate) > _ROUNDED / 2:
        sentence = f"another dropout rate: {_both(f'{their_rate:g}', f'{our_rate:g}')}"
    elif their_count != our_count:
        sentence = f"another dropout: {_both(f'{their_count} independent draws', our_count)}"
    elif scale := _scale(theirs, ours):
        sentence = f"another dropout: what is kept has {scale.sentence}"
    else:
        return None
    return Explanation(Cause.DROPOUT, sentence, theirs.first, ours.first)


def _unlike_or_first(
    theirs: Reading, ours: Reading, read: Callable[[Reading], Found]
) -> tuple[Node | None, Node | None] | None:
    """Equal values go into each first step, so if both are of this sort, they differ in it."""
    x, y = read(theirs), read(ours)
    a, b = _unlike(x, y)
    if a or b:
        return a or first_of(x), b or first_of(y)
    return (theirs.first, ours.first) if theirs.first in x and ours.first in y else None


def _mask(theirs: Reading, ours: Reading) -> Explanation | None:
    if (nodes := _unlike_or_first(theirs, ours, lambda side: side.masks)) is None:
        return None
    if all(nodes):
        return Explanation(Cause.MASK, "another mask: the two leave out other positions", *nodes)
    return Explanation(Cause.MASK, f"another mask: {_only(nodes[0])} masks values here", *nodes)


def _positions(theirs: Reading, ours: Reading) -> Explanation | None:
    if (nodes := _unlike_or_first(theirs, ours, lambda side: side.positions)) is None:
        return None
    if not (theirs.counts_positions or ours.counts_positions):
        sentence = "another constant: an array of fixed numbers differs"
        return Explanation(Cause.CONSTANT, sentence, *nodes)
    if all(nodes):
        sentence = "other positions: they are counted, scaled or rotated differently"
    else:
        sentence = f"other positions: {_only(nodes[0])} applies positions here"
    return Explanation(Cause.POSITIONS, sentence, *nodes)


def _limit(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = _unlike(theirs.limits, ours.limits)
    x, y = _at(theirs.limits, a, None), _at(ours.limits, b, None)
    if not (a or b):
        return None
    detail = _both(f"{x:g}", f"{y:g}") if a and b else f"{_only(a)} limits its values to {x or y:g}"
    return Explanation(Cause.LIMIT, f"another limit on an activation: {detail}", a, b)


def _activation(theirs: Reading, ours: Reading) -> Explanation | None:
    if not any(nodes := _unlike(theirs.curves, ours.curves)):
        return None
    names = [listing(dict.fromkeys(side.curves.values()), 2) for side in (theirs, ours)]
    return Explanation(Cause.ACTIVATION, f"another activation: {_both(*names)}", *nodes)


def _norm(theirs: Reading, ours: Reading) -> Explanation | None:
    if bool(theirs.roots) != bool(ours.roots):
        a, b = theirs.first if theirs.roots else None, ours.first if ours.roots else None
        sentence = f"a missing layer: {_only(a)} normalises here"
        return Explanation(Cause.NORMALISATION, sentence, a, b)
    a, b = _unlike(theirs.roots, ours.roots)
    # A small one is only ever a warning, so it is not what the models differ by.
    if a and b and max(x := theirs.roots[a], y := ours.roots[b]) > LARGEST_EPSILON:
        sentence = f"another epsilon: {_both(f'{x:g}', f'{y:g}')}"
        return Explanation(Cause.EPSILON, sentence, unmoved(a.inputs[0]), unmoved(b.inputs[0]))
    return None


def _table(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = _unlike(theirs.tables, ours.tables)
    if a is None or b is None:
        return None
    sentence = f"a table of another length: {_both(f'{theirs.tables[a]} rows', ours.tables[b])}"
    return Explanation(Cause.WEIGHTS, sentence, a, b)


def _rounding(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = _unlike(theirs.roundings, ours.roundings)
    if a is None and b is None:
        return None
    sentence = f"another rounding: {_both(_at(theirs.roundings, a), _at(ours.roundings, b))}"
    return Explanation(Cause.ROUNDING, sentence, a, b)


def _scale(theirs: Reading, ours: Reading) -> Explanation | None:
    totals = [math.prod(side.factors.values()) for side in (theirs, ours)]
    is_narrow = any(node.dtype.itemsize < 4 for node in (*theirs.factors, *ours.factors))
    if math.isclose(*totals, rel_tol=_ROUNDED if is_narrow else _TYPED):
        return None
    sums = [{node.op for node in side.reductions} for side in (theirs, ours)]
    if all(sums) and sums[0].isdisjoint(sums[1]):  # As a mean, with its factor, for a maximum.
        return None
    a, b = _unlike(theirs.factors, ours.factors)
    x, y = _at(theirs.factors, a, 1), _at(ours.factors, b, 1)
    if not (a or b):  # The same factors, but not as often.
        a, b, (x, y) = first_of(theirs.factors), first_of(ours.factors), totals
    return Explanation(Cause.SCALE, f"another scale: {_both(f'{x:.4g}', f'{y:.4g}')}", a, b)


def _axis(theirs: Reading, ours: Reading) -> Explanation | None:
    for a, b in zip(theirs.reductions, ours.reductions, strict=False):
        (shape, x), (other, y) = theirs.reductions[a], ours.reductions[b]
        if a.op == b.op and (a.size != b.size or (shape == other and x != y)):
            sentence = f"another axis: {_both(f'{shape} is reduced over {x}', f'{other} over {y}')}"
            return Explanation(Cause.AXIS, sentence, a, b)
    return None


def _literal(theirs: Reading, ours: Reading) -> Explanation | None:
    a, b = _unlike(theirs.literals, ours.literals)
    if a is None or b is None or a.op != b.op:
        return None
    sentence = f"another constant: {_both(theirs.literals[a], ours.literals[b])}"
    return Explanation(Cause.CONSTANT, sentence, a, b)


# Where two apply at the same step, the earlier one here wins.
RULES: list[Callable[[Reading, Reading], Explanation | None]] = [
    _pooling,
    _convolution,
    _heads,
    _table,
    _dropout,
    _positions,
    _mask,
    _limit,
    _activation,
    _norm,
    _rounding,
    _scale,
    _axis,
    _literal,
]
