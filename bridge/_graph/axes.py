"""NumPy kernels for the operations that work along axes: layouts, products and windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from bridge._graph import lowrank
from bridge._plan.addresses import Addresses
from bridge._plan.factored import Factored, densely

# The settings of a JAX primitive, or of one of the graph's own operations.
Params = Mapping[str, Any]
# What the kernels work on. A `Factored` array stands in for a large one: it has the same methods.
Array = np.ndarray
# What layout operations move: values, or the places that values come from.
Moved = TypeVar("Moved", np.ndarray, Addresses)

# Narrow weights are widened in pieces of this many elements, which stay in the processor's cache.
_PIECE = 2**18


def broadcast(p: Params, x: Array) -> Array:
    shape = [1] * len(p["shape"])
    for size, axis in zip(x.shape, p["broadcast_dimensions"], strict=True):
        shape[axis] = size
    return np.broadcast_to(x.reshape(shape), p["shape"])


def sliced(p: Params, x: Array) -> Array:
    return x[
        tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))
    ]


def window(
    shape: Sequence[int], sizes: Sequence[int], starts: Sequence[Array]
) -> tuple[slice, ...]:
    clamped = [min(max(int(i), 0), n - k) for i, n, k in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(i, i + k) for i, k in zip(clamped, sizes, strict=True))


def updated(p: Params, x: Array, update: Array, *starts: Array) -> Array:
    result = x.astype(np.result_type(x, update))
    result[window(x.shape, update.shape, starts)] = update
    return result


def padded(x: Array, fill: Array | float, config: Sequence[Sequence[int]]) -> Array:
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


def grouped(x: Moved, *groups: Sequence[int]) -> Moved:
    """`x` with each group of axes merged into one."""
    sizes = [math.prod(x.shape[i] for i in group) for group in groups]
    return x.transpose([i for group in groups for i in group]).reshape(sizes)


def dot(p: Params, a: Array, b: Array) -> Array:
    a_batch, a_free, a_sum = dot_axes(p, 0, a.ndim)
    b_batch, b_free, b_sum = dot_axes(p, 1, b.ndim)
    shape = [*(a.shape[i] for i in a_batch + a_free), *(b.shape[i] for i in b_free)]
    left, right = grouped(a, a_batch, a_free, a_sum), grouped(b, b_batch, b_sum, b_free)
    if p.get("of_weights") and math.prod(shape) >= max(lowrank.LARGE, 4 * (a.size + b.size)):
        return lowrank.standing_in(lowrank.outer(densely(left), densely(right)).reshape(shape))
    return _matmul(left, right).reshape(shape)


def _matmul(a: Array, b: Array) -> Array:
    """If one is narrower and large, it is widened a few lines at a time, as it lies in memory."""
    is_factored = isinstance(a, Factored) or isinstance(b, Factored)
    if is_factored or a.dtype == b.dtype or max(a.size, b.size) <= _PIECE:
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


def _windows(x: Array, reach: Sequence[int], steps: Sequence[int]) -> Array:
    """Windows over the last axes. `steps` are those between windows, then those within one."""
    axes = tuple(range(x.ndim - len(reach), x.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(x, tuple(reach), axes)
    leading = [slice(None)] * (windows.ndim - len(steps))
    return windows[(*leading, *(slice(None, None, step) for step in steps))]


def pool(reduce: np.ufunc, start: float, p: Params, x: Array) -> Array:
    if x.dtype.kind in "iu" and math.isinf(start):
        start = np.iinfo(x.dtype).min if start < 0 else np.iinfo(x.dtype).max
    config = [(*pad, step - 1) for pad, step in zip(p["padding"], p["base_dilation"], strict=True)]
    sizes, gaps = p["window_dimensions"], p["window_dilation"]
    reach = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps, strict=True)]
    windows = _windows(padded(x, start, config), reach, (*p["window_strides"], *gaps))
    return functools.reduce(reduce, (windows[(..., *cell)] for cell in np.ndindex(*sizes)))


def convolve(p: Params, x: Array, kernel: Array) -> Array:
    x_spec, kernel_spec, out_spec = p["dimension_numbers"]
    groups, rank = p["feature_group_count"], x.ndim - 2
    spatial = [(*pad, step - 1) for pad, step in zip(p["padding"], p["lhs_dilation"], strict=True)]
    x = padded(
        densely(x).transpose(x_spec[1], x_spec[0], *x_spec[2:]), 0, [(0, 0, 0)] * 2 + spatial
    )
    kernel = kernel.transpose(kernel_spec)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel.shape[2:], p["rhs_dilation"], strict=True)]
    steps = (*p["window_strides"], *p["rhs_dilation"])
    windows = _windows(x, reach, steps)
    patches = grouped(windows, [0, *range(2 + rank, 2 + 2 * rank)], range(1, 2 + rank))
    filters = kernel.shape[0]
    out = kernel.reshape(groups, filters // groups, -1) @ patches.reshape(
        groups, -1, patches.shape[1]
    )
    out = out.reshape(filters, *windows.shape[1 : 2 + rank])
    return out.swapaxes(0, 1).transpose(np.argsort(out_spec))


def looked_up_axis(p: Params, shape: Sequence[int]) -> int | None:
    """The axis along which a gather picks whole members of its operand, if that is all it does."""
    numbers = p["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims:
        return None
    (axis,) = numbers.start_index_map
    is_whole = tuple(p["slice_sizes"]) == (*shape[:axis], 1, *shape[axis + 1 :])
    return axis if is_whole else None


def _look_up(p: Params, x: Factored, indices: Array, axis: int) -> Factored:
    numbers, positions = p["dimension_numbers"], indices.shape[:-1]
    rows = x.taken(axis, np.clip(indices.ravel().astype(np.int64), 0, x.shape[axis] - 1))
    rows = rows.transpose(axis, *(i for i in range(x.ndim) if i != axis))
    kept = [n for i, n in enumerate(p["slice_sizes"]) if i not in numbers.collapsed_slice_dims]
    rank = len(positions) + len(kept)
    places = [*(i for i in range(rank) if i not in numbers.offset_dims), *numbers.offset_dims]
    return rows.reshape(*positions, *kept).transpose(np.argsort(places))


def gather(p: Params, x: Array, indices: Array) -> Array:
    if isinstance(x, Factored):
        axis = looked_up_axis(p, x.shape)
        if axis is not None and indices.min() >= 0 and indices.max() < x.shape[axis]:
            return _look_up(p, x, indices, axis)
        if axis is not None and p["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
            outside = (indices < 0) | (indices >= x.shape[axis])
            is_filled = np.expand_dims(outside[..., 0], p["dimension_numbers"].offset_dims)
            return np.where(is_filled, p["fill_value"], _look_up(p, x, indices, axis).dense())
        return gather(p, x.dense(), indices) if axis is None else _look_up(p, x, indices, axis)
    numbers, sizes, positions = p["dimension_numbers"], p["slice_sizes"], indices.shape[:-1]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(x.ndim) if axis not in dropped]
    grid = np.indices((*positions, *(sizes[axis] for axis in kept)), sparse=True)
    widen = (..., *[None] * len(kept))
    where: list[Array | int] = [0] * x.ndim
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


def is_out_of_range(p: Params, x: Array, indices: Array) -> bool:
    """Whether a gather reads past the end of its operand."""
    last = [
        x.shape[axis] - p["slice_sizes"][axis] for axis in p["dimension_numbers"].start_index_map
    ]
    return bool((indices > np.array(last)).any())


def iota(p: Params) -> Array:
    line = np.arange(p["shape"][p["dimension"]]).astype(p["dtype"])
    return broadcast({**p, "broadcast_dimensions": (p["dimension"],)}, line)


def reshape(p: Params, x: Array) -> Array:
    return (x if p["dimensions"] is None else x.transpose(p["dimensions"])).reshape(p["new_sizes"])


def cumulative_sum(p: Params, x: Array) -> Array:
    axes = p["axis"] if p["reverse"] else ()
    return np.flip(np.cumsum(np.flip(x, axes), p["axis"]), axes)
