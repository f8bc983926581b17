"""Draws from the gamma distribution, with gradients for its concentration.

The gradient is the implicit one (Figurnov et al., 2018): a draw moves so that its quantile stays as it is.
"""

from __future__ import annotations

import numpy as np

from staticgraph.ir.dims import Shape, as_shape, check_shape
from staticgraph.ir.dtypes import FLOAT, float64
from staticgraph.ir.value import DTypeLike, ShapeLike, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import iota_along
from staticgraph.ops.cumulative import cumprod
from staticgraph.ops.elementwise import abs, maximum, minimum, stop_gradient, where
from staticgraph.ops.gathering import REQUIRE
from staticgraph.ops.maths import exp, expm1, log, log1p, sqrt
from staticgraph.ops.operands import as_value
from staticgraph.ops.pointwise import pointwise
from staticgraph.ops.random import float_arguments, normal, uniform
from staticgraph.ops.reductions import min, sum
from staticgraph.ops.registry import Finiteness
from staticgraph.ops.special import digamma
from staticgraph.ops.views import check_broadcast, with_last_axis

__all__ = ["gamma"]

_PROPOSALS = 8  # each is refused less than one time in twenty; if all are, the draw is near the mode
_SERIES_TERMS = 20
_QUADRATURE_POINTS = 48
_NEGLIGIBLE = 40  # exp(-40) is below float64's precision


def _draws(concentration: Value, shape: Shape) -> Value:
    """Marsaglia and Tsang's method (2000). Below 1 it draws for the concentration plus 1, and shrinks the draw."""
    dtype, is_small, proposals = concentration.dtype, concentration < 1, (_PROPOSALS, *shape)
    d = where(is_small, concentration + 1, concentration) - 1 / 3
    z, turn = normal(proposals, dtype=dtype), iota_along(proposals, 0)
    step = z / sqrt(9 * d)
    excess = step * (3 + step * (3 + step))  # (1 + step)**3 - 1
    bound = z * z / 2 + d * (log1p(where(excess > -1, excess, 0)) - excess)
    is_accepted = (excess > -1) & (log(1 - uniform(proposals, dtype=dtype)) < bound)
    first = min(where(is_accepted, turn, _PROPOSALS), 0)
    draws = d * (1 + sum(where(turn == first, excess, 0), 0))
    shrunk = draws * (1 - uniform(shape, dtype=dtype)) ** (1 / concentration)
    return maximum(where(is_small, shrunk, draws), np.finfo(dtype).tiny)


def _slope_by_series(x: Value, a: Value) -> Value:
    """From the power series of the distribution function, for `x` up to 1."""
    x, rising = with_last_axis(x), with_last_axis(a) + np.arange(_SERIES_TERMS)
    return sum(cumprod(x / rising, -1) * (digamma(rising + 1) - log(x)), -1)


def _slope_by_quadrature(x: Value, a: Value) -> Value:
    """An integral over the tail that `x` is in, along `t = x * exp(u)`, for `x` from 1 on."""
    is_upper, near = x >= a, sqrt(2 * _NEGLIGIBLE / x) + _NEGLIGIBLE / x
    reach = minimum(_NEGLIGIBLE / abs(x - a), where(is_upper, log1p(near), near))
    end = stop_gradient(where(is_upper, reach, -reach))
    points, weights = np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
    u = with_last_axis(end) * ((points + 1) / 2)
    density = exp(with_last_axis(a) * u - with_last_axis(x) * expm1(u))
    return x * end * sum((with_last_axis(log(x) - digamma(a)) + u) * density * (weights / 2), -1)


def _concentration_gradient(g: Value, draws: Value, _: Value, concentration: Value) -> Value:
    x, a = as_value(draws, float64), as_value(concentration, float64)
    is_low = x < 1
    slope = where(is_low, _slope_by_series(where(is_low, x, 1), a), _slope_by_quadrature(where(is_low, 1, x), a))
    return g * as_value(slope, g.dtype)


_GAMMA_DRAWS = pointwise(
    "gamma_draws", 2, FLOAT, lambda draws, concentration: draws, None, _concentration_gradient,
    is_identity=True, finiteness=Finiteness(keeps_finite=True, passes_on=(0,)),
)  # fmt: skip


@public
def gamma(shape: ShapeLike, concentration: ValueLike, scale: ValueLike = 1, dtype: DTypeLike | None = None) -> Value:
    """Draws with a density proportional to `x**(concentration - 1) * exp(-x / scale)`, afresh at each run.

    Both parameters broadcast to `shape`, and have unbiased gradients.

    >>> precision = sg.gamma([chains], alpha, 1 / rate)
    """
    shape, (concentration, scale) = check_shape(as_shape(shape)), float_arguments(dtype, concentration, scale)
    for parameter in (concentration, scale):
        check_broadcast(parameter.shape, shape)
    concentration = REQUIRE(concentration, concentration > 0, message="expected a positive concentration")
    scale = REQUIRE(scale, scale >= 0, message="expected a scale of at least 0")
    draws = stop_gradient(_draws(stop_gradient(concentration), shape))
    return _GAMMA_DRAWS(draws, concentration) * scale
