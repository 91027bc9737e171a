"""The table of lowerings, and what they share.

A lowering takes a `Site`, then the operator's arguments as its schema lists them, with defaults
filled in. Those that only say where a tensor lives are left out, and so is a keyword `dtype`. What
it returns is cast to the type that PyTorch gives the result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import DTypeLike

from bridge._backends.torch.schemas import Argument
from bridge._core.jaxprs import with_64_bits
from bridge._core.types import Number, Shape

# A constant is a NumPy array, but lowerings use only what the two have in common. Their stubs
# disagree on too many methods for a union.
Array: TypeAlias = jax.Array
Index: TypeAlias = int | slice | Array | np.ndarray  # Along one axis.
# Its arguments and its results are whatever its operator's schema says.
Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

_LOWERINGS: dict[str, Lowering] = {}


class Unsupported(Exception):
    """These arguments have no lowering. The text, if any, says which."""


@dataclasses.dataclass
class Site:
    """One use of an operator.

    Attributes:
        shapes: Of its results.
        dtype: Of its first result.
        likes: Its positional arguments as PyTorch traced them, with their types and strides.
        key: Gives a new random key.
        is_read: Whether the checker reads the program, so that the usual spelling is best.
        written: New values for the arguments that it changes unannounced, by position.
    """

    shapes: Sequence[Shape]
    dtype: np.dtype
    likes: Sequence[Argument]
    key: Callable[[], jax.Array]
    is_read: bool = False
    written: dict[int, Array] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def cast(self, value: Array | Number) -> Array:
        """In the result's type."""
        return cast(value, self.dtype)

    def widened(self, value: Array | Number) -> Array:
        """In the type that the result is worked out in."""
        return cast(value, working_type(self.dtype))


def lowers(names: str) -> Callable[[F], F]:
    """Names are separated by spaces. One without an overload stands for all of them."""

    def register(function: F) -> F:
        _LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def lowering_of(operator: torch._ops.OpOverload) -> Lowering | None:
    name = str(operator).removeprefix("aten.")
    return _LOWERINGS.get(name) or _LOWERINGS.get(name.rpartition(".")[0])


def working_type(dtype: np.dtype) -> np.dtype:
    """PyTorch computes narrow floats in float32, and rounds once."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def constant(values: np.ndarray) -> Array:
    """Left in NumPy, so that its values are known while the program is traced."""
    return values  # type: ignore[return-value]


def cast(value: Array | Number, dtype: DTypeLike) -> Array:
    if isinstance(value, Number):
        with np.errstate(all="ignore"):  # PyTorch wraps or overflows likewise.
            return constant(np.asarray(value).astype(dtype))
    if value.dtype == dtype and not getattr(value, "weak_type", False):
        return value
    if value.dtype.kind == "c" and np.dtype(dtype).kind not in "cb":
        value = jnp.real(value)
    return value != 0 if dtype == np.bool_ else jax.lax.convert_element_type(value, dtype)


def as_index(index: Array) -> Array:
    """In 32 bits. An index that does not fit stays out of range."""
    if index.dtype.itemsize > 4:
        with with_64_bits():
            return cast(jnp.clip(index, -(2**31), 2**31 - 1), np.int32)
    return cast(index, np.int32)


def axis_of(x: Array, dim: int) -> int:
    return dim % max(x.ndim, 1)


def axes_of(x: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """No dimension means all of them, and a scalar accepts 0 and -1."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(dim % x.ndim for dim in dims) if dims and x.ndim else tuple(range(x.ndim))


def along(axis: int, index: Index) -> tuple[Index, ...]:
    return (*[slice(None)] * axis, index)


def with_derivative(function: Lowering, like: Lowering) -> Lowering:
    """`function` in its usual spelling, with the derivative of another that has PyTorch's kinks."""
    result = jax.custom_jvp(function)
    result.defjvp(lambda primals, tangents: jax.jvp(like, primals, tangents))
    return result
