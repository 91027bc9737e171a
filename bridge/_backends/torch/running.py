"""Calling the user's Python code, and noticing what it does beside calling operators."""

from __future__ import annotations

import dataclasses
import pickle
import random
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch

from bridge._backends.torch.blueprint import Blueprint, take_apart
from bridge._backends.torch.outputs import Computed, as_pytree
from bridge._backends.torch.shell import Shell, places_of
from bridge._core.backend import entry_point


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class Request(NamedTuple):
    """A call, apart from its tensors' values.

    Attributes:
        method: The entry point.
        arguments: Of the pair of positional and keyword arguments.
        specs: For the weights, then the shell's constants, then the arguments' tensors.
    """

    method: str | None
    arguments: Blueprint
    specs: tuple[Spec, ...]


@dataclasses.dataclass
class Observed:
    """What a call did that its graph does not show.

    The graph returns the output's computed leaves, then `replaced`, then `kept`.

    Attributes:
        tree: The output's structure.
        fixed: Its leaves that are not computed, by position.
        replaced: The positions of the inputs that the code put other tensors in place of.
        kept: The attributes in which it left other new tensors.
        numbers: The plain attributes that it gave another number.
        changes_arguments: Whether it wrote to an argument that it does not return.
        draws_in_python: Whether it used the generators of `random` or `numpy.random`.
        custom_gradients: What makes PyTorch's gradient differ from that of the graph.
    """

    tree: jax.tree_util.PyTreeDef
    fixed: dict[int, object] = dataclasses.field(default_factory=dict)
    replaced: list[int] = dataclasses.field(default_factory=list)
    kept: list[str] = dataclasses.field(default_factory=list)
    numbers: list[str] = dataclasses.field(default_factory=list)
    changes_arguments: bool = False
    draws_in_python: bool = False
    custom_gradients: list[str] = dataclasses.field(default_factory=list)


def tensors_in(value: object) -> list[torch.Tensor]:
    """Apart from those of any module inside."""
    found = take_apart(value, lambda x: isinstance(x, torch.Tensor | torch.nn.Module))[1]
    return [each for each in found if isinstance(each, torch.Tensor)]


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class Run:
    """A module that is built around given tensors, and calls of it."""

    def __init__(self, shell: Shell, request: Request, given: Sequence[torch.Tensor]) -> None:
        count = len(shell.slots) + len(shell.constants)
        self._request, self._own, self._data = request, given[:count], given[count:]
        self.module = shell.blueprint.build(self._own)

    def call(self) -> tuple[list[Computed], Observed]:
        """What the graph returns, and what else happened."""
        data = [each.clone() for each in self._data]  # The code may write to these.
        args, kwargs = self._request.arguments.build(data)
        before, generators = places_of(self.module), _generators()
        output = entry_point(self.module, self._request.method)(*args, **kwargs)

        draws_in_python = _generators() != generators
        leaves, tree = jax.tree.flatten(as_pytree(output))
        observed = Observed(tree, draws_in_python=draws_in_python)
        observed.fixed = {i: x for i, x in enumerate(leaves) if not isinstance(x, Computed)}
        # The first is the data, which a layer such as ReLU(inplace=True) may use up.
        harmless = {id(x) for x in (*leaves, *data[:1], *(x for x in data if not x._version))}
        observed.changes_arguments = any(id(x) not in harmless for x in tensors_in((args, kwargs)))
        computed = [x for x in leaves if isinstance(x, Computed)]
        return [*computed, *self._left_behind(before, observed)], observed

    def _left_behind(self, before: dict[str, object], observed: Observed) -> list[torch.Tensor]:
        positions = {id(tensor): i for i, tensor in enumerate(self._own)}
        replaced, kept = {}, []
        for name, new in places_of(self.module).items():
            old = before.get(name)
            if type(old) in (int, float, bool) and (isinstance(new, Computed) or new != old):
                observed.numbers.append(name)
            if isinstance(new, torch.Tensor) and new is not old and id(old) in positions:
                replaced[positions[id(old)]] = new
            if name.rpartition(".")[2] not in ("_parameters", "_buffers", "_modules"):
                kept += [(name, x) for x in _held(new) if id(x) not in positions]
        observed.replaced, observed.kept = list(replaced), [name for name, _ in kept]
        return [*replaced.values(), *(tensor for _, tensor in kept)]


def _held(value: object) -> list[torch.Tensor]:
    """The same as `tensors_in`, but quick for the many attributes that are empty or plain."""
    if isinstance(value, torch.Tensor):
        return [value]
    is_empty = isinstance(value, dict | list | set) and not value
    return [] if is_empty or isinstance(value, int | float | str | None) else tensors_in(value)
