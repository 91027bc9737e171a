"""Matrix products, attention, distances and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bridge._backends.torch.operators.random import dropped
from bridge._backends.torch.operators.reductions import vector_norm
from bridge._backends.torch.operators.table import Array, Site, Unsupported, lowers
from bridge._core.types import Number

# What each of PyTorch's numbered normalisations is called, going forward and going back.
_FORWARD_NORMS, _INVERSE_NORMS = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")


def affine(x: Array, weight: Array, bias: Array | None) -> Array:
    y = jnp.tensordot(x, weight, (-1, -1))
    return y if bias is None else y + bias


@lowers("linear")
def _linear(site: Site, x: Array, weight: Array, bias: Array | None) -> Array:
    return affine(site.cast(x), site.cast(weight), None if bias is None else site.cast(bias))


@lowers("matmul mm.default bmm.default mv dot _int_mm")
def _matmul(site: Site, a: Array, b: Array) -> Array:
    return jnp.matmul(site.cast(a), site.cast(b))


@lowers("addmm.default baddbmm.default addmv")
def _add_product(site: Site, bias: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    product = _matmul(site, a, b)
    product = product if alpha == 1 else product * site.cast(alpha)
    if beta == 0:  # Even NaN is ignored then.
        return product
    return product + (site.cast(bias) if beta == 1 else site.cast(bias) * site.cast(beta))


@lowers("einsum")
def _einsum(site: Site, equation: str, operands: Sequence[Array], path: object) -> Array:
    try:
        return jnp.einsum(equation.replace(" ", ""), *map(site.cast, operands))
    except ValueError:  # PyTorch also sums over an ellipsis that the result leaves out.
        raise Unsupported from None


@lowers("bilinear")
def _bilinear(site: Site, a: Array, b: Array, weight: Array, bias: Array | None) -> Array:
    y = jnp.einsum("...i,oij,...j->...o", a, weight, b)
    return y if bias is None else y + bias


@lowers("jax_bridge.grouped_mm transformers.grouped_mm_fallback")
def _grouped(site: Site, rows: Array, weights: Array, ends: Array) -> Array:
    return jax.lax.ragged_dot(rows, weights, jnp.diff(ends, prepend=0))


@lowers("scaled_dot_product_attention")
def _attention(
    site: Site,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Array:
    query, key, value = (site.widened(site.cast(x)) for x in (query, key, value))
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    logits = jnp.einsum("...qd,...kd->...qk", query * scale, key)
    if is_causal:
        logits = jnp.where(jnp.tri(logits.shape[-2], logits.shape[-1], dtype=bool), logits, -np.inf)
    if mask is not None:
        # A query that may see no key gives zeros, not NaN.
        is_blind = jnp.all(~mask if mask.dtype == bool else mask == -np.inf, -1, keepdims=True)
        if mask.dtype == bool:
            logits = jnp.where(mask | is_blind, logits, -np.inf)
        else:
            logits = logits + jnp.where(is_blind, 0, site.widened(mask))
    weights = dropped(site, jax.nn.softmax(logits), dropout)
    result = jnp.einsum("...qk,...kd->...qd", weights, value)
    return result if mask is None else jnp.where(is_blind, 0, result)


@lowers("cdist _cdist_forward")
def _distances(site: Site, a: Array, b: Array, order: float, mode: int | None) -> Array:
    return vector_norm(site.widened(a[..., None, :]) - b[..., None, :, :], order, (-1,))


@lowers("pdist _pdist_forward")
def _distances_within(site: Site, x: Array, order: float) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], order, (-1,))


@lowers("_fft_c2c")
def _fft(site: Site, x: Array, dims: Sequence[int], norm: int, is_forward: bool) -> Array:
    for dim in dims:
        if is_forward:
            x = jnp.fft.fft(x, axis=dim, norm=_FORWARD_NORMS[norm])
        else:
            x = jnp.fft.ifft(x, axis=dim, norm=_INVERSE_NORMS[norm])
    return x


@lowers("_fft_r2c")
def _real_fft(site: Site, x: Array, dims: Sequence[int], norm: int, is_one_sided: bool) -> Array:
    transform = jnp.fft.rfft if is_one_sided else jnp.fft.fft
    return _fft(site, transform(x, axis=dims[-1], norm=_FORWARD_NORMS[norm]), dims[:-1], norm, True)


@lowers("_fft_c2r")
def _inverse_real_fft(site: Site, x: Array, dims: Sequence[int], norm: int, size: int) -> Array:
    x = _fft(site, x, dims[:-1], norm, False)
    return jnp.fft.irfft(x, size, dims[-1], _INVERSE_NORMS[norm])
