"""The QR factorisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from staticgraph.ir import dims
from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import or_zeros
from staticgraph.ops.inference import expect
from staticgraph.ops.linalg.matrices import as_matrices, check_matrices, cubic, leading_columns, routine
from staticgraph.ops.linalg.triangular import SOLVE_TRIANGULAR, mirrored
from staticgraph.ops.operands import as_choice
from staticgraph.ops.registry import OpLike
from staticgraph.ops.views import concat, slice_axis

__all__ = ["qr"]


def _infer(a: Spec, complete: bool) -> list[Spec]:
    check_matrices(a)
    expect(isinstance(complete, bool), "True or False for complete", repr(complete))
    *batch, rows, columns = a.shape
    inner = rows if complete else dims.minimum(rows, columns)
    return [Spec((*batch, rows, inner), a.dtype), Spec((*batch, inner, columns), a.dtype)]


def _gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Value]:
    """With more columns than rows, a = [x, y] and r = [square, q.mT @ y]."""
    (a,), (q, r), last = op.operands, op.outputs, op.operands[0].ndim - 1
    for_q, for_r = or_zeros(cotangents, op.outputs)
    rank = dims.minimum(*a.shape[-2:])
    extra = a.shape[-1] - rank
    q, for_q = leading_columns(q, for_q, rank)
    r, for_r = (slice_axis(matrix, last - 1, 0, rank) for matrix in (r, for_r))
    square, for_square = (slice_axis(matrix, last, 0, rank) for matrix in (r, for_r))
    parts = []
    if extra != 0:
        y, for_rest = (slice_axis(matrix, last, rank, extra) for matrix in (a, for_r))
        for_q, parts = for_q + y @ for_rest.mT, [q @ for_rest]
    scaled = for_q + q @ mirrored(square @ for_square.mT - for_q.mT @ q)
    return [concat([SOLVE_TRIANGULAR(square, scaled.mT, lower=False).mT, *parts], last)]


_QR = routine(
    "qr", 2, infer=_infer, compute=lambda a, complete: np.linalg.qr(a, "complete" if complete else "reduced"),
    gradient=_gradient, has_many_outputs=True, flops=cubic(8 / 3),
)  # fmt: skip


class QRResult(NamedTuple):
    Q: Value
    R: Value


@overload
def qr(a: ValueLike, mode: Literal["reduced", "complete"] = "reduced") -> QRResult: ...
@overload
def qr(a: ValueLike, mode: Literal["r"]) -> Value: ...
@public
def qr(a: ValueLike, mode: str = "reduced") -> QRResult | Value:
    """`Q` with orthonormal columns and upper triangular `R`, with `Q @ R == a`.

    "complete" makes `Q` square, and "r" gives `R` alone. The gradient needs the leading columns to be independent.

    >>> q, r = sg.linalg.qr(a)
    """
    mode = as_choice(mode, ("reduced", "complete", "r"), "mode")
    result = QRResult(*_QR(as_matrices(a), complete=mode == "complete"))
    return result.R if mode == "r" else result
