"""A plan as a JSON file."""

from __future__ import annotations

import json
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from bridge._core.errors import BridgeValueError, listing, nearest, printable
from bridge._core.files import FilePath, parse_json, read_bytes
from bridge._core.places import name_of
from bridge._core.types import Json, Shape
from bridge._plan import steps as recipes
from bridge._plan.entries import Entries, Requirement, Slot
from bridge._plan.steps import Step, Steps

# Version 2 adds the step `constant`. A plan without one is written as version 1.
VERSION = 2
_SINCE_VERSION_2 = {"constant", "if_zero"}
_FORMAT = "bridge-plan"
_MAX_BYTES = 256 * 2**20


def as_text(plan: Entries) -> str:
    def block(items: list[str], brackets: str, depth: int) -> str:
        inside = ",\n".join("  " * (depth + 1) + item for item in items)
        return f"{brackets[0]}\n{inside}\n{'  ' * depth}{brackets[1]}" if items else brackets

    def recipe(steps: Steps, depth: int) -> str:
        def line(step: Step) -> str:
            plain = json.dumps({k: v for k, v in step.items() if k != "inputs"})
            if "inputs" not in step:
                return plain
            inputs = block([recipe(inner, depth + 2) for inner in step["inputs"]], "[]", depth + 1)
            return f'{plain[:-1]}, "inputs": {inputs}}}'

        return block(list(map(line, steps)), "[]", depth)

    sources = [f"{json.dumps(n)}: {json.dumps(s._asdict())}" for n, s in plan.sources.items()]
    targets = [
        f'{json.dumps(name)}: {json.dumps(plan.targets[name]._asdict())[:-1]}, "steps": '
        f"{recipe(steps, 2)}}}"
        for name, steps in plan.steps.items()
    ]
    required = [
        f'{{"value": {value!r}, "steps": {recipe(steps, 2)}}}' for steps, value in plan.requirements
    ]
    every = [*plan.steps.values(), *(steps for steps, _ in plan.requirements)]
    ops = {step["op"] for steps in every for step in recipes.walk(steps)}
    sections = [
        f'"format": "{_FORMAT}"',
        f'"version": {2 if ops & _SINCE_VERSION_2 else 1}',
        f'"targets": {block(targets, "{}", 1)}',
        f'"requires": {block(required, "[]", 1)}',
        f'"sources": {block(sources, "{}", 1)}',
    ]
    return block(sections, "{}", 0) + "\n"


def read_plan(path: FilePath) -> Entries:
    name = name_of(path)
    data = parse_json(read_bytes(path, _MAX_BYTES), name)
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise BridgeValueError(f'{name} is not a plan: it lacks "format": "{_FORMAT}".')
    if type(data.get("version")) is not int or not 1 <= data["version"] <= VERSION:
        raise BridgeValueError(
            f"{name} is a plan of version {printable(repr(data.get('version')))}, but this bridge "
            f"reads up to version {VERSION}. Upgrade jax-bridge."
        )
    return _from_data(data, name)


def _fields(item: object, *names: str) -> list[Json]:
    if type(item) is not dict or set(item) != set(names):
        raise ValueError(f"it must have exactly the keys {listing(names)}")
    return [item[name] for name in names]


def _slot(shape: object, dtype: object, collection: object) -> Slot:
    if type(shape) is not list or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError("shape must be a list of sizes")
    if type(collection) is not str or type(dtype) is not str:
        raise ValueError("dtype and collection must be strings")
    if not dtype.startswith("key<") and not (
        dtype == "bool" or jnp.issubdtype(jnp.dtype(dtype), jnp.number)
    ):
        raise ValueError(f"{dtype} is not a numeric dtype")
    return Slot(tuple(shape), dtype, collection)


def _shape_of_result(steps: Json, sources: Mapping[str, Slot]) -> Shape:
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


def _from_data(data: dict[str, Json], file: str) -> Entries:
    plan, entry = Entries({}, {}, {}, []), "its top level"
    try:
        *_, sources, targets, required = _fields(
            data, "format", "version", "sources", "targets", "requires"
        )
        for name, item in sources.items():
            entry = f"the source {name!r}"
            plan.sources[name] = _slot(*_fields(item, *Slot._fields))
        for name, item in targets.items():
            entry = f"the entry {name!r}"
            *slot, plan.steps[name] = _fields(item, *Slot._fields, "steps")
            plan.targets[name] = _slot(*slot)
            if (shape := _shape_of_result(item["steps"], plan.sources)) != plan.targets[name].shape:
                raise ValueError(
                    f"its steps give the shape {shape}, not {plan.targets[name].shape}"
                )
        for number, item in enumerate(required):
            entry = f"requirement {number + 1}"
            steps, value = _fields(item, "steps", "value")
            _shape_of_result(steps, plan.sources)
            recipes.check([{"op": "full", "shape": [], "value": value}])
            plan.requirements.append(Requirement(steps, float(value)))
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
