"""Orbax folders at URLs, on servers that these tests start."""

import gc
import os
import pathlib
import shutil
import tempfile

import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import FIXTURES, close, refuses

import bridge

MIB = 2**20
OLD_RELEASES = FIXTURES / "old_orbax"


def weights(seed, side=512):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal((side, side), "float32") for name in "abcd"}


def orbax_save(path, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)


def restored(path):
    return ocp.Checkpointer(ocp.StandardCheckpointHandler()).restore(path)


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_a_web_server_sends_only_the_arrays_that_are_read(use_ocdbt, web, tmp_path):
    orbax_save(tmp_path / "run", tree := weights(0), use_ocdbt=use_ocdbt)
    (tmp_path / "run").rename(web.folder / "my run")
    web.query = "signature=hidden"
    found = bridge.load(f"{web.url}/my run/?{web.query}")
    assert list(found) == list(tree) and web.line.downloaded < MIB / 8
    close(found["c"], tree["c"], 0)
    assert web.line.downloaded < 1.2 * MIB
    for file in (web.folder / "my run").rglob("*"):
        if file.is_file() and file.stat().st_size > MIB / 2:
            file.unlink()
    with refuses("Cannot read http.*my run") as lost:
        found["a"]
    assert "hidden" not in f"{lost.value} {lost.value.__cause__}"


def test_a_dropped_download_is_an_error_and_writes_nothing(web, tmp_path):
    orbax_save(web.folder / "run", weights(0))
    web.line.cut_after(2 * MIB)
    with refuses("Cannot read http.*run.*Check the connection", OSError):
        bridge.save(tmp_path / "new", bridge.load(f"{web.url}/run/"))
    assert os.listdir(tmp_path) == ["site"]


@pytest.mark.parametrize("index", sorted(OLD_RELEASES.glob("*/*/checkpoint"))[::2])
def test_an_old_layout_on_a_web_server(index, web):
    shutil.copytree(index.parent, web.folder / "run")
    close(dict(bridge.load(f"{web.url}/run/")), dict(bridge.load(index.parent)), 0)


def test_a_store_that_tensorstore_lacks_is_read_from_a_copy(tmp_path, monkeypatch):
    url = f"memory://{tmp_path}/run"
    for seed in range(2):
        bridge.save(url, tree := weights(seed, 16))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    found = bridge.load(url)
    gc.collect()
    close(dict(found), tree, 0)
    del found
    gc.collect()
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_managers_folder_in_a_bucket(s3, tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in (2, 10):
            manager.save(step, args=ocp.args.StandardSave(weights(step)))
    for file in filter(pathlib.Path.is_file, (tmp_path / "run").rglob("*")):
        s3.files.pipe_file(f"{s3.url}/{file.relative_to(tmp_path)}", file.read_bytes())
    found = bridge.load(f"{s3.url}/run")
    assert s3.line.downloaded < MIB / 4
    close(found["b"], weights(10)["b"], 0)
    assert s3.line.downloaded < 1.3 * MIB
    s3.line.cut_after(MIB // 2)
    with refuses(f"Cannot read {s3.url}/run.*Check the connection", OSError):
        found["c"]


@pytest.mark.slow
def test_orbax_restores_a_save_to_a_bucket(s3, tmp_path):
    bridge.save(url := f"{s3.url}/run", weights(0))
    old = bridge.load(url)
    s3.files.pipe_file(f"{url}/notes.txt", b"mine")
    bridge.save(url, tree := weights(1))
    close(bridge.load(url, into=weights(2)), tree, 0)
    with refuses("changed while it was being read", OSError):
        old["a"]
    contents = s3.contents()
    assert contents["run/notes.txt"] == b"mine" and sum(map(len, contents.values())) < 4.1 * MIB
    s3.files.get(url, str(tmp_path / "copy"), recursive=True)
    close(restored(tmp_path / "copy"), tree, 0)


@pytest.mark.slow
def test_keys_that_only_fsspec_has(s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    bridge.save(url := f"{s3.url}/run", tree := weights(0, 16))
    close(dict(bridge.load(url)), tree, 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*files of the checkpoint before it are left")
@pytest.mark.parametrize("is_first", [True, False])
def test_wherever_the_line_drops_no_half_checkpoint_is_left(is_first, s3):
    old, new = weights(0, 32), weights(1, 32)

    def prepared(name):
        if not is_first:
            bridge.save(f"{s3.url}/{name}", old)
        return f"{s3.url}/{name}"

    url = prepared("measured")
    start = s3.line.uploaded + s3.line.downloaded
    bridge.save(url, new)
    total, outcomes = s3.line.uploaded + s3.line.downloaded - start, set()
    for number, passed in enumerate((*np.linspace(0, total, 12), np.inf)):
        url = prepared(number)
        s3.line.cut_after(passed)
        try:
            bridge.save(url, new)
            is_saved = True
        except bridge.BridgeError as error:
            assert "Check the connection" in str(error)
            is_saved = False
        s3.line.mend()
        outcomes.add(is_saved)
        try:
            found = dict(bridge.load(url))
        except bridge.BridgeError as error:
            assert is_first and not is_saved
            assert "did not finish" in str(error) or isinstance(error, FileNotFoundError)
        else:  # A save can arrive, and the answer to it be lost.
            is_new = is_first or is_saved or np.array_equal(found["a"], new["a"])
            close(found, new if is_new else old, 0)
        bridge.save(url, new)
        close(dict(bridge.load(url)), new, 0)
    assert outcomes == {False, True}
