"""A Linen run, saved with Orbax, goes on in NNX with the same losses.

The NNX model fuses the three attention projections. The weights, the running statistics, the
weights' moving average, Adam's moments and the schedule's place all move.
"""

import tempfile
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from flax.training import train_state

import bridge

WIDTH, DEPTH, SAVED_AT, STEPS = 16, 3, 20, 30
TX = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adamw(optax.warmup_cosine_decay_schedule(0.0, 3e-3, 10, STEPS), weight_decay=0.01),
)


def batch(step):
    x = jax.random.normal(jax.random.key(step), (8, 6, WIDTH))
    return x, jnp.sin(x[:, ::-1])


def attend(q, k, v):
    return jax.nn.softmax(q @ k.swapaxes(1, 2) / WIDTH**0.5) @ v


class Old(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        for _ in range(DEPTH):
            h = nn.BatchNorm(use_running_average=not train)(x)
            x = x + nn.Dense(WIDTH)(attend(*(nn.Dense(WIDTH)(h) for _ in "qkv")))
        return x


class TrainState(train_state.TrainState):
    batch_stats: Any
    ema_params: Any


@jax.jit
def old_step(state, x, y):
    def loss_of(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        output, changed = state.apply_fn(variables, x, train=True, mutable="batch_stats")
        return jnp.mean((output - y) ** 2), changed

    (loss, changed), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    state = state.apply_gradients(grads=grads, **changed)
    average = optax.incremental_update(state.params, state.ema_params, 0.1)
    return loss, state.replace(ema_params=average)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + self.out(attend(*jnp.split(self.qkv(self.norm(x)), 3, -1)))


def build_new():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(*(Block(rngs) for _ in range(DEPTH)))


@nnx.jit
def new_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def main(folder):
    x = batch(0)[0]
    variables = Old().init(jax.random.key(0), x)
    state = TrainState.create(
        apply_fn=Old().apply, tx=TX, ema_params=variables["params"], **variables
    )
    expected = []
    with ocp.CheckpointManager(folder) as manager:
        for step in range(STEPS):
            if step == SAVED_AT:
                manager.save(step, args=ocp.args.StandardSave(state))
                averaged = {"params": state.ema_params, "batch_stats": state.batch_stats}
            loss, state = old_step(state, *batch(step))
            expected.append(loss)

    # The whole move.
    plan = bridge.port(bridge.view(Old(), variables), build_new(), x).plan
    model = bridge.load(folder, into=build_new(), plan=plan, root="params")
    ema = bridge.load(folder, into=build_new(), plan=plan, root="ema_params")
    optimizer = plan.apply_optimizer(
        bridge.load(folder), into=nnx.Optimizer(model, TX, wrt=nnx.Param)
    )

    for step in range(int(optimizer.step[...]), STEPS):
        loss = new_step(model, optimizer, *batch(step))
        print(f"step {step}: Linen {expected[step]:.6f}, NNX {loss:.6f}")
        np.testing.assert_allclose(loss, expected[step], rtol=1e-4)
    ema.eval()
    np.testing.assert_allclose(ema(x), Old().apply(averaged, x), atol=1e-4)
    assert optimizer.step[...] == STEPS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
