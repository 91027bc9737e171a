"""PyTorch's 64-bit integers, where JAX is set to 32 bits.

Indices, which most of them are, stay in 32 bits. Arithmetic that can overflow is done in 64, and
its results stay wide until something that is not an integer is made of them.
"""

from __future__ import annotations

import contextlib
from typing import Any

import jax
import numpy as np
import torch

from bridge._backends.torch import tensors
from bridge._backends.torch.operators.table import Array, as_index
from bridge._backends.torch.schemas import Operator, name_of
from bridge._core.jaxprs import with_64_bits

_GROWING = {
    *("mul", "pow", "square", "prod", "cumprod", "bitwise_left_shift", "__lshift__", "lcm"),
    *("matmul", "mm", "bmm", "mv", "dot", "einsum"),
}
_SUMMING = {"add", "sub", "rsub", "sum", "cumsum"}
_CONVERTING = {"to", "_to_copy", "type_as", "copy", "convert_element_type", "item"}


def is_narrow() -> bool:
    return bool(tensors.jax_type(torch.int64) == np.int32)


def is_wide(value: Any) -> bool:
    return getattr(value, "dtype", None) == np.int64


def needs_64_bits(operator: Operator, args: list[Any], dtype: torch.dtype) -> bool:
    """Whether to run the operator in a 64-bit context, given the type of its result."""
    name, leaves = name_of(operator), jax.tree.leaves(args)
    if not is_narrow():
        return False
    if dtype.is_floating_point or dtype.is_complex:
        return False
    arrays = [leaf for leaf in leaves if hasattr(leaf, "dtype")]
    # To a slice, a huge end only says "to the end".
    literals = [leaf for leaf in leaves if type(leaf) is int and "slice" not in name]
    if any(map(is_wide, arrays)) or not tensors.fits_32_bits(np.array(literals, np.int64)):
        return True
    if dtype != torch.int64:
        return False
    if name in _CONVERTING:
        return any(array.dtype.kind not in "biu" for array in arrays)
    return name in _GROWING or (name in _SUMMING and any(a.dtype.kind != "b" for a in arrays))


def context(is_needed: bool) -> contextlib.AbstractContextManager[Any]:
    return with_64_bits() if is_needed else contextlib.nullcontext()  # type: ignore[no-any-return]


def for_floats(operator: Operator, value: Any, dtype: Any) -> Any:
    """A wide argument of an operator that gives floats: as a number, or as an index."""
    if not (is_wide(value) and is_narrow()):
        return value
    is_number = torch.Tag.pointwise in operator.tags or name_of(operator) in _NUMERIC
    with with_64_bits():
        return jax.lax.convert_element_type(value, dtype) if is_number else as_index(value)


_NUMERIC = {*_CONVERTING, *_SUMMING, "cat", "stack", "mean", "where", "true_divide", "floor_divide"}


def narrowed(value: Array) -> tuple[Array, Array]:
    """In 32 bits, saturating; and whether that changed anything."""
    with with_64_bits():
        result = as_index(value)
        return result, jax.numpy.any(jax.lax.convert_element_type(result, np.int64) != value)
