"""Gradients with respect to selected arrays, keyed by path."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax

from bridge._core.errors import BridgeTypeError, BridgeWarning, listing
from bridge._core.leaves import is_inexact, is_traced
from bridge._core.model import Model
from bridge._core.protocol import BaseBackend
from bridge._core.select import Collections, Selector, select
from bridge._core.tree import Walker
from bridge._core.types import Leaf, NativeModel, PyTree
from bridge._core.view import as_model

M = TypeVar("M")
P = ParamSpec("P")


def _mutable_models(
    obj: NativeModel, backend: BaseBackend
) -> list[tuple[BaseBackend, NativeModel]]:
    """The models in `obj` that keep their state in place, each with its backend."""
    if isinstance(obj, Model):
        return []
    if backend.name == "nnx":
        return [(backend, obj)]
    walker = Walker()
    walker.walk(obj)
    return walker.embedded


def _sharded_like(gradient: jax.Array, weight: Leaf) -> jax.Array:
    """On automatic mesh axes, the compiler would otherwise choose the gradient's sharding."""
    if not isinstance(weight, jax.Array):
        return gradient
    mesh = jax.typeof(weight).sharding.mesh
    if not any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return gradient
    if is_traced(weight):
        try:
            from jax.experimental.shard_alike import shard_alike
        except ImportError:  # JAX 0.12 has no way to name a traced array's automatic sharding.
            return gradient
        return shard_alike(gradient, weight)[0]
    if is_traced(gradient):
        return jax.lax.with_sharding_constraint(gradient, weight.sharding)
    return jax.device_put(gradient, weight.sharding)


def value_and_grad(
    func: Callable[Concatenate[M, P], Any],
    *,
    collection: Collections = "params",
    where: Selector | None = None,
    exclude: Selector | None = None,
    has_aux: bool = False,
) -> Callable[Concatenate[M, P], Any]:
    """Like `grad`, but gives `(value, grads)`, or `((value, aux), grads)` with `has_aux`.

    Returns:
        A function with the arguments of `func`.

    Raises:
        ValueError: When that is called: a selector matches nothing.
        TypeError: When that is called: with `has_aux`, `func` returns no pair.

    Examples:
        >>> value, grads = bridge.value_and_grad(lambda w: w["a"] ** 2)({"a": jnp.array(3.0)})
        >>> float(value), float(grads["a"])
        (9.0, 6.0)
    """

    @functools.wraps(func)
    def differentiated(model: M, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        viewed, restore = as_model(model)
        layout, arrays = viewed._layout, viewed._arrays
        chosen = [
            i for i in select(layout, arrays, collection, where, exclude) if is_inexact(arrays[i])
        ]
        if not chosen:
            warnings.warn(
                "grad selected no floating-point array, so it returns an empty dict. The model's "
                f"collections are: {listing(viewed.collections)}.",
                BridgeWarning,
                stacklevel=2,
            )
        outer = viewed._structure.backend
        mutable = _mutable_models(model, outer)

        def objective(values: list[Leaf]) -> tuple[jax.Array, tuple[PyTree, list[Model]]]:
            merged = list(arrays)
            for i, value in zip(chosen, values, strict=True):
                merged[i] = value
            inner = restore(Model(viewed._structure, merged))
            result = func(inner, *args, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise BridgeTypeError(
                    "With has_aux=True the function must return a pair (value, aux), "
                    f"not a {type(result).__name__}."
                )
            value, aux = result if has_aux else (result, None)
            after = (
                [as_model(obj)[0] for _, obj in _mutable_models(inner, outer)] if mutable else []
            )
            return value, (aux, after)

        (value, (aux, after)), gradients = jax.value_and_grad(objective, has_aux=True)(
            [arrays[i] for i in chosen]
        )
        for (backend, old), new in zip(mutable, after, strict=True):
            backend._write_back(old, new.unwrap())
        by_path = {
            layout.names[i]: _sharded_like(g, arrays[i])
            for i, g in zip(chosen, gradients, strict=True)
        }
        return ((value, aux) if has_aux else value), by_path

    return differentiated


def grad(
    func: Callable[Concatenate[M, P], Any],
    *,
    collection: Collections = "params",
    where: Selector | None = None,
    exclude: Selector | None = None,
    has_aux: bool = False,
) -> Callable[Concatenate[M, P], Any]:
    """Differentiate `func(model, *args, **kwargs)` with respect to the selected inexact arrays.

    The result is keyed as `get_arrays` keys it; with `has_aux` it is `(grads, aux)`. Return the
    new model as `aux` to keep its state. State that `func` writes into a native NNX module
    reaches the caller's module. As in JAX, conjugate a complex gradient before a descent step.

    Returns:
        A function with the arguments of `func`.

    Raises:
        ValueError: When that is called: a selector matches nothing.
        TypeError: When that is called: with `has_aux`, `func` returns no pair.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> bridge.grad(lambda m: m(jnp.ones(4)).sum(), where="bias")(layer)["bias"].tolist()
        [1.0, 1.0]
    """
    both = value_and_grad(
        func, collection=collection, where=where, exclude=exclude, has_aux=has_aux
    )

    @functools.wraps(func)
    def differentiated(model: M, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        value, gradients = both(model, *args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return differentiated
