"""stax as a fifth framework: `bridge.view((init, apply), params)`."""

import inspect
from typing import Any

import bridge


class StaxBackend(bridge.Backend):
    name = "stax"

    def accepts(self, obj: Any, *held: Any) -> bool:
        return type(obj) is tuple and len(obj) == 2 and all(map(callable, obj)) and len(held) == 1

    def signature(self, native: Any, method: str | None) -> inspect.Signature:
        return inspect.signature(lambda inputs, train=False: None)

    def call(self, native: Any, call: bridge.Call) -> tuple[Any, Any]:
        (_, apply), params = native
        if call.method is not None:
            raise AttributeError(f"A stax layer has no method {call.method!r}.")
        return apply(params, *call.args, rng=call.single_key(), **call.kwargs), native
