"""Another framework's tensors and objects, where arrays and pytrees are expected."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TypeVar

import jax

from bridge._core.leaves import is_array
from bridge._core.registry import active_backends
from bridge._core.types import Leaf

T = TypeVar("T")


_borrowed: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def borrowed(array: T) -> T:
    """Note that `array` is a tensor's own memory, which its framework trains in place."""
    _borrowed[id(array)] = array
    return array


def any_borrowed(arrays: Iterable[object]) -> bool:
    return any(id(array) in _borrowed for array in arrays)


class ForeignObject:
    """Stands for another framework's object that holds arrays, such as a cache."""


def as_array(value: T) -> T | Leaf:
    """`value` itself, or a copy if it is a tensor that some backend knows."""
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
    return jax.tree.unflatten(treedef, [arrays[id(leaf)] for leaf in leaves])
