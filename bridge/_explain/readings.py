"""What one model does in a stretch, read off its nodes: masks, windows, activations and so on."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from bridge._check.findings import Stretch
from bridge._check.settings import gelu_name
from bridge._graph import kernels
from bridge._graph.axes import dot_axes, looked_up_axis
from bridge._graph.domains import is_wrap
from bridge._graph.evaluate import Array, Run
from bridge._graph.nodes import Kind, Node, ancestors, literals_of, scalar_of, unmoved
from bridge._graph.normal import as_written

# What each node was read as, in order.
Found = dict[Node, Any]  # What is read at a node is words, numbers or a table, by the reader.
Integers: TypeAlias = "int | tuple[Integers, ...]"
_Numbers: TypeAlias = "int | np.integer | Sequence[_Numbers]"

_CURVES = {
    "tanh": "tanh",
    "logistic": "sigmoid or SiLU",
    "erf": "erf",
    "erfc": "erf",
    "expm1": "ELU",
    "log1p": "softplus",
    "sin": "sine",
    "cos": "cosine",
    "abs": "abs",
}
_CONVOLUTION = {
    "padding": "padding",
    "window_strides": "stride",
    "lhs_dilation": "input dilation",
    "rhs_dilation": "dilation",
    "feature_group_count": "groups",
}
_OPERATIONS = {
    **{"add": "a sum", "sub": "a difference", "mul": "a product", "div": "a division"},
    **{"neg": "a change of sign", "max": "a maximum", "min": "a minimum", "select_n": "a choice"},
    **{"reduce_sum": "a sum over an axis", "reduce_max": "a maximum over an axis"},
    **{"dot_general": "a matrix product", "conv_general_dilated": "a convolution"},
    **{"integer_pow": "a power", "pow": "a power", "rsqrt": "an inverse root", "sqrt": "a root"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "while": "a loop"},
    **{"gelu_gate": "a GELU", "logistic": "a sigmoid", "convert_element_type": "a conversion"},
}


def _plain(value: _Numbers) -> Integers:
    """Without NumPy's integers, which print with their type."""
    return tuple(map(_plain, value)) if isinstance(value, Sequence) else int(value)


def _written(node: Node) -> list[float]:
    """The finite literals among a node's operands, as the user wrote them."""
    leaves = (unmoved(each) for each in node.inputs if scalar_of(each) is not None)
    return [
        as_written(number, leaf.dtype) if leaf.is_float else number
        for leaf, number in zip(leaves, literals_of(node), strict=True)
        if math.isfinite(number) and unmoved(leaf).params.get("role") != "fill"
    ]


def _convolution(node: Node) -> dict[str, Integers] | None:
    if node.op != "conv_general_dilated":
        return None
    return {word: _plain(node.params[name]) for name, word in _CONVOLUTION.items()}


def _pooling(node: Node) -> str | None:
    """Its settings, without the axes that it leaves alone."""
    if not node.op.startswith("reduce_window"):
        return None
    names = ("padding", "window_strides", "window_dimensions")
    columns = zip(*(_plain(node.params[name]) for name in names), strict=True)
    used = [column for column in columns if column != ((0, 0), 1, 1)] or [(0, 1, 1)]
    padding, stride, size = zip(*used, strict=True)
    kind = node.op.rpartition("_")[2].replace("sum", "average")
    return f"{kind} pooling, window {size}, stride {stride}, padding {padding}"


def _heads(node: Node) -> tuple[int, int] | None:
    """The size and the count, over the batch, of the heads in a product of two activations."""
    if node.op != "dot_general" or any(x.kind is not Kind.ACTIVATION for x in node.inputs):
        return None
    shape = node.inputs[0].shape
    batch, _, summed = dot_axes(node.params, 0, len(shape))
    return math.prod(shape[i] for i in summed), math.prod(shape[i] for i in batch)


def _curve(node: Node) -> str | None:
    if Kind.DATA not in node.kind or not node.inputs[0].is_float:
        return None
    is_variance = any(each.op == "sub" for each in node.inputs)
    if node.op == "max" and literals_of(node) == [0.0] and not is_variance:
        return "ReLU"
    if node.op in ("ge", "gt") and literals_of(node) == [0.0] and Kind.WEIGHTS in node.kind:
        return "a rectifier with a slope"
    return gelu_name(node) if node.op == "gelu_gate" else _CURVES.get(node.op)


def _hard_limit(node: Node) -> float | None:
    is_limit = node.op in ("min", "max", "clamp") and node.is_float
    if not is_limit or any(each.params.get("role") for each in node.inputs):
        return None
    return next(filter(None, reversed(_written(node))), None)


def _table(node: Node) -> int | None:
    """How many rows a table has that the input looks things up in."""
    if node.op != "gather" or node.inputs[0].kind is not Kind.WEIGHTS or Kind.DATA not in node.kind:
        return None
    axis = looked_up_axis(node.params, node.inputs[0].shape)
    return None if axis is None else node.inputs[0].shape[axis]


def _rounding(node: Node) -> str | None:
    if Kind.DATA not in node.kind:
        return None
    if node.op == "round":
        is_even = node.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
        return "halves to even" if is_even else "halves away from zero"
    return {"floor": "down", "ceil": "up"}.get(node.op)


def _epsilon(node: Node) -> float | None:
    is_power = node.op == "pow" and literals_of(node) in ([0.5], [-0.5])
    if node.op not in ("sqrt", "rsqrt") and not is_power:
        return None
    inner = unmoved(node.inputs[0])
    return next(iter(_written(inner)), 0.0) if inner.op in ("add", "max") else 0.0


def _dropout(node: Node) -> tuple[float, int] | None:
    """Its rate, and how many independent numbers it draws."""
    if node.op not in (*kernels.COMPARISONS, "floor"):
        return None
    draw = next(each for each in reversed(ancestors([node])) if each.op == "draw")
    threshold = next(iter(_written(node) or _written(node.inputs[0])), 0.5)
    is_rate = draw.params["flipped"] and node.op != "floor"
    return round(threshold if is_rate else 1 - threshold, 4), draw.size


def _reduction(node: Node) -> tuple[tuple[int, ...], Integers] | None:
    if not node.op.startswith(("reduce_", "arg", "cum")):
        return None
    axes = node.params.get("axes", node.params.get("axis"))
    return None if axes is None else (node.inputs[0].shape, _plain(axes))


def _read(nodes: Collection[Node], read: Callable[[Node], object]) -> Found:
    return {node: value for node in nodes if (value := read(node)) is not None}


class Reading:
    """Each `Found` maps the nodes at which the model does that thing to a few words or numbers.

    Attributes:
        steps: The operations that compute, as opposed to moving values or making constants.
        depth: How many steps on the data lead up to each node.
        roots: The epsilon of each norm.
        masks: The share of elements on the rarer side of each mask.
        positions: A summary of each other fixed table, or of the rows read from a learned one.
    """

    def __init__(self, stretch: Stretch, values: Run, random: Collection[Node]) -> None:
        self.nodes, self.start, self._values = stretch.nodes, stretch.start, values
        self.steps = [
            node
            for node in self.nodes
            if node.inputs and node.kind is not Kind.CONSTANT and node not in random
            if not node.moved and node.op not in ("cast", "apply", "result")
        ]
        # Masks, positions and random numbers are not the flow of data through the model.
        self._flow = set(filter(self._carries_data, self.start))
        self.depth: dict[Node, int] = {}
        for node in (node for node in self.nodes if node not in random):
            is_source = node.kind is Kind.ACTIVATION or (
                node.op in ("input", "convert_element_type") and self._carries_data(node)
            )
            if is_source or not self._flow.isdisjoint(node.inputs):
                self._flow.add(node)
            below = max((self.depth.get(each, 0) for each in node.inputs), default=0)
            self.depth[node] = below + (node in self._flow and node in self.steps and node.is_float)

        self.convolutions, self.poolings = (
            _read(self.steps, _convolution),
            _read(self.steps, _pooling),
        )
        self.heads, self.roots = _read(self.steps, _heads), _read(self.steps, _epsilon)
        self.tables = _read(self.nodes, _table)
        self.roundings = _read(self.steps, _rounding)
        self.reductions = _read(self.steps, _reduction)
        self.dropouts = _read([node for node in self.nodes if node in random], _dropout)
        soft_limits = self._soft_limits()
        self.limits = {**_read(self.steps, _hard_limit), **soft_limits}
        self.curves = _read([node for node in self.steps if node not in soft_limits], _curve)
        self.factors = _read(self.steps, self._factor)
        self._tables = _read(self.steps, lambda node: self._table(node, random))
        self.masks = _read(self._tables, self._mask_share)
        self.positions = _read(self.nodes, self._positions)

    def _carries_data(self, node: Node) -> bool:
        is_number = (
            node.op == "convert_element_type"
            and node.is_float
            and unmoved(node.inputs[0]).op == "input"
        )
        reals = (x for x in ancestors([node]) if x.op == "input" and (x.is_float or is_number))
        levels = (len(np.unique(self._values.value(x))) for x in reals)
        return node.kind is Kind.ACTIVATION or any(count > 2 for count in levels)

    @property
    def first(self) -> Node | None:
        """Where the stretch starts to compute with the data."""
        computing = [node for node in self.steps if node in self._flow and node.is_float]
        moving = [node for node in self.nodes if node in self._flow and node.inputs]
        return next(iter(computing or moving or self.start[-1:] or self.nodes[-1:]), None)

    @property
    def last_shared(self) -> Node | None:
        """Where the other model does something that this one leaves out."""
        return next((node for node in reversed(self.start) if node in self._flow), self.first)

    def _soft_limits(self) -> Found:
        """`c * tanh(x / c)`, at the `tanh`."""
        found = {}
        for node in (node for node in self.steps if node.op == "mul" and _written(node)):
            curve = next((x for x in map(unmoved, node.inputs) if x.op == "tanh"), None)
            if curve is not None and literals_of(unmoved(curve.inputs[0])):
                found[curve] = _written(node)[0]
        return found

    def _factor(self, node: Node) -> float | None:
        if node.op not in ("mul", "div") or not node.is_float:
            return None
        operands = node.inputs if node.op == "mul" else node.inputs[1:]
        for operand in (x for x in operands if x.kind is Kind.CONSTANT and unmoved(x).size == 1):
            number = float(self._values.value(unmoved(operand)).real.flat[0])
            if abs(number) < kernels.SMALLEST_FILL**3:
                return number if node.op == "mul" or not number else 1 / number
        return None

    def _table(self, node: Node, random: Collection[Node]) -> tuple[Node, Array] | None:
        """An operand that holds neither data nor weights, with the sizes of its values."""
        if not node.is_float or node.op not in (
            "select_n",
            "mul",
            "add",
            "sub",
            "div",
            "dot_general",
        ):
            return None
        for operand in node.inputs:
            is_fixed = (
                Kind.WEIGHTS not in operand.kind
                and operand not in self._flow
                and operand not in random
            )
            is_array = operand.size > 1 and scalar_of(operand) is None
            if is_fixed and is_array and (node in self._flow or Kind.WEIGHTS in node.kind):
                return operand, np.abs(self._values.value(operand) * 1.0)
        return None

    def _mask_share(self, node: Node) -> float | None:
        operand, values = self._tables[node]
        if not ((values == 0) | (values == 1) | (values >= kernels.SMALLEST_FILL)).all():
            # Such as the count of what a mask keeps.
            inputs = [self._values.value(x) for x in ancestors([operand]) if x.op == "input"]
            is_of_masks = inputs and all(len(np.unique(x)) <= 2 for x in inputs)
            return (
                round(float(values.mean()), 9) if is_of_masks and not _is_counted(operand) else None
            )
        share = float((values == 0).mean())
        # A product with a one-hot matrix is a lookup.
        return None if node.op == "dot_general" else round(min(share, 1 - share), 9)

    def _positions(self, node: Node) -> str | None:
        if node in self._tables and node not in self.masks and node.op != "dot_general":
            values = self._tables[node][1]
            return f"{np.sqrt(np.mean(values**2)):.3g} {values.mean():.3g}"
        if node.op == "gather" and Kind.WEIGHTS in node.kind and _is_counted(node.inputs[1]):
            return repr(np.unique(self._values.value(node.inputs[1])).tolist())
        return None

    @functools.cached_property
    def counts_positions(self) -> bool:
        """Whether its tables are computed from positions, or hold what may be sines."""
        tables = [self._tables[node] for node in self.positions if node in self._tables]
        is_wave = any(values.max() <= 1 or _is_counted(operand) for operand, values in tables)
        return is_wave or len(tables) < len(self.positions)

    @functools.cached_property
    def pads(self) -> Found:
        return {
            node: _plain([pad[:2] for pad in node.params["padding_config"] if any(pad)])
            for node in self.nodes
            if node.op == "pad" and node in self._flow and np.any(node.params["padding_config"])
        }

    @functools.cached_property
    def branches(self) -> Found:
        """Loops, and choices of many values by one test on the data, as `cond` makes."""

        def is_branch(node: Node) -> bool:
            test = node.inputs[0]
            return node.op == "select_n" and test in self._flow and unmoved(test).size < node.size

        return {node: node.op for node in self.steps if node.op == "while" or is_branch(node)}

    @functools.cached_property
    def literals(self) -> Found:
        def read(node: Node) -> str | None:
            if node.op == "integer_pow" and node.params["y"] != 2:
                return f"the power {node.params['y']}"
            is_named = any(unmoved(each).params.get("role") for each in node.inputs)
            numbers = [] if is_named or node in self.factors or is_wrap(node) else _written(node)
            return f"{numbers[0]:.4g}" if numbers else None

        return _read(self.steps, read)

    @functools.cached_property
    def operations(self) -> Found:
        return {node: _OPERATIONS.get(node.op, node.op) for node in self.steps if not is_wrap(node)}


def _is_counted(node: Node) -> bool:
    """Whether a value is made by counting along an axis."""
    behind = () if Kind.WEIGHTS in node.kind else ancestors([node])
    return any(
        x.op in ("iota", "cumsum") or (x.op == "constant" and x.size > 1 and not x.is_float)
        for x in behind
    )
