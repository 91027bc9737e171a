"""Wrappers under their hosts' own tools. Training in every direction is in test_conformance.py."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import KEY, close, normal, randomised, refuses

import bridge
from bridge.testing._built_in import SPECIMENS

X = normal(0, 8, 4)
ONES = jnp.ones((8, 16))
GUESTS = ["nnx", "linen", "haiku", "equinox"]


def own(example, x=X, train=False, times=1):
    for _ in range(times):
        x = example.run(example.weights, x, train)[0]
    return x


def dropouts():
    haiku = hk.transform(lambda x: hk.dropout(hk.next_rng_key(), 0.5, x))
    natives = [
        (nnx.Dropout(0.5, rngs=nnx.Rngs(0)),),
        (nn.Dropout(0.5), {}),
        (haiku, {}),
        (eqx.nn.Dropout(0.5),),
    ]
    return [bridge.view(*native).train() for native in natives]


def all_differ(masks):
    assert len({np.asarray(mask).tobytes() for mask in masks}) == len(masks) > 1


@pytest.mark.parametrize("guest", GUESTS)
def test_nnx_tools(guest, capsys):
    example = SPECIMENS[guest].stateful()
    host = nnx.Sequential(bridge.wrap(example.model(), "nnx", rngs=nnx.Rngs(0)), jnp.negative)
    host.eval()
    close(nnx.remat(lambda m: m(X))(nnx.merge(*nnx.split(host))), -own(example))
    close(bridge.view(host)(X), -own(example))
    host.train()
    optimizer = nnx.Optimizer(host, optax.sgd(0.1), wrt=nnx.Param)
    loss, grads = nnx.value_and_grad(lambda m: (m(X) ** 2).mean())(host)
    close(loss, (own(example, train=True) ** 2).mean())
    optimizer.update(host, grads)
    assert (host(X) ** 2).mean() < loss
    assert jax.tree.leaves(nnx.state(host, nnx.BatchStat))
    assert jax.tree.leaves(nnx.eval_shape(lambda: bridge.wrap(example.model(), "nnx")))
    nnx.display(host)
    assert "BatchStat" in capsys.readouterr().out
    stack = nnx.vmap(lambda: bridge.wrap(example.model().eval(), "nnx"), in_axes=(), axis_size=2)()
    close(
        nnx.scan(lambda x, m: m(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(X, stack),
        own(example, times=2),
    )


class Block(nn.Module):
    make: object

    @nn.compact
    def __call__(self, x, _):
        y = bridge.wrap(self.make(), "linen", name="guest")(x)
        return y, y


def scanned(make, block=Block):
    axes = {"params": 0, "batch_stats": 0}
    split = {"params": True, "dropout": True}
    return nn.scan(
        block,
        variable_axes=axes,
        split_rngs=split,
        length=2,
        metadata_params={nn.PARTITION_NAME: "layers"},
    )(make)


@pytest.mark.parametrize("guest", GUESTS)
def test_linen_tools(guest):
    example = SPECIMENS[guest].stateful()
    module = bridge.wrap(example.model().eval(), "linen")
    variables = module.init(KEY, X)
    close(bridge.view(module, variables).unwrap(), example.weights, 0)
    state = TrainState.create(apply_fn=module.apply, params=variables["params"], tx=optax.sgd(0.1))
    close(jax.jit(lambda s: s.apply_fn({**variables, "params": s.params}, X))(state), own(example))
    assert "batch_stats" in module.tabulate(KEY, X, console_kwargs={"width": 200})
    stack = scanned(example.model().eval, nn.remat(Block))
    close(stack.apply(stack.init(KEY, X, None), X, None)[0], own(example, times=2))
    mapped = nn.vmap(
        Block, variable_axes={"params": 0, "batch_stats": 0}, split_rngs={"params": True}
    )(example.model().eval)
    close(mapped.apply(mapped.init(KEY, X[None], None), X[None], None)[0][0], own(example))
    with refuses("immutable.*mutable="):
        module.clone(mode="train").apply(variables, X)
    for incomplete in ({}, {"params": variables["params"]}):
        with refuses("never falls back"):
            module.apply(incomplete, X, mutable=True, rngs={"params": KEY})


@pytest.mark.parametrize("guest", GUESTS)
def test_haiku_tools(guest):
    example = SPECIMENS[guest].stateful()

    def forward(x):
        first, second = (bridge.wrap(example.model().eval(), "haiku") for _ in range(2))
        x = hk.scan(lambda x, _: (first(x), None), hk.remat(first)(x), None, length=2)[0]
        return hk.vmap(second, split_rng=False)(x[None])[0]

    net = hk.transform_with_state(forward)
    params, state = net.init(KEY, X)
    assert list(params) == ["wrapped", "wrapped_1"]
    assert set(params["wrapped"]) == set(bridge.get_arrays(example.model(), "params"))
    close(net.apply(params, state, KEY, X)[0], own(example, times=4))
    for incomplete in ((params, {}), ({}, state)):
        with refuses("Cannot read the wrapped"):
            net.apply(*incomplete, KEY, X)
    with refuses("inside the function"):
        forward(X)


@pytest.mark.parametrize("guest", GUESTS)
def test_equinox_tools(guest, tmp_path):
    example = SPECIMENS[guest].stateful()

    class Host(eqx.Module):
        guest: eqx.Module
        norm: eqx.nn.BatchNorm

        def __init__(self):
            self.guest, _ = bridge.wrap(example.model(), "equinox")
            self.norm = eqx.nn.BatchNorm(4, "batch", mode="batch")

        def __call__(self, x, state):
            y, state = self.guest(x, state)
            return y, jax.vmap(self.norm, (0, None), (0, None), "batch")(y, state)[1]

    host, state = eqx.nn.make_with_state(Host)()
    y, state = eqx.filter_jit(eqx.nn.inference_mode(host, False))(X, state)
    expected, weights = example.run(example.weights, X, True)
    close((y, bridge.view(host.guest, state).unwrap()), (expected, weights))
    assert set(bridge.view(host, state).paths()) >= {f"guest.{p}" for p in example.model()}
    eqx.tree_serialise_leaves(tmp_path / "m.eqx", (host, state))
    host, state = eqx.tree_deserialise_leaves(tmp_path / "m.eqx", eqx.nn.make_with_state(Host)())
    y, _ = eqx.filter_vmap(
        eqx.nn.inference_mode(host.guest), in_axes=(0, None), out_axes=(0, None)
    )(X[None], state)
    close(y[0], example.run(weights, X, False)[0])


def test_linen_dense_as_an_equinox_field():
    dense = nn.Dense(4)
    variables = randomised(dense.init(KEY, X))

    class Host(eqx.Module):
        layer: eqx.Module

    host = Host(bridge.wrap(bridge.view(dense, variables), "equinox"))
    grads = eqx.filter_jit(eqx.filter_grad(lambda h: (h.layer(X) ** 2).sum()))(host)
    close(grads, jax.grad(lambda v: (dense.apply(v, X) ** 2).sum())(variables))
    close(
        eqx.tree_at(lambda h: h.layer.kernel, host, jnp.eye(4)).layer(X),
        X + variables["params"]["bias"],
    )
    with refuses("'bias' has shape"):
        eqx.tree_at(lambda h: h.layer.bias, host, jnp.ones(1)).layer(X)


@pytest.mark.parametrize("index", range(4))
def test_masks_differ_by_call_and_by_layer(index):
    model = dropouts()[index]
    module = bridge.wrap(model, "nnx", rngs=nnx.Rngs(0))
    all_differ([module(ONES), module(ONES), module(ONES, rngs=nnx.Rngs(1))])
    stack = nnx.vmap(lambda key: bridge.wrap(model, "nnx", rngs=nnx.Rngs(key)))(
        jax.random.split(KEY)
    )
    all_differ(nnx.scan(lambda m: m(ONES), in_axes=0, out_axes=0)(stack))
    _, ys = scanned(lambda: model).apply({}, ONES, None, rngs={"dropout": KEY})
    all_differ(ys == 0)
    with refuses("rngs="):
        bridge.wrap(model, "linen").apply({}, ONES)

    def forward():
        wrapper = bridge.wrap(model, "haiku")
        return hk.scan(lambda c, _: (c, wrapper(ONES)), 0, None, length=2)[1]

    all_differ(hk.transform(forward).apply({}, KEY))
    with refuses("key="):
        bridge.wrap(model, "equinox")(ONES)


def test_other_methods_and_ties():
    class Autoencoder(nnx.Module):
        def __init__(self):
            self.into = self.back = nnx.Param(normal(0, 4, 4))

        def encode(self, x):
            return x @ self.into[...]

        def decode(self, z):
            return z @ self.back[...].T

    def both(wrapper):
        return wrapper.decode(wrapper.encode(X))

    guest = Autoencoder()
    linen, haiku = (
        bridge.wrap(guest, "linen"),
        hk.transform(lambda: both(bridge.wrap(guest, "haiku"))),
    )
    variables, params = linen.init(KEY, X, method="encode"), haiku.init(KEY)
    hosts = [bridge.wrap(guest, name) for name in ("nnx", "equinox")]
    close(
        [linen.apply(variables, method=both), haiku.apply(params, None), *map(both, hosts)],
        [both(guest)] * 4,
    )
    assert [len(jax.tree.leaves(tree)) for tree in (variables, params, *hosts)] == [1] * 4
    back = bridge.view(hosts[1]).unwrap()
    assert back.into is back.back


def test_sharding_names_survive():
    seen = []

    class Named(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.with_partitioning(nn.initializers.normal(1), ("in", "out"))
            box = self.param("w", init, (4, 4), unbox=False)
            seen.append((box.names, box.value.ndim))
            return x @ box.value

    model = bridge.view(Named(), Named().init(KEY, X))
    variables = scanned(lambda: model).init(KEY, X, None)
    assert variables["params"]["guest"]["w"].value.shape == (2, 4, 4)
    assert tuple(nn.get_partition_spec(variables)["params"]["guest"]["w"]) == (
        "layers",
        "in",
        "out",
    )
    assert set(seen) == {(("in", "out"), 2)}
    specs = nnx.get_partition_spec(nnx.state(bridge.wrap(model, "nnx")))
    assert [tuple(s) for s in jax.tree.leaves(specs)] == [("in", "out")]


def test_wrappers_nest():
    example = SPECIMENS["haiku"].stateful()
    middle = nnx.Sequential(bridge.wrap(example.model(), "nnx"), jnp.negative)
    module, state = bridge.wrap(middle, "equinox")
    y, state = eqx.filter_jit(eqx.nn.inference_mode(module, False))(X, state)
    inner = bridge.view(bridge.view(module, state).unwrap().layers[0])
    close((-y, inner.unwrap()), example.run(example.weights, X, True))


def test_one_name_in_two_collections_and_sown_values():
    class Clash(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.put_variable("tally", "w", self.get_variable("tally", "w", 0.0) + x.sum())
            self.sow("losses", "size", x.sum())
            return x * self.get_variable("params", "w")

    model = bridge.view(Clash(), {"params": {"w": normal(1, 4)}, "tally": {"w": jnp.float32(0)}})
    module = bridge.wrap(model, "nnx")
    close([module(X), module(X), module(X)], [X * normal(1, 4)] * 3)
    close(bridge.view(module).unwrap(), [X.sum(), normal(1, 4), 3 * X.sum()])
