"""One of two processes: trains, saves and loads, and then the second one dies during a save."""

import os
import pathlib
import sys
import threading
import time

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from plans import TRANSPOSE, bytes_read, source, write_plan

import bridge


def build():
    rng = np.random.default_rng(0)
    weights = {"w": rng.normal(size=(16, 16)).astype("float32"), "b": np.ones(16, "float32")}
    return bridge.view(lambda p, x: jax.numpy.tanh(x @ p["w"] + p["b"]), weights)


@jax.jit
def train(model):
    for _ in range(2):
        grads = bridge.grad(lambda m: (m(np.eye(16, dtype="float32")) ** 2).sum())(model)
        model = bridge.map_arrays(lambda path, a, grads=grads: a - 0.1 * grads[path], model)
    return model


def load_through_a_plan(folder, mesh, number):
    rng = np.random.default_rng(0)
    layers = {name: rng.standard_normal((512, 512), "float32") for name in "abcd"}
    a, b, c, d = layers.values()
    expected = {"w": np.stack([np.hstack([a.T, b.T]), np.hstack([c.T, d.T])])}
    fused = [
        [{"op": "concatenate", "axis": 1, "inputs": [source(name, TRANSPOSE) for name in names]}]
        for names in ("ab", "cd")
    ]
    steps = {"w": [{"op": "stack", "axis": 0, "inputs": fused}]}
    plan = bridge.Plan.load(write_plan(folder / f"plan{number}.json", layers, expected, steps))
    bridge.save(path := folder / "layers.safetensors", layers, max_shard_size="2MiB")
    for spec in (P(None, "all"), P(None, None, "all")):
        target = bridge.shard(jax.eval_shape(lambda: expected), mesh, {"w": spec})
        before = bytes_read() if sys.platform == "linux" else None
        loaded = bridge.load(path, into=target, plan=plan)
        assert before is None or bytes_read() - before < 0.55 * expected["w"].nbytes
        for shard in loaded["w"].addressable_shards:
            assert np.array_equal(shard.data, expected["w"][shard.index])
    for name in ("fused.orbax", "fused.npz"):
        bridge.save(folder / name, bridge.load(path, plan=plan))
        assert np.array_equal(bridge.load(folder / name)["w"], expected["w"])


def die_once_saving(folder):
    while not any(folder.glob(".run.orbax.*/*")):
        time.sleep(0.001)
    os._exit(17)


def main(port, number, folder):
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        number,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
    mesh = Mesh(jax.devices(), ("all",))
    model = train(bridge.shard(build(), mesh, {"w": P("all")}))
    for name in ("run.orbax", "run.safetensors"):
        bridge.save(folder / name, model)
        back = bridge.load(folder / name, into=bridge.shard(build(), mesh, {"w": P(None, "all")}))
        assert not back["w"].value.is_fully_addressable
        assert jax.jit(lambda a, b: (a == b).all())(back["w"].value, model["w"].value)
    load_through_a_plan(folder, mesh, number)
    if number == 1:
        threading.Thread(target=die_once_saving, args=[folder]).start()
    bridge.save(folder / "run.orbax", train(model))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3]))
