"""Each new weight's old one, by name. The search cannot place what an example does not read."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import torch

from bridge._core.model import Model
from bridge._plan.entries import slots
from bridge._plan.plan import Plan
from bridge._plan.steps import Steps
from bridge._translate.pytorch import weights


def named_plan(old: Model, new: Model) -> Plan | None:
    """A plan for `port` to verify, unless a parameter lacks the expected name or shape."""
    theirs, ours = slots(old), slots(new)
    shared: dict[int, list[tuple[str, str, list[int]]]] = collections.defaultdict(list)
    for source, target, axes, tensor in _weights(old.unwrap(), "", ""):
        shared[id(tensor)].append((source, target, axes))
    steps: dict[str, Steps] = {}
    for names in shared.values():
        origin = next((source for source, _, _ in names if source in theirs), None)
        path = next((target for _, target, _ in names if target in ours), None)
        axes = min(axes for *_, axes in names)  # A kernel that is tied to a table is kept as that.
        if origin and path and tuple(theirs[origin].shape[i] for i in axes) == ours[path].shape:
            steps[path] = [{"op": "source", "path": origin}]
            steps[path] += [] if axes == sorted(axes) else [{"op": "transpose", "axes": axes}]
    if any(slot.collection == "params" and path not in steps for path, slot in ours.items()):
        return None
    return Plan(theirs, {path: ours[path] for path in steps}, steps, [])


def _weights(
    module: torch.nn.Module, old: str, new: str
) -> Iterator[tuple[str, str, list[int], torch.Tensor]]:
    """Each tensor's old path, its new path, and the new order of its axes."""
    own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    for name, tensor in own:
        axes = list(range(tensor.ndim))
        if name == "weight" and weights.transpositions(type(module))[0]:
            axes = [*axes[2:], 1, 0]
        yield old + name, f"{new}{weights.renamed(type(module), name)}", axes, tensor
    for i, (name, child) in enumerate(module._modules.items()):
        step = f"layers.{i}" if isinstance(module, torch.nn.Sequential) else name
        if child is not None:
            yield from _weights(child, f"{old}{name}.", f"{new}{step}.")
