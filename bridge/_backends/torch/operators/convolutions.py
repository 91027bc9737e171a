"""Convolutions. They are worked out with the channels last, which XLA is fastest at."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bridge._backends.torch.operators.table import Array, Site, lowers
from bridge._backends.torch.schemas import Argument

Sizes = Sequence[int]
# Each is a slice in the program, so a larger kernel is left to XLA.
_MOST_TAPS = 27


def for_each_axis(sizes: Sizes, count: int) -> tuple[int, ...]:
    return tuple(sizes) * count if len(sizes) == 1 else tuple(sizes)


def _patches(x: Array, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Array:
    """Each window as one row, in the order that PyTorch's weights have."""
    parts = []
    for taps in np.ndindex(*kernel):
        spans = zip(taps, kernel, stride, dilation, x.shape[1:-1], strict=True)
        where = [slice(t * d, size - (k - 1 - t) * d, s) for t, k, s, d, size in spans]
        parts.append(x[:, *where])
    return jnp.stack(parts, -1).reshape(*parts[0].shape[:-1], -1)


@lowers("convolution")
def _convolution(
    site: Site,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    count, is_batched = weight.ndim - 2, x.ndim == weight.ndim
    stride, dilation = for_each_axis(stride, count), for_each_axis(dilation, count)
    reaches = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    if isinstance(padding, str):
        widths = [(r // 2, r - r // 2) if padding == "same" else (0, 0) for r in reaches]
    else:
        widths = [(p, p) for p in for_each_axis(padding, count)]
    spread = (1,) * count
    if is_transposed:  # An ordinary one over the spread-out input, with the kernel reversed.
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(by_group.reshape(-1, *by_group.shape[2:]), range(2, weight.ndim))
        extras = for_each_axis(output_padding, count)
        widths = [(r - p, r - p + e) for r, (p, _), e in zip(reaches, widths, extras, strict=True)]
        stride, spread = spread, stride
    x, weight = jnp.moveaxis(site.cast(x if is_batched else x[None]), 1, -1), site.cast(weight)
    places = len(x) * math.prod(site.shape[-count:])
    # XLA would copy the weights to its own layout at every call, which costs more than this.
    is_quicker = not any(reaches) or (
        places <= len(weight) and math.prod(weight.shape[2:]) <= _MOST_TAPS
    )
    if is_quicker and groups == 1 and not (is_transposed or site.is_read):
        patches = _patches(
            jnp.pad(x, [(0, 0), *widths, (0, 0)]), weight.shape[2:], stride, dilation
        )
        y = jnp.tensordot(patches, weight.reshape(len(weight), -1), (-1, -1))
    else:
        data = (0, count + 1, *range(1, count + 1))
        axes = lax.ConvDimensionNumbers(data, tuple(range(weight.ndim)), data)
        y = lax.conv_general_dilated(x, weight, stride, widths, spread, dilation, axes, groups)
    y = jnp.moveaxis(y if bias is None else y + site.cast(bias), -1, 1)
    return y if is_batched else y[0]


@lowers("conv1d conv2d conv3d")
def _forward(
    site: Site,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Array:
    return _convolution(site, x, weight, bias, stride, padding, dilation, False, (0,), groups)


@lowers("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed(
    site: Site,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    extra: Sizes,
    groups: int,
    dilation: Sizes,
) -> Array:
    return _convolution(site, x, weight, bias, stride, padding, dilation, True, extra, groups)


@lowers("convolution_backward")
def _backward(
    site: Site, gradient: Array, x: Array, weight: Array, bias_sizes: Sizes | None, *rest: Argument
) -> list[Array]:
    site = dataclasses.replace(site, shapes=[gradient.shape], dtype=x.dtype)
    settings = rest[:-1]  # The last says which results are wanted.
    _, pull = jax.vjp(lambda x, w: _convolution(site, x, w, None, *settings), x, weight)
    return [*pull(gradient), jnp.sum(gradient, (0, *range(2, gradient.ndim)))]
