"""Finding the few steps that take each element of an array from a given place."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge._plan.steps import Steps

_MAX_PIECES = 256


class Origin(NamedTuple):
    """`scale * array + offset`, where `steps` give the array; without steps, just the offset."""

    steps: Steps | None
    shape: tuple[int, ...] = ()
    scale: float = 1.0
    offset: float = 0.0


class Sources:
    """For each element of an array: the number of its origin (0 for none), and its index there."""

    def __init__(self, shape: Sequence[int], index_dtype: Any = np.int32) -> None:
        self.shape = tuple(shape)
        self.code = np.zeros(math.prod(shape), np.uint16)
        self.index = np.zeros(math.prod(shape), index_dtype)
        self.origins = [Origin(None)]
        self._codes: dict[Hashable, int] = {}

    def put(self, where: Any, name: Hashable, origin: Origin, index: Any) -> None:
        key = (name, origin.scale, origin.offset)
        if key not in self._codes:
            self._codes[key] = len(self.origins)
            self.origins.append(origin)
        self.code[where], self.index[where] = self._codes[key], index

    def steps(self) -> Steps:
        return _infer(self.code.reshape(self.shape), self.index.reshape(self.shape), self.origins)


def _factor(line: np.ndarray) -> list[tuple[int, int]] | None:
    """Sizes and strides, outermost first, of nested loops that give `line - line[0]`."""
    loops: list[tuple[int, int]] = []
    while len(line) > 1:
        steps = np.diff(line)
        uneven = np.flatnonzero(steps != steps[0])
        size = int(uneven[0]) + 1 if len(uneven) else len(line)
        if len(line) % size or (np.diff(line.reshape(-1, size)) != steps[0]).any():
            return None
        loops.insert(0, (size, int(steps[0])))
        line = line[::size]
    return loops


def _line(array: np.ndarray, axis: int) -> np.ndarray:
    return array[tuple(slice(None) if i == axis else 0 for i in range(array.ndim))].astype(np.int64)


def _is_separable(index: np.ndarray, axis: int) -> bool:
    """Whether every slice along `axis` is the first one, shifted."""
    moved = np.moveaxis(index, axis, 0)
    shift = (
        (_line(index, axis) - index.flat[0])
        .astype(index.dtype)
        .reshape(-1, *[1] * (index.ndim - 1))
    )
    step = max(1, 2**22 // max(1, moved[0].size))
    return all(
        (moved[i : i + step] - shift[i : i + step] == moved[0]).all()
        for i in range(0, len(moved), step)
    )


def strided(index: np.ndarray, shape: tuple[int, ...]) -> Steps | None:
    """Steps that pick `index` from an array of `shape` by reshaping, slicing and transposing."""
    factored = [_factor(_line(index, axis)) for axis in range(index.ndim)]
    if None in factored or not all(_is_separable(index, axis) for axis in range(index.ndim - 1)):
        return None
    total, loops = math.prod(shape), [loop for each in factored for loop in each or ()]
    strides = {1, total, *(abs(stride) for _, stride in loops if stride)}
    for natural in (math.prod(shape[i:]) for i in range(1, len(shape))):
        # Keeping the array's own axes makes the steps read as a person would write them.
        inside = [(n, s) for n, s in loops if abs(s) < natural < abs(s) * n]
        if all(natural % s == 0 or s % natural == 0 for s in strides) and not any(
            abs(s) * n % natural for n, s in inside
        ):
            strides.add(natural)
            for n, s in inside:
                inner, at = natural // abs(s), loops.index((n, s))
                loops[at : at + 1] = [(n // inner, s * inner), (inner, s)]
    cuts = sorted(strides, reverse=True)
    moving = [(n, s) for n, s in loops if s]
    if (
        cuts[0] != total
        or any(a % b for a, b in itertools.pairwise(cuts))
        or len({abs(s) for _, s in moving}) < len(moving)
    ):
        return None
    grid = [a // b for a, b in itertools.pairwise(cuts)]
    start = np.unravel_index(
        int(index.flat[0]) + sum((n - 1) * s for n, s in moving if s < 0), grid or [1]
    )
    axes = [cuts.index(abs(s)) - 1 for _, s in moving]
    sizes = [dict(zip(axes, moving, strict=True)).get(i, (1, 0))[0] for i in range(len(grid))]
    if any(at + n > size for at, n, size in zip(start, sizes, grid, strict=False)):
        return None
    steps: Steps = [{"op": "reshape", "shape": grid}]
    for axis, (at, n, size) in enumerate(zip(map(int, start), sizes, grid, strict=False)):
        steps += [{"op": "part", "axis": axis, "start": at, "stop": at + n}] * (n < size)
    if flipped := [axis for axis, (_, s) in zip(axes, moving, strict=True) if s < 0]:
        steps.append({"op": "flip", "axes": flipped})
    if axes != sorted(axes):
        order = [i for i in range(len(grid)) if i not in axes] + axes
        steps.append({"op": "transpose", "axes": order})
        sizes = [sizes[i] for i in order]
    if len(moving) < len(loops):
        sizes = [n for n, _ in loops]
        steps += [
            {"op": "reshape", "shape": [n if s else 1 for n, s in loops]},
            {"op": "broadcast", "shape": sizes},
        ]
    if len(steps) == 1 or tuple(grid) == shape:
        sizes = list(shape) if len(steps) == 1 else sizes
        del steps[0]
    return steps + [{"op": "reshape", "shape": list(index.shape)}] * (tuple(sizes) != index.shape)


def _affine(steps: Steps, origin: Origin) -> Steps:
    scale: Steps = [{"op": "scale", "value": float(origin.scale)}] * (origin.scale != 1)
    return steps + scale + [{"op": "shift", "value": float(origin.offset)}] * (origin.offset != 0)


def _cuts(code: np.ndarray, index: np.ndarray) -> tuple[int, list[int]] | None:
    """An axis, and where along it the array stops being one regular piece."""
    options = []
    for axis in range(code.ndim):
        moved = np.moveaxis(code, axis, 0)
        changes = (moved[1:] != moved[:-1]).any(tuple(range(1, code.ndim)))
        options += [(axis, (np.flatnonzero(changes) + 1).tolist())] * bool(changes.any())
    if options:
        return min(options, key=lambda option: len(option[1]))
    long_axes = [axis for axis in range(index.ndim) if index.shape[axis] > 1]
    for axis in long_axes:
        line, size = _line(index, axis), index.shape[axis]
        if _factor(line) is None and _is_separable(index, axis):
            for count in (n for n in range(2, min(size // 2, 16) + 1) if size % n == 0):
                if size // count > 2 and all(
                    _factor(piece) is not None for piece in np.split(line, count)
                ):
                    return axis, list(range(size // count, size, size // count))
            return axis, (
                np.flatnonzero(np.diff(line) != np.median(np.diff(line)).round()) + 1
            ).tolist()
    uneven = [axis for axis in long_axes if not _is_separable(index, axis)] or long_axes
    axis = min(uneven, key=lambda axis: index.shape[axis], default=0)
    return (axis, list(range(1, index.shape[axis]))) if uneven else None


def _infer(code: np.ndarray, index: np.ndarray, origins: Sequence[Origin]) -> Steps:
    origin = origins[code.flat[0] if code.size else 0]
    is_uniform = not code.size or code.min() == code.max()
    if is_uniform and origin.steps is None:
        return [{"op": "full", "shape": list(code.shape), "value": float(origin.offset)}]
    if is_uniform and (steps := strided(index, origin.shape)) is not None:
        return _affine([*(origin.steps or ()), *steps], origin)
    axis, cuts = _cuts(code, index) or (0, [])
    size = code.shape[axis]
    for period in (p for p in range(2, size // 2 + 1) if size % p == 0 and len(cuts) > 4):
        folded = (*code.shape[:axis], size // period, period, *code.shape[axis + 1 :])
        codes, line = code.reshape(folded), _line(index, axis).reshape(-1, period)
        repeats = (codes == codes.take([0], axis)).all() and not np.diff(line, 2, axis=0).any()
        if repeats and (size // period > 2 or not is_uniform):  # Interleaved pieces.
            inner = _infer(codes, index.reshape(folded), origins)
            return [*inner, {"op": "reshape", "shape": list(code.shape)}]
    if is_uniform and not 0 < len(cuts) < _MAX_PIECES:
        flat: Steps = [
            {"op": "reshape", "shape": [-1]},
            {"op": "take", "axis": 0, "indices": index.ravel().tolist()},
        ]
        return _affine(
            [*(origin.steps or ()), *flat, {"op": "reshape", "shape": list(code.shape)}], origin
        )
    pieces = list(zip(np.split(code, cuts, axis), np.split(index, cuts, axis), strict=True))
    if len(pieces) == size:
        inputs = [_infer(c.squeeze(axis), i.squeeze(axis), origins) for c, i in pieces]
        return [{"op": "stack", "axis": axis, "inputs": inputs}]
    return [
        {"op": "concatenate", "axis": axis, "inputs": [_infer(c, i, origins) for c, i in pieces]}
    ]
