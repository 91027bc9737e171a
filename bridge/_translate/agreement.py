"""The checks that follow the port. They leave out what it has done: other shapes, and real runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bridge._check import check
from bridge._check.native import Native
from bridge._check.subject import Subject
from bridge._core.inside import arrays_of, layout_of
from bridge._core.leaves import is_inexact, is_key, shape_of, to_host
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._core.types import Array, Leaf, RandomKeys
from bridge._explain.report import Check, Report
from bridge._explain.verdict import Verdict
from bridge._graph.function import Function
from bridge._graph.nodes import ancestors
from bridge._match.hints import Hints
from bridge._match.match import match
from bridge._plan import steps as recipes
from bridge._plan.plan import Plan, entries_of
from bridge._port.subject import Example as Call
from bridge._port.subject import subject_of, task_of
from bridge._translate.compiling import run_once
from bridge._translate.draft import Example
from bridge._translate.unread import ported_with_unread

_GRADIENT_TOLERANCE = 5e-4


class _AtOneShape(Function):
    def __call__(
        self, arrays: Sequence[Leaf], data: Sequence[Leaf], key: RandomKeys
    ) -> tuple[list[Array], list[Array]]:
        if list(map(shape_of, data)) != list(map(shape_of, self.inputs.arrays())):
            raise ValueError("Other shapes were tried with the port.")
        return super().__call__(arrays, data, key)


class _OnGraphs(Verdict):
    def compare_graphs(self) -> None:
        findings = check.check(self._subject)
        if findings.has_values:
            native = Native(self._subject, findings)
            self.tolerance = native.tolerance
            self._record(self._subject, findings, native, None)


def _subject(old: Model, new: Model, example: Example, mode: str) -> Subject:
    return subject_of(old, new, Call(example.args, example.kwargs, None, None, None), mode)


def _as_graphs(subject: Subject, plan: Plan, mode: str) -> Verdict:
    a, b = (_AtOneShape(f.model, f.inputs, f.key) for f in subject.functions)
    for pinned, function in zip((a, b), subject.functions, strict=True):
        vars(pinned).update(vars(function))
    subject = dataclasses.replace(subject, functions=(a, b), plan=plan)
    verdict = _OnGraphs(subject, mode)
    verdict.compare_graphs()
    return verdict


def in_training(old: Model, new: Model, example: Example, plan: Plan) -> Report:
    """Outputs, dropout and the state that a step writes, and then gradients."""
    subject = _subject(old, new, example, "train")
    verdict = _as_graphs(subject, plan, "train")
    if verdict.report.ok:
        draws = any(
            node.op == "draw" for graph in subject.graphs for node in ancestors(graph.roots)
        )
        exact = _subject(old, new, example, "eval") if draws else subject
        error = _gradient_error(exact, plan)
        if error <= _GRADIENT_TOLERANCE:
            verdict.report.checks.append(
                Check("gradients of the weights", error, _GRADIENT_TOLERANCE)
            )
            if draws:
                verdict.report.notes.append(
                    "The masks differ, so gradients were compared in eval mode."
                )
        else:  # The slower way allows for rounding and for any plan, and says where they differ.
            verdict.compare_gradients(exact, plan)
    return verdict.finished(False)


def in_other_configuration(old: Model, new: Model, example: Example, progress: Progress) -> Report:
    subject = _subject(old, new, example, "eval")
    found = match(task_of(subject, Hints({}, {})), progress)
    if found.guess is None and found.obstacle is None:
        return _as_graphs(subject, found.plan, "eval").finished(False)
    return ported_with_unread(old, new, example).report


def _gradient_error(subject: Subject, plan: Plan) -> float:
    """Relative to the largest gradient. A plan that only moves weights moves gradients alike."""
    if any(graph.has_checks for graph in subject.graphs):
        return np.inf
    theirs, ours = map(_gradients, subject.functions)
    scale = max((float(np.abs(g).max(initial=0)) for g in theirs.values()), default=0) or 1
    errors = [0.0]
    for path, gradient in ours.items():
        steps = entries_of(plan).steps.get(path)
        if steps is None:
            continue
        if not (recipes.only_moves(steps) and set(recipes.sources_of(steps)) <= theirs.keys()):
            return np.inf
        moved = recipes.run(steps, theirs.__getitem__, np)
        errors.append(float(np.abs(gradient - moved).max(initial=0)) / scale)
    return float(np.nan_to_num(np.max(errors), nan=np.inf))


def _gradients(function: Function) -> dict[str, np.ndarray]:
    model = function.model
    chosen = [
        i
        for i in layout_of(model).by_collection.get("params", ())
        if is_inexact(arrays_of(model)[i])
    ]

    def loss(
        weights: dict[int, Array], arrays: list[Array], data: list[Array]
    ) -> jax.Array | float:
        results, _ = function([weights.get(i, a) for i, a in enumerate(arrays)], data, function.key)
        wide = [jnp.real(y).astype("float32") for y in results if not is_key(y) and is_inexact(y)]
        return sum((jnp.tanh(y) + jnp.cos(y)).sum() for y in wide) + 0.0

    weights = {i: arrays_of(model)[i] for i in chosen}
    with jax.default_matmul_precision("highest"):
        found = run_once(jax.grad(loss), weights, list(arrays_of(model)), function.inputs.arrays())
    return {layout_of(model).names[i]: recipes.widened(to_host(g)) for i, g in found.items()}
