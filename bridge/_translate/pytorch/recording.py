"""What runs of the model showed about each expression of its source.

The runs write in place as the new code will: into a copy, which takes the variable's name. The
old tensor is then stale, and whatever reads it afterwards was an alias.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeGuard

import numpy as np
import torch

from bridge._translate.pytorch.instrument import is_in_place
from bridge._translate.pytorch.kinds import Array, Layer, Many

_MOST_VALUES = 16
_IN_PLACE_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__"}
_COMBINING = {"add", "sub", "mul", "div", "matmul", "add_", "mul_", "cat", "stack"}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_"}


class Facts:
    """Attributes:
    values: Of each expression that ran.
    counts: How often each expression and statement ran.
    reached: Those that ran in the model's own configuration, which is the one that is verified.
    building: The statements that ran in a constructor.
    running: Those that ran in a call of the model.
    passed: What went into each module, and what came out.
    owners: By a parameter's identity, its module's class and its name there.
    aliased: Each write in place whose tensor was then read by another name, with that read.
    """

    def __init__(self) -> None:
        self.values: dict[ast.AST, dict[object, object]] = collections.defaultdict(dict)
        self.counts = collections.Counter[ast.AST]()
        self.reached: set[ast.AST] = set()
        self.building: set[ast.AST] = set()
        self.running: set[ast.AST] = set()
        self.passed: dict[torch.nn.Module, tuple[object, object]] = {}
        self.sites: dict[torch.nn.Module, ast.Call] = {}
        self.owners: dict[int, tuple[type, str]] = {}
        self.aliased: dict[ast.AST, ast.AST] = {}
        self.made: dict[int, torch.nn.Module] = {}
        self.is_building = True
        self._weights: dict[object, torch.nn.Parameter] = {}

    def layer(self, module: torch.nn.Module) -> Layer:
        return Layer(type(module), self.sites.get(module), module)

    def summary(self, value: object, depth: int = 0) -> object:
        if isinstance(value, torch.Tensor):
            # `weight.data` is another object for the same weight.
            place = id(value.untyped_storage()), value.shape
            if isinstance(value, torch.nn.Parameter):
                self._weights[place] = value
            is_weight = place in self._weights and (
                self.is_building or value is self._weights[place]
            )
            weight = id(self._weights[place]) if is_weight else None
            return Array(value.ndim, tuple(value.shape), value.dtype, weight)
        if isinstance(value, torch.nn.Module):
            return self.layer(value)
        if isinstance(value, list | tuple | dict) and depth < 4:
            items = list(dict.values(value) if isinstance(value, dict) else value)[:256]
            keys = tuple(dict.keys(value)) if isinstance(value, dict) else ()
            return Many(type(value), tuple(self.summary(item, depth + 1) for item in items), keys)
        if isinstance(getattr(value, "__self__", None), torch.Tensor):
            return types.BuiltinMethodType  # It would keep the tensor alive.
        return value


def _key(summary: object) -> object:
    if isinstance(summary, Many):
        return summary.kind, tuple(map(_key, summary.items))
    if isinstance(summary, types.MethodType):
        return summary.__func__, id(summary.__self__)
    is_value = isinstance(summary, Array | Layer | int | float | str)
    return (type(summary), summary) if is_value else id(summary)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two views of one storage share an element."""

    def places(tensor: torch.Tensor) -> np.ndarray:
        steps = zip(np.indices(tensor.shape, sparse=True), tensor.stride(), strict=True)
        return np.asarray(sum((i * step for i, step in steps), tensor.storage_offset()))

    return a.element_size() != b.element_size() or bool(np.isin(places(a), places(b)).any())


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, parents: Callable[[ast.AST], ast.AST | None]) -> None:
        super().__init__()
        self.facts, self.nodes = Facts(), list[ast.AST]()
        self._parent, self._thread = parents, threading.get_ident()
        self._statement: ast.AST | None = None
        self._stale: dict[int, list[tuple[torch.Tensor, ast.AST | None]]] = {}
        self._writable: set[int] = set()  # The storages of the weights.
        self._owned: int | None = None

    def reach(self, number: int) -> None:
        if threading.get_ident() == self._thread:
            self._statement, self._owned = self.nodes[number], None
            self.facts.counts[self._statement] += 1
            (self.facts.building if self.facts.is_building else self.facts.running).add(
                self._statement
            )

    def see(self, number: int, value: object) -> object:
        if threading.get_ident() != self._thread:
            return value
        node, facts = self.nodes[number], self.facts
        if isinstance(value, torch.nn.Module) and isinstance(node, ast.Call):
            facts.sites.setdefault(value, node)
        elif self._stale and isinstance(value, torch.Tensor | list | tuple):
            self._check(node, value)
        summary, seen = facts.summary(value), facts.values[node]
        if len(seen) < _MOST_VALUES or not isinstance(summary, int | float | str):
            seen.setdefault(_key(summary), summary)
        facts.counts[node] += 1
        return value

    def own(self, number: int, value: object) -> object:
        if threading.get_ident() == self._thread and self._is_copied(value):
            value = self._copy(value)
            self._owned = id(value.untyped_storage())
        return value

    def _is_copied(self, value: object) -> TypeGuard[torch.Tensor]:
        if type(value) is not torch.Tensor or self.facts.is_building:
            return False
        storage = id(value.untyped_storage())
        return storage not in self._writable and storage != self._owned

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        self._stale.setdefault(id(tensor.untyped_storage()), []).append((tensor, self._statement))
        return tensor.clone()

    def _check(self, node: ast.AST, value: torch.Tensor | Sequence[object]) -> None:
        parent = self._parent(node)
        if getattr(parent, "attr", "") in ("shape", "size", "dim", "ndim", "dtype", "device"):
            return
        if not isinstance(value, torch.Tensor) and isinstance(
            parent, ast.Attribute | ast.Subscript
        ):
            return
        for tensor in [value] if isinstance(value, torch.Tensor) else value:
            if isinstance(tensor, torch.Tensor):
                for stale, write in self._stale.get(id(tensor.untyped_storage()), ()):
                    if write is not None and (stale is tensor or _overlap(stale, tensor)):
                        self.facts.aliased.setdefault(write, node)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._stale and name in _COMBINING and self._statement and self._is_watching():
            # In `x + f(x)`, Python has read the name before `f` writes to it.
            for each in args:
                if isinstance(each, torch.Tensor | list | tuple):
                    self._check(self._statement, each)
        writes = is_in_place(name) or name in _IN_PLACE_OPERATORS or kwargs.get("inplace")
        if (
            writes
            and name not in _KEEP_VALUES
            and args
            and self._is_copied(args[0])
            and self._is_watching()
        ):
            # `self.total += x` and `held[i] += x` store the copy where the old tensor was.
            args = (self._copy(args[0]), *args[1:])
        return func(*args, **kwargs)

    def _is_watching(self) -> bool:
        """Whether the code that called PyTorch is translated. Other code may write as it likes."""
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
            frame = frame.f_back
        return any(each is self for each in frame.f_code.co_consts)

    def built(self, model: torch.nn.Module, made: dict[int, torch.nn.Module]) -> None:
        for key, module in made.items():  # The call that makes these is in `build`.
            self.facts.made.setdefault(key, module)
            self.facts.sites[module] = ast.Call(ast.Constant(None), [], [])
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                self.facts.owners.setdefault(id(parameter), (type(module), name))

    @contextlib.contextmanager
    def calling(self, model: torch.nn.Module) -> Iterator[None]:
        def note(module: torch.nn.Module, args: tuple[object, ...], output: object) -> None:
            given = args[0] if args else None
            self.facts.passed[module] = self.facts.summary(given), self.facts.summary(output)

        self._writable = {id(t.untyped_storage()) for t in (*model.parameters(), *model.buffers())}
        hooks = [module.register_forward_hook(note) for module in model.modules()]
        self.facts.is_building = False
        try:
            with torch.no_grad(), self:
                yield
        finally:
            self.facts.is_building = True
            self._stale.clear()
            for hook in hooks:
                hook.remove()
