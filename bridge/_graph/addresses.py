"""Following addresses through a graph's layout operations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge._graph import kernels
from bridge._graph.axes import looked_up_axis
from bridge._graph.nodes import Node
from bridge._plan.addresses import Addresses


def moved_addresses(
    node: Node, operands: Sequence[Addresses], indices: Sequence[np.ndarray]
) -> Addresses:
    """Through one layout operation."""
    is_lookup = node.op == "gather" and looked_up_axis(node.params, operands[0].shape) is not None
    if node.op in kernels.FACTORED and (node.op != "gather" or is_lookup):
        found = kernels.moved(node.op, {**node.params, "mode": None}, [*operands, *indices])
        assert isinstance(found, Addresses)
        return found
    ends = np.cumsum([operand.size for operand in operands])
    labels = [
        np.arange(end - x.size, end).reshape(x.shape) for x, end in zip(operands, ends, strict=True)
    ]
    order = kernels.moved(node.op, {**node.params, "mode": None}, [*labels, *indices])
    flat = Addresses.concatenated([operand.reshape(-1) for operand in operands], 0)
    return flat[order.ravel()].reshape(node.shape)
