"""Products in one form, whatever their dimension numbers: `[positions, features]` by a matrix."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bridge._graph.axes import dot_axes, grouped
from bridge._graph.nodes import Node

_RAGGED = {"dimension_numbers": (((1,), (1,)), ((), ()))}


def is_product(node: Node) -> bool:
    if node.op == "conv_general_dilated":
        return bool(node.params["batch_group_count"] == 1)
    if node.op.startswith("ragged_dot"):
        return (len(node.inputs[0].shape), len(node.inputs[1].shape), len(node.shape)) == (2, 3, 2)
    return node.op == "dot_general" and bool(node.params["dimension_numbers"][0][0])


class Layer(NamedTuple):
    """A product, with one of its operands taken as the matrix.

    Attributes:
        side: Which operand that is.
        spare: Its axes along which it only repeats, as it may along a batch.
    """

    use: Node
    side: int
    spare: frozenset[int] = frozenset()

    @property
    def matrix(self) -> Node:
        return self.use.inputs[self.side]

    @property
    def input(self) -> Node:
        return self.use.inputs[1 - self.side]

    @property
    def is_convolution(self) -> bool:
        return self.use.op == "conv_general_dilated"

    @property
    def is_ragged(self) -> bool:
        return self.use.op.startswith("ragged_dot")

    def _dot_axes(self, side: int) -> tuple[list[int], list[int], list[int]]:
        params = _RAGGED if self.is_ragged else self.use.params
        return dot_axes(params, side, len(self.use.inputs[side].shape))

    def _paired(self, which: int) -> list[tuple[int, int]]:
        """The batch (0) or the summed (2) axes of the input, each with the matrix's."""
        axes = (self._dot_axes(side)[which] for side in (1 - self.side, self.side))
        return sorted(pair for pair in zip(*axes, strict=True) if pair[1] not in self.spare)

    def matrix_axes(self) -> tuple[list[int], list[int]]:
        """Those of its rows and of its columns. Groups, such as heads, count among the columns."""
        if self.is_convolution:
            out, into, *window = self.use.params["dimension_numbers"][1]
            return [*window, into], [out]
        free = [axis for axis in self._dot_axes(self.side)[1] if axis not in self.spare]
        return [axis for _, axis in self._paired(2)], [axis for _, axis in self._paired(0)] + free

    @property
    def window(self) -> int:
        axes = self.matrix_axes()[0][:-1] if self.is_convolution else []
        return math.prod(self.matrix.shape[axis] for axis in axes)

    @property
    def groups(self) -> int:
        """How many sets of columns read features of their own."""
        if self.is_convolution:
            return int(self.use.params["feature_group_count"])
        return math.prod(self.input.shape[axis] for axis, _ in self._paired(0))

    def features(self, value: np.ndarray) -> np.ndarray:
        """The input's value as `[positions, features]`."""
        if self.is_convolution:
            axes = [self.use.params["dimension_numbers"][0][1]]
        else:
            axes = [axis for axis, _ in (*self._paired(0), *self._paired(2))]
        return np.asarray(grouped(value, [i for i in range(value.ndim) if i not in axes], axes))

    def patches(self, value: np.ndarray) -> np.ndarray | None:
        """The input as a dense layer would take it, if this is a convolution that tiles it."""
        if not self.is_convolution or self.window == 1 or self.groups > 1:
            return None
        params = self.use.params
        batch, feature, *spatial = params["dimension_numbers"][0]
        window = [self.matrix.shape[axis] for axis in self.matrix_axes()[0][:-1]]
        sizes = [value.shape[axis] for axis in spatial]
        is_dilated = {*params["lhs_dilation"], *params["rhs_dilation"]} != {1}
        if np.any(params["padding"]) or is_dilated or np.any(np.mod(sizes, window)):
            return None
        if window != list(params["window_strides"]):
            return None
        tiles = [part for n, k in zip(sizes, window, strict=True) for part in (n // k, k)]
        split = value.transpose(batch, *spatial, feature).reshape(-1, *tiles, value.shape[feature])
        within = [*range(2, split.ndim, 2), split.ndim - 1]
        return np.asarray(grouped(split, [0, *range(1, split.ndim - 1, 2)], within))

    def column_labels(self) -> np.ndarray:
        """For each element of the result, its column. Of a ragged product, within one expert."""
        use = self.use
        if self.is_convolution or self.is_ragged:
            axes = [1 if self.is_ragged else use.params["dimension_numbers"][2][1]]
        else:
            batch, free, _ = self._dot_axes(self.side)
            first = len(use.shape) - len(free) if self.side else len(batch)
            places = {axis: i for i, axis in enumerate(batch)}
            places |= {axis: first + i for i, axis in enumerate(free)}
            axes = [places[axis] for axis in self.matrix_axes()[1]]
        sizes = [use.shape[axis] for axis in axes]
        labels = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
        spread = [size if axis in axes else 1 for axis, size in enumerate(use.shape)]
        return np.broadcast_to(labels.transpose(np.argsort(axes)).reshape(spread), use.shape)
