"""Running a Linen module again, with other settings."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax

from bridge._core.inside import arrays_of, structure_of
from bridge._core.model import Model
from bridge._core.modes import flags_for
from bridge._core.types import PyTree
from bridge._core.view import view
from bridge._translate.building import with_real_params
from bridge._translate.draft import Example
from bridge._translate.hoisting.dialect import Given, no_counterpart
from bridge._translate.hoisting.facts import Facts
from bridge._translate.hoisting.linen import Linen
from bridge._translate.hoisting.linen_rules import LinenRules
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Scope, Unit
from bridge._translate.hoisting.subject import Needs, Setting, Subject, on_shapes
from bridge._translate.hoisting.syntax import positional_names
from bridge._translate.hoisting.writer import Writer
from bridge._translate.values import Unspellable, is_same


class LinenSubject(Subject):
    rules = LinenRules()

    def __init__(self, old: Model, examples: Sequence[Example]) -> None:
        self.module = structure_of(old).native(arrays_of(old))[0]
        self.dialect = Linen(type(self.module))
        self.dialect.top = self.dialect.written_class(type(self.module))
        super().__init__(old)
        self.method = structure_of(old).options.method or "__call__"

    def settings(self, facts: Facts) -> dict[Hashable, object]:
        return {"model": self.module}

    def entry(self) -> type:
        return type(self.module)

    def _init(self, setting: Setting, example: Example, mode: str, key: jax.Array) -> PyTree:
        module = setting.values.get("model", self.module)
        assert isinstance(module, nn.Module)
        signature = inspect.signature(getattr(type(module), self.method))
        flags = self.flags(signature, example, mode, skip=1)
        fields = [f.name for f in dataclasses.fields(module)]
        fields = [
            n for n in fields if n not in signature.parameters or getattr(module, n) is not None
        ]
        modes: dict[str, Any] = flags_for(mode, fields)  # `clone` has other keywords too.
        module = module.clone(**modes)
        args, kwargs = (
            list(example.args),
            {**{n: v for n, v in flags.items() if n not in fields}, **example.kwargs},
        )
        for name in positional_names(getattr(type(module), self.method))[len(args) :]:
            if name not in kwargs:  # A transformed method takes no keywords.
                break
            args.append(kwargs.pop(name))

        def run(bound: nn.Module) -> PyTree:
            return getattr(bound, self.method)(*args, **kwargs)

        streams = dict(zip(self.streams, jax.random.split(key, len(self.streams)), strict=True))
        while True:
            try:
                return module.init(streams, method=run)
            except nn.module.errors.InvalidRngError as error:
                name = str(error).partition('PRNG for "')[2].partition('"')[0]
                if not name or name in streams:
                    raise
                streams[name] = key

    streams = ("params", "dropout")

    def run(self, setting: Setting, example: Example, mode: str) -> PyTree:
        return on_shapes(lambda e, key: self._init(setting, e, mode, key), example)

    def initialised(self, setting: Setting, example: Example, key: jax.Array | None) -> Model:
        def viewed(variables: PyTree) -> Model:
            kept = {n: tree for n, tree in variables.items() if n not in ("cache", "intermediates")}
            return view(setting.values.get("model", self.module), kept)

        if key is None:
            return viewed(self.run(setting, example, "train"))
        return with_real_params(lambda k: viewed(self._init(setting, example, "train", k)), key)

    def root(self, writer: Writer) -> tuple[Unit | None, list[Scope]]:
        cls = self.dialect.written_class(type(self.module))
        if self.dialect.stock(cls) or self.dialect.is_foreign(cls):
            return None, []
        unit = writer.program.class_unit(cls)
        return unit, [s for s in (unit.method("__call__"), unit.method(self.method)) if s]

    def construction(self, writer: Writer, setting: Setting, values: Needs, facts: Facts) -> str:
        """The call that makes the model. `values` gives a need's value for the layer at a path."""

        def spelt(value: object, path: tuple[str, ...]) -> str:
            if isinstance(value, nn.Module):
                return module_text(value, path)
            if not self.dialect.holds_modules(value):
                return writer.package.spell(value)
            *outer, name = path
            if isinstance(value, Mapping):
                items = {key: spelt(v, (*outer, f"{name}_{key}")) for key, v in value.items()}
                return f"{{{', '.join(f'{key!r}: {text}' for key, text in items.items())}}}"
            assert isinstance(value, list | tuple)
            return f"[{', '.join(spelt(v, (*outer, f'{name}_{i}')) for i, v in enumerate(value))}]"

        def module_text(module: nn.Module, path: tuple[str, ...]) -> str:
            cls, args = type(module), {}
            if self.dialect.written_class(cls) is not cls:
                raise Unspellable("a transformed module has to be made inside another module")
            if self.dialect.is_foreign(cls) and not self.dialect.stock(cls):
                raise Unspellable(no_counterpart(cls))
            for field in dataclasses.fields(module):
                value = getattr(module, field.name)
                if (
                    field.init
                    and field.name not in ("parent", "name")
                    and not is_same(value, field.default)
                ):
                    args[field.name] = spelt(value, (*path, field.name))
            key = setting.name, path
            if (stock := self.dialect.stock(cls)) is not None:
                use = next((u for u in facts.uses.get(key, ()) if u.has_input), None)
                widths = {n: repr(v) for n, v in stock.widths(use).items()} if use else {}
                return stock.make(
                    Given(args, lambda n: writer.context.helper(n, None), widths=widths)
                )
            unit = writer.program.class_unit(cls)
            writer.classes.prepare(unit)
            return call_text(writer.package.spell(cls), [], args | values(unit, key), "rngs=rngs")

        return spelt(setting.values.get("model", self.module), ())
