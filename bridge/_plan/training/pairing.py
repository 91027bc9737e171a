"""Which part of the source's optimizer state goes to which part of the target's."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from bridge._core.errors import BridgeValueError, listing
from bridge._plan.training.trees import Mirror, Node, Parameters


@dataclasses.dataclass(eq=False)
class Part:
    """A container or a leaf of the state, on both sides.

    Attributes:
        target: `None` if there is no state to fill.
        theirs: The source's leaves by parameter, if this part is shaped like the parameters.
        ours: Likewise, the target's.
    """

    source: Node
    target: Node | None
    parent: Part | None
    theirs: Mirror | None = None
    ours: Mirror | None = None
    children: list[Part] = dataclasses.field(default_factory=list)

    @property
    def node(self) -> Node:
        """The side that has Optax's classes: a state from a file has lost them."""
        return self.target or self.source

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.parent.keys, self.node.key) if self.parent else ()

    @property
    def owner(self) -> str | None:
        """The class of Optax's that this part is a field of."""
        return self.parent.node.optax_class if self.parent else None

    @property
    def name(self) -> str:
        path = ".".join(self.keys) or "state"
        return f"{path} ({self.owner})" if self.owner else path

    def above(self) -> Iterator[Part]:
        if self.parent:
            yield self.parent
            yield from self.parent.above()

    def beside(self) -> dict[str, Part]:
        return {part.node.key: part for part in self.parent.children} if self.parent else {}

    def walk(self) -> Iterator[Part]:
        yield self
        for child in self.children:
            yield from child.walk()


def paired(
    source: Node,
    target: Node | None,
    sides: tuple[Parameters, Parameters],
    parent: Part | None = None,
) -> Part:
    part = Part(source, target, parent)
    theirs = sides[0].mirror(source)
    ours = theirs if target is None else sides[1].mirror(target)
    if theirs or ours or (theirs is not None and _is_masked_throughout(part.node)):
        if theirs is None:
            raise _stray(part, source, sides[0], "source")
        if ours is None:
            raise _stray(part, part.node, sides[1], "target")
        part.theirs, part.ours = theirs, None if target is None else ours
    elif target is None:
        part.children = [paired(child, None, sides, part) for child in source.children]
    elif source.unboxed().is_array or target.unboxed().is_array:
        if not (source.unboxed().is_array and target.unboxed().is_array):
            raise _other_optimizer(part, "only one has an array there")
    else:
        part.children = [paired(a, b, sides, part) for a, b in _children(part, source, target)]
    return part


def _is_masked_throughout(node: Node) -> bool:
    return bool(node.children) and any(leaf.is_masked for _, leaf in node.leaves())


def _children(part: Part, source: Node, target: Node) -> list[tuple[Node, Node]]:
    classes = source.optax_class, target.optax_class
    if all(classes) and classes[0] != classes[1] and source.has_arrays:
        raise _other_optimizer(part, f"the source has {classes[0]}, and into= has {classes[1]}")
    spare, pairs = {child.key: child for child in source.children}, []
    for position, child in enumerate(target.children):
        found = spare.pop(child.key, None)
        if found is None and isinstance(target.value, tuple):  # A pickle keeps no field's name.
            found = spare.pop(str(position), None)
        if classes[1] == "MonitorState" and child.key == "measurements" and not child.has_arrays:
            continue  # A fresh state has none. Each step writes them anew, and reads none.
        pairs.append((found or Node(child.key, None), child))
    if extra := [key for key, child in spare.items() if child.has_arrays]:
        raise _other_optimizer(part, f"into= has no place for {listing(extra)}")
    # A group that is empty in the source can hold arrays in the target, but has its count.
    if target.has_arrays and not source.has_arrays and part.parent is None:
        raise _other_optimizer(part, "the source's state is empty")
    return pairs


def _other_optimizer(part: Part, cause: str) -> BridgeValueError:
    return BridgeValueError(
        f"The two optimizers differ at {part.name}: {cause}. Make into= with the optimizer that "
        "the source was trained with, chained in the same order."
    )


def _stray(part: Part, node: Node, side: Parameters, role: str) -> BridgeValueError:
    leaves = (words for words, leaf in node.leaves() if leaf.is_array)
    names = [".".join(words) for words in leaves if side.owner(words) is None]
    return BridgeValueError(
        f"In the {role}'s optimizer, {part.name} has {listing(names, 4)}, which the plan's {role} "
        f"lacks. Give the state that was made for the {role}'s parameters: "
        f"{listing(side.trained, 4)}."
    )
