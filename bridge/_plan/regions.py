"""A recipe as a lazy array: any box of its result, from boxes of its sources.

Each rule pushes a box back through one step. Where a step does not allow that, the box is
widened, and a step without a rule is computed whole, so a region always has the recipe's values.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bridge._core import boxes
from bridge._core.boxes import Box
from bridge._core.lazy import MIN_PIECE, Lazy, Region, combined, joined
from bridge._core.types import Shape
from bridge._plan import steps as recipes
from bridge._plan.steps import Step, Steps

_ELEMENTWISE = frozenset(
    {"add", "multiply", "debias", "rebias", "scale", "shift", "power", "at_least", "if_zero", "exp"}
)


def lazy_result(steps: Steps, sources: Mapping[str, Lazy]) -> Lazy:
    """What `steps.run` gives with NumPy. Nothing is read until a region is computed."""
    if not recipes.only_moves(steps) or any(map(_makes_values, recipes.walk(steps))):
        sources = {
            name: sources[name].astype(recipes.widened(np.empty(0, sources[name].dtype)).dtype)
            for name in recipes.sources_of(steps)
        }
    return _chain(steps, sources)


def _makes_values(step: Step) -> bool:
    return not {"path", "x", "inputs"} & set(recipes.PARAMETERS[step["op"]])


def _chain(steps: Steps, sources: Mapping[str, Lazy]) -> Lazy:
    previous: list[Lazy] = []
    for step in steps:
        if step["op"] == "source":
            previous = [sources[step["path"]]]
        else:
            operands = [*previous, *(_chain(inner, sources) for inner in step.get("inputs", ()))]
            rule = _elementwise if step["op"] in _ELEMENTWISE else _RULES.get(step["op"], _whole)
            previous = [rule(step, *operands)]
    return previous[0]


def _apply(step: Step, *values: np.ndarray) -> np.ndarray:
    arguments = {name: value for name, value in step.items() if name != "op"}
    leading = values[:1] if "x" in recipes.PARAMETERS[step["op"]] else ()
    if "inputs" in step:
        arguments["inputs"] = list(values[len(leading) :])
    return np.asarray(recipes.FUNCTIONS[step["op"]](np, *leading, **arguments))


def _dtype(step: Step, operands: Sequence[Lazy]) -> np.dtype:
    """NumPy's own answer, from operands of one element."""
    with np.errstate(all="ignore"):
        return _apply(step, *(np.ones((1,) * len(x.shape), x.dtype) for x in operands)).dtype


def _computed(
    step: Step, operands: Sequence[Lazy], shape: Shape, needs: Callable[[Box], Sequence[Box]]
) -> Lazy:
    """For a step that gives a box when it is run as it is on the boxes that `needs` names."""

    def region(box: Box) -> Region:
        parts = [x.region(part) for x, part in zip(operands, needs(box), strict=True)]
        return combined(parts, functools.partial(_apply, step))

    return Lazy(shape, _dtype(step, operands), region)


def _whole(step: Step, *operands: Lazy) -> Lazy:
    with np.errstate(all="ignore"):
        trial = _apply(step, *(np.broadcast_to(np.ones((), x.dtype), x.shape) for x in operands))
    if not operands:
        return Lazy.of(trial)

    def region(box: Box) -> Region:
        parts = [x.region(boxes.whole(x.shape)) for x in operands]
        return combined(parts, lambda *values: _apply(step, *values)[boxes.index(box)])

    return Lazy(trial.shape, trial.dtype, region)


def _unbroadcast(box: Box, shape: Shape) -> Box:
    spans = box[len(box) - len(shape) :]
    return tuple(range(1) if size == 1 else span for span, size in zip(spans, shape, strict=True))


def _elementwise(step: Step, *operands: Lazy) -> Lazy:
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    return _computed(
        step, operands, shape, lambda box: [_unbroadcast(box, x.shape) for x in operands]
    )


def _einsum(step: Step, *operands: Lazy) -> Lazy:
    inputs, output = step["subscripts"].split("->")
    axes = [
        list(zip(letters, x.shape, strict=True))
        for letters, x in zip(inputs.split(","), operands, strict=True)
    ]
    sizes = {letter: size for each in axes for letter, size in each if size != 1}

    def needs(box: Box) -> list[Box]:
        spans = dict(zip(output, box, strict=True))
        return [
            tuple(range(1) if size == 1 else spans.get(letter, range(size)) for letter, size in x)
            for x in axes
        ]

    return _computed(step, operands, tuple(sizes.get(letter, 1) for letter in output), needs)


def _total(step: Step, x: Lazy) -> Lazy:
    summed = {axis % len(x.shape) for axis in step["axes"]}

    def needs(box: Box) -> list[Box]:
        spans = iter(box)
        return [tuple(range(n) if i in summed else next(spans) for i, n in enumerate(x.shape))]

    return _computed(step, [x], tuple(n for i, n in enumerate(x.shape) if i not in summed), needs)


def _flip(step: Step, x: Lazy) -> Lazy:
    def needs(box: Box) -> list[Box]:
        for axis in (axis % len(box) for axis in step["axes"]):
            size, span = x.shape[axis], box[axis]
            box = boxes.with_span(box, axis, range(size - span.stop, size - span.start))
        return [box]

    return _computed(step, [x], x.shape, needs)


def _full(step: Step) -> Lazy:
    return _broadcast(step, Lazy.of(_apply({**step, "shape": []})))


def _broadcast(step: Step, x: Lazy) -> Lazy:
    def region(box: Box) -> Region:
        part = x.region(_unbroadcast(box, x.shape))
        return part.then(lambda value: np.broadcast_to(value, boxes.extent(box)))

    return Lazy(tuple(step["shape"]), x.dtype, region)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _concatenate(step: Step, *operands: Lazy) -> Lazy:
    axis, dtype = step["axis"] % len(operands[0].shape), _dtype(step, operands)
    starts = [0, *itertools.accumulate(x.shape[axis] for x in operands)]

    def region(box: Box) -> Region:
        span, pieces = box[axis], []
        first, last = bisect.bisect_right(starts, span.start), bisect.bisect_left(starts, span.stop)
        for i in range(first - 1, last):
            own = range(max(span.start - starts[i], 0), min(span.stop, starts[i + 1]) - starts[i])
            pieces.append(operands[i].region(boxes.with_span(box, axis, own)))
        return joined(pieces, axis, box, dtype)

    return Lazy(_resized(operands[0].shape, axis, starts[-1]), dtype, region)


def _stack(step: Step, *operands: Lazy) -> Lazy:
    axis = step["axis"] % (len(operands[0].shape) + 1)
    layers = (x.reshaped((*x.shape[:axis], 1, *x.shape[axis:])) for x in operands)
    return _concatenate({**step, "op": "concatenate", "axis": axis}, *layers)


def _reshape(step: Step, x: Lazy) -> Lazy:
    known = math.prod(n for n in step["shape"] if n >= 0)
    return x.reshaped(tuple(n if n >= 0 else math.prod(x.shape) // known for n in step["shape"]))


def _part(step: Step, x: Lazy) -> Lazy:
    axis, span = step["axis"] % len(x.shape), range(step["start"], step["stop"])

    def region(box: Box) -> Region:
        return x.region(boxes.with_span(box, axis, span[box[axis].start : box[axis].stop]))

    return Lazy(_resized(x.shape, axis, len(span)), x.dtype, region)


def _take(step: Step, x: Lazy) -> Lazy:
    axis, indices = step["axis"] % len(x.shape), np.asarray(step["indices"])

    def picked(box: Box, chosen: np.ndarray) -> Region:
        span = range(chosen.min(), chosen.max() + 1)
        part = x.region(boxes.with_span(box, axis, span))
        return part.then(lambda value: value.take(chosen - span.start, axis))

    def region(box: Box) -> Region:
        chosen = indices[box[axis].start : box[axis].stop]
        jumps = np.flatnonzero(np.diff(chosen) != 1) + 1
        if boxes.volume(box) < (len(jumps) + 1) * MIN_PIECE:
            return picked(box, chosen)
        return joined([picked(box, run) for run in np.split(chosen, jumps)], axis, box, x.dtype)

    return Lazy(_resized(x.shape, axis, len(indices)), x.dtype, region)


_RULES: dict[str, Callable[..., Lazy]] = {
    "full": _full,
    "concatenate": _concatenate,
    "stack": _stack,
    "einsum": _einsum,
    "reshape": _reshape,
    "transpose": lambda step, x: x.transposed(step["axes"]),
    "part": _part,
    "flip": _flip,
    "take": _take,
    "broadcast": _broadcast,
    "total": _total,
}
