"""Complex functions in real arithmetic. Each takes the parts of its operands, and gives those of its result."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from staticgraph import ops
from staticgraph.ir.extents import typical
from staticgraph.ir.value import Value
from staticgraph.ops.complex_numbers import COMPLEX, IMAG, REAL
from staticgraph.ops.products import MATMUL
from staticgraph.ops.views import move_axis, with_axes, with_shape
from staticgraph.passes.lower.legalization import product_as_sum
from staticgraph.passes.optimize.broadcasts import unbroadcast
from staticgraph.passes.rewriter.rules import made_by, scalar_of

_LARGEST_MULTIPLIED_POWER = 100
_THIN = 4


class Parts(NamedTuple):
    re: Value
    im: Value


def parts_of(z: Value) -> Parts:
    return Parts(REAL(z), IMAG(z))


def _number(part: Value) -> float | None:
    return scalar_of(unbroadcast(part))


def _bilinear(product: Callable[[Value, Value], Value], a: Parts, b: Parts) -> Parts:
    """A factor that is known to be real, or imaginary, needs half of the products."""
    for own, times in ((a, lambda x, y: product(x, y)), (b, lambda x, y: product(y, x))):
        other = b if own is a else a
        if _number(own.im) == 0:
            return Parts(times(own.re, other.re), times(own.re, other.im))
        if _number(own.re) == 0:
            return Parts(-times(own.im, other.im), times(own.im, other.re))
    return Parts(product(a.re, b.re) - product(a.im, b.im), product(a.re, b.im) + product(a.im, b.re))


def multiply(a: Parts, b: Parts) -> Parts:
    return _bilinear(ops.multiply, a, b)


def _real_matmul(a: Value, b: Value) -> Value:
    """A conjugate's sign goes on the product, where a sum absorbs it, and not on a copy of the operand."""
    if op := made_by(a, "negative"):
        return -_real_matmul(op.operands[0], b)
    return -MATMUL(a, op.operands[0]) if (op := made_by(b, "negative")) else MATMUL(a, b)


def matmul(a: Parts, b: Parts) -> Parts:
    """Four real products, unless they are so thin that one fused loop over the operands does better."""
    left, right = COMPLEX(*a), COMPLEX(*b)
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    if type(inner) is int and 0 < inner <= _THIN:
        return parts_of(ops.add_n([left[..., k : k + 1] * right[..., k : k + 1, :] for k in range(inner)]))
    if typical(rows) <= _THIN and typical(columns) <= _THIN:
        return parts_of(product_as_sum(left, right))
    return _bilinear(_real_matmul, a, b)


def divide(a: Parts, b: Parts) -> Parts:
    if _number(b.im) == 0:
        return Parts(a.re / b.re, a.im / b.re)
    # Smith's way: the ratio of the divisor's smaller part to its larger keeps every step in range.
    is_flat = abs(b.re) >= abs(b.im)
    large, small = ops.where(is_flat, b.re, b.im), ops.where(is_flat, b.im, b.re)
    first, second = ops.where(is_flat, a.re, a.im), ops.where(is_flat, a.im, a.re)
    ratio = ops.where(small == 0, 0, small / large)
    divisor = large + small * ratio
    cross = (second - first * ratio) / divisor
    return Parts((first + second * ratio) / divisor, ops.where(is_flat, cross, -cross))


def _scaled(factor: Value, wave: Value) -> Value:
    """Their product, which is 0 where the wave is, even if the factor has overflowed."""
    return ops.where(wave == 0, wave, factor * wave)


def exp(z: Parts) -> Parts:
    size = ops.exp(z.re)
    return Parts(size * ops.cos(z.im), _scaled(size, ops.sin(z.im)))


def expm1(z: Parts) -> Parts:
    return Parts(ops.expm1(z.re) * ops.cos(z.im) - 2 * ops.square(ops.sin(z.im / 2)), exp(z).im)


def _log_near_one(z: Parts, excess: Value) -> Parts:
    """`excess` is |z|^2 - 1, which near the unit circle has the digits that |z| lacks."""
    size = ops.where(abs(excess) < 0.5, 0.5 * ops.log1p(excess), ops.log(ops.hypot(*z)))
    return Parts(size, ops.arctan2(z.im, z.re))


def log(z: Parts) -> Parts:
    large, small = ops.maximum(abs(z.re), abs(z.im)), ops.minimum(abs(z.re), abs(z.im))
    return _log_near_one(z, (large - 1) * (large + 1) + small * small)


def log1p(z: Parts) -> Parts:
    return _log_near_one(Parts(z.re + 1, z.im), z.re * (z.re + 2) + z.im * z.im)


def sqrt(z: Parts) -> Parts:
    """The larger part of the root comes from a sum that cannot cancel, and the smaller from dividing by it."""
    is_huge = ops.maximum(abs(z.re), abs(z.im)) > 1e30
    re, im = (ops.where(is_huge, part / 16, part * 4) for part in z)
    large = ops.sqrt((abs(re) + ops.hypot(re, im)) / 2) * ops.where(is_huge, ops.full((), 4, z.re.dtype), 0.5)
    large = ops.where(ops.isinf(z.im), math.inf, large)
    small = ops.where((z.im == 0) | ops.isinf(z.im), z.im, z.im / (large + large))
    is_below = (z.im < 0) | (1 / z.im < 0)  # the sign of a zero chooses the side of the cut
    return Parts(ops.where(z.re < 0, abs(small), large), ops.where(z.re < 0, ops.where(is_below, -large, large), small))


def power(z: Parts, exponent: Parts) -> Parts:
    n = _number(exponent.re) if _number(exponent.im) == 0 else None
    if n is not None and n % 1 == 0 and abs(n) <= _LARGEST_MULTIPLIED_POWER:
        result = one = Parts(ops.ones_like(exponent.re), ops.zeros_like(exponent.re))
        for bit in f"{abs(int(n)):b}":
            result = multiply(result, result)
            result = multiply(result, z) if bit == "1" else result
        return divide(one, result) if n < 0 else result
    general, is_origin = exp(multiply(exponent, log(z))), (z.re == 0) & (z.im == 0)
    is_one, is_zero = (exponent.re == 0) & (exponent.im == 0), is_origin & (exponent.re > 0)
    return Parts(ops.where(is_one, 1, ops.where(is_zero, 0, general.re)), ops.where(is_one | is_zero, 0, general.im))


def sinh(z: Parts) -> Parts:
    return Parts(ops.sinh(z.re) * ops.cos(z.im), _scaled(ops.cosh(z.re), ops.sin(z.im)))


def cosh(z: Parts) -> Parts:
    return Parts(ops.cosh(z.re) * ops.cos(z.im), _scaled(ops.sinh(z.re), ops.sin(z.im)))


def tanh(z: Parts) -> Parts:
    t, s = ops.tanh(z.re), ops.tan(z.im)
    divisor = 1 + ops.square(t * s)
    return Parts(t * (1 + s * s) / divisor, s / ops.square(ops.cosh(z.re)) / divisor)


def _times_i(z: Parts) -> Parts:
    return Parts(-z.im, z.re)


def _over_i(z: Parts) -> Parts:
    return Parts(z.im, -z.re)


def cumprod(z: Parts, axis: int) -> Parts:
    rows = [move_axis(part, axis, 0) for part in z]
    start = ops.ones(rows[0].shape[1:], z.re.dtype), ops.zeros(rows[0].shape[1:], z.re.dtype)
    _, products = ops.scan(lambda so_far, row: (tuple(multiply(Parts(*so_far), Parts(*row))),) * 2, start, rows)
    return Parts(*(move_axis(part, 0, axis) for part in products))


def prod(z: Parts, axis: tuple[int, ...], keepdims: bool) -> Parts:
    """By halves, so that every step is one product of whole arrays."""
    shape = z.re.shape
    rest = [i for i in range(len(shape)) if i not in axis]
    kept = [1 if i in axis else size for i, size in enumerate(shape) if keepdims or i in rest]
    count = math.prod(shape[i] for i in axis)
    rows = with_shape(with_axes(COMPLEX(*z), [*axis, *rest]), (count, *kept))
    if count == 0:
        return parts_of(ops.ones(kept, rows.dtype))
    while (half := len(rows) // 2) > 0:
        products = rows[:half] * rows[half : 2 * half]
        rows = ops.concat([products, rows[-1:]]) if len(rows) % 2 else products
    return parts_of(rows[0])


RULES: dict[str, Callable[..., Any]] = {
    **{rule.__name__: rule for rule in (multiply, divide, power, exp, expm1, log, log1p, sqrt, sinh, cosh, tanh)},
    "prod": prod,
    "cumprod": cumprod,
    "matmul": matmul,
    "conj": lambda z: Parts(z.re, -z.im),
    "log2": lambda z: Parts(*(part / math.log(2) for part in log(z))),
    "log10": lambda z: Parts(*(part / math.log(10) for part in log(z))),
    "sin": lambda z: _over_i(sinh(_times_i(z))),
    "cos": lambda z: cosh(_times_i(z)),
    "tan": lambda z: _over_i(tanh(_times_i(z))),
    "equal": lambda a, b: (a.re == b.re) & (a.im == b.im),
    "not_equal": lambda a, b: (a.re != b.re) | (a.im != b.im),
}
