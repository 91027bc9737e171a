"""Any model as a `torch.nn.Module`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import jax
import numpy as np
import torch

from bridge._backends.torch import tensors
from bridge._backends.torch.blueprint import take_apart
from bridge._backends.torch.guest_autograd import Differentiable, Operand, for_jax, for_torch
from bridge._backends.torch.guest_calls import Request, Result, Runner, storable
from bridge._core.errors import BridgeTypeError, BridgeValueError, MissingKeyError
from bridge._core.inside import arrays_of
from bridge._core.leaves import dtype_of, is_array, is_inexact
from bridge._core.model import Model
from bridge._core.path import Key
from bridge._core.types import Array, Leaf, PyTree, RandomKeys
from bridge._core.wrap import nest

Names = tuple[str, ...]  # The attributes that lead to a tensor.
_CPU = torch.device("cpu")


class Weights(torch.nn.Module):
    """One level of a wrapped model's weights."""

    def __getitem__(self, key: Key) -> torch.Tensor | Weights:
        return getattr(self, str(key))


def _hold(module: torch.nn.Module, children: dict[Key, PyTree], above: Names) -> dict[int, Names]:
    """Register a tree of numbered tensors. Returns the attributes that lead to each."""
    places: dict[int, Names] = {}
    for key, child in children.items():
        name = str(key).replace(".", "_")
        while not name or hasattr(module, name) or (name != str(key) and name in children):
            name += "_"
        if isinstance(child, dict):
            module.add_module(name, level := Weights())
            places |= _hold(level, child, (*above, name))
            continue
        number, tensor = child
        places[number] = (*above, name)
        if isinstance(tensor, torch.nn.Parameter):
            module.register_parameter(name, tensor)
        else:
            module.register_buffer(name, tensor)
    return places


class TorchWrapper(torch.nn.Module):
    """Runs another framework's model on parameters and buffers that are nested by its keys."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._runner = Runner(model)
        self._methods: list[str] = []
        self._places: list[Names] = []
        self._has_mode = model.mode is not None
        guest, items = self._runner.guest, []
        for i, keys in guest.places().items():
            entry, array = guest.entries[i], storable(arrays_of(model)[i])
            dtype = tensors.torch_type(jax.dtypes.canonicalize_dtype(dtype_of(array)))
            tensor = tensors.to_tensor(array, dtype, _CPU)
            if entry.collection == "params":
                learns = is_inexact(array) and entry.metadata.get("requires_grad", True)
                tensor = torch.nn.Parameter(tensor, learns)
            items.append((keys, (i, tensor)))
        places = _hold(self, nest(items, dict), ())
        self._places, self._methods = [places[i] for i in guest.stored], guest.methods
        super().train(model.mode != "eval")

    def train(self, mode: bool = True) -> TorchWrapper:
        self._has_mode = True
        return super().train(mode)

    def _mode(self) -> str | None:
        if not self.training:
            return "eval"
        return "train" if self._has_mode else None

    def _stored(self) -> list[torch.Tensor]:
        stored: list[torch.Tensor] = [attrgetter(".".join(keys))(self) for keys in self._places]
        for name, tensor in zip(self._runner.names, stored, strict=True):
            is_wide = tensor.dtype in (torch.float64, torch.complex128)
            if is_wide and tensors.jax_type(tensor.dtype) != tensors.numpy_type(tensor.dtype):
                raise BridgeValueError(
                    f"The wrapped model's {name} is {tensor.dtype}, and JAX would keep only half "
                    "of its bits. Call jax.config.update('jax_enable_x64', True), or use .float()."
                )
        return stored

    def _bridge_guest(self) -> Model:
        pairs = zip(self._runner.names, self._stored(), strict=True)
        # Copies, since training goes on in place.
        arrays = [tensors.copy_of(name, tensor) for name, tensor in pairs]
        return self._runner.model(arrays, self._mode())

    @torch.compiler.disable  # `torch.compile` then compiles around the wrapper.
    def _run(
        self, method: str | None, /, *args: object, key: RandomKeys | None = None, **kwargs: object
    ) -> Any:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise BridgeTypeError(
                "A module that holds a wrapped JAX model cannot be exported or traced, so a view "
                "of it cannot run. View the wrapper and the other layers apart; join them in JAX."
            )
        runner, stored = self._runner, self._stored()
        arguments, given = take_apart(
            (args, kwargs, key), lambda x: torch.is_tensor(x) or is_array(x)
        )
        inputs = [*stored, *given]
        names = [*runner.names, *("An argument" for _ in given)]
        arrays = list(map(for_jax, names, inputs))
        learning = tuple(
            i
            for i, each in enumerate(inputs)
            if torch.is_grad_enabled() and getattr(each, "requires_grad", False)
        )
        request = Request(self._mode(), method, arguments, False, learning)
        result, inputs = self._computed(request, arrays, inputs, has_key=key is not None)
        device = next((each.device for each in inputs if torch.is_tensor(each)), _CPU)
        if learning:
            borrowed = {i: inputs[at] for i, at in result.trace.borrowed.items()}
            for i, at in result.trace.borrowed.items():
                if at < len(stored) and not isinstance(stored[at], torch.nn.Parameter):
                    borrowed[i] = stored[at].detach().clone()  # A later call may update it.
            made = result, borrowed, device
            outputs = Differentiable.apply(made, *(inputs[i] for i in learning))
        else:
            outputs = [for_torch(each, device) for each in result.outputs]
        self._store(stored, result.written)
        return result.trace.output.build(outputs)

    def _computed(
        self, request: Request, arrays: list[Array], inputs: list[Operand], has_key: bool
    ) -> tuple[Result, list[Operand]]:
        runner, call = self._runner, (request.method, request.arguments)
        # Evaluation rarely needs a key, and drawing one would move PyTorch's generator.
        if has_key or (request.mode == "eval" and call not in runner.random_in_eval):
            try:
                return jax.block_until_ready(runner.compiled(request, arrays)), inputs
            except MissingKeyError:
                if has_key:
                    raise
                runner.random_in_eval.add(call)
        seed = torch.randint(2**32, (2,), device=_CPU).numpy().astype(np.uint32)
        result = runner.compiled(request._replace(is_seeded=True), [*arrays, seed])
        return jax.block_until_ready(result), [*inputs, seed]

    def _store(self, stored: list[torch.Tensor], written: dict[int, Leaf]) -> None:
        # All are copied first, since one may be another's old memory.
        new = {
            i: tensors.to_tensor(a, stored[i].dtype, stored[i].device) for i, a in written.items()
        }
        for i, tensor in new.items():
            if tensor.shape == stored[i].shape:
                stored[i].detach().copy_(tensor)
            else:
                *above, name = self._places[i]
                setattr(functools.reduce(getattr, above, self), name, tensor)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(None, *args, **kwargs)

    def method(self, name: str) -> Callable[..., Any]:
        """Another entry point of the wrapped model."""
        return functools.partial(self._run, name)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in vars(self).get("_methods", ()):
                return self.method(name)
            raise
