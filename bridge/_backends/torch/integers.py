"""PyTorch's 64-bit integers, where JAX is set to 32 bits.

Most are positions, which provably fit. Arithmetic that may not is done in 64 bits, and its results
stay wide until something that is not an integer is made of them.
"""

from __future__ import annotations

import contextlib
import math

import jax
import numpy as np
import torch

from bridge._backends.torch import tensors
from bridge._backends.torch.operators.table import Array, as_index
from bridge._backends.torch.schemas import Argument, Operator, name_of
from bridge._core.jaxprs import with_64_bits

_LARGEST = 2**31 - 1
_UNBOUNDED = {
    *("pow", "square", "prod", "cumprod", "bitwise_left_shift", "__lshift__", "lcm"),
    *("matmul", "mm", "bmm", "mv", "dot", "einsum", "addmm", "scatter_reduce", "index_reduce"),
}
_ADDING = {"add", "sub", "rsub"}
_TOTALLING = {"sum", "cumsum", "scatter_add", "index_add", "index_put"}
_BITWISE = {"bitwise_or", "bitwise_xor", "bitwise_not", "__or__", "__xor__"}
_CONVERTING = {"to", "_to_copy", "type_as", "copy", "convert_element_type"}
_NUMERIC = {*_CONVERTING, "sum", "cumsum", "cat", "stack", "mean", "where", "floor_divide"}


def is_narrow() -> bool:
    return bool(tensors.jax_type(torch.int64) == np.int32)


def is_wide(value: object) -> bool:
    return getattr(value, "dtype", None) == np.int64


class Bounds:
    """How large each array of integers can be."""

    def __init__(self) -> None:
        # By `id`, with the array itself so that the `id` stays taken.
        self._known: dict[int, tuple[Array, float]] = {}

    def note(self, array: Array, bound: float) -> None:
        self._known[id(array)] = array, bound

    def _of(self, value: Argument) -> float:
        if id(value) in self._known:
            return self._known[id(value)][1]
        if isinstance(value, int | float | np.ndarray):
            return float(np.abs(np.asarray(value, float)).max(initial=0))
        if value.dtype.kind in "iu":
            return float(np.iinfo(value.dtype).max)
        return 1 if value.dtype.kind == "b" else math.inf

    def of_result(
        self, operator: Operator, args: list[Argument], kwargs: dict[str, Argument]
    ) -> float:
        name = name_of(operator)
        # To a slice, a huge end only says "to the end".
        leaves = jax.tree.leaves(args[:2] if "slice" in name else (args, kwargs))
        arrays = [leaf for leaf in leaves if hasattr(leaf, "shape")]
        operands = [x for x in leaves if isinstance(x, int | float) or hasattr(x, "shape")]
        size = max((array.size for array in arrays), default=0)
        if name in _UNBOUNDED:
            return math.inf
        if name == "mul":
            return math.prod(map(self._of, operands))
        if name in _ADDING:
            return sum(map(self._of, operands[:2])) * max([1, *map(self._of, operands[2:])])
        if name not in _CONVERTING:  # Integers that come from floats are positions.
            operands = [x for x in operands if not hasattr(x, "shape") or x.dtype.kind in "biu"]
        largest = max(map(self._of, operands), default=1)
        if name in _TOTALLING:
            return largest * (size + 1)
        if name in _BITWISE:
            return largest if largest == _LARGEST else 2 * largest + 1
        return max(largest, size, 1)


def needs_64_bits(args: list[Argument], dtype: torch.dtype, bound: float) -> bool:
    """Whether to run an operator in a 64-bit context, given the type and bound of its result."""
    if not is_narrow() or dtype.is_floating_point or dtype.is_complex:
        return False
    leaves = jax.tree.leaves(args)
    if dtype == torch.bool:  # A comparison.
        bound = max((abs(leaf) for leaf in leaves if type(leaf) is int), default=0)
    return any(map(is_wide, leaves)) or (dtype in (torch.int64, torch.bool) and bound > _LARGEST)


def context(is_needed: bool) -> contextlib.AbstractContextManager[object]:
    return with_64_bits() if is_needed else contextlib.nullcontext()


def for_floats(operator: Operator, value: Argument, dtype: np.dtype) -> Argument:
    """A wide argument of an operator that gives floats: as a number, or as an index."""
    if not (is_wide(value) and is_narrow()):
        return value
    is_number = torch.Tag.pointwise in operator.tags or name_of(operator) in _NUMERIC
    with with_64_bits():
        return jax.lax.convert_element_type(value, dtype) if is_number else as_index(value)


def narrowed(value: Array) -> tuple[Array, Array]:
    """In 32 bits, saturating; and whether that changed anything."""
    with with_64_bits():
        result = as_index(value)
        return result, jax.numpy.any(jax.lax.convert_element_type(result, np.int64) != value)
