"""Comparisons and logic, whose results are bools. Operands broadcast, and are promoted to one dtype."""

from __future__ import annotations

import numpy as np

from staticgraph.ir.dtypes import (
    ANY,
    BOOL,
    ORDERED,
    bool_,
    is_complex,
)
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.operands import as_float, as_value, promote
from staticgraph.ops.pointwise import piecewise_constant
from staticgraph.ops.registry import (
    composite,
)

__all__ = [
    "equal", "greater", "greater_equal", "isfinite", "isinf", "isnan", "less", "less_equal", "logical_and",
    "logical_not", "logical_or", "logical_xor", "not_equal",
]  # fmt: skip

EQUAL = piecewise_constant("equal", 2, ANY, np.equal, predicate=True, is_commutative=True)
NOT_EQUAL = piecewise_constant("not_equal", 2, ANY, np.not_equal, predicate=True, is_commutative=True)
LESS = piecewise_constant("less", 2, ORDERED, np.less, predicate=True)
LESS_EQUAL = piecewise_constant("less_equal", 2, ORDERED, np.less_equal, predicate=True)
LOGICAL_AND = piecewise_constant("logical_and", 2, BOOL, np.logical_and, is_commutative=True)
LOGICAL_OR = piecewise_constant("logical_or", 2, BOOL, np.logical_or, is_commutative=True)
LOGICAL_XOR = piecewise_constant("logical_xor", 2, BOOL, np.logical_xor, is_commutative=True)
LOGICAL_NOT = piecewise_constant("logical_not", 1, BOOL, np.logical_not)


@public
def equal(x: ValueLike, y: ValueLike) -> Value:
    """`x == y`."""
    return EQUAL(*promote(x, y))


@public
def not_equal(x: ValueLike, y: ValueLike) -> Value:
    """`x != y`."""
    return NOT_EQUAL(*promote(x, y))


@public
def less(x: ValueLike, y: ValueLike) -> Value:
    """`x < y`."""
    return LESS(*promote(x, y))


@public
def less_equal(x: ValueLike, y: ValueLike) -> Value:
    """`x <= y`."""
    return LESS_EQUAL(*promote(x, y))


_GREATER = composite("greater")(lambda x, y: LESS(y, x))
_GREATER_EQUAL = composite("greater_equal")(lambda x, y: LESS_EQUAL(y, x))


@public
def greater(x: ValueLike, y: ValueLike) -> Value:
    """`x > y`."""
    return _GREATER(*promote(x, y))


@public
def greater_equal(x: ValueLike, y: ValueLike) -> Value:
    """`x >= y`."""
    return _GREATER_EQUAL(*promote(x, y))


def as_bool(item: ValueLike) -> Value:
    return as_value(item, bool_)


@public
def logical_and(x: ValueLike, y: ValueLike) -> Value:
    """Whether both are nonzero."""
    return LOGICAL_AND(as_bool(x), as_bool(y))


@public
def logical_or(x: ValueLike, y: ValueLike) -> Value:
    """Whether either is nonzero."""
    return LOGICAL_OR(as_bool(x), as_bool(y))


@public
def logical_xor(x: ValueLike, y: ValueLike) -> Value:
    """Whether exactly one is nonzero."""
    return LOGICAL_XOR(as_bool(x), as_bool(y))


@public
def logical_not(x: ValueLike) -> Value:
    """Whether `x` is zero."""
    return LOGICAL_NOT(as_bool(x))


_ISNAN = composite("isnan")(lambda x: x != x)


@composite("isinf")
def _ISINF(x: Value) -> Value:
    return _ISINF(x.real) | _ISINF(x.imag) if is_complex(x.dtype) else abs(as_float(x)) == np.inf


@composite("isfinite")
def _ISFINITE(x: Value) -> Value:
    return _ISFINITE(x.real) & _ISFINITE(x.imag) if is_complex(x.dtype) else abs(as_float(x)) < np.inf


@public
def isnan(x: ValueLike) -> Value:
    """Whether each element is NaN."""
    return _ISNAN(as_value(x))


@public
def isinf(x: ValueLike) -> Value:
    """Whether each element is inf or -inf."""
    return _ISINF(as_value(x))


@public
def isfinite(x: ValueLike) -> Value:
    """Whether each element is neither NaN nor infinite."""
    return _ISFINITE(as_value(x))
