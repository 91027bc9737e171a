"""Haiku: what its modules are, and how to watch them."""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Callable, Iterator

import haiku as hk

from bridge._translate.edits import reads
from bridge._translate.hoisting.dialect import Dialect, Given, PathOf, Stock
from bridge._translate.hoisting.facts import Activation
from bridge._translate.hoisting.haiku_adapters import Adapter
from bridge._translate.hoisting.haiku_layers import STOCKS
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.syntax import Function, last_name, parameters
from bridge._translate.libraries import is_library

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
    ties_by_name = True

    def stock(self, cls: type) -> Stock | None:
        return STOCKS.get(cls)

    def is_library(self, module: str) -> bool:
        return (
            is_library(module)
            or _is_machinery(module)
            or module.partition(".")[0] in ("flax", "bridge")
        )

    def is_foreign(self, value: object) -> bool:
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
    def observing(self, interceptor: Callable[..., object]) -> Iterator[PathOf]:
        self.interceptor = interceptor
        yield lambda module: module.module_name

    def makes_anew(self, method: Function, activation: Activation | None) -> bool:
        if "transparent" in map(last_name, getattr(method, "decorator_list", ())):
            return True
        names = (
            n.value for n in ast.walk(method) if isinstance(n, ast.keyword) and n.arg == "name"
        )
        given = {arg.arg for arg in parameters(method)} - {"self"}
        is_helper = getattr(method, "name", "") not in ("__init__", "__call__")
        if is_helper and any(reads(name) & given for name in names):
            return True
        return activation is not None and self.holds_modules(activation.result)

    def kind_of(self, function: object, method: str | None) -> str | None:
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
