"""Normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from bridge._backends.torch.operators.table import Array, Site, cast, lowers
from bridge._backends.torch.schemas import Argument


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = jnp.mean(x, axes, keepdims=True)
    return mean, jnp.mean(jnp.square(x - mean), axes, keepdims=True)


def _scaled(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def _results(site: Site, y: Array, mean: Array, inverse: Array) -> Array | list[Array]:
    """The native operators also return the statistics, for the backward pass."""
    if len(site.shapes) == 1:
        return y
    pairs = zip((mean, inverse), site.shapes[1:], strict=False)
    return [y, *(x.reshape(shape) if math.prod(shape) else jnp.zeros(shape) for x, shape in pairs)]


@lowers("layer_norm native_layer_norm")
def _layer_norm(
    site: Site,
    x: Array,
    shape: Sequence[int],
    weight: Array | None,
    bias: Array | None,
    epsilon: float,
    cudnn: bool = False,
) -> Array | list[Array]:
    x = site.widened(x)
    mean, variance = _moments(x, tuple(range(x.ndim - len(shape), x.ndim)))
    inverse = lax.rsqrt(variance + epsilon)
    return _results(site, _scaled((x - mean) * inverse, weight, bias), mean, inverse)


@lowers("rms_norm")
def _rms_norm(
    site: Site, x: Array, shape: Sequence[int], weight: Array | None, epsilon: float | None
) -> Array:
    x = site.widened(x)
    epsilon = float(jnp.finfo(x.dtype).eps) if epsilon is None else epsilon
    power = jnp.mean(jnp.square(x), tuple(range(x.ndim - len(shape), x.ndim)), keepdims=True)
    return _scaled(x * lax.rsqrt(power + epsilon), weight, None)


@lowers("group_norm")
def _group_norm(
    site: Site,
    x: Array,
    groups: int,
    weight: Array | None,
    bias: Array | None,
    epsilon: float,
    cudnn: bool = False,
) -> Array | list[Array]:
    x = jnp.moveaxis(site.widened(x), 1, -1)
    grouped = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    mean, variance = _moments(grouped, (*range(1, x.ndim - 1), x.ndim))
    inverse = lax.rsqrt(variance + epsilon)
    y = _scaled(((grouped - mean) * inverse).reshape(x.shape), weight, bias)
    return _results(site, jnp.moveaxis(y, -1, 1), mean, inverse)


@lowers("native_group_norm")
def _native_group_norm(
    site: Site, x: Array, weight: Array | None, bias: Array | None, *settings: Argument
) -> Array | list[Array]:
    *_, groups, epsilon = settings
    return _group_norm(site, x, groups, weight, bias, epsilon)


def _by_channel(
    site: Site,
    x: Array,
    axes: tuple[int, ...],
    affine: tuple[Array | None, Array | None],
    running: tuple[Array | None, Array | None],
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> Array | list[Array]:
    """Normalise over `axes`, which count with the channels last."""
    x = jnp.moveaxis(site.widened(x), 1, -1)
    if not is_training:
        stored = (site.widened(each) for each in running if each is not None)
        mean, variance = map(lax.stop_gradient, stored)
    else:
        mean, variance = _moments(x, axes)
        count = math.prod(x.shape[axis] for axis in axes)
        # The running variance is the unbiased one, although this step is normalised by the other.
        seen = mean, variance * (count / max(count - 1, 1))
        for position, old, new in zip((3, 4), running, seen, strict=True):
            if old is not None:
                new = lax.stop_gradient(jnp.mean(new, tuple(range(x.ndim - 1))))
                site.written[position] = (1 - momentum) * site.widened(old) + momentum * new
    inverse = lax.rsqrt(variance + epsilon)
    y = _scaled(x - mean, _scaled(inverse, affine[0], None), affine[1])
    return _results(site, jnp.moveaxis(y, -1, 1), mean, inverse)


@lowers("batch_norm native_batch_norm _native_batch_norm_legit.default")
def _batch_norm(
    site: Site,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array | None,
    variance: Array | None,
    is_training: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool = False,
) -> Array | list[Array]:
    axes, running = tuple(range(x.ndim - 1)), (mean, variance)
    return _by_channel(site, x, axes, (weight, bias), running, is_training, momentum, epsilon)


@lowers("_native_batch_norm_legit.no_stats")
def _without_statistics(
    site: Site, x: Array, weight: Array | None, bias: Array | None, *settings: Argument
) -> Array | list[Array]:
    return _batch_norm(site, x, weight, bias, None, None, *settings)


@lowers("_native_batch_norm_legit_no_training")
def _without_training(site: Site, x: Array, *args: Argument) -> Array | list[Array]:
    weight, bias, mean, variance, momentum, epsilon = args
    return _batch_norm(site, x, weight, bias, mean, variance, False, momentum, epsilon)


@lowers("instance_norm")
def _instance_norm(site: Site, x: Array, *args: Argument) -> Array | list[Array]:
    weight, bias, mean, variance, is_training, momentum, epsilon, _ = args
    axes, running = tuple(range(1, x.ndim - 1)), (mean, variance)
    return _by_channel(site, x, axes, (weight, bias), running, is_training, momentum, epsilon)


@lowers("_weight_norm")
def _weight_norm(site: Site, direction: Array, length: Array, dim: int) -> Array:
    direction = site.widened(direction)
    axes = tuple(axis for axis in range(direction.ndim) if axis != dim)  # With -1, all of them.
    return direction * (length / jnp.sqrt(jnp.sum(jnp.square(direction), axes, keepdims=True)))
