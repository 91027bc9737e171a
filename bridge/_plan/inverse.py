"""Inverting a plan, by following each element to where it went."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np

from bridge._core.errors import BridgeValueError, listing
from bridge._plan import steps as recipes
from bridge._plan.infer import Origin, Sources
from bridge._plan.plan import Plan, Requirement
from bridge._plan.steps import Steps

# For each element of a result: the number of its (source, scale, offset), and its index there.
_Term = tuple[str | None, float, float]


def _follow(steps: Steps, plan: Plan, terms: list[_Term]) -> tuple[Any, Any]:
    code: Any = None
    index: Any = None
    for step in steps:
        op = step["op"]
        if op in ("source", "full"):
            shape = plan._sources[step["path"]].shape if op == "source" else step["shape"]
            terms.append((step.get("path"), 1.0, step.get("value", 0.0)))
            code = np.broadcast_to(np.int32(len(terms) - 1), shape)
            index = np.arange(
                math.prod(shape), dtype=np.min_scalar_type(-math.prod(shape) - 1)
            ).reshape(shape)
        elif op in ("scale", "shift"):
            factor, offset = (step["value"], 0) if op == "scale" else (1, step["value"])
            for i in np.flatnonzero(np.bincount(code.ravel())):
                terms[i] = terms[i][0], terms[i][1] * factor, terms[i][2] * factor + offset
        else:
            arguments = {
                name: value for name, value in step.items() if name not in ("op", "inputs")
            }
            followed = [_follow(inner, plan, terms) for inner in step.get("inputs", ())]
            both = map(list, zip(*followed, strict=True)) if followed else (code, index)
            code, index = (recipes.FUNCTIONS[op](np, x, **arguments) for x in both)
    return code, index


def _pieces(steps: Steps, plan: Plan) -> Any:
    terms: list[_Term] = []
    code, index = map(np.ravel, _follow(steps, plan, terms))
    for number, term in enumerate(terms):
        if len(where := np.flatnonzero(code == number)):
            yield *term, where, index[where]


def invert(plan: Plan) -> Plan:
    readers = defaultdict(list)
    for name, steps in plan._steps.items():
        if lossy := [
            s["op"]
            for s in recipes.walk(steps)
            if s["op"] not in {*recipes.MOVES, "scale", "shift"}
        ]:
            raise BridgeValueError(
                f"The plan cannot be inverted: {name!r} is made from "
                f"{listing(recipes.sources_of(steps))} by {lossy[0]}, which loses information. "
                "Port in the other direction instead."
            )
        for source in recipes.sources_of(steps):
            readers[source].append(name)
    inverse = Plan(dict(plan._targets), {}, {}, [])
    for source, slot in plan._sources.items():
        found = Sources(slot.shape)
        for steps, value in plan._requirements:
            for origin, _, _, _, index in _pieces(steps, plan):
                if origin == source:
                    found.put(index, None, Origin(None, offset=value), 0)
        for name in readers[source]:
            for origin, scale, offset, where, index in _pieces(plan._steps[name], plan):
                if origin == source and scale:
                    recipe = [{"op": "source", "path": name}]
                    found.put(
                        index,
                        name,
                        Origin(recipe, plan._targets[name].shape, 1 / scale, -offset / scale),
                        where,
                    )
        if found.code.all():
            inverse._targets[source], inverse._steps[source] = slot, found.steps()
        elif slot.collection == "params" or found.code.any():
            raise BridgeValueError(
                f"The plan cannot be inverted: it does not carry all of {source!r}."
            )
    for name, steps in plan._steps.items():
        if plan._targets[name].collection == "params" and any(
            s["op"] == "full" for s in recipes.walk(steps)
        ):
            for origin, _, offset, where, _ in _pieces(steps, plan):
                if origin is None:
                    inverse._requirements.append(
                        requirement(name, plan._targets[name].shape, where, offset)
                    )
    return inverse


def requirement(name: str, shape: tuple[int, ...], index: np.ndarray, value: float) -> Requirement:
    steps: Steps = [{"op": "source", "path": name}]
    if len(index) < math.prod(shape):
        part = Sources(index.shape)
        part.put(slice(None), name, Origin(steps, shape), np.sort(index))
        steps = part.steps()
    return Requirement(steps, float(value))
