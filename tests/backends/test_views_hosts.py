"""Guests that make state on their first call, and guests under a host's `scan`."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import KEY, close, normal, randomised, refuses

import bridge

X = normal(0, 2, 3, 4)
STEPS = [X, X[:, :1], X[:, 1:2], X[:, 2:]]  # The first call only makes the cache.


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.MultiHeadDotProductAttention(2, decode=True, name="attention")(x)


@pytest.fixture(scope="module")
def decoding():
    """A model without its cache, and Linen's own outputs and last variables."""
    params = {"params": randomised(Decoder().init(KEY, X)["params"])}
    variables, outputs = params, []
    for x in STEPS:
        y, cache = Decoder().apply(variables, x, mutable="cache")
        variables = params | cache
        outputs.append(y)
    return bridge.view(Decoder(), params), outputs, variables


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("mode", [lambda m: m, lambda m: m.eval()], ids=["as given", "eval"])
def test_a_cache_made_under_nnx(decoding, transform, mode):
    model, outputs, variables = decoding
    host = nnx.Sequential(bridge.wrap(mode(model), "nnx"))
    kernel, step = host.layers[0].attention.query.kernel, transform(lambda m, x: m(x))
    close([step(host, x) for x in STEPS], outputs)
    assert host.layers[0].attention.query.kernel is kernel
    close(nnx.state(host, nnx.Cache), variables["cache"])
    close(bridge.view(host.layers[0]).unwrap(), variables)


def test_a_cache_made_under_linen(decoding):
    model, outputs, expected = decoding
    wrapper = bridge.wrap(model, "linen")
    variables = wrapper.init(KEY, X)
    without = {"params": variables["params"]}
    close(wrapper.apply(without, X, mutable="cache"), (outputs[0], variables["cache"]))
    for x, output in zip(STEPS[1:], outputs[1:], strict=True):
        y, cache = bridge.wrap(model, "linen").apply(variables, x, mutable="cache")
        variables = variables | cache
        close(y, output)
    close(bridge.view(wrapper, variables).unwrap(), expected)
    with refuses("mutable=.*cache"):
        wrapper.apply(without, X)


def test_a_cache_made_under_haiku(decoding):
    model, outputs, expected = decoding
    net = hk.transform_with_state(lambda x: bridge.wrap(model, "haiku")(x))
    params, state = net.init(KEY, X)
    for x, output in zip(STEPS, outputs, strict=True):
        y, state = jax.jit(net.apply)(params, state, None, x)
        close(y, output)
    close(state, expected["cache"])


def test_equinox_says_how_to_make_the_cache_first(decoding):
    model, outputs, _ = decoding
    with refuses("cached_key.*before wrapping"):
        bridge.wrap(model, "equinox")(X)
    module, state = bridge.wrap(model.apply(X)[1], "equinox")
    close(module(STEPS[1], state)[0], outputs[1])


def test_other_guests_make_state_under_nnx():
    class Lazy(nnx.Module):
        def __call__(self, x):
            if not hasattr(self, "total"):
                self.total = nnx.Cache(jnp.zeros_like(x))
            self.total[...] += x
            return self.total[...]

    def running(x):
        hk.set_state("total", hk.get_state("total", x.shape, init=jnp.zeros) + x)
        return hk.get_state("total")

    for model in (bridge.view(Lazy()), bridge.view(hk.transform_with_state(running), {}, {})):
        host = bridge.wrap(model, "nnx")
        close([host(X), host(X), host(X)], [X, 2 * X, 3 * X])
        linen = bridge.wrap(model, "linen")
        with refuses("total.*before wrapping"):
            linen.init(KEY, X)


def test_layers_under_scan_start_alike_until_given_fresh_weights():
    def make(key):
        return bridge.wrap(eqx.nn.Linear(4, 4, key=key), "linen")

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return make(KEY).copy(name="guest")(x), None

    x, keys = X[0, 0], jax.random.split(KEY, 3)
    stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    weight = stack.init(KEY, x, None)["params"]["guest"]["weight"]
    close(weight, jnp.stack([eqx.nn.Linear(4, 4, key=KEY).weight] * 3))
    fresh = jax.vmap(lambda key: make(key).init(key, x)["params"])(keys)
    y, _ = stack.apply({"params": {"guest": fresh}}, x, None)
    for key in keys:
        x = eqx.nn.Linear(4, 4, key=key)(x)
    close(y, x)


def test_fresh_layers_under_nnx_and_equal_ones_under_haiku():
    keys = jax.random.split(KEY, 3)
    layers = [eqx.nn.Linear(4, 4, key=key) for key in keys]
    stack = nnx.vmap(lambda key: bridge.wrap(eqx.nn.Linear(4, 4, key=key), "nnx"))(keys)
    close(stack.weight[...], jnp.stack([layer.weight for layer in layers]))

    def stacked(x):
        return hk.layer_stack(3)(lambda x: bridge.wrap(layers[0], "haiku")(x))(x)

    (params,) = hk.transform(stacked).init(KEY, X[0, 0]).values()
    close(params["weight"], jnp.stack([layers[0].weight] * 3))
