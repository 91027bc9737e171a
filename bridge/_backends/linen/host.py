"""Any model as a Linen module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
from flax.traverse_util import flatten_dict

from bridge._backends.linen import inserted
from bridge._core.inside import arrays_of
from bridge._core.layout import Entry
from bridge._core.model import Model
from bridge._core.types import Leaf, PyTree
from bridge._core.wrap import Guest, find, nest

_NOT_THE_GUESTS = ("params", "intermediates", "perturbations")
_REMEDY = 'Pass rngs={"dropout": key} to apply, or set the wrapper\'s mode to "eval".'


class Carried:
    """The guest and the values that `init` yields. Opaque, so Linen does not look inside."""

    def __init__(self, model: Model) -> None:
        self.guest = Guest(model)
        self.arrays = arrays_of(model)
        places = self.guest.places(by_collection=True)
        self.places = {
            i: (self.guest.entries[i].collection, *map(str, k)) for i, k in places.items()
        }

    def __repr__(self) -> str:
        return repr(self.guest)


def _boxed(entry: Entry, value: Leaf) -> Leaf | nn.Partitioned:
    names, rules = entry.metadata.get("sharding_names"), entry.metadata.get("sharding_rules")
    if names is None:
        return value
    names, mesh = tuple(getattr(names, "spec", names)), entry.metadata.get("mesh")
    if rules is not None or "rules" in entry.metadata:
        return nn.LogicallyPartitioned(value, names, mesh, rules)
    return nn.Partitioned(value, names, mesh)


def _unboxed(value: PyTree) -> Leaf:
    if isinstance(value, nn.Partitioned):
        return value.unbox(apply_constraint=False)
    return nn.meta.unbox(value)


class LinenWrapper(nn.Module):
    """Runs another framework's model on variables that are nested by its keys.

    Attributes:
        mode: `"train"`, `"eval"`, or `None` to run the model as it was given.
    """

    carried: Carried
    mode: str | None = None

    @nn.nowrap
    def _bridge_guest(self, variables: Mapping[str, PyTree]) -> Model:
        arrays = {i: _unboxed(find(variables, keys)) for i, keys in self.carried.places.items()}
        guest, own = self.carried.guest, set(self.carried.places.values())
        made = {name: tree for name, tree in variables.items() if name not in _NOT_THE_GUESTS}
        added = {
            (keys[1:], keys[0]): _unboxed(value)
            for keys, value in flatten_dict(made).items()
            if keys not in own
        }
        return guest.extended(guest.model(arrays, self.mode), added)

    @nn.nowrap
    def _run(self, method: str | None, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        guest, places = self.carried.guest, self.carried.places
        tops = dict.fromkeys(keys[:2] for keys in places.values())
        variables: PyTree = {collection: {} for collection, _ in tops}
        if self.is_initializing():
            boxed = [
                (k, _boxed(guest.entries[i], self.carried.arrays[i])) for i, k in places.items()
            ]
            variables = nest(boxed, dict)
        for collection, name in tops:
            if self.has_variable(collection, name):
                variables[collection][name] = self.get_variable(collection, name)
            elif self.is_initializing() and self.is_mutable_collection(collection):
                self.put_variable(collection, name, variables[collection][name])

        for collection, held in self.variables.items():  # With what an earlier call has made.
            variables[collection] = {**held, **variables.get(collection, {})}

        key = kwargs.pop("key", None)
        stream = next((name for name in ("dropout", "params") if self.has_rng(name)), None)
        if key is None and stream is not None:
            key = self.make_rng(stream)
        model = self._bridge_guest(variables)

        def is_writable(collection: str) -> bool:
            return self.is_initializing() or self.is_mutable_collection(collection)

        output, after = guest.call(model, method, args, kwargs, key, _REMEDY, is_writable)
        written = guest.written(model, after, can_add=True)
        stored = {(collection, *path): value for (path, collection), value in written.added.items()}
        if not self.is_initializing():
            stored.update({places[i]: value for i, value in written.own.items()})
        for keys, value in stored.items():
            variables = inserted(variables, keys, value)
            self.put_variable(str(keys[0]), str(keys[1]), variables[keys[0]][keys[1]])
        return output

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._run(None, args, kwargs)

    def method(self, name: str, /, *args: object, **kwargs: object) -> Any:
        """Call another entry point of the wrapped model."""
        return self._run(name, args, kwargs)


@functools.cache
def _with_methods(names: tuple[str, ...]) -> type[LinenWrapper]:
    """Linen finds and wraps methods on the class, so each set of them needs a class of its own."""

    def forward(name: str) -> Callable[..., object]:
        def method(self: LinenWrapper, *args: object, **kwargs: object) -> object:
            return self._run(name, args, kwargs)

        method.__name__ = name
        return method

    free = [name for name in names if not hasattr(LinenWrapper, name) and name != "carried"]
    return type("LinenWrapper", (LinenWrapper,), {name: forward(name) for name in free})


def host(model: Model, name: str | None) -> LinenWrapper:
    carried = Carried(model)
    return _with_methods(tuple(carried.guest.methods))(carried, model.mode, name=name)
