"""Writing elements by index. A write that is out of range is dropped."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from bridge._backends.torch.operators.indexing import is_mask
from bridge._backends.torch.operators.table import (
    Array,
    Index,
    Site,
    Unsupported,
    along,
    as_index,
    axis_of,
    cast,
    lowers,
)
from bridge._core.types import Number

_METHODS = {
    None: "set",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "multiply",
    "prod": "multiply",
    "amax": "max",
    "amin": "min",
}


def _neutral(method: str, dtype: np.dtype) -> Number:
    if method in ("add", "multiply"):
        return int(method == "multiply")
    if dtype.kind == "b":
        return method == "min"
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).max if method == "min" else np.iinfo(dtype).min)
    return np.inf if method == "min" else -np.inf


def _written(
    x: Array,
    where: tuple[Index, ...],
    values: Array | Number,
    reduce: str | None,
    include_self: bool = True,
) -> Array:
    x, method = jnp.asarray(x), _METHODS[reduce]
    if not include_self:
        x = x.at[where].set(cast(_neutral(method, x.dtype), x.dtype), mode="drop")
    if x.dtype == bool:
        method = {"add": "max", "multiply": "min"}.get(method, method)
    result = getattr(x.at[where], method)(cast(values, x.dtype), mode="drop")
    if reduce != "mean":
        return result
    counts = jnp.full(x.shape, int(include_self), np.int32).at[where].add(1, mode="drop")
    counts = cast(jnp.maximum(counts, 1), x.dtype)
    return result // counts if x.dtype.kind in "iu" else result / counts


@lowers("scatter_reduce")
def _scatter_reduce(
    site: Site,
    x: Array,
    dim: int,
    index: Array,
    source: Array | Number,
    reduce: str | None,
    include_self: bool,
) -> Array:
    if not index.size:
        return x
    index = jnp.atleast_1d(as_index(index))
    where: list[Index] = list(np.indices(index.shape, np.int32, sparse=True))
    where[axis_of(x, dim)] = index
    if not isinstance(source, Number) and source.ndim:
        source = source[tuple(map(slice, index.shape))]
    return _written(jnp.atleast_1d(x), tuple(where), source, reduce, include_self).reshape(x.shape)


@lowers("scatter")
def _scatter(
    site: Site, x: Array, dim: int, index: Array, source: Array | Number, reduce: str | None = None
) -> Array:
    return _scatter_reduce(site, x, dim, index, source, reduce, True)


@lowers("scatter_add")
def _scatter_add(site: Site, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter_reduce(site, x, dim, index, source, "add", True)


@lowers("index_reduce")
def _index_reduce(
    site: Site,
    x: Array,
    dim: int,
    index: Array,
    source: Array | Number,
    reduce: str | None,
    include_self: bool,
) -> Array:
    where = along(axis_of(x, dim), jnp.atleast_1d(as_index(index)))
    return _written(jnp.atleast_1d(x), where, source, reduce, include_self).reshape(x.shape)


@lowers("index_add")
def _index_add(site: Site, x: Array, dim: int, index: Array, source: Array, alpha: Number) -> Array:
    source = source if alpha == 1 else source * site.cast(alpha)
    return _index_reduce(site, x, dim, index, source, "add", True)


@lowers("index_copy index_fill")
def _index_copy(site: Site, x: Array, dim: int, index: Array, source: Array | Number) -> Array:
    return _index_reduce(site, x, dim, index, source, None, True)


@lowers("index_put _unsafe_index_put")
def _index_put(
    site: Site, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool
) -> Array:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]):
        axis, mask = given[0]
        trailing = x.ndim - axis - mask.ndim
        if values.ndim <= trailing or values.size == 1:  # The same for each place.
            mask = cast(mask, bool).reshape(*mask.shape, *[1] * trailing)
            values = site.cast(values.reshape(()) if values.size == 1 else values)
            return jnp.where(mask, x + values if accumulate else values, x)
    lengths = [index.shape[-1] for _, index in given if index.ndim and not is_mask(index)]
    where: list[Index] = []
    for index in indices:
        if index is None:
            where.append(slice(None))
        elif not is_mask(index):
            where.append(as_index(index))
        elif len(given) == 1 or max(lengths, default=1) == 1 == sum(is_mask(i) for _, i in given):
            rows = values.ndim - (x.ndim - len(where) - index.ndim) - 1
            size = values.shape[rows] if len(given) == 1 and values.shape[rows] > 1 else index.size
            where += jnp.nonzero(index, size=size, fill_value=index.shape)
        elif lengths:
            where += jnp.nonzero(index, size=max(lengths), fill_value=index.shape)
        else:
            raise Unsupported("with several masks")
    return _written(x, tuple(where), values, "add" if accumulate else None)


@lowers("masked_scatter")
def _masked_scatter(site: Site, x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    if not source.size:
        return x
    turns = jnp.cumsum(jnp.ravel(mask), dtype=np.int32).reshape(mask.shape) - 1
    return jnp.where(mask, jnp.take(jnp.ravel(source), jnp.maximum(turns, 0)), x)


@lowers("histc")
def _histogram(site: Site, x: Array, bins: int, low: Number, high: Number) -> Array:
    x = jnp.ravel(cast(x, np.float32))
    start, end = cast(low, np.float32), cast(high, np.float32)
    if low == high and x.size:
        start, end = jnp.min(x), jnp.max(x)
    start, end = start - (start == end), end + (start == end)
    places = jnp.minimum(cast((x - start) * bins / (end - start), np.int32), bins - 1)
    return jnp.bincount(jnp.where((x >= start) & (x <= end), places, bins), length=bins)
