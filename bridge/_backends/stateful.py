"""`Stateful` modules with their state tree."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from bridge._authoring.dataclass import is_struct
from bridge._authoring.state import State
from bridge._authoring.stateful import Stateful, locate, split_result, use_state
from bridge._core.backend import (
    Backend,
    Call,
    Native,
    Parts,
    call_with_key,
    entry_point,
    signature_of,
)
from bridge._core.errors import BridgeTypeError
from bridge._core.leaves import is_key
from bridge._core.tree import Scope, Walker
from bridge._core.types import NativeModel, PyTree


class StatefulBackend(Backend):
    name = "stateful"

    def accepts(self, obj: object, *held: PyTree) -> bool:
        return isinstance(obj, Stateful) and (bool(held) or not is_struct(obj))

    def split(self, obj: NativeModel, *held: PyTree) -> Parts:
        if len(held) != 1 or not isinstance(held[0], State):
            raise BridgeTypeError(
                f"{type(obj).__name__} holds no state. Use view(module, module.init(key))."
            )
        locate(obj, held[0])
        walker = Walker()
        builders = [walker.walk(obj), walker.walk(held[0], (), Scope("state", numbers=True))]
        for i, (entry, array) in enumerate(zip(walker.entries, walker.arrays, strict=True)):
            if is_key(array):
                walker.entries[i] = entry._replace(collection="rngs")
        return walker.parts(builders)

    def unwrap(self, native: Native) -> NativeModel:
        walker = Walker()
        walker.walk(native[0])
        return native if walker.arrays else native[1]

    def signature(self, native: Native, method: str | None) -> inspect.Signature:
        return signature_of(entry_point(native[0], method), skip=1)

    def call(self, native: Native, call: Call) -> tuple[Any, Native]:
        module, state = native
        signature = self.signature(native, call.method)
        method = use_state(entry_point(module, call.method or "__call__"))
        result = call_with_key(functools.partial(method, state), signature, call)
        aux, state = split_result(result, call.method or "__call__")
        return aux[0] if len(aux) == 1 else aux or None, (module, state)


BACKENDS = {"stateful": StatefulBackend()}
