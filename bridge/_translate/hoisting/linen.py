"""Linen: what its modules are, how to watch them, and how to run one with other settings."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.linen import partitioning

from bridge._core.inside import arrays_of, structure_of
from bridge._core.model import Model
from bridge._core.modes import flags_for
from bridge._core.view import view
from bridge._translate.building import with_real_params
from bridge._translate.draft import Example
from bridge._translate.hoisting.dialect import Dialect, Given, PathOf, Stock
from bridge._translate.hoisting.facts import Activation, Facts
from bridge._translate.hoisting.linen_layers import STOCKS, renamed
from bridge._translate.hoisting.linen_rules import LinenRules
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Scope, Unit
from bridge._translate.hoisting.subject import Setting, Subject, on_shapes
from bridge._translate.hoisting.syntax import Function, last_name, positional_names
from bridge._translate.hoisting.writer import Writer
from bridge._translate.libraries import is_library
from bridge._translate.values import Unspellable, is_same

_FUNCTIONS: dict[Any, str] = {
    nn.scan: "scan",
    nn.vmap: "vmap",
    nn.remat: "remat",
    partitioning.remat: "remat",
    nn.jit: "jit",
}
_CONTEXT = (
    "has_variable has_rng is_initializing is_mutable_collection get_variable put_variable "
    "sow perturb variables"
)
_METHODS = {"param": "param", "variable": "state", "make_rng": "key"} | dict.fromkeys(
    _CONTEXT.split(), "context"
)


class Linen(Dialect):
    base, constructor = nn.Module, "setup"

    def __init__(self, top: type) -> None:
        self.top = top  # Any other class without a path is a layer that is run by its own `apply`.

    def written_class(self, cls: type) -> type:
        while cls.__module__ in ("flax.linen.transforms", "abc") and issubclass(
            cls.__base__ or object, nn.Module
        ):
            cls = cls.__bases__[0]
        return cls

    def stock(self, cls: type) -> Stock | None:
        return STOCKS.get(cls)

    def is_library(self, module: str) -> bool:
        return is_library(module) or module.partition(".")[0] in ("flax", "bridge")

    def is_foreign(self, value: Any) -> bool:
        name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        return isinstance(name, str) and name.startswith("flax.") and not is_library(name)

    @contextlib.contextmanager
    def observing(self, interceptor: Callable[..., Any]) -> Iterator[PathOf]:
        # A module that is handed to another is cloned, and only the clone gets a place.
        clones: dict[int, tuple[Any, list[Any]]] = {}
        clone = nn.Module.clone

        def recording(module: Any, *args: Any, **kwargs: Any) -> Any:
            new = clone(module, *args, **kwargs)
            clones.setdefault(id(module), (module, []))[1].append(new)
            return new

        def path_of(module: Any) -> Hashable:
            if module.scope is not None:
                return module.path if module.path or isinstance(module, self.top) else None
            paths = (path_of(new) for new in clones.get(id(module), (None, ()))[1])
            return next((path for path in paths if path), None)

        nn.Module.clone = recording  # type: ignore[assignment]
        try:
            with nn.intercept_methods(interceptor):
                yield path_of
        finally:
            nn.Module.clone = clone  # type: ignore[method-assign]

    def makes_anew(self, method: Function, activation: Activation | None) -> bool:
        marks = [last_name(d) for d in getattr(method, "decorator_list", ())]
        is_entry = getattr(method, "name", "") in ("setup", "__call__")
        return not (is_entry or "compact" in marks or "compact_name_scope" in marks)

    def kind_of(self, function: Any, method: str | None) -> str | None:
        if method is not None:
            return _METHODS.get(method)
        return _FUNCTIONS.get(function) if inspect.isfunction(function) else None

    def preset(self, stock: Stock, keywords: dict[str, str]) -> dict[str, str]:
        return renamed(stock, keywords)


class LinenSubject(Subject):
    rules = LinenRules()

    def __init__(self, old: Model) -> None:
        self.module = structure_of(old).native(arrays_of(old))[0]
        self.dialect = Linen(type(self.module))
        self.dialect.top = self.dialect.written_class(type(self.module))
        super().__init__(old)
        self.method = structure_of(old).options.method or "__call__"

    def settings(self, facts: Facts) -> dict[Hashable, Any]:
        return {"model": self.module}

    def entry(self) -> Any:
        return type(self.module)

    def _init(self, setting: Setting, example: Example, mode: str, key: Any) -> Any:
        module = setting.values.get("model", self.module)
        signature = inspect.signature(getattr(type(module), self.method))
        flags = self.flags(signature, example, mode, skip=1)
        fields = [f.name for f in dataclasses.fields(module)]
        fields = [
            n for n in fields if n not in signature.parameters or getattr(module, n) is not None
        ]
        module = module.clone(**flags_for(mode, fields))
        args, kwargs = (
            list(example.args),
            {**{n: v for n, v in flags.items() if n not in fields}, **example.kwargs},
        )
        for name in positional_names(getattr(type(module), self.method))[len(args) :]:
            if name not in kwargs:  # A transformed method takes no keywords.
                break
            args.append(kwargs.pop(name))

        def run(bound: Any) -> Any:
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

    def run(self, setting: Setting, example: Example, mode: str) -> Any:
        return on_shapes(lambda e, key: self._init(setting, e, mode, key), example)

    def initialised(self, setting: Setting, example: Example, key: Any) -> Model:
        def viewed(variables: Any) -> Model:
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

    def construction(self, writer: Writer, setting: Setting, values: Any, facts: Facts) -> str:
        """The call that makes the model. `values` gives a need's value for the layer at a path."""

        def spelt(value: Any, path: tuple[str, ...]) -> str:
            if isinstance(value, nn.Module):
                return module_text(value, path)
            if not self.dialect.holds_modules(value):
                return writer.package.spell(value)
            *outer, name = path
            if isinstance(value, Mapping):
                items = {key: spelt(v, (*outer, f"{name}_{key}")) for key, v in value.items()}
                return f"{{{', '.join(f'{key!r}: {text}' for key, text in items.items())}}}"
            return f"[{', '.join(spelt(v, (*outer, f'{name}_{i}')) for i, v in enumerate(value))}]"

        def module_text(module: Any, path: tuple[str, ...]) -> str:
            cls, args = type(module), {}
            if self.dialect.written_class(cls) is not cls:
                raise Unspellable("a transformed module has to be made inside another module")
            if self.dialect.is_foreign(cls) and not self.dialect.stock(cls):
                raise Unspellable(f"NNX has no counterpart of {cls.__name__}")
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
                use = next((u for u in facts.uses.get(key, ()) if u.input is not None), None)
                widths = {n: repr(v) for n, v in stock.widths(use).items()} if use else {}
                return stock.make(
                    Given(args, lambda n: writer.context.helper(n, None), widths=widths)
                )
            unit = writer.program.class_unit(cls)
            writer.classes.prepare(unit)
            return call_text(writer.package.spell(cls), [], args | values(unit, key), "rngs=rngs")

        return spelt(setting.values.get("model", self.module), ())
