"""Warnings of what a PyTorch call does, and a pure function cannot."""

from __future__ import annotations

import warnings
from collections.abc import Collection

import torch

from bridge._backends.torch.exporting import read_by_the_next_call
from bridge._backends.torch.running import Observed, Request
from bridge._backends.torch.schemas import Argument
from bridge._backends.torch.shell import Shell
from bridge._core.errors import BridgeWarning, listing


def _warn(message: str) -> None:
    warnings.warn(message, BridgeWarning, stacklevel=3)


def warn_of_lost_state(names: Collection[str]) -> None:
    if names:
        _warn(
            f"The call changes {listing(dict.fromkeys(names))}, which is not in the state_dict, so "
            "every call starts from the value that it had when it was viewed. To keep it, make it "
            "a persistent buffer, or take and return it as an argument."
        )


def warn_of_losses(
    shell: Shell, request: Request, observed: Observed, graph: torch.fx.Graph
) -> None:
    warn_of_lost_state([*observed.numbers, *_remembered(shell, request, observed, graph)])
    if observed.changes_arguments:
        _warn(
            "The call changes one of its arguments, such as a cache, which stays as it is in JAX. "
            "Have the module return it, and pass that to the next call."
        )
    if observed.draws_in_python:
        _warn(
            "The call draws from `random` or `numpy.random`, and its first draw is kept for every "
            "call and key. Draw with torch.rand and its kin instead."
        )


def _remembered(
    shell: Shell, request: Request, observed: Observed, graph: torch.fx.Graph
) -> list[str]:
    """The attributes that carry something of one call's data into the next."""
    slots = {slot.name for slot in shell.slots}
    constants = {constant.slot.name for constant in shell.constants}  # The program looks at these.
    names = {i: name for i, name in enumerate(observed.kept) if name not in slots | constants}
    if not names:
        return []
    inputs = graph.find_nodes(op="placeholder")
    arguments = len(request.specs) - len(shell.slots) - len(shell.constants)
    from_data = set(inputs[len(inputs) - arguments :])
    for node in graph.nodes:
        if not from_data.isdisjoint(node.all_input_nodes):
            from_data.add(node)
    results: Argument = graph.output_node().args[0]
    kept = results[-len(observed.kept) :]
    suspects = [i for i in names if kept[i] in from_data]
    return [names[i] for i in read_by_the_next_call(shell, request, suspects)] if suspects else []
