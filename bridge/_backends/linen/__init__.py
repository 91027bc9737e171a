"""Flax Linen. Bare variables are read without importing Flax."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bridge._core.backend import Backend, Call, Native, Parts, entry_point, signature_of
from bridge._core.errors import BridgeTypeError
from bridge._core.model import Model
from bridge._core.modes import flags_for
from bridge._core.path import Keys
from bridge._core.protocol import MeshAxes, Place
from bridge._core.static import Metadata
from bridge._core.tree import Builder, Rule, Scope, Walker
from bridge._core.types import Leaf, NativeModel, PyTree


def _is_module(obj: object) -> bool:
    return "flax.linen" in sys.modules and isinstance(obj, sys.modules["flax.linen"].Module)


def _drops_keywords(function: Callable[..., object]) -> bool:
    """Whether `nn.vmap` or `nn.scan` has transformed the method."""
    from flax.core import lift

    def drops(layer: Callable[..., object]) -> bool:
        if getattr(layer, "__globals__", {}).get("__name__") != "flax.linen.transforms":
            return False
        return inspect.getclosurevars(layer).nonlocals.get("transform") in (lift.vmap, lift.scan)

    return drops(inspect.unwrap(function, stop=drops))


def _walk_box(walker: Walker, box: PyTree, path: Keys, scope: Scope) -> Builder:
    fields = dataclasses.fields(box) if dataclasses.is_dataclass(box) else ()
    metadata = {f.name: getattr(box, f.name) for f in fields if f.name != "value"}
    for theirs, ours in (("names", "sharding_names"), ("rules", "sharding_rules")):
        if metadata.get(theirs) is not None:
            metadata[ours] = metadata[theirs]
    inner = scope._replace(kind=type(box), metadata=Metadata(metadata))
    return walker.node(
        box, lambda key, child: walker.walk(child, path if key == "value" else (*path, key), inner)
    )


class LinenBackend(Backend):
    name = "linen"

    def accepts(self, obj: object, *held: PyTree) -> bool:
        return _is_module(obj)

    def split(self, obj: NativeModel, *held: PyTree) -> Parts:
        if _is_module(obj) and not held and obj.scope is not None:
            obj, *rest = obj.unbind()
            held = tuple(rest)
        if _is_module(obj) and len(held) != 1:
            raise BridgeTypeError(
                f"The Linen module {type(obj).__name__} holds no weights. Give it with its "
                "variables: view(module, module.init(key, x))."
            )
        variables = held[0] if held else obj
        check_variables(variables)
        walker = Walker()
        code = [walker.constant(obj)] if held else []
        weights = walker.node(
            variables, lambda name, tree: walker.walk(tree, (), Scope(str(name), numbers=True))
        )
        return walker.parts([*code, weights])

    def signature(self, native: Native, method: str | None) -> inspect.Signature:
        if len(native) == 1:
            entry_point(native[0], None)
        function = getattr(type(native[0]), method or "__call__", None)
        signature = signature_of(function, skip=1) if function else inspect.Signature()
        if function is None or not _drops_keywords(function):
            return signature
        return inspect.Signature(
            [
                p.replace(kind=p.POSITIONAL_ONLY) if p.kind is p.POSITIONAL_OR_KEYWORD else p
                for p in signature.parameters.values()
                if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
            ]
        )

    def set_mode(self, native: Native, mode: str) -> Native:
        if len(native) == 1:
            return native
        module, variables = native
        # A field that is None defers to the call's argument, and Linen refuses to have both.
        taken = signature_of(type(module).__call__).parameters if callable(module) else {}
        fields = [
            f.name
            for f in dataclasses.fields(module)
            if f.name not in taken or getattr(module, f.name) is not None
        ]
        changes: dict[str, object] = dict(flags_for(mode, fields))
        if hasattr(type(module), "_bridge_guest"):
            changes["mode"] = mode
        return module.clone(**changes) if changes else module, variables

    def call(self, native: Native, call: Call) -> tuple[Any, Native]:
        from bridge._backends.linen.call import call_module

        if len(native) == 1:
            entry_point(native[0], None)
        output, variables = call_module(native[0], native[1], call)
        return output, (native[0], variables)

    def _with_state(self, native: Native, added: Mapping[Place, Leaf]) -> Native:
        variables = native[-1]
        for (path, collection), array in added.items():
            variables = inserted(variables, (collection, *path), array)
        return *native[:-1], variables

    def _rule(self, kind: type) -> Rule | None:
        return _walk_box if issubclass(kind, sys.modules["flax.core"].meta.AxisMetadata) else None

    def _axis_rules(self) -> Sequence[tuple[str, MeshAxes]]:
        from flax.linen import get_logical_axis_rules

        return get_logical_axis_rules()

    def _host(self, model: Model, name: str | None, rngs: object) -> NativeModel:
        from bridge._backends.linen.host import host

        return host(model, name)

    def _guest(self, obj: NativeModel, *held: PyTree) -> Model | None:
        if hasattr(type(obj), "_bridge_guest") and len(held) == 1:
            check_variables(held[0])
            return obj._bridge_guest(held[0])
        return None


def inserted(tree: PyTree, keys: Keys, value: Leaf) -> PyTree:
    """A copy of nested variables with `value` at `keys`, inside the box that may be there."""
    if keys:
        tree = {} if tree is None else tree
        return type(tree)({**tree, keys[0]: inserted(tree.get(keys[0]), keys[1:], value)})
    return tree.replace_boxed(value) if hasattr(tree, "replace_boxed") else value


def check_variables(variables: object) -> None:
    if not isinstance(variables, Mapping) or not all(
        isinstance(value, Mapping) for value in variables.values()
    ):
        raise BridgeTypeError(
            "Linen variables map each collection to a dict, as module.init returns them, but got "
            f"a {type(variables).__name__} that does not. For bare params, pass "
            '{"params": params}.'
        )


BACKENDS = {"linen": LinenBackend()}
