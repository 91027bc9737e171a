"""Each new weight's old one, by name. The search cannot place what an example does not read."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping

import torch

from bridge._core.arrays import get_arrays
from bridge._core.model import Model
from bridge._core.types import Array
from bridge._match.hints import Hint
from bridge._translate.pytorch import weights


def counterparts(old: Model, new: Model) -> dict[str, Hint]:
    """Hints for `port`, where the written code has a weight of the expected name and shape."""
    theirs, ours = get_arrays(old), get_arrays(new)
    found = list(_weights(old.unwrap(), "", ""))
    owners = collections.Counter(id(tensor) for *_, tensor in found)
    hints: dict[str, Hint] = {}
    for source, target, axes, tensor in found:
        if source not in theirs or target not in ours or owners[id(tensor)] > 1:
            continue
        if tuple(tensor.shape[i] for i in axes) == ours[target].shape:
            is_same = axes == sorted(axes)
            hints[target] = source if is_same else functools.partial(_transposed, source, axes)
    return hints


def _transposed(path: str, axes: list[int], arrays: Mapping[str, Array]) -> Array:
    return arrays[path].transpose(axes)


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
