"""Random operators. They draw from the call's key, so not the numbers that PyTorch would."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bridge._backends.torch.operators.table import Array, Site, cast, lowers, working_type
from bridge._backends.torch.schemas import Argument


def _kept(site: Site, rate: float, shape: tuple[int, ...]) -> Array:
    return jax.random.bernoulli(site.key(), 1 - rate, shape)


def dropped(site: Site, x: Array, rate: float, shape: tuple[int, ...] | None = None) -> Array:
    """Dropout, with one draw for each element of `shape`."""
    if rate in (0, 1):
        return x * 0 if rate else x
    return jnp.where(_kept(site, rate, shape or x.shape), x / (1 - rate), 0)


@lowers("dropout")
def _dropout(site: Site, x: Array, rate: float, is_training: bool) -> Array:
    return dropped(site, x, rate) if is_training else x


@lowers("feature_dropout")
def _drop_channels(site: Site, x: Array, rate: float, is_training: bool) -> Array:
    return dropped(site, x, rate, (*x.shape[:2], *[1] * (x.ndim - 2))) if is_training else x


@lowers("native_dropout")
def _with_mask(site: Site, x: Array, rate: float, is_training: bool | None) -> tuple[Array, Array]:
    if is_training is False or rate in (0, 1):
        keeps = is_training is False or rate == 0
        return x if keeps else x * 0, jnp.full(x.shape, keeps)
    kept = _kept(site, rate, x.shape)
    return jnp.where(kept, x / (1 - rate), 0), kept


@lowers("rand rand_like")
def _uniform(site: Site, *args: object) -> Array:
    return jax.random.uniform(site.key(), site.shape, site.dtype)


@lowers("uniform")
def _uniform_between(site: Site, x: Array, low: float, high: float) -> Array:
    return jax.random.uniform(site.key(), site.shape, site.dtype, low, high)


@lowers("randn randn_like")
def _normal(site: Site, *args: object) -> Array:
    return jax.random.normal(site.key(), site.shape, working_type(site.dtype))


@lowers("normal")
def _normal_around(
    site: Site, mean: Array | float, deviation: Array | float, size: Sequence[int] | None = None
) -> Array:
    return jax.lax.stop_gradient(mean + deviation * _normal(site))


@lowers("normal_functional")
def _normal_like(site: Site, x: Array, mean: float, deviation: float) -> Array:
    return _normal_around(site, mean, deviation)


@lowers("exponential")
def _exponential(site: Site, x: Array, rate: float) -> Array:
    return jax.random.exponential(site.key(), site.shape, working_type(site.dtype)) / rate


@lowers("bernoulli")
def _bernoulli(site: Site, x: Array, chance: Array | float | None = None) -> Array:
    return jax.random.bernoulli(
        site.key(), cast(x if chance is None else chance, np.float32), site.shape
    )


@lowers("randint")
def _integers(site: Site, *args: Argument) -> Array:
    *bounds, _ = args  # The last is the shape.
    low, high = bounds if len(bounds) == 2 else (0, *bounds)
    return jax.random.randint(site.key(), site.shape, low, high)


@lowers("randint_like")
def _integers_like(site: Site, x: Array, *bounds: int) -> Array:
    return _integers(site, *bounds, x.shape)


@lowers("randperm")
def _permutation(site: Site, count: int) -> Array:
    return jax.random.permutation(site.key(), count)


@lowers("multinomial")
def _multinomial(site: Site, chances: Array, count: int, with_replacement: bool) -> Array:
    logits = jnp.log(cast(chances, np.float32))
    if with_replacement:
        return jax.random.categorical(site.key(), logits[..., None, :], shape=site.shape)
    return jax.lax.top_k(logits + jax.random.gumbel(site.key(), logits.shape), count)[1]
