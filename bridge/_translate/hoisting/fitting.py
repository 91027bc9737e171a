"""Finding the expression that explains a width in every trace."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge._translate.hoisting.facts import Step
from bridge._translate.hoisting.flow import is_dynamic, is_measure, mode_fields
from bridge._translate.hoisting.program import Need, Scope, Unit, fields_of
from bridge._translate.hoisting.syntax import (
    negated,
    operation,
    parameters,
    reads,
    stored,
    unused_name,
)
from bridge._translate.hoisting.tracing import Frozen
from bridge._translate.records import is_configuration
from bridge._translate.source import MISSING

Samples = Sequence[tuple[Step, Any]]
SOUNDS_LIKE_A_WIDTH = re.compile(r"feat|dim|chan|width|hidden|filter|embd|embed|model|planes|units")
_SOUNDS_LIKE_THE_INPUT = re.compile(r"(?:^|\.|_)(?:in|input)_|_in$")
_OPERATORS = {"+": operator.add, "*": operator.mul, "//": operator.floordiv, "-": operator.sub}
_MOST_TERMS = 40
_UNSTRIDED = (1, (1,), (1, 1), (1, 1, 1))


class Term(NamedTuple):
    """A candidate. Its text is asked for only if it is chosen, since that may add an argument."""

    text: Callable[[], str]
    value: Callable[[Step], Any]


def expression(text: str) -> Term:
    """Old code that means the same in `__init__`."""
    # At the first item, `sizes[i - 1]` is the last one, and could match only by chance.
    guarded = re.sub(r"\[(\w+) - 1\]$", r"[\1 - 1 if \1 else None]", text)
    return Term(lambda: text, lambda step: step.value(guarded))


def constant(value: Any) -> Term:
    return Term(lambda: repr(value), lambda step: value)


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def equal(a: Any, b: Any) -> bool:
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
    def value(step: Step) -> Any:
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
        values = tuple(term.value(step) for step, _ in few)
        if all(is_integer(v) and 0 < v < 2**20 for v in values) and set(values) != {1}:
            rows.setdefault(values, term)
    known = [(term, np.array(values)) for values, term in list(rows.items())[:_MOST_TERMS]]

    def candidates() -> Iterator[Term]:
        pairs = [
            (joined(a, symbol, b), _OPERATORS[symbol](x, y))
            for symbol in _OPERATORS
            for (i, (a, x)), (j, (b, y)) in itertools.product(enumerate(known), repeat=2)
            if i < j or (i > j and symbol in ("//", "-"))
        ]
        yield from (term for term, values in pairs if (values == target).all())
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


def opposite(term: Term) -> Term:
    return Term(
        lambda: negated(term.text()),
        lambda step: not v if isinstance(v := term.value(step), bool) else MISSING,
    )


def known_names(scope: Scope, node: ast.AST, step: Step) -> dict[str, Any]:
    """What `__init__` can read at a step, by its text: local names and their parts."""
    around = set(scope.ancestors(node))
    stale = {
        name
        for loop in scope.nodes
        if isinstance(loop, ast.For) and loop not in around
        for name in stored(loop.target)
    } - {name for n in around if isinstance(n, ast.For) for name in stored(n.target)}
    measured = {
        name
        for statement in scope.nodes
        if isinstance(statement, ast.Assign) and scope.role in ("method", "layer")
        if any(map(is_measure, ast.walk(statement.value)))
        for name in stored(statement)
    }
    written = _attributes_in(scope.source.tree)
    found: dict[str, Any] = {}

    def add(text: str, value: Any, depth: int) -> None:
        found[text] = value
        if depth > 2:
            return
        if isinstance(value, Frozen):
            hidden = {"name", "parent", *mode_fields(scope.owner)}
            hidden |= scope.owner.moving if scope.owner else set()
            for name, item in vars(value).items():
                is_there = scope.role != "layer" or f"self.{name}" in ast.unparse(scope.node)
                if is_there and name not in hidden and (name in written or name[0] != "_"):
                    add(f"{text}.{name}", item, depth + 1)
        elif isinstance(value, Mapping):
            for key in (key for key in list(value)[:32] if isinstance(key, str)):
                add(f"{text}[{key!r}]", value[key], depth + 1)
        elif isinstance(value, list | tuple) and value and all(map(is_integer, value)):
            for index in [
                *indices,
                *(f"{i} - 1" for i in indices),
                *(f"{i} + 1" for i in indices),
                "-1",
                "0",
                "1",
                "-2",
            ]:
                found[f"{text}[{index}]"] = value[0]
            found[f"len({text})"] = found[f"sum({text})"] = len(value)
        elif _is_settings(value) and not scope.program.dialect.is_module(value):
            names = [n for n in dir(value) if n in written and not n.startswith("_")]
            others = [n for n in getattr(value, "__dict__", ()) if not n.startswith("_")]
            for name in dict.fromkeys(
                [*sorted(getattr(value, "attribute_map", ())), *names, *others]
            ):
                add(f"{text}.{name}", getattr(value, name, None), depth + 1)

    usable = {
        name: value
        for name, value in step.names.items()
        if name.isidentifier() and name not in stale | measured and name != "_"
        if not is_dynamic(scope, ast.Name(name))
        and (
            scope.role != "layer"
            or name == "self"
            or name in scope.locals
            or name in reads(scope.node)
        )
    }
    loops = [n for a in around for n in [a, *getattr(a, "generators", ())] if hasattr(n, "iter")]
    counters = {name for loop in loops for name in stored(vars(loop)["target"])}
    indices = [n for n, v in usable.items() if n in counters and is_integer(v)]
    for name, value in sorted(usable.items(), key=lambda item: item[0] == "self"):
        add(name, value, 0)
    return found | {f"{index} == 0": True for index in indices}


@functools.lru_cache(maxsize=16)
def _attributes_in(tree: ast.AST) -> set[str]:
    return {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}


def _is_settings(value: Any) -> bool:
    if isinstance(value, type):
        return False
    is_record = dataclasses.is_dataclass(value) or hasattr(value, "_asdict")
    return is_record or is_configuration(type(value)) or "Namespace" in type(value).__name__


class Vocabulary:
    """The author's own names at one place."""

    def __init__(self, scope: Scope, node: ast.AST, samples: Samples) -> None:
        self._scope, self._node, self._samples = scope, node, samples

    @functools.cached_property
    def _names(self) -> dict[str, Any]:
        if not self._samples:
            return {}
        names = known_names(self._scope, self._node, self._samples[0][0])
        code = self._scope.definition.text

        def rank(text: str) -> tuple[bool, ...]:
            last = text.rpartition(".")[2]
            return (
                not _SOUNDS_LIKE_THE_INPUT.search(last),
                "[" in text or "(" in text,
                not SOUNDS_LIKE_A_WIDTH.search(last),
                last not in code,
            )

        return {text: names[text] for text in sorted(names, key=rank)}

    def everything(self) -> list[Term]:
        return [expression(text) for text in self._names]

    def integers(self) -> list[Term]:
        return [expression(text) for text, value in self._names.items() if is_integer(value)]

    def convincing(self, samples: Samples) -> list[Term]:
        """A name that equals a width which never changed may do so by chance."""
        if varies(samples):
            return self.everything()
        return [expression(text) for text in self._names if _SOUNDS_LIKE_THE_INPUT.search(text)]

    def plausible(self) -> list[Term]:
        return [expression(text) for text in self._names if SOUNDS_LIKE_A_WIDTH.search(text)]

    def conditions(self) -> list[Term]:
        return [expression(text) for text, value in self._names.items() if isinstance(value, bool)]


def change_of_shape(samples: Samples, widths: list[Term], words: Vocabulary) -> Term | None:
    """Two widths differ, or there is a stride."""

    def test(a: Term, b: Term, stride: Term | None) -> Term:
        def text() -> str:
            either = f" or np.any(np.not_equal({stride.text()}, 1))" if stride else ""
            return f"{a.text()} != {b.text()}{either}"

        def value(step: Step) -> bool:
            is_strided = stride is not None and stride.value(step) not in _UNSTRIDED
            return bool(a.value(step) != b.value(step) or is_strided)

        return Term(text, value)

    strides = [t for t in words.everything() if re.fullmatch(r"[\w.]*strides?", t.text())]
    pairs = itertools.product(widths, [*widths, *words.integers()], [*strides[:1], None])
    return matching(samples, itertools.starmap(test, pairs))


def needed(
    unit: Unit, key: Hashable, name: str, values: Mapping[Hashable, Any], is_input: bool = False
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
        unit.needs[key] = Need(name, key if is_input else None, {})  # type: ignore[arg-type]
    need = unit.needs[key]
    need.values.update({k: v for k, v in values.items() if need.values.get(k) is None})
    if any(isinstance(value, tuple) for value in need.values.values()):
        need.annotation = "tuple[int, ...]"
    elif need.values and all(isinstance(value, bool) for value in need.values.values()):
        need.annotation = "bool"
    elif not all(value is None or is_integer(value) for value in need.values.values()):
        need.annotation = "Any"
    return need
