"""What is particular to each framework. What they share is in test_conformance.py."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY, close, normal, randomised, refuses

import bridge

X = normal(0, 3, 4)


def in_every_framework(**leaves):
    class Nnx(nnx.Module):
        def __init__(self):
            for name, leaf in leaves.items():
                setattr(self, name, nnx.Param(leaf))

    fields = {"__annotations__": dict.fromkeys(leaves, jax.Array)}
    return [
        Nnx(),
        type("Eqx", (eqx.Module,), fields)(**leaves),
        {"params": leaves},
        bridge.view({"~": leaves}, backend="haiku"),
        [leaves],
    ]


def total(model):
    arrays = bridge.get_arrays(model, where=lambda _, p: jnp.issubdtype(p.dtype, jnp.inexact))
    return sum((jnp.abs(a.astype("complex64")) ** 2).sum() for a in arrays.values())


def test_gradients_are_for_inexact_arrays_only():
    small = jnp.ones(2, "float8_e5m2")
    for model in in_every_framework(
        f=normal(0, 2), g=small, i=jnp.arange(2), b=jnp.ones(2, bool), k=KEY
    ):
        assert sorted(path[-1] for path in bridge.grad(total)(model)) == ["f", "g"]


def test_complex_gradient_is_jax_convention():
    for model in in_every_framework(w=jnp.array(1 + 2j)):
        close(bridge.grad(total)(model), jnp.array(2 - 4j, "complex64"))


def test_a_jitted_step_is_traced_once():
    traces = []

    @jax.jit
    def step(model):
        traces.append(1)
        return model.apply(X)[1]

    def build():
        return bridge.view(nnx.Sequential(*[nnx.Linear(4, 4, rngs=rngs) for _ in range(100)]))

    rngs = nnx.Rngs(0)
    model = build()
    for _ in range(100):
        model = step(model.train())
    step(build().train())
    assert len(traces) == 1


def test_abstract_models_view_but_do_not_run():
    for native in (
        nnx.eval_shape(lambda: nnx.Linear(4, 2, rngs=nnx.Rngs(0))),
        eqx.filter_eval_shape(eqx.nn.Linear, 4, 2, key=KEY),
    ):
        model = bridge.view(native).eval()
        with refuses("only a shape"):
            model(X[0])
        filled = bridge.set_arrays(model, {p: np.ones(model[p].shape) for p in model})
        close(filled(X[0]), jnp.full(2, X[0].sum() + 1))


class Count(nnx.Variable):
    pass


class Rich(nnx.Module):
    def __init__(self):
        self.first = self.second = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.calls = Count(0, note="mine")
        self.table = jnp.ones(2)

    def __call__(self, x):
        self.calls.value += 1
        self.sow(nnx.Intermediate, "seen", x)
        return self.second(self.first(x))

    def cheat(self, x):
        self.first.bias[...] += 1


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
@pytest.mark.filterwarnings("ignore:'.value' .* deprecated")  # Much user code still has it.
def test_nnx_types_ties_and_sown_values():
    module = Rich()
    model = bridge.view(module)
    assert model.collections == ("params", "count", "state")
    assert model["calls"].metadata == {"note": "mine"}
    assert model["second.kernel"].value is model["first.kernel"].value
    _, after = model.apply(X)
    assert jax.tree.structure(after) == jax.tree.structure(model)
    back = after.unwrap()
    assert back.first is back.second and type(back.calls) is Count and back.calls.note == "mine"
    assert (after["calls"].value, bridge.get_arrays(module)["calls"]) == (1, 0)
    sowing = bridge.view(module, mutable=["intermediates", "count"])
    close(bridge.get_arrays(sowing.apply(X)[1].apply(2 * X)[1], "intermediates"), 2 * X)
    with refuses("calls, which it may not"):
        bridge.view(module, mutable="cache").apply(X)
    for run in (lambda m: m.apply(X), jax.jit(lambda m: m.apply(X))):
        with refuses("first.bias.*never creates or changes"):
            run(model.method("cheat"))


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_grad_writes_state_into_a_native_nnx_module():
    for wrap in (lambda m: m, lambda m: {"other": normal(0, 2), "net": m}):
        ours, theirs = (nnx.BatchNorm(4, rngs=nnx.Rngs(0)) for _ in range(2))
        found = bridge.grad(lambda t: ((t["net"] if isinstance(t, dict) else t)(X) ** 3).sum())(
            wrap(ours)
        )
        expected = nnx.grad(lambda m: (m(X) ** 3).sum())(theirs)
        close([g for path, g in found.items() if path != "other"], expected)
        close(ours, theirs)


class Scanned(nnx.Module):
    def __init__(self):
        @nnx.split_rngs(splits=3)
        @nnx.vmap
        def make(rngs):
            return nnx.Sequential(
                nnx.Linear(4, 4, rngs=rngs),
                nnx.BatchNorm(4, rngs=rngs),
                nnx.Dropout(0.5, rngs=rngs),
            )

        self.layers = make(nnx.Rngs(0))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: (x + layer(x), layer(x)), in_axes=(nnx.Carry, 0))(
            x, self.layers
        )[1]


def test_nnx_scanned_layers_are_not_mistaken_for_writes():
    module = randomised(Scanned())
    model = bridge.view(module)
    module.eval()
    close(model.eval()(X), module(X))
    close(jax.jit(lambda m: m(X))(model.eval()), module(X))
    y, after = jax.jit(lambda m: m.apply(X, key=KEY))(model.train())
    assert not np.array_equal(y[0] == 0, y[1] == 0)
    close(bridge.get_arrays(after, "rngs"), bridge.get_arrays(model, "rngs"))
    module.train()
    y, after = model.train().apply(X)
    close((y, after.unwrap()), (module(X), module))


def test_nnx_streams_by_name():
    class Noisy(nnx.Module):
        def __call__(self, x, *, rngs):
            return x + jax.random.normal(rngs.noise(), x.shape)

    close(bridge.view(Noisy())(X, key={"noise": KEY}), Noisy()(X, rngs=nnx.Rngs(noise=KEY)))
    with refuses("key="):
        bridge.view(Noisy())(X)
    with refuses("dropout"):
        bridge.view(nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=0)))(X, key={"noise": KEY})


def test_decoding_caches():
    tokens = normal(1, 1, 3, 4)
    attention = nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(0))
    attention.init_cache(tokens.shape)
    linen = nn.MultiHeadDotProductAttention(2, decode=True)
    variables = linen.init(KEY, tokens)
    models = [bridge.view(attention), bridge.view(linen, variables)]
    steps = tokens.transpose(1, 0, 2)[:, :, None]
    found = [jax.lax.scan(lambda m, x: m.apply(x)[::-1], model, steps)[1][-1] for model in models]
    for x in steps:
        y, cache = linen.apply(variables, x, mutable="cache")
        variables, expected = {**variables, **cache}, [attention(x), y]
    close(found, expected)


class Coder(nn.Module):
    deterministic: bool = True

    def setup(self):
        self.enc = nn.Dense(
            4, kernel_init=nn.with_partitioning(nn.initializers.normal(1), ("in", "out"))
        )
        self.drop = nn.Dropout(0.5)

    def __call__(self, x):
        self.sow("losses", "norm", x.sum())
        return self.drop(self.enc(x), self.deterministic)

    def noise(self, x):
        return [jax.random.normal(self.make_rng(name), x.shape) for name in ("a", "b", "dropout")]


def test_linen_boxes_fields_streams_and_sown_values():
    variables = Coder().init(KEY, X)
    model = bridge.view(Coder(), variables)
    assert model["enc.kernel"].metadata["sharding_names"] == ("in", "out")
    assert model.unwrap()["params"]["enc"]["kernel"].names == ("in", "out")
    y, after = model.train().apply(2 * X, key=KEY)
    close(y, Coder(False).apply(variables, 2 * X, rngs={"dropout": KEY}))
    close(bridge.get_arrays(after, "losses"), 2 * X.sum())
    assert len({float(n[0, 0]) for n in model.method("noise")(X, key=KEY)}) == 3
    with refuses("holds no weights.*init", TypeError):
        bridge.view(Coder())
    with refuses("lack"):
        bridge.view(Coder(), {"params": {}}).apply(X)
    with refuses("no method 'decode'", AttributeError):
        model.method("decode")(X)


def test_linen_flag_that_is_both_field_and_argument():
    for layer in (nn.Dropout(0.5), nn.Dropout(0.5, deterministic=False)):
        close(bridge.view(layer, {}).eval()(X), X)
        assert (bridge.view(layer, {}).train()(X, key=KEY) == 0).any()


def test_mode_flags_yield_to_the_caller():
    model = bridge.view(
        lambda t, x, train=None, phase=None: (train, phase), [X], modes={"train": {"phase": "fit"}}
    )
    assert [m(X) for m in (model, model.train(), model.eval())] == [
        (None, None),
        (True, "fit"),
        (False, None),
    ]
    assert (
        model.train()(X, False, phase=1)
        == model.train().partial(train=False, phase=1)(X)
        == (False, 1)
    )


@pytest.mark.parametrize("drop_rng", [False, True])
def test_haiku_multi_transform(drop_rng):
    def build():
        layer = hk.Linear(4)

        def encode(x, is_training=False):
            return layer(x) + is_training

        return encode, {"encode": encode, "twice": lambda x: layer(layer(x))}

    net = hk.multi_transform(build)
    params = net.init(KEY, X)
    model = bridge.view(hk.without_apply_rng(net) if drop_rng else net, params)
    close(model.method("encode").train()(X, key=KEY), net.apply["encode"](params, None, X, True))
    close(model.method("twice").eval()(X), net.apply["twice"](params, None, X))
    with refuses("encode, twice", AttributeError):
        model(X)


def test_haiku_layer_stack_and_bad_input():
    def forward(x, is_training):
        return hk.layer_stack(2)(
            lambda x: hk.BatchNorm(True, True, 0.9)(hk.Linear(4)(x), is_training)
        )(x)

    net = hk.transform_with_state(forward)
    params, state = randomised(net.init(KEY, X, True))
    model = bridge.view(net, params, state)
    close(jax.jit(lambda m: m(X))(model.eval()), net.apply(params, state, None, X, False)[0])
    assert model.collections == ("params", "batch_stats")
    with refuses("not been transformed", TypeError):
        bridge.view(forward, params)
    with refuses("separately", TypeError):
        bridge.view(net, (params, state))


class Tally(eqx.Module):
    index: eqx.nn.StateIndex
    scale: jax.Array

    def __init__(self):
        self.index, self.scale = eqx.nn.StateIndex(jnp.zeros(4)), normal(0, 4)

    def __call__(self, x, memory):
        return x * self.scale, memory.set(self.index, memory.get(self.index) + x)

    def scaled(self, x):
        return x * self.scale


def test_equinox_state():
    for native in (eqx.nn.make_with_state(Tally)(), (Tally(),), (m := Tally(), eqx.nn.State(m))):
        model = bridge.view(*native)
        assert list(bridge.get_arrays(model, "params")) == ["scale"]
        close(model.apply(X[0])[1].apply(X[0])[1]["index"].value, 2 * X[0])
        close(model.method("scaled")(X[0]), X[0] * normal(0, 4))
        with refuses("index came out per example"):
            bridge.view(*native, batched=True).apply(X)


def test_equinox_batching():
    model = bridge.view(eqx.nn.Dropout(0.5), batched=True)
    y = model(jnp.ones((2, 64)), key=KEY)
    assert not np.array_equal(y[0], y[1])
    attention = eqx.nn.MultiheadAttention(2, 4, key=KEY)
    q, mask = normal(1, 3, 2, 4), jnp.tri(3, dtype=bool)
    found = bridge.view(attention, batched=True, in_axes=(1, None, None))(q, X, X, mask=mask)
    close(found, jax.vmap(lambda q: attention(q, X, X, mask=mask), 1)(q))
