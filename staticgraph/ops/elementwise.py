"""Arithmetic and selection. Operands broadcast, and are promoted to one dtype."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import staticgraph as sg
from staticgraph.ir.dims import broadcast_shapes
from staticgraph.ir.dtypes import (
    ANY,
    BOOL,
    INEXACT,
    INT,
    NUMBER,
    ORDERED,
    REAL,
    bool_,
    int64,
    is_complex,
    is_inexact,
)
from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.comparisons import LOGICAL_AND, LOGICAL_OR, as_bool, isnan
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import (
    CONSTANT,
    as_inexact,
    as_value,
    check_dtypes,
    promote,
    promote_list,
)
from staticgraph.ops.pointwise import define_pointwise, piecewise_constant, pointwise, unbroadcasting
from staticgraph.ops.registry import (
    EVERY,
    KEEPS_FINITE,
    MIRRORS,
    PASSES_ON,
    Finiteness,
    OpLike,
    composite,
    holomorphic,
    no_gradient,
    per_input,
)
from staticgraph.ops.views import sum_to

__all__ = [
    "abs", "add", "add_n", "clip", "divide", "floor_divide", "maximum", "minimum", "multiply", "negative", "power",
    "reciprocal", "remainder", "sign", "square", "stop_gradient", "subtract", "where",
]  # fmt: skip


def _compute_power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if is_inexact(x.dtype):
        x, y = np.broadcast_arrays(x, y)
        # NumPy takes a scalar 0.5 for sqrt, which differs at -inf, so the exponents are spelt out.
        return np.power(x, y.ravel().copy().reshape(y.shape))
    truncated = np.where(np.abs(x) == 1, np.power(x, y & 1), 0)
    return np.where(y < 0, truncated, np.power(x, np.maximum(y, 0)))


def _power_base_gradient(g: Value, out: Value, x: Value, y: Value) -> Value | None:
    exponent = _literal(y)
    if exponent is not None:
        return None if exponent == 0 else g if exponent == 1 else g * (exponent * x ** (exponent - 1))
    flat = (y == 0) & (x == 0)  # x**0 is 1 there, where y * x**-1 would be NaN
    return g * (y * where(flat, 1, x) ** (y - 1))


def _power_exponent_gradient(g: Value, out: Value, x: Value, y: Value) -> Value:
    from staticgraph.ops.maths import log

    return g * (out * log(where((x == 0) & ((y.real if is_complex(y.dtype) else y) >= 0), 1, x)))


def _literal(value: Any) -> float | None:
    """The Python number behind a value. A `constant` that the user holds is none: it may yet be differentiated."""
    op = value.op
    if op is None or op.definition is not CONSTANT or value.shape:
        return None
    is_private = op.role == "backward" or any(value is scalar for scalar in value.block.shared.values())
    return op.attrs["value"].item() if is_private else None


def _share(g: Value, wins: Value, ties: Value) -> Value:
    return where(ties, g * 0.5, where(wins, g, 0))


ADD = pointwise(
    "add", 2, NUMBER, np.add, lambda g, out, x, y: g, lambda g, out, x, y: g,
    linear_in=(EVERY,), finiteness=PASSES_ON, is_commutative=True,
)  # fmt: skip
SUBTRACT = pointwise(
    "subtract", 2, NUMBER, np.subtract, lambda g, out, x, y: g, lambda g, out, x, y: -g,
    linear_in=(EVERY,), finiteness=PASSES_ON,
)  # fmt: skip
MULTIPLY = pointwise(
    "multiply", 2, NUMBER, np.multiply, lambda g, out, x, y: g * y, lambda g, out, x, y: g * x,
    linear_in=((0,), (1,)), finiteness=PASSES_ON, is_commutative=True,
)  # fmt: skip
DIVIDE = pointwise(
    "divide", 2, INEXACT, np.divide, lambda g, out, x, y: g / y, lambda g, out, x, y: -(g / y * out),
    linear_in=((0,),), finiteness=Finiteness(passes_on=(0,)),
)  # fmt: skip
FLOOR_DIVIDE = piecewise_constant("floor_divide", 2, REAL, np.floor_divide)
REMAINDER = pointwise("remainder", 2, REAL, np.remainder, lambda g, out, x, y: g, lambda g, out, x, y: -g * (x // y))
POWER = pointwise("power", 2, NUMBER, _compute_power, _power_base_gradient, _power_exponent_gradient)
NEGATIVE = pointwise("negative", 1, NUMBER, np.negative, lambda g, out, x: -g, linear_in=(EVERY,), finiteness=MIRRORS)
ABS = pointwise(
    "abs", 1, REAL, np.abs, lambda g, out, x: g * sign(x),
    finiteness=MIRRORS, squared=lambda x: sg.ops.masking.MASKED_SQUARE(x),
)  # fmt: skip
SIGN = piecewise_constant("sign", 1, REAL, np.sign, finiteness=KEEPS_FINITE)
MAXIMUM = pointwise(
    "maximum", 2, ORDERED, np.maximum,
    lambda g, out, x, y: _share(g, ~(x < y), x == y), lambda g, out, x, y: _share(g, ~(y < x), x == y),
    finiteness=KEEPS_FINITE,
)  # fmt: skip
MINIMUM = pointwise(
    "minimum", 2, ORDERED, np.minimum,
    lambda g, out, x, y: _share(g, ~(y < x), x == y), lambda g, out, x, y: _share(g, ~(x < y), x == y),
    finiteness=KEEPS_FINITE,
)  # fmt: skip
BITWISE_AND = piecewise_constant("bitwise_and", 2, INT, np.bitwise_and)
ASSIGN = pointwise(
    "assign", 1, ANY, lambda x: x, lambda g, out, x: ASSIGN(g), linear_in=(EVERY,), finiteness=MIRRORS, is_identity=True
)
STOP_GRADIENT = pointwise(
    "stop_gradient", 1, ANY, lambda x: x,
    gradient=no_gradient, finiteness=MIRRORS, is_identity=True, stops_gradient=True,
)  # fmt: skip


def _infer_where(condition: Spec, x: Spec, y: Spec) -> Spec:
    check_dtypes(BOOL, condition)
    return Spec(broadcast_shapes(condition.shape, x.shape, y.shape), check_dtypes(ANY, x, y))


WHERE = define_pointwise(
    "where", infer=_infer_where, compute=np.where, linear_in=((1, 2),), finiteness=KEEPS_FINITE,
    gradient=unbroadcasting(None, lambda g, out, c, x, y: where(c, g, 0), lambda g, out, c, x, y: where(c, 0, g)),
)  # fmt: skip


def is_root(value: Any) -> bool:
    """Whether an op such as `abs` or `norm` made it, whose square is smoother than itself."""
    op = value.op
    return op is not None and op.definition.squared is not None


def _numbers(*items: Any) -> list[Value]:
    """The items in one dtype, with bools as integers."""
    return [as_value(v, int64) if v.dtype is bool_ else v for v in promote(*items)]


@public
def add(x: ValueLike, y: ValueLike) -> Value:
    """`x + y`."""
    x, y = promote(x, y)
    return (LOGICAL_OR if x.dtype is bool_ else ADD)(x, y)


@public
def subtract(x: ValueLike, y: ValueLike) -> Value:
    """`x - y`."""
    return SUBTRACT(*promote(x, y))


@public
def multiply(x: ValueLike, y: ValueLike) -> Value:
    """`x * y`."""
    x, y = promote(x, y)
    product = (LOGICAL_AND if x.dtype is bool_ else MULTIPLY)(x, y)
    return sg.ops.roots.smooth_product(product, x, y) if x is y or is_root(x) or is_root(y) else product


@public
def divide(x: ValueLike, y: ValueLike) -> Value:
    """`x / y`, never an integer."""
    return DIVIDE(*promote(x, y, floating=True, or_complex=True))


@public
def floor_divide(x: ValueLike, y: ValueLike) -> Value:
    """`x // y`. An integer divided by zero gives 0."""
    return FLOOR_DIVIDE(*_numbers(x, y))


@public
def remainder(x: ValueLike, y: ValueLike) -> Value:
    """`x % y`, with the sign of `y`."""
    return REMAINDER(*_numbers(x, y))


@public
def power(x: ValueLike, y: ValueLike) -> Value:
    """`x ** y`. An integer to a negative power that is known only at run time is truncated."""
    base, exponent = _numbers(x, y)
    expect(is_inexact(base.dtype) or not (isinstance(y, int) and y < 0), "a float base for a negative power", base)
    result = POWER(base, exponent)
    if isinstance(y, int | float) and y > 0 and y % 2 == 0:
        return sg.ops.roots.smooth_power(result, base, int(y))
    return result


@public
def negative(x: ValueLike) -> Value:
    """`-x`."""
    return NEGATIVE(as_value(x))


_MODULUS = composite("modulus", squared=lambda z: square(z.real) + square(z.imag))(lambda z: sg.hypot(z.real, z.imag))


@public
def abs(x: ValueLike) -> Value:
    """The absolute value, whose gradient at 0 is 0."""
    x = as_value(x)
    return (ASSIGN if x.dtype is bool_ else _MODULUS if is_complex(x.dtype) else ABS)(x)


@public
def sign(x: ValueLike) -> Value:
    """-1, 0 or 1, and NaN for NaN."""
    return SIGN(as_value(x))


@public
def maximum(x: ValueLike, y: ValueLike) -> Value:
    """The greater of the two, or NaN if either is. A tie shares the gradient evenly."""
    return MAXIMUM(*promote(x, y))


@public
def minimum(x: ValueLike, y: ValueLike) -> Value:
    """The lesser of the two, or NaN if either is. A tie shares the gradient evenly."""
    return MINIMUM(*promote(x, y))


@public
def where(condition: ValueLike, x: ValueLike, y: ValueLike) -> Value:
    """`x` where the condition holds and `y` elsewhere. Both are computed; `cond` computes only one.

    >>> safe_log = sg.log(sg.where(x > 0, x, 1))
    """
    return WHERE(as_bool(condition), *promote(x, y))


@public
def stop_gradient(x: ValueLike) -> Value:
    """`x`, with no gradient flowing back through it.

    >>> straight_through = x + sg.stop_gradient(sg.round(x) - x)
    """
    return STOP_GRADIENT(as_value(x))


_MAX_TERMS_IN_A_ROW = 64


def _add_n_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    return [sum_to(cotangents[0], x.shape) if want else None for x, want in zip(op.operands, wanted)]


@composite("add_n", gradient=_add_n_gradient)
def _ADD_N(*terms: Value) -> Value:
    if len(terms) <= _MAX_TERMS_IN_A_ROW:
        return functools.reduce(add, terms)
    half = len(terms) // 2  # by halves, the gradient of what a long Python loop reads keeps its digits
    return add(_ADD_N(*terms[:half]), _ADD_N(*terms[half:]))


@public
def add_n(inputs: Value | Iterable[ValueLike]) -> Value:
    """The sum of a list of values.

    >>> penalty = sg.add_n([(w**2).sum() for w in net.parameters()])
    """
    return _ADD_N(*promote_list([inputs] if isinstance(inputs, Value) else inputs))


@composite("square", gradient=holomorphic(per_input(lambda g, out, x: g * (x + x))))
def _SQUARE(x: Value) -> Value:
    return MULTIPLY(x, x)


@composite("reciprocal", gradient=holomorphic(per_input(lambda g, out, x: -g * (out * out))))
def _RECIPROCAL(x: Value) -> Value:
    return 1 / x


@public
def square(x: ValueLike) -> Value:
    """`x * x`."""
    (x,) = _numbers(x)
    return sg.ops.roots.smooth_power(_SQUARE(x), x, 2)


@public
def reciprocal(x: ValueLike) -> Value:
    """`1 / x`, never an integer."""
    return _RECIPROCAL(as_inexact(x))


@composite("clip")
def _CLIP(x: Value, low: Value, high: Value) -> Value:
    if low is not None:
        x = where((x < low) | isnan(low), low, x)
    return x if high is None else where((x > high) | isnan(high), high, x)


@public
def clip(x: ValueLike, min: ValueLike | None = None, max: ValueLike | None = None) -> Value:
    """`x` limited to [min, max]. On a bound the gradient goes to `x`.

    >>> probabilities = sg.clip(x, 1e-6, 1)
    """
    return _CLIP(*promote(x, optional=(min, max)))
