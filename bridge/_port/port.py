"""`port`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from bridge._check.plans import check_shapes
from bridge._core.errors import BridgeTypeError, BridgeValueError
from bridge._core.garbage import seldom_collected
from bridge._core.inside import arrays_of, structure_of
from bridge._core.leaves import is_abstract
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._core.types import NativeModel, PyTree, RandomKeys
from bridge._core.view import view
from bridge._explain.verdict import Verdict, announce
from bridge._match.hints import Hint, read_hints
from bridge._match.match import match
from bridge._match.task import Match
from bridge._plan.plan import Plan
from bridge._port.filling import planned_arrays, planned_shapes
from bridge._port.result import Ported, refusal
from bridge._port.subject import Example, subject_of, task_of, untraced


def port(
    source: NativeModel,
    target: NativeModel,
    /,
    *args: PyTree,
    kwargs: Mapping[str, PyTree] | None = None,
    target_args: tuple[PyTree, ...] | None = None,
    target_kwargs: Mapping[str, PyTree] | None = None,
    key: RandomKeys | None = None,
    hints: Mapping[str, Hint] | None = None,
    plan: Plan | None = None,
    strict: bool = False,
) -> Ported:
    """Move weights into another implementation of the same function, found by what they compute.

    Both models run in eval mode. Only a verified port is returned. Each of the report's warnings
    is also raised as a `BridgeWarning`.

    Args:
        source: The model that has the weights: a `Model`, or what `view` takes alone. If it is
            abstract, the plan is verified on probe weights and the result's model is abstract.
        target: The model to fill. It may be abstract. Its arrays' placement is kept.
        *args: An example input. A small batch and a few steps of a sequence are best.
        kwargs: The example's keyword arguments.
        target_args: The same example as the target takes it, if that differs.
        target_kwargs: Likewise, for the keyword arguments.
        key: The key for both models, if they draw random numbers in eval mode.
        hints: By target path, a source path or a function of the source's arrays, such as
            `lambda w: w["table"].T`. A hint overrides the search, and is verified like the rest.
        plan: A plan to verify. Nothing is searched for.
        strict: Refuse the port if there is any warning.

    Returns:
        The filled target, the plan and the report.

    Raises:
        PortError: With a `.report` that says where the models differ, and a partial `.plan`.

    Examples:
        >>> w, x = jnp.arange(4.0).reshape(2, 2), jnp.ones((1, 2))
        >>> old = bridge.view(lambda w, x: x @ w["a"], {"a": w})
        >>> new = bridge.view(lambda w, x: x @ w["b"].T, {"b": 0 * w})
        >>> bridge.port(old, new, x).model["b"].value.tolist()
        [[0.0, 2.0], [1.0, 3.0]]
    """
    source, target = untraced(view(source), "source"), view(target)
    if plan is not None:
        _check_given(plan, hints, source, target)
    named = read_hints(hints or {}, source, target)
    example = Example(args, kwargs, target_args, target_kwargs, key)
    has_weights = not any(map(is_abstract, arrays_of(source)))
    with Progress("Tracing") as progress, seldom_collected():
        subject = subject_of(source, target, example, "eval")
        found = match(task_of(subject, named), progress) if plan is None else Match(plan)
        fill = planned_arrays if has_weights else planned_shapes
        ported = functools.cache(lambda: fill(found.plan, source, target))
        progress(stage="Verifying")
        verdict = Verdict(dataclasses.replace(subject, plan=(found.guess or found).plan), "eval")
        verdict.warn(found.warnings)
        if found.guess is not None:
            verdict.explain(found.guess.inputs, found.guess.homeless, found.guess.spent_budget)
        elif found.obstacle is not None:
            verdict.refuse(*found.obstacle)
        elif plan is not None:
            verdict.review_plan()
        if verdict.report.first_divergence is None:
            verdict.verify((lambda: (arrays_of(source), ported())) if has_weights else None)
    report = verdict.finished(strict)
    report.notes += found.notes
    if not report.ok:
        raise refusal(report, found)
    announce(report)
    return Ported(Model(structure_of(target), ported()), found.plan, report)


def _check_given(
    plan: Plan, hints: Mapping[str, Hint] | None, source: Model, target: Model
) -> None:
    if not isinstance(plan, Plan):
        raise BridgeTypeError("plan= takes a Plan. For a file, give bridge.Plan.load(path).")
    if hints:
        raise BridgeValueError("With plan= nothing is searched for, so leave hints= out.")
    check_shapes(plan, source, target)
