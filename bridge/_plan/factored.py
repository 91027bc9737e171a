"""Arrays that are held as a few small factors, and that move as NumPy's do without growing.

A matrix that is an outer product or an outer sum stays one when it is reshaped, transposed, sliced
or joined to others. So these arrays go through a plan's steps and a graph's layout operations in
the memory of a row and a column.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, SupportsIndex

import numpy as np
import numpy.typing as npt

from bridge._core.types import Shape

Line = slice | np.ndarray  # Positions along one axis.


_Line = int | np.integer | slice | list[int] | np.ndarray  # What picks along one axis.


class Part(NamedTuple):
    """One piece of an array.

    Attributes:
        tag: What the piece comes from.
        factors: Each has the array's axes and then one of its own. No two vary along one axis.
    """

    tag: Hashable
    factors: tuple[np.ndarray, ...]


def axes_of(factor: np.ndarray) -> set[int]:
    """The axes along which a factor varies."""
    return {axis for axis, size in enumerate(factor.shape[:-1]) if size > 1}


def _blocks(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest groups of axes that a reshape turns into each other."""
    before = [axis for axis, size in enumerate(old) if size > 1]
    after = [axis for axis, size in enumerate(new) if size > 1]
    while before:
        a, b = [before.pop(0)], [after.pop(0)]
        while (excess := math.prod(old[i] for i in a) - math.prod(new[i] for i in b)) != 0:
            if excess < 0:
                a.append(before.pop(0))
            else:
                b.append(after.pop(0))
        yield a, b


def _listed(sizes: tuple[SupportsIndex | Iterable[SupportsIndex], ...]) -> list[int]:
    """NumPy's methods take a sequence or its items."""
    return [int(n) for each in sizes for n in (each if isinstance(each, Iterable) else [each])]


class Factored:
    """The layout operations. A subclass says how factors combine, and how parts do."""

    dtype: ClassVar[np.dtype]
    _combine: ClassVar[np.ufunc]
    _NEUTRAL: ClassVar[np.generic]  # A factor's value that changes nothing.
    _ABSENT: ClassVar[np.generic]  # Its value where the part is not.

    def __init__(self, shape: Sequence[int], parts: Iterable[Part]) -> None:
        self.shape, self.parts = tuple(shape), tuple(parts)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def dense(self) -> np.ndarray:
        raise NotImplementedError

    def _is_absent(self, factor: np.ndarray) -> bool:
        raise NotImplementedError

    def _each(self, shape: Sequence[int], change: Callable[[np.ndarray], np.ndarray]) -> Self:
        parts = (Part(tag, tuple(map(change, factors))) for tag, factors in self.parts)
        return type(self)(shape, parts)

    def joined(self, factors: Sequence[np.ndarray], axes: Iterable[int]) -> list[np.ndarray]:
        """The same factors, but with a first one that varies along all of `axes`."""
        axes = set(axes)
        inside = [factor for factor in factors if axes_of(factor) & axes]
        rest = [factor for factor in factors if not axes_of(factor) & axes]
        neutral = np.full((1,) * (self.ndim + 1), self._NEUTRAL)
        whole = functools.reduce(type(self)._combine, inside) if inside else neutral
        shape = [self.shape[i] if i in axes else size for i, size in enumerate(whole.shape)]
        return [whole if tuple(shape) == whole.shape else np.broadcast_to(whole, shape), *rest]

    def reshape(self, *sizes: SupportsIndex | Iterable[SupportsIndex]) -> Self:
        shape = _listed(sizes)
        if -1 in shape:
            shape[shape.index(-1)] = self.size // -math.prod(shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {tuple(shape)}")
        if tuple(shape) == self.shape:
            return self
        blocks, parts = list(_blocks(self.shape, tuple(shape))), []

        def reshaped(factor: np.ndarray) -> np.ndarray:
            kept = {axis for old, new in blocks if factor.shape[old[0]] > 1 for axis in new}
            return factor.reshape([*(n if i in kept else 1 for i, n in enumerate(shape)), -1])

        for tag, factors in self.parts:
            for old, _ in blocks:
                if len(old) > 1 and any(f.shape[axis] > 1 for f in factors for axis in old):
                    factors = tuple(self.joined(factors, old))
            parts.append(Part(tag, tuple(map(reshaped, factors))))
        return type(self)(shape, parts)

    def transpose(self, *axes: SupportsIndex | Iterable[SupportsIndex]) -> Self:
        order = [axis % self.ndim for axis in _listed(axes)]
        shape = [self.shape[axis] for axis in order]
        return self._each(shape, lambda factor: factor.transpose(*order, self.ndim))

    def squeeze(self, axes: Sequence[int] | None = None) -> Self:
        dropped = [i for i, size in enumerate(self.shape) if size == 1] if axes is None else axes
        return self.reshape([size for i, size in enumerate(self.shape) if i not in dropped])

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        np.broadcast_shapes(self.shape, tuple(shape))
        new = (None,) * (len(shape) - self.ndim)
        return self._each(shape, lambda factor: factor[new])

    def taken(self, axis: int, line: Line) -> Self:
        """Only these positions along an axis. Parts that have none of them are dropped."""
        size = len(range(self.shape[axis])[line]) if isinstance(line, slice) else len(line)
        where, parts = (slice(None),) * axis + (line,), []
        for tag, factors in self.parts if size else ():
            kept = tuple(f[where] if f.shape[axis] > 1 else f for f in factors)
            if not any(
                a is not b and self._is_absent(a) for a, b in zip(kept, factors, strict=True)
            ):
                parts.append(Part(tag, kept))
        return type(self)((*self.shape[:axis], size, *self.shape[axis + 1 :]), parts)

    def scattered(self, axis: int, line: Line, size: int) -> Self:
        """An array with `size` positions along an axis, of which `line` hold this one."""
        parts = []
        for tag, factors in self.parts:
            own, *rest = self.joined(factors, [axis])
            shape, absent = (
                (*own.shape[:axis], size, *own.shape[axis + 1 :]),
                np.array(self._ABSENT),
            )
            # Zeros cost nothing until they are written to.
            wide = np.full(shape, absent) if absent else np.zeros(shape, absent.dtype)
            wide[(slice(None),) * axis + (line,)] = own
            parts.append(Part(tag, (wide, *rest)))
        return type(self)((*self.shape[:axis], size, *self.shape[axis + 1 :]), parts)

    def __getitem__(self, index: _Line | tuple[_Line, ...]) -> Self:
        """Each axis takes a slice, a number or a list of positions, independently of the others."""
        result, numbers = self, []
        for axis, line in enumerate(index if isinstance(index, tuple) else (index,)):
            if isinstance(line, int | np.integer):
                numbers.append(axis)
                line = [int(line)]
            if not isinstance(line, slice):
                result = result.taken(axis, np.asarray(line))
            elif line.indices(self.shape[axis]) != (0, self.shape[axis], 1):
                result = result.taken(axis, line)
        return result.squeeze(numbers)

    @classmethod
    def concatenated(cls, arrays: Sequence[Self], axis: int) -> Self:
        axis %= arrays[0].ndim
        total, start, placed = sum(array.shape[axis] for array in arrays), 0, []
        for array in arrays:
            placed.append(array.scattered(axis, slice(start, start + array.shape[axis]), total))
            start += array.shape[axis]
        return cls(placed[0].shape, (part for array in placed for part in array.parts))

    @classmethod
    def of(cls, array: Factored | np.ndarray) -> Self:
        """From an array of this class, or a NumPy array."""
        raise NotImplementedError

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dense(), dtype)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: Sequence[Any],
        kwargs: dict[str, object],
    ) -> object:
        """NumPy's layout functions keep the factors, and any other gets the whole array."""
        if function in (np.reshape, np.transpose, np.broadcast_to) and not kwargs:
            return getattr(args[0], function.__name__)(args[1])
        if function is np.flip:
            flipped = {axis % self.ndim for axis in args[1]}
            return self[
                tuple(slice(None, None, -1 if i in flipped else 1) for i in range(self.ndim))
            ]
        if function is np.concatenate:
            return self.concatenated([self.of(array) for array in args[0]], args[1])
        if function is np.stack:
            shape, axis = list(self.shape), args[1] % (self.ndim + 1)
            shape.insert(axis, 1)
            return self.concatenated([self.of(array).reshape(shape) for array in args[0]], axis)
        if function is np.result_type:
            return function(*(x.dtype if isinstance(x, Factored) else x for x in args))
        return function(*map(densely, args), **kwargs)


def densely(value: Any) -> Any:
    """`value` with each factored array in it written out."""
    if type(value) in (list, tuple):
        return type(value)(map(densely, value))
    return value.dense() if isinstance(value, Factored) else value
