"""Plans that are written out, and what a process reads."""

import json
import pathlib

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
