"""PyTorch's specimens. Their weights are `state_dict`s of NumPy arrays."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from bridge._core.types import Array
from bridge.testing._hosts import loss_of
from bridge.testing._specimen import Example, normal, randomised

if TYPE_CHECKING:
    import torch
    from torch import nn

Weights = dict[str, np.ndarray]


def _as_tree(module: nn.Module) -> Weights:
    """A tie is listed once, and integers are as wide as JAX keeps them."""
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    arrays = {name: tensor.detach().numpy() for name, tensor in sorted(tensors.items())}
    return {name: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for name, x in arrays.items()}


def filled(module: nn.Module, weights: Mapping[str, Array]) -> nn.Module:
    import torch

    module = copy.deepcopy(module)
    tensors = {name: torch.tensor(np.asarray(array)) for name, array in weights.items()}
    module.load_state_dict(tensors, strict=False)
    return module


def with_noise(module: nn.Module) -> nn.Module:
    return filled(module, randomised(_as_tree(module)))


def _example(blank: nn.Module) -> Example:
    import torch

    def forward(weights: Weights, x: jax.Array, train: bool) -> tuple[torch.Tensor, nn.Module]:
        module = filled(blank, weights).train(train)
        return module(torch.tensor(np.asarray(x))), module

    def run(weights: Weights, x: jax.Array, train: bool) -> tuple[np.ndarray, Weights]:
        y, module = forward(weights, x, train)
        return y.detach().numpy(), _as_tree(module)

    def gradients(weights: Weights, x: jax.Array, train: bool) -> list[np.ndarray]:
        y, module = forward(weights, x, train)
        loss_of(y).backward()
        found = {n: p.grad.numpy() for n, p in module.named_parameters() if p.grad is not None}
        floats = {name: w for name, w in sorted(weights.items()) if w.dtype.kind == "f"}
        return [found.get(name, np.zeros_like(w)) for name, w in floats.items()]

    module = with_noise(blank)
    return Example((module,), _as_tree(module), run, as_tree=_as_tree, gradients=gradients)


def example(middle: str | None = None) -> Example:
    from torch import nn

    middles = {None: nn.Identity(), "norm": nn.BatchNorm1d(4), "drop": nn.Dropout(0.5)}
    layers: list[nn.Module] = [nn.Linear(4, 4), middles[middle], nn.Tanh(), nn.Linear(4, 4)]
    for seed in (0, 3):  # Not from PyTorch's generator, so that every run is the same.
        start = {"weight": normal(seed, 4, 4) / 2, "bias": normal(seed + 1, 4) / 2}
        layers[seed] = filled(layers[seed], start)
    return _example(nn.Sequential(*layers))


def tied() -> Example:
    import torch

    class Tied(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first = self.second = torch.nn.Parameter(torch.tensor(np.asarray(normal(0, 4, 4))))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x @ self.first @ self.second

    return _example(Tied())
