"""Flax NNX."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from bridge._core.registry import require

require("flax.nnx", "flax")

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bridge._backends.nnx import filters, hijax, parts
from bridge._backends.nnx import graphdef as graphs
from bridge._core.backend import Backend, Call, Native, Parts, entry_point, signature_of
from bridge._core.errors import BridgeTypeError, BridgeValueError, MissingKeyError
from bridge._core.layout import Entry
from bridge._core.leaves import is_key
from bridge._core.model import Model
from bridge._core.modes import flags_for
from bridge._core.path import Keys, as_key, write
from bridge._core.tree import Builder, Rule, Scope, Walker
from bridge._core.types import Leaf, NativeModel, PyTree

Saved = list[tuple[nnx.Variable, PyTree]]  # Variables, with the values to put back after a call.

_NODES = (nnx.Pytree, nnx.Variable, nnx.State, *hijax.TYPES)


def _lend_keys(variables: parts.Variables, call: Call) -> Saved:
    """Reseed the stored streams for one call. Returns what to put back."""
    stored: Saved = []
    for path, variable in variables.items():
        if not isinstance(variable, nnx.RngKey | nnx.RngCount):
            continue
        key = call.stream(variable.get_metadata().get("tag", "default"))
        if key is None:
            continue
        old = graphs.raw_value(variable)
        stored.append((variable, old))
        if isinstance(variable, nnx.RngKey):
            key = key if is_key(key) else jax.random.wrap_key_data(jnp.asarray(key))
            key = jax.random.fold_in(key, zlib.crc32(write(map(as_key, path)).encode()))
            graphs.set_raw_value(variable, jax.random.split(key, old.shape) if old.shape else key)
        else:
            graphs.set_raw_value(variable, jnp.zeros_like(old))
    return stored


def _sown(variables: parts.Variables) -> dict[Keys, int]:
    """The length of each tuple-valued Variable, which is how `sow` stores."""
    values = {p: graphs.raw_value(v) for p, v in variables.items() if isinstance(v, nnx.Variable)}
    return {path: len(value) for path, value in values.items() if type(value) is tuple}


class NnxBackend(Backend):
    name = "nnx"
    _stores_mode = True

    def accepts(self, obj: NativeModel, *held: PyTree) -> bool:
        if type(obj) in (list, tuple, dict) and obj and not held:
            # Modules that are walked together keep the ties between them.
            return all(isinstance(x, _NODES) for x in (obj.values() if type(obj) is dict else obj))
        return isinstance(obj, _NODES)

    def split(self, obj: NativeModel, *held: PyTree) -> Parts:
        if held:
            raise BridgeTypeError("An NNX module holds its own weights. Use view(module) alone.")
        return parts.split(obj)

    def merge(self, static: parts.Graph, arrays: Sequence[Leaf]) -> Native:
        return static.build(arrays)

    def _arrays_if_unchanged(self, native: Native) -> Sequence[Leaf] | None:
        return native.arrays_if_unchanged() if isinstance(native, parts.Built) else None

    def signature(self, native: Native, method: str | None) -> inspect.Signature:
        return signature_of(entry_point(native[0], method))

    def set_mode(self, native: Native, mode: str) -> Native:
        root = native[0]
        nodes = [node for _, node in nnx.iter_graph(root)]
        for node in nodes:
            _set_view(node, mode)
        # Last, since a module's own `train` may keep some of its layers in eval mode.
        for node in [root] if isinstance(root, nnx.Module) else nodes:
            if isinstance(node, nnx.Module):
                getattr(node, mode)()
        return native

    def _frozen_flags(self, native: Native, mode: str) -> Collection[str]:
        flags = flags_for(mode, ("deterministic", "use_running_average"))
        assert isinstance(native, parts.Built)
        modules = [node for node in native.nodes if isinstance(node, nnx.Module)]
        return {
            name
            for name, value in flags.items()
            if any(vars(module).get(name) is (not value) for module in modules)
        }

    def call(self, native: Native, call: Call) -> tuple[Any, Native]:
        with hijax.plain_by_default():
            return self._call(native, call)

    def _call(self, native: Native, call: Call) -> tuple[Any, Native]:
        (module,) = native
        function, kwargs = entry_point(module, call.method), call.kwargs
        assert isinstance(native, parts.Built)
        before = native.watch()
        stored: Saved = []
        if call.key is not None:
            stored = _lend_keys(before, call)
            signature = signature_of(function)
            if "rngs" in signature.parameters and not call.gives(signature, "rngs"):
                streams: PyTree = (
                    call.key if isinstance(call.key, Mapping) else {"default": call.key}
                )
                kwargs = {**kwargs, "rngs": nnx.Rngs(**streams)}
        lent = {id(variable) for variable, _ in stored}
        # A stream that key= does not name must not advance, or its draws would ignore the key.
        unserved = {
            path: graphs.raw_value(variable)
            for path, variable in (before.items() if call.key is not None else ())
            if isinstance(variable, nnx.RngCount) and id(variable) not in lent
        }
        # `sow` appends, so what earlier calls left is emptied now, or cut off afterwards.
        lengths = _sown(before)
        stale = {p: v for p, v in before.items() if isinstance(v, nnx.Intermediate)}
        for path in stale.keys() & lengths.keys():
            graphs.set_raw_value(stale[path], ())
            lengths[path] = 0
        fixed = {p: graphs.raw_value(v) for p, v in stale.items() if p not in lengths}
        stored += _reparametrised(module, before)

        output = function(*call.args, **kwargs)

        for variable, value in stored:
            graphs.set_raw_value(variable, value)
        for path, count in unserved.items():
            if graphs.raw_value(before[path]) is not count:
                raise MissingKeyError(
                    f"key= names no key for the stream at {write(path[:-1])}. "
                    f'Add "{before[path].tag}" or "default" to it.'
                )
        for path, length in lengths.items():
            value = graphs.raw_value(before[path])
            if type(value) is tuple and len(value) > length:
                graphs.set_raw_value(before[path], value[length:])
        may_have_sown = bool(stale) or native.arrays_if_unchanged() is None
        if may_have_sown and "intermediates" not in (call.mutable or ()):
            _drop_intermediates(module, before, fixed)
        return output, native

    def _predicate(
        self, selector: object, entries: Sequence[Entry]
    ) -> Callable[[Entry, Leaf], object] | None:
        return filters.as_predicate(selector, entries)

    def _rule(self, kind: type) -> Rule | None:
        return self._walk_embedded if issubclass(kind, _NODES) else None

    def _walk_embedded(
        self, walker: Walker, node: NativeModel, path: Keys, scope: Scope
    ) -> Builder:
        seen = walker.notes.setdefault("nnx variables", {})
        for keys, variable in parts.variables_of(node).items():
            here = write((*path, *map(as_key, keys)))
            if isinstance(variable, nnx.Variable) and seen.setdefault(id(variable), here) != here:
                raise BridgeValueError(
                    f"{seen[id(variable)]} and {here} are one NNX Variable in two separate "
                    "modules, a tie that would be lost. Put both inside one nnx.Module."
                )
        if "mode" in walker.notes:
            (node,) = self.set_mode((node,), walker.notes["mode"])
        walker.embedded.append((self, node))
        inner = parts.split(node)
        graph = inner.static
        assert isinstance(graph, parts.Graph)
        return walker.embed(inner, path, lambda arrays: graph.build(arrays)[0])

    def _write_back(self, old: NativeModel, new: NativeModel) -> None:
        before, changed = parts.variables_of(old), []
        for path, after in parts.variables_of(new).items():
            if isinstance(after, nnx.Param):
                continue
            if isinstance(after, nnx.Variable) and path in before:
                if graphs.raw_value(after) is not graphs.raw_value(before[path]):
                    graphs.set_raw_value(before[path], graphs.raw_value(after))
            elif after is not before.get(path):
                changed.append((path, after))
        if changed:
            nnx.update(old, nnx.from_flat_state(changed))

    def _host(self, model: Model, name: str | None, rngs: object) -> NativeModel:
        from bridge._backends.nnx.host import NnxWrapper

        return NnxWrapper(model, rngs)

    def _guest(self, obj: NativeModel, *held: PyTree) -> Model | None:
        return obj._bridge_guest() if hasattr(type(obj), "_bridge_guest") else None


def _set_view(node: NativeModel, mode: str) -> None:
    """Switch a module that keeps its mode under a name of its own, as `nnx.view` would."""
    method = getattr(type(node), "set_view", None)
    if method is None or method.__module__.startswith(("flax.", "bridge.")):
        return  # `train` and `eval` reach those.
    parameters = signature_of(node.set_view).parameters
    names = set(parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        names |= {"deterministic", "use_running_average"}
    if flags := flags_for(mode, names):
        node.set_view(**flags)


def _reparametrised(module: NativeModel, variables: parts.Variables) -> Saved:
    """The parameters that Flax's normalising wrappers overwrite for one call, with their values."""
    wrapped = [
        (path, variable)
        for path, variable in variables.items()
        if "layer_instance" in path and isinstance(variable, nnx.Param)
    ]
    if not wrapped:
        return []
    kinds = tuple(
        getattr(nnx, name) for name in ("WeightNorm", "SpectralNorm") if hasattr(nnx, name)
    )
    owners = [path for path, node in nnx.iter_graph(module) if isinstance(node, kinds)]
    stored: Saved = [
        (variable, graphs.raw_value(variable))
        for path, variable in wrapped
        if any(path[: len(owner)] == owner for owner in owners)
    ]
    for variable, value in stored:
        if isinstance(value, np.ndarray):  # They would write into it.
            graphs.set_raw_value(variable, jnp.asarray(value))
    return stored


def _drop_intermediates(
    module: NativeModel, before: parts.Variables, fixed: dict[Keys, PyTree]
) -> None:
    for path, value in fixed.items():
        graphs.set_raw_value(before[path], value)
    for path, variable in parts.variables_of(module).items():
        if isinstance(variable, nnx.Intermediate) and path not in fixed:
            graphs.remove(module, path)


BACKENDS = {"nnx": NnxBackend()}
