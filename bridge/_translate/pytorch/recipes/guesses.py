"""Values that a constructor may have been given."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn, TypeVar

import torch

from bridge._translate.pytorch.recipes.fingerprint import PLAIN, attributes
from bridge._translate.pytorch.stock import is_stock
from bridge._translate.source import source_at

_Value = TypeVar("_Value")
Slot = tuple[str | int, ...]  # An argument's name, then the indices and fields that lead into it.


class Fields(dict[str, object]):
    """The fields of a configuration object that the model did not keep."""


class Used(BaseException):
    """Raised through the constructor, with a description of what the argument must be."""

    def __init__(self, slot: Slot, kind: str, field: str = "") -> None:
        self.slot, self.kind, self.field = slot, kind, field


class Unknown:
    """An argument whose first use shows what kind of value it is."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    def __repr__(self) -> str:
        return "?"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Used(self._slot, "text" if hasattr(str, name) else "object", name)

    def __getitem__(self, key: object) -> NoReturn:
        if isinstance(key, str):
            raise Used(self._slot, "mapping", key)
        raise Used(self._slot, "sequence")


def _use(kind: str) -> Callable[..., NoReturn]:
    def use(self: Unknown, *args: object, **kwargs: object) -> NoReturn:
        is_text = any(isinstance(each, str) for each in args) and kind != "callable"
        raise Used(self._slot, "text" if is_text else kind)

    return use


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Unknown, f"__{_name}__", _use("number"))
    setattr(Unknown, f"__r{_name}__", _use("number"))
for _name in ("index", "int", "float", "neg", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Unknown, f"__{_name}__", _use("number"))
for _name, _kind in {"len": "sequence", "call": "callable", "bool": "flag", "hash": "text"}.items():
    setattr(Unknown, f"__{_name}__", _use(_kind))


def parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """With those of the base classes that `**kwargs` leads to."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if base in (torch.nn.Module, object):
            break
        if "__init__" not in vars(base):
            continue
        own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        for each in own:
            is_optional = each.default is not each.empty
            if each.kind is not each.VAR_KEYWORD and (not found or base is cls or is_optional):
                found.setdefault(each.name, each)
        if not any(each.kind is each.VAR_KEYWORD for each in own):
            break
    return found


def _unique(values: Iterable[_Value]) -> list[_Value]:
    return list({(type(v), v) if isinstance(v, PLAIN) else id(v): v for v in values}.values())


@dataclasses.dataclass
class Pool:
    """What the model, its source and the example hold."""

    model: torch.nn.Module
    sizes: list[int]

    @functools.cached_property
    def held(self) -> list[tuple[str, object]]:
        modules = sorted(self.model.named_modules(), key=lambda pair: pair[0].count("."))
        return [pair for _, module in modules for pair in attributes(module).items()]

    @functools.cached_property
    def names(self) -> set[str]:
        """The words that the model itself holds, among which may be its name."""
        values = attributes(self.model).values()
        parts = [x for v in values for x in (v.values() if isinstance(v, dict) else [v])]
        return {each for each in parts if isinstance(each, str)}

    @functools.cached_property
    def contents(self) -> set[object]:
        """Its sizes, its counts of layers and its classes."""
        modules = list(self.model.modules())
        return {*self.of_type(int), *(len(m._modules) for m in modules), *map(type, modules)}

    def named(self, name: str) -> list[object]:
        children = [m for n, m in self.model.named_children() if n == name]
        return _unique([v for n, v in self.held if n.lstrip("_") == name] + children)

    def of_type(self, kind: type[_Value]) -> list[_Value]:
        values = [x for _, v in self.held for x in (v if isinstance(v, tuple | list) else [v])]
        if kind is int:
            values = [*self.sizes, *values, *(n for p in self.model.parameters() for n in p.shape)]
        if kind is str:
            values += self._words
        return _unique(v for v in values if isinstance(v, kind) and type(v) is kind)

    @functools.cached_property
    def _words(self) -> list[str]:
        files = _unique(file_of(type(each)) for each in self.model.modules() if is_own(each))
        nodes = [node for file in files for node in ast.walk(parsed_file(file))]
        texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
        return [text for text in texts if text.replace("-", "_").isidentifier()]

    def callables(self) -> list[object]:
        modules = list(self.model.modules())[1:]
        classes = sorted(_unique(map(type, modules)), key=lambda each: not is_own(each))
        functions = [v for _, v in self.held if callable(v)]
        stateless = {type(m): m for m in modules if not list(m.parameters())}
        return _unique([*classes, *functions, *self.model.children(), *stateless.values()])

    def with_field(self, name: str) -> list[object]:
        values = [*(v for _, v in self.held), *self.callables()]
        if "children" in name:  # The model may have taken its layers from another.
            values.insert(0, torch.nn.ModuleDict(dict(self.model.named_children())))
        return _unique(v for v in values if not isinstance(v, PLAIN) and hasattr(v, name))

    def with_key(self, key: str) -> list[object]:
        return _unique(v for _, v in self.held if isinstance(v, Mapping) and key in v)


def is_own(value: object) -> bool:
    """Whether this class, or this object's class, is not PyTorch's."""
    cls = value if isinstance(value, type) else type(value)
    return not is_stock(cls)


def file_of(cls: type) -> str:
    codes = [f.__code__ for f in vars(cls).values() if isinstance(f, types.FunctionType)]
    return codes[0].co_filename if codes else ""


def parsed_file(file: str) -> ast.Module:
    source = source_at(file)
    return source.tree if source else ast.parse("")
