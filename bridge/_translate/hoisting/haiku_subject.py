"""Running a transformed Haiku function again, with other settings."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Hashable, Sequence

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from bridge._core.errors import BridgeTypeError
from bridge._core.inside import arrays_of, structure_of
from bridge._core.leaves import is_key
from bridge._core.model import Model
from bridge._core.modes import MODE_FLAGS, flags_for
from bridge._core.types import PyTree
from bridge._core.view import view
from bridge._translate.building import with_real_params
from bridge._translate.draft import Example, Untranslatable
from bridge._translate.hoisting.facts import Facts, is_array
from bridge._translate.hoisting.fitting import is_integer
from bridge._translate.hoisting.haiku import Haiku
from bridge._translate.hoisting.haiku_constructions import Construction, constructions
from bridge._translate.hoisting.haiku_rules import HaikuRules
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Scope, Unit
from bridge._translate.hoisting.sites import survey
from bridge._translate.hoisting.subject import Needs, Setting, Subject, on_shapes
from bridge._translate.hoisting.syntax import constructor_of, defaults, parameters, positional_names
from bridge._translate.hoisting.tracing import Override
from bridge._translate.hoisting.writer import Writer
from bridge._translate.source import closure_of, definition_of
from bridge._translate.values import Unspellable


class HaikuSubject(Subject):
    rules = HaikuRules()

    def __init__(self, old: Model, examples: Sequence[Example]) -> None:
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
        self.preset: dict[str, object] = {}
        if isinstance(function, functools.partial):
            names = inspect.signature(function.func).parameters
            self.preset = dict(zip(names, function.args, strict=False)) | function.keywords
            self._skipped, function = len(function.args), function.func
        if not inspect.isfunction(function):
            raise BridgeTypeError("translate needs the plain function that hk.transform was given.")
        self.function = function
        self.preset |= self._default_sizes(examples)
        if not callable(net.apply):
            found = definition_of(function)
            reason = (
                "hk.multi_transform has no one entry. Transform a function that calls each part"
            )
            raise Untranslatable(found.source.problem(found.node, reason))
        self._constructions: dict[ast.AST, Construction] = {}

    _skipped = 0

    def _default_sizes(self, examples: Sequence[Example]) -> dict[str, object]:
        """An argument such as `hidden=128` that no example gives is a setting, not an input."""
        given = {*self.preset, *dict(structure_of(self.old).options.bound.get())}
        given.update(*(example.kwargs for example in examples))
        count = self._skipped + max(len(example.args) for example in examples)
        return {
            p.name: p.default
            for p in list(inspect.signature(self.function).parameters.values())[count:]
            if p.name not in given and isinstance(p.default, int | tuple)
            if all(map(is_integer, jax.tree.leaves(p.default)))
        }

    def entry(self) -> Callable[..., object]:
        return self.function

    def settings(self, facts: Facts) -> dict[Hashable, object]:
        found: dict[Hashable, object] = dict(self.preset.items())
        if not hasattr(self.function, "__wrapped__"):
            for name, value in closure_of(self.function).items():
                if not callable(value) and not inspect.ismodule(value):
                    found[name] = value
        self._constructions = constructions(self.function, facts, self.tracer.instruments)
        # Of a subclass's constructor and its base's, the latter has the most settings.
        last = {made.path: node for node, made in self._constructions.items()}
        for node in last.values():
            for name, value in self._constructions[node].arguments.items():
                if not self.dialect.holds_modules(value):
                    found[node, name] = value
        return found

    def _changes(self, setting: Setting) -> dict[ast.AST, dict[str, object]]:
        changes: dict[ast.AST, dict[str, object]] = {}
        for key, value in setting.values.items():
            if (
                isinstance(key, tuple)
                and value is not self._constructions[key[0]].arguments[key[1]]
            ):
                changes.setdefault(key[0], {})[key[1]] = value
        return changes

    def _function(self, setting: Setting) -> Callable[..., object]:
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

    def _keywords(
        self, function: Callable[..., object], example: Example, mode: str
    ) -> dict[str, object]:
        flags = self.flags(inspect.signature(function), example, mode, skip=0)
        return {
            name: value for name, value in flags.items() if name not in self.preset
        } | example.kwargs

    def run(self, setting: Setting, example: Example, mode: str) -> PyTree:
        function = self._function(setting)

        def watched(*args: object, **kwargs: object) -> object:
            # Zeros in place of the initializers' draws, which are slow to trace.
            zeros = hk.custom_creator(
                lambda _, shape, dtype, *rest, **more: jnp.zeros(shape, dtype)
            )
            with hk.intercept_methods(self._haiku.interceptor), zeros:
                return function(*args, **kwargs)

        def run(given: Example, key: jax.Array) -> PyTree:
            net = hk.transform_with_state(watched)
            params, state = net.init(key, *given.args, **self._keywords(function, given, "train"))
            if mode == "eval":  # Only training makes the state that evaluation reads.
                net.apply(params, state, key, *given.args, **self._keywords(function, given, mode))
            return {"params": params, "state": state}

        self.tracer.overrides = {
            node: _overriding(changes) for node, changes in self._changes(setting).items()
        }
        return on_shapes(run, example)

    def initialised(self, setting: Setting, example: Example, key: jax.Array | None) -> Model:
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
        inner = [m for m in methods if m and not defaults(m.node).keys() & MODE_FLAGS.keys()]
        return unit, [scope, *inner]

    def construction(self, writer: Writer, setting: Setting, values: Needs, facts: Facts) -> str:
        unit = self.root(writer)[0]
        assert unit is not None
        known = closure_of(inspect.unwrap(self.function)) | self.preset
        known |= {name: value for name, value in setting.values.items() if isinstance(name, str)}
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

    def may_become(self, old: str, new: str) -> bool:
        """An NNX layer has its channels on one axis."""
        try:
            return hk.get_channel_index(old) == hk.get_channel_index(new)
        except ValueError:  # They are no data formats.
            return True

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
        # Haiku's `apply` keeps the keywords `rng` and `state` for itself.
        names = positional_names(made.cls.__call__)
        leading = itertools.takewhile(lambda n: n in given and n not in MODE_FLAGS, names)
        args = tuple(given.pop(name) for name in leading)
        if given.keys() & {"params", "state", "rng"}:
            raise Unspellable("the module cannot be called alone")
        old = _initialised(
            lambda *a, **k: made.cls(**arguments)(*a, **k), Example(args, given), None
        )
        unit = writer.program.class_unit(made.cls)
        default = {
            n: p.default for n, p in inspect.signature(constructor_of(made.cls)).parameters.items()
        }
        texts = {n: writer.package.spell(v) for n, v in arguments.items() if v is not default[n]}
        text = call_text(unit.name, [], texts | needs(unit, key), "rngs=rngs")
        return old, text, Example(args, given | flags_for("eval", given))


def _concrete(value: object) -> object:
    if not is_array(value):
        return value
    if is_key(value):
        return jax.random.split(jax.random.key(0), value.shape)
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    rng = np.random.default_rng(0)
    return (rng.standard_normal(value.shape) if is_float else np.ones(value.shape)).astype(
        value.dtype
    )


def _initialised(function: Callable[..., object], example: Example, key: jax.Array | None) -> Model:
    net = hk.transform_with_state(function)
    if key is None:
        return view(net, *on_shapes(lambda e, k: net.init(k, *e.args, **e.kwargs), example))
    return with_real_params(lambda k: view(net, *net.init(k, *example.args, **example.kwargs)), key)


def _overriding(changes: dict[str, object]) -> Override:
    def wrap(callee: Callable[..., object]) -> Callable[..., object]:
        signature = inspect.signature(
            functools.partial(constructor_of(callee), None) if isinstance(callee, type) else callee
        )

        def call(*args: object, **kwargs: object) -> object:
            return callee(**(signature.bind(*args, **kwargs).arguments | changes))

        return call

    return wrap
