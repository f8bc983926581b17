"""How parameters start. An initializer is any function of (shape, dtype); these are the usual ones.

Fans follow the layouts of the ops: a matrix is [in, out], and a convolution's weight is [out, in, *kernel].
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph import ops
from staticgraph.hints import hint_module
from staticgraph.ir.dims import Shape
from staticgraph.ir.dtypes import is_inexact, widest
from staticgraph.ir.value import Value, ValueLike
from staticgraph.nn.arguments import number, require
from staticgraph.ops.operands import as_choice, as_real, result_dtype, to_array

__all__ = [
    "Assign", "Constant", "KaimingNormal", "KaimingUniform", "Normal", "TruncatedNormal", "Uniform", "XavierNormal",
    "XavierUniform", "calculate_gain",
]  # fmt: skip


def calculate_gain(nonlinearity: str, negative_slope: float = 0.01) -> float:
    """The factor on a weight's deviation that keeps the signal's variance through this activation."""
    gains = {
        "linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2),
        "leaky_relu": math.sqrt(2 / (1 + as_real(negative_slope, "negative_slope") ** 2)),
    }  # fmt: skip
    return gains[as_choice(nonlinearity, tuple(gains), "nonlinearity")]


def _fans(shape: Shape) -> tuple[int, int]:
    if len(shape) > 2:
        window = math.prod(shape[2:])
        return shape[1] * window, shape[0] * window
    return (shape[0], shape[-1]) if shape else (1, 1)


@dataclass(frozen=True)
class Constant:
    """`value` everywhere."""

    value: float = 0.0

    def __call__(self, shape: Shape, dtype: np.dtype) -> Value:
        return ops.full(shape, self.value, dtype)


class Assign:
    """A copy of an array."""

    def __init__(self, value: ValueLike) -> None:
        self.value = to_array(value, widest(result_dtype(value)) if is_inexact(result_dtype(value)) else None)

    def __call__(self, shape: Shape, dtype: np.dtype) -> Value:
        return ops.constant(self.value, dtype)


@dataclass(frozen=True)
class Uniform:
    """Draws from [low, high)."""

    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        low, high = number(self, "low", self.low, low=-math.inf), number(self, "high", self.high, low=-math.inf)
        require(self, low <= high, "low <= high", f"{low} and {high}")

    def __call__(self, shape: Shape, dtype: np.dtype) -> Value:
        return ops.uniform(shape, self.low, self.high, dtype)


@dataclass(frozen=True)
class _Gaussian:
    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        number(self, "mean", self.mean, low=-math.inf)
        number(self, "std", self.std)


class Normal(_Gaussian):
    """Gaussian draws."""

    def __call__(self, shape: Shape, dtype: np.dtype) -> Value:
        return ops.normal(shape, self.mean, self.std, dtype)


class TruncatedNormal(_Gaussian):
    """Gaussian draws that lie within two deviations of the mean."""

    def __call__(self, shape: Shape, dtype: np.dtype) -> Value:
        edge = math.erf(math.sqrt(2))
        target = ops.uniform(shape, -edge, edge, dtype)
        # Newton's method inverts erf. It is concave away from 0, so from 0 the steps never overshoot.
        x = target * (math.sqrt(math.pi) / 2)
        for _ in range(7):
            x = x + (target - ops.erf(x)) * ops.exp(x * x) * (math.sqrt(math.pi) / 2)
        return self.mean + self.std * ops.clip(math.sqrt(2) * x, -2, 2)


@dataclass(frozen=True)
class _Xavier:
    fan_in: float | None = None
    fan_out: float | None = None
    gain: float = 1.0

    def __post_init__(self) -> None:
        for name, value in (("fan_in", self.fan_in or 0), ("fan_out", self.fan_out or 0), ("gain", self.gain)):
            number(self, name, value)

    def std(self, shape: Shape) -> float:
        fan_in, fan_out = _fans(shape)
        return self.gain * math.sqrt(2 / max((self.fan_in or fan_in) + (self.fan_out or fan_out), 1))


@dataclass(frozen=True)
class _Kaiming:
    fan_in: float | None = None
    negative_slope: float = 0.0
    nonlinearity: str = "leaky_relu"

    def __post_init__(self) -> None:
        number(self, "fan_in", self.fan_in or 0)
        calculate_gain(self.nonlinearity, self.negative_slope)

    def std(self, shape: Shape) -> float:
        gain = calculate_gain(self.nonlinearity, self.negative_slope)
        return gain / math.sqrt(max(self.fan_in or _fans(shape)[0], 1))


def _uniform_with_std(std: float, shape: Shape, dtype: np.dtype) -> Any:
    return ops.uniform(shape, -math.sqrt(3) * std, math.sqrt(3) * std, dtype)


class XavierUniform(_Xavier):
    """Uniform draws of variance `2 * gain**2 / (fan_in + fan_out)`."""

    def __call__(self, shape: Shape, dtype: np.dtype) -> Value:
        return _uniform_with_std(self.std(shape), shape, dtype)


class XavierNormal(_Xavier):
    """Gaussian draws of variance `2 * gain**2 / (fan_in + fan_out)`."""

    def __call__(self, shape: Shape, dtype: np.dtype) -> Value:
        return ops.normal(shape, 0, self.std(shape), dtype)


class KaimingUniform(_Kaiming):
    """Uniform draws of variance `gain**2 / fan_in`; by default the gain is ReLU's."""

    def __call__(self, shape: Shape, dtype: np.dtype) -> Value:
        return _uniform_with_std(self.std(shape), shape, dtype)


class KaimingNormal(_Kaiming):
    """Gaussian draws of variance `gain**2 / fan_in`; by default the gain is ReLU's."""

    def __call__(self, shape: Shape, dtype: np.dtype) -> Value:
        return ops.normal(shape, 0, self.std(shape), dtype)


hint_module(__name__)
