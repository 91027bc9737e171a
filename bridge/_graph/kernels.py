"""Running one traced operation on NumPy arrays.

NumPy needs no compilation and computes alike whatever device the models are on. The caller says
how wide floats are. An operation without a kernel here runs in JAX.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from scipy import special

from bridge._core.leaves import is_key
from bridge._graph import axes, fallback
from bridge._graph.axes import Array, Params
from bridge._graph.fallback import working_dtype
from bridge._graph.lowrank import standing_in, written_out_if_small
from bridge._plan.factored import Factored, densely

# The smallest fill in common use is 1e4, which bfloat16 rounds down.
SMALLEST_FILL = 9.9e3
EXACT_GELU = {"curve": "erf", "linear": 0.5**0.5, "cubic": 0.0}
TANH_GELU = {
    "curve": "tanh",
    "linear": (2 / math.pi) ** 0.5,
    "cubic": 0.044715 * (2 / math.pi) ** 0.5,
}
# A draw takes one of this many values, so that none lies between a rate and the rate rounded.
_DRAW_LEVELS = 200


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind in "fc":
        return a / b
    return np.where(b == 0, np.invert(np.zeros((), a.dtype)), (a - np.fmod(a, b)) // b)


def _remainder(a: Array, b: Array) -> Array:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _convert(p: Params, x: Array) -> Array:
    """From floats, XLA stops at the ends of an integer type's range, and takes NaN as 0."""
    wanted = np.dtype(p["new_dtype"])
    x = x.real if wanted.kind not in "cb" else x
    if x.dtype.kind != "f" or not jnp.issubdtype(wanted, jnp.integer):
        return x
    limits = jnp.iinfo(wanted)
    is_above = x >= np.float64(limits.max)
    inside = np.where(is_above | np.isnan(x), 0, np.maximum(x, limits.min)).astype(wanted)
    return np.where(is_above, np.asarray(limits.max, wanted), inside)


def _select(which: Array, *cases: Array) -> Array:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = np.where(which if which.dtype == bool else which >= number, case, result)
    return result


def _gelu_gate(p: Params, x: Array) -> Array:
    return _UNARY[p["curve"]](x * (p["linear"] + p["cubic"] * x * x))


def _draw(p: Params, partner: Array, labels: Array) -> Array:
    """Between 1 and 2, and spread evenly: a hash of the values that each number is applied to."""
    sizes, labels = np.broadcast_arrays(np.abs(partner), labels)
    totals = np.bincount(labels.ravel(), sizes.ravel(), math.prod(p["shape"]))
    phase = np.nan_to_num((31.7 + 7.3 * p["salt"]) * np.log(totals + 1e-300)) % 1
    level = (np.floor(phase * _DRAW_LEVELS) + 0.5) / _DRAW_LEVELS
    return (2 - level if p["flipped"] else 1 + level).reshape(p["shape"])


_KERNELS: dict[str, Callable[..., Array]] = {
    "reshape": axes.reshape,
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "broadcast_in_dim": axes.broadcast,
    "slice": axes.sliced,
    "rev": lambda p, x: np.flip(x, tuple(p["dimensions"])),
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "pad": lambda p, x, fill: axes.padded(x, fill, p["padding_config"]),
    "dynamic_slice": lambda p, x, *starts: x[axes.window(x.shape, p["slice_sizes"], starts)],
    "dynamic_update_slice": axes.updated,
    "pick": lambda p, x: x[(slice(None),) * p["axis"] + (list(p["positions"]),)],
    "cast": lambda p, x: x,
    "apply": lambda p, *xs: p["function"](*xs),
    "convert_element_type": _convert,
    "dot_general": axes.dot,
    "conv_general_dilated": axes.convolve,
    "iota": axes.iota,
    "gather": axes.gather,
    "integer_pow": lambda p, x: x ** p["y"],
    "gelu_gate": _gelu_gate,
    "draw": _draw,
    "cumsum": axes.cumulative_sum,
    "argmax": lambda p, x: x.argmax(p["axes"][0]),
    "argmin": lambda p, x: x.argmin(p["axes"][0]),
    "reduce_sum": lambda p, x: x.sum(tuple(p["axes"]), np.float64 if x.dtype.kind == "f" else None),
    "reduce_max": lambda p, x: x.max(tuple(p["axes"])),
    "reduce_min": lambda p, x: x.min(tuple(p["axes"])),
    "reduce_or": lambda p, x: np.bitwise_or.reduce(x, tuple(p["axes"])),
    "reduce_and": lambda p, x: np.bitwise_and.reduce(x, tuple(p["axes"])),
    "reduce_window_sum": functools.partial(axes.pool, np.add, 0),
    "reduce_window_max": functools.partial(axes.pool, np.maximum, -np.inf),
    "reduce_window_min": functools.partial(axes.pool, np.minimum, np.inf),
}
_UNARY: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("exp log log1p expm1 tanh sin cos sqrt abs").split()},  # noqa: SIM905
    **{"square": np.square, "sign": np.sign, "neg": np.negative, "not": np.invert},
    **{"erf": special.erf, "erfc": special.erfc, "erf_inv": special.erfinv},
    **{"logistic": special.expit, "rsqrt": lambda x: 1 / np.sqrt(x), "is_finite": np.isfinite},
    **{"floor": np.floor, "ceil": np.ceil},
}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
_ELEMENTWISE_KERNELS: dict[str, Callable[..., Array]] = {
    **_UNARY,
    **_COMPARISONS,
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "rem": _remainder},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "select_n": _select,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}
COMPARISONS = frozenset(_COMPARISONS)
ELEMENTWISE = frozenset(_ELEMENTWISE_KERNELS) | {
    *("integer_pow", "convert_element_type", "cast", "gelu_gate", "complex", "real", "imag"),
    *("round", "exp2", "tan", "atan2", "sinh", "cosh", "atan", "atanh", "cbrt", "conj"),
}
# Operations that only move values, with how many leading operands are moved (the rest are indices).
LAYOUT: dict[str, int | None] = {
    **dict.fromkeys(("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "rev"), 1),
    **{"tile": 1, "dynamic_slice": 1, "gather": 1, "pick": 1, "pad": 2, "dynamic_update_slice": 2},
    **{"concatenate": None, "stack": None},
}
# Operations whose results NumPy makes without copying.
VIEWS = frozenset({"transpose", "squeeze", "broadcast_in_dim", "slice", "rev", "cast", "iota"})
PRODUCTS = ("dot_general", "conv_general_dilated")
# Operations that take a factored array as it is.
FACTORED = frozenset(
    {*LAYOUT, *PRODUCTS, "cast", "add", "sub", "mul", "div", "neg", "square", "integer_pow"}
    | {"reduce_sum"}
) - {"pad", "dynamic_update_slice", "tile", "pick"}


def keeps_own_types(op: str, eqn: JaxprEqn | None) -> bool:
    """Whether an operation runs in the model's own float types, since it is tied to them."""
    if op in _KERNELS or op in _ELEMENTWISE_KERNELS or op in ("result", "while"):
        return False
    return eqn is not None and fallback.is_tied_to_types(op, eqn)


def run(
    op: str,
    params: Params,
    eqn: JaxprEqn | None,
    args: Sequence[Array],
    dtype: np.dtype | None,
    bits: int = 32,
) -> Array:
    """The result in `dtype`; a list of results if that is `None`. Floats are `bits` wide."""
    if op == "result":
        return args[0][params["index"]]
    if op not in FACTORED or params.get("batch_group_count", 1) != 1:
        args = densely(args)
    if op == "iota":  # Made in its type at once, so that it stays a view of one line.
        params = {**params, "dtype": dtype}
    kernel = _ELEMENTWISE_KERNELS.get(op)
    if op in _KERNELS and params.get("batch_group_count", 1) == 1:
        kernel = functools.partial(_KERNELS[op], params)
    reads_nothing = eqn is not None and eqn.primitive.name == op and any(not x.size for x in args)
    if kernel is None or (reads_nothing and op not in LAYOUT):  # JAX knows what empty sums give.
        assert eqn is not None  # The graph's own operations all have kernels.
        results = fallback.in_jax(op, eqn, args, bits)
        return standing_in(results) if dtype is None else results[0]
    assert dtype is not None  # Each kernel has one result.
    if not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return _on_keys(kernel, args)
    if op not in LAYOUT and op != "cast":
        args = _widened(op, args, dtype, bits)
    with np.errstate(all="ignore"):
        result = written_out_if_small(kernel(*args))
        return result if isinstance(result, Factored) else np.asarray(result, dtype)


def moved(op: str, params: Params, args: Sequence[Array | Factored]) -> Array:
    """The result of a layout operation, in whatever form its operands have."""
    return _KERNELS[op](params, *args)


def _widened(op: str, args: Sequence[Array], dtype: np.dtype, bits: int) -> Sequence[Array]:
    if op not in PRODUCTS:
        return [x.astype(working_dtype(x.dtype, bits), copy=False) for x in args]
    # Integers are summed in the result's type. Large float weights are widened piece by piece.
    large = max(args, key=lambda x: x.size) if op == "dot_general" and dtype.kind == "f" else None
    spared = large is not None and large.dtype.kind == "f" and args[0] is not args[1]
    return [
        x if (spared and x is large) or isinstance(x, Factored) else x.astype(dtype, copy=False)
        for x in args
    ]


def _on_keys(kernel: Callable[..., Array], args: Sequence[Array]) -> Array:
    """Moves or selects typed keys, one word of their data at a time."""
    first = next(x for x in args if is_key(x))
    data = {i: np.asarray(jax.random.key_data(x)) for i, x in enumerate(args) if is_key(x)}
    words = [
        kernel(*(data[i][..., word] if i in data else x for i, x in enumerate(args)))
        for word in range(next(iter(data.values())).shape[-1])
    ]
    return jax.random.wrap_key_data(jnp.stack(words, -1), impl=jax.random.key_impl(first))
