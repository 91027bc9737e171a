"""Tensors, from the calls that a pickle has for rebuilding them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bridge._checkpoints import rowmajor
from bridge._checkpoints.opcodes import Global, StandIn
from bridge._checkpoints.pytorch import dtypes
from bridge._checkpoints.pytorch.containers import STORAGE, Contents, Storage
from bridge._checkpoints.pytorch.strides import Strides, reach, strided
from bridge._checkpoints.stored import (
    Source,
    Unsupported,
    check_depth,
    check_inflation,
    checked_shape,
)
from bridge._core.lazy import Lazy
from bridge._core.path import Keys, write
from bridge._core.types import Shape

_MODULES = ("torch._utils", "torch._tensor", "torch.tensor", "torch.nn.parameter")
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter")
_SUBCLASSES = ("_rebuild_from_type", "_rebuild_from_type_v2")
# Each has the values on the host, and the dtype that they had on their device.
_FROM_DEVICES = (
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
    "_rebuild_xla_tensor",
)
_REFUSED = {
    "_rebuild_sparse_tensor": ("a sparse tensor", "its .to_dense()"),
    "_rebuild_sparse_csr_tensor": ("a sparse tensor", "its .to_dense()"),
    "_rebuild_qtensor": ("a quantized tensor", "its .dequantize()"),
    "_rebuild_nested_tensor": ("a nested tensor", "its .unbind()"),
    "_rebuild_meta_tensor_no_storage": ("on the meta device, with no values", "a real tensor"),
    "UninitializedParameter": ("not initialised", "the model after its first call"),
    "UninitializedBuffer": ("not initialised", "the model after its first call"),
}
_OTHER = ("a tensor whose values only its own class can give", "a plain tensor")


def refusal(keys: Keys, what: str, remedy: str) -> Unsupported:
    return Unsupported(f"{write(keys)[:200] or 'it'} is {what}. In PyTorch, save {remedy} instead")


def is_tensor(node: StandIn) -> bool:
    return node.kind.module in _MODULES or isinstance(node.state, Storage)


def unwrapped(node: object, depth: int = 0) -> tuple[object, np.dtype | None]:
    """What a parameter or a subclass holds, and the dtype to give it, if another."""
    check_depth(depth)
    if not isinstance(node, StandIn) or node.kind.module not in _MODULES:
        return node, None
    name, args = node.kind.name, node.args
    if name in _PARAMETERS:
        return unwrapped((args or node.state)[0], depth + 1)
    if name in _SUBCLASSES and isinstance(args[0], Global):
        return unwrapped(StandIn(args[0], args[2]), depth + 1)
    if name in _FROM_DEVICES:
        return unwrapped(args[0], depth + 1)[0], dtypes.of_tensor(args[1]).bits
    return node, None


class _View(NamedTuple):
    """Two tensors that are equal in all of this are a tie. `start` is in bytes."""

    key: str
    element: dtypes.Element
    start: int
    shape: Shape
    strides: Strides
    is_conjugate: bool = False
    is_negated: bool = False


def _view_of(node: StandIn, keys: Keys) -> _View:
    name, args = node.kind.name, node.args
    if node.kind == STORAGE:
        name, args = "_rebuild_tensor", (node, 0, (node.state.length,), (1,))
    if name not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        raise refusal(keys, *_REFUSED.get(name, _OTHER))
    holder, first, shape, strides = args[:4]
    storage, rest = getattr(holder, "state", None), list(args[6:])
    if not isinstance(storage, Storage):
        raise ValueError(f"{write(keys)} has no storage")
    element = dtypes.of_tensor(rest.pop(0)) if name.endswith("v3") else storage.element
    shape, size, own_size = (
        checked_shape(shape),
        element.bits.itemsize,
        storage.element.bits.itemsize,
    )
    if len(strides) != len(shape) or not all(type(n) is int and n >= 0 for n in (first, *strides)):
        raise ValueError(f"the strides of {write(keys)} do not fit its shape")
    if 0 not in shape and (first + reach(shape, strides)) * size > storage.length * own_size:
        raise ValueError(f"{write(keys)} reaches past the end of its storage")
    flags = (rest[0] if rest else None) or {}
    if unknown := set(flags) - {"conj", "neg"}:
        raise refusal(keys, f"marked as {min(map(str, unknown))}", "its .clone()")
    start, marks = storage.first * own_size + first * size, (flags.get("conj"), flags.get("neg"))
    return _View(storage.key, element, start, shape, tuple(strides), *map(bool, marks))


def _swapped(access: rowmajor.Access, word: np.dtype) -> rowmajor.Access:
    def read(offset: int, data: memoryview) -> None:
        access(offset, data)
        np.frombuffer(data, word).byteswap(inplace=True)

    return read


class Tensors:
    """A file's tensors. Those that are tied get one and the same array."""

    def __init__(self, source: Source, contents: Contents) -> None:
        self._source, self._contents, self._bytes = source, contents, 0
        self._arrays: dict[_View, Lazy] = {}

    def array(self, node: StandIn, keys: Keys) -> Lazy:
        view = _view_of(node, keys)
        if view not in self._arrays or 0 in view.shape:  # Empty tensors share by chance.
            self._bytes += math.prod(view.shape) * view.element.bits.itemsize
            check_inflation(self._bytes, self._source.size)  # A stride of 0 repeats for free.
            self._arrays[view] = self._made(view)
        return self._arrays[view]

    def _made(self, view: _View) -> Lazy:
        access = rowmajor.shifted(self._contents.readers[view.key], view.start)
        if self._contents.is_big_endian == np.little_endian:
            access = _swapped(access, view.element.word)
        bits = strided(self._source, access, view.shape, view.strides, view.element.bits)
        array = dtypes.decoded(bits, view.element)
        if view.is_conjugate:
            array = array.mapped(lambda x: np.asarray(np.conj(x)), array.dtype)
        return array.mapped(lambda x: np.asarray(-x), array.dtype) if view.is_negated else array
