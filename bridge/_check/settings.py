"""Differences of degree: epsilons, GELU forms, masks' fills and float types."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from bridge._check.cuts import Cuts
from bridge._check.findings import Cause, Remark, Setting
from bridge._check.pair import Pair, epsilon_of, gelu_of
from bridge._graph import kernels
from bridge._graph.domains import Sort
from bridge._graph.evaluate import stored
from bridge._graph.nodes import Kind, Node, ancestors, consumers_in
from bridge._graph.normal import as_written, rounding_of
from bridge._plan import steps as recipes
from bridge._plan.plan import entries_of

# Finite fills beyond this all mean "the type's lowest number", and no logit gets near them.
_LOWEST = 1e30
_NONE = "none"
# Operations that models compute in float32 on purpose, in the midst of a narrower type.
_SENSITIVE = ("exp", "rsqrt", "sqrt", "log")


def unlike_settings(
    source: Sequence[Node], target: Sequence[Node], ends: tuple[Node | None, Node | None]
) -> list[Setting]:
    """The first epsilon and GELU form in which two stretches differ. They end in `ends`."""
    found = []
    a, b = _first_unlike(source, target, gelu_of)
    if a and b and gelu_of(a) != gelu_of(b):
        found.append(Setting(Cause.ACTIVATION, a, b, gelu_name(a), gelu_name(b)))
    a, b = _first_unlike(source, target, epsilon_of)
    # Equal epsilons still differ in effect if one is added to a sum and the other to a mean.
    if (a or b) and not (found and a and b and epsilon_of(a) == epsilon_of(b)):
        nodes = _use(a, source) or ends[0], _use(b, target) or ends[1]
        found.insert(0, Setting(Cause.EPSILON, *nodes, *_epsilon_names(a, b)))
    return found


def _first_unlike(
    source: Sequence[Node], target: Sequence[Node], read: Callable[[Node], Hashable]
) -> tuple[Node | None, Node | None]:
    theirs, ours = ([node for node in side if read(node)] for side in (source, target))
    a = next((n for n in theirs if read(n) not in map(read, ours)), next(iter(theirs), None))
    b = next((n for n in ours if read(n) not in map(read, theirs)), next(iter(ours), None))
    return a, b


def settings_anywhere(pair: Pair) -> list[Setting]:
    """For models that differ in more, and so cannot be compared segment by segment."""
    found = unlike_settings(pair.nodes[0], pair.nodes[1], (None, None)) if pair.lenient else []
    return [
        each for each in found if each.source and each.target and not each.ours.endswith("another")
    ]


def _use(constant: Node | None, nodes: Sequence[Node]) -> Node | None:
    return next((node for node in nodes if constant in node.inputs), None)


def _epsilon_names(a: Node | None, b: Node | None) -> tuple[str, str]:
    """The two values, and how each is used unless that is alike."""
    is_alike = a is not None and b is not None and a.params["how"] == b.params["how"]
    theirs, ours = (
        _NONE
        if n is None
        else f"{float(n.params['value']):g}" + ("" if is_alike else f" {n.params['how']}")
        for n in (a, b)
    )
    return (
        (f"{theirs} added to one sum", f"{ours} added to another")
        if theirs == ours
        else (theirs, ours)
    )


def joined(remarks: Sequence[Remark]) -> list[Remark]:
    """An epsilon that the two models use a step apart shows twice, as missing from each."""
    found: list[Remark] = []
    for remark in remarks:
        last = found[-1] if found else None
        if isinstance(remark, Setting) and isinstance(last, Setting):
            a, b = (last, remark) if last.ours == _NONE else (remark, last)
            if a.ours == b.theirs == _NONE:
                found[-1] = a._replace(target=b.target, ours=b.ours)
                continue
        found.append(remark)
    return found


def gelu_name(node: Node) -> str:
    is_exact = node.params["curve"] == "erf"
    name = "exact GELU (erf)" if is_exact else "approximate GELU (tanh)"
    if dict(node.params) in (kernels.EXACT_GELU, kernels.TANH_GELU):
        return name
    linear, cubic = node.params["linear"], node.params["cubic"]
    return f"{name} with {linear:.6g}" + ("" if is_exact else f" and {cubic / linear:.6g}")


def unlike_fills(pair: Pair) -> list[Setting]:
    # Minus infinity differs from the lowest number only in a row that is masked whole.
    may_mask_all = any(domain.sort is not Sort.REAL for domain in pair.domains.values())

    def fills(nodes: Sequence[Node]) -> dict[float, tuple[Node, str]]:
        found: dict[float, tuple[Node, str]] = {}
        consumers = consumers_in(nodes)
        for node in (node for node in nodes if node.params.get("role") == "fill"):
            value = stored(node.params["value"])
            number = as_written(float(value.flat[np.argmax(np.abs(value))]), node.dtype)
            size = abs(number) if math.isinf(number) and may_mask_all else min(abs(number), _LOWEST)
            found.setdefault(float(f"{size:.2g}"), (consumers[node][0], f"{number:.3g}"))
        return found

    theirs, ours = map(fills, pair.nodes)
    if not theirs or not ours or theirs.keys() == ours.keys():
        return []
    a = theirs[min(theirs, key=lambda size: size in ours)]
    b = ours[min(ours, key=lambda size: size in theirs)]
    return [Setting(Cause.MASK, a[0], b[0], a[1], b[1])]


def unlike_types(cuts: Cuts) -> list[Setting]:
    pair = cuts.pair
    if len({node.dtype for side in pair.nodes for node in side if node.is_float}) < 2:
        return []
    found = _stored_types(pair) or _angle_types(pair) or _computed_types(cuts)
    return [Setting(Cause.PRECISION, a, b, str(a.dtype), str(b.dtype)) for a, b in found[:1]]


def _stored_types(pair: Pair) -> list[tuple[Node, Node]]:
    (source, _), plan = pair.graphs, pair.subject.plan
    leaves = [node for node in pair.nodes[1] if node.op == "weight" and node.is_float]
    return [
        (source.weights[path], leaf)
        for leaf in (leaves if plan else ())
        for path in recipes.sources_of(
            entries_of(plan).steps.get(leaf.params["path"], []) if plan else []
        )
        if source.weights[path].is_float and source.weights[path].dtype != leaf.dtype
    ]


def _angle_types(pair: Pair) -> list[tuple[Node, Node]]:
    """bfloat16 cannot count past 256, so models of any type compute their angles in float32."""
    narrowest = []
    for side in pair.nodes:
        waves = [n for n in side if n.op in ("sin", "cos") and Kind.WEIGHTS not in n.kind]
        angles = [
            n
            for n in ancestors(w.inputs[0] for w in waves)
            if n.is_float and n.op != "constant" and n.size > 1
        ]
        narrowest.append(max(angles, key=lambda node: rounding_of(node.dtype), default=None))
    a, b = narrowest
    return [(a, b)] if a and b and rounding_of(a.dtype) != rounding_of(b.dtype) else []


def _computed_types(cuts: Cuts) -> list[tuple[Node, Node]]:
    """Two models may cast a few operations apart, so the narrowest types count layer by layer."""
    pair, ends = cuts.pair, {cut.target for cut in cuts.ends}
    counted = {node for side in pair.nodes for node in side if _can_be_rounded(node, cuts)}
    open_at: dict[Node, list[Node]] = {}
    for cut in (*cuts.inner.values(), *cuts.ends):
        segment = cuts.segment(cut)
        sides = [[*segment.free, *segment.source], [*segment.border, *segment.target]]
        for earlier in (open_at[node] for node in segment.border if node in open_at):
            sides = [[*side, node] for side, node in zip(sides, earlier, strict=True)]
        sides = [[node for node in side if node in counted] for side in sides]
        if not all(sides):
            continue
        a, b = (max(side, key=lambda node: rounding_of(node.dtype)) for side in sides)
        if cut.source.op == cut.target.op in _SENSITIVE and cut.source.dtype != cut.target.dtype:
            return [(cut.source, cut.target)]
        if rounding_of(a.dtype) != rounding_of(b.dtype):
            if cut.target in ends or any(node.is_layer for node in segment.target):
                return [(a, b)]
            open_at[cut.target] = [a, b]
    return []


def _can_be_rounded(node: Node, cuts: Cuts) -> bool:
    """A mask is exact in any type, and a literal's rounding is allowed for elsewhere."""
    if not node.is_float or node in cuts.pair.random:
        return False
    if Kind.WEIGHTS in node.kind:
        return True
    behind = ancestors([node], lambda each: each.dtype == bool)
    sorts = {cuts.pair.sort_of(each) for each in behind if each.op == "input"}
    tables = (
        x
        for x in behind
        if x.op == "iota" or (x.op == "constant" and x.size > 1 and x.dtype != bool)
    )
    return bool(sorts - {Sort.MASK}) or any(
        x.op == "iota" or len(np.unique(x.params["value"])) > 2 for x in tables
    )
