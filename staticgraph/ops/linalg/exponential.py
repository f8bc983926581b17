"""The matrix exponential, by scaling and squaring a Taylor polynomial. It is all products, so it cannot fail."""

from __future__ import annotations

import math

from staticgraph.ir.dtypes import float32, float64
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.comparisons import isfinite
from staticgraph.ops.control import while_loop
from staticgraph.ops.elementwise import clip, maximum, stop_gradient, where
from staticgraph.ops.linalg.matrices import as_square, identity_like
from staticgraph.ops.maths import log2
from staticgraph.ops.operands import as_value
from staticgraph.ops.reductions import max_or_zero
from staticgraph.ops.rounding import ceil

__all__ = ["expm"]

# The polynomial's degree, and the norm up to which it is exact to rounding.
_TAYLOR = {float32: (12, 1.0), float64: (16, 0.75)}
_MAX_SAVED = 30  # squarings; the fourth power of 2**30 still fits a float32


def _norm(a: Value) -> Value:
    return max_or_zero(abs(stop_gradient(a)).sum(-2, keepdims=True), (a.ndim - 1,), keepdims=True)


def _halvings(ratio: Value) -> Value:
    """How many bring it down to 1; negative if it is well below."""
    return where(isfinite(ratio), ceil(log2(maximum(ratio, 2.0**-_MAX_SAVED))), 0)


@public
def expm(a: ValueLike) -> Value:
    """The matrix exponential.

    >>> transition = sg.linalg.expm(rates * t)
    """
    matrix = as_square(a)
    degree, radius = _TAYLOR[matrix.dtype]
    squarings = maximum(_halvings(_norm(matrix) / radius), 0)
    first = matrix * 0.5**squarings
    second = first @ first
    third, fourth = second @ first, second @ second
    # Powers may shrink much faster than the norm suggests, and each needless squaring loses a bit (Al-Mohy and Higham).
    size = maximum(_norm(third) ** (1 / 3), _norm(fourth) ** (1 / 4))
    saved = clip(-_halvings(size / radius), 0, squarings)
    powers = [identity_like(matrix), *(x * 2.0 ** (k * saved) for k, x in enumerate((first, second, third, fourth), 1))]

    def four_terms(start: int) -> Value:
        return sum((powers[k] / math.factorial(start + k) for k in (2, 1, 0)), powers[3] / math.factorial(start + 3))

    total = powers[4] / math.factorial(degree) + four_terms(degree - 4)
    for start in range(degree - 8, -1, -4):  # Paterson and Stockmeyer's scheme
        total = total @ powers[4] + four_terms(start)
    left = squarings - saved
    return while_loop(
        lambda done, x: (done < left).any(),
        lambda done, x: [done + 1, where(done < left, x @ x, x)],
        [as_value(0, matrix.dtype), total],
    )[1]
