"""`compare`: two filled models side by side, in eval or in training."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from bridge._check import plans
from bridge._check.subject import Subject
from bridge._core.errors import BridgeValueError
from bridge._core.garbage import seldom_collected
from bridge._core.inside import arrays_of
from bridge._core.progress import Progress
from bridge._core.types import NativeModel, PyTree, RandomKeys
from bridge._core.view import view
from bridge._explain.report import Report
from bridge._explain.verdict import Verdict, announce
from bridge._match.hints import Hints
from bridge._match.match import match
from bridge._plan.plan import Plan
from bridge._port.subject import Example, filled, subject_of, task_of


def compare(
    a: NativeModel,
    b: NativeModel,
    /,
    *args: PyTree,
    kwargs: Mapping[str, PyTree] | None = None,
    target_args: tuple[PyTree, ...] | None = None,
    target_kwargs: Mapping[str, PyTree] | None = None,
    key: RandomKeys | None = None,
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

    Returns:
        The report. A difference makes its `ok` false, and is no error.

    Raises:
        ValueError: A model is abstract, or returns no array.

    Examples:
        >>> w, x = jnp.arange(4.0).reshape(2, 2), jnp.ones((1, 2))
        >>> old = bridge.view(lambda w, x: x @ w["a"], {"a": w})
        >>> new = bridge.view(lambda w, x: x @ w["b"].T, {"b": 0 * w})
        >>> bridge.compare(old, new, x).ok
        False
    """
    if mode not in ("eval", "train"):
        raise BridgeValueError(f'mode is "eval" or "train", not {mode!r}.')
    source, target = filled(view(a), "source"), filled(view(b), "target")
    example = Example(args, kwargs, target_args, target_kwargs, key)
    with Progress("Comparing") as progress, seldom_collected():
        subject = subject_of(source, target, example, mode)
        plan = plans.by_path(subject)
        needs_eval = mode == "train" and (plan is None or grads)
        in_eval = subject_of(source, target, example, "eval") if needs_eval else subject
        if plan is None:
            plan = _searched(in_eval, progress)
        progress(stage="Verifying")
        is_ported = plan is not None and plans.gives_the_target(plan, subject)
        verdict = Verdict(dataclasses.replace(subject, plan=plan if is_ported else None), mode)
        verdict.verify(lambda: (arrays_of(source), arrays_of(target)))
        if grads and verdict.report.ok:
            verdict.compare_gradients(in_eval, plan)
    report = verdict.finished(strict)
    if not strict:
        announce(report)
    return report


def _searched(subject: Subject, progress: Progress) -> Plan | None:
    try:
        found = match(task_of(subject, Hints({}, {})), progress)
    except Exception:  # Whatever defeats the search, the models' own weights can be compared.
        return None
    return found.plan if found.guess is None else None
