"""Pooling over the last one, two or three axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bridge._backends.torch.operators.convolutions import Sizes, for_each_axis
from bridge._backends.torch.operators.table import Array, Lowering, Site, cast, lowers


def _windows(
    pooled: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[np.ndarray]:
    """For each pooled axis, a row of positions for each window. Some lie in the padding."""
    count = len(kernel)
    settings = (for_each_axis(each, count) for each in (stride or kernel, padding, dilation))
    return [
        s * np.arange(n)[:, None] - p + d * np.arange(k)
        for n, k, s, p, d in zip(pooled[-count:], kernel, *settings, strict=True)
    ]


def _reduced(x: Array, windows: Sequence[np.ndarray], start: float, operation: Lowering) -> Array:
    """With the channels last, as convolutions have them."""
    channels = x.ndim - len(windows) - 1
    settings = [
        (
            w.shape[1],
            int(w[1, 0] - w[0, 0]) if len(w) > 1 else size + w.shape[1],
            (int(-w[0, 0]), max(0, int(w[-1, -1]) + 1 - size)),
            int(w[0, 1] - w[0, 0]) if w.shape[1] > 1 else 1,
        )
        for w, size in zip(windows, x.shape[channels + 1 :], strict=True)
    ]
    unpooled = 1, 1, (0, 0), 1
    sizes, strides, widths, dilations = zip(
        *[unpooled] * channels, *settings, unpooled, strict=True
    )
    y = lax.reduce_window(
        jnp.moveaxis(x, channels, -1),
        cast(start, x.dtype),
        operation,
        sizes,
        strides,
        widths,
        window_dilation=dilations,
    )
    return jnp.moveaxis(y, -1, channels)


def _largest(x: Array, windows: Sequence[np.ndarray]) -> tuple[Array, Array]:
    """Each window's maximum, and its position among all the pooled axes' elements."""
    count, sizes = len(windows), x.shape[-len(windows) :]
    positions = np.zeros([1] * 2 * count, np.int32)
    for axis, (rows, size) in enumerate(zip(windows, sizes, strict=True)):
        # A place in the padding repeats the window's first real one, which changes no maximum.
        is_inside = (rows >= 0) & (rows < size)
        first = np.take_along_axis(rows, is_inside.argmax(1)[:, None], 1)
        others = [i for i in range(2 * count) if i not in (axis, count + axis)]
        positions = positions * size + np.expand_dims(np.where(is_inside, rows, first), others)
    positions = positions.reshape(*positions.shape[:count], -1)
    candidates = x.reshape(*x.shape[:-count], math.prod(sizes))[..., positions]
    best = jnp.argmax(candidates, -1, keepdims=True)
    chosen = jnp.take_along_axis(jnp.broadcast_to(positions, candidates.shape), best, -1)
    return jnp.take_along_axis(candidates, best, -1)[..., 0], chosen[..., 0]


def _max_pool(
    count: int,
    site: Site,
    x: Array,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Array | tuple[Array, Array]:
    windows = _windows(site.shape, for_each_axis(kernel, count), stride, padding, dilation)
    if len(site.shapes) > 1:
        return _largest(x, windows)
    if max(dilation) > 1 or x.dtype.kind in "iu":  # JAX has no gradient for a dilated window.
        return _largest(x, windows)[0]
    return _reduced(x, windows, -np.inf, lax.max)


def _average_pool(
    count: int,
    site: Site,
    x: Array,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Array:
    windows = _windows(site.shape, for_each_axis(kernel, count), stride, padding, (1,))
    margins = for_each_axis(padding, count) if counts_padding else (0,) * count
    counts = functools.reduce(
        np.multiply.outer,
        [
            ((rows >= -margin) & (rows < size + margin)).sum(1)
            for rows, size, margin in zip(windows, x.shape[-count:], margins, strict=True)
        ],
    )
    is_even = (counts == counts.flat[0]).all()
    counts = np.asarray(divisor or (counts.flat[0] if is_even else counts))
    totals = _reduced(site.widened(x), windows, 0, lax.add)
    return lax.div(totals, jnp.broadcast_to(counts.astype(totals.dtype), totals.shape))


def _spans(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    steps = np.arange(count)[:, None]
    return steps * size // count, -(-(steps + 1) * size // count)


@lowers(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d "
    "_adaptive_avg_pool3d"
)
def _adaptive_average(site: Site, x: Array, pooled: Sizes) -> Array:
    x, axes = site.widened(x), tuple(range(x.ndim - len(pooled), x.ndim))
    if all(count == 1 for count in pooled):
        return jnp.mean(x, axes, keepdims=True)
    for axis, count in zip(axes, pooled, strict=True):
        size = x.shape[axis]
        if count and size % count == 0:
            x = x.reshape(*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]).mean(
                axis + 1
            )
        else:
            starts, stops = _spans(size, count)
            shares = ((starts <= np.arange(size)) & (np.arange(size) < stops)) / (stops - starts)
            x = jnp.tensordot(x, shares.astype(x.dtype), (axis, 1), precision="highest")
            x = jnp.moveaxis(x, -1, axis)
    return x


@lowers("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(site: Site, x: Array, pooled: Sizes) -> tuple[Array, Array]:
    spans = [_spans(*each) for each in zip(x.shape[-len(pooled) :], pooled, strict=True)]
    return _largest(x, [np.minimum(a + np.arange((b - a).max()), b - 1) for a, b in spans])


for _count in (1, 2, 3):
    lowers(f"max_pool{_count}d max_pool{_count}d_with_indices")(
        functools.partial(_max_pool, _count)
    )
    lowers(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))


def _pulled_back(pool: Lowering, site: Site, gradient: Array, x: Array, *settings: object) -> Array:
    forward = Site([gradient.shape], site.dtype, (), site.key)
    return jax.vjp(lambda x: site.cast(pool(forward, x, *settings)), x)[1](gradient)[0]


@lowers("avg_pool2d_backward")
def _average_backward(site: Site, gradient: Array, x: Array, *settings: object) -> Array:
    return _pulled_back(functools.partial(_average_pool, 2), site, gradient, x, *settings)


@lowers("_adaptive_avg_pool2d_backward")
def _adaptive_backward(site: Site, gradient: Array, x: Array) -> Array:
    return _pulled_back(_adaptive_average, site, gradient, x, gradient.shape[-2:])


@lowers("max_pool2d_with_indices_backward")
def _max_backward(site: Site, gradient: Array, x: Array, *settings: Array) -> Array:
    planes = math.prod(x.shape[:-2])
    positions = settings[-1].reshape(planes, -1)
    zeros = jnp.zeros((planes, math.prod(x.shape[-2:])), site.dtype)
    spread = zeros.at[np.arange(planes)[:, None], positions].add(gradient.reshape(planes, -1))
    return spread.reshape(x.shape)
