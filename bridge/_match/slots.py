"""Slots: the places where weights enter the computation, as a product's matrix or otherwise."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from bridge._graph.axes import Moved, grouped, looked_up_axis
from bridge._graph.nodes import Kind, Node, unmoved
from bridge._match.layers import Layer, is_product
from bridge._match.views import Affine, Views
from bridge._plan import steps as recipes
from bridge._plan.addresses import Addresses
from bridge._plan.factored import axes_of
from bridge._plan.infer import steps_for
from bridge._plan.steps import Steps


@dataclasses.dataclass(eq=False)
class Slot:
    """The weights that one node holds.

    Attributes:
        addresses: Where they are in the model's arrays. Its shape is the slot's.
        stored: What was done to them on the way to that node.
        used: And on the way to their use.
    """

    node: Node
    addresses: Addresses
    stored: Affine
    used: Affine

    @property
    def shape(self) -> tuple[int, ...]:
        return self.addresses.shape

    @functools.cached_property
    def is_whole(self) -> bool:
        return self.addresses.is_whole()

    @functools.cached_property
    def paths(self) -> list[Hashable]:
        return [origin.name for origin in self.addresses.origins]

    def from_node(self, value: Moved) -> Moved:
        """From the node's layout to the slot's."""
        return value

    def to_node(self, value: Moved) -> Moved:
        return value


@dataclasses.dataclass(eq=False)
class Site(Slot):
    """A matrix, as `[window * in, out]`.

    Attributes:
        layers: Its uses.
        members: How many matrices, side by side, the input picks from.
        grid: The slot's shape before axes were merged.
    """

    layers: list[Layer]
    members: int
    grid: tuple[int, ...]
    forth: Steps
    back: Steps

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def columns(self) -> int:
        """Of one member."""
        return self.shape[1] // self.members

    def from_node(self, value: Moved) -> Moved:
        return _moved(value, self.forth)

    def to_node(self, value: Moved) -> Moved:
        return _moved(value, self.back)


def _moved(value: Moved, steps: Steps) -> Moved:
    return recipes.run(steps, lambda _: value, np, False)


def _is_one_hot(node: Node) -> bool:
    node = unmoved(node)
    if node.op != "convert_element_type" or unmoved(node.inputs[0]).op != "eq":
        return False
    return any(unmoved(each).kind is Kind.CONSTANT for each in unmoved(node.inputs[0]).inputs)


class Slots:
    """All the slots of one graph.

    Attributes:
        arrays: Those that are no sites, by their node, each with the uses of its views.
    """

    def __init__(self, views: Views, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._views = views
        self._layouts: dict[Hashable, tuple[Steps, Steps]] = {}
        layers = {use: layer for use in nodes if (layer := self._layer(use))}
        products: dict[Node, list[Layer]] = defaultdict(list)
        for layer in layers.values():
            products[views.chain(layer.matrix)[-1]].append(layer)
        others: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)
        for use, view in self._other_uses(nodes, outputs, layers):
            others[views.chain(view)[-1]].append((use, view))
        self.sites: list[Site] = []
        for base, uses in products.items():
            sites = self._sites(uses)
            # Weights with two jobs, such as a tied table, are one slot and are placed once.
            if base in others or sum(site.addresses.size for site in sites) > base.size * (
                1 if len(sites) > 1 else math.inf
            ):
                others[base] += [(layer.use, layer.matrix) for layer in uses]
            else:
                self.sites += sites
        self.arrays: dict[Slot, list[tuple[Node, Node]]] = {}
        for base, pairs in others.items():
            pairs.sort(key=lambda pair: pair[0].number)
            used = next(views.affine[x] for x in views.chain(pairs[0][1]) if x in views)
            self.arrays[Slot(base, views.addresses(base), views.affine[base], used)] = pairs

    def _holds_weights(self, node: Node) -> bool:
        """Whether it is a view, or matrices that the input picks from one."""
        views = self._views
        picks = [each for each in views.chain(node) if each not in views]
        if not picks:
            return bool(node.size)
        is_matrices = views.is_picked(picks[-1]) and len(picks[-1].inputs[0].shape) > 2
        return is_matrices and all(
            x.kind is Kind.CONSTANT for each in picks[:-1] for x in each.inputs[1:]
        )

    def _layer(self, use: Node) -> Layer | None:
        if not is_product(use):
            return None
        sides = [i for i in (0, 1) if self._holds_weights(use.inputs[i])]
        if use.op != "dot_general":
            sides = [i for i in sides if i == 1]
        elif len(sides) == 2:  # One may be a learned input, which is a row or is repeated.
            sides = [i for i in sides if not self._is_spread(use.inputs[i])]
        if len(sides) != 1 or _is_one_hot(use.inputs[1 - sides[0]]):  # That is a lookup.
            return None
        layer = Layer(use, sides[0])
        places = self._views.positions(layer.matrix, self._start(layer.matrix))
        varied = {axis for part in places.parts for f in part.factors for axis in self._varied(f)}
        spare = {axis for axis, n in enumerate(places.shape) if n > 1 and axis not in varied}
        if use.op == "dot_general" and len(self._views.chain(layer.matrix)) > 1:
            return layer._replace(spare=frozenset(spare))
        return layer

    @staticmethod
    def _varied(factor: np.ndarray) -> list[int]:
        return [axis for axis in axes_of(factor) if np.ptp(factor, axis).any()]

    def _is_spread(self, node: Node) -> bool:
        chain = self._views.chain(node)
        return len(node.shape) < 2 or node.size > chain[-1].size or node.kind is not Kind.WEIGHTS

    def _other_uses(
        self, nodes: Sequence[Node], outputs: Sequence[Node], layers: dict[Node, Layer]
    ) -> Iterator[tuple[Node, Node]]:
        views = self._views
        for use in nodes:
            if use in views or (use.moved and self._holds_weights(use)):
                if use in outputs:
                    yield use, use
                continue
            for side, operand in enumerate(use.inputs):
                is_matrix = use in layers and layers[use].side == side
                if not is_matrix and Kind.WEIGHTS in operand.kind and self._holds_weights(operand):
                    yield use, operand

    def _start(self, matrix: Node) -> Node:
        """The last node before the matrix is repeated or picked from."""
        chain = self._views.chain(matrix)
        return next(
            (
                inner
                for outer, inner in reversed(list(itertools.pairwise(chain)))
                if outer.size > inner.size or outer not in self._views
            ),
            matrix,
        )

    def _sites(self, layers: list[Layer]) -> list[Site]:
        found: dict[Hashable, Site] = {}
        for layer in layers:
            node = self._start(layer.matrix)
            members = self._members(layer)
            rows, columns = layer.matrix_axes()
            sizes = [[layer.matrix.shape[axis] for axis in axes] for axes in (rows, columns)]
            identity = node, tuple(rows), tuple(columns), layer.matrix.shape if members == 1 else ()
            if identity not in found:
                forth, back = self._layout(layer, node, members)
                grid = (*sizes[0], *([] if layer.is_ragged else [members]), *sizes[1])
                addresses = _moved(self._views.addresses(node), forth)
                used = next(
                    self._views.affine[x]
                    for x in self._views.chain(layer.matrix)
                    if x in self._views
                )
                stored = self._views.affine[node]
                found[identity] = Site(
                    node, addresses, stored, used, [], members, grid, forth, back
                )
            found[identity].layers.append(layer)
        return list(found.values())

    def _members(self, layer: Layer) -> int:
        if layer.is_ragged:
            return layer.matrix.shape[0]
        picks = [node for node in self._views.chain(layer.matrix) if self._views.is_picked(node)]
        if not picks:
            return 1
        shape = picks[0].inputs[0].shape
        return shape[looked_up_axis(picks[0].params, shape) or 0]

    def _layout(self, layer: Layer, node: Node, members: int) -> tuple[Steps, Steps]:
        """The steps from the node to the matrix, and back."""
        rows, columns = layer.matrix_axes()
        key = (node.shape, tuple(rows), tuple(columns)) if node is layer.matrix else layer
        if key not in self._layouts:
            first = tuple(
                slice(1) if i in layer.spare else slice(None)
                for i in range(len(layer.matrix.shape))
            )
            matrices = [
                grouped(
                    self._views.positions(layer.matrix, node, i)[first],
                    [*layer.spare, *rows],
                    columns,
                )
                for i in range(1 if layer.is_ragged else members)
            ]
            places = Addresses.concatenated(matrices, 1)
            landed = (each for _, each in Addresses.of_array("", places.shape).sent_to(places))
            self._layouts[key] = steps_for(places), steps_for(Addresses.overlaid(list(landed)))
        return self._layouts[key]
