"""NumPy's norms of vectors and matrices."""

from __future__ import annotations

import math

from staticgraph.ir.value import Axes, Value, ValueLike
from staticgraph.ops import statistics
from staticgraph.ops.apply import public
from staticgraph.ops.inference import expect
from staticgraph.ops.linalg.spectral import svd
from staticgraph.ops.operands import as_axes, as_value
from staticgraph.ops.reductions import kept_shape, max_or_zero
from staticgraph.ops.views import with_axes, with_shape

__all__ = ["norm"]


def _matrix_norm(a: Value, ord: float | str) -> Value:
    if ord in ("nuc", 2, -2):
        sizes = svd(a, compute_uv=False)
    else:
        expect(ord in (1, -1, math.inf, -math.inf), "'fro', 'nuc', 1, 2, inf or a negative of those for ord", repr(ord))
        sizes = statistics.norm(a, 1, -2 if ord in (1, -1) else -1)
    if isinstance(ord, str):
        return sizes.sum(-1)
    return max_or_zero(sizes, (sizes.ndim - 1,), keepdims=False) if ord > 0 else sizes.min(-1)


@public
def norm(x: ValueLike, ord: float | str | None = None, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """A vector norm along one axis, or a matrix norm along two. With no `ord`, the root of the sum of all squares.

    For matrices `ord` is "fro", "nuc", 1 (column sums), 2 (singular values), inf (row sums), or the negative of a
    number for the least in place of the greatest.

    >>> spectral = sg.linalg.norm(weight, 2)
    """
    value = as_value(x)
    axes = as_axes(axis, value.ndim)
    expect(len(axes) in (1, 2) or (ord is None and axis is None), "one axis or two", len(axes))
    if ord is None or (len(axes) == 2 and ord == "fro"):
        return statistics.norm(value, 2, axes, keepdims)
    if len(axes) == 1:
        return statistics.norm(value, ord, axes, keepdims)  # type: ignore[arg-type]
    result = _matrix_norm(with_axes(value, [*(i for i in range(value.ndim) if i not in axes), *axes]), ord)
    return with_shape(result, kept_shape(value.shape, axes)) if keepdims else result
