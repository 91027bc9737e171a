"""Which of the source's parameters each of a PyTorch optimizer's is. Their order proves nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from bridge._core.errors import BridgeTypeError, BridgeValueError, listing
from bridge._plan.training.pytorch.reading import Held
from bridge._plan.training.trees import Parameters, words_of

_REMEDY = (
    "Give the optimizer itself, with source=, the module that it trains. For a state_dict or a "
    "file, source= takes the parameters' names in the optimizer's order, group after group."
)


def named(held: list[Held], side: Parameters, source: object) -> tuple[dict[str, Held], list[str]]:
    """The parameters by the plan's names, and those with state that the plan lacks."""
    if isinstance(source, Sequence) and all(isinstance(each, str) for each in source):
        if len(source) != len(held):
            raise BridgeValueError(
                f"source= has {len(source)} names, but the optimizer has {len(held)} parameters. "
                "Name them all, frozen ones too, group after group."
            )
        names: list[list[str] | None] = [[name] for name in source]
    elif source is None or hasattr(source, "named_parameters"):
        names = [each.names for each in held]
    else:
        raise BridgeTypeError(f"source= does not take a {type(source).__name__}. {_REMEDY}")
    known = [each for each in names if each is not None]
    found = _by_name(known, side) if len(known) == len(held) else _by_shape(held, side)
    if twice := [name for name, n in Counter(found).items() if name is not None and n > 1]:
        raise BridgeValueError(f"The optimizer has {listing(twice)} more than once. {_REMEDY}")
    result, strays = {}, []
    for each, own, name in zip(held, names, found, strict=True):
        if name is None and each.fields:
            strays.append(own[0] if own else f"parameter {each.number} of shape {each.shape}")
        elif name is not None and each.shape not in (None, side.slots[name].shape):
            raise BridgeValueError(
                f"The optimizer's state for {name} has the shape {each.shape}, but the plan's "
                f"source has {side.slots[name].shape} there. {_REMEDY}"
            )
        elif name is not None:
            result[name] = each
    return result, strays


def _by_name(names: list[list[str]], side: Parameters) -> list[str | None]:
    """A wrapper for compiling or distributing puts the same words before every name."""
    words = [list(map(words_of, aliases)) for aliases in names]
    every = [alias for aliases in words for alias in aliases]
    while True:
        found = [next(filter(None, map(side.at, aliases)), None) for aliases in words]
        if any(found) or {alias[:1] for alias in every} not in ({("module",)}, {("_orig_mod",)}):
            return found
        words = [[alias[1:] for alias in aliases] for aliases in words]
        every = [alias[1:] for alias in every]


def _by_shape(held: list[Held], side: Parameters) -> list[str | None]:
    theirs = Counter(each.shape for each in held)
    found: list[str | None] = []
    for each in held:
        alike = [name for name in side.trained if side.slots[name].shape == each.shape]
        if alike and (len(alike) > 1 or theirs[each.shape] > 1):
            raise BridgeValueError(
                f"PyTorch's optimizer does not name its parameters, and {listing(alike, 4)} cannot "
                f"be told from others of the shape {each.shape}. {_REMEDY}"
            )
        found.append(alike[0] if alike else None)
    return found
