"""Comparing the models' own gradients. The graphs leave out `stop_gradient` and custom rules.

They are worked out in float64. In float32, rounding puts some units of a deep model on the other
side of a ReLU's corner, and two equal models' gradients then differ by up to several percent.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from bridge._check.subject import Subject
from bridge._core.inside import arrays_of, layout_of
from bridge._core.leaves import is_inexact, is_key, to_host
from bridge._core.types import Array, PyTree, RandomKeys
from bridge._graph.domains import Sort
from bridge._graph.function import concrete
from bridge._graph.wide import in_float64
from bridge._plan import steps as recipes
from bridge._plan.plan import Plan, entries_of

Name = TypeVar("Name", str, int)  # A parameter's path, or an input's position.


class Gradients(NamedTuple):
    """Of the weights by path, and of the inputs by their position among the example's arrays."""

    weights: dict[str, Array]
    inputs: dict[int, Array]


class GradientErrors(NamedTuple):
    """Relative to the largest gradient: by the source's path, and the worst of any input."""

    weights: dict[str, float]
    inputs: float | None


def loss_of(results: Sequence[Array]) -> jax.Array | float:
    """It does not depend on the outputs' layout."""
    wide = [jnp.real(y).astype("float32") for y in results if not is_key(y) and is_inexact(y)]
    return sum((jnp.tanh(y) + jnp.cos(y)).sum() for y in wide) + 0.0


def gradients_of(subject: Subject, side: int, key: RandomKeys) -> Gradients:
    function = subject.functions[side]
    model, data = function.model, list(map(concrete, function.inputs.arrays()))
    names, arrays = layout_of(model).names, list(map(concrete, arrays_of(model)))
    chosen = layout_of(model).by_collection.get("params", ())
    varied = Gradients(
        {names[i]: arrays[i] for i in chosen if is_inexact(arrays[i])},
        {i: x for i, x in enumerate(data) if not is_key(x) and is_inexact(x)},
    )

    def loss(varied: Gradients, arrays: list[Array]) -> jax.Array | float:
        arrays = list(map(varied.weights.get, names, arrays))
        inputs = [varied.inputs.get(i, x) for i, x in enumerate(data)]
        return loss_of(function(arrays, inputs, key)[0])

    def gradients(*args: PyTree) -> Gradients:
        if subject.graphs[side].has_checks:
            return checkify.checkify(jax.grad(loss))(*args)[1]
        return jax.grad(loss)(*args)

    return in_float64(gradients, varied, arrays)


def errors_of(found: Mapping[Name, Array], expected: Mapping[Name, Array]) -> dict[Name, float]:
    """Each one's largest difference, over the largest of all that are expected."""
    scale = max((float(np.abs(g).max(initial=0)) for g in expected.values()), default=0) or 1
    errors = {n: float(np.abs(g - found[n]).max(initial=0)) / scale for n, g in expected.items()}
    return {name: np.inf if np.isnan(error) else error for name, error in errors.items()}


def gradient_errors(subject: Subject, plan: Plan) -> GradientErrors:
    (theirs, their_inputs), (ours, our_inputs) = (
        gradients_of(subject, side, function.key) for side, function in enumerate(subject.functions)
    )
    source = subject.functions[0].model
    given = {name: recipes.widened(jnp.asarray(to_host(source[name].value))) for name in source}
    ours = {name: gradient for name, gradient in ours.items() if name in entries_of(plan).steps}

    def through_plan(weights: dict[str, Array]) -> dict[str, Array]:
        read = {**given, **weights}.__getitem__
        return {name: recipes.run(entries_of(plan).steps[name], read, jnp) for name in ours}

    # By the chain rule, the target's gradients pulled back through the plan are the source's.
    made, pull_back = jax.vjp(through_plan, {name: given[name] for name in theirs})
    (pulled,) = pull_back({name: ours[name].astype(made[name].dtype) for name in ours})
    dropped = {
        name for steps, _ in entries_of(plan).requirements for name in recipes.sources_of(steps)
    }
    weights = errors_of(pulled, {name: g for name, g in theirs.items() if name not in dropped})
    expected = {
        i: link.layout.apply(np.asarray(their_inputs[link.source]))
        for i, link in subject.examples.links.items()
        if i in our_inputs and link.source in their_inputs
        if link.source in subject.domains and subject.domains[link.source].sort is Sort.REAL
    }
    return GradientErrors(weights, max(errors_of(our_inputs, expected).values(), default=None))
