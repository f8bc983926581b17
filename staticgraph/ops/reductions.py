"""Sums, means and extremes along axes, and what every reducing primitive is defined with."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.ir.dims import Shape, maximum
from staticgraph.ir.dtypes import NUMBER, ORDERED, Category, int64, is_inexact, widest
from staticgraph.ir.value import Axes, Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.axes import REDUCING
from staticgraph.ops.elementwise import where
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_axes, as_inexact, as_value, check_axes, check_dtypes
from staticgraph.ops.registry import (
    EVERY,
    KEEPS_FINITE,
    PASSES_ON,
    Kind,
    OpDef,
    composite,
    define,
    holomorphic,
    one_per_input,
    per_input,
)
from staticgraph.ops.views import UNSLICE, spread, with_shape

__all__ = ["max", "mean", "min", "sum"]


def kept_shape(shape: Shape, axis: tuple[int, ...]) -> Shape:
    return tuple(1 if i in axis else size for i, size in enumerate(shape))


def reduced_shape(shape: Shape, axis: tuple[int, ...], keepdims: bool) -> Shape:
    return kept_shape(shape, axis) if keepdims else tuple(size for i, size in enumerate(shape) if i not in axis)


def reduction_attrs(x: Value, axis: Any, keepdims: bool) -> dict[str, Any]:
    if x.ndim == 0 and isinstance(axis, int | tuple | list) and axis in (0, -1, (0,), (-1,), [0], [-1]):
        axis = None
    return {"axis": tuple(sorted(as_axes(axis, x.ndim))), "keepdims": bool(keepdims)}


def reduction(
    name: str,
    accepts: Category,
    compute: Callable[..., Any],
    rule: Callable[..., Any],
    of_nothing: int | None,
    **fields: Any,
) -> OpDef:
    """Define a reducing primitive. `rule(g, out, x, axis)` gets `g` and `out` with the reduced axes kept."""

    def infer(x: Spec, axis: tuple[int, ...], keepdims: bool) -> Spec:
        check_axes(axis, x.ndim)
        expect(of_nothing is not None or 0 not in [x.shape[i] for i in axis], f"elements along the axes {axis}", x)
        return Spec(reduced_shape(x.shape, axis, keepdims), check_dtypes(accepts, x))

    def gradient(g: Value, out: Value, x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
        shape = kept_shape(x.shape, axis)
        return rule(with_shape(g, shape), lambda: with_shape(out, shape), x, axis)

    complete = per_input(gradient) if "linear_in" in fields else holomorphic(per_input(gradient))
    return define(
        name, Kind.REDUCTION, infer=infer, compute=compute, gradient=complete, axes=REDUCING,
        flops=one_per_input, of_nothing=of_nothing, **fields,
    )  # fmt: skip


_add_up: Callable[..., np.ndarray] = np.add.reduce


def _compute_sum(x: np.ndarray, axis: tuple[int, ...], keepdims: bool) -> np.ndarray:
    total = _add_up(x, axis, widest(x.dtype) if is_inexact(x.dtype) else x.dtype, keepdims=keepdims)
    # A sum of one term keeps -0.0, as the gradient does when a dim is known to be 1.
    return x.reshape(total.shape) if total.size == x.size else total.astype(x.dtype)


def _extreme_gradient(g: Value, out: Callable[[], Any], x: Value, axis: tuple[int, ...]) -> Value:
    chosen = (x == out()) | (x != x)
    return where(chosen, g / SUM(as_value(chosen, x.dtype), axis=axis, keepdims=True), 0)


SUM = reduction(
    "sum",
    NUMBER,
    _compute_sum,
    lambda g, out, x, axis: spread(g, x.shape),
    of_nothing=0,
    linear_in=(EVERY,),
    finiteness=PASSES_ON,
)
MAX = reduction("max", ORDERED, np.maximum.reduce, _extreme_gradient, of_nothing=None, finiteness=KEEPS_FINITE)
MIN = reduction("min", ORDERED, np.minimum.reduce, _extreme_gradient, of_nothing=None, finiteness=KEEPS_FINITE)


def max_or_zero(x: Value, axis: Any, keepdims: bool) -> Value:
    """`max`, except that it is 0 along axes with no elements, also if only a run finds them empty."""
    attrs = reduction_attrs(x, axis, keepdims)
    shape = tuple(maximum(size, 1) if i in attrs["axis"] else size for i, size in enumerate(x.shape))
    return MAX(x if shape == x.shape else UNSLICE(x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape), **attrs)


def widened(x: ValueLike) -> Value:
    """What sums and products count in: floats as they are, the rest as int64."""
    x = as_value(x)
    return x if is_inexact(x.dtype) else as_value(x, int64)


@public
def sum(x: ValueLike, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """The sum along an axis, a tuple of axes or all of them. Long float32 sums are accumulated in float64.

    >>> totals = sg.sum(x, axis=-1, keepdims=True)
    """
    x = widened(x)
    return SUM(x, **reduction_attrs(x, axis, keepdims))


@public
def max(x: ValueLike, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """The greatest element, or NaN if there is one. Ties share the gradient evenly."""
    x = as_value(x)
    return MAX(x, **reduction_attrs(x, axis, keepdims))


@public
def min(x: ValueLike, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """The least element, or NaN if there is one. Ties share the gradient evenly."""
    x = as_value(x)
    return MIN(x, **reduction_attrs(x, axis, keepdims))


def _mean_gradient(g: Value, out: Value, x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    return spread(with_shape(g, kept_shape(x.shape, axis)) / math.prod(x.shape[i] for i in axis), x.shape)


@composite("mean", gradient=per_input(_mean_gradient))
def _MEAN(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    total = SUM(
        as_value(x, widest(x.dtype)), axis=axis, keepdims=keepdims
    )  # so the mean of float32 copies is that number
    return as_value(total / math.prod(x.shape[i] for i in axis), x.dtype)


@public
def mean(x: ValueLike, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """The average along an axis, a tuple of axes or all of them.

    >>> per_channel = sg.mean(images, axis=(0, 2, 3))
    """
    x = as_inexact(x)
    return _MEAN(x, **reduction_attrs(x, axis, keepdims))
