"""The checker's steps, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from bridge._check import induction, masks, settings
from bridge._check.cuts import Cuts
from bridge._check.divergence import first_difference, layer_errors
from bridge._check.draws import mask_values
from bridge._check.findings import Difference, Excluded, Findings, Remark, Setting, Unread
from bridge._check.judge import Verdict, judge_models
from bridge._check.pair import Pair
from bridge._check.segments import Segments
from bridge._check.shapes import OtherShapes
from bridge._check.subject import Subject
from bridge._check.weights import Point, own_weights, probe_weights
from bridge._check.witness import VISIBLE
from bridge._graph.domains import Sort
from bridge._graph.outputs import as_numbers
from bridge._graph.shortening import Shortened, shortened

# Masks with holes on which the whole models are run, once they are known to differ at the holes.
_HOLE_DRAWS = 12


def check(subject: Subject) -> Findings:
    """Whether the two graphs are one function, under the subject's plan."""
    cuts, findings, short = _without_repeats(subject) or _whole(subject)
    if cuts is None:
        return findings
    pair = cuts.pair
    if (excluded := _only_excluded(cuts, findings.difference)) is not None:
        pinned = Cuts(
            Pair(subject, subject.graphs, subject.domains, masks.nothing_excluded(pair)), cuts.point
        )
        findings = _at_the_example(pinned)
        findings = dataclasses.replace(findings, remarks=(excluded, *findings.remarks))
        if findings.difference is None and (difference := _leak(cuts)) is not None:
            findings = dataclasses.replace(findings, difference=difference, remarks=())
        cuts = pinned
    remarks = [*findings.remarks, *settings.unlike_fills(pair)]
    if findings.difference is None:
        shapes = OtherShapes(cuts, short is not None)
        remarks += [*settings.unlike_types(cuts), *_unread(subject)]
        if shapes.found is not None:
            remarks.insert(0, shapes.found)
        findings = dataclasses.replace(
            findings,
            shapes=tuple(shapes.agreed),
            skipped_shapes=tuple(shapes.skipped),
            one_sided_shapes=tuple(shapes.one_sided),
        )
    layers = layer_errors(cuts, findings.difference)
    return dataclasses.replace(
        findings,
        remarks=tuple(remarks),
        layers=induction.with_repeats(layers, short) if short else layers,
        outputs=tuple(cuts.outputs),
        repeated=sum(len(source.dropped) for source, _ in short.repeats) if short else 0,
    )


def _whole(subject: Subject) -> tuple[Cuts | None, Findings, None]:
    cuts = _ordinary_cuts(Pair(subject, subject.graphs, subject.domains))
    return cuts, _at_the_example(cuts) if cuts else Findings(has_values=False), None


def _without_repeats(subject: Subject) -> tuple[Cuts, Findings, Shortened] | None:
    """Only agreement carries over to the whole models. Anything else is looked for in those."""
    if subject.plan is None or subject.with_state:
        return None
    short = shortened(subject.graphs)
    if short is None or not induction.is_plan_repeated(subject, short):
        return None
    cuts = _ordinary_cuts(Pair(subject, short.graphs, subject.domains))
    if cuts is None:
        return None
    findings = _at_the_example(cuts)
    is_plain = all(isinstance(remark, Setting) for remark in findings.remarks)
    if findings.difference is None and is_plain and induction.are_joined_alike(cuts, short):
        return cuts, findings, short
    return None


def locate(subject: Subject, point: Point, error: float) -> Findings:
    """Where the models part at a point where they are known to differ."""
    cuts = Cuts(Pair(subject, subject.graphs, subject.domains), point)
    error = error or max((cut.error for cut in cuts.ends), default=np.inf)
    difference = first_difference(cuts, error)
    remarks = tuple(settings.settings_anywhere(cuts.pair))
    return Findings(difference, remarks, layer_errors(cuts, difference), tuple(cuts.outputs), error)


def _points(pair: Pair) -> Iterator[Point]:
    """Ever closer to the example and the real weights, for a model with a narrow domain."""
    subject, inputs = pair.subject, pair.typical_inputs(0)
    probes, near = probe_weights(subject), probe_weights(subject, near_own=True)
    reals = [i for i, domain in pair.domains.items() if domain.sort is Sort.REAL]
    rng, given = np.random.default_rng(0), subject.examples.arrays[0]
    close = {
        i: as_numbers(given[i]) * (1 - rng.random(given[i].shape) / 16) if i in reals else given[i]
        for i in inputs
    }
    yield Point(inputs, probes)
    yield Point(close, probes)
    yield Point(inputs, near)
    yield Point(close, near)
    yield Point({i: given[i] for i in inputs}, own_weights(subject))


def _ordinary_cuts(pair: Pair) -> Cuts | None:
    """At the first point where the source gives numbers, else at the one where it gives most."""
    best, most = None, 0.0
    for point in _points(pair):
        cuts = Cuts(pair, point)
        values = [as_numbers(cuts.run.value(node)) for node in pair.graphs[0].outputs.values()]
        count = sum(value.size for value in values)
        share = sum(int((~np.isnan(value)).sum()) for value in values) / count if count else 1.0
        share *= 0.5 if pair.is_outside_tables(cuts.run) else 1
        if share > most:
            best, most = cuts, share
        if most == 1:
            break
    return best


def _at_the_example(cuts: Cuts) -> Findings:
    """At the example's shapes."""
    if not cuts.are_ends_paired:
        return Findings(first_difference(cuts, np.inf), error=np.inf)
    error = max(cut.error for cut in cuts.ends)
    found = judge_models(cuts.pair, cuts.ends, cuts.point).error if error > VISIBLE else 0.0
    if found > VISIBLE:
        remarks = tuple(settings.settings_anywhere(cuts.pair))
        return Findings(first_difference(cuts, found), remarks, error=found)
    segments = Segments(cuts)
    if segments.difference is not None:
        error = segments.difference.error
    return Findings(
        segments.difference,
        tuple(settings.joined(segments.remarks)),
        error=error,
        identical=segments.identical,
        tested=segments.tested,
    )


def _only_excluded(cuts: Cuts, difference: Difference | None) -> Excluded | None:
    pair = cuts.pair
    if (
        difference is None
        or difference.point is None
        or not cuts.are_ends_paired
        or not masks.masks_of(pair)
    ):
        return None
    verdict = judge_models(pair, cuts.ends, difference.point)
    if not verdict.differs or not masks.is_excluded(pair, verdict):
        return None
    return Excluded(difference, *_first_wrong(verdict))


def _first_wrong(verdict: Verdict) -> tuple[float, float]:
    (theirs, ours), wrong = next(
        each for each in zip(verdict.values, verdict.wrong, strict=True) if each[1].any()
    )
    return float(theirs[wrong][0].real), float(ours[wrong][0].real)


def _leak(cuts: Cuts) -> Difference | None:
    """A mask with which the difference reaches a position that it keeps."""
    pair, rng = cuts.pair, np.random.default_rng(0)
    for turn in range(_HOLE_DRAWS):
        inputs = pair.typical_inputs(turn)
        for i in {mask.position for mask in masks.masks_of(pair)}:
            domain, shape = pair.domains[i], inputs[i].shape
            if domain.sort is Sort.MASK:
                inputs[i] = mask_values(domain, rng, shape, turn)
            elif domain.literals:
                inputs[i] = np.where(
                    rng.random(shape) < 0.3, rng.choice(domain.literals), inputs[i]
                )
        point = Point(inputs, cuts.point.weights)
        verdict = judge_models(pair, cuts.ends, point, is_extreme=True)
        if verdict.error > VISIBLE and not masks.is_excluded(pair, verdict):
            return first_difference(Cuts(pair, point), verdict.error)
    return None


def _unread(subject: Subject) -> Iterator[Remark]:
    for side, (graph, function) in enumerate(zip(subject.graphs, subject.functions, strict=True)):
        read, model = set(graph.nodes), function.model
        paths = [
            p
            for p, leaf in graph.weights.items()
            if leaf not in read and leaf.size and model[p].collection == "params"
        ]
        if paths:
            yield Unread(tuple(paths), side == 0)
