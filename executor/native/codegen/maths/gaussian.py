"""The tails of the normal distribution: each is a Gaussian times a slowly varying factor, so none loses digits."""

from __future__ import annotations

import math

from staticgraph.executor.native.codegen.llvm import Val
from staticgraph.executor.native.codegen.maths.coefficients import ERFC, ERFINV, ERFINV_TAIL, NDTR
from staticgraph.executor.native.codegen.maths.exponential import exp
from staticgraph.executor.native.codegen.maths.floats import (
    at_most,
    constant,
    exact_product,
    long_polynomial,
    magnitude,
    rarely,
    sqrt,
)
from staticgraph.executor.native.codegen.maths.logarithm import log

_VANISHED = 64  # beyond this every Gaussian here is 0
_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)


def _times_gaussian(factor: Val, x: Val, rate: float) -> Val:
    """factor * exp(-rate x^2) for a power of two `rate`. Rounding x^2 would cost as many ULP as it is large."""
    exponent, lost = exact_product(x, x * -rate)
    return x.fn.fma(factor, lost, factor) * exp(exponent)


def _slow_factor(x: Val, pivot: float, coefficients: dict[int, list[float]]) -> Val:
    reciprocal = 1 / (x + pivot)
    return long_polynomial(x.fn.fma(x, reciprocal, -0.5), coefficients[x.type.bits]) * reciprocal


def erfc(x: Val) -> Val:
    size = at_most(magnitude(x), _VANISHED)
    tail = _times_gaussian(_slow_factor(size, 2, ERFC), size, 1)
    return (x <= 0).select(2 - x.eq(0).select(1, tail), tail)


def ndtr(x: Val) -> Val:
    size = at_most(magnitude(x), _VANISHED)
    tail = _times_gaussian(_slow_factor(size, 3, NDTR), size, 0.5)
    return (x < 0).select(tail, 1 - tail)


def _factor_and_tail(x: Val) -> tuple[Val, Val]:
    """exp(x^2 / 2) ndtr(-|x|) and ndtr(-|x|), for any finite x."""
    factor = _slow_factor(magnitude(x), 3, NDTR)
    return factor, _times_gaussian(factor, at_most(magnitude(x), _VANISHED), 0.5)


def log_ndtr(x: Val) -> Val:
    factor, tail = _factor_and_tail(x)
    rest = 1 - tail
    lost = ((1 - rest) - tail) * (1 + tail)  # what rounding `rest` takes from its logarithm
    result = log((x < 0).select(factor, rest)) + (x < 0).select(x * -0.5 * x, lost)
    return x.eq(-math.inf).select(x, (x.eq(math.inf) | result.eq(0)).select(-0.0, result))


def inverse_mills(x: Val) -> Val:
    """The normal density over ndtr(x), which is the derivative of log_ndtr."""
    factor, tail = _factor_and_tail(x)
    peak = constant(x, _DENSITY_AT_ZERO)
    density = _times_gaussian(peak, at_most(magnitude(x), _VANISHED), 0.5)
    ratio = (x < 0).select(peak, density) / (x < 0).select(factor, 1 - tail)
    return (x < -(2.0**30)).select(-x, (x > _VANISHED).select(0, ratio))


def erfinv(x: Val) -> Val:
    bits = x.type.bits
    w = -log((1 - x) * (1 + x))

    def tail() -> Val:
        root = sqrt(w)
        return w.eq(math.inf).select(w, root * long_polynomial(1 / root - 9 / 32, ERFINV_TAIL[bits]))

    return x * rarely(w > 6, long_polynomial(w - 3, ERFINV[bits]), tail)
