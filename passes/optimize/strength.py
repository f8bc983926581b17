"""Cheaper forms of single primitives with static shapes. NaN and inf are kept, but rounding may differ."""

from __future__ import annotations

import math

from staticgraph.ir.context import context
from staticgraph.ir.dims import Shape
from staticgraph.ir.dtypes import is_integer
from staticgraph.ir.value import Value
from staticgraph.ops.elementwise import ADD, BITWISE_AND, MULTIPLY, SUBTRACT
from staticgraph.ops.inference import infer
from staticgraph.ops.products import MATMUL, as_rows
from staticgraph.ops.views import slice_axis, spread, with_shape
from staticgraph.passes.lower.legalization import product_as_sum
from staticgraph.passes.optimize.algebra import RULES
from staticgraph.passes.optimize.broadcasts import unbroadcast
from staticgraph.passes.optimize.gram import gram_product, is_large_gram_product
from staticgraph.passes.rewriter.recorders import OpRule
from staticgraph.passes.rewriter.rules import made_by, scalar_of


def _power(x: Value, y: Value) -> Value | None:
    exponent = scalar_of(y)
    if exponent not in (1, 2, 3, 4) or y.ndim > x.ndim:
        return None
    return x if exponent == 1 else x * x if exponent == 2 else x * x * x if exponent == 3 else (x * x) * (x * x)


def _divide(x: Value, y: Value) -> Value | None:
    divisor = scalar_of(y)
    is_power_of_two = divisor is not None and 2.0**-100 < abs(divisor) < 2.0**100 and abs(math.frexp(divisor)[0]) == 0.5
    return x * (1 / y) if is_power_of_two and scalar_of(x) is None else None


def _remainder(x: Value, y: Value) -> Value | None:
    divisor = scalar_of(y)
    is_power_of_two = is_integer(x.dtype) and divisor is not None and divisor > 0 and divisor & (divisor - 1) == 0
    return BITWISE_AND(x, y - 1) if is_power_of_two else None


def _add(x: Value, y: Value) -> Value | None:
    for kept, other in ((x, y), (y, x)):
        if op := made_by(other, "negative"):
            return SUBTRACT(kept, op.operands[0])
    return RULES["add"](x, y)


def _subtract(x: Value, y: Value) -> Value | None:
    return ADD(x, op.operands[0]) if (op := made_by(y, "negative")) else RULES["subtract"](x, y)


def _multiply(x: Value, y: Value) -> Value | None:
    """Signs move outward, where a sum can absorb them and products that differ only in sign are shared."""
    for kept, other in ((x, y), (y, x)):
        if op := made_by(other, "negative"):
            return MULTIPLY(-kept, op.operands[0]) if scalar_of(kept) is not None else -MULTIPLY(kept, op.operands[0])
    return RULES["multiply"](x, y)


def _matmul(a: Value, b: Value) -> Value | None:
    shape, inner = infer(MATMUL, [a, b], {})[0].shape, a.shape[-1]
    in_loop = context.block is not None and context.block.is_loop
    if inner == 1 and not (in_loop and made_by(a, "transpose")):  # a loop's weight gradients become one product later
        return a * b
    if b.ndim == 2 and a.ndim > 2 and made_by(a, "windows") is None:
        return with_shape(MATMUL(as_rows(a), b), shape)
    if is_large_gram_product(a, b):
        return gram_product(a)
    rows = unbroadcast(a)
    if a.shape[-2] not in (0, 1) and rows is not a and (rows.ndim < 2 or rows.shape[-2] == 1):  # every row is the same
        return spread(MATMUL(spread(rows, (*a.shape[:-2], 1, inner)), b), shape)
    return product_as_sum(a, b) if shape[-1] == 1 else None


def _transpose(x: Value, axes: tuple[int, ...]) -> Value | None:
    """With only one real axis it is a reshape, and says nothing about order in memory."""
    if x.ndim > 2 and sum(size != 1 for size in x.shape) < 2:
        return with_shape(x, [x.shape[axis] for axis in axes])
    return RULES["transpose"](x, axes)


def _slice(x: Value, starts: Shape, steps: Shape, sizes: Shape) -> Value | None:
    """A slice that lies within one part of a concat reads that part."""
    op = made_by(x, "concat")
    if op is not None and all(step == 1 for step in steps):
        axis = op.attrs["axis"]
        if all(n == m for i, (n, m) in enumerate(zip(sizes, x.shape)) if i != axis):
            part, start = _innermost_part(x, axis, starts[axis], sizes[axis])
            if part is not x:
                return slice_axis(part, axis, start, sizes[axis])
    return RULES["slice"](x, starts, steps, sizes)


def _innermost_part(x: Value, axis: int, start: int, size: int) -> tuple[Value, int]:
    """The part that holds a range, and where it starts there. Appending in a loop nests concats to any depth."""
    while (op := made_by(x, "concat")) and op.attrs["axis"] == axis:
        within = start
        for part in op.operands:
            if 0 <= within <= part.shape[axis] - size:
                break
            within -= part.shape[axis]
        else:
            break
        x, start = part, within
    return x, start


FASTER: dict[str, OpRule] = {
    **RULES, "add": _add, "subtract": _subtract, "multiply": _multiply, "divide": _divide, "power": _power,
    "remainder": _remainder, "matmul": _matmul, "slice": _slice, "transpose": _transpose,
}  # fmt: skip
