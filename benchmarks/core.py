"""The cost of the view, of scoped functions and of wrappers, beside their peers."""

import itertools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from measure import flops, ratio, show

import bridge
from bridge import context

jax.config.update("jax_cpu_enable_async_dispatch", False)
X, KEY = jnp.ones((2, 4)), jax.random.key(0)


class Stack(nnx.Module):
    def __init__(self, layers, rngs):
        self.layers = nnx.List(
            [nnx.Linear(4, 4, kernel_init=nnx.initializers.ones, rngs=rngs) for _ in range(layers)]
        )

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x


def view_costs(leaves):
    module = Stack(leaves // 2, nnx.Rngs(0))
    model = bridge.view(module)
    bare, step = tuple(jax.tree.leaves(model)), lambda tree: jax.tree.map(jnp.negative, tree)
    jitted, native = jax.jit(step), nnx.jit(lambda m: nnx.update(m, step(nnx.state(m))))
    show(
        f"{leaves} leaves: jitted step / bare tuple",
        ratio(lambda: jitted(model), lambda: jitted(bare), 41, 5),
        "at most 1.10",
    )
    show("  nnx.jit / bare tuple", ratio(lambda: native(module), lambda: jitted(bare), 5))
    other = jitted(model)  # Other arrays, so that every one is checked.

    def get_and_set():
        return bridge.set_arrays(other, bridge.get_arrays(model))

    show(
        "  nnx.state and update / get_arrays and set_arrays",
        ratio(lambda: nnx.update(module, nnx.state(module)), get_and_set),
        "at least 20",
    )
    show(
        "  view and unwrap / nnx.split and merge",
        ratio(lambda: bridge.view(module).unwrap(), lambda: nnx.merge(*nnx.split(module))),
        "at most 1.5",
    )


def scaling():
    def work(module):
        model = bridge.view(module)
        return bridge.set_arrays(model, bridge.get_arrays(model)).unwrap()

    small, large = Stack(1000, nnx.Rngs(0)), Stack(10_000, nnx.Rngs(0))
    show(
        "view, get, set, unwrap: 20,000 leaves / 2,000",
        ratio(lambda: work(large), lambda: work(small), 5),
        "about 10",
    )


def gradient_work():
    module = Stack(10, nnx.Rngs(0))
    ours, theirs = (jax.jit(grad(lambda m: m(X).sum())) for grad in (bridge.grad, nnx.grad))
    show("gradient FLOPs / nnx.grad", flops(ours, bridge.view(module)) / flops(theirs, module), "1")


def tracing(function, *args):
    return lambda: jax.make_jaxpr(lambda *a: function(*a))(*args)


def context_costs():
    def net(library, scope):
        def forward(x):
            for i in range(50):
                with scope(f"layer_{i}"):
                    x = jnp.tanh(x @ library.get_parameter("w", (4, 4), "float32", init=jnp.ones))
            return x

        return library.transform(forward)

    ours, theirs = net(context, context.scope), net(hk, hk.name_scope)
    calls = (
        (ours.apply, ours.init(KEY, X).params, None, X),
        (theirs.apply, theirs.init(KEY, X), None, X),
    )
    show("context: tracing / Haiku", ratio(*(tracing(*call) for call in calls)), "at most 1.2")
    show("  FLOPs / Haiku", np.divide(*(flops(jax.jit(f), *args) for f, *args in calls)), "1")


def in_host(model, host):
    """A pure function of the host's weights, and those weights."""
    if host == "haiku":
        net = hk.transform(lambda x: bridge.wrap(model, host)(x))
        return lambda params, x: net.apply(params, None, x), net.init(KEY, X)
    wrapper = bridge.wrap(model, host)
    return (
        (wrapper.apply, wrapper.init(KEY, X)) if host == "linen" else (lambda m, x: m(x), wrapper)
    )


def wrapping_costs():
    module, linen = (
        Stack(50, nnx.Rngs(0)),
        nn.Sequential([f for _ in range(50) for f in (nn.Dense(4), jnp.tanh)]),
    )
    haiku, variables = (
        hk.transform(lambda x: hk.nets.MLP([4] * 50, activation=jnp.tanh)(x)),
        linen.init(KEY, X),
    )
    mlp, params = eqx.nn.MLP(4, 4, 4, 49, jnp.tanh, key=KEY), haiku.init(KEY, X)
    arrays, rest = eqx.partition(mlp, eqx.is_array)
    guests = {
        "nnx": (bridge.view(module), lambda m, x: m(x), module),
        "linen": (bridge.view(linen, variables), linen.apply, variables),
        "haiku": (bridge.view(haiku, params), lambda p, x: haiku.apply(p, None, x), params),
        "equinox": (
            bridge.view(mlp, batched=True),
            lambda a, x: jax.vmap(eqx.combine(a, rest))(x),
            arrays,
        ),
    }
    for guest, host in itertools.permutations(guests, 2):
        (model, *own), hosted = guests[guest], in_host(guests[guest][0], host)
        work = flops(jax.jit(hosted[0]), hosted[1], X) / flops(jax.jit(own[0]), own[1], X)
        show(
            f"tracing {guest} in {host} / {model.backend} alone",
            ratio(tracing(*hosted, X), tracing(*own, X), 9),
            f"at most 1.3; FLOPs {work:.2f}",
        )
    peer = nnx.bridge.to_linen(Stack, 50)
    show(
        "tracing nnx.bridge.ToLinen / nnx alone",
        ratio(
            tracing(lambda v, x: peer.apply(v, x, rngs=KEY), peer.init(KEY, X), X),
            tracing(*guests["nnx"][1:], X),
            5,
        ),
    )


if __name__ == "__main__":
    for count in (200, 2000):
        view_costs(count)
    scaling()
    gradient_work()
    context_costs()
    wrapping_costs()
