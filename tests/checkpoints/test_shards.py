"""Sharded safetensors, as `save` and `convert` write them."""

import json
import os
import sys

import numpy as np
import pytest
from helpers import close, refuses
from safetensors.numpy import load_file, save_file
from test_damaged_files import files_limited_to

import bridge
from bridge._cli.main import main

NAME, INDEX = "model.safetensors", "model.safetensors.index.json"


def weights(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal((16, 16), "float32") for name in "abcd"}  # 1 KiB each.


def listed(count):
    return [*(f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)), INDEX]


@pytest.mark.parametrize(
    ("size", "count"), [(2048, 2), ("2KiB", 2), ("2kB", 4), ("0.0031 MB", 2), ("1", 4)]
)
def test_the_layout_is_hugging_faces(size, count, tmp_path):
    bridge.save(tmp_path / NAME, tree := weights(0), max_shard_size=size)
    assert sorted(os.listdir(tmp_path)) == listed(count)
    index = json.loads((tmp_path / INDEX).read_text())
    assert index["metadata"] == {"total_size": 4096}
    close({k: load_file(tmp_path / file)[k] for k, file in index["weight_map"].items()}, tree, 0)
    for path in (tmp_path, tmp_path / NAME, tmp_path / INDEX):
        close(bridge.load(path, into=weights(1)), tree, 0)


@pytest.mark.parametrize("size", [0, -1, True, 1.5, "", "0GB", "5 parsecs", "5G", "-1MB"])
def test_a_bad_size_is_refused(size, tmp_path):
    with refuses(f"{NAME}.*not a size.*500MB"):
        bridge.save(tmp_path / NAME, weights(0), max_shard_size=size)
    assert not os.listdir(tmp_path)


def test_other_formats_are_refused(tmp_path):
    with refuses("a.npz.*only safetensors"):
        bridge.save(tmp_path / "a.npz", weights(0), max_shard_size="5GB")


def test_a_save_removes_what_it_replaces_and_nothing_else(tmp_path):
    save_file(weights(9), tmp_path / (theirs := "model-00001-of-00007.safetensors"))
    for seed, (size, files) in enumerate(
        [
            (None, [NAME]),
            (1024, listed(4)),
            (2048, listed(2)),
            (2048, listed(2)),
            ("5GB", [NAME]),
            (2048, listed(2)),
            (None, [NAME]),
        ]
    ):
        bridge.save(tmp_path / NAME, weights(seed), max_shard_size=size)
        assert set(os.listdir(tmp_path)) == {theirs, *files}
        close(dict(bridge.load(tmp_path / NAME)), weights(seed), 0)


def test_private_shards_stay_private(tmp_path):
    bridge.save(tmp_path / NAME, weights(0))
    (tmp_path / NAME).chmod(0o600)
    for count in (4, 2):
        bridge.save(tmp_path / NAME, weights(0), max_shard_size=4096 // count)
        assert (tmp_path / listed(count)[0]).stat().st_mode & 0o777 == 0o600


def test_files_of_other_tools_stay(tmp_path):
    for name in (NAME, listed(2)[0]):
        save_file(weights(0), tmp_path / name)
        with refuses(f"{name} is in the way", OSError):
            bridge.save(tmp_path / NAME, weights(1), max_shard_size=2048)
        assert os.listdir(tmp_path) == [name]
        (tmp_path / name).rename(kept := tmp_path / "theirs")
        close(load_file(kept), weights(0), 0)
        kept.unlink()
    save_file(weights(0), kept)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys("abcd", "theirs")}))
    with pytest.warns(UserWarning, match="bridge did not write"):
        bridge.save(tmp_path / NAME, weights(1))
    bridge.save(tmp_path / NAME, weights(2), max_shard_size=2048)
    assert set(os.listdir(tmp_path)) == {"theirs", *listed(2)}
    close(dict(bridge.load(tmp_path)), weights(2), 0)


def test_a_failed_write_leaves_the_old_shards(tmp_path):
    bridge.save(tmp_path / NAME, weights(0), max_shard_size=2048)
    with files_limited_to(2**22), refuses("Cannot write", OSError):
        bridge.save(tmp_path / NAME, [np.ones(2), np.ones(2**20)], max_shard_size=2048)
    assert sorted(os.listdir(tmp_path)) == listed(2)
    close(dict(bridge.load(tmp_path)), weights(0), 0)


@pytest.mark.parametrize(("old", "new"), [(2048, 2048), (None, 2048), (2048, None)])
def test_a_whole_checkpoint_is_there_at_every_moment(old, new, tmp_path):
    seen = []

    def look(frame, event, function):
        if event == "c_return" and function in (os.replace, os.rename, os.link, os.unlink):
            found = bridge.load(tmp_path / NAME)
            (seed,) = {int(np.array_equal(found[k], array)) for k, array in weights(1).items()}
            seen.append(seed)

    bridge.save(tmp_path / NAME, weights(0), max_shard_size=old)
    sys.setprofile(look)
    try:
        bridge.save(tmp_path / NAME, weights(1), max_shard_size=new)
    finally:
        sys.setprofile(None)
    assert len(seen) > 3 and seen == sorted(seen) and seen[-1] == 1


def test_convert(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", **weights(0))
    command = f"convert a.npz out/{NAME} --max-shard-size 2KiB".split()
    assert main(command) == 0 and INDEX in capsys.readouterr().out
    assert main(command) == 2 and "--force" in capsys.readouterr().err
    assert main(["convert", f"out/{NAME}", f"out/{NAME}", "--max-shard-size=2048", "--force"]) == 0
    assert (
        main(["convert", "out", "folder", "--format", "safetensors", "--max-shard-size", "1kB"])
        == 0
    )
    assert sorted(os.listdir("folder")) == listed(4)
    assert main(["diff", "a.npz", "folder"]) == 0
