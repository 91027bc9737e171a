"""The one place that reads inside NNX's `GraphDef`, which Flax does not promise to keep."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from flax import nnx

from bridge._core.errors import BridgeTypeError
from bridge._core.path import Keys, as_key
from bridge._core.static import ATOMS, fingerprint, snapshot
from bridge._core.types import NativeModel, PyTree

# Flax's own records, whose classes and fields differ between releases: a model's structure, one
# node in that, and its Variables and bare arrays in order, as `leaves` with their `paths`.
GraphDef: TypeAlias = Any
NodeDef: TypeAlias = Any
FlatState: TypeAlias = Any

_HAS_MODES = "graph" in inspect.signature(nnx.flatten).parameters
_DATA_FLAGS = "_pytree__nodes"


def flatten(node: NativeModel) -> tuple[GraphDef, FlatState]:
    return nnx.flatten(node, graph=True) if _HAS_MODES else nnx.flatten(node)


def unflatten(graphdef: GraphDef, values: list[PyTree]) -> tuple[NativeModel, list[object]]:
    """The model, and every module and Variable in it, in the order of `flatten`."""
    flax_graph = getattr(nnx, "graphlib", None) or nnx.graph
    nodes = flax_graph.IndexMap()
    return flax_graph.unflatten(graphdef, values, index_ref=nodes), list(nodes.values())


def is_made_of_modules(graphdef: GraphDef) -> bool:
    """Whether every container in it is a module or a tuple, whose changes show in attributes."""
    kinds = {node.type for node in graphdef.nodes if type(node).__name__ == "NodeDef"}
    opaque = {
        node.metadata.treedef.num_nodes
        for node in graphdef.nodes
        if hasattr(getattr(node, "metadata", None), "treedef")
    }
    return opaque <= {1} and all(
        issubclass(kind, nnx.Pytree | tuple | type(None)) or kind.__name__ == "GenericPytree"
        for kind in kinds
    )


# The stored value, with none of the Variable's hooks applied.
raw_value: Callable[[nnx.Variable], PyTree] = (
    operator.methodcaller("get_raw_value")
    if hasattr(nnx.Variable, "get_raw_value")
    else operator.attrgetter("raw_value")
)


def set_raw_value(variable: nnx.Variable, value: PyTree) -> None:
    if hasattr(nnx.Variable, "set_raw_value"):
        variable.set_raw_value(value)
    else:
        variable.raw_value = value


def summarise(graphdef: GraphDef) -> tuple[list[Hashable], bool, bool]:
    """A key for `graphdef`, whether it holds mutable values, and whether it has shared nodes.

    NNX's own equality takes 1 for True, and fails on lists and arrays.
    """
    key: list[Hashable] = []
    mutable = shared = False
    known: dict[int, Hashable] = {}
    add, exact = key.append, ATOMS - {float, complex}
    for name, attribute in graphdef.attributes:
        value = getattr(attribute, "value", attribute.__class__)
        kind = value.__class__
        if kind in exact:
            key += (name, kind, value)
        elif name == _DATA_FLAGS:
            continue  # Which attributes are data shows in the attributes themselves.
        else:
            if id(value) not in known:
                known[id(value)] = fingerprint(value)
                mutable = mutable or snapshot(value) is not value
            key += (name, known[id(value)])
    for node in graphdef.nodes:
        kind = node.__class__.__name__
        if kind == "NodeDef":
            data = node.metadata
            key += (
                node.type,
                node.num_attributes,
                data if data is node.type else _node_data_key(data),
            )
        elif kind == "VariableDef" and node.array_refdef is None:
            add(node.type)  # Its metadata is keyed with its entry.
        elif kind == "NodeRef":
            shared = True
            add(node.index)
        else:
            raise BridgeTypeError(
                "This NNX model keeps its arrays in mutable references (jax.Ref), which an "
                "immutable view cannot share. Convert it first: nnx.vars_as(model, ref=False)."
            )
    return key, mutable, shared


def _node_data_key(data: object) -> Hashable:
    treedef = getattr(data, "treedef", None)
    if treedef is not None and treedef.num_nodes == 1:
        return treedef  # Every module has one such empty node, so this case must be quick.
    return fingerprint(data, by_equality=True)


def copied(graphdef: GraphDef) -> GraphDef:
    """`graphdef` with its own copy of every mutable static value."""
    attributes = [
        (name, dataclasses.replace(item, value=snapshot(item.value)))
        if hasattr(item, "value")
        else (name, item)
        for name, item in graphdef.attributes
    ]
    return dataclasses.replace(graphdef, attributes=attributes)


def references(graphdef: GraphDef) -> list[tuple[Keys, Keys]]:
    """Each later path to a shared node, with the path where the node is stored."""
    nodes = [(path, node) for path, node, _ in _walk(graphdef)]
    stored = {node.index: path for path, node in nodes if type(node).__name__ != "NodeRef"}
    return [(path, stored[node.index]) for path, node in nodes if type(node).__name__ == "NodeRef"]


def _walk(graphdef: GraphDef) -> Iterator[tuple[Keys, NodeDef, list[int]]]:
    """Each node after its children: its path, itself, and the positions of its attributes."""
    nodes, attributes = iter(graphdef.nodes), enumerate(graphdef.attributes)

    def visit(path: Keys) -> Iterator[tuple[Keys, NodeDef, list[int]]]:
        node, own = next(nodes), []
        for _ in range(getattr(node, "num_attributes", 0)):
            position, (name, attribute) = next(attributes)
            own.append(position)
            if type(attribute).__name__ == "NodeAttr":
                yield from visit((*path, as_key(name)))
        yield path, node, own

    return visit(())


def with_abstract_leaves(
    graphdef: GraphDef, state: FlatState
) -> tuple[GraphDef, list[PyTree], Sequence[Keys]]:
    """The graphdef, leaves and paths, with the abstract arrays in plain containers as leaves.

    NNX takes those for static values, though it takes the real arrays there for data.
    """
    attributes = graphdef.attributes
    abstract = {
        position
        for position, (_, attribute) in enumerate(attributes)
        if type(getattr(attribute, "value", None)) is jax.ShapeDtypeStruct
    }
    for _, node, own in _walk(graphdef) if abstract else ():  # The walk is slow.
        if own and issubclass(node.type, nnx.Pytree):
            abstract.difference_update(own)
    if not abstract:
        return graphdef, state.leaves, state.paths
    attributes, originals = list(attributes), {}
    for position in abstract:
        (name, attribute), stand_in = attributes[position], np.zeros(())
        originals[id(stand_in)] = attribute.value
        attributes[position] = name, dataclasses.replace(attribute, value=stand_in)
    node, _ = unflatten(dataclasses.replace(graphdef, attributes=attributes), list(state.leaves))
    graphdef, state = flatten(node)
    return graphdef, [originals.get(id(leaf), leaf) for leaf in state.leaves], state.paths


def remove(root: NativeModel, path: Keys) -> None:
    """Delete an attribute without a trace, so that the module equals one that never had it."""
    owner: NativeModel = root
    for key in path[:-1]:
        indexed = isinstance(key, int) or isinstance(owner, dict)
        owner = owner[key] if indexed else getattr(owner, str(key))
    del owner.__dict__[path[-1]]
    flags = owner.__dict__.get(_DATA_FLAGS)
    if flags is not None:
        owner.__dict__[_DATA_FLAGS] = type(flags)({k: v for k, v in flags.items() if k != path[-1]})
