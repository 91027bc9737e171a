"""Running a JAX function in float64, whatever types it names, and without compiling it."""

from __future__ import annotations

from collections.abc import Callable

import jax

from bridge._core.leaves import is_key, to_host
from bridge._core.types import PyTree
from bridge._graph.capture import capture_values
from bridge._graph.evaluate import Run, stored
from bridge._graph.lowrank import standing_in
from bridge._graph.nodes import ancestors


def in_float64(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    given, results = capture_values(function, *args)
    run = Run(
        lambda leaf: standing_in(given[leaf]) if is_key(leaf) else stored(to_host(given[leaf]))
    )
    wanted = set(jax.tree.leaves(results))
    nodes = ancestors(wanted)
    last_use = {each: node for node in nodes for each in node.inputs}
    for node in nodes:
        run.value(node)
        for each in set(node.inputs) - wanted:
            if last_use[each] is node:
                del run.values[each]
    return jax.tree.map(run.value, results)
