"""Which segments are the same expression in both graphs, and so need no test.

Both graphs are evaluated once more, in an arithmetic that keeps the laws of sums and products and
forgets everything else. Each cut and input holds arbitrary numbers. Every other operation, be it
`max`, a comparison or `exp`, is an arbitrary smooth function of its own, and constants are brought
close to 1. No branch can hide there and no term is too small to see, so two segments agree only if
algebra turns one into the other. Layouts, `x * x` against `x ** 2`, and a scale before or after a
product make no difference.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Hashable

import numpy as np

from bridge._check.cuts import Cuts
from bridge._check.pair import Cut
from bridge._core import jaxprs
from bridge._graph import kernels
from bridge._graph.domains import is_wrap
from bridge._graph.evaluate import Array, Run
from bridge._graph.nodes import Node, ancestors, unmoved
from bridge._plan.plan import entries_of

_EQUAL = 1e-9
# A constant c stands as c ** _POWER, which keeps products and reciprocals. 1e-12 becomes 0.3.
_POWER = 0.0391
# Marks a node whose real value is used, when it is asked for.
_UNREAD = np.empty(0)
_ALGEBRA = {
    *("add", "sub", "mul", "neg", "square", "integer_pow", "reduce_sum", "cumsum"),
    *("reduce_window_sum", "cast", "apply", *kernels.PRODUCTS),
}
_SYMMETRIC = ("max", "min", "eq", "xor", "and", "or")


def identical_cuts(cuts: Cuts) -> set[Node]:
    """The target's node at each cut whose segment is the same expression in both graphs."""
    with np.errstate(all="ignore"):
        run = _Symbolic(cuts)
        return {cut.target for cut in (*cuts.inner.values(), *cuts.ends) if run.agrees(cut)}


@functools.cache
def _coefficients(name: Hashable) -> tuple[float, float]:
    a, b = np.random.default_rng(zlib.crc32(repr(name).encode())).uniform(0.6, 1.4, 2)
    return float(a), float(b)


def _arbitrary(name: Hashable, x: Array) -> Array:
    """A smooth function for each name, with no zero and no symmetry."""
    a, b = _coefficients(name)
    return np.asarray(1.7 + np.sin(a * x + b) + 0.4 * np.cos(b * b * x))


def _noise(seed: int, node: Node) -> Array:
    rng = np.random.default_rng(seed)
    values = rng.uniform(-1.5, 1.5, node.shape)
    return values + 1j * rng.uniform(-1, 1, node.shape) if node.dtype.kind == "c" else values


class _Symbolic(Run):
    def __init__(self, cuts: Cuts) -> None:
        pair, point = cuts.pair, cuts.point
        fresh = {node: _noise(i, node) for i, node in enumerate(cuts.sources)}
        super().__init__(given=fresh, links=cuts.links)
        self._pair, self._weights = pair, point.weights
        self._plain = pair.run(point)
        self._inputs = {i: _noise(len(fresh) + i, pair.graphs[0].inputs[i]) for i in pair.domains}
        self._varying = set(fresh) | set(cuts.links)
        for node in (*pair.nodes[0], *pair.nodes[1]):
            if node not in pair.given and (
                self._is_unknown(node) or not self._varying.isdisjoint(node.inputs)
            ):
                self._varying.add(node)
        for node in (*pair.nodes[0], *pair.nodes[1]):
            if node not in self._varying:
                self.values[node] = _UNREAD

    def _is_unknown(self, node: Node) -> bool:
        if node.op == "input":
            return self._pair.position(node) is not None
        if node.op != "weight" or not node.is_float or self._weights.is_own:
            return False
        if node in self._pair.in_source:
            return node.params["path"] in self._weights.spreads
        plan = self._pair.subject.plan
        return plan is not None and node.params["path"] in entries_of(plan).steps

    def agrees(self, cut: Cut) -> bool:
        if cut.source not in self._varying or cut.target not in self._varying:
            return False
        ours = self.compute(cut.target)
        for theirs in (self.compute(cut.source), self.value(cut.source)):
            theirs = cut.layout.apply(theirs)
            sizes = np.abs(theirs)
            if (
                np.abs(ours - theirs) <= _EQUAL * (sizes + 1e-3 * sizes.sum() / max(sizes.size, 1))
            ).all():
                return True
        return False

    def _operand(self, node: Node) -> Array:
        if node in self._varying:
            return self.value(node)
        if self.values[node] is _UNREAD:
            real = self._plain.value(node)
            if not isinstance(real, np.ndarray):  # A key, or a list of results.
                return np.full(node.shape, np.nan)
            real = np.nan_to_num(real.astype(np.result_type(real, np.float64)), nan=0.123)
            self.values[node] = np.asarray(np.sign(real) * np.abs(real) ** _POWER)
        return self.values[node]

    def compute(self, node: Node) -> Array:
        if node.op == "weight":
            return self._plain.value(node)
        if node.op == "input":
            if node in self._pair.in_source:
                return self._inputs[node.params["index"]]
            return self._pair.subject.examples.target_array(node.params["index"], self._inputs)
        indices = node.inputs[len(node.moved) :]
        if node.moved and self._varying.isdisjoint(indices):
            moved = [self._operand(each) for each in node.moved]
            args = [*moved, *map(self._plain.value, indices)]
            params = {**node.params, "fill_value": np.nan}
            return kernels.run(node.op, params, None, args, np.result_type(*moved), 64)
        if node.op == "select_n" and node.inputs[0] not in self._varying:
            args = [self._plain.value(node.inputs[0]), *map(self._operand, node.inputs[1:])]
            return kernels.run(node.op, {}, None, args, _dtype(args), 64)
        if node.op == "lt" and is_wrap(node) and self._is_natural(node.inputs[0]):
            return np.zeros(node.shape)
        result = self._operation(node, [self._operand(each) for each in node.inputs])
        return result if node.dtype is None else np.broadcast_to(result, node.shape)

    def _is_natural(self, node: Node) -> bool:
        """Whether it is an integer input that is never negative."""
        position = self._pair.position(unmoved(node))
        domain = None if position is None else self._pair.domains[position]
        return domain is not None and min((domain.low, *domain.rare)) >= 0

    def _operation(self, node: Node, args: list[Array]) -> Array:
        op, params = node.op, node.params
        if op in _ALGEBRA or (op == "div" and node.is_float):
            if params.get("batch_group_count", 1) != 1:
                return self._opaque(node, args)
            result = kernels.run(op, params, None, args, _dtype(args), 64)
            is_narrow_integer = not node.is_float and node.dtype.itemsize < 4
            return _arbitrary(("overflow", node.dtype), result) if is_narrow_integer else result
        if op == "gather":
            return self._lookup(node, args)
        args = [arg.astype(_dtype([arg]), copy=False) for arg in args]
        if op in kernels.ELEMENTWISE:
            return _elementwise(node, args)
        if op in ("reduce_max", "reduce_min", "reduce_or", "reduce_and"):
            return _arbitrary(op, _arbitrary((op, 1), args[0]).sum(tuple(params["axes"])))
        if op in ("reduce_window_max", "reduce_window_min"):
            inner = [_arbitrary((op, 1), args[0])]
            return _arbitrary(
                op, kernels.run("reduce_window_sum", params, None, inner, _dtype(inner), 64)
            )
        if op == "draw":
            labels = self._plain.value(node.inputs[1])
            values, labels = np.broadcast_arrays(_arbitrary(op, args[0].real), labels)
            totals = np.bincount(labels.ravel(), values.ravel(), node.size).reshape(node.shape)
            return _arbitrary((op, params["salt"], params["flipped"]), totals)
        return self._opaque(node, args)

    def _lookup(self, node: Node, args: list[Array]) -> Array:
        """A blend of every row of the table, times a function of the index."""
        (table, index), numbers = args, node.params["dimension_numbers"]
        if (
            len(numbers.start_index_map) != 1
            or node.params["slice_sizes"][numbers.start_index_map[0]] != 1
        ):
            return self._opaque(node, args)
        (axis,) = numbers.start_index_map
        shares = np.random.default_rng(0).uniform(0.5, 1.5, table.shape[axis])
        product = {"dimension_numbers": (((0,), (axis,)), ((), ()))}
        blend = kernels.run("dot_general", product, None, [shares, table], _dtype([table]), 64)
        first = np.zeros(index.shape, np.int32)
        rows = kernels.run(
            "gather", node.params, None, [np.expand_dims(blend, axis), first], blend.dtype, 64
        )
        # What happens past the end matters only if the index is computed.
        steps = ancestors([node.inputs[1]])
        is_given = all(
            n.op in ("input", "constant", "lt", "add", "select_n") or n.moved for n in steps
        )
        factor = _arbitrary(("gather", None if is_given else node.params["mode"]), index[..., 0])
        return np.asarray(rows * np.expand_dims(factor, numbers.offset_dims))

    def _opaque(self, node: Node, args: list[Array]) -> Array:
        """Equal only to the same operation on equal operands in the same layout."""
        eqn = node.origin.equation
        holds_code = eqn is not None and jaxprs.code_in(eqn) and not node.op.startswith("scatter")
        if node.op != "result" and (holds_code or node.op == "while" or "callback" in node.op):
            return np.full(node.shape, np.nan)
        settings = {
            name: value
            for name, value in node.params.items()
            if "sharding" not in name and "update_" not in name
        }
        name = (node.op, repr(settings), [(x.shape, x.is_float or x.dtype) for x in node.inputs])
        rng = np.random.default_rng(zlib.crc32(repr(name).encode()))
        total = sum((rng.uniform(-1, 1, arg.shape) * arg).sum() for arg in args)
        return _arbitrary(node.op, total + rng.uniform(0, 6, node.shape))


def _dtype(args: list[Array]) -> np.dtype:
    return np.result_type(np.float64, *args)


def _elementwise(node: Node, args: list[Array]) -> Array:
    op, x = node.op, args[0]
    is_logic = node.inputs[0].dtype == bool
    if op == "select_n" and is_logic:
        return np.asarray((1 - x) * args[1] + x * args[2])
    if op == "convert_element_type":
        before, after = node.inputs[0].dtype, node.dtype
        keeps_value = is_logic or (
            not node.inputs[0].is_float and (node.is_float or np.can_cast(before, after))
        )
        return x if keeps_value else _arbitrary((op, after), x)
    if is_logic and op in ("not", "and", "or"):
        return np.asarray(
            1 - x if op == "not" else x * args[1] if op == "and" else x + args[1] - x * args[1]
        )
    if op in ("lt", "gt", "le", "ge"):
        below = _arbitrary("lt", x - args[1] if op in ("lt", "ge") else args[1] - x)
        return below if op in ("lt", "gt") else np.asarray(1 - below)
    if op in (*_SYMMETRIC, "ne"):
        name = "eq" if op == "ne" else op
        result = _arbitrary(name, _arbitrary((name, 1), x) + _arbitrary((name, 1), args[1]))
        return np.asarray(1 - result) if op == "ne" else result
    if op == "rsqrt":
        return np.asarray(1 / _arbitrary("sqrt", x))
    if op == "sqrt":
        return _arbitrary("sqrt", x)
    settings = [
        value for name, value in node.params.items() if name not in ("accuracy", "out_dtype")
    ]
    mixed = sum(_arbitrary((op, i), arg) for i, arg in enumerate(args)) if len(args) > 1 else x
    return _arbitrary((op, repr(settings)), np.asarray(mixed))
