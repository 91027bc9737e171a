"""What `torch.export` would lose: exact lines, `.data`, and custom gradients."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import torch
import torch.fx.traceback

from bridge._backends.torch.lines import Line, at, users_line
from bridge._core.errors import BridgeValueError

_GET_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__  # type: ignore[attr-defined]
_LESS = torch.lt, torch.Tensor.lt, torch.Tensor.__lt__


@torch.library.custom_op("jax_bridge::grouped_mm", mutates_args=())
def _grouped_mm(rows: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """PyTorch's own runs in any type, but can be traced only in bfloat16."""
    return torch._grouped_mm(rows, weights, offs)


@_grouped_mm.register_fake
def _(rows: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[-1])


def line_of(node: torch.fx.Node) -> Line | None:
    return node.meta.get("custom", {}).get("line")


def is_detached(node: torch.fx.Node) -> bool | None:
    """Whether autograd was off, if that is known. The graph's own switches can be left unpaired."""
    return node.meta.get("custom", {}).get("detached")


class Watcher(torch.overrides.TorchFunctionMode):
    """Notes on each node where it was made.

    Attributes:
        hooks: Descriptions of the hooks that the code has put on gradients.
        operands: If this is set to a list, it gets all that any function is called with.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hooks: list[str] = []
        self.operands: list[object] | None = None
        self._uniform: object = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_dynamo_compiling():  # Inside `torch.cond` and its kin.
            return func(*args, **(kwargs or {}))
        if self.operands is not None:
            self.operands += jax.tree.leaves((args, kwargs))
        if (
            func in _LESS
            and args[0] is self._uniform
            and type(args[1]) in (int, float)
            and args[1] <= 0
        ):
            return torch.tensor(False)  # Layers that are dropped at a rate of zero never are.
        line = users_line(traceback.walk_stack(sys._getframe(1)))
        notes = {"line": line, "detached": not torch.is_grad_enabled()}
        with torch.fx.traceback.annotate(notes):
            if any(type(arg) is torch.nn.Parameter for arg in args):  # The model's own are traced.
                raise BridgeValueError(
                    f"The model reads a parameter that is not inside it{at(line)}, as by way of a "
                    "global variable. Make that layer an attribute of the module."
                )
            # The export would take `x.data` for a constant.
            if func == _GET_DATA:
                return args[0].detach()
            if func == _SET_DATA:
                return self._set_data(*args)
            if func is torch.Tensor.register_hook:
                self.hooks.append(f"a hook on a gradient{at(line)}")
            given = [each for each in (*args, *(kwargs or {}).values()) if each is not None]
            if func is torch._grouped_mm and [getattr(x, "ndim", None) for x in given] == [2, 3, 1]:
                return _grouped_mm(*given)
            result = func(*args, **(kwargs or {}))
        if func is torch.rand and not result.ndim:
            self._uniform = result
        return result

    @staticmethod
    def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
        if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            raise RuntimeError("assigning to .data changes the tensor's shape or type")
        tensor.detach().copy_(value.detach())


def custom_gradients(outputs: Iterable[object]) -> list[str]:
    """The `torch.autograd.Function`s behind the outputs. Only their forward half is exported."""
    pending = [each.grad_fn for each in outputs if isinstance(each, torch.Tensor)]
    seen, found = set(), []
    while pending:
        step = pending.pop()
        if step is None or step in seen:
            continue
        seen.add(step)
        pending += [earlier for earlier, _ in step.next_functions]
        kind = getattr(step, "_forward_cls", None)
        # `torch.cond` and its kin only run autograd inside, and custom operators stay in the graph.
        if kind is not None and not kind.__module__.startswith(
            ("torch._higher_order_ops", "torch._library")
        ):
            code = kind.backward.__code__
            found.append(f"{kind.__name__}.backward at {code.co_filename}:{code.co_firstlineno}")
    return found
