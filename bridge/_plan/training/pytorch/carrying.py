"""`Plan.apply_optimizer`, where the source is a PyTorch optimizer."""

from __future__ import annotations

import numpy as np

from bridge._core.errors import BridgeValueError, listing, printable
from bridge._core.types import PyTree
from bridge._plan.entries import Entries
from bridge._plan.training.fields import Runner
from bridge._plan.training.holders import optax_states, step_of
from bridge._plan.training.probe import Transformation, Unobservable
from bridge._plan.training.pytorch.behaviour import differences
from bridge._plan.training.pytorch.filling import Filling
from bridge._plan.training.pytorch.naming import named
from bridge._plan.training.pytorch.reading import Held
from bridge._plan.training.routes import routes_of
from bridge._plan.training.transfer import Transfer, like
from bridge._plan.training.trees import Node, Parameters, tree_of


def from_torch(
    plan: Entries,
    run: Runner,
    held: list[Held],
    module: object,
    into: PyTree,
    optimizer: Transformation | None,
    step: int | None,
    missing: str,
) -> tuple[PyTree, list[str]]:
    sources, routes, remarks = Parameters(plan.sources), routes_of(plan), []
    by_name, strays = named(held, sources, module)
    if strays:
        problem = f"The optimizer has state for {listing(strays, 4)}, which the plan's source lacks"
        if missing != "keep" or not any(each.fields for each in by_name.values()):
            raise BridgeValueError(
                f"{problem}; it has {listing(sources.trained, 4)}. Give source=, the module that "
                'was ported. With missing="keep", the state of other parameters is left out.'
            )
        remarks.append(f"{problem}. It is left out")
    target = tree_of(into)
    ours = optax_states(Node("", None), target)[1] or target
    filling = Filling(by_name, routes, ours, Parameters(plan.targets), step, missing)
    transfer = Transfer(plan, run, filling.root, missing)
    for candidate in (optimizer, getattr(into, "tx", None)):
        if candidate is not None and transfer.observe(candidate, candidate is optimizer):
            break
    values, unobserved = transfer.values(), transfer.unobserved
    if transfer.probe:
        try:
            remarks += differences(transfer.probe, filling.counts, by_name, routes)
            unobserved = None
        except Unobservable as error:
            unobserved = printable(str(error)[:200])
    if unobserved:
        remarks.append(
            f"The optimizer does not run on made-up gradients ({unobserved}), so it is unchecked "
            "whether it has PyTorch's settings"
        )
    if ours is not target and (counter := step_of(target)):
        if filling.step is not None:
            values[counter] = like(np.asarray(filling.step), counter.value)
        else:
            remarks.append(
                "PyTorch's SGD does not count its steps, so into.step is unchanged. Give step= to "
                "set it"
            )
    return target.rebuilt(values), [*filling.remarks, *remarks, *transfer.remarks]
