"""Running one traced operation in JAX, for those that have no NumPy kernel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from bridge._core import jaxprs
from bridge._core.leaves import is_key
from bridge._graph.lowrank import standing_in

_SCATTERS: dict[str, Callable[..., jax.Array]] = {
    "scatter": jax.lax.scatter,
    "scatter-add": jax.lax.scatter_add,
    "scatter-mul": jax.lax.scatter_mul,
    "scatter-max": jax.lax.scatter_max,
    "scatter-min": jax.lax.scatter_min,
}
_BITWISE = ("bitcast_convert_type", "reduce_precision", "nextafter")


@functools.cache
def working_dtype(dtype: np.dtype, bits: int = 32) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(f"float{bits}")
    return np.dtype(f"complex{2 * bits}") if jnp.issubdtype(dtype, jnp.complexfloating) else dtype


def is_tied_to_types(op: str, eqn: JaxprEqn) -> bool:
    """Whether an operation must run in the model's own float types."""
    holds_code = op not in _SCATTERS and bool(jaxprs.code_in(eqn))
    return holds_code or op in _BITWISE or "callback" in op or op == "fft"


def in_jax(op: str, eqn: JaxprEqn, args: Sequence[np.ndarray], bits: int) -> list[np.ndarray]:
    params = {
        name: None if name in ("sharding", "out_sharding") else value
        for name, value in eqn.params.items()
    }
    dtypes = [jaxprs.type_of(var).dtype for var in eqn.invars]
    widens = not is_tied_to_types(op, eqn)
    if widens:
        dtypes = [working_dtype(dtype, bits) for dtype in dtypes]
        for name, value in params.items():
            params[name] = working_dtype(value, bits) if isinstance(value, np.dtype) else value
    needs_64_bits = widens and any(dtype in (np.float64, np.complex128) for dtype in dtypes)
    with (
        jaxprs.with_64_bits() if needs_64_bits else contextlib.nullcontext(),
        jax.default_matmul_precision("highest"),
        jax.transfer_guard("allow"),
    ):
        arrays = [
            x if is_key(x) else jnp.asarray(np.asarray(x).astype(dtype))
            for x, dtype in zip(args, dtypes, strict=True)
        ]
        if op in _SCATTERS:  # Their code was traced for one type, so they are made afresh.
            results = [_SCATTERS[op](*arrays, params["dimension_numbers"], mode=params["mode"])]
        else:
            results = jaxprs.bind(eqn.primitive, params, arrays)
        return [
            standing_in(x) if is_key(x) else np.asarray(x).astype(working_dtype(x.dtype, bits))
            for x in results
        ]
