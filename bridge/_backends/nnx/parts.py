"""Taking an NNX graph apart, and putting it together."""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, cached_property
from typing import TypeGuard

import jax
import numpy as np
from flax import nnx

from bridge._backends.nnx import graphdef as graphs
from bridge._backends.nnx import hijax
from bridge._core.backend import Parts
from bridge._core.layout import Entry
from bridge._core.leaves import is_array, is_traced
from bridge._core.lending import unwrapping
from bridge._core.path import Keys, as_key
from bridge._core.static import Keyed, Metadata, fingerprint
from bridge._core.tree import Builder, Scope, Skeleton, Walker
from bridge._core.types import Leaf, NativeModel, PyTree

# A model's Variables by path. Any array that it holds outside a Variable is among them.
Variables = dict[Keys, PyTree]

COLLECTION_TYPES: dict[str, type[nnx.Variable]] = {
    "params": nnx.Param,
    "batch_stats": nnx.BatchStat,
    "rngs": nnx.RngState,
    "cache": nnx.Cache,
    "intermediates": nnx.Intermediate,
    "perturbations": nnx.Perturbation,
}
_FLAX_SWITCHES = ("hijax", "ref", "eager_sharding", hijax.MARK)
_BARE = Scope("state")


def is_variable_class(kind: object) -> TypeGuard[type[nnx.Variable]]:
    return isinstance(kind, type) and issubclass(kind, nnx.Variable)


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


def _scope_of(kind: type, metadata: dict[str, object]) -> Scope:
    shown = {name: value for name, value in metadata.items() if name not in _FLAX_SWITCHES}
    if "out_sharding" in shown:
        shown["sharding_names"] = shown["out_sharding"]
    return Scope(collection_of(kind), kind, Metadata(shown), numbers=True)


class Inside(Metadata):
    """The metadata of an array that lies `depth` keys deep in its Variable's value."""

    __slots__ = ("depth",)

    def __init__(self, metadata: Metadata, depth: int) -> None:
        super().__init__(metadata)
        Keyed.__init__(self, (self._key, depth))
        self.depth = depth


@cache
def _default_metadata() -> dict[str, object]:
    found = nnx.Variable(0).get_metadata()
    return {name: False if name in ("hijax", "ref") else item for name, item in found.items()}


def new_variable(
    kind: type[nnx.Variable], value: Leaf, metadata: Mapping[str, object]
) -> nnx.Variable:
    # Not through the constructor, which would run creation hooks again and move the array.
    return kind.from_metadata(value, {**_default_metadata(), **metadata})


def _to_keep(leaf: PyTree) -> PyTree:
    """A fresh Variable or bare array, as the user gets it. NNX updates NumPy state in place."""

    def own(value: PyTree) -> PyTree:
        return jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, value)

    if not isinstance(leaf, nnx.Variable):
        return own(leaf)
    if not isinstance(leaf, nnx.Param):
        graphs.set_raw_value(leaf, own(graphs.raw_value(leaf)))
    return leaf


class Graph(Keyed):
    """The static part of an NNX model.

    Attributes:
        paths: Of its Variables, if each holds one array and there are no other arrays.
        has_hijax: Whether any of them stands for a hijax Variable.
    """

    def __init__(
        self,
        key: Hashable,
        graphdef: graphs.GraphDef,
        mutable: bool,
        values: Skeleton | None,
        paths: Sequence[Keys],
    ) -> None:
        super().__init__((key, values))
        self._graphdef = graphs.copied(graphdef) if mutable else graphdef
        self._mutable, self._values, self.paths = mutable, values, paths
        self.has_hijax = False

    @cached_property
    def is_simple(self) -> bool:
        """Whether any change to the model shows in its modules' attributes or its Variables."""
        plain = self._values is None and not self._mutable
        return plain and graphs.is_made_of_modules(self._graphdef)

    def build(self, arrays: Sequence[Leaf]) -> Built:
        graphdef = graphs.copied(self._graphdef) if self._mutable else self._graphdef
        values = list(arrays) if self._values is None else self._values.build(arrays)
        root, nodes = graphs.unflatten(graphdef, values)
        if unwrapping.get() and (self.has_hijax or any(isinstance(a, np.ndarray) for a in arrays)):
            graphdef, state = graphs.flatten(root)
            leaves = map(_to_keep, state.leaves)
            if not any(map(is_traced, arrays)):  # Flax cannot make a hijax Variable under `grad`.
                leaves = map(hijax.restored, leaves)
            root, nodes = graphs.unflatten(graphdef, list(leaves))
        built = Built([root])
        built.graph, built.nodes = self, nodes
        return built


class Built(tuple[NativeModel, ...]):
    """A freshly built model, which can tell cheaply that a call left its structure alone."""

    graph: Graph
    nodes: list[object]
    _before: list[object]

    def _contents(self) -> list[object]:
        found: list[object] = []
        for node in self.nodes:
            items = node.get_metadata() if isinstance(node, nnx.Variable) else vars(node)
            found += (*items, *items.values())
        return found

    def watch(self) -> Variables:
        """Start watching. Returns the Variables and bare arrays by path."""
        if not self.graph.is_simple:
            return variables_of(self[0])
        self._before = self._contents()
        variables = (node for node in self.nodes if isinstance(node, nnx.Variable))
        return dict(zip(self.graph.paths, variables, strict=True))

    def arrays_if_unchanged(self) -> list[Leaf] | None:
        if not self.graph.is_simple:
            return None
        now = self._contents()
        arrays = [graphs.raw_value(n) for n in self.nodes if isinstance(n, nnx.Variable)]
        same = len(now) == len(self._before) and all(map(operator.is_, now, self._before))
        return arrays if same and all(map(is_array, arrays)) else None


def variables_of(node: NativeModel) -> Variables:
    _, state = graphs.flatten(node)
    return dict(zip(map(tuple, state.paths), state.leaves, strict=True))


def split(node: NativeModel) -> Parts:
    graphdef, state = graphs.flatten(node)
    if any(map(hijax.is_hijax, state.leaves)):
        node, _ = graphs.unflatten(graphdef, list(map(hijax.lowered, state.leaves)))
        graphdef, state = graphs.flatten(node)
    graphdef, leaves, leaf_paths = graphs.with_abstract_leaves(graphdef, state)
    key, mutable, shared = graphs.summarise(graphdef)
    has_hijax = False
    known: dict[Hashable, Scope] = {}
    values, scopes = [], []
    last_items: tuple[object, ...] = ()
    last_kind, scope = None, _BARE
    for value in leaves:
        if not isinstance(value, nnx.Variable):
            last_kind, scope = None, _BARE
        else:
            metadata = value.get_metadata()
            items = (*metadata, *metadata.values())
            # Neighbours nearly always have the very same metadata.
            same = len(items) == len(last_items) and all(map(operator.is_, items, last_items))
            if not same or type(value) is not last_kind:
                last_kind, last_items = type(value), items
                has_hijax = has_hijax or hijax.MARK in metadata
                identity = (last_kind, fingerprint(items))
                scope = known.get(identity) or known.setdefault(
                    identity, _scope_of(last_kind, metadata)
                )
            key.append(identity)
            value = graphs.raw_value(value)
        values.append(value)
        scopes.append(scope)
    paths, walker, skeleton = leaf_paths, Walker(), None
    if not {type(key) for keys in paths for key in keys} <= {str, int}:
        paths = [tuple(map(as_key, keys)) for keys in paths]
    if all(map(is_array, values)) and not any(scope is _BARE for scope in scopes):
        walker.entries = [
            Entry(p, s.collection or "", s.kind, s.metadata)
            for p, s in zip(paths, scopes, strict=True)
        ]
        walker.arrays = values
    else:
        builders = [_walk(walker, *leaf) for leaf in zip(values, paths, scopes, strict=True)]
        skeleton = Skeleton(tuple(walker.key), builders)
    if shared:
        _add_aliases(walker, graphs.references(graphdef))
    graph = Graph(tuple(key), graphdef, mutable, skeleton, leaf_paths)
    graph.has_hijax = has_hijax
    return Parts(walker.entries, walker.arrays, graph)


def _walk(walker: Walker, value: PyTree, path: Keys, scope: Scope) -> Builder:
    start = len(walker.entries)
    builder = walker.walk(value, path, scope)
    for i in range(start, len(walker.entries)):
        entry = walker.entries[i]
        if scope is not _BARE and (depth := len(entry.path) - len(path)):
            walker.entries[i] = entry._replace(metadata=Inside(entry.metadata, depth))
    return builder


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
