"""The five dtypes and how they combine."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.errors import InvalidTypeError

float32, float64 = np.dtype("float32"), np.dtype("float64")
int32, int64, bool_ = np.dtype("int32"), np.dtype("int64"), np.dtype("bool")
DTYPES = (bool_, int32, int64, float32, float64)
_CANONICAL = {dtype: dtype for dtype in DTYPES}


def as_dtype(dtype: Any) -> np.dtype:
    """One of the five dtypes, from a string or a NumPy dtype. They can be compared with `is`."""
    try:
        if dtype is not None:
            return _CANONICAL[np.dtype(dtype).newbyteorder("=")]
    except (TypeError, KeyError, ValueError, SyntaxError):
        pass
    raise InvalidTypeError(f"expected a dtype among {', '.join(map(str, DTYPES))}, got {dtype!r}")


def common_dtype(a: np.dtype, b: np.dtype) -> np.dtype:
    """The wider of the two, where any float is wider than any integer."""
    return a if a is b or DTYPES.index(a) > DTYPES.index(b) else b


def short_name(dtype: np.dtype) -> str:
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"
