"""Axis numbers and einops patterns, once the channels have gone from axis 1 to the end."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_GROUP = re.compile(r"\([^()]*\)|[^\s()]+")


def literal(node: object) -> Any:
    """The value of a node, or None if it is not a literal."""
    try:
        return ast.literal_eval(node) if isinstance(node, ast.expr) else None
    except (ValueError, TypeError):
        return None


def as_axes(value: object) -> list[int] | None:
    items = list(value) if isinstance(value, tuple | list) else [value]
    numbers = [each for each in items if type(each) is int]
    return numbers if numbers and len(numbers) == len(items) else None


def moved(items: Sequence[_Item]) -> list[_Item]:
    return [items[0], *items[2:], items[1]]


def renumbered(axis: int, rank: int) -> int:
    axis %= rank
    return -1 if axis == 1 else max(axis - 1, 0)


def permutation(order: Sequence[int], is_from_last: bool, is_to_last: bool) -> list[int]:
    rank = len(order)
    stored = moved(range(rank)) if is_from_last else list(range(rank))
    return [stored.index(axis % rank) for axis in (moved(order) if is_to_last else order)]


def sides(pattern: object) -> list[list[str]] | None:
    """The axes on each side of an einops pattern, if the second can be found."""
    if not isinstance(pattern, str) or "..." in pattern or pattern.count("->") != 1:
        return None
    return [_GROUP.findall(side) for side in pattern.split("->")]


def pattern_for(pattern: str, is_from_last: bool, is_to_last: bool) -> str:
    pairs = zip(sides(pattern) or (), (is_from_last, is_to_last), strict=True)
    return " -> ".join(" ".join(moved(s) if last and len(s) > 2 else s) for s, last in pairs)


def index_items(index: ast.expr, rank: int) -> list[ast.expr | None] | None:
    """A slice for each axis, with None for a whole one; or None if the index has anything else."""
    found: list[ast.expr | None] = []
    items = index.elts if isinstance(index, ast.Tuple) else [index]
    for item in items:
        if isinstance(item, ast.Slice):
            found.append(item)
        elif literal(item) is ...:
            found += [None] * (rank - len(items) + 1)
        else:
            return None
    return found + [None] * (rank - len(found))
