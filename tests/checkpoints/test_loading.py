"""Finding a model in a file: roots, copies, Python numbers and 64-bit values."""

import dataclasses
import enum
import pickle

import equinox as eqx
import flax
import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import train_state

import bridge
from bridge._checkpoints.save import FORMATS

WITH_NAMES = [each for each in FORMATS if each != "eqx"]


def mlp(seed, out=3):
    rng = np.random.default_rng(seed)
    return {
        f"dense_{i}": {
            "kernel": rng.standard_normal((3, n), "float32"),
            "bias": rng.standard_normal(n, "float32"),
        }
        for i, n in enumerate((3, out))
    }


def stats(seed):
    return {"dense_0": {"mean": np.random.default_rng(seed).standard_normal(3, "float32")}}


def same(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


def written(tmp_path, tree, format):
    """By the format's own library."""
    path = tmp_path / f"run.{format}"
    if format == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, tree)
    else:
        path.write_bytes((pickle.dumps if format == "pkl" else flax.serialization.to_bytes)(tree))
    return path


formats = pytest.mark.parametrize("format", ["pkl", "msgpack", "orbax"])


@formats
@pytest.mark.parametrize("root", [("student",), ("agent", "q_net_2"), ("step_100", "w")])
def test_a_model_is_found_under_any_root(tmp_path, format, root):
    tree = mlp(1)
    for key in reversed(root):
        tree = {key: tree}
    same(bridge.load(written(tmp_path, tree, format), into=mlp(0)), mlp(1))


@formats
@pytest.mark.parametrize("names", [("online", "target"), ("model", "target"), ("a", "b")])
@pytest.mark.parametrize("unexpected", ["error", "ignore"])
def test_two_copies_are_an_error_that_offers_root(tmp_path, format, names, unexpected):
    path = written(tmp_path, {names[0]: mlp(1), names[1]: mlp(2)}, format)
    if names[0] == "model":  # A target network lags, so it is never the one that is meant.
        with pytest.warns(UserWarning, match="read from model; for target, pass root="):
            same(bridge.load(path, into=mlp(0), unexpected="ignore"), mlp(1))
    else:
        with pytest.raises(ValueError, match=f'{names[0]}, {names[1]}. Choose one with root="'):
            bridge.load(path, into=mlp(0), unexpected=unexpected)
    for seed, root in enumerate(names, 1):
        same(bridge.load(path, into=mlp(0), root=root), mlp(seed))


@formats
def test_the_weights_beside_their_average_are_never_chosen_in_silence(tmp_path, format):
    path = written(tmp_path, {"params": mlp(1), "ema_params": mlp(2)}, format)
    with pytest.raises(ValueError, match='root="ema_params"'):
        bridge.load(path, into=mlp(0))
    with pytest.warns(UserWarning, match="read from params; for ema_params, pass root="):
        same(bridge.load(path, into=mlp(0), unexpected="ignore"), mlp(1))
    same(bridge.load(path, into=mlp(0), root="ema_params"), mlp(2))
    same(dict(bridge.load(path, root="ema_params.dense_1")), mlp(2)["dense_1"])
    same(dict(bridge.load(path, root="ema_params/dense_1")), mlp(2)["dense_1"])
    with pytest.raises(ValueError, match="nothing under 'ema'.*ema_params"):
        bridge.load(path, root="ema")


@pytest.mark.parametrize("keyed", [False, True])
def test_of_several_models_the_one_that_fits_is_loaded(tmp_path, keyed):
    parts = {"count": np.ones(3)}, {"params": mlp(1, out=2)}, {"params": mlp(2, out=1)}
    tree = dict(zip(("normaliser", "policy", "value"), parts, strict=True)) if keyed else parts
    path = written(tmp_path, tree, "pkl")
    for seed, out in ((1, 2), (2, 1)):
        with pytest.warns(UserWarning, match="skipped what is not part of the model"):
            same(bridge.load(path, into=mlp(0, out)), mlp(seed, out))
    with pytest.raises(ValueError, match="more than once"):
        bridge.load(path, into=mlp(0, 5))


def test_state_that_the_model_lacks_is_not_taken_for_another_model(tmp_path):
    with pytest.raises(ValueError, match="no place for 1.dense_0.mean"):
        bridge.load(written(tmp_path, (mlp(1), stats(1)), "pkl"), into=mlp(0))


@pytest.mark.parametrize("format", ["pkl", "msgpack"])
def test_momentum_is_not_taken_for_the_weights(tmp_path, format):
    state = jax.tree.map(np.asarray, optax.sgd(1.0, 0.9).init(mlp(1)))
    with pytest.raises(ValueError, match="it lacks"):
        bridge.load(written(tmp_path, state, format), into=mlp(0))


def test_one_array_of_the_right_name_is_not_the_model(tmp_path):
    path = written(tmp_path, {"other": {"dense_0": {"bias": mlp(1)["dense_0"]["bias"]}}}, "pkl")
    with pytest.warns(UserWarning, match="none of its arrays has a place"):
        same(bridge.load(path, into=mlp(0), missing="keep", unexpected="ignore"), mlp(0))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=True)(nn.Dense(3)(x))


def variables(seed):
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(Normed().init, jax.random.key(0), np.ones((1, 3), "float32"))
    return jax.tree.map(lambda spec: rng.uniform(1, 2, spec.shape).astype("float32"), shapes)


def loaded(path, **options):
    return bridge.load(path, into=bridge.view(Normed(), variables(0)), **options).unwrap()


@formats
def test_averaged_weights_get_the_statistics_beside_them(tmp_path, format):
    tree = {**variables(1), "ema": variables(2)["params"], "step": 3}
    path = written(tmp_path, {"run": tree}, format)
    with pytest.warns(UserWarning, match="came from beside it: run.batch_stats"):
        same(loaded(path, root="run.ema"), {**variables(1), "params": tree["ema"]})


@formats
def test_statistics_come_from_the_same_copy_as_the_weights(tmp_path, format):
    tree = {"a": variables(1), "b": variables(2), "c": {"params": variables(3)["params"]}}
    path = written(tmp_path, tree, format)
    for root in ("b", "b.params"):
        same(loaded(path, root=root), variables(2))
    with pytest.raises(ValueError, match="it lacks BatchNorm_0.mean"):
        loaded(path, root="c")


@pytest.mark.parametrize("suffix", WITH_NAMES)
def test_a_root_is_also_a_submodule(tmp_path, suffix):
    def norm(seed):
        layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        layer.mean[...], layer.scale[...] = jax.random.normal(jax.random.key(seed), (2, 3))
        return layer

    bridge.save(path := tmp_path / f"m.{suffix}", nnx.Dict(a=norm(1), b=norm(2)))
    same(nnx.state(bridge.load(path, into=norm(0), root="b")), nnx.state(norm(2)))


@pytest.mark.parametrize("suffix", WITH_NAMES)
@pytest.mark.parametrize("rest", [{}, {"step": 3}, {"opt": optax.adam(1.0).init(mlp(3))}])
def test_the_root_params_is_that_key_alone(tmp_path, suffix, rest):
    bridge.save(path := tmp_path / f"m.{suffix}", {"params": mlp(1), "ema": mlp(2), **rest})
    for root, seed in (("params", 1), ("ema", 2)):
        same(
            dict(bridge.load(path, root=root)), flax.traverse_util.flatten_dict(mlp(seed), sep=".")
        )
        same(bridge.load(path, into=mlp(0), root=root), mlp(seed))
        same(dict(bridge.load(path, root=f"{root}.dense_1")), mlp(seed)["dense_1"])


@formats
def test_a_root_is_not_also_a_submodule_of_its_name(tmp_path, format):
    tree = {"params": {"ema": mlp(1)}, "ema": mlp(3)}
    same(bridge.load(written(tmp_path, tree, format), into=mlp(0), root="ema"), mlp(3))


@pytest.mark.parametrize("suffix", ["safetensors", "msgpack"])
@pytest.mark.parametrize("rest", [{}, {"step": 3}])
def test_roots_that_each_hold_linens_variables(tmp_path, suffix, rest):
    tree = {"params": {"params": mlp(1)}, "ema": {"params": mlp(2)}, **rest}
    bridge.save(path := tmp_path / f"m.{suffix}", tree)
    for root, seed in (("params", 1), ("params.params", 1), ("ema", 2), ("ema.params", 2)):
        assert len(bridge.load(path, root=root)) == 4
        same(bridge.load(path, into=mlp(0), root=root), mlp(seed))


def trained(steps):
    state = train_state.TrainState.create(apply_fn=None, params=mlp(0), tx=optax.adam(0.1))
    for step in range(steps):
        state = state.apply_gradients(grads=mlp(step + 1))
    return state


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_train_state_keeps_its_step(tmp_path, suffix):
    state = trained(1)
    bridge.save(path := tmp_path / f"state.{suffix}", state)
    found = bridge.load(path, into=trained(0))
    assert type(found.step) is int
    same(jax.tree.leaves(found), jax.tree.leaves(state))
    if suffix == "msgpack":
        assert flax.serialization.from_bytes(trained(0), path.read_bytes()).step == 1


@pytest.mark.parametrize("format", ["msgpack", "orbax"])
@pytest.mark.parametrize("step", [2, np.array(2, "int32")])
def test_the_step_of_a_train_state_that_flax_saved(tmp_path, format, step):
    path = written(tmp_path, trained(2).replace(step=step), format)
    assert bridge.load(path, into=trained(0)).step == 2
    assert bridge.load(path, into=trained(0).replace(step=jax.numpy.int32(0))).step == 2


def test_numbers_are_exact_and_a_lacking_one_is_named(tmp_path):
    tree = {"w": mlp(1), "best": 0.1, "seen": 2**40, "done": True}
    fresh = {"w": mlp(0), "best": 0, "seen": 0, "done": False}
    bridge.save(path := tmp_path / "run.safetensors", tree)
    same(bridge.load(path, into=fresh), tree)
    with pytest.warns(UserWarning, match="numbers, which are untouched: epoch"):
        assert bridge.load(path, into={**fresh, "epoch": 7})["epoch"] == 7
    with pytest.warns(UserWarning, match="skipped.*best"):
        bridge.load(path, into={"w": mlp(0)})


@pytest.mark.parametrize("suffix", FORMATS)
def test_64_bits_stay_in_a_numpy_tree(tmp_path, suffix):
    tree = {"a": [np.random.default_rng(0).standard_normal((3, 3)), np.array([2**40 + 1])]}
    bridge.save(path := tmp_path / f"wide.{suffix}", tree)
    same(bridge.load(path, into=jax.tree.map(np.zeros_like, tree)), tree)


class Settings(eqx.Module):
    weight: jax.Array
    rate: float
    seen: int


def test_python_numbers_in_eqx_files_are_exact_both_ways(tmp_path):
    model, fresh = Settings(jax.numpy.ones(2), 0.1, 2**40 + 1), Settings(jax.numpy.zeros(2), 0.5, 0)
    bridge.save(path := tmp_path / "m.eqx", model)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(path, fresh), model)
    eqx.tree_serialise_leaves(path, model)
    assert eqx.tree_equal(bridge.load(path, into=fresh), model)


class Part(enum.Enum):
    A, B, C = (1, (2, (3,))), (1, (2, (4,))), 5


@dataclasses.dataclass(frozen=True)
class Name:
    text: str


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ([np.str_(n) for n in ("a", "bé", "")], ["a", "bé", ""]),
        ([np.int64(0), np.int64(1), np.uint8(2)], ["0", "1", "2"]),
        ([("a", np.int64(i)) for i in range(3)], ["a.0", "a.1", "a.2"]),
        ([Name(n) for n in "abc"], ["a", "b", "c"]),
        ([b"a", np.bytes_(b"b"), np.float32(0.5)], None),
        (list(Part), None),
        ([object(), object(), frozenset([1])], None),
    ],
)
def test_no_key_of_a_pickle_hides_another(tmp_path, protocol, keys, names):
    arrays = list(np.random.default_rng(0).standard_normal((3, 2)))
    (path := tmp_path / "m.pkl").write_bytes(
        pickle.dumps(dict(zip(keys, arrays, strict=True)), protocol)
    )
    found = bridge.load(path)
    same(list(found.values()), arrays)
    if names:
        same([found[tuple(name.split("."))] for name in names], arrays)
