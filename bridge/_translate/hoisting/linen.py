"""Linen: what its modules are, and how to watch them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import flax.linen as nn
from flax.linen import partitioning

from bridge._translate.hoisting.dialect import Dialect, PathOf, Stock
from bridge._translate.hoisting.facts import Activation
from bridge._translate.hoisting.linen_layers import STOCKS, renamed
from bridge._translate.hoisting.syntax import Function, last_name
from bridge._translate.libraries import is_library

_FUNCTIONS: dict[object, str] = {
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

    def is_foreign(self, value: object) -> bool:
        name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        return isinstance(name, str) and name.startswith("flax.") and not is_library(name)

    @contextlib.contextmanager
    def observing(self, interceptor: Callable[..., object]) -> Iterator[PathOf]:
        # A module that is handed to another is cloned, and only the clone gets a place.
        clones: dict[int, tuple[nn.Module, list[nn.Module]]] = {}
        clone = nn.Module.clone

        def recording(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
            new = clone(module, *args, **kwargs)
            clones.setdefault(id(module), (module, []))[1].append(new)
            return new

        def path_of(module: nn.Module) -> Hashable:
            if module.scope is not None:
                return module.path if module.path or isinstance(module, self.top) else None
            paths = (path_of(new) for new in clones.get(id(module), (None, ()))[1])
            return next((path for path in paths if path), None)

        nn.Module.clone = recording  # type: ignore[method-assign, assignment]
        try:
            with nn.intercept_methods(interceptor):
                yield path_of
        finally:
            nn.Module.clone = clone  # type: ignore[method-assign]

    def makes_anew(self, method: Function, activation: Activation | None) -> bool:
        marks = [last_name(d) for d in getattr(method, "decorator_list", ())]
        is_entry = getattr(method, "name", "") in ("setup", "__call__")
        return not (is_entry or "compact" in marks or "compact_name_scope" in marks)

    def kind_of(self, function: object, method: str | None) -> str | None:
        if method is not None:
            return _METHODS.get(method)
        return _FUNCTIONS.get(function) if inspect.isfunction(function) else None

    def preset(self, stock: Stock, keywords: dict[str, str]) -> dict[str, str]:
        return renamed(stock, keywords)
