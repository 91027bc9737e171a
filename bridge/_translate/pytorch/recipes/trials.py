"""Making a class with guessed arguments, and the guesses that a search starts from."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from bridge._translate.pytorch.recipes.fingerprint import (
    Fingerprint,
    Place,
    cheaply,
    differences,
    distance,
    fingerprint,
)
from bridge._translate.pytorch.recipes.guesses import (
    Fields,
    Pool,
    Slot,
    Unknown,
    Used,
    parameters_of,
)
from bridge._translate.pytorch.recipes.precedents import Precedents
from bridge._translate.pytorch.recipes.slots import (
    Arguments,
    for_trial,
    make,
    slots_of,
    value_at,
    with_value,
)

_MOST_FOR_A_GUESS = 100
LENGTHS = (2, 3, 4, 1, 5, 6)


@dataclasses.dataclass
class Budget:
    """How many more layers the searches may make. A count, so that the result is repeatable."""

    left: int = 60_000


class Trial(NamedTuple):
    arguments: Arguments
    print: Fingerprint
    distance: float
    differences: list[Place]


class Trials:
    def __init__(self, model: torch.nn.Module, sizes: Sequence[int], budget: Budget) -> None:
        self.model, self.cls = model, type(model)
        self.parameters = parameters_of(self.cls)
        self.wanted, self.pool = fingerprint(model), Pool(model, list(sizes))
        self.length, self.has_sequence = LENGTHS[0], False
        self.precedents, self.budget = Precedents(self.cls, self.pool), budget
        self.written: set[str] = set()  # The arguments that a precedent has, by name and value.
        self._floor = 0.0
        self.size = max(20, len(list(model.modules())))
        # Half is kept for the searches of the parts. A large model has a few trials in any case.
        self.left: float = max(40, budget.left // 2 // self.size)

    def attempt(self, arguments: Arguments) -> Trial | None:
        try:
            with cheaply(self.model), self._charging():
                made = make(self.cls, for_trial(arguments, ()))
            got = {p: v for p, v in fingerprint(made).items() if "_slot" not in p}
        except Exception:
            return None
        return Trial(arguments, got, distance(self.wanted, got), differences(self.wanted, got))

    def _charge(self, layers: int) -> None:
        self.left -= layers / self.size
        self.budget.left -= layers

    @contextlib.contextmanager
    def _charging(self) -> Iterator[None]:
        """A guess costs more if it is larger than the model, and less if it fails at once."""
        added: list[str] = []
        register = torch.nn.modules.module.register_module_module_registration_hook
        try:
            with register(lambda owner, name, layer: added.append(name)):
                yield
        finally:
            self._charge(max(self.size, len(added)) if added else self.size // 10)

    def attempt_plain(self, arguments: Arguments) -> Trial | None:
        try:
            return self.attempt(arguments)
        except Used:
            return None

    def completed(self, arguments: Arguments, number: int, depth: int = 0) -> Trial | None:
        """The best trial that a value of the right kind for each unknown gives."""
        if not depth:  # One guess that leads nowhere must not use up the others' trials.
            self._floor = max(0, self.left - _MOST_FOR_A_GUESS)
        if self.left < self._floor or depth > 80:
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

    def _numbers(self, slot: Slot, number: int) -> list[object]:
        name = str(slot[-1])
        # A rate must be under 1. What is tried first changes only the search's speed.
        is_rate = "drop" in name or getattr(self.parameters.get(name), "annotation", 0) is float
        return [0.0] if is_rate else [number]

    def _first(self, slot: Slot) -> object:
        named = [v for v in self.pool.named(str(slot[-1])) if not isinstance(v, torch.nn.Module)]
        return named[0] if named else Unknown(slot)

    def _options(self, arguments: Arguments, use: Used, number: int) -> Iterator[Arguments]:
        slot, values = use.slot, list[object]()
        now = value_at(arguments, slot)
        if use.kind in ("object", "mapping"):
            kind = Fields if use.kind == "object" else dict
            if isinstance(now, Unknown):
                find = self.pool.with_field if kind is Fields else self.pool.with_key
                values, now = [*self.pool.named(str(slot[-1])), *find(use.field)[:4]], {}
            values.append(kind({**now, use.field: self._first((*slot, use.field))}))
        elif use.kind == "sequence":
            self.has_sequence = True
            values = [[Unknown((*slot, i)) for i in range(n)] for n in (self.length, *LENGTHS)]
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
        if self.length == LENGTHS[0]:
            for written in _distinct(sorted(self.precedents.written(), key=len, reverse=True)):
                self.written.update(map(repr, written.items()))
                yield self.completed({**first, **kept, **written}, 8)
            half = self.left / 2
            for given in _distinct(self.precedents.of_makers()):
                if self.left < half:
                    break
                self.written.update(map(repr, given.items()))
                sizes = {n: v for n, v in kept.items() if type(v) in (int, float, bool)}
                for start in _distinct([given, {**given, **sizes}]):
                    yield self.completed(start, 8)
        private = {n: vars(self.model)[f"_{n}"] for n in first if f"_{n}" in vars(self.model)}
        if private:
            yield self.completed({**first, **private, **kept}, 8)
        unknown = {name: defaults.get(name, Unknown((name,))) for name in first}
        given = {n: m for n, m in children.items() if n in first and n not in defaults}
        for start in _distinct([{**first, **kept, **given}, {**first, **kept}, first, unknown]):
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


def _distinct(starts: Iterable[Arguments]) -> Iterator[Arguments]:
    seen = set()
    for each in starts:
        if (key := repr(each)) not in seen:
            seen.add(key)
            yield each
