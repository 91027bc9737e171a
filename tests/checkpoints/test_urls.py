"""Checkpoints at URLs, on servers that these tests start."""

import os
import pathlib
import pickle
import subprocess
import sys

import fsspec
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import serialization
from helpers import close, refuses
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import bridge
from bridge._checkpoints.save import FORMATS
from bridge._cli.main import main
from bridge._core.files import exists, read_bytes, write_text

NAME, INDEX = "model.safetensors", "model.safetensors.index.json"
MIB = 2**20


def weights(seed, side=512):
    """Four arrays, of 1 MiB each by default."""
    rng = np.random.default_rng(seed)
    return {"layer": {name: rng.standard_normal((side, side), "float32") for name in "abcd"}}


def flat(tree):
    return {f"layer.{name}": array for name, array in tree["layer"].items()}


NATIVE_WRITERS = {
    "safetensors": lambda path, tree: safetensors.numpy.save_file(flat(tree), path),
    "msgpack": lambda path, tree: path.write_bytes(serialization.to_bytes(tree)),
    "npz": lambda path, tree: np.savez(path, **flat(tree)),
    "deflated.npz": lambda path, tree: np.savez_compressed(path, **flat(tree)),
    "pkl": lambda path, tree: path.write_bytes(pickle.dumps(tree)),
}


@pytest.mark.parametrize("suffix", NATIVE_WRITERS)
def test_only_the_ranges_that_are_needed_are_fetched(suffix, web):
    NATIVE_WRITERS[suffix](web.folder / f"my é.{suffix}", tree := weights(0))
    found = bridge.load(f"{web.url}/my%20é.{suffix}")
    assert list(found) == list(flat(tree)) and web.line.downloaded < MIB / 3
    close(found["layer.c"], tree["layer"]["c"], 0)
    assert web.line.downloaded < 1.4 * MIB
    close(bridge.load(f"{web.url}/my é.{suffix}", into=weights(1)), tree, 0)


def test_columns_for_devices_take_few_requests(web):
    safetensors.numpy.save_file(flat(tree := weights(0, 1024)), web.folder / NAME)
    columns = NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), P(None, "x"))
    empty = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=columns), tree)
    close(bridge.load(f"{web.url}/{NAME}", into=empty), tree, 0)
    assert web.requests < 16 and web.line.downloaded < 17 * MIB


def test_a_server_without_ranges_is_read_once(web):
    web.has_ranges = False
    safetensors.numpy.save_file(flat(tree := weights(0)), web.folder / NAME)
    close(bridge.load(f"{web.url}/{NAME}", into=weights(1)), tree, 0)
    web.line.cut_after(3 * MIB)
    with refuses(f"Cannot read.*{NAME}.*connection", OSError):
        bridge.load(f"{web.url}/{NAME}")


def test_shards_behind_a_signed_link(web):
    web.query = "signature=hidden"
    bridge.save(web.folder / "run" / NAME, tree := weights(0, 16), max_shard_size=2048)
    for name in ("", NAME, INDEX):
        found = bridge.load(f"{web.url}/run/{name}?{web.query}")
        close(dict(found), flat(tree), 0)
        assert "hidden" not in repr(found)
    with refuses("absent.npz.*nothing at that URL", FileNotFoundError) as absent:
        bridge.load(f"{web.url}/absent.npz?{web.query}")
    with refuses("denied", OSError) as denied:
        bridge.load(f"{web.url}/run/{NAME}?signature=hidden2")
    assert "hidden" not in f"{absent.value} {denied.value}"


@pytest.mark.parametrize("suffix", NATIVE_WRITERS)
@pytest.mark.parametrize("passed", [0, 40_000, 2 * MIB])
def test_a_dropped_download_is_an_error_and_writes_nothing(suffix, passed, web, tmp_path):
    NATIVE_WRITERS[suffix](web.folder / f"a.{suffix}", weights(0))
    web.line.cut_after(passed)
    with refuses(f"Cannot read http.*a.{suffix}.*Check the connection", OSError):
        bridge.save(tmp_path / "new" / NAME, bridge.load(f"{web.url}/a.{suffix}"))
    assert os.listdir(tmp_path) == ["site"]


def test_a_file_that_is_replaced_is_never_mixed_with_the_old_one(web):
    bridge.save(web.folder / NAME, weights(0))
    found = bridge.load(f"{web.url}/{NAME}")
    bridge.save(web.folder / NAME, weights(1))
    with refuses("changed while it was being read", OSError):
        found["layer.c"]


def test_what_cannot_be_a_checkpoints_url(web, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with refuses("only read from", OSError):
        bridge.save(f"{web.url}/{NAME}", weights(0, 2))
    with refuses("nothing://a.*scheme"):
        bridge.load("nothing://a")
    with refuses("lost a slash"):
        bridge.save(pathlib.Path(f"s3://bucket/{NAME}"), weights(0, 2))
    (web.folder / "empty").touch()
    with refuses("it is empty"):
        bridge.load(f"{web.url}/empty")
    assert os.listdir() == ["site"]


def test_a_missing_extra_is_named():
    code = """
import sys
sys.modules.update(dict.fromkeys(["s3fs", "gcsfs", "huggingface_hub", "aiohttp"]))
import bridge
for scheme in ("s3", "gs", "hf", "http"):
    try:
        bridge.load(f"{scheme}://127.0.0.1/a.npz")
    except ImportError as error:
        print(isinstance(error, bridge.BridgeError), str(error).rpartition(" ")[2])
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert lines == [f'True "jax-bridge[{extra}]"' for extra in ("s3", "gcs", "hf", "urls")]


@pytest.fixture(params=["file", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path):
    """A folder's URL, and a client of the store's own."""
    if request.param == "s3":
        bucket = request.getfixturevalue("s3")
        return f"{bucket.url}/run", bucket.files
    return f"{request.param}://{tmp_path}/run", fsspec.filesystem(request.param)


def names_in(store):
    url, files = store
    files.invalidate_cache()
    return sorted(key.rpartition("/")[2] for key in files.find(url))


@pytest.mark.parametrize("suffix", [each for each in FORMATS if each != "orbax"])
def test_saving_to_a_url(suffix, store, tmp_path):
    url, files = store
    for seed in range(2):
        bridge.save(f"{url}/a b.{suffix}", tree := weights(seed, 16))
    bridge.save(local := tmp_path / f"a.{suffix}", tree)
    assert names_in(store) == [f"a b.{suffix}"]
    assert files.cat_file(f"{url}/a b.{suffix}") == local.read_bytes()
    close(bridge.load(f"{url}/a b.{suffix}", into=weights(2, 16)), tree, 0)


def test_shards_at_a_url_replace_only_their_own(store):
    url, files = store
    write_text(f"{url}/notes.txt", "é")
    for seed, (size, count) in enumerate([(None, 1), (1024, 5), (2048, 3), (2048, 3), (None, 1)]):
        bridge.save(f"{url}/{NAME}", tree := weights(seed, 16), max_shard_size=size)
        names = names_in(store)
        assert len(names) == count + 1 and all(name.startswith("model") for name in names[:-1])
        shards = [name for name in names if name.endswith(".safetensors")]
        parts = [safetensors.numpy.load(files.cat_file(f"{url}/{name}")) for name in shards]
        close({name: part[name] for part in parts for name in part}, flat(tree), 0)
        for path in (url, f"{url}/", f"{url}/{NAME}"):
            close(dict(bridge.load(path)), flat(tree), 0)
    assert read_bytes(f"{url}/notes.txt", 2) == "é".encode()
    assert exists(f"{url}/notes.txt") and not exists(f"{url}/notes")
    with refuses("over the limit"):
        read_bytes(f"{url}/notes.txt", 1)
    with refuses("absent", FileNotFoundError):
        bridge.load(f"{url}/absent")


@pytest.mark.slow
def test_a_bucket_is_read_by_ranges_and_at_one_version(s3):
    url = f"{s3.url}/{NAME}"
    s3.files.pipe_file(url, safetensors.numpy.save(flat(tree := weights(0))))
    found = bridge.load(url)
    assert s3.line.downloaded < MIB / 8
    close(found["layer.b"], tree["layer"]["b"], 0)
    assert s3.line.downloaded < 1.2 * MIB
    s3.files.pipe_file(url, safetensors.numpy.save(flat(weights(1))))
    with refuses("changed while it was being read", OSError):
        found["layer.c"]
    found = bridge.load(url)
    close(dict(found), flat(weights(1)), 0)
    s3.line.cut_after(MIB // 2)
    with refuses(f"Cannot read {url}.*Check the connection", OSError):
        found["layer.c"]


@pytest.mark.slow
@pytest.mark.parametrize(("side", "passed"), [(512, 2 * MIB), (2600, 80 * MIB)])
def test_a_dropped_upload_changes_nothing(side, passed, s3):
    """The larger file goes up in several parts."""
    bridge.save(url := f"{s3.url}/{NAME}", weights(0, 16))
    before = s3.contents()
    s3.line.cut_after(passed)
    with refuses(f"Cannot write {url}.*Check the connection", OSError):
        bridge.save(url, tree := weights(1, side))
    assert s3.contents() == before
    s3.line.mend()
    bridge.save(url, tree)
    close(bridge.load(url, into=tree), tree, 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*files are left over")
@pytest.mark.parametrize(
    ("old", "new"), [(2048, 2048), (1024, 2048), (None, 2048), (2048, None)], ids=str
)
def test_wherever_the_line_drops_a_whole_checkpoint_is_left(old, new, s3):
    url, outcomes = f"{s3.url}/{NAME}", set()
    bridge.save(url, weights(0, 16), max_shard_size=old)
    start = s3.line.uploaded + s3.line.downloaded
    bridge.save(url, weights(1, 16), max_shard_size=new)
    total = s3.line.uploaded + s3.line.downloaded - start
    expected = set(s3.contents())
    for passed in (*np.linspace(0, total, 11), np.inf):
        bridge.save(url, weights(0, 16), max_shard_size=old)
        s3.line.cut_after(passed)
        try:
            bridge.save(url, weights(1, 16), max_shard_size=new)
            is_saved = True
        except bridge.BridgeError as error:
            assert "Check the connection" in str(error)
            is_saved = False
        s3.line.mend()
        found = bridge.load(url)
        (is_new,) = {np.array_equal(found[k], a) for k, a in flat(weights(1, 16)).items()}
        assert is_new or not is_saved  # A save can arrive, and the answer to it be lost.
        close(dict(found), flat(weights(int(is_new), 16)), 0)
        outcomes.add(is_saved)
    bridge.save(url, weights(1, 16), max_shard_size=new)
    assert outcomes == {False, True} and set(s3.contents()) == expected


@pytest.mark.slow
def test_wrong_credentials_and_buckets(s3, monkeypatch):
    with refuses("Cannot read s3://absent/a.npz", FileNotFoundError):
        bridge.load("s3://absent/a.npz")
    monkeypatch.setitem(fsspec.config.conf["s3"], "secret", "wrong")
    with refuses("Cannot write.*denied.*credentials", OSError):
        bridge.save(f"{s3.url}/a.npz", weights(0, 2))
    with refuses("Cannot read.*denied.*credentials", OSError):
        bridge.load(f"{s3.url}/a.npz")


@pytest.mark.slow
def test_the_commands_take_urls(s3, web, capsys):
    np.savez(web.folder / "a.npz", **flat(weights(0, 16)))
    command = ["convert", f"{web.url}/a.npz", f"{s3.url}/{NAME}", "--max-shard-size=2KiB"]
    assert main(command) == 0
    assert main(command) == 2 and "--force" in capsys.readouterr().err
    assert main(["diff", f"{web.url}/a.npz", s3.url]) == 0


@pytest.mark.slow
def test_the_hub_lists_a_model_without_its_weights(capsys):
    """Needs the network."""
    import huggingface_hub

    def received():
        with open("/proc/self/io") as file:  # Counts what comes through sockets too.
            return int(file.readline().split()[1])

    repository = "distilbert/distilgpt2"
    tensors = huggingface_hub.get_safetensors_metadata(repository).files_metadata[NAME].tensors
    bridge.load(f"hf://{repository}")  # Its imports would count.
    before = received()
    assert main(["show", f"hf://{repository}"]) == 0
    assert 8000 < received() - before < MIB
    shown = capsys.readouterr().out
    assert all(name in shown for name in tensors) and f"{len(tensors)} arrays" in shown

    name = "transformer.h.3.attn.c_proj.weight"
    with safetensors.safe_open(huggingface_hub.hf_hub_download(repository, NAME), "np") as file:
        for url in (
            f"hf://{repository}@main/{NAME}",
            huggingface_hub.hf_hub_url(repository, NAME),
        ):
            close(bridge.load(url)[name], file.get_tensor(name), 0)
