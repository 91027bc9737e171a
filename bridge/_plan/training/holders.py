"""Finding the Optax state in an `nnx.Optimizer`, a `TrainState` or a checkpoint of either."""

from __future__ import annotations

import re
from collections.abc import Iterator

from bridge._core.errors import BridgeValueError, listing
from bridge._plan.training.pairing import Part, paired
from bridge._plan.training.trees import Node, Parameters, Words

Sides = tuple[Parameters, Parameters]
_FIELD = "opt_state"
_USUAL_NAME = re.compile(r"(opt|optim|optimi[sz]er)(_?state)?")


def found_in(source: Node, target: Node | None, sides: Sides) -> tuple[Node, Part]:
    """What holds the source's state, under any root, and that state paired with the target's."""
    try:
        return source, paired(*optax_states(source, target), sides)
    except BridgeValueError as error:
        fits = list(_fitting(source, target, sides, ())) if target else []
        if not fits:
            raise
        keys, holder, root = fits[0]
        # Anything else may be the inner state of a wrapper, whose own state would be lost.
        is_whole = holder.child(_FIELD) and step_of(holder)
        if len(fits) == 1 and (is_whole or _USUAL_NAME.fullmatch(keys[-1])):
            return holder, root
        roots = [".".join(keys) for keys, *_ in fits]
        raise BridgeValueError(
            f"{error} Or, if the whole state is under {listing(roots)}, which would fit, give that "
            f'part alone: from a file, with bridge.load(path, root="{roots[0]}").'
        ) from None


def _fitting(
    node: Node, target: Node, sides: Sides, above: Words
) -> Iterator[tuple[Words, Node, Part]]:
    for child in () if node.optax_class else node.children:
        if child.is_array or not child.has_arrays:
            continue
        try:
            root = paired(*optax_states(child, target), sides)
        except BridgeValueError:
            yield from _fitting(child, target, sides, (*above, child.key))
            continue
        if root.ours or not root.theirs:  # The weights themselves are no empty state.
            yield (*above, child.key), node if root.source is child else child, root


def optax_states(source: Node, target: Node | None) -> tuple[Node, Node | None]:
    """Each side without its holder. A wrapper such as SAM has an `opt_state` too, and stays."""
    if target is None:
        return _inside(source) if hasattr(source.value, "tx") else source, None
    theirs, ours = (_inside(n) if hasattr(n.value, "tx") else n for n in (source, target))
    is_stateless = ours is not target and not ours.has_arrays
    if is_stateless and step_of(theirs) and _keys(theirs) <= _keys(target):
        return Node(_FIELD, None), ours  # A file keeps nothing of an empty state.
    if _depth(theirs) > _depth(ours):
        return _inside(theirs), ours
    if _depth(ours) > _depth(theirs):
        return theirs, _inside(ours)
    if ours.optax_class or _keys(theirs) == _keys(ours) - {"params", "model"}:
        return theirs, ours
    return _inside(theirs), _inside(ours)


def step_of(holder: Node) -> Node | None:
    step = holder.child("step")
    return step.unboxed() if step and step.unboxed().is_array else None


def _inside(node: Node) -> Node:
    return node.child(_FIELD) or node


def _depth(node: Node) -> int:
    inner = node.child(_FIELD)
    return 1 + _depth(inner) if inner else 0


def _keys(node: Node) -> set[str]:
    return {child.key for child in node.children if child.has_arrays}
