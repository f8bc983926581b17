"""Running sums and products. No gradient here divides, so zeros are safe at every order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.ir.dtypes import NUMBER, is_inexact, widest
from staticgraph.ir.value import Axes, Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.axes import ALONG_AXIS
from staticgraph.ops.control import scan
from staticgraph.ops.creation import ones, zeros
from staticgraph.ops.masking import weigh
from staticgraph.ops.operands import as_axis, check_axes, check_dtypes
from staticgraph.ops.reductions import reduction, reduction_attrs, widened
from staticgraph.ops.registry import (
    EVERY,
    PASSES_ON,
    Kind,
    OpDef,
    composite,
    define,
    holomorphic,
    one_per_input,
    per_input,
)
from staticgraph.ops.shapes import flip
from staticgraph.ops.views import CONCAT, inverse_permutation, move_axis, replaced, slice_axis, with_axes, with_shape

__all__ = ["cumprod", "cumsum", "prod"]


def _running(name: str, compute: Callable[..., Any], rule: Callable[..., Any], **fields: Any) -> OpDef:
    def infer(x: Spec, axis: int) -> Spec:
        check_axes((axis,), x.ndim)
        return Spec(x.shape, check_dtypes(NUMBER, x))

    gradient = per_input(rule) if "linear_in" in fields else holomorphic(per_input(rule))
    return define(
        name, Kind.CUMULATIVE, infer=infer, compute=compute, gradient=gradient, axes=ALONG_AXIS,
        flops=one_per_input, **fields,
    )  # fmt: skip


def _shifted(x: Value, axis: int) -> Value:
    """`x` moved one place up the axis, with ones coming in."""
    return slice_axis(CONCAT(ones(replaced(x.shape, axis, 1), x.dtype), x, axis=axis), axis, 0, x.shape[axis])


@composite("cumprod_grad")
def _CUMPROD_GRAD(g: Value, x: Value, y: Value, axis: int) -> Value:
    """The product before each element, times s[i] = g[i] + x[i + 1] * s[i + 1]."""

    def step(later: Value, row: tuple[Any, Any]) -> tuple[Value, Value]:
        total = row[0] + later
        return weigh(total, row[1]), total

    g, x = move_axis(g, axis, 0), move_axis(x, axis, 0)
    _, totals = scan(step, zeros(x.shape[1:], x.dtype), (g, x), reverse=True)
    return weigh(_shifted(y, axis), move_axis(totals, 0, axis))


_CUMSUM = _running(
    "cumsum",
    lambda x, axis: np.cumsum(x, axis, widest(x.dtype) if is_inexact(x.dtype) else x.dtype).astype(x.dtype),
    lambda g, out, x, axis: flip(_CUMSUM(flip(g, axis), axis=axis), axis),
    linear_in=(EVERY,),
)
_CUMPROD = _running(
    "cumprod", lambda x, axis: np.cumprod(x, axis, x.dtype), lambda g, out, x, axis: _CUMPROD_GRAD(g, x, out, axis=axis)
)


def _prod_gradient(g: Value, out: Value, x: Value, axis: tuple[int, ...]) -> Value:
    """The product of the others is the product of those before and those after."""
    rest = [i for i in range(x.ndim) if i not in axis]
    moved, last = with_axes(x, [*rest, *axis]), len(rest)
    lines = with_shape(moved, (*moved.shape[:last], math.prod(moved.shape[last:])))
    before, after = (_shifted(_CUMPROD(side, axis=last), last) for side in (lines, flip(lines, last)))
    others = with_shape(weigh(before, flip(after, last)), moved.shape)
    return weigh(g, with_axes(others, inverse_permutation([*rest, *axis])))


_PROD = reduction(
    "prod",
    NUMBER,
    lambda x, axis, keepdims: x.prod(axis, x.dtype, keepdims=keepdims),
    _prod_gradient,
    of_nothing=1,
    finiteness=PASSES_ON,
)


@public
def prod(x: ValueLike, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """The product along an axis, a tuple of axes or all of them."""
    x = widened(x)
    return _PROD(x, **reduction_attrs(x, axis, keepdims))


def _accumulate(op: OpDef, x: ValueLike, axis: int | None) -> Value:
    x = widened(x)
    if axis is None or x.ndim == 0:
        x = with_shape(x, (x.size,))
    return op(x, axis=as_axis(0 if axis is None else axis, x.ndim))


@public
def cumsum(x: ValueLike, axis: int | None = None) -> Value:
    """The running sum along an axis; without one, of the flattened `x`.

    >>> positions = sg.cumsum(velocities, axis=0)
    """
    return _accumulate(_CUMSUM, x, axis)


@public
def cumprod(x: ValueLike, axis: int | None = None) -> Value:
    """The running product along an axis; without one, of the flattened `x`."""
    return _accumulate(_CUMPROD, x, axis)
