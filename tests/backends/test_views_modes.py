"""`train()` and `eval()` against each framework's own call with the flag."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import KEY, close, normal, randomised, refuses

import bridge
from bridge import context

X, W = normal(0, 8, 4), normal(1, 4, 4)


def dropped(y):
    return bool((y == 0).any())


class Net(hk.Module):
    def __call__(self, x, is_training=True):
        x = hk.Linear(4)(x)
        return hk.dropout(hk.next_rng_key(), 0.5, x) if is_training else x


def function(w, x, *, key=None, deterministic=False):
    return x @ w if deterministic else x @ w * jax.random.bernoulli(key, 0.5, x.shape)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        return nn.Dropout(0.5, deterministic=not train)(nn.Dense(4)(x))


class Forwarding(nn.Module):
    @nn.compact
    def __call__(self, *args, **kwargs):
        return Block()(*args, **kwargs)


def haiku(f):
    net = hk.transform(f)
    return bridge.view(net, randomised(net.init(KEY, X)))


def linen(module, *args):
    return bridge.view(module, randomised(module.init(KEY, X, *args)))


def multi():
    def both():
        module = Net()
        return module, (lambda *a, **k: module(*a, **k),)

    net = hk.multi_transform(both)
    return bridge.view(net, randomised(net.init(KEY, X)))


HIDDEN = {
    "haiku": (lambda: haiku(lambda *a, **k: Net()(*a, **k)), "is_training"),
    "haiku, keywords": (lambda: haiku(lambda x, **k: Net()(x, **k)), "is_training"),
    "haiku, by get": (lambda: haiku(lambda x, **k: Net()(x, k.get("train", True))), "train"),
    "haiku, multi": (multi, "is_training"),
    "linen": (lambda: linen(Forwarding()), "train"),
    "linen, sequential": (lambda: linen(nn.Sequential([Block(), jnp.sin])), "train"),
    "function": (lambda: bridge.view(lambda *a, **k: function(*a, **k), W), "deterministic"),
}


@pytest.mark.parametrize(("make", "flag"), HIDDEN.values(), ids=HIDDEN)
def test_a_flag_behind_keywords_is_passed(make, flag):
    model = make()
    on, off = {flag: flag != "deterministic"}, {flag: flag == "deterministic"}
    training, evaluating = model(X, key=KEY, **on), model(X, key=KEY, **off)
    assert dropped(training) and not dropped(evaluating)
    close([model.eval()(X), model.eval()(X, key=KEY)], [evaluating] * 2)
    close(jax.jit(lambda m: m.eval()(X, key=KEY))(model), evaluating)
    close([model.train()(X, key=KEY), model.eval()(X, key=KEY, **on)], [training] * 2)
    close(model.train()(X, key=KEY, **off), evaluating)
    wrapper = bridge.wrap(model, "nnx", rngs=nnx.Rngs(0))
    wrapper.eval()
    close(wrapper(X), evaluating)


def test_a_hidden_flag_in_haiku_itself():
    net = hk.transform(lambda *a, **k: Net()(*a, **k))
    params = randomised(net.init(KEY, X))
    expected = net.apply(params, None, X, is_training=False)
    close(bridge.view(net, params).eval()(X, key=KEY), expected)
    close(bridge.view(net, params).train()(X, False, key=KEY), expected)
    close(bridge.view(hk.without_apply_rng(net), params).eval()(X), expected)
    batched = bridge.view(net, params, batched=True)
    close(batched.eval()(X, key=KEY), expected)


def test_a_hidden_flag_in_a_scoped_function():
    def scale(x, training=True):
        return x * (2 if training else 3)

    model = bridge.view(context.transform(lambda *a, **k: scale(*a, **k)), {})
    close([model.train()(X), model.eval()(X)], [2 * X, 3 * X])


def test_keywords_that_are_data_get_no_flag():
    model = bridge.view(lambda w, **features: sum(features.values()) @ w, W)
    close([model.eval()(a=X, b=X), model.train()(a=X, b=X)], [2 * X @ W] * 2)
    plain = haiku(lambda *a, **k: hk.Linear(4)(*a, **k))
    close([plain.eval()(X, key=KEY), plain.train()(X, key=KEY)], [plain(X)] * 2)


def test_looking_for_a_flag_uses_up_no_argument():
    class Noisy(nnx.Module):
        def __call__(self, x, rngs, **kwargs):
            return function(W, x, key=rngs(), **kwargs)

    class Normed(eqx.Module):
        norm: eqx.nn.BatchNorm

        def __call__(self, x, state, **kwargs):
            return jax.vmap(self.norm, (0, None), (0, None), axis_name="batch")(x, state)

    model = bridge.view(Noisy())
    close(model.eval()(X, nnx.Rngs(0)), X @ W)
    close(model.train()(X, nnx.Rngs(0)), Noisy()(X, nnx.Rngs(0)))
    module = Normed(eqx.nn.BatchNorm(4, "batch", mode="ema"))
    close(bridge.view(module).train()(X, eqx.nn.State(module)), module(X, eqx.nn.State(module)))


def test_a_forwarding_function_that_cannot_be_traced_is_a_warning():
    model = haiku(lambda x, **k: Net()(x / float(x.std()), **k))
    with pytest.warns(bridge.BridgeWarning, match="cannot be traced"):
        model.eval()(X, key=KEY)
    with pytest.raises(ValueError, match="does not match shape"):
        model.eval()(X[:, :2], key=KEY)


UNREACHED = {
    "positions only": lambda: haiku(lambda *a: Net()(*a)),
    "not forwarded": lambda: haiku(lambda x: Net()(x)),
    "swallowed": lambda: haiku(lambda x, **k: Net()(x)),
    "another name": lambda: haiku(lambda x, noisy=True: Net()(x, noisy)),
    "a layer's field": lambda: linen(nn.Sequential([nn.Dense(4), nn.Dropout(0.5, (), False)])),
}


@pytest.mark.parametrize("make", UNREACHED.values(), ids=UNREACHED)
def test_dropout_that_eval_cannot_reach_is_a_warning(make):
    model = make()
    with pytest.warns(bridge.BridgeWarning, match="no mode flag.*dropout") as caught:
        model.eval()(X, key=KEY)
    assert caught[0].filename == __file__
    assert dropped(bridge.view(model, modes={"eval": {}}).eval()(X, key=KEY))


def test_the_remedies_for_a_flag_that_was_not_found():
    model = UNREACHED["another name"]()
    assert not dropped(bridge.view(model, modes={"eval": {"noisy": False}}).eval()(X, key=KEY))
    assert dropped(model.eval()(X, noisy=True, key=KEY))
    with pytest.warns(bridge.BridgeWarning, match=r"train\(\) found no mode flag"):
        haiku(lambda *a: (lambda x, train=False: Net()(x, train))(*a)).train()(X, key=KEY)


def test_statistics_that_eval_cannot_reach_are_a_warning():
    net = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(x, is_training=True))
    model = bridge.view(net, *net.init(KEY, X)).eval()
    for run in (model.apply, jax.jit(model.apply)):
        with pytest.warns(bridge.BridgeWarning, match="still updates.*mean_ema"):
            run(X)


class Asking(nn.Module):
    collection: str = "batch_stats"

    @nn.compact
    def __call__(self, x):
        mean = self.variable(self.collection, "mean", jnp.zeros, 4)
        self.sow("losses", "size", x.sum())
        if self.is_mutable_collection(self.collection):
            mean.value = 0.9 * mean.value + 0.1 * x.mean(0)
            return x - x.mean(0)
        return x - mean.value


@pytest.mark.parametrize("collection", ["batch_stats", "ema"])
def test_linen_code_that_asks_whether_it_may_write(collection):
    module, variables = Asking(collection), {collection: {"mean": normal(2, 4)}}
    model = bridge.view(module, variables)
    expected = module.apply(variables, X, mutable="losses")
    for y, after in (model.eval().apply(X), jax.jit(lambda m: m.eval().apply(X))(model)):
        close((y, after.unwrap()), (expected[0], variables | expected[1]))
    close(after.apply(2 * X)[1].unwrap()["losses"], 2 * X.sum())
    y, after = model.train().apply(X)
    close((y, after.unwrap()), module.apply(variables, X, mutable=True))
    close(bridge.wrap(model.eval(), "nnx")(X), expected[0])
    close(bridge.view(model, mutable=False).eval()(X), expected[0])
    with refuses(f"lack.*{collection}|{collection}.*lack"):
        bridge.view(module, {}).eval().apply(X)


def test_eval_may_make_a_cache_under_any_name():
    class Memory(nn.Module):
        @nn.compact
        def __call__(self, x):
            is_made = self.has_variable("memory", "rows")
            rows = self.variable("memory", "rows", jnp.zeros_like, x)
            if is_made:
                rows.value = rows.value.at[0].set(x.reshape(4))
            return rows.value

    _, model = bridge.view(Memory(), {}).eval().apply(X)
    close(model.apply(X[1])[0], jnp.zeros_like(X).at[0].set(X[1]))


def test_batch_norm_that_follows_mutability():
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return nn.BatchNorm(not self.is_mutable_collection("batch_stats"))(nn.Dense(4)(x))

    variables = jax.tree.map(jnp.abs, randomised(Normed().init(KEY, X)))
    model, expected = bridge.view(Normed(), variables), Normed().apply(variables, X)
    allowed = bridge.view(model, mutable="batch_stats")
    close([model.eval()(X), model(X, train=False), allowed.eval()(X)], [expected] * 3)
    y, _ = model.eval().apply(X, train=True)
    close(y, Normed().apply(variables, X, mutable="batch_stats")[0])
    with refuses("lack.*batch_stats"):
        bridge.view(Normed(), {"params": variables["params"]}).eval().apply(X)


class Switched(nn.Module):
    deterministic: bool | None = None

    @nn.compact
    def __call__(self, x, deterministic=None):
        flag = nn.merge_param("deterministic", self.deterministic, deterministic)
        return nn.Dropout(0.5)(x, flag)


def two_flags(w, x, train=True, deterministic=None, *, key=None):
    return function(
        w, x, key=key, deterministic=not train if deterministic is None else deterministic
    )


FLAGGED = {
    "equinox": (lambda: bridge.view(eqx.nn.Dropout(0.5)), "inference"),
    "nnx": (lambda: bridge.view(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), "deterministic"),
    "linen": (lambda: bridge.view(nn.Dropout(0.5), {}), "deterministic"),
    "linen, field": (lambda: bridge.view(Switched(False), {}), "deterministic"),
    "haiku": (lambda: haiku(lambda x, is_training=True: Net()(x, is_training)), "is_training"),
    "two flags": (lambda: bridge.view(two_flags, W), "train"),
}


@pytest.mark.parametrize(("make", "flag"), FLAGGED.values(), ids=FLAGGED)
def test_the_callers_flag_wins(make, flag):
    model, off = make(), flag in ("inference", "deterministic")
    assert dropped(model.train()(X, key=KEY)) and not dropped(model.eval()(X, key=KEY))
    assert not dropped(model.train()(X, key=KEY, **{flag: off}))
    assert not dropped(model.train().partial(**{flag: off})(X, key=KEY))
    assert dropped(model.eval()(X, key=KEY, **{flag: not off}))
    assert not dropped(bridge.wrap(model.train(), "nnx", rngs=nnx.Rngs(0))(X, **{flag: off}))
    assert not dropped(bridge.wrap(model.train(), "equinox")(X, key=KEY, **{flag: off}))


def test_the_callers_flag_wins_in_equinox_attention():
    layer = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.5, key=KEY)
    model = bridge.view(layer)
    close(model.train()(X, X, X, inference=True, key=KEY), layer(X, X, X, inference=True))
    close(model.eval()(X, X, X, inference=False, key=KEY), layer(X, X, X, key=KEY))


def test_equinox_layers_are_switched_inside_any_tree():
    model = bridge.view(lambda tree, x, key: tree["drop"](x, key=key), {"drop": eqx.nn.Dropout()})
    close(model.eval()(X, key=KEY), X)
    close(model.eval().train()(X, key=KEY), eqx.nn.Dropout()(X, key=KEY))


class Frozen(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def train(self, **attributes):
        self.norm.eval()

    def __call__(self, x, **kwargs):
        return self.norm(x, **kwargs)

    def named(self, x, use_running_average=None):
        return self.norm(x, use_running_average)


def test_a_layer_that_its_module_keeps_frozen_stays_so():
    native, model = Frozen(), bridge.view(Frozen()).train()
    native.train()
    close([model(X), model.method("named")(X)], [native(X)] * 2)


class Viewed(nnx.Module):
    def __init__(self):
        self.factor = 1

    def __call__(self, x):
        return x * self.factor


class ByName(Viewed):
    def set_view(self, deterministic=None, decode=None):
        self.factor = 2 if deterministic else 3


class ByKeywords(Viewed):
    def set_view(self, **kwargs):
        self.factor = 2 if kwargs["use_running_average"] else 3


class ByOwnFlag(Viewed):
    def set_view(self, train=None, **kwargs):
        self.factor = 3 if train else 2


@pytest.mark.parametrize("layer", [ByName, ByKeywords, ByOwnFlag])
def test_set_view_is_called(layer):
    module = nnx.Sequential(layer(), jnp.negative)
    for model in (bridge.view(module), bridge.view(lambda tree, x: tree[0](x), [module, W])):
        close([model.eval()(X), model.eval().train()(X), model(X)], [-2 * X, -3 * X, -X])


@pytest.mark.skipif(not hasattr(nnx, "view"), reason="this Flax has no nnx.view")
def test_nnx_view_switches_a_wrapper():
    wrapper = bridge.wrap(linen(Block()), "nnx", rngs=nnx.Rngs(0))
    assert not dropped(nnx.view(wrapper, deterministic=True, use_running_average=True)(X))
    assert dropped(nnx.view(wrapper, deterministic=False)(X))


EACH = {"variable_axes": {"params": None}, "split_rngs": {"params": False, "dropout": True}}
LIFTED = {
    "remat": functools.partial(nn.remat, static_argnums=(2,)),
    "jit": functools.partial(nn.jit, static_argnums=(2,)),
    "vmap": functools.partial(nn.vmap, in_axes=(0, None), **EACH),
}


@pytest.mark.parametrize("lift", LIFTED.values(), ids=LIFTED)
def test_a_linen_transform_at_the_top(lift):
    module = lift(Block)()
    variables = randomised(module.init(KEY, X, False))
    model, expected = bridge.view(module, variables), module.apply(variables, X, False)
    close([model.eval()(X), model.eval()(X, key=KEY), model(X, False)], [expected] * 3)
    close([model.train()(X, False), model.train()(X, train=False, key=KEY)], [expected] * 2)
    close(model.train()(X, key=KEY), module.apply(variables, X, True, rngs={"dropout": KEY}))
    close(bridge.wrap(model.eval(), "nnx")(X), expected)


def test_a_flag_that_a_linen_transform_cannot_take_is_not_dropped():
    module = nn.vmap(Block, **EACH)()
    model = bridge.view(module, module.init(KEY, X))
    assert dropped(model.train()(X, key=KEY))
    with pytest.raises(ValueError, match="None in its in_axes"):
        model.eval()(X, key=KEY)


def test_other_transforms_that_count_positions():
    def scale(w, x, train):
        return x @ w * (2 if train else 3)

    class Rematted(nnx.Module):
        @functools.partial(nnx.remat, static_argnums=(2,))
        def __call__(self, x, train):
            return scale(W, x, train)

    for model in (
        bridge.view(jax.checkpoint(scale, static_argnums=(2,)), W),
        bridge.view(jax.jit(scale, static_argnums=(2,)), W),
        bridge.view(jax.vmap(scale, (None, 0, None)), W),
        bridge.view(Rematted()),
    ):
        close([model.train()(X), model.eval()(X)], [2 * X @ W, 3 * X @ W])
