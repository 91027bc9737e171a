"""Files go through plans part by part: each byte is read once, and no large array is held whole."""

import os
import pickle
import pty
import sys
import tracemalloc
import zipfile

import equinox as eqx
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from helpers import close, refuses
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from plans import TRANSPOSE, bytes_read, counts_reads, part, reshape, source, write_plan
from safetensors.numpy import load_file, save_file

import bridge
from bridge._checkpoints import msgpack
from bridge._cli.main import main
from bridge._core.progress import Progress
from bridge._port import memory

RNG = np.random.default_rng(0)
SIZE = 256
SCANNED = {"qkv": RNG.standard_normal((4, SIZE, 3 * SIZE), "float32")}
WRITERS = {
    "safetensors": lambda path, tree: save_file(tree, path),
    "msgpack": lambda path, tree: path.write_bytes(serialization.to_bytes(tree)),
    "npz": lambda path, tree: np.savez(path, **tree),
    "deflated.npz": lambda path, tree: np.savez_compressed(path, **tree),
    "fortran.npz": lambda path, tree: np.savez(path, **jax.tree.map(np.asfortranarray, tree)),
    "pkl": lambda path, tree: path.write_bytes(pickle.dumps(tree, 4)),
    "orbax": lambda path, tree: ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(path, tree),
}
READERS = {
    "safetensors": load_file,
    "msgpack": lambda path: serialization.msgpack_restore(path.read_bytes()),
    "npz": lambda path: dict(np.load(path)),
    "orbax": lambda path: ocp.StandardCheckpointer().restore(path),
}


@pytest.fixture(scope="module")
def large():
    return np.frombuffer(RNG.bytes(4096**2), "int8").reshape(4096, 4096)


def convert(*arguments):
    assert main(["convert", *map(str, arguments)]) == 0


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def per_head(folder):
    """A plan from scanned layers, with q, k and v side by side in each head, to a list."""
    heads = SCANNED["qkv"].reshape(4, SIZE, 8, 3, -1)
    expected, steps = {}, {}
    for layer in range(4):
        for i, letter in enumerate("qkv"):
            expected[name := f"{letter}{layer}"] = heads[layer, :, :, i].reshape(SIZE, SIZE).T
            picked = part(0, layer, layer + 1), reshape(SIZE, 8, 3, -1), part(2, i, i + 1)
            steps[name] = source("qkv", *picked, reshape(SIZE, SIZE), TRANSPOSE)
    return write_plan(folder / "plan.json", SCANNED, expected, steps), expected


@counts_reads
@pytest.mark.parametrize("suffix", WRITERS)
def test_each_byte_is_read_once(suffix, tmp_path):
    WRITERS[suffix](path := tmp_path / f"a.{suffix}", SCANNED)
    plan, expected = per_head(tmp_path)
    mesh = Mesh(jax.devices(), ("all",))
    sharded = bridge.shard(jax.eval_shape(lambda: expected), mesh, {"*": P(None, "all")})
    close(dict(bridge.load(path, plan=plan)), expected, 0)
    before = bytes_read()
    convert(path, tmp_path / "b.safetensors", "--plan", plan)
    loaded = bridge.load(path, into=sharded, plan=plan)
    # The source twice, and the new file once, when it is read back.
    assert bytes_read() - before < 3.2 * SCANNED["qkv"].nbytes
    close([loaded, load_file(tmp_path / "b.safetensors")], [expected] * 2, 0)


@pytest.mark.parametrize("suffix", READERS)
def test_a_large_array_is_transposed_in_parts(suffix, large, tmp_path):
    save_file({"w": large}, old := tmp_path / "a.safetensors")
    plan = write_plan(tmp_path / "p", {"w": large}, {"w": large}, {"w": source("w", TRANSPOSE)})
    new, back = tmp_path / f"b.{suffix}", tmp_path / "c.safetensors"
    assert peak_of(lambda: convert(old, new, "--plan", plan)) < 0.9 * large.nbytes
    assert np.array_equal(READERS[suffix](new)["w"], large.T)
    assert peak_of(lambda: convert(new, back, "--plan", plan)) < 0.9 * large.nbytes
    assert np.array_equal(load_file(back)["w"], large)


def test_eqx_and_chunked_msgpack_are_copied_in_parts(large, tmp_path, monkeypatch):
    eqx.tree_serialise_leaves(old := tmp_path / "a.eqx", [large])
    assert peak_of(lambda: convert(old, tmp_path / "b.eqx")) < 0.9 * large.nbytes
    assert np.array_equal(eqx.tree_deserialise_leaves(tmp_path / "b.eqx", [0 * large])[0], large)
    monkeypatch.setattr(msgpack, "MAX_CHUNK_BYTES", 7_000_001)
    convert(old, new := tmp_path / "c.msgpack")
    assert np.array_equal(READERS["msgpack"](new)["0"], large)
    assert peak_of(lambda: convert(new, tmp_path / "d.npz")) < 0.9 * large.nbytes
    assert np.array_equal(np.load(tmp_path / "d.npz")["0"], large)


def test_a_damaged_npz_is_noticed_when_it_is_read_in_parts(large, tmp_path, capsys):
    np.savez(old := tmp_path / "a.npz", w=large)
    with open(old, "r+b") as file:
        file.seek(large.nbytes // 2)
        file.write(b"damage")
    assert zipfile.ZipFile(old).testzip()
    plan = write_plan(tmp_path / "p", {"w": large}, {"w": large}, {"w": source("w", TRANSPOSE)})
    assert main(["convert", str(old), str(tmp_path / "b.msgpack"), "--plan", str(plan)]) == 2
    assert "checksum of w.npy" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["a.npz", "p"]


def test_a_lora_fold_in_half_precision_and_a_requirement(tmp_path):
    shapes = {"w": (SIZE, SIZE), "a": (SIZE, 4), "b": (4, SIZE)}
    arrays = {name: RNG.normal(size=shape).astype("bfloat16") for name, shape in shapes.items()}
    arrays["bias"] = np.zeros(SIZE, "bfloat16")
    low = {"op": "einsum", "subscripts": "ir,ro->io", "inputs": [source("a"), source("b")]}
    folded = [{"op": "add", "inputs": [source("w"), [low, {"op": "scale", "value": 0.5}]]}]
    steps = {"w": [{"op": "stack", "axis": 0, "inputs": [folded, source("w", TRANSPOSE)]}]}
    w, a, b = (arrays[name].astype("float32") for name in shapes)
    expected = {"w": np.stack([w + a @ b * 0.5, w.T]).astype("bfloat16")}
    requires = [{"value": 0.0, "steps": source("bias")}]
    plan = write_plan(tmp_path / "p", arrays, expected, steps, requires)
    save_file(arrays, path := tmp_path / "a.safetensors")
    convert(path, tmp_path / "b.orbax", "--plan", plan)
    close(READERS["orbax"](tmp_path / "b.orbax"), expected, 0.01)
    arrays["bias"][-1] = 1
    save_file(arrays, path)
    with refuses("no place for bias"):
        bridge.load(path, plan=plan)


def test_a_plan_copies_a_random_key(tmp_path):
    old, new = {"a": jax.random.key(3)}, {"b": jax.random.key(0)}
    bridge.save(path := tmp_path / "a.npz", old)
    plan = write_plan(tmp_path / "p", old, new, {"b": source("a")})
    assert bridge.load(path, into=new, plan=plan)["b"] == old["a"]


def test_a_bar_is_drawn_on_a_terminal_only(monkeypatch, capsys):
    def work():
        with Progress("Writing " + "long/" * 40 + "a.npz", delay=0) as progress:
            progress.counting_bytes(4_000_000)(1_000_000)
            progress(1, 2, stage="Verifying")

    work()
    assert capsys.readouterr().err == ""
    screen, device = pty.openpty()
    with open(device, "w") as terminal, open(screen, "rb", 0) as shown:
        monkeypatch.setattr(sys, "stderr", terminal)
        work()
        print(file=terminal, flush=True)
        _, bar, stage, cleared = shown.readline().decode().split("\r\x1b[K")
    assert bar.endswith("a.npz [#####---------------]  25% 1.0 MB / 4.0 MB") and len(bar) < 80
    assert (stage, cleared.strip()) == ("Verifying 1/2", "")


@pytest.mark.parametrize(
    ("entry", "folder", "limit", "use", "cache"),
    [
        ("0::/a/b", "a", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/a/b",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_free_memory_respects_the_limits_of_cgroups(entry, folder, limit, use, cache, tmp_path):
    files = {
        "proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8 kB\n",
        "proc/self/cgroup": f"9:cpu:/other\n{entry}\n",
        "sys/fs/cgroup/a/b/memory.max": "max\n",
        f"sys/fs/cgroup/{folder}/{limit}": "1000\n",
        f"sys/fs/cgroup/{folder}/{use}": "700\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"anon 500\n{cache} 200\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory.rooms(tmp_path))[:2] == [8192, 500]
    assert memory.fits(1000) and not memory.fits(2**60)
