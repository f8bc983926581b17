"""Products in which zero wins over NaN and inf, so that what is masked or weighted by zero counts for nothing.

A loss or a reduction multiplies its cotangent with `weigh`. A place whose cotangent is zero then gets no gradient,
whatever stands there, and since the gradient of `weigh` is `weigh`, that holds at every order.
"""

from __future__ import annotations

from collections.abc import Callable

from staticgraph.ir.value import Value
from staticgraph.ops.comparisons import isfinite, isnan
from staticgraph.ops.elementwise import MULTIPLY, abs, sign, where
from staticgraph.ops.maths import exp
from staticgraph.ops.pointwise import unbroadcasting
from staticgraph.ops.registry import OpDef, composite, holomorphic, per_input


def _weigh_value(x: Value, y: Value) -> Value:
    return where((x == 0) | (y == 0), 0, x * y)


_WEIGH_GRADIENT = holomorphic(unbroadcasting(lambda g, out, x, y: weigh(g, y), lambda g, out, x, y: weigh(g, x)))


@composite("weigh", gradient=_WEIGH_GRADIENT, value_body=_weigh_value)
def weigh(x: Value, y: Value) -> Value:
    """`x * y` for operands of one dtype, and 0 wherever either is 0."""
    product = x * y
    zero = where(isnan(product), 0, product) + 0.0  # the value is +0.0, and a factor of 0 still has its slope
    return where((x == 0) | (y == 0), zero, product)


def masked(x: Value, weight: Value) -> Value:
    """`x`, with 0 for NaN and inf wherever the weight is 0."""
    return where((weight == 0) & ~isfinite(x), 0, x)


def weighted(x: Value, weight: Value) -> Value:
    """`weigh`, and a weight of zero gets no gradient from the infinity that it hides."""
    return weigh(masked(x, weight), weight)


def _with_slope(name: str, function: Callable[[Value], Value], slope: Callable[[Value, Value], Value]) -> OpDef:
    """Define a twin of a pointwise op, whose gradient is 0 wherever its cotangent is. `slope` takes `x` and `y`."""
    return composite(name, gradient=per_input(lambda g, y, x: weigh(g, slope(x, y))))(lambda x: function(x))


MASKED_ABS = _with_slope("masked_abs", abs, lambda x, y: sign(x))
MASKED_EXP = _with_slope("masked_exp", exp, lambda x, y: y)
MASKED_SQUARE = _with_slope("masked_square", lambda x: MULTIPLY(x, x), lambda x, y: x + x)
