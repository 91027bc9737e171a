"""Keeping a model's code from changing its NumPy arrays, on which `x += 1` works in place."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge._core.layout import Layout

# Set while a native object is built for the user to keep, rather than for one call.
unwrapping: contextvars.ContextVar[bool] = contextvars.ContextVar("unwrapping", default=False)


class Loan:
    """Arrays for one call: of those in NumPy, parameters are read-only and state is a copy."""

    def __init__(self, layout: Layout, arrays: Sequence[Any]) -> None:
        self.arrays = list(arrays)
        self.originals: dict[int, np.ndarray] = {}
        for i, array in enumerate(arrays):
            if isinstance(array, np.ndarray):
                if layout.entries[i].collection == "params":
                    self.arrays[i] = np.asarray(array).view()
                    self.arrays[i].flags.writeable = False
                else:
                    self.arrays[i] = np.array(array)
                self.originals[id(self.arrays[i])] = array

    def settle(self, after: Sequence[Any]) -> tuple[Any, ...]:
        """The arrays after the call, with the original for each one that it did not change."""
        return tuple(map(self._settle, after) if self.originals else after)

    def _settle(self, array: Any) -> Any:
        original = self.originals.get(id(array))
        if original is None or (array.flags.writeable and array.tobytes() != original.tobytes()):
            return array
        return original
