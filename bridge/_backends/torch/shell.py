"""A module without its weights."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from bridge._backends.torch import tensors
from bridge._backends.torch.blueprint import Blueprint, take_apart
from bridge._core.errors import BridgeTypeError
from bridge._core.layout import Entry
from bridge._core.leaves import dtype_of
from bridge._core.path import split_name
from bridge._core.static import Keyed, Metadata
from bridge._core.types import Leaf

_NORMS = torch.nn.modules.batchnorm._NormBase
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Slot(NamedTuple):
    """What a tensor is, apart from its shape and values."""

    name: str
    kind: type
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    has_hook: bool

    @property
    def is_parameter(self) -> bool:
        return issubclass(self.kind, torch.nn.Parameter)

    def type_for(self, array: Leaf) -> torch.dtype:
        """The original type, unless the array has been cast."""
        same = tensors.jax_type(self.dtype) == dtype_of(array)
        return self.dtype if same else tensors.torch_type(array.dtype)

    def holding(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.is_parameter:
            return tensor
        can_learn = tensor.is_floating_point() or tensor.is_complex()
        return torch.Tensor._make_subclass(self.kind, tensor, self.requires_grad and can_learn)


class Constant(Keyed):
    """A copy of a tensor that is not in the `state_dict`: a plain attribute, or such a buffer."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        tensors.check_dense(name, tensor)
        self.slot, self.shape = _slot(name, tensor), tuple(tensor.shape)
        self.values = None if tensor.is_meta else tensors.to_numpy(tensor).copy()
        data = b"" if self.values is None else self.values.reshape(-1).view(np.uint8).data
        super().__init__((self.slot, self.shape, hashlib.sha256(data).digest()))

    def tensor(self, device: torch.device | None = None) -> torch.Tensor:
        slot = self.slot
        if self.values is None:
            return slot.holding(torch.empty(self.shape, dtype=slot.dtype, device="meta"))
        return slot.holding(tensors.to_tensor(self.values, slot.dtype, device or slot.device))


class Shell(Keyed):
    """Hashable, and equal for modules that differ only in what their `state_dict` holds.

    Attributes:
        entries: One for each distinct tensor of the `state_dict`.
        slots: Likewise.
        constants: The other tensors, whose holes in the blueprint come after those.
        programs: What has been exported, by call.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        entries: Sequence[Entry],
        slots: Sequence[Slot],
        constants: Sequence[Constant],
    ) -> None:
        super().__init__((blueprint, tuple(entries), tuple(slots), tuple(constants)))
        self.blueprint, self.entries, self.slots = blueprint, entries, slots
        self.constants = constants
        self.programs: dict[Hashable, object] = {}  # Of `Program`, which imports this file.

    def module(self, arrays: Sequence[Leaf]) -> torch.nn.Module:
        """A new module, with copies of the arrays."""
        weights = [
            slot.holding(tensors.to_tensor(array, slot.type_for(array), slot.device))
            for slot, array in zip(self.slots, arrays, strict=True)
        ]
        return self.around(weights)

    def around(self, weights: Sequence[torch.Tensor]) -> torch.nn.Module:
        return self.blueprint.build([*weights, *(each.tensor() for each in self.constants)])

    def hollow(self) -> tuple[torch.nn.Module, list[torch.Tensor]]:
        """A new module whose weights are empty, for looking at its code; and those weights."""
        weights = [s.holding(torch.empty(0, dtype=s.dtype, device="meta")) for s in self.slots]
        return self.around(weights), weights


def _slot(name: str, tensor: torch.Tensor) -> Slot:
    return Slot(
        name,
        type(tensor),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        bool(tensor._backward_hooks),
    )


def places_of(module: torch.nn.Module) -> dict[str, object]:
    """Every submodule's attributes, parameters and buffers, by their dotted names."""
    return {
        f"{prefix}.{name}" if prefix else name: value
        for prefix, child in module.named_modules()
        for group in (vars(child), child._parameters, child._buffers)
        for name, value in group.items()
    }


def _weights(module: torch.nn.Module) -> dict[int, tuple[torch.Tensor, list[str]]]:
    """By identity, each tensor of the `state_dict` with all its names."""
    registered = {id(each) for each in (*module.parameters(), *module.buffers())}
    found: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if id(value) in registered:
            found.setdefault(id(value), (value, []))[1].append(name)
        else:  # Quantized layers keep their weights packed.
            for each in value if isinstance(value, tuple) else (value,):
                if isinstance(each, torch.Tensor):
                    tensors.check_dense(name, each)
    for name, parameter in module.named_parameters():  # A hook may hide or replace some.
        found.setdefault(id(parameter), (parameter, [name]))
    return found


def _entry(tensor: torch.Tensor, names: list[str], statistics: set[int]) -> Entry:
    path, *aliases = (split_name(name, r"\.") for name in names)
    if isinstance(tensor, torch.nn.Parameter):
        metadata = Metadata({"requires_grad": tensor.requires_grad})
        return Entry(path, "params", type(tensor), metadata, tuple(aliases))
    return Entry(
        path, "batch_stats" if id(tensor) in statistics else "state", aliases=tuple(aliases)
    )


def shell_of(module: torch.nn.Module) -> tuple[Shell, list[torch.Tensor]]:
    """The module's shell, and the tensors that fill it."""
    for name, child in module.named_modules():
        if isinstance(child, torch.jit.ScriptModule):
            raise BridgeTypeError(
                f"{name or 'The module'} is TorchScript, which torch.export cannot trace. View the "
                "module that it was scripted from."
            )
    statistics = {
        id(buffer)
        for child in module.modules()
        for name, buffer in child.named_buffers(recurse=False)
        if isinstance(child, _NORMS) or name in _STATISTICS
    }
    found = _weights(module).values()
    weights = [tensor for tensor, _ in found]
    blueprint, fillings = take_apart(module, torch.is_tensor, weights)
    names = {id(value): name for name, value in places_of(module).items()}
    shell = Shell(
        blueprint,
        [_entry(tensor, names, statistics) for tensor, names in found],
        [_slot(names[0], tensor) for tensor, names in found],
        [Constant(names.get(id(each), "a tensor"), each) for each in fillings[len(weights) :]],
    )
    return shell, weights
