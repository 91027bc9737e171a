"""PyTorch's dtypes, as a file names them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bridge._checkpoints import nibbles
from bridge._checkpoints.opcodes import Global
from bridge._checkpoints.stored import dtype_named
from bridge._core.buffers import contiguous
from bridge._core.lazy import Lazy

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Untyped": "uint8",
    "_Untyped": "uint8",
    # Only their sizes matter, as quantized tensors are refused by their paths.
    "QInt32": "int32",
    **dict.fromkeys(("QInt8", "QUInt8", "QUInt4x2", "QUInt2x4"), "uint8"),
}
# What NumPy lacks is read as plain bits.
_BITS = {
    "complex32": "uint32",
    "bits16": "uint16",
    **dict.fromkeys(("float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"), "uint8"),
}


class Element(NamedTuple):
    """PyTorch's `name` for a dtype, and the dtype that one value is read as."""

    name: str
    bits: np.dtype

    @property
    def word(self) -> np.dtype:
        """The unit whose bytes another byte order reverses."""
        return np.dtype(f"u{self.bits.itemsize // (2 if 'complex' in self.name else 1)}")


def _named(name: str) -> Element:
    return Element(name, dtype_named(_BITS.get(name, name)))


def of_storage(kind: object) -> Element:
    if not isinstance(kind, Global) or kind.name.removesuffix("Storage") not in _STORAGES:
        raise ValueError("it holds a storage of an unknown dtype")
    return _named(_STORAGES[kind.name.removesuffix("Storage")])


def of_tensor(dtype: object) -> Element:
    if not isinstance(dtype, Global) or dtype.module != "torch":
        raise ValueError("it holds a tensor of an unknown dtype")
    return _named(dtype.name)


def _widened(bits: np.ndarray) -> np.ndarray:
    halves = contiguous(bits).reshape(-1).view(np.float16)
    return halves.astype(np.float32).view(np.complex64).reshape(bits.shape)


def decoded(bits: Lazy, element: Element) -> Lazy:
    if element.name == "complex32":
        return bits.mapped(_widened, np.dtype(np.complex64))
    if element.name == "float4_e2m1fn_x2":  # Two values to an element, as safetensors counts them.
        *outer, last = bits.shape or (1,)
        flat = bits.reshaped((math.prod(bits.shape),))
        return nibbles.unpacked(flat, (*outer, 2 * last), dtype_named("float4_e2m1fn"))
    return bits
