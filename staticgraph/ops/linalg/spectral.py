"""Singular values, and the eigenvalues of symmetric matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from staticgraph.ir import dims
from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import arange, or_zeros
from staticgraph.ops.elementwise import where
from staticgraph.ops.inference import expect
from staticgraph.ops.linalg.matrices import (
    LinAlgError,
    as_matrices,
    as_square,
    check_matrices,
    check_square,
    cubic,
    identity_like,
    leading_columns,
    per_column,
    routine,
)
from staticgraph.ops.operands import as_choice, as_value
from staticgraph.ops.reductions import max_or_zero
from staticgraph.ops.registry import OpLike
from staticgraph.ops.views import concat, slice_axis, with_last_axis

__all__ = ["eigh", "svd"]

_TIE = 16  # roundings of the largest value, within which two values count as one


def not_converged() -> LinAlgError:
    return LinAlgError("the matrix holds NaN or inf, or the iteration did not converge")


def _converged(factorise: Callable[[], Sequence[np.ndarray]], read: np.ndarray) -> Sequence[np.ndarray]:
    try:
        if np.isfinite(read).all():
            return factorise()
    except np.linalg.LinAlgError:
        pass
    raise not_converged()


def _reciprocal(gaps: Value, values: Value) -> Value:
    """Zero where a gap is lost in the rounding of the values: a smooth loss does not care how those vectors turn."""
    largest = with_last_axis(max_or_zero(abs(values), (values.ndim - 1,), keepdims=True))
    is_tie = abs(gaps) <= _TIE * float(np.finfo(values.dtype).eps) * largest
    return where(is_tie, 0, 1 / where(is_tie, 1, gaps))


def _signs(vectors: Value) -> Value:
    """For each column, the sign that makes its product with a fixed vector positive, so that all back ends agree."""
    weights = 1 / (as_value(arange(vectors.shape[-2]), vectors.dtype) + np.pi)
    return where((vectors * with_last_axis(weights)).sum(-2, keepdims=True) < 0, -1, as_value(1, vectors.dtype))


def _infer_svd(a: Spec, full_matrices: bool) -> list[Spec]:
    check_matrices(a)
    expect(isinstance(full_matrices, bool), "True or False for full_matrices", repr(full_matrices))
    *batch, rows, columns = a.shape
    rank = dims.minimum(rows, columns)
    shapes = [(rows, rows if full_matrices else rank), (rank,), (columns if full_matrices else rank, columns)]
    return [Spec((*batch, *shape), a.dtype) for shape in shapes]


def _svd_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Value]:
    (u, s, vh), rank = op.outputs, op.outputs[1].shape[-1]
    for_u, for_s, for_vh = or_zeros(cotangents, op.outputs)
    (u, for_u), (v, for_v) = leading_columns(u, for_u, rank), leading_columns(vh.mT, for_vh.mT, rank)
    if cotangents[0] is None and cotangents[2] is None:
        return [(u * per_column(for_s)) @ v.mT]
    left, right = u.mT @ for_u, v.mT @ for_v
    # The two bases turn together, which ties make arbitrary, and against each other, which they do not.
    together, against = left + right, left - right
    turns = (together - together.mT) * _reciprocal(per_column(s) - with_last_axis(s), s)
    turns = turns + (against - against.mT) * _reciprocal(per_column(s) + with_last_axis(s), s)
    scaled, inverse = u @ (turns / 2 + identity_like(turns) * per_column(for_s)), _reciprocal(per_column(s), s)
    if u.shape[-2] != rank:
        scaled = scaled + (for_u - u @ left) * inverse
    grad = scaled @ v.mT
    return [grad if v.shape[-2] == rank else grad + (u * inverse) @ (for_v - v @ right).mT]


SVD = routine(
    "svd", 2, infer=_infer_svd, compute=lambda a, full_matrices: _converged(lambda: np.linalg.svd(a, full_matrices), a),
    gradient=_svd_gradient, has_many_outputs=True, may_fail=True, flops=cubic(20),
)  # fmt: skip


class SVDResult(NamedTuple):
    U: Value
    S: Value
    Vh: Value


@overload
def svd(a: ValueLike, full_matrices: bool = True, compute_uv: Literal[True] = True) -> SVDResult: ...
@overload
def svd(a: ValueLike, full_matrices: bool = True, *, compute_uv: Literal[False]) -> Value: ...
@public
def svd(a: ValueLike, full_matrices: bool = True, compute_uv: bool = True) -> SVDResult | Value:
    """`U`, the singular values `S` from the largest down, and `Vh`, with `U * S @ Vh == a` if not `full_matrices`.

    Without `compute_uv` it gives `S` alone.

    >>> u, s, vh = sg.linalg.svd(a, full_matrices=False)
    """
    u, s, vh = SVD(as_matrices(a), full_matrices=bool(compute_uv and full_matrices))
    if not compute_uv:
        return s
    signs, rank, last = _signs(u), s.shape[-1], u.ndim - 1
    paired = slice_axis(signs, last, 0, rank)
    if vh.shape[-2] != rank:
        paired = concat([paired, slice_axis(_signs(vh.mT), last, rank, vh.shape[-2] - rank)], last)
    return SVDResult(u * signs, s, vh * paired.mT)


def _infer_eigh(a: Spec) -> list[Spec]:
    check_square(a)
    return [Spec(a.shape[:-1], a.dtype), a]


def _eigh_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Value]:
    (values, vectors), (for_values, for_vectors) = op.outputs, cotangents
    terms = [] if for_values is None else [vectors * per_column(for_values)]
    if for_vectors is not None:
        turns = vectors.mT @ for_vectors
        gaps = per_column(values) - with_last_axis(values)
        terms.append(vectors @ ((turns - turns.mT) / 2 * _reciprocal(gaps, values)))
    return [sum(terms[1:], terms[0]) @ vectors.mT]


_EIGH = routine(
    "eigh", 2, result_rank=1, infer=_infer_eigh, compute=lambda a: _converged(lambda: np.linalg.eigh(a), np.tril(a)),
    gradient=_eigh_gradient, has_many_outputs=True, may_fail=True, flops=cubic(9),
)  # fmt: skip


class EighResult(NamedTuple):
    eigenvalues: Value
    eigenvectors: Value


@public
def eigh(a: ValueLike, UPLO: str = "L") -> EighResult:
    """The eigenvalues from the least up, and the eigenvectors as columns.

    `a` is taken to be symmetric: only its lower ("L") or upper ("U") triangle is read, and its gradient is symmetric.

    >>> variances, directions = sg.linalg.eigh(covariance)
    """
    matrix = as_square(a)
    values, vectors = _EIGH(matrix if as_choice(UPLO, ("L", "U"), "UPLO") == "L" else matrix.mT)
    return EighResult(values, vectors * _signs(vectors))
