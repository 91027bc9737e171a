"""Files written by the real libraries are read here, and files written here are read by them."""

import json
import pathlib
import pickle
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from helpers import FIXTURES, KEY, close, normal, randomised, refuses
from safetensors.numpy import load_file, save_file

import bridge
from bridge._checkpoints.save import FORMATS
from bridge.testing._built_in import SPECIMENS

X, W = normal(0, 8, 4), np.asarray(normal(1, 4, 4))
pytestmark = pytest.mark.filterwarnings("ignore:.*skipped what is not part")


def blank(tree):
    return jax.tree.map(lambda a: jnp.zeros_like(a) if hasattr(a, "shape") else a, tree)


def orbax_save(path, tree):
    ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(path, tree)


def every_kind():
    names = [
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3b11fnuz",
        "int4",
        "complex64",
        "bool",
        "uint8",
    ]
    tied = bridge.Param(jnp.arange(3.0))
    return {
        "dtypes": {
            name: jnp.asarray(np.arange(4).reshape(2, 2).astype(jnp.dtype(name))) for name in names
        },
        "keys": [jax.random.split(KEY), jax.random.key(1, impl="rbg")],
        "odd key/é": {"": jnp.zeros((0, 2)), "0": jnp.float32(2)},
        "tie": [tied, tied],
        "cached": bridge.Param(jnp.ones(1), collection="cache"),
    }


def same_bits(found, expected):
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True))
    assert all(
        isinstance(a, jax.Array) and (a.dtype, a.shape) == (b.dtype, b.shape) and (a == b).all()
        for a, b in pairs
    )


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_dtype_key_and_tie_survives_and_version_1_opens(suffix, tmp_path):
    tree = every_kind()
    for _ in range(2):
        bridge.save(tmp_path / f"a.{suffix.upper()}", tree)
    (tmp_path / f"a.{suffix.upper()}").rename(tmp_path / "renamed.bin")
    assert [p.name for p in tmp_path.iterdir()] == ["renamed.bin"]
    empty = bridge.map_arrays(lambda _, a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)
    for path in (tmp_path / "renamed.bin", FIXTURES / f"checkpoint_v1.{suffix}"):
        same_bits(back := bridge.load(path, into=empty), tree)
        assert back["tie"][0] is back["tie"][1]
        if suffix != "eqx":
            assert set(bridge.load(path)) == set(
                bridge.get_arrays(tree)
            ) and "tie.1" in bridge.load(path)


def test_each_library_opens_what_bridge_writes(tmp_path):
    linen, module, (layer, state) = (
        SPECIMENS[name].stateful().weights for name in ("linen", "nnx", "equinox")
    )
    for name, model in {
        "a.safetensors": linen,
        "a.npz": linen,
        "a.msgpack": linen,
        "a.orbax": module,
        "a.eqx": (layer, state),
    }.items():
        bridge.save(tmp_path / name, model)
    flat = bridge.get_arrays(linen)
    close([load_file(tmp_path / "a.safetensors"), dict(np.load(tmp_path / "a.npz"))], [flat] * 2, 0)
    close(serialization.from_bytes(blank(linen), (tmp_path / "a.msgpack").read_bytes()), linen, 0)
    close(
        ocp.StandardCheckpointer().restore(tmp_path / "a.orbax", nnx.state(blank(module))),
        module,
        0,
    )
    close(eqx.tree_deserialise_leaves(tmp_path / "a.eqx", blank((layer, state))), (layer, state), 0)


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_next_dropout_mask_is_the_uninterrupted_one(suffix, tmp_path):
    running = SPECIMENS["nnx"].random().weights
    running(X)
    bridge.save(tmp_path / f"a.{suffix}", running)
    close(bridge.load(tmp_path / f"a.{suffix}", into=blank(running))(X), running(X), 0)


class Twin(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)


@pytest.mark.parametrize("writer", ["msgpack", "chunked", "orbax", "manager"])
def test_a_linen_train_state_loads_into_an_nnx_twin(writer, tmp_path, monkeypatch):
    boxed = nn.with_partitioning(nn.initializers.normal(1), ("a", "b"))
    net = nn.Sequential([nn.Dense(4, kernel_init=boxed), nn.Dense(4)])
    params = randomised(net.init(KEY, X)["params"])
    state = TrainState.create(apply_fn=net.apply, params=params, tx=optax.adam(0.1))
    path = tmp_path / "checkpoint"
    if writer == "orbax":
        orbax_save(path, state)
    elif writer == "manager":
        with ocp.CheckpointManager(path) as manager:
            for step, tree in ((2, blank(state)), (10, state)):
                manager.save(
                    step,
                    args=ocp.args.Composite(
                        state=ocp.args.StandardSave(tree), config=ocp.args.JsonSave({})
                    ),
                )
    else:
        monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 24 if writer == "chunked" else 2**30)
        path.write_bytes(serialization.to_bytes(state))
    with pytest.warns(UserWarning) as caught:
        twin = bridge.load(path, into=Twin(nnx.Rngs(0)))
    close(nnx.state(twin, nnx.Param), params, 0)
    said = " ".join(str(warning.message) for warning in caught)
    assert "opt_state" in said and "dropout.rngs.key" in said


def test_twelve_layers_return_to_their_slots(tmp_path):
    module = nnx.Sequential(
        *[nnx.Linear(1, 1, rngs=nnx.Rngs(i)) for i in range(12)], nnx.Dropout(0.5, rngs=nnx.Rngs(5))
    )
    orbax_save(tmp_path / "a", nnx.state(module))
    close(bridge.load(tmp_path / "a", into=blank(module)), module, 0)
    close(bridge.load(tmp_path / "a")["layers.10.kernel"], module.layers[10].kernel[...], 0)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_haiku_pickles(protocol, tmp_path):
    example = SPECIMENS["haiku"].stateful()
    params, state = example.weights
    moments = optax.adam(0.1).init(params)
    frozen = hk.data_structures.to_immutable_dict(jax.device_get(params))
    for tree in (
        (params, state, moments),
        {
            "params": frozen,
            "state": FrozenDict(state),
            "opt_state": moments,
            "step": 3,
            "name": "x",
        },
    ):
        (tmp_path / "a").write_bytes(pickle.dumps(tree, protocol))
        close(bridge.load(tmp_path / "a", into=blank(example.model())).unwrap(), example.weights, 0)


class Reduced:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def test_old_pickles_load_and_run_nothing_without_any_framework(tmp_path):
    rebuild, (function, args, state, _) = jnp.asarray(W).__reduce__()
    old = Reduced(rebuild, (function, args, state, {"weak_type": False, "named_shape": {}}))
    trap = Reduced(pathlib.Path.touch, (tmp_path / "ran",))
    tree = {
        "net/linear": {"w": old, "f": np.asfortranarray(W), "half": W.astype(jnp.bfloat16)},
        "trap": trap,
    }
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(tree))
    np.savez(tmp_path / "a.npz", tree)
    for name in ("a.pkl", "a.npz"):
        close(dict(bridge.load(tmp_path / name)), [W, W.astype(jnp.bfloat16), W], 0)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "b.pkl").write_bytes(
        pickle.dumps(hk.data_structures.to_immutable_dict({"a/b": {"w": W}}))
    )
    code = "import sys, bridge; print(list(bridge.load(sys.argv[1])), 'haiku' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "b.pkl"], text=True)
        == "['a.b.w'] False\n"
    )


@pytest.mark.parametrize(
    "contents",
    [
        {"net/~/linear//w": W},
        {"params:net/~/linear:w": W, "model_config:size": 4, "description": "text"},
        {"opt/target/net/~/linear/w": W, "opt/state/step": 1},
        {"params/net/~/linear/w": W},
    ],
)
def test_npz_layouts(contents, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **contents)
    close(bridge.load(tmp_path / "a.npz", into={"net/~/linear": {"w": 0 * W}}), W, 0)


def test_shapes_dtypes_and_missing_arrays(tmp_path):
    path, model = tmp_path / "a.npz", {"scale": jnp.zeros(4, "bfloat16")}
    np.savez(path, scale=W[0].astype(jnp.bfloat16).reshape(1, 1, 1, 4))
    with pytest.warns(UserWarning, match="scale.*reshaped"):
        close(bridge.load(path, into=model), W[0].astype(jnp.bfloat16), 0)
    np.savez(path, scale=W[0], other=W[:2, :3])
    with refuses("no place for other"):
        bridge.load(path, into=model)
    with refuses("scale is float32.*cast=True"):
        bridge.load(path, into=model, unexpected="ignore")
    close(
        bridge.load(path, into=model, unexpected="ignore", cast=True), W[0].astype(jnp.bfloat16), 0
    )
    with refuses(r"other is float32\[2, 3\].*\[3, 2\]"):
        bridge.load(path, into={"scale": W[0], "other": W[:3, :2]})
    larger = {"scale": W[1], "other": W[2:, :3], "absent": W[2]}
    with refuses("lacks absent"):
        bridge.load(path, into=larger)
    close(bridge.load(path, into=larger, missing="keep"), [W[2], W[:2, :3], W[0]], 0)


def test_sharded_safetensors_and_ties(tmp_path):
    tied = bridge.Param(0 * W)
    model = {"embed": tied, "head": tied, "b": W[0] * 0}
    save_file({"head": W}, tmp_path / "1.safetensors")
    save_file({"b": W[0]}, tmp_path / "2.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"head": "1.safetensors", "b": "2.safetensors"}}))
    close(bridge.load(tmp_path, into=model), [W[0], W, W], 0)
    for shard, message in (
        ("3.safetensors", "missing"),
        ("../1.safetensors", "leaves its folder"),
        ("2.safetensors", "lacks 'head'"),
    ):
        index.write_text(json.dumps({"weight_map": {"head": shard}}))
        with refuses(message):
            bridge.load(index)
    save_file({"head": W, "embed": -W, "b": W[0]}, tmp_path / "1.safetensors")
    with refuses("differ.*one array"):
        bridge.load(tmp_path / "1.safetensors", into=model)


def test_eqx_records(tmp_path):
    def net(rate, depth=1, dtype=None):
        return eqx.nn.Sequential(
            [eqx.nn.Dropout(rate), *[eqx.nn.Linear(4, 4, key=KEY, dtype=dtype)] * depth]
        )

    with open(path := tmp_path / "a.eqx", "wb") as file:
        file.write(b'{"width": 4}\n')
        eqx.tree_serialise_leaves(file, randomised(net(0.25)))
    assert eqx.tree_equal(bridge.load(path, into=net(0.5)), randomised(net(0.25)))
    for depth in (0, 2):
        with refuses("has 4 records"):
            bridge.load(path, into=net(0.5, depth))
    with refuses("cast=True"):
        bridge.load(path, into=net(0.5, dtype="float16"))
    with refuses("no names"):
        bridge.save(path, bridge.get_arrays(net(0.5)))


def test_a_plan_ports_while_loading(tmp_path):
    old, new = SPECIMENS["haiku"].stateful(), SPECIMENS["nnx"].stateful()
    plan = bridge.port(old.model(), new.model(), X).plan
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(weights := randomised(old.weights, 5)))
    close(
        new.run(bridge.load(tmp_path / "a.pkl", into=new.weights, plan=plan), X, False)[0],
        old.run(weights, X, False)[0],
    )
