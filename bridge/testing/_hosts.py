"""Training a wrapped model with each host's own tools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import jax
import numpy as np

import bridge
from bridge._core.types import Array, PyTree

if TYPE_CHECKING:
    import torch

Y = TypeVar("Y", jax.Array, "torch.Tensor")

RATE = 0.05
STEPS = 3
Trained = tuple[Sequence[Array], bridge.Model]  # Each step's output, and the model afterwards.
# From weights, state and a key to the output and the new state.
Forward = Callable[[PyTree, PyTree, jax.Array], tuple[jax.Array, PyTree]]
Transform = Callable[..., Callable[..., PyTree]]  # Such as `jax.jit`.


def loss_of(y: Y) -> Y:
    return (y**2).mean()


def descend(weights: PyTree, gradients: PyTree) -> PyTree:
    return jax.tree.map(lambda w, g: w - RATE * g, weights, gradients)


def _in_nnx(model: bridge.Model, x: jax.Array, seed: int) -> Trained:
    from flax import nnx

    @nnx.jit
    def step(module: nnx.Module) -> jax.Array:
        gradients, y = nnx.grad(lambda m: (loss_of(y := m(x)), y), has_aux=True)(module)
        nnx.update(module, descend(nnx.state(module, nnx.Param), gradients))
        return y

    module = bridge.wrap(model, "nnx", rngs=nnx.Rngs(seed))
    return [step(module) for _ in range(STEPS)], bridge.view(module)


def _steps(
    forward: Forward,
    params: PyTree,
    state: PyTree,
    seed: int,
    jit: Transform,
    grad: Transform,
    update: Callable[[PyTree, PyTree], PyTree],
) -> tuple[list[jax.Array], PyTree, PyTree]:
    @jit
    def step(params: PyTree, state: PyTree, key: jax.Array) -> tuple[jax.Array, PyTree, PyTree]:
        gradients, (y, state) = grad(
            lambda p: (loss_of((result := forward(p, state, key))[0]), result), has_aux=True
        )(params)
        return y, update(params, gradients), state

    outputs = []
    for key in jax.random.split(jax.random.key(seed), STEPS):
        y, params, state = step(params, state, key)
        outputs.append(y)
    return outputs, params, state


def _in_linen(model: bridge.Model, x: jax.Array, seed: int) -> Trained:
    def forward(params: PyTree, state: PyTree, key: jax.Array) -> tuple[jax.Array, PyTree]:
        return module.apply(
            {"params": params, **state}, x, rngs={"dropout": key}, mutable=list(state)
        )

    module = bridge.wrap(model, "linen")
    state = module.init(jax.random.key(0), x)
    outputs, params, state = _steps(
        forward, state.pop("params"), state, seed, jax.jit, jax.grad, descend
    )
    return outputs, bridge.view(module, {"params": params, **state})


def _in_haiku(model: bridge.Model, x: jax.Array, seed: int) -> Trained:
    import haiku as hk

    net = hk.transform_with_state(lambda: bridge.wrap(model, "haiku", name="guest")(x))
    params, state = net.init(jax.random.key(0))
    outputs, params, state = _steps(net.apply, params, state, seed, jax.jit, jax.grad, descend)
    return outputs, bridge.set_arrays(model, {**params["guest"], **state.get("guest", {})})


def _in_equinox(model: bridge.Model, x: jax.Array, seed: int) -> Trained:
    import equinox as eqx

    def forward(module: PyTree, state: PyTree, key: jax.Array) -> tuple[jax.Array, PyTree]:
        if not state:
            return module(x, key=key), []
        y, *state = module(x, *state, key=key)
        return y, state

    def update(module: eqx.Module, gradients: PyTree) -> eqx.Module:
        return eqx.apply_updates(module, jax.tree.map(lambda g: -RATE * g, gradients))

    wrapped = bridge.wrap(model, "equinox")
    module, *state = wrapped if isinstance(wrapped, tuple) else (wrapped,)
    outputs, module, state = _steps(
        forward, module, state, seed, eqx.filter_jit, eqx.filter_grad, update
    )
    return outputs, bridge.view(module, *state)


def _in_torch(model: bridge.Model, x: jax.Array, seed: int) -> Trained:
    import torch

    module = bridge.wrap(model, "torch")
    optimizer, outputs = torch.optim.SGD(module.parameters(), RATE), []
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        for _ in range(STEPS):
            y = module(torch.tensor(np.asarray(x)))
            optimizer.zero_grad()
            loss_of(y).backward()
            optimizer.step()
            outputs.append(y.detach().numpy())
    return outputs, bridge.view(module)


HOSTS = {
    "nnx": _in_nnx,
    "linen": _in_linen,
    "haiku": _in_haiku,
    "equinox": _in_equinox,
    "torch": _in_torch,
}
