"""Assertions on models and on trees of arrays."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

import bridge
from bridge._core.leaves import is_array, to_host
from bridge._core.types import Leaf, NativeModel, PyTree


def assert_equivalent(
    a: NativeModel, b: NativeModel, /, *args: Any, strict: bool = False, **options: Any
) -> bridge.Report:
    """Fail with the comparison's report unless two models agree. Returns the report.

    Takes the arguments of `bridge.compare`. With `strict`, a warning fails too.

    Raises:
        AssertionError: They differ.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> testing.assert_equivalent(layer, nnx.clone(layer), jnp.ones((1, 4))).ok
        True
    """
    __tracebackhide__ = True
    report = bridge.compare(a, b, *args, strict=strict, **options)
    if not report.ok:
        raise AssertionError(f"The models are not equivalent.\n{report}")
    return report


def require(condition: object, message: str) -> None:
    """`assert`, in a form that `python -O` keeps."""
    if not condition:
        raise AssertionError(message)


def arrays_in(tree: PyTree) -> list[Leaf]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_array(leaf)]


def assert_close(found: PyTree, expected: PyTree, tolerance: float = 2e-5) -> None:
    ours, theirs = arrays_in(found), arrays_in(expected)
    require(len(ours) == len(theirs) > 0, f"Expected {len(theirs)} arrays, found {len(ours)}.")
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(to_host(a), to_host(b), tolerance, tolerance, strict=True)
