"""Views against what each framework itself does: filters, NumPy state and unusual modules."""

import gc

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY, close, normal, refuses

import bridge

X = normal(0, 8, 4)


class Tuned(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(params=0, dropout=1)
        self.lora = nnx.LoRALinear(4, 4, lora_rank=4, rngs=rngs)
        self.lora.lora.lora_b = nnx.LoRAParam(normal(1, 4, 4))
        self.blocks = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.gain = nnx.Param(normal(2, 4), tag="frozen")
        self.pair = nnx.Param({"kernel": normal(3, 4), "other": normal(4, 4)})
        self.tied = self.blocks[0]

    def __call__(self, x):
        return self.blocks[1](self.tied(self.lora(x))) * self.gain[...] + self.pair["kernel"]


FILTERS = [
    nnx.LoRAParam,
    nnx.Not(nnx.LoRAParam),
    nnx.Not(nnx.Not(nnx.BatchStat)),
    nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam)),
    nnx.Any(nnx.BatchStat, nnx.RngKey),
    nnx.OfType(nnx.RngState),
    nnx.PathContains("kernel"),
    nnx.PathContains(1),
    nnx.PathContains("tied"),
    nnx.filterlib.PathIn(("blocks", 0, "bias"), ("pair",)),
    nnx.WithTag("dropout"),
    nnx.Not("frozen"),
    nnx.All(nnx.Param, lambda path, variable: path[-1] == "bias"),
    nnx.Everything(),
    nnx.Nothing(),
    (nnx.LoRAParam, nnx.PathContains("gain")),
    [nnx.BatchStat, None, False],
    lambda path, variable: not isinstance(variable, nnx.LoRAParam),
    "frozen",
    ...,
    True,
    False,
]


def identities(tree):
    return sorted(map(id, jax.tree.leaves(tree)))


@pytest.fixture(scope="module")
def tuned():
    module = Tuned()
    nnx.update(module, jax.tree.map(jnp.copy, nnx.state(module)))  # No array is there twice.
    return module


@pytest.mark.parametrize("selector", FILTERS, ids=range(len(FILTERS)))
def test_a_filter_selects_what_it_selects_in_nnx(tuned, selector):
    chosen, rest = nnx.state(tuned, selector, ...)
    assert identities(bridge.get_arrays(tuned, where=selector)) == identities(chosen)
    assert identities(bridge.get_arrays(bridge.view(tuned), exclude=selector)) == identities(rest)


def test_filters_work_wherever_a_selector_does(tuned):
    base = nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))
    module = nnx.clone(tuned)
    module.eval()

    def loss(m):
        return (m(X) ** 2).sum()

    expected = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(module)
    close(list(bridge.grad(loss, exclude=base)(module).values()), jax.tree.leaves(expected))
    adapters = ["lora.lora.lora_a", "lora.lora.lora_b"]
    assert not set(adapters) & set(bridge.grad(loss, where=nnx.Not(nnx.LoRAParam))(module))
    moved = bridge.view(module, collections={base: "frozen"})
    assert list(bridge.get_arrays(moved, "params")) == adapters
    zeroed = bridge.map_arrays(lambda _, array: array * 0, module, where=base)
    close(nnx.state(zeroed, nnx.LoRAParam), nnx.state(module, nnx.LoRAParam))
    assert not any(leaf.any() for leaf in jax.tree.leaves(nnx.state(zeroed, base)))
    inside = bridge.get_arrays({"net": module, "t": X}, "params", exclude=nnx.Not(nnx.LoRAParam))
    assert list(inside) == [f"net.{path}" for path in adapters]


@pytest.mark.parametrize("selector", [nnx.LoRAParam, nnx.All(nnx.Not(nnx.LoRAParam)), [nnx.Param]])
def test_a_filter_by_variable_warns_where_there_are_none(tuned, selector):
    flat = bridge.get_arrays(tuned, "params")
    with pytest.warns(bridge.BridgeWarning, match="treats them all alike"):
        bridge.get_arrays(flat, where=selector)
    assert list(bridge.get_arrays(flat, where=nnx.PathContains("gain"))) == ["gain"]


def test_what_is_no_selector_is_refused(tuned):
    for selector in (lambda module, name, value: True, lambda leaf: True, 3):
        with refuses("not a selector", TypeError):
            bridge.get_arrays(tuned, where=selector)
    with refuses("is a mask", TypeError):
        bridge.get_arrays(tuned, where=[True, False])
    with refuses("use where=", TypeError):
        bridge.get_arrays(tuned, nnx.Not(nnx.Param))


class Counting(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.total = nnx.Variable(normal(1, 4))
        self.bare = normal(2, 4)

    def __call__(self, x):
        self.total[...] += x.sum(0)
        self.bare += 1
        return self.norm(x) + self.total[...] * self.bare


def in_numpy(module):
    graphdef, state = nnx.split(module)
    return nnx.merge(graphdef, jax.tree.map(np.array, state))


def by_calling(module):
    return module(X), module


def by_grad(model):
    def loss(model):
        y, model = model.apply(X)
        return y.sum(), (y, model)

    return bridge.grad(loss, has_aux=True)(model)[1]


RUNS = {
    "apply": lambda model: model.apply(X),
    "closed over": lambda model: jax.jit(lambda x: model.apply(x))(X),
    "grad": by_grad,
    "unwrapped": lambda model: by_calling(model.unwrap()),
    "wrapped": lambda model: by_calling(bridge.wrap(model, "nnx")),
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_a_training_call_leaves_the_numpy_arrays_of_the_original(run):
    module, native = in_numpy(Counting()), Counting()
    model, expected = bridge.view(module).train(), native(X)
    for _ in range(2):
        y, after = run(model)
        close((y, nnx.state(bridge.view(after).unwrap())), (expected, nnx.state(native)))
        close(nnx.state(module), nnx.state(Counting()))


def test_numpy_state_is_safe_in_other_frameworks():
    class Tally(nn.Module):
        @nn.compact
        def __call__(self):
            self.variable("tally", "n", None).value += 1

    def tally():
        n = hk.get_state("n")
        n += 1
        hk.set_state("n", n)

    n = np.array(X)
    for model in (
        bridge.view(Tally(), {"tally": {"n": n}}),
        bridge.view(hk.transform_with_state(tally), {}, {"~": {"n": n}}),
    ):
        close((model.apply()[1], n), (X + 1, X))
        with refuses("wrote state"):
            model()

    def doubling(tree):
        tree["w"] *= 2

    with refuses("in place"):
        bridge.view(doubling, {"w": n})()
    close(n, X)


class Tables(nnx.Module):
    def __init__(self):
        self.listed = nnx.data([normal(1, 4, 4), normal(2, 4)])
        self.named = nnx.data({"scale": (normal(3, 4), 2), "shift": nnx.Param(normal(4, 4))})

    def __call__(self, x):
        y = (x @ self.listed[0] + self.listed[1]) * self.named["scale"][0]
        return y * self.named["scale"][1] + self.named["shift"][...]


def test_arrays_in_plain_containers():
    module = Tables()
    model = bridge.view(module)
    assert model.paths() == ["listed.0", "listed.1", "named.scale.0", "named.shift"]
    abstract = bridge.view(jax.eval_shape(lambda: model).unwrap())
    filled = bridge.set_arrays(abstract, bridge.get_arrays(model))
    for each in (model, model.eval(), model.train().unwrap(), filled, bridge.wrap(model, "nnx")):
        close(each(X), module(X))
    close(jax.jit(lambda m: m.eval()(X))(model), module(X))
    linen = bridge.wrap(model.eval(), "linen")
    close(linen.apply(linen.init(KEY, X), X), module(X))
    close(bridge.port(model, Tables(), X).model(X), module(X))


def normed():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))


@pytest.mark.skipif(not hasattr(nnx, "var_defaults"), reason="this Flax has no hijax Variables")
def test_hijax_variables():
    with nnx.var_defaults(hijax=True):
        module = normed()
    model, native = bridge.view(module), normed()
    assert model.paths() == bridge.view(native).paths()
    expected = native(X)
    for y, after in (model.train().apply(X), jax.jit(lambda m: m.train().apply(X))(model)):
        close((y, after), (expected, nnx.state(native)))
    close(module.layers[1].mean[...], jnp.zeros(4))
    back = after.eval().unwrap()
    native.eval()
    assert back.layers[0].kernel.hijax
    close([back(X), after.eval()(X), bridge.wrap(after.eval(), "nnx")(X)], [native(X)] * 3)

    def loss(m):
        return (m(X) ** 2).sum()

    close(list(bridge.grad(loss)(back).values()), jax.tree.leaves(nnx.grad(loss)(native)))
    close(bridge.port(native, module, X).model.eval()(X), native(X))
    assert bridge.view({"net": module}).paths() == [f"net.{path}" for path in model]
    with nnx.var_defaults(hijax=True):
        close(bridge.wrap(after.eval(), "nnx")(X), native(X))
        close(bridge.port(native, normed(), X).model.eval()(X), native(X))


@pytest.mark.skipif(not hasattr(nnx, "var_defaults"), reason="this Flax has no hijax Variables")
def test_state_written_under_grad_reaches_hijax_variables():
    with nnx.var_defaults(hijax=True):
        module = normed()
    native = normed()
    native(X)
    bridge.grad(lambda m: m(X).sum())(module)
    close(module.layers[1].mean[...], native.layers[1].mean[...])


@pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm"])
def test_normalising_wrappers_leave_the_original(name):
    if not hasattr(nnx, name):
        pytest.skip(f"this Flax has no {name}")

    def make():
        return getattr(nnx, name)(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))

    module = in_numpy(make())
    close(bridge.view(module).apply(X)[0], make()(X))
    close(nnx.state(module, nnx.Param), nnx.state(make(), nnx.Param))


def test_the_cycle_collector_is_left_as_it_was(tuned):
    with refuses("holds its own weights", TypeError):
        bridge.view(tuned, {})
    bridge.view(tuned).unwrap()
    assert gc.isenabled()
    gc.disable()
    try:
        bridge.view(tuned).unwrap()
        assert not gc.isenabled()
    finally:
        gc.enable()
