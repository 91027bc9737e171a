"""Operators that rearrange, repeat, join or convert elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from bridge._backends.torch.operators.table import (
    Array,
    Site,
    Unsupported,
    along,
    axis_of,
    lowers,
)
from bridge._core.types import Number

# These keep the elements in their order, so the result's shape and type say all.
_RESHAPES = (
    "view.default view_copy.default _unsafe_view reshape reshape_as view_as flatten unflatten "
    "ravel squeeze squeeze_copy unsqueeze unsqueeze_copy alias alias_copy clone contiguous to "
    "_to_copy type_as lift_fresh lift_fresh_copy resolve_conj resolve_neg "
    "prims.convert_element_type prims.view_of prims.collapse_view prims.split_dim prims.squeeze"
)
RESHAPING = frozenset(name.partition(".")[0] for name in _RESHAPES.split())  # Without overloads.


@lowers(_RESHAPES)
def _reshape(site: Site, x: Array, *args: object, **kwargs: object) -> Array:
    return jnp.reshape(x, site.shape)


@lowers("detach detach_copy")
def _detach(site: Site, x: Array) -> Array:
    return lax.stop_gradient(x)


@lowers("resize")
def _resize(site: Site, x: Array, size: Sequence[int]) -> Array:
    count = int(np.prod(site.shape))
    return jnp.pad(jnp.ravel(x), (0, max(0, count - x.size)))[:count].reshape(site.shape)


@lowers("view.dtype")
def _bitcast(site: Site, x: Array, dtype: torch.dtype) -> Array:
    if x.dtype.itemsize != site.likes[0].element_size() or site.dtype.itemsize != dtype.itemsize:
        raise Unsupported("of the bits of a 64-bit type, which needs jax_enable_x64")
    return jnp.asarray(x).view(site.dtype)


@lowers("view_as_real")
def _as_real(site: Site, x: Array) -> Array:
    return jnp.stack([jnp.real(x), jnp.imag(x)], -1)


@lowers("view_as_complex")
def _as_complex(site: Site, x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@lowers("expand expand_as expand_copy broadcast_to")
def _expand(site: Site, x: Array, *args: object, **kwargs: object) -> Array:
    return jnp.broadcast_to(x, site.shape)


@lowers("prims.broadcast_in_dim")
def _broadcast_in_dim(site: Site, x: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(x, site.shape, axes)


@lowers("copy fill prims.copy_to")
def _copy(site: Site, x: Array, source: Array | Number, non_blocking: bool = False) -> Array:
    source = site.cast(source)
    return jnp.broadcast_to(source.reshape(source.shape[max(0, source.ndim - x.ndim) :]), x.shape)


@lowers("permute permute_copy prims.transpose")
def _permute(site: Site, x: Array, dims: Sequence[int]) -> Array:
    return jnp.transpose(x, dims)


@lowers("transpose swapaxes")
def _transpose(site: Site, x: Array, first: int, second: int) -> Array:
    return jnp.swapaxes(x, first, second) if x.ndim else x


@lowers("t numpy_T")
def _reverse_axes(site: Site, x: Array) -> Array:
    return jnp.transpose(x)


@lowers("flip prims.rev")
def _flip(site: Site, x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, dims) if x.ndim else x


@lowers("roll")
def _roll(site: Site, x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    return jnp.roll(x, tuple(shifts), tuple(dims)) if dims else jnp.roll(x, shifts[0])


@lowers("repeat tile")
def _repeat(site: Site, x: Array, counts: Sequence[int]) -> Array:
    return jnp.tile(x, counts)


@lowers("repeat_interleave.self_int")
def _repeat_each(
    site: Site, x: Array, count: int, dim: int | None, output_size: int | None
) -> Array:
    return jnp.repeat(x, count, dim) if x.ndim else jnp.repeat(x, count)


@lowers("select select_copy")
def _select(site: Site, x: Array, dim: int, index: int | Array) -> Array:
    if isinstance(index, int):
        return lax.index_in_dim(x, index, axis_of(x, dim), keepdims=False)
    return jnp.take(x, index, dim)


@lowers("slice slice_copy")
def _slice(
    site: Site, x: Array, dim: int, start: int | Array | None, end: int | Array | None, step: int
) -> Array:
    axis = axis_of(x, dim)
    if not isinstance(start, int | None):
        return jnp.take(x, start + step * np.arange(site.shape[axis]), axis)
    first = slice(start, None).indices(x.shape[axis])[0]
    stop = first + max(0, (site.shape[axis] - 1) * step + 1)
    return lax.slice_in_dim(x, first, stop, step, axis)


@lowers("narrow.default narrow_copy")
def _narrow(site: Site, x: Array, dim: int, start: int | Array, length: int) -> Array:
    return _slice(site, x, dim, start, None, 1)


@lowers("select_scatter")
def _select_scatter(site: Site, x: Array, source: Array, dim: int, index: int | Array) -> Array:
    return jnp.asarray(x).at[along(axis_of(x, dim), index)].set(site.cast(source))


@lowers("slice_scatter")
def _slice_scatter(
    site: Site, x: Array, source: Array, dim: int, start: int | None, end: int | None, step: int
) -> Array:
    return with_slice(x, site.cast(source), dim, start, end, step)


def with_slice(
    x: Array, part: Array, dim: int, start: int | Array | None, end: int | Array | None, step: int
) -> Array:
    """`x` with `part` in place of a slice."""
    axis = axis_of(x, dim)
    if not isinstance(start, int | None):
        return jnp.asarray(x).at[along(axis, start + step * np.arange(part.shape[axis]))].set(part)
    first = slice(start, None).indices(x.shape[axis])[0]
    stop = first + part.shape[axis] * step
    if step != 1:
        return jnp.asarray(x).at[along(axis, slice(first, stop, step))].set(part)
    pieces = x[along(axis, slice(first))], part, x[along(axis, slice(stop, None))]
    return jnp.concatenate(pieces, axis)


@lowers("split split_with_sizes split_with_sizes_copy chunk unsafe_split unsafe_chunk")
def _split(site: Site, x: Array, sizes: int | Sequence[int], dim: int) -> list[Array]:
    axis = axis_of(x, dim)
    ends = list(itertools.accumulate(shape[axis] for shape in site.shapes))
    return jnp.split(x, ends[:-1], axis)


@lowers("unbind")
def _unbind(site: Site, x: Array, dim: int) -> list[Array]:
    return list(jnp.unstack(x, axis=dim))


@lowers("cat concat concatenate prims.cat")
def _concatenate(site: Site, parts: Sequence[Array], dim: int) -> Array:
    # A tensor of shape (0,) is allowed beside any other.
    kept = [site.cast(part) for part in parts if part.size]
    return jnp.concatenate(kept, dim) if kept else jnp.zeros(site.shape, site.dtype)


@lowers("stack")
def _stack(site: Site, parts: Sequence[Array], dim: int) -> Array:
    return jnp.stack([site.cast(part) for part in parts], dim)


@lowers("diagonal diagonal_copy")
def _diagonal(site: Site, x: Array, offset: int, first: int, second: int) -> Array:
    steps = np.arange(site.shape[-1])
    matrices = jnp.moveaxis(x, (first, second), (-2, -1))
    return matrices[..., steps + max(-offset, 0), steps + max(offset, 0)]


@lowers("tril")
def _tril(site: Site, x: Array, diagonal: int) -> Array:
    return jnp.tril(x, diagonal)


@lowers("triu")
def _triu(site: Site, x: Array, diagonal: int) -> Array:
    return jnp.triu(x, diagonal)


@lowers("unfold unfold_copy")
def _unfold(site: Site, x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return jnp.broadcast_to(x, site.shape)
    axis = axis_of(x, dim)
    windows = step * np.arange(site.shape[axis])[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, windows, axis), axis + 1, -1)


def _addresses(shape: Sequence[int], strides: Sequence[int], offset: int) -> np.ndarray:
    grids = np.indices(tuple(shape), sparse=True)
    return sum((g * s for g, s in zip(grids, strides, strict=True)), np.full(shape, offset))


@lowers("as_strided as_strided_copy prims.as_strided")
def _as_strided(
    site: Site, x: Array, size: Sequence[int], strides: Sequence[int], offset: int | None
) -> Array:
    like = site.likes[0]
    held = _addresses(x.shape, like.stride(), like.storage_offset()).ravel()
    wanted = _addresses(size, strides, like.storage_offset() if offset is None else offset)
    elements = np.full(max(held.max(initial=0), wanted.max(initial=0)) + 1, -1)
    elements[held] = np.arange(held.size)
    if (elements[wanted] < 0).any():
        raise Unsupported("of memory outside its argument")
    return jnp.ravel(x)[elements[wanted]]


def _widths(x: Array, pad: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch lists the last axis first."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@lowers("constant_pad_nd")
def _pad_with(site: Site, x: Array, pad: Sequence[int], value: Number) -> Array:
    return lax.pad(x, site.cast(value), [(low, high, 0) for low, high in _widths(x, pad)])


@lowers("pad")
def _pad(site: Site, x: Array, pad: Sequence[int], mode: str, value: Number | None) -> Array:
    if mode == "constant":
        return _pad_with(site, x, pad, value or 0)
    widths = _widths(x, pad)
    outward = [(max(low, 0), max(high, 0)) for low, high in widths]
    inward = tuple(slice(max(-low, 0), min(high, 0) or None) for low, high in widths)
    if mode == "circular":  # It cuts first, and the others last.
        return jnp.pad(x[inward], outward, "wrap")
    return jnp.pad(x, outward, "reflect" if mode == "reflect" else "edge")[inward]


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
def _reflect(site: Site, x: Array, pad: Sequence[int]) -> Array:
    return _pad(site, x, pad, "reflect", None)


@lowers("replication_pad1d replication_pad2d replication_pad3d")
def _replicate(site: Site, x: Array, pad: Sequence[int]) -> Array:
    return _pad(site, x, pad, "replicate", None)
