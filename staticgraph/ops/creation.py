"""Values made from nothing but a shape."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.ir.dims import Shape, as_shape
from staticgraph.ir.dtypes import as_dtype, float32, int64
from staticgraph.ir.value import Spec
from staticgraph.ops.apply import public
from staticgraph.ops.operands import as_value
from staticgraph.ops.registry import define
from staticgraph.ops.views import BROADCAST_TO, with_shape

# 0, 1, ..., size - 1
IOTA = define(
    "iota", "source", infer=lambda size: Spec((size,), int64), compute=lambda size: np.arange(size, dtype=int64)
)


def iota_along(shape: Shape, axis: int) -> Any:
    """Each element's position along one axis, in a form that broadcasts to `shape`."""
    return with_shape(IOTA(size=shape[axis]), (shape[axis], *[1] * (len(shape) - axis - 1)))


@public
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    """`fill_value` everywhere, by default in its own dtype."""
    return BROADCAST_TO(as_value(fill_value, None if dtype is None else as_dtype(dtype)), shape=as_shape(shape))


@public
def zeros(shape: Any, dtype: Any = None) -> Any:
    """Zeros, by default float32."""
    return full(shape, 0, float32 if dtype is None else dtype)


@public
def ones(shape: Any, dtype: Any = None) -> Any:
    """Ones, by default float32."""
    return full(shape, 1, float32 if dtype is None else dtype)


@public
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    """`fill_value` in the shape and dtype of `x`."""
    x = as_value(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


@public
def zeros_like(x: Any, dtype: Any = None) -> Any:
    """Zeros in the shape and dtype of `x`."""
    return full_like(x, 0, dtype)


@public
def ones_like(x: Any, dtype: Any = None) -> Any:
    """Ones in the shape and dtype of `x`."""
    return full_like(x, 1, dtype)
