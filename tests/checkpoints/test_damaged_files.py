import contextlib
import io
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from helpers import close, normal, refuses

import bridge
from bridge._checkpoints.save import FORMATS

TREE = {"a": {"w": np.asarray(normal(0, 3, 3))}, "b": [np.arange(3, dtype="int32")]}


def zipped(name, data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


def safetensors(header):
    return len(header).to_bytes(8, "little") + header


def repeated(depth):
    tree = [1.0]
    for _ in range(depth):
        tree = [tree, tree]
    return pickle.dumps(tree)


BAD = {
    "empty": lambda: b"",
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "pytorch.*truncated": lambda: zipped("archive/data.pkl", b""),
    "truncated": lambda: (2**31).to_bytes(8, "little") + b'{"a":',
    "bytes are claimed": lambda: safetensors(
        b'{"a":{"dtype":"F32","shape":[99],"data_offsets":[0,396]}}'
    ),
    "version 2.*upgrade": lambda: safetensors(b'{"__metadata__":{"bridge":"{\\"version\\":2}"}}'),
    "nested": lambda: b"\x81\xa1a" * 10_000,
    "entries": lambda: b"\xdf\xff\xff\xff\xff",
    "inflate": lambda: zipped("a.npy", bytes(2**29)),
    "repeats": lambda: repeated(40),
    "web page": lambda: b"<!doctype html>",
}


@pytest.mark.parametrize("cause", BAD)
def test_the_error_names_the_file_and_the_cause(cause, tmp_path):
    (tmp_path / "weights").write_bytes(BAD[cause]())
    with refuses(f"weights.*{cause}"):
        bridge.load(tmp_path / "weights")


def test_an_absent_file(tmp_path):
    with refuses("nowhere", FileNotFoundError):
        bridge.load(tmp_path / "nowhere")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [*FORMATS, "pkl"])
def test_mutated_files_raise_nothing_but_bridge_errors(suffix, tmp_path):
    path, rng, refused = tmp_path / f"a.{suffix}", random.Random(0), 0
    path.write_bytes(pickle.dumps(TREE)) if suffix == "pkl" else bridge.save(path, TREE)
    files = sorted(p for p in path.rglob("*") if p.is_file()) if suffix == "orbax" else [path]
    for _ in range(80 if suffix == "orbax" else 600):
        file = rng.choice(files)
        data = bytearray(original := file.read_bytes())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 1, 1, 4, 10**6])] = rng.choice(
                [rng.randbytes(1), b"9", b"\xff" * 4, b""]
            )
        file.write_bytes(data)
        try:
            dict(bridge.load(path))
            bridge.load(path, into=TREE)
        except bridge.BridgeError:
            refused += 1
        file.write_bytes(original)
    assert refused > 10


@contextlib.contextmanager
def files_limited_to(size):
    old = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, old[0][1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old[0])
        signal.signal(signal.SIGXFSZ, old[1])


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_failed_write_leaves_the_old_checkpoint(suffix, tmp_path):
    bridge.save(path := tmp_path / f"a.{suffix}", TREE)
    large = [np.random.default_rng(0).random(2**20)]
    with files_limited_to(2**22), refuses("Cannot write", OSError):
        bridge.save(path, large)
    close(bridge.load(path, into=TREE), TREE, 0)
    assert os.listdir(tmp_path) == [path.name]


def test_a_kill_during_a_save_leaves_the_old_checkpoint(tmp_path):
    bridge.save(path := tmp_path / "a.safetensors", TREE)
    code = """
import resource, signal, sys, numpy, bridge
save = bridge.save
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
save(sys.argv[1], [numpy.ones(2**20)])
"""
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGXFSZ
    close(bridge.load(path, into=TREE), TREE, 0)


def test_orbax_never_replaces_other_folders_or_fills_in_lost_data(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with refuses("Will not replace", OSError):
        bridge.save(tmp_path, TREE, format="orbax")
    bridge.save(tmp_path / "b", [np.asarray(normal(0, 64, 64))])
    shutil.rmtree(tmp_path / "b" / "ocdbt.process_0")
    with refuses("Cannot read"):
        dict(bridge.load(tmp_path / "b"))
