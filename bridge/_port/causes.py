"""Naming what differs between two stretches of computation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bridge._core.errors import listing
from bridge._port import kernels
from bridge._port.trace import Kind, Node

_GELU_CUBIC = 0.044715
_CURVES = {
    "tanh": "tanh",
    "logistic": "sigmoid or SiLU",
    "erf": "exact GELU (erf)",
    "erfc": "exact GELU (erf)",
    "expm1": "ELU",
    "log1p": "softplus",
    "sin": "sine",
    "abs": "abs",
}
_WINDOW = (
    "padding",
    "window_strides",
    "window_dimensions",
    "lhs_dilation",
    "rhs_dilation",
    "feature_group_count",
)


class Difference(NamedTuple):
    cause: str
    source: Node | None
    target: Node | None


def _numbers(node: Node) -> list[float]:
    return [n for each in node.inputs if (n := each.number_value()) is not None]


def _epsilon(node: Node) -> float | None:
    is_root = node.op in ("sqrt", "rsqrt") or (
        node.op == "pow" and _numbers(node) in ([0.5], [-0.5])
    )
    if not is_root or node.kind is Kind.CONSTANT:
        return None
    inner = node.inputs[0]
    while inner.op in kernels.LAYOUT and inner.kind is not Kind.VIEW:
        inner = inner.inputs[0]
    if inner.kind is Kind.VIEW:
        return inner.affine[1]
    return next(iter(_numbers(inner)), 0.0) if inner.op in ("add", "max") else 0.0


def _gelu_form(node: Node) -> str | None:
    if node.op == "mul" and any(math.isclose(n, _GELU_CUBIC, rel_tol=0.01) for n in _numbers(node)):
        return "approximate GELU (tanh)"
    return _CURVES[node.op] if node.op in ("erf", "erfc") else None


def _first_unlike(
    source: Sequence[Node], target: Sequence[Node], read: Callable[[Node], Any]
) -> tuple[tuple[Node, Any], tuple[Node, Any]] | None:
    """The first nodes whose readings differ, if the two sides do not use the same readings."""
    theirs, ours = (
        [(n, value) for n in side if (value := read(n)) is not None] for side in (source, target)
    )
    counts = [Counter(value for _, value in side) for side in (theirs, ours)]
    if not theirs or not ours or counts[0] == counts[1]:
        return None
    if len(theirs) == len(ours):
        return next((a, b) for a, b in zip(theirs, ours, strict=True) if a[1] != b[1])
    if set(counts[0]) == set(counts[1]):
        return None
    a = next((found for found in theirs if found[1] not in counts[1]), None)
    b = next(
        (found for found in ours if found[1] != a[1])
        if a
        else (found for found in ours if found[1] not in counts[0])
    )
    return a or next(found for found in theirs if found[1] != b[1]), b


def _rounded_epsilon(node: Node) -> str | None:
    value = _epsilon(node)
    return (
        None if value is None else f"{float(f'{value:.2g}'):g}"
    )  # bfloat16 rounds it further down.


def near_misses(source: Sequence[Node], target: Sequence[Node]) -> list[Difference]:
    """Differences that can be too small to see on one input."""
    found = []
    for what, read in (("epsilon", _rounded_epsilon), ("activation", _gelu_form)):
        if unlike := _first_unlike(source, target, read):
            (a, theirs), (b, ours) = unlike
            found.append(
                Difference(f"another {what}: {theirs} in the source, {ours} in the target", a, b)
            )
    return found


def unshared_limit(source: Sequence[Node], target: Sequence[Node]) -> Difference | None:
    """A cap on activations that only one side has, as ReLU6 does. Small inputs never reach it."""
    for side, other, name in ((source, target, "source"), (target, source, "target")):
        known = {
            float(f"{abs(n):.2g}")
            for node in other
            if node.kind is Kind.ACTIVATION
            for n in _numbers(node)
        }
        for node in side:
            if (
                node.op in ("min", "max", "clamp")
                and node.kind is Kind.ACTIVATION
                and node.is_float
            ):
                for n in _numbers(node):
                    if 1 <= abs(n) <= 1e3 and float(f"{abs(n):.2g}") not in known:
                        cause = f"another activation: only the {name} limits its values to {n:g}"
                        return Difference(
                            cause, *((node, None) if side is source else (None, node))
                        )
    return None


def _curve(node: Node) -> str | None:
    if node.op == "max" and _numbers(node) == [0.0] and node.inputs[0].op != "sub":
        return "ReLU"
    if node.op in ("ge", "gt") and _numbers(node) == [0.0] and node.inputs[0].is_float:
        return "a rectifier with a slope"
    return _gelu_form(node) or _CURVES.get(node.op)


def _plain(value: Any) -> Any:
    """Without NumPy's integers, which print with their type."""
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else int(value)


def _window(node: Node) -> str | None:
    """A convolution's or pooling's settings, with the axes that it leaves alone left out."""
    if node.op == "conv_general_dilated":
        return "; ".join(
            f"{name} {_plain(node.params[name])}" for name in _WINDOW if name in node.params
        )
    if not node.op.startswith("reduce_window") or node.kind is Kind.CONSTANT:
        return None
    columns = zip(*(_plain(node.params[name]) for name in _WINDOW[:3]), strict=True)
    padding, stride, size = zip(
        *([c for c in columns if c != ((0, 0), 1, 1)] or [(0, 1, 1)]), strict=True
    )
    kind = {"sum": "average"}.get(node.op.rpartition("_")[2], node.op.rpartition("_")[2])
    return f"{kind} pooling, window {size}, stride {stride}, padding {padding}"


def _head_size(node: Node) -> int | None:
    if node.op != "dot_general" or node.weight_side is not None:
        return None
    return math.prod(node.inputs[0].shape[i] for i in node.params["dimension_numbers"][0][0])


def _heads(node: Node) -> int:
    return math.prod(node.inputs[0].shape[i] for i in node.params["dimension_numbers"][1][0])


def explain(source: Sequence[Node], target: Sequence[Node], is_recurrent: bool) -> Difference:
    """The likeliest reason why two stretches that start from one value end in different ones."""

    def first(side: Sequence[Node], read: Callable[[Node], Any]) -> tuple[Node | None, Any]:
        return next(((n, value) for n in side if (value := read(n)) is not None), (None, None))

    (a, theirs), (b, ours) = first(source, _window), first(target, _window)
    if theirs != ours and ((a and b) or "pooling" in (theirs or ours)):
        parts = [
            (x, y)
            for x, y in zip(
                (theirs or "none").split("; "), (ours or "none").split("; "), strict=False
            )
            if x != y
        ]
        what = "pooling" if "pooling" in f"{theirs}{ours}" else "padding, stride or dilation"
        return Difference(
            f"another {what}: {parts[0][0]} in the source, {parts[0][1]} in the target", a, b
        )
    (c, theirs), (d, ours) = first(source, _head_size), first(target, _head_size)
    if c and d and theirs != ours:
        return Difference(
            f"another head count: heads of size {theirs} in the source and {ours} in the target "
            f"({_heads(c)} and {_heads(d)} heads, counted over the batch)",
            c,
            d,
        )
    curves = [dict.fromkeys(filter(None, map(_curve, side))) for side in (source, target)]
    if set(curves[0]) != set(curves[1]) and not is_recurrent:
        names = [listing(each, 2) for each in curves]
        nodes = [first(side, _curve)[0] for side in (source, target)]
        return Difference(
            f"another activation: {names[0]} in the source, {names[1]} in the target", *nodes
        )
    if close := near_misses(source, target):
        return close[0]
    norms = [first(side, _epsilon)[0] for side in (source, target)]
    if (norms[0] is None) != (norms[1] is None):
        return Difference(
            f"a missing layer: only the {'source' if norms[0] else 'target'} normalises here",
            *norms,
        )
    if a and b and "pooling" in (_window(a) or ""):
        return Difference(
            "another pooling: the windows are alike, but not their axes or whether padded cells "
            "count",
            a,
            b,
        )
    if is_recurrent:
        return Difference(
            "another recurrent cell: its gates are applied differently. A GRU that resets the "
            "state before its matrix, as Haiku's does, is not the function that the others "
            "compute",
            None,
            None,
        )
    ops = [Counter(n.op for n in side if n.op not in kernels.LAYOUT) for side in (source, target)]
    numbers = [{f"{x:.4g}" for n in side for x in _numbers(n)} for side in (source, target)]
    own = [
        listing([*(ops[i] - ops[1 - i]), *sorted(numbers[i] - numbers[1 - i])], 6) for i in (0, 1)
    ]
    if own == ["none", "none"]:
        return Difference(
            "the same operations give other values: weights, axes, a mask or a constant array "
            "differ",
            None,
            None,
        )
    return Difference(
        f"other operations or constants: the source has {own[0]}, the target has {own[1]}",
        None,
        None,
    )
