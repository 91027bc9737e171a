"""Haiku: what its modules are, how to watch them, and how to run a function with other settings."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from bridge._core.errors import BridgeTypeError
from bridge._core.inside import arrays_of, structure_of
from bridge._core.model import Model
from bridge._core.modes import flags_for
from bridge._core.view import view
from bridge._translate.building import with_real_params
from bridge._translate.draft import Example, Untranslatable
from bridge._translate.hoisting import flow
from bridge._translate.hoisting.dialect import Dialect, Given, PathOf, Stock
from bridge._translate.hoisting.facts import Activation, Facts, is_array
from bridge._translate.hoisting.haiku_adapters import Adapter
from bridge._translate.hoisting.haiku_layers import STOCKS
from bridge._translate.hoisting.haiku_rules import HaikuRules
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Scope, Unit
from bridge._translate.hoisting.sites import survey
from bridge._translate.hoisting.subject import Needs, Setting, Subject, on_shapes
from bridge._translate.hoisting.syntax import Function, defaults, last_name, parameters
from bridge._translate.hoisting.writer import Writer
from bridge._translate.libraries import is_library
from bridge._translate.source import closure_of, definition_of

# These parts of Haiku are ordinary models, and are translated as a user's code is.
_MODELS = (
    "nets",
    "attention",
    "recurrent",
    "reshape",
    "pool",
    "bias",
    "pad",
    "utils",
    "basic",
    "spectral_norm",
    "depthwise_conv",
)
_KINDS = {
    hk.get_parameter: "param",
    hk.get_state: "state",
    hk.set_state: "context",
    hk.running_init: "context",
    hk.next_rng_key: "key",
    hk.next_rng_keys: "key",
    hk.maybe_next_rng_key: "key",
    hk.dropout: "dropout",
    hk.remat: "remat",
    hk.layer_stack: "stack",
    hk.name_scope: "naming",
}


def _is_machinery(module: str) -> bool:
    parts = module.split(".")
    return parts[0] == "haiku" and not (
        parts[1:2] == ["_src"] and parts[2:3] and parts[2] in _MODELS
    )


class Haiku(Dialect):
    base, constructor = hk.Module, "__init__"

    def stock(self, cls: type) -> Stock | None:
        return STOCKS.get(cls)

    def is_library(self, module: str) -> bool:
        return (
            is_library(module)
            or _is_machinery(module)
            or module.partition(".")[0] in ("flax", "bridge")
        )

    def is_foreign(self, value: Any) -> bool:
        if inspect.ismodule(value):
            return value.__name__.partition(".")[0] == "haiku"
        module = getattr(value, "__module__", None)
        if not isinstance(module, str):
            return False
        # Haiku's own files reach its public names through a class that stands in for the package.
        return _is_machinery(module) or (
            module.startswith("haiku.") and getattr(value, "__name__", "") == "hk"
        )

    @contextlib.contextmanager
    def observing(self, interceptor: Callable[..., Any]) -> Iterator[PathOf]:
        self.interceptor = interceptor
        yield lambda module: module.module_name

    def makes_anew(self, method: Function, activation: Activation | None) -> bool:
        if "transparent" in map(last_name, getattr(method, "decorator_list", ())):
            return True
        return activation is not None and self.holds_modules(activation.result)

    def kind_of(self, function: Any, method: str | None) -> str | None:
        return _KINDS.get(function) if inspect.isfunction(function) else None

    def preset(self, stock: Stock, keywords: dict[str, str]) -> dict[str, str]:
        return keywords

    def make(self, stock: Stock, given: Given, write: Callable[[str, str], str]) -> str:
        if not (given.spread or given.callee):
            return stock.make(given)
        adapter, args = Adapter(stock, given.helper), dict(given.args)
        callee = given.callee or write(adapter.name, adapter.text())
        positional = list(given.widths.values())
        for name, expected in zip(given.positional, adapter.positional, strict=False):
            if name != expected or name not in args:
                break
            positional.append(args.pop(name))
        return call_text(callee, positional, args, "rngs=rngs", *(f"**{t}" for t in given.spread))


@dataclasses.dataclass(frozen=True)
class _Construction:
    """A call of a module's constructor, whose arguments can be changed for a trace."""

    cls: type
    path: str
    arguments: dict[str, Any]


class HaikuSubject(Subject):
    rules = HaikuRules()

    def __init__(self, old: Model) -> None:
        self.dialect = self._haiku = Haiku()
        super().__init__(old)
        net = structure_of(old).native(arrays_of(old))[0]
        function = net.init
        while getattr(function, "__module__", "").startswith("haiku._src.") and not isinstance(
            function, functools.partial
        ):
            function = closure_of(
                inspect.unwrap(function, stop=lambda f: "f" in f.__code__.co_freevars)
            ).get("f")
            function = getattr(function, "init", function)
        self.preset: dict[str, Any] = {}
        if isinstance(function, functools.partial):
            names = inspect.signature(function.func).parameters
            self.preset = dict(zip(names, function.args, strict=False)) | function.keywords
            self._skipped, function = len(function.args), function.func
        if not inspect.isfunction(function):
            raise BridgeTypeError("translate needs the plain function that hk.transform was given.")
        self.function = function
        if not callable(net.apply):
            found = definition_of(function)
            reason = (
                "hk.multi_transform has no one entry. Transform a function that calls each part"
            )
            raise Untranslatable(found.source.problem(found.node, reason))
        self._constructions: dict[ast.AST, _Construction] = {}

    _skipped = 0

    def entry(self) -> Any:
        return self.function

    def settings(self, facts: Facts) -> dict[Hashable, Any]:
        found: dict[Hashable, Any] = {}
        found.update(self.preset.items())
        if not hasattr(self.function, "__wrapped__"):
            found |= {
                n: v
                for n, v in closure_of(self.function).items()
                if not callable(v) and not inspect.ismodule(v)
            }
        constructors = [
            a
            for every in facts.activations.values()
            for a in every
            if getattr(a.node, "name", "") == "__init__"
        ]
        constructors = [a for a in constructors if a.module and type(a.module) not in STOCKS]
        top = self.tracer.instruments.node_of(self.function)
        for activation in sorted(constructors, key=lambda a: a.time):
            caller = activation.caller
            calls = (
                [m.node for m in caller.made.values() if m.value is activation.module]
                if caller
                else []
            )
            is_near = caller and (
                caller.activation.node is top or activation.module is caller.activation.module
            )
            owner = caller.activation if caller else None
            if (
                calls
                and is_near
                and (
                    owner.node is top  # type: ignore[union-attr]
                    or any(
                        c.path == activation.module.module_name
                        for c in self._constructions.values()
                    )
                )
            ):  # type: ignore[union-attr]
                names = [arg.arg for arg in parameters(activation.node)[1:]]
                if (
                    activation.node.args.vararg
                    or activation.node.args.kwarg
                    or calls[0] in self._constructions
                ):
                    continue
                owner_name = self.tracer.instruments.sources[activation.node].parents[
                    activation.node
                ]
                cls = next(
                    c
                    for c in type(activation.module).__mro__
                    if c.__name__ == vars(owner_name)["name"]
                )
                arguments = {
                    name: activation.steps[0].names[name] for name in names if name != "name"
                }
                self._constructions[calls[0]] = _Construction(
                    cls, activation.module.module_name, arguments
                )
        for made_here in (m for a in facts.activations.get(top or ast.Pass(), ()) for m in a.made):
            cls = type(made_here.value)
            if dataclasses.is_dataclass(cls) and self.dialect.is_module_class(cls):
                arguments = {
                    f.name: getattr(made_here.value, f.name)
                    for f in dataclasses.fields(cls)
                    if f.init and f.name != "name"
                }
                self._constructions.setdefault(
                    made_here.node, _Construction(cls, made_here.value.module_name, arguments)
                )
        for node, made in self._constructions.items():
            is_last = [n for n, c in self._constructions.items() if c.path == made.path][-1] is node
            plain = {n: v for n, v in made.arguments.items() if not self.dialect.holds_modules(v)}
            found |= {(node, name): value for name, value in plain.items()} if is_last else {}
        return found

    def _changes(self, setting: Setting) -> dict[ast.AST, dict[str, Any]]:
        changes: dict[ast.AST, dict[str, Any]] = {}
        for key, value in setting.values.items():
            if (
                isinstance(key, tuple)
                and value is not self._constructions[key[0]].arguments[key[1]]
            ):
                changes.setdefault(key[0], {})[key[1]] = value
        return changes

    def _function(self, setting: Setting) -> Callable[..., Any]:
        function, values = self.function, setting.values
        if any(name in values for name in function.__code__.co_freevars):
            pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            cells = tuple(
                types.CellType(values[name]) if name in values else cell for name, cell in pairs
            )
            copy = types.FunctionType(
                function.__code__,
                function.__globals__,
                function.__name__,
                function.__defaults__,
                cells,
            )
            copy.__kwdefaults__, function = function.__kwdefaults__, copy
        preset = [(name, values.get(name, value)) for name, value in self.preset.items()]
        if not preset:
            return function
        return functools.partial(
            function, *(v for _, v in preset[: self._skipped]), **dict(preset[self._skipped :])
        )

    def _keywords(self, function: Any, example: Example, mode: str) -> dict[str, Any]:
        flags = self.flags(inspect.signature(function), example, mode, skip=0)
        return {
            name: value for name, value in flags.items() if name not in self.preset
        } | example.kwargs

    def run(self, setting: Setting, example: Example, mode: str) -> Any:
        function = self._function(setting)

        def watched(*args: Any, **kwargs: Any) -> Any:
            # Zeros in place of the initializers' draws, which are slow to trace.
            zeros = hk.custom_creator(
                lambda _, shape, dtype, *rest, **more: jnp.zeros(shape, dtype)
            )
            with hk.intercept_methods(self._haiku.interceptor), zeros:
                return function(*args, **kwargs)

        def run(given: Example, key: Any) -> Any:
            net = hk.transform_with_state(watched)
            params, state = net.init(key, *given.args, **self._keywords(function, given, "train"))
            if mode == "eval":  # Only training makes the state that evaluation reads.
                net.apply(params, state, key, *given.args, **self._keywords(function, given, mode))
            return {"params": params, "state": state}

        self.tracer.overrides = {
            node: _overriding(changes) for node, changes in self._changes(setting).items()
        }
        return on_shapes(run, example)

    def initialised(self, setting: Setting, example: Example, key: Any) -> Model:
        function = self._function(setting)
        return _initialised(
            function, Example(example.args, self._keywords(function, example, "train")), key
        )

    def root(self, writer: Writer) -> tuple[Unit | None, list[Scope]]:
        program, definition = writer.program, definition_of(self.function)
        program.entry = definition.node
        scope = survey(program.function_scope(definition))
        scope.role = "layer"
        scope.unit = unit = program.function_unit(scope)
        unit.moving.update(arg.arg for arg in parameters(scope.node) if arg.arg not in self.preset)
        # The function may only stand in front of the model, whose flag should follow the mode too.
        methods = [
            u.method("__call__")
            for site in scope.sites.values()
            for u in site.units
            if u.cls and len(scope.sites) == 1
        ]
        inner = [m for m in methods if m and not defaults(m.node).keys() & flow.MODE_FLAGS.keys()]
        return unit, [scope, *inner]

    def construction(self, writer: Writer, setting: Setting, values: Needs, facts: Facts) -> str:
        unit = self.root(writer)[0]
        assert unit is not None
        known: dict[Any, Any] = {
            **closure_of(inspect.unwrap(self.function)),
            **self.preset,
            **setting.values,
        }
        args = {
            p.name: writer.package.spell(known[p.name])
            for p in writer.classes.parts[unit].given
            if p.name in known
        }
        key = ((setting.name, unit.scopes[0].node), 0)
        return call_text(
            writer.package.refer(unit.name, unit.definition, None),
            [],
            args | values(unit, key),
            "rngs=rngs",
        )

    def can_rebuild(self, path: tuple[Hashable, ...], other: tuple[Hashable, ...]) -> bool:
        a, b = (key[0] if isinstance(key, tuple) else None for key in (path[0], other[0]))
        return a is b

    def variant(
        self, writer: Writer, setting: Setting, needs: Needs, facts: Facts
    ) -> tuple[Model, str, Example]:
        """If the function spells its module's arguments out, the module is what gets other ones."""
        changes = self._changes(setting)
        if not changes:
            return super().variant(writer, setting, needs, facts)
        node = list(changes)[-1]
        made, key = self._constructions[node], (setting.name, self._constructions[node].path)
        arguments = made.arguments | changes[node]
        use = next(use for use in facts.uses[key] if use.method == "__call__")
        given = jax.tree.map(
            _concrete, {n: v for n, v in use.arguments.items() if n.isidentifier()}
        )
        old = _initialised(
            lambda **kwargs: made.cls(**arguments)(**kwargs), Example((), given), None
        )
        unit = writer.program.class_unit(made.cls)
        default = {n: p.default for n, p in inspect.signature(made.cls.__init__).parameters.items()}  # type: ignore[misc]
        texts = {n: writer.package.spell(v) for n, v in arguments.items() if v is not default[n]}
        text = call_text(unit.name, [], texts | needs(unit, key), "rngs=rngs")
        return old, text, Example((), given | flags_for("eval", given))


def _concrete(value: Any) -> Any:
    if not is_array(value):
        return value
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    rng = np.random.default_rng(0)
    return (rng.standard_normal(value.shape) if is_float else np.ones(value.shape)).astype(
        value.dtype
    )


def _initialised(function: Callable[..., Any], example: Example, key: Any) -> Model:
    net = hk.transform_with_state(function)
    if key is None:
        return view(net, *on_shapes(lambda e, k: net.init(k, *e.args, **e.kwargs), example))
    return with_real_params(lambda k: view(net, *net.init(k, *example.args, **example.kwargs)), key)


def _overriding(changes: dict[str, Any]) -> Callable[[Any], Any]:
    def wrap(callee: Any) -> Callable[..., Any]:
        is_class = isinstance(callee, type)
        signature = inspect.signature(
            functools.partial(callee.__init__, None) if is_class else callee
        )

        def call(*args: Any, **kwargs: Any) -> Any:
            return callee(**(signature.bind(*args, **kwargs).arguments | changes))

        return call

    return wrap
