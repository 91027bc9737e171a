"""Inverting a plan, by sending each element back to where it came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from bridge._core.errors import BridgeValueError, listing
from bridge._core.types import Shape
from bridge._plan import steps as recipes
from bridge._plan.addresses import Addresses
from bridge._plan.entries import Entries, Requirement
from bridge._plan.infer import FOLLOWED, addresses_of, steps_for
from bridge._plan.steps import Steps


def invert(plan: Entries) -> Entries:
    shapes = {name: slot.shape for name, slot in plan.sources.items()}
    inverse = Entries(dict(plan.targets), {}, {}, [])
    landed: dict[object, list[Addresses]] = defaultdict(list)
    for name, steps in plan.steps.items():
        if lossy := [step["op"] for step in recipes.walk(steps) if step["op"] not in FOLLOWED]:
            raise BridgeValueError(
                f"The plan cannot be inverted: {name!r} is made from "
                f"{listing(recipes.sources_of(steps))} by {lossy[0]}, which loses information. "
                "Port in the other direction instead."
            )
        shape = plan.targets[name].shape
        for origin, places in addresses_of(steps, shapes).layers().items():
            if origin.name is None:
                if plan.targets[name].collection == "params":
                    inverse.requirements.extend(_made_up(name, steps, places, origin.offset))
            elif origin.scale:
                undone = Addresses.of_array(name, shape).scaled(
                    1 / origin.scale, -origin.offset / origin.scale
                )
                landed[origin.name] += (each for _, each in undone.sent_to(places))
    literals = {}
    for steps, value in plan.requirements:
        if steps[0]["op"] == "add":
            (source, *_), (negated, *_) = steps[0]["inputs"]
            literals[source["path"]] = [{**negated, "values": [-x for x in negated["values"]]}]
            continue
        places = addresses_of(steps, shapes)
        for origin, each in Addresses.of_number(value, places.shape).sent_to(places):
            landed[origin.name].append(each)
    for name, slot in plan.sources.items():
        found = Addresses.overlaid([Addresses(slot.shape, []), *landed[name]])
        if name in literals or found.is_whole():
            inverse.targets[name], inverse.steps[name] = (
                slot,
                literals.get(name) or steps_for(found),
            )
        elif slot.collection == "params" or found.parts:
            raise BridgeValueError(
                f"The plan cannot be inverted: it does not carry all of {name!r}. Port in the "
                "other direction instead."
            )
    return inverse


def _made_up(name: str, steps: Steps, places: Addresses, value: float) -> Iterator[Requirement]:
    """What a plan fills with numbers of its own must hold them on the way back."""
    if steps[0]["op"] == "constant" and len(steps) == 1:
        yield equal_to(name, np.reshape(steps[0]["values"], steps[0]["shape"]))
    elif np.isnan(value):
        raise BridgeValueError(
            f"The plan cannot be inverted: {name!r} is partly a constant. Port in the other "
            "direction instead."
        )
    else:
        everything = Addresses.of_array(name, places.shape)
        for part in places.parts:
            box = [np.flatnonzero(places.presence(part, axis)) for axis in range(places.ndim)]
            is_box = Addresses(places.shape, [part])[tuple(box)].is_whole()
            if is_box:
                yield Requirement(steps_for(everything[tuple(box)]), float(value))
            else:
                index = np.flatnonzero(Addresses(places.shape, [part]).dense() >= 0)
                yield Requirement(steps_for(everything.reshape(-1)[index]), float(value))


def literal(value: np.ndarray) -> Steps:
    """The recipe of an array that the plan itself holds."""
    shape: Shape = value.shape
    if (value == value.flat[0]).all():
        return [{"op": "full", "shape": list(shape), "value": float(value.flat[0])}]
    return [{"op": "constant", "shape": list(shape), "values": [float(x) for x in value.flat]}]


def equal_to(name: str, value: np.ndarray) -> Requirement:
    """That one of the source's arrays holds exactly these numbers."""
    source: Steps = [{"op": "source", "path": name}]
    if (value == value.flat[0]).all():
        return Requirement(source, float(value.flat[0]))
    return Requirement([{"op": "add", "inputs": [source, literal(-value)]}], 0.0)
