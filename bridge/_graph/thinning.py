"""A graph of a long sequence, cut down to a few of its positions.

Masks, positions and tables keep the values that they have at those positions of the long
sequence, so a window of 4,096 shows at the cost of a dozen tokens. Sums over the sequence run over
the kept positions alone, so the result is another function: it is only for comparing two graphs
that were thinned alike.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from bridge._graph import kernels
from bridge._graph.axes import Params
from bridge._graph.nodes import Graph, Kind, Node

# Up to this many elements, what does not depend on both input and weights is computed whole.
_LARGEST_WHOLE = 2**22
_POSITIONWISE = {*kernels.ELEMENTWISE, "transpose", "squeeze", "broadcast_in_dim"}
_ANY_AXES = {
    *kernels.ELEMENTWISE,
    *("transpose", "squeeze", "stack", "dot_general", "result"),
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and", "argmax", "argmin"),
}


class CannotThin(Exception):
    """An operation reads neighbouring positions, as a convolution does."""


def thinned(graph: Graph, length: int, positions: Sequence[int]) -> Graph:
    """Every axis whose size is a multiple of `length` is taken to hold the sequence."""
    thinner = _Thinner(length, tuple(positions))
    for node in graph.nodes:
        thinner.add(node)
    outputs = {name: thinner.thin(node) for name, node in graph.outputs.items()}
    return dataclasses.replace(graph, outputs=outputs, state={})


class _Thinner:
    def __init__(self, length: int, positions: tuple[int, ...]) -> None:
        self._length, self._positions = length, positions
        self._thin: dict[Node, Node] = {}
        self._picked: dict[Node, Node] = {}
        self._whole: set[Node] = set()  # What can be computed at the full length.

    def _long_axes(self, shape: Sequence[int]) -> list[int]:
        return [axis for axis, size in enumerate(shape) if size and size % self._length == 0]

    def _short(self, shape: Sequence[int]) -> tuple[int, ...]:
        count = len(self._positions)
        return tuple(n // self._length * count if n % self._length == 0 else n for n in shape)

    def add(self, node: Node) -> None:
        if self._whole.issuperset(node.inputs):
            is_long = bool(self._long_axes(node.shape))
            is_small = node.size <= _LARGEST_WHOLE and node.kind is not Kind.ACTIVATION
            if is_small or not is_long or not node.inputs or node.op in kernels.VIEWS:
                self._whole.add(node)
                # Where it gives the same, picking the operands is less work than the result.
                if (
                    not is_long
                    or node.op not in _POSITIONWISE
                    or node.shape.count(self._length) != len(self._long_axes(node.shape))
                ):
                    return
        inputs = [self.thin(each) for each in node.inputs]
        params = {**node.params, **self._params(node)}
        self._thin[node] = Node(
            node.op, tuple(inputs), params, self._short(node.shape), node.dtype, node.origin
        )

    def thin(self, node: Node) -> Node:
        if node not in self._thin and node not in self._picked:
            picked = node
            for axis in self._long_axes(node.shape):
                if node.shape[axis] != self._length:
                    raise CannotThin
                shape = (*picked.shape[:axis], len(self._positions), *picked.shape[axis + 1 :])
                params = {"axis": axis, "positions": self._positions}
                picked = Node("pick", (picked,), params, shape, node.dtype, node.origin)
            self._picked[node] = picked
        return self._thin.get(node) or self._picked[node]

    def _params(self, node: Node) -> Params:
        """The parameters that change."""
        op, params, shape = node.op, node.params, node.inputs[0].shape
        long = self._long_axes(shape)
        if op in _ANY_AXES:
            return {}
        if op == "broadcast_in_dim":
            return {"shape": self._short(node.shape)}
        if op == "reshape" and len(long) == len(self._long_axes(node.shape)):
            return {"new_sizes": self._short(node.shape)}
        if op == "slice":
            return self._slice(params, shape, long)
        if op in ("gather", "dynamic_slice"):
            indexed = params["dimension_numbers"].start_index_map if op == "gather" else ()
            batched = params["dimension_numbers"].operand_batching_dims if op == "gather" else ()
            sizes = params["slice_sizes"]
            if all(i not in indexed and (sizes[i] == shape[i] or i in batched) for i in long):
                return {"slice_sizes": self._short(sizes)}
        elif set(long).isdisjoint(_axes_across(node)):
            return {}
        raise CannotThin

    def _slice(self, params: Params, shape: Sequence[int], long: list[int]) -> Params:
        starts, limits = list(params["start_indices"]), list(params["limit_indices"])
        for axis in long:
            step = params["strides"][axis] if params["strides"] else 1
            if (starts[axis], limits[axis], step) == (0, shape[axis], 1):
                limits[axis] = self._short(shape)[axis]
            elif (
                shape[axis] == self._length
                and limits[axis] == starts[axis] + 1
                and starts[axis] in self._positions
            ):
                starts[axis] = self._positions.index(starts[axis])
                limits[axis] = starts[axis] + 1
            else:
                raise CannotThin
        return {"start_indices": tuple(starts), "limit_indices": tuple(limits)}


def _axes_across(node: Node) -> Sequence[int]:
    """The axes of its first operand along which an operation moves or mixes values."""
    params, rank = node.params, len(node.inputs[0].shape)
    if node.op in ("concatenate", "sort"):
        return [params["dimension"]]
    if node.op in ("cumsum", "top_k"):
        return [params.get("axis", -1) % rank]
    if node.op == "rev":
        return list(params["dimensions"])
    if node.op == "pad":
        return [axis for axis, config in enumerate(params["padding_config"]) if any(config)]
    if node.op == "tile" and len(params["reps"]) == rank:
        return [axis for axis, count in enumerate(params["reps"]) if count > 1]
    if node.op == "conv_general_dilated":
        return list(params["dimension_numbers"][0][1:])
    raise CannotThin
