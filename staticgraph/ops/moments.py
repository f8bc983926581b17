"""Sums of squares that neither overflow nor underflow where their root fits.

Squares of float32 are summed in float64, which holds them all. float64 is first brought into range by a power of two,
which is 1 for all but extreme values, and is exact.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from staticgraph.ir import dims
from staticgraph.ir.dtypes import float64
from staticgraph.ir.value import Value
from staticgraph.ops.comparisons import isfinite
from staticgraph.ops.elementwise import abs, maximum, stop_gradient, where
from staticgraph.ops.masking import MASKED_SQUARE, weigh
from staticgraph.ops.maths import rsqrt, sqrt
from staticgraph.ops.operands import as_value
from staticgraph.ops.reductions import SUM, kept_shape, max_or_zero, mean
from staticgraph.ops.registry import composite, per_input
from staticgraph.ops.views import SLICE

_LARGE, _RESCALE = 1e100, 2.0**600


class Scaled(NamedTuple):
    """A float64 `value` that stands for `value / scale`. The scale has no gradient."""

    value: Value
    scale: Value | int


def rescaled(x: Value, axis: tuple[int, ...], least: float = 0) -> Scaled:
    """`x` in float64, with each line scaled so that its squares, and that of `least`, can be summed."""
    if x.dtype is not float64:
        return Scaled(as_value(x, float64), 1)
    top = maximum(max_or_zero(abs(stop_gradient(x)), axis, keepdims=True), least)
    one = as_value(1, float64)
    scale = where(top > _LARGE, 1 / _RESCALE, where((top < 1 / _LARGE) & (top > 0), _RESCALE, one))
    return Scaled(x * scale, scale)


def unscaled(x: Value, scale: Value | int) -> Value:
    return x * (1 / scale) if isinstance(scale, Value) else x  # XLA would merge two divisions, and overflow


def sum_of_squares(x: Value, axis: tuple[int, ...]) -> Value:
    return SUM(MASKED_SQUARE(x), axis=axis, keepdims=True)


def deviations(x: Value, axis: tuple[int, ...]) -> Value:
    """float64 less its mean. A second look at the mean takes out its rounding, so a constant gives exactly 0."""
    rest = x - mean(x, axis, keepdims=True)
    return rest - mean(rest, axis, keepdims=True)


def guarded_power(x: Value, exponent: float, is_smooth_at_zero: bool = False) -> Value:
    """`x ** exponent` of a magnitude, whose gradient is 0 at 0, and also wherever its cotangent is 0."""
    is_regular = isfinite(x) if is_smooth_at_zero else isfinite(x) & (x != 0)
    safe, fixed = where(is_regular, x, 1), stop_gradient(x)
    regular = sqrt(safe) if exponent == 0.5 else safe**exponent
    return where(is_regular, regular, weigh(x, fixed) if exponent > 0 else 1 / fixed)


def euclidean_norm(x: Value, axis: tuple[int, ...]) -> Value:
    """In float64, with the axes kept."""
    wide, scale = rescaled(x, axis)
    return unscaled(guarded_power(sum_of_squares(wide, axis), 0.5), scale)


def _count(x: Value, axis: tuple[int, ...]) -> int:
    return math.prod(x.shape[i] for i in axis)


def _mean_square_gradient(g: Value, out: Value, x: Value, axis: tuple[int, ...]) -> Value:
    return weigh(g * 2 / _count(x, axis), x)


@composite("mean_square", gradient=per_input(_mean_square_gradient))
def MEAN_SQUARE(x: Value, axis: tuple[int, ...]) -> Value:
    """In the dtype of `x`, with the axes kept."""
    wide, scale = rescaled(x, axis)
    return as_value(unscaled(unscaled(sum_of_squares(wide, axis) / _count(x, axis), scale), scale), x.dtype)


def inverse_rms(x: Value, axis: tuple[int, ...], eps: float) -> Value:
    """`rsqrt(mean(x**2) + eps)` in the dtype of `x`, with the axes kept."""
    wide, scale = rescaled(x, axis, least=math.sqrt(max(eps, 0)))
    return as_value(rsqrt(mean(wide.square(), axis, keepdims=True) + eps * scale * scale) * scale, x.dtype)


class Moments(NamedTuple):
    """What normalising `x` along some axes takes, in its dtype and with those axes kept."""

    mean: Value
    centred: Value  # exactly 0 for a constant
    variance: Value
    factor: Value  # rsqrt(variance + eps), also where the variance does not fit


def moments(x: Value, axis: tuple[int, ...], eps: float) -> Moments:
    if x.dtype is float64:
        centred = deviations(x, axis)
        variance = MEAN_SQUARE(centred, axis=axis)
        return Moments(mean(x, axis, keepdims=True), centred, variance, inverse_rms(centred, axis, eps))
    centre, variance = wide_moments(x, axis)
    centre = as_value(centre, x.dtype)
    return Moments(centre, x - centre, as_value(variance, x.dtype), as_value(rsqrt(variance + eps), x.dtype))


def wide_moments(x: Value, axis: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the variance of float32, in float64 and with the axes kept."""
    # One pass in float64 costs what two in float32 do. Counting from the first element keeps it from cancelling.
    sizes = tuple(dims.minimum(size, 1) if i in axis else size for i, size in enumerate(x.shape))
    first = SLICE(x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, sizes=sizes)
    if sizes != kept_shape(x.shape, axis):  # there may be none
        first = SUM(first, axis=axis, keepdims=True)
    origin = as_value(stop_gradient(first), float64)
    offsets = as_value(x, float64) - origin
    shift = mean(offsets, axis, keepdims=True)
    return origin + shift, mean(offsets.square(), axis, keepdims=True) - shift.square()
