"""Another framework's tensors, where arrays are expected."""

from __future__ import annotations

from typing import Any, TypeVar

import jax

from bridge._core.leaves import is_array
from bridge._core.registry import active_backends

T = TypeVar("T")


def as_array(value: Any) -> Any:
    """`value` itself, unless it is a tensor that some backend knows."""
    if is_array(value) or not hasattr(type(value), "__dlpack__"):
        return value
    arrays = (backend._as_array(value) for backend in active_backends())
    return next((array for array in arrays if array is not None), value)


def with_arrays(tree: T) -> T:
    """`tree` with arrays for its tensors. One that is there twice stays one object."""
    leaves, treedef = jax.tree.flatten(tree)
    arrays = {id(leaf): as_array(leaf) for leaf in leaves}
    if all(arrays[id(leaf)] is leaf for leaf in leaves):
        return tree
    return jax.tree.unflatten(treedef, [arrays[id(leaf)] for leaf in leaves])  # type: ignore[no-any-return]
