"""Many damped springs at once, each world with its own stiffness, all coming to rest."""

import jax
import jax.numpy as jnp

from bridge import struct


class Spring(struct.PyTreeNode):
    stiffness: jax.Array
    damping: jax.Array


class World(struct.PyTreeNode):
    springs: list[Spring]
    timestep: jax.Array
    steps: int = 1000  # Not an array, so it is static.


def simulate(world):
    def step(_, state):
        position, velocity = state
        force = -sum(s.stiffness * position + s.damping * velocity for s in world.springs)
        velocity += world.timestep * force
        return position + world.timestep * velocity, velocity

    return jax.lax.fori_loop(0, world.steps, step, (1.0, 0.0))[0]


world = World([Spring(jnp.float32(1), jnp.float32(0.5))] * 2, jnp.float32(0.02))
stiffness = jax.random.uniform(jax.random.key(0), (2, 64), minval=0.5, maxval=2)
worlds = world.tree_replace({"springs.stiffness": list(stiffness)})
in_axes = jax.tree.map(lambda _: None, world).tree_replace({"springs.stiffness": 0})
positions = jax.jit(jax.vmap(simulate, [in_axes]))(worlds)
print(f"{len(positions)} worlds, the furthest from rest by {abs(positions).max():.1e}")
assert abs(positions).max() < 1e-3 and positions.std() > 0
