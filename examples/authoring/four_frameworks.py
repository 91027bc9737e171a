"""One scoped function that trains a layer from each framework, and counts its own calls."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import bridge
from bridge import context

key, rngs = jax.random.key(0), nnx.Rngs(0)
x = jax.random.normal(key, (64, 4))
y = jnp.sin(x.sum(1, keepdims=True) / 2)
haiku = hk.transform(lambda x: hk.Linear(16)(x))
layers = {
    "nnx": bridge.view(nnx.Sequential(nnx.Linear(4, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs))),
    "linen": bridge.view(nn.Dense(16), nn.Dense(16).init(key, jnp.ones(16))),
    "haiku": bridge.view(haiku, haiku.init(key, jnp.ones(16))),
    "equinox": bridge.view(eqx.nn.Linear(16, 1, key=key), batched=True),
}


def forward(x):
    context.set_state("calls", context.get_state("calls", init=0) + 1)
    for name, layer in layers.items():
        x = jnp.tanh(context.convert_external_params(layer, name).apply(x)[0])
    return x


def loss(model):
    prediction, model = model.apply(x)
    return ((prediction - y) ** 2).mean(), model


@jax.jit
def step(model, opt_state):
    (value, model), grads = bridge.value_and_grad(loss, has_aux=True)(model)
    updates, opt_state = optimizer.update(grads, opt_state)
    params = optax.apply_updates(bridge.get_arrays(model, "params"), updates)
    return bridge.set_arrays(model, params), opt_state, value


net, optimizer = context.transform_with_state(forward), optax.adam(0.01)
model = bridge.view(net, *net.init(key, x)[1:])
opt_state = optimizer.init(bridge.get_arrays(model, "params"))
for _ in range(200):
    model, opt_state, value = step(model, opt_state)
print(
    f"loss {value:.4f} after {model['calls'].value} calls; state: "
    f"{list(bridge.get_arrays(model, 'state'))}"
)
assert value < 0.01 and model["calls"].value == 201 and model["nnx.layers.1.mean"].value.any()
