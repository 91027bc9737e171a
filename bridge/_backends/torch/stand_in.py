"""What stands for a module while its weights are JAX's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bridge._backends.torch import tensors
from bridge._backends.torch.blueprint import take_apart
from bridge._backends.torch.program import Program
from bridge._backends.torch.running import Request, Spec, tensors_in
from bridge._backends.torch.shell import Shell, shell_of
from bridge._core.backend import entry_point
from bridge._core.errors import BridgeTypeError
from bridge._core.leaves import is_array, is_key, shape_of
from bridge._core.types import Array, Leaf, PyTree, Shape

# A decoding loop has a new shape at each step, so old programs must go.
_MOST_PROGRAMS = 64


class _Member:
    """A module, a submodule or a method, by its dotted path from the owner."""

    def __init__(self, owner: StandIn, path: tuple[str, ...]) -> None:
        self._owner, self._path = owner, path

    def __call__(self, /, *args: object, key: Array | None = None, **kwargs: object) -> PyTree:
        return run(self._owner, ".".join(self._path) or None, args, kwargs, key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        module, weights = self._owner._shell.hollow()
        path, kept = ".".join((*self._path, name)), self._owner._kept
        parent = functools.reduce(getattr, self._path, module)
        found = getattr(parent, name, None) if path in kept else getattr(parent, name)
        if callable(found):
            return _Member(self._owner, (*self._path, name))
        if isinstance(found, torch.Tensor | int | float | None) and path in kept:
            return kept[path]
        if not isinstance(found, torch.Tensor):
            if path in kept or tensors_in(found):
                raise BridgeTypeError(
                    f"{path} holds tensors inside a {type(found).__name__}, which a JAX function "
                    "cannot read. Have the module's forward return them."
                )
            return found
        own = [
            a for a, weight in zip(self._owner._weights, weights, strict=True) if weight is found
        ]
        return own[0] if own else tensors.to_array(name, found)

    def __getitem__(self, key: int | str) -> Any:
        module = functools.reduce(getattr, self._path, self._owner._shell.hollow()[0])
        names = [*module._modules, *module._parameters]
        return getattr(self, names[key] if isinstance(key, int) else key)


class StandIn(_Member):
    """A shell and its arrays. Calling it runs the module in JAX, and updates its buffers."""

    _path = ()

    def __init__(self, shell: Shell, arrays: Sequence[Leaf]) -> None:
        self._shell, self._weights = shell, list(arrays)
        self._kept: dict[str, Array] = {}  # What the last call left in plain attributes.

    @property
    def _owner(self) -> StandIn:  # type: ignore[override]
        return self  # Not an attribute, since a cycle would keep the arrays alive.

    def __reduce__(self) -> tuple[object, ...]:
        return stand_in, (module_of(self),)


def stand_in(module: torch.nn.Module | StandIn) -> StandIn:
    if isinstance(module, StandIn):
        return module
    shell, weights = shell_of(module)
    pairs = zip(shell.slots, weights, strict=True)
    return StandIn(shell, [tensors.to_array(slot.name, weight) for slot, weight in pairs])


def module_of(model: StandIn) -> torch.nn.Module:
    return model._shell.module(model._weights)


class _Noticing(TorchDispatchMode):
    """Notices whether any tensor is computed with."""

    saw_an_operator = False

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.saw_an_operator = True
        return func(*args, **(kwargs or {}))


def in_mode(model: StandIn, mode: str) -> StandIn:
    """By the module's own `train`, which may keep layers frozen."""
    module, weights = model._shell.hollow()
    noticing = _Noticing()
    try:
        with noticing:
            module.train(mode == "train")
    except Exception:
        if not noticing.saw_an_operator:
            raise
    if noticing.saw_an_operator:  # It works on the weights, as when it merges an adapter into them.
        module = module_of(model)
        module.train(mode == "train")
        return stand_in(module)
    shell, order = shell_of(module)
    by_identity = {id(weight): array for weight, array in zip(weights, model._weights, strict=True)}
    return StandIn(shell, [by_identity[id(weight)] for weight in order])


def _argument(value: Leaf | torch.Tensor) -> tuple[Leaf, Spec]:
    if isinstance(value, torch.Tensor):
        array = tensors.copy_of("An argument", value)
        # Floats are as wide as JAX keeps them, and so as the weights are.
        dtype = tensors.argument_type(array) if array.dtype.kind in "fc" else value.dtype
    elif is_key(value):
        raise BridgeTypeError("A PyTorch model takes its random key as key=, not as an argument.")
    else:
        array, dtype = value, tensors.argument_type(value)
        if isinstance(value, np.ndarray | np.generic):
            tensors.check_fits("An argument", np.asarray(value))
    return array, Spec(shape_of(array), dtype, dtype.is_floating_point or dtype.is_complex)


def _weight_spec(shape: Shape, dtype: torch.dtype, requires_grad: bool) -> Spec:
    if not (dtype.is_floating_point or dtype.is_complex):
        return Spec(shape, dtype, False)
    return Spec(shape, tensors.torch_type(tensors.jax_type(dtype)), requires_grad)


def run(
    model: StandIn,
    method: str | None,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    key: Array | None,
) -> PyTree:
    shell, arrays = model._shell, model._weights
    blueprint, given = take_apart((args, kwargs), lambda x: torch.is_tensor(x) or is_array(x))
    arguments = list(map(_argument, given))
    specs = (
        *(
            _weight_spec(shape_of(a), s.type_for(a), s.requires_grad)
            for s, a in zip(shell.slots, arrays, strict=True)
        ),
        *(_weight_spec(each.shape, each.slot.dtype, False) for each in shell.constants),
        *(spec for _, spec in arguments),
    )
    request = Request(method, blueprint, specs)
    program = shell.programs.pop(request, None)
    if not isinstance(program, Program):
        entry_point(shell.hollow()[0], method)  # A wrong name is no fault of the export.
        program = Program(shell, request)
    shell.programs[request] = program  # The latest to be used comes last.
    if len(shell.programs) > _MOST_PROGRAMS:
        del shell.programs[next(iter(shell.programs))]
    # The program is jitted, so NumPy's arrays become JAX's on their way in.
    weights, data = cast("list[list[jax.Array]]", [arrays, [array for array, _ in arguments]])
    output, written, kept = program(weights, data, cast("jax.Array | None", key))
    model._kept = dict(kept)
    for position, value in written.items():
        arrays[position] = value
    return output
