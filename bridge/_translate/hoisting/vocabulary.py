"""The author's own names and expressions, among which a width is sought."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping

from bridge._translate.edits import reads
from bridge._translate.hoisting.facts import Step
from bridge._translate.hoisting.fitting import (
    Samples,
    Term,
    expression,
    is_integer,
    matching,
    varies,
)
from bridge._translate.hoisting.flow import is_dynamic, is_measure, mode_fields
from bridge._translate.hoisting.program import Scope
from bridge._translate.hoisting.syntax import operation, stored
from bridge._translate.hoisting.tracing import Frozen
from bridge._translate.records import is_configuration

SOUNDS_LIKE_A_WIDTH = re.compile(r"feat|dim|chan|width|hidden|filter|embd|embed|model|planes|units")

_SOUNDS_LIKE_THE_INPUT = re.compile(r"(?:^|\.|_)(?:in|input)_|_in$")

_UNSTRIDED = (1, (1,), (1, 1), (1, 1, 1))


def known_names(scope: Scope, node: ast.AST, step: Step) -> dict[str, object]:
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
    found: dict[str, object] = {}

    def add(text: str, value: object, depth: int) -> None:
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


def _is_settings(value: object) -> bool:
    if isinstance(value, type):
        return False
    is_record = dataclasses.is_dataclass(value) or hasattr(value, "_asdict")
    return is_record or is_configuration(type(value)) or "Namespace" in type(value).__name__


class Vocabulary:
    """The author's own names at one place."""

    def __init__(self, scope: Scope, node: ast.AST, samples: Samples) -> None:
        self._scope, self._node, self._samples = scope, node, samples

    @functools.cached_property
    def _names(self) -> dict[str, object]:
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
            return operation(a.text(), "!=", b.text()) + either

        def value(step: Step) -> bool:
            is_strided = stride is not None and stride.value(step) not in _UNSTRIDED
            return bool(a.value(step) != b.value(step) or is_strided)

        return Term(text, value)

    strides = [t for t in words.everything() if re.fullmatch(r"[\w.]*strides?", t.text())]
    pairs = itertools.product(widths, [*widths, *words.integers()], [*strides[:1], None])
    return matching(samples, itertools.starmap(test, pairs))
