"""The arguments that a module was made with, which PyTorch does not keep.

They are searched for: make the class, compare the fingerprints, change one argument, and repeat.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import math
import sys
import types
from collections.abc import Sequence

import torch

from bridge._translate.pytorch.recipes.fingerprint import (
    PLAIN,
    Place,
    is_number,
    same,
)
from bridge._translate.pytorch.recipes.guesses import (
    Fields,
    Slot,
    Unknown,
)
from bridge._translate.pytorch.recipes.slots import (
    Arguments,
    slots_of,
    value_at,
    with_value,
)
from bridge._translate.pytorch.recipes.trials import LENGTHS, Budget, Trial, Trials

_CUSTOMARY = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 0.5, 0.25, 0.1, 0.0, 1.0, 2.0)


class _Search(Trials):
    def __init__(self, model: torch.nn.Module, sizes: Sequence[int], budget: Budget) -> None:
        super().__init__(model, sizes, budget)
        self.reach: dict[Slot, set[Place]] = {}  # The places that each number was seen to move.

    def changed(self, best: Trial, slot: Slot, value: object) -> Trial | None:
        return self.completed(with_value(best.arguments, slot, value), 8) if self.left > 0 else None

    def solutions(
        self, best: Trial, slot: Slot, value: float, is_down: bool = False
    ) -> tuple[list[float], bool]:
        """Numbers that would set right a place which this one moves, and whether it moves any."""
        if self.reach.get(slot) and self.reach[slot].isdisjoint(best.differences):
            return [], False
        steps = [value * 2, value + 1, value // 2] if value else [1, 0.5]
        steps = [value / 2, *steps] if isinstance(value, float) and value else steps
        steps = [value // 2, *steps] if is_down and value > 1 else steps
        other = next(filter(None, (self.changed(best, slot, s) for s in steps if s != value)), None)
        if other is None:
            return [], True
        self.reach[slot] = {p for p, v in best.print.items() if other.print.get(p, v) != v}
        step, votes = value_at(other.arguments, slot), collections.Counter[float]()
        moves = False
        for place in best.differences:
            a, b, wanted = (p.get(place) for p in (best.print, other.print, self.wanted))
            if same(a, b):
                continue
            moves = True
            if not (is_number(a) and is_number(b) and is_number(wanted)):
                continue
            votes[value + (wanted - a) * (step - value) / (b - a)] += 2
            if min(a, b, wanted, value, step) > 0:
                power = math.log(step / value) / math.log(b / a)
                with contextlib.suppress(OverflowError):
                    votes[value * (wanted / a) ** power] += 1
        found: list[float] = []
        for number, _ in votes.most_common(4):
            if isinstance(value, int) and 0 <= number < 1e7:
                found.append(round(number))
            if isinstance(value, float) or (not float(number).is_integer() and number < 16):
                found += [float(f"{number:.3g}"), float(f"{number:.12g}")]
        return list(dict.fromkeys(found)), moves

    def moves(self, best: Trial, slot: Slot, is_stuck: bool) -> list[object]:
        value, pool = value_at(best.arguments, slot), self.pool
        named = pool.named(str(slot[-1]))[:3]
        if isinstance(value, bool):
            return [not value]
        if is_number(value):
            found, moves = self.solutions(best, slot, value)
            if not is_stuck:
                near = [n for n in pool.sizes if any(abs(n - each) < n / 3 for each in found)]
                return [*named, *near, *found]
            wide = [*pool.of_type(type(value))[:24], *_CUSTOMARY] if moves else []
            words = pool.of_type(str)[:8] if isinstance(slot[-1], int) else []
            return [value + 1, value - 1, *wide, 0, None, *words]
        if type(value) in (list, tuple):
            longer = [value[: i + 1] + value[i:] for i in range(len(value))]
            shorter = [value[:i] + value[i + 1 :] for i in range(len(value))]
            if is_stuck:
                return [*longer, *shorter, type(value)([8]), type(value)(pool.callables()[:1])]
            return [*named, *longer[-1:], *shorter[-1:]]
        if not is_stuck:
            return named
        if isinstance(value, str):
            return [*pool.of_type(str)[:60], None]
        if value is None:
            numbers = [*pool.of_type(int)[:12], *pool.of_type(float)[:4]]
            return [*numbers, Unknown(slot), True, *pool.callables(), *pool.of_type(str)[:30]]
        return [*pool.callables(), None] if callable(value) else []

    def improved(self, best: Trial, is_stuck: bool, held: Slot = ()) -> Trial:
        for slot in list(slots_of(best.arguments)):
            if best.distance == 0 or slot == held or slot not in slots_of(best.arguments):
                continue
            start = best
            for value in self.moves(start, slot, is_stuck):
                trial = self.changed(start, slot, value)
                if trial is not None and trial.distance < best.distance - 1e-9:
                    best = trial
                    if not is_stuck or best.distance == 0:
                        break
        return best

    def kicked(self, best: Trial) -> Trial:
        """For numbers that must change together: one is forced, and the others then follow."""
        for slot in list(slots_of(best.arguments)):
            value = value_at(best.arguments, slot)
            forced = self.solutions(best, slot, value, True)[0][:3] if is_number(value) else []
            if type(value) in (list, tuple) and value:
                forced = [value + value[-1:], value + value[-1:] * 2]
            for other in forced:
                trial = self.changed(best, slot, other) if other != value else None
                if trial and (trial := self.improved(trial, False, slot)).distance < best.distance:
                    return trial
        return best

    def descended(self, best: Trial) -> Trial:
        while best.distance and self.left > 0:
            better = self.improved(best, False)
            if len(better.print) != len(best.print):  # The places have other meanings now.
                self.reach.clear()
            better = self.kicked(best) if better is best and self.has_sequence else better
            better = self.improved(best, True) if better is best else better
            better = self.kicked(best) if better is best and not self.has_sequence else better
            if better is best:
                break
            best = better
        return best

    def run(self) -> Trial | None:
        starts: dict[float, Trial] = {}
        for self.length in LENGTHS:
            for trial in filter(None, self.starts()):
                if trial.distance == 0:
                    return trial
                starts.setdefault(trial.distance, trial)
            if not self.has_sequence:
                break
        ends = []
        for _, trial in sorted(starts.items()):
            self.reach.clear()
            ends.append(self.descended(trial))
            if ends[-1].distance == 0:
                break
        return min(ends, key=lambda t: t.distance, default=None)

    def as_object(self, name: str, value: object) -> object:
        """Fields become the dataclass of the model's file that has them all, if there is one."""
        if not isinstance(value, Fields):
            return value
        fields = {key: self.as_object(key, each) for key, each in value.items()}
        for each in getattr(sys.modules.get(self.cls.__module__), "__dict__", {}).values():
            if isinstance(each, type) and dataclasses.is_dataclass(each):
                with contextlib.suppress(Exception):
                    return each(**fields)
        return types.SimpleNamespace(**fields)


def is_default(value: object, parameter: inspect.Parameter | None) -> bool:
    if parameter is None:
        return False
    default = () if parameter.kind is parameter.VAR_POSITIONAL else parameter.default
    is_plain = isinstance(value, (*PLAIN, tuple, list)) and type(value) is type(default)
    return value is default or (is_plain and value == default)


def arguments_of(
    model: torch.nn.Module, sizes: Sequence[int] = (), budget: Budget | None = None
) -> Arguments | None:
    """The closest arguments that differ from their defaults, or None if no call succeeds.

    `sizes` are those of the example's axes.
    """
    search = _Search(model, sizes, budget or Budget())
    best = search.run()
    if best is None:
        return None
    for name, value in best.arguments.items():
        parameter = search.parameters.get(name)
        if parameter is None or repr((name, value)) in search.written:
            continue
        # The constructor may put this value in place of None, or read only its truth.
        is_flag = is_number(value) and "bool" in str(parameter.annotation)
        plainer: list[bool | None] = [None] if parameter.default is None else []
        for plain in [*plainer, bool(value)] if is_flag else plainer:
            trial = (
                search.attempt_plain({**best.arguments, name: plain})
                if plain is not value
                else None
            )
            if trial and trial.distance <= best.distance:
                best = trial
                break
    return {
        name: search.as_object(name, value)
        for name, value in best.arguments.items()
        if not is_default(value, search.parameters.get(name))
    }
