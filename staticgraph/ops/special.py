"""The gamma function's family and the tails of the normal distribution, with SciPy's values."""

from __future__ import annotations

import functools
import math

import numpy as np

from staticgraph.ir.dtypes import FLOAT, float64
from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.comparisons import isinf
from staticgraph.ops.elementwise import where
from staticgraph.ops.inference import expect
from staticgraph.ops.maths import exp, log, scipy_special, unary
from staticgraph.ops.operands import as_float, as_int, check_dtypes, promote
from staticgraph.ops.pointwise import define_pointwise, pointwise
from staticgraph.ops.registry import KEEPS_FINITE, PASSES_ON, composite, per_input

__all__ = ["digamma", "erfc", "erfinv", "lgamma", "log_ndtr", "ndtr", "polygamma", "xlogy"]


def normal_density(x: Value) -> Value:
    return exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))


erfc = unary(
    "erfc",
    "`1 - erf(x)`, exact for large `x`.",
    lambda x: scipy_special().erfc(x),
    lambda g, y, x: g * (-2 / math.sqrt(math.pi) * exp(-x * x)),
    KEEPS_FINITE,
)
erfinv = unary(
    "erfinv",
    "The inverse of `erf`.",
    lambda x: np.copysign(scipy_special().erfinv(x), x),  # SciPy drops the sign of a zero
    lambda g, y, x: g * (math.sqrt(math.pi) / 2 * exp(y * y)),
    PASSES_ON,
)
ndtr = unary(
    "ndtr",
    "The standard normal distribution function, exact in its lower tail.",
    lambda x: scipy_special().ndtr(x),
    lambda g, y, x: g * normal_density(x),
    KEEPS_FINITE,
)
log_ndtr = unary(
    "log_ndtr",
    "`log(ndtr(x))`, exact in both tails.",
    lambda x: scipy_special().log_ndtr(x),
    lambda g, y, x: g * _INVERSE_MILLS(x),
)


@functools.cache
def _lgamma_series() -> list[float]:
    """Of lgamma(2 + t) / t, from the highest power down. It reaches float64's last digit at |t| = 3/4."""
    return [*((-1) ** k * scipy_special().zetac(k) / k for k in range(40, 1, -1)), 1 - np.euler_gamma]


def _compute_lgamma(x: np.ndarray) -> np.ndarray:
    result = np.asarray(scipy_special().gammaln(x))
    if x.dtype == float64:  # SciPy loses digits near the zeros at 1 and 2
        is_near = (x > 0.5) & (x < 2.5)
        near = x[is_near]
        t = near - np.where(near < 1.25, 1, 2)
        result[is_near] = t * np.polyval(_lgamma_series(), t) + np.where(near < 1.25, 0 - np.log1p(t), 0)
    return result


lgamma = unary(
    "lgamma",
    "The logarithm of the gamma function's absolute value.",
    _compute_lgamma,
    lambda g, y, x: g * digamma(x),
    PASSES_ON,
)


def _compute_inverse_mills(x: np.ndarray) -> np.ndarray:
    scaled_tail = scipy_special().erfcx(x.astype("float64") * -math.sqrt(0.5))
    return (math.sqrt(2 / math.pi) / scaled_tail).astype(x.dtype)


def _inverse_mills_gradient(g: Value, ratio: Value, x: Value) -> Value:
    # Far to the left the ratio is nearly -x, so their sum comes from Laplace's continued fraction instead.
    is_far = x < -8
    distance = fraction = where(is_far, -x, 8)
    for k in range(16, 1, -1):
        fraction = distance + k / fraction
    return -g * (ratio * where(is_far, 1 / fraction, x + ratio))


# The normal density over ndtr(x). Both underflow long before their ratio is large.
_INVERSE_MILLS = pointwise("inverse_mills", 1, FLOAT, _compute_inverse_mills, _inverse_mills_gradient, is_costly=True)


def _infer_polygamma(x: Spec, order: int) -> Spec:
    expect(type(order) is int and 0 <= order <= 64, "an order from 0 to 64", order)
    return Spec(x.shape, check_dtypes(FLOAT, x))


def _compute_digamma(x: np.ndarray) -> np.ndarray:
    """SciPy reflects a negative x by its fraction, which loses digits just above a pole. The nearest pole does not."""
    psi = scipy_special().psi
    result, is_reflected = np.asarray(psi(x)), (x < 0) & (x != np.floor(x))
    negative = x[is_reflected]
    result[is_reflected] = psi(1 - negative) - np.pi / np.tan(np.pi * (negative - np.rint(negative)))
    return result


def _compute_polygamma(x: np.ndarray, order: int) -> np.ndarray:
    wide, factor = x.astype("float64"), float(-math.factorial(order) * (-1) ** order)
    value = scipy_special().zeta(order + 1, wide) * factor if order else _compute_digamma(wide)
    return value.astype(x.dtype)


_POLYGAMMA = define_pointwise(
    "polygamma", infer=_infer_polygamma, compute=_compute_polygamma, is_costly=True,
    gradient=per_input(lambda g, out, x, order: g * _POLYGAMMA(x, order=order + 1)),
)  # fmt: skip
_DIGAMMA = composite("digamma")(lambda x: _POLYGAMMA(x, order=0))


@public
def digamma(x: ValueLike) -> Value:
    """The derivative of `lgamma`."""
    return _DIGAMMA(as_float(x))


@public
def polygamma(n: int, x: ValueLike) -> Value:
    """The `n`-th derivative of `digamma`, for `n` up to 64.

    >>> trigamma = sg.polygamma(1, x)
    """
    return _POLYGAMMA(as_float(x), order=as_int(n, "n"))


# Only where the logarithm is not finite is it replaced, so the gradient for x is right at x = 0 too.
_XLOGY = composite("xlogy")(lambda x, y: x * log(where((x == 0) & ((y <= 0) | isinf(y)), 1, y)))


@public
def xlogy(x: ValueLike, y: ValueLike) -> Value:
    """`x * log(y)`, and 0 where `x` is 0 unless `y` is NaN.

    >>> entropy = -sg.xlogy(p, p).sum()
    """
    return _XLOGY(*promote(x, y, floating=True))
