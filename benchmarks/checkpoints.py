"""Checkpoint speed and memory beside each format's library.

    checkpoints.py [FORMAT ...] [MEGABYTES ...]

Each load and save runs in a process of its own, with the file in the page cache.
"""

import json
import os
import statistics
import sys
import tempfile
import time

from measure import cost, ratio, result_of, show, start

ARRAYS = 20
FORMATS = ("safetensors", "msgpack", "npz", "orbax")
REPEATS = {"safetensors": 3, "orbax": 6}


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
    if suffix == "orbax":
        ocp.StandardCheckpointer().restore(f"{folder}/warm.orbax")
    os.sync()
    before = time.process_time()
    seconds, peak = cost(lambda: jax.block_until_ready(tasks[task]()))
    print(json.dumps([seconds, peak, time.process_time() - before]))
    if os.path.exists(spare):
        os.remove(spare)


def compare(suffix, megabytes, folder):
    def run(task):
        return result_of(start("--measure", task, suffix, megabytes, folder))

    run("prepare")
    size, label = int(megabytes) * 1e6, f"{megabytes} MB {suffix}"
    for task in ("save", "load")[suffix != "safetensors" :]:
        # Each goes first in turn, so that neither always finds the machine as the other left it.
        pairs = [
            (run(task), run(f"their {task}")) if i % 2 else (run(f"their {task}"), run(task))[::-1]
            for i in range(REPEATS.get(suffix, 1))
        ]
        show(
            f"{label}: {task} time / its library's",
            statistics.median(a[0] / b[0] for a, b in pairs),
            f"in CPU time {statistics.median(a[2] / b[2] for a, b in pairs):.2f}",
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


def compare_opening(folder):
    import numpy as np
    import orbax.checkpoint as ocp

    import bridge

    for count in (1000, 5000):
        tree = {f"layer{i}": {"w": np.full(4, i, "float32")} for i in range(count)}
        ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(f"{folder}/{count}", tree)

    def opening(count):
        return lambda: bridge.load(f"{folder}/{count}")

    def their_opening():
        return ocp.StandardCheckpointer().metadata(f"{folder}/5000")

    show("orbax: opening 5,000 arrays / 1,000", ratio(opening(5000), opening(1000), 7), "about 5")
    show("orbax: opening 5,000 arrays / its library's", ratio(opening(5000), their_opening, 3))


if sys.argv[1:2] == ["--measure"]:
    measure(*sys.argv[2:])
else:
    suffixes = [word for word in sys.argv[1:] if word in FORMATS] or FORMATS
    for megabytes in [word for word in sys.argv[1:] if word not in FORMATS] or ["200", "2000"]:
        for suffix in suffixes:
            with tempfile.TemporaryDirectory() as folder:
                compare(suffix, megabytes, folder)
    if "orbax" in suffixes:
        with tempfile.TemporaryDirectory() as folder:
            compare_opening(folder)
