"""Plain pytrees, path-keyed dicts, and functions of a tree."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from bridge._core.backend import (
    Backend,
    Call,
    Native,
    Parts,
    call_with_key,
    entry_point,
    signature_of,
)
from bridge._core.errors import BridgeAttributeError, BridgeTypeError
from bridge._core.inside import arrays_of, structure_of, switched
from bridge._core.leaves import is_array
from bridge._core.model import Model
from bridge._core.path import Key, Keys, parse_leniently
from bridge._core.tree import Builder, Rule, Scope, Walker, in_mode, one_level
from bridge._core.types import NativeModel, PyTree


def _is_leaf(value: object) -> bool:
    return not isinstance(value, dict) and one_level(value)[1].node_data() is None


def _walk_model(walker: Walker, model: Model, path: Keys, scope: Scope) -> Builder:
    if "mode" in walker.notes:
        model = switched(model, walker.notes["mode"])
    structure = structure_of(model)
    parts = Parts(structure.layout.entries, arrays_of(model), structure)
    return walker.embed(parts, path, lambda arrays: Model(structure, arrays))


class PytreeBackend(Backend):
    name = "pytree"

    def accepts(self, obj: object, *held: PyTree) -> bool:
        if not held and callable(obj) and _is_leaf(obj):
            raise BridgeTypeError(
                f"{getattr(obj, '__name__', type(obj).__name__)} is code without weights. Give "
                "both, as in view(function, tree); pass a Haiku function through hk.transform "
                "first, and make an instance of a class."
            )
        return not held and (is_array(obj) or not _is_leaf(obj))

    def signature(self, native: Native, method: str | None) -> inspect.Signature:
        return signature_of(entry_point(native[0], method))

    def call(self, native: Native, call: Call) -> tuple[Any, Native]:
        function = entry_point(native[0], call.method)
        return call_with_key(function, signature_of(function), call), native

    def set_mode(self, native: Native, mode: str) -> Native:
        return (*native[:-1], in_mode(native[-1], mode))

    def _rule(self, kind: type) -> Rule | None:
        return _walk_model if kind is Model else None


class PathsBackend(PytreeBackend):
    """A flat mapping whose keys are written paths, as `get_arrays` returns."""

    name = "paths"

    def accepts(self, obj: object, *held: PyTree) -> bool:
        return (
            not held
            and isinstance(obj, Mapping)
            and bool(obj)
            and all(isinstance(k, str) and (is_array(v) or _is_leaf(v)) for k, v in obj.items())
        )

    def split(self, obj: NativeModel, *held: PyTree) -> Parts:
        if held or not isinstance(obj, Mapping) or not all(isinstance(k, str) for k in obj):
            raise BridgeTypeError("The paths backend takes one mapping with string keys.")
        walker = Walker()

        def visit(name: Key, value: PyTree) -> Builder:
            keys, collection = parse_leniently(str(name))
            return walker.walk(value, keys, Scope(collection))

        return walker.parts([walker.node(dict(obj) if _is_leaf(obj) else obj, visit)])


class FunctionBackend(PytreeBackend):
    name = "function"

    def accepts(self, obj: object, *held: PyTree) -> bool:
        return callable(obj) and len(held) == 1

    def signature(self, native: Native, method: str | None) -> inspect.Signature:
        if method is not None and not hasattr(native[0], method):
            raise BridgeAttributeError(
                f"This model is one function, so it has no method {method!r}. View the other "
                "function with the same tree."
            )
        return signature_of(entry_point(native[0], method), skip=1)

    def call(self, native: Native, call: Call) -> tuple[Any, Native]:
        signature = self.signature(native, call.method)
        function = functools.partial(entry_point(native[0], call.method), native[1])
        return call_with_key(function, signature, call), native


BACKENDS = {b.name: b for b in (PytreeBackend(), PathsBackend(), FunctionBackend())}
