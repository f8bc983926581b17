"""Factorisations and solvers. XLA gives NaN where LAPACK reports a failure, so the failures are looked for."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.lax import linalg

from staticgraph.executor.xla.rule import Checked, Rule
from staticgraph.ops.linalg.matrices import singular
from staticgraph.ops.linalg.spectral import not_converged
from staticgraph.ops.linalg.triangular import not_positive_definite


def _diagonal(a: Array) -> Array:
    return jnp.diagonal(a, 0, -2, -1)


def _triangular_solve(a: Array, b: Array, **form: bool) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return linalg.triangular_solve(a, b, left_side=True, **form)


def _solve_triangular(a: Array, b: Array, lower: bool) -> Checked:
    return Checked(_triangular_solve(a, b, lower=lower), (_diagonal(a) == 0).any(), lambda _: singular())


def _cholesky(a: Array) -> Checked:
    """A NaN in the matrix passes into its factor, as on the other back ends."""
    factor = linalg.cholesky(a, symmetrize_input=False)
    is_indefinite = jnp.isnan(_diagonal(factor)).any(-1) & jnp.isfinite(jnp.tril(a)).all((-2, -1))
    return Checked(factor, is_indefinite.any(), lambda _: not_positive_definite())


def _lu_factor(a: Array) -> list[Array]:
    factors, pivots, _ = linalg.lu(a)
    return [factors.mT, pivots + 1]


def _lu_solve(factors: Array, pivots: Array, b: Array, transposed: bool) -> Checked:
    size, lu = pivots.shape[-1], factors.mT
    order = linalg.lu_pivots_to_permutation(pivots.clip(1, size) - 1, size)

    def reordered(x: Array, rows: Array) -> Array:
        x, rows = jnp.broadcast_arrays(x, rows[..., None])
        return jnp.take_along_axis(x, rows[..., :1], -2)

    if transposed:
        x = _triangular_solve(
            lu,
            _triangular_solve(lu, b, lower=False, transpose_a=True),
            lower=True,
            unit_diagonal=True,
            transpose_a=True,
        )
        x = reordered(x, jnp.argsort(order))
    else:
        x = _triangular_solve(
            lu, _triangular_solve(lu, reordered(b, order), lower=True, unit_diagonal=True), lower=False
        )
    return Checked(x, (_diagonal(lu) == 0).any(), lambda _: singular())


def _spectrum(factorise: Rule, a: Array, values_at: int) -> Checked:
    """LAPACK may never return from a matrix that is not finite, so it is given zeros instead."""
    is_finite = jnp.isfinite(a).all()
    results = factorise(jnp.where(is_finite, a, 0))
    return Checked(results, ~is_finite | jnp.isnan(results[values_at]).any(), lambda _: not_converged())


RULES: dict[str, Rule] = {
    "solve_triangular": _solve_triangular,
    "cholesky": _cholesky,
    "lu_factor": _lu_factor,
    "lu_solve": _lu_solve,
    "qr": lambda a, complete: linalg.qr(a, full_matrices=complete),
    "svd": lambda a, full_matrices: _spectrum(lambda x: linalg.svd(x, full_matrices=full_matrices), a, 1),
    "eigh": lambda a: _spectrum(lambda x: linalg.eigh(x, symmetrize_input=False)[::-1], jnp.tril(a), 0),
}
