"""`port`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from bridge._check.findings import Cause
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._core.view import view
from bridge._explain.report import Report
from bridge._explain.write import Writer
from bridge._match.attempt import Match, match
from bridge._port.filling import planned_arrays
from bridge._port.result import Ported, PortError
from bridge._port.subject import Example, filled, subject_of, task_of
from bridge._port.verdict import Verdict, announce


def port(
    source: Any,
    target: Any,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    target_args: tuple[Any, ...] | None = None,
    target_kwargs: Mapping[str, Any] | None = None,
    key: Any = None,
    hints: Mapping[str, str] | None = None,
    strict: bool = False,
) -> Ported:
    """Move weights into another implementation of the same function, found by what they compute.

    Both models run in eval mode. Only a verified port is returned. Each of the report's warnings
    is also raised as a `BridgeWarning`.

    Args:
        source: The model that has the weights: a `Model`, or what `view` takes alone.
        target: The model to fill. It may be abstract. Its arrays' placement is kept.
        *args: An example input. A small batch and a few steps of a sequence are best.
        kwargs: The example's keyword arguments.
        target_args: The same example as the target takes it, if that differs.
        target_kwargs: Likewise, for the keyword arguments.
        key: The key for both models, if they draw random numbers in eval mode.
        hints: Source paths by target path, for weights that the example never reaches.
        strict: Refuse the port if there is any warning.

    Raises:
        PortError: With a `.report` that says where the models differ, and a partial `.plan`.
    """
    source, target = filled(view(source), "source"), view(target)
    named = {_name(target, ours): _name(source, theirs) for ours, theirs in (hints or {}).items()}
    with Progress("Tracing") as progress:
        subject = subject_of(
            source, target, Example(args, kwargs, target_args, target_kwargs, key), "eval"
        )
        found = match(task_of(subject, named), progress)
        ported = functools.cache(lambda: planned_arrays(found.plan, source, target))
        progress(stage="Verifying")
        if found.guess is not None:
            verdict = Verdict(subject, "eval")
            verdict.explain(found.guess)
        elif found.obstacle is not None:
            sentence, *paths = found.obstacle
            theirs, ours = (
                graph.weights.get(path or "")
                for graph, path in zip(subject.graphs, paths, strict=True)
            )
            raise _refusal(
                Report(Writer(subject).placed(Cause.WEIGHTS, sentence, theirs, ours)), found
            )
        else:
            verdict = Verdict(dataclasses.replace(subject, plan=found.plan), "eval")
            verdict.warn(found.warnings)
            verdict.verify(lambda: (source._arrays, ported()))
    report = verdict.finished(strict)
    report.notes += found.notes
    if not report.ok:
        raise _refusal(report, found)
    announce(report)
    return Ported(Model(target._structure, ported()), found.plan, report)


def _name(model: Model, path: str) -> str:
    return model._layout.names[model._layout.position(path)]


def _refusal(report: Report, found: Match) -> PortError:
    lines = [f"Cannot port: {report.first_divergence}", *found.leftovers]
    if report.witness is not None:
        lines.append(
            "Make the target compute what the source does there, then port again. The error's "
            "report.witness has an input that shows the difference."
        )
    if found.guess is not None:
        lines.append(
            "If the two are equal, the search does not know this spelling: fill the target "
            "yourself, and check it with bridge.compare."
        )
    lines += [f"Warning: {warning}" for warning in report.warnings]
    return PortError("\n".join(lines), report, found.plan)
