"""`Plan`: the result of a port, as data that can be reviewed, edited and stored."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bridge._core.arrays import get_arrays
from bridge._core.errors import BridgeValueError, listing, nearest
from bridge._core.files import FilePath, write_text
from bridge._core.foreign import any_borrowed, as_array
from bridge._core.leaves import describe, dtype_of, is_key, is_traced, shape_of, to_host
from bridge._core.model import Model
from bridge._core.table import text_table
from bridge._core.types import Array, NativeModel, PyTree
from bridge._plan import steps as recipes
from bridge._plan.devices import on_devices, unpinned
from bridge._plan.entries import Entries, Requirement, Slot
from bridge._plan.inverse import invert
from bridge._plan.script import as_script
from bridge._plan.steps import Steps
from bridge._plan.storing import as_text, read_plan
from bridge._plan.training.labels import carry_labels
from bridge._plan.training.probe import Transformation
from bridge._plan.training.state import carry_state


class Plan:
    """How each of the target's arrays is made from the source's. Made by `port` or `Plan.load`.

    Examples:
        >>> w, x = jnp.arange(4.0).reshape(2, 2), jnp.ones((1, 2))
        >>> old = bridge.view(lambda w, x: x @ w["a"], {"a": w})
        >>> new = bridge.view(lambda w, x: x @ w["b"].T, {"b": 0 * w})
        >>> bridge.port(old, new, x).plan.save("plan.json")
        >>> bridge.Plan.load("plan.json").apply({"a": 2 * w})["b"].tolist()
        [[0.0, 4.0], [2.0, 6.0]]
    """

    def __init__(
        self,
        sources: dict[str, Slot],
        targets: dict[str, Slot],
        steps: dict[str, Steps],
        requirements: list[Requirement],
    ) -> None:
        self._sources, self._targets = sources, targets
        self._steps, self._requirements = steps, requirements

    @property
    def _entries(self) -> Entries:
        return Entries(self._sources, self._targets, self._steps, self._requirements)

    def apply(self, arrays: Mapping[str, object] | Model | NativeModel) -> dict[str, Any]:
        """The target's arrays by path, from the source's by path or from a source model.

        A collection other than `params` may be left out as a whole. NumPy arrays give NumPy
        arrays, and JAX arrays are worked on where they are, one at a time.

        Raises:
            ValueError: An array is unknown, lacking or of another shape, or would be lost.
        """
        given: Mapping[str, Array] = arrays if _is_flat(arrays) else get_arrays(arrays)
        if isinstance(given, dict):  # Not a checkpoint, whose values would all be read.
            given = self._without_ties(given)
            if any_borrowed(given.values()):
                return {name: array.copy() for name, array in self._apply(given)}
        return dict(self._apply(given))

    def _without_ties(self, given: dict[str, Array]) -> dict[str, Array]:
        """As arrays. A `state_dict` lists a tied tensor under each name, and a plan under one."""
        arrays = {name: cast("Array", as_array(value)) for name, value in given.items()}
        known = {name: array for name, array in arrays.items() if name in self._sources}

        def is_repeated(name: str) -> bool:
            array = arrays[name]
            is_tensor = array is not given[name] or any_borrowed([array])
            alike = (each for each in known.values() if shape_of(each) == shape_of(array))
            return is_tensor and any(np.array_equal(array, each) for each in alike)

        return {n: a for n, a in arrays.items() if n in known or not is_repeated(n)}

    def _apply(self, arrays: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        for name in self._producible(arrays, arrays.__getitem__):
            yield name, self._make(name, arrays.__getitem__)

    def _producible(self, names: Collection[str], read: Callable[[str], Array]) -> list[str]:
        """The targets that `names` suffice for, after checking that no weight would be lost."""
        if unknown := [name for name in names if name not in self._sources]:
            raise BridgeValueError(
                f"The plan has no entry for {listing(unknown)}, so it was made for another model. "
                f"Port again, or leave those arrays out. {nearest(unknown[0], self._sources)}"
            )
        present = {"params", *(self._sources[name].collection for name in names)}
        for steps, value in self._requirements:
            if self._has_sources("a requirement", steps, names, present):
                found = self._run("a requirement", steps, read)
                if not is_traced(found) and (to_host(found) != value).any():
                    raise BridgeValueError(
                        f"The target has no place for {listing(recipes.sources_of(steps))}, which "
                        f"is not all {value:g} here, so it would be lost. Add it to the target."
                    )
        # State that is made from nothing is left out where only parameters were given.
        has_state = len(present) > 1 or all(
            s.collection == "params" for s in self._sources.values()
        )
        return [
            name
            for name, steps in self._steps.items()
            if self._has_sources(repr(name), steps, names, present)
            and (
                has_state or recipes.sources_of(steps) or self._targets[name].collection == "params"
            )
        ]

    def _has_sources(
        self, entry: str, steps: Steps, names: Collection[str], present: set[str]
    ) -> bool:
        missing = [name for name in recipes.sources_of(steps) if name not in names]
        if any(self._sources[name].collection in present for name in missing):
            raise BridgeValueError(
                f"The plan's entry for {entry} needs {listing(missing)}, which was not given. "
                "Give all of the source's arrays, or port again if the model has changed."
            )
        return not missing

    def _run(self, entry: str, steps: Steps, read: Callable[[str], Array]) -> Array:
        values = {name: read(name) for name in recipes.sources_of(steps)}
        for name, value in values.items():
            if shape_of(value) != self._sources[name].shape:
                raise BridgeValueError(
                    f"The plan's entry for {entry} expects {name!r} of shape "
                    f"{self._sources[name].shape}, but got {describe(value)}. Port again."
                )
        on_device = [value for value in values.values() if isinstance(value, jax.Array)]
        if not on_device:
            return np.asarray(recipes.run(steps, lambda name: to_host(values[name]), np))
        return on_devices(
            lambda: recipes.run(
                steps, {k: unpinned(v) for k, v in values.items()}.__getitem__, jnp
            ),
            on_device[0],
        )

    def _dtype(self, name: str, given: Mapping[str, DTypeLike]) -> np.dtype:
        """Unless the plan itself changes the dtype, a checkpoint keeps the one that it has."""
        wanted = self._targets[name].dtype
        kept = (
            given[p]
            for p in recipes.sources_of(self._steps[name])
            if self._sources[p].dtype == wanted
        )
        return jnp.dtype(next(kept, wanted))

    def _make(self, name: str, read: Callable[[str], Array]) -> Array:
        values = {path: read(path) for path in recipes.sources_of(self._steps[name])}
        value = self._run(repr(name), self._steps[name], values.__getitem__)
        if is_key(value):
            return value
        dtypes = {path: getattr(each, "dtype", dtype_of(each)) for path, each in values.items()}
        if isinstance(value, np.ndarray):  # safetensors would write a transposed view scrambled.
            return value.astype(self._dtype(name, dtypes), order="C", copy=False)
        return value.astype(self._dtype(name, dtypes), copy=False)

    def apply_optimizer(
        self,
        opt_state: PyTree,
        *,
        into: PyTree = None,
        optimizer: Transformation | None = None,
        step: int | None = None,
        missing: str = "error",
        source: object = None,
    ) -> PyTree:
        """The source's optimizer state, for the target.

        A `BridgeWarning` says where the same optimizer will still train the target differently.

        Args:
            opt_state: An Optax state as the source's framework shaped it, an `nnx.Optimizer`, a
                `TrainState`, PyTorch's Adam, AdamW or SGD or its `state_dict`, or what
                `bridge.load` returns for a file of one of these.
            into: A fresh `nnx.Optimizer`, `TrainState` or Optax state of the target.
            optimizer: The Optax transformation, if neither state holds it as `.tx`. It is run on
                made-up gradients, to find how each field follows a scale, a shift or a transpose.
            step: For `into.step`, if the source's state does not count its steps.
            missing: `"keep"` leaves as it is in `into` what cannot be carried, with a warning.
            source: For a PyTorch optimizer, the module that it trains, or else the names of its
                parameters in its own order.

        Returns:
            A filled copy of `into`, step counts included. Without `into`, a state that is keyed
            as `get_arrays(target, "params")` is.

        Raises:
            ValueError: A field cannot be carried, or the two states are of different optimizers.
            TypeError: A state is of a kind that is not carried, or is the transformation itself.
        """
        return carry_state(
            self._entries, self._run, opt_state, into, optimizer, step, missing, source
        )

    def apply_labels(self, tree: PyTree, *, into: PyTree = None, default: object = None) -> PyTree:
        """A mask or labels of the source's parameters, for the target's.

        Args:
            tree: Shaped as the source's parameters are. A leaf may stand for a whole subtree.
            into: The target's parameters, whose shape the result takes. Without it, the result
                is keyed as `get_arrays(target, "params")` is.
            default: The label of a parameter that has none, or that only the target has.

        Returns:
            A tree of labels, shaped as `into` is.

        Raises:
            ValueError: One of the target's arrays would need two labels, or has none.
        """
        return carry_labels(self._entries, tree, into, default)

    def inverse(self) -> Plan:
        """The plan from the target back to the source.

        Raises:
            ValueError: A step lost information.
        """
        return Plan(*invert(self._entries))

    def to_python(self) -> str:
        """A standalone NumPy script whose `convert(arrays)` does what `apply` does."""
        return as_script(self._entries)

    def save(self, path: FilePath) -> None:
        """Write the plan as JSON, one step to a line.

        Raises:
            OSError: The file cannot be written.
        """
        write_text(path, as_text(self._entries))

    @classmethod
    def load(cls, path: FilePath) -> Plan:
        """Read and check a plan file. It runs no code.

        Raises:
            ValueError: It is no plan, is of a later version, or has a wrong entry.
            OSError: The file cannot be read.
        """
        return Plan(*read_plan(path))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and as_text(self._entries) == as_text(other._entries)

    __hash__ = None  # type: ignore[assignment]

    def _rows(self) -> list[tuple[str, str, str]]:
        return [
            (n, listing(recipes.sources_of(s), 3), recipes.summary(s))
            for n, s in self._steps.items()
        ]

    def __repr__(self) -> str:
        return text_table(("target", "source", "operations"), self._rows())


# For the other packages. Any member of `Plan` without an underscore is public for good.


def entries_of(plan: Plan) -> Entries:
    return plan._entries


def one_by_one(plan: Plan, arrays: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    """The target's arrays, each made when it is asked for."""
    return plan._apply(arrays)


def producible(plan: Plan, names: Collection[str], read: Callable[[str], Array]) -> list[str]:
    """The targets that these sources suffice for, after checking that no weight would be lost."""
    return plan._producible(names, read)


def dtype_for(plan: Plan, name: str, given: Mapping[str, DTypeLike]) -> np.dtype:
    """Of a target, given the types of the sources."""
    return plan._dtype(name, given)


def _is_flat(arrays: object) -> TypeGuard[Mapping[str, Array]]:
    is_lazy = hasattr(arrays, "stored")  # Looking at a checkpoint's values would read them all.
    return isinstance(arrays, Mapping) and (
        is_lazy or all(hasattr(v, "shape") or np.isscalar(v) for v in arrays.values())
    )
