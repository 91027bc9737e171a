"""Building the new model for verification."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from bridge._core.leaves import is_traced
from bridge._core.model import Model
from bridge._core.view import view


def run_once(function: Callable[[Any], Any], key: Any) -> Any:
    """Compiled as a whole, and with no time spent on making it fast."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(key)


def quick_key(seed: int) -> Any:
    """Initializers compile many times faster with this kind of key."""
    return jax.random.key(seed, impl="unsafe_rbg")


def built(build: Callable[[nnx.Rngs], Any], has_weights: bool) -> Any:
    """A new model. All that is not a parameter is real, and the parameters may be only shapes."""
    seen: list[Model] = []

    def arrays(key: Any, is_wanted: bool) -> dict[int, Any]:
        model = view(build(nnx.Rngs(key)))
        seen.append(model)
        pairs = enumerate(zip(model._layout.entries, model._arrays, strict=True))
        return {
            i: a for i, (e, a) in pairs if is_traced(a) and (e.collection == "params") == is_wanted
        }

    found = run_once(lambda key: arrays(key, False), jax.random.key(0))
    model = seen[0]
    if has_weights:
        found |= run_once(lambda key: arrays(key, True), quick_key(0))
    leaves = [
        found.get(i, jax.ShapeDtypeStruct(a.shape, a.dtype)) if is_traced(a) else a
        for i, a in enumerate(model._arrays)
    ]
    return Model(model._structure, leaves).unwrap()


def without_constants(module: Any) -> Any:
    """A copy whose plain arrays, such as a causal mask, are no longer among its weights.

    The old model computes them in each call, so `port` would look for their source in vain.
    """
    module = nnx.clone(module)
    kinds: dict[Any, type] = {}
    for node in [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]:
        arrays = {n: a for n, a in vars(node).items() if isinstance(a, jax.Array | np.ndarray)}
        if not arrays:
            continue
        key = type(node), tuple((n, a.shape, np.asarray(a).tobytes()) for n, a in arrays.items())
        if key not in kinds:
            kinds[key] = type(type(node).__name__, (type(node),), dict(arrays))
        for name in arrays:
            delattr(node, name)
        object.__setattr__(node, "__class__", kinds[key])
    return module
