"""What counts as an array, and facts about one that hold for real, traced and abstract ones."""

import math
from typing import TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bridge._core.types import Array, Leaf, Number, Shape, Shaped

NUMBERS = (bool, int, float, complex)


_ARRAY_TYPES: set[type] = set()  # Asking jax.Array about an instance is slow.


def is_array(value: object) -> TypeGuard[Leaf]:
    if type(value) in _ARRAY_TYPES:
        return True
    if isinstance(value, np.ndarray | np.generic):
        is_narrow = value.dtype.type.__module__ == "ml_dtypes"  # JAX may not know the newest.
        return bool(is_narrow or jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool)
    if found := isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        _ARRAY_TYPES.add(type(value))
    return found


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_abstract(value: object) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def shape_of(value: object) -> Shape:
    return tuple(getattr(value, "shape", ()))


def dtype_of(value: Shaped | Number) -> np.dtype:
    """The dtype that JAX gives `value`. That of random keys only acts as a NumPy dtype."""
    dtype = value.dtype if hasattr(value, "dtype") else np.dtype(type(value))
    return cast(np.dtype, jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))


def is_key(value: object) -> bool:
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def is_inexact(value: Shaped | Number) -> bool:
    return bool(jnp.issubdtype(dtype_of(value), jnp.inexact))


def spec_of(value: Shaped | Number) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape_of(value), dtype_of(value))


def describe(value: object) -> str:
    """Such as `float32[2,3]`."""
    if not (is_array(value) or isinstance(value, NUMBERS)):
        return f"a {type(value).__name__}"
    return f"{dtype_of(value)}[{','.join(map(str, shape_of(value)))}]"


def byte_size(value: Shaped | Number) -> int:
    return int(math.prod(shape_of(value)) * getattr(value, "dtype", dtype_of(value)).itemsize)


def placement_of(value: object) -> jax.sharding.Sharding | None:
    """Where `value` is pinned, or `None` if JAX is free to put it anywhere."""
    if isinstance(value, jax.ShapeDtypeStruct):
        sharding = value.sharding
        mesh = getattr(sharding, "mesh", None)
        if isinstance(mesh, jax.sharding.AbstractMesh):
            active = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None
            if active is None or active.empty or active.shape != mesh.shape:
                return None
            assert isinstance(sharding, jax.sharding.NamedSharding)
            return jax.sharding.NamedSharding(active, sharding.spec)
        return sharding
    if isinstance(value, jax.Array) and not is_traced(value) and value.committed:
        return value.sharding
    return None


def place(value: Array, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """`value` as a JAX array with `sharding`. Of a host array, each device gets only its slice."""
    if sharding is None or isinstance(value, jax.Array):
        return jax.device_put(value, sharding)
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__, value.dtype)


def to_host(value: Leaf | ArrayLike) -> np.ndarray:
    """The whole array in this process's memory; of typed keys, their data."""
    if isinstance(value, jax.Array) and is_key(value):
        value = jax.random.key_data(value)
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        from jax.experimental import multihost_utils

        return np.asarray(multihost_utils.process_allgather(value, tiled=True))
    return np.asarray(value, dtype_of(value) if type(value) in NUMBERS else None)


def default_collection(value: Shaped | Number) -> str:
    """The collection of an array whose framework does not give it one."""
    if is_key(value):
        return "rngs"
    return "params" if is_inexact(value) else "state"
