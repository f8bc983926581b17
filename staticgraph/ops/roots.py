"""The square of a root is smooth at 0, though the root has a kink there.

Every derivative of `norm(x)` at 0 is taken to be 0, so the chain rule alone gives `norm(x) ** 2` no curvature there.
Squaring a root therefore adds a term that is 0 everywhere, and that has the missing derivatives where the root is 0.
So does an even function such as `cos`, which is a series in the square.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.ir.context import context, using
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.value import Value
from staticgraph.ops.elementwise import ADD, DIVIDE, MULTIPLY, NEGATIVE, POWER, is_root, where
from staticgraph.ops.operands import as_value
from staticgraph.ops.views import replaced

_SCALED_OPERANDS = {MULTIPLY: (0, 1), DIVIDE: (0,), NEGATIVE: (0,)}
_MAX_SCALINGS = 3


def _path(value: Any, is_goal: Callable[[Any], bool], depth: int = _MAX_SCALINGS) -> list[int] | None:
    """The operand to follow at each scaling, to get from a value to the goal."""
    if value is None or value.op is None or value.stop_gradient or getattr(value.op, "arrays", ()) is None:
        return None  # no gradient flows here, or an eager graph has been freed
    if is_goal(value):
        return []
    for position in _SCALED_OPERANDS.get(value.op.definition, ()) if depth else ():
        if (rest := _path(value.op.operands[position], is_goal, depth - 1)) is not None:
            return [position, *rest]
    return None


def _missing_term(value: Value, path: list[int], times: int) -> Value | None:
    """The root's smooth square where the root is 0, with each scaling on the path applied so many times."""
    op = value.op.recall() if hasattr(value.op, "recall") else value.op
    if not path:
        smooth = op.definition.squared(*op.operands, **op.attrs)
        return None if smooth is None else where(value == 0, smooth, 0)
    term = _missing_term(op.operands[path[0]], path[1:], times)
    for _ in range(0 if term is None else times):
        term = op.definition(*replaced(op.operands, path[0], term))
    return term


def _missing_square(result: Value, value: Value, path: list[int] | None, times: int) -> Value | None:
    if path is None or not context.is_grad_enabled or not is_float(result.dtype):
        return None
    with using(reads_latest=False):
        return _missing_term(value, path, times)


def _completed(result: Value, value: Value, path: list[int] | None, times: int, power: int = 1) -> Value:
    if (term := _missing_square(result, value, path, times)) is None:
        return result
    term = term if power == 1 else POWER(term, as_value(power, term.dtype))
    return ADD(result, where(result == 0, term, 0) if path else term)  # a scale may be infinite


def smooth_power(result: Value, base: Value, exponent: int) -> Value:
    """`result`, which is an even power of `base`, with all its derivatives if that is a root or a multiple of one."""
    return _completed(result, base, _path(base, is_root), times=2, power=exponent // 2)


def smooth_even_function(result: Value, x: Value, series: Sequence[float]) -> Value:
    """`result`, which is a constant plus `series[k] * x ** (2 * k + 2)` near 0, with those derivatives at a root."""
    if (square := _missing_square(result, x, _path(x, is_root), times=2)) is None:
        return result
    square, terms = where(x == 0, square, 0), as_value(0, result.dtype)
    for coefficient in reversed(series):
        terms = MULTIPLY(terms + coefficient, square)
    return ADD(result, terms)


def smooth_product(result: Value, x: Value, y: Value) -> Value:
    """`result`, which is `x * y`, with all its derivatives if one is a root and the other a multiple of it."""
    if x is y:
        return smooth_power(result, x, 2)
    root, other = (y, x) if is_root(y) else (x, y)
    return _completed(result, other, _path(other, lambda value: value.primary is root.primary), times=1)
