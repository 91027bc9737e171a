"""Converting through a plan beside a hand-written script: streaming.py [LAYERS [DTYPE]]

The checkpoint is Llama-shaped; with the default five layers, its embedding is 23% of it. One plan
goes from a list of layers to scanned ones with fused qkv and gate/up, and transposes every matrix.
The other goes back. Each measurement runs in a process of its own, with the file in the page cache.
Linux only.
"""

import contextlib
import io
import json
import os
import shutil
import socket
import statistics
import sys
import tempfile

import ml_dtypes  # noqa: F401  (It gives NumPy the name bfloat16.)
import numpy as np
from measure import cost, result_of, show, start
from safetensors.numpy import load_file, save_file

WIDTH, KEYS, HIDDEN, WORDS = 2048, 512, 5632, 32000
GROUPS = {
    "qkv": {"q": WIDTH, "k": KEYS, "v": KEYS},
    "out": {"o": WIDTH},
    "gate_up": {"gate": HIDDEN, "up": HIDDEN},
    "down": {"down": WIDTH},
}
REPEATS = 3


def inputs_of(group):
    return HIDDEN if group == "down" else WIDTH


def to_scanned(arrays, layers):
    result = {"embed": np.ascontiguousarray(arrays["embed"].T)}
    result["norm"] = np.stack([arrays[f"layers.{i}.norm"] for i in range(layers)])
    for group, parts in GROUPS.items():
        fused = [
            np.concatenate([arrays[f"layers.{i}.{name}"].T for name in parts], 1)
            for i in range(layers)
        ]
        result[group] = np.ascontiguousarray(np.stack(fused))
    return result


def to_list(arrays, layers):
    result = {"embed": np.ascontiguousarray(arrays["embed"].T)}
    for i in range(layers):
        result[f"layers.{i}.norm"] = arrays["norm"][i]
        for group, parts in GROUPS.items():
            pieces = np.split(arrays[group][i], np.cumsum(list(parts.values()))[:-1], 1)
            for name, piece in zip(parts, pieces, strict=True):
                result[f"layers.{i}.{name}"] = np.ascontiguousarray(piece.T)
    return result


def prepare(folder, layers, dtype):
    """The list checkpoint, and a plan for each direction. Returns the checkpoint's size."""
    listed, scanned, forth, back = {}, {}, {}, {}
    transpose = {"op": "transpose", "axes": [1, 0]}

    def source(name):
        return {"op": "source", "path": name}

    def part(axis, begin, size):
        return {"op": "part", "axis": axis, "start": begin, "stop": begin + size}

    def stack(inputs):
        return [{"op": "stack", "axis": 0, "inputs": inputs}]

    listed["embed"], scanned["embed"] = [WORDS, WIDTH], [WIDTH, WORDS]
    forth["embed"] = back["embed"] = [source("embed"), transpose]
    scanned["norm"] = [layers, WIDTH]
    forth["norm"] = stack([[source(f"layers.{i}.norm")] for i in range(layers)])
    for i in range(layers):
        listed[name := f"layers.{i}.norm"] = [WIDTH]
        back[name] = [source("norm"), part(0, i, 1), {"op": "reshape", "shape": [WIDTH]}]
    for group, parts in GROUPS.items():
        scanned[group], fused = [layers, inputs_of(group), sum(parts.values())], []
        for i in range(layers):
            pieces, begin = [], 0
            for short, size in parts.items():
                listed[name := f"layers.{i}.{short}"] = [size, inputs_of(group)]
                pieces.append([source(name), transpose])
                matrix = {"op": "reshape", "shape": [inputs_of(group), size]}
                back[name] = [source(group), part(0, i, 1), part(2, begin, size), matrix, transpose]
                begin += size
            fused.append([{"op": "concatenate", "axis": 1, "inputs": pieces}])
        forth[group] = stack(fused)
    slot = {"dtype": dtype, "collection": "params"}
    for name, old, new, steps in (
        ("scanned", listed, scanned, forth),
        ("list", scanned, listed, back),
    ):
        plan = {
            "format": "bridge-plan",
            "version": 1,
            "sources": {path: {"shape": old[path], **slot} for path in old},
            "targets": {path: {"shape": new[path], **slot, "steps": steps[path]} for path in new},
            "requires": [],
        }
        with open(f"{folder}/to_{name}.json", "w") as file:
            json.dump(plan, file)
    rng = np.random.default_rng(0)
    arrays = {name: rng.random(shape, "float32").astype(dtype) for name, shape in listed.items()}
    save_file(arrays, f"{folder}/list.safetensors")
    save_file(to_scanned(arrays, layers), f"{folder}/scanned.safetensors")
    return sum(array.nbytes for array in arrays.values())


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


def report(function):
    os.sync()
    before = bytes_read()
    print(json.dumps([*cost(function), bytes_read() - before]))


def by_hand(old, new, direction, layers):
    function = to_scanned if direction == "scanned" else to_list
    report(lambda: save_file(function(load_file(old), int(layers)), new))


def convert(old, new, plan):
    import bridge
    from bridge._cli.main import main

    # So that imports are not measured.
    for path in (old, new):
        folder, name = os.path.split(path)
        bridge.save(f"{folder}/warm.{name}", [np.ones(2)])
        main(["show", f"{folder}/warm.{name}"])
    report(lambda: main(["convert", old, new, "--plan", plan]))


def load(address, number, old, plan):
    import jax
    from jax.sharding import Mesh
    from jax.sharding import PartitionSpec as P

    import bridge

    jax.distributed.initialize(
        address,
        2,
        int(number),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    with open(plan) as file:
        slots = json.load(file)["targets"]
    # Columns are sharded, which scatters a process's bytes most in the list of layers.
    target = bridge.shard(
        {path: jax.ShapeDtypeStruct(slot["shape"], slot["dtype"]) for path, slot in slots.items()},
        Mesh(jax.devices(), ("all",)),
        {lambda _, a, n=n: a.ndim == n: P(*[None] * (n - 1), "all") for n in (1, 2, 3)},
    )
    bridge.load(old)
    report(lambda: bridge.load(old, into=target, plan=plan))


def remove(path):
    shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)


def command(*arguments):
    from bridge._cli.main import main

    with contextlib.redirect_stdout(io.StringIO()):
        assert main(arguments) == 0


def load_in_two(label, source, plan, size):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [start("--run", "load", address, number, source, plan) for number in (0, 1)]
    _, peak, read = np.max([result_of(process) for process in processes], 0)
    show(f"{label}, two processes: peak memory of each / weights", peak / size, "at most 0.65")
    show(f"{label}, two processes: bytes read by each / weights", read / size)


def compare(folder, layers, size, old, new):
    import bridge

    source, plan = f"{folder}/{old}.safetensors", f"{folder}/to_{new}.json"
    output, label = f"{folder}/out.safetensors", f"{old} to {new}"

    def run(task, source, output, *arguments, check=False):
        result = result_of(start("--run", task, source, output, *arguments))
        if check:  # Against what the script gives.
            command("diff", output, f"{folder}/{new}.safetensors")
        remove(output)
        return result

    pairs = [
        (
            run("convert", source, output, plan, check=not i),
            run("by_hand", source, output, new, layers),
        )
        for i in range(REPEATS)
    ]
    ours, theirs = (np.median(side, 0) for side in zip(*pairs, strict=True))
    ratio = statistics.median(a[0] / b[0] for a, b in pairs)
    show(f"{label}: time / the script's", ratio, f"at most 2; {ours[0]:.1f} s, {theirs[0]:.1f} s")
    peak = max(a[1] for a, _ in pairs) / size
    show(f"{label}: peak memory / weights", peak, f"at most 0.15; script {theirs[1] / size:.2f}")
    show(f"{label}: bytes read / weights", ours[2] / size)

    load_in_two(label, source, plan, size)

    for name in ("msgpack", "npz", "orbax", "whole.orbax"):
        copy, suffix = f"{folder}/copy.{name}", name.rpartition(".")[2]
        if name == suffix:
            command("convert", source, copy)
        else:  # Given arrays in memory, Orbax stores each as one chunk.
            bridge.save(copy, load_file(source))
        seconds, peak, read = run("convert", copy, f"{folder}/out.{suffix}", plan, check=True)
        show(
            f"{label}, {name} to {suffix}: peak memory / weights",
            peak / size,
            f"{seconds:.1f} s; bytes read {read / size:.2f}",
        )
        if suffix == "orbax":
            load_in_two(f"{label}, {name}", copy, plan, size)
        remove(copy)


def run_all(layers="5", dtype="float32"):
    with tempfile.TemporaryDirectory() as folder:
        size = prepare(folder, int(layers), dtype)
        print(f"{size / 1e9:.2f} GB of {dtype} in {layers} layers")
        compare(folder, layers, size, "list", "scanned")
        compare(folder, layers, size, "scanned", "list")


if sys.argv[1:2] == ["--run"]:
    {"by_hand": by_hand, "convert": convert, "load": load}[sys.argv[2]](*sys.argv[3:])
else:
    run_all(*sys.argv[1:])
