"""Equinox."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from bridge._core.registry import require

require("equinox", "equinox")

import equinox as eqx
import jax

from bridge._core.backend import (
    Backend,
    Call,
    Native,
    Parts,
    RunningStatistic,
    call_with_key,
    entry_point,
    signature_of,
    with_key,
)
from bridge._core.errors import BridgeTypeError, BridgeValueError, listing
from bridge._core.inside import arrays_of, structure_of
from bridge._core.leaves import is_array, spec_of
from bridge._core.model import Model
from bridge._core.param import BaseParam
from bridge._core.path import Keys, write
from bridge._core.tree import Builder, Rule, Scope, Walker, in_mode, path_key
from bridge._core.types import NativeModel, PyTree


def is_index(node: object) -> TypeGuard[eqx.nn.StateIndex]:
    return isinstance(node, eqx.nn.StateIndex)


def _walk_index(walker: Walker, index: eqx.nn.StateIndex, path: Keys, scope: Scope) -> Builder:
    scope = scope if scope.collection not in (None, "params") else Scope("state")
    indices = walker.notes.get("indices")
    if indices is None:  # There is no `State`, so the initial value is the state.
        return walker.node(index, lambda key, child: walker.walk(child, path, scope))
    indices.setdefault(index.marker, []).append((path, scope))
    return walker.node(index, lambda key, child: walker.constant(child))


def _walk_batch_norm(walker: Walker, layer: eqx.nn.BatchNorm, path: Keys, scope: Scope) -> Builder:
    statistics = Scope("batch_stats")
    return walker.node(
        layer,
        lambda key, child: walker.walk(
            child, (*path, key), statistics if is_index(child) else scope
        ),
    )


def _with_switch(rule: Rule | None) -> Rule:
    """For a layer that has a mode, which is then set inside any other tree too."""

    def walk(walker: Walker, layer: eqx.Module, path: Keys, scope: Scope) -> Builder:
        if "mode" in walker.notes:
            layer = _switched(layer, walker.notes["mode"])
        if rule is not None:
            return rule(walker, layer, path, scope)
        return walker.node(layer, lambda key, child: walker.walk(child, (*path, key), scope))

    return walk


def _walk_shared(walker: Walker, shared: eqx.nn.Shared, path: Keys, scope: Scope) -> Builder:
    start = len(walker.entries)
    builder = walker.node(shared, lambda key, child: walker.walk(child, (*path, key), scope))
    positions = {walker.entries[i].path: i for i in range(start, len(walker.entries))}

    def leaves(tree: PyTree) -> list[tuple[Keys, object]]:
        found, _ = jax.tree_util.tree_flatten_with_path(tree)
        return [((*path, "pytree", *map(path_key, keys)), leaf) for keys, leaf in found]

    # With a new object for each array, `id` shows where `Shared` puts it.
    tagged = jax.tree.map(lambda x: spec_of(x) if is_array(x) else x, shared)
    stored = {id(leaf): keys for keys, leaf in leaves(tagged.pytree) if keys in positions}
    try:
        filled = tagged()
    except (AttributeError, TypeError):
        return builder  # `get` computes its value, so the other place is no path to the weight.
    for keys, leaf in leaves(filled):
        if stored.get(id(leaf), keys) != keys:
            walker.add_alias(positions[stored[id(leaf)]], keys)
    return builder


def _walk_state(walker: Walker, state: eqx.nn.State) -> Builder:
    indices = walker.notes["indices"]
    values, markers = state.tree_flatten()
    if missing := [write(places[0][0]) for m, places in indices.items() if m not in markers]:
        raise BridgeValueError(
            f"The State has no entry for {listing(missing)}, so it belongs to another module. "
            "Use the pair that eqx.nn.make_with_state returned."
        )
    walker.key.append(markers)
    builders = []
    for number, (marker, value) in enumerate(zip(markers, values, strict=True)):
        (path, scope), *others = indices.get(marker, [(("state", number), Scope("state"))])
        start = len(walker.entries)
        builders.append(walker.walk(value, path, scope))
        for i in range(start, len(walker.entries)):
            for other, _ in others:
                walker.add_alias(i, (*other, *walker.entries[i].path[len(path) :]))
    return lambda arrays, holders: eqx.nn.State.tree_unflatten(
        markers, [builder(arrays, holders) for builder in builders]
    )


def _indices(module: eqx.Module) -> list[eqx.nn.StateIndex]:
    return [leaf for leaf in jax.tree.leaves(module, is_leaf=is_index) if is_index(leaf)]


def _call_with_state(
    function: Callable[..., Any], call: Call, state: eqx.nn.State
) -> tuple[Any, eqx.nn.State]:
    names = list(signature_of(function).parameters)
    args, kwargs = list(call.args), dict(with_key(signature_of(function, without="state"), call))
    if "state" not in names:
        args.append(state)
    elif call.gives(signature_of(function), "state"):
        args.insert(names.index("state"), state)
    else:
        kwargs["state"] = state
    result = function(*args, **kwargs)
    returned = result if isinstance(result, tuple) else (result,)
    states = [item for item in returned if isinstance(item, eqx.nn.State)]
    if len(states) == 1:
        rest = tuple(item for item in returned if item is not states[0])
        return rest[0] if len(rest) == 1 else rest or None, states[0]
    try:
        state.tree_flatten()  # A State that has been updated refuses any further use.
    except ValueError:
        raise BridgeValueError(
            "The module updated its State but did not return it. Return (output, state)."
        ) from None
    return result, state


def _takes_state(function: Callable[..., Any], call: Call) -> bool:
    """Whether there is room for a State: a method such as `encode` may not use one."""
    signature = signature_of(function)
    if "state" in signature.parameters:
        return True
    return any(
        p.kind is p.VAR_POSITIONAL
        or (p.name != "key" and p.default is p.empty and not call.gives(signature, p.name))
        for p in signature.parameters.values()
        if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
    )


class EquinoxBackend(Backend):
    name = "equinox"
    _stores_mode = True

    def accepts(self, obj: object, *held: PyTree) -> bool:
        if held:
            # With a tree, a module without arrays is a function, such as eqx.filter_jit makes.
            return isinstance(held[0], eqx.nn.State) or (
                isinstance(obj, eqx.Module) and any(map(is_array, jax.tree.leaves(obj)))
            )
        return isinstance(obj, eqx.Module) or _is_pair(obj)

    def split(self, obj: NativeModel, *held: PyTree) -> Parts:
        if not held and _is_pair(obj):
            obj, held = obj[0], obj[1:]
        if held and not (len(held) == 1 and isinstance(held[0], eqx.nn.State)):
            raise BridgeTypeError(
                "An Equinox module holds its own weights. Use view(module), or "
                f"view(module, state) with an eqx.nn.State, not a {type(held[0]).__name__}."
            )
        walker = Walker()
        if not held:
            return walker.parts([walker.walk(obj)])
        walker.notes["indices"] = {}
        return walker.parts([walker.walk(obj), _walk_state(walker, held[0])])

    def unwrap(self, native: Native) -> NativeModel:
        return native if len(native) == 2 else native[0]

    def signature(self, native: Native, method: str | None) -> inspect.Signature:
        function = _bound(native[0], method)
        return signature_of(function, without="state" if _indices(native[0]) else "")

    def set_mode(self, native: Native, mode: str) -> Native:
        return in_mode(_switched(native[0], mode), mode), *native[1:]

    def call(self, native: Native, call: Call) -> tuple[Any, Native]:
        module, *held = native
        function = _bound(module, call.method)
        own_state = any(isinstance(x, eqx.nn.State) for x in (*call.args, *call.kwargs.values()))
        if own_state and held:
            raise BridgeTypeError("This view carries its State. Call it without one.")
        indices = [] if held or own_state else _indices(module)
        if not (held or indices) or not _takes_state(function, call):
            return call_with_key(function, signature_of(function), call), native
        if held:
            output, state = _call_with_state(function, call, held[0])
            return output, (module, state)
        try:
            state = eqx.nn.State(module)
        except ValueError as error:
            raise BridgeValueError(
                f"{type(module).__name__} keeps state outside itself. Use view(module, state), "
                "with the pair that eqx.nn.make_with_state returned."
            ) from error
        output, state = _call_with_state(function, call, state)
        values = [state.get(index) for index in indices]
        return output, (eqx.tree_at(lambda m: [i.init for i in _indices(m)], module, values),)

    def statistics(self, model: Model) -> Sequence[RunningStatistic]:
        found, _ = jax.tree_util.tree_flatten_with_path(
            structure_of(model).native(arrays_of(model))[0],
            is_leaf=lambda node: isinstance(node, eqx.nn.BatchNorm),
        )
        statistics = []
        for keys, layer in found:
            if not isinstance(layer, eqx.nn.BatchNorm):
                continue
            path = tuple(map(path_key, keys))
            for i in (0, 1):  # The mean, then the variance.
                value = write((*path, f"{layer.mode}_state_index", i))
                if layer.mode == "batch":
                    counter = write((*path, "batch_counter"))
                    statistic = RunningStatistic(value, value, counter, momentum=layer.momentum)
                else:
                    flag = write((*path, "ema_first_time_index"))
                    statistic = RunningStatistic(value, first_time=flag)
                if value in model:
                    statistics.append(statistic)
        return statistics

    def _rule(self, kind: type) -> Rule | None:
        rules: dict[type, Rule] = {
            eqx.nn.StateIndex: _walk_index,
            eqx.nn.BatchNorm: _walk_batch_norm,
            eqx.nn.Shared: _walk_shared,
        }
        found = (rule for base, rule in rules.items() if issubclass(kind, base))
        rule = next(found, getattr(kind, "_bridge_rule", None))
        fields = dataclasses.fields(kind) if issubclass(kind, eqx.Module) else ()
        has_switch = any(f.name == "inference" and not f.metadata.get("static") for f in fields)
        return _with_switch(rule) if has_switch else rule

    def _host(self, model: Model, name: str | None, rngs: object) -> NativeModel:
        from bridge._backends.equinox.host import host

        return host(model)

    def _guest(self, obj: NativeModel, *held: PyTree) -> Model | None:
        obj, *rest = obj if _is_pair(obj) else (obj, *held)
        return obj._bridge_guest(*rest) if hasattr(type(obj), "_bridge_guest") else None


def _bound(module: NativeModel, method: str | None) -> Callable[..., Any]:
    function = entry_point(module, method)
    # A module's own signature is that of its constructor.
    return entry_point(module, "__call__") if function is module else function


def _is_pair(obj: object) -> bool:
    return type(obj) is tuple and len(obj) == 2 and isinstance(obj[1], eqx.nn.State)


def _switched(original: PyTree, mode: str) -> PyTree:
    def is_holder(node: object) -> bool:
        return isinstance(node, BaseParam)

    switched = eqx.nn.inference_mode(original, mode == "eval")
    # `inference_mode` copies every node, which would separate a tied bridge.Param.
    return jax.tree.map(
        lambda new, old: old if is_holder(old) else new, switched, original, is_leaf=is_holder
    )


BACKENDS = {"equinox": EquinoxBackend()}
