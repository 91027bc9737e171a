"""The search: walk the target in order, and fill its pieces so that its values are the source's.

At each checkpoint the open pieces before it are tried against the source's at the same depth,
until the value is one that the source computes too. A checkpoint that nothing fits is put off,
since the models may meet again after it. A later failure reopens the last few decisions.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from bridge._match import features
from bridge._match.checkpoints import Checker, Checkpoint, checkpoints_of
from bridge._match.options import Options, Rule
from bridge._match.side import bits
from bridge._match.state import Choice, Models, State
from bridge._match.units import Piece, Unit, Vector

SPARE_TRIES = 4000
TRIES_PER_UNIT = 40
# Assignments tried at one checkpoint, under the strict rule and under the relaxed one.
_TRIES, _RELAXED_TRIES = 300, 80
# The search gives up after this many tries that get it no further.
_PATIENCE = 1200
_REOPENED_DECISIONS = 8
# For how many layers in a row the models may compute different values.
_PUT_OFF_LAYERS = 3
# Equal values agree to this, though one side rounded its constants to float32.
TIGHT = 5e-5
# And to these, where one has an epsilon that the other lacks, or constants in a narrow type.
_LOOSE, _LOOSE_IF_NARROW = 5e-3, 3e-2


class Decision(NamedTuple):
    """How the search got past a checkpoint.

    Attributes:
        put_off: The depths of the checkpoints that nothing fitted since one was last confirmed.
    """

    state: State
    error: float = 0.0
    put_off: frozenset[int] = frozenset()


class _Stuck(Exception):
    pass


class Search:
    """One search.

    Attributes:
        best: The decisions that led furthest, after one for the start.
        is_spent: Whether it ended because its budget did.
    """

    def __init__(self, models: Models, options: Options, checker: Checker) -> None:
        self._models, self._options, self._checker = models, options, checker
        nodes = (*models.source.nodes, *models.target.nodes)
        is_narrow = any(node.is_float and node.dtype.itemsize < 4 for node in nodes)
        self._loose = _LOOSE_IF_NARROW if is_narrow else _LOOSE
        self.checkpoints = checkpoints_of(models.target)
        self.budget = SPARE_TRIES + TRIES_PER_UNIT * len(models.target.pieces)
        self.best, self.is_spent = [Decision(models.start)], False
        self._tries = self._tries_at_best = 0
        self._rules: dict[Hashable, Rule | None] = {}  # What worked in an earlier block.

    def run(self, progress: Callable[[int, int], None]) -> bool:
        """Whether the whole target was filled."""
        path = list(self.best)
        stack = [self._decide(self.checkpoints[0], path[0])]
        try:
            while stack:
                del path[len(stack) :]
                if (decision := next(stack[-1], None)) is None:
                    stack.pop()
                    undone = {each.state.assigned for each in self.best[len(stack) :]}
                    if len(undone) > _REOPENED_DECISIONS:
                        break
                    continue
                path.append(decision)
                is_done = len(stack) == len(self.checkpoints)
                if is_done or (len(path) > len(self.best) and not decision.put_off):
                    self._learn(path)
                    self.best, self._tries_at_best = list(path), self._tries
                if is_done:
                    return True
                progress(len(stack), len(self.checkpoints))
                stack.append(self._decide(self.checkpoints[len(stack)], decision))
        except _Stuck:
            self.is_spent = self._tries > self.budget
        return not self.is_spent and self._is_guess_right()

    def _is_guess_right(self) -> bool:
        """Two models may share no value for many layers, and still end alike."""
        state, _ = self.guess()
        ends = [point for point in self.checkpoints if point.layer is None]
        if any(
            self.pending(p, state) or self._checker.read(p, state, TIGHT).error > TIGHT
            for p in ends
        ):
            return False
        self.best.append(Decision(state))
        return True

    def _learn(self, path: Sequence[Decision]) -> None:
        """Checkpoints that were put off and made up for are put off at once in the next block."""
        for i in range(len(self.best), len(path)):
            point, before = self.checkpoints[i - 1], path[i - 1].state
            if path[i].state is before and path[i].put_off:
                self._rules[self._kind(point, self.pending(point, before))] = None

    def pending(self, point: Checkpoint, state: State) -> list[Piece]:
        """Units first, since they bring their biases with them."""
        target = self._models.target
        pieces = [target.pieces[i] for i in bits(target.upstream[point.node] & ~state.assigned)]
        return sorted(pieces, key=lambda piece: isinstance(piece, Vector))

    def _kind(self, point: Checkpoint, pending: Sequence[Piece]) -> Hashable:
        target = self._models.target
        ahead = target.in_slot[point.site] if point.site else 0
        pieces = [*pending, *(target.pieces[i] for i in bits(ahead))]
        return tuple(target.kinds[piece] for piece in pieces)

    def _decide(self, point: Checkpoint, before: Decision) -> Iterator[Decision]:
        pending = self.pending(point, before.state)
        kind, depth = self._kind(point, pending), self._models.target.depth[point.node]
        put_off = before._replace(put_off=before.put_off | {depth})
        may_put_off = point.layer is not None and len(put_off.put_off) <= _PUT_OFF_LAYERS
        usual = self._rules.get(kind, Rule())
        is_like_the_last = depth in before.put_off and self._rules.get((kind,), Rule()) is None
        if may_put_off and (usual is None or is_like_the_last):
            yield put_off
            may_put_off = False
        is_found = False
        rules = self._in_order(pending, usual or Rule())
        for rule in itertools.islice(rules, 2 if before.put_off else None):
            for decision in self._fitting(point, before, pending, rule):
                is_found, self._rules[kind] = True, rule
                self._options.remember(decision.state.choices(before.state))
                yield decision
        self._rules[kind,] = Rule() if is_found else None
        if may_put_off and not is_found:
            yield put_off

    def _in_order(self, pending: Sequence[Piece], first: Rule) -> Iterator[Rule]:
        yield first
        lines = {p.shape[0] for p in pending if isinstance(p, Vector) and len(p.shape) == 1}
        if first.is_relaxed or first.order is not None:
            yield Rule()
        if not first.is_relaxed:
            yield Rule(is_relaxed=True)
        # A vector after a flatten is in the order of the layout before it.
        if any(self._follows_a_flatten(piece) for piece in pending):
            for size in lines:
                yield from (Rule(order=order) for order in features.regroupings(size, 2))

    def _follows_a_flatten(self, piece: Piece) -> bool:
        if isinstance(piece, Unit) or piece.positions is not None:
            return False
        node = piece.anchor
        while node.inputs and not node.is_layer:
            if node.op == "reshape" and node.shape[-1:] != node.inputs[0].shape[-1:]:
                return True
            node = max(node.inputs, key=lambda each: (each.kind, each.size, each.number))
        return node.op == "input"

    def _fitting(
        self, point: Checkpoint, before: Decision, pending: Sequence[Piece], rule: Rule
    ) -> Iterator[Decision]:
        """The assignments that fit closely, and then those that fit loosely."""
        tight, loosely = min(self._loose, max(TIGHT, 4 * before.error)), []
        limit = _RELAXED_TRIES if rule.is_relaxed else 12 if rule.order is not None else _TRIES
        for state in itertools.islice(self._assignments(before.state, pending, rule), limit):
            self._tries += 1
            if self._tries > min(self.budget, self._tries_at_best + _PATIENCE):
                raise _Stuck
            for pinned in self._with_pins(point, before.state, state, rule):
                error, located = self._checker.read(point, pinned, self._loose)
                # What is put off stays so until a value that depends on it is confirmed.
                put_off = frozenset() if pending else before.put_off
                if error <= self._loose:
                    decision = Decision(pinned.then(Choice(), located), error, put_off)
                    if error <= tight:
                        yield decision._replace(error=max(error, before.error))
                        break
                    loosely.append(decision)
        yield from sorted(loosely, key=lambda decision: decision.error)[:4]

    def _with_pins(
        self, point: Checkpoint, start: State, state: State, rule: Rule
    ) -> Iterator[State]:
        """The state, and then without the source's vectors that stand before a rival."""
        upstream, rivals = self._models.source.upstream, self._checker.rivals(point, state)
        masks = {self._models.unused(upstream[other.node], state) for other in rivals}
        if 0 in masks or not masks:
            yield state
        for mask in sorted(masks - {0}, key=int.bit_count)[:3]:
            yield from map(state.then, self._options.pins(mask, state.choices(start), rule))

    def _assignments(self, start: State, pending: Sequence[Piece], rule: Rule) -> Iterator[State]:
        """Each way to fill `pending`, by how far it strays from the likeliest choices."""
        number, count = self._models.target.number, itertools.count()
        queue: list[tuple[int, int, State, list[Choice] | None]] = [(0, 0, start, None)]
        for _ in range(_TRIES * (len(pending) + 4)):  # Dead ends cost no try, but must end too.
            if not queue:
                return
            cost, _, state, choices = heapq.heappop(queue)
            if choices is None:
                piece = next((p for p in pending if not state.assigned >> number[p] & 1), None)
                if piece is None:
                    yield state
                    continue
                choices = self._options.of(piece, state, rule)
            if choices:
                heapq.heappush(queue, (cost + 1, -next(count), state, choices[1:]))
                heapq.heappush(queue, (cost, -next(count), state.then(choices[0]), None))

    def guess(self) -> tuple[State, list[Piece]]:
        """The best state with the rest filled as seems likeliest, and what nothing fits."""
        state, homeless = self.best[-1].state, []
        for i, point in enumerate(self.checkpoints[len(self.best) - 1 :]):
            for piece in self.pending(point, state):
                if state.assigned & self._models.target.mask([piece]):
                    continue
                if choices := self._options.of(piece, state, Rule()):
                    state = state.then(choices[0])
                elif i == 0:
                    homeless.append(piece)
        return state, homeless
