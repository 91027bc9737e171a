"""A large chunk of an Orbax array is read part by part, and gives what Orbax was given."""

import pathlib

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from helpers import refuses
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from plans import TRANSPOSE, bytes_read, counts_reads, part, source, write_plan
from safetensors.numpy import load_file

import bridge
from bridge._cli.main import main

SIDE = 2304  # In float32, a square of 21 MB.


def matrix(*shape, dtype="float32"):
    return np.random.default_rng(0).random(shape, "float32").astype(dtype)


def orbax_save(path, w, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, {"w": w})


def plan_for(tmp_path, w, expected, steps):
    return str(write_plan(tmp_path / "plan.json", {"w": w}, {"v": expected}, {"v": steps}))


def converted(place, tmp_path, plan):
    out = tmp_path / "out.safetensors"
    assert main(["convert", str(place), str(out), "--plan", plan]) == 0
    return load_file(out)["v"]


@counts_reads
@pytest.mark.parametrize("use_compression", [True, False])
@pytest.mark.parametrize(("use_zarr3", "use_ocdbt"), [(False, False), (False, True), (True, True)])
def test_only_the_start_is_read_for_the_first_rows(use_compression, use_zarr3, use_ocdbt, tmp_path):
    options = {"use_compression": use_compression, "use_zarr3": use_zarr3, "use_ocdbt": use_ocdbt}
    orbax_save(tmp_path / "a", w := matrix(SIDE, SIDE), **options)
    plan = plan_for(tmp_path, w, w[:8], source("w", part(0, 0, 8)))
    checkpoint = bridge.load(tmp_path / "a", plan=plan)
    before = bytes_read()
    assert np.array_equal(checkpoint["v"], w[:8])
    assert bytes_read() - before < w.nbytes / 4
    plan = plan_for(tmp_path, w, w.T, source("w", TRANSPOSE))
    assert np.array_equal(converted(tmp_path / "a", tmp_path, plan), w.T)


@pytest.mark.parametrize("use_zarr3", [True, False])
@pytest.mark.parametrize("spec", [P("two"), P(None, "two")])
@pytest.mark.slow
def test_large_shards_load_in_another_layout(spec, use_zarr3, tmp_path):
    w, two = matrix(2 * SIDE, 2 * SIDE, dtype="bfloat16"), Mesh(jax.devices()[:2], ("two",))
    orbax_save(tmp_path / "a", jax.device_put(w, NamedSharding(two, spec)), use_zarr3=use_zarr3)
    mesh = Mesh(np.reshape(jax.devices(), (2, -1)), ("rows", "columns"))
    target = bridge.shard(jax.eval_shape(lambda: {"w": w}), mesh, {"*": P("rows", "columns")})
    assert np.array_equal(bridge.load(tmp_path / "a", into=target)["w"], w)


def test_several_chunks_in_one_file_with_an_edge_and_a_gap(tmp_path):
    w = matrix(2 * SIDE + 5, SIDE)
    w[SIDE : 2 * SIDE] = 0
    orbax_save(tmp_path / "a", w[:1], use_zarr3=True, use_ocdbt=False)
    index = tmp_path / "a/_METADATA"
    index.write_text(index.read_text().replace('fill_value": true', 'fill_value": false'))
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/a/w"}
    layout = ts.ChunkLayout(read_chunk_shape=(SIDE, SIDE), write_chunk_shape=(4 * SIDE, SIDE))
    options = {"shape": w.shape, "dtype": w.dtype, "chunk_layout": layout}
    ts.open(spec, create=True, delete_existing=True, **options).result().write(w).result()
    plan = plan_for(tmp_path, w, w.T, source("w", TRANSPOSE))
    assert np.array_equal(converted(tmp_path / "a", tmp_path, plan), w.T)


@pytest.mark.parametrize("is_shuffled", [False, True], ids=["from two places", "shuffled"])
@pytest.mark.slow
def test_rows_out_of_order_are_fetched_once(is_shuffled, web, tmp_path):
    orbax_save(web.folder / "run", w := matrix(8 * SIDE, SIDE))
    halves = [source("w", part(0, at, at + 4 * SIDE)) for at in (4 * SIDE, 0)]
    steps, expected = (
        [{"op": "stack", "axis": 2, "inputs": halves}],
        np.stack(np.split(w, 2)[::-1], 2),
    )
    if is_shuffled:
        order = np.random.default_rng(0).permutation(len(w))
        steps, expected = (
            source("w", {"op": "take", "axis": 0, "indices": order.tolist()}),
            w[order],
        )
    plan = plan_for(tmp_path, w, expected, steps)
    assert np.array_equal(bridge.load(f"{web.url}/run/", plan=plan)["v"], expected)
    assert web.line.downloaded < 1.1 * w.nbytes


@pytest.mark.parametrize("use_compression", [True, False])
@pytest.mark.parametrize("damage", ["cut", "doubled", "lost"])
@pytest.mark.slow
def test_a_damaged_chunk_is_refused(damage, use_compression, tmp_path):
    w = matrix(SIDE, SIDE)
    orbax_save(tmp_path / "a", w, use_ocdbt=False, use_compression=use_compression)
    data = (file := tmp_path / "a/w/0.0").read_bytes()
    file.unlink()
    if damage != "lost":
        file.write_bytes(data[:-100] if damage == "cut" else 2 * data)
    with refuses("Cannot read .*a as an Orbax checkpoint"):
        bridge.save(tmp_path / "out.safetensors", bridge.load(tmp_path / "a"))
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize(("use_zarr3", "use_ocdbt"), [(False, False), (False, True), (True, True)])
@pytest.mark.slow
def test_on_a_web_server(use_zarr3, use_ocdbt, web, tmp_path):
    w = matrix(SIDE, SIDE)
    orbax_save(web.folder / "run", w, use_zarr3=use_zarr3, use_ocdbt=use_ocdbt)
    plan = plan_for(tmp_path, w, w.T, source("w", TRANSPOSE))
    assert np.array_equal(converted(f"{web.url}/run/", tmp_path, plan), w.T)
    assert web.line.downloaded < 1.1 * w.nbytes


def write_calls():
    return int(pathlib.Path("/proc/self/io").read_text().split()[7])


@counts_reads
@pytest.mark.parametrize("count", [1, 6], ids=["one large chunk", "several small ones"])
@pytest.mark.slow
def test_a_first_axis_that_becomes_the_last_is_not_written_value_by_value(count, tmp_path):
    stacked = matrix(6, 1024, 1024)
    arrays = dict(zip("abcdef", stacked, strict=True)) if count > 1 else {"w": stacked}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).save(tmp_path / "a", arrays)
    steps = [{"op": "stack", "axis": 2, "inputs": [source(name) for name in arrays]}]
    steps = steps if count > 1 else source("w", {"op": "transpose", "axes": [1, 2, 0]})
    expected = np.moveaxis(stacked, 0, 2)
    plan = write_plan(tmp_path / "plan.json", arrays, {"v": expected}, {"v": steps})
    before = write_calls()
    assert np.array_equal(converted(tmp_path / "a", tmp_path, str(plan)), expected)
    assert write_calls() - before < 1000
