"""`load`: a checkpoint as a lazy mapping, or into a model."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridge._checkpoints.checkpoint import Checkpoint, open_checkpoint
from bridge._checkpoints.matching import is_incidental, match
from bridge._checkpoints.positional import Records
from bridge._checkpoints.stored import Index, Stored
from bridge._core.arrays import narrowed
from bridge._core.errors import BridgeValueError, listing, nearest
from bridge._core.files import FilePath
from bridge._core.layout import Entry
from bridge._core.leaves import NUMBERS, dtype_of, is_abstract, is_key, placement_of, shape_of
from bridge._core.model import Model
from bridge._core.path import parse, parse_leniently
from bridge._core.progress import Progress
from bridge._core.view import as_model
from bridge._plan import steps as recipes
from bridge._plan.plan import Plan


@dataclasses.dataclass
class _Loader:
    checkpoint: Checkpoint
    missing: str = "error"
    unexpected: str = "error"
    cast: bool = False
    remarks: list[str] = dataclasses.field(default_factory=list)

    def refuse(self, message: str) -> BridgeValueError:
        return BridgeValueError(f"Cannot load {self.checkpoint.name}: {message}")

    def find(
        self, entries: Sequence[Entry], names: Sequence[str], needed: Any = None
    ) -> dict[int, Stored]:
        """The file's array for each entry, after checking that none is missing or left over."""
        stored = self.checkpoint.stored
        found, has_wrapper = match(self.checkpoint, entries)
        taken = {name for each in found.values() for name in each}
        spare = [name for name in stored if name not in taken]
        absent = [
            i
            for i in range(len(entries))
            if i not in found and (needed is None or names[i] in needed)
        ]
        lacking = [names[i] for i in absent if entries[i].collection != "rngs"]
        if lacking and self.missing == "error":
            raise self.refuse(
                f"it lacks {listing(lacking)}. {nearest(lacking[0], spare or stored)} If the "
                'names or layouts differ, pass plan= from bridge.port; missing="keep" keeps the '
                "model's own."
            )
        extra = [name for name in spare if not is_incidental(stored[name], has_wrapper)]
        if extra and self.unexpected == "error":
            raise self.refuse(
                f'the model has no place for {listing(extra)}. Pass unexpected="ignore" to skip '
                "them."
            )
        if stored and entries and not found:
            self.remarks.append("none of its arrays has a place in the model")
        if skipped := [name for name in spare if is_incidental(stored[name], has_wrapper)]:
            self.remarks.append(f"skipped what is not part of the model: {listing(skipped)}")
        if streams := [names[i] for i in absent if entries[i].collection == "rngs"]:
            self.remarks.append(
                f"it has no value for these random streams, which are untouched: {listing(streams)}"
            )
        for i, (first, *others) in found.items():
            for other in others:
                if stored[first].read(None).tobytes() != stored[other].read(None).tobytes():
                    raise self.refuse(
                        f"{first} and {other} differ, but both are the model's one array "
                        f"{names[i]}."
                    )
        return {i: stored[each[0]] for i, each in found.items()}

    def fitted(self, name: str, item: Stored, shape: tuple[int, ...], dtype: Any) -> Stored:
        """`item` as an array of the model's shape and dtype. Nothing is read yet."""
        found = f"{item.dtype}{list(item.shape)}"
        if item.shape != shape:
            if [n for n in item.shape if n != 1] != [n for n in shape if n != 1]:
                raise self.refuse(
                    f"{name} is {found} in the file, but {dtype}{list(shape)} in the model. For "
                    "another layout, pass plan= from bridge.port."
                )
            self.remarks.append(f"{name} is {found} in the file, and was reshaped to {list(shape)}")
        is_bits = item.dtype == np.dtype(f"V{dtype.itemsize}") and dtype.type.__module__ != "numpy"
        is_number = jnp.issubdtype(item.dtype, jnp.number) or item.dtype == bool
        if not is_bits and (not is_number or (dtype_of(item) != dtype and not self.cast)):
            raise self.refuse(
                f"{name} is {item.dtype} in the file, but {dtype} in the model. Pass cast=True to "
                "convert it."
            )

        def read(index: Index) -> np.ndarray:
            value = (
                item.read(index)
                if item.shape == shape
                else item.read(None).reshape(shape)[index or ...]
            )
            return (
                value.view(dtype)
                if is_bits
                else narrowed(f"{self.checkpoint.name}: {name}", value, dtype)
            )

        return dataclasses.replace(item, shape=shape, dtype=dtype, read=read)

    def like(self, name: str, item: Stored, old: Any) -> Stored:
        if not is_key(old):
            return self.fitted(name, item, shape_of(old), dtype_of(old))
        impl = str(jax.random.key_impl(jnp.zeros((), old.dtype)))
        if item.key_impl not in (None, impl) or item.dtype != np.uint32:
            raise self.refuse(
                f"{name} is {item.key_impl or item.dtype} in the file, but a {impl} key in the "
                "model."
            )
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(old.shape, old.dtype))
        return dataclasses.replace(self.fitted(name, item, data.shape, data.dtype), key_impl=impl)

    def through(self, plan: Plan) -> Checkpoint:
        """The checkpoint as the plan's target has it."""
        names = list(plan._sources)
        entries = [
            Entry(parse_leniently(name)[0], slot.collection) for name, slot in plan._sources.items()
        ]
        every = [*plan._steps.values(), *(steps for steps, _ in plan._requirements)]
        found = self.find(
            entries, names, {name for steps in every for name in recipes.sources_of(steps)}
        )
        sources = {
            names[i]: item
            if item.key_impl
            else self.fitted(names[i], item, plan._sources[names[i]].shape, dtype_of(item))
            for i, item in found.items()
        }

        def make(name: str, index: Index) -> np.ndarray:
            return np.asarray(plan._make(name, lambda source: sources[source].read(None)))[
                index or ...
            ]

        items = []
        for name in plan._producible(sources, lambda source: sources[source].read(None)):
            slot, keys = plan._targets[name], parse(name)[0]
            dtype = plan._dtype(name, {source: item.dtype for source, item in sources.items()})
            items.append(
                Stored(
                    keys,
                    slot.shape,
                    dtype,
                    functools.partial(make, name),
                    slot.collection,
                    spelling=keys,
                )
            )
        return Checkpoint(self.checkpoint.name, "ported", items)

    def into(self, model: Model) -> Model:
        names, arrays = model._layout.names, list(model._arrays)
        found = self.find(model._layout.entries, names)
        fitted = {i: self.like(names[i], item, arrays[i]) for i, item in found.items()}
        with Progress(f"Loading {self.checkpoint.name}") as progress:
            # The largest go first, while there is most room for whatever reading them takes.
            for done, i in enumerate(sorted(fitted, key=lambda i: -fitted[i].nbytes)):
                arrays[i] = _placed(fitted[i], arrays[i])
                progress(done, len(fitted))
        for i, entry in enumerate(model._layout.entries):
            if entry.collection == "rngs" and is_abstract(arrays[i]):  # It has no value to keep.
                arrays[i] = jnp.zeros(
                    arrays[i].shape, arrays[i].dtype, device=placement_of(arrays[i])
                )
        return Model(model._structure, arrays)

    def by_position(self, model: Model) -> Model:
        records, items = Records(model), list(self.checkpoint.stored.values())
        if len(items) != len(records.values):
            raise self.refuse(
                f"it has {len(items)} records, but the model has {len(records.values)} leaves. An "
                ".eqx file fits only the model that wrote it, with its state if that was saved too."
            )
        values: list[Any] = []
        for name, item, position, old in zip(
            records.names, items, records.positions, records.values, strict=True
        ):
            if position is not None or not isinstance(old, NUMBERS):
                values.append(_placed(self.like(name, item, old), old))
            elif item.shape:
                raise self.refuse(
                    f"{name} is an array in the file, but the number {old} in the model."
                )
            else:
                value = item.read(None)
                values.append(
                    old if value == np.asarray(old).astype(value.dtype) else type(old)(value.item())
                )
        return records.filled(values)


def _placed(item: Stored, old: Any) -> jax.Array:
    """`item` where `old` is. Each device's slice is read on its own."""
    sharding = placement_of(old)
    if sharding is None:
        array = jax.device_put(item.read(None))
    else:
        pieces: dict[Any, np.ndarray] = {}
        shards = []
        for device, index in sharding.addressable_devices_indices_map(item.shape).items():
            identity = tuple((part.start, part.stop) for part in index or ())
            if identity not in pieces:
                pieces[identity] = np.require(item.read(index or None), requirements="C")
            single = jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
            shards.append(jax.device_put(pieces[identity], single))
        array = jax.make_array_from_single_device_arrays(
            item.shape, sharding, shards, dtype=item.dtype
        )
    array.block_until_ready()
    return jax.random.wrap_key_data(array, impl=item.key_impl) if is_key(old) else array


def load(
    path: FilePath,
    *,
    into: Any = None,
    plan: Plan | FilePath | None = None,
    missing: str = "error",
    unexpected: str = "error",
    cast: bool = False,
) -> Any:
    """Read a checkpoint of any format, recognised by its content. No code in it is ever run.

    Args:
        path: A safetensors file, index or folder, a Flax msgpack, an Orbax directory, an npz, a
            pickle or an `.eqx` file.
        into: A `Model`, or what `view` takes alone; it may be abstract. The result is a filled
            copy of that kind, placed as it is. Without it, the result is a lazy mapping from
            paths to NumPy arrays.
        plan: A `Plan`, or its file, to port the arrays as they are read.
        missing: `"keep"` keeps the model's own value for an array that the file lacks.
        unexpected: `"ignore"` skips arrays that the model has no place for. Optimizer state and
            random streams are skipped anyway, with a warning that lists them.
        cast: Convert arrays to the model's dtype.
    """
    if missing not in ("error", "keep") or unexpected not in ("error", "ignore"):
        raise BridgeValueError(
            'missing is "error" or "keep", and unexpected is "error" or "ignore".'
        )
    loader = _Loader(open_checkpoint(path), missing, unexpected, cast)
    if plan is not None:
        if loader.checkpoint.format == "eqx":
            raise loader.refuse(
                "an .eqx file has no names for a plan to use. Load it into its own model, then "
                "use plan.apply."
            )
        loader.checkpoint = loader.through(plan if isinstance(plan, Plan) else Plan.load(plan))
    result: Any = loader.checkpoint
    if into is not None:
        model, restore = as_model(into)
        result = restore(
            (loader.by_position if loader.checkpoint.format == "eqx" else loader.into)(model)
        )
    for remark in loader.remarks:
        warnings.warn(f"{loader.checkpoint.name}: {remark}.", stacklevel=2)
    return result
