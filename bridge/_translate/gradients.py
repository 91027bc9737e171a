"""Comparing the new model's gradients with the old one's, whatever kind of variable has each."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

from bridge._check.gradients import Gradients, errors_of, loss_of
from bridge._check.subject import Subject
from bridge._core.inside import arrays_of, layout_of
from bridge._core.types import Array, Shape
from bridge._explain.report import Check
from bridge._graph.function import concrete
from bridge._graph.wide import in_float64
from bridge._plan import steps as recipes
from bridge._plan.plan import Plan, entries_of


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
    errors = [
        *errors_of(ours.weights, theirs.weights).values(),
        *errors_of(ours.inputs, theirs.inputs).values(),
    ]
    name = "gradients of the weights" + (" and inputs" if theirs.inputs else "")
    return Check(name, max(errors, default=0.0), tolerance)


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
