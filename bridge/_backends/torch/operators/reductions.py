"""Sums, extremes, running totals, softmaxes and sorts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bridge._backends.torch.operators.table import (
    Array,
    Lowering,
    Site,
    axes_of,
    axis_of,
    cast,
    lowers,
    with_derivative,
    working_type,
)

Dims = int | Sequence[int] | None


def _reduction(names: str, function: Lowering) -> None:
    @lowers(names)
    def lowering(site: Site, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        axes = axes_of(x, dims)
        return function(site.widened(site.cast(x)), axes, keepdims=keepdim).reshape(site.shape)


_reduction("sum.default sum.dim_IntList prims.sum", jnp.sum)
_reduction("mean", jnp.mean)
_reduction("prod", jnp.prod)
_reduction("amax max.default", jnp.max)
_reduction("amin min.default", jnp.min)
_reduction("logsumexp", jax.nn.logsumexp)


def _logical(name: str, function: Lowering) -> None:
    @lowers(name)
    def lowering(site: Site, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        axes = () if dims == [] else axes_of(x, dims)
        return function(cast(x, bool), axes, keepdims=keepdim)


_logical("any", jnp.any)
_logical("all", jnp.all)


def _extreme(name: str, reduce: Lowering, find: Lowering) -> None:
    @lowers(f"arg{name}")
    def position(site: Site, x: Array, dim: int | None, keepdim: bool) -> Array:
        line = jnp.ravel(x) if dim is None or not x.ndim else x
        axis = axis_of(line, dim or 0)
        if line.dtype == np.int64:  # JAX's own is lowered after the 64-bit context has ended.
            is_best = line == reduce(line, axis, keepdims=True)
            return lax.argmax(is_best, axis, np.int32).reshape(site.shape)
        return find(line, axis, np.int32).reshape(site.shape)

    @lowers(f"{name}.dim")
    def with_position(site: Site, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        x = jnp.atleast_1d(x)
        axis = axis_of(x, dim)

        def first(x: Array) -> Array:  # Of equal values, only it gets the gradient.
            positions = jnp.expand_dims(find(x, axis, np.int32), axis)
            return jnp.take_along_axis(x, positions, axis).squeeze(axis)

        def usual(x: Array) -> Array:
            return reduce(x, axis)

        values = usual(x) if x.dtype.kind in "biu" else with_derivative(usual, first)(x)
        return values.reshape(site.shape), position(site, x, dim, keepdim)


_extreme("max", jnp.max, lax.argmax)
_extreme("min", jnp.min, lax.argmin)


@lowers("var.correction")
def _variance(
    site: Site, x: Array, dims: Dims, correction: float | None, keepdim: bool = False
) -> Array:
    x, axes = cast(x, working_type(x.dtype)), axes_of(x, dims)
    count = math.prod(x.shape[axis] for axis in axes)
    centred = x - jnp.mean(x, axes, keepdims=True)
    squares = jnp.real(centred * jnp.conj(centred)) if x.dtype.kind == "c" else jnp.square(centred)
    freedom = max(0, count - (1 if correction is None else correction))
    return jnp.sum(squares, axes, keepdims=keepdim) / cast(freedom, squares.dtype)


@lowers("var_mean.correction")
def _variance_and_mean(
    site: Site, x: Array, dims: Dims, correction: float | None, keepdim: bool
) -> tuple[Array, Array]:
    mean = jnp.mean(cast(x, working_type(x.dtype)), axes_of(x, dims), keepdims=keepdim)
    return _variance(site, x, dims, correction, keepdim), mean


def _root(power: float = 2) -> Lowering:
    """PyTorch gives a norm or a deviation of zero the gradient zero, not NaN."""

    def root(x: Array) -> Array:
        return jnp.sqrt(x) if power == 2 else x ** (1 / power)

    return with_derivative(root, lambda x: jnp.where(x == 0, 0, root(jnp.where(x == 0, 1, x))))


@lowers("std.correction")
def _deviation(site: Site, x: Array, dims: Dims, correction: float | None, keepdim: bool) -> Array:
    return _root()(_variance(site, x, dims, correction, keepdim))


@lowers("std_mean.correction")
def _deviation_and_mean(
    site: Site, x: Array, dims: Dims, correction: float | None, keepdim: bool
) -> tuple[Array, Array]:
    variance, mean = _variance_and_mean(site, x, dims, correction, keepdim)
    return _root()(variance), mean


def vector_norm(x: Array, order: float, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    if order == 2 and x.dtype.kind != "c":
        return _root()(jnp.sum(jnp.square(x), axes, keepdims=keepdims))
    sizes = with_derivative(jnp.abs, lambda x: jnp.where(x == 0, 0, jnp.abs(x)))(x)
    if order == 0:
        return jnp.sum(cast(x != 0, sizes.dtype), axes, keepdims=keepdims)
    if order == math.inf:
        return jnp.max(sizes, axes, keepdims=keepdims, initial=0)
    if order == -math.inf:
        return jnp.min(sizes, axes, keepdims=keepdims)
    if order == 1:
        return jnp.sum(sizes, axes, keepdims=keepdims)
    return _root(order)(jnp.sum(sizes**order, axes, keepdims=keepdims))


@lowers("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype norm.Scalar")
def _norm(
    site: Site, x: Array, order: float | None, dims: Dims = None, keepdim: bool = False
) -> Array:
    x = x if x.dtype.kind == "c" else site.widened(x)
    return vector_norm(x, 2 if order is None else order, axes_of(x, dims), keepdim)


def _along_one_axis(names: str, function: Lowering) -> None:
    @lowers(names)
    def lowering(site: Site, x: Array, dim: int, *args: object) -> Array:
        line = jnp.atleast_1d(site.widened(site.cast(x)))
        return function(line, axis=axis_of(x, dim)).reshape(site.shape) if x.size else x


def _safe_softmax(x: Array, axis: int) -> Array:
    is_blocked = jnp.all(x == -np.inf, axis, keepdims=True)
    return jnp.where(is_blocked, 0, jax.nn.softmax(jnp.where(is_blocked, 0, x), axis))


def _running(operation: Lowering, usual: Lowering) -> Lowering:
    def accumulate(x: Array, axis: int) -> Array:
        if x.dtype == np.int64:  # JAX's own are lowered after the 64-bit context has ended.
            return lax.associative_scan(operation, x, axis=axis)
        return usual(x, axis)

    return accumulate


_along_one_axis("softmax _softmax", jax.nn.softmax)
_along_one_axis("log_softmax _log_softmax", jax.nn.log_softmax)
_along_one_axis("_safe_softmax", _safe_softmax)
_along_one_axis("cumsum", _running(lax.add, jnp.cumsum))
_along_one_axis("cumprod", _running(lax.mul, jnp.cumprod))
_along_one_axis("logcumsumexp", lax.cumlogsumexp)


def _running_extreme(name: str, accumulate: Lowering) -> None:
    @lowers(name)
    def lowering(site: Site, x: Array, dim: int) -> tuple[Array, Array]:
        line, axis = jnp.atleast_1d(x), axis_of(x, dim)
        numbers = lax.stop_gradient(cast(line, np.int32) if line.dtype == bool else line)
        is_record = (numbers == accumulate(numbers, axis)) | jnp.isnan(numbers)
        steps = lax.broadcasted_iota(np.int32, line.shape, axis)
        positions = lax.cummax(jnp.where(is_record, steps, 0), axis)
        values = jnp.take_along_axis(line, positions, axis)
        return values.reshape(site.shape), positions.reshape(site.shape)


_running_extreme("cummax", lax.cummax)
_running_extreme("cummin", lax.cummin)


@lowers("sort")
def _sort(
    site: Site, x: Array, dim: int, descending: bool, stable: bool | None = None
) -> tuple[Array, Array]:
    line, axis = jnp.atleast_1d(x), axis_of(x, dim)
    keys, steps = lax.stop_gradient(line), lax.broadcasted_iota(np.int32, line.shape, axis)
    if descending:  # Reversed before and after, so that equal values keep their order.
        keys, steps = jnp.flip(keys, axis), jnp.flip(steps, axis)
    order = lax.sort((keys, steps), axis, is_stable=True, num_keys=1)[1]
    order = jnp.flip(order, axis) if descending else order
    return jnp.take_along_axis(line, order, axis).reshape(x.shape), order.reshape(x.shape)


@lowers("topk")
def _top_k(
    site: Site, x: Array, k: int, dim: int, largest: bool, sorted: bool
) -> tuple[Array, ...]:
    line = jnp.moveaxis(jnp.atleast_1d(x), dim, -1)
    found: Sequence[Array]
    if largest and x.dtype.itemsize <= 4:
        found = lax.top_k(line, k if x.ndim else 1)
    else:
        found = tuple(each[..., : k if x.ndim else 1] for each in _sort(site, line, -1, largest))
    return tuple(jnp.moveaxis(each, -1, dim).reshape(site.shape) for each in found)


@lowers("kthvalue")
def _kth(site: Site, x: Array, k: int, dim: int, keepdim: bool) -> list[Array]:
    ordered = _sort(site, jnp.atleast_1d(x), dim, False)
    return [jnp.take(each, k - 1, dim).reshape(site.shape) for each in ordered]


@lowers("median.dim")
def _median_along(site: Site, x: Array, dim: int, keepdim: bool) -> list[Array]:
    """The lower of the two in the middle."""
    x = jnp.atleast_1d(x)
    value, position = _kth(site, x, (x.shape[dim] + 1) // 2, dim, keepdim)
    has_nan = jnp.isnan(x).any(dim).reshape(site.shape)
    return [jnp.where(has_nan, jnp.max(x, dim).reshape(site.shape), value), position]


@lowers("median.default")
def _median(site: Site, x: Array) -> Array:
    return _median_along(site, jnp.ravel(x), 0, False)[0]
