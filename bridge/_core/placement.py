"""Placing a model on a device or over a mesh, one way for every framework."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bridge._core.errors import BridgeTypeError, BridgeValueError, listing
from bridge._core.layout import Entry
from bridge._core.leaves import dtype_of, is_abstract, is_traced, place, shape_of
from bridge._core.model import Model
from bridge._core.protocol import MeshAxes
from bridge._core.registry import active_backends
from bridge._core.select import Selector, matching
from bridge._core.types import Leaf, Shape
from bridge._core.view import as_model

M = TypeVar("M")
Spec = PartitionSpec | Sequence[MeshAxes] | None
# The keys are selectors. `Mapping[Selector, ...]` would turn down a `dict[str, ...]`.
Rules = Mapping[Any, Spec] | Sequence[tuple[Selector, Spec]] | None


def _axes(part: MeshAxes) -> tuple[object, ...]:
    if part is None:
        return ()
    return tuple(part) if isinstance(part, tuple | list) else (part,)


def _own_spec(entry: Entry, active_rules: Sequence[tuple[str, MeshAxes]]) -> PartitionSpec:
    """The spec in an array's metadata, with logical names mapped as Flax maps them."""
    stored = entry.metadata.get("sharding_names")
    names = list(getattr(stored, "spec", stored) or ())
    rules = [*(entry.metadata.get("sharding_rules") or ()), *active_rules]
    mapped: dict[int, MeshAxes] = {}
    for logical, on_mesh in rules:  # Earlier rules have priority, and a mesh axis serves once.
        used = {axis for part in mapped.values() for axis in _axes(part)}
        if (
            logical in names
            and names.index(logical) not in mapped
            and used.isdisjoint(_axes(on_mesh))
        ):
            mapped[names.index(logical)] = on_mesh
    all_logical = bool(rules) and "rules" in entry.metadata
    ruled = [logical for logical, _ in rules]
    return PartitionSpec(
        *(mapped.get(i, None if all_logical or n in ruled else n) for i, n in enumerate(names))
    )


def _checked(
    name: str, shape: Shape, spec: PartitionSpec, mesh: Mesh | jax.sharding.AbstractMesh
) -> NamedSharding:
    if len(spec) > len(shape):
        raise BridgeValueError(
            f"{name!r} has shape {shape}, but its spec {spec} has {len(spec)} axes. Give it a "
            "rule of its own, ahead of the one that matches it now."
        )
    used = [axis for part in spec for axis in _axes(part)]
    for axis in used:
        if axis not in mesh.shape or used.count(axis) > 1:
            raise BridgeValueError(
                f"The spec {spec} of {name!r} names the axis {axis!r}, but may name each of the "
                f"mesh's axes ({listing(mesh.shape)}) once. Change the spec, or add a rule for it."
            )
    for dimension, (size, part) in enumerate(zip(shape, spec, strict=False)):
        if size % (ways := math.prod(mesh.shape[axis] for axis in _axes(part))):
            raise BridgeValueError(
                f"Dimension {dimension} of {name!r}, shape {shape}, does not divide over the "
                f"{ways} devices of {part!r}. Shard another dimension, or replicate it."
            )
    return NamedSharding(mesh, spec)


def _plan(model: Model, mesh: Mesh, rules: Rules) -> list[NamedSharding]:
    if not isinstance(mesh, Mesh | jax.sharding.AbstractMesh):
        raise BridgeTypeError(f"Expected a mesh, as jax.make_mesh gives, not {mesh!r}.")
    layout, arrays = model._layout, model._arrays
    specs: dict[int, PartitionSpec] = {}
    for selector, spec in rules.items() if isinstance(rules, Mapping) else rules or ():
        if not isinstance(spec, PartitionSpec | tuple | list | None):
            raise BridgeTypeError(f"The rule for {selector!r} needs a PartitionSpec, not {spec!r}.")
        for i in matching(selector, layout, arrays, range(len(arrays))):
            specs.setdefault(
                i, spec if isinstance(spec, PartitionSpec) else PartitionSpec(*spec or ())
            )
    active = [rule for backend in active_backends() for rule in backend._axis_rules()]
    return [
        _checked(name, shape_of(array), specs[i] if i in specs else _own_spec(entry, active), mesh)
        for i, (name, entry, array) in enumerate(
            zip(layout.names, layout.entries, arrays, strict=True)
        )
    ]


def moved(value: Leaf, sharding: jax.sharding.Sharding | None) -> Leaf:
    if is_abstract(value):
        return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)
    if is_traced(value) and isinstance(sharding, NamedSharding):
        if jax.sharding.AxisType.Explicit not in sharding.mesh.axis_types:
            return jax.lax.with_sharding_constraint(value, sharding)
        return jax.device_put(value, sharding)
    return place(
        value if isinstance(value, jax.Array) else np.array(value, dtype_of(value)), sharding
    )


def shardings(model: M, mesh: Mesh, rules: Rules = None) -> M:
    """`model` with each array replaced by the `NamedSharding` that `shard` would give it.

    It has the model's tree structure, so `jax.jit` takes it as `in_shardings` or `out_shardings`.

    Raises:
        ValueError: As for `shard`.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",))
        >>> rules = {"kernel": jax.sharding.PartitionSpec("model")}
        >>> tuple(bridge.shardings(bridge.view(layer), mesh, rules)["kernel"].value.spec)
        ('model',)
    """
    viewed, restore = as_model(model)
    return restore(Model(viewed._structure, _plan(viewed, mesh, rules)))


def shard(model: M, mesh: Mesh, rules: Rules = None) -> M:
    """A copy of `model` placed over `mesh`. Everything is checked before anything moves.

    Args:
        model: A `Model`, or any object that `view` takes alone. Abstract arrays stay abstract.
        mesh: The mesh.
        rules: Partition specs by selector; the first match wins. Without a rule, an array
            follows its own sharding names and Flax's logical axis rules, else it is replicated.

    Returns:
        An object of the same kind as `model`.

    Raises:
        ValueError: The mesh lacks an axis, or a dimension does not divide.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",))
        >>> rules = {"kernel": jax.sharding.PartitionSpec("model")}
        >>> tuple(bridge.shard(layer, mesh, rules).kernel.sharding.spec)
        ('model',)
    """
    viewed, restore = as_model(model)
    arrays = map(moved, viewed._arrays, _plan(viewed, mesh, rules))
    return restore(Model(viewed._structure, arrays))


def device_put(model: M, device: jax.Device | str | jax.sharding.Sharding) -> M:
    """A copy of `model` with every array on `device`: a device, a platform name or a sharding.

    Returns:
        An object of the same kind as `model`.

    Raises:
        ValueError: There is no such platform, or an array does not fit the sharding.
        TypeError: `device` is none of the three.

    Examples:
        >>> bridge.device_put({"w": jnp.ones(2)}, "cpu")["w"].device.platform
        'cpu'
    """
    if isinstance(device, str):
        try:
            device = jax.local_devices(backend=device)[0]
        except RuntimeError as error:
            raise BridgeValueError(f"There is no {device!r} device: {error}") from error
    if isinstance(device, jax.Device):
        device = jax.sharding.SingleDeviceSharding(device)
    if not isinstance(device, jax.sharding.Sharding):
        raise BridgeTypeError(f"Expected a device, a platform name or a sharding, not {device!r}.")
    viewed, restore = as_model(model)
    if isinstance(device, NamedSharding):
        for name, array in zip(viewed.paths(), viewed._arrays, strict=True):
            _checked(name, shape_of(array), device.spec, device.mesh)
    return restore(Model(viewed._structure, (moved(array, device) for array in viewed._arrays)))
