"""Finding the expression that explains a width in every trace."""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np

from bridge._translate.hoisting.facts import Step
from bridge._translate.hoisting.program import Need, Unit
from bridge._translate.hoisting.syntax import (
    negated,
    operation,
    parameters,
    unused_name,
)
from bridge._translate.hoisting.units import fields_of
from bridge._translate.source import MISSING

Samples = Sequence[tuple[Step, object]]
_OPERATORS = {"+": operator.add, "*": operator.mul, "//": operator.floordiv, "-": operator.sub}
_MOST_TERMS = 40


class Term(NamedTuple):
    """A candidate. Its text is asked for only if it is chosen, since that may add an argument."""

    text: Callable[[], str]
    value: Callable[[Step], object]


def expression(text: str) -> Term:
    """Old code that means the same in `__init__`."""
    # At the first item, `sizes[i - 1]` is the last one, and could match only by chance.
    guarded = re.sub(r"\[(\w+) - 1\]$", r"[\1 - 1 if \1 else None]", text)
    return Term(lambda: text, lambda step: step.value(guarded))


def constant(value: object) -> Term:
    return Term(lambda: repr(value), lambda step: value)


def of_need(need: Need) -> Term:
    return Term(lambda: need.name, lambda step: need.values.get(step.activation.key, MISSING))


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def equal(a: object, b: object) -> bool:
    if is_integer(b):
        return is_integer(a) and a == b
    if isinstance(b, tuple | list):
        return isinstance(a, tuple | list) and len(a) == len(b) and all(map(equal, a, b))
    return a is b or (type(a) is type(b) and isinstance(b, str | float | np.dtype) and a == b)


def varies(samples: Samples) -> bool:
    return any(not equal(value, samples[0][1]) for _, value in samples)


def matching(samples: Samples, terms: Iterable[Term]) -> Term | None:
    return next((t for t in terms if all(equal(t.value(s), v) for s, v in samples)), None)


def joined(left: Term, symbol: str, right: Term) -> Term:
    def value(step: Step) -> object:
        a, b = left.value(step), right.value(step)
        is_defined = is_integer(a) and is_integer(b) and (b or symbol != "//")
        return _OPERATORS[symbol](a, b) if is_defined else MISSING

    return Term(lambda: operation(left.text(), symbol, right.text()), value)


def total(terms: Sequence[Term]) -> Term:
    return functools.reduce(lambda a, b: joined(a, "+", b), terms)


def combined(samples: Samples, terms: Iterable[Term]) -> Term | None:
    """A sum, product or quotient of two or three terms, or a whole multiple of one."""
    if not all(is_integer(value) and value for _, value in samples):
        return None
    by_value = {value: (step, value) for step, value in samples}
    few = [*list(by_value.values())[:12], *samples[:: max(1, len(samples) // 24)]]
    target = np.array([value for _, value in few])
    rows: dict[tuple[int, ...], Term] = {}
    for term in terms:
        values = tuple(v if is_integer(v := term.value(step)) else 0 for step, _ in few)
        if all(0 < v < 2**20 for v in values) and set(values) != {1}:
            rows.setdefault(values, term)
    known = [(term, np.array(values)) for values, term in list(rows.items())[:_MOST_TERMS]]

    def candidates() -> Iterator[Term]:
        found = [
            (joined(a, symbol, b), _OPERATORS[symbol](x, y), np.ptp(x) or np.ptp(y))
            for symbol in _OPERATORS
            for (i, (a, x)), (j, (b, y)) in itertools.product(enumerate(known), repeat=2)
            if i < j or (i > j and symbol in ("//", "-"))
            if (x >= y).all() or symbol in ("+", "*")  # A quotient of zero would fit by chance.
        ]
        yield from (term for term, values, _ in found if (values == target).all())
        # A part that stays the same while its operands change is a number in disguise.
        pairs = [(term, values) for term, values, moves in found if np.ptp(values) or not moves]
        for term, values in [*known, *pairs]:
            if values.all() and (values * (k := target[0] // values[0]) == target).all() and k > 1:
                yield joined(constant(int(k)), "*", term)
        for term, values in known:
            if (k := values[0] // target[0]) > 1 and (values // k == target).all():
                yield joined(term, "//", constant(int(k)))
            if (values + (k := target[0] - values[0]) == target).all() and 0 < k <= 4:
                yield joined(term, "+", constant(int(k)))
        for symbol in ("*", "+"):
            for c, z in known:
                for term, values in pairs if len(by_value) > 2 else ():
                    if (_OPERATORS[symbol](values, z) == target).all():
                        yield joined(term, symbol, c)

    return matching(samples, candidates())


def piecewise(
    samples: Samples, conditions: Iterable[Term], explain: Callable[[Samples], Term | None]
) -> Term | None:
    """`a if condition else b`."""
    seen = set()
    for condition in conditions:
        sides = tuple(condition.value(step) for step, _ in samples)
        if set(map(type, sides)) != {bool} or len(set(sides)) < 2 or sides in seen:
            continue
        seen.add(sides)
        yes, no = (
            [s for s, side in zip(samples, sides, strict=True) if side is b] for b in (True, False)
        )
        if (a := explain(yes)) is not None and (b := explain(no)) is not None:
            return _choice(a, condition, b)
    return None


def _choice(a: Term, condition: Term, b: Term) -> Term:
    return Term(
        lambda: f"{a.text()} if {condition.text()} else {b.text()}",
        lambda step: (a if condition.value(step) else b).value(step),
    )


def truth(term: Term) -> Term:
    """A setting as `if` reads it."""
    return Term(
        term.text,
        lambda step: bool(v) if isinstance(v := term.value(step), int | None) else MISSING,
    )


def opposite(term: Term) -> Term:
    return Term(
        lambda: negated(term.text()),
        lambda step: not v if isinstance(v := term.value(step), bool) else MISSING,
    )


def needed(
    unit: Unit, key: Hashable, name: str, values: Mapping[Hashable, object], is_input: bool = False
) -> Need:
    """The constructor's argument for `key`, which is added if it is new."""
    if key not in unit.needs:
        taken = {need.name for need in unit.needs.values()} | fields_of(unit).keys()
        for scope in unit.scopes:
            if scope.name == "__init__" or unit.cls is None:
                taken |= {arg.arg for arg in parameters(scope.node)}
            if scope.role in ("constructor", "factory"):
                taken |= scope.locals
        name = unused_name("input_features" if name in taken & {"in_features"} else name, taken)
        unit.needs[key] = Need(name, key if is_input and isinstance(key, tuple) else None, {})
    need = unit.needs[key]
    need.values.update({k: v for k, v in values.items() if need.values.get(k) is None})
    if any(isinstance(value, tuple) for value in need.values.values()):
        need.annotation = "tuple[int, ...]"
    elif need.values and all(isinstance(value, bool) for value in need.values.values()):
        need.annotation = "bool"
    elif not all(value is None or is_integer(value) for value in need.values.values()):
        need.annotation = "Any"
    return need
