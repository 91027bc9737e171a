"""Files that PyTorch wrote are read here as `torch.load` reads them."""

import argparse
import collections
import json
import os
import pathlib
import pickle
import random
import subprocess
import sys
import tarfile
import zipfile

import jax
import numpy as np
import pytest
from helpers import close, refuses
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import bridge
from bridge._cli.main import main

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures" / "pytorch"
MIB = 2**20
pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|beta state|prototype|deprecated)")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture(params=["zip", "legacy"])
def save(request, torch, tmp_path):
    def save(value, name="a.pt", **options):
        is_zip = request.param == "zip"
        torch.save(value, tmp_path / name, _use_new_zipfile_serialization=is_zip, **options)
        return tmp_path / name

    return save


def names_in(checkpoint):
    aliases = (keys for item in checkpoint.stored.values() for keys in item.aliases)
    return {*checkpoint, *(".".join(map(str, keys)) for keys in aliases)}


def same(checkpoint, tensors):
    import torch

    assert names_in(checkpoint) == set(tensors)
    for name, tensor in tensors.items():
        found = checkpoint[name]
        assert (f"torch.{found.dtype}", found.shape) == (str(tensor.dtype), tensor.shape), name
        plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        assert found.tobytes() == plain.reshape(-1).view(torch.uint8).numpy().tobytes(), name


def rezipped(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: change(name.partition("/")[2], old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(copy := path.with_name("copy.pt"), "w", compression) as new:
        for name in sorted(members, reverse=True):
            if members[name] is not None:
                new.writestr(name, members[name])
    return copy


def network(torch):
    nn = torch.nn
    layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(11))
    model = nn.ModuleDict({"layers": layers, "head": nn.Linear(4, 4, bias=False)})
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    model.head.weight = layers[0][0].weight
    for layer in layers:
        layer(torch.randn(5, 4))
    return model


def test_files_are_read_without_pytorch():
    code = """
import sys, numpy as np, bridge
expected = np.load(f"{sys.argv[1]}/expected.npz")
for name in ("zip.pt", "legacy.pth", "module.pt"):
    found = bridge.load(f"{sys.argv[1]}/{name}")
    assert len(found) == len(expected) - 1 and found["brain"].dtype == "bfloat16"
    assert all(np.array_equal(found[key].astype("float32"), expected[key]) for key in expected)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, FIXTURES], check=True)


DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
]


def of_every_dtype(torch):
    values = torch.rand(4, 4, dtype=torch.float64) * 9
    tensors = {name: values.to(getattr(torch, name), copy=True) for name in DTYPES}
    tensors |= {name: torch.randn(4, 4, dtype=getattr(torch, name)) for name in DTYPES[13:15]}
    return tensors | {f"{name}_part": tensor.T[1:, ::2] for name, tensor in tensors.items()}


@pytest.mark.parametrize("protocol", [2, 4])
def test_every_dtype(protocol, torch, save):
    same(
        bridge.load(save(tensors := of_every_dtype(torch), pickle_protocol=protocol)),
        tensors,
    )


def test_dtypes_that_numpy_lacks(torch, save):
    halves = torch.randn(3, 3, dtype=torch.complex64).to(torch.complex32)
    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    found = bridge.load(save({"halves": halves.T, "pairs": pairs}))
    np.testing.assert_array_equal(found["halves"], halves.T.to(torch.complex64))
    assert found["pairs"].astype(float).tolist() == [[0.5, 1, 6, -6]]


def test_a_big_endian_file(torch, tmp_path):
    tensors = {k: v for k, v in of_every_dtype(torch).items() if not k.startswith("uint")}
    torch.save(tensors, path := tmp_path / "a.pt")
    path = rezipped(path, lambda name, data: b"big" if name == "byteorder" else data)
    expected = torch.load(path)
    assert not torch.equal(expected["int32"], tensors["int32"])
    same(bridge.load(path), expected)


def views_of(torch):
    base, waves = torch.randn(6, 6, 6), torch.randn(3, 3, dtype=torch.complex64)
    return {
        "base": base,
        "row": base[2],
        "turned": base.permute(2, 0, 1),
        "gaps": base[1:, ::2, 3:5].transpose(0, 2),
        "diagonal": base[1].diagonal(),
        "spread": base[0, :, :1].expand(2, 6, 5),
        "windows": base.flatten().unfold(0, 5, 2),
        "ones": base[3:4, :, None].transpose(1, 3),
        "scalar": base[1, 2, 3],
        "empty": base[:0],
        "also_empty": base[:0],
        "last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": waves.conj(),
        "plain": waves,
        "negated": torch.randn(3, dtype=torch.complex64).conj().imag,
        "parameter": torch.nn.Parameter(base[4].T),
    }


def test_views_of_shared_storages(torch, save):
    path = save(views_of(torch))
    same(found := bridge.load(path), torch.load(path))
    assert len(found) == len(views_of(torch))


def test_large_views_are_read_in_parts(torch, save, tmp_path):
    base = torch.randn(512, 1024)
    tensors = {"turned": base.T, "gaps": base[::4, 8:520].T, "columns": base[:, ::128]}
    columns = NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), P(None, "x"))
    empty = {
        k: jax.ShapeDtypeStruct(v.shape, "float32", sharding=columns) for k, v in tensors.items()
    }
    path = save(tensors)
    close(bridge.load(path, into=empty), {k: v.numpy() for k, v in tensors.items()}, 0)
    bridge.save(tmp_path / "b.safetensors", bridge.load(path))
    same(bridge.load(tmp_path / "b.safetensors"), tensors)


def test_an_archive_that_was_compressed_or_has_no_checksums(torch, tmp_path):
    from torch.utils.serialization import config

    torch.save(tensors := views_of(torch), path := tmp_path / "a.pt")
    same(bridge.load(rezipped(path, compression=zipfile.ZIP_DEFLATED)), tensors)
    with config.patch({"save.compute_crc32": False}):
        torch.save(tensors, path)
    same(bridge.load(path), tensors)


@pytest.mark.parametrize("whole", [False, True], ids=["state_dict", "module"])
def test_names_are_those_of_the_state_dict(whole, torch, save):
    model = network(torch)
    found = bridge.load(save(model if whole else model.state_dict()))
    same(found, model.state_dict())
    assert found.stored["layers.10.0.bias"].keys == ("layers", 10, 0, "bias")
    assert "head.weight" not in list(found)


def test_parameters_with_attributes_and_a_traced_module(torch, save):
    weight, tensor = torch.nn.Parameter(torch.randn(3, 3)), torch.randn(3)
    weight.note = tensor.note = "anything"
    same(bridge.load(save(tensors := {"weight": weight, "tensor": tensor})), tensors)
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(3, 3)))
    same(bridge.load(save(traced)), traced.state_dict())


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_model_decides_ties(is_tied, torch, save):
    weight, first = torch.randn(3, 3), bridge.Param(np.zeros((3, 3), "float32"))
    model = {"embed": first, "head": first if is_tied else bridge.Param(first.value + 1)}
    found = bridge.load(save({"embed": weight, "head": weight}), into=model)
    assert (found["embed"] is found["head"]) == is_tied
    close([found["embed"].value, found["head"].value], [weight.numpy()] * 2, 0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_training_checkpoint(torch, save, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.25)
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    settings = [argparse.Namespace(width=4) for _ in range(30)]
    for each in settings[1:]:
        each.parent, settings[0].children = settings[0], settings
    checkpoint = {
        "epoch": 3,
        "optimizer": optimizer,
        "state_dict": collections.OrderedDict(model.state_dict(prefix="net.")),
        "optimizer_states": [optimizer.state_dict()],
        "callbacks": {
            "Best{'monitor': 'val.loss'}": {"score": torch.tensor(0.5), "path": tmp_path}
        },
        "hyper_parameters": {"a": {"b": {"c": 0.1}}, "cfg": settings[0], "dtype": torch.half},
        "others": [Trap(tmp_path / "ran"), torch.device("cuda", 1), np.arange(3), {1, 2}, b"x"],
    }
    found = bridge.load(path := save(checkpoint, "last.ckpt"))
    assert found["epoch"] == 3 and found["hyper_parameters.cfg.width"] == 4
    assert found["optimizer_states.0.param_groups.0.lr"] == 0.25
    assert found["others.2"].tolist() == [0, 1, 2] and not (tmp_path / "ran").exists()
    moment = optimizer.state[model[1].weight]["exp_avg"]
    np.testing.assert_array_equal(found["optimizer_states.0.state.2.exp_avg"], moment)
    same(bridge.load(path, root="state_dict.net"), model.state_dict())
    expected = [{k: v.numpy() for k, v in layer.state_dict().items()} for layer in model]
    with pytest.warns(UserWarning, match="skipped what is not part of the model"):
        close(bridge.load(path, into=jax.tree.map(np.zeros_like, expected)), expected, 0)


def test_the_usual_dict_of_a_model_and_its_optimizer(torch, save):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    path = save({"model": model.state_dict(), "optim": optimizer.state_dict(), "loss": 0.5})
    expected = {k: v.numpy() for k, v in model.state_dict().items()}
    with pytest.warns(UserWarning, match="skipped.*optim.state.0.momentum_buffer"):
        close(bridge.load(path, into=jax.tree.map(np.zeros_like, expected)), expected, 0)


def test_shards_and_their_folder(torch, save, tmp_path):
    state = network(torch).state_dict()
    names = [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    weight_map = {key: names["bias" in key] for key in state}
    for name in names:
        save({key: state[key] for key in state if weight_map[key] == name}, name)
    save(argparse.Namespace(rate=0.1), "training_args.bin")
    with refuses("shard 1 of 2.*pytorch_model.bin.index.json"):
        bridge.load(tmp_path)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for name in ("", "pytorch_model.bin", "pytorch_model.bin.index.json"):
        same(found := bridge.load(tmp_path / name), state)
        assert found.format == "sharded pytorch" and len(found) == len(state) - 1
    (tmp_path / names[1]).write_text("version https://git-lfs.github.com/spec/v1")
    with refuses(f"{names[1]}.*git lfs pull"):
        bridge.load(tmp_path)


def test_only_what_is_read_is_fetched(torch, save, web):
    tensors = {f"layer.{n}": torch.randn(256, 256) for n in range(32)}
    save(tensors, "site/pytorch_model.bin")
    found = bridge.load(f"{web.url}/")
    assert web.line.downloaded < MIB / 4 and web.requests < 24
    np.testing.assert_array_equal(found["layer.7"], tensors["layer.7"])
    assert web.line.downloaded < 0.6 * MIB
    web.line.cut_after(0)
    with refuses("Check the connection", OSError):
        found["layer.9"]


def test_the_commands(torch, save, tmp_path, capsys):
    from safetensors.torch import load_file

    path = str(save(tensors := {"a b.0": torch.randn(3, 3).T, "c/d": torch.randn(3).half()}))
    assert main(["show", path]) == 0 and "pytorch: 2 arrays" in capsys.readouterr().out
    copy = str(tmp_path / "a.safetensors")
    assert main(["convert", path, copy]) == 0
    torch.testing.assert_close(load_file(copy), tensors, rtol=0, atol=0)
    assert main(["diff", path, copy]) == 0


@pytest.mark.parametrize("suffix", ["pt", "pth", "bin", "ckpt"])
def test_saving_offers_safetensors(suffix, tmp_path):
    with refuses(r"does not write them\. Name a \.safetensors file"):
        bridge.save(tmp_path / f"a.{suffix}", [np.ones(2)])
    assert not os.listdir(tmp_path)


REFUSED = {
    "a.w is a sparse.*to_dense": lambda t: t.eye(3).to_sparse(),
    "a.w is a sparse": lambda t: t.eye(3).to_sparse_csr(),
    "a.w is a quantized tensor.*dequantize": lambda t: t.quantize_per_tensor(
        t.eye(3), 0.1, 0, t.qint8
    ),
    "a.w is a quantized module": lambda t: t.ao.nn.quantized.dynamic.Linear(3, 3),
    "a.w is a nested": lambda t: t.nested.nested_tensor([t.ones(2), t.ones(3)]),
    "a.w is on the meta device": lambda t: t.nn.Parameter(t.ones(2, device="meta")),
    "a.w.weight is not initialised": lambda t: t.nn.LazyLinear(3),
    "inflate": lambda t: t.ones(1).expand(2**20, 2**20),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_no_plain_tensor_is_refused_by_name(cause, torch, save):
    with refuses(cause) as refusal:
        bridge.load(save({"b": torch.ones(2), "a.w": REFUSED[cause](torch)}))
    assert cause == "inflate" or "damaged" not in str(refusal.value)


def test_pytorchs_other_files_are_refused_by_name(torch, tmp_path):
    model, path = torch.nn.Linear(3, 3), tmp_path / "a.pt"
    torch.jit.trace(model, torch.ones(3)).save(path)
    with refuses(r"TorchScript.*torch\.jit\.load"):
        bridge.load(path)
    path.write_bytes(pickle.dumps(model.state_dict()))
    with refuses("torch.save did not write it"):
        bridge.load(path)
    path.write_bytes(2 * (FIXTURES / "zip.pt").read_bytes())
    with refuses("several archives.*dcp_to_torch_save"):
        bridge.load(path)
    with tarfile.open(path, "w") as archive:
        archive.add(FIXTURES / "zip.pt", "storages")
    with refuses("tar archive"):
        bridge.load(path)


@pytest.mark.slow
def test_an_exported_program_is_refused_by_name(torch, tmp_path):
    program = torch.export.export(torch.nn.Linear(3, 3), (torch.ones(3),))
    torch.export.save(program, tmp_path / "a.pt2")
    with refuses(r"torch\.export\.load"):
        bridge.load(tmp_path / "a.pt2")


DAMAGE = {
    "storage 0 is missing": lambda name, data: None if name == "data/0" else data,
    "storage 0 has 92 bytes, not 96": lambda name, data: data[4:] if name == "data/0" else data,
    "byte order": lambda name, data: b"middle" if name == "byteorder" else data,
    "past the end": lambda name, data: data.replace(b"K\x03K\x01\x86", b"K\x04K\x01\x86"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_archive(cause, tmp_path):
    (path := tmp_path / "a.pt").write_bytes((FIXTURES / "zip.pt").read_bytes())
    with refuses(f"copy.pt.*{cause}"):
        bridge.load(rezipped(path, DAMAGE[cause]))


def test_a_changed_value_is_noticed(tmp_path):
    data, value = (FIXTURES / "zip.pt").read_bytes(), np.load(FIXTURES / "expected.npz")["0.bias"]
    (tmp_path / "a.pt").write_bytes(data.replace(value.tobytes(), (-value).tobytes()))
    with refuses("checksum"):
        bridge.load(tmp_path / "a.pt")["0.bias"]


@pytest.mark.parametrize("name", ["zip.pt", "legacy.pth"])
def test_a_truncated_file_is_refused(name, tmp_path):
    data = (FIXTURES / name).read_bytes()
    for length in (*range(2, 150), *range(150, len(data), 23), len(data) - 1):
        (tmp_path / name).write_bytes(data[:length])
        with refuses(name):
            bridge.load(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["zip.pt", "legacy.pth", "module.pt"])
def test_mutated_files_raise_nothing_but_bridge_errors(name, tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray((FIXTURES / name).read_bytes())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), 0, 1, 255])
        (tmp_path / name).write_bytes(data)
        try:
            dict(bridge.load(tmp_path / name))
        except bridge.BridgeError:
            refused += 1
    assert refused > 10
