"""What the ops on batches of matrices share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import InvalidValueError
from staticgraph.ir.dims import Shape, Size, broadcast_shapes, may_equal
from staticgraph.ir.dtypes import FLOAT
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.axes import also_by_columns, over_leading_axes
from staticgraph.ops.creation import eye
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_float, check_dtypes, promote
from staticgraph.ops.products import as_rows
from staticgraph.ops.registry import Finiteness, GradientRule, Kind, OpDef, define
from staticgraph.ops.shapes import diagonal
from staticgraph.ops.views import slice_axis, sum_to, with_last_axis, with_shape, with_trailing_axes


class LinAlgError(InvalidValueError, np.linalg.LinAlgError):
    """A matrix that is singular, or not positive definite, where it must not be."""


def singular() -> LinAlgError:
    return LinAlgError("the matrix is singular")


def routine(name: str, *core_ranks: int, result_rank: int | None = None, solves: bool = False, **fields: Any) -> OpDef:
    """Define a primitive on the last `core_ranks[i]` axes of operand i. The axes before those broadcast.

    One that `solves` has right-hand sides as the columns of its last operand.
    """
    axes = over_leading_axes(*core_ranks, result_rank=result_rank)
    axes = also_by_columns(axes, len(core_ranks) - 1) if solves else axes
    return define(name, Kind.ROUTINE, axes=axes, **{"is_costly": True, **fields})


def gradient_carrier(name: str, first: Callable[..., Any], gradient: GradientRule, *core_ranks: int) -> OpDef:
    """Define a primitive that only gives its first operand a gradient, in terms of its others. `first` returns it.

    A result that comes from a factorisation is differentiated so: by an identity that reuses the factors, and not
    through the factors themselves, whose derivatives cost more and exist less often.
    """
    return routine(
        name, *core_ranks, infer=first, compute=first, gradient=gradient, is_identity=True, is_costly=False,
        finiteness=Finiteness(keeps_finite=True, passes_on=(0,)),
    )  # fmt: skip


def cubic(factor: float) -> Callable[[Op], int]:
    """The flops of a factorisation that takes `factor * n**3` for a square matrix."""
    return lambda op: op.operands[0].size * math.ceil(factor * min(map(typical, op.operands[0].shape[-2:])))


def quadratic(factor: int) -> Callable[[Op], int]:
    """The flops of a solver that takes `factor * n**2` for each column."""
    return lambda op: factor * op.outputs[0].size * op.outputs[0].shape[-2]


def check_matrices(a: Spec | Value) -> None:
    check_dtypes(FLOAT, a)
    expect(a.ndim >= 2, "a matrix, or a batch of them", a)


def check_square(a: Spec | Value) -> None:
    check_matrices(a)
    expect(may_equal(*a.shape[-2:]), "a square matrix, or a batch of them", a)


def solution_spec(a: Spec, b: Spec) -> Spec:
    check_square(a)
    expect(b.ndim >= 2 and may_equal(a.shape[-1], b.shape[-2]), "as many rows in b as in a", a, b)
    return Spec((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), check_dtypes(FLOAT, a, b))


def as_matrices(a: ValueLike) -> Value:
    check_matrices(matrices := as_float(a))
    return matrices


def as_square(a: ValueLike) -> Value:
    check_square(matrices := as_float(a))
    return matrices


def apply_solver(solver: Callable[[Value, Value], Value], a: ValueLike, b: ValueLike) -> Value:
    """`solver(a, b)` on a square `a` and columns `b`. As in NumPy, `b` is a vector only if it has one axis."""
    matrix, right = promote(a, b, floating=True)
    check_square(matrix)
    has_rows = right.ndim and may_equal(matrix.shape[-1], right.shape[-min(2, right.ndim)])
    expect(has_rows, "as many rows in b as in a; a batch of vectors is b[..., None]", matrix, right)
    x = solver(matrix, with_last_axis(right) if right.ndim == 1 else right)
    return with_shape(x, x.shape[:-1]) if right.ndim == 1 else x


def identity_like(a: Value) -> Value:
    return eye(a.shape[-1], dtype=a.dtype)


def diagonal_of(a: Value) -> Value:
    return diagonal(a, 0, -2, -1)


def per_column(vector: Value) -> Value:
    """In the form that scales a matrix's columns."""
    return with_shape(vector, (*vector.shape[:-1], 1, vector.shape[-1]))


def per_matrix(number: Value) -> Value:
    return with_trailing_axes(number, 2)


def outer_products(u: Value, v: Value, shape: Shape) -> Value:
    """`u @ v.mT`, summed over the batch down to `shape`."""
    if len(shape) == 2 and u.ndim > 2 and u.shape[:-2] == v.shape[:-2]:  # one product, and no matrix for each entry
        return as_rows(u.mT).mT @ as_rows(v.mT)
    return sum_to(u @ v.mT, shape)


def leading_columns(q: Value, g: Value, count: Size) -> tuple[Value, Value]:
    """The first columns of an orthogonal matrix, and their gradient.

    The others only complete the basis. They are taken to turn no more than they must, to stay orthogonal to these.
    """
    axis, others = q.ndim - 1, q.shape[-1] - count
    if others == 0:
        return q, g
    (q, rest), (g, for_rest) = ((slice_axis(x, axis, 0, count), slice_axis(x, axis, count, others)) for x in (q, g))
    return q, g - rest @ (for_rest.mT @ q)


def lapack(name: str, like: np.ndarray) -> Any:
    """SciPy's wrapper of a LAPACK routine, for the array's dtype."""
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(name, dtype=like.dtype)


def solve_each(solver: Callable[..., np.ndarray], matrices: Sequence[np.ndarray], b: np.ndarray) -> np.ndarray:
    """`solver(*matrices, b)` over a batch. The first of `matrices` is square, and the others have its batch."""
    own = matrices[0].shape[:-2]
    batch = np.broadcast_shapes(own, b.shape[:-2])
    x = np.empty((*batch, *b.shape[-2:]), b.dtype)
    if x.size and math.prod(own) == 1:  # one matrix for all the columns
        columns = np.moveaxis(b, -2, 0)
        solved = solver(*(m.reshape(m.shape[len(own) :]) for m in matrices), columns.reshape(len(columns), -1))
        x[...] = np.moveaxis(solved.reshape(columns.shape), 0, -2)
    elif x.size:
        spread = [np.broadcast_to(m, batch + m.shape[len(own) :]) for m in matrices] + [np.broadcast_to(b, x.shape)]
        for index in np.ndindex(batch):
            x[index] = solver(*(m[index] for m in spread))
    return x
