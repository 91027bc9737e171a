"""What is known of an expression's values. Anything else stands for itself."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Iterator

import torch


@dataclasses.dataclass(frozen=True)
class Array:
    """A tensor. A field is None if no run showed it.

    Attributes:
        weight: The identity of the parameter that it is, or 0 for one that was never made.
    """

    rank: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    weight: int | None = None


@dataclasses.dataclass(frozen=True)
class Layer:
    """A module.

    Attributes:
        site: The call that made it.
        instance: None if no run made it.
    """

    cls: type
    site: ast.Call | None = None
    instance: torch.nn.Module | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Many:
    """A list, tuple or dict, with its values."""

    kind: type
    items: tuple[object, ...]
    keys: tuple[object, ...] = ()


def arrays_in(values: Iterable[object]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, Array):
            yield value
        elif isinstance(value, Many):
            yield from arrays_in(value.items)


def rank_of(values: Iterable[object]) -> int | None:
    """The rank that all the tensors have."""
    ranks = {each.rank for each in arrays_in(values)}
    return ranks.pop() if len(ranks) == 1 else None


def layers_in(values: Iterable[object]) -> list[Layer]:
    return [value for value in values if isinstance(value, Layer)]


def has(values: Iterable[object], kind: type | tuple[type, ...]) -> bool:
    return any(isinstance(value, kind) for value in values)
