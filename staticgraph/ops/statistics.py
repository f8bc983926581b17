"""Reductions that are built from sums and extremes."""

from __future__ import annotations

import math

import numpy as np

from staticgraph.ir import dims
from staticgraph.ir.dtypes import float64, is_complex, is_float
from staticgraph.ir.value import Axes, Value, ValueLike
from staticgraph.ops.activations import softmax_gradient
from staticgraph.ops.apply import public
from staticgraph.ops.comparisons import as_bool, isfinite
from staticgraph.ops.creation import iota_along
from staticgraph.ops.elementwise import abs, stop_gradient, where
from staticgraph.ops.inference import expect
from staticgraph.ops.masking import MASKED_ABS, MASKED_SQUARE, weigh
from staticgraph.ops.maths import exp, hypot, log
from staticgraph.ops.moments import (
    Scaled,
    deviations,
    euclidean_norm,
    guarded_power,
    rescaled,
    sum_of_squares,
    unscaled,
)
from staticgraph.ops.operands import as_axis, as_float, as_inexact, as_real, as_value
from staticgraph.ops.reductions import MAX, MIN, SUM, kept_shape, max_or_zero, reduced_shape, reduction_attrs
from staticgraph.ops.registry import OpDef, composite, per_input
from staticgraph.ops.roots import smooth_power
from staticgraph.ops.views import with_shape

__all__ = ["all", "any", "argmax", "argmin", "logsumexp", "norm", "std", "var"]


def _position_of(extreme: OpDef, x: Value, axis: int | None, keepdims: bool) -> Value:
    lines = with_shape(x, (x.size,)) if axis is None or x.ndim == 0 else x
    along = as_axis(axis or 0, lines.ndim)
    is_best = lines == extreme(lines, axis=(along,), keepdims=True)
    if is_float(x.dtype):
        is_best = is_best | (lines != lines)
    first = MIN(where(is_best, iota_along(lines.shape, along), lines.shape[along]), axis=(along,), keepdims=False)
    return with_shape(first, reduced_shape(x.shape, **reduction_attrs(x, axis, keepdims)))


_ARGMAX = composite("argmax")(lambda x, axis, keepdims: _position_of(MAX, x, axis, keepdims))
_ARGMIN = composite("argmin")(lambda x, axis, keepdims: _position_of(MIN, x, axis, keepdims))


@public
def argmax(x: ValueLike, axis: int | None = None, keepdims: bool = False) -> Value:
    """The index of the first greatest element, or of the first NaN; without an axis, in the flattened `x`.

    >>> predicted = sg.argmax(logits, axis=-1)
    """
    x = as_value(x)
    return _ARGMAX(x, axis=None if axis is None else as_axis(axis, x.ndim or 1), keepdims=bool(keepdims))


@public
def argmin(x: ValueLike, axis: int | None = None, keepdims: bool = False) -> Value:
    """The index of the first least element, or of the first NaN; without an axis, in the flattened `x`."""
    x = as_value(x)
    return _ARGMIN(x, axis=None if axis is None else as_axis(axis, x.ndim or 1), keepdims=bool(keepdims))


# Counting, unlike `max`, has an answer for no elements.
_ANY = composite("any")(lambda x, **attrs: SUM(as_bool(x).astype("int64"), **attrs) != 0)
_ALL = composite("all")(lambda x, **attrs: ~_ANY(~as_bool(x), **attrs))


@public
def any(x: ValueLike, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """Whether some element is nonzero."""
    x = as_value(x)
    return _ANY(x, **reduction_attrs(x, axis, keepdims))


@public
def all(x: ValueLike, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """Whether every element is nonzero."""
    x = as_value(x)
    return _ALL(x, **reduction_attrs(x, axis, keepdims))


def _scaled_variance(x: Value, axis: tuple[int, ...], ddof: float) -> Scaled:
    """The variance of `x * scale`, with the axes kept."""
    count = math.prod(x.shape[i] for i in axis)
    freedom = dims.maximum(count - int(ddof), 0) if ddof % 1 == 0 else (as_value(count, float64) - ddof).clip(0)
    wide, scale = rescaled(x, axis)
    return Scaled(sum_of_squares(deviations(wide, axis), axis) / freedom, scale)


def _as_reduced(kept: Value, x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    """A result that has kept its axes, in the shape and dtype that the reduction of `x` has."""
    return with_shape(as_value(kept, x.dtype), reduced_shape(x.shape, axis, keepdims))


@composite("var")
def _VAR(x: Value, axis: tuple[int, ...], keepdims: bool, ddof: float) -> Value:
    variance, scale = _scaled_variance(x, axis, ddof)
    return _as_reduced(unscaled(unscaled(variance, scale), scale), x, axis, keepdims)


@composite("std", squared=_VAR)
def _STD(x: Value, axis: tuple[int, ...], ddof: float, keepdims: bool) -> Value:
    variance, scale = _scaled_variance(x, axis, ddof)
    return _as_reduced(unscaled(guarded_power(variance, 0.5), scale), x, axis, keepdims)


@public
def var(x: ValueLike, axis: Axes | None = None, keepdims: bool = False, *, ddof: float = 0) -> Value:
    """The sum of squared deviations from the mean, over the number of elements less `ddof`.

    >>> unbiased = sg.var(x, axis=0, ddof=1)
    """
    x = as_inexact(x)
    if is_complex(x.dtype):
        return var(x.real, axis, keepdims, ddof=ddof) + var(x.imag, axis, keepdims, ddof=ddof)
    return _VAR(x, **reduction_attrs(x, axis, keepdims), ddof=as_real(ddof, "ddof"))


@public
def std(x: ValueLike, axis: Axes | None = None, keepdims: bool = False, *, ddof: float = 0) -> Value:
    """The square root of `var`. Where it is 0, so is its gradient."""
    x = as_inexact(x)
    if is_complex(x.dtype):
        return hypot(std(x.real, axis, keepdims, ddof=ddof), std(x.imag, axis, keepdims, ddof=ddof))
    return _STD(x, **reduction_attrs(x, axis, keepdims), ddof=as_real(ddof, "ddof"))


def _exponentials(x: Value, axis: tuple[int, ...]) -> tuple[Value, Value, Value]:
    """`exp(x - top)`, its sum and `top`. A line of nothing but -inf gives zeros, and 1 for their sum."""
    top = stop_gradient(max_or_zero(x, axis, keepdims=True))
    terms = exp(x - where(isfinite(top), top, 0))
    return terms, where(top == -np.inf, 1, SUM(terms, axis=axis, keepdims=True)), top


@composite("logsumexp_shares", gradient=per_input(lambda g, out, x, axis: softmax_gradient(g, out, axis)))
def _SHARES(x: Value, axis: tuple[int, ...]) -> Value:
    terms, total, _ = _exponentials(x, axis)
    return terms * (1 / total)


def _logsumexp_gradient(g: Value, out: Value, x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    return weigh(with_shape(g, kept_shape(x.shape, axis)), _SHARES(x, axis=axis))


@composite("logsumexp", gradient=per_input(_logsumexp_gradient))
def _LOGSUMEXP(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    _, total, top = _exponentials(x, axis)
    return _as_reduced(log(total) + top, x, axis, keepdims)


@public
def logsumexp(x: ValueLike, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """`log(sum(exp(x)))`, without overflow. A line of nothing but -inf gives -inf, and gets no gradient.

    >>> log_partition = sg.logsumexp(logits, axis=-1)
    """
    x = as_float(x)
    return _LOGSUMEXP(x, **reduction_attrs(x, axis, keepdims))


def _squared_norm(x: Value, ord: float, axis: tuple[int, ...], keepdims: bool) -> Value | None:
    return SUM(smooth_power(MASKED_SQUARE(x), x, 2), axis=axis, keepdims=keepdims) if ord == 2 else None


@composite("norm", squared=_squared_norm)
def _NORM(x: Value, ord: float, axis: tuple[int, ...], keepdims: bool) -> Value:
    expect(not math.isnan(ord), "a number for ord", ord)
    attrs = {"axis": axis, "keepdims": keepdims}
    if ord == 1:
        return SUM(MASKED_ABS(x), **attrs)
    if math.isinf(ord):
        return max_or_zero(MASKED_ABS(x), axis, keepdims) if ord > 0 else MIN(MASKED_ABS(x), **attrs)
    if ord == 0:
        return SUM(as_value(x != 0, x.dtype), **attrs)
    return _as_reduced(euclidean_norm(x, axis) if ord == 2 else _power_norm(x, ord, axis), x, axis, keepdims)


def _power_norm(x: Value, ord: float, axis: tuple[int, ...]) -> Value:
    """In units of the element that weighs most, so that no power overflows."""
    x, is_even = as_value(x, float64), ord > 0 and ord % 2 == 0
    size = abs(stop_gradient(x))
    unit = max_or_zero(size, axis, keepdims=True) if ord > 0 else -max_or_zero(-size, axis, keepdims=True)
    unit = where(isfinite(unit) & (unit > 0), unit, 1)
    terms = guarded_power((x if is_even else MASKED_ABS(x)) / unit, ord, is_smooth_at_zero=is_even)
    return guarded_power(SUM(terms, axis=axis, keepdims=True), 1 / ord) * unit


@public
def norm(x: ValueLike, ord: float = 2, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """The vector norm `sum(abs(x) ** ord) ** (1 / ord)` over the axes, whose gradient at 0 is 0.

    `ord` may also be 0 (the count of nonzero elements), inf or -inf.

    >>> lengths = sg.norm(x, axis=-1)
    """
    x = as_inexact(x)
    x = abs(x) if is_complex(x.dtype) else x
    return _NORM(x, ord=as_real(ord, "ord"), **reduction_attrs(x, axis, keepdims))
