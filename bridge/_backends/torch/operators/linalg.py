"""Linear algebra that has one answer. Factorisations such as QR may differ in their signs."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from bridge._backends.torch.operators.table import Array, Site, lowers

for _names, _function in {
    "linalg_inv inverse": jnp.linalg.inv,
    "linalg_det det": jnp.linalg.det,
    "linalg_slogdet slogdet": jnp.linalg.slogdet,
    "linalg_matrix_exp matrix_exp": jax.scipy.linalg.expm,
}.items():
    lowers(_names)(lambda site, x, function=_function: function(x))


@lowers("linalg_cholesky")
def _cholesky(site: Site, x: Array, upper: bool) -> Array:
    return jnp.linalg.cholesky(x, upper=upper, symmetrize_input=False)


@lowers("linalg_solve")
def _solve(site: Site, a: Array, b: Array, left: bool) -> Array:
    if b.ndim == 1 or b.shape == a.shape[:-1]:  # Vectors.
        return jnp.linalg.solve(a, b[..., None])[..., 0]
    return jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT


@lowers("linalg_solve_triangular")
def _solve_triangular(
    site: Site, a: Array, b: Array, upper: bool, left: bool, unitriangular: bool
) -> Array:
    a, b = (jnp.broadcast_to(x, (*site.shape[:-2], *x.shape[-2:])) for x in (a, b))
    return jax.lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )
