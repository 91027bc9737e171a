"""Comparing the two models' gradients, in float64.

In float32, rounding puts some units of a deep model on the other side of a ReLU's corner, and the
gradients of two equal models then differ by several percent.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from bridge._check.subject import Subject
from bridge._core.inside import arrays_of, layout_of
from bridge._core.leaves import is_inexact, is_key, to_host
from bridge._core.types import Array, Shape
from bridge._explain.report import Check
from bridge._graph.function import Function, concrete
from bridge._graph.wide import in_float64
from bridge._plan import steps as recipes
from bridge._plan.plan import Plan, entries_of


class Gradients(NamedTuple):
    """Of the weights by path, and of the inputs by their position among the example's arrays."""

    weights: dict[str, Array]
    inputs: dict[int, Array]


def loss_of(results: Sequence[Array]) -> jax.Array | float:
    wide = [jnp.real(y).astype("float32") for y in results if not is_key(y) and is_inexact(y)]
    return sum((jnp.tanh(y) + jnp.cos(y)).sum() for y in wide) + 0.0


def compared(
    theirs: Gradients, subject: Subject, plan: Plan, key: jax.Array, tolerance: float
) -> Check:
    """The new model's gradients, taken back through the plan, beside `theirs`."""
    old, new = subject.functions
    steps, paths = entries_of(plan).steps, layout_of(new.model).names
    sources = dict(zip(layout_of(old.model).names, arrays_of(old.model), strict=True))
    data = new.inputs.arrays()

    def loss(
        varied: Gradients, sources: dict[str, Array], arrays: list[Array]
    ) -> jax.Array | float:
        read = (sources | varied.weights).__getitem__
        arrays = [
            recipes.run(steps[path], read, jnp).astype(array.dtype) if path in steps else array
            for path, array in zip(paths, arrays, strict=True)
        ]
        inputs = [varied.inputs.get(i, array) for i, array in enumerate(data)]
        return loss_of(new(arrays, inputs, key)[0])

    varied = Gradients(
        {path: concrete(sources[path]) for path in theirs.weights},
        {i: concrete(data[i]) for i in theirs.inputs},
    )
    ours = in_float64(jax.grad(loss), varied, sources, list(arrays_of(new.model)))
    error = max(
        _relative_gap(jax.tree.leaves(wanted), jax.tree.leaves(found))
        for wanted, found in zip(theirs, ours, strict=True)
    )
    name = "gradients of the weights" + (" and inputs" if theirs.inputs else "")
    return Check(name, error, tolerance)


def _relative_gap(theirs: Sequence[Array], ours: Sequence[Array]) -> float:
    """The largest difference, over the largest of `theirs`."""
    wide = [[recipes.widened(to_host(each)) for each in side] for side in (theirs, ours)]
    scale = max((float(np.abs(each).max(initial=0)) for each in wide[0]), default=0) or 1
    gaps = [np.abs(a - b).max(initial=0) for a, b in zip(*wide, strict=True)]
    return float(np.nan_to_num(np.max(gaps, initial=0) / scale, nan=np.inf))


def in_jax(function: Function, key: jax.Array) -> Gradients:
    """The gradients of a model's parameters."""
    model = function.model
    chosen = [
        i
        for i in layout_of(model).by_collection.get("params", ())
        if is_inexact(arrays_of(model)[i])
    ]

    def loss(
        weights: dict[int, Array], arrays: list[Array], data: list[Array]
    ) -> jax.Array | float:
        results, _ = function([weights.get(i, a) for i, a in enumerate(arrays)], data, key)
        return loss_of(results)

    weights = {i: arrays_of(model)[i] for i in chosen}
    found = in_float64(jax.grad(loss), weights, list(arrays_of(model)), function.inputs.arrays())
    return Gradients({layout_of(model).names[i]: each for i, each in found.items()}, {})


@functools.cache
def unchanging_key() -> jax.Array:
    """It splits only into itself, so two frameworks draw the same numbers for the same shape."""

    def bits(key: jax.Array, width: int, shape: Shape) -> jax.Array:
        return jax.random.bits(jax.random.key(0, impl="unsafe_rbg"), shape, f"uint{width}")

    kind = define_prng_impl(
        key_shape=(2,),
        seed=lambda seed: jnp.zeros(2, "uint32"),
        split=lambda key, shape: jnp.broadcast_to(key, (*shape, 2)),
        fold_in=lambda key, data: key,
        random_bits=bits,
        name="unchanging",
    )
    return jax.random.key(0, impl=kind)
