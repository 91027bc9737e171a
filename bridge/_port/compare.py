"""`compare`: two filled models side by side, in eval or in training."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge._check.findings import Cause
from bridge._check.gradients import gradient_errors
from bridge._check.subject import Subject
from bridge._core.errors import BridgeValueError
from bridge._core.leaves import byte_size, dtype_of, is_inexact, is_key, to_host
from bridge._core.progress import Progress
from bridge._core.view import view
from bridge._explain.report import Check, Divergence, Report
from bridge._graph.nodes import ancestors
from bridge._graph.normal import rounding_of
from bridge._graph.outputs import error_between
from bridge._match.attempt import match
from bridge._match.derive import slots
from bridge._plan import steps as recipes
from bridge._plan.plan import Plan
from bridge._port.subject import Example, filled, subject_of, task_of
from bridge._port.verdict import Verdict, announce

# Weights that went through float32 arithmetic are still the same weights within this.
_SAME_WEIGHTS = 1e-5
# The search takes many times the weights' memory, which a comparison can do without.
_LARGEST_SEARCHED = 512 * 2**20
# A gradient passes through each layer twice, and sums over the batch.
_GRADIENT_MARGIN = 4


def compare(
    a: Any,
    b: Any,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    target_args: tuple[Any, ...] | None = None,
    target_kwargs: Mapping[str, Any] | None = None,
    key: Any = None,
    grads: bool = False,
    mode: str = "eval",
    strict: bool = False,
) -> Report:
    """Check that two models are one function, and say where they first differ.

    The report calls `a` the source and `b` the target. Other arguments are those of `port`.

    Args:
        a: A `Model`, or what `view` takes alone.
        b: The other one.
        *args: The example.
        kwargs: Its keyword arguments.
        target_args: The same example as `b` takes it.
        target_kwargs: Likewise, for the keyword arguments.
        key: The key for both models.
        grads: Also compare the gradients of the weights and of the input.
        mode: With `"train"`, compare training outputs, dropout and the state that a step writes.
        strict: Count any warning as a difference.
    """
    if mode not in ("eval", "train"):
        raise BridgeValueError(f'mode is "eval" or "train", not {mode!r}.')
    source, target = filled(view(a), "source"), filled(view(b), "target")
    example = Example(args, kwargs, target_args, target_kwargs, key)
    with Progress("Comparing") as progress:
        subject = subject_of(source, target, example, mode)
        plan = _by_path(subject)
        needs_eval = mode == "train" and (plan is None or grads)
        in_eval = subject_of(source, target, example, "eval") if needs_eval else subject
        if plan is None and (grads or sum(map(byte_size, source._arrays)) <= _LARGEST_SEARCHED):
            plan = _searched(in_eval, progress)
        progress(stage="Verifying")
        is_ported = plan is not None and _gives_the_target(plan, subject)
        verdict = Verdict(dataclasses.replace(subject, plan=plan if is_ported else None), mode)
        verdict.verify(lambda: (source._arrays, target._arrays))
        if grads and verdict.report.ok:
            is_random = any(
                node.op == "draw" for g in subject.graphs for node in ancestors(g.roots)
            )
            if is_random:
                verdict.report.notes.append(
                    "The masks differ, so gradients were compared in eval mode."
                )
            _compare_gradients(in_eval if is_random else subject, plan, verdict)
    report = verdict.finished(strict)
    if not strict:
        announce(report)
    return report


def _by_path(subject: Subject) -> Plan | None:
    """The plan that copies each array, if both models hold the same ones under the same paths."""
    theirs, ours = (slots(function.model) for function in subject.functions)
    if {path: slot.shape for path, slot in theirs.items()} != {
        path: slot.shape for path, slot in ours.items()
    }:
        return None
    carried = {path: slot for path, slot in ours.items() if slot.collection != "rngs"}
    plan = Plan(theirs, carried, {path: [{"op": "source", "path": path}] for path in carried}, [])
    return plan if _gives_the_target(plan, subject) else None


def _searched(subject: Subject, progress: Progress) -> Plan | None:
    try:
        found = match(task_of(subject, {}), progress)
    except Exception:  # Whatever defeats the search, the models' own weights can be compared.
        return None
    return found.plan if found.guess is None else None


def _gives_the_target(plan: Plan, subject: Subject) -> bool:
    """Whether the target holds what the plan makes of the source's arrays, but for rounding."""
    theirs, ours = subject.arrays

    def read(path: str) -> np.ndarray:
        return recipes.widened(to_host(theirs[path]))

    for path, steps in plan._steps.items():
        arrays = [ours[path], *(theirs[name] for name in recipes.sources_of(steps))]
        if any(map(is_key, arrays)):
            continue
        types = {dtype_of(array) for array in arrays if is_inexact(array)}
        is_exact = len(types) == 1 and recipes.only_moves(steps)
        rounding = 0 if is_exact else max((2 * rounding_of(dtype) for dtype in types), default=0)
        if error_between(ours[path], recipes.run(steps, read, np)) > max(
            rounding, _SAME_WEIGHTS if types else 0
        ):
            return False
    return all((recipes.run(steps, read, np) == value).all() for steps, value in plan._requirements)


def _compare_gradients(subject: Subject, plan: Plan | None, verdict: Verdict) -> None:
    report, tolerance = verdict.report, _GRADIENT_MARGIN * verdict.tolerance
    if plan is None:
        sentence = (
            "the weights cannot be paired, so neither can their gradients; bridge.port says why"
        )
        report.first_divergence = Divergence(sentence, kind=Cause.GRADIENT.value)
        return
    # What is already known to differ in the outputs differs in the gradients too.
    tolerance = max(tolerance, _GRADIENT_MARGIN * max(check.tolerance for check in report.checks))
    errors = gradient_errors(subject, plan)
    report.checks.append(
        Check("gradients of the weights", max(errors.weights.values(), default=0.0), tolerance)
    )
    if errors.inputs is not None:
        report.checks.append(Check("gradients of the input", errors.inputs, tolerance))
    if not report.ok:
        worst = max(errors.weights, key=errors.weights.__getitem__, default=None)
        twin = next(
            (name for name, steps in plan._steps.items() if worst in recipes.sources_of(steps)),
            None,
        )
        sentence = (
            "the outputs agree but the gradients do not: look for stop_gradient or a custom "
            "derivative"
        )
        report.first_divergence = Divergence(
            sentence, twin, None, worst, None, Cause.GRADIENT.value
        )
