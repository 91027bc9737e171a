"""Any model as an NNX module."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from flax import nnx

from bridge._backends.nnx import graphdef as graphs
from bridge._backends.nnx.parts import (
    COLLECTION_TYPES,
    collection_of,
    is_variable_class,
    new_variable,
)
from bridge._core.errors import BridgeAttributeError, MissingKeyError
from bridge._core.inside import arrays_of, structure_of
from bridge._core.layout import Entry
from bridge._core.leaves import is_key
from bridge._core.model import Model
from bridge._core.path import Key, Keys
from bridge._core.types import Leaf, PyTree, RandomKeys
from bridge._core.wrap import Guest, find, nest

_SHARDING = "out_sharding" if hasattr(nnx.Variable, "sharding_names") else "sharding_names"
_REMEDY = "Give rngs=nnx.Rngs(0) to bridge.wrap or to the call, or use .eval()."


class Weights(nnx.Pytree):
    """One level of a wrapped model's weights."""

    def __init__(self, children: dict[Key, PyTree]) -> None:
        for key, child in children.items():
            setattr(self, str(key), child)

    def __getitem__(self, key: Key) -> PyTree:
        return vars(self)[str(key)]


def _level(children: dict[Key, PyTree]) -> nnx.List | Weights:
    # A list has a place for each number up to the largest, so very sparse ones become attributes.
    if all(isinstance(key, int) and 0 <= key < 10 * len(children) + 100 for key in children):
        return nnx.List([children.get(i) for i in range(max(map(int, children)) + 1)])
    return Weights(children)


def _variable(entry: Entry, value: Leaf) -> nnx.Variable:
    metadata = {}
    kind = entry.kind
    if is_variable_class(kind) and collection_of(kind) == entry.collection:
        metadata = {k: v for k, v in entry.metadata.items() if k != "sharding_names"}
    elif entry.collection == "rngs":
        kind = nnx.RngState if is_key(value) else nnx.Variable
    elif entry.collection == "state":
        kind = nnx.Variable
    else:
        kind = COLLECTION_TYPES.get(entry.collection) or nnx.variable_type_from_name(
            entry.collection, allow_register=True
        )
    for ours, theirs in (("sharding_names", _SHARDING), ("sharding_rules", "sharding_rules")):
        if ours in entry.metadata:
            metadata[theirs] = entry.metadata[ours]
    if isinstance(value, np.ndarray) and entry.collection != "params":
        value = np.array(value)  # NNX's own updates would write into the original model's.
    return new_variable(kind, value, metadata)


def _stream(rngs: object) -> nnx.RngStream:
    if isinstance(rngs, nnx.RngStream):
        return rngs
    if not isinstance(rngs, nnx.Rngs):  # Then it is a seed or a key, which Flax checks.
        return nnx.Rngs(dropout=cast(int, rngs)).dropout
    streams = dict(rngs.items())
    return streams[next((n for n in ("dropout", "default") if n in streams), next(iter(streams)))]


class NnxWrapper(nnx.Module):
    """Runs another framework's model on Variables that are nested by its keys."""

    def __init__(self, model: Model, rngs: object) -> None:
        self.deterministic = None if model.mode is None else model.mode == "eval"
        if rngs is not None:
            self.rngs = _stream(rngs).fork()
        self._hold(Guest(model, store_streams=rngs is None), model, {})

    def _hold(self, guest: Guest, model: Model, existing: Mapping[Entry, PyTree]) -> None:
        """Store the model's arrays, in the Variables that exist for them or else in new ones."""
        self._guest = guest
        variables = []
        for i, keys in _places(guest).items():
            entry, array = guest.entries[i], arrays_of(model)[i]
            variable = existing.get(entry)
            if not isinstance(variable, nnx.Variable):
                variable = _variable(entry, array)
            elif entry.collection != "params":
                graphs.set_raw_value(variable, array)
            variables.append((keys, variable))
        for key, child in nest(variables, _level).items():
            setattr(self, str(key), nnx.data(child))

    def _store(self, before: Model, after: Model) -> None:
        guest = self._guest
        if structure_of(after) is structure_of(before):
            written = guest.written(before, after).own
            variables = self._variables() if written else {}
            for i, value in written.items():
                graphs.set_raw_value(variables[i], value)
            return
        # The call made new state, such as a cache.
        existing = {guest.entries[i]: variable for i, variable in self._variables().items()}
        grown = Guest(after, store_streams=guest.stores_streams)
        self._hold(grown, after, existing)
        old, new = ({str(keys[0]) for keys in _places(g).values()} for g in (guest, grown))
        for name in old - new:
            graphs.remove(self, (name,))

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """Lets `nnx.view` switch the mode. A guest has only one, so `deterministic` decides."""
        collections = self._guest.structure.layout.by_collection
        if deterministic is not None:
            self.deterministic = deterministic
        elif use_running_average is not None and "batch_stats" in collections:
            self.deterministic = use_running_average

    def _variables(self) -> dict[int, PyTree]:
        own = vars(self)
        return {i: find(own.get(str(k[0])), k[1:]) for i, k in _places(self._guest).items()}

    def _bridge_guest(self) -> Model:
        arrays = {
            i: graphs.raw_value(v) if isinstance(v, nnx.Variable) else v
            for i, v in self._variables().items()
        }
        if self.deterministic is None:
            return self._guest.model(arrays, None)
        return self._guest.model(arrays, "eval" if self.deterministic else "train")

    def _run(
        self,
        method: str | None,
        /,
        *args: object,
        rngs: object = None,
        key: RandomKeys | None = None,
        **kwargs: object,
    ) -> Any:
        own = vars(self).get("rngs") if not self._guest.stores_streams else None
        source = own if rngs is None else rngs
        model = self._bridge_guest()
        run = functools.partial(self._guest.call, model, method, args, kwargs)
        result = None
        if key is None and source is not None:
            if self.deterministic and not (self._guest.stores_streams and rngs is not None):
                # Evaluation rarely needs a key, and drawing one would be a write to the stream.
                with contextlib.suppress(MissingKeyError):
                    result = run(None, _REMEDY)
            key = _stream(source)() if result is None else None
        output, after = result or run(key, _REMEDY)
        self._store(model, after)
        return output

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(None, *args, **kwargs)

    def method(self, name: str) -> Callable[..., Any]:
        """Another entry point of the wrapped model."""
        return functools.partial(self._run, name)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and "_guest" in vars(self) and name in self._guest.methods:
            return self.method(name)
        raise BridgeAttributeError(f"The wrapped model has no weights or method called {name!r}.")


@functools.lru_cache(maxsize=256)
def _places(guest: Guest) -> dict[int, Keys]:
    taken = {*dir(NnxWrapper), "_guest", "deterministic", "use_running_average"}
    return guest.places(taken if guest.stores_streams else {*taken, "rngs"})
