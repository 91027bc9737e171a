"""NNX's filters as selectors. They expect a tuple of keys and a Variable."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from bridge._backends.nnx.parts import Inside, is_variable_class, new_variable
from bridge._core.errors import BridgeWarning
from bridge._core.layout import Entry
from bridge._core.types import Leaf


def _asks_about_variables(selector: object) -> bool:
    if isinstance(selector, nnx.Not):
        return _asks_about_variables(selector.predicate)
    if isinstance(selector, nnx.Any | nnx.All):
        return any(map(_asks_about_variables, selector.predicates))
    if isinstance(selector, nnx.OfType):
        selector = selector.type
    return is_variable_class(selector) or isinstance(selector, nnx.WithTag)


def as_predicate(selector: Any, entries: Sequence[Entry]) -> Callable[[Entry, Leaf], object] | None:
    """The test of an entry and its array, if `selector` is a filter object."""
    has_variables = (is_variable_class(entry.kind) for entry in entries)
    if entries and _asks_about_variables(selector) and not any(has_variables):
        warnings.warn(
            f"{selector!r} tells NNX Variables apart, but these arrays are in none, so it treats "
            "them all alike. Select from the NNX model itself, or by collection or path.",
            BridgeWarning,
            stacklevel=6,
        )
    if not any(base.__module__ == nnx.filterlib.__name__ for base in type(selector).__mro__):
        return None

    def predicate(entry: Entry, array: Leaf) -> object:
        if not is_variable_class(entry.kind):
            return selector(entry.path, array)
        metadata = entry.metadata
        path = entry.path[: -metadata.depth] if isinstance(metadata, Inside) else entry.path
        return selector(path, new_variable(entry.kind, array, metadata))

    return predicate
