"""What Flax's state dict of a model has beside its arrays, without which Flax refuses it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from bridge._checkpoints.extras import Blank, Names
from bridge._checkpoints.positional import skeleton_of
from bridge._core.model import Model
from bridge._core.tree import one_level, path_key
from bridge._core.types import PyTree


def _blanks(node: PyTree, names: Names) -> Iterator[tuple[Names, Blank]]:
    if node is None or type(node) in (str, bool, float) or _is_small_integer(node):
        yield names, node
    elif isinstance(node, Mapping | list | tuple) or dataclasses.is_dataclass(node):
        children, treedef = one_level(node)
        if not children and treedef.node_data() is not None:
            yield names, {}
        for key, child in children:
            yield from _blanks(child, (*names, str(path_key(key))))


def _is_small_integer(node: object) -> bool:
    return type(node) is int and node.bit_length() < 64


def blanks_of(model: Model) -> dict[Names, Blank]:
    if model.backend not in ("pytree", "paths", "linen"):
        return {}
    tree = skeleton_of(model)[0]
    if model.backend == "linen" and isinstance(tree, tuple):  # The module, then its variables.
        tree = tree[-1]
    return dict(_blanks(tree, ()))
