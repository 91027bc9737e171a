"""Operators that make a tensor from nothing, or a number from a tensor."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from bridge._backends.torch.operators.table import Array, Site, constant, lowers
from bridge._backends.torch.schemas import Argument
from bridge._core.types import Number


@lowers(
    "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided "
    "empty_permuted _efficientzerotensor"
)
def _zeros(site: Site, *args: object) -> Array:
    return jnp.zeros(site.shape, site.dtype)


@lowers("ones ones_like new_ones")
def _ones(site: Site, *args: object) -> Array:
    return jnp.ones(site.shape, site.dtype)


@lowers("full full_like new_full scalar_tensor")
def _full(site: Site, *args: Argument) -> Array:
    return jnp.broadcast_to(site.cast(args[-1]), site.shape)


@lowers("eye")
def _eye(site: Site, *args: int) -> Array:
    return jnp.eye(site.shape[0], site.shape[1], dtype=site.dtype)


@lowers("arange")
def _arange(site: Site, *bounds: Argument) -> Array:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    is_known = isinstance(start, Number) and isinstance(step, Number)
    if is_known and site.dtype.kind not in "iu" and (start % 1 or step % 1):
        exact = start + step * np.arange(site.shape[0])
        return constant(exact.astype(site.dtype))  # Rounded once.
    steps = lax.iota(site.widened(0).dtype, site.shape[0])
    if not (isinstance(step, Number) and step == 1):
        steps = steps * site.widened(step)
    return steps if isinstance(start, Number) and start == 0 else steps + site.widened(start)


@lowers("prims.iota")
def _iota(site: Site, length: int, start: int, step: int, requires_grad: bool) -> Array:
    return _arange(site, start, None, step)


@lowers("linspace.default")
def _linspace(site: Site, start: Number, end: Number, steps: int) -> Array:
    first, last = (site.cast(start), site.cast(end)) if site.dtype.kind in "iu" else (start, end)
    return constant(np.linspace(first, last, steps).astype(site.dtype))


@lowers("item _local_scalar_dense")
def _item(site: Site, x: Array) -> Array:
    return lax.stop_gradient(jnp.reshape(x, ()))


@lowers("sym_size.int")
def _size(site: Site, x: Array, dim: int) -> int:
    return int(x.shape[dim])


@lowers("sym_numel")
def _count(site: Site, x: Array) -> int:
    return int(x.size)


@lowers("sym_stride.int")
def _stride(site: Site, x: Array, dim: int) -> int:
    return int(site.likes[0].stride(dim))


@lowers("sym_storage_offset")
def _offset(site: Site, x: Array) -> int:
    return int(site.likes[0].storage_offset())


@lowers("sym_is_contiguous")
def _is_contiguous(site: Site, x: Array, memory_format: torch.memory_format) -> bool:
    return bool(site.likes[0].is_contiguous(memory_format=memory_format))
