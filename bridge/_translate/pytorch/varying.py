"""Other configurations of a model: some to reach more of its code, and one to test the result."""

from __future__ import annotations

import ast
import copy
import dataclasses
from collections.abc import Iterator

from bridge._translate import records
from bridge._translate.pytorch.program import Program
from bridge._translate.pytorch.recipes.building import Recipe
from bridge._translate.pytorch.recipes.guesses import is_own, parameters_of
from bridge._translate.pytorch.recording import Facts

Setting = tuple[str, ...]  # An argument, or a field of one.


def _fields(value: object) -> dict[str, object]:
    is_record = dataclasses.is_dataclass(value) or records.is_configuration(type(value))
    if (
        isinstance(value, type | Recipe)
        or not (is_record or hasattr(value, "__dict__"))
        or callable(value)
    ):
        return {}
    return {name: each for name, each in vars(value).items() if not name.startswith("_")}


def settings(recipe: Recipe, read: set[str]) -> Iterator[tuple[Setting, object]]:
    """Of a configuration object, only the fields whose names are in `read`."""
    defaults = {
        n: p.default for n, p in parameters_of(recipe.cls).items() if p.default is not p.empty
    }
    for name, value in ({**defaults, **recipe.arguments} if is_own(recipe.cls) else {}).items():
        yield (name,), value
        aliases = (
            records.aliases(value, records.fields_read(value, read)).values()
            if records.is_configuration(type(value))
            else ()
        )
        yield from (
            ((name, f), each) for f, each in _fields(value).items() if f in read or f in aliases
        )


def changed(recipe: Recipe, setting: Setting, value: object) -> Recipe:
    name, *field = setting
    if field:
        holder = copy.copy(recipe.arguments.get(name, parameters_of(recipe.cls)[name].default))
        object.__setattr__(holder, field[0], value)
        value = holder
    return Recipe(recipe.cls, {**recipe.arguments, name: value}, recipe.changes)


def others(recipe: Recipe, program: Program, facts: Facts) -> Iterator[Recipe]:
    """With a flag flipped, or another class or word. `facts` are those of the first run."""
    for setting, value in settings(recipe, program.used):
        # Such a flag would have the constructor fetch weights.
        if isinstance(value, bool) and not any(w in setting[-1] for w in ("pretrain", "download")):
            yield changed(recipe, setting, not value)
        elif isinstance(value, type) and is_own(value):
            for other in [each.value for each in program.definitions.values()]:
                if (
                    isinstance(other, type)
                    and other is not value
                    and other is not recipe.cls
                    and list(parameters_of(other))[:2] == list(parameters_of(value))[:2]
                ):
                    yield changed(recipe, setting, other)
        elif isinstance(value, str):
            yield from (changed(recipe, setting, word) for word in _words(value, facts))


def _words(value: str, facts: Facts) -> list[str]:
    """The words that the code compared this one with."""
    tests = [node for node in facts.values if isinstance(node, ast.Compare)]
    tests = [each for each in tests if (str, value) in facts.values.get(each.left, {})]
    words = [getattr(node, "value", 0) for each in tests for node in ast.walk(each.comparators[0])]
    return sorted({word for word in words if isinstance(word, str)} - {value})


def resized(recipe: Recipe, read: set[str]) -> Iterator[tuple[Setting, object]]:
    """Another value for each size. A large one is halved, so that the test stays quick."""

    def other(size: int) -> int:
        return size // 2 if size > 128 and size % 2 == 0 else size + 1 if size < 4 else size * 2

    for setting, value in settings(recipe, read):
        if type(value) is int and value > 0:
            yield setting, other(value)
        elif (
            (type(value) is list or type(value) is tuple)
            and value
            and all(type(each) is int for each in value)
        ):
            yield setting, type(value)([*value[:-1], other(value[-1])])
