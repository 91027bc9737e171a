"""PyTorch. A call is exported with `torch.export`, and its graph is run with JAX's operations."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from bridge._core.registry import require

require("torch", "torch")

import torch

from bridge._backends.torch import tensors
from bridge._backends.torch.optimizers import state_of
from bridge._backends.torch.shell import Shell
from bridge._backends.torch.stand_in import StandIn, in_mode, module_of, run, stand_in
from bridge._core.backend import Backend, Call, Native, Parts, entry_point, signature_of
from bridge._core.errors import BridgeTypeError
from bridge._core.inside import layout_of
from bridge._core.layout import Entry
from bridge._core.leaves import default_collection, dtype_of
from bridge._core.lending import unwrapping
from bridge._core.model import Model
from bridge._core.path import Keys, write
from bridge._core.tree import Builder, Holders, Rule, Scope, Walker
from bridge._core.types import Leaf, NativeModel, PyTree


def _walk_tensor(walker: Walker, tensor: torch.Tensor, path: Keys, scope: Scope) -> Builder:
    array, dtype, device = tensors.to_array(write(path), tensor), tensor.dtype, tensor.device
    if walker.notes.get("is for a function"):  # Its call hands back arrays, which must look alike.
        return walker.walk(array, path, scope)
    walker.key.append((dtype, device))
    walker.array(array, Entry(path, scope.collection or default_collection(array)))

    def build(arrays: Iterator[Leaf], holders: Holders) -> Leaf | torch.Tensor:
        new = next(arrays)
        if not unwrapping.get():
            return new
        is_same = dtype_of(new) == tensors.jax_type(dtype)
        return tensors.to_tensor(new, dtype if is_same else tensors.torch_type(new.dtype), device)

    return build


def _statistics_named(model: Model, name: str) -> list[str]:
    entries = zip(model.paths(), layout_of(model).entries, strict=True)
    return [path for path, entry in entries if entry.path[-1:] == (name,)]


class TorchBackend(Backend):
    name = "torch"
    _stores_mode = True

    def accepts(self, obj: object, *held: PyTree) -> bool:
        return isinstance(obj, torch.nn.Module | StandIn)

    def split(self, obj: NativeModel, *held: PyTree) -> Parts:
        if held or not self.accepts(obj):
            raise BridgeTypeError(
                "A PyTorch module holds its own weights. Use view(module), and set_arrays or "
                "load to give it others."
            )
        model = stand_in(obj)
        return Parts(model._shell.entries, model._weights, model._shell)

    def merge(self, static: Shell, arrays: Sequence[Leaf]) -> Native:
        return (StandIn(static, arrays),)

    def unwrap(self, native: Native) -> torch.nn.Module:
        return module_of(native[0])

    def signature(self, native: Native, method: str | None) -> inspect.Signature:
        function = entry_point(native[0]._shell.hollow()[0], method)
        function = function.forward if isinstance(function, torch.nn.Module) else function
        # The module stores its mode, so no flag is looked for behind `**kwargs`.
        parameters = signature_of(function).parameters.values()
        return inspect.Signature([p for p in parameters if p.kind is not p.VAR_KEYWORD])

    def set_mode(self, native: Native, mode: str) -> Native:
        return (in_mode(native[0], mode),)

    def call(self, native: Native, call: Call) -> tuple[Any, Native]:
        return run(native[0], call.method, call.args, call.kwargs, call.stream()), native

    def _arrays_if_unchanged(self, native: Native) -> Sequence[Leaf]:
        return native[0]._weights

    def _step_counts(self, model: Model) -> list[str]:
        return _statistics_named(model, "num_batches_tracked")

    def _unbiased_variances(self, model: Model) -> list[str]:
        return _statistics_named(model, "running_var")

    def _as_array(self, value: object) -> Leaf | None:
        return tensors.copy_of("A tensor", value) if isinstance(value, torch.Tensor) else None

    def _rule(self, kind: type) -> Rule | None:
        if issubclass(kind, torch.nn.Module | StandIn):
            return self._walk_embedded
        return _walk_tensor if issubclass(kind, torch.Tensor) else None

    def _walk_embedded(
        self, walker: Walker, module: torch.nn.Module | StandIn, path: Keys, scope: Scope
    ) -> Builder:
        if "mode" in walker.notes:
            module = in_mode(stand_in(module), walker.notes["mode"])
        module = stand_in(module)
        parts, shell = self.split(module), module._shell

        def rebuild(arrays: list[Leaf]) -> torch.nn.Module | StandIn:
            model = StandIn(shell, arrays)
            return module_of(model) if unwrapping.get() else model

        return walker.embed(parts, path, rebuild)

    def _optimizer_state(self, optimizer: object, module: object) -> dict[str, Any] | None:
        return state_of(optimizer, module) if isinstance(optimizer, torch.optim.Optimizer) else None

    def _methods(self, native: Native) -> list[str]:
        names = super()._methods((native[0]._shell.hollow()[0],))
        return [name for name in names if not hasattr(torch.nn.Module, name)]

    def _host(self, model: Model, name: str | None, rngs: object) -> torch.nn.Module:
        from bridge._backends.torch.host import TorchWrapper

        return TorchWrapper(model)

    def _guest(self, obj: NativeModel, *held: PyTree) -> Model | None:
        return obj._bridge_guest() if hasattr(type(obj), "_bridge_guest") else None


BACKENDS = {"torch": TorchBackend()}
