"""Tensors whose length depends on values, such as the tokens that go to one expert.

JAX needs fixed shapes, so such an axis is padded to its greatest length. That is sound while each
operator treats its rows apart, until they are summed or written back by index.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from bridge._backends.torch.operators import Unsupported
from bridge._backends.torch.operators.indexing import is_mask
from bridge._backends.torch.operators.moving import RESHAPING
from bridge._backends.torch.operators.table import Array, as_index, constant
from bridge._backends.torch.schemas import Argument, Operator, name_of
from bridge._core.types import Shape

_FINDING = {"nonzero", "nonzero_numpy", "where", "masked_select", "index"}
_WRITING = {"index_add", "index_copy", "index_fill", "index_put", "index_reduce"}
_SCATTERING = {"scatter", "scatter_add", "scatter_reduce"}
# Beside pointwise operators, these never mix the rows of an axis that their result keeps.
_ROW_BY_ROW = {
    *("detach", "dropout", "embedding", "expand", "expand_as", "permute", "t", "transpose"),
    *("index", "index_select", "gather", "one_hot", "where", "masked_fill", "copy", "stack"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like", "zeros"),
    *("ones", "full", "new_zeros", "new_ones", "new_full", "leaky_relu", "__and__", "__or__"),
}
# These do not either, unless it is the `dim` that they work along.
_ALONG_A_DIM = {
    *("select", "slice", "narrow", "split", "split_with_sizes", "chunk", "unbind", "cat", "glu"),
    *("softmax", "log_softmax", "sum", "mean", "amax", "amin", "argmax", "topk", "cumsum"),
    *("linalg_vector_norm", "var", "std"),
}
# And these, unless it is an argument's last axis, or the one that a product sums over.
_ALONG_THE_LAST = {"linear", "layer_norm", "rms_norm", "matmul", "mm", "addmm"}


class Length(NamedTuple):
    padded: int
    real: Array


def _variable(like: object) -> dict[int, Hashable]:
    """The symbol of each axis that has no fixed size."""
    sizes: Sequence[int | torch.SymInt] = like.shape if isinstance(like, torch.Tensor) else ()
    symbolic = {i: size.node.expr for i, size in enumerate(sizes) if isinstance(size, torch.SymInt)}
    return {i: symbol for i, symbol in symbolic.items() if not symbol.is_number}


def is_padded(likes: object) -> bool:
    return any(map(_variable, jax.tree.leaves(likes)))


class Padding:
    """The lengths that one run has met."""

    def __init__(self) -> None:
        self._lengths: dict[Hashable, Length] = {}

    def shape(self, like: object) -> Shape:
        variable = _variable(like)
        if not self._lengths.keys() >= set(variable.values()):
            raise Unsupported("with a shape that depends on values")
        sizes = like.shape if isinstance(like, torch.Tensor) else ()
        return tuple(
            self._lengths[variable[i]].padded if i in variable else int(size)
            for i, size in enumerate(sizes)
        )

    def real_sizes(self, like: object) -> dict[int, Array]:
        return {i: self._lengths[symbol].real for i, symbol in _variable(like).items()}

    def _is_real(self, like: torch.Tensor) -> Array:
        """Broadcasts against the padded array."""
        shape, result = self.shape(like), constant(np.asarray(True))
        for axis, size in self.real_sizes(like).items():
            result = result & (jax.lax.broadcasted_iota(np.int32, shape, axis) < size)
        return result

    def measure(self, operator: Operator, args: list[Argument], result: Argument) -> None:
        """Note the length, if the operator finds the places where a mask is set."""
        name, symbols = name_of(operator), _variable(jax.tree.leaves(result)[0]).values()
        new = [symbol for symbol in symbols if symbol not in self._lengths]
        if name not in _FINDING or len(new) != 1:
            return
        masks = [each for each in args[1] if is_mask(each)] if name == "index" else args[-1:]
        if len(masks) == 1:
            mask = jnp.broadcast_arrays(*args)[1] if name == "masked_select" else masks[0]
            self._lengths[new[0]] = Length(mask.size, jnp.count_nonzero(mask))

    def prepared(
        self,
        operator: Operator,
        args: list[Argument],
        likes: list[Argument],
        dim: Argument,
        result: Argument,
    ) -> list[Argument]:
        """Arguments with which the padding has no effect on the real rows."""
        name, first = name_of(operator), likes[0]
        if not is_padded(likes):
            return args
        if name in _WRITING | _SCATTERING and not is_padded(first):
            position = 1 if name == "index_put" else 2
            return [
                *args[:position],
                self._skipping(args[position], likes[position]),
                *args[position + 1 :],
            ]
        if name in ("sum", "mean") and not is_padded(result):
            x = jnp.where(self._is_real(first), args[0], 0)
            if name == "mean":
                sizes = self.real_sizes(first)
                x = x * math.prod(x.shape[axis] / size for axis, size in sizes.items())
            return [x, *args[1:]]
        if not _keeps_rows(operator, likes, dim, result):
            raise Unsupported("along an axis whose length depends on values")
        return args

    def _skipping(self, indices: Argument, likes: Argument) -> Argument:
        """With the padding out of range, so that it is not written."""

        def skip(index: Array, like: torch.Tensor) -> Array:
            if not _variable(like):
                return index
            if is_mask(index):
                raise Unsupported("with a mask whose length depends on values")
            return jnp.where(self._is_real(like), as_index(index), np.iinfo(np.int32).max)

        return jax.tree.map(skip, indices, likes)


def _keeps_rows(operator: Operator, likes: list[Argument], dim: Argument, result: Argument) -> bool:
    name = name_of(operator)
    tensors = [like for like in jax.tree.leaves(likes) if isinstance(like, torch.Tensor)]
    results = jax.tree.leaves(result)
    given = {symbol for like in tensors for symbol in _variable(like).values()}
    if any(not given <= set(_variable(each).values()) for each in results):
        return False
    if name in RESHAPING:  # The axis stays whole if as many elements come before it.
        return _elements_before(tensors[0]) == _elements_before(results[0])
    if name in _ALONG_A_DIM:
        dims = dim if isinstance(dim, list) else [dim]
        return all(d is not None and d % x.ndim not in _variable(x) for x in tensors for d in dims)
    if name in _ALONG_THE_LAST:
        weights = tensors[2:] if name == "addmm" else tensors[1:]
        is_last = any(like.ndim - 1 in _variable(like) for like in tensors)
        is_spanned = name.endswith("norm") and len(likes[1]) > 1
        return not (is_last or is_spanned or is_padded(weights))
    if name in ("index", "index_select", "gather", "embedding"):
        return not is_padded(tensors[0]) or (name == "gather" and dim % tensors[0].ndim > 0)
    return name in _ROW_BY_ROW or torch.Tag.pointwise in operator.tags


def _elements_before(like: torch.Tensor) -> list[tuple[Hashable, int]]:
    variable, found, count = _variable(like), [], 1
    for axis, size in enumerate(like.shape):
        if axis in variable:
            found.append((variable[axis], count))
        else:
            count *= int(size)
    return found
