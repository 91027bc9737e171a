"""Checking every segment, in the target's order."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable
from typing import NamedTuple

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
from bridge._graph.evaluate import has_fills
from bridge._graph.nodes import Kind, Node, only_moves, scalar_of, work_of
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
    unreached: list[Node]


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
        wide = self.cuts.segment(segment.cut, self._constrained(segment))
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
        if test.failures and (
            settings := unlike_settings(segment.source, segment.target, segment.cut[:2])
        ):
            if _lacks_its_root(segment):
                return Outcome.BY_CHANCE
            test = self._widened(segment, lenient=True)
            self.remarks += [] if test.failures else settings
        if test.failures:
            search = find_witness(self.cuts, test.segment, test.failures)
            if search.point is not None:
                self.difference = self._difference(segment, search.point, search.error)
            if search.is_reached:
                return Outcome.BY_CHANCE
            test = self._test(self._through_layers(segment), segment, self.pair.lenient, 1)
        if test.failures:
            return Outcome.BY_CHANCE
        self.remarks += [
            Unreached(node, node in self.pair.in_source) for node in test.unreached[:1]
        ]
        return Outcome.AGREES

    def _widened(self, segment: Segment, lenient: bool) -> _Test:
        """Free inputs can be ones that a segment never gets, so take in what makes them."""
        # No draw is like a masked value, so those are computed from the mask to begin with.
        opened = {node for node in segment.free if has_fills(self.cuts.run.value(node))}
        wide = self.cuts.segment(segment.cut, opened)
        for _ in range(_WIDENINGS):
            constrained = [node for node in wide.free if not self._is_anything(node, wide)]
            if not constrained:
                break
            if not (test := self._test(wide, segment, lenient, 1)).failures:
                return test
            opened.add(constrained[-1])
            wide = self.cuts.segment(segment.cut, opened)
        wide = self.cuts.segment(segment.cut, self._constrained(segment))
        return self._test(wide, segment, lenient, _FAILURES_KEPT)

    def _constrained(self, segment: Segment) -> set[Node]:
        """The cuts behind a segment, as far as the values that may be anything."""
        opened: set[Node] = set()
        while more := {node for node in segment.free if not self._is_anything(node, segment)}:
            opened |= more
            segment = self.cuts.segment(segment.cut, opened)
        return opened

    def _is_anything(self, node: Node, segment: Segment) -> bool:
        """Whether some weights and inputs give it any value, whatever the other free values are."""
        pending = [node]
        while pending:
            top = pending.pop()
            if top is not node and top in segment.free:
                return False
            varying = [x for x in top.inputs if x.kind is not Kind.CONSTANT]
            has_weights = any(x.kind is Kind.WEIGHTS and x.is_float for x in top.inputs)
            if top.is_layer or (has_weights and top.op in ("mul", "gather")):
                return True
            if top.op == "input" and top.is_float:
                return False  # It is drawn as an input, within its domain.
            if top.op in ("add", "sub") and len(varying) == 2:
                pending += sorted(
                    (x for x in varying if x.kind is Kind.ACTIVATION), key=lambda x: x.number
                )[-1:]
                if has_weights and not pending:
                    return True
                if has_weights and not any(x in segment.free for x in varying):
                    return True
            elif (only_moves(top) and top.size <= top.inputs[0].size) or (
                top.op in ("mul", "div", "add", "sub") and scalar_of(top.inputs[1])
            ):
                pending.append(top.inputs[0])
        return False

    def _through_layers(self, segment: Segment) -> Segment:
        """Widened past the nearest layers too, whose results can depend on each other."""
        opened = self._constrained(segment)
        wide = self.cuts.segment(segment.cut, opened)
        while more := {node for node in wide.free if not node.is_layer}.difference(opened):
            if len(opened) > 200:
                break
            opened |= more
            wide = self.cuts.segment(segment.cut, opened)
        return self.cuts.segment(segment.cut, opened | set(wide.free))

    def _test(self, wide: Segment, own: Segment, lenient: bool, kept: int) -> _Test:
        """Draws on `wide`, until `kept` of them fail. Branches count in its `own` part only."""
        nodes = wide.source, wide.target
        most = max(_FEWEST_DRAWS, int(_BUDGET / (work_of([*wide.free, *nodes[0], *nodes[1]]) + 1)))
        coverage, failures, first = (
            Coverage([n for n in (*own.source, *own.target) if n not in self.pair.random]),
            [],
            None,
        )
        for turn, draw in enumerate(draws(self.cuts, wide, most)):
            trial = Trial(
                self.pair,
                [wide.cut],
                nodes,
                draw.point,
                draw.free,
                self.cuts.links,
                lenient,
                draw.is_extreme,
            )
            verdict = judge(trial)
            coverage.record(verdict.run)
            first = first or (trial, verdict.run)
            if verdict.differs:
                failures.append((turn, Failure(draw, verdict)))
            if len(failures) >= kept or (failures and turn > failures[0][0] + 12):
                break
        unreached = (
            []
            if failures
            else [
                node
                for node in coverage.unreached
                if Kind.WEIGHTS in node.kind or not self.pair.is_pinned
            ]
        )
        if unreached and first:
            # It matters only if the two would differ had the branches gone the other way.
            trial, run = first
            forced = coverage.forced(run)
            moved = dataclasses.replace(trial, given={**trial.given, **forced}, is_extreme=True)
            if wide.cut.target not in forced and not judge(moved).differs:
                unreached = []
        return _Test(wide, [failure for _, failure in failures], unreached)

    def _difference(self, segment: Segment, point: Point | None, error: float) -> Difference:
        """Placed at the first segment that failed, if this one only inherits its difference."""
        earlier = self._causes(segment.cut)
        if earlier and point is not None:
            nodes = earlier[0].source, earlier[0].target
            trial = Trial(
                self.pair,
                [earlier[0].cut],
                nodes,
                point,
                {},
                self.cuts.links,
                self.pair.lenient,
                True,
            )
            earlier = earlier if judge(trial).differs else []
        segment = earlier[0] if earlier else segment
        state = next(
            (path for path, ends in self.pair.state.items() if ends[1] is segment.cut.target), None
        )
        return Difference(
            Stretch(tuple(segment.source), tuple(segment.free)),
            Stretch(tuple(segment.target), tuple(segment.border)),
            self.pair,
            point,
            error,
            False,
            self.cuts.run if point is None else self.pair.run(point),
            state,
        )


def _lacks_its_root(segment: Segment) -> bool:
    """Whether one side ends in adding an epsilon, which the other may yet do after the cut."""
    has_epsilon = [any(map(epsilon_of, side)) for side in (segment.source, segment.target)]
    end = segment.cut.source if has_epsilon[0] else segment.cut.target
    return has_epsilon[0] != has_epsilon[1] and any(map(epsilon_of, end.inputs))
