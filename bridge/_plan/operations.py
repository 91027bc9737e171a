"""The operations of a plan. `np` is NumPy or jax.numpy; `Plan.to_python` copies this code.

An operation takes the result of the step before it, `x`, or else its own list of `inputs`.
"""

from typing import Any


def full(np: Any, shape: Any, value: Any) -> Any:
    return np.full(shape, value, "float32" if isinstance(value, float) else "int32")


def constant(np: Any, shape: Any, values: Any) -> Any:
    return np.reshape(np.asarray(values, "float32"), shape)


def concatenate(np: Any, inputs: Any, axis: Any) -> Any:
    return np.concatenate(inputs, axis)


def stack(np: Any, inputs: Any, axis: Any) -> Any:
    return np.stack(inputs, axis)


def add(np: Any, inputs: Any) -> Any:
    return sum(inputs[1:], inputs[0])


def multiply(np: Any, inputs: Any) -> Any:
    left, right = inputs
    return left * right


def einsum(np: Any, inputs: Any, subscripts: Any) -> Any:
    return np.einsum(subscripts, *inputs)


def debias(np: Any, inputs: Any, momentum: Any) -> Any:
    total, count = inputs
    return total / np.where(count == 0, 1, 1 - momentum ** count.astype("float32"))


def rebias(np: Any, inputs: Any, momentum: Any) -> Any:
    average, count = inputs
    return average * np.where(count == 0, 1, 1 - momentum ** count.astype("float32"))


def reshape(np: Any, x: Any, shape: Any) -> Any:
    return np.reshape(x, shape)


def transpose(np: Any, x: Any, axes: Any) -> Any:
    return np.transpose(x, axes)


def part(np: Any, x: Any, axis: Any, start: Any, stop: Any) -> Any:
    if not 0 <= start < stop <= x.shape[axis]:
        raise ValueError(f"{start}:{stop} is not within an axis of {x.shape[axis]}")
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop),)]


def flip(np: Any, x: Any, axes: Any) -> Any:
    return np.flip(x, axes)


def take(np: Any, x: Any, axis: Any, indices: Any) -> Any:
    if not 0 <= min(indices) <= max(indices) < x.shape[axis]:
        raise ValueError(f"an index is not within an axis of {x.shape[axis]}")
    return x[(slice(None),) * (axis % x.ndim) + (np.asarray(indices),)]


def broadcast(np: Any, x: Any, shape: Any) -> Any:
    return np.broadcast_to(x, shape)


def scale(np: Any, x: Any, value: Any) -> Any:
    return x * value


def shift(np: Any, x: Any, value: Any) -> Any:
    return x + value


def power(np: Any, x: Any, value: Any) -> Any:
    return x**value


def at_least(np: Any, x: Any, value: Any) -> Any:
    return np.maximum(x, value)


def if_zero(np: Any, x: Any, value: Any) -> Any:
    return np.where(x == 0, value, x)


def exp(np: Any, x: Any) -> Any:
    return np.exp(x)


def total(np: Any, x: Any, axes: Any) -> Any:
    return np.sum(x, tuple(axes))
