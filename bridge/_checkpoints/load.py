"""`load`: a checkpoint as a lazy mapping, or into a model."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from bridge._checkpoints.checkpoint import Checkpoint, open_checkpoint
from bridge._checkpoints.matching import Match, is_incidental, squeezed
from bridge._checkpoints.numbers import COLLECTION as NUMBER_COLLECTION
from bridge._checkpoints.numbers import Numbers, number_like
from bridge._checkpoints.placing import placed
from bridge._checkpoints.porting import needed_sources, planned
from bridge._checkpoints.positional import Records
from bridge._checkpoints.roots import split_at, words_of_root
from bridge._checkpoints.stored import Stored
from bridge._checkpoints.streaming import is_anywhere
from bridge._core.arrays import narrowed
from bridge._core.boxes import Box
from bridge._core.buffers import bytes_of
from bridge._core.errors import BridgeValueError, BridgeWarning, listing, nearest, printable
from bridge._core.files import FilePath
from bridge._core.inside import arrays_of, layout_of, structure_of
from bridge._core.layout import Entry
from bridge._core.lazy import Lazy, Region, combined
from bridge._core.leaves import NUMBERS, dtype_of, is_abstract, is_key, placement_of, shape_of
from bridge._core.model import Model
from bridge._core.path import parse_leniently, write
from bridge._core.types import Leaf, NativeModel, Number, Shape
from bridge._core.view import as_model
from bridge._plan.plan import Plan, entries_of

M = TypeVar("M")

# What a file may lack, with a warning.
_OPTIONAL = {"rngs": "random streams", NUMBER_COLLECTION: "numbers"}


@dataclasses.dataclass
class Loader:
    """Fits a checkpoint to a model or a plan, and collects what to warn of."""

    checkpoint: Checkpoint
    missing: str = "error"
    unexpected: str = "error"
    cast: bool = False
    root: str | int | None = None
    remarks: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if self.missing not in ("error", "keep") or self.unexpected not in ("error", "ignore"):
            raise BridgeValueError(
                'missing is "error" or "keep", and unexpected is "error" or "ignore".'
            )
        self._rest: Checkpoint | None = None
        if self.root is not None and self.root != "":
            self.checkpoint, self._rest = split_at(self.checkpoint, self.root)

    def refuse(self, message: str) -> BridgeValueError:
        return BridgeValueError(f"Cannot load {self.checkpoint.name}: {message}")

    def find(
        self,
        entries: Sequence[Entry],
        names: Sequence[str],
        shapes: Sequence[Shape],
        needed: Container[str] | None = None,
    ) -> dict[int, Stored]:
        """The file's array for each entry, after checking that none is missing or left over."""
        stored, match = self.checkpoint.stored, Match(self.checkpoint, entries, shapes)
        found, has_wrapper = match.found, any(match.roots.values())
        borrowed = self._from_the_rest(entries, shapes, match)
        taken = {name for each in found.values() for name in each}
        spare = [name for name in stored if name not in taken]
        absent: dict[str, list[str]] = defaultdict(list)
        for i, (name, entry) in enumerate(zip(names, entries, strict=True)):
            if i not in found and i not in borrowed and (needed is None or name in needed):
                absent[_OPTIONAL.get(entry.collection, "")].append(name)
        if (lacking := absent.pop("", None)) and self.missing == "error":
            raise self.refuse(
                f"it lacks {listing(lacking)}. {nearest(lacking[0], spare or stored)} If the "
                'names or layouts differ, pass plan= from bridge.port; missing="keep" keeps the '
                "model's own."
            )
        skipped = match.of_other_models(spare)
        skipped |= {name for name in spare if is_incidental(stored[name], has_wrapper)}
        if (extra := [name for name in spare if name not in skipped]) and (
            self.unexpected == "error"
        ):
            other = f', or root="{listing(match.other_copies[:1])}" to read that copy'
            raise self.refuse(
                f'the model has no place for {listing(extra)}. Pass unexpected="ignore" to skip '
                f"them{other if match.other_copies else ''}."
            )
        self.remarks += match.remarks
        if stored and entries and not found:
            self.remarks.append("none of its arrays has a place in the model")
        if skipped:
            listed = listing(name for name in spare if name in skipped)
            self.remarks.append(f"skipped what is not part of the model: {listed}")
        for what, each in absent.items():
            self.remarks.append(
                f"it has no value for these {what}, which are untouched: {listing(each)}"
            )
        for i, (first, *others) in found.items():
            for other in others:
                if not _same_bits(stored[first], stored[other]):
                    raise self.refuse(
                        f"{first} and {other} differ, but both are the model's one array "
                        f"{names[i]}."
                    )
        return {i: stored[each[0]] for i, each in found.items()} | borrowed

    def _from_the_rest(
        self, entries: Sequence[Entry], shapes: Sequence[Shape], inside: Match
    ) -> dict[int, Stored]:
        """Collections that the root lacks: EMA weights are stored without their statistics."""
        had = {entries[i].collection for i in inside.found} | {"params", NUMBER_COLLECTION}
        lacking = {entry.collection for entry in entries} - had
        if self._rest is None or self.root is None or not lacking:
            return {}
        root = words_of_root(self.root)
        found = Match(self._rest, entries, shapes, beside=root).found
        names = {i: each[0] for i, each in found.items() if entries[i].collection in lacking}
        if names and root[-1:] != ("params",):  # What lies beside `params` is its own.
            self.remarks.append(
                f"{printable(self.root)} has only a part of the model, so these came from beside "
                f"it: {listing(names.values(), 6)}"
            )
        return {i: self._rest.stored[name] for i, name in names.items()}

    def fitted(self, name: str, item: Stored, shape: Shape, dtype: np.dtype) -> Stored:
        """`item` as an array of the model's shape and dtype. Nothing is read yet."""
        found = f"{item.dtype}{list(item.shape)}"
        if item.shape != shape:
            if squeezed(item.shape) != squeezed(shape):
                raise self.refuse(
                    f"{name} is {found} in the file, but {dtype}{list(shape)} in the model. For "
                    "another layout, pass plan= from bridge.port."
                )
            self.remarks.append(f"{name} is {found} in the file, and was reshaped to {list(shape)}")
        # A format that lacks a dtype of ml_dtypes, as npy does, keeps it as raw bytes.
        is_bits = item.dtype == np.dtype(f"V{dtype.itemsize}") and dtype.type.__module__ != "numpy"
        is_number = jnp.issubdtype(item.dtype, jnp.number) or item.dtype == bool
        is_other = dtype_of(item) != jax.dtypes.canonicalize_dtype(dtype)
        if not is_bits and (not is_number or (is_other and not self.cast)):
            raise self.refuse(
                f"{name} is {item.dtype} in the file, but {dtype} in the model. Pass cast=True to "
                "convert it."
            )
        data = item.data.reshaped(shape)
        if is_bits:
            return item.holding(data.view(dtype))
        return cast_to(f"{self.checkpoint.name}: {name}", item.holding(data), dtype)

    def like(self, name: str, item: Stored, old: Leaf) -> Stored:
        if not is_key(old):
            dtype = old.dtype.newbyteorder("=") if _is_wide(old) else dtype_of(old)
            return self.fitted(name, item, shape_of(old), dtype)
        impl = str(jax.random.key_impl(jnp.zeros((), old.dtype)))
        if item.key_impl not in (None, impl) or item.dtype != np.uint32:
            raise self.refuse(
                f"{name} is {item.key_impl or item.dtype} in the file, but a {impl} key in the "
                "model."
            )
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(old.shape, old.dtype))
        return dataclasses.replace(self.fitted(name, item, data.shape, data.dtype), key_impl=impl)

    def number(self, name: str, item: Stored, old: Number) -> Number:
        if squeezed(item.shape) or item.dtype.kind in "US":
            raise self.refuse(f"{name} is an array in the file, but the number {old} in the model.")
        return number_like(old, item.read())

    def go_through(self, plan: Plan) -> None:
        """From here on, the checkpoint is as the plan's target has it."""
        if self.checkpoint.format == "eqx":
            raise self.refuse(
                "an .eqx file has no names for a plan to use. Load it into its own model, then "
                "use plan.apply."
            )
        names = list(entries_of(plan).sources)
        entries = [
            Entry(parse_leniently(name)[0], slot.collection)
            for name, slot in entries_of(plan).sources.items()
        ]
        shapes = [slot.shape for slot in entries_of(plan).sources.values()]
        found = self.find(entries, names, shapes, needed_sources(plan))
        sources = {}
        for i, item in found.items():
            slot = entries_of(plan).sources[names[i]]
            is_typed_key = item.key_impl is not None and slot.dtype.startswith("key<")
            sources[names[i]] = (
                item if is_typed_key else self.fitted(names[i], item, slot.shape, item.dtype)
            )
        items = list(planned(plan, sources).values())
        self.checkpoint, self._rest = Checkpoint(self.checkpoint.name, "ported", items), None

    def paired(self, model: Model) -> tuple[Model, dict[str, Stored]]:
        """`model` with any settings that the file has, and the file's arrays by its paths."""
        if self.checkpoint.format == "eqx":
            return self._by_position(model)
        arrays, numbers = arrays_of(model), Numbers(model)
        entries = [*layout_of(model).entries, *numbers.entries]
        names = [*layout_of(model).names, *map(write, numbers.values)]
        shapes = [shape_of(value) for value in (*arrays, *numbers.values.values())]
        items, values = {}, {}
        for i, item in self.find(entries, names, shapes).items():
            if i < len(arrays):
                items[names[i]] = self.like(names[i], item, arrays[i])
            else:
                keys = entries[i].path
                values[keys] = self.number(names[i], item, numbers.values[keys])
        return numbers.filled(values), items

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
                    found[layout_of(model).names[position]] = fitted
            else:
                values[i] = self.number(name, item, old)
        return records.filled(values), found

    def filled(self, model: Model, items: dict[str, Stored]) -> Model:
        """`model` with `items` read into it, from what `paired` returns."""
        arrays = dict(zip(model.paths(), arrays_of(model), strict=True))
        wide = {name: item.read() for name, item in items.items() if _is_wide(arrays[name])}
        items = {name: item for name, item in items.items() if name not in wide}
        olds, label = [arrays[name] for name in items], f"Loading {self.checkpoint.name}"
        arrays.update(wide)
        arrays.update(zip(items, placed(list(items.values()), olds, label), strict=True))
        for (name, array), entry in zip(arrays.items(), layout_of(model).entries, strict=True):
            if entry.collection == "rngs" and is_abstract(array):  # It has no value to keep.
                arrays[name] = jnp.zeros(array.shape, array.dtype, device=placement_of(array))
        return Model(structure_of(model), arrays.values())

    def warn(self) -> None:
        for remark in self.remarks:
            warnings.warn(f"{self.checkpoint.name}: {remark}.", BridgeWarning, stacklevel=3)


def _is_wide(value: object) -> bool:
    """Whether it is a NumPy array of 64 bits, which JAX would narrow."""
    if not isinstance(value, np.ndarray | np.generic):
        return False
    return value.dtype.itemsize != dtype_of(value).itemsize


def cast_to(name: str, item: Stored, dtype: np.dtype) -> Stored:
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


@overload
def load(
    path: FilePath,
    *,
    into: None = None,
    plan: Plan | FilePath | None = None,
    missing: str = "error",
    unexpected: str = "error",
    cast: bool = False,
    root: str | int | None = None,
) -> Checkpoint: ...
@overload
def load(
    path: FilePath,
    *,
    into: M,
    plan: Plan | FilePath | None = None,
    missing: str = "error",
    unexpected: str = "error",
    cast: bool = False,
    root: str | int | None = None,
) -> M: ...
def load(
    path: FilePath,
    *,
    into: NativeModel = None,
    plan: Plan | FilePath | None = None,
    missing: str = "error",
    unexpected: str = "error",
    cast: bool = False,
    root: str | int | None = None,
) -> Checkpoint | NativeModel:
    """Read a checkpoint of any format, recognised by its content. No code in it is ever run.

    Args:
        path: A safetensors file, index or folder, a Flax msgpack, an Orbax directory, an npz, a
            pickle, an `.eqx` file, or a PyTorch file, index or folder. It may be a URL.
        into: A `Model`, or what `view` takes alone; it may be abstract. The result is a filled
            copy of that kind, placed as it is. Without it, the result is a lazy mapping from
            paths to NumPy arrays.
        plan: A `Plan`, or its file, to port the arrays as they are read, part by part.
        missing: `"keep"` keeps the model's own value for an array that the file lacks.
        unexpected: `"ignore"` skips arrays that the model has no place for. Optimizer state and
            random streams are skipped anyway, with a warning that lists them.
        cast: Convert arrays to the model's dtype.
        root: The subtree to read, such as `"ema_params"` or `"state.online"`. Without it, the
            model is found by its names and shapes, under any root.

    Returns:
        The filled model, or without `into` the mapping.

    Raises:
        ValueError: The file is damaged, does not fit the model, or holds it more than once.
        OSError: The file cannot be read.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> bridge.save("run.msgpack", {"online": layer, "target": layer})
        >>> empty = nnx.eval_shape(lambda: layer)
        >>> bridge.load("run.msgpack", into=empty, root="online").kernel.shape
        (4, 2)
    """
    loader = Loader(open_checkpoint(path), missing, unexpected, cast, root)
    if plan is not None:
        loader.go_through(plan if isinstance(plan, Plan) else Plan.load(plan))
    result = loader.checkpoint
    if into is not None:
        model, restore = as_model(into)
        result = restore(loader.filled(*loader.paired(model)))
    loader.warn()
    return result
