"""Probe weights for the source, and the target's weights that the plan makes of them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from bridge._check.subject import Subject
from bridge._core.leaves import is_abstract, is_inexact, is_key, to_host
from bridge._graph import kernels
from bridge._graph.axes import depth_of
from bridge._graph.evaluate import Array, stored, wide_dtype
from bridge._graph.function import concrete
from bridge._graph.lowrank import LARGE, LowRank, random_array, run_recipe, standing_in
from bridge._graph.nodes import (
    Kind,
    Node,
    ancestors,
    consumers_in,
    descendants,
    only_moves,
    stays_factored,
)
from bridge._graph.statistics import statistics_of
from bridge._plan import steps as recipes
from bridge._plan.plan import entries_of


class Spread(NamedTuple):
    """Probes are uniform, with this mean and standard deviation."""

    mean: float
    deviation: float
    is_positive: bool = False
    is_factored: bool = False


class Weights:
    """Both models' arrays at one choice of the source's. Each is made when it is first read.

    Attributes:
        spreads: For each of the source's arrays that the plan carries, and so may be anything.
        is_own: Whether these are the source's own arrays.
    """

    def __init__(
        self,
        subject: Subject,
        spreads: Mapping[str, Spread],
        make: Callable[[str], Array] | None = None,
        like: tuple[Weights, frozenset[str]] | None = None,
    ) -> None:
        self.spreads, self.is_own = spreads, make is None
        self._subject, self._make, self._like = subject, make, like
        self._made: tuple[dict[str, Array], dict[str, Array]] = {}, {}
        sums = statistics_of(subject.functions[0].model).values() if like is None else ()
        self.averages: dict[str | None, str] = (
            like[0].averages if like else {s.hidden: s.value for s in sums if s.hidden != s.value}
        )

    def source(self, path: str) -> Array:
        path = self.averages.get(path, path)  # Settled, a running sum is the average itself.
        if path not in self._made[0]:
            if self._make is None or path not in self.spreads:
                self._made[0][path] = self._own(0, path)
            else:
                self._made[0][path] = self._required(path, self._make(path))
        return self._made[0][path]

    def target(self, path: str) -> Array:
        if path not in self._made[1]:
            self._made[1][path] = self._planned(path)
        return self._made[1][path]

    def _own(self, side: int, path: str) -> Array:
        array = self._subject.arrays[side][path]
        if is_abstract(array) and is_inexact(array) and array.size >= LARGE:
            return standing_in(LowRank(array.shape, []))
        array = concrete(array)
        return standing_in(array) if is_key(array) else stored(to_host(array))

    def _planned(self, path: str) -> Array:
        plan = self._subject.plan
        if plan is None or path not in entries_of(plan).steps:
            return self._own(1, path)
        steps = entries_of(plan).steps[path]
        sources = [self.averages.get(name, name) for name in recipes.sources_of(steps)]
        if self._like is not None and self._like[1].isdisjoint(sources):
            return self._like[0].target(path)

        def widened(name: str) -> Array:
            return self.source(name).astype(wide_dtype(self.source(name).dtype))

        made = run_recipe(steps, self.source if recipes.only_moves(steps) else widened)
        leaf = self._subject.graphs[1].weights[path]
        return (
            made
            if is_key(made) or (leaf.is_float and made.dtype.kind in "fc")
            else np.asarray(made, wide_dtype(leaf.dtype))
        )

    def _required(self, path: str, value: Array) -> Array:
        """The plan holds only where the weights that it drops have one value."""
        for steps, required in (
            entries_of(self._subject.plan).requirements if self._subject.plan else ()
        ):
            if recipes.sources_of(steps) == [path] and recipes.only_moves(steps):
                places = np.arange(value.size).reshape(value.shape)
                value = np.array(value, np.result_type(value, np.float64))
                value.flat[np.ravel(recipes.run(steps, {path: places}.__getitem__, np))] = required
        return value

    def replaced(self, arrays: Mapping[str, Array]) -> Weights:
        """These weights, but for some of the source's. A variance stays positive."""
        if not arrays:
            return self

        def make(path: str) -> Array:
            if path not in arrays:
                return self.source(path)
            return np.abs(arrays[path]) if self.spreads[path].is_positive else arrays[path]

        return Weights(self._subject, self.spreads, make, (self, frozenset(arrays)))

    def scaled(self, paths: Iterable[str], factor: float) -> Weights:
        return self.replaced({path: self.source(path) * factor for path in paths})


class Point(NamedTuple):
    """One choice of inputs and weights. `inputs` has the source's that are not as given."""

    inputs: Mapping[int, Array]
    weights: Weights


def own_weights(subject: Subject) -> Weights:
    return Weights(subject, _spreads(subject))


def probe_weights(subject: Subject, near_own: bool = False) -> Weights:
    """Seeded weights, since real ones hold zeros and ones that hide mistakes.

    They keep activations near 1, or else stay `near_own` for a model with a narrow domain.
    """
    own = own_weights(subject)

    def make(path: str) -> Array:
        rng = np.random.default_rng(zlib.crc32(path.encode()))
        leaf, spread = subject.graphs[0].weights[path], own.spreads[path]
        if near_own and not is_abstract(subject.arrays[0][path]):
            noise = random_array(rng, leaf.shape, 0, 12**-0.5, False)
            return np.asarray(own.source(path) * (1 + noise / 4) + np.abs(noise) / 64)
        is_factored = spread.is_factored and not spread.is_positive
        value = random_array(rng, leaf.shape, spread.mean, spread.deviation, is_factored)
        return value + 1j * np.flip(value) if leaf.dtype.kind == "c" else value

    return Weights(subject, own.spreads, make) if own.spreads else own


def _spreads(subject: Subject) -> dict[str, Spread]:
    if subject.plan is None:
        return {}
    graph = subject.graphs[0]
    consumers = consumers_in(ancestors(graph.roots))
    carried = {
        path
        for steps in entries_of(subject.plan).steps.values()
        for path in recipes.sources_of(steps)
    }
    return {
        path: _spread(leaf, consumers)._replace(is_factored=stays_factored(leaf, consumers))
        for path, leaf in graph.weights.items()
        if leaf.is_float and path in carried
    }


def _spread(leaf: Node, consumers: Mapping[Node, list[Node]]) -> Spread:
    def is_shifted(node: Node) -> bool:
        return node.kind is Kind.WEIGHTS and (
            only_moves(node) or node.op in ("add", "max", "div", "select_n")
        )

    uses = descendants(leaf, consumers, is_shifted)
    if any(use.op in ("sqrt", "rsqrt", "log", "pow") and use.kind is Kind.WEIGHTS for use in uses):
        return Spread(1.0, 0.25, is_positive=True)
    products = [use for use in uses if use.op in kernels.PRODUCTS]
    if products:
        depth = depth_of(products[0].op, products[0].params, products[0].inputs[1].shape)
        return Spread(0.0, 1 / math.sqrt(max(depth, 1)))
    if any(use.op in ("mul", "div") for use in uses):
        return Spread(1.0, 0.25)
    return Spread(0.0, 0.7 if any(use.op == "gather" for use in uses) else 0.2)
