"""Taking any tree apart into arrays and a hashable skeleton that rebuilds it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from bridge._core import param as params
from bridge._core.errors import BridgeValueError
from bridge._core.layout import Entry
from bridge._core.leaves import NUMBERS, default_collection, is_array
from bridge._core.path import Key, Keys, as_key, write
from bridge._core.protocol import BaseBackend, Parts
from bridge._core.registry import active_backends
from bridge._core.static import ATOMS, NO_METADATA, Keyed, Metadata, Static, snapshot
from bridge._core.types import Leaf, NativeModel, PyTree, TreeDef

K = TypeVar("K", bound=Any)  # A dict's keys, which may or may not have an order.

# What a tree may hold twice and is built once, such as a tied `Param`, by its number.
Holders = dict[int, Any]
# Takes the arrays still to be used, and the holders built so far.
Builder = Callable[[Iterator[Leaf], Holders], PyTree]


class Scope(NamedTuple):
    """What the containers above a value say about it."""

    collection: str | None = None
    kind: type | None = None
    metadata: Metadata = NO_METADATA
    numbers: bool = False  # Whether a Python number here is a value rather than a setting.


Rule = Callable[["Walker", PyTree, Keys, Scope], Builder]
_PLAIN = Scope()
_rules: weakref.WeakKeyDictionary[type, Rule | None] = weakref.WeakKeyDictionary()


class Skeleton(Keyed):
    """Rebuilds one or more trees from their arrays."""

    __slots__ = ("_builders",)

    def __init__(self, key: Hashable, builders: Sequence[Builder]) -> None:
        super().__init__(key)
        self._builders = builders

    def build(self, arrays: Iterable[Leaf]) -> list[PyTree]:
        remaining = iter(arrays)
        holders: Holders = {}
        return [builder(remaining, holders) for builder in self._builders]


def _next_array(arrays: Iterator[Leaf], holders: Holders) -> Leaf:
    return next(arrays)


def path_key(key: object) -> Key:
    """The path key for one step of a JAX key path."""
    for attribute in ("name", "key", "idx"):
        if hasattr(key, attribute):
            return as_key(getattr(key, attribute))
    return as_key(key)


def sorted_keys(mapping: Mapping[K, object]) -> list[K]:
    try:
        return sorted(mapping)
    except TypeError:
        return sorted(mapping, key=lambda key: (type(key).__name__, repr(key)))


def one_level(node: PyTree) -> tuple[list[tuple[Hashable, PyTree]], TreeDef]:
    """The children of a pytree node with their keys, and the treedef that holds only them."""
    # JAX asks about the root first. All that it asks about afterwards is a child.
    below_root = iter([False])
    children, treedef = jax.tree_util.tree_flatten_with_path(
        node, is_leaf=lambda _: next(below_root, True)
    )
    return [(keys[0], child) for keys, child in children if keys], treedef


def _rule_for(kind: type) -> Rule | None:
    if kind not in _rules:
        found = (backend._rule(kind) for backend in active_backends())
        _rules[kind] = next(filter(None, found), None)
    return _rules[kind]


class Walker:
    """Collects the entries, arrays and static key of the trees that it is walked over."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.arrays: list[Leaf] = []
        self.key: list[object] = []
        self.embedded: list[tuple[BaseBackend, NativeModel]] = []
        self.notes: dict[str, Any] = {}  # For one backend's rules to share what they find.
        self._open: dict[int, Keys] = {}
        # By `id`: its number, first path and arrays, and itself, so that the `id` stays taken.
        self._holders: dict[int, tuple[int, Keys, range, params.BaseParam]] = {}

    def parts(self, builders: Sequence[Builder]) -> Parts:
        return Parts(self.entries, self.arrays, Skeleton(tuple(self.key), builders))

    def walk(self, node: PyTree, path: Keys = (), scope: Scope = _PLAIN) -> Builder:
        kind = type(node)
        if kind in ATOMS and not (scope.numbers and kind in NUMBERS):
            return self.constant(node)
        if kind in NUMBERS or is_array(node):
            collection = scope.collection or default_collection(node)
            return self.array(node, Entry(path, collection, scope.kind, scope.metadata))
        if id(node) in self._open:
            raise BridgeValueError(
                f"The {kind.__name__} at {write(self._open[id(node)])!r} holds itself at "
                f"{write(path)!r}. A model must be a tree: remove that reference."
            )
        self._open[id(node)] = path
        rule = Walker._holder if isinstance(node, params.BaseParam) else _rule_for(kind)
        if rule is not None:
            builder = rule(self, node, path, scope)
        else:
            builder = self.node(node, lambda key, child: self.walk(child, (*path, key), scope))
        del self._open[id(node)]
        return builder

    def array(self, value: Leaf, entry: Entry) -> Builder:
        self.entries.append(entry)
        self.arrays.append(value)
        self.key.append(_next_array)
        return _next_array

    def constant(self, value: object) -> Builder:
        static = Static(value)
        self.key.append(static)
        return lambda arrays, holders: static.get()

    def node(self, node: PyTree, visit: Callable[[Key, PyTree], Builder]) -> Builder:
        """Walk one container, leaving each child to `visit(key, child)`."""
        kind = type(node)
        if kind is dict:
            keys = sorted_keys(node)
            self.key.append((kind, Static(tuple(keys), True)))
            values = [(key, visit(as_key(key), node[key])) for key in keys]
            return lambda arrays, holders: {key: value(arrays, holders) for key, value in values}
        if kind is list or kind is tuple:
            self.key.append((kind, len(node)))
            items = [visit(i, child) for i, child in enumerate(node)]
            return lambda arrays, holders: kind([item(arrays, holders) for item in items])
        children, treedef = one_level(node)
        data = treedef.node_data()
        if data is None:
            return self.constant(node)
        static = Static(data, True)
        self.key.append((len(children), static))
        builders = [visit(path_key(key), child) for key, child in children]
        mutable = snapshot(data) is not data

        def build(arrays: Iterator[Leaf], holders: Holders) -> PyTree:
            fresh = _with_data(treedef, static.get()) if mutable else treedef
            return fresh.unflatten([builder(arrays, holders) for builder in builders])

        return build

    def embed(self, parts: Parts, path: Keys, rebuild: Callable[[list[Leaf]], PyTree]) -> Builder:
        """Take in a model that was taken apart by other means."""
        for entry in parts.entries:
            aliases = tuple((*path, *alias) for alias in entry.aliases)
            self.entries.append(entry._replace(path=(*path, *entry.path), aliases=aliases))
        self.arrays.extend(parts.arrays)
        self.key.append(parts.static)
        count = len(parts.arrays)
        return lambda arrays, holders: rebuild([next(arrays) for _ in range(count)])

    def add_alias(self, position: int, alias: Keys) -> None:
        entry = self.entries[position]
        self.entries[position] = entry._replace(aliases=(*entry.aliases, alias))

    def _holder(self, node: params.BaseParam, path: Keys, scope: Scope) -> Builder:
        if id(node) in self._holders:
            number, first_path, positions, _ = self._holders[id(node)]
            for i in positions:
                self.add_alias(i, (*path, *self.entries[i].path[len(first_path) :]))
            self.key.append(("tie", number))
            return lambda arrays, holders: holders[number]

        kind, attributes, start = type(node), params.attributes_of(node), len(self.arrays)
        self.key.append((kind, attributes))
        public = Metadata({k: v for k, v in attributes.items() if not k.startswith("_")})
        value = self.walk(node._value, path, Scope(params.collection_of(node), kind, public, True))
        number = len(self._holders)
        self._holders[id(node)] = number, path, range(start, len(self.arrays)), node

        def build(arrays: Iterator[Leaf], holders: Holders) -> PyTree:
            holders[number] = params.rebuild(kind, attributes, value(arrays, holders))
            return holders[number]

        return build


def _with_data(treedef: TreeDef, data: object) -> TreeDef:
    make = getattr(jax.tree_util.PyTreeDef, "from_node_data_and_children", None)
    if make is None:  # Older JAX cannot swap a node's static data, so it stays shared there.
        return treedef
    return make(jax.tree_util.default_registry, data, treedef.children())


def in_mode(tree: PyTree, mode: str) -> PyTree:
    """A copy of `tree` with the models that are embedded in it switched to `mode`."""
    walker = Walker()
    walker.notes["mode"] = mode
    builder = walker.walk(tree)
    return builder(iter(walker.arrays), {})
