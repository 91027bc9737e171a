"""Running an optimizer on made-up weights and gradients, to see what it does."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from bridge._plan.training.pairing import paired
from bridge._plan.training.routes import Shape
from bridge._plan.training.trees import Node, Parameters, Words, tree_of

# Small enough that clipping stays idle, and far above any usual epsilon.
_GRADIENT = 5e-3
# Gradient accumulation moves nothing for a while.
_MOST_STEPS = 130
_MOVES = 2

Values = dict[str, np.ndarray]
# Changes one parameter's weights and gradient before the optimizer sees them.
Edit = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Transformation(Protocol):
    """What is needed of an `optax.GradientTransformation`."""

    init: Callable[..., Any]
    update: Callable[..., Any]


class Unobservable(Exception):
    """The optimizer does not run on made-up values."""


@dataclasses.dataclass
class Run:
    """What a few steps leave.

    Attributes:
        moved: The sum of each parameter's updates.
        fields: By a field's keys, then by parameter, its leaves.
    """

    steps: int
    moved: Values
    fields: dict[Words, dict[str, dict[Words, np.ndarray]]]


def shrunk(shape: Shape) -> Shape:
    """A small shape with the same rank, whose sizes are in the same order."""
    sizes = sorted({1, *shape})
    return tuple(1 if n == 1 else 2 + sizes.index(n) for n in shape)


def is_near(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    if a.shape != b.shape:
        return False
    a, b = (np.nan_to_num(np.asarray(each, float)) for each in (a, b))
    return bool(np.linalg.norm(a - b) <= tolerance * max(np.linalg.norm(a), np.linalg.norm(b)))


def _loss(tree: Any, **_: Any) -> Any:
    return sum(jnp.sum(leaf**4) for leaf in jax.tree.leaves(tree)) * _GRADIENT


class Probe:
    """An optimizer, on a tree that is shaped as the target's parameters are."""

    def __init__(
        self, optimizer: Transformation, tree: Node, side: Parameters, is_shrunk: bool
    ) -> None:
        self._optimizer, self._tree, self._side = optimizer, tree, side
        self._places = side.places(tree)
        self.is_shrunk = is_shrunk
        self.shapes = {name: self.sized(side.slots[name].shape) for name in self._places.values()}

    def sized(self, shape: Shape) -> Shape:
        return shrunk(shape) if self.is_shrunk else shape

    @functools.cached_property
    def plain(self) -> Run:
        return self._run({}, None)

    @functools.cached_property
    def fresh(self) -> Run:
        return self._run({}, 0)

    def edited(self, edits: Mapping[str, Edit]) -> Run:
        return self._run(edits, self.plain.steps)

    def _inputs(self, edits: Mapping[str, Edit], step: int) -> tuple[Any, Any]:
        weights, gradients = {}, {}
        for number, (node, name) in enumerate(self._places.items()):
            shape = self.shapes[name]
            start, now = (np.random.default_rng(seed) for seed in ([number], [number, step + 1]))
            signs = start.choice([-1.0, 1.0], shape)
            weight = signs * start.uniform(0.5, 1.5, shape) + 0.01 * now.uniform(-1, 1, shape)
            gradient = _GRADIENT * start.choice([-1.0, 1.0], shape) * now.uniform(1, 2, shape)
            if name in edits:
                weight, gradient = edits[name](np.asarray(weight), np.asarray(gradient))
            weights[node], gradients[node] = (
                jnp.asarray(np.asarray(each, "float32")) for each in (weight, gradient)
            )
        return self._tree.rebuilt(weights), self._tree.rebuilt(gradients)

    def _update(self, weights: Any, gradients: Any, state: Any) -> tuple[Any, Any]:
        try:
            return self._optimizer.update(gradients, state, weights)
        except (TypeError, ValueError):  # Line searches and their kin ask for the loss too.
            extra = {"value": _loss(weights), "grad": gradients}
            try:
                return self._optimizer.update(gradients, state, weights, **extra, value_fn=_loss)
            except (TypeError, ValueError):
                return self._optimizer.update(gradients, state, weights, obj_fn=_loss)

    def _run(self, edits: Mapping[str, Edit], count: int | None) -> Run:
        """`count` steps, or as many as it takes to move the weights."""
        moved: Values = {}
        steps = moves = 0
        try:
            with warnings.catch_warnings(action="ignore"), jax.disable_jit():
                state = self._optimizer.init(self._inputs(edits, 0)[0])
                while steps < count if count is not None else moves <= _MOVES:
                    if steps == _MOST_STEPS:
                        raise ValueError(f"it moves no weight in {steps} steps")
                    updates, state = self._update(*self._inputs(edits, steps), state)
                    found = self._side.places(tree_of(updates))
                    now = {name: np.asarray(node.value, float) for node, name in found.items()}
                    moved = {name: moved.get(name, 0) + value for name, value in now.items()}
                    steps, moves = steps + 1, moves + any(value.any() for value in now.values())
                return Run(steps, moved, self._fields(state))
        except Exception as error:  # It is the user's code, on values that it may not expect.
            raise Unobservable(f"{type(error).__name__}: {error}") from error

    def _fields(self, state: Any) -> dict[Words, dict[str, dict[Words, np.ndarray]]]:
        parts = paired(tree_of(state), None, (self._side, self._side)).walk()
        return {
            part.keys: {
                name: {place: np.asarray(leaf.value) for place, leaf in leaves.items()}
                for name, leaves in part.theirs.items()
            }
            for part in parts
            if part.theirs
        }

    def counters(self) -> dict[Words, int]:
        """The numbers that go up by one at every step, with their first values."""
        far = math.factorial(10) + 1  # A number that goes round in a cycle does not stay there.
        try:
            with warnings.catch_warnings(action="ignore"), jax.disable_jit():
                inputs = self._inputs({}, 0)
                state = tree_of(self._optimizer.init(inputs[0]))
                numbers = {
                    words: leaf
                    for words, leaf in state.leaves()
                    if leaf.is_array
                    and not leaf.shape
                    and jnp.issubdtype(leaf.read().dtype, jnp.integer)
                }
                late = state.rebuilt({leaf: leaf.read() * 0 + far for leaf in numbers.values()})
                after = dict(tree_of(self._update(*inputs, late)[1]).leaves())
        except Exception as error:
            raise Unobservable(f"{type(error).__name__}: {error}") from error
        return {
            words: int(leaf.value)
            for words, leaf in numbers.items()
            if words in after and after[words].value == far + 1
        }
