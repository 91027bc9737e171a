"""Moving averages without the counters and running sums that only training reads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge._core.backend import RunningStatistic
from bridge._core.inside import layout_of, structure_of
from bridge._core.leaves import dtype_of, is_abstract, shape_of, to_host
from bridge._core.model import Model
from bridge._core.types import Leaf
from bridge._plan import operations

# So many updates that no start-up correction is left, whatever the momentum.
SETTLED = 10**9


def statistics_of(model: Model) -> dict[str, RunningStatistic]:
    layout = layout_of(model)

    def name(path: str) -> str:
        return layout.names[layout.position(path)]

    return {
        name(s.value): RunningStatistic(
            name(s.value),
            s.hidden and name(s.hidden),
            s.counter and name(s.counter),
            s.first_time and name(s.first_time),
            s.momentum,
        )
        for s in structure_of(model).backend.statistics(model)
    }


def settled(model: Model, arrays: Sequence[Leaf]) -> list[Leaf]:
    """`arrays` with the same averages, stored as they would be after endless training."""
    result, index = list(arrays), layout_of(model).index
    for statistic in statistics_of(model).values():
        value = arrays[index[statistic.value]]
        if statistic.counter is None:
            continue
        count = arrays[index[statistic.counter]]
        if statistic.momentum is not None and not is_abstract(value) and not is_abstract(count):
            counts = to_host(count).reshape(aligned(shape_of(count), shape_of(value)))
            value = operations.debias(np, [to_host(value), counts], statistic.momentum).astype(
                dtype_of(value)
            )
        result[index[statistic.value]] = result[index[statistic.hidden or statistic.value]] = value
        result[index[statistic.counter]] = np.full(shape_of(count), SETTLED, dtype_of(count))
    return result


def aligned(count: tuple[int, ...], value: tuple[int, ...]) -> list[int]:
    """The shape in which a stack's counters broadcast against its averages."""
    return [*count, *[1] * (len(value) - len(count))] if count else []
