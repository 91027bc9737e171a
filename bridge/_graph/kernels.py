"""Running one traced operation on NumPy arrays.

NumPy needs no compilation and computes alike whatever device the models are on. The caller says
how wide floats are. An operation without a kernel here runs in JAX.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from bridge._core import jaxprs
from bridge._core.leaves import is_key

Params = Mapping[str, Any]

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
# Narrow weights are widened in pieces of this many elements, which stay in the processor's cache.
_PIECE = 2**18


@functools.cache
def working_dtype(dtype: Any, bits: int = 32) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(f"float{bits}")
    return np.dtype(f"complex{2 * bits}") if jnp.issubdtype(dtype, jnp.complexfloating) else dtype


def _broadcast(p: Params, x: Any) -> Any:
    shape = [1] * len(p["shape"])
    for size, axis in zip(x.shape, p["broadcast_dimensions"], strict=True):
        shape[axis] = size
    return np.broadcast_to(x.reshape(shape), p["shape"])


def _slice(p: Params, x: Any) -> Any:
    return x[
        tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))
    ]


def _window(shape: Sequence[int], sizes: Sequence[int], starts: Sequence[Any]) -> tuple[slice, ...]:
    clamped = [min(max(int(i), 0), n - k) for i, n, k in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(i, i + k) for i, k in zip(clamped, sizes, strict=True))


def _update(p: Params, x: Any, update: Any, *starts: Any) -> Any:
    result = x.astype(np.result_type(x, update))
    result[_window(x.shape, update.shape, starts)] = update
    return result


def _padded(x: Any, fill: Any, config: Sequence[Sequence[int]]) -> Any:
    for axis, (low, high, gap) in enumerate(config):
        if low or high or gap:
            span = max(0, (x.shape[axis] - 1) * (gap + 1) + 1)
            length = max(low, 0) + span + max(high, 0)
            wide = np.full(
                (*x.shape[:axis], length, *x.shape[axis + 1 :]), fill, np.result_type(x, fill)
            )
            lead = (slice(None),) * axis
            wide[(*lead, slice(max(low, 0), max(low, 0) + span, gap + 1))] = x
            x = wide[(*lead, slice(max(-low, 0), length - max(-high, 0)))]
    return x


def dot_axes(p: Params, side: int, rank: int) -> tuple[list[int], list[int], list[int]]:
    """The batch, free and contracted axes of one operand of `dot_general`."""
    contracted, batch = (list(pair[side]) for pair in p["dimension_numbers"])
    return batch, [i for i in range(rank) if i not in batch + contracted], contracted


def grouped(x: Any, *groups: Sequence[int]) -> Any:
    """`x` with each group of axes merged into one."""
    sizes = [math.prod(x.shape[i] for i in group) for group in groups]
    return x.transpose([i for group in groups for i in group]).reshape(sizes)


def _dot(p: Params, a: Any, b: Any) -> Any:
    a_batch, a_free, a_sum = dot_axes(p, 0, a.ndim)
    b_batch, b_free, b_sum = dot_axes(p, 1, b.ndim)
    shape = [*(a.shape[i] for i in a_batch + a_free), *(b.shape[i] for i in b_free)]
    return _matmul(grouped(a, a_batch, a_free, a_sum), grouped(b, b_batch, b_sum, b_free)).reshape(
        shape
    )


def _matmul(a: Any, b: Any) -> Any:
    """If one is narrower and large, it is widened a few lines at a time, as it lies in memory."""
    if a.dtype == b.dtype or max(a.size, b.size) <= _PIECE:
        return a @ b
    if a.itemsize < b.itemsize:
        return _matmul(b.mT, a.mT).mT
    by_columns = b.strides[-1] > b.strides[-2]
    lines = b.mT if by_columns else b
    step = max(16, _PIECE * lines.shape[-2] // b.size)
    wide = np.empty((*lines.shape[:-2], step, lines.shape[-1]), a.dtype)
    result = np.zeros((*a.shape[:-1], b.shape[-1]), a.dtype)
    for start in range(0, lines.shape[-2], step):
        part = slice(start, start + step)
        piece = wide[..., : min(step, lines.shape[-2] - start), :]
        piece[...] = lines[..., part, :]
        if by_columns:
            result[..., part] = a @ piece.mT
        else:
            result += a[..., part] @ piece
    return result


def depth_of(op: str, p: Params, right: Sequence[int]) -> int:
    """How many terms each element of a product sums, from the shape of its right operand."""
    summed = p["dimension_numbers"][0][1] if op == "dot_general" else p["dimension_numbers"][1][1:]
    return math.prod(right[axis] for axis in summed)


def _windows(x: Any, reach: Sequence[int], steps: Sequence[int]) -> Any:
    """Windows over the last axes. `steps` are those between windows, then those within one."""
    axes = tuple(range(x.ndim - len(reach), x.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(x, tuple(reach), axes)  # type: ignore[call-overload]
    return windows[(..., *(slice(None, None, step) for step in steps))]


def _pool(reduce: Any, start: float, p: Params, x: Any) -> Any:
    if x.dtype.kind in "iu" and math.isinf(start):
        start = np.iinfo(x.dtype).min if start < 0 else np.iinfo(x.dtype).max
    config = [(*pad, step - 1) for pad, step in zip(p["padding"], p["base_dilation"], strict=True)]
    sizes, gaps = p["window_dimensions"], p["window_dilation"]
    reach = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps, strict=True)]
    windows = _windows(_padded(x, start, config), reach, (*p["window_strides"], *gaps))
    return functools.reduce(reduce, (windows[(..., *cell)] for cell in np.ndindex(*sizes)))


def _convolve(p: Params, x: Any, kernel: Any) -> Any:
    x_spec, kernel_spec, out_spec = p["dimension_numbers"]
    groups, rank = p["feature_group_count"], x.ndim - 2
    spatial = [(*pad, step - 1) for pad, step in zip(p["padding"], p["lhs_dilation"], strict=True)]
    x = _padded(x.transpose(x_spec[1], x_spec[0], *x_spec[2:]), 0, [(0, 0, 0)] * 2 + spatial)
    kernel = kernel.transpose(kernel_spec)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel.shape[2:], p["rhs_dilation"], strict=True)]
    steps = (*p["window_strides"], *p["rhs_dilation"])
    windows = _windows(x, reach, steps)
    patches = grouped(windows, [0, *range(2 + rank, 2 + 2 * rank)], range(1, 2 + rank))
    out = kernel.reshape(groups, len(kernel) // groups, -1) @ patches.reshape(
        groups, -1, patches.shape[1]
    )
    out = out.reshape(len(kernel), *windows.shape[1 : 2 + rank])
    return out.swapaxes(0, 1).transpose(np.argsort(out_spec))


def _gather(p: Params, x: Any, indices: Any) -> Any:
    numbers, sizes, positions = p["dimension_numbers"], p["slice_sizes"], indices.shape[:-1]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(x.ndim) if axis not in dropped]
    grid = np.indices((*positions, *(sizes[axis] for axis in kept)), sparse=True)
    widen = (..., *[None] * len(kept))
    where: list[Any] = [0] * x.ndim
    outside = np.zeros(positions, bool)
    for i, axis in enumerate(numbers.start_index_map):
        start = np.clip(indices[..., i].astype(np.int64), 0, x.shape[axis] - sizes[axis])
        outside |= start != indices[..., i]
        where[axis] = start[widen]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, position in pairs:
        where[axis] = grid[position]
    for axis, offset in zip(kept, grid[len(positions) :], strict=True):
        where[axis] = where[axis] + offset
    result = np.broadcast_to(x[tuple(where)], (*positions, *(sizes[axis] for axis in kept)))
    if outside.any() and p["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        result = np.where(outside[widen], p["fill_value"], result)
    return np.moveaxis(result, range(len(positions), result.ndim), numbers.offset_dims)


def is_out_of_range(p: Params, x: Any, indices: Any) -> bool:
    """Whether a gather reads past an end of its operand."""
    last = [
        x.shape[axis] - p["slice_sizes"][axis] for axis in p["dimension_numbers"].start_index_map
    ]
    return bool(((indices < 0) | (indices > np.array(last))).any())


def _iota(p: Params) -> Any:
    line = np.arange(p["shape"][p["dimension"]])
    return _broadcast({**p, "broadcast_dimensions": (p["dimension"],)}, line)


def _divide(a: Any, b: Any) -> Any:
    if a.dtype.kind in "fc":
        return a / b
    return np.where(b == 0, np.invert(np.zeros((), a.dtype)), (a - np.fmod(a, b)) // b)


def _remainder(a: Any, b: Any) -> Any:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _convert(p: Params, x: Any) -> Any:
    """From floats, XLA stops at the ends of an integer type's range, and takes NaN as 0."""
    wanted = np.dtype(p["new_dtype"])
    x = x.real if wanted.kind not in "cb" else x
    if x.dtype.kind != "f" or not jnp.issubdtype(wanted, jnp.integer):
        return x
    limits = jnp.iinfo(wanted)
    is_above = x >= np.float64(limits.max)
    inside = np.where(is_above | np.isnan(x), 0, np.maximum(x, limits.min)).astype(wanted)
    return np.where(is_above, np.asarray(limits.max, wanted), inside)


def _select(which: Any, *cases: Any) -> Any:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = np.where(which if which.dtype == bool else which >= number, case, result)
    return result


def _reshape(p: Params, x: Any) -> Any:
    return (x if p["dimensions"] is None else x.transpose(p["dimensions"])).reshape(p["new_sizes"])


def _cumulative_sum(p: Params, x: Any) -> Any:
    axes = p["axis"] if p["reverse"] else ()
    return np.flip(np.cumsum(np.flip(x, axes), p["axis"]), axes)


def _gelu_gate(p: Params, x: Any) -> Any:
    return _UNARY[p["curve"]](x * (p["linear"] + p["cubic"] * x * x))


def _draw(p: Params, partner: Any, labels: Any) -> Any:
    """Between 1 and 2, and spread evenly: a hash of the values that each number is applied to."""
    sizes, labels = np.broadcast_arrays(np.abs(partner), labels)
    totals = np.bincount(labels.ravel(), sizes.ravel(), math.prod(p["shape"]))
    phase = np.nan_to_num((31.7 + 7.3 * p["salt"]) * np.log(totals + 1e-300)) % 1
    level = (np.floor(phase * _DRAW_LEVELS) + 0.5) / _DRAW_LEVELS
    return (2 - level if p["flipped"] else 1 + level).reshape(p["shape"])


_KERNELS: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "rev": lambda p, x: np.flip(x, tuple(p["dimensions"])),
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "pad": lambda p, x, fill: _padded(x, fill, p["padding_config"]),
    "dynamic_slice": lambda p, x, *starts: x[_window(x.shape, p["slice_sizes"], starts)],
    "dynamic_update_slice": _update,
    "pick": lambda p, x: x[(slice(None),) * p["axis"] + (list(p["positions"]),)],
    "cast": lambda p, x: x,
    "apply": lambda p, *xs: p["function"](*xs),
    "convert_element_type": _convert,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "iota": _iota,
    "gather": _gather,
    "integer_pow": lambda p, x: x ** p["y"],
    "gelu_gate": _gelu_gate,
    "draw": _draw,
    "cumsum": _cumulative_sum,
    "argmax": lambda p, x: x.argmax(p["axes"][0]),
    "argmin": lambda p, x: x.argmin(p["axes"][0]),
    "reduce_sum": lambda p, x: x.sum(tuple(p["axes"]), np.float64 if x.dtype.kind == "f" else None),
    "reduce_max": lambda p, x: x.max(tuple(p["axes"])),
    "reduce_min": lambda p, x: x.min(tuple(p["axes"])),
    "reduce_or": lambda p, x: np.bitwise_or.reduce(x, tuple(p["axes"])),
    "reduce_and": lambda p, x: np.bitwise_and.reduce(x, tuple(p["axes"])),
    "reduce_window_sum": functools.partial(_pool, np.add, 0),
    "reduce_window_max": functools.partial(_pool, np.maximum, -np.inf),
    "reduce_window_min": functools.partial(_pool, np.minimum, np.inf),
}
_UNARY: dict[str, Callable[..., Any]] = {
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
_ELEMENTWISE_KERNELS: dict[str, Callable[..., Any]] = {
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
_SCATTERS = {
    "scatter": jax.lax.scatter,
    "scatter-add": jax.lax.scatter_add,
    "scatter-mul": jax.lax.scatter_mul,
    "scatter-max": jax.lax.scatter_max,
    "scatter-min": jax.lax.scatter_min,
}
_BITWISE = ("bitcast_convert_type", "reduce_precision", "nextafter")


def keeps_own_types(op: str, eqn: Any) -> bool:
    """Whether an operation runs in the model's own float types, since it is tied to them."""
    if op in _KERNELS or op in _ELEMENTWISE_KERNELS or op in (*_SCATTERS, "result", "while"):
        return False
    return eqn is not None and _is_tied_to_types(op, eqn)


def _is_tied_to_types(op: str, eqn: Any) -> bool:
    return op in _BITWISE or "callback" in op or op == "fft" or bool(jaxprs.code_in(eqn))


def _in_jax(op: str, eqn: Any, args: Sequence[Any], bits: int) -> list[Any]:
    params = {
        name: None if name in ("sharding", "out_sharding") else value
        for name, value in eqn.params.items()
    }
    dtypes = [var.aval.dtype for var in eqn.invars]
    widens = op in _SCATTERS or not _is_tied_to_types(op, eqn)
    if widens:
        dtypes = [working_dtype(dtype, bits) for dtype in dtypes]
        for name, value in params.items():
            params[name] = working_dtype(value, bits) if isinstance(value, np.dtype) else value
    needs_64_bits = widens and any(dtype in (np.float64, np.complex128) for dtype in dtypes)
    with (
        jaxprs.with_64_bits() if needs_64_bits else contextlib.nullcontext(),
        jax.default_matmul_precision("highest"),
        jax.transfer_guard("allow"),
    ):
        arrays = [
            x if is_key(x) else jnp.asarray(np.asarray(x).astype(dtype))
            for x, dtype in zip(args, dtypes, strict=True)
        ]
        if op in _SCATTERS:  # Their code was traced for one type, so they are made afresh.
            results = [_SCATTERS[op](*arrays, params["dimension_numbers"], mode=params["mode"])]
        else:
            results = jaxprs.bind(eqn.primitive, params, arrays)
        return [
            x if is_key(x) else np.asarray(x).astype(working_dtype(x.dtype, bits)) for x in results
        ]


def run(op: str, params: Params, eqn: Any, args: Sequence[Any], dtype: Any, bits: int = 32) -> Any:
    """The result in `dtype`; a list of results if that is `None`. Floats are `bits` wide."""
    if op == "result":
        return args[0][params["index"]]
    kernel = _ELEMENTWISE_KERNELS.get(op)
    if op in _KERNELS and params.get("batch_group_count", 1) == 1:
        kernel = functools.partial(_KERNELS[op], params)
    if kernel is None:
        results = _in_jax(op, eqn, args, bits)
        return results if dtype is None else results[0]
    if not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return _on_keys(kernel, args)
    if op not in LAYOUT and op != "cast":
        args = _widened(op, args, dtype, bits)
    with np.errstate(all="ignore"):
        return np.asarray(kernel(*args), dtype)


def _widened(op: str, args: Sequence[Any], dtype: Any, bits: int) -> Sequence[Any]:
    if op not in PRODUCTS:
        return [x.astype(working_dtype(x.dtype, bits), copy=False) for x in args]
    # Integers are summed in the result's type. Large float weights are widened piece by piece.
    large = max(args, key=lambda x: x.size) if op == "dot_general" and dtype.kind == "f" else None
    spared = large is not None and large.dtype.kind == "f" and args[0] is not args[1]
    return [x if spared and x is large else x.astype(dtype, copy=False) for x in args]


def _on_keys(kernel: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Moves or selects typed keys, one word of their data at a time."""
    first = next(x for x in args if is_key(x))
    data = {i: np.asarray(jax.random.key_data(x)) for i, x in enumerate(args) if is_key(x)}
    words = [
        kernel(*(data[i][..., word] if i in data else x for i, x in enumerate(args)))
        for word in range(next(iter(data.values())).shape[-1])
    ]
    return jax.random.wrap_key_data(np.stack(words, -1), impl=jax.random.key_impl(first))
