"""Telling views from copies, and writing through the commonest ones without a scatter."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import torch

from bridge._backends.torch.memory import Update, with_gradient_of
from bridge._backends.torch.operators import Unsupported
from bridge._backends.torch.operators.moving import RESHAPING, with_slice
from bridge._backends.torch.operators.table import Array
from bridge._backends.torch.schemas import Argument, Operator, name_of


def shares_memory(a: object, b: object) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return False
    # Under `torch.vmap`, a tensor wraps the one that has the memory.
    a, b = torch.func.debug_unwrap(a), torch.func.debug_unwrap(b)
    return a.untyped_storage() is b.untyped_storage()


def is_identity(operator: Operator, args: Sequence[Argument]) -> bool:
    """Idle dropout returns its very argument, although the export shows a copy."""
    is_dropout = name_of(operator) in ("dropout", "feature_dropout", "alpha_dropout")
    return is_dropout and not (args[1] and args[2])


def update_for(
    operator: Operator, args: list[Argument], base: torch.Tensor, view: torch.Tensor
) -> Update | None:
    """How a write to `view`, which `operator` made of `base`, gets back there."""
    name = name_of(operator)
    if base.dtype != view.dtype or base.is_conj() != view.is_conj():
        return _refused
    if name == "detach":
        return _unseen
    if name in RESHAPING or name == "dropout":
        return lambda old, new: new.reshape(old.shape)
    if name == "slice":
        return lambda old, new: with_slice(old, new, *args[1:])
    if name == "select":
        _, dim, index = args
        return lambda old, new: with_slice(old, jnp.expand_dims(new, dim), dim, index, None, 1)
    if name == "transpose" and base.ndim:
        return lambda old, new: jnp.swapaxes(new, *args[1:])
    if name == "permute":
        return lambda old, new: jnp.transpose(
            new, np.argsort([d % old.ndim for d in args[1]]).tolist()
        )
    return None


def _unseen(old: Array, new: Array) -> Array:
    """Autograd does not see a write to `.data`."""
    return with_gradient_of(new, old) if jnp.issubdtype(new.dtype, jnp.inexact) else new


def _refused(old: Array, new: Array) -> Array:
    raise Unsupported("on a view of a tensor as another type")
