"""Carrying an Optax state along a plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bridge._core.arrays import get_arrays
from bridge._core.errors import BridgeValueError, listing
from bridge._core.leaves import is_array
from bridge._core.path import write
from bridge._core.tree import path_key
from bridge._plan import steps as recipes
from bridge._plan.entries import Entries
from bridge._plan.steps import Steps

# From an entry's name, its steps and a reader of sources to its value.
Runner = Callable[[str, Steps, Callable[[str], Any]], Any]

# The power of the gradient that each of Optax's fields accumulates.
_DEGREES = {
    **dict.fromkeys(("mu", "m", "trace", "acc_grads"), 1),
    **dict.fromkeys(("nu", "v", "nu_max", "sum_of_squares"), 2),
}


def _for_moment(steps: Steps, degree: int | None, name: str, field: str) -> Steps:
    result: Steps = []
    for step in steps:
        op = step["op"]
        if op not in recipes.MOVES and (degree is None or op not in ("scale", "shift", "add")):
            raise BridgeValueError(
                f"The optimizer's {field} cannot follow {name!r} through {op}. Start that part of "
                "the optimizer afresh."
            )
        inputs = [_for_moment(inner, degree, name, field) for inner in step.get("inputs", ())]
        if op == "add":
            result += inputs[0]  # Weights that are summed have one gradient, which is their sum's.
        elif op == "scale":
            result.append({"op": op, "value": step["value"] ** -(degree or 1)})
        elif op in ("full", "constant"):
            result.append({"op": "full", "shape": step["shape"], "value": 0.0})
        elif op != "shift":
            result.append({**step, "inputs": inputs} if inputs else step)
    return result


def _is_masked(value: Any) -> bool:
    return type(value).__name__ == "MaskedNode"


def port_state(plan: Entries, run: Runner, opt_state: Any) -> Any:
    parameters = {name for name, slot in plan.sources.items() if slot.collection == "params"}

    def mirrors_weights(node: Any) -> bool:
        leaves = jax.tree.leaves(node, is_leaf=_is_masked)
        if is_array(node) or _is_masked(node) or not any(map(is_array, leaves)):
            return isinstance(node, Mapping) and bool(node) and all(map(_is_masked, node.values()))
        return not parameters.isdisjoint(get_arrays(node))

    def port(keys: Any, node: Any) -> Any:
        if not mirrors_weights(node):
            if is_array(node) and node.size > 1 and jnp.issubdtype(node.dtype, jnp.inexact):
                raise BridgeValueError(
                    f"The optimizer's {write(map(path_key, keys))} belongs to no parameter of the "
                    "plan's source. Give the state that was made for the source's params."
                )
            return node
        field, arrays = write(map(path_key, keys)), get_arrays(node)
        degree = _DEGREES.get(str(path_key(keys[-1]))) if keys else None
        masks = [leaf for leaf in jax.tree.leaves(node, is_leaf=_is_masked) if _is_masked(leaf)]
        if unknown := set(arrays) - set(plan.sources):
            raise BridgeValueError(
                f"The optimizer's {field} has {listing(sorted(unknown))}, which the plan lacks."
            )
        result = {}
        for name, steps in plan.steps.items():
            if plan.targets[name].collection != "params":
                continue
            needed = recipes.sources_of(steps)
            missing = [source for source in needed if source not in arrays]
            if not missing:
                value = run(repr(name), _for_moment(steps, degree, name, field), arrays.__getitem__)
                like = arrays[needed[0]] if needed else next(iter(arrays.values()), value)
                result[name] = jnp.asarray(value.astype(like.dtype))
            elif missing != needed:
                raise BridgeValueError(
                    f"{name!r} joins arrays of which the optimizer's {field} lacks "
                    f"{listing(missing)}. Weights that are fused must be in one group."
                )
            elif masks:
                result[name] = masks[0]
        return result

    return jax.tree_util.tree_map_with_path(port, opt_state, is_leaf=mirrors_weights)
