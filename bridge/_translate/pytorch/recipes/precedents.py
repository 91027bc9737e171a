"""Calls of a class that are written down somewhere, whose arguments are the best first guesses.

They are in the user's own files, which are only read, and in the makers that a library keeps beside
the class, such as `resnet18(**kwargs)`. A maker is run up to the constructor's first line.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import inspect
import linecache
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping

import torch

from bridge._translate import records
from bridge._translate.pytorch.recipes.fingerprint import PLAIN, quietly
from bridge._translate.pytorch.recipes.guesses import (
    Pool,
    file_of,
    is_own,
    parameters_of,
    parsed_file,
)
from bridge._translate.pytorch.recipes.slots import Arguments, Call

Scope = Mapping[str, object]

_MOST_MAKERS = 16
_FETCHING = re.compile("pretrain|download|weights$|checkpoint")


class _Reached(BaseException):
    """Stops a maker, past its own handlers, when it calls the constructor."""


class Precedents:
    def __init__(self, cls: type, pool: Pool) -> None:
        self.cls, self.pool, self.parameters = cls, pool, parameters_of(cls)
        self._home: Scope = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        self._scopes = _users_files()

    def written(self) -> Iterator[Arguments]:
        """Calls of the class, and then any call or dict that names all that it requires."""
        for call, scope in self._calls(self.cls.__name__, {file_of(self.cls): self._home}):
            if ast.unparse(call.func).rpartition(".")[2] == self.cls.__name__:
                args = []
                with contextlib.suppress(Exception):
                    for each in call.args:
                        args.append(_value(each, scope))
                yield dict(zip(self.parameters, args, strict=False)) | _keywords(call, scope)
            elif call.keywords and _mentions(call, self.cls.__name__):
                yield _keywords(call, scope)
        required = {
            name
            for name, each in self.parameters.items()
            if each.default is each.empty and each.kind is not each.VAR_POSITIONAL
        }
        held = [v for scope in self._scopes.values() for v in scope.values() if type(v) is dict]
        calls = self._calls(min(required), {}) if required else ()
        for given in (*held, *(_keywords(*each) for each in calls)):
            if given and required <= given.keys() <= self.parameters.keys():
                yield dict(given)

    def of_makers(self) -> Iterator[Arguments]:
        """First of the makers that the user or the model names, then of those that fit best."""
        others = []
        for name, maker in _makers(self.cls, self._home).items():
            calls = self._calls(name, {})
            given = [_keywords(call, scope) for call, scope in calls if _mentions(call, name)]
            for keywords in given or ([{}] if name in self.pool.names else []):
                yield from self._reached(maker, keywords)
            others += [] if given else self._reached(maker, {})
        yield from sorted(others, key=self._misfit)[:_MOST_MAKERS]

    def _calls(self, word: str, more: Mapping[str, Scope]) -> Iterator[tuple[ast.Call, Scope]]:
        """All calls in the files that have this word."""
        for file, scope in {**more, **self._scopes}.items():
            if word in "".join(linecache.getlines(file)):
                nodes = ast.walk(parsed_file(file))
                yield from ((node, scope) for node in nodes if isinstance(node, ast.Call))

    def _reached(self, maker: Callable[..., object], keywords: Arguments) -> list[Arguments]:
        found: list[Arguments] = []
        made: dict[int, tuple[object, Arguments]] = {}

        def watch(frame: types.FrameType, event: str, arg: object) -> None:
            if frame.f_code.co_name != "__init__":
                return
            given = inspect.getargvalues(frame)
            if not given.args or not is_own(owner := given.locals[given.args[0]]):
                return
            arguments = {n: given.locals[n] for n in (*given.args[1:], given.varargs) if n}
            arguments |= given.locals[given.keywords] if given.keywords else {}
            if type(owner) is self.cls:
                found.append(arguments)
            if isinstance(owner, torch.nn.Module):
                raise _Reached
            if not frame.f_code.co_filename.startswith("<"):  # Not a dataclass's own.
                made.setdefault(id(owner), (owner, arguments))

        def as_calls(value: object) -> object:
            if isinstance(value, list | tuple) and type(value) in (list, tuple):
                return type(value)(map(as_calls, value))
            if id(value) not in made:
                return value
            return Call(type(value), {n: as_calls(v) for n, v in made[id(value)][1].items()})

        before = sys.gettrace()
        with quietly(), contextlib.suppress(_Reached, Exception):
            sys.settrace(watch)
            try:
                maker(**{n: v for n, v in keywords.items() if not _FETCHING.search(n)})
            finally:
                sys.settrace(before)
        return [{name: as_calls(value) for name, value in each.items()} for each in found]

    def _misfit(self, arguments: Arguments) -> float:
        """The share of the sizes and classes in these that the model does not have."""
        held = self.pool.contents
        values = [each for each in _leaves(arguments, 4) if type(each) is int or is_layer(each)]
        return sum(each not in held for each in values) / (len(values) or 1)


def _mentions(call: ast.Call, name: str) -> bool:
    """Whether this calls the name, or passes it, as `create("name", width=8)` does."""
    return name in re.findall(r"\w+", " ".join(map(ast.unparse, [call.func, *call.args[:2]])))


def is_layer(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


def _leaves(value: object, depth: int) -> Iterator[object]:
    if isinstance(value, (*PLAIN, type)) or not depth:
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each, depth - 1)
    else:
        yield from _leaves(getattr(value, "__dict__", None), depth)


def _users_files() -> dict[str, Scope]:
    """The files that are running, and the modules that were imported from beside them."""
    scopes: dict[str, Scope] = {}
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("bridge."):
            scopes.setdefault(frame.f_code.co_filename, {**frame.f_globals, **frame.f_locals})
        frame = frame.f_back
    libraries = (sys.prefix + os.sep + "lib", os.path.dirname(os.__file__))
    folders = {os.path.dirname(file) for file in scopes if not file.startswith(libraries)}
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is types.ModuleType else {}
        if isinstance(file := names.get("__file__"), str) and os.path.dirname(file) in folders:
            scopes.setdefault(file, names)
    return scopes


def _makers(cls: type, home: Scope) -> dict[str, Callable[..., object]]:
    """The functions in the class's file that take only options, and return one of it."""
    functions = [n for n in parsed_file(file_of(cls)).body if isinstance(n, ast.FunctionDef)]
    returned = {each.name: _returned_names(each) for each in functions}
    names = {cls.__name__}
    while more := {name for name, used in returned.items() if used & names} - names:
        names |= more
    found: dict[str, Callable[..., object]] = {}
    for each in functions:
        function = home.get(each.name)
        if each.name in names and each.args.kwarg and inspect.isfunction(function):
            *options, _ = inspect.signature(function).parameters.values()
            if not any(
                p.default is p.empty or (p.default and _FETCHING.search(p.name)) for p in options
            ):
                found[each.name] = function
    return found


@functools.lru_cache(maxsize=1024)
def _returned_names(function: ast.FunctionDef) -> set[str]:
    """What is called, or passed, in the calls whose results it returns."""
    nodes = list(ast.walk(function))
    values = [n.value for n in nodes if isinstance(n, ast.Return)]
    variables = {each.id for each in values if isinstance(each, ast.Name)}
    values += [
        n.value
        for n in nodes
        if isinstance(n, ast.Assign)
        if ast.unparse(n.targets[0]) in variables
    ]
    parts = [part for v in values if isinstance(v, ast.Call) for part in (v.func, *v.args)]
    return {each.id for each in parts if isinstance(each, ast.Name)}


def _is_settings(cls: object) -> bool:
    """Whether this is a class that only holds values: a dataclass, or one with no other method."""
    if not isinstance(cls, type) or is_layer(cls) or records.is_configuration(cls):
        return False
    methods = {name for name, each in vars(cls).items() if inspect.isfunction(each)}
    return dataclasses.is_dataclass(cls) or methods - {"__repr__"} == {"__init__"}


def _keywords(call: ast.Call, scope: Scope) -> Arguments:
    found: Arguments = {}
    for keyword in call.keywords:
        with contextlib.suppress(Exception):
            value = _value(keyword.value, scope)
            if keyword.arg:
                found[keyword.arg] = value
            elif isinstance(value, dict):
                found |= value
    return found


def _value(node: ast.expr, scope: Scope) -> object:
    """Of an expression that can be read without running anything."""
    if isinstance(node, ast.Name):
        return scope[node.id]
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, scope), node.attr)
    if isinstance(node, ast.Subscript):
        held, key = _value(node.value, scope), _value(node.slice, scope)
        if type(held) is dict:
            return held[key]
        if type(held) is list and isinstance(key, int):
            return held[key]
    if isinstance(node, ast.Call) and _is_settings(cls := _value(node.func, scope)):
        assert isinstance(cls, type)
        args = zip(parameters_of(cls), (_value(each, scope) for each in node.args), strict=False)
        return Call(cls, dict(args) | _keywords(node, scope))
    if isinstance(node, ast.List | ast.Tuple):
        items = [_value(each, scope) for each in node.elts]
        return items if isinstance(node, ast.List) else tuple(items)
    return ast.literal_eval(node)
