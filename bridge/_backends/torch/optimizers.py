"""A `torch.optim` optimizer as plain data, with its parameters named where that is certain."""

from __future__ import annotations

import inspect
from collections import defaultdict
from typing import Any

import torch

from bridge._core.errors import BridgeTypeError, BridgeValueError

_CARRIED = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)


def state_of(optimizer: torch.optim.Optimizer, module: object) -> dict[str, Any]:
    """Its `state_dict`. With a module, each group has every name of each parameter as `aliases`."""
    step = inspect.unwrap(type(optimizer).step)
    kinds = [k for k in _CARRIED if isinstance(optimizer, k) and step is inspect.unwrap(k.step)]
    if not kinds:
        name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        raise BridgeTypeError(
            f"The state of {name} cannot be carried; that of PyTorch's Adam, AdamW and SGD can. "
            "If it wraps one of those, give that one. Otherwise start Optax's state afresh."
        )
    state = optimizer.state_dict()
    if not isinstance(module, torch.nn.Module):
        return state
    names = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        saved["aliases"] = [names[id(parameter)] for parameter in group["params"]]
    if not any(any(group["aliases"]) for group in state["param_groups"]):
        raise BridgeValueError(
            "The optimizer holds none of the parameters of source=. Give the very module that it "
            "trains, not a copy."
        )
    return state
