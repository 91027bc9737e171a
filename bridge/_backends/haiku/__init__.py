"""Haiku. Bare params are read without importing it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from bridge._core.backend import (
    Backend,
    Call,
    Native,
    Parts,
    RunningStatistic,
    entry_point,
    signature_of,
)
from bridge._core.errors import (
    BridgeAttributeError,
    BridgeTypeError,
    BridgeValueError,
    MissingKeyError,
    listing,
)
from bridge._core.inside import layout_of
from bridge._core.model import Model
from bridge._core.path import Key, Keys, write
from bridge._core.tree import Builder, Scope, Walker, path_key
from bridge._core.types import NativeModel, PyTree

_AVERAGES = ("mean_ema", "var_ema")
_WITH_STATE = ("TransformedWithState", "MultiTransformedWithState")
Apply = Callable[..., Any]  # A transformed function's `apply`, or one of several.


def _is_transformed(obj: object, *kinds: str) -> bool:
    hk = sys.modules.get("haiku")
    kinds = kinds or ("Transformed", "MultiTransformed", *_WITH_STATE)
    return hk is not None and isinstance(obj, tuple(getattr(hk, kind) for kind in kinds))


def _walk(walker: Walker, tree: PyTree, is_state: bool) -> Builder:
    if not isinstance(tree, Mapping) or not all(isinstance(m, Mapping) for m in tree.values()):
        raise BridgeTypeError(
            f"Haiku {'state' if is_state else 'params'} map each module to a dict of arrays, but "
            f"got a {type(tree).__name__} that does not. If init returned (params, state), "
            "pass the two separately: view(net, params, state)."
        )

    def visit(name: Key, module: PyTree) -> Builder:
        path: Keys = tuple(str(name).split("/"))
        collection = "params"
        if is_state:
            collection = "batch_stats" if path[-1] in _AVERAGES else "state"
        return walker.walk(module, path, Scope(collection, numbers=True))

    return walker.node(tree, visit)


def _apply_functions(net: NativeModel) -> dict[str, Apply]:
    found, _ = jax.tree_util.tree_flatten_with_path(net.apply)
    return {".".join(str(path_key(k)) for k in keys): function for keys, function in found}


def _apply_function(net: NativeModel, method: str | None) -> tuple[int, Apply]:
    """The position and `apply` function of an entry point. Of a tuple, the default is the first."""
    methods = _apply_functions(net)
    if method is None and (len(methods) == 1 or not isinstance(net.apply, Mapping)):
        method = next(iter(methods))
    if (method := "__call__" if method is None else method) not in methods:
        raise BridgeAttributeError(
            f"This Haiku function has no method {method!r}. With hk.multi_transform, choose one "
            f"with model.method(name). It has: {listing(filter(None, methods))}."
        )
    return list(methods).index(method), methods[method]


def _leading(net: NativeModel, apply: Apply) -> tuple[bool, bool]:
    """Whether `apply` takes state, and whether it takes a key."""
    has_state = _is_transformed(net, *_WITH_STATE)
    following = list(signature_of(apply).parameters)[2 if has_state else 1 :]
    return has_state, following[:1] == ["rng"]


class HaikuBackend(Backend):
    name = "haiku"

    def accepts(self, obj: object, *held: PyTree) -> bool:
        from bridge._backends.haiku.closures import is_untransformed

        if is_untransformed(obj) or isinstance(obj, sys.modules["haiku"].Module):
            raise BridgeTypeError(
                f"{getattr(obj, '__name__', type(obj).__name__)} is Haiku code that has not been "
                "transformed. Use view(hk.transform(f), params), or "
                "view(hk.transform_with_state(f), params, state)."
            )
        return _is_transformed(obj)

    def split(self, obj: NativeModel, *held: PyTree) -> Parts:
        walker = Walker()
        most = 2 if _is_transformed(obj, *_WITH_STATE) else 1
        if not _is_transformed(obj):
            trees, code = (obj, *held), []
        elif not 1 <= len(held) <= most:
            raise BridgeTypeError(
                "A transformed Haiku function is viewed with what its init returned: view(net, "
                f"params), or view(net, params, state) after transform_with_state. Got {len(held)}."
            )
        else:
            trees, code = held, [walker.constant(obj)]
        return walker.parts([*code, *(_walk(walker, t, i > 0) for i, t in enumerate(trees))])

    def unwrap(self, native: Native) -> NativeModel:
        trees = native[1:] if _is_transformed(native[0]) else native
        return trees[0] if len(trees) == 1 else trees

    def signature(self, native: Native, method: str | None) -> inspect.Signature:
        from bridge._backends.haiku.closures import method_signatures

        net = _code_of(native)
        position, apply = _apply_function(net, method)
        if _is_transformed(net, "MultiTransformed", "MultiTransformedWithState"):
            return method_signatures(net.init)[position]
        return signature_of(apply, skip=1 + sum(_leading(net, apply)))

    def call(self, native: Native, call: Call) -> tuple[Any, Native]:
        net = _code_of(native)
        params, *state = native[1:]
        _, apply = _apply_function(net, call.method)
        has_state, has_key = _leading(net, apply)
        leading = [params]
        if has_state:
            leading.extend(state or [{}])
        try:
            if has_key:
                leading.append(call.single_key())
            result = apply(*leading, *call.args, **call.kwargs)
        except ValueError as error:
            if "non-None PRNGKey" in str(error) and not isinstance(error, MissingKeyError):
                remedy = (
                    "Pass key=jax.random.key(0)"
                    if has_key
                    else "Drop hk.without_apply_rng and pass key="
                )
                raise MissingKeyError(
                    f"This call draws random numbers, but has no key for them. {remedy}, or use "
                    "model.eval() if the randomness is dropout."
                ) from error
            if str(error).startswith(("Unable to retrieve parameter", "No value for")):
                raise BridgeValueError(
                    f"The function needs an array that the view lacks: {error} View it with all "
                    "that its init returned."
                ) from error
            raise
        if not has_state:
            return result, native
        output, new_state = result
        if state and type(state[0]) is not dict:
            new_state = sys.modules["haiku"].data_structures.to_immutable_dict(new_state)
        return output, (net, params, new_state) if state or new_state else native

    def statistics(self, model: Model) -> Sequence[RunningStatistic]:
        state = {e.path for e in layout_of(model).entries if e.collection != "params"}
        names = ("average", "hidden", "counter")
        return [
            RunningStatistic(
                write(path), write((*path[:-1], "hidden")), write((*path[:-1], "counter"))
            )
            for path in sorted(state, key=write)
            if path[-1] == "average" and all((*path[:-1], name) in state for name in names)
        ]

    def _methods(self, native: Native) -> list[str]:
        names = _apply_functions(native[0]) if _is_transformed(native[0]) else ()
        return [name for name in names if name.isidentifier() and name[0] != "_"]

    def _host(self, model: Model, name: str | None, rngs: object) -> NativeModel:
        from bridge._backends.haiku.host import host

        return host(model, name)


def _code_of(native: Native) -> NativeModel:
    return native[0] if _is_transformed(native[0]) else entry_point(native[0], None)


BACKENDS = {"haiku": HaikuBackend()}
