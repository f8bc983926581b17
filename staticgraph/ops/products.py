"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from staticgraph.ir.dims import broadcast_shapes, may_equal
from staticgraph.ir.dtypes import NUMBER, bool_, int64
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.axes import SUMMED, AxisRule, Split, over_leading_axes
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_value, check_dtypes, promote
from staticgraph.ops.registry import (
    PASSES_ON,
    Kind,
    composite,
    define,
    holomorphic,
    per_input,
)
from staticgraph.ops.views import move_axis, sum_to, with_shape

__all__ = ["dot", "linear", "matmul", "outer"]

_LONG_SUM = 4096


def _infer_matmul(a: Spec, b: Spec) -> Spec:
    expect(a.ndim >= 2 and b.ndim >= 2, "at least two axes in each operand", a, b)
    expect(may_equal(a.shape[-1], b.shape[-2]), "the first operand's columns to equal the second's rows", a, b)
    return Spec((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), check_dtypes(NUMBER, a, b))


def as_rows(x: Value) -> Value:
    """`x` as a matrix, with all the axes but the last merged."""
    return with_shape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _right_gradient(g: Value, out: Value, a: Value, b: Value) -> Value:
    if b.ndim == 2:  # one product over all rows, not a product per batch entry and then a sum
        return MATMUL(as_rows(a).mT, as_rows(g))
    return sum_to(MATMUL(a.mT, g), b.shape)


def _compute_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.shape[-1] > _LONG_SUM:  # NumPy adds a flipped or broadcast operand's terms one by one, and loses digits
        a, b = (x if min(x.strides[-2:]) > 0 else x.copy() for x in (a, b))
    return np.matmul(a, b)


def _matmul_splits(op: Op) -> Iterator[Split]:
    """By batch, by rows, by columns, and along the sum."""
    (a, b), (output,) = op.operands, op.outputs
    yield from over_leading_axes(2, 2).splits(op)
    if output.shape[-2] != 1:
        yield Split((a.ndim - 2, None), (output.ndim - 2,))
    if output.shape[-1] != 1:
        yield Split((None, b.ndim - 1), (output.ndim - 1,))
    yield Split((a.ndim - 1, b.ndim - 2), (SUMMED,))


MATMUL = define(
    "matmul", Kind.PRODUCT, infer=_infer_matmul, compute=_compute_matmul,
    axes=AxisRule(_matmul_splits, core_ranks=lambda op: (2, 2)),
    linear_in=((0,), (1,)), flops=lambda op: 2 * op.outputs[0].size * op.operands[0].shape[-1], is_costly=True,
    finiteness=PASSES_ON,
    gradient=holomorphic(per_input(lambda g, out, a, b: sum_to(MATMUL(g, b.mT), a.shape), _right_gradient)),
)  # fmt: skip


@public
def matmul(a: ValueLike, b: ValueLike) -> Value:
    """`a @ b`. Leading axes broadcast, and a vector is a row on the left and a column on the right."""
    a, b = promote(a, b)
    expect(a.ndim and b.ndim, "at least one axis in each operand", a, b)
    if a.dtype is bool_:
        return matmul(as_value(a, int64), as_value(b, int64)) != 0
    expect(
        may_equal(a.shape[-1], b.shape[-min(2, b.ndim)]), "the first operand's columns to equal the second's rows", a, b
    )
    product = MATMUL(
        with_shape(a, (1, *a.shape)) if a.ndim == 1 else a, with_shape(b, (*b.shape, 1)) if b.ndim == 1 else b
    )
    *batch, rows, columns = product.shape
    return with_shape(product, (*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)))


@composite("dot")
def _DOT(a: Value, b: Value) -> Value:
    if not a.ndim or not b.ndim:
        return a * b
    if b.ndim <= 2:
        return matmul(a, b)
    rest = (*b.shape[:-2], b.shape[-1])
    return with_shape(matmul(a, with_shape(move_axis(b, -2, 0), (b.shape[-2], math.prod(rest)))), a.shape[:-1] + rest)


@public
def dot(a: ValueLike, b: ValueLike) -> Value:
    """The sum of products over the last axis of `a` and the second last (or only) axis of `b`."""
    return _DOT(*promote(a, b))


_OUTER = composite("outer")(lambda a, b: with_shape(a, (a.size, 1)) * with_shape(b, (b.size,)))


@public
def outer(a: ValueLike, b: ValueLike) -> Value:
    """The matrix of each element of `a` times each element of `b`."""
    return _OUTER(*promote(a, b))


def _linear_bias_gradient(g: Value, out: Value, x: Value, weight: Value, bias: Value) -> Value:
    return sum_to(g, bias.shape)


@composite(
    "linear",
    axes=over_leading_axes(1, None, None),
    gradient=holomorphic(
        per_input(
            lambda g, out, x, weight, bias: matmul(g, weight.mT),
            lambda g, out, x, weight, bias: _right_gradient(g, out, x, weight),
            _linear_bias_gradient,
        )
    ),
)
def _LINEAR(x: Value, weight: Value, bias: Value) -> Value:
    expect(weight.ndim == 2, "a weight of shape [in,out]", weight)
    has_width = not x.ndim or may_equal(x.shape[-1], weight.shape[0])
    expect(has_width, f"an input of width {weight.shape[0]}, for a weight of {weight.spec}", x)
    fits = bias is None or bias.shape in ((), (1,)) or (bias.ndim == 1 and may_equal(bias.shape[0], weight.shape[1]))
    expect(fits, f"a bias of shape [{weight.shape[1]}]", bias)
    return matmul(x, weight) if bias is None else matmul(x, weight) + bias


@public
def linear(x: ValueLike, weight: ValueLike, bias: ValueLike | None = None) -> Value:
    """`x @ weight + bias`, with `weight` of shape [in, out]."""
    return _LINEAR(*promote(x, weight, optional=(bias,)))
