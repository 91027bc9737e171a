"""Fine-tune distilgpt2 in Haiku on eight devices, port it with its Adam state, and go on in NNX."""

import jax

jax.config.update("jax_num_cpu_devices", 8)
# Eight CPU devices share few threads, so programs that overlap can starve each other's collectives.
jax.config.update("jax_cpu_enable_async_dispatch", False)

import gpt2
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import bridge

mesh, optimizer = Mesh(jax.devices()[:8], ("model",)), optax.adam(2e-5)
text = "A bridge carries the old road over the river, and the new road too."
tokens = jnp.array([gpt2.tokenizer().encode(text).ids])


def loss(model):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train(model, opt_state, steps):
    @jax.jit
    def step(model, opt_state):
        value, grads = bridge.value_and_grad(loss)(model)
        updates, opt_state = optimizer.update(grads, opt_state)
        params = optax.apply_updates(bridge.get_arrays(model, "params"), updates)
        return bridge.set_arrays(model, params), opt_state, value

    losses = []
    for _ in range(steps):
        model, opt_state, value = jax.block_until_ready(step(model, opt_state))
        losses.append(float(value))
    return model, opt_state, np.round(losses, 4)


# Each device reads only its own slices of the file.
old = gpt2.pretrained(
    bridge.shard(gpt2.abstract(), mesh, {lambda _, p: p.ndim == 2: P(None, "model")})
)
old, old_state, losses = train(old, optimizer.init(bridge.get_arrays(old, "params")), 3)
print("Haiku:", losses)

rules = {
    "**.embedding": P(None, "model"),
    "**.out.kernel": P(None, None, "model"),
    "**.kernel": P(None, "model"),
}
ported = bridge.port(old, bridge.shard(gpt2.abstract_decoder(), mesh, rules), tokens[:, :6])
new_state = ported.plan.apply_optimizer(old_state)
assert ported.model["blocks.up.kernel"].value.sharding.spec == P(None, "model")

expected, found = train(old, old_state, 3)[2], train(ported.model, new_state, 3)[2]
print("Haiku goes on:", expected, "\nNNX goes on:  ", found)
np.testing.assert_allclose(found, expected, rtol=1e-3)
assert found[-1] < losses[0]
