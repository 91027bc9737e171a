"""Running initializers. XLA would compile each layer's sampler anew, so NumPy draws instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from scipy import special

from bridge._core.compiling import run_once
from bridge._core.types import PyTree, Shape

_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "convert_element_type": np.asarray,
}


def drawn(
    init: Callable[[jax.Array], tuple[PyTree, PyTree]], key: jax.Array
) -> tuple[PyTree, PyTree]:
    """Of the two results of `init(key)`: a draw from the first's distribution, and the second."""
    closed, shapes = jax.make_jaxpr(init, return_shape=True)(key)
    jaxpr, rng = closed.jaxpr, np.random.default_rng(np.asarray(jax.random.key_data(key)))
    exact = set(map(id, _needed(jaxpr.eqns, jaxpr.outvars[len(jax.tree.leaves(shapes[0])) :])))
    known: dict[Var, np.ndarray] = {}
    left = []
    for equation in _needed(jaxpr.eqns, jaxpr.outvars):
        given = [v.val if isinstance(v, Literal) else known.get(v) for v in equation.invars]
        if id(equation) in exact or (value := _on_host(equation, given, rng)) is None:
            left.append(equation)
        else:
            known[equation.outvars[0]] = value
    rest = jaxpr.replace(eqns=_needed(left, jaxpr.outvars), constvars=[*jaxpr.constvars, *known])

    def finish(values: list[np.ndarray], key: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(rest, [*closed.consts, *values], key)

    return jax.tree.unflatten(jax.tree.structure(shapes), run_once(finish, [*known.values()], key))


def _needed(equations: Sequence[JaxprEqn], results: Sequence[Var | Literal]) -> list[JaxprEqn]:
    live, found = {v for v in results if isinstance(v, Var)}, []
    for equation in reversed(equations):
        if live.intersection(equation.outvars):
            live.update(v for v in equation.invars if isinstance(v, Var))
            found.append(equation)
    return found[::-1]


def _on_host(
    equation: JaxprEqn, given: list[np.ndarray | None], rng: np.random.Generator
) -> np.ndarray | None:
    result, name = equation.outvars[0].aval, equation.primitive.name
    if not (
        isinstance(result, jax.core.ShapedArray) and jnp.issubdtype(result.dtype, jnp.floating)
    ):
        return None
    values = [np.asarray(value) for value in given if value is not None]
    value = None
    if name in _ARITHMETIC and len(values) == len(given):
        value = _ARITHMETIC[name](*values)
    elif name == "jit" and len(values) == len(given) - 1 and not any(v.ndim for v in values):
        place = equation.params["jaxpr"].jaxpr.debug_info.func_src_info.replace("\\", "/")
        if "jax/_src/random" in place:
            value = _sample(equation.params["name"], list(map(float, values)), result.shape, rng)
    return None if value is None else np.asarray(value, result.dtype)


def _sample(
    name: str, bounds: list[float], shape: Shape, rng: np.random.Generator
) -> np.ndarray | None:
    if name == "_normal" and not bounds:
        return rng.standard_normal(shape, np.float32)
    if name == "_uniform" and len(bounds) == 2:
        return rng.uniform(bounds[0], bounds[1], shape)
    if name == "_truncated_normal" and len(bounds) == 2:
        low, high = special.ndtr(bounds)
        return special.ndtri(rng.uniform(low, high, shape))
    return None
