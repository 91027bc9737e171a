"""Keeping a model's code from changing its NumPy arrays, on which `x += 1` works in place."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from bridge._core.layout import Layout
from bridge._core.types import Leaf

# Set while a native object is built for the user to keep, rather than for one call.
unwrapping: contextvars.ContextVar[bool] = contextvars.ContextVar("unwrapping", default=False)


class Loan:
    """Arrays for one call: of those in NumPy, parameters are read-only and state is a copy."""

    def __init__(self, layout: Layout, arrays: Sequence[Leaf]) -> None:
        self.arrays = list(arrays)
        self.originals: dict[int, np.ndarray] = {}
        self._copies: list[int] = []
        for i, array in enumerate(arrays):
            if isinstance(array, np.ndarray):
                if layout.entries[i].collection == "params":
                    self.arrays[i] = read_only = np.asarray(array).view()
                    read_only.flags.writeable = False
                else:
                    self.arrays[i] = np.array(array)
                    self._copies.append(i)
                self.originals[id(self.arrays[i])] = array

    def move_state_to_jax(self) -> bool:
        """Lend the state afresh, as `jit` would see it. Returns whether any was in NumPy."""
        for i in self._copies:
            original = self.originals.pop(id(self.arrays[i]))
            self.arrays[i] = jnp.array(original)
            self.originals[id(self.arrays[i])] = original
        return bool(self._copies)

    def settle(self, after: Sequence[Leaf]) -> tuple[Leaf, ...]:
        """The arrays after the call, with the original for each one that it did not change."""
        return tuple(map(self._settle, after) if self.originals else after)

    def _settle(self, array: Leaf) -> Leaf:
        original = self.originals.get(id(array))
        if original is None:
            return array
        if isinstance(array, np.ndarray) and array.flags.writeable:  # A copy, perhaps written to.
            return array if array.tobytes() != original.tobytes() else original
        return original
