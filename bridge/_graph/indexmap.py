"""Where each element of one array is in another of the same size."""

from __future__ import annotations

import dataclasses
import functools
import itertools

import numpy as np

from bridge._graph.axes import Moved

# Beyond this rank there are too many orders of the axes to try.
_MAX_RANK = 6


@dataclasses.dataclass(frozen=True, eq=False)
class IndexMap:
    """Reshape to `grid`, transpose by `axes`, pick in the flat `order` if any, reshape to `shape`.

    Without an `order`, its size does not depend on the array's.
    """

    grid: tuple[int, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    order: np.ndarray | None = None

    @classmethod
    def reshaping(cls, shape: tuple[int, ...]) -> IndexMap:
        return cls(shape, tuple(range(len(shape))), shape)

    @property
    def keeps_order(self) -> bool:
        long_axes = [axis for axis in self.axes if self.grid[axis] != 1]
        return self.order is None and long_axes == sorted(long_axes)

    def apply(self, array: Moved) -> Moved:
        moved = array.reshape(self.grid).transpose(self.axes)
        return (moved if self.order is None else moved.reshape(-1)[self.order]).reshape(self.shape)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


@functools.lru_cache(1024)
def transpositions(source: tuple[int, ...], target: tuple[int, ...]) -> tuple[IndexMap, ...]:
    """Each order of the source's axes that gives the target's shape. Sizes of 1 do not count."""
    grid = squeezed(source)
    same = tuple(range(len(grid)))
    orders = itertools.permutations(same) if len(grid) <= _MAX_RANK else [same]
    fitting = (axes for axes in orders if tuple(grid[i] for i in axes) == squeezed(target))
    return tuple(IndexMap(grid, axes, target) for axes in fitting)


def by_rank(source: np.ndarray, target: np.ndarray) -> IndexMap | None:
    """The map that pairs elements of equal rank, unless two are too close to tell apart."""
    theirs, ours = (np.argsort(array.real, None) for array in (source, target))
    ranked = source.real.ravel()[theirs]
    if not (np.diff(ranked) > 1e-13 * np.abs(ranked[1:])).all():
        return None
    order = np.empty_like(ours)
    order[ours] = theirs
    return IndexMap((source.size,), (0,), target.shape, order)
