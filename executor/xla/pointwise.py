"""Pointwise primitives. Most are NumPy's function of the same name."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn
from jax.extend.random import threefry2x32_p
from jax.scipy import special

from staticgraph.executor.xla.rule import Checked, Rule
from staticgraph.ir.dtypes import is_float
from staticgraph.ops.gathering import RequirementError, index_error

_AS_IN_NUMPY = """
    add subtract multiply divide negative abs sign floor ceil round maximum minimum where
    equal not_equal less less_equal logical_and logical_or logical_xor logical_not bitwise_and
    sqrt exp expm1 log log1p log2 log10 sin cos tan arcsin arccos arctan arctan2 hypot
    sinh cosh tanh arcsinh arccosh arctanh
""".split()


def _floor_divide(x: Array, y: Array) -> Array:
    by_zero = x / y if is_float(x.dtype) else jnp.zeros_like(x)
    return jnp.where(y == 0, by_zero, jnp.floor_divide(x, y))


def _power(x: Array, y: Array) -> Array:
    if is_float(x.dtype):
        return lax.pow(*jnp.broadcast_arrays(x, y))
    # JAX's own reads only six bits of the exponent.
    result, square = jnp.ones_like(x), x
    for bit in range(8 * x.dtype.itemsize - 1):
        result, square = jnp.where((y >> bit) & 1 == 1, result * square, result), square * square
    return jnp.where((y < 0) & (x != 1) & (x != -1), 0, result)


def _threefry(key: Array, counter: Array) -> Array:
    pairs = jnp.broadcast_arrays(key.astype("int64"), counter.astype("int64"))
    low, high = threefry2x32_p.bind(*((pair >> shift).astype("uint32") for pair in pairs for shift in (0, 32)))
    return low.astype("int64") | (high.astype("int64") << 32)


def _check_index(index: Array, size: int, wrap: bool) -> Checked:
    index = index.astype("int64")
    is_outside = ((index < (-size if wrap else 0)) | (index >= size)).ravel()
    place = is_outside.argmax()
    has_failed, first = (lax.dynamic_index_in_dim(x, place, keepdims=False) for x in (is_outside, index.ravel()))
    inside = jnp.clip(jnp.where(index < 0, index + size, index), 0, max(size - 1, 0))
    return Checked(inside, has_failed, lambda bad: index_error(bad, size), first)


def _require(x: Array, holds: Array, message: str) -> Checked:
    return Checked(jnp.broadcast_arrays(x, holds)[0], ~holds.all(), lambda _: RequirementError(message))


def _bessel_i(x: Array, order: int, scaled: bool) -> Array:
    size = jnp.abs(x.astype("float64"))
    value = lax.bessel_i0e(size) if order == 0 else lax.bessel_i1e(size) if order == 1 else _by_recurrence(size, order)
    if not scaled:
        value = jnp.where(jnp.isinf(size), np.inf, value * jnp.exp(size / 2) * jnp.exp(size / 2))
    return (jnp.copysign(value, x.astype("float64")) if order % 2 else value).astype(x.dtype)


def _by_recurrence(x: Array, order: int) -> Array:
    """The scaled I(order, x). Upward the recurrence is stable only for large x; otherwise its ratios run downward."""
    lower, upward = lax.bessel_i0e(x), lax.bessel_i1e(x)
    for k in range(1, order):
        lower, upward = upward, lower - 2 * k / x * upward
    highest = 5 * order + 20  # from which the first ratio's error dies away

    def descend(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        k = highest - step
        ratio = x / (2 * k + x * carry[0])
        return ratio, jnp.where(k <= order, carry[1] * ratio, carry[1])

    _, downward = lax.fori_loop(0, highest, descend, (jnp.zeros_like(x), lax.bessel_i0e(x)))
    return jnp.where(x > order**2 / 2, upward, downward)


def _in_float64(function: Rule) -> Rule:
    """Computed in float64, since XLA's float32 form loses digits."""
    return lambda x, **attrs: function(x.astype("float64"), **attrs).astype(x.dtype)


def _mills_ratio(distance: Array) -> Array:
    """The normal density over its tail beyond a distance of 8 or more, by Laplace's continued fraction."""
    fraction = distance
    for k in range(20, 0, -1):
        fraction = distance + k / fraction
    return fraction


def _log_density(x: Array) -> Array:
    return -0.5 * x * x - 0.5 * math.log(2 * math.pi)


def _ndtr(x: Array) -> Array:
    return 0.5 * lax.erfc(x * -math.sqrt(0.5))


def _log_ndtr(x: Array) -> Array:
    near = jnp.where(x > 0, jnp.log1p(-_ndtr(-x)), jnp.log(_ndtr(x)))
    return jnp.where(x < -8, _log_density(x) - jnp.log(_mills_ratio(-x)), near)


def _inverse_mills(x: Array) -> Array:
    return jnp.where(x < -8, _mills_ratio(-x), jnp.exp(_log_density(x)) / _ndtr(x))


def _polygamma(x: Array, order: int) -> Array:
    """With SciPy's values at the poles and at infinity, where XLA has NaN."""
    value = special.polygamma(order, x)
    if order == 0:
        return jnp.where(x == 0, -1 / x, value)
    is_pole = (x <= 0) & (x == jnp.floor(x))
    return jnp.where(is_pole, np.inf if order % 2 else -np.inf, jnp.where(x == np.inf, 0, value))


RULES: dict[str, Rule] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY},
    "cast": lambda x, dtype: x.astype(dtype),
    "floor_divide": _floor_divide,
    "remainder": jnp.remainder,
    "power": _power,
    "threefry": _threefry,
    "check_index": _check_index,
    "require": _require,
    "sigmoid": nn.sigmoid,
    "softplus": nn.softplus,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": _in_float64(lax.erf_inv),
    "ndtr": _ndtr,
    "log_ndtr": _in_float64(_log_ndtr),
    "inverse_mills": _in_float64(_inverse_mills),
    "lgamma": _in_float64(lambda x: jnp.where(jnp.isinf(x), x, lax.lgamma(x))),
    "polygamma": _in_float64(_polygamma),
    "bessel_i": _bessel_i,
}
