"""Running a recipe on sharded arrays, where they are."""

from __future__ import annotations

from collections.abc import Callable

import jax

from bridge._core.leaves import is_traced
from bridge._core.types import Array


def unpinned(value: Array) -> Array:
    """With explicit mesh axes, JAX refuses most reshapes and slices of a sharded axis."""
    sharding = None if is_traced(value) else getattr(value, "sharding", None)
    if isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.explicit_axes:
        return jax.device_put(
            value, jax.sharding.NamedSharding(_automatic(sharding.mesh), sharding.spec)
        )
    return value


def _automatic(mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh) -> jax.sharding.Mesh:
    assert isinstance(mesh, jax.sharding.Mesh)  # Only a traced array has an abstract one.
    return jax.sharding.Mesh(
        mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
    )


def on_devices(compute: Callable[[], jax.Array], like: jax.Array) -> jax.Array:
    sharding = None if is_traced(like) else like.sharding
    if not isinstance(sharding, jax.sharding.NamedSharding) or not sharding.mesh.explicit_axes:
        return jax.block_until_ready(compute())  # One array at a time bounds the memory in flight.
    with jax.set_mesh(_automatic(sharding.mesh)):
        result = jax.block_until_ready(compute())
    spec = getattr(result.sharding, "spec", jax.sharding.PartitionSpec())
    return jax.device_put(result, jax.sharding.NamedSharding(sharding.mesh, spec))
