"""`Plan`: the result of a port, as data that can be reviewed, edited and stored."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridge._core.arrays import get_arrays
from bridge._core.errors import BridgeValueError, listing, nearest, printable
from bridge._core.files import FilePath, parse_json, read_bytes, write_text
from bridge._core.leaves import describe, dtype_of, is_key, is_traced, shape_of, to_host
from bridge._core.places import name_of
from bridge._core.table import text_table
from bridge._plan import steps as recipes
from bridge._plan.entries import Entries, Requirement, Slot
from bridge._plan.inverse import invert
from bridge._plan.script import as_script
from bridge._plan.steps import Steps
from bridge._plan.training.labels import carry_labels
from bridge._plan.training.probe import Transformation
from bridge._plan.training.state import carry_state

# Version 2 adds the step `constant`. A plan without one is written as version 1.
VERSION = 2
_SINCE_VERSION_2 = {"constant", "if_zero"}
_FORMAT = "bridge-plan"
_MAX_BYTES = 256 * 2**20


class Plan:
    """How each of the target's arrays is made from the source's. Made by `port` or `Plan.load`."""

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

    def apply(self, arrays: Any) -> dict[str, Any]:
        """The target's arrays by path, from the source's by path or from a source model.

        A collection other than `params` may be left out as a whole. NumPy arrays give NumPy
        arrays, and JAX arrays are worked on where they are, one at a time.
        """
        given = arrays if _is_flat(arrays) else get_arrays(arrays)
        return dict(self._apply(given))

    def _apply(self, arrays: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name in self._producible(arrays, arrays.__getitem__):
            yield name, self._make(name, arrays.__getitem__)

    def _producible(self, names: Any, read: Callable[[str], Any]) -> list[str]:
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

    def _has_sources(self, entry: str, steps: Steps, names: Any, present: set[str]) -> bool:
        missing = [name for name in recipes.sources_of(steps) if name not in names]
        if any(self._sources[name].collection in present for name in missing):
            raise BridgeValueError(
                f"The plan's entry for {entry} needs {listing(missing)}, which was not given. "
                "Give all of the source's arrays, or port again if the model has changed."
            )
        return not missing

    def _run(self, entry: str, steps: Steps, read: Callable[[str], Any]) -> Any:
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
        return _on_devices(
            lambda: recipes.run(
                steps, {k: _unpinned(v) for k, v in values.items()}.__getitem__, jnp
            ),
            on_device[0],
        )

    def _dtype(self, name: str, given: Mapping[str, Any]) -> Any:
        """Unless the plan itself changes the dtype, a checkpoint keeps the one that it has."""
        wanted = self._targets[name].dtype
        kept = (
            given[p]
            for p in recipes.sources_of(self._steps[name])
            if self._sources[p].dtype == wanted
        )
        return jnp.dtype(next(kept, wanted))

    def _make(self, name: str, read: Callable[[str], Any]) -> Any:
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
        opt_state: Any,
        *,
        into: Any = None,
        optimizer: Transformation | None = None,
        step: int | None = None,
        missing: str = "error",
    ) -> Any:
        """The source's optimizer state, for the target.

        A `BridgeWarning` says where the same optimizer will still train the target differently.

        Args:
            opt_state: An Optax state as the source's framework shaped it, an `nnx.Optimizer`, a
                `TrainState`, or what `bridge.load` returns for a file of one of these.
            into: A fresh `nnx.Optimizer`, `TrainState` or Optax state of the target.
            optimizer: The Optax transformation, if neither state holds it as `.tx`. It is run on
                made-up gradients, to find how each field follows a scale, a shift or a transpose.
            step: For `into.step`, if the source's state does not count its steps.
            missing: `"keep"` leaves as it is in `into` what cannot be carried, with a warning.

        Returns:
            A filled copy of `into`, step counts included. Without `into`, a state that is keyed
            as `get_arrays(target, "params")` is.

        Raises:
            ValueError: A field cannot be carried, or the two states are of different optimizers.
        """
        return carry_state(self._entries, self._run, opt_state, into, optimizer, step, missing)

    def apply_labels(self, tree: Any, *, into: Any = None, default: Any = None) -> Any:
        """A mask or labels of the source's parameters, for the target's.

        Args:
            tree: Shaped as the source's parameters are. A leaf may stand for a whole subtree.
            into: The target's parameters, whose shape the result takes. Without it, the result
                is keyed as `get_arrays(target, "params")` is.
            default: The label of a parameter that has none, or that only the target has.

        Raises:
            ValueError: One of the target's arrays would need two labels, or has none.
        """
        return carry_labels(self._entries, tree, into, default)

    def inverse(self) -> Plan:
        """The plan from the target back to the source. An error where information was lost."""
        return Plan(*invert(self._entries))

    def to_python(self) -> str:
        """A standalone NumPy script whose `convert(arrays)` does what `apply` does."""
        return as_script(self._entries)

    def _text(self) -> str:
        def block(items: list[str], brackets: str, depth: int) -> str:
            inside = ",\n".join("  " * (depth + 1) + item for item in items)
            return f"{brackets[0]}\n{inside}\n{'  ' * depth}{brackets[1]}" if items else brackets

        def recipe(steps: Steps, depth: int) -> str:
            def line(step: dict[str, Any]) -> str:
                plain = json.dumps({k: v for k, v in step.items() if k != "inputs"})
                if "inputs" not in step:
                    return plain
                inputs = block(
                    [recipe(inner, depth + 2) for inner in step["inputs"]], "[]", depth + 1
                )
                return f'{plain[:-1]}, "inputs": {inputs}}}'

            return block(list(map(line, steps)), "[]", depth)

        sources = [f"{json.dumps(n)}: {json.dumps(s._asdict())}" for n, s in self._sources.items()]
        targets = [
            f'{json.dumps(name)}: {json.dumps(self._targets[name]._asdict())[:-1]}, "steps": '
            f"{recipe(steps, 2)}}}"
            for name, steps in self._steps.items()
        ]
        required = [
            f'{{"value": {value!r}, "steps": {recipe(steps, 2)}}}'
            for steps, value in self._requirements
        ]
        every = [*self._steps.values(), *(steps for steps, _ in self._requirements)]
        ops = {step["op"] for steps in every for step in recipes.walk(steps)}
        sections = [
            f'"format": "{_FORMAT}"',
            f'"version": {2 if ops & _SINCE_VERSION_2 else 1}',
            f'"targets": {block(targets, "{}", 1)}',
        ]
        sections += [
            f'"requires": {block(required, "[]", 1)}',
            f'"sources": {block(sources, "{}", 1)}',
        ]
        return block(sections, "{}", 0) + "\n"

    def save(self, path: FilePath) -> None:
        """Write the plan as JSON, one step to a line."""
        write_text(path, self._text())

    @classmethod
    def load(cls, path: FilePath) -> Plan:
        """Read and check a plan file. It runs no code."""
        name = name_of(path)
        data = parse_json(read_bytes(path, _MAX_BYTES), name)
        if not isinstance(data, dict) or data.get("format") != _FORMAT:
            raise BridgeValueError(f'{name} is not a plan: it lacks "format": "{_FORMAT}".')
        if type(data.get("version")) is not int or not 1 <= data["version"] <= VERSION:
            raise BridgeValueError(
                f"{name} is a plan of version {printable(data.get('version'))}, but this bridge "
                f"reads up to version {VERSION}. Upgrade jax-bridge."
            )
        return _from_data(data, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._text() == other._text()

    __hash__ = None  # type: ignore[assignment]

    def _rows(self) -> list[tuple[str, str, str]]:
        return [
            (n, listing(recipes.sources_of(s), 3), recipes.summary(s))
            for n, s in self._steps.items()
        ]

    def __repr__(self) -> str:
        return text_table(("target", "source", "operations"), self._rows())


def _is_flat(arrays: Any) -> bool:
    is_lazy = hasattr(arrays, "stored")  # Looking at a checkpoint's values would read them all.
    return isinstance(arrays, Mapping) and (
        is_lazy or all(hasattr(v, "shape") or np.isscalar(v) for v in arrays.values())
    )


def _unpinned(value: Any) -> Any:
    """With explicit mesh axes, JAX refuses most reshapes and slices of a sharded axis."""
    sharding = None if is_traced(value) else getattr(value, "sharding", None)
    if isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.explicit_axes:
        return jax.device_put(
            value, jax.sharding.NamedSharding(_automatic(sharding.mesh), sharding.spec)
        )
    return value


def _automatic(mesh: Any) -> Any:
    return jax.sharding.Mesh(
        mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
    )


def _on_devices(compute: Callable[[], Any], like: Any) -> Any:
    sharding = None if is_traced(like) else like.sharding
    if not isinstance(sharding, jax.sharding.NamedSharding) or not sharding.mesh.explicit_axes:
        return jax.block_until_ready(compute())  # One array at a time bounds the memory in flight.
    with jax.set_mesh(_automatic(sharding.mesh)):
        result = jax.block_until_ready(compute())
    spec = getattr(result.sharding, "spec", jax.sharding.PartitionSpec())
    return jax.device_put(result, jax.sharding.NamedSharding(sharding.mesh, spec))


def _fields(item: Any, *names: str) -> list[Any]:
    if type(item) is not dict or set(item) != set(names):
        raise ValueError(f"it must have exactly the keys {listing(names)}")
    return [item[name] for name in names]


def _slot(shape: Any, dtype: Any, collection: Any) -> Slot:
    if type(shape) is not list or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError("shape must be a list of sizes")
    if type(collection) is not str or type(dtype) is not str:
        raise ValueError("dtype and collection must be strings")
    if not dtype.startswith("key<") and not (
        dtype == "bool" or jnp.issubdtype(jnp.dtype(dtype), jnp.number)
    ):
        raise ValueError(f"{dtype} is not a numeric dtype")
    return Slot(tuple(shape), dtype, collection)


def _shape_of_result(steps: Any, sources: Mapping[str, Slot]) -> tuple[int, ...]:
    recipes.check(steps)
    names = recipes.sources_of(steps)
    if unknown := [name for name in names if name not in sources]:
        raise ValueError(
            f"{listing(unknown)} is not among the sources. {nearest(unknown[0], sources)[:-1]}"
        )
    specs = {name: jax.ShapeDtypeStruct(sources[name].shape, "float32") for name in names}
    return tuple(
        jax.eval_shape(lambda given: recipes.run(steps, given.__getitem__, jnp), specs).shape
    )


def _from_data(data: dict[str, Any], file: str) -> Plan:
    plan, entry = Plan({}, {}, {}, []), "its top level"
    try:
        *_, sources, targets, required = _fields(
            data, "format", "version", "sources", "targets", "requires"
        )
        for name, item in sources.items():
            entry = f"the source {name!r}"
            plan._sources[name] = _slot(*_fields(item, *Slot._fields))
        for name, item in targets.items():
            entry = f"the entry {name!r}"
            *slot, plan._steps[name] = _fields(item, *Slot._fields, "steps")
            plan._targets[name] = _slot(*slot)
            if (shape := _shape_of_result(item["steps"], plan._sources)) != plan._targets[
                name
            ].shape:
                raise ValueError(
                    f"its steps give the shape {shape}, not {plan._targets[name].shape}"
                )
        for number, item in enumerate(required):
            entry = f"requirement {number + 1}"
            steps, value = _fields(item, "steps", "value")
            _shape_of_result(steps, plan._sources)
            recipes.check([{"op": "full", "shape": [], "value": value}])
            plan._requirements.append(Requirement(steps, float(value)))
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        SyntaxError,
    ) as error:
        raise BridgeValueError(f"{file}: {entry} is wrong: {printable(error)}.") from None
    return plan
