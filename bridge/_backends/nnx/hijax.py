"""Hijax Variables, which a view holds as plain ones until it is unwrapped.

Reading one under a trace gives a new value each time, which could not be told from a write.
"""

from __future__ import annotations

import contextlib

import jax
from flax import nnx

from bridge._backends.nnx import graphdef as graphs
from bridge._core.leaves import NUMBERS, is_array
from bridge._core.types import PyTree

MARK = "_bridge_was_hijax"
_CLASS = getattr(nnx.variablelib, "HijaxVariable", None)
TYPES: tuple[type, ...] = () if _CLASS is None else (_CLASS,)


def plain_by_default() -> contextlib.AbstractContextManager[object]:
    """For a call, so that the Variables that it makes are plain ones too."""
    if _CLASS is None or not hasattr(nnx, "var_defaults"):
        return contextlib.nullcontext()
    return nnx.var_defaults(hijax=False)


def is_hijax(leaf: object) -> bool:
    """It passes for a Variable, but its class is not one."""
    return not issubclass(type(leaf), nnx.Variable) and isinstance(leaf, nnx.Variable)


def lowered(leaf: PyTree) -> PyTree:
    if not is_hijax(leaf):
        return leaf
    metadata = {**leaf.get_metadata(), "hijax": False, MARK: True}
    return leaf.var_type.from_metadata(graphs.raw_value(leaf), metadata)


def restored(leaf: PyTree) -> PyTree:
    if not isinstance(leaf, nnx.Variable) or MARK not in leaf.get_metadata():
        return leaf
    value = graphs.raw_value(leaf)
    if not all(is_array(x) or isinstance(x, NUMBERS) for x in jax.tree.leaves(value)):
        return leaf  # Labels or shardings, which a hijax Variable cannot hold.
    metadata = {name: item for name, item in leaf.get_metadata().items() if name != MARK}
    return type(leaf).from_metadata(value, {**metadata, "hijax": True})
