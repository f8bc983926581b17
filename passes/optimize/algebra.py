"""Rewrites of one op that give the same bits for every input, NaN, inf and signed zeros included.

A rule takes the op's operands and attrs, and returns the value to use in its place, or None.
"""

from __future__ import annotations

import math

from staticgraph.ir.dims import Shape
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.value import Value
from staticgraph.ops.views import RESHAPE, TRANSPOSE, spread
from staticgraph.passes.rewriter.recorders import OpRule
from staticgraph.passes.rewriter.rules import made_by, scalar_of


def is_zeros(value: Value) -> bool:
    """Whether it is +0.0 spread over a shape."""
    op = made_by(value, "broadcast_to")
    return op is not None and _is(op.operands[0], 0.0, value)


def _is(value: Value, number: float, other: Value) -> bool:
    """Whether `value` is that constant, down to the sign of a float zero, and leaves the shape of `other` alone."""
    scalar = scalar_of(value)
    if scalar != number or value.ndim > other.ndim:
        return False
    return not is_float(value.dtype) or math.copysign(1, scalar) == math.copysign(1, number)


def _unless_neutral(number: float) -> OpRule:
    return lambda x, y: x if _is(y, number, x) else y if _is(x, number, y) else None


def _undo(op_type: str) -> OpRule:
    return lambda x: op.operands[0] if (op := made_by(x, op_type)) else None


def _reshape(x: Value, shape: Shape) -> Value | None:
    if x.shape == shape:
        return x
    return RESHAPE(op.operands[0], shape=shape) if (op := made_by(x, "reshape")) else None


def _transpose(x: Value, axes: tuple[int, ...]) -> Value | None:
    if axes == tuple(range(len(axes))):
        return x
    op = made_by(x, "transpose")
    return op and TRANSPOSE(op.operands[0], axes=tuple(op.attrs["axes"][axis] for axis in axes))


def _where(condition: Value, x: Value, y: Value) -> Value | None:
    chosen = scalar_of(condition)
    if chosen is None or condition.ndim:
        return None
    kept, dropped = (x, y) if chosen else (y, x)
    return kept if dropped.shape in ((), kept.shape) else None


def _broadcast_to(x: Value, shape: Shape) -> Value | None:
    if x.shape == shape:
        return x
    return spread(op.operands[0], shape) if (op := made_by(x, "broadcast_to")) else None


def _whole_region(
    x: Value, starts: Shape, steps: Shape, sizes: Shape | None = None, shape: Shape | None = None
) -> Value | None:
    is_whole = x.shape in (sizes, shape) and all(a == 0 for a in starts) and all(step == 1 for step in steps)
    return x if is_whole else None


RULES: dict[str, OpRule] = {
    "add": _unless_neutral(-0.0),  # adding +0.0 would turn -0.0 into 0.0
    "subtract": lambda x, y: x if _is(y, 0.0, x) else None,
    "multiply": _unless_neutral(1),
    "divide": lambda x, y: x if _is(y, 1, x) else None,
    "power": lambda x, y: x if _is(y, 1, x) else None,
    "negative": _undo("negative"),
    "logical_not": _undo("logical_not"),
    "cast": lambda x, dtype: x if x.dtype is dtype else None,
    "where": _where,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast_to": _broadcast_to,
    "slice": _whole_region,
    "unslice": _whole_region,
    "concat": lambda *parts, axis: parts[0] if len(parts) == 1 else None,
}
