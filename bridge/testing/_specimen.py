"""What a backend gives the conformance suite."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import bridge
from bridge._core.leaves import is_array, is_inexact
from bridge._core.types import Array, NativeModel, PyTree


def normal(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def randomised(tree: PyTree, seed: int = 0) -> PyTree:
    """`tree` with noise on every float leaf, since zeros and ones hide mistakes."""
    rng = np.random.default_rng(seed)

    def shift(leaf: PyTree) -> PyTree:
        if not (is_array(leaf) and is_inexact(leaf)):
            return leaf
        noise = rng.uniform(0.05, 0.4, leaf.shape)
        return jnp.asarray((np.asarray(leaf) + noise).astype(leaf.dtype))

    return jax.tree.map(shift, tree)


@dataclasses.dataclass(frozen=True)
class Example:
    """One small native model, and the framework's own way to run it.

    Attributes:
        view: The positional arguments of `bridge.view`.
        weights: What `unwrap` must return. It is a pytree; use random non-zero values.
        run: `run(weights, x, train)` gives `(output, weights afterwards)`, without bridge and
            without changing its arguments.
        x: An input whose first axis is a batch of 8.
        options: Keywords for `bridge.view`.
        as_tree: For a framework whose models are no pytrees: makes one of what `unwrap` returns.
            `weights` and `run` then have that form.
        gradients: For one that `jax.grad` cannot see through: `gradients(weights, x, train)` is its
            own gradient of the output's mean square, for each float leaf of `weights`.

    Examples:
        >>> def forward(w, x):
        ...     return x @ w
        >>> w = jnp.arange(16.0).reshape(4, 4)
        >>> example = testing.Example((forward, w), w, lambda w, x, train: (forward(w, x), w))
        >>> example.model().backend
        'function'
    """

    view: tuple[NativeModel, ...]
    weights: PyTree
    run: Callable[[PyTree, jax.Array, bool], tuple[PyTree, PyTree]]
    x: jax.Array = dataclasses.field(default_factory=lambda: normal(1, 8, 4))
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    as_tree: Callable[[NativeModel], PyTree] | None = None
    gradients: Callable[[PyTree, jax.Array, bool], Sequence[Array]] | None = None

    def model(self) -> bridge.Model:
        """The example's view."""
        return bridge.view(*self.view, **self.options)

    def weights_of(self, model: bridge.Model) -> PyTree:
        """The unwrapped model, in the form of `weights`."""
        return model.unwrap() if self.as_tree is None else self.as_tree(model.unwrap())


@dataclasses.dataclass(frozen=True)
class Specimen:
    """A backend's examples, each made by a function. Cases that need an absent one are skipped.

    Attributes:
        backend: What `model.backend` must report.
        plain: A model with parameters only.
        stateful: One whose state changes in training and is read only in evaluation.
        random: One with dropout in training.
        tied: One that computes `x @ w @ w`, reaching its only weight by two paths.

    Examples:
        >>> def forward(w, x):
        ...     return x @ w
        >>> w = jnp.arange(16.0).reshape(4, 4)
        >>> example = testing.Example((forward, w), w, lambda w, x, train: (forward(w, x), w))
        >>> testing.Specimen("function", plain=lambda: example).stateful is None
        True
    """

    backend: str
    plain: Callable[[], Example]
    stateful: Callable[[], Example] | None = None
    random: Callable[[], Example] | None = None
    tied: Callable[[], Example] | None = None
