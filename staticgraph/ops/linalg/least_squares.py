"""Least squares, through one singular value decomposition that its gradients reuse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.ir import dims
from staticgraph.ir.dtypes import int32
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.elementwise import stop_gradient, where
from staticgraph.ops.inference import expect
from staticgraph.ops.linalg.matrices import check_matrices, gradient_carrier, outer_products, per_matrix
from staticgraph.ops.linalg.spectral import SVD
from staticgraph.ops.operands import as_real, as_value, promote
from staticgraph.ops.reductions import max_or_zero
from staticgraph.ops.registry import OpLike
from staticgraph.ops.views import slice_axis, sum_to, with_last_axis, with_shape

__all__ = ["lstsq"]


def _fitted(a: Value, b: Value, u: Value, reciprocals: Value, v: Value) -> Value:
    """The pseudoinverse of `a` times `b`, given the singular vectors of `a` and its values' reciprocals."""
    return _FIT(v @ (with_last_axis(reciprocals) * (u.mT @ stop_gradient(b))), a, b, u, reciprocals, v)


def _gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Value | None]:
    """Golub and Pereyra's, which holds while the rank stays the same, whether or not singular values repeat."""
    (_, a, b, u, reciprocals, v), (x,), (g,) = op.operands, op.outputs, cotangents
    for_a, for_b = None, _fitted(a.mT, g, v, reciprocals, u)
    if wanted[1]:
        for_a = outer_products(-for_b, x, a.shape)
        # Two pseudoinverses in a row could overflow or underflow, so one's size moves to the residual.
        largest = per_matrix(max_or_zero(reciprocals, (reciprocals.ndim - 1,), keepdims=False))
        size = where(largest > 0, largest, 1)
        for_a = for_a + outer_products((b - a @ x) * size, _fitted(a, for_b / size, u, reciprocals, v), a.shape)
        for_a = for_a + outer_products(_fitted(a.mT, x, v, reciprocals, u), g - a.mT @ for_b, a.shape)
    return [None, for_a, sum_to(for_b, b.shape) if wanted[2] else None, None, None, None]


_FIT = gradient_carrier("least_squares", lambda x, a, b, u, reciprocals, v: x, _gradient, 2, 2, 2, 2, 1, 2)


@public
def lstsq(a: ValueLike, b: ValueLike, rcond: float | None = None) -> tuple[Value, Value, Value, Value]:
    """The shortest `x` that brings `a @ x` closest to `b`; the squared residuals; the rank; and the singular values.

    Those up to `rcond` times the largest count as zero; by default it is the rounding unit times the longer side.
    The residuals are empty unless `a` has more rows than columns, whatever its rank.

    >>> weights, *_ = sg.linalg.lstsq(features, targets)
    """
    matrix, right = promote(a, b, floating=True)
    check_matrices(matrix)
    rows, columns = matrix.shape[-2:]
    has_rows = right.ndim and dims.may_equal(rows, right.shape[-min(2, right.ndim)])
    expect(has_rows, "as many rows in b as in a", matrix, right)
    targets, eps = with_last_axis(right) if right.ndim == 1 else right, float(np.finfo(matrix.dtype).eps)
    if rcond is None:
        cutoff: ValueLike = eps * as_value(dims.maximum(rows, columns), matrix.dtype)
    else:
        cutoff = eps if as_real(rcond, "rcond") < 0 else rcond
    factors = SVD(matrix, full_matrices=False)
    u, s, vh = map(stop_gradient, factors)
    counts = s > cutoff * max_or_zero(s, (s.ndim - 1,), keepdims=True)
    x = _fitted(matrix, targets, u, where(counts, 1 / where(counts, s, 1), 0), vh.mT)
    residuals = ((targets - matrix @ x) ** 2).sum(-2)
    is_tall = dims.minimum(dims.maximum(rows - columns, 0), 1)
    residuals = slice_axis(residuals, residuals.ndim - 1, 0, residuals.shape[-1] * is_tall)
    return with_shape(x, x.shape[:-1]) if right.ndim == 1 else x, residuals, as_value(counts.sum(-1), int32), factors[1]
