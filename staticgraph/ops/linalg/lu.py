"""General square systems, through one LU factorisation that their gradients reuse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.ir.dims import shapes_may_equal
from staticgraph.ir.dtypes import int32
from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import arange
from staticgraph.ops.elementwise import sign, where
from staticgraph.ops.inference import expect
from staticgraph.ops.linalg.matrices import (
    apply_solver,
    as_square,
    check_square,
    cubic,
    diagonal_of,
    gradient_carrier,
    identity_like,
    lapack,
    outer_products,
    per_matrix,
    quadratic,
    routine,
    singular,
    solution_spec,
    solve_each,
)
from staticgraph.ops.maths import log
from staticgraph.ops.registry import OpLike, no_gradient, per_input
from staticgraph.ops.views import sum_to

__all__ = ["inv", "slogdet", "solve"]


def _infer_factor(a: Spec) -> list[Spec]:
    check_square(a)
    return [a, Spec(a.shape[:-1], int32)]


def _compute_factor(a: np.ndarray) -> list[np.ndarray]:
    factors, pivots = np.empty(a.shape, a.dtype), np.empty(a.shape[:-1], int32)
    getrf = lapack("getrf", a)
    for index in np.ndindex(a.shape[:-2]) if a.size else ():
        factors[index].T[...], pivots[index], _ = getrf(a[index])
    return [factors, pivots + 1]


# As LAPACK's getrf leaves them: L and U in one matrix, stored by columns, and for each row in turn the row that it was
# swapped with, counted from 1. A singular matrix has a zero on the diagonal.
LU_FACTOR = routine(
    "lu_factor", 2, infer=_infer_factor, compute=_compute_factor, gradient=no_gradient, has_many_outputs=True,
    flops=cubic(2 / 3),
)  # fmt: skip


def _infer_solve(factors: Spec, pivots: Spec, b: Spec, transposed: bool) -> Spec:
    expect(pivots.dtype is int32 and shapes_may_equal(pivots.shape, factors.shape[:-1]), "their pivots", pivots)
    expect(isinstance(transposed, bool), "True or False for transposed", repr(transposed))
    return solution_spec(factors, b)


def _compute_solve(factors: np.ndarray, pivots: np.ndarray, b: np.ndarray, transposed: bool) -> np.ndarray:
    if b.size and not np.diagonal(factors, 0, -2, -1).all():
        raise singular()
    getrs, rows = lapack("getrs", b), pivots.clip(1, max(pivots.shape[-1], 1)) - 1  # they may come from a file
    return solve_each(lambda lu, swaps, b: getrs(lu.T, swaps, b, trans=int(transposed))[0], [factors, rows], b)


LU_SOLVE = routine(
    "lu_solve", 2, 1, 2, infer=_infer_solve, compute=_compute_solve, gradient=no_gradient, may_fail=True,
    flops=quadratic(2), solves=True,
)  # fmt: skip


def solve_factored(a: Value, b: Value, factors: Value, pivots: Value, transposed: bool = False) -> Value:
    """The solution for `a`, or for its transpose, given the factors of `a`."""
    x = LU_SOLVE(factors, pivots, b, transposed=transposed)
    return _SOLUTION(x, a, b, factors, pivots, transposed=transposed)


def _solution_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Value | None]:
    (_, a, b, factors, pivots), (x,), transposed = op.operands, op.outputs, op.attrs["transposed"]
    for_b = solve_factored(a, cotangents[0], factors, pivots, not transposed)
    u, v = (x, -for_b) if transposed else (-for_b, x)
    for_a = outer_products(u, v, a.shape) if wanted[1] else None
    return [None, for_a, sum_to(for_b, b.shape) if wanted[2] else None, None, None]


_SOLUTION = gradient_carrier(
    "solution", lambda x, a, b, factors, pivots, transposed: x, _solution_gradient, 2, 2, 2, 2, 1
)


@public
def solve(a: ValueLike, b: ValueLike) -> Value:
    """The `x` with `a @ x == b`. `b` is one vector, or matrices whose batch broadcasts. A singular `a` raises.

    >>> step = sg.linalg.solve(jacobian, residual)
    """
    return apply_solver(lambda a, b: solve_factored(a, b, *LU_FACTOR(a)), a, b)


@public
def inv(a: ValueLike) -> Value:
    """The inverse. A singular `a` raises. `solve(a, b)` is faster and more accurate than `inv(a) @ b`.

    >>> precision = sg.linalg.inv(covariance)
    """
    matrix = as_square(a)
    return solve_factored(matrix, identity_like(matrix), *LU_FACTOR(matrix))


def signed_diagonal(factors: Value, pivots: Value) -> Value:
    """The numbers whose product is the determinant."""
    diagonal = diagonal_of(factors)
    return where(pivots == arange(1, pivots.shape[-1] + 1), diagonal, -diagonal)


def _log_determinant_gradient(g: Value, out: Value, value: Value, a: Value, factors: Value, pivots: Value) -> Value:
    return sum_to(per_matrix(g) * solve_factored(a, identity_like(a), factors, pivots, transposed=True), a.shape)


_LOG_DETERMINANT = gradient_carrier(
    "log_determinant", lambda value, a, factors, pivots: value, per_input(None, _log_determinant_gradient), 0, 2, 2, 1
)


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


@public
def slogdet(a: ValueLike) -> SlogdetResult:
    """The determinant's sign and the log of its size, which does not overflow. A singular `a` gives 0 and -inf.

    >>> sign, logabsdet = sg.linalg.slogdet(weight)
    """
    matrix = as_square(a)
    factors, pivots = LU_FACTOR(matrix)
    terms = signed_diagonal(factors, pivots)
    return SlogdetResult(sign(terms).prod(-1), _LOG_DETERMINANT(log(abs(terms)).sum(-1), matrix, factors, pivots))
