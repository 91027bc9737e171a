"""Telling PyTorch's own functions and classes from the model's."""

from __future__ import annotations

import functools
import types

import torch

# The first name wins, where one function has several.
_NAMESPACES = {
    "F": torch.nn.functional,
    "init": torch.nn.init,
    "torch": torch,
    "linalg": torch.linalg,
    "special": torch.special,
    "fft": torch.fft,
}
CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
_FRAMEWORK = ("torch.", "einops.layers.")


def is_stock(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        home = value.__name__
    elif isinstance(value, type) or callable(value):
        home = getattr(value, "__module__", None) or ""
    else:
        home = type(value).__module__
    return f"{home}.".startswith(_FRAMEWORK) or id(value) in _names()


@functools.cache
def _names() -> dict[int, str]:
    names: dict[int, str] = {}
    for prefix, module in _NAMESPACES.items():
        for name, value in sorted(vars(module).items()):
            home = getattr(value, "__module__", None) if callable(value) else None
            if isinstance(home, str) and home.startswith("torch") and not isinstance(value, type):
                known = names.get(id(value))
                is_public = f"{prefix}._{name}" == known
                if (
                    known is None
                    or is_public
                    or (
                        (value.__name__ if hasattr(value, "__name__") else "") == name
                        and known.startswith(prefix)
                    )
                ):
                    names[id(value)] = f"{prefix}.{name}"
    return names


def stock_name(value: object) -> str | None:
    """Such as `F.relu`, `torch.cat` or `nn.Linear`."""
    if id(value) in _names():
        return _names()[id(value)]
    if callable(value) and is_stock(value) and hasattr(value, "__name__"):
        is_layer = isinstance(value, type) and value.__module__.startswith(("torch.nn", "einops"))
        return f"{'nn' if is_layer else 'torch'}.{value.__name__}"
    return None


def stock_base(cls: type) -> type:
    """The nearest class of PyTorch's that `cls` is or extends."""
    return next((base for base in cls.__mro__ if is_stock(base)), object)


def is_own_gradient(value: object) -> bool:
    """Whether this is the author's class of a function with a `backward`."""
    is_function = isinstance(value, type) and issubclass(value, torch.autograd.Function)
    return is_function and not is_stock(value)
