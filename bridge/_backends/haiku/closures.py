"""What Haiku's public API does not tell about a function, read from its closure."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax

from bridge._core.errors import BridgeTypeError
from bridge._core.rehearsing import rehearsal

_NEEDS_TRANSFORM = (hk.get_parameter, hk.get_state, hk.set_state, hk.next_rng_key)


@functools.lru_cache(maxsize=32)
def method_signatures(init: Callable[..., object]) -> list[inspect.Signature]:
    """The signatures of a `multi_transform`'s methods, which its `apply` functions drop."""
    function: Any = init  # Whatever each closure holds.
    while getattr(function, "__module__", "").startswith("haiku._src."):
        function = inspect.getclosurevars(function).nonlocals.get("f")
        function = getattr(function, "init", function)
    if not callable(function):
        raise BridgeTypeError(
            "This version of Haiku hides the signatures of a multi_transform, so a mode cannot be "
            "passed to it. Pass the flag yourself, with model.partial(is_training=...)."
        )
    found: list[inspect.Signature] = []
    reader = hk.transform_with_state(
        lambda: found.extend(map(inspect.signature, jax.tree.leaves(function()[1])))
    )
    with rehearsal():
        jax.eval_shape(lambda: reader.init(jax.random.key(0)))
    return found


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if inspect.iscode(const))
    return set(code.co_names).union(*inner)


def is_untransformed(function: object) -> bool:
    """Whether a plain function builds Haiku modules without transforming them."""
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isfunction(function):
        return False
    names = _names_in(function.__code__)
    if any("transform" in name or name == "apply" for name in names):
        return False
    try:
        seen = inspect.getclosurevars(function)
    except ValueError:  # A variable of the enclosing function is not assigned yet.
        return False
    used = [*seen.nonlocals.values(), *map(function.__globals__.get, names)]
    for module in used:  # Grows, to follow hk.nets to hk.nets.MLP.
        if inspect.ismodule(module) and module.__name__.partition(".")[0] == "haiku":
            members = (vars(module)[name] for name in names if name in vars(module))
            used.extend(m for m in members if not any(m is other for other in used))
    return any(
        (isinstance(x, type) and issubclass(x, hk.Module)) or any(x is f for f in _NEEDS_TRANSFORM)
        for x in used
    )
