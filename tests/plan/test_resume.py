"""A run goes on in another framework, through each framework's own training loop."""

import functools
import pickle
import runpy

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from helpers import KEY, close, normal, randomised, refuses, slow
from safetensors.numpy import save_file

import bridge

DEPTH, WIDTH = 12, 4
X = normal(0, 2, WIDTH)
TX = optax.chain(
    optax.clip_by_global_norm(0.5),
    optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.02, 2, 9), weight_decay=0.1),
)


def through(layers, x):
    for layer in layers:
        x = x + jnp.tanh(layer(x)) / 2
    return x


def error(y, step):
    return jnp.mean((y - normal(50 + step, *X.shape)) ** 2)


class Functional:
    """A run whose weights are a tree, with an Optax state beside it."""

    def train(self, steps):
        @jax.jit
        def update(params, state, step_error):
            loss, grads = jax.value_and_grad(lambda p: step_error(self.apply(p)))(params)
            updates, state = TX.update(grads, state, params)
            return loss, optax.apply_updates(params, updates), state

        losses = []
        for step in steps:
            goal = jax.tree_util.Partial(
                lambda goal, y: jnp.mean((y - goal) ** 2), normal(50 + step, *X.shape)
            )
            loss, self.params, self.state = update(self.params, self.state, goal)
            losses.append(loss)
        return losses


class Haiku(Functional):
    net = hk.without_apply_rng(
        hk.transform(lambda x: through((hk.Linear(WIDTH) for _ in range(DEPTH)), x))
    )

    def __init__(self, params=None):
        self.params = randomised(self.net.init(KEY, X)) if params is None else params
        self.state = TX.init(self.params)

    def apply(self, params):
        return self.net.apply(params, X)

    def view(self):
        return bridge.view(self.net, self.params)


class EquinoxNet(eqx.Module):
    layers: list
    run: object

    def __call__(self, x):
        return self.run(map(jax.vmap, self.layers), x)


class Equinox(Functional):
    def __init__(self, model=None):
        layers = [eqx.nn.Linear(WIDTH, WIDTH, key=key) for key in jax.random.split(KEY, DEPTH)]
        self.params, self.rest = eqx.partition(model or EquinoxNet(layers, through), eqx.is_array)
        self.state = TX.init(self.params)

    def apply(self, params):
        return eqx.combine(params, self.rest)(X)

    def view(self):
        return bridge.view(eqx.combine(self.params, self.rest))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        return through((nn.Dense(WIDTH) for _ in range(DEPTH)), x)


class Linen:
    def __init__(self, variables=None):
        params = (variables or randomised(LinenNet().init(KEY, X)))["params"]
        self.state = TrainState.create(apply_fn=LinenNet().apply, params=params, tx=TX)

    def view(self):
        return bridge.view(LinenNet(), {"params": self.state.params})

    def train(self, steps):
        losses = []
        for step in steps:
            loss, grads = jax.value_and_grad(
                lambda p, step=step: error(self.state.apply_fn({"params": p}, X), step)
            )(self.state.params)
            self.state = self.state.apply_gradients(grads=grads)
            losses.append(loss)
        return losses


class NnxNet(nnx.Module):
    """Scanned, so that one array holds all the layers."""

    def __init__(self):
        self.kernel = nnx.Param(normal(1, DEPTH, WIDTH, WIDTH) / 2)
        self.bias = nnx.Param(normal(2, DEPTH, WIDTH))

    def __call__(self, x):
        def layer(x, weights):
            return through([lambda x: x @ weights[0] + weights[1]], x), None

        return jax.lax.scan(layer, x, (self.kernel[...], self.bias[...]))[0]


class Nnx:
    def __init__(self, model=None):
        self.model = model or NnxNet()
        self.state = nnx.Optimizer(self.model, TX, wrt=nnx.Param)

    def view(self):
        return bridge.view(self.model)

    def train(self, steps):
        losses = []
        for step in steps:
            loss, grads = nnx.value_and_grad(lambda m, step=step: error(m(X), step))(self.model)
            self.state.update(self.model, grads)
            losses.append(loss)
        return losses


@functools.cache
def plan_between(old, new):
    return bridge.port(old().view(), new().view(), X).plan


def moved(run, kind):
    plan = plan_between(type(run), kind)
    return plan, kind(bridge.set_arrays(kind().view(), plan.apply(run.view())).unwrap())


@pytest.mark.parametrize(
    ("old", "new"), [slow(Haiku, Nnx), slow(Nnx, Equinox), slow(Equinox, Linen), (Linen, Haiku)]
)
def test_a_run_goes_on_with_the_same_losses(old, new):
    run = old()
    run.train(range(3))
    plan, resumed = moved(run, new)
    fresh = resumed.state
    resumed.state = plan.apply_optimizer(run.state, into=fresh)
    assert type(resumed.state) is type(fresh)
    if new in (Nnx, Linen):
        assert np.asarray(fresh.step) == 0 and np.asarray(resumed.state.step) == 3
    close(resumed.train(range(3, 6)), run.train(range(3, 6)))


@pytest.mark.parametrize("old", [Haiku, Linen])
def test_the_state_may_come_from_a_file(tmp_path, old):
    run, path = old(), tmp_path / "run"
    run.train(range(3))
    if old is Linen:
        path.write_bytes(serialization.to_bytes(run.state))
    else:
        path.write_bytes(pickle.dumps({"params": run.params, "opt_state": run.state}))
    plan, resumed = moved(run, Nnx)
    resumed.state = plan.apply_optimizer(bridge.load(path), into=resumed.state)
    assert resumed.state.step[...] == 3
    close(resumed.train(range(3, 6)), run.train(range(3, 6)))


def by_rank(params):
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


def test_a_mask_by_rank_that_picks_other_weights_is_warned_of_and_can_be_carried():
    run = Haiku()
    plan, new = moved(run, Nnx)
    tx = optax.adamw(0.1, weight_decay=0.1, mask=by_rank)
    with pytest.warns(bridge.BridgeWarning, match="weight decay reaches bias on one side only"):
        plan.apply_optimizer(tx.init(run.params), into=nnx.Optimizer(new.model, tx, wrt=nnx.Param))
    params = nnx.state(new.model, nnx.Param)
    with pytest.warns(bridge.BridgeWarning, match="has a mask, and .*bias.* has another rank"):
        plan.apply_optimizer(tx.init(run.params), into=tx.init(params))

    mask = plan.apply_labels(by_rank(run.params), into=params)
    assert (mask["kernel"], mask["bias"]) == (True, False)
    ours = nnx.Optimizer(new.model, optax.adamw(0.1, weight_decay=0.1, mask=mask), wrt=nnx.Param)
    ours = plan.apply_optimizer(tx.init(run.params), into=ours)
    ours.update(new.model, jax.tree.map(jnp.zeros_like, params))
    updates = tx.update(jax.tree.map(jnp.zeros_like, run.params), tx.init(run.params), run.params)
    close(new.model(X), run.apply(optax.apply_updates(run.params, updates[0])))


def test_a_mask_by_rank_that_picks_the_same_weights_is_quiet():
    run = Haiku()
    plan, new = moved(run, Linen)
    tx = optax.adamw(0.1, weight_decay=0.1, mask=by_rank)
    into = TrainState.create(apply_fn=None, params=new.state.params, tx=tx)
    assert plan.apply_optimizer(tx.init(run.params), into=into).step == 0


def test_labels_follow_their_weights():
    run = Haiku()
    plan, new = moved(run, Equinox)
    labels = {name: "frozen" if name == "linear_10" else "trained" for name in run.params}
    found = plan.apply_labels(labels, into=new.params)
    assert [(layer.weight, layer.bias) for layer in found.layers] == [
        ("frozen",) * 2 if i == 10 else ("trained",) * 2 for i in range(DEPTH)
    ]
    assert plan.apply_labels(labels)["layers.10.weight"] == "frozen"
    with refuses("would need two labels"):
        plan_between(Haiku, Nnx).apply_labels(labels)
    with refuses("no label for"):
        plan.apply_labels({"linear": "frozen"})
    assert plan.apply_labels({"linear": "a"}, default="b")["layers.1.bias"] == "b"


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_a_script_s_arrays_load_back(tmp_path, suffix):
    def old(p, x):
        return x @ p["w"] + p["b"]

    def new(p, x):
        return x @ p["layer"]["a/w"].T + p["a/b"]

    params = {"w": normal(1, WIDTH, WIDTH), "b": normal(2, WIDTH)}
    target = bridge.view(new, {"layer": {"a/w": params["w"] * 0}, "a/b": params["b"] * 0})
    plan = bridge.port(bridge.view(old, params), target, X).plan
    (tmp_path / "convert.py").write_text(plan.to_python())
    convert, path = (
        runpy.run_path(str(tmp_path / "convert.py"))["convert"],
        tmp_path / f"a.{suffix}",
    )
    for apply in (convert, plan.apply):
        arrays = apply(jax.tree.map(np.asarray, params))
        if suffix == "npz":
            np.savez(path, **arrays)
        else:
            save_file(arrays, path)
        close(bridge.load(path, into=target)(X), old(params, X))


@pytest.mark.slow
def test_the_state_is_found_under_any_root(tmp_path):
    run, path = Nnx(), tmp_path / "run.msgpack"
    run.train(range(3))
    plan, resumed = moved(run, Linen)
    fresh, bare = resumed.state, run.state.opt_state
    expected = plan.apply_optimizer(run.state, into=fresh)
    for contents in ({"optimizer": run.state}, {"a": {"b": run.state}}, {"optim": bare}):
        bridge.save(path, {"model": run.model, **contents})
        found = plan.apply_optimizer(bridge.load(path), into=fresh)
        close((found.step, found.opt_state), (3, expected.opt_state))
    for contents in ({"a": run.state, "b": Nnx().state}, {"a": bare}):
        bridge.save(path, {"model": run.model, **contents})
        with refuses(r'bridge.load\(path, root="a"\)'):
            plan.apply_optimizer(bridge.load(path), into=fresh)
        found = plan.apply_optimizer(bridge.load(path, root="a"), into=fresh)
        close(found.opt_state, expected.opt_state)


def test_a_file_of_an_optimizer_without_state_gives_its_step(tmp_path):
    model, path = NnxNet(), tmp_path / "run.msgpack"
    old, new = (nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param) for _ in range(2))
    old.update(model, nnx.state(model, nnx.Param))
    bridge.save(path, {"model": model, "optimizer": old})
    assert plan_between(Nnx, Nnx).apply_optimizer(bridge.load(path), into=new).step[...] == 1
