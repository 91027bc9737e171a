"""Running an optimizer on made-up weights and gradients, to see what it does."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from bridge._core.types import PyTree, Shape
from bridge._plan.training.pairing import paired
from bridge._plan.training.trees import Node, Parameters, Words, tree_of

# Small enough that clipping stays idle, and far above any usual epsilon.
_GRADIENT = 5e-3
# Gradient accumulation moves nothing for a while.
MOST_STEPS = 130
_MOVES = 2

Values = dict[str, np.ndarray]
# Changes one parameter's weights and gradient before the optimizer sees them.
Edit = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Transformation(Protocol):
    """What is needed of an `optax.GradientTransformation`."""

    init: Callable[..., PyTree]
    update: Callable[..., tuple[PyTree, PyTree]]


class Unobservable(Exception):
    """The optimizer does not run on made-up values."""


class Regime(NamedTuple):
    """Factors on the usual gradients and weights, and the steps that accumulators have counted."""

    gradients: float = 1.0
    weights: float = 1.0
    age: int = 0


# A threshold may be anywhere, and may be on a gradient, on a weight or on their ratio. Adam's
# update is largest when its accumulators are old and were idle.
EXTREMES = (Regime(1e3), Regime(1e7, 1e-3, age=10_000), Regime(1e-4, 1e2))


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


def _loss(tree: PyTree, **_: object) -> jax.Array | float:
    return sum(jnp.sum(leaf**4) for leaf in jax.tree.leaves(tree)) * _GRADIENT


def _cut(value: np.ndarray, axes: Shape) -> list[np.ndarray]:
    """The first slice along each axis in turn, and what is left."""
    if not axes:
        return [value]
    first, rest = np.split(value, [1], axes[0])
    return [first, *_cut(rest, axes[1:])]


def _joined(pieces: list[jax.Array], axes: Shape) -> np.ndarray:
    first = np.asarray(pieces[0], float)
    return np.concatenate([first, _joined(pieces[1:], axes[1:])], axes[0]) if axes else first


@contextlib.contextmanager
def observing() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"), jax.disable_jit():
            yield
    except Exception as error:  # It is the user's code, on values that it may not expect.
        raise Unobservable(f"{type(error).__name__}: {error}") from error


class Probe:
    """An optimizer, on a tree that is shaped as the target's parameters are."""

    def __init__(
        self, optimizer: Transformation, tree: Node, side: Parameters, is_shrunk: bool
    ) -> None:
        self._optimizer, self._tree, self._side = optimizer, tree, side
        self._places = side.places(tree)
        self.is_shrunk, self.regime = is_shrunk, Regime()
        self._cuts: Mapping[str, Shape] = {}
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

    def varied(self, regime: Regime, cuts: Mapping[str, Shape] | None = None) -> Probe:
        """For as many steps. A parameter in `cuts` is a list of pieces, cut along those axes."""
        other = copy.copy(self)
        other.regime, other._cuts = regime, cuts or {}
        other.plain = other._run({}, self.plain.steps)
        return other

    def tree(self, values: Values) -> PyTree:
        """The parameters' tree, with these values."""
        leaves: dict[Node, jax.Array | list[jax.Array]] = {}
        for node, name in self._places.items():
            value = np.asarray(values[name], "float32")
            pieces = list(map(jnp.asarray, _cut(value, self._cuts.get(name, ()))))
            leaves[node] = pieces if name in self._cuts else pieces[0]
        return self._tree.rebuilt(leaves)

    def values(self, tree: PyTree) -> Values:
        """The inverse of `tree`."""
        return {
            name: _joined(node.value, self._cuts[name])
            if name in self._cuts
            else np.asarray(node.value, float)
            for node, name in self._side.places(tree_of(tree)).items()
        }

    def _inputs(self, edits: Mapping[str, Edit], step: int) -> tuple[PyTree, PyTree]:
        weights, gradients = {}, {}
        for number, name in enumerate(self._places.values()):
            shape = self.shapes[name]
            start, now = (np.random.default_rng(seed) for seed in ([number], [number, step + 1]))
            signs = start.choice([-1.0, 1.0], shape)
            weight = signs * start.uniform(0.5, 1.5, shape) + 0.01 * now.uniform(-1, 1, shape)
            gradient = _GRADIENT * start.choice([-1.0, 1.0], shape) * now.uniform(1, 2, shape)
            if self.regime != Regime() and gradient.size > 1:
                gradient.flat[0] = 0  # Or after Adam, every piece of an array has the same norm.
            if name in edits:
                weight, gradient = edits[name](np.asarray(weight), np.asarray(gradient))
            weights[name] = weight * self.regime.weights
            gradients[name] = gradient * self.regime.gradients
        return self.tree(weights), self.tree(gradients)

    def init(self, weights: PyTree) -> PyTree:
        state = self._optimizer.init(weights)
        if not self.regime.age:
            return state
        tree = tree_of(state)
        # A schedule's count has no arrays beside it, and stays: later, its rate may be 0.
        counts = {
            leaf: leaf.value + self.regime.age
            for node in tree.walk()
            if any(child.has_arrays and not child.is_array for child in node.children)
            for leaf in node.children
            if leaf.key in ("count", "step") and leaf.is_array and not leaf.shape
        }
        return tree.rebuilt(counts)

    def update(self, weights: PyTree, gradients: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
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
        with observing():
            state = self.init(self._inputs(edits, 0)[0])
            while steps < count if count is not None else moves <= _MOVES:
                if steps == MOST_STEPS:
                    raise ValueError(f"it moves no weight in {steps} steps")
                updates, state = self.update(*self._inputs(edits, steps), state)
                now = self.values(updates)
                moved = {name: moved.get(name, 0) + value for name, value in now.items()}
                steps += 1
                if any(value.any() for value in now.values()):
                    moves += 1
            return Run(steps, moved, self.fields(state))

    def fields(self, state: PyTree) -> dict[Words, dict[str, dict[Words, np.ndarray]]]:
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
        with observing():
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
            after = dict(tree_of(self.update(*inputs, late)[1]).leaves())
        return {
            words: int(leaf.value)
            for words, leaf in numbers.items()
            if words in after and after[words].value == far + 1
        }
