"""Finding the Optax state in an `nnx.Optimizer`, a `TrainState` or a checkpoint of either."""

from __future__ import annotations

from bridge._plan.training.trees import Node

_FIELD = "opt_state"


def optax_states(source: Node, target: Node | None) -> tuple[Node, Node | None]:
    """Each side without its holder. A wrapper such as SAM has an `opt_state` too, and stays."""
    if target is None:
        return _inside(source) if hasattr(source.value, "tx") else source, None
    theirs, ours = (_inside(n) if hasattr(n.value, "tx") else n for n in (source, target))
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
