"""What a plan holds."""

from __future__ import annotations

from typing import NamedTuple

from bridge._core.inside import arrays_of, layout_of
from bridge._core.leaves import dtype_of, shape_of
from bridge._core.model import Model
from bridge._core.types import Shape
from bridge._plan.steps import Steps


class Slot(NamedTuple):
    """One array of the source or the target."""

    shape: Shape
    dtype: str
    collection: str


class Requirement(NamedTuple):
    """Source weights that the target has no place for. They must all equal `value`."""

    steps: Steps
    value: float


class Entries(NamedTuple):
    """The arrays of both models by path, and a recipe for each of the target's."""

    sources: dict[str, Slot]
    targets: dict[str, Slot]
    steps: dict[str, Steps]
    requirements: list[Requirement]


def slots(model: Model) -> dict[str, Slot]:
    arrays = zip(model.paths(), layout_of(model).entries, arrays_of(model), strict=True)
    return {
        path: Slot(shape_of(array), str(dtype_of(array)), entry.collection)
        for path, entry, array in arrays
    }
