"""One call of a module as a graph of ATen operators, whose inputs are all of its tensors."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
import torch.fx.config
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
)
from torch.fx.traceback import preserve_node_meta

from bridge._backends.torch.lines import at, users_line
from bridge._backends.torch.outputs import Computed
from bridge._backends.torch.running import Observed, Request, Run, Spec
from bridge._backends.torch.shell import Shell
from bridge._backends.torch.watching import Watcher, custom_gradients
from bridge._core.errors import BridgeError, BridgeValueError

_lock = threading.RLock()  # The export patches PyTorch's classes while it runs.
# Autograd is on, to find custom gradients. But some code is only meant to run without it.
_AUTOGRAD_REFUSES = re.compile("not differentiable|modified inplace|requires?.grad")
_NEEDS_VALUES = (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


class _Entry(torch.nn.Module):
    """The function is no method, since the export undoes what happens to a module's attributes."""

    def __init__(self, function: Callable[[Sequence[torch.Tensor]], list[Computed]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *given: torch.Tensor) -> list[Computed]:
        return self.function(given)


@contextlib.contextmanager
def _without_inspections() -> Iterator[None]:
    """Two of PyTorch's own parts look at values, only to check them or to pick a faster way."""
    transformer, distribution = torch.nn.modules.transformer, torch.distributions.Distribution
    detect, validates = transformer._detect_is_causal_mask, distribution._validate_args
    transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        transformer._detect_is_causal_mask = detect
        distribution.set_default_validate_args(validates)


@contextlib.contextmanager
def _without_stacks() -> Iterator[None]:
    """They are slow to take, and `Watcher` notes each node's line."""
    before = torch.fx.config.do_not_emit_stack_traces
    torch.fx.config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = before


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """PyTorch's default modes, whatever the caller's are, and no dumps of failed graphs."""
    level = logging.root.manager.disable
    with (
        _lock,
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module=r"torch\.(?!nn\.)|copyreg|contextlib")
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(level)


def export(shell: Shell, request: Request) -> tuple[torch.export.ExportedProgram, Observed]:
    found: list[Observed] = []

    def call(given: Sequence[torch.Tensor]) -> list[Computed]:
        run = Run(shell, request, given)
        with Watcher() as watcher:
            results, observed = run.call()
        hooks = [f"a hook on the gradient of {slot.name}" for slot in shell.slots if slot.has_hook]
        observed.custom_gradients = [*hooks, *watcher.hooks, *custom_gradients(results)]
        found.append(observed)
        return results

    return _exported(call, shell, request.specs), found[-1]


def read_by_the_next_call(shell: Shell, request: Request, kept: Collection[int]) -> set[int]:
    """Which of these tensors, that a call left in the module, a second one would use."""
    found = set(kept)

    def twice(given: Sequence[torch.Tensor]) -> list[Computed]:
        run = Run(shell, request, given)
        with Watcher() as watcher:
            results, observed = run.call()
            left = results[len(results) - len(observed.kept) :]
            watcher.operands = []
            again = run.call()[0][: observed.tree.num_leaves - len(observed.fixed)]
        used = set(map(id, (*watcher.operands, *again)))
        found.intersection_update(i for i in kept if id(left[i]) in used)
        return again

    with contextlib.suppress(BridgeError):  # If only a second call fails, the first changed it.
        _exported(twice, shell, request.specs)
    return found


def _exported(
    function: Callable[[Sequence[torch.Tensor]], list[Computed]],
    shell: Shell,
    specs: tuple[Spec, ...],
) -> torch.export.ExportedProgram:
    with tracing(), _without_inspections(), _without_stacks(), preserve_node_meta():
        with FakeTensorMode(allow_non_fake_inputs=True):
            example = tuple(
                torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)
                for shape, dtype, requires_grad in specs
            )
        try:
            return torch.export.export(_Entry(function), example, strict=False)
        except BridgeError:
            raise
        except Exception as error:
            fewer = _with_fewer_gradients(specs, len(shell.slots))
            if fewer == specs or not _AUTOGRAD_REFUSES.search(str(error)):
                raise _refusal(type(shell.hollow()[0]).__name__, error) from error
    return _exported(function, shell, fewer)


def _with_fewer_gradients(specs: tuple[Spec, ...], weights: int) -> tuple[Spec, ...]:
    """None for the arguments; if they have none already, none at all."""
    kept = weights if any(spec.requires_grad for spec in specs[weights:]) else 0
    return (*specs[:kept], *(spec._replace(requires_grad=False) for spec in specs[kept:]))


def _refusal(model: str, error: Exception) -> BridgeValueError:
    place = at(users_line(reversed(list(traceback.walk_tb(error.__traceback__)))))
    if isinstance(error, _NEEDS_VALUES):
        return BridgeValueError(
            f"{model} does not export: the code{place} needs a tensor's values in Python, to "
            "branch, to loop or for a size. Use torch.where or torch.cond there, or an option "
            "of the model that avoids it."
        )
    cause = next(iter(str(error).strip().splitlines()), "")
    return BridgeValueError(
        f"{model} does not export: it fails{place} with {type(error).__name__}: {cause}\n"
        "Check that PyTorch runs it on these arguments. If it does, that line needs real values, "
        "as .numpy() and packed sequences do: write it with ordinary operators."
    )
