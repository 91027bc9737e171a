"""The search: walk the target in order, and fill its units so that its values are the source's.

A checkpoint is the input of a product, or an output. At each one the units upstream that are
still open are tried against the source's units at the same depth, until the value is one that the
source computes too. A later failure reopens the last few decisions.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bridge._graph import outputs
from bridge._match import candidates, features
from bridge._match.candidates import NEUTRAL, Choice, Located
from bridge._match.machine import read, write
from bridge._match.side import Side, bits
from bridge._match.sites import Site, Vector, input_of
from bridge._match.trace import Node
from bridge._match.units import Unit

TRIES_PER_PASS = 800
TRIES_PER_UNIT = 40
SPARE_TRIES = 4000
_REOPENED_DECISIONS = 8
_CHECKED_USES = 3
_UNCHECKED_INPUTS = 2
_TIGHT = 5e-5


class Checkpoint(NamedTuple):
    node: Node
    site: Site | None = None
    use: Node | None = None
    output: str | None = None


class Silenced(NamedTuple):
    """Source weights that the target has no place for, and the value that makes them vanish."""

    addresses: np.ndarray
    value: float


@dataclasses.dataclass
class Decision:
    choices: dict[int, Choice]
    silenced: list[Silenced]
    inert: list[int]
    error: float


class _Pass(NamedTuple):
    tolerance: float
    relaxed: bool = False
    regroup: np.ndarray | None = None


class BudgetSpent(Exception):
    pass


class Search:
    def __init__(
        self, source: Side, target: Side, hints: Mapping[str, str], transposed: bool
    ) -> None:
        self.source, self.target, self.hints, self.transposed = source, target, hints, transposed
        self.loose = 3e-2 if source.graph.low_precision or target.graph.low_precision else 5e-3
        self.budget = SPARE_TRIES + TRIES_PER_UNIT * len(target.units)
        self.tries = self.assigned = self.used = self.unchecked = self.furthest = 0
        self.saw_non_finite = self._finished = False
        self.filled = np.zeros(len(target.machine.store), bool)
        self.located: dict[Site, Located | None] = {}
        self.known_rows: dict[Site, np.ndarray] = {}
        self.decisions: list[Decision] = []
        self.best: list[Decision] = []
        self.guess: dict[int, Choice] = {}
        self._habits: dict[Any, int] = {}
        self._by_shape: dict[Any, list[tuple[Site, features.Segment]]] = defaultdict(list)
        for site, segments in source.segments.items():
            for segment in segments:
                self._by_shape[segment.rows.shape, site.groups].append((site, segment))
        uses = [Checkpoint(input_of(u), s, u) for s in target.sites for u in s.uses[:_CHECKED_USES]]
        self.checkpoints = sorted(uses, key=lambda point: point.use.number if point.use else 0)
        self.checkpoints += [Checkpoint(node, output=n) for n, node in target.graph.outputs.items()]

    def run(self, progress: Callable[[int, int], None]) -> bool:
        """Whether the whole target was filled. If not, `best` and `guess` say how far it got."""
        stack = [self._decide(self.checkpoints[0])]
        try:
            return self._descend(stack, progress)
        finally:
            self._finished = self.best is self.decisions
            for suspended in reversed(stack):  # Undoes their choices, unless they are the answer.
                suspended.close()

    def _descend(self, stack: list[Any], progress: Callable[[int, int], None]) -> bool:
        while stack:
            del self.decisions[len(stack) - 1 :]
            decision = next(stack[-1], None)
            if decision is None:
                stack.pop()
                undone = sum(bool(d.choices) for d in self.best[len(stack) :])
                if undone > _REOPENED_DECISIONS:
                    return False
                continue
            self.decisions.append(decision)
            if len(stack) == len(self.checkpoints):
                self.best = self.decisions
                return True
            if len(stack) > self.furthest and not self.unchecked:
                self.furthest, self.best, self.guess = len(stack), list(self.decisions), {}
            progress(len(stack), len(self.checkpoints))
            stack.append(self._decide(self.checkpoints[len(stack)]))
        return False

    def _passes(self, pending: list[int]) -> Iterator[_Pass]:
        tight = min(self.loose, max(_TIGHT, 4 * self.decisions[-1].error if self.decisions else 0))
        yield _Pass(tight)
        yield _Pass(self.loose)
        vectors = [unit for i in pending if isinstance(unit := self.target.units[i], Vector)]
        if vectors:
            yield _Pass(self.loose, relaxed=True)
        for size in {
            vector.extents[0].size
            for vector in vectors
            if len(candidates.squeezed(vector.extents[0])) == 1
        }:
            yield from (_Pass(tight, regroup=order) for order in features.regroupings(size, 2))

    def _decide(self, point: Checkpoint) -> Generator[Decision, None, None]:
        pending = list(bits(self.target.upstream[point.node] & ~self.assigned))
        depth, seen = len(self.decisions), set()
        for rule in self._passes(pending):
            with contextlib.closing(self._assign(pending, rule, {})) as assignments:
                for choices in itertools.islice(
                    assignments, 200 if rule.relaxed else TRIES_PER_PASS
                ):
                    self.tries += 1
                    if self.tries > self.budget:
                        raise BudgetSpent
                    if depth == self.furthest and not self.guess:
                        self.guess = dict(choices)
                    identity = tuple(choice.source for choice in choices.values())
                    if rule.tolerance == self.loose and identity in seen:
                        continue
                    for silenced, error in self._check(point, choices, rule.tolerance):
                        seen.add(identity)
                        self._remember(choices)
                        yield Decision(dict(choices), silenced, self._inert(point, choices), error)
        if point.site is not None and self.unchecked < _UNCHECKED_INPUTS and not seen:
            # The two may differ here and still agree later, as when one slices before a product.
            with contextlib.closing(self._assign(pending, _Pass(self.loose), {})) as assignments:
                for choices in itertools.islice(assignments, 6):
                    self.unchecked += 1
                    if point.use is point.site.uses[0]:
                        self.located[point.site] = None
                        self.known_rows.pop(point.site, None)
                    yield Decision(dict(choices), [], list(choices), 0.0)
                    self.unchecked -= 1

    def _assign(self, pending: list[int], rule: _Pass, choices: dict[int, Choice]) -> Any:
        """Fill `pending` in every way, one way for each `yield`."""
        if not pending:
            yield choices
            return
        number = pending[0]
        for choice in self._options(number, rule):
            with self._applied(number, choice) as consistent:
                if consistent:
                    yield from self._assign(pending[1:], rule, {**choices, number: choice})

    def _is_ready(self, node: Node) -> bool:
        return not self.source.upstream[node] & self.source.products & ~self.used

    def _habit(self, unit: Unit) -> Any:
        return unit.fate, tuple(
            (site.rows, site.columns, int(c[0])) for site, c in unit.terms.items()
        )

    def _remember(self, choices: dict[int, Choice]) -> None:
        """Layers repeat, so what worked for one is tried first for the next."""
        for number, choice in choices.items():
            if isinstance(unit := self.target.units[number], Unit) and choice.source is not None:
                twin = self.source.units[choice.source]
                assert isinstance(twin, Unit)
                self._habits[self._habit(unit)] = self._habit(twin)

    def _options(self, number: int, rule: _Pass) -> list[Choice]:
        ours, units = self.target.units[number], self.source.units
        found: list[Choice] = []
        if isinstance(ours, Unit):
            mask = 0
            for site in ours.terms:
                for twin in self.located.get(site) or ():
                    mask |= self.source.of_site[twin]
            blind = not mask
            others = [
                (i, u)
                for i in bits(mask or self.source.products & ~self.used)
                if isinstance(u := units[i], Unit)
            ]
            habit = self._habits.get(self._habit(ours))
            others.sort(
                key=lambda o: (
                    self.used >> o[0] & 1,
                    self._habit(o[1]) != habit,
                    o[1].fate != ours.fate,
                )
            )
            for i, theirs in others:
                if self.used >> i & 1 and len(theirs.uses) == len(theirs.terms):
                    continue  # Only what the source uses twice may be two layers in the target.
                if not blind or self._is_ready(input_of(theirs.uses[0])):
                    found += candidates.unit_choices(ours, theirs, i, self.located, self.known_rows)
        else:
            sides, is_parameter = (self.target, self.source), self._is_parameter(self.target, ours)
            for i in self._open_vectors():
                other = units[i]
                assert isinstance(other, Vector)
                alike = (
                    other.role == ours.role
                    and self._is_parameter(self.source, other) == is_parameter
                )
                if alike or rule.relaxed or self.hints:
                    choices = candidates.vector_choices(
                        sides, ours, other, i, rule.relaxed, rule.regroup
                    )
                    found += [c for c in choices if alike or rule.relaxed or self._is_hinted(ours)]
            if self.filled[self.target.machine.addresses(ours.extents[0]).flat[0]]:
                return [*found, Choice(None, [])]
            found += candidates.neutral_choice(self.target, ours) if is_parameter else []
        return (
            [choice for choice in found if self._obeys_hints(ours, choice)] if self.hints else found
        )

    def _open_vectors(self) -> Iterator[int]:
        """The source's vectors at the current depth, then those that it uses more than once."""
        vectors = ~self.source.products & ((1 << len(self.source.units)) - 1)
        waiting = 0
        for i in bits(vectors & ~self.used):
            vector = self.source.units[i]
            assert isinstance(vector, Vector)
            if self._is_ready(vector.anchor):
                yield i
            elif (waiting := waiting + 1) > 64:
                break
        yield from (i for i in self.source.reused if self.used >> i & 1)

    @staticmethod
    def _is_parameter(side: Side, vector: Vector) -> bool:
        return (
            side.machine.leaf_at(side.machine.addresses(vector.extents[0]).flat[-1])
            in side.parameters
        )

    def _is_hinted(self, unit: Unit | Vector) -> bool:
        return any(
            self.target.machine.names[leaf] in self.hints for leaf in self.target.leaves_of(unit)
        )

    def _obeys_hints(self, unit: Unit | Vector, choice: Choice) -> bool:
        ours, theirs = self.target.machine, self.source.machine
        for copy in choice.copies() if self._is_hinted(unit) else ():
            for end in (0, -1):
                hint = self.hints.get(ours.names[ours.leaf_at(copy.target.flat[end])])
                source = (
                    None
                    if copy.source is None
                    else theirs.names[theirs.leaf_at(copy.source.flat[end])]
                )
                if hint not in (None, source):
                    return False
        return True

    def fill(self, number: int, choice: Choice) -> None:
        store, source = self.target.machine.store, self.source.machine.store
        for copy in choice.copies():
            values = (
                copy.values(source) + read(store, copy.target) if copy.adds else copy.values(source)
            )
            write(store, copy.target, values)
            write(self.filled, copy.target, True)
        self.target.machine.invalidate(self.target.units[number].uses)

    @contextlib.contextmanager
    def _applied(self, number: int, choice: Choice) -> Iterator[bool]:
        store, source = self.target.machine.store, self.source.machine.store
        fresh = []
        for part in choice.parts:
            copy = next(Choice(None, [part]).copies())
            if not read(self.filled, copy.target).all():
                fresh.append(part)
            elif copy.source is not None and not isinstance(part, candidates.Copy):
                # A tied weight has its value already, and must be the same in the source.
                expected = copy.values(source)
                if not np.allclose(read(store, copy.target), expected):
                    yield False
                    return
        choice.parts, before = fresh, (self.assigned, self.used)
        self.fill(number, choice)
        self.assigned |= 1 << number
        self.used |= 0 if choice.source is None else 1 << choice.source | self._overreached(choice)
        dropped = [
            (Silenced(b.addresses, -b.affine[1] / b.affine[0] + 0.0), b.site.uses)
            for b in choice.dropped
        ]
        try:
            with self.silencing(dropped):
                yield True
        finally:
            if not self._finished:
                self.assigned, self.used = before
                for copy in choice.copies():
                    write(self.filled, copy.target, False)

    def _overreached(self, choice: Choice) -> int:
        """The other slices of a table that was taken whole."""
        mask = 0
        for part in choice.parts if choice.overreaches else ():
            assert isinstance(part, candidates.Whole)
            leaf = self.source.machine.leaf_at(self.source.machine.addresses(part.source).flat[0])
            for i in self.source.vectors_in[leaf]:
                mask |= (part.source in getattr(self.source.units[i], "extents", ())) << i
        return mask

    @contextlib.contextmanager
    def silencing(self, items: list[tuple[Silenced, list[Node]]]) -> Iterator[None]:
        machine = self.source.machine
        saved = [machine.store[item.addresses] for item, _ in items]
        for item, uses in items:
            machine.store[item.addresses] = item.value
            machine.invalidate(uses)
        try:
            yield
        finally:
            for (item, uses), values in (
                zip(items, saved, strict=True) if not self._finished else ()
            ):
                machine.store[item.addresses] = values
                machine.invalidate(uses)

    def _leftovers(self, node: Node, choices: dict[int, Choice]) -> int | None:
        """The source's open vectors before `node`, if the target could do without them."""
        mask = self.source.upstream[node] & ~self.used
        if mask & self.source.products:
            return None
        invented = {
            getattr(self.target.units[i], "role", None)
            for i, c in choices.items()
            if c.source is None and c.parts
        }
        roles = [getattr(self.source.units[i], "role", None) for i in bits(mask)]
        return mask if all(role in NEUTRAL and role not in invented for role in roles) else None

    def _silenced(self, mask: int) -> list[tuple[Silenced, list[Node]]]:
        items = []
        for i in bits(mask):
            vector = self.source.units[i]
            assert isinstance(vector, Vector)
            addresses = self.source.machine.addresses(vector.extents[0]).ravel()
            value = (NEUTRAL[vector.role] - vector.affine[1]) / vector.affine[0] + 0.0
            items.append((Silenced(addresses[addresses >= 0], value), vector.uses))
        return items

    def rivals(self, point: Checkpoint) -> list[Node]:
        """The source's values that `point` could be."""
        if point.site is None:
            names = outputs.counterparts(
                point.output or "", self.target.graph.outputs, self.source.graph.outputs
            )
            return [self.source.graph.outputs[name] for name in names]
        return [
            input_of(use)
            for _, _, site, _ in self._segment_pairs(point.site)
            for use in site.uses[:_CHECKED_USES]
        ]

    def _segment_pairs(
        self, ours: Site
    ) -> Iterator[tuple[int, features.Segment, Site, features.Segment]]:
        for i, segment in enumerate(self.target.segments[ours]):
            for site, other in self._by_shape[segment.rows.shape, ours.groups]:
                is_open = self.source.of_site[site] & ~self.used or len(site.uses) > 1
                is_paired = site in (self.located.get(ours) or ())
                if (is_open or is_paired) and self._is_ready(input_of(site.uses[0])):
                    yield i, segment, site, other

    def _check(
        self, point: Checkpoint, choices: dict[int, Choice], tolerance: float
    ) -> Iterator[tuple[list[Silenced], float]]:
        """Yields once if the checkpoint's value is one of the source's, with that state held."""
        masks = {self._leftovers(node, choices) for node in self.rivals(point)}
        for mask in sorted((masks - {None}) or {0}, key=lambda m: (m or 0).bit_count()):
            items, before = self._silenced(mask or 0), self.used
            with self.silencing(items):
                self.used |= mask or 0
                error = (
                    self._output_error(point)
                    if point.site is None
                    else self._locate(point, tolerance)
                )
                if error <= tolerance:
                    yield [item for item, _ in items], error
                self.used = before
            if error <= tolerance:
                return

    def _output_error(self, point: Checkpoint) -> float:
        ours = self.target.machine.value(point.node)
        values = [
            self.source.machine.value(n)
            for n in self.rivals(point)
            if not self.source.upstream[n] & ~self.used
        ]
        self.saw_non_finite |= any(v.dtype.kind == "f" and bool(np.isnan(v).any()) for v in values)
        return min(
            (
                outputs.best_layout(ours, value, self.transposed)[1]
                for value in values
                if not (value.size and np.isnan(value).all())
            ),
            default=np.inf,
        )

    def _locate(self, point: Checkpoint, tolerance: float) -> float:
        site, use = point.site, point.use
        assert site is not None and use is not None
        segments = self.target.segments[site]
        profiles = [features.profile(site, [use], segment) for segment in segments]
        live = [i for i, profile in enumerate(profiles) if profile.any()]
        found: Located = defaultdict(list)
        errors: dict[int, float] = {}
        for i, segment, other, their_segment in self._segment_pairs(site):
            trials = [
                ([use], [theirs])
                for theirs in other.uses[:_CHECKED_USES]
                if not self.source.upstream[input_of(theirs)] & ~self.used
            ]
            if trials and len(site.uses) != len(other.uses):  # One of them runs all steps at once.
                trials.append((site.uses, other.uses))
            for our_uses, their_uses in trials if i in live else ():
                theirs = features.profile(other, their_uses, their_segment)
                self.saw_non_finite |= bool(np.isnan(theirs).any())
                ours = (
                    profiles[i] if len(our_uses) == 1 else features.profile(site, our_uses, segment)
                )
                if aligned := features.align(ours, theirs, tolerance, site.groups == 1):
                    order = aligned[0] if site.groups == 1 else slice(None)
                    found[other].append(
                        (segment.rows.ravel(), their_segment.rows[:, order].ravel())
                    )
                    errors[i] = min(errors.get(i, np.inf), aligned[1])
                    break
        whole = [errors[i] for i in errors if segments[i].is_whole]
        blocks = [errors.get(i, np.inf) for i in live if not segments[i].is_whole]
        error = min([*whole, max(blocks, default=np.inf)]) if live else 0.0
        if error <= tolerance and use is site.uses[0]:
            self.located[site], self.known_rows[site] = found, np.zeros(site.rows, bool)
            for i in errors:
                self.known_rows[site][segments[i].rows] = True
        return error

    def _inert(self, point: Checkpoint, choices: dict[int, Choice]) -> list[int]:
        """The units that this checkpoint does not depend on, so that it has not tested them."""
        return [n for n, choice in choices.items() if not self.matters(n, choice, [point.node])]

    def matters(self, number: int, choice: Choice, nodes: list[Node]) -> bool:
        machine, unit = self.target.machine, self.target.units[number]
        is_large_table = isinstance(unit, Vector) and unit.extents[0].size > 2**22
        if is_large_table or choice.source is None or not choice.parts:
            return True
        before = [machine.value(node) for node in nodes]
        saved = [
            (c.target, read(machine.store, c.target).copy())
            for part in choice.parts
            for c in itertools.islice(Choice(None, [part]).copies(), 1)
        ]
        for addresses, values in saved:
            shaken = 0.5 * values + 0.6 * np.roll(values, 1) + 0.1 * np.abs(values)
            write(machine.store, addresses, shaken)
        machine.invalidate(unit.uses)
        after = [machine.value(node) for node in nodes]
        for addresses, values in reversed(saved):
            write(machine.store, addresses, values)
        machine.invalidate(unit.uses)
        return any(outputs.error_between(a, b) > _TIGHT for a, b in zip(after, before, strict=True))
