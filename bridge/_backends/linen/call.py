"""Calling a Linen module: its streams, its mutable collections and its sown values."""

from __future__ import annotations

import dataclasses
import re
import zlib
from collections.abc import Mapping
from inspect import Signature
from typing import Any

import jax
from flax import errors
from flax.core import DenyList, FrozenDict, freeze
from flax.core.scope import CollectionFilter
from flax.linen import Module

from bridge._core import modes
from bridge._core.backend import Call, entry_point, signature_of
from bridge._core.errors import BridgeValueError, MissingKeyError
from bridge._core.invoking import with_any_key
from bridge._core.rehearsing import rehearsal
from bridge._core.types import Array, PyTree

Variables = Mapping[str, PyTree]  # By collection.

_ON_REQUEST = ("intermediates", "perturbations")
_MISSING = (
    errors.ScopeCollectionNotFound,
    errors.ScopeParamNotFoundError,
    errors.ScopeVariableNotFoundError,
)


def _this_call_only(old: PyTree, new: PyTree) -> PyTree:
    """`new` without the values that earlier calls sowed."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {key: _this_call_only(old.get(key), value) for key, value in new.items()}
    if type(old) is tuple and type(new) is tuple and len(new) > len(old):
        return new[len(old) :]
    return new


def _stream_key(call: Call, name: str) -> Array | None:
    key = call.stream(name)
    if key is None or name == "dropout" or (isinstance(call.key, Mapping) and name in call.key):
        return key
    # Linen derives nothing from a stream's name, so two streams would draw the same numbers.
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


def call_module(module: Module, variables: Variables, call: Call) -> tuple[Any, Variables]:
    if call.method is None or not hasattr(type(module), "_bridge_guest"):
        entry_point(module, call.method)
    function = getattr(type(module), call.method or "__call__", None)
    signature = signature_of(function, skip=1) if function else Signature()
    flags = modes.given_flags(signature, call)
    module, call = _through_fields(module, call, signature, flags)
    given = {name: tree for name, tree in variables.items() if name != "intermediates"}
    output, written = _apply(module, given, call, _read_only(module, given, call, flags))
    if isinstance(call, modes.EvalCall) and not modes.overrules(flags, "eval"):
        for name in written.keys() - given.keys() - {"cache", *_ON_REQUEST, *(call.mutable or ())}:
            _check_not_made_up(module, {**given, **written}, call, name)
    after = dict(given)
    after.update({n: _this_call_only(given.get(n), tree) for n, tree in written.items() if tree})
    return output, freeze(after) if isinstance(variables, FrozenDict) else after


def _through_fields(
    module: Module, call: Call, signature: Signature, flags: Mapping[str, object]
) -> tuple[Module, Call]:
    """Pass each flag that is also a set field through the field, since Linen refuses both."""
    doubled: dict[str, Any] = {
        name: value
        for name, value in flags.items()
        if name in module.__dataclass_fields__ and getattr(module, name) is not None
        if name in signature.parameters and signature.parameters[name].default is None
    }
    if not doubled:
        return module, call
    names = dict(enumerate(modes.positional_names(signature)))
    args = tuple(None if names.get(i) in doubled else arg for i, arg in enumerate(call.args))
    kwargs = {name: value for name, value in call.kwargs.items() if name not in doubled}
    return module.clone(**doubled), dataclasses.replace(call, args=args, kwargs=kwargs)


def _read_only(
    module: Module, variables: Variables, call: Call, flags: Mapping[str, object]
) -> set[str]:
    """The collections to offer as immutable, since a module may take mutable ones for training."""
    in_eval = isinstance(call, modes.EvalCall)
    if modes.overrules(flags, "eval") or not (in_eval or modes.WHOLE_MODE.intersection(flags)):
        return set()
    if not in_eval or call.mutable is not None:
        return {"batch_stats"}
    others = variables.keys() - {"params", "batch_stats", "cache", *_ON_REQUEST}
    return {"batch_stats", *(name for name in others if _is_read(module, variables, call, name))}


def _check_not_made_up(module: Module, variables: Variables, call: Call, collection: str) -> None:
    """A new collection may be sown, or a cache. One that is only read stands in for lost arrays."""

    def again() -> Variables:
        return _apply(module, variables, with_any_key(call), {collection})[1]

    if not (variables[collection] and _is_read(module, variables, call, collection)):
        return
    try:
        with rehearsal():
            written = jax.eval_shape(again)
    except Exception:  # A cache may take other inputs once it exists.
        return
    if collection not in written:
        raise BridgeValueError(
            f'The module reads the collection "{collection}", which its variables lack. View it '
            "with all that module.init returned, or name it in view(mutable=...) to have it made."
        )


def _is_read(module: Module, variables: Variables, call: Call, collection: str) -> bool:
    """Whether the call needs the collection. One that is only sown must stay mutable."""
    rest = {name: tree for name, tree in variables.items() if name != collection}

    def without() -> None:
        _apply(module, rest, with_any_key(call), set(), forbidden=(collection,))

    try:
        with rehearsal():
            jax.eval_shape(without)
    except Exception:
        return True
    return False


def _apply(
    module: Module,
    variables: Variables,
    call: Call,
    read_only: set[str],
    forbidden: tuple[str, ...] = (),
) -> tuple[Any, Variables]:
    """Run the module. A collection in `read_only` becomes mutable if it is written regardless."""
    names = ["dropout", *(call.key if isinstance(call.key, Mapping) else ())]

    def run(bound: Module) -> Any:  # Keeps the caller's keywords apart from those of `apply`.
        return getattr(bound, call.method or "__call__")(*call.args, **call.kwargs)

    while True:
        rngs: PyTree = {name: key for name in names if (key := _stream_key(call, name)) is not None}
        denied = ("params", *forbidden, *sorted(read_only))
        mutable: CollectionFilter = DenyList((*denied, *_ON_REQUEST))
        if call.mutable is not None:
            mutable = sorted(call.mutable.difference(denied))
        try:
            return module.apply(variables, rngs=rngs, mutable=mutable, method=run)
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
            written = {name for name in read_only if f'collection "{name}"' in str(error)}
            if not written:
                raise BridgeValueError(
                    f"The call wrote to a collection that it may not: {error} A call never changes "
                    "params; add any other collection to view(mutable=...)."
                ) from error
            read_only = read_only - written
        except _MISSING as error:
            raise BridgeValueError(
                f"The module needs an array that its variables lack: {error} View it with all "
                "that module.init returned."
            ) from error
