"""Verifying a draft against the old model."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import math
import pathlib
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bridge._core.arrays import get_arrays, map_arrays, set_arrays
from bridge._core.errors import BridgeWarning
from bridge._core.inside import arrays_of, structure_of, switched
from bridge._core.leaves import byte_size, is_abstract, is_inexact, is_key, spec_of, to_host
from bridge._core.model import Model
from bridge._core.progress import Progress
from bridge._core.types import Leaf
from bridge._core.view import view
from bridge._explain.report import Report
from bridge._port import memory
from bridge._port.compare import compare
from bridge._port.result import Ported, PortError
from bridge._translate.agreement import in_other_configuration, in_training
from bridge._translate.building import built, without_constants
from bridge._translate.draft import Draft, Example, Problem, Variant
from bridge._translate.loading import blamed, first_line, imported, old_place, whole_model
from bridge._translate.options import dressed
from bridge._translate.result import TranslationError, refusal
from bridge._translate.unread import ported_with_unread

# How many standard errors apart two draws of one initializer may be.
_ERRORS = 6.0


class Verifier:
    def __init__(self, draft: Draft, old: Model, progress: Progress) -> None:
        self.draft, self.old, self.progress = draft, old, progress

    def run(self, examples: Sequence[Example]) -> Ported:
        first = examples[0]
        fits = memory.fits(2 * sum(map(byte_size, arrays_of(self.old))))
        with self.step("building the new model"):
            package = imported(self.draft.files)
            whole = built(package.build, has_weights=fits)
            new = dressed(view(without_constants(whole)), self.old)
        with self.step("porting the weights"):
            ported = ported_with_unread(self.old, new, first)
        report, old, filled = ported.report, self.old, ported.model
        fresh = None
        with self.step("comparing initial weights"):
            if fits and self.draft.fresh is not None:
                fresh = dressed(self.draft.fresh(1), self.old)
                theirs = {n: _real(a) for n, a in get_arrays(fresh).items() if n in self.old}
                made = ported.plan.apply(
                    {n: theirs[n] if n in theirs else _real(a) for n, a in get_arrays(old).items()}
                )
                self.initializers(ported, made, get_arrays(new, "params"))
                if any(map(is_abstract, arrays_of(old))):
                    old, filled = set_arrays(old, theirs), set_arrays(new, made)
            else:
                _not_reached(report, "the initializers")
        if any(map(is_abstract, arrays_of(old))):
            _not_reached(report, "training mode and further examples, which need real weights")
        else:
            with self.step("training"):
                found = in_training(old, filled, first, ported.plan, self.draft)
                self.merge(report, found, "training")
            for i, example in enumerate(examples):
                with self.step(f"running example {i}"):
                    self.further(report, old, filled, example, i)
        for variant in self.draft.variants:
            with self.step(f"trying {variant.label}"):
                self.variant(report, package, variant)
        if not self.draft.variants:
            _not_reached(report, "another configuration")
        for place in self.draft.unreached:
            name = pathlib.Path(place.file).name
            _not_reached(report, f"{name}:{place.line}, `{place.construct}`")
        report.notes[:] = dict.fromkeys([*report.notes, *self.draft.notes])
        report.warnings[:] = dict.fromkeys(report.warnings)
        result = dressed(view(whole), self.old)
        arrays = dict(zip(ported.model.paths(), arrays_of(ported.model), strict=True))
        result = Model(
            structure_of(result),
            [arrays.get(n, a) for n, a in zip(result.paths(), arrays_of(result), strict=True)],
        )
        mode = self.old.mode or self.draft.mode
        return Ported(switched(result, mode) if mode else result, ported.plan, report)

    @contextlib.contextmanager
    def step(self, doing: str) -> Iterator[None]:
        """Turn whatever goes wrong in the written code into a refusal that names an old line."""
        self.progress(stage=f"Verifying: {doing}")
        try:
            with warnings.catch_warnings(action="ignore", category=BridgeWarning):
                yield
        except TranslationError:
            raise
        except PortError as error:
            raise self.difference(error.report, doing) from error
        except Exception as error:
            reason = f"when {doing}, the draft raises {type(error).__name__}: {first_line(error)}"
            raise refusal([blamed(error, self.draft, reason)], self.draft.files) from error

    def difference(self, report: Report, doing: str) -> TranslationError:
        found = report.first_divergence
        failed = [check.name for check in report.checks if not check.ok]
        cause = found.cause if found else f"it fails the check of {', '.join(failed)}"
        reason = f"when {doing}, the draft differs: {cause.rstrip('.')}"
        problem = None
        if found and found.source_line:
            name, _, line = found.source_line.rpartition(":")
            for origin in self.draft.origins.values():
                if origin.file.endswith(name) and line.isdigit():
                    text = linecache.getline(origin.file, int(line)).strip()
                    problem = Problem(origin.file, int(line), text, reason)
        if problem is None and found and found.target_line:
            name, _, line = found.target_line.rpartition(":")
            problem = old_place(self.draft, pathlib.Path(name).name, int(line), reason)
        return refusal([problem or whole_model(self.draft, reason)], self.draft.files, report)

    def merge(self, report: Report, found: Report, label: str) -> None:
        if not found.ok:
            raise self.difference(found, label if label == "training" else f"running {label}")
        report.checks += [c._replace(name=f"{label}: {c.name}") for c in found.checks]
        report.warnings += found.warnings
        report.notes += [note for note in found.notes if "gradients" in note]
        modes = tuple(dict.fromkeys(report.scope.modes + found.scope.modes))
        report.scope = dataclasses.replace(report.scope, modes=modes)

    def further(self, report: Report, old: Model, new: Model, example: Example, i: int) -> None:
        check = self.draft.check_example and self.draft.check_example(old, new, example)
        if check:
            self.merge(report, Report(checks=[check]), f"example {i}")
        elif i > 0:
            found = compare(old, new, *example.args, kwargs=example.kwargs)
            self.merge(report, found, f"example {i}")

    def variant(self, report: Report, package: types.ModuleType, variant: Variant) -> None:
        old = map_arrays(lambda _, array: spec_of(array), variant.old, "params")
        new = view(without_constants(built(lambda rngs: variant.new(package, rngs), False)))
        if variant.is_whole_model:
            old, new = dressed(old, self.old), dressed(new, self.old)
        found = in_other_configuration(old, new, variant.example, self.progress)
        found.warnings.clear()  # They are those of the model itself, with other names.
        self.merge(report, found, "another configuration")
        report.notes.append(f"The other configuration has {variant.label}.")

    def initializers(
        self, ported: Ported, theirs: Mapping[str, Leaf], ours: Mapping[str, Leaf]
    ) -> None:
        gaps = {
            path: _gap(theirs[path], array)
            for path, array in ours.items()
            if path in theirs and is_inexact(array) and array.size
        }
        worst = max(gaps, key=gaps.__getitem__, default=None)
        if worst is not None and gaps[worst] > _ERRORS:
            old, new = (np.asarray(arrays[worst], np.float64) for arrays in (theirs, ours))
            reason = (
                f"the draft starts {worst} with mean {new.mean():.3g} and spread {new.std():.3g}, "
                f"where the old model has {old.mean():.3g} and {old.std():.3g}"
            )
            raise refusal([whole_model(self.draft, reason)], self.draft.files, ported.report)
        ported.report.notes.append(
            f"Newly initialised, {len(gaps)} parameters have the old model's mean and spread."
        )


def _real(array: Leaf) -> Leaf:
    """In host memory, where a plan has nothing to compile. State may have only a shape."""
    if is_abstract(array):
        return np.full(array.shape, 0.5 if is_inexact(array) else 10**4, array.dtype)
    return array if is_key(array) else to_host(array)


def _gap(old: Leaf, new: Leaf) -> float:
    """How many standard errors apart the means, or the spreads, of two samples are."""
    a, b = (np.asarray(x).ravel()[: 2**20].astype(np.float64) for x in (old, new))
    if np.allclose(a, b, rtol=1e-5, atol=1e-8):
        return 0.0
    if a.size > 1 and not (a.std() and b.std()):
        return math.inf
    if a.size < 8:  # Too few to tell anything but a constant from a draw.
        return 0.0
    spread = math.sqrt((a.var() + b.var()) / 2)
    of_means = abs(a.mean() - b.mean()) / (spread * math.sqrt(2 / a.size))
    return max(of_means, abs(math.log(a.std() / b.std())) * math.sqrt(a.size - 1) / 1.2)


def _not_reached(report: Report, what: str) -> None:
    scope = report.scope
    report.scope = dataclasses.replace(scope, not_reached=(*scope.not_reached, what))
