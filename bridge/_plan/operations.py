"""The operations of a plan. `np` is NumPy or jax.numpy; `Plan.to_python` copies this code.

An operation takes the result of the step before it, `x`, or else its own list of `inputs`.
The graph and the matcher also pass objects that only act as NumPy and its arrays do.
"""

from collections.abc import Sequence
from types import ModuleType

from bridge._core.types import Array


def full(np: ModuleType, shape: Sequence[int], value: float) -> Array:
    return np.full(shape, value, "float32" if isinstance(value, float) else "int32")


def constant(np: ModuleType, shape: Sequence[int], values: Sequence[float]) -> Array:
    return np.reshape(np.asarray(values, "float32"), shape)


def concatenate(np: ModuleType, inputs: Sequence[Array], axis: int) -> Array:
    return np.concatenate(inputs, axis)


def stack(np: ModuleType, inputs: Sequence[Array], axis: int) -> Array:
    return np.stack(inputs, axis)


def add(np: ModuleType, inputs: Sequence[Array]) -> Array:
    return sum(inputs[1:], inputs[0])


def multiply(np: ModuleType, inputs: Sequence[Array]) -> Array:
    left, right = inputs
    return left * right


def einsum(np: ModuleType, inputs: Sequence[Array], subscripts: str) -> Array:
    return np.einsum(subscripts, *inputs)


def debias(np: ModuleType, inputs: Sequence[Array], momentum: float) -> Array:
    total, count = inputs
    return total / np.where(count == 0, 1, 1 - momentum ** count.astype("float32"))


def rebias(np: ModuleType, inputs: Sequence[Array], momentum: float) -> Array:
    average, count = inputs
    return average * np.where(count == 0, 1, 1 - momentum ** count.astype("float32"))


def reshape(np: ModuleType, x: Array, shape: Sequence[int]) -> Array:
    return np.reshape(x, shape)


def transpose(np: ModuleType, x: Array, axes: Sequence[int]) -> Array:
    return np.transpose(x, axes)


def part(np: ModuleType, x: Array, axis: int, start: int, stop: int) -> Array:
    if not 0 <= start < stop <= x.shape[axis]:
        raise ValueError(f"{start}:{stop} is not within an axis of {x.shape[axis]}")
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop),)]


def flip(np: ModuleType, x: Array, axes: Sequence[int]) -> Array:
    return np.flip(x, axes)


def take(np: ModuleType, x: Array, axis: int, indices: Sequence[int]) -> Array:
    if not 0 <= min(indices) <= max(indices) < x.shape[axis]:
        raise ValueError(f"an index is not within an axis of {x.shape[axis]}")
    return x[(slice(None),) * (axis % x.ndim) + (np.asarray(indices),)]


def broadcast(np: ModuleType, x: Array, shape: Sequence[int]) -> Array:
    return np.broadcast_to(x, shape)


def scale(np: ModuleType, x: Array, value: float) -> Array:
    return x * value


def shift(np: ModuleType, x: Array, value: float) -> Array:
    return x + value


def power(np: ModuleType, x: Array, value: float) -> Array:
    return x**value


def at_least(np: ModuleType, x: Array, value: float) -> Array:
    return np.maximum(x, value)


def if_zero(np: ModuleType, x: Array, value: float) -> Array:
    return np.where(x == 0, value, x)


def exp(np: ModuleType, x: Array) -> Array:
    return np.exp(x)


def total(np: ModuleType, x: Array, axes: Sequence[int]) -> Array:
    return np.sum(x, tuple(axes))
