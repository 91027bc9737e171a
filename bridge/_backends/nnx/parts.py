"""Taking an NNX graph apart, and putting it together."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from flax import nnx

from bridge._backends.nnx import graphdef as graphs
from bridge._core.backend import Parts
from bridge._core.layout import Entry
from bridge._core.path import Keys, as_key
from bridge._core.static import Keyed, Metadata, fingerprint
from bridge._core.tree import Scope, Skeleton, Walker

COLLECTION_TYPES: dict[str, type] = {
    "params": nnx.Param,
    "batch_stats": nnx.BatchStat,
    "rngs": nnx.RngState,
    "cache": nnx.Cache,
    "intermediates": nnx.Intermediate,
    "perturbations": nnx.Perturbation,
}
_FLAX_SWITCHES = ("hijax", "ref", "eager_sharding")
_BARE = Scope("state")


def collection_of(kind: type) -> str:
    for name, base in COLLECTION_TYPES.items():
        if issubclass(kind, base):
            return name
    if kind is nnx.Variable:
        return "state"
    try:
        return str(nnx.variable_name_from_type(kind))
    except ValueError:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower()


def _scope_of(kind: type, metadata: dict[str, Any]) -> Scope:
    shown = {name: value for name, value in metadata.items() if name not in _FLAX_SWITCHES}
    if "out_sharding" in shown:
        shown["sharding_names"] = shown["out_sharding"]
    return Scope(collection_of(kind), kind, Metadata(shown), numbers=True)


class Graph(Keyed):
    """The static part of an NNX model."""

    __slots__ = ("_graphdef", "_mutable", "_values")

    def __init__(self, key: Hashable, graphdef: Any, mutable: bool, values: Skeleton) -> None:
        super().__init__((key, values))
        self._graphdef = graphs.copied(graphdef) if mutable else graphdef
        self._mutable = mutable
        self._values = values

    def build(self, arrays: Sequence[Any]) -> list[Any]:
        graphdef = graphs.copied(self._graphdef) if self._mutable else self._graphdef
        return [graphs.unflatten(graphdef, self._values.build(arrays))]


def split(node: Any) -> Parts:
    graphdef, state = graphs.flatten(node)
    key, mutable, shared = graphs.summarise(graphdef)
    walker, builders = Walker(), []
    scopes: dict[Hashable, Scope] = {}
    for keys, value in zip(state.paths, state.leaves, strict=True):
        path, scope = tuple(map(as_key, keys)), _BARE
        if isinstance(value, nnx.Variable):
            metadata = value.get_metadata()
            identity = (type(value), *metadata, fingerprint(tuple(metadata.values())))
            scope = scopes.get(identity) or scopes.setdefault(
                identity, _scope_of(type(value), metadata)
            )
            key.append(identity)
            value = graphs.raw_value(value)
        if isinstance(value, jax.Array):
            entry = Entry(path, scope.collection or "state", scope.kind, scope.metadata)
            builders.append(walker.array(value, entry))
        else:
            builders.append(walker.walk(value, path, scope))
    if shared:
        _add_aliases(walker, graphs.references(graphdef))
    entries, arrays, values = walker.parts(builders)
    assert isinstance(values, Skeleton)
    return Parts(entries, arrays, Graph(tuple(key), graphdef, mutable, values))


def _add_aliases(walker: Walker, references: list[tuple[Keys, Keys]]) -> None:
    below: dict[Keys, list[tuple[int, Keys]]] = defaultdict(list)

    def record(position: int, path: Keys) -> None:
        for depth in range(len(path) + 1):
            below[path[:depth]].append((position, path[depth:]))

    for position, entry in enumerate(walker.entries):
        record(position, entry.path)
    for path, stored in references:
        if path[: len(stored)] != stored:  # A reference to a parent would give endless paths.
            for position, rest in list(below[stored]):
                walker.add_alias(position, (*path, *rest))
                record(position, (*path, *rest))
