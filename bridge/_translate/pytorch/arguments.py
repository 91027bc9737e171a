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
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from bridge._translate.pytorch.fingerprint import (
    PLAIN,
    Fingerprint,
    Place,
    cheaply,
    differences,
    distance,
    fingerprint,
    is_number,
    same,
)
from bridge._translate.pytorch.guesses import (
    Fields,
    Pool,
    Slot,
    Unknown,
    Used,
    parameters_of,
    written_calls,
)
from bridge._translate.pytorch.slots import (
    Arguments,
    for_trial,
    make,
    slots_of,
    value_at,
    with_value,
)

_MOST_LAYERS = 80_000  # In all the trials. A count, so that the result is repeatable.
_LENGTHS = (2, 3, 4, 1, 5, 6)
_CUSTOMARY = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 0.5, 0.25, 0.1, 0.0, 1.0, 2.0)


class Trial(NamedTuple):
    arguments: Arguments
    print: Fingerprint
    distance: float
    differences: list[Place]


class Found(NamedTuple):
    """Arguments, without those that have their default, and where they fail to explain."""

    arguments: Arguments
    unexplained: list[tuple[Place, object, object]]


class _Search:
    def __init__(self, model: torch.nn.Module, sizes: Sequence[int]) -> None:
        self.model, self.cls = model, type(model)
        self.parameters = parameters_of(self.cls)
        self.wanted, self.pool = fingerprint(model), Pool(model, list(sizes))
        self.reach: dict[Slot, set[Place]] = {}  # The places that each number was seen to move.
        self.length, self.has_sequence = _LENGTHS[0], False
        self.left = _MOST_LAYERS // max(40, len(list(model.modules())))

    def attempt(self, arguments: Arguments) -> Trial | None:
        self.left -= 1
        try:
            with cheaply(self.model):
                made = make(self.cls, for_trial(arguments, ()))
            got = {p: v for p, v in fingerprint(made).items() if "_slot" not in p}
        except Exception:
            return None
        return Trial(arguments, got, distance(self.wanted, got), differences(self.wanted, got))

    def completed(self, arguments: Arguments, number: int, depth: int = 0) -> Trial | None:
        """The best trial that a value of the right kind for each unknown gives."""
        if self.left < 0 or depth > 80:
            return None
        try:
            trial = self.attempt(arguments)
        except Used as use:
            options = list(self._options(arguments, use, number))
        else:
            slots = [s for s in slots_of(arguments) if isinstance(value_at(arguments, s), Unknown)]
            if not slots:
                return trial
            options = [with_value(arguments, slots[0], v) for v in self._numbers(slots[0], number)]
        return next(filter(None, (self.completed(o, number, depth + 1) for o in options)), None)

    def _numbers(self, slot: Slot, number: int) -> list[Any]:
        name = str(slot[-1])
        # A rate must be under 1. What is tried first changes only the search's speed.
        is_rate = "drop" in name or getattr(self.parameters.get(name), "annotation", 0) is float
        return [0.0] if is_rate else [number]

    def _first(self, slot: Slot) -> Any:
        named = [v for v in self.pool.named(str(slot[-1])) if not isinstance(v, torch.nn.Module)]
        return named[0] if named else Unknown(slot)

    def _options(self, arguments: Arguments, use: Used, number: int) -> Iterator[Arguments]:
        slot, values = use.slot, list[Any]()
        now = value_at(arguments, slot)
        if use.kind in ("object", "mapping"):
            kind = Fields if use.kind == "object" else dict
            if isinstance(now, Unknown):
                find = self.pool.with_field if kind is Fields else self.pool.with_key
                values, now = [*self.pool.named(str(slot[-1])), *find(use.field)[:4]], {}
            values.append(kind({**now, use.field: self._first((*slot, use.field))}))
        elif use.kind == "sequence":
            self.has_sequence = True
            values = [[Unknown((*slot, i)) for i in range(n)] for n in (self.length, *_LENGTHS)]
        elif use.kind == "longer":
            values = [[*now, *now[-1:]]] if now and len(now) < 24 else []
        elif use.kind == "callable":
            values = self.pool.callables()
        elif use.kind == "text":
            values = [*self.pool.of_type(str), number]
        elif use.kind == "flag":
            values = [True, number]
        else:
            values = self._numbers(slot, number)
        return (with_value(arguments, slot, value) for value in values)

    def starts(self) -> Iterator[Trial | None]:
        defaults = {
            name: () if p.kind is p.VAR_POSITIONAL else p.default
            for name, p in self.parameters.items()
            if p.default is not p.empty or p.kind is p.VAR_POSITIONAL
        }
        children = dict(self.model.named_children())
        first = {name: defaults.get(name, self._first((name,))) for name in self.parameters}
        kept = {n: vars(self.model)[n] for n in first if n in vars(self.model) and n != "training"}
        for args, kwargs in written_calls(self.cls):
            written = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
            yield self.completed({**first, **kept, **written}, 8)
        private = {n: vars(self.model)[f"_{n}"] for n in first if f"_{n}" in vars(self.model)}
        if private:
            yield self.completed({**first, **private, **kept}, 8)
        tried = set()
        unknown = {name: defaults.get(name, Unknown((name,))) for name in first}
        given = {n: m for n, m in children.items() if n in first and n not in defaults}
        for start in ({**first, **kept, **given}, {**first, **kept}, first, unknown):
            if (key := repr(start)) in tried:
                continue
            tried.add(key)
            sequences = {
                n: [Unknown((n, i)) for i in range(self.length)]
                for n, v in start.items()
                if isinstance(v, Unknown)
            }
            # `isinstance(depths, tuple)` is a use that an `Unknown` cannot notice.
            guesses = [
                {**start, n: kind(v)} for kind in (list, tuple) for n, v in sequences.items()
            ]
            for guess in (start, *guesses):
                trials = (self.completed(guess, number) for number in (8, 32, 1))
                if trial := next(filter(None, trials), None):
                    yield trial
                    break

    def changed(self, best: Trial, slot: Slot, value: Any) -> Trial | None:
        return self.completed(with_value(best.arguments, slot, value), 8) if self.left > 0 else None

    def solutions(
        self, best: Trial, slot: Slot, value: Any, is_down: bool = False
    ) -> tuple[list[Any], bool]:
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
        step, votes = value_at(other.arguments, slot), collections.Counter[Any]()
        moves = False
        for place in best.differences:
            seen: list[Any] = [p.get(place) for p in (best.print, other.print, self.wanted)]
            a, b, wanted = seen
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
        found = []
        for number, _ in votes.most_common(4):
            if isinstance(value, int) and 0 <= number < 1e7:
                found.append(round(number))
            if isinstance(value, float) or (not float(number).is_integer() and number < 16):
                found += [float(f"{number:.3g}"), float(f"{number:.12g}")]
        return list(dict.fromkeys(found)), moves

    def moves(self, best: Trial, slot: Slot, is_stuck: bool) -> list[Any]:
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
        for self.length in _LENGTHS:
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

    def as_object(self, name: str, value: Any) -> Any:
        """Fields become the dataclass of the model's file that has them all, if there is one."""
        if not isinstance(value, Fields):
            return value
        fields = {key: self.as_object(key, each) for key, each in value.items()}
        for each in getattr(sys.modules.get(self.cls.__module__), "__dict__", {}).values():
            if isinstance(each, type) and dataclasses.is_dataclass(each):
                with contextlib.suppress(Exception):
                    return each(**fields)
        return types.SimpleNamespace(**fields)


def _is_default(value: Any, parameter: inspect.Parameter | None) -> bool:
    if parameter is None:
        return False
    default = () if parameter.kind is parameter.VAR_POSITIONAL else parameter.default
    is_plain = isinstance(value, (*PLAIN, tuple, list)) and type(value) is type(default)
    return value is default or (is_plain and value == default)


def arguments_of(model: torch.nn.Module, sizes: Sequence[int] = ()) -> Found | None:
    """None if the class could not be made at all. `sizes` are those of the example's axes."""
    search = _Search(model, sizes)
    best = search.run()
    if best is None:
        return None
    for name, parameter in search.parameters.items():
        # The constructor may put this value in place of None.
        if parameter.default is None and best.arguments.get(name) is not None:
            plain = search.completed({**best.arguments, name: None}, 8)
            best = plain if plain and plain.distance == best.distance == 0 else best
    arguments = {
        name: search.as_object(name, value)
        for name, value in best.arguments.items()
        if not _is_default(value, search.parameters.get(name))
    }
    places = differences(search.wanted, best.print)
    return Found(arguments, [(p, search.wanted.get(p), best.print.get(p)) for p in places])
