"""Whether a plan is one for these two models, before any graph is evaluated."""

from __future__ import annotations

import numpy as np

from bridge._check.subject import Subject
from bridge._core.errors import BridgeValueError, listing
from bridge._core.leaves import dtype_of, is_inexact, is_key, to_host
from bridge._core.model import Model
from bridge._graph.nodes import first_uses
from bridge._graph.normal import rounding_of
from bridge._graph.outputs import error_between
from bridge._plan import steps as recipes
from bridge._plan.entries import slots
from bridge._plan.plan import Plan, entries_of

# Weights that went through float32 arithmetic are still the same weights within this.
_SAME_WEIGHTS = 1e-5


def check_shapes(plan: Plan, source: Model, target: Model) -> None:
    """Raises unless the plan's arrays are the models', by path and shape."""
    theirs, ours = slots(source), slots(target)
    wrong = [
        f"it lacks the source's {path}" for path in theirs if path not in entries_of(plan).sources
    ]
    for role, planned, found in (
        ("source", entries_of(plan).sources, theirs),
        ("target", entries_of(plan).targets, ours),
    ):
        for path, slot in planned.items():
            if path not in found:
                wrong.append(f"the {role} has no {path}")
            elif found[path].shape != slot.shape:
                wrong.append(f"the {role}'s {path} is {found[path].shape}, not {slot.shape}")
    if wrong:
        raise BridgeValueError(
            f"The plan was made for other models: {listing(wrong, 4)}. Port without plan= to find "
            "a new one."
        )


def left_out(subject: Subject) -> tuple[list[str], list[str]]:
    """The float arrays that each model reads, and that the plan says nothing of."""
    assert subject.plan is not None
    every = [
        *entries_of(subject.plan).steps.values(),
        *(steps for steps, _ in entries_of(subject.plan).requirements),
    ]
    named = (
        {path for steps in every for path in recipes.sources_of(steps)},
        entries_of(subject.plan).steps,
    )
    theirs, ours = (
        [
            path
            for leaf in first_uses(graph)
            if leaf.is_float and (path := leaf.params["path"]) not in known
        ]
        for graph, known in zip(subject.graphs, named, strict=True)
    )
    return theirs, ours


def by_path(subject: Subject) -> Plan | None:
    """The plan that copies each array, if both models hold the same ones under the same paths."""
    theirs, ours = (slots(function.model) for function in subject.functions)
    shapes = [{path: slot.shape for path, slot in side.items()} for side in (theirs, ours)]
    if shapes[0] != shapes[1]:
        return None
    carried = {path: slot for path, slot in ours.items() if slot.collection != "rngs"}
    plan = Plan(theirs, carried, {path: [{"op": "source", "path": path}] for path in carried}, [])
    return plan if gives_the_target(plan, subject) else None


def gives_the_target(plan: Plan, subject: Subject) -> bool:
    """Whether the target holds what the plan makes of the source's arrays, but for rounding."""
    theirs, ours = subject.arrays

    def read(path: str) -> np.ndarray:
        return recipes.widened(to_host(theirs[path]))

    for path, steps in entries_of(plan).steps.items():
        arrays = [ours[path], *(theirs[name] for name in recipes.sources_of(steps))]
        if any(map(is_key, arrays)):
            continue
        types = {dtype_of(array) for array in arrays if is_inexact(array)}
        is_exact = len(types) == 1 and recipes.only_moves(steps)
        rounding = 0 if is_exact else max((2 * rounding_of(dtype) for dtype in types), default=0)
        if error_between(to_host(ours[path]), recipes.run(steps, read, np)) > max(
            rounding, _SAME_WEIGHTS if types else 0
        ):
            return False
    return all(
        (recipes.run(steps, read, np) == value).all()
        for steps, value in entries_of(plan).requirements
    )
