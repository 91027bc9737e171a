"""What only an accelerator shows: memory apart from the host's, and products of fewer bits."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import KEY, close, normal, randomised, refuses

import bridge
from bridge.testing._built_in import SPECIMENS

pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")

DEVICE, HOST = jax.devices()[0], jax.devices("cpu")[1]
FRAMEWORKS = ["nnx", "linen", "haiku", "equinox"]
WIDTH = 128  # Narrow products do not reach the units that round.
IMAGE = np.asarray(normal(0, 2, 4, 4, WIDTH))


@pytest.fixture(autouse=True)
def as_users_run():
    """The other tests ask for the highest precision. JAX's default on a GPU keeps ten bits."""
    with jax.default_matmul_precision(None):
        yield


def exactly(function, *args):
    with jax.default_matmul_precision("highest"):
        return function(*args)


def devices_of(tree):
    return {device for array in jax.tree.leaves(tree) for device in array.devices()}


class Old(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(True)(nn.Conv(WIDTH, (3, 3))(x))).reshape(len(x), -1, WIDTH)
        return nn.Dense(WIDTH)(x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x)))


class New(nnx.Module):
    def __init__(self, rngs, scale=1.0):
        self.conv = nnx.Conv(WIDTH, WIDTH, (3, 3), rngs=rngs)
        self.batch, self.norm = nnx.BatchNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.out, self.head = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2))
        self.scale = scale

    def __call__(self, x):
        x = nnx.relu(self.batch(self.conv(x))).reshape(len(x), -1, WIDTH)
        q, k, v = jnp.split(self.qkv(self.norm(x)).reshape(*x.shape[:2], 12, -1), 3, axis=2)
        mixed = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
        return self.head(x + self.scale * self.out(mixed))


def old_model():
    """The view, and Linen's own output."""
    variables = Old().init(KEY, IMAGE)
    noisy = randomised(variables)
    variables = jax.tree.map(lambda a, b: a if a.ndim > 1 else b, variables, noisy)
    return bridge.view(Old(), variables), exactly(Old().apply, variables, IMAGE)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_view_moves_nothing_to_the_host(name):
    example = SPECIMENS[name].plain()
    model = example.model()
    with jax.transfer_guard_device_to_host("disallow_explicit"):
        again = bridge.set_arrays(model, bridge.get_arrays(model))
        hosted = bridge.view(bridge.wrap(again, "nnx"))
        y = jax.jit(lambda m, x: m(x))(hosted, example.x)
        gradients = bridge.grad(lambda m: (m(example.x) ** 2).sum())(again)
    assert devices_of([hosted, y, gradients]) == {DEVICE}
    close(y, example.run(example.weights, example.x, False)[0], 1e-2)


@pytest.mark.parametrize("target_on", [DEVICE, HOST], ids=["to device", "to host"])
@pytest.mark.parametrize("source_on", [DEVICE, HOST], ids=["device", "host"])
def test_a_port_is_verified_and_placed_as_its_target(source_on, target_on):
    old, expected = old_model()
    target = bridge.device_put(bridge.view(New(nnx.Rngs(0))), target_on)
    ported = bridge.port(bridge.device_put(old, source_on), target, IMAGE, strict=True)
    assert devices_of(ported.model) == {target_on}
    close(exactly(ported.model.eval().unwrap(), IMAGE), expected, 1e-4)


def test_a_difference_no_larger_than_the_devices_rounding_is_refused():
    with refuses("1.001"):
        bridge.port(old_model()[0], New(nnx.Rngs(0), scale=1.001), IMAGE, strict=True)


def test_an_optimizers_state_stays_on_the_device():
    old, _ = old_model()
    ported = bridge.port(old, New(nnx.Rngs(0)), IMAGE)
    weights = bridge.get_arrays(old, "params")
    state = optax.trace(0.9).init(weights)._replace(trace=weights)
    moved = ported.plan.apply_optimizer(state)
    assert devices_of(moved) == {DEVICE}
    close(moved.trace["qkv.kernel"], ported.model.unwrap().qkv.kernel[...], 0)


@pytest.mark.parametrize("suffix", ["safetensors", "orbax", "msgpack", "npz"])
def test_a_checkpoint_loads_where_its_target_is(suffix, tmp_path):
    tree = {"w": normal(0, 8, 8), "half": normal(1, 4, 4).astype("bfloat16")}
    bridge.save(tmp_path / f"a.{suffix}", tree)
    for device in (HOST, DEVICE):
        target = bridge.device_put(jax.tree.map(jnp.zeros_like, tree), device)
        loaded = bridge.load(tmp_path / f"a.{suffix}", into=target)
        assert devices_of(loaded) == {device}
        close(loaded, tree, 0)


def test_a_translation_is_verified():
    pytest.importorskip("libcst")
    old, expected = old_model()
    new = bridge.translate(old, IMAGE).model
    assert devices_of(new) == {DEVICE}
    close(exactly(new.eval(), IMAGE), expected, 1e-4)
