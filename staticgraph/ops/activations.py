"""Activations, as `torch.nn.functional` defines them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.ir.dtypes import is_integer
from staticgraph.ir.value import Axes, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.axes import ALONG_AXIS
from staticgraph.ops.elementwise import stop_gradient, where
from staticgraph.ops.inference import expect
from staticgraph.ops.masking import MASKED_EXP, weigh
from staticgraph.ops.maths import SOFTPLUS, exp, expm1, log, sigmoid
from staticgraph.ops.operands import as_axis, as_float, as_real, as_value
from staticgraph.ops.reductions import max_or_zero, sum
from staticgraph.ops.registry import OpDef, composite, per_input
from staticgraph.ops.special import ndtr, normal_density

__all__ = [
    "elu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "relu",
    "silu",
    "softmax",
    "softplus",
]


def _with_gradient(
    name: str, body: Callable[..., Any], rule: Callable[..., Any], reads_output: bool = False, **fields: Any
) -> OpDef:
    """Define a composite of one operand, and the composite `name_grad` of the cotangent and its input or output."""
    backward = composite(f"{name}_grad", **fields)(rule)
    gradient = per_input(lambda g, out, x, **attrs: backward(g, out if reads_output else x, **attrs))
    return composite(name, gradient=gradient, **fields)(body)


_RELU = _with_gradient("relu", lambda x: where(x <= 0, 0, x), lambda g, y: where(y <= 0, 0, g), reads_output=True)
_LEAKY_RELU = _with_gradient(
    "leaky_relu",
    lambda x, negative_slope: where(x > 0, x, x * negative_slope),
    lambda g, x, negative_slope: where(x > 0, g, g * negative_slope),
)
# The inner `where` keeps the side that is not taken finite, or its gradient would be 0 * inf.
_ELU = _with_gradient(
    "elu",
    lambda x, alpha: where(x > 0, x, alpha * expm1(where(x > 0, 0, x))),
    lambda g, x, alpha: where(x > 0, g, g * (alpha * exp(where(x > 0, 0, x)))),
)


@public
def relu(x: ValueLike) -> Value:
    """`x` where it is positive and 0 elsewhere. The gradient at 0 is 0."""
    x = as_value(x)
    return _RELU(x if is_integer(x.dtype) else as_float(x))


@public
def leaky_relu(x: ValueLike, negative_slope: float = 0.01) -> Value:
    """`x` where it is positive and `negative_slope * x` elsewhere."""
    return _LEAKY_RELU(as_float(x), negative_slope=as_real(negative_slope, "negative_slope"))


@public
def elu(x: ValueLike, alpha: float = 1.0) -> Value:
    """`x` where it is positive and `alpha * (exp(x) - 1)` elsewhere."""
    return _ELU(as_float(x), alpha=as_real(alpha, "alpha"))


_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_gate(x: Value, approximate: bool) -> Value:
    """From 0 to 1. Written as (1 + tanh) / 2 or (1 + erf) / 2, it would cancel to nothing far to the left."""
    return sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * (x * x))) if approximate else ndtr(x)


def _gelu_gradient(g: Value, x: Value, approximate: bool) -> Value:
    gate = _gelu_gate(x, approximate)
    density = gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * (x * x)) if approximate else normal_density(x)
    return g * (gate + x * density)


_GELU = _with_gradient("gelu", lambda x, approximate: x * _gelu_gate(x, approximate), _gelu_gradient)


@public
def gelu(x: ValueLike, approximate: bool | str = False) -> Value:
    """`x` times the normal distribution function of `x`; with `approximate` (True or "tanh"), its tanh form.

    >>> hidden = sg.gelu(x, approximate=True)
    """
    expect(approximate in (False, True, "none", "tanh"), "a bool, 'none' or 'tanh' for approximate", repr(approximate))
    return _GELU(as_float(x), approximate=approximate in (True, "tanh"))


def _silu_gradient(g: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return g * (gate + x * gate * (1 - gate))


_SILU = _with_gradient("silu", lambda x: x * sigmoid(x), _silu_gradient)
_LOG_SIGMOID = _with_gradient("log_sigmoid", lambda x: -SOFTPLUS(-x), lambda g, x: g * sigmoid(-x))


@public
def silu(x: ValueLike) -> Value:
    """`x * sigmoid(x)`."""
    return _SILU(as_float(x))


@public
def log_sigmoid(x: ValueLike) -> Value:
    """`log(sigmoid(x))`, without underflow."""
    return _LOG_SIGMOID(as_float(x))


@public
def softplus(x: ValueLike, beta: float = 1.0, threshold: float | None = None) -> Value:
    """`log(1 + exp(beta * x)) / beta`. It never overflows; with a `threshold` it is `x` where `beta * x` is above."""
    x, beta = as_float(x), as_real(beta, "beta")
    y = SOFTPLUS(x) if beta == 1 else SOFTPLUS(x * beta) / beta
    return y if threshold is None else where(x * beta > as_real(threshold, "threshold"), x, y)


def _between_bends(x: Value, below: ValueLike, inside: ValueLike, above: ValueLike) -> Value:
    return where(x <= -3, below, where(x >= 3, above, inside))


_HARDSIGMOID = _with_gradient(
    "hardsigmoid",
    lambda x: _between_bends(x, 0, x * (1 / 6) + 0.5, 1),
    lambda g, x: _between_bends(x, 0, g * (1 / 6), 0),
)
_HARDSWISH = _with_gradient(
    "hardswish",
    lambda x: _between_bends(x, 0, x * (x * (1 / 6) + 0.5), x),
    lambda g, x: _between_bends(x, 0, g * (x * (1 / 3) + 0.5), g),
)


@public
def hardsigmoid(x: ValueLike) -> Value:
    """0 up to -3, 1 from 3 on, and `x / 6 + 0.5` between."""
    return _HARDSIGMOID(as_float(x))


@public
def hardswish(x: ValueLike) -> Value:
    """`x * hardsigmoid(x)`."""
    return _HARDSWISH(as_float(x))


def below_maximum(x: Value, axis: int) -> Value:
    """`x` less its greatest element along the axis. Softmax does not depend on the shift, so it has no gradient."""
    return x - stop_gradient(max_or_zero(x, axis, keepdims=True))


def _softmax(x: Value, axis: int) -> Value:
    weights = exp(below_maximum(x, axis))
    return weights * (1 / sum(weights, axis, keepdims=True))


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = below_maximum(x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))


def softmax_gradient(g: Value, y: Value, axis: Axes) -> Value:
    return weigh(y, g - sum(weigh(g, y), axis, keepdims=True))


def _log_softmax_gradient(g: Value, y: Value, axis: int) -> Value:
    return g - weigh(MASKED_EXP(y), sum(g, axis, keepdims=True))


_SOFTMAX = _with_gradient("softmax", _softmax, softmax_gradient, reads_output=True, axes=ALONG_AXIS)
_LOG_SOFTMAX = _with_gradient("log_softmax", _log_softmax, _log_softmax_gradient, reads_output=True, axes=ALONG_AXIS)


@composite("masked_softmax", gradient=_SOFTMAX.gradient, axes=ALONG_AXIS)
def MASKED_SOFTMAX(x: Value, axis: int) -> Value:
    """Softmax, except that a line of nothing but -inf gives zeros."""
    top = stop_gradient(max_or_zero(x, axis, keepdims=True))
    is_masked = top == -np.inf
    weights = exp(x - where(is_masked, 0, top))
    return weights * (1 / where(is_masked, 1, sum(weights, axis, keepdims=True)))


@public
def softmax(x: ValueLike, axis: int = -1) -> Value:
    """`exp(x)`, scaled to sum to 1 along the axis.

    >>> probabilities = sg.softmax(logits)
    """
    x = as_float(x)
    return _SOFTMAX(x, axis=as_axis(axis, x.ndim or 1))


@public
def log_softmax(x: ValueLike, axis: int = -1) -> Value:
    """`log(softmax(x))`, without underflow.

    >>> log_probs = sg.log_softmax(logits)
    """
    x = as_float(x)
    return _LOG_SOFTMAX(x, axis=as_axis(axis, x.ndim or 1))
