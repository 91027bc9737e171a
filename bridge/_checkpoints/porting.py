"""A plan's targets as arrays that are computed on demand, from a file's."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from bridge._checkpoints.stored import Stored
from bridge._checkpoints.streaming import is_anywhere
from bridge._core.errors import BridgeValueError
from bridge._core.path import parse
from bridge._plan.plan import Plan, dtype_for, entries_of, producible
from bridge._plan.regions import lazy_result
from bridge._plan.steps import Steps, sources_of


def needed_sources(plan: Plan) -> set[str]:
    every = [
        *entries_of(plan).steps.values(),
        *(steps for steps, _ in entries_of(plan).requirements),
    ]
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
        slot, steps, keys = (
            entries_of(plan).targets[name],
            entries_of(plan).steps[name],
            parse(name)[0],
        )
        if not slot.dtype.startswith("key<"):
            data = lazy_result(steps, arrays).astype(dtype_for(plan, name, dtypes))
            return Stored(keys, data, slot.collection, spelling=keys)
        if [step["op"] for step in steps] != ["source"]:
            raise BridgeValueError(
                f"The plan's entry for {name!r} changes a random key, which can only be copied "
                "from a file. Load the source, then use plan.apply."
            )
        key = sources[steps[0]["path"]]
        return Stored(keys, key.data, slot.collection, key_impl=key.key_impl, spelling=keys)

    # The plan reads a requirement's sources whole, so it gets only those that it must refuse.
    entries = entries_of(plan)
    unmet = [each for each in entries.requirements if not is_met(*each)]
    rest = Plan(*entries._replace(requirements=unmet))
    return {name: target(name) for name in producible(rest, sources, lambda n: sources[n].read())}
