"""`Plan.apply_optimizer`: a whole optimizer state, from the source's parameters to the target's."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from bridge._core.errors import BridgeTypeError, BridgeValueError, BridgeWarning
from bridge._plan.entries import Entries
from bridge._plan.training.fields import Runner
from bridge._plan.training.holders import found_in, step_of
from bridge._plan.training.probe import Transformation
from bridge._plan.training.transfer import Transfer, like
from bridge._plan.training.trees import Parameters, tree_of


def carry_state(
    plan: Entries,
    run: Runner,
    opt_state: Any,
    into: Any,
    optimizer: Transformation | None,
    step: int | None,
    missing: str,
) -> Any:
    if missing not in ("error", "keep"):
        raise BridgeValueError('missing is "error" or "keep".')
    if into is None and (missing == "keep" or step is not None or hasattr(opt_state, "stored")):
        raise BridgeValueError(
            "There is no state to fill. Give into=, an nnx.Optimizer or optimizer.init(params) "
            "for the target."
        )
    for role, value in (("opt_state", opt_state), ("into", into)):
        if hasattr(value, "init") and hasattr(value, "update"):
            raise BridgeTypeError(f"{role} takes a state, which optimizer.init(params) makes.")
    source, target = tree_of(opt_state), None if into is None else tree_of(into)
    source, root = found_in(source, target, (Parameters(plan.sources), Parameters(plan.targets)))
    theirs, ours = root.source, root.target
    transfer = Transfer(plan, run, root, missing)
    for candidate in (optimizer, getattr(into, "tx", None), getattr(opt_state, "tx", None)):
        if candidate is not None and transfer.observe(candidate, candidate is optimizer):
            break
    values = transfer.values()
    if target and ours is not target and (counter := step_of(target)):
        if step is None:
            own = None if theirs is source else step_of(source)
            step = int(own.read()) if own else transfer.steps_taken()
        if step is not None:
            values[counter] = like(np.asarray(step), counter.value)
    for remark in transfer.remarks:
        warnings.warn(f"{remark}.", BridgeWarning, stacklevel=3)
    return (target or theirs).rebuilt(values)
