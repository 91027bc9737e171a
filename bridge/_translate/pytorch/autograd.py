"""Gradients from PyTorch itself, which need no compiling, and include an author's own backward."""

from __future__ import annotations

import jax
import numpy as np
import torch

from bridge._backends.torch import tensors
from bridge._backends.torch.outputs import as_pytree
from bridge._check.gradients import Gradients, loss_of
from bridge._core.inside import layout_of
from bridge._core.path import write
from bridge._core.tree import path_key
from bridge._core.types import Array
from bridge._graph.evaluate import stored
from bridge._graph.function import Function, concrete
from bridge._graph.wide import in_float64
from bridge._translate.pytorch.recipes.fingerprint import quietly


def _tensor(array: Array, is_wide: bool) -> torch.Tensor:
    dtype = torch.int64 if array.dtype == np.int32 else tensors.torch_type(array.dtype)
    dtype = torch.float64 if is_wide and dtype.is_floating_point else dtype
    tensor = tensors.to_tensor(array, dtype, torch.device("cpu"))
    return tensor.requires_grad_(tensor.is_floating_point())


def gradients(function: Function) -> Gradients:
    try:
        return _gradients(function, is_wide=True)
    except RuntimeError:  # The code insists on a type of its own.
        return _gradients(function, is_wide=False)


def _gradients(function: Function, is_wide: bool) -> Gradients:
    module, layout = function.model.unwrap().cpu(), layout_of(function.model)
    if is_wide:
        module.double()
    held = dict(module.named_parameters(remove_duplicate=False))
    weights = {
        name: weight
        for name, entry in zip(layout.names, layout.entries, strict=True)
        if (weight := held.get(".".join(map(str, entry.path)))) is not None and weight.requires_grad
    }
    data = [_tensor(concrete(each), is_wide) for each in function.inputs.arrays()]
    inputs = {i: each for i, each in enumerate(data) if each.requires_grad}
    # A later pass would read what the hooks of `originals.for_mode` change in place.
    keeping = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)
    with quietly(), torch.inference_mode(False), torch.enable_grad(), keeping:
        call = function.inputs.with_arrays(each.clone() for each in data)  # type: ignore[misc]
        leaves = jax.tree.leaves_with_path(as_pytree(module(*call.args, **call.kwargs)))
        named = {write(map(path_key, keys)): leaf for keys, leaf in leaves}
        outputs = [named[name] for name in function.output_names]
        outputs = [each for each in outputs if torch.is_tensor(each) and each.requires_grad]
        if outputs:
            values = [tensors.to_numpy(each.detach()) for each in outputs]
            cotangents = in_float64(jax.grad(loss_of), values)
            pairs = zip(cotangents, outputs, strict=True)
            torch.autograd.backward(outputs, [tensors.lent(each, y.dtype) for each, y in pairs])

    def gradient(tensor: torch.Tensor) -> np.ndarray:
        found = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        return stored(tensors.to_numpy(found))

    return Gradients(
        {name: gradient(each) for name, each in weights.items()},
        {i: gradient(each) for i, each in inputs.items()},
    )
