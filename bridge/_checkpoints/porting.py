"""A plan's targets as arrays that are computed on demand, from a file's."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np

from bridge._checkpoints.stored import Stored
from bridge._checkpoints.streaming import is_anywhere
from bridge._core.errors import BridgeValueError
from bridge._core.path import parse
from bridge._plan.plan import Plan
from bridge._plan.regions import lazy_result
from bridge._plan.steps import Steps, sources_of


def needed_sources(plan: Plan) -> set[str]:
    every = [*plan._steps.values(), *(steps for steps, _ in plan._requirements)]
    return {name for steps in every for name in sources_of(steps)}


def planned(plan: Plan, sources: Mapping[str, Stored]) -> dict[str, Stored]:
    """The targets that `sources` suffice for. Only what the plan requires of them is read."""
    arrays = {name: item.data for name, item in sources.items()}
    dtypes = {name: item.dtype for name, item in sources.items()}

    def is_met(steps: Steps, value: float) -> bool:
        return all(name in arrays for name in sources_of(steps)) and not is_anywhere(
            lazy_result(steps, arrays).mapped(lambda x: np.asarray(x != value), np.dtype(bool))
        )

    def target(name: str) -> Stored:
        slot, steps, keys = plan._targets[name], plan._steps[name], parse(name)[0]
        if not slot.dtype.startswith("key<"):
            data = lazy_result(steps, arrays).astype(plan._dtype(name, dtypes))
            return Stored(keys, data, slot.collection, spelling=keys)
        if [step["op"] for step in steps] != ["source"]:
            raise BridgeValueError(
                f"The plan's entry for {name!r} changes a random key, which can only be copied "
                "from a file. Load the source, then use plan.apply."
            )
        key = sources[steps[0]["path"]]
        return Stored(keys, key.data, slot.collection, key_impl=key.key_impl, spelling=keys)

    # The plan reads a requirement's sources whole, so it gets only those that it must refuse.
    rest = copy.copy(plan)
    rest._requirements = [each for each in plan._requirements if not is_met(*each)]
    return {name: target(name) for name in rest._producible(sources, lambda n: sources[n].read())}
