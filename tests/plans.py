"""Plans that are written out, and what a process reads."""

import json
import pathlib

import numpy as np
import pytest

counts_reads = pytest.mark.skipif(
    not pathlib.Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read"
)
TRANSPOSE = {"op": "transpose", "axes": [1, 0]}


def bytes_read():
    return int(pathlib.Path("/proc/self/io").read_text().split()[1])


def source(path, *steps):
    return [{"op": "source", "path": path}, *steps]


def part(axis, start, stop):
    return {"op": "part", "axis": axis, "start": start, "stop": stop}


def reshape(*shape):
    return {"op": "reshape", "shape": list(shape)}


def write_plan(path, sources, targets, steps, requires=()):
    def slot(array):
        return {"shape": list(array.shape), "dtype": str(array.dtype), "collection": "params"}

    plan = {
        "format": "bridge-plan",
        "version": 1,
        "sources": {name: slot(array) for name, array in sources.items()},
        "targets": {name: {**slot(targets[name]), "steps": steps[name]} for name in steps},
        "requires": list(requires),
    }
    pathlib.Path(path).write_text(json.dumps(plan))
    return path


def rearranged(arrays, seed):
    rng = np.random.default_rng(seed)
    mixed = np.stack(arrays, 0)
    for _ in range(rng.integers(1, 6)):
        axis = int(rng.integers(mixed.ndim))
        size, lead = mixed.shape[axis], (slice(None),) * axis
        low, high = mixed[(*lead, slice(size // 2))], mixed[(*lead, slice(size // 2, None))]
        mixed = [
            mixed.transpose(rng.permutation(mixed.ndim)),
            np.flip(mixed, [axis]),
            mixed.reshape(rng.permutation(mixed.shape)),
            np.concatenate([high, low], axis),
            high,
            mixed[(*lead, rng.permutation(size))],
            np.stack([mixed, mixed], axis),
            np.broadcast_to(mixed, (2, *mixed.shape)),
        ][rng.integers(8)]
    return mixed
