"""The example as each model takes it, and which of their arguments are the same one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from bridge._core.leaves import dtype_of, is_key, place, placement_of, to_host
from bridge._core.types import Array, Leaf, Shape
from bridge._graph.function import Inputs, concrete
from bridge._graph.indexmap import IndexMap, squeezed
from bridge._graph.lowrank import standing_in


class Link(NamedTuple):
    """One of the target's arrays is the source's array number `source`, in this layout."""

    source: int
    layout: IndexMap

    def resized(self, shape: Shape) -> Link | None:
        """For a source array of another shape; `None` if the target has no such axis."""
        old, axes = self.layout, self.layout.axes
        sizes, remaining = [1] * len(old.shape), list(range(len(old.shape)))
        for axis in axes:
            if remaining and old.grid[axis] != 1:  # Past the axes of size 1 that the target adds.
                remaining = list(itertools.dropwhile(lambda i: old.shape[i] == 1, remaining))
            if remaining and old.shape[remaining[0]] == old.grid[axis]:
                sizes[remaining.pop(0)] = shape[axis]
            elif shape[axis] != 1:
                return self if shape == old.grid else None
        return Link(self.source, IndexMap(shape, axes, tuple(sizes)))


def _layout(ours: np.ndarray, theirs: np.ndarray) -> IndexMap | None:
    """How the target's input is the source's in another layout, if it is."""
    if ours.size != theirs.size:
        return None
    same = tuple(range(theirs.ndim))
    # An example of ones fits any order, so the usual ones go first.
    channels_first = [(*same[:i], same[-1], *same[i:-1]) for i in (1, 0) if theirs.ndim > 1 + i]
    channels_last = [(*same[:i], *same[i + 1 :], same[i]) for i in (1, 0) if theirs.ndim > 1 + i]
    every = itertools.permutations(same) if theirs.ndim < 7 else ()
    orders = [same, *channels_first, *channels_last, *every]
    for reshaped, axes in itertools.product((False, True), orders):
        layout = IndexMap(theirs.shape, axes, ours.shape)
        if reshaped or squeezed(theirs.transpose(axes).shape) == squeezed(ours.shape):
            moved = layout.apply(theirs)
            # A cast may round a float, but must not make a mask of integers.
            if np.array_equal(moved.astype(ours.dtype) if ours.dtype.kind in "fV" else moved, ours):
                return layout
    return None


class Examples:
    """The arguments of both calls.

    Attributes:
        given: The source's and the target's.
        arrays: Their arrays, on the host. Keys stay as they are.
        links: By the position of each of the target's arrays that the source takes too.
        transposed: Whether the two take their data in other layouts.
    """

    def __init__(self, source: Inputs, target: Inputs) -> None:
        self.given = source, target
        self.arrays = tuple(
            [standing_in(concrete(x)) if is_key(x) else to_host(x) for x in inputs.arrays()]
            for inputs in self.given
        )
        self.links: dict[int, Link] = {}
        theirs, ours = self.arrays
        names = source.names(), target.names()
        originals = source.arrays(), target.arrays()

        def unlikeliness(i: int, j: int) -> tuple[bool, ...]:
            """Two masks of ones are equal, so values alone do not say which is which."""
            is_taken = any(link.source == j for link in self.links.values())
            is_another = originals[0][j] is not originals[1][i]
            return is_taken, is_another, names[0][j] != names[1][i], i != j

        for i, array in enumerate(ours):
            for j in sorted(range(len(theirs)), key=functools.partial(unlikeliness, i)):
                if is_key(array) or is_key(theirs[j]):
                    continue
                is_same = originals[0][j] is originals[1][i]
                layout = IndexMap.reshaping(array.shape) if is_same else _layout(array, theirs[j])
                if layout is not None:
                    self.links[i] = Link(j, layout)
                    break
        is_first_unrelated = bool(ours) and 0 not in self.links and not is_key(ours[0])
        self.transposed = is_first_unrelated or any(
            not link.layout.keeps_order or len(link.layout.shape) != len(link.layout.grid)
            for link in self.links.values()
            if link.source == 0
        )

    @property
    def shared(self) -> list[int]:
        """The positions of the source's arrays that the target takes too."""
        return sorted({link.source for link in self.links.values()})

    def target_array(self, position: int, source: Mapping[int, np.ndarray]) -> np.ndarray:
        """One of the target's arrays, given new values for some of the source's."""
        link = self.links.get(position)
        if link is None or link.source not in source:
            return self.arrays[1][position]
        new = source[link.source]
        resized = link.resized(new.shape)
        assert resized is not None
        return resized.layout.apply(new)

    def with_values(self, new: Mapping[int, np.ndarray]) -> tuple[Inputs, Inputs]:
        """Both calls' arguments, with new values for some of the source's arrays."""
        source, target = self.given
        ours = {
            i: self.target_array(i, new) for i, link in self.links.items() if link.source in new
        }
        return _with(source, new), _with(target, ours)


def _with(inputs: Inputs, new: Mapping[int, np.ndarray]) -> Inputs:
    def like(value: np.ndarray, old: Leaf) -> Array:
        with np.errstate(over="ignore"):
            value = np.asarray(value).astype(dtype_of(old))
        if not isinstance(old, jax.Array):
            return value
        return place(value, placement_of(old) if value.shape == old.shape else None)

    return inputs.with_arrays(
        like(new[i], old) if i in new else old for i, old in enumerate(inputs.arrays())
    )
