"""The observer: it turns what instrumented code and the framework report into facts."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import sys
import traceback
import types
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol, TypeVar

from bridge._core.types import NativeModel
from bridge._translate.hoisting.dialect import Dialect
from bridge._translate.hoisting.facts import Activation, Facts, Made, Step, Use
from bridge._translate.hoisting.instrument import Instruments
from bridge._translate.hoisting.syntax import Function, last_name
from bridge._translate.source import own_functions

Override = Callable[[Callable[..., object]], Callable[..., object]]
Result = TypeVar("Result")


class _Call(Protocol):
    """What either framework tells an interceptor."""

    module: NativeModel
    method_name: str


class Frozen:
    """A module's attributes as they were at one step."""

    def __init__(self, module: object) -> None:
        vars(self).update({name: _copied(value) for name, value in vars(module).items()})
        vars(self)["_frozen_module"] = module

    def __getattr__(self, name: str) -> object:
        value = inspect.getattr_static(type(vars(self)["_frozen_module"]), name)
        return value.fget(self) if isinstance(value, property) and value.fget else value


def module_of(value: object) -> object:
    return vars(value)["_frozen_module"] if isinstance(value, Frozen) else value


def _copied(value: object) -> object:
    return value.copy() if type(value) is list or type(value) is dict else value


def unwrapped(callee: object) -> object:
    while isinstance(callee, functools.partial):
        callee = callee.func
    return callee


class Tracer:
    """Attributes: overrides: By call node, a function from its callee to the one to use."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect, self.facts = dialect, Facts()
        self.instruments = Instruments(self, dialect.is_library)
        self.overrides: Mapping[ast.AST, Override] = {}
        self._nodes = self.instruments.nodes
        self._clock = itertools.count()
        self._classes: set[type] = set()
        self._begin()

    def _begin(self) -> None:
        self._stack: list[Activation] = []
        self._running: list[Step | None] = [None]
        self._finished: Activation | None = None
        self._activations: list[Activation] = []
        self._uses: list[Use] = []

    def trace(self, run: Callable[[], Result], configuration: Hashable, facts: Facts) -> Result:
        """Run the model once. What was seen is added to `facts`, unless it raises."""
        self._begin()
        with self.dialect.observing(self._intercept) as path_of:
            result = run()
        self._record(facts, lambda m: None if (p := path_of(m)) is None else (configuration, p))
        counts: Counter[Hashable] = Counter()
        for activation in self._activations:
            if activation.key is None:
                place: Hashable = configuration, activation.node
                if (caller := activation.caller) is not None:
                    place = caller.activation.key, caller.node, activation.node
                owner = place, caller and caller.activation
                activation.key = place, counts[owner]
                counts[owner] += 1
        for activation in self._activations:
            for made in activation.made:
                if made.key is None and made.activation is not None:
                    made.key = made.activation.key
        return result

    def _record(self, facts: Facts, key_of: Callable[[object], Hashable]) -> None:
        for use in self._uses:
            use.key = facts.keys[id(use.module)] = key_of(use.module)
            facts.uses[use.key].append(use)
            facts.modules.setdefault(use.key, use.module)
        for activation in self._activations:
            if activation.module is not None and self._is_per_module(activation):
                activation.key = key_of(activation.module)
            facts.reached.update(step.node for step in activation.steps)
            for made in activation.made:
                if made.activation is None:
                    made.key = facts.keys[id(made.value)] = key_of(made.value)
                    if made.key is not None and made.value is not activation.module:
                        facts.origins.setdefault(made.key, (made.node, type(made.value)))
            if not activation.is_altered:
                facts.activations[activation.node].append(activation)
                for step in activation.steps:
                    facts.steps[step.node].append(step)
                for made in activation.made:
                    facts.made[made.node].append(made)

    def _is_per_module(self, activation: Activation) -> bool:
        source = self.instruments.sources[activation.node]
        is_method = isinstance(source.parents[activation.node], ast.ClassDef)
        return is_method and not self.dialect.makes_anew(activation.node, activation)

    def watch(self, value: object) -> Function | None:
        """Instrument a function, or each method of a class or of its instance."""
        value = unwrapped(value)
        if isinstance(value, types.FunctionType | types.MethodType):
            return self.instruments.node_of(value)
        cls = value if isinstance(value, type) else type(value)
        if cls not in self._classes:
            self._classes.add(cls)
            for base in cls.__mro__:
                if not self.dialect.is_library(base.__module__) and not self.dialect.stock(base):
                    for function in own_functions(base):
                        self.instruments.node_of(function)
        return None

    def _intercept(
        self,
        run: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        context: _Call,
    ) -> object:
        module, name = context.module, context.method_name
        if name in ("setup", "__init__"):
            return run(*args, **kwargs)
        self.watch(module)
        use = Use(module, name, _named(module, name, args, kwargs), self._running[-1], self._now())
        use.output = run(*args, **kwargs)
        self._uses.append(use)
        return use.output

    def _now(self) -> int:
        return next(self._clock)

    def _activation(self, function: int) -> Activation | None:
        node = self._nodes[function]
        return next((a for a in reversed(self._stack) if a.node is node), None)

    def _names(self, frame: types.FrameType | None) -> dict[str, object]:
        assert frame is not None
        names = {name: _copied(value) for name, value in frame.f_locals.items()}
        if self.dialect.is_module(names.get("self")):
            names["self"] = Frozen(names["self"])
        return names

    # Instrumented code calls the rest.

    def enter(self, function: int, mark: str) -> None:
        frame, node = sys._getframe(1), self._nodes[function]
        assert isinstance(node, Function)
        module = frame.f_locals.get("self")
        module = module if self.dialect.is_module(module) else None
        activation = Activation(node, self._running[-1], module, frame.f_globals, time=self._now())
        step = Step(node, activation, self._names(frame), self._now())
        activation.steps.append(step)
        activation.current[function] = step
        for value in step.names.values():  # Such as a class that a transform will make.
            if callable(value) and not isinstance(value, Frozen):
                self.watch(value)
        self._stack.append(activation)
        self._running.append(step)
        self._activations.append(activation)

    def leave(self, entered: None = None, value: object = None) -> object:
        self._running.pop()
        activation = self._finished = self._stack.pop()
        if isinstance(activation.node, ast.Lambda):
            activation.result = value
        if activation.module is not None:
            activation.attributes = dict(vars(activation.module))
        return value

    def result(self, value: object) -> object:
        self._stack[-1].result = value
        return value

    def last(self, first: None, value: object) -> object:
        return value

    def step(self, function: int, number: int) -> None:
        if (activation := self._activation(function)) is None:
            return
        node, names = self._nodes[number], self._names(sys._getframe(1))
        if isinstance(node, ast.comprehension):
            names = {**activation.steps[-1].names, **names}
        step = activation.current[number] = Step(node, activation, names, self._now())
        activation.steps.append(step)
        self._running[-1] = step

    def _step(self, function: int, number: int) -> Step | None:
        activation = self._activation(function)
        return activation.current.get(number) if activation else None

    def test(self, function: int, number: int, value: object) -> bool:
        result = bool(value)
        if (step := self._step(function, number)) is not None:
            step.values[step.node] = result
        return result

    def callee(
        self, function: int, owner: int, number: int, callee: Callable[..., object]
    ) -> Callable[..., object]:
        self.watch(callee)
        node, step = self._nodes[number], self._step(function, owner)
        assert isinstance(node, ast.Call)
        if step is None:
            return callee
        step.callees[node] = callee
        for argument in [*node.args, *(keyword.value for keyword in node.keywords)]:
            if isinstance(argument, ast.Name) and callable(value := step.value(argument)):
                self.watch(value)
        if node in self.overrides:
            step.activation.is_altered = True
            return self.overrides[node](callee)
        return callee

    def value(self, function: int, owner: int, number: int, value: object) -> object:
        node, step = self._nodes[number], self._step(function, owner)
        if step is None:
            return value
        step.values[node] = _copied(value)
        if not isinstance(node, ast.Call):
            if isinstance(value, type | types.FunctionType):
                self.watch(value)
            return value
        callee = step.callees.get(node)
        inner = unwrapped(callee)
        made = None
        if isinstance(inner, type) and self.dialect.is_module(value):
            made = Made(node, step, value, callee)
        elif last_name(node) == "__init__" and step.activation.module is not None:
            made = Made(node, step, step.activation.module, callee)
        elif self._finished is not None and self._finished.node is self.watch(inner):
            made = Made(node, step, value, callee, self._finished)
        if made is not None:
            step.made[node] = made
            step.activation.made.append(made)
        return value


def is_the_observers(error: Exception) -> bool:
    """Whether an error in a trace arose from watching the model, and not from running it."""
    frames = [f for f, _ in traceback.walk_tb(error.__traceback__) if f.f_globals is globals()]
    return bool(frames) and frames[-1].f_code.co_name not in ("trace", "_intercept")


def _named(
    module: object, method: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    cls: type = type(module)
    names = _parameter_names(cls, method)
    extra = {f"*{i}": value for i, value in enumerate(args[len(names) :])}
    return {**dict(zip(names, args, strict=False)), **extra, **kwargs}


@functools.lru_cache(maxsize=1024)
def _parameter_names(cls: type, method: str) -> list[str]:
    function = getattr(cls, method, None)
    if not callable(function):
        return []
    found = inspect.signature(function).parameters.values()
    return [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][1:]
