"""How the model was made: a recipe that can make it again, in PyTorch and in the new code."""

from __future__ import annotations

import ast
import copy
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from bridge._translate import records
from bridge._translate.draft import Problem, Untranslatable
from bridge._translate.pytorch import plumbing
from bridge._translate.pytorch.arguments import arguments_of
from bridge._translate.pytorch.fingerprint import attributes
from bridge._translate.pytorch.guesses import is_own, parameters_of
from bridge._translate.pytorch.slots import as_call
from bridge._translate.source import definition_of


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A class and its arguments, among which each module is a recipe in its turn."""

    cls: type
    arguments: dict[str, Any]

    def make(self, made: dict[int, Any] | None = None) -> Any:
        """`made` is filled with each recipe's module, by the recipe's identity."""
        made = {} if made is None else made

        def argument(value: Any) -> Any:
            if isinstance(value, Recipe):
                return value.make(made)
            is_changeable = dataclasses.is_dataclass(value) or records.is_configuration(type(value))
            return copy.deepcopy(value) if is_changeable else value

        args, kwargs = as_call(self.cls, mapped(self.arguments, argument))
        return made.setdefault(id(self), self.cls(*args, **kwargs))

    def walk(self) -> Iterator[Any]:
        yield self.cls
        found: list[Any] = []
        mapped(self.arguments, found.append)
        for each in found:
            yield from each.walk() if isinstance(each, Recipe) else [each]


def mapped(value: Any, function: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(mapped(each, function) for each in value)
    if type(value) is dict:
        return {key: mapped(each, function) for key, each in value.items()}
    return function(value)


def _refusal(cls: type, reason: str) -> Untranslatable:
    if not is_own(cls):
        return Untranslatable(Problem(inspect.getfile(cls), 0, cls.__name__, reason))
    definition = definition_of(cls)
    methods = [each for each in definition.node.body if getattr(each, "name", "") == "__init__"]  # type: ignore[attr-defined]
    node: ast.AST = (methods or [definition.node])[0]
    return Untranslatable(definition.source.problem(node, reason))


def _stock_arguments(module: torch.nn.Module) -> dict[str, Any] | None:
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


def recipe_of(module: torch.nn.Module, sizes: Sequence[int], notes: list[str]) -> Recipe:
    cls = type(module)
    arguments = None if is_own(cls) else _stock_arguments(module)
    if arguments is None:
        remedy = "Keep each argument as an attribute of the same name"
        if (found := arguments_of(module, sizes)) is None:
            raise _refusal(cls, f"the arguments that made this model cannot be found. {remedy}")
        for place, wanted, got in found.unexplained:
            path = ".".join(place)
            if (
                place[-1] in ("<class>", "<rank>", "<length>", "<same as>")
                or place[-1].startswith("<axis")
            ) and _is_structure(module, place):
                raise _refusal(
                    cls,
                    f"no arguments were found that make this model: at {path} it has "
                    f"{_said(wanted)}, "
                    f"and the closest has {_said(got)}. {remedy}, and make any later change "
                    "to its layers in a constructor",
                )
            notes.append(f"build() may not give {path} the model's value, {_said(wanted)}.")
        arguments = mapped(found.arguments, plumbing.with_plain_kernel)
    return Recipe(
        cls,
        mapped(
            arguments, lambda v: recipe_of(v, sizes, notes) if isinstance(v, torch.nn.Module) else v
        ),
    )


def _is_structure(module: Any, place: tuple[str, ...]) -> bool:
    """Whether a place is in a layer or a weight, rather than in a plain attribute."""
    for name in place[:-1]:
        if not isinstance(module, torch.nn.Module) or name in attributes(module):
            return False
        module = getattr(module, name, None)
    return True


def _said(value: object) -> str:
    if isinstance(value, bytes):
        return "which was computed"
    return "nothing" if value is None else getattr(value, "__name__", None) or repr(value)
