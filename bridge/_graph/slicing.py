"""Computing only the part of a large constant that is read.

Models build a mask for their longest sequence and slice it, which XLA never computes whole.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from bridge._graph import kernels
from bridge._graph.indexmap import squeezed
from bridge._graph.nodes import Kind, Node

_LARGE = 2**16
Bounds = Sequence[tuple[int, int]]


def slice_early(node: Node) -> None:
    """Rewrites a slice in place, as the operation before it on slices of its operands."""
    (whole,) = node.inputs
    if (
        whole.kind is not Kind.CONSTANT
        or whole.size < _LARGE
        or set(node.params["strides"] or ()) - {1}
    ):
        return
    bounds = zip(node.params["start_indices"], node.params["limit_indices"], strict=True)
    part = _part(whole, list(bounds), {})
    node.op, node.inputs, node.params, node.origin = part.op, part.inputs, part.params, part.origin


def _part(node: Node, bounds: Bounds, made: dict[tuple[Node, Bounds], Node]) -> Node:
    key = node, tuple(bounds)
    if key not in made:
        made[key] = _made(node, bounds, made)
    return made[key]


def _made(node: Node, bounds: Bounds, made: dict[tuple[Node, Bounds], Node]) -> Node:
    shape = tuple(stop - start for start, stop in bounds)
    if not node.shape:
        return node

    def below(operand: Node, axes: Sequence[int]) -> Node:
        """`axes` has the node's axis for each of the operand's, which may be spread along it."""
        own = [
            bounds[axis] if n > 1 else (0, n) for axis, n in zip(axes, operand.shape, strict=False)
        ]
        return _part(operand, own, made)

    if node.op in kernels.ELEMENTWISE:
        inputs = tuple(below(each, range(len(shape))) for each in node.inputs)
        return dataclasses.replace(node, inputs=inputs, shape=shape)
    if node.op == "broadcast_in_dim":
        inner = below(node.inputs[0], node.params["broadcast_dimensions"])
        return dataclasses.replace(
            node, inputs=(inner,), params={**node.params, "shape": shape}, shape=shape
        )
    if (
        node.op == "reshape"
        and not node.params["dimensions"]
        and squeezed(node.shape) == squeezed(node.inputs[0].shape)
    ):
        long_axes = (axis for axis, size in enumerate(node.shape) if size != 1)
        inner = below(
            node.inputs[0], [0 if n == 1 else next(long_axes) for n in node.inputs[0].shape]
        )
        return dataclasses.replace(
            node, inputs=(inner,), params={**node.params, "new_sizes": shape}, shape=shape
        )
    starts, limits = zip(*bounds, strict=True)
    params = {"start_indices": starts, "limit_indices": limits, "strides": None}
    return Node("slice", (node,), params, shape, node.dtype, node.origin)
