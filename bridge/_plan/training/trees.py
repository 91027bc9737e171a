"""Any framework's tree as plain nodes, and the parameters that its leaves belong to."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from bridge._core.errors import BridgeValueError, listing
from bridge._core.leaves import NUMBERS, is_array
from bridge._core.path import parse, parse_leniently
from bridge._core.tree import one_level, path_key
from bridge._core.types import Array, PyTree, Shape, TreeDef
from bridge._plan.entries import Slot

Words = tuple[str, ...]
# The key under which NNX's Variables, Linen's boxes and bridge's holders keep their array.
_BOXES = ("value", "raw_value", "_value")


@functools.lru_cache(maxsize=2**16)
def words_of(key: str) -> Words:
    """So that nested keys, Haiku's `mlp/linear` and the written `mlp.linear` are all alike."""
    keys = parse_leniently(key)[0]
    return tuple(word for each in keys for word in re.findall(r"[^./\[\]]+", str(each)))


@dataclasses.dataclass(eq=False)
class Node:
    """A container or a leaf. A leaf may be an array of a checkpoint, which is not read yet."""

    key: str
    value: PyTree
    children: list[Node] = dataclasses.field(default_factory=list)
    treedef: TreeDef = None

    @property
    def is_array(self) -> bool:
        return is_array(self.value) or isinstance(self.value, NUMBERS) or self._is_stored

    @property
    def _is_stored(self) -> bool:
        return hasattr(self.value, "key_impl")

    @property
    def is_masked(self) -> bool:
        return self.optax_class == "MaskedNode"

    @property
    def optax_class(self) -> str | None:
        kind = type(self.value)
        return kind.__name__ if kind.__module__.partition(".")[0] == "optax" else None

    @property
    def shape(self) -> Shape:
        return tuple(getattr(self.value, "shape", ()))

    @functools.cached_property
    def has_arrays(self) -> bool:
        return self.is_array or any(child.has_arrays for child in self.children)

    def read(self) -> Array:
        if not self._is_stored:
            return np.asarray(self.value) if isinstance(self.value, NUMBERS) else self.value
        data, impl = self.value.read(), self.value.key_impl
        return data if impl is None else jax.random.wrap_key_data(data, impl=impl)

    def child(self, key: str) -> Node | None:
        return next((child for child in self.children if child.key == key), None)

    def unboxed(self) -> Node:
        if len(self.children) == 1 and self.children[0].key in _BOXES:
            return self.children[0].unboxed()
        return self

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    def leaves(self, above: Words = ()) -> Iterator[tuple[Words, Node]]:
        if not self.children:
            yield above, self
        for child in self.children:
            yield from child.leaves((*above, *words_of(child.key)))

    def rebuilt(self, replacements: Mapping[Node, PyTree]) -> PyTree:
        """A copy of the tree, with other values in the place of some nodes."""
        if self in replacements:
            return replacements[self]
        if not self.children:
            return self.value
        return self.treedef.unflatten([child.rebuilt(replacements) for child in self.children])


def tree_of(value: PyTree, key: str = "") -> Node:
    if hasattr(value, "stored"):
        return _nested(value.stored)
    if is_array(value):
        return Node(key, value)
    children, treedef = one_level(value)
    return Node(key, value, [tree_of(child, str(path_key(k))) for k, child in children], treedef)


def _nested(stored: Mapping[str, object]) -> Node:
    nodes: dict[Words, Node] = {(): Node("", None)}
    for name, item in stored.items():
        keys = tuple(map(str, parse(name)[0]))
        for depth in range(1, len(keys) + 1):
            if keys[:depth] not in nodes:
                nodes[keys[:depth]] = Node(keys[depth - 1], None)
                nodes[keys[: depth - 1]].children.append(nodes[keys[:depth]])
        nodes[keys].value = item
    return nodes[()]


# By parameter, its leaves. Most have one, at (); SM3 has one for each axis, at ("0",) and so on.
Mirror = dict[str, dict[Words, Node]]


class Parameters:
    """One side of a plan, for finding its arrays in a tree that its own framework shaped."""

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self.slots = slots
        self.trained = [name for name, slot in slots.items() if slot.collection == "params"]
        self._names: dict[Words, str] = {}
        for name in self.trained:
            if (other := self._names.setdefault(words_of(name), name)) != name:
                raise BridgeValueError(
                    f"The parameters {listing((other, name))} cannot be told apart in an "
                    "optimizer's state. Rename one, and port again."
                )
        for name, slot in slots.items():
            self._names.setdefault(words_of(name), name)
            self._names.setdefault((slot.collection, *words_of(name)), name)

    def at(self, words: Words) -> str | None:
        return self._names.get(words)

    def owner(self, words: Words) -> tuple[str, Words] | None:
        """The array that a leaf at `words` belongs to, and the leaf's place within it."""
        for cut in range(len(words), -1, -1):
            if words[:cut] in self._names:
                return self._names[words[:cut]], tuple(w for w in words[cut:] if w not in _BOXES)
            if cut and not (words[cut - 1].isdigit() or words[cut - 1] in _BOXES):
                break
        return None

    def mirror(self, node: Node) -> Mirror | None:
        """The leaves of `node` by parameter, if it is shaped like the parameters."""
        if node.optax_class or node.key == "hyperparams":  # A weight may be called `b1` too.
            return None
        found: Mirror = {}
        for words, leaf in node.leaves():
            if not leaf.is_array:
                continue
            if (owner := self.owner(words)) is None:
                return None
            name, place = owner
            if not name and leaf.shape != self.slots[name].shape:  # The model is one bare array.
                return None
            if self.slots[name].collection == "params":
                found.setdefault(name, {})[place] = leaf
        return found if found or not node.has_arrays else None

    def places(self, node: Node, above: Words = ()) -> dict[Node, str]:
        """The nodes of a tree of parameters that stand for one array each, boxes included."""
        if (name := self.at(above)) is not None and node.value is not None:
            return {node: name}
        found: dict[Node, str] = {}
        for child in node.children:
            found |= self.places(child, (*above, *words_of(child.key)))
        return found
