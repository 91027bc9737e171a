"""NNX's filters as selectors. They expect a tuple of keys and a Variable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flax import nnx

from bridge._backends.nnx.parts import Inside, new_variable
from bridge._core.layout import Entry


def as_predicate(selector: Any) -> Callable[[Entry, Any], Any] | None:
    if not any(base.__module__ == nnx.filterlib.__name__ for base in type(selector).__mro__):
        return None

    def predicate(entry: Entry, array: Any) -> Any:
        kind, metadata = entry.kind, entry.metadata
        if kind is None or not issubclass(kind, nnx.Variable):
            return selector(entry.path, array)
        path = entry.path[: -metadata.depth] if isinstance(metadata, Inside) else entry.path
        return selector(path, new_variable(kind, array, metadata))

    return predicate
