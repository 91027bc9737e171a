"""`load`: a checkpoint as a lazy mapping, or into a model."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridge._checkpoints.checkpoint import Checkpoint, open_checkpoint
from bridge._checkpoints.matching import is_incidental, match
from bridge._checkpoints.placing import placed
from bridge._checkpoints.porting import needed_sources, planned
from bridge._checkpoints.positional import Records
from bridge._checkpoints.stored import Stored
from bridge._checkpoints.streaming import is_anywhere
from bridge._core.arrays import narrowed
from bridge._core.boxes import Box
from bridge._core.buffers import bytes_of
from bridge._core.errors import BridgeValueError, listing, nearest
from bridge._core.files import FilePath
from bridge._core.layout import Entry
from bridge._core.lazy import Lazy, Region, combined
from bridge._core.leaves import NUMBERS, dtype_of, is_abstract, is_key, placement_of, shape_of
from bridge._core.model import Model
from bridge._core.path import parse_leniently
from bridge._core.view import as_model
from bridge._plan.plan import Plan


@dataclasses.dataclass
class Loader:
    """Fits a checkpoint to a model or a plan, and collects what to warn of."""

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
                if not _same_bits(stored[first], stored[other]):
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
        data = item.data.reshaped(shape)
        if is_bits:
            return item.holding(data.view(dtype))
        return cast_to(f"{self.checkpoint.name}: {name}", item.holding(data), dtype)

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
        found = self.find(entries, names, needed_sources(plan))
        sources = {}
        for i, item in found.items():
            slot = plan._sources[names[i]]
            is_typed_key = item.key_impl is not None and slot.dtype.startswith("key<")
            sources[names[i]] = (
                item if is_typed_key else self.fitted(names[i], item, slot.shape, dtype_of(item))
            )
        return Checkpoint(self.checkpoint.name, "ported", list(planned(plan, sources).values()))

    def paired(self, model: Model) -> tuple[Model, dict[str, Stored]]:
        """`model` with any settings that the file has, and the file's arrays by its paths."""
        if self.checkpoint.format == "eqx":
            return self._by_position(model)
        names, arrays = model._layout.names, model._arrays
        found = self.find(model._layout.entries, names)
        return model, {names[i]: self.like(names[i], item, arrays[i]) for i, item in found.items()}

    def _by_position(self, model: Model) -> tuple[Model, dict[str, Stored]]:
        records, items = Records(model), list(self.checkpoint.stored.values())
        if len(items) != len(records.values):
            raise self.refuse(
                f"it has {len(items)} records, but the model has {len(records.values)} leaves. An "
                ".eqx file fits only the model that wrote it, with its state if that was saved too."
            )
        values, found = list(records.values), {}
        for i, (name, item, position, old) in enumerate(
            zip(records.names, items, records.positions, records.values, strict=True)
        ):
            if position is not None or not isinstance(old, NUMBERS):
                fitted = self.like(name, item, old)
                if position is not None:
                    found[model._layout.names[position]] = fitted
            elif item.shape:
                raise self.refuse(
                    f"{name} is an array in the file, but the number {old} in the model."
                )
            elif (value := item.read()) != np.asarray(old).astype(value.dtype):
                values[i] = type(old)(value.item())
        return records.filled(values), found

    def filled(self, model: Model, items: dict[str, Stored]) -> Model:
        """`model` with `items` read into it, from what `paired` returns."""
        arrays = dict(zip(model.paths(), model._arrays, strict=True))
        olds, label = [arrays[name] for name in items], f"Loading {self.checkpoint.name}"
        arrays.update(zip(items, placed(list(items.values()), olds, label), strict=True))
        for (name, array), entry in zip(arrays.items(), model._layout.entries, strict=True):
            if entry.collection == "rngs" and is_abstract(array):  # It has no value to keep.
                arrays[name] = jnp.zeros(array.shape, array.dtype, device=placement_of(array))
        return Model(model._structure, arrays.values())

    def warn(self) -> None:
        for remark in self.remarks:
            warnings.warn(f"{self.checkpoint.name}: {remark}.", stacklevel=3)


def cast_to(name: str, item: Stored, dtype: np.dtype[Any]) -> Stored:
    """`item` in `dtype`. Reading it is an error where that loses more than precision."""
    if item.dtype == dtype:
        return item
    return item.holding(item.data.mapped(lambda value: narrowed(name, value, dtype), dtype))


def _same_bits(a: Stored, b: Stored) -> bool:
    if (a.nbytes, a.dtype.itemsize) != (b.nbytes, b.dtype.itemsize):
        return False
    shape = (math.prod(a.shape),)
    both = [item.data.reshaped(shape) for item in (a, b)]

    def differs(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.broadcast_to(not np.array_equal(bytes_of(x), bytes_of(y)), x.shape)

    def region(box: Box) -> Region:
        return combined([array.region(box) for array in both], differs)

    return not is_anywhere(Lazy(shape, np.dtype(bool), region))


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
        plan: A `Plan`, or its file, to port the arrays as they are read, part by part.
        missing: `"keep"` keeps the model's own value for an array that the file lacks.
        unexpected: `"ignore"` skips arrays that the model has no place for. Optimizer state and
            random streams are skipped anyway, with a warning that lists them.
        cast: Convert arrays to the model's dtype.
    """
    if missing not in ("error", "keep") or unexpected not in ("error", "ignore"):
        raise BridgeValueError(
            'missing is "error" or "keep", and unexpected is "error" or "ignore".'
        )
    loader = Loader(open_checkpoint(path), missing, unexpected, cast)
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
        result = restore(loader.filled(*loader.paired(model)))
    loader.warn()
    return result
