"""Predictive coding: relax the hidden activity, then move the weights. Classes tell them apart."""

import jax
import jax.numpy as jnp

import bridge
from bridge.param import Param, ParamCache, ParamDict


class Weight(Param):
    pass


class Activity(Param):
    pass


class Cache(ParamDict, ParamCache):
    pass


keys = jax.random.split(jax.random.key(0), 3)
x = jax.random.normal(keys[0], (32, 3))
y = jnp.tanh(x[:, :1] - x[:, 1:2])


def predict(net):
    net["cache"]["prediction"] = x @ net["below"]
    net["hidden"].set(net["cache"]["prediction"])
    return jnp.tanh(net["hidden"]) @ net["above"]


def energy(net):
    errors = net["hidden"] - x @ net["below"], y - jnp.tanh(net["hidden"]) @ net["above"]
    return sum((error**2).sum() for error in errors) / 2


def descend(net, kind, rate):
    grads = bridge.grad(energy, where=kind)(net)
    return bridge.map_arrays(lambda path, a: a - rate * grads[path], net, where=kind)


@jax.jit
def step(net):
    error = ((predict(net) - y) ** 2).mean()
    net = jax.lax.fori_loop(0, 10, lambda _, net: descend(net, Activity, 0.2), net)
    net["cache"].set(None)
    return descend(net, Weight, 0.01), error


net = {
    "below": Weight(0.3 * jax.random.normal(keys[1], (3, 8))),
    "above": Weight(0.3 * jax.random.normal(keys[2], (8, 1))),
    "hidden": Activity(jnp.zeros((32, 8))),
    "cache": Cache(),
}
for _ in range(300):
    net, error = step(net)
print(f"prediction error {error:.4f}")
assert error < 0.02
