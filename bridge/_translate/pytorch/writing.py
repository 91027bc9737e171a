"""Writing the package, and its `build`."""

from __future__ import annotations

import ast
import functools

import torch

from bridge._translate.draft import Problem
from bridge._translate.edits import global_names
from bridge._translate.libraries import STANDARD_IMPORTS
from bridge._translate.package import File, Package
from bridge._translate.pytorch import operators, references
from bridge._translate.pytorch.code import Code, Refused, as_tuple, call
from bridge._translate.pytorch.context import Context
from bridge._translate.pytorch.printing import Printer
from bridge._translate.pytorch.recipes.building import Recipe
from bridge._translate.pytorch.recipes.slots import as_call
from bridge._translate.pytorch.rules import PLACEMENT, apply, rule_for
from bridge._translate.pytorch.sites import CallSite, as_function
from bridge._translate.pytorch.stock import is_stock
from bridge._translate.pytorch.tables.layers import CLASSES, FUNCTIONS, KEPT
from bridge._translate.source import Definition
from bridge._translate.values import Unspellable


class Writing:
    def __init__(self, context: Context, recipe: Recipe) -> None:
        self.context, self.recipe = context, recipe
        self.package = Package(self._rewrite, is_stock)
        self.package.special = self._special
        definitions = context.program.definitions.values()
        self._lines: list[str] = []  # Those of `build` before its last.
        self._is_one_file = len({each.source for each in definitions}) == 1

    def files(self) -> dict[str, str]:
        context, size = self.context, -1
        while not context.written and size != (
            size := context.needs.size() + len(context.left_out)
        ):
            for definition in list(context.program.definitions.values()):
                Printer(context, definition).text()
        return self.package.finish(self._build)

    def _rewrite(self, definition: Definition) -> str:
        context = self.context
        context.program.index(definition)
        if definition.node not in context.written:
            context.problems, context.helpers = [], {}
            text = Printer(context, definition).text()
            context.written[definition.node] = text, context.problems, context.helpers
        text, problems, helpers = context.written[definition.node]
        context.helpers = dict(helpers)
        self.package.problems += problems
        self._provide(text, None if isinstance(definition.node, ast.Lambda) else definition)
        return text

    def _provide(self, text: str, user: Definition | None) -> None:
        """Write the helpers that `text` needs: beside it, if the model is all in one file."""
        self.package.note_reads(*self.context.helpers.values())
        helpers, names = self.context.helpers, global_names(text)
        needed = set(names).intersection(helpers)
        for name in reversed(helpers):
            needed |= (
                set(global_names(helpers[name])).intersection(helpers) if name in needed else set()
            )
        for name in (each for each in helpers if each in needed):
            if user is None or not self._is_one_file:
                # `__init__.py` would export a helper that only another helper uses.
                other = (
                    None
                    if name in names
                    else next(iter(self.context.program.definitions.values()), None)
                )
                self.package.helper(name, helpers[name], user or other)
                continue
            file: File = self.package.add(user)
            file.statements.setdefault(name, (len(file.statements) / 1000 - 1, helpers[name]))
            file.imports |= {
                n: STANDARD_IMPORTS[n] for n in global_names(helpers[name]) if n in STANDARD_IMPORTS
            }

    def _build(self) -> str:
        self.context.helpers, self._lines = {}, []
        try:
            made = self._spell(self.recipe)
        except (Unspellable, Refused) as error:
            self.package.problems.append(
                Problem(self.recipe.cls.__module__, 0, self.recipe.cls.__name__, str(error))
            )
            made = "None"
        kind = "nnx.Module" if is_stock(self.recipe.cls) else self.recipe.cls.__name__
        lines = [f"def build(rngs: nnx.Rngs) -> {kind}:", *self._lines, f"return {made}\n"]
        text = "\n    ".join(lines)
        self._provide(text, None)
        return text

    def _stock(self, recipe: Recipe, args: list[str], kwargs: dict[str, str]) -> str:
        name = f"nn.{recipe.cls.__name__}"
        if name in ("nn.Sequential", "nn.ModuleList", "nn.ModuleDict"):
            return call(CLASSES[name[3:]], *args, *kwargs.values())
        if name in KEPT:
            return call(self.context.helper(name[3:]), *args, **kwargs, rngs="rngs")
        module = self.context.facts.made[id(recipe)]
        if name in ("nn.Rearrange", "nn.Reduce"):
            return operators.einops_layer(
                self.context.layouts, self.context.facts.sites[module], name[3:], kwargs
            )
        found = rule_for(name)
        lost = set(kwargs) - set(found.signature.parameters if found else ()) - PLACEMENT
        if found is None or lost:
            raise Refused(f"{call(name, *sorted(lost))} has no translation to NNX")
        site = CallSite(self.context, ast.Pass(), None)
        site.results = [self.context.facts.layer(module)]
        given = {key: Code(text) for key, text in kwargs.items()}
        text = as_function(apply(found, site, given), set())
        return operators.between_moves(self.context.layouts, self.context.facts.sites[module], text)

    def _changed(self, recipe: Recipe, made: str) -> str:
        name = "model" if recipe is self.recipe else f"part{len(self._lines)}"
        self._lines.append(f"{name} = {made}")
        for change in recipe.changes.values():
            text = self._spell(change.value)
            kind = change.value.cls if isinstance(change.value, Recipe) else object
            if _is_data(kind) != _is_data(change.replaced):  # An attribute keeps its first kind.
                text = f"nnx.{'data' if _is_data(kind) else 'static'}({text})"
            self._lines.append(f"{name}{change.target} = {text}")
        return name

    def _spell(self, value: object) -> str:
        if isinstance(value, Recipe):
            args, kwargs = as_call(value.cls, value.arguments)
            texts = [*map(self._spell, args)]
            named = {name: self._spell(each) for name, each in kwargs.items()}
            if is_stock(value.cls):
                return self._stock(value, texts, named)
            is_module, context = issubclass(value.cls, torch.nn.Module), self.context
            takes = context.has_constructor if is_module else context.takes_rngs
            rngs = "rngs" if takes(value.cls) else None
            made = call(self.package.spell(value.cls), *texts, **named, rngs=rngs)
            return self._changed(value, made) if value.changes else made
        if type(value) is dict:
            return (
                f"{{{', '.join(f'{self._spell(k)}: {self._spell(v)}' for k, v in value.items())}}}"
            )
        if isinstance(value, list | tuple) and type(value) in (list, tuple):
            items = list(map(self._spell, value))
            return as_tuple(items) if type(value) is tuple else f"[{', '.join(items)}]"
        if isinstance(value, functools.partial):
            named = {name: self._spell(each) for name, each in value.keywords.items()}
            return call("partial", *map(self._spell, (value.func, *value.args)), **named)
        return self.package.spell(value)

    def _special(self, value: object, user: Definition | None) -> str | None:
        if isinstance(value, type) and (text := references.named_tuple(value)):
            return self.package.helper(value.__name__, text, user)
        if not is_stock(value):
            return None
        try:
            text = references.spelled(self.context, value, ast.Pass())
        except Refused as error:
            raise Unspellable(
                f"{getattr(value, '__name__', type(value).__name__)}: {error}"
            ) from None
        self._provide(text, user)
        return text


def _is_data(cls: type) -> bool:
    """Whether this is a layer that stays one in NNX, rather than becoming a function."""
    is_function = is_stock(cls) and f"nn.{cls.__name__}" in FUNCTIONS
    return issubclass(cls, torch.nn.Module) and not is_function
