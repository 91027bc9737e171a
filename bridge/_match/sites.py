"""Where weights meet the rest of the computation: in a product, or in any other way."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable

import numpy as np

from bridge._graph import kernels
from bridge._graph.axes import dot_axes, grouped
from bridge._match.machine import Machine
from bridge._match.trace import Kind, Node

_ROLES = {
    **dict.fromkeys(("add", "add_any", "gather", "dynamic_slice", "concatenate"), "added"),
    **dict.fromkeys(("mul", "div", "dot_general"), "multiplied"),
    **dict.fromkeys(("sqrt", "rsqrt", "pow"), "under a root"),
    "sub": "subtracted",
}


@dataclasses.dataclass(eq=False)
class Site:
    """One matrix in a matrix product or convolution, brought to the form `[window, in, out]`."""

    machine: Machine
    uses: list[Node]
    window: int
    width: int
    columns: int
    groups: int
    is_summed: bool = False  # Whether its result is added to other activations.

    @property
    def rows(self) -> int:
        return self.window * self.width

    @property
    def view(self) -> Node:
        return weights_of(self.uses[0])

    def matrix(self) -> np.ndarray:
        """The address of each weight, as `[window * in, out]`."""
        return grouped(self.machine.addresses(self.view), *_matrix_axes(self.uses[0]))

    def column_labels(self) -> np.ndarray:
        """For each element of the first use's result, its column."""
        use = self.uses[0]
        if use.op == "conv_general_dilated":
            axes = [use.params["dimension_numbers"][2][1]]
        else:
            batch, free, _ = dot_axes(use.params, use.weight_side or 0, len(self.view.shape))
            first = len(use.shape) - len(free) if use.weight_side else len(batch)
            axes = [*range(len(batch)), *range(first, first + len(free))]
        shape = [size if axis in axes else 1 for axis, size in enumerate(use.shape)]
        return np.broadcast_to(np.arange(self.columns, dtype=np.int32).reshape(shape), use.shape)


@dataclasses.dataclass(eq=False)
class Vector:
    """Weights that are used in any way but as a product's matrix, such as a scale or a table.

    Attributes:
        extents: The weights as used, then each larger array that they were picked from.
        anchor: The first activation that they affect.
    """

    extents: list[Node]
    uses: list[Node]
    role: str
    affine: tuple[float, float]
    anchor: Node


def weights_of(use: Node) -> Node:
    return use.inputs[use.weight_side or 0]


def input_of(use: Node) -> Node:
    return use.inputs[1 - (use.weight_side or 0)]


def _matrix_axes(use: Node) -> tuple[list[int], list[int]]:
    if use.op == "conv_general_dilated":
        out, into, *window = use.params["dimension_numbers"][1]
        return [*window, into], [out]
    batch, free, summed = dot_axes(use.params, use.weight_side or 0, len(weights_of(use).shape))
    return summed, batch + free


def as_features(use: Node, value: np.ndarray) -> np.ndarray:
    """A product's input as `[positions, features]`."""
    if use.op == "conv_general_dilated":
        batch, feature, *spatial = use.params["dimension_numbers"][0]
        return grouped(value, [batch, *spatial], [feature])
    batch_axes, free, summed = dot_axes(use.params, 1 - (use.weight_side or 0), value.ndim)
    return grouped(value, free, batch_axes + summed)


def _identity(addresses: np.ndarray) -> Hashable:
    sample = addresses[tuple(slice(None, None, max(1, n - 1)) for n in addresses.shape)]
    return addresses.shape, sample.tobytes()


def find_sites(machine: Machine) -> list[Site]:
    found: dict[Hashable, Site] = {}
    for use in machine.nodes:
        if use.weight_side is None or not weights_of(use).size:
            continue
        view, (rows, columns) = weights_of(use), _matrix_axes(use)
        size = [math.prod(view.shape[i] for i in axes) for axes in (rows, columns)]
        if use.op == "conv_general_dilated":
            width, groups = view.shape[rows[-1]], use.params["feature_group_count"]
        else:
            batch = use.params["dimension_numbers"][1][use.weight_side]
            width, groups = size[0], math.prod(view.shape[i] for i in batch)
        site = Site(machine, [], size[0] // width, width, size[1], groups)
        identity = _identity(machine.addresses(view).transpose(rows + columns))
        found.setdefault(identity, site).uses.append(use)
    return list(found.values())


def extents_of(view: Node) -> list[Node]:
    extents, node = [view], view
    while node.op != "weight":
        inner = [each for each in node.inputs if each.kind is Kind.VIEW]
        if len(set(inner)) != 1 or (node.op in kernels.LAYOUT and len(node.moved) > 1):
            break
        repeats = node.op == "gather" and len(np.unique(node.inputs[1].value)) < node.inputs[1].size
        if inner[0].size < node.size or repeats:
            extents = [inner[0]]
        elif inner[0].size > node.size:
            extents.append(inner[0])
        node = inner[0]
    return extents


def find_vectors(machine: Machine, attached: np.ndarray) -> list[Vector]:
    """Every use of weights that is neither a site nor a bias, whose addresses `attached` marks."""
    found: dict[Hashable, Vector] = {}
    uses = [(use, view) for use in machine.nodes if use.kind > Kind.VIEW for view in use.inputs]
    uses += [(view, view) for view in machine.graph.outputs.values()]
    for use, view in uses:
        is_matrix = use.weight_side is not None and view is weights_of(use)
        if view.kind is not Kind.VIEW or is_matrix or not view.size:
            continue
        if use.op in ("add", "add_any") and attached[machine.addresses(extents_of(view)[0])].all():
            continue
        extents, anchor, role = extents_of(view), use, _ROLES.get(use.op, use.op)
        while anchor.kind is not Kind.ACTIVATION and machine.consumers[anchor]:
            anchor = machine.consumers[anchor][0]
        if role == "added" and view.affine[0] < 0:
            role = "subtracted"
        if use.op == "dot_general" and use.params["dimension_numbers"][0][0]:
            role = "added"  # A table that is read through a one-hot product.
        vector = Vector(extents, [], role, view.affine, anchor)
        found.setdefault(_identity(machine.addresses(extents[0]).squeeze()), vector).uses.append(
            use
        )
    return list(found.values())
