"""Reading elements by index. Where PyTorch raises for an index out of range, floats are NaN."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bridge._backends.torch.operators.table import (
    Array,
    Index,
    Site,
    as_index,
    axis_of,
    cast,
    constant,
    lowers,
    with_derivative,
)
from bridge._core.types import Number

_SUM, _MEAN = 0, 1  # Modes of an embedding bag.


def is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (np.bool_, np.uint8)


def positions_in(mask: Array, size: int) -> list[Array]:
    """Where the mask is set. Past the last such place, the first is repeated."""
    found = jnp.nonzero(jnp.atleast_1d(mask), size=size)
    is_real = jnp.arange(size) < jnp.count_nonzero(mask)
    return [jnp.where(is_real, each, each[:1]) for each in found]


@lowers("nonzero")
def _nonzero(site: Site, x: Array) -> Array:
    return jnp.stack(positions_in(x, site.shape[0]), 1)[:, : x.ndim]


@lowers("where.default nonzero_numpy")
def _nonzero_by_axis(site: Site, x: Array) -> list[Array]:
    return positions_in(x, site.shape[0])


@lowers("nonzero_static")
def _nonzero_static(site: Site, x: Array, size: int, fill_value: int) -> Array:
    is_real = jnp.arange(size)[:, None] < jnp.count_nonzero(x)
    return jnp.where(is_real, _nonzero(site, x), fill_value)


@lowers("masked_select")
def _masked_select(site: Site, x: Array, mask: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    return jnp.ravel(x)[positions_in(jnp.ravel(mask), site.shape[0])[0]]


@lowers("index.Tensor _unsafe_index")
def _index(site: Site, x: Array, indices: Sequence[Array | None]) -> Array:
    lengths = [i.shape[-1] for i in indices if i is not None and i.ndim and not is_mask(i)]
    where: list[Index] = []
    for index in indices:
        if index is None:
            where.append(slice(None))
        elif is_mask(index):
            where += positions_in(index, max(lengths, default=0) or index.size)
        else:
            where.append(as_index(index))
    return jnp.asarray(x).at[tuple(where)].get(mode="fill")


@lowers("index_select")
def _index_select(site: Site, x: Array, dim: int, index: Array) -> Array:
    return jnp.take(jnp.atleast_1d(x), as_index(index), dim).reshape(site.shape)


@lowers("take")
def _take(site: Site, x: Array, index: Array) -> Array:
    return jnp.take(jnp.ravel(x), as_index(index))


@lowers("gather")
def _gather(site: Site, x: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    if not index.size:
        return jnp.zeros(site.shape, site.dtype)
    x, index, axis = jnp.atleast_1d(x), jnp.atleast_1d(as_index(index)), axis_of(x, dim)
    covered = tuple(slice(None if i == axis else n) for i, n in enumerate(index.shape))
    return jnp.take_along_axis(x[covered], index, axis).reshape(site.shape)


@lowers("embedding")
def _embedding(
    site: Site, table: Array, ids: Array, padding: int, by_frequency: bool, sparse: bool
) -> Array:
    def rows(table: Array, ids: Array) -> Array:
        return jnp.take(table, ids, axis=0)

    def as_trained(table: Array, ids: Array) -> Array:
        found = rows(table, ids)
        share = cast(ids != padding, np.float32)
        if by_frequency:
            share /= jnp.bincount(jnp.ravel(ids), length=len(table))[ids]
        fixed = lax.stop_gradient(found)
        return fixed + (found - fixed) * cast(share[..., None], found.dtype)

    is_plain = (padding < 0 and not by_frequency) or not jnp.issubdtype(table.dtype, jnp.floating)
    return (rows if is_plain else with_derivative(rows, as_trained))(table, as_index(ids))


@lowers("embedding_dense_backward")
def _embedding_backward(
    site: Site, gradient: Array, ids: Array, count: int, padding: int, by_frequency: bool
) -> Array:
    table = jnp.zeros(site.shape, site.dtype)
    _, pull = jax.vjp(lambda t: _embedding(site, t, ids, padding, by_frequency, False), table)
    return pull(gradient)[0]


@lowers("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    site: Site,
    table: Array,
    ids: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Array | None,
    has_last_offset: bool,
    padding: int | None = None,
) -> list[Array]:
    count, padding = site.shape[0], -1 if padding is None else padding
    rows = site.widened(_embedding(site, table, ids, padding, by_frequency, sparse))
    bags = jnp.searchsorted(offsets[:count], jnp.arange(len(ids)), side="right") - 1
    bags = jnp.where(ids == padding, count, bags)
    sizes = jnp.bincount(bags, length=count)[:, None]
    if mode in (_SUM, _MEAN):
        rows = rows if weights is None else rows * site.widened(weights)[:, None]
        pooled = jax.ops.segment_sum(rows, bags, count)
        pooled = pooled / jnp.maximum(sizes, 1) if mode == _MEAN else pooled
    else:
        pooled = jnp.where(sizes > 0, jax.ops.segment_max(rows, bags, count), 0)
    # The other results only serve PyTorch's backward pass.
    return [pooled, *(constant(np.zeros(shape, np.int32)) for shape in site.shapes[1:])]


@lowers("one_hot")
def _one_hot(site: Site, ids: Array, classes: int) -> Array:
    return jax.nn.one_hot(as_index(ids), site.shape[-1], dtype=np.int32)


@lowers("searchsorted")
def _search(
    site: Site,
    boundaries: Array,
    values: Array | Number,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    # Counting needs no order, and so no sorter.
    values = jnp.asarray(values)[..., None]
    boundaries = boundaries if boundaries.ndim == 1 else boundaries[..., None, :]
    is_beyond = boundaries > values if right or side == "right" else boundaries >= values
    return jnp.sum(~is_beyond, -1, dtype=np.int32)


@lowers("bucketize")
def _bucketize(
    site: Site, values: Array | Number, boundaries: Array, out_int32: bool, right: bool
) -> Array:
    return _search(site, boundaries, values, out_int32, right)
