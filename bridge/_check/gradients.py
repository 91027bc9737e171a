"""Comparing the models' own gradients. The graphs leave out `stop_gradient` and custom rules."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from bridge._check.subject import Subject
from bridge._core.inside import arrays_of, layout_of
from bridge._core.leaves import is_inexact, is_key, to_host
from bridge._core.types import Array, PyTree
from bridge._graph.domains import Sort
from bridge._plan import steps as recipes
from bridge._plan.plan import Plan, entries_of

Name = TypeVar("Name", str, int)  # A parameter's path, or an input's position.
Gradients = dict[Name, np.ndarray]


class GradientErrors(NamedTuple):
    """Relative to the largest gradient: by the source's path, and the worst of any input."""

    weights: dict[str, float]
    inputs: float | None


def _gradients(subject: Subject, side: int) -> tuple[Gradients[str], Gradients[int]]:
    """Of a loss that does not depend on the outputs' layout, by parameter and by input."""
    function = subject.functions[side]
    model, data = function.model, function.inputs.arrays()
    chosen = [
        i
        for i in layout_of(model).by_collection.get("params", ())
        if is_inexact(arrays_of(model)[i])
    ]
    floats = [i for i, x in enumerate(data) if not is_key(x) and is_inexact(x)]

    def loss(weights: dict[int, Array], inputs: dict[int, Array]) -> jax.Array | float:
        arrays = [weights.get(i, array) for i, array in enumerate(arrays_of(model))]
        results, _ = function(arrays, [inputs.get(i, x) for i, x in enumerate(data)], function.key)
        wide = [jnp.real(y).astype("float32") for y in results if is_inexact(y)]
        return sum((jnp.tanh(y) + jnp.cos(y)).sum() for y in wide) + 0.0

    def gradients(*args: PyTree) -> PyTree:
        if subject.graphs[side].has_checks:
            return checkify.checkify(jax.grad(loss, (0, 1)))(*args)[1]
        return jax.grad(loss, (0, 1))(*args)

    with jax.default_matmul_precision("highest"):
        found = jax.jit(gradients)(
            {i: arrays_of(model)[i] for i in chosen}, {i: data[i] for i in floats}
        )
    weights, inputs = jax.tree.map(lambda g: recipes.widened(to_host(g)), found)
    return {layout_of(model).names[i]: g for i, g in weights.items()}, inputs


def _errors(found: Gradients[Name], expected: Gradients[Name]) -> dict[Name, float]:
    scale = max((float(np.abs(g).max(initial=0)) for g in expected.values()), default=0) or 1
    errors = {n: float(np.abs(g - found[n]).max(initial=0)) / scale for n, g in expected.items()}
    return {name: np.inf if np.isnan(error) else error for name, error in errors.items()}


def gradient_errors(subject: Subject, plan: Plan) -> GradientErrors:
    (theirs, their_inputs), (ours, our_inputs) = _gradients(subject, 0), _gradients(subject, 1)
    source = subject.functions[0].model
    given = {name: recipes.widened(jnp.asarray(to_host(source[name].value))) for name in source}
    ours = {name: gradient for name, gradient in ours.items() if name in entries_of(plan).steps}

    def through_plan(weights: dict[str, Array]) -> dict[str, Array]:
        read = {**given, **weights}.__getitem__
        return {name: recipes.run(entries_of(plan).steps[name], read, jnp) for name in ours}

    # By the chain rule, the target's gradients pulled back through the plan are the source's.
    _, pull_back = jax.vjp(through_plan, {name: given[name] for name in theirs})
    (pulled,) = pull_back(ours)
    dropped = {
        name for steps, _ in entries_of(plan).requirements for name in recipes.sources_of(steps)
    }
    weights = _errors(pulled, {name: g for name, g in theirs.items() if name not in dropped})
    expected = {
        i: link.layout.apply(their_inputs[link.source])
        for i, link in subject.examples.links.items()
        if i in our_inputs and link.source in their_inputs
        if link.source in subject.domains and subject.domains[link.source].sort is Sort.REAL
    }
    return GradientErrors(weights, max(_errors(our_inputs, expected).values(), default=None))
