"""A region of a recipe's result is that part of what NumPy gives for the whole recipe."""

import math
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from bridge._checkpoints.streaming import stream
from bridge._core import boxes
from bridge._core.lazy import Lazy, Origin
from bridge._plan import steps as recipes
from bridge._plan.regions import lazy_result


class Sources:
    """Random arrays that count how often each of their elements is read."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.arrays, self.lazy, self.counts = {}, {}, {}

    def new(self, shape, dtype="float32", **facts):
        name = str(len(self.arrays))
        array = self.arrays[name] = np.asarray(self.rng.uniform(1, 4, shape)).astype(dtype)
        counts = self.counts[name] = np.zeros(shape, int)

        def read(box):
            counts[boxes.index(box)] += 1
            return array[boxes.index(box)].copy()

        self.lazy[name] = Lazy.reading(Origin(array.shape, array.dtype, read, **facts))
        return [{"op": "source", "path": name}]

    def run(self, steps):
        return np.asarray(recipes.run(steps, self.arrays.__getitem__, np))

    def below(self, size):
        return int(self.rng.integers(size))

    def span(self, size):
        return range(start := self.below(size), start + 1 + self.below(size - start))

    def factors(self, size):
        shape = []
        for _ in range(self.below(4)):
            shape.append(int(self.rng.choice([n for n in range(1, size + 1) if size % n == 0])))
            size //= shape[-1]
        return [*shape, size]

    def like(self, shape):
        dtype = ["float32", "float32", ml_dtypes.bfloat16, "float16", "int32"][self.below(5)]
        if self.below(6) == 0:
            return [{"op": "full", "shape": list(shape), "value": 1.5}]
        return [*self.new(shape[::-1], dtype), transpose(*range(len(shape))[::-1])]

    def grown(self, steps):
        """`steps` with one more random operation."""
        shape = self.run(steps).shape
        if not shape:
            return [*steps, reshape(1, 1)]
        axis = self.below(2 * len(shape)) - len(shape)
        size, span = shape[axis], self.span(shape[axis])
        narrow = [1 if self.below(3) == 0 else n for n in shape][self.below(len(shape)) :]
        other = [self.below(4) + 1 if i == axis % len(shape) else n for i, n in enumerate(shape)]
        letters = "abcdefghijklmnop"[: len(shape)]
        kept = "".join(self.rng.permutation(list(letters.replace(letters[axis], "z"))))
        moves = [
            reshape(*self.factors(math.prod(shape))),
            reshape(*self.factors(math.prod(shape))[:-1], -1),
            transpose(*self.rng.permutation(len(shape)).tolist()),
            part(axis, span.start, span.stop),
            {"op": "flip", "axes": [axis]},
            {"op": "take", "axis": axis, "indices": self.rng.integers(size, size=5).tolist()},
            {"op": "broadcast", "shape": [2, *(3 if n == 1 else n for n in shape)]},
            {"op": "total", "axes": [axis]},
            {"op": ["scale", "shift", "power", "at_least"][self.below(4)], "value": 1.5},
        ]
        joins = [
            {"op": "concatenate", "axis": axis, "inputs": [self.like(other), steps, steps]},
            {"op": "stack", "axis": axis, "inputs": [steps, self.like(shape)]},
            {"op": ["add", "multiply"][self.below(2)], "inputs": [self.like(narrow), steps]},
            {"op": "debias", "momentum": 0.5, "inputs": [steps, self.new((), "int32")]},
            {
                "op": "einsum",
                "subscripts": f"{letters},{letters[axis]}z->{kept}",
                "inputs": [steps, self.like([size, 3])],
            },
        ]
        i = self.below(len(moves) + len(joins))
        return [*steps, moves[i]] if i < len(moves) else [joins[i - len(moves)]]

    def streamed(self, every, limit):
        arrays = [lazy_result(steps, self.lazy) for steps in every]
        found = [np.zeros(array.shape, array.dtype) for array in arrays]
        sizes = []
        for i, box, value in stream([(a, boxes.whole(a.shape)) for a in arrays], limit):
            found[i][boxes.index(box)] += value
            sizes.append(value.size)
        for steps, value in zip(every, found, strict=True):
            same(value, self.run(steps), steps)
        return max(sizes)


def reshape(*shape):
    return {"op": "reshape", "shape": list(shape)}


def transpose(*axes):
    return {"op": "transpose", "axes": list(axes)}


def part(axis, start, stop):
    return {"op": "part", "axis": axis, "start": start, "stop": stop}


def same(found, expected, steps):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), steps
    # A sum over part of an array may be taken in another order.
    is_summed = any(step["op"] in ("einsum", "total") for step in recipes.walk(steps))
    assert np.allclose(found.astype(float), expected.astype(float), 1e-5 * is_summed, 0), steps


def region_of(array, box):
    return array.region(box).compute(lambda origin, part: origin.read(part))


def test_random_recipes():
    seen = Counter()
    for seed in range(400):
        sources = Sources(seed)
        shape = [[1, 2, 4, 6, 6][sources.below(5)] for _ in range(sources.below(4))]
        steps = sources.like(shape)
        for _ in range(1 + sources.below(5)):
            steps, before = sources.grown(steps), steps
            try:
                sources.run(steps)
            except TypeError:  # NumPy has no common type for some pairs of dtypes.
                steps = before
        recipes.check(steps)
        seen.update(step["op"] for step in recipes.walk(steps))
        expected, array = sources.run(steps), lazy_result(steps, sources.lazy)
        for _ in range(5):
            box = tuple(map(sources.span, expected.shape))
            same(region_of(array, box), expected[boxes.index(box)], steps)
        sources.streamed([steps], expected.size // 4 + 1)
    assert len(seen) == 19 and min(seen.values()) > 10, seen


def test_large_scattered_pieces_are_read_alone():
    sources = Sources(0)
    heads = [*sources.new((4 * 3 * 64, 256)), reshape(4, 3, 64, 256), part(1, 1, 2)]
    rows = [*sources.new((512, 256)), {"op": "take", "axis": 0, "indices": [*range(400, 500)] * 2}]
    rows[-1]["indices"][:100] = range(100)
    for steps, counts in zip((heads, rows), sources.counts.values(), strict=True):
        array = lazy_result(steps, sources.lazy)
        same(region_of(array, boxes.whole(array.shape)), sources.run(steps), steps)
        assert counts.sum() == math.prod(array.shape)


def test_an_operation_without_a_rule_is_computed_whole(monkeypatch):
    added = {
        "table": (lambda np, shape, values: np.reshape(values, shape), ["shape", "values"]),
        "running": (lambda np, x, axis: np.cumsum(x, axis), ["x", "axis"]),
    }
    for name, (function, parameters) in added.items():
        monkeypatch.setitem(recipes.FUNCTIONS, name, function)
        monkeypatch.setitem(recipes.PARAMETERS, name, parameters)
    sources = Sources(0)
    table = [{"op": "table", "shape": [1, 4], "values": [1.0, 2.0, 3.0, 4.0]}]
    running = [*sources.new((4, 4)), {"op": "running", "axis": 0}]
    steps = [{"op": "concatenate", "axis": 0, "inputs": [table, running]}]
    box = (range(0, 3), range(1, 3))
    same(region_of(lazy_result(steps, sources.lazy), box), sources.run(steps)[:3, 1:3], steps)
    sources.streamed([steps], 2)


def fused(new):
    def layer():
        inputs = [[*new((n, 32)), transpose(1, 0)] for n in (32, 8, 8)]
        return [{"op": "concatenate", "axis": 1, "inputs": inputs}]

    return [[{"op": "stack", "axis": 0, "inputs": [layer() for _ in range(3)]}]]


def unfused(new):
    source = new((3, 32, 96))
    return [
        [*source, part(0, i, i + 1), part(2, j, j + 32), reshape(32, 32), transpose(1, 0)]
        for i in range(3)
        for j in (0, 32, 64)
    ]


def per_head(new):
    heads = [*new((32, 96)), reshape(32, 4, 3, 8)]
    return [[*heads, part(2, i, i + 1), reshape(32, 32), transpose(1, 0)] for i in range(3)]


def rotary(new):
    return [[*new((64, 64)), reshape(4, 2, 8, 64), transpose(3, 0, 2, 1), reshape(64, 64)]]


def layers_last(new):
    source = new((32, 32, 4))
    return [[*source, part(2, i, i + 1), reshape(32, 32)] for i in range(4)]


def tied(new):
    source = new((64, 64))
    return [source, [*source, transpose(1, 0), {"op": "scale", "value": 0.5}]]


def lora(new):
    def layer():
        low = {"op": "einsum", "subscripts": "ar,rb->ab", "inputs": [new((32, 2)), new((2, 32))]}
        return [{"op": "add", "inputs": [new((32, 32)), [low, {"op": "scale", "value": 2.0}]]}]

    return [[{"op": "stack", "axis": 0, "inputs": [layer(), layer()]}]]


@pytest.mark.parametrize("case", [fused, unfused, per_head, rotary, layers_last, tied, lora])
@pytest.mark.parametrize("storage", ["plain", "sequential", "chunked"])
def test_tiles_are_small_and_read_each_element_once(case, storage):
    sources = Sources(0)

    def new(shape):
        chunk = tuple(max(1, n // 2) for n in shape) if storage == "chunked" else None
        return sources.new(shape, chunk=chunk, is_sequential=storage == "sequential")

    assert sources.streamed(case(new), 300) <= 300
    assert all((counts == 1).all() for counts in sources.counts.values())
