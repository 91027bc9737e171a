"""Python numbers among a tree's leaves, such as a `TrainState`'s step. A view leaves them out."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import numpy as np

from bridge._checkpoints.positional import skeleton_of, with_skeleton
from bridge._checkpoints.stored import Stored
from bridge._core.layout import Entry
from bridge._core.leaves import NUMBERS
from bridge._core.model import Model
from bridge._core.path import Keys, parse_leniently, write
from bridge._core.tree import path_key
from bridge._core.types import Number

COLLECTION = "numbers"


class Numbers:
    """Those outside any callable. A number in a module is a setting, which its code gives."""

    def __init__(self, model: Model) -> None:
        self._model = model
        is_tree = model.backend in ("pytree", "paths", "equinox")
        keyed, self._treedef = jax.tree_util.tree_flatten_with_path(
            skeleton_of(model)[0] if is_tree else None, is_leaf=callable
        )
        self._leaves = [leaf for _, leaf in keyed]
        self._positions: dict[Keys, int] = {}
        for i, (path, leaf) in enumerate(keyed):
            if type(leaf) in NUMBERS:
                keys = tuple(map(path_key, path))
                is_written = model.backend == "paths"
                self._positions[parse_leniently(str(keys[0]))[0] if is_written else keys] = i
        self.values: dict[Keys, Number] = {k: self._leaves[i] for k, i in self._positions.items()}
        self.entries = [Entry(keys, COLLECTION) for keys in self.values]

    def items(self) -> dict[str, Stored]:
        """To save. An integer of over 64 bits is left out, and a load says that it is lacking."""
        return {
            write(keys): Stored.of(keys, value, collection=COLLECTION, spelling=keys)
            for keys, value in self.values.items()
            if not np.asarray(value).dtype.hasobject
        }

    def filled(self, values: Mapping[Keys, Number]) -> Model:
        if all(value == self.values[keys] for keys, value in values.items()):
            return self._model
        leaves = list(self._leaves)
        for keys, value in values.items():
            leaves[self._positions[keys]] = value
        return with_skeleton(self._model, jax.tree.unflatten(self._treedef, leaves))


def number_like(old: Number, stored: np.ndarray) -> Number:
    """`stored` as a Python number: `old` itself if it rounds to that, else of its type if exact."""
    new: Number = stored.item()
    if stored.dtype.kind not in "iub" and np.asarray(old).astype(stored.dtype) == stored:
        return old
    if isinstance(old, float | complex):
        return new if isinstance(new, complex) else type(old)(new)
    is_whole = not isinstance(new, complex) and new % 1 == 0
    return type(old)(new) if is_whole and type(old)(new) == new else new  # type: ignore[arg-type]
