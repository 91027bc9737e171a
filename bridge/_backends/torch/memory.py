"""Tensors that share memory, as immutable arrays: a write through one view shows in all."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from bridge._backends.torch.operators.table import Array
from bridge._core.types import PyTree

# Takes the array that is viewed and the view's new value, and gives that array's new value.
Update = Callable[[Array, Array], Array]


class Cell:
    """A tensor that owns its memory."""

    def __init__(self, value: Array) -> None:
        self._value = value
        self.writes = 0

    @property
    def owner(self) -> Cell:
        return self

    def read(self) -> PyTree:
        return self._value

    def write(self, value: Array) -> None:
        self._value = value
        self.writes += 1


class View(Cell):
    """A tensor that `look` makes of another's memory."""

    def __init__(
        self, base: Cell, value: Array, look: Callable[[Array], Array], update: Update | None
    ) -> None:
        super().__init__(value)
        self._base, self._look, self._update = base, look, update or self._scatter
        self._owner, self._seen = base.owner, base.owner.writes

    @property
    def owner(self) -> Cell:
        return self._owner

    def read(self) -> PyTree:
        if self._seen != self._owner.writes:
            self._value, self._seen = self._look(self._base.read()), self._owner.writes
        return self._value

    def write(self, value: Array) -> None:
        self._base.write(self._update(self._base.read(), value))
        self._value, self._seen = value, self._owner.writes

    def _scatter(self, base: Array, value: Array) -> Array:
        positions = self._look(jnp.arange(base.size).reshape(base.shape))
        return jnp.ravel(base).at[positions].set(value).reshape(base.shape)


def read(values: PyTree) -> PyTree:
    return jax.tree.map(lambda each: each.read() if isinstance(each, Cell) else each, values)


@jax.custom_jvp
def with_gradient_of(value: Array, other: Array) -> Array:
    """`value`, with the derivative of `other`."""
    return value


@with_gradient_of.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_gradient_of(*primals), tangents[1]
