"""An evolution strategy of stacked islands, which fits a viewed NNX model without gradients."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.flatten_util import ravel_pytree

import bridge
from bridge import struct
from bridge.stateful import State, Stateful, jit_method, use_state

model = bridge.view(nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
start, unravel = ravel_pytree(bridge.get_arrays(model, "params"))
x = jax.random.normal(jax.random.key(0), (32, 3))


def loss(weights):
    prediction = bridge.set_arrays(model, unravel(weights))(x)[:, 0]
    return ((prediction - (x @ jnp.array([1.0, -2.0, 0.5]) + 1)) ** 2).mean()


@struct.dataclass
class Island(Stateful):
    spread: jax.Array

    def setup(self, key):
        return State(centre=start, key=key)

    def evolve(self, state):
        key, draw = jax.random.split(state.key)
        population = state.centre + self.spread * jax.random.normal(draw, (64, len(start)))
        centre = population[jnp.argsort(jax.vmap(loss)(population))[:8]].mean(0)
        return loss(centre), state.replace(centre=centre, key=key)


@struct.dataclass
class Archipelago(Stateful):
    islands: Island = struct.field(stack=True)

    @jit_method
    def step(self, state):
        losses, state = use_state(jax.vmap(Island.evolve))(self.islands, state)
        return losses.min(), state


search = Archipelago(Stateful.stack([Island(jnp.float32(s)) for s in (0.03, 0.1, 0.3)]))
state = search.init(jax.random.key(1))
for _ in range(80):
    best, state = search.step(state)
print(f"loss {loss(start):.2f} -> {best:.5f}")
assert best < 1e-2
