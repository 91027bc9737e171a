"""Tensors to arrays and back, and their types."""

from __future__ import annotations

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch

from bridge._core.errors import BridgeTypeError, BridgeValueError
from bridge._core.foreign import borrowed
from bridge._core.leaves import dtype_of, is_abstract, is_traced, shape_of, to_host
from bridge._core.types import Leaf

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def numpy_type(dtype: torch.dtype) -> np.dtype:
    try:
        return jnp.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise BridgeTypeError(f"JAX has no type like {dtype}. Convert to another one.") from None


def jax_type(dtype: torch.dtype) -> np.dtype:
    """Without `jax_enable_x64`, a type of 64 bits becomes one of 32."""
    return jax.dtypes.canonicalize_dtype(numpy_type(dtype))  # type: ignore[return-value]


def torch_type(dtype: np.dtype) -> torch.dtype:
    found = getattr(torch, str(dtype), None)
    if not isinstance(found, torch.dtype):
        raise BridgeTypeError(f"PyTorch has no type like {dtype}. Convert to another one.")
    return found


def argument_type(array: Leaf) -> torch.dtype:
    """The type that PyTorch code expects where JAX has this array: indices have 64 bits there."""
    dtype = torch_type(dtype_of(array))
    return torch.int64 if dtype == torch.int32 and jax_type(torch.int64) == np.int32 else dtype


def check_dense(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise BridgeValueError(f"{name} has no shape yet. Run the lazy module once in PyTorch.")
    is_subclass = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or is_subclass:
        raise BridgeTypeError(
            f"{name} is sparse, quantized, nested or distributed. Make it a plain tensor first, "
            "with to_dense(), dequantize(), to_padded_tensor() or full_tensor()."
        )


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Shares the memory of a contiguous tensor on the CPU."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # By way of its bits, since NumPy's bfloat16 and float8 are unknown to PyTorch.
    return plain.view(_BITS[plain.element_size()]).numpy().view(numpy_type(plain.dtype))


def _over_its_memory(name: str, tensor: torch.Tensor) -> Leaf:
    check_dense(name, tensor)
    if tensor.is_meta:
        return jax.ShapeDtypeStruct(tuple(tensor.shape), jax_type(tensor.dtype))
    values = to_numpy(tensor)
    if values.dtype != jax_type(tensor.dtype):  # JAX would round it, so it stays in NumPy.
        check_fits(name, values)
        return values
    with jax.ensure_compile_time_eval():
        return jax.device_put(values)


def to_array(name: str, tensor: torch.Tensor) -> Leaf:
    """The tensor as an array that shares its memory where it can. On `meta`, only its shape."""
    array = _over_its_memory(name, tensor)
    return array if tensor.is_meta else borrowed(array)


def copy_of(name: str, tensor: torch.Tensor) -> Leaf:
    """For a tensor that its owner may write to while JAX still works with it."""
    check_dense(name, tensor)
    return _over_its_memory(name, tensor.detach().clone(memory_format=torch.contiguous_format))


def fits_32_bits(values: np.ndarray | int) -> bool:
    values = np.asarray(values)
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 8:
        return True
    return bool(np.array_equal(values, values.astype(f"{values.dtype.kind}4")))


def check_fits(name: str, values: np.ndarray) -> None:
    if jax_type(torch.int64) == np.int32 and not fits_32_bits(values):
        raise BridgeValueError(
            f"{name} holds integers that need 64 bits, and JAX would keep only 32. Call "
            "jax.config.update('jax_enable_x64', True) first."
        )


def to_constant(tensor: torch.Tensor) -> np.ndarray:
    """In the type that JAX would use, but for integers that need all 64 bits."""
    return as_constant(to_numpy(tensor))


def as_constant(values: np.ndarray) -> np.ndarray:
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    return values.astype(narrow, copy=False) if fits_32_bits(values) else values


def lent(array: Leaf, dtype: torch.dtype) -> torch.Tensor:
    """A tensor that may share the array's memory, and so must not be written to."""
    values = np.asarray(to_host(array), order="C")
    with warnings.catch_warnings(action="ignore"):  # That it is read-only.
        bits = torch.from_numpy(values.view(numpy_type(_BITS[values.itemsize])))
    return bits.view(torch_type(values.dtype)).to(dtype)


def to_tensor(array: Leaf, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A copy, since PyTorch trains in place. An abstract array gives a tensor on `meta`."""
    if is_abstract(array):
        return torch.empty(shape_of(array), dtype=dtype, device="meta")
    if is_traced(array):
        raise BridgeValueError("PyTorch cannot hold traced arrays. Unwrap outside jit and grad.")
    return lent(array, dtype).to("cpu" if device.type == "meta" else device, copy=True)
