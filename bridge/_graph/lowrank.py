"""Large probe weights, held as a short sum of outer products.

No element is zero and no two are alike, so one in the wrong place shows as in any random matrix. A
product is linear in its matrix, so a low rank hides nothing from it either. But a matrix costs
only a few rows and columns to make, to move and to multiply with.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self, TypeAlias, cast

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bridge._plan import steps as recipes
from bridge._plan.factored import Factored, Line, Part, Shape, axes_of, densely
from bridge._plan.infer import members_of
from bridge._plan.steps import Steps

# Arrays with fewer elements are written out.
LARGE = 2**18
_RANK = 12
# A product of two arrays has the product of their ranks. Beyond this one, it is written out.
_MAX_RANK = 1024
_POOL = 2**20

Operand: TypeAlias = "LowRank | np.ndarray | float"
Result: TypeAlias = "LowRank | np.ndarray"  # Written out where the factors cannot be kept.


class LowRank(Factored):
    """The sum, over its parts and along their factors' last axis, of the factors' products."""

    _combine = np.multiply
    _NEUTRAL, _ABSENT = np.float64(1), np.float64(0)
    dtype = np.dtype(np.float64)
    itemsize = dtype.itemsize

    @classmethod
    def random(cls, rng: np.random.Generator, shape: Shape, deviation: float) -> Self:
        """Elements with a mean of 0 and this standard deviation."""
        factors = [np.full((1,) * (len(shape) + 1), deviation / _RANK**0.5)]
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            line = _noise(rng, shape[axis] * _RANK).reshape(-1, _RANK)
            factors.append(np.expand_dims(line, [i for i in range(len(shape)) if i != axis]))
        return cls(shape, [Part(None, tuple(factors))])

    @classmethod
    def of(cls, array: Factored | np.ndarray | float) -> Self:
        if isinstance(array, LowRank):
            return array if isinstance(array, cls) else cls(array.shape, array.parts)
        array = np.asarray(array)
        factor = np.asarray(_compact(array), np.float64)[..., None]
        return cls(array.shape, [Part(None, (factor,))] if factor.any() else [])

    def _is_absent(self, factor: np.ndarray) -> bool:
        return not factor.any()

    def _product(self, factors: Sequence[np.ndarray], rank: int) -> np.ndarray:
        start = np.ones((*(1,) * self.ndim, rank))
        return functools.reduce(np.multiply, sorted(factors, key=np.size), start)

    def dense(self) -> np.ndarray:
        total = np.zeros(self.shape)
        for _, factors in self.parts:
            *rest, last = sorted(factors, key=np.size) or [self._product([], 1)]
            left, right = self._product(rest, _rank(factors)), self._product([last], _rank(factors))
            pairs = left.reshape(-1, left.shape[-1]) @ right.reshape(-1, right.shape[-1]).T
            # Each axis is in one of the two, and has the size 1 in the other.
            order = np.arange(2 * self.ndim).reshape(2, -1).T.ravel()
            spread = pairs.reshape(left.shape[:-1] + right.shape[:-1]).transpose(order)
            total += spread.reshape(np.maximum(left.shape[:-1], right.shape[:-1]).astype(int))
        return total

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Self | np.ndarray:
        return self if dtype == self.dtype else self.dense().astype(dtype)

    @property
    def mT(self) -> Self:
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def halves(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        """For each part, two matrices whose product it is, unless a factor ties rows to columns."""
        *batch, rows, columns = self.shape
        found = []
        for _, factors in self.parts:
            across = [factor for factor in factors if factor.shape[-2] > 1]
            if any(factor.shape[-3] > 1 for factor in across):
                return None
            down, rank = [factor for factor in factors if factor.shape[-2] == 1], _rank(factors)
            left = np.broadcast_to(self._product(down, rank)[..., 0, :], (*batch, rows, rank))
            right = across[0] if across else self._product([], rank)
            found.append((left, np.broadcast_to(right[..., 0, :, :], (*batch, columns, rank)).mT))
        return found

    def sum(self, axes: Sequence[int], dtype: DTypeLike | None = None) -> Self:
        parts = []
        for _, factors in self.parts:
            varied = set().union(*map(axes_of, factors))
            repeats = math.prod(self.shape[axis] for axis in axes if axis not in varied)
            summed = (factor.sum(tuple(axes), keepdims=True) for factor in factors)
            parts.append(Part(None, (*summed, np.full((1,) * (self.ndim + 1), float(repeats)))))
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        return type(self)(shape, parts).squeeze(axes)

    def times(self, other: LowRank) -> Result:
        parts = []
        for _, ours in self.parts:
            for _, theirs in other.parts:
                a, b = _rank(ours), _rank(theirs)
                factors = [f if f.shape[-1] == 1 else np.repeat(f, b, -1) for f in ours]
                for factor in (f if f.shape[-1] == 1 else np.tile(f, a) for f in theirs):
                    first, *factors = self.joined(factors, axes_of(factor))
                    if a * b > _MAX_RANK or math.prod(first.shape[:-1]) == self.size:
                        return self.dense() * other.dense()
                    factors.append(first * factor)
                parts.append(Part(None, tuple(factors)))
        return LowRank(self.shape, parts)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        """Sums and products keep the factors, and any other function gets the whole array."""
        is_plain = method == "__call__" and not kwargs and not any(map(np.iscomplexobj, args))
        if is_plain and ufunc is np.matmul:
            return _matmul(*args)
        if is_plain and ufunc is np.negative:
            return self * -1.0
        if is_plain and (ufunc is np.square or (ufunc is np.power and np.array_equal(args[1], 2))):
            return self * self
        if is_plain and ufunc is np.subtract:
            return args[0] + -args[1]
        if is_plain and ufunc is np.divide and not isinstance(args[1], LowRank):
            divisor = _compact(args[1])
            return self * np.broadcast_to(1 / divisor, np.shape(args[1]))
        if is_plain and ufunc in (np.add, np.multiply):
            shape = np.broadcast_shapes(*(getattr(each, "shape", ()) for each in args))
            a, b = (LowRank.of(each).broadcast_to(shape) for each in args)
            return LowRank(shape, a.parts + b.parts) if ufunc is np.add else a.times(b)
        return getattr(ufunc, method)(*map(densely, args), **kwargs)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if function is np.iscomplexobj:
            return False
        if function is np.sum and len(args) == 2:
            return self.sum(args[1])
        return super().__array_function__(function, types, args, kwargs)

    def __add__(self, other: Operand) -> Result:
        return np.add(self, other)

    def __mul__(self, other: Operand) -> Result:
        return np.multiply(self, other)

    def __truediv__(self, other: Operand) -> Result:
        return np.divide(self, other)

    def __pow__(self, other: Operand) -> Result:
        return np.power(self, other)

    def __neg__(self) -> Result:
        return np.negative(self)

    def __matmul__(self, other: Result) -> Result:
        return _matmul(self, other)

    __radd__, __rmul__ = __add__, __mul__


class _Stack(LowRank):
    """Its members are made when they are read. Of a deep model's layers, the check reads two."""

    _member: Callable[[int], LowRank] | None = None

    @classmethod
    def of_members(cls, shape: Shape, member: Callable[[int], LowRank]) -> Self:
        stack = cls(shape, ())
        stack._member = member
        del stack.parts  # Until they are asked for.
        return stack

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:  # type: ignore[override]
        members = [self.taken(0, slice(i, i + 1)) for i in range(self.shape[0])]
        return self.concatenated(members, 0).parts

    def taken(self, axis: int, line: Line) -> Self:
        wanted = np.arange(self.shape[axis])[line]
        if self._member is None or axis != 0 or len(wanted) != 1:
            return super().taken(axis, line)
        member = self._member(int(wanted[0])).reshape(1, *self.shape[1:])
        return type(self)(member.shape, member.parts)


@functools.cache
def _pool() -> np.ndarray:
    numbers = np.random.default_rng(0).uniform(-(3**0.5), 3**0.5, _POOL)
    numbers.flags.writeable = False
    return numbers


def _noise(rng: np.random.Generator, count: int) -> np.ndarray:
    """Numbers with a deviation of 1. A stretch of one shared pool costs no time and no memory."""
    if count > _POOL // 2:
        return rng.uniform(-(3**0.5), 3**0.5, count)
    start = rng.integers(_POOL - count)
    return _pool()[start : start + count]


def _compact(array: Operand) -> np.ndarray:
    """Without the repeats along axes that it was broadcast to."""
    array = np.asarray(array)
    return np.asarray(array[tuple(slice(None) if step else slice(1) for step in array.strides)])


def _rank(factors: Sequence[np.ndarray]) -> int:
    return max((factor.shape[-1] for factor in factors), default=1)


def outer(left: np.ndarray, right: np.ndarray) -> LowRank:
    """The product of two stacks of matrices, not written out."""
    *batch, rows, _ = left.shape
    shape = (*batch, rows, right.shape[-1])
    members = [
        LowRank(shape[-2:], [Part(None, (left[i][:, None], right[i].T[None]))]).reshape(1, rows, -1)
        for i in np.ndindex(*batch)
    ]
    return LowRank.concatenated(members, 0).reshape(shape)


def _matmul(a: Result, b: Result) -> Result:
    if not isinstance(b, LowRank):
        return _matmul(b.mT, a.mT).mT
    if (halves := b.halves()) is None:
        return densely(a) @ b.dense()
    products = [(a @ left) @ right for left, right in halves]
    return sum(products[1:], products[0]) if products else np.zeros((*a.shape[:-1], b.shape[-1]))


def standing_in(value: Factored | np.ndarray | jax.Array | Sequence[np.ndarray]) -> np.ndarray:
    """For the type checker: a node's value is called an array, though three kinds are not.

    They are a factored array, typed random keys, and the results of a primitive that has several.
    """
    return cast(np.ndarray, value)


def written_out_if_small(value: np.ndarray) -> np.ndarray:
    """A small array written out, and a large one as it is."""
    return value.dense() if isinstance(value, Factored) and value.size < LARGE else value


def random_array(
    rng: np.random.Generator, shape: Shape, mean: float, deviation: float, may_be_factored: bool
) -> np.ndarray:
    """Probe weights. Those that are written out are uniform."""
    if may_be_factored and math.prod(shape) >= LARGE and sum(size > 1 for size in shape) > 1:
        return standing_in(LowRank.random(rng, shape, deviation) + mean)
    noise = np.asarray(rng.random(shape, np.float32))
    noise -= 0.5
    noise *= deviation * 12**0.5
    noise += mean
    return noise


class _Numpy:
    """NumPy, but for the functions that would write a large array out."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def full(shape: Shape, value: float, dtype: str) -> Result:
        if math.prod(shape) < LARGE:
            return np.full(shape, value)
        return LowRank.of(np.broadcast_to(value, shape))

    @staticmethod
    def asarray(values: ArrayLike, dtype: str | None = None) -> np.ndarray:
        return np.asarray(values)

    @staticmethod
    def einsum(subscripts: str, a: np.ndarray, b: np.ndarray) -> Result:
        left, right, result = subscripts.replace("->", ",").split(",")
        batch = [x for x in left if x in right and x in result]
        summed = [x for x in left if x in right and x not in result]
        own = [[x for x in side if x not in batch + summed] for side in (left, right)]
        order = batch + own[0] + own[1]
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        is_plain = sorted(order) == sorted(result) and len(sizes) == len(order + summed)
        if not is_plain or math.prod(sizes[x] for x in order) < max(LARGE, 4 * (a.size + b.size)):
            return np.einsum(subscripts, densely(a), densely(b), optimize=True)

        def grouped(array: np.ndarray, letters: str, *groups: list[str]) -> np.ndarray:
            moved = densely(array).transpose([letters.index(x) for each in groups for x in each])
            return np.reshape(moved, [math.prod(sizes[x] for x in each) for each in groups])

        product = outer(
            grouped(a, left, batch, own[0], summed), grouped(b, right, batch, summed, own[1])
        )
        return product.reshape([sizes[x] for x in order]).transpose(
            [order.index(x) for x in result]
        )


def run_recipe(steps: Steps, read: Callable[[str], np.ndarray]) -> np.ndarray:
    """A plan's steps on probe weights, in the types that they have."""
    if members := members_of(steps):
        member = functools.cache(lambda i: run_recipe(members[i], read))
        if isinstance(member(0), LowRank):
            shape = (len(members), *member(0).shape)
            return standing_in(_Stack.of_members(shape, lambda i: LowRank.of(member(i))))
    return written_out_if_small(recipes.run(steps, read, _Numpy(), False))
