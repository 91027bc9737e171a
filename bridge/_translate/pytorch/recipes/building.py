"""How the model was made: a recipe that can make it again, in PyTorch and in the new code."""

from __future__ import annotations

import ast
import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from bridge._translate import records
from bridge._translate.draft import Problem, Untranslatable
from bridge._translate.pytorch import plumbing
from bridge._translate.pytorch.recipes.arguments import arguments_of, is_default
from bridge._translate.pytorch.recipes.changes import Change, change_at, changes_of
from bridge._translate.pytorch.recipes.fingerprint import (
    Place,
    attributes,
    cheaply,
    differences,
    fingerprint,
)
from bridge._translate.pytorch.recipes.guesses import file_of, is_own, parameters_of
from bridge._translate.pytorch.recipes.slots import Arguments, Call, as_call
from bridge._translate.pytorch.recipes.trials import Budget
from bridge._translate.source import definition_of

_Value = TypeVar("_Value")
_REMEDY = "Keep each argument as an attribute of the same name"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A class and its arguments, among which each module is a recipe in its turn.

    Attributes:
        changes: What is set on the module once it is made.
    """

    cls: type
    arguments: Arguments
    changes: Mapping[Place, Change] = dataclasses.field(default_factory=dict)

    def make(self, made: dict[int, torch.nn.Module] | None = None) -> Any:
        """`made` is filled with each recipe's module, by the recipe's identity."""
        made = {} if made is None else made

        def argument(value: object) -> object:
            if isinstance(value, Recipe):
                return value.make(made)
            is_changeable = dataclasses.is_dataclass(value) or records.is_configuration(type(value))
            return copy.deepcopy(value) if is_changeable else value

        args, kwargs = as_call(self.cls, mapped(self.arguments, argument))
        module = self.cls(*args, **kwargs)
        for (*path, name), change in self.changes.items():
            setattr(module.get_submodule(".".join(path)), name, argument(change.value))
        return made.setdefault(id(self), module) if isinstance(module, torch.nn.Module) else module

    def walk(self) -> Iterator[object]:
        yield self.cls
        found: list[object] = []
        mapped([self.arguments, *(each.value for each in self.changes.values())], found.append)
        for each in found:
            yield from each.walk() if isinstance(each, Recipe) else [each]


def mapped(value: Any, function: Callable[[object], object]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(mapped(each, function) for each in value)
    if type(value) is dict:
        return {key: mapped(each, function) for key, each in value.items()}
    return function(value)


def refusal(cls: type, reason: str) -> Untranslatable:
    if not is_own(cls):
        return Untranslatable(Problem(inspect.getfile(cls), 0, cls.__name__, reason))
    definition = definition_of(cls)
    methods = [
        n for n in ast.iter_child_nodes(definition.node) if getattr(n, "name", "") == "__init__"
    ]
    node: ast.AST = (methods or [definition.node])[0]
    return Untranslatable(definition.source.problem(node, reason))


def _stock_arguments(module: torch.nn.Module) -> Arguments | None:
    if isinstance(module, torch.nn.Sequential):
        return {"args": tuple(module)}
    if isinstance(module, torch.nn.ModuleList):
        return {"modules": list(module)}
    if type(module).__module__.startswith("einops"):
        names = {"pattern", "reduction"}.intersection(vars(module))
        return {
            **{name: vars(module)[name] for name in sorted(names)},
            **vars(module)["axes_lengths"],
        }
    if isinstance(module, torch.nn.ModuleDict):
        return {"modules": dict(module.items())}
    if list(module.children()):
        return None
    held, found = attributes(module), {}
    for name, parameter in parameters_of(type(module)).items():
        value = held.get(name, parameter.default)
        if name == "bias" and name not in held:
            value = module.bias is not None or held.get("elementwise_affine") is False
        if value is parameter.empty:
            if parameter.kind is not parameter.VAR_POSITIONAL:
                return None
        elif value != parameter.default and (
            not isinstance(value, tuple) or set(value) != {parameter.default}
        ):
            found[name] = value
    return found


class _Recipes:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.budget = sizes, Budget()

    def of(self, value: object) -> object:
        if not isinstance(value, Call):
            return self.module(value) if isinstance(value, torch.nn.Module) else value
        parameters = parameters_of(value.cls)
        given = {n: v for n, v in value.items() if not is_default(v, parameters.get(n))}
        recipe = Recipe(value.cls, mapped(given, self.of))
        # A dataclass is made, so that its fields can be varied, if they are its arguments.
        is_plain = dataclasses.is_dataclass(value.cls) and not file_of(value.cls).endswith(".py")
        return recipe.make() if is_plain else recipe

    def module(self, module: torch.nn.Module) -> Recipe:
        cls = type(module)
        if not is_own(cls) and (arguments := _stock_arguments(module)) is not None:
            return Recipe(cls, mapped(arguments, self.of))
        if (found := arguments_of(module, self.sizes, self.budget)) is None:
            raise refusal(cls, f"the arguments that made this model cannot be found. {_REMEDY}")
        for name, parameter in parameters_of(cls).items():
            if parameter.kind is parameter.VAR_POSITIONAL and name in found:
                found[name] = tuple(found[name])  # It may have been kept in a `ModuleList`.
        recipe = Recipe(cls, mapped(found, self.of))
        with cheaply(module):
            made = recipe.make()
        changes = changes_of(module, made, differences(fingerprint(module), fingerprint(made)))
        changes = {p: c._replace(value=self.of(c.value)) for p, c in changes.items()}
        for part in dict.fromkeys(place[:i] for place in changes for i in range(1, len(place))):
            inside = [place for place in changes if place[: len(part)] == part]
            if len(inside) > 2 and (whole := self._whole(change_at(module, made, part))):
                changes = {p: c for p, c in changes.items() if p not in inside} | {part: whole}
        return Recipe(cls, recipe.arguments, changes)

    def _whole(self, change: Change) -> Change | None:
        """One call in place of many changes, if the part's own arguments can be found."""
        if self.budget.left > 0 and is_own(change.value):
            with contextlib.suppress(Untranslatable):
                recipe = self.of(change.value)
                if isinstance(recipe, Recipe) and not recipe.changes:
                    return change._replace(value=recipe)
        return None


def recipe_of(module: torch.nn.Module, sizes: Sequence[int], notes: list[str]) -> Recipe:
    recipe = _Recipes(sizes).module(module)
    with cheaply(module):
        wanted, got = fingerprint(module), fingerprint(recipe.make())
    for place in differences(wanted, got):
        path, ours, theirs = ".".join(place), _said(got.get(place)), _said(wanted.get(place))
        if place[-1] != "<values>" and _is_structure(module, place):
            raise refusal(
                recipe.cls,
                f"no arguments were found that make this model: at {path} it has {theirs}, and the "
                f"closest has {ours}. {_REMEDY}, and tie or resize its weights in a constructor",
            )
        notes.append(f"build() may not give {path} the model's value, {theirs}.")
    if recipe.changes:
        paths = ", ".join(map(".".join, recipe.changes))
        notes.append(
            f"No arguments were found that give these, so build() sets them afterwards: {paths}. "
            "A layer among them starts from its own initial weights."
        )
    return recipe


def with_plain_kernel(value: _Value) -> _Value:
    """The recipe whose code is translated. The model itself may use a fused kernel."""
    if not isinstance(value, Recipe):
        return plumbing.with_plain_kernel(value)
    changes = {p: c._replace(value=with_plain_kernel(c.value)) for p, c in value.changes.items()}
    arguments = mapped(value.arguments, with_plain_kernel)
    return dataclasses.replace(value, arguments=arguments, changes=changes)


def _is_structure(module: object, place: tuple[str, ...]) -> bool:
    """Whether a place is in a layer or a weight, rather than in a plain attribute."""
    for name in place[:-1]:
        if not isinstance(module, torch.nn.Module) or name in attributes(module):
            return False
        module = getattr(module, name, None)
    return place[-1].startswith("<")


def _said(value: object) -> str:
    if isinstance(value, bytes):
        return "which was computed"
    return "nothing" if value is None else getattr(value, "__name__", None) or repr(value)
