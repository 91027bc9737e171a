"""One call of a module as a graph of ATen operators, whose inputs are all of its tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import re
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch
import torch.fx.traceback
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from bridge._backends.torch.blueprint import Blueprint
from bridge._backends.torch.lines import at, users_line
from bridge._backends.torch.outputs import COMPUTED, as_pytree
from bridge._backends.torch.shell import Shell, places_of
from bridge._backends.torch.watching import Watcher, custom_gradients
from bridge._core.backend import entry_point
from bridge._core.errors import BridgeError, BridgeValueError

_lock = threading.RLock()  # The export patches PyTorch's classes while it runs.
# Autograd is on, to find custom gradients. But some code is only meant to run without it.
_AUTOGRAD_REFUSES = re.compile("not differentiable|modified inplace|requires? grad")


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
    """What the Python code did, beside calling operators.

    Attributes:
        tree: The output's structure.
        fixed: Its leaves that are not computed, by position.
        replaced: The positions of the inputs that the code put other tensors in place of. The
            graph returns those after the output's.
        attributes: The plain attributes that it gave another number.
        custom_gradients: What makes PyTorch's gradient differ from that of the graph.
    """

    tree: Any = None
    fixed: dict[int, object] = dataclasses.field(default_factory=dict)
    replaced: list[int] = dataclasses.field(default_factory=list)
    attributes: list[str] = dataclasses.field(default_factory=list)
    custom_gradients: list[str] = dataclasses.field(default_factory=list)


def run_module(
    shell: Shell, request: Request, given: Sequence[torch.Tensor], observed: Observed
) -> list[Any]:
    """Build the module around `given`, and call it. Returns what the graph does."""
    count = len(shell.slots) + len(shell.constants)
    module = shell.blueprint.build(given[:count])
    # Copies, which the code may write to although gradients are traced.
    args, kwargs = request.arguments.build([each.clone() for each in given[count:]])
    before = places_of(module)
    output = entry_point(module, request.method)(*args, **kwargs)

    leaves, observed.tree = jax.tree.flatten(as_pytree(output))
    observed.fixed = {i: x for i, x in enumerate(leaves) if not isinstance(x, COMPUTED)}
    positions = {id(tensor): i for i, tensor in enumerate(given[:count])}
    replaced, observed.attributes = {}, []
    for name, new in places_of(module).items():
        old = before.get(name)
        if isinstance(new, torch.Tensor) and new is not old and id(old) in positions:
            replaced[positions[id(old)]] = new
        elif type(old) in (int, float, bool) and (isinstance(new, COMPUTED) or new != old):
            observed.attributes.append(name)
    observed.replaced = list(replaced)
    return [*(x for x in leaves if isinstance(x, COMPUTED)), *replaced.values()]


class _Entry(torch.nn.Module):
    def __init__(self, shell: Shell, request: Request) -> None:
        super().__init__()
        observed = Observed()

        def run(given: Sequence[torch.Tensor]) -> list[Any]:
            with Watcher() as watcher:
                results = run_module(shell, request, given, observed)
            observed.custom_gradients = [*watcher.hooks, *custom_gradients(results)]
            return results

        # In closures, since the export undoes what happens to a module's attributes.
        self.run, self.observed = run, lambda: observed

    def forward(self, *given: torch.Tensor) -> list[Any]:
        return self.run(given)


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
    entry = _Entry(shell, request)
    with tracing(), torch.fx.traceback.preserve_node_meta():
        with FakeTensorMode(allow_non_fake_inputs=True):
            example = tuple(
                torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)
                for shape, dtype, requires_grad in request.specs
            )
        try:
            return torch.export.export(entry, example, strict=False), entry.observed()
        except BridgeError:
            raise
        except Exception as error:
            specs = _with_fewer_gradients(request.specs, len(shell.slots))
            if specs == request.specs or not _AUTOGRAD_REFUSES.search(str(error)):
                raise _refusal(type(shell.hollow()[0]).__name__, error) from error
    return export(shell, request._replace(specs=specs))


def _with_fewer_gradients(specs: tuple[Spec, ...], weights: int) -> tuple[Spec, ...]:
    """None for the arguments; if they have none already, none at all."""
    kept = weights if any(spec.requires_grad for spec in specs[weights:]) else 0
    return (*specs[:kept], *(spec._replace(requires_grad=False) for spec in specs[kept:]))


def _refusal(model: str, error: Exception) -> BridgeValueError:
    place = at(users_line(reversed(list(traceback.walk_tb(error.__traceback__)))))
    if isinstance(error, GuardOnDataDependentSymNode):
        return BridgeValueError(
            f"{model} does not export: the code{place} needs a tensor's values in Python, to "
            "branch or to loop. Use torch.where or torch.cond there, or an option of the model "
            "that avoids it."
        )
    cause = next(iter(str(error).strip().splitlines()), "")
    return BridgeValueError(
        f"{model} does not export: it fails{place} with {type(error).__name__}: {cause}\n"
        "Check that PyTorch runs it on these arguments. If it does, that line needs real values, "
        "as .numpy() does: write it with PyTorch's operators."
    )
