"""`Plan.apply_labels`: a mask or labels, from the source's parameters to the target's."""

from __future__ import annotations

from bridge._core.errors import BridgeTypeError, BridgeValueError, listing
from bridge._core.leaves import is_array
from bridge._core.types import PyTree
from bridge._plan.entries import Entries
from bridge._plan.training.routes import routes_of
from bridge._plan.training.trees import Node, Parameters, Words, tree_of, words_of


def _label(leaf: Node, words: Words) -> object:
    if not is_array(leaf.value):
        return leaf.value
    if leaf.shape:
        raise BridgeValueError(
            f"{'.'.join(words)} is an array, not one label. For a mask of each element, use "
            "plan.apply."
        )
    return leaf.read().item()


def _by_source(tree: Node, sources: Parameters) -> dict[str, object]:
    """As in Optax, a leaf may stand for all the parameters below it."""
    leaves = {words: leaf for words, leaf in tree.leaves() if leaf.value is not None}
    found = {}
    for words, leaf in leaves.items():
        if owner := sources.owner(words):
            found[owner[0]] = _label(leaf, words)
    for name in set(sources.trained) - found.keys():
        for words in (words_of(name), ("params", *words_of(name))):
            for cut in range(len(words)):
                if words[:cut] in leaves:
                    found[name] = _label(leaves[words[:cut]], words[:cut])
    return found


def carry_labels(plan: Entries, tree: PyTree, into: PyTree, default: object) -> PyTree:
    root = tree_of(tree)
    if callable(tree) and not root.children:
        raise BridgeTypeError(
            "apply_labels takes a tree. Call the function on the source's parameters first."
        )
    labels, result = _by_source(root, Parameters(plan.sources)), {}
    for name, route in routes_of(plan).items():
        trained = [each for each in route.sources if plan.sources[each].collection == "params"]
        found = {source: labels.get(source, default) for source in trained}
        if lacking := [source for source, label in found.items() if label is None]:
            raise BridgeValueError(
                f"The tree has no label for {listing(lacking)}. Shape it as the source's "
                "parameters are, or give default=."
            )
        first, *others = found.values() or [default]
        if any(label != first for label in others):
            raise BridgeValueError(
                f"{name} would need two labels, since it joins "
                f"{listing(f'{source} ({label!r})' for source, label in found.items())}. Give "
                "them one label, or keep them apart in the target."
            )
        result[name] = first
    targets = Parameters(plan.targets)
    result = {name: result.get(name, default) for name in targets.trained}
    root = tree_of(dict.fromkeys(result, 0) if into is None else into)
    places = {node: name for node, name in targets.places(root).items() if name in result}
    if new := [name for name in places.values() if result[name] is None]:
        raise BridgeValueError(
            f"{listing(new)} has no counterpart in the source. Give its label as default=."
        )
    stray = [words for words, leaf in root.leaves() if leaf.shape and not targets.owner(words)]
    if stray:
        raise BridgeValueError(
            f"into= has {listing(map('.'.join, stray), 4)}, which the plan's target lacks. Give "
            "the target's parameters."
        )
    return root.rebuilt({node: result[name] for node, name in places.items()})
