"""What the other packages may know of a `Model` and its backends, beyond what users see.

These are functions, since any member of `Model` without an underscore is public for good.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bridge._core.layout import Layout
from bridge._core.model import Model
from bridge._core.registry import active_backends
from bridge._core.structure import Structure
from bridge._core.types import Leaf


def arrays_of(model: Model) -> tuple[Leaf, ...]:
    """In the order of its paths. JAX may have put other leaves in their place."""
    return model._arrays


def structure_of(model: Model) -> Structure:
    return model._structure


def layout_of(model: Model) -> Layout:
    return model._layout


def switched(model: Model, mode: str) -> Model:
    """`model.train()` or `model.eval()`, by name."""
    return model._in_mode(mode)


def step_counts(model: Model) -> set[str]:
    """Every backend is asked, since a model may hold another framework's."""
    return {path for backend in active_backends() for path in backend._step_counts(model)}


def has_unbiased_variance(model: Model) -> bool:
    return any(backend._unbiased_variances(model) for backend in active_backends())


def optimizer_state(optimizer: object, module: object) -> Mapping[str, Any] | None:
    """The state of another framework's own optimizer, or `None` if `optimizer` is none."""
    states = (backend._optimizer_state(optimizer, module) for backend in active_backends())
    return next((state for state in states if state is not None), None)
