"""Running one traced operation on NumPy arrays.

NumPy needs no compilation and computes alike whatever device the models are on. Floats are
float32 throughout. An operation without a kernel here runs in JAX.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from bridge._core import jaxprs
from bridge._core.leaves import is_key

Params = dict[str, Any]


def working_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return np.dtype(np.complex64) if jnp.issubdtype(dtype, jnp.complexfloating) else dtype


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
    result = np.array(x)
    result[_window(x.shape, update.shape, starts)] = update
    return result


def _padded(x: Any, fill: Any, config: Sequence[Sequence[int]]) -> Any:
    for axis, (low, high, gap) in enumerate(config):
        if low or high or gap:
            span = max(0, (x.shape[axis] - 1) * (gap + 1) + 1)
            length = max(low, 0) + span + max(high, 0)
            wide = np.full((*x.shape[:axis], length, *x.shape[axis + 1 :]), fill, x.dtype)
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
    return (grouped(a, a_batch, a_free, a_sum) @ grouped(b, b_batch, b_sum, b_free)).reshape(shape)


def _convolve(p: Params, x: Any, kernel: Any) -> Any:
    x_spec, kernel_spec, out_spec = p["dimension_numbers"]
    groups, rank = p["feature_group_count"], x.ndim - 2
    spatial = [(*pad, step - 1) for pad, step in zip(p["padding"], p["lhs_dilation"], strict=True)]
    x = _padded(x.transpose(x_spec[1], x_spec[0], *x_spec[2:]), 0, [(0, 0, 0)] * 2 + spatial)
    kernel = kernel.transpose(kernel_spec)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel.shape[2:], p["rhs_dilation"], strict=True)]
    steps = (*p["window_strides"], *p["rhs_dilation"])
    windows: Any = np.lib.stride_tricks.sliding_window_view(x, reach, tuple(range(2, 2 + rank)))
    windows = windows[(..., *(slice(None, None, step) for step in steps))]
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


def _iota(p: Params) -> Any:
    line = np.arange(p["shape"][p["dimension"]])
    return _broadcast({**p, "broadcast_dimensions": (p["dimension"],)}, line)


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind in "fc" else (a - np.fmod(a, b)) // b


def _reshape(p: Params, x: Any) -> Any:
    return (x if p["dimensions"] is None else x.transpose(p["dimensions"])).reshape(p["new_sizes"])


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
    "convert_element_type": lambda p, x: x,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "iota": _iota,
    "gather": _gather,
    "integer_pow": lambda p, x: x ** p["y"],
    "reduce_sum": lambda p, x: x.sum(tuple(p["axes"]), np.float64 if x.dtype.kind == "f" else None),
    "reduce_max": lambda p, x: x.max(tuple(p["axes"])),
    "reduce_min": lambda p, x: x.min(tuple(p["axes"])),
}
_UNARY = {
    **{name: getattr(np, name) for name in ("exp log log1p expm1 tanh sin cos sqrt abs").split()},  # noqa: SIM905
    **{"square": np.square, "sign": np.sign, "neg": np.negative, "not": np.invert},
    **{"erf": special.erf, "erfc": special.erfc, "logistic": special.expit},
    **{"rsqrt": lambda x: 1 / np.sqrt(x), "is_finite": np.isfinite, "floor": np.floor},
}
_ELEMENTWISE_KERNELS: dict[str, Callable[..., Any]] = {
    **_UNARY,
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "rem": np.fmod},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or},
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "clamp": lambda low, x, high: np.clip(x, low, high),
}
ELEMENTWISE = frozenset({*_ELEMENTWISE_KERNELS, "integer_pow", "convert_element_type", "complex"})
# Operations that only move values, with how many leading operands are moved (the rest are indices).
LAYOUT: dict[str, int | None] = {
    **dict.fromkeys(("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "rev"), 1),
    **{"tile": 1, "dynamic_slice": 1, "gather": 1, "pad": 2, "dynamic_update_slice": 2},
    **{"concatenate": None, "stack": None},
}
PRODUCTS = ("dot_general", "conv_general_dilated")


def _in_jax(eqn: Any, args: Sequence[Any]) -> list[Any]:
    params = dict(eqn.params)
    for name, value in params.items():
        if name in ("sharding", "out_sharding"):
            params[name] = None
        elif isinstance(value, np.dtype):
            params[name] = working_dtype(value)
    if jaxprs.holds_code(eqn):  # Its body was traced for the original dtypes.
        args = [
            x if is_key(x) else x.astype(v.aval.dtype)
            for x, v in zip(args, eqn.invars, strict=True)
        ]
    with jax.default_matmul_precision("highest"), jax.transfer_guard("allow"):
        results = jaxprs.bind(
            eqn.primitive, params, [x if is_key(x) else jnp.asarray(x) for x in args]
        )
        return [x if is_key(x) else np.asarray(x, working_dtype(x.dtype)) for x in results]


def run(op: str, params: Params, eqn: Any, args: Sequence[Any], dtype: Any) -> Any:
    """The result in `dtype`; a list of results if that is `None`."""
    if op == "result":
        return args[0][params["index"]]
    kernel = _ELEMENTWISE_KERNELS.get(op)
    if op in _KERNELS and params.get("batch_group_count", 1) == 1:
        kernel = functools.partial(_KERNELS[op], params)
    keys = [x for x in args if is_key(x)]
    if kernel is None or (keys and eqn is not None):
        results = _in_jax(eqn, args)
        return results if dtype is None else results[0]
    if keys:  # A slice or stack that stands for a step of a scan.
        data = _on_keys(op, params, [np.asarray(jax.random.key_data(x)) for x in args])
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys[0]))
    with np.errstate(all="ignore"):
        return np.asarray(kernel(*args), dtype)


def _on_keys(op: str, params: Params, data: Sequence[Any]) -> Any:
    words = range(data[0].shape[-1])
    return np.stack([_KERNELS[op](params, *(x[..., i] for x in data)) for i in words], -1)
