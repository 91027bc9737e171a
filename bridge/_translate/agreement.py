"""The checks that follow the port. They leave out what it has done: other shapes, and real runs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

import jax

from bridge._check import check
from bridge._check.gradients import gradients_of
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
from bridge._translate.gradients import compared, unchanging_key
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

    def in_mode(mode: str) -> Subject:
        return _subject(draft.for_mode(old, mode), new, example, mode)

    subject = in_mode("train")
    verdict = _as_graphs(subject, plan, "train")
    if not verdict.report.ok:
        return verdict.finished(False)
    draws = subject.draws
    # PyTorch's layouts would give other masks, even from one key.
    may_share = draws and draft.own_gradients is None
    found = _between_graphs(subject, plan, unchanging_key()) if may_share else None
    if found is None:
        at, key = in_mode("eval") if draws else subject, jax.random.key(0)
        found = _with_own(at, plan, key, draft, verdict.tolerance) or _between_graphs(at, plan, key)
        if found is None:  # This way says where they differ.
            verdict.compare_gradients(at, plan)
            return verdict.finished(False)
        if draws:
            verdict.report.notes.append(GRADIENTS_IN_EVAL)
    verdict.report.checks.append(found)
    return verdict.finished(False)


def _with_own(
    subject: Subject, plan: Plan, key: jax.Array, draft: Draft, rounding: float
) -> Check | None:
    """Against the old framework's gradients. Only for an author's backward is a failure final."""
    if draft.own_gradients is None:
        return None
    old = subject.functions[0]
    if draft.has_own_backward:
        tolerance = max(_GRADIENT_TOLERANCE, GRADIENT_MARGIN * rounding)
        return compared(draft.own_gradients(old), subject, plan, key, tolerance)
    with contextlib.suppress(Exception):  # Autograd refuses some code that exports.
        found = compared(draft.own_gradients(old), subject, plan, key, _GRADIENT_TOLERANCE)
        if found.ok:
            return found
    return None


def _between_graphs(subject: Subject, plan: Plan, key: jax.Array) -> Check | None:
    """The check, if it can be made and passes."""
    with contextlib.suppress(Exception):  # A model may take only JAX's own kinds of key.
        theirs = gradients_of(subject, 0, key)._replace(inputs={})
        if (found := compared(theirs, subject, plan, key, _GRADIENT_TOLERANCE)).ok:
            return found
    return None


def in_other_configuration(old: Model, new: Model, example: Example, progress: Progress) -> Report:
    subject = _subject(old, new, example, "eval")
    named = plan_by_names(old, new)
    if named is not None and (report := _as_graphs(subject, named, "eval").finished(False)).ok:
        return report
    found = match(task_of(subject, Hints({}, {})), progress)
    if found.guess is None and found.obstacle is None:
        return _as_graphs(subject, found.plan, "eval").finished(False)
    return ported_with_unread(old, new, example).report
