import asyncio
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY, close, normal, refuses

import bridge
from bridge import context as ctx
from bridge.testing._built_in import SPECIMENS

X = normal(0, 8, 4)


def count():
    ctx.set_state("calls", ctx.get_state("calls", init=0) + 1)


def scaled(x):
    with ctx.scope("a"), ctx.scope("b"):
        z = ctx.get_parameter("z", (4,), init=ctx.wrap_random(jax.random.normal))
    count()
    return x * z + ctx.get_parameter("x", init=2.0)


def test_names_results_and_transforms():
    net = ctx.transform_with_state(scaled)
    first = net.init(KEY, X)
    assert list(first.params.keys()) == ["a.b.z", ".x"]
    assert first.params["x"] == 2 and first.states["calls"] == 1
    first.params.push_scope("a")
    first.params.push_scope("b")
    assert "z" in first.params and "y" not in first.params
    close(first.fn_val, X * first.params["z"] + 2)
    result = jax.jit(net.apply)(first.params.to_dict(), first.states, None, X)
    assert result.states["calls"] == 2 and first.states["calls"] == 1
    close(jax.vmap(lambda x: net.apply(*first[1:], None, x).fn_val)(X), first.fn_val)
    grads = jax.grad(lambda p: net.apply(p, first.states, None, X).fn_val.sum())(first.params)
    close(grads["a.b.z"], X.sum(0))
    assert bridge.view(net, *first[1:]).paths() == ["x", "a.b.z", "calls"]


def test_bad_input():
    net = ctx.transform_with_state(scaled)
    _, params, states = net.init(KEY, X)
    with refuses("no parameter 'a.b.z'"):
        net.apply({".x": 2.0}, states, KEY, X)
    with refuses("'a.b.z' has shape"):
        net.apply({**params, "a.b.z": jnp.ones(1)}, states, KEY, X)
    with refuses("^No context available."):
        count()
    for function, message in [
        (lambda: [ctx.get_parameter("w", (n,), init=jnp.zeros) for n in (1, 2)], "'.w' has shape"),
        (lambda: (count(), ctx.set_state("calls", [1])), "'.calls' has the structure"),
        (lambda: ctx.set_state("other", 1), "no state '.other'"),
        (
            lambda: jax.lax.scan(lambda c, _: (count(), None), None, length=2),
            "'.calls' is set inside",
        ),
        (lambda: jax.lax.cond(True, count, lambda: None), "'.calls' is set inside"),
        (lambda: jax.vmap(lambda _: count())(X), "'.calls' is set inside"),
    ]:
        with refuses(message):
            ctx.transform_with_state(function).init(KEY)


def test_scopes_close_after_an_exception_and_decorate():
    @ctx.scope("inner")
    def fails():
        ctx.get_parameter("w", init=1.0)
        raise RuntimeError

    def function():
        for _ in range(2):
            with pytest.raises(RuntimeError):
                fails()
        ctx.get_parameter("v", init=1.0)

    assert list(ctx.transform(function).init(None).params) == ["inner.w", ".v"]


def test_threads_and_tasks_have_their_own_scopes():
    import threading

    barrier = threading.Barrier(3)

    def in_thread(name):
        with ctx.scope(name):
            barrier.wait(10)
            ctx.get_parameter("w", init=1.0)

    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda name: list(ctx.transform(in_thread).init(None, name).params), "abc")
    assert list(found) == [["a.w"], ["b.w"], ["c.w"]]

    async def task(name):
        with ctx.scope(name):
            await asyncio.sleep(0)
            ctx.get_parameter("w", init=1.0)

    async def both():
        await asyncio.gather(task("a"), task("b"))

    assert list(ctx.transform(lambda: asyncio.run(both())).init(None).params) == ["a.w", "b.w"]


def test_scan_carries_state_and_keys():
    def function():
        return ctx.scan(
            lambda x, _: (scaled(x), jax.random.normal(ctx.next_rng_key())), X, length=3
        )

    net = ctx.transform_with_state(function)
    _, params, states = jax.jit(net.init)(KEY)
    (y, noise), after = jax.jit(net.apply)(params, states, KEY)
    z = params["a.b.z"]
    close(y, ((X * z + 2) * z + 2) * z + 2)
    assert (states["calls"], after["calls"], len(np.unique(noise))) == (3, 6, 3)


@pytest.mark.parametrize("name", ["nnx", "linen", "haiku", "equinox"])
@pytest.mark.parametrize("as_view", [True, False])
def test_adopted_statistics_are_state(name, as_view):
    example = SPECIMENS[name].stateful()

    def function(x):
        if as_view:
            return ctx.convert_external_params(example.model(), "net").train().apply(x)[0]
        weights = ctx.convert_external_params(example.weights, "net")
        if name == "nnx":
            return weights(x)
        y, weights = example.run(weights, x, True)
        ctx.set_external_state(weights, "net")
        return y

    net = ctx.transform_with_state(function)
    _, params, states = net.init(KEY, X)
    assert set(params) == {f"net.{p}" for p in bridge.get_arrays(example.model(), "params")}
    y, states = jax.jit(net.apply)(params, states, None, X)
    expected, weights = example.run(example.run(example.weights, X, True)[1], X, True)
    stored = {path.removeprefix("net."): value for path, value in states.items()}
    close((y, bridge.set_arrays(example.model(), stored).unwrap()), (expected, weights))


def test_state_from_inside_every_framework():
    def body(self, x):
        count()
        return x

    class Haiku(hk.Module):
        __call__ = body

    def function(x):
        bridge.view(type("A", (nnx.Module,), {"__call__": body})())(x)
        bridge.view(type("B", (eqx.Module,), {"__call__": body})(), batched=True)(x)
        bridge.view(type("C", (nn.Module,), {"__call__": body})(), {})(x)
        bridge.view(hk.transform(lambda x: Haiku()(x)), {})(x)

    assert jax.jit(ctx.transform_with_state(function).init)(KEY, X).states["calls"] == 4
