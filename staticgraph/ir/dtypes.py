"""The dtype table: what each dtype is, and how two combine. Nothing else reads NumPy's `kind` letter.

The predicates also answer for dtypes outside the table, such as the float16 or uint8 of a user's array.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from staticgraph.errors import InvalidTypeError

DTypeLike: TypeAlias = str | type | np.dtype


class Category(enum.Flag):
    """A sort of number, or a set of sorts. Each holds the values of those before it."""

    BOOL = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()
    COMPLEX = enum.auto()

    def __str__(self) -> str:
        return " or ".join(str(member.name).lower() for member in self)


BOOL, INT, FLOAT, COMPLEX = Category.BOOL, Category.INT, Category.FLOAT, Category.COMPLEX
REAL = INT | FLOAT
ORDERED = BOOL | REAL
INEXACT = FLOAT | COMPLEX
NUMBER = REAL | COMPLEX
ANY = BOOL | NUMBER
_CATEGORY_OF_KIND = {"b": BOOL, "i": INT, "u": INT, "f": FLOAT, "c": COMPLEX}

float32, float64 = np.dtype("float32"), np.dtype("float64")
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")
int32, int64, bool_ = np.dtype("int32"), np.dtype("int64"), np.dtype("bool")


class Row(NamedTuple):
    short_name: str
    promotes_to: tuple[np.dtype, ...]  # its edges in the promotion lattice, which lead to later rows
    is_differentiable: bool
    part: np.dtype | None = None  # of a complex dtype's real and imaginary parts


TABLE = {
    bool_: Row("bool", (int32,), is_differentiable=False),
    int32: Row("i32", (int64,), is_differentiable=False),
    int64: Row("i64", (float32,), is_differentiable=False),
    float32: Row("f32", (float64, complex64), is_differentiable=True),
    float64: Row("f64", (complex128,), is_differentiable=True),
    complex64: Row("c64", (complex128,), is_differentiable=True, part=float32),
    complex128: Row("c128", (), is_differentiable=True, part=float64),
}
DTYPES = tuple(TABLE)
_CANONICAL = {dtype: dtype for dtype in DTYPES}


def as_dtype(dtype: Any) -> np.dtype:
    """A dtype of the table, from a string or a NumPy dtype. They can be compared with `is`."""
    try:
        if dtype is not None:
            return _CANONICAL[np.dtype(dtype).newbyteorder("=")]
    except (TypeError, KeyError, ValueError, SyntaxError):
        pass
    hint = "; a shape is one argument, as in [2, 3]" if type(dtype) is int else ""
    raise InvalidTypeError(f"expected a dtype among {', '.join(map(str, DTYPES))}, got {dtype!r}{hint}")


class _Default:
    float = float32


def set_default_dtype(dtype: DTypeLike) -> None:
    """Choose the float that Python numbers, creation ops, feeds and new layers get from now on, in all threads.

    >>> sg.set_default_dtype("float64")
    """
    if dtype is None or not is_float(as_dtype(dtype)):
        raise InvalidTypeError(f"set_default_dtype: expected float32 or float64, got {dtype!r}")
    _Default.float = as_dtype(dtype)


def get_default_dtype() -> np.dtype:
    """The float of `set_default_dtype`: float32 until it is set."""
    return _Default.float


def dtype_or_default(dtype: DTypeLike | None) -> np.dtype:
    return _Default.float if dtype is None else as_dtype(dtype)


def short_name(dtype: np.dtype) -> str:
    return TABLE[dtype].short_name if dtype in TABLE else str(dtype)


def category_of(dtype: np.dtype) -> Category:
    """Empty for what is no number."""
    return _CATEGORY_OF_KIND.get(dtype.kind) or Category(0)


def is_bool(dtype: np.dtype) -> bool:
    return dtype.kind == "b"


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def is_unsigned(dtype: np.dtype) -> bool:
    return dtype.kind == "u"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f"


def is_complex(dtype: np.dtype) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: np.dtype) -> bool:
    """Whether it is float or complex, and so has NaN and inf."""
    return dtype.kind in "fc"


def real_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of the real part."""
    return dtype if (part := TABLE[dtype].part) is None else part


def complex_dtype(dtype: np.dtype) -> np.dtype:
    """The least complex dtype that it promotes to."""
    return common_dtype(dtype, complex64)


def widest(dtype: np.dtype) -> np.dtype:
    """The widest dtype of the table in the same category, which long sums are kept in."""
    return _WIDEST[category_of(dtype)]


def is_numeric(dtype: np.dtype) -> bool:
    """Whether an array of it can be converted to a dtype of the table."""
    return dtype.kind in _CATEGORY_OF_KIND


def is_differentiable(dtype: np.dtype) -> bool:
    """Whether a value of this dtype of the table can have a gradient."""
    return TABLE[dtype].is_differentiable


def holder_of(dtype: np.dtype) -> np.dtype:
    """The narrowest dtype of the table, in the same category, for the values of a numeric NumPy dtype."""
    size = 2 * dtype.itemsize if is_unsigned(dtype) else dtype.itemsize
    alike = [candidate for candidate in DTYPES if category_of(candidate) is category_of(dtype)]
    return next((candidate for candidate in alike if candidate.itemsize >= size), alike[-1])


def _upper_bounds(dtype: np.dtype) -> set[np.dtype]:
    return {dtype}.union(*map(_upper_bounds, TABLE[dtype].promotes_to))


_WIDEST = {category_of(dtype): dtype for dtype in DTYPES}
_JOINS = {(a, b): min(_upper_bounds(a) & _upper_bounds(b), key=DTYPES.index) for a in DTYPES for b in DTYPES}


def common_dtype(a: np.dtype, b: np.dtype) -> np.dtype:
    """The least dtype that both promote to. Any float is above any integer."""
    return a if a is b else _JOINS[a, b]
