"""What differs between Linen and Haiku."""

from __future__ import annotations

import abc
import ast
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import TypeGuard

from flax import nnx

from bridge._core.types import NativeModel
from bridge._translate.hoisting.facts import Activation, Size, Use
from bridge._translate.hoisting.syntax import Function, atom

PathOf = Callable[[NativeModel], Hashable]


class Unsupported(Exception):
    """A rule cannot serve this case. The message is the reason."""


@dataclasses.dataclass
class Given:
    """One call that makes a stock layer, or that calls one, as text.

    Attributes:
        args: By the old parameter's name; `positional` names those that had no keyword.
        spread: The text of each `**x`.
        callee: The text of what is called, if that is not the stock class by its own name.
        preset: The keywords that a `partial` has set.
        values: What an argument was in each trace.
        helper: Has the helper of this name written, and returns the name.
        use: A call of the layer that was made, if a trace saw one.
        others: The stock classes that the same call makes in other configurations.
    """

    args: dict[str, str]
    helper: Callable[[str], str]
    positional: list[str] = dataclasses.field(default_factory=list)
    spread: list[str] = dataclasses.field(default_factory=list)
    widths: dict[str, str] = dataclasses.field(default_factory=dict)
    callee: str | None = None
    preset: frozenset[str] = frozenset()
    values: Callable[[str], list[object]] = lambda name: []
    use: Use | None = None
    others: tuple[type, ...] = ()


def sequential(given: Given) -> str:
    """NNX's takes its layers one by one."""
    text = given.args["layers"]
    is_listed = text[0] == "[" and isinstance(ast.parse(text, mode="eval").body, ast.List)
    return f"{given.callee or 'nnx.Sequential'}({text[1:-1] if is_listed else f'*{atom(text)}'})"


def _last_axis(use: Use) -> dict[str, Size]:
    return {"in_features": use.input.shape[-1] if use.input.shape else 1}


def _no_widths(use: Use) -> dict[str, Size]:
    return {}


@dataclasses.dataclass(frozen=True)
class Stock:
    """A layer that the framework ships, and how to write it.

    Attributes:
        new: The NNX class, or the helper that stands for it.
        attribute: What to call one that has no name.
        make: The text that constructs it.
        out: The old parameter that sets the output's width; `width_attribute` holds that in NNX.
        widths: What it must be told of its input, from a call of it.
        flags: The constructor's arguments that a call can take too.
        call: The text of a call, if that changes.
        is_function: It holds nothing, and is written as a function where it stands.
        arrays: Its attributes that are parameters, by old and new name.
    """

    cls: type
    new: str
    attribute: str
    make: Callable[[Given], str]
    out: str | None = None
    width_attribute: str = "out_features"
    needs_width: bool = True
    measure: Callable[[Use], dict[str, Size]] = _last_axis
    flags: tuple[str, ...] = ()
    call: Callable[[Given], str] | None = None
    arrays: Mapping[str, str] = dataclasses.field(default_factory=dict)
    keeps_width: bool = False
    has_weights: bool = True
    is_function: bool = False

    @property
    def output_width(self) -> str:
        """What to read of the NNX layer for the size of its output's last axis."""
        return self.width_attribute + ("[-1]" if self.new == "nnx.LinearGeneral" else "")

    def widths(self, use: Use) -> dict[str, Size]:
        return self.measure(use) if self.needs_width else _no_widths(use)


class Dialect(abc.ABC):
    base: type
    constructor: str
    ties_by_name = False

    def is_module(self, value: object) -> bool:
        return issubclass(type(value), self.base)  # `isinstance` would run the value's own code.

    def is_module_class(self, value: object) -> TypeGuard[type]:
        return isinstance(value, type) and issubclass(value, self.base)

    def holds_modules(self, value: object) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self.holds_modules, value))
        if isinstance(value, Mapping):
            return any(map(self.holds_modules, value.values()))
        return self.is_module(value)

    def written_class(self, cls: type) -> type:
        """The class that has source, if a transform made `cls` from it."""
        return cls

    @abc.abstractmethod
    def stock(self, cls: type) -> Stock | None: ...

    @abc.abstractmethod
    def is_library(self, module: str) -> bool:
        """Whether a module's functions are left unwatched."""

    @abc.abstractmethod
    def is_foreign(self, value: object) -> bool:
        """Whether a value is the framework's own machinery, which cannot be copied."""

    @abc.abstractmethod
    def observing(
        self, interceptor: Callable[..., object]
    ) -> contextlib.AbstractContextManager[PathOf]:
        """Intercept each call of a layer. Yields a function that gives a layer's place."""

    @abc.abstractmethod
    def makes_anew(self, method: Function, activation: Activation | None) -> bool:
        """Whether each call of a method makes layers of its own, where others share them."""

    @abc.abstractmethod
    def kind_of(self, function: object, method: str | None) -> str | None:
        """The word for a call of the framework's `function`, or of `self.method`.

        It is one of `param`, `state`, `key`, `context`, `dropout`, and the transforms' names.
        """

    @abc.abstractmethod
    def preset(self, stock: Stock, keywords: dict[str, str]) -> dict[str, str]:
        """The keywords of a `partial` of a stock layer, for what now stands for that layer."""

    def make(self, stock: Stock, given: Given, write: Callable[[str, str], str]) -> str:
        """The text that makes a stock layer. `write` adds a helper, by its name and text."""
        return stock.make(given)


def no_counterpart(cls: type) -> str:
    if hasattr(nnx, cls.__name__):
        return f"NNX's {cls.__name__} works otherwise, and there is no rule for it"
    return f"NNX has no counterpart of {cls.__name__}"
