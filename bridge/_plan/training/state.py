"""`Plan.apply_optimizer`: a whole optimizer state, from the source's parameters to the target's."""

from __future__ import annotations

import warnings

import numpy as np

from bridge._core.errors import BridgeTypeError, BridgeValueError, BridgeWarning
from bridge._core.types import PyTree
from bridge._plan.entries import Entries
from bridge._plan.training.fields import Runner
from bridge._plan.training.holders import found_in, step_of
from bridge._plan.training.probe import Transformation
from bridge._plan.training.pytorch.carrying import from_torch
from bridge._plan.training.pytorch.reading import held_by
from bridge._plan.training.transfer import Transfer, like
from bridge._plan.training.trees import Parameters, tree_of


def carry_state(
    plan: Entries,
    run: Runner,
    opt_state: PyTree,
    into: PyTree,
    optimizer: Transformation | None,
    step: int | None,
    missing: str,
    module: object,
) -> PyTree:
    if missing not in ("error", "keep"):
        raise BridgeValueError('missing is "error" or "keep".')
    held = held_by(opt_state, module)
    if held is None and module is not None:
        raise BridgeTypeError("source= is for PyTorch's optimizers. An Optax state has its paths.")
    is_bare = held is not None or hasattr(opt_state, "stored")
    if into is None and (missing == "keep" or step is not None or is_bare):
        raise BridgeValueError(
            "There is no state to fill. Give into=, an nnx.Optimizer or optimizer.init(params) "
            "for the target."
        )
    for role, value in (("opt_state", opt_state), ("into", into)):
        if hasattr(value, "init") and hasattr(value, "update"):
            raise BridgeTypeError(f"{role} takes a state, which optimizer.init(params) makes.")
    if held is None:
        result, remarks = _from_optax(plan, run, opt_state, into, optimizer, step, missing)
    else:
        result, remarks = from_torch(plan, run, held, module, into, optimizer, step, missing)
    for remark in remarks:
        warnings.warn(f"{remark}.", BridgeWarning, stacklevel=3)
    return result


def _from_optax(
    plan: Entries,
    run: Runner,
    opt_state: PyTree,
    into: PyTree,
    optimizer: Transformation | None,
    step: int | None,
    missing: str,
) -> tuple[PyTree, list[str]]:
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
    return (target or theirs).rebuilt(values), transfer.remarks
