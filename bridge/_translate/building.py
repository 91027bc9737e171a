"""Building the new model for verification."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import jax
import numpy as np
from flax import nnx

from bridge._core.inside import arrays_of, layout_of, structure_of
from bridge._core.leaves import is_traced
from bridge._core.model import Model
from bridge._core.types import Leaf, PyTree
from bridge._translate.drawing import drawn


def with_real_params(init: Callable[[jax.Array], Model], key: jax.Array) -> Model:
    """A new model of which only the parameters are computed, so that it is never run."""
    seen: list[Model] = []

    def params(key: jax.Array) -> tuple[dict[int, Leaf], None]:
        seen.append(init(key))
        positions = layout_of(seen[0]).by_collection.get("params", ())
        return {i: arrays_of(seen[0])[i] for i in positions}, None

    return _filled(drawn(params, key)[0], seen[0])


def _filled(found: dict[int, Leaf], model: Model) -> Model:
    leaves = [
        found.get(i, jax.ShapeDtypeStruct(a.shape, a.dtype)) if is_traced(a) else a
        for i, a in enumerate(arrays_of(model))
    ]
    return Model(structure_of(model), leaves)


def quick_key(seed: int) -> jax.Array:
    """Initializers compile many times faster with this kind of key."""
    return jax.random.key(seed, impl="unsafe_rbg")


def built(build: Callable[[nnx.Rngs], nnx.Module], has_weights: bool) -> nnx.Module:
    """A new model. All that is not a parameter is real, and the parameters may be only shapes."""
    seen: list[tuple[nnx.GraphDef[nnx.Module], nnx.State]] = []

    def real(key: jax.Array) -> tuple[nnx.State | None, nnx.State]:
        module = build(nnx.Rngs(key))
        for node in _modules(module):
            for name, value in list(vars(node).items()):
                if is_traced(value):  # NNX does not take a traced array for data by itself.
                    setattr(node, name, nnx.data(value))
        parts: PyTree = nnx.split(module, nnx.Param, ...)
        graph, params, rest = parts
        seen.append((graph, jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params)))
        return params if has_weights else None, rest

    params, rest = drawn(real, jax.random.key(0))
    graph, shapes = seen[0]
    return nnx.merge(graph, params if has_weights else shapes, rest)


def _modules(module: nnx.Module) -> list[nnx.Module]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]


def without_constants(module: nnx.Module) -> nnx.Module:
    """A copy whose plain arrays, such as a causal mask, are no longer among its weights.

    The old model computes them in each call, so `port` would look for their source in vain.
    """
    module = nnx.clone(module)
    kinds: dict[Hashable, type] = {}
    for node in _modules(module):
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
