"""A wrapped JAX model's call in PyTorch's graph, and the memory that the two share.

JAX reads the tensors' own memory, so every computation is waited for before PyTorch goes on. What
PyTorch gets back is memory that no JAX array uses any more, since it may write there.
"""

from __future__ import annotations

import collections
from typing import Any

import jax
import numpy as np
import torch

from bridge._backends.torch import tensors
from bridge._backends.torch.guest_calls import Result
from bridge._core.errors import BridgeTypeError, BridgeValueError
from bridge._core.leaves import is_key
from bridge._core.types import Array

Operand = torch.Tensor | Array


class Differentiable(torch.autograd.Function):
    """Puts a call that has been made into PyTorch's graph."""

    @staticmethod
    def forward(
        ctx: Any, made: tuple[Result, dict[int, Operand], torch.device], *learning: torch.Tensor
    ) -> tuple[Operand, ...]:
        result, borrowed, device = made
        residuals = {i: _lent_if_free(each) for i, each in result.residuals.items()} | borrowed
        saved = {i: each for i, each in residuals.items() if torch.is_tensor(each)}
        # PyTorch frees these after the backward pass, and refuses one that was changed in place.
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        ctx.trace, ctx.saved_at = result.trace, list(saved)
        ctx.others = {i: each for i, each in residuals.items() if i not in saved}
        ctx.devices = [each.device for each in learning]
        return tuple(for_torch(each, device) for each in result.outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise BridgeValueError(
                "A wrapped model has no second derivative in PyTorch, so create_graph=True cannot "
                "go through it. Take the inner gradient with jax.grad, in the model that you wrap."
            )
        found = ctx.others | dict(zip(ctx.saved_at, ctx.saved_tensors, strict=True))
        residuals = [for_jax("A saved tensor", found[i]) for i in range(len(found))]
        given = {i: for_jax("A gradient", g) for i, g in enumerate(cotangents) if g is not None}
        gradients = jax.block_until_ready(ctx.trace.backward(residuals, given))
        # Memory that JAX returns twice, or that was given to it, is not PyTorch's to keep.
        uses = collections.Counter(map(_address, (*residuals, *given.values(), *gradients)))
        return None, *(
            tensors.lent(each, tensors.torch_type(each.dtype)).to(
                device, copy=uses[_address(each)] > 1 or _address(each) is None
            )
            for each, device in zip(gradients, ctx.devices, strict=True)
        )


def _address(array: object) -> int | None:
    """Where an array's memory is, if this process can read it there."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    if not isinstance(array, jax.Array) or is_key(array) or not array.size:
        return None
    is_here = [device.platform for device in array.devices()] == ["cpu"]
    return array.unsafe_buffer_pointer() if is_here else None


def _lent_if_free(array: Array) -> Operand:
    dtype = getattr(torch, str(array.dtype), None)
    return array if dtype is None or _address(array) is None else tensors.lent(array, dtype)


def for_jax(name: str, value: Operand) -> Array:
    if not isinstance(value, torch.Tensor):
        return value
    tensors.check_dense(name, value)
    plain = value.detach()  # Under a transform, even a plain tensor's view belongs to it.
    is_transformed = torch.func.debug_unwrap(plain, recurse=False) is not plain
    if is_transformed or torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        raise BridgeTypeError(
            f"{name} is under a transform of torch.func or has a forward gradient, and a wrapped "
            "model supports only backward(). Use jax.vmap, jax.grad or jax.jvp on a view of it."
        )
    if value.is_meta:
        raise BridgeValueError(
            f"{name} is on the meta device, so the model cannot run. Fill it with "
            "load_state_dict(..., assign=True)."
        )
    array = tensors.to_numpy(value)
    tensors.check_fits(name, array)
    return array


def for_torch(array: Array, device: torch.device) -> Operand:
    if is_key(array):
        return array
    return tensors.to_tensor(array, tensors.argument_type(array), device)
