"""Checking a subject, running its models, and writing the report."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bridge._check import check
from bridge._check.findings import Cause, Difference, Excluded, Findings, OtherShape
from bridge._check.gradients import gradient_errors
from bridge._check.native import Native, Shown
from bridge._check.noise import Arrays
from bridge._check.plans import left_out
from bridge._check.subject import Subject
from bridge._check.weights import Point, probe_weights
from bridge._check.witness import VISIBLE
from bridge._core.errors import BridgeWarning, listing
from bridge._core.leaves import is_abstract, is_key
from bridge._core.model import Model
from bridge._explain.report import Check, Divergence, Report
from bridge._explain.write import Writer, witness_of
from bridge._graph.nodes import first_uses
from bridge._graph.statistics import statistics_of
from bridge._plan import steps as recipes
from bridge._plan.plan import Plan, entries_of

_GRAPHS = "the graphs, in float64"
# A gradient passes through each layer twice, and sums over the batch.
GRADIENT_MARGIN = 4
GRADIENTS_IN_EVAL = "The masks differ, so gradients were compared in eval mode."


class Verdict:
    """A report in the making.

    Attributes:
        tolerance: The error that rounding gives in any model of these float types.
    """

    def __init__(self, subject: Subject, mode: str) -> None:
        self.report, self.tolerance = Report(), 0.0
        self._subject, self._mode = subject, mode
        self._warnings: list[Divergence] = []

    def warn(self, sentences: Sequence[str]) -> None:
        self._warnings += [Divergence(each, kind=Cause.UNVERIFIED.value) for each in sentences]

    def refuse(self, sentence: str, source_path: str | None, target_path: str | None) -> None:
        """For a reason that lies in the weights, and not in the graphs."""
        theirs, ours = (
            graph.weights.get(path or "")
            for graph, path in zip(self._subject.graphs, (source_path, target_path), strict=True)
        )
        writer = Writer(self._subject)
        self.report.first_divergence = writer.placed(Cause.WEIGHTS, sentence, theirs, ours)

    def review_plan(self) -> None:
        """A plan from the user may leave out arrays, which then count with their present values."""
        for role, paths, arrays in zip(
            ("source", "target"), left_out(self._subject), self._subject.arrays, strict=True
        ):
            if unknown := [path for path in paths if is_abstract(arrays[path])]:
                sentence = f"the {role} reads {listing(unknown)}, which the plan leaves out"
                self.refuse(
                    sentence, *((unknown[0], None) if role == "source" else (None, unknown[0]))
                )
            elif paths:
                self.warn(
                    [
                        f"The plan leaves out the {role}'s {listing(paths)}, so it holds only for "
                        "their present values."
                    ]
                )

    def verify(self, own: Callable[[], Arrays] | None) -> None:
        """Check the graphs, then run the models: on the real weights, if `own` gives them."""
        findings = check.check(self._subject)
        if not findings.has_values:
            sentence = "the source gives only NaN on every probe, so nothing can be verified"
            self.report.first_divergence = Divergence(sentence, kind=Cause.UNVERIFIED.value)
            return
        native, arrays = Native(self._subject, findings), own() if own else None
        self.tolerance = native.tolerance
        self._record(self._subject, findings, native, arrays)
        if not self._subject.domains and self._subject.graphs[0].inputs:
            self.warn(["No new inputs could be made from the example, so only it was verified."])
        for role, function in zip(("source", "target"), self._subject.functions, strict=True):
            if function.skips_objects:
                self.warn(
                    [
                        f"Only the {role} returns {listing(function.objects)}, so that is not "
                        "compared. A keyword such as use_cache=False may turn it off."
                    ]
                )
        if findings.difference is None and arrays is not None:
            self._run_models(native, arrays, "real weights")
        elif findings.difference is None:
            self._run_abstract(native)

    def _run_abstract(self, native: Native) -> None:
        subject = self._subject
        integers = [
            leaf.params["path"]
            for leaf in first_uses(subject.graphs[0])
            if not (leaf.is_float or is_key(leaf))
            and is_abstract(subject.arrays[0][leaf.params["path"]])
        ]
        counters = {each.counter for each in statistics_of(subject.functions[0].model).values()}
        if integers := [path for path in integers if path not in counters]:
            self.warn(
                [f"The source's {listing(integers)} has only a shape, and is taken as zeros."]
            )
        self.report.notes.append(
            "The source is abstract, so the plan is verified on probe weights, and the real "
            "weights were not run."
        )
        if native.is_large:
            self.report.notes.append("The models are large, so only their graphs were evaluated.")
        else:
            self._run_models(native, native.placed(probe_weights(subject)), "probe weights")

    def explain(
        self, inputs: Mapping[int, np.ndarray], homeless: Sequence[str], spent_budget: int | None
    ) -> None:
        """Say where the models part, under the plan that a failed search guessed."""
        subject = self._subject
        findings = check.locate(subject, Point(inputs, probe_weights(subject)), 0.0)
        self._record(subject, findings, Native(subject, findings), None)
        found = self.report.first_divergence
        assert found is not None
        counts = [_parameters(function.model) for function in subject.functions]
        if homeless and found.kind != Cause.RECURRENCE:
            sentence = (
                f"nothing at this depth of the source fits {listing(homeless, 4)}: a missing "
                f"layer, or one of another size, tie or wiring ({found.cause})"
            )
            is_vague = found.kind in (Cause.WEIGHTS, Cause.OPERATION, Cause.AXIS)
            found = dataclasses.replace(
                found, cause=sentence, kind=Cause.LAYER.value if is_vague else found.kind
            )
        elif counts[0] != counts[1] and found.kind == Cause.ACTIVATION:
            sentence = (
                f"{found.cause}. There may be a missing layer too: the source has {counts[0]:,} "
                f"parameters, and the target {counts[1]:,}"
            )
            found = dataclasses.replace(found, cause=sentence)
        if spent_budget is not None:
            sentence = (
                f"the search ran out of its budget of {spent_budget} tries; hints= narrows "
                f"it. So far: {found.cause}"
            )
            found = dataclasses.replace(found, cause=sentence)
        self.report.first_divergence = found

    def _record(
        self, subject: Subject, findings: Findings, native: Native, own: Arrays | None
    ) -> None:
        report, writer = self.report, Writer(subject)
        self._warnings[:0] = writer.warnings(findings)
        report.notes += writer.notes(findings)
        report.layers, report.scope = writer.layers(findings), writer.scope(findings, self._mode)
        if findings.difference is not None:
            report.first_divergence = writer.divergence(findings.difference)
            report.checks.append(Check(_GRAPHS, findings.difference.error, VISIBLE))
            self._show(findings.difference, native, own)
            return
        # Beyond `VISIBLE`, each step's own test has put the error down to rounded constants.
        report.checks.append(Check(_GRAPHS, findings.error, max(VISIBLE, 2 * findings.error)))
        for remark in findings.remarks:
            if (
                isinstance(remark, OtherShape | Excluded)
                and remark.difference.point
                and not report.witness
            ):
                report.witness = witness_of(native.show(remark.difference.point, own))

    def _show(self, difference: Difference, native: Native, own: Arrays | None) -> None:
        assert difference.point is not None
        shown = native.show(difference.point, own if difference.state is None else None)
        self.report.witness = witness_of(shown)
        if shown.error is None or difference.state is not None:
            return
        self.report.checks.append(
            Check("the models, on the witness", shown.error, native.tolerance)
        )
        if shown.error <= native.tolerance:
            self.report.notes.append(
                "On the witness, the models' own rounding is as large as the difference."
            )

    def _run_models(self, native: Native, arrays: Arrays, weights: str) -> None:
        subject, report = self._subject, self.report
        if native.is_random:
            report.notes.append(
                "The models draw different random numbers, so they were compared as graphs with "
                "shared draws, and not run."
            )
            return
        rng, leaves = np.random.default_rng(3), subject.graphs[0].inputs
        for name, tries in (("a new input", 4), ("the example", 1)):
            drawn = (
                {
                    i: d.typical(rng, leaves[i].shape)
                    for i, d in subject.domains.items()
                    if tries > 1
                }
                for _ in range(tries)
            )
            measured = next(
                filter(None, (native.measure(arrays, inputs) for inputs in drawn)), None
            )
            if measured is None:
                sentence = f"On {weights} and {name}, the source gives only NaN to compare with."
                if tries == 1:
                    self.warn([sentence])
                else:
                    report.notes.append(sentence)
                continue
            report.checks.append(Check(f"{weights}, {name}", measured.error, measured.tolerance))
            if measured.point is not None:
                self._record(
                    measured.point[0], check.locate(*measured.point, measured.error), native, arrays
                )
            elif not report.checks[-1].ok:
                sentence = (
                    f"on {weights} and {name}, the models differ by more than rounding, though "
                    "their graphs agree in float64: look for an overflow or a narrow type"
                )
                ends = (next(iter(graph.outputs.values())) for graph in subject.graphs)
                report.first_divergence = Writer(subject).placed(
                    Cause.PRECISION, sentence, next(ends), next(ends)
                )
                report.witness = witness_of(Shown(measured.inputs, None, measured.error))
            if report.first_divergence is not None:
                return

    def compare_gradients(self, in_eval: Subject, plan: Plan | None) -> None:
        report, tolerance = self.report, GRADIENT_MARGIN * self.tolerance
        subject = self._subject
        if subject.draws:
            report.notes.append(GRADIENTS_IN_EVAL)
            subject = in_eval
        if plan is None:
            sentence = (
                "the weights cannot be paired, so neither can their gradients; bridge.port says why"
            )
            report.first_divergence = Divergence(sentence, kind=Cause.GRADIENT.value)
            return
        # What is already known to differ in the outputs differs in the gradients too.
        tolerance = max(
            tolerance, GRADIENT_MARGIN * max(check.tolerance for check in report.checks)
        )
        errors = gradient_errors(subject, plan)
        report.checks.append(
            Check("gradients of the weights", max(errors.weights.values(), default=0.0), tolerance)
        )
        if errors.inputs is not None:
            report.checks.append(Check("gradients of the input", errors.inputs, tolerance))
        if not report.ok:
            worst = max(errors.weights, key=errors.weights.__getitem__, default=None)
            twin = next(
                (
                    name
                    for name, steps in entries_of(plan).steps.items()
                    if worst in recipes.sources_of(steps)
                ),
                None,
            )
            sentence = (
                "the outputs agree but the gradients do not: look for stop_gradient or a custom "
                "derivative"
            )
            report.first_divergence = Divergence(
                sentence, twin, None, worst, None, Cause.GRADIENT.value
            )

    def finished(self, strict: bool) -> Report:
        report = self.report
        report.warnings = list(dict.fromkeys(each.on_one_line() for each in self._warnings))
        report.notes = list(dict.fromkeys(report.notes))
        if strict and self._warnings and report.first_divergence is None:
            first = self._warnings[0]
            sentence = f"{first.cause.removesuffix('.')} (a warning, which strict refuses)"
            report.first_divergence = dataclasses.replace(first, cause=sentence)
        return report


def _parameters(model: Model) -> int:
    return sum(model[path].value.size for path in model if model[path].collection == "params")


def announce(report: Report) -> None:
    """Raise the report's warnings at the line that called `port` or `compare`."""
    for warning in report.warnings:
        warnings.warn(warning, BridgeWarning, stacklevel=3)
