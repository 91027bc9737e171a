"""Orbax folders of every age load, and from a run's folder, the step that its library picks."""

import json
import pathlib
import shutil
import warnings

import flax.linen as nn
import jax
import msgpack
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from flax.training import checkpoints
from helpers import FIXTURES, close, normal, refuses
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from plans import bytes_read, counts_reads
from safetensors.numpy import save_file

import bridge

OLD_RELEASES = FIXTURES / "old_orbax"
OLD_FOLDERS = sorted(file.with_suffix("") for file in OLD_RELEASES.glob("*/*.npz"))


def orbax_save(path, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)


@pytest.mark.parametrize("folder", OLD_FOLDERS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_old_folders_give_what_their_release_restores(folder):
    expected = {}
    for label, array in np.load(f"{folder}.npz").items():
        path, dtype = label.split(" ")
        expected[path] = array.astype(dtype)
    found = {
        "/".join(map(str, item.spelling)): item.read()
        for item in bridge.load(folder).stored.values()
    }
    assert sorted(found) == sorted(expected)
    for path, array in expected.items():
        assert found[path].dtype == array.dtype and np.array_equal(found[path], array), path


@pytest.mark.filterwarnings("ignore:.*skipped what is not part")
@pytest.mark.parametrize("release", ["0.2.7", "0.5.20"])
def test_an_old_train_state_loads_into_its_model(release):
    net, x = nn.Sequential([nn.Dense(4), nn.Dense(4)]), normal(0, 2, 4)
    folder = OLD_RELEASES / release / "train_state"
    variables = bridge.load(folder, into=net.init(jax.random.key(0), x))
    saved, y = np.load(f"{folder}.npz"), x
    for layer in ("params/layers_0", "params/layers_1"):
        y = y @ saved[f"{layer}/kernel float32"] + saved[f"{layer}/bias float32"]
    close(net.apply(variables, x), y)


@pytest.mark.parametrize(
    ("folder", "lost"),
    [
        ("0.2.7/sharded", "checkpoint_1/w/1.0"),
        ("0.2.7/zarr", "list.1/.zarray"),
        ("0.2.7/ocdbt", "manifest.ocdbt"),
        ("0.5.20/mixed", "checkpoint"),
    ],
)
def test_an_old_folder_that_lost_a_file_is_refused(folder, lost, tmp_path):
    shutil.copytree(OLD_RELEASES / folder, path := tmp_path / "a")
    (path / lost).unlink()
    with refuses("Cannot read"):
        dict(bridge.load(path))


def test_a_placeholder_stays_in_its_folder(tmp_path):
    shutil.copytree(OLD_RELEASES / "0.2.7/zarr", tmp_path / "other")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/checkpoint").write_bytes(msgpack.packb({"w": "PLACEHOLDER://../other/count"}))
    with refuses("leaves its folder"):
        bridge.load(tmp_path / "a")


def test_tuples_in_an_aggregate_file(tmp_path):
    tree = {"pair": (np.asarray(normal(0, 3)), (np.array(2), np.asarray(normal(1, 2))))}
    (tmp_path / "checkpoint").write_bytes(ocp.msgpack_utils.msgpack_serialize(tree))
    close(list(bridge.load(tmp_path).values()), jax.tree.leaves(tree), 0)


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
def test_todays_layouts(use_ocdbt, use_zarr3, tmp_path):
    arrays = {"a/b": normal(0, 4, 4), "zeros": np.zeros(3, "float32"), "key": jax.random.key(1)}
    tree = {**arrays, "name": "adam", "none": None}
    orbax_save(tmp_path / "a", tree, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    target = {"a": {"b": arrays["a/b"]}, "zeros": arrays["zeros"], "key": arrays["key"]}
    close(bridge.load(tmp_path / "a", into=jax.eval_shape(lambda: target)), target, 0)


def test_leaves_of_a_custom_handler_are_never_dropped_unseen(tmp_path):
    orbax_save(path := tmp_path / "a", {"w": normal(0, 2), "text": "adam"})
    index = json.loads((path / "_METADATA").read_text())
    for entry in index["tree_metadata"].values():
        entry["value_metadata"]["value_type"] = "Mine"
    (path / "_METADATA").write_text(json.dumps(index))
    with pytest.warns(bridge.BridgeWarning, match=r"left out .* text \(Mine\)"):
        close(dict(bridge.load(path)), {"w": normal(0, 2)}, 0)


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Fills a folder with steps of the given names. Each holds its place among the names."""
    saved = tmp_path_factory.mktemp("steps")
    for i in range(4):
        orbax_save(saved / str(i), {"which": np.array(i)})

    def fill(folder, names, item=""):
        for i, name in enumerate(names):
            shutil.copytree(saved / str(i), folder / name / item)

    return fill


def picked(folder, names, warning=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        name = names[int(bridge.load(folder)["which"])]
    said = [str(each.message) for each in caught if each.category is bridge.BridgeWarning]
    assert len(said) == (warning is not None) and all(warning in text for text in said)
    return name


@pytest.mark.parametrize(
    ("names", "options", "warning"),
    [
        (["9", "10", "best", "11.orbax-checkpoint-tmp-3"], {}, None),
        (["10", "20", "ema_20"], {}, "reading 20, as a CheckpointManager would, and not ema_20"),
        (["10", "ema_30", "ema_5", "20.5"], {}, "not ema_30"),
        (["10", "0020"], {}, "not 0020"),
        (["0999", "1000", "0005"], {"step_format_fixed_length": 4}, None),
        (["my_step_9", "my_step_10"], {"step_prefix": "my_step"}, None),
    ],
)
def test_a_managers_latest_step(names, options, warning, numbered, tmp_path):
    numbered(tmp_path, names, "default")
    (tmp_path / "99").write_text("a file")
    (tmp_path / "logs_100").mkdir()
    options = ocp.CheckpointManagerOptions(read_only=True, **options)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        expected = manager.restore(manager.latest_step(), args=ocp.args.PyTreeRestore())
    assert picked(tmp_path, names, warning) == names[int(expected["which"])]


@pytest.mark.parametrize("kind", ["folders", "files"])
@pytest.mark.parametrize(
    ("steps", "prefix", "warning"),
    [
        (["1", "2.5"], "checkpoint_", None),
        (["9", "10", "tmp"], "checkpoint_", None),
        (["-3", "-0.5", "-1"], "checkpoint_", None),
        (["1e-05", "0.001", "2e-06"], "checkpoint_", None),
        (["0.25", "0.5", "0.125"], "loss_", None),
        (["10", "best"], "checkpoint_", "reading checkpoint_best, as Flax would"),
        (["10", "ema_5", "ema_7"], "checkpoint_", "and not checkpoint_10"),
    ],
)
def test_flaxs_latest_step(steps, prefix, warning, kind, numbered, tmp_path):
    names = [prefix + step for step in steps]
    if kind == "folders":
        numbered(tmp_path, names)
    else:
        for i, name in enumerate(names):
            (tmp_path / name).write_bytes(serialization.to_bytes({"which": np.array(i)}))
    expected = pathlib.Path(checkpoints.latest_checkpoint(tmp_path, prefix)).name
    assert picked(tmp_path, names, warning) == expected


@pytest.mark.parametrize(
    "names",
    [["online_10", "target_20"], ["5", "checkpoint_7"], ["seed_0/10", "seed_1/10"], ["0/5", "1/5"]],
)
def test_two_series_are_never_chosen_between(names, numbered, tmp_path):
    numbered(tmp_path, names)
    with refuses("several series.*Name the one to read") as caught:
        bridge.load(tmp_path)
    assert all(name.partition("/")[0] in str(caught.value) for name in names)


def test_an_empty_latest_step_is_not_passed_over(numbered, tmp_path):
    numbered(tmp_path, ["1"])
    (tmp_path / "2").mkdir()
    with refuses("/2 is neither"):
        bridge.load(tmp_path)


def test_items_keep_their_names(tmp_path):
    trees = {"model_0": {"w": normal(0, 2)}, "model_1": {"w": normal(1, 2)}}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        manager.save(1, args=ocp.args.Composite(**items))
    close(bridge.load(tmp_path / "run", into=trees), trees, 0)
    trees = {"best": trees["model_0"], "last": trees["model_1"]}
    for name, tree in trees.items():
        bridge.save(tmp_path / "ours" / name, tree)
    close(bridge.load(tmp_path / "ours", into=trees), trees, 0)


def test_a_safetensors_folder_is_not_taken_for_orbax(tmp_path):
    save_file({"w": np.asarray(normal(0, 2))}, tmp_path / "model.safetensors")
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt"')
    (tmp_path / "logs_1").mkdir()
    close(dict(bridge.load(tmp_path)), {"w": normal(0, 2)}, 0)


@counts_reads
def test_opening_reads_the_index_once(tmp_path):
    orbax_save(path := tmp_path / "a", {f"w{i}": np.full(2, i) for i in range(300)})
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    bridge.load(path)
    before = bytes_read()
    assert [int(array[0]) for array in bridge.load(path).values()].count(299) == 1
    assert bytes_read() - before < size


@pytest.mark.parametrize("spec", [P("all"), P(None, "all"), P()])
def test_shards_load_in_any_layout(spec, tmp_path):
    mesh = Mesh(jax.devices(), ("all",))
    tree = {f"w{i}": normal(i, 64, 64) for i in range(20)}
    orbax_save(tmp_path / "a", jax.device_put(tree, NamedSharding(mesh, P("all"))))
    target = bridge.shard(jax.eval_shape(lambda: tree), mesh, {"*": spec})
    loaded = bridge.load(tmp_path / "a", into=target)
    assert loaded["w0"].sharding.spec == spec
    close(loaded, tree, 0)
