"""Roots, exponentials, trigonometry and special functions. Integer operands become float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from staticgraph.ir.dtypes import COMPLEX, FLOAT, INEXACT, Category
from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.comparisons import isinf
from staticgraph.ops.elementwise import sign, square, where
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_float, check_dtypes, promote
from staticgraph.ops.pointwise import define_pointwise, pointwise, unbroadcasting
from staticgraph.ops.registry import (
    KEEPS_FINITE,
    MIRRORS,
    PASSES_ON,
    UNKNOWN,
    Finiteness,
    composite,
    holomorphic,
    per_input,
)
from staticgraph.ops.roots import smooth_even_function

__all__ = [
    "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cos", "cosh", "erf", "exp", "expm1",
    "hypot", "i0", "i0e", "i1", "i1e", "log", "log10", "log1p", "log2", "logaddexp", "rsqrt", "sigmoid", "sin", "sinh",
    "sqrt", "tan", "tanh",
]  # fmt: skip

_TERMS = range(1, 5)  # for derivatives up to the ninth
_COS_SERIES = [(-1) ** k / math.factorial(2 * k) for k in _TERMS]
_COSH_SERIES = [1 / math.factorial(2 * k) for k in _TERMS]
_I0_SERIES = [1 / (2**k * math.factorial(k)) ** 2 for k in _TERMS]


class Unary(Protocol):
    def __call__(self, x: ValueLike) -> Value: ...


def scipy_special() -> Any:
    import scipy.special

    return scipy.special


def unary(
    name: str,
    doc: str,
    compute: Callable[..., Any],
    rule: Callable[..., Any],
    finiteness: Finiteness = UNKNOWN,
    is_costly: bool = True,
    accepts: Category = FLOAT,
    series: Sequence[float] = (),
) -> Unary:
    """Define a primitive of one operand with the gradient `rule(g, out, x)`, and return its public function.

    An even function gives its `series` in the square, without the constant.
    """
    definition = pointwise(name, 1, accepts, compute, rule, finiteness=finiteness, is_costly=is_costly)

    def function(x: ValueLike) -> Value:
        (x,) = promote(x, floating=True, or_complex=COMPLEX in accepts)
        return smooth_even_function(definition(x), x, series) if series else definition(x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return public(function)


analytic = functools.partial(unary, accepts=INEXACT)  # also of complex numbers, on NumPy's branches


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _slope_from_output(name: str, slope: Callable[[Any], Any], bend: Callable[[Any], Any]) -> Callable[..., Any]:
    """The gradient `g * slope(y)`, as the composite `name_grad`. `bend` is the derivative of `slope`.

    With a rule of its own, each higher order records fewer ops than differentiating the product would.
    """
    gradient = holomorphic(
        unbroadcasting(lambda h, out, g, y: definition(h, y), lambda h, out, g, y: (h * g) * bend(y))
    )
    definition = composite(f"{name}_grad", gradient=gradient)(lambda g, y: g * slope(y))
    return lambda g, y, x: definition(g, y)


_tanh_gradient = _slope_from_output("tanh", lambda y: 1 - y * y, lambda y: -2 * y)
_sigmoid_gradient = _slope_from_output("sigmoid", lambda y: y * (1 - y), lambda y: 1 - 2 * y)

sqrt = analytic("sqrt", "The square root.", np.sqrt, lambda g, y, x: g / (y + y), PASSES_ON, is_costly=False)
exp = analytic("exp", "e to the power `x`.", np.exp, lambda g, y, x: g * y)
expm1 = analytic("expm1", "`exp(x) - 1`, exact near 0.", np.expm1, lambda g, y, x: g * exp(x))
log = analytic("log", "The natural logarithm.", np.log, lambda g, y, x: g / x, PASSES_ON)
log1p = analytic("log1p", "`log(1 + x)`, exact near 0.", np.log1p, lambda g, y, x: g / (1 + x), PASSES_ON)
log2 = analytic("log2", "The logarithm to base 2.", np.log2, lambda g, y, x: g / (x * math.log(2)), PASSES_ON)
log10 = analytic("log10", "The logarithm to base 10.", np.log10, lambda g, y, x: g / (x * math.log(10)), PASSES_ON)
sin = analytic("sin", "The sine.", np.sin, lambda g, y, x: g * cos(x), MIRRORS)
cos = analytic("cos", "The cosine.", np.cos, lambda g, y, x: -g * sin(x), MIRRORS, series=_COS_SERIES)
tan = analytic("tan", "The tangent.", np.tan, lambda g, y, x: g * (1 + y * y), PASSES_ON)
arcsin = unary("arcsin", "The inverse sine.", np.arcsin, lambda g, y, x: g / sqrt((1 - x) * (1 + x)), PASSES_ON)
arccos = unary("arccos", "The inverse cosine.", np.arccos, lambda g, y, x: -g / sqrt((1 - x) * (1 + x)), PASSES_ON)
arctan = unary("arctan", "The inverse tangent.", np.arctan, lambda g, y, x: g / (1 + x * x), KEEPS_FINITE)
sinh = analytic("sinh", "The hyperbolic sine.", np.sinh, lambda g, y, x: g * cosh(x), PASSES_ON)
cosh = analytic("cosh", "The hyperbolic cosine.", np.cosh, lambda g, y, x: g * sinh(x), PASSES_ON, series=_COSH_SERIES)
tanh = analytic("tanh", "The hyperbolic tangent.", np.tanh, _tanh_gradient, KEEPS_FINITE)
arcsinh = unary("arcsinh", "The inverse of `sinh`.", np.arcsinh, lambda g, y, x: g / hypot(x, 1), MIRRORS)
arccosh = unary(
    "arccosh", "The inverse of `cosh`.", np.arccosh, lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)), PASSES_ON
)
arctanh = unary("arctanh", "The inverse of `tanh`.", np.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)), PASSES_ON)
erf = unary(
    "erf",
    "The error function.",
    lambda x: scipy_special().erf(x),
    lambda g, y, x: g * (2 / math.sqrt(math.pi) * exp(-x * x)),
    KEEPS_FINITE,
)
sigmoid = unary("sigmoid", "`1 / (1 + exp(-x))`, without overflow.", _compute_sigmoid, _sigmoid_gradient, KEEPS_FINITE)

SOFTPLUS = pointwise(
    "softplus",
    1,
    FLOAT,
    lambda x: np.logaddexp(x, 0),
    lambda g, y, x: g * sigmoid(x),
    finiteness=KEEPS_FINITE,
    is_costly=True,
)
_ARCTAN2 = pointwise(
    "arctan2", 2, FLOAT, np.arctan2,
    lambda g, out, y, x: g * _over_squares(x, y), lambda g, out, y, x: -g * _over_squares(y, x),
    finiteness=KEEPS_FINITE, is_costly=True,
)  # fmt: skip
_HYPOT = pointwise(
    "hypot", 2, FLOAT, np.hypot,
    lambda g, out, x, y: g * cosine_of(x, out), lambda g, out, x, y: g * cosine_of(y, out),
    finiteness=PASSES_ON, is_costly=True, is_commutative=True, squared=lambda x, y: square(x) + square(y),
)  # fmt: skip
_RSQRT = composite("rsqrt", gradient=per_input(lambda g, y, x: g * (-0.5 * y * y * y)))(lambda x: 1 / sqrt(x))


@public
def arctan2(y: ValueLike, x: ValueLike) -> Value:
    """The angle of the point (x, y), in [-pi, pi]."""
    return _ARCTAN2(*promote(y, x, floating=True))


def _over_squares(x: Value, y: Value) -> Value:
    """`x / (x**2 + y**2)`, whose squares may not fit."""
    length = _HYPOT(x, y)
    return x / length / length


def cosine_of(side: Value, length: Value) -> Value:
    """`side / length`, and 0 where the length is: the gradient of a length, which has a kink there."""
    return where(length == 0, 0, side / where(length == 0, 1, length))


@public
def hypot(x: ValueLike, y: ValueLike) -> Value:
    """`sqrt(x**2 + y**2)`, without overflow or underflow. Its gradient at the origin is 0."""
    return _HYPOT(*promote(x, y, floating=True))


@public
def rsqrt(x: ValueLike) -> Value:
    """`1 / sqrt(x)`."""
    return _RSQRT(as_float(x))


@composite("logaddexp")
def _LOGADDEXP(x: Value, y: Value) -> Value:
    # Either order gives the same smooth function, so a tie is no kink.
    high, low = where(x > y, x, y), where(x > y, y, x)
    return high + SOFTPLUS(where(isinf(x) & (x == y), 0, low - high))


@public
def logaddexp(x: ValueLike, y: ValueLike) -> Value:
    """`log(exp(x) + exp(y))`, without overflow."""
    return _LOGADDEXP(*promote(x, y, floating=True))


def _infer_bessel(x: Spec, order: int, scaled: bool) -> Spec:
    expect(type(order) is int and 0 <= order <= 64 and type(scaled) is bool, "an order from 0 to 64", order)
    return Spec(x.shape, check_dtypes(FLOAT, x))


def _compute_bessel(x: np.ndarray, order: int, scaled: bool) -> np.ndarray:
    special, wide = scipy_special(), x.astype("float64")
    size = np.abs(wide)
    if order < 2:
        value = (special.i1e if order else special.i0e)(size)
    else:  # SciPy's general function gives up on large arguments, where two terms of the expansion are exact
        value = np.where(size > 1e9, special.i0e(size) * (1 - order * order / (2 * size)), special.ive(order, size))
    if not scaled:
        value = np.where(np.isinf(size), np.inf, value * np.exp(size / 2) * np.exp(size / 2))
    return (np.copysign(value, wide) if order % 2 else value).astype(x.dtype)


def _bessel_gradient(g: Value, out: Value, x: Value, order: int, scaled: bool) -> Value:
    # The recurrence in the order has no division, so every derivative is right at 0 too.
    slope = _BESSEL_I(x, order=order + 1, scaled=scaled)
    if order:
        slope = 0.5 * (slope + _BESSEL_I(x, order=order - 1, scaled=scaled))
    return g * (slope - sign(x) * out if scaled else slope)


_BESSEL_I = define_pointwise(
    "bessel_i", infer=_infer_bessel, compute=_compute_bessel, gradient=per_input(_bessel_gradient), is_costly=True
)
_I0 = composite("i0")(lambda x: _BESSEL_I(x, order=0, scaled=False))
_I0E = composite("i0e")(lambda x: _BESSEL_I(x, order=0, scaled=True))
_I1 = composite("i1")(lambda x: _BESSEL_I(x, order=1, scaled=False))
_I1E = composite("i1e")(lambda x: _BESSEL_I(x, order=1, scaled=True))


@public
def i0(x: ValueLike) -> Value:
    """The modified Bessel function of the first kind, of order 0."""
    x = as_float(x)
    return smooth_even_function(_I0(x), x, _I0_SERIES)


@public
def i0e(x: ValueLike) -> Value:
    """`i0(x) * exp(-abs(x))`."""
    return _I0E(as_float(x))


@public
def i1(x: ValueLike) -> Value:
    """The modified Bessel function of the first kind, of order 1."""
    return _I1(as_float(x))


@public
def i1e(x: ValueLike) -> Value:
    """`i1(x) * exp(-abs(x))`."""
    return _I1E(as_float(x))
