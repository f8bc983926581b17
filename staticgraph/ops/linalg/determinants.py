"""The determinant, whose derivatives are finite at singular matrices too."""

from __future__ import annotations

import functools
import itertools
import operator

import numpy as np

from staticgraph.ir.dtypes import float64
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.comparisons import isfinite, isnan
from staticgraph.ops.control import cond
from staticgraph.ops.creation import arange, eye
from staticgraph.ops.elementwise import sign, stop_gradient, where
from staticgraph.ops.inference import expect
from staticgraph.ops.linalg.lu import LU_FACTOR, LU_SOLVE, signed_diagonal, slogdet, solve_factored
from staticgraph.ops.linalg.matrices import (
    as_square,
    diagonal_of,
    gradient_carrier,
    identity_like,
    per_column,
    per_matrix,
)
from staticgraph.ops.linalg.spectral import svd
from staticgraph.ops.maths import exp, log
from staticgraph.ops.operands import as_value
from staticgraph.ops.reductions import max_or_zero
from staticgraph.ops.registry import composite, per_input
from staticgraph.ops.shapes import pad_with_zeros, stack
from staticgraph.ops.views import concat, move_axis, slice_axis, spread, sum_to, with_shape

__all__ = ["det"]

_EXPANDED = (1, 2, 3)  # rows, for which the determinant is written out, and fuses with the ops around it
_NULLITY = 4  # up to which every derivative is exact; beyond it the first four are, and the others are taken as zero


def _expansion(rows: list[list[Value]]) -> Value:
    """Laplace's, along the first row."""
    if len(rows) == 1:
        return rows[0][0]
    terms = [x * _expansion([row[:j] + row[j + 1 :] for row in rows[1:]]) for j, x in enumerate(rows[0])]
    total = terms[0]
    for j, term in enumerate(terms[1:], 1):
        total = total - term if j % 2 else total + term
    return total


def _elements(a: Value) -> list[list[Value]]:
    expect(a.ndim >= 2 and a.shape[-2] == a.shape[-1] and a.shape[-1] in _EXPANDED, "small square matrices", a)
    return [[a[..., i, j] for j in range(a.shape[-1])] for i in range(a.shape[-1])]


def _expanded_gradient(g: Value, out: Value, a: Value) -> Value:
    """The batch stays the last axis in memory, so that each cofactor is written in whole vectors."""
    rows, size = _elements(a), a.shape[-1]
    if size == 1:
        return per_matrix(g)
    cofactors = [
        (-g if (i + j) % 2 else g) * _expansion([row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]])
        for i, j in itertools.product(range(size), repeat=2)
    ]
    return with_shape(move_axis(stack(cofactors), 0, -1), a.shape)


_EXPANDED_DET = composite("expanded_det", gradient=per_input(_expanded_gradient))(lambda a: _expansion(_elements(a)))


@functools.cache
def _minor_terms() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each cofactor of a small matrix and each of its terms: the rows and columns of its factors, and its sign."""
    orders = np.array(list(itertools.permutations(range(_NULLITY - 1))))
    others = np.array([np.delete(np.arange(_NULLITY), i) for i in range(_NULLITY)])
    parities = np.linalg.det(np.eye(_NULLITY - 1)[orders]).round()
    checkers = (-1.0) ** np.add.outer(np.arange(_NULLITY), np.arange(_NULLITY))
    return others[:, None, None, :], others[:, orders][None], checkers[..., None] * parities


def _small_cofactors(a: Value) -> Value:
    rows, columns, signs = _minor_terms()
    factors = [a[..., rows[..., i], columns[..., i]] for i in range(_NULLITY - 1)]
    return (functools.reduce(operator.mul, factors) * signs).sum(-1)


def _smooth_cofactors(a: Value) -> Value:
    """The cofactors, by a formula that never divides by one of the least singular values.

    In the basis of its singular vectors, which is held fixed, the matrix is [[P, Q], [R, T]] with those values in T.
    The cofactors are then a polynomial in the Schur complement of P. An identity in front makes room for T.
    """
    size = a.shape[-1]
    u, s, vh = svd(stop_gradient(where(isfinite(a), a, 0)))
    widths = [(0, 0)] * (a.ndim - 2) + [(_NULLITY, 0)] * 2
    front = eye(size + _NULLITY, dtype=a.dtype) * (arange(size + _NULLITY) < _NULLITY)
    whole = pad_with_zeros(u.mT @ a @ vh.mT, widths) + front
    (p, q), (r, t) = (
        [slice_axis(rows, a.ndim - 1, *span) for span in ((0, size), (size, _NULLITY))]
        for rows in (slice_axis(whole, a.ndim - 2, *span) for span in ((0, size), (size, _NULLITY)))
    )
    is_null = s <= np.finfo(a.dtype).eps ** 2 * max_or_zero(s, (s.ndim - 1,), keepdims=True)
    is_flat = per_matrix(is_null.sum(-1) > _NULLITY)
    p = where(is_flat, identity_like(a), p)
    inverse = solve_factored(p, identity_like(p), *LU_FACTOR(p))
    schur = t - r @ inverse @ q
    small = _small_cofactors(schur)
    corner = spread(eye(_NULLITY, dtype=a.dtype), t.shape)
    left, right = concat([-(r @ inverse).mT, corner], -2), concat([-(inverse @ q).mT, corner], -1)
    padded = pad_with_zeros(inverse.mT, [(before, after) for after, before in widths])
    cofactors = left @ small @ right + per_matrix((schur * small).sum((-2, -1)) / _NULLITY) * padded
    own = slice_axis(slice_axis(cofactors, a.ndim - 2, _NULLITY, size), a.ndim - 1, _NULLITY, size)
    scale = per_matrix(slogdet(u @ vh).sign * exp(slogdet(p).logabsdet))
    return where(is_flat, 0, scale * (u @ own @ vh))


# The first operand's value, and the second's gradient. Unless that gradient is taken, the second is never computed.
_DIFFERENTIATED_AS = gradient_carrier(
    "differentiated_as", lambda value, formula: value, per_input(None, lambda g, out, value, formula: g), 2, 2
)


def _gradient(g: Value, out: Value, value: Value, a: Value, factors: Value, pivots: Value) -> Value:
    determinant = per_matrix(value)
    regular = where(per_column(diagonal_of(factors)) == 0, identity_like(a), factors)
    quick = determinant * LU_SOLVE(regular, pivots, identity_like(a), transposed=True)
    is_sound = ((determinant != 0) & isfinite(quick)) | isnan(determinant)
    cofactors = cond(is_sound.all(), lambda: quick, lambda: _smooth_cofactors(stop_gradient(a)))
    return sum_to(per_matrix(g) * _DIFFERENTIATED_AS(cofactors, _smooth_cofactors(a)), a.shape)


_DETERMINANT = gradient_carrier(
    "determinant", lambda value, a, factors, pivots: value, per_input(None, _gradient), 0, 2, 2, 1
)


def _product(terms: Value) -> Value:
    """Along the last axis. Where it overflows or underflows on the way, it is taken through logarithms."""
    wide = as_value(terms, float64)
    direct = wide.prod(-1)
    by_logarithms = sign(wide).prod(-1) * exp(log(abs(wide)).sum(-1))
    return as_value(where(isfinite(direct) & (direct != 0), direct, by_logarithms), terms.dtype)


@public
def det(a: ValueLike) -> Value:
    """The determinant. Its gradient is finite at a singular matrix too. For large matrices see `slogdet`.

    >>> volumes = sg.linalg.det(edges) / 6
    """
    matrix = as_square(a)
    if matrix.shape[-2] == matrix.shape[-1] and matrix.shape[-1] in _EXPANDED:
        return as_value(_EXPANDED_DET(as_value(matrix, float64)), matrix.dtype)  # which holds float32's products
    factors, pivots = LU_FACTOR(matrix)
    return _DETERMINANT(_product(signed_diagonal(factors, pivots)), matrix, factors, pivots)
