"""Evaluating nodes on demand, in float64, with the casts between float types dropped."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bridge._core.leaves import is_key
from bridge._graph import kernels
from bridge._graph.axes import Array, Params, is_out_of_range
from bridge._graph.fallback import working_dtype
from bridge._graph.indexmap import IndexMap
from bridge._graph.lowrank import standing_in
from bridge._graph.nodes import Kind, Loop, Node, unmoved
from bridge._plan.factored import Factored, densely

# For a node: another node that has its values, and where they are there.
Links = Mapping[Node, tuple[Node, IndexMap]]
# From a node, its value and those of its inputs to another value.
Disturbance = Callable[[Node, Array, Sequence[Array]], Array]

# What stands for any mask's fill. As in float32, it swallows whatever it is added to.
FILL = 1e60
# What stands for any epsilon: too small to see, but zero divided by it is still zero.
TINY = 1e-100
# A loop that has not ended by then is taken to be outside its domain.
_MAX_STEPS = 300
# No example's rows of a table have this many elements.
_PICKED = 2**24


def wide_dtype(dtype: np.dtype) -> np.dtype:
    return working_dtype(dtype, 64)


def stored(value: Array) -> Array:
    """Narrow floats as float32, which NumPy is quick with. Arithmetic widens them further."""
    if is_key(value) or value.dtype.itemsize > 2 or not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    return value.astype(np.float32)


def is_fill(value: Array) -> Array:
    """Where a value is a mask's fill, however it was scaled since."""
    return np.asarray(np.abs(value) > FILL**0.5)


def is_picked_matrices(node: Node) -> bool:
    """Whether it is a copy of large weights for each token, as of the experts that it goes to."""
    return node.size >= _PICKED and unmoved(node).kind is Kind.WEIGHTS


def _no_leaves(node: Node) -> Array:
    raise LookupError(f"{node} has no value")


class Run:
    """The values of nodes, from one graph or several, at one choice of inputs and weights.

    Args:
        leaf: Gives the value of an input or a weight.
        given: Values that stand in for whatever their nodes would compute.
        links: Nodes that take their value from another node.
        lenient: Whether every epsilon is tiny and every GELU exact.
        disturb: Applied to each result of float arithmetic, to see what rounding can do.

    Attributes:
        out_of_range: The lookups that read past the end of a table.
    """

    def __init__(
        self,
        leaf: Callable[[Node], Array] = _no_leaves,
        given: Mapping[Node, Array] | None = None,
        links: Links | None = None,
        lenient: bool = False,
        disturb: Disturbance | None = None,
    ) -> None:
        self.values: dict[Node, Array] = dict(given or {})
        self.out_of_range: list[Node] = []
        self._leaf, self._lenient, self._disturb = leaf, lenient, disturb
        self._links = {} if links is None else links

    def value(self, node: Node) -> Array:
        values, pending = self.values, [node]
        while pending:  # Not recursive, since graphs are thousands of nodes deep.
            top = pending[-1]
            if top in values:
                pending.pop()
                continue
            link = self._links.get(top)
            missing = [x for x in (link[:1] if link else top.inputs) if x not in values]
            if missing:
                pending += missing
            else:
                values[top] = link[1].apply(values[link[0]]) if link else self.compute(top)
        return values[node]

    def compute(self, node: Node) -> Array:
        """The node's own operation on the values of its inputs, whatever it is linked to."""
        op, params = node.op, node.params
        if op == "constant":
            return self._constant(params)
        if op in ("input", "weight", "argument"):
            return self._leaf(node)
        args = [self.values[x] if x in self.values else self.value(x) for x in node.inputs]
        if not node.size and isinstance(node.dtype, np.dtype):
            return np.zeros(node.shape, wide_dtype(node.dtype))
        if op == "while":
            return standing_in(self._loop(params["loop"], densely(args)))
        if op == "gelu_gate" and self._lenient:
            params = kernels.EXACT_GELU
        elif op == "dot_general" and node.kind is Kind.WEIGHTS and node.dtype.kind != "c":
            params = {**params, "of_weights": node.is_float}
        elif op == "gather" and is_out_of_range(params, *args):
            self.out_of_range.append(node)
        if op in kernels.LAYOUT or op == "cast":  # Weights stay in float32 until they are used.
            dtype = np.result_type(*args[: len(node.moved) or 1]) if node.is_float else node.dtype
        else:
            dtype = None if node.dtype is None else wide_dtype(node.dtype)
        result = kernels.run(op, params, node.origin.equation, args, dtype, 64)
        if op == "exp" and np.isinf(result).any():
            # Unknown, and not infinite: dividing by it would give a zero that looks exact.
            result = np.where(np.isinf(result) & np.isfinite(args[0]), np.nan, result)
        if isinstance(result, Factored):
            if node.kind is Kind.WEIGHTS or is_picked_matrices(node):
                return result
            result = result.dense()
        if self._disturb is not None and node.is_float and op not in kernels.LAYOUT:
            return self._disturb(node, result, args)
        return result

    def _constant(self, params: Params) -> Array:
        value, role = stored(params["value"]), params.get("role")
        if role == "fill":
            return np.where(
                np.abs(value) >= kernels.SMALLEST_FILL, np.sign(value) * np.float64(FILL), value
            )
        return np.full(value.shape, TINY) if role == "epsilon" and self._lenient else value

    def _loop(self, loop: Loop, args: Sequence[Array]) -> list[Array]:
        fixed, carry = args[: -len(loop.carried)], list(args[-len(loop.carried) :])
        for _ in range(_MAX_STEPS):
            given = dict(zip(loop.arguments, [*fixed, *carry], strict=True))
            step = Run(given=given, lenient=self._lenient, disturb=self._disturb)
            goes_on = step.value(loop.goes_on)
            if not goes_on.any():
                return carry
            new = [step.value(node) for node in loop.carried]
            # Under `vmap`, each example stops by itself.
            carry = (
                [_where(goes_on, a, b) for a, b in zip(new, carry, strict=True)]
                if goes_on.ndim
                else new
            )
        return [
            np.full(node.shape, np.nan) if node.is_float else value
            for node, value in zip(loop.carried, carry, strict=True)
        ]


def _where(leading: Array, new: Array, old: Array) -> Array:
    mask = leading.reshape(leading.shape + (1,) * (new.ndim - leading.ndim))
    if is_key(new):
        return standing_in(jax.lax.select(np.broadcast_to(mask, new.shape), new, old))
    return np.where(mask, new, old)
