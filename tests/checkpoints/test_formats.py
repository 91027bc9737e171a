"""What bridge writes is read by the format's own library. Orbax's is in test_orbax_saves.py."""

import json
import re
import runpy

import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from flax import nnx, serialization
from helpers import close, normal, randomised, refuses

import bridge
from bridge._checkpoints.save import FORMATS

WITH_NAMES = [each for each in FORMATS if each != "eqx"]

NUMPY = [
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
EXTENDED = [
    name for name in dir(ml_dtypes) if re.match("b?float|u?int", name) and hasattr(jnp, name)
]
SAFETENSORS = {
    "BOOL": "bool",
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{name[0].upper() + name.lstrip("uintfloa"): name for name in NUMPY[1:-2]},
}


def arrays(names):
    rng = np.random.default_rng(0)
    values = {name: rng.uniform(0.5, 4, (4, 4)) * (rng.random((4, 4)) > 0.2) for name in names}
    values = {name: v * (1 + 2j) if "complex" in name else v for name, v in values.items()}
    with np.errstate(invalid="ignore"):
        return {name: v.astype(getattr(ml_dtypes, name, name)) for name, v in values.items()}


def bits(tree):
    return {name: (a.dtype.name, a.shape, np.asarray(a).tobytes()) for name, a in tree.items()}


def test_safetensors_reads_every_dtype_that_it_has(tmp_path):
    bridge.save(path := tmp_path / "a.safetensors", tree := arrays(SAFETENSORS.values()))
    found = {
        name: (SAFETENSORS[entry["dtype"]], tuple(entry["shape"]), bytes(entry["data"]))
        for name, entry in safetensors.deserialize(path.read_bytes())
    }
    assert found == bits(tree) == bits(bridge.load(path))


def test_safetensors_gives_pytorch_the_same_numbers(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    tree = arrays([*SAFETENSORS.values(), "float4_e2m1fn"])
    bridge.save(path := tmp_path / "a.safetensors", tree)
    found = load_file(path)
    pairs, halves = found.pop("float4_e2m1fn"), tree.pop("float4_e2m1fn").view("uint8")
    assert pairs.dtype == torch.float4_e2m1fn_x2
    assert np.array_equal(pairs.view(torch.uint8), halves[:, ::2] | halves[:, 1::2] << 4)
    for name, array in tree.items():
        assert found[name].dtype == getattr(torch, name)
        np.testing.assert_array_equal(found[name].to(torch.complex128), array.astype(complex))


def test_flax_reads_every_dtype(tmp_path):
    bridge.save(path := tmp_path / "a.msgpack", tree := arrays(NUMPY + EXTENDED))
    assert bits(serialization.msgpack_restore(path.read_bytes())) == bits(tree)
    assert bits(bridge.load(path)) == bits(tree)


def test_numpy_reads_every_dtype_that_it_has(tmp_path):
    bridge.save(path := tmp_path / "a.npz", tree := arrays(NUMPY + EXTENDED))
    with np.load(path) as file:
        found = {n: a.view(tree[n].dtype) if n in EXTENDED else a for n, a in file.items()}
    assert bits(found) == bits(tree) == bits(bridge.load(path))


def test_equinox_reads_every_dtype_that_it_has(tmp_path):
    with jax.enable_x64():
        tree = jax.device_put(arrays([*NUMPY, "bfloat16"]))
        bridge.save(path := tmp_path / "a.eqx", [tree])
        (found,) = eqx.tree_deserialise_leaves(path, [jax.tree.map(jnp.zeros_like, tree)])
    assert bits(found) == bits(tree)


@flax.struct.dataclass
class Pair:
    first: jax.Array
    rest: object


@pytest.mark.parametrize(
    "build",
    [Pair, lambda *both: list(both), lambda a, b: (a, Pair(b, None), {}, [])],
    ids=["struct", "list", "with empty parts"],
)
def test_flax_restores_any_container(build, tmp_path):
    tree = build(normal(0, 3, 3), [normal(1, 3, 3), {"w": normal(2, 3, 3)}])
    bridge.save(path := tmp_path / "a.msgpack", tree)
    bridge.save(copy := tmp_path / "b.msgpack", bridge.load(path))
    for file in (path, copy):
        close(serialization.from_bytes(randomised(tree), file.read_bytes()), tree, 0)


@pytest.mark.parametrize("between", WITH_NAMES)
def test_a_copy_keeps_the_format_that_transformers_asks_for(between, tmp_path):
    tree = {"h.0.weight": np.asarray(normal(0, 3, 3))}
    safetensors.numpy.save_file(tree, tmp_path / "a.safetensors", {"format": "pt"})
    bridge.save(tmp_path / f"b.{between}", bridge.load(tmp_path / "a.safetensors"))
    bridge.save(path := tmp_path / "c.safetensors", bridge.load(tmp_path / f"b.{between}"))
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata()["format"] == "pt"
    close(safetensors.numpy.load_file(path), tree, 0)


@pytest.mark.slow
@pytest.mark.parametrize("safe", [True, False])
def test_transformers_loads_a_converted_file(safe, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, n_positions=8, vocab_size=8)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / "old", safe_serialization=safe, max_shard_size=4000)
    config.save_pretrained(tmp_path / "new")
    bridge.save(tmp_path / "new" / "model.safetensors", bridge.load(tmp_path / "old"))
    found = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "new")
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_what_a_plans_script_makes_survives_safetensors(tmp_path):
    source = randomised(eqx.nn.Linear(4, 4, key=jax.random.key(0)))
    plan = bridge.port(source, nnx.Linear(4, 4, rngs=nnx.Rngs(0)), normal(0, 4)).plan
    (tmp_path / "convert.py").write_text(plan.to_python())
    made = runpy.run_path(tmp_path / "convert.py")["convert"](bridge.get_arrays(source))
    named = {f"layer/{name}": array for name, array in made.items()}
    safetensors.numpy.save_file(named, path := tmp_path / "a.safetensors")
    expected = {"layer": {"kernel": source.weight.T, "bias": source.bias}}
    close(safetensors.numpy.load_file(path)["layer/kernel"], source.weight.T, 0)
    close(bridge.load(path, into=randomised(expected)), expected, 0)


@pytest.mark.parametrize("suffix", WITH_NAMES)
def test_keys_with_slashes_load_back(suffix, tmp_path):
    tree = {"net/linear": {"w": normal(0, 3, 3)}, "net": {"linear": {"w": normal(1, 3, 3)}}}
    bridge.save(path := tmp_path / f"a.{suffix}", tree)
    close(bridge.load(path, into=randomised(tree, 3)), tree, 0)


def test_an_eqx_file_may_end_with_a_newline_but_not_early(tmp_path):
    tree = [normal(0, 3, 3), normal(1, 3, 3)]
    eqx.tree_serialise_leaves(path := tmp_path / "a.eqx", tree)
    data = path.read_bytes()
    for ending in (b"\n", b"\r\n"):
        path.write_bytes(data + ending)
        close(bridge.load(path, into=randomised(tree, 3)), tree, 0)
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with refuses("a.eqx"):
            bridge.load(path, into=tree)


def test_a_shard_without_its_index_is_refused(tmp_path):
    name = "model-00001-of-00002.safetensors"
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / name)
    for path in (tmp_path, tmp_path / name):
        with refuses("shard 1 of 2.*model.safetensors.index.json"):
            bridge.load(path)
    index = {"weight_map": {"w": name, "b": name.replace("1", "2")}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with refuses("00002-of-00002.safetensors' is missing"):
        bridge.load(tmp_path)
