"""Functions transformed by `bridge.context`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from bridge._authoring.scoped_dict import ScopedDict
from bridge._authoring.transform import Transformed, TransformedWithState
from bridge._core.backend import Backend, Call, Native, Parts, entry_point, signature_of
from bridge._core.errors import BridgeAttributeError, BridgeTypeError
from bridge._core.path import Key, Keys, parse_leniently
from bridge._core.tree import Builder, Rule, Scope, Walker
from bridge._core.types import NativeModel, PyTree


def _walk_scoped(walker: Walker, values: PyTree, path: Keys, scope: Scope) -> Builder:
    def visit(key: Key, value: PyTree) -> Builder:
        keys, collection = parse_leniently(str(key).removeprefix(".").removesuffix("."))
        return walker.walk(
            value, (*path, *keys), scope._replace(collection=collection or scope.collection)
        )

    return walker.node(values, visit)


class ContextBackend(Backend):
    name = "context"

    def accepts(self, obj: object, *held: PyTree) -> bool:
        return isinstance(obj, Transformed | TransformedWithState)

    def split(self, obj: NativeModel, *held: PyTree) -> Parts:
        most = 2 if isinstance(obj, TransformedWithState) else 1
        if not 1 <= len(held) <= most or not all(isinstance(tree, Mapping) for tree in held):
            raise BridgeTypeError(
                "A transformed function is viewed with what its init returned: view(f, "
                "result.params), or view(f, result.params, result.states) with state."
            )
        walker = Walker()
        builders = [walker.constant(obj)]
        for tree, collection in zip(held, ("params", "state"), strict=False):
            builders.append(_walk_scoped(walker, tree, (), Scope(collection, numbers=True)))
        return walker.parts(builders)

    def signature(self, native: Native, method: str | None) -> inspect.Signature:
        if method is not None:
            raise BridgeAttributeError(
                f"A transformed function has no method {method!r}. Transform the other function "
                "and view it with the same params."
            )
        return signature_of(entry_point(native[0].function, None))

    def call(self, native: Native, call: Call) -> tuple[Any, Native]:
        self.signature(native, call.method)
        function, params, *states = native
        if isinstance(function, Transformed):
            result = function.apply(params, call.single_key(), *call.args, **call.kwargs)
            return result.fn_val, native
        given = states[0] if states else {}
        output, new = function.apply(params, given, call.single_key(), *call.args, **call.kwargs)
        new = new if isinstance(given, ScopedDict) else new.to_dict()
        return output, (function, params, new) if states else native

    def _methods(self, native: Native) -> list[str]:
        return []

    def _rule(self, kind: type) -> Rule | None:
        return _walk_scoped if kind is ScopedDict else None


BACKENDS = {"context": ContextBackend()}
