"""Views: weights that were only moved, scaled by a number or shifted by one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bridge._graph import kernels
from bridge._graph.addresses import moved_addresses
from bridge._graph.axes import looked_up_axis
from bridge._graph.evaluate import Run
from bridge._graph.nodes import Kind, Node, consumers_in, scalar_of, unmoved
from bridge._plan.addresses import Addresses


class Affine(NamedTuple):
    """`scale * weights + offset`."""

    scale: float = 1.0
    offset: float = 0.0


class Views:
    """The views in one graph.

    Attributes:
        affine: For each view, what was done to its weights.
        constants: Gives the value of what depends on nothing.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.consumers = consumers_in(nodes)
        self.constants = Run(lenient=True)
        self.affine: dict[Node, Affine] = {}
        self._addresses: dict[Node, Addresses] = {}
        for node in nodes:
            if node.kind is Kind.WEIGHTS and (affine := self._affine_of(node)) is not None:
                self.affine[node] = affine

    def __contains__(self, node: Node) -> bool:
        return node in self.affine

    def number(self, node: Node) -> float | None:
        """The one real number that a constant holds throughout. An epsilon counts as none."""
        if node.kind is not Kind.CONSTANT or not node.size or not isinstance(node.dtype, np.dtype):
            return None
        if unmoved(node).params.get("role") == "epsilon":
            return 0.0
        if (number := scalar_of(node)) is not None or node.dtype.kind == "c":
            return number
        value = self.constants.value(node)
        return float(value.flat[0]) if (value == value.flat[0]).all() else None

    def _affine_of(self, node: Node) -> Affine | None:
        if node.op == "weight":
            return Affine()
        views = [each for each in node.inputs if each.kind is not Kind.CONSTANT]
        found = {self.affine.get(each) for each in views}
        if len(found) != 1 or (affine := found.pop()) is None:
            return None
        scale, offset = affine
        if node.op in kernels.LAYOUT:
            return affine if all(view in node.moved for view in views) else None
        if node.op == "cast" or (node.op == "convert_element_type" and node.is_float):
            return affine
        if node.op == "neg":
            return Affine(-scale, -offset)
        if node.op not in ("add", "sub", "mul", "div") or len(views) != 1:
            return None
        is_first = node.inputs[0] is views[0]
        number = self.number(node.inputs[is_first])
        if number is None or not math.isfinite(number):
            return None
        if node.op == "add":
            return Affine(scale, offset + number)
        if node.op == "sub":
            return Affine(scale, offset - number) if is_first else Affine(-scale, number - offset)
        if not number or (node.op == "div" and not is_first):
            return None
        factor = number if node.op == "mul" else 1 / number
        return Affine(scale * factor, offset * factor)

    def is_picked(self, node: Node) -> bool:
        """Whether the input chooses among the members of a view, as a router does among experts."""
        return (
            node.op == "gather"
            and node.inputs[0] in self
            and node not in self
            and looked_up_axis(node.params, node.inputs[0].shape) is not None
        )

    def under(self, node: Node) -> Node | None:
        """The one operand whose weights a view or a pick holds."""
        if node in self and len(node.moved) < 2:
            return next((each for each in node.inputs if each in self), None)
        if node in self and node.op in ("concatenate", "stack") and len(set(node.inputs)) == 1:
            return node.inputs[0]
        return node.inputs[0] if node not in self and len(node.moved) == 1 else None

    def chain(self, node: Node) -> list[Node]:
        """From a view or a pick down to its base: an array, or one of the pieces it is cut into."""
        found = [node]
        while not self._is_piece(found[-1]) and (inner := self.under(found[-1])) is not None:
            found.append(inner)
        return found

    def _is_piece(self, node: Node) -> bool:
        """Of a fused or a stacked array, unlike the rows that an example reads of a table."""
        if node.op not in ("slice", "dynamic_slice") or node not in self:
            return False
        whole = node.inputs[0]
        uses = self.consumers[whole]
        if node.size == whole.size or any(use.op != node.op or use not in self for use in uses):
            return False
        read = sum(use.size for use in uses)
        return read == whole.size or (len(uses) > 1 and whole.size / 2 < read < whole.size)

    def addresses(self, node: Node) -> Addresses:
        """Where in the model's arrays each element of a view is."""
        if node not in self._addresses:
            if node.op == "weight":
                found = Addresses.of_array(node.params["path"], node.shape)
            elif node in self:
                found = self._through(node, self.addresses, 0)
            else:
                found = Addresses(node.shape, [])
            self._addresses[node] = found
        return self._addresses[node]

    def positions(self, node: Node, base: Node, member: int = 0) -> Addresses:
        """Where in `base` each element of a view or a pick is, if every pick takes `member`."""
        if node is base:
            return Addresses.of_array("", base.shape)
        return self._through(node, lambda each: self.positions(each, base, member), member)

    def _through(self, node: Node, of: Callable[[Node], Addresses], member: int) -> Addresses:
        if not node.moved:
            return of(next(each for each in node.inputs if each in self)).broadcast_to(node.shape)
        indices = [
            self.constants.value(x) if x.kind is Kind.CONSTANT else np.full(x.shape, member)
            for x in node.inputs[len(node.moved) :]
        ]
        return moved_addresses(node, list(map(of, node.moved)), indices)
