"""Rounding to whole numbers or to some decimals. No gradient flows through it."""

from __future__ import annotations

import numpy as np

from staticgraph.ir.dtypes import (
    FLOAT,
    is_float,
    is_inexact,
)
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.elementwise import ASSIGN
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_int, as_value
from staticgraph.ops.pointwise import piecewise_constant
from staticgraph.ops.registry import (
    MIRRORS,
    OpDef,
)

__all__ = ["ceil", "floor", "round"]

FLOOR = piecewise_constant("floor", 1, FLOAT, np.floor, finiteness=MIRRORS)
CEIL = piecewise_constant("ceil", 1, FLOAT, np.ceil, finiteness=MIRRORS)
ROUND = piecewise_constant("round", 1, FLOAT, np.rint, finiteness=MIRRORS)


def _rounded(rounding: OpDef, x: ValueLike) -> Value:
    x = as_value(x)
    return (rounding if is_inexact(x.dtype) else ASSIGN)(x)


@public
def floor(x: ValueLike) -> Value:
    """The greatest whole number that is at most `x`."""
    return _rounded(FLOOR, x)


@public
def ceil(x: ValueLike) -> Value:
    """The least whole number that is at least `x`."""
    return _rounded(CEIL, x)


@public
def round(x: ValueLike, decimals: int = 0) -> Value:
    """The nearest number with that many decimals; halves go to the even neighbour."""
    x, decimals = as_value(x), as_int(decimals, "decimals")
    most = np.finfo(x.dtype if is_float(x.dtype) else "float64").maxexp * 3 // 10  # 10**most is finite
    expect(abs(decimals) <= most, f"decimals from {-most} to {most} for {x.dtype}", decimals)
    if decimals == 0 or (decimals > 0 and not is_inexact(x.dtype)):
        return _rounded(ROUND, x)
    scale, real = 10.0 ** abs(decimals), x if is_float(x.dtype) else x.astype("float64")
    return as_value(ROUND(real * scale) / scale if decimals > 0 else ROUND(real / scale) * scale, x.dtype)
