"""What must be set on a newly made module, for it to be like the model.

The model's layers may have been replaced after it was made, or its arguments not all be found.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from bridge._translate.pytorch.recipes.fingerprint import PLAIN, Place, attributes
from bridge._translate.pytorch.stock import CONTAINERS, stock_base


class Change(NamedTuple):
    """Attributes:
    value: A module, the recipe of one, or a plain value.
    target: How NNX reaches the place from the root, such as `.head.layers[1]`.
    replaced: The class of what the constructor puts there.
    """

    value: object
    target: str
    replaced: type


def changes_of(
    model: torch.nn.Module, made: torch.nn.Module, places: Iterable[Place]
) -> dict[Place, Change]:
    """The smallest layers and the attributes that hold these places. Not all can be set."""
    found = dict(filter(None, (_change(model, made, place) for place in places)))
    return {p: c for p, c in found.items() if not any(p[:i] in found for i in range(len(p)))}


def change_at(model: torch.nn.Module, made: torch.nn.Module, place: Place) -> Change:
    target = ""
    for i, name in enumerate(place):
        holder = model.get_submodule(".".join(place[:i]))
        if isinstance(holder, torch.nn.Sequential) and name in holder._modules:
            target += f".layers[{list(holder._modules).index(name)}]"
        elif not name.isidentifier():
            target += f"[{name if isinstance(holder, torch.nn.ModuleList) else repr(name)}]"
        else:
            target += f".{name}"
    new, old = (getattr(m.get_submodule(".".join(place[:-1])), name, None) for m in (model, made))
    return Change(new, target, type(old))


def _change(
    model: torch.nn.Module, made: torch.nn.Module, place: Place
) -> tuple[Place, Change] | None:
    a, b = model, made
    for i, name in enumerate(place):
        wanted, got = a._modules.get(name), b._modules.get(name)
        if wanted is not None and got is not None and _are_alike(wanted, got):
            a, b = wanted, got
            continue
        is_layer = wanted is not None or got is not None
        is_attribute = name in attributes(a) and _is_plain(vars(a)[name])
        if not (is_layer or is_attribute) and (not i or name in attributes(a)):
            return None
        # A weight of another shape takes its layer with it.
        end = place[: i + (is_layer or is_attribute)]
        return end, change_at(model, made, end)
    return None


def _are_alike(a: torch.nn.Module, b: torch.nn.Module) -> bool:
    """Whether the two differ only inside their parts."""
    is_open = isinstance(a, CONTAINERS) or stock_base(type(a)) is torch.nn.Module
    return is_open and type(a) is type(b) and list(a._modules) == list(b._modules)


def _is_plain(value: object) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, PLAIN)
    )
