"""Checking every segment, in the target's order."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from bridge._check import widening
from bridge._check.coverage import Coverage
from bridge._check.cuts import Cuts, Segment
from bridge._check.draws import draws
from bridge._check.findings import Difference, Remark, Stretch, Unconfirmed, Unreached
from bridge._check.identity import identical_cuts
from bridge._check.judge import Trial, judge
from bridge._check.pair import Cut, epsilon_of
from bridge._check.settings import unlike_settings
from bridge._check.weights import Point
from bridge._check.witness import Failure, find_witness
from bridge._graph.nodes import Kind, Node, work_of
from bridge._graph.repeats import fingerprint

# Nanoseconds of evaluation that one test may take, and the draws that it gets anyway.
_BUDGET, _FEWEST_DRAWS = 3e8, 14
_WIDENINGS = 10
# Several, since some failing draws are out of the models' reach.
_FAILURES_KEPT = 4


class Outcome(enum.Enum):
    AGREES = enum.auto()
    BY_CHANCE = enum.auto()  # The cut's two values are not always equal.


class _Test(NamedTuple):
    segment: Segment
    failures: list[Failure]
    unreached: Node | None


class Segments:
    """The check of all segments.

    Attributes:
        difference: The first one that the whole models show too.
    """

    def __init__(self, cuts: Cuts) -> None:
        self.cuts, self.pair = cuts, cuts.pair
        self.remarks: list[Remark] = []
        self.difference: Difference | None = None
        self.identical = self.tested = 0
        self._dropped: dict[Node, Segment] = {}
        self._outcomes: dict[Hashable, Outcome] = {}
        identical = identical_cuts(cuts)
        for cut in (*cuts.inner.values(), *cuts.ends):
            if cut.target in identical and not self._causes(cut):
                self.identical += 1
            else:
                self._check(cut)
            if self.difference is not None:
                return

    def _causes(self, cut: Cut) -> list[Segment]:
        """The segments of dropped cuts that this one has taken in."""
        nodes = self.cuts.segment(cut).target if self._dropped else []
        return [self._dropped[node] for node in nodes if node in self._dropped]

    def _check(self, cut: Cut) -> None:
        segment = self.cuts.segment(cut)
        key = self._fingerprint(segment)
        if key not in self._outcomes:
            self._outcomes[key] = self._decide(segment)
        if self._outcomes[key] is Outcome.AGREES:
            self.tested += 1
        elif cut.target in self.cuts.inner:
            self._dropped[cut.target] = segment
            self.cuts.drop(cut)
        elif self.difference is None:
            self.remarks.append(Unconfirmed(self._difference(segment, None, 0.0)))

    def _fingerprint(self, segment: Segment) -> Hashable:
        """Segments with weights are never repeats: the plan may treat each layer otherwise."""
        wide = widening.fully(self.cuts, segment)
        nodes = [*wide.free, *wide.source, *wide.border, *wide.target]
        layouts = [segment.cut.layout, *(self.cuts.links[node][1] for node in wide.border)]
        if any(node.op == "weight" for node in nodes) or segment.cut.target not in self.cuts.inner:
            return segment.cut.target
        twins = tuple(nodes.index(self.cuts.links[node][0]) for node in wide.border)
        orders = tuple((m.grid, m.axes, m if m.order is not None else None) for m in layouts)
        return (
            fingerprint(nodes, {*wide.free, *wide.border}),
            twins,
            orders,
            nodes.index(segment.cut.source),
        )

    def _decide(self, segment: Segment) -> Outcome:
        test = self._widened(segment, lenient=False)
        ends = segment.cut.source, segment.cut.target
        if test.failures and (settings := unlike_settings(segment.source, segment.target, ends)):
            if _lacks_its_root(segment):
                return Outcome.BY_CHANCE
            test = self._widened(segment, lenient=True)
            if not test.failures:
                self.remarks += settings
        if test.failures:
            search = find_witness(self.cuts, test.segment, test.failures)
            if search.point is not None:
                self.difference = self._difference(segment, search.point, search.error)
            if search.is_reached:
                return Outcome.BY_CHANCE
            # One layer's result can be a tie or a half, even if no draw of its input makes it one.
            if len(test.segment.free) == 1 and all(f.is_on_exact_values for f in test.failures):
                return Outcome.BY_CHANCE
            widest = widening.through_layers(self.cuts, segment)
            test = self._test(widest, segment, self.pair.lenient, 1)
        if test.failures:
            return Outcome.BY_CHANCE
        if test.unreached is not None:
            self.remarks.append(Unreached(test.unreached, test.unreached in self.pair.in_source))
        return Outcome.AGREES

    def _widened(self, segment: Segment, lenient: bool) -> _Test:
        """The first test that passes as the segment is widened step by step, else the last."""
        opened = widening.masked(self.cuts, segment)
        for _ in range(_WIDENINGS):
            wide = self.cuts.segment(segment.cut, opened)
            if not (constrained := widening.constrained(wide)):
                break
            if not (test := self._test(wide, segment, lenient, 1)).failures:
                return test
            opened.add(constrained[-1])
        return self._test(widening.fully(self.cuts, segment), segment, lenient, _FAILURES_KEPT)

    def _test(self, wide: Segment, own: Segment, lenient: bool, kept: int) -> _Test:
        """Draws on `wide`, until `kept` of them fail. Branches count in its `own` part only."""
        work = work_of([*wide.free, *wide.source, *wide.target])
        coverage = Coverage([node for node in (*own.source, *own.target) if self._can_branch(node)])
        failures: list[Failure] = []
        first, since_a_failure = None, 0
        for draw in draws(self.cuts, wide, max(_FEWEST_DRAWS, int(_BUDGET / work))):
            trial = self.cuts.trial(wide, draw.point, draw.free, lenient, draw.is_extreme)
            first, verdict = first or trial, judge(trial)
            coverage.record(verdict.run)
            if verdict.differs:
                failures.append(Failure(draw, verdict, _takes_exact_values(trial)))
            since_a_failure += bool(failures)
            if len(failures) >= kept or since_a_failure > _FEWEST_DRAWS:
                break
        return _Test(
            wide, failures, _unreached(coverage, first) if first and not failures else None
        )

    def _can_branch(self, node: Node) -> bool:
        is_held = self.pair.is_pinned and Kind.WEIGHTS not in node.kind
        return not is_held and node not in self.pair.random

    def _difference(self, segment: Segment, point: Point | None, error: float) -> Difference:
        """Placed at the first segment that failed, if this one only inherits its difference."""
        for earlier in self._causes(segment.cut)[:1]:
            if point is None or judge(self.cuts.trial(earlier, point, is_extreme=True)).differs:
                segment = earlier
        states = (path for path, ends in self.pair.state.items() if ends[1] is segment.cut.target)
        return Difference(
            Stretch(tuple(segment.source), tuple(segment.free)),
            Stretch(tuple(segment.target), tuple(segment.border)),
            self.pair,
            self.cuts.twins,
            point,
            error,
            is_ordinary=False,
            values=self.cuts.run if point is None else self.pair.run(point),
            state=next(states, None),
        )


def _takes_exact_values(trial: Trial) -> bool:
    """Whether a difference goes away when the free values move a little."""
    rng = np.random.default_rng(0)
    moved = {node: x * (1 + rng.uniform(-1e-7, 1e-7, x.shape)) for node, x in trial.given.items()}
    return bool(moved) and not judge(dataclasses.replace(trial, given=moved)).differs


def _unreached(coverage: Coverage, trial: Trial) -> Node | None:
    """A branch that went one way only, if the two sides would differ had it gone the other."""
    if not coverage.unreached:
        return None
    forced = coverage.forced(trial.start())
    moved = dataclasses.replace(trial, given={**trial.given, **forced}, is_extreme=True)
    matters = trial.cuts[0].target in forced or judge(moved).differs
    return coverage.unreached[0] if matters else None


def _lacks_its_root(segment: Segment) -> bool:
    """Whether one side ends in adding an epsilon, which the other may yet do after the cut."""
    has_epsilon = [any(map(epsilon_of, side)) for side in (segment.source, segment.target)]
    end = segment.cut.source if has_epsilon[0] else segment.cut.target
    return has_epsilon[0] != has_epsilon[1] and any(map(epsilon_of, end.inputs))
