"""Steps for a regular pick from one array: reshape, slice, flip, transpose and broadcast."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge._core.types import Shape
from bridge._plan.steps import Steps


class Loop(NamedTuple):
    size: int
    stride: int


def loops_of(line: np.ndarray) -> list[Loop] | None:
    """The nested loops, outermost first, that give `line - line[0]`."""
    loops: list[Loop] = []
    while len(line) > 1:
        steps = np.diff(line)
        uneven = np.flatnonzero(steps != steps[0])
        size = int(uneven[0]) + 1 if len(uneven) else len(line)
        if len(line) % size or (np.diff(line.reshape(-1, size)) != steps[0]).any():
            return None
        loops.insert(0, Loop(size, int(steps[0])))
        line = line[::size]
    return loops


def _cut_at_axes(loops: list[Loop], shape: Shape) -> list[int]:
    """The strides of a grid for the loops, which are split in place to fit it.

    Keeping the array's own axes makes the steps read as a person would write them.
    """
    strides = {1, math.prod(shape), *(abs(stride) for _, stride in loops if stride)}
    for natural in (math.prod(shape[i:]) for i in range(1, len(shape))):
        inside = [loop for loop in loops if abs(loop.stride) < natural < abs(math.prod(loop))]
        divides = all(natural % s == 0 or s % natural == 0 for s in strides)
        if divides and not any(math.prod(loop) % natural for loop in inside):
            strides.add(natural)
            for size, stride in inside:
                inner, at = natural // abs(stride), loops.index(Loop(size, stride))
                loops[at : at + 1] = [Loop(size // inner, stride * inner), Loop(inner, stride)]
    return sorted(strides, reverse=True)


def strided(first: int, lines: Sequence[np.ndarray], shape: Shape) -> Steps | None:
    """From an array of `shape` to one whose axes go along `lines`, from the flat place `first`."""
    factored = [loops_of(line) for line in lines]
    if None in factored:
        return None
    loops = [loop for each in factored for loop in each or ()]
    cuts = _cut_at_axes(loops, shape)
    moving = [loop for loop in loops if loop.stride]
    if (
        cuts[0] != math.prod(shape)
        or any(a % b for a, b in itertools.pairwise(cuts))
        or len({abs(loop.stride) for loop in moving}) < len(moving)
    ):
        return None
    grid = [a // b for a, b in itertools.pairwise(cuts)]
    lowest = first + sum((size - 1) * stride for size, stride in moving if stride < 0)
    starts = [int(at) for at in np.unravel_index(lowest, grid or [1])]
    axes = [cuts.index(abs(loop.stride)) - 1 for loop in moving]
    sizes = [moving[axes.index(i)].size if i in axes else 1 for i in range(len(grid))]

    steps: Steps = []
    for axis, (at, size, length) in enumerate(zip(starts, sizes, grid, strict=False)):
        if at + size > length:
            return None
        if size < length:
            steps.append({"op": "part", "axis": axis, "start": at, "stop": at + size})
    if flipped := [axis for axis, loop in zip(axes, moving, strict=True) if loop.stride < 0]:
        steps.append({"op": "flip", "axes": flipped})
    if axes != sorted(axes):
        order = [i for i in range(len(grid)) if i not in axes] + axes
        steps.append({"op": "transpose", "axes": order})
        sizes = [sizes[i] for i in order]
    if len(moving) < len(loops):
        sizes = [loop.size for loop in loops]
        steps.append({"op": "reshape", "shape": [n if stride else 1 for n, stride in loops]})
        steps.append({"op": "broadcast", "shape": sizes})
    if not steps:
        sizes = list(shape)
    elif tuple(grid) != shape:
        steps.insert(0, {"op": "reshape", "shape": grid})
    wanted = [len(line) for line in lines]
    return steps if sizes == wanted else [*steps, {"op": "reshape", "shape": wanted}]
