"""The matcher's view of a graph: constants folded, and each value sorted by its use of weights."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bridge._core.leaves import is_key, to_host
from bridge._graph import kernels, nodes
from bridge._graph.evaluate import stored
from bridge._graph.fallback import working_dtype
from bridge._graph.function import concrete

# One epsilon and one fill stand for all, so that those differences never stop the search.
_EPSILON, _FILL = 1e-6, 1e9


class Kind(enum.IntEnum):
    CONSTANT = 0
    DATA = 1  # Depends on the input, but on no weight.
    VIEW = 2  # Weights that were only moved, scaled by a number or shifted by one.
    DERIVED = 3  # Any other function of weights alone.
    ACTIVATION = 4


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One value. Nodes are numbered in order of execution."""

    number: int
    op: str
    inputs: tuple[Node, ...]
    params: Mapping[str, Any]
    shape: tuple[int, ...]
    dtype: Any
    kind: Kind
    eqn: Any = None
    value: Any = None  # Of constants and inputs.
    affine: tuple[float, float] = (1.0, 0.0)  # A view is scale * weight + offset.
    weight_side: int | None = None  # Of a product with weights: which operand they are.
    expanded: bool = False  # Weights that were broadcast, as a learned first state is.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, np.dtype) and self.dtype.kind in "fc"

    @property
    def is_weights(self) -> bool:
        return self.kind in (Kind.VIEW, Kind.DERIVED)

    @property
    def moved(self) -> tuple[Node, ...]:
        """The operands whose values a layout operation moves."""
        return self.inputs[: kernels.LAYOUT[self.op]] if self.op in kernels.LAYOUT else ()

    def number_value(self) -> float | None:
        """The one real number that a constant holds throughout, if it does."""
        if (
            self.kind is not Kind.CONSTANT
            or not self.size
            or not isinstance(self.value, np.ndarray)
        ):
            return None
        first = self.value.flat[0]
        return (
            float(first) if self.value.dtype.kind != "c" and (self.value == first).all() else None
        )


def ancestors(roots: Iterable[Node], stop: Any = lambda node: False) -> list[Node]:
    """`roots` and all they depend on, in order, not looking behind nodes where `stop` holds."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        for each in () if stop(node) else node.inputs:
            if each not in seen:
                seen.add(each)
                pending.append(each)
    return sorted(seen, key=lambda node: node.number)


class Graph:
    """A captured graph at one input.

    Args:
        captured: The graph.
        arrays: The model's arrays. Those at `weights` may be abstract; the rest are folded in.
        data: The input's arrays.

    Attributes:
        branches: The results of each branch of a `cond`, taken or not.
    """

    def __init__(
        self,
        captured: nodes.Graph,
        arrays: Sequence[Any],
        weights: Collection[int],
        data: Sequence[Any],
    ) -> None:
        self.low_precision = False
        self.branches: list[Node] = []
        self._count = 0
        made: dict[nodes.Node, Node] = {}
        for i, (leaf, array) in enumerate(zip(captured.weights.values(), arrays, strict=True)):
            is_weight = i in weights
            made[leaf] = (
                self._add(leaf, "weight", (), Kind.VIEW)
                if is_weight
                else self._given(leaf, concrete(array))
            )
        self.leaves = list(made.values())
        for leaf, array in zip(captured.inputs, data, strict=True):
            made[leaf] = self._given(leaf, array, Kind.DATA)
        for node in nodes.ancestors(captured.outputs.values(), lambda each: each.op == "draw"):
            if node not in made:
                made[node] = self._converted(node, made)
        self.outputs = {name: made[node] for name, node in captured.outputs.items()}

    def _add(self, like: nodes.Node, op: str, inputs: Sequence[Node], kind: Kind) -> Node:
        self.low_precision |= like.is_float and like.dtype.itemsize < 4
        self._count += 1
        dtype = None if like.dtype is None else working_dtype(like.dtype)
        return Node(
            self._count,
            op,
            tuple(inputs),
            like.params,
            like.shape,
            dtype,
            kind,
            like.origin.equation,
        )

    def _given(self, like: nodes.Node, value: Any, kind: Kind = Kind.CONSTANT) -> Node:
        node = self._add(like, "given", (), kind)
        node.value = value if is_key(value) else np.asarray(to_host(value), node.dtype)
        return node

    def _converted(self, old: nodes.Node, made: Mapping[nodes.Node, Node]) -> Node:
        if old.op == "constant":
            return self._given(old, _standing_for(old))
        if old.op == "draw":  # Dropout keeps every unit.
            return self._given(old, np.full(old.shape, 1.99 if old.params["flipped"] else 1.01))
        inputs = [made[each] for each in old.inputs]
        if old.op == "cast":
            self.low_precision |= old.is_float and old.dtype.itemsize < 4
            return inputs[0]
        node = self._add(old, old.op, inputs, Kind.CONSTANT)
        _classify(node)
        if node.kind is Kind.CONSTANT:
            values = [each.value for each in inputs]
            node.value = kernels.run(node.op, node.params, node.eqn, values, node.dtype)
        elif node.op == "select_n" and nodes.unmoved(old.inputs[0]).size == 1:
            self.branches += [each for each in inputs[1:] if each.kind is Kind.ACTIVATION]
        return node


def _standing_for(constant: nodes.Node) -> Any:
    value, role = stored(constant.params["value"]), constant.params.get("role")
    if role == "fill":
        return np.where(np.abs(value) >= kernels.SMALLEST_FILL, np.sign(value) * _FILL, value)
    return np.asarray(_EPSILON) if role == "epsilon" else value


def _affine_of(node: Node) -> tuple[float, float] | None:
    """The scale and offset of `node`, if it is a view of its operand's weights."""
    views = [each for each in node.inputs if each.kind is not Kind.CONSTANT]
    if any(each.kind is not Kind.VIEW for each in views) or len({v.affine for v in views}) != 1:
        return None
    scale, offset = views[0].affine
    if node.op in kernels.LAYOUT:
        return (scale, offset) if all(view in node.moved for view in views) else None
    if node.op == "neg":
        return -scale, -offset
    if len(node.inputs) != 2 or len(views) != 1:
        return None
    first = node.inputs[0] is views[0]
    number = node.inputs[first].number_value()
    if number is None or not math.isfinite(number):
        return None
    if node.op == "add" or (node.op == "sub" and first):
        return scale, offset + (number if node.op == "add" else -number)
    if node.op == "sub":
        return -scale, number - offset
    if number and (node.op == "mul" or (node.op == "div" and first)):
        factor = number if node.op == "mul" else 1 / number
        return scale * factor, offset * factor
    return None


def _weight_side(node: Node) -> int | None:
    if node.op == "conv_general_dilated":
        return 1 if node.inputs[1].is_weights and node.params["batch_group_count"] == 1 else None
    if node.op != "dot_general" or not node.params["dimension_numbers"][0][0]:
        return None
    sides = [i for i in (0, 1) if node.inputs[i].is_weights]
    if len(sides) == 2:  # Unless one is a learned input, this is arithmetic on weights.
        sides = [i for i in sides if not node.inputs[i].expanded and len(node.inputs[i].shape) > 1]
    if len(sides) != 1:
        return None
    other = node.inputs[1 - sides[0]]
    while other.op in kernels.LAYOUT and len(other.moved) == 1:
        other = other.inputs[0]
    one_hot = other.op == "convert_element_type" and other.inputs[0].op == "eq"
    return None if one_hot and other.kind <= Kind.DATA else sides[0]  # That is a table lookup.


def _classify(node: Node) -> None:
    kinds = {each.kind for each in node.inputs}
    weights = kinds & {Kind.VIEW, Kind.DERIVED}
    node.weight_side = _weight_side(node)
    if Kind.ACTIVATION in kinds or node.weight_side is not None or (weights and Kind.DATA in kinds):
        node.kind = Kind.ACTIVATION
    elif not weights:
        node.kind = max(kinds, default=Kind.CONSTANT)
    else:
        node.expanded = node.op == "broadcast_in_dim" or any(x.expanded for x in node.inputs)
        affine = _affine_of(node)
        node.kind, node.affine = (
            (Kind.DERIVED, node.affine) if affine is None else (Kind.VIEW, affine)
        )
