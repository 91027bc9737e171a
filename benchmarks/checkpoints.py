"""Checkpoint speed and memory beside each format's library: checkpoints.py [MEGABYTES ...]

Each measurement runs in a process of its own, with the file in the page cache.
"""

import json
import os
import statistics
import sys
import tempfile

from measure import cost, result_of, show, start

ARRAYS = 20


def measure(task, suffix, megabytes, folder):
    import jax
    import numpy as np
    import orbax.checkpoint as ocp
    import safetensors.flax
    from flax import serialization

    import bridge
    from bridge._cli.main import main

    path, spare = f"{folder}/in.{suffix}", f"{folder}/out.safetensors"
    shape = (int(megabytes) * 250 // ARRAYS, 1000)
    target = {f"w{i}": jax.ShapeDtypeStruct(shape, "float32") for i in range(ARRAYS)}
    if task in ("prepare", "save", "their save"):
        tree = {
            name: jax.device_put(np.random.default_rng(0).random(shape, "float32"))
            for name in target
        }

    def their_load():
        if suffix == "safetensors":
            return safetensors.flax.load_file(path)
        if suffix == "orbax":
            return ocp.StandardCheckpointer().restore(path)
        with open(path, "rb") as file:
            return jax.device_put(
                serialization.msgpack_restore(file.read())
                if suffix == "msgpack"
                else dict(np.load(file))
            )

    tasks = {
        "prepare": lambda: bridge.save(path, tree),
        "save": lambda: bridge.save(spare, tree),
        "their save": lambda: safetensors.flax.save_file(tree, spare),
        "load": lambda: bridge.load(path, into=target),
        "their load": their_load,
        "convert": lambda: main(["convert", path, spare]),
    }
    bridge.save(f"{folder}/warm.{suffix}", [np.ones(2)])  # So that imports are not measured.
    bridge.load(f"{folder}/warm.{suffix}", into=[np.ones(2)])
    os.sync()
    print(json.dumps(cost(lambda: jax.block_until_ready(tasks[task]()))))
    if os.path.exists(spare):
        os.remove(spare)


def compare(suffix, megabytes, folder):
    def run(task):
        return result_of(start("--measure", task, suffix, megabytes, folder))

    run("prepare")
    size, label = int(megabytes) * 1e6, f"{megabytes} MB {suffix}"
    for task in ("save", "load")[suffix != "safetensors" :]:
        pairs = [
            (run(task), run(f"their {task}")) for _ in range(3 if suffix == "safetensors" else 1)
        ]
        show(
            f"{label}: {task} time / its library's",
            statistics.median(a[0] / b[0] for a, b in pairs),
        )
    show(
        f"{label}: peak memory of a load / weights",
        pairs[0][0][1] / size,
        f"library {pairs[0][1][1] / size:.2f}",
    )
    if suffix != "orbax":
        show(
            f"{label}: peak memory of convert / largest array", run("convert")[1] / (size / ARRAYS)
        )


if sys.argv[1:2] == ["--measure"]:
    measure(*sys.argv[2:])
else:
    for megabytes in sys.argv[1:] or ["200", "2000"]:
        for suffix in ("safetensors", "msgpack", "npz", "orbax"):
            with tempfile.TemporaryDirectory() as folder:
                compare(suffix, megabytes, folder)
