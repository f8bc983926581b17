"""Triangular systems, and Cholesky factors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.inference import expect
from staticgraph.ops.linalg.matrices import (
    LinAlgError,
    apply_solver,
    as_square,
    check_square,
    cubic,
    identity_like,
    lapack,
    outer_products,
    quadratic,
    routine,
    singular,
    solution_spec,
    solve_each,
)
from staticgraph.ops.registry import OpLike, composite, per_input
from staticgraph.ops.shapes import tril, triu
from staticgraph.ops.views import sum_to

__all__ = ["cholesky", "solve_triangular"]


def _infer_solve(a: Spec, b: Spec, lower: bool) -> Spec:
    expect(isinstance(lower, bool), "True or False for lower", repr(lower))
    return solution_spec(a, b)


def _compute_solve(a: np.ndarray, b: np.ndarray, lower: bool) -> np.ndarray:
    def solve_one(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
        x, info = lapack("trtrs", a)(matrix.T, columns, lower=not lower, trans=1)
        if info:
            raise singular()
        return x

    return solve_each(solve_one, [a], b)


def _solve_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Value | None]:
    (a, b), (x,), lower = op.operands, op.outputs, op.attrs["lower"]
    for_b = SOLVE_TRIANGULAR(a.mT, cotangents[0], lower=not lower)
    for_a = (tril if lower else triu)(outer_products(-for_b, x, a.shape)) if wanted[0] else None
    return [for_a, sum_to(for_b, b.shape) if wanted[1] else None]


SOLVE_TRIANGULAR = routine(
    "solve_triangular", 2, 2, infer=_infer_solve, compute=_compute_solve, gradient=_solve_gradient, may_fail=True,
    linear_in=((1,),), flops=quadratic(1), solves=True,
)  # fmt: skip


@public
def solve_triangular(a: ValueLike, b: ValueLike, lower: bool = False) -> Value:
    """The `x` with `a @ x == b`, reading only the upper or the `lower` triangle of `a`. A zero on its diagonal raises.

    >>> whitened = sg.linalg.solve_triangular(sg.linalg.cholesky(covariance), y, lower=True)
    """
    return apply_solver(lambda a, b: SOLVE_TRIANGULAR(a, b, lower=lower), a, b)


def mirrored(a: Value) -> Value:
    """The symmetric matrix that has the lower triangle of `a`."""
    return tril(a) + tril(a, -1).mT


def not_positive_definite() -> LinAlgError:
    return LinAlgError("the matrix is not positive definite")


def _infer_cholesky(a: Spec) -> Spec:
    check_square(a)
    return a


def _compute_cholesky(a: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        raise not_positive_definite() from None


@composite("cholesky_gradient", flops=cubic(2 / 3))
def _CHOLESKY_GRADIENT(factor: Value, g: Value) -> Value:
    """For the lower triangle of the matrix, from the lower triangular `g` for its factor."""
    expect(factor.shape == g.shape, "a factor and its gradient", factor, g)
    left = SOLVE_TRIANGULAR(factor.mT, mirrored(factor.mT @ g), lower=False)
    both = SOLVE_TRIANGULAR(factor.mT, left.mT, lower=False)
    return tril(both) * (1 - identity_like(factor) / 2)


def _cholesky_gradient(g: Value, factor: Value, a: Value) -> Value:
    lower = _CHOLESKY_GRADIENT(factor, tril(g))
    return (lower + lower.mT) / 2


_CHOLESKY = routine(
    "cholesky", 2, infer=_infer_cholesky, compute=_compute_cholesky, gradient=per_input(_cholesky_gradient),
    may_fail=True, flops=cubic(1 / 3),
)  # fmt: skip


@public
def cholesky(a: ValueLike, *, upper: bool = False) -> Value:
    """The lower triangular `L` with `L @ L.mT == a`, or with `upper` its transpose. An indefinite `a` raises.

    `a` is taken to be symmetric: only that triangle is read, and its gradient is symmetric.

    >>> factor = sg.linalg.cholesky(covariance)
    """
    matrix = as_square(a)
    return _CHOLESKY(matrix.mT).mT if upper else _CHOLESKY(matrix)
