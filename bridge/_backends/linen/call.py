"""Calling a Linen module: its streams, its mutable collections and its sown values."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from typing import Any

import jax
from flax import errors
from flax.core import DenyList, FrozenDict, freeze

from bridge._core.backend import Call, entry_point, signature_of
from bridge._core.calling import MODE_FLAGS
from bridge._core.errors import BridgeValueError, MissingKeyError

_ON_REQUEST = ("intermediates", "perturbations")


def _this_call_only(old: Any, new: Any) -> Any:
    """`new` without the values that earlier calls sowed."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {key: _this_call_only(old.get(key), value) for key, value in new.items()}
    if type(old) is tuple and type(new) is tuple and len(new) > len(old):
        return new[len(old) :]
    return new


def _stream_key(call: Call, name: str) -> Any:
    key = call.stream(name)
    if key is None or name == "dropout" or (isinstance(call.key, Mapping) and name in call.key):
        return key
    # Linen derives nothing from a stream's name, so two streams would draw the same numbers.
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


def call_module(module: Any, variables: Any, call: Call) -> tuple[Any, Any]:
    if call.method is None or not hasattr(type(module), "_bridge_guest"):
        entry_point(module, call.method)
    # A flag that is also a field is passed through the field, since Linen refuses to have both.
    doubled = {
        name: value
        for name, value in call.kwargs.items()
        if name in MODE_FLAGS and name in module.__dataclass_fields__
        if getattr(module, name) is not None and getattr(module, name) == value
        if _is_optional(module, call.method, name)
    }
    kwargs = {name: value for name, value in call.kwargs.items() if name not in doubled}
    mutable = DenyList(("params", *_ON_REQUEST)) if call.mutable is None else list(call.mutable)
    given = {name: tree for name, tree in variables.items() if name != "intermediates"}
    names = ["dropout", *(call.key if isinstance(call.key, Mapping) else ())]

    def run(bound: Any) -> Any:  # Keeps the caller's keywords apart from those of `apply`.
        return getattr(bound, call.method or "__call__")(*call.args, **kwargs)

    while True:
        rngs = {name: key for name in names if (key := _stream_key(call, name)) is not None}
        try:
            output, written = module.apply(given, rngs=rngs, mutable=mutable, method=run)
            break
        except errors.InvalidRngError as error:
            # Streams are found by asking: Linen's own fallback to `params` is not split by nn.scan.
            asked = re.search(r'needs PRNG for "(.*?)"', str(error))
            if asked is None:
                raise
            if asked[1] in rngs or call.stream(asked[1]) is None:
                raise MissingKeyError(
                    f"This call draws from the random stream {asked[1]!r}, but has no key for it. "
                    "Pass key=jax.random.key(0), or use model.eval() if this is dropout."
                ) from error
            names.append(asked[1])
        except errors.ModifyScopeVariableError as error:
            raise BridgeValueError(
                f"The call wrote to a collection that it may not: {error} A call never changes "
                "params; add any other collection to view(mutable=...)."
            ) from error
        except (errors.ScopeCollectionNotFound, errors.ScopeParamNotFoundError) as error:
            raise BridgeValueError(
                f"The module needs an array that its variables lack: {error} View it with all "
                "that module.init returned."
            ) from error
    after = dict(given)
    after.update({n: _this_call_only(given.get(n), tree) for n, tree in written.items() if tree})
    return output, freeze(after) if isinstance(variables, FrozenDict) else after


def _is_optional(module: Any, method: str | None, name: str) -> bool:
    function = getattr(type(module), method or "__call__", None)
    parameter = signature_of(function).parameters.get(name) if function else None
    return parameter is not None and parameter.default is None
