"""The checks that follow the port. They leave out what it has done: other shapes, and real runs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence

import jax

from bridge._check import check
from bridge._check.native import Native
from bridge._check.subject import Subject
from bridge._core.leaves import shape_of
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._core.types import Array, Leaf, RandomKeys
from bridge._explain.report import Check, Report
from bridge._explain.verdict import GRADIENT_MARGIN, GRADIENTS_IN_EVAL, Verdict
from bridge._graph.function import Function
from bridge._match.hints import Hints
from bridge._match.match import match
from bridge._plan.plan import Plan
from bridge._port.subject import Example as Call
from bridge._port.subject import subject_of, task_of
from bridge._translate.draft import Draft, Example
from bridge._translate.gradients import error_against, gradient_error, unchanging_key
from bridge._translate.unread import plan_by_names, ported_with_unread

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


def in_training(old: Model, new: Model, example: Example, plan: Plan, draft: Draft) -> Report:
    """Outputs, dropout and the state that a step writes, and then gradients."""
    old = draft.in_training(old)
    subject = _subject(old, new, example, "train")
    verdict = _as_graphs(subject, plan, "train")
    if not verdict.report.ok:
        return verdict.finished(False)

    def in_eval() -> Subject:
        return _subject(old, new, example, "eval")

    if draft.own_gradients is None:
        _compare_gradients(verdict, subject, in_eval, plan)
    else:
        if subject.draws:
            subject = in_eval()
            verdict.report.notes.append(GRADIENTS_IN_EVAL)
        error = error_against(draft.own_gradients(subject.functions[0]), subject, plan)
        tolerance = max(_GRADIENT_TOLERANCE, GRADIENT_MARGIN * verdict.tolerance)
        verdict.report.checks.append(Check("gradients of the weights and inputs", error, tolerance))
    return verdict.finished(False)


def _compare_gradients(
    verdict: Verdict, subject: Subject, in_eval: Callable[[], Subject], plan: Plan
) -> None:
    error, notes = math.inf, verdict.report.notes
    draws = subject.draws
    if not draws:
        error = gradient_error(subject, plan, jax.random.key(0))
    elif subject.functions[0].model.backend != "torch":  # Its layouts would give other masks.
        with contextlib.suppress(Exception):  # A model may take only JAX's own kinds of key.
            error = gradient_error(subject, plan, unchanging_key())
    if draws and error > _GRADIENT_TOLERANCE:
        subject = in_eval()
        error = gradient_error(subject, plan, jax.random.key(0))
        if error <= _GRADIENT_TOLERANCE:
            notes.append(GRADIENTS_IN_EVAL)
    if error <= _GRADIENT_TOLERANCE:
        verdict.report.checks.append(Check("gradients of the weights", error, _GRADIENT_TOLERANCE))
    else:  # The slower way allows for rounding and for any plan, and says where they differ.
        verdict.compare_gradients(subject, plan)


def in_other_configuration(old: Model, new: Model, example: Example, progress: Progress) -> Report:
    subject = _subject(old, new, example, "eval")
    named = plan_by_names(old, new)
    if named is not None and (report := _as_graphs(subject, named, "eval").finished(False)).ok:
        return report
    found = match(task_of(subject, Hints({}, {})), progress)
    if found.guess is None and found.obstacle is None:
        return _as_graphs(subject, found.plan, "eval").finished(False)
    return ported_with_unread(old, new, example).report
