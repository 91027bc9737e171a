"""The target's real arrays, made by a plan and placed as the target's are."""

from __future__ import annotations

import jax

from bridge._core.foreign import any_borrowed
from bridge._core.inside import arrays_of, layout_of
from bridge._core.leaves import (
    dtype_of,
    is_abstract,
    is_key,
    place,
    placement_of,
    shape_of,
    to_host,
)
from bridge._core.model import Model
from bridge._core.types import Leaf
from bridge._graph.function import concrete
from bridge._plan.plan import Plan, entries_of, one_by_one


def _is_in_host_memory(array: Leaf) -> bool:
    devices = array.devices() if isinstance(array, jax.Array) else ()
    return len(devices) < 2 and all(device.platform == "cpu" for device in devices)


def planned_arrays(plan: Plan, source: Model, target: Model) -> list[Leaf]:
    """Each is placed as it is made. Those that the plan lacks stay the target's own."""
    arrays, result = list(map(concrete, arrays_of(source))), list(arrays_of(target))
    must_copy = any_borrowed(arrays)
    if all(is_key(a) or _is_in_host_memory(a) for a in arrays):  # NumPy has nothing to compile.
        arrays = [a if is_key(a) else to_host(a) for a in arrays]
    for name, value in one_by_one(plan, dict(zip(source.paths(), arrays, strict=True))):
        old = result[i := layout_of(target).index[name]]
        sharding, pinned = placement_of(old), placement_of(value)
        if not is_key(value):
            is_elsewhere = pinned and (not sharding or pinned.device_set != sharding.device_set)
            value = (to_host(value) if is_elsewhere else value).astype(dtype_of(old), copy=False)
        result[i] = place(value.copy() if must_copy else value, sharding)
    return [place(concrete(a), placement_of(a)) if is_abstract(a) else a for a in result]


def planned_shapes(plan: Plan, source: Model, target: Model) -> list[Leaf]:
    """From an abstract source: what the plan makes has only a shape, a type and a placement."""
    return [
        jax.ShapeDtypeStruct(shape_of(array), dtype_of(array), sharding=placement_of(array))
        if path in entries_of(plan).steps and not is_abstract(array)
        else array
        for path, array in zip(target.paths(), arrays_of(target), strict=True)
    ]
