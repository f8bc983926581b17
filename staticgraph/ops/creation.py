"""Values made from nothing but a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.ir.dims import Shape, Size, as_shape, as_size, is_size, is_static, maximum
from staticgraph.ir.dtypes import as_dtype, dtype_or_default, float64, get_default_dtype, int64, is_integer
from staticgraph.ir.value import DTypeLike, ShapeLike, SizeLike, Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.elementwise import where
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_real, as_value, given, result_dtype
from staticgraph.ops.registry import (
    source,
)
from staticgraph.ops.rounding import floor
from staticgraph.ops.views import BROADCAST_TO, with_trailing_axes

__all__ = ["arange", "eye", "full", "full_like", "linspace", "ones", "ones_like", "zeros", "zeros_like"]

# 0, 1, ..., size - 1
IOTA = source("iota", infer=lambda size: Spec((size,), int64), compute=lambda size: np.arange(size, dtype=int64))


def iota_along(shape: Shape, axis: int) -> Value:
    """Each element's position along one axis, in a form that broadcasts to `shape`."""
    return with_trailing_axes(IOTA(size=shape[axis]), len(shape) - axis - 1)


def diagonal_offsets(rows: Size, columns: Size) -> Value:
    """The matrix of column minus row."""
    return IOTA(size=columns) - iota_along((rows, columns), 0)


@public
def full(shape: ShapeLike, fill_value: ValueLike, dtype: DTypeLike | None = None) -> Value:
    """`fill_value` everywhere, by default in its own dtype.

    >>> scores = sg.full([x.shape[0], 10], -np.inf)
    """
    filled = BROADCAST_TO(as_value(fill_value, None if dtype is None else as_dtype(dtype)), shape=as_shape(shape))
    return given(filled, dtype is not None)


@public
def zeros(shape: ShapeLike, dtype: DTypeLike | None = None) -> Value:
    """Zeros, in the default float unless a dtype is given.

    >>> state = sg.zeros([x.shape[0], 128])
    """
    return full(shape, 0, dtype_or_default(dtype))


@public
def ones(shape: ShapeLike, dtype: DTypeLike | None = None) -> Value:
    """Ones, in the default float unless a dtype is given."""
    return full(shape, 1, dtype_or_default(dtype))


@public
def full_like(x: ValueLike, fill_value: ValueLike, dtype: DTypeLike | None = None) -> Value:
    """`fill_value` in the shape and dtype of `x`."""
    x = as_value(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


@public
def zeros_like(x: ValueLike, dtype: DTypeLike | None = None) -> Value:
    """Zeros in the shape and dtype of `x`."""
    return full_like(x, 0, dtype)


def or_zeros(values: Sequence[Value | None], likes: Sequence[Value]) -> list[Value]:
    """Gradients or tangents, with zeros spelt out for those that are absent."""
    return [zeros_like(like) if value is None else value for value, like in zip(values, likes, strict=True)]


@public
def ones_like(x: ValueLike, dtype: DTypeLike | None = None) -> Value:
    """Ones in the shape and dtype of `x`."""
    return full_like(x, 1, dtype)


@public
def arange(
    start: SizeLike | float, stop: SizeLike | float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Value:
    """The numbers from `start` up to but not including `stop`, `step` apart. Integer bounds may be dims.

    >>> positions = sg.arange(x.shape[1])
    """
    first: Any = 0 if stop is None else start
    end: Any = start if stop is None else stop
    expect(as_real(step, "the step") != 0, "a step that is not 0", step)
    natural: np.dtype
    if all(map(is_size, (first, end, step))):
        first, end = (as_size(bound) for bound in (first, end))
        values, natural = IOTA(size=maximum(-((first - end) // int(step)), 0)), int64
    else:
        first, end, step = (as_real(number, "a bound") for number in (first, end, step))
        expect(math.isfinite((end - first) / step), "finite bounds", first, end)
        values, natural = as_value(IOTA(size=max(math.ceil((end - first) / step), 0)), float64), get_default_dtype()
    values = values if step == 1 else values * step
    dtype, (count,) = natural if dtype is None else as_dtype(dtype), values.shape
    if is_integer(dtype) and is_static((first, count)) and count:
        limits = np.iinfo(dtype.name)
        fits = all(limits.min <= extreme <= limits.max for extreme in (first, first + (count - 1) * step))
        expect(fits, f"bounds that fit {dtype}", first, end)
    return as_value(values if first == 0 else values + first, dtype)


@public
def linspace(
    start: ValueLike, stop: ValueLike, num: SizeLike = 50, endpoint: bool = True, dtype: DTypeLike | None = None
) -> Value:
    """`num` evenly spaced numbers from `start` to `stop`, along a new first axis.

    >>> grid = sg.linspace(0, 1, 64)
    """
    if dtype is None:
        is_wide = any(isinstance(end, Value | np.ndarray) and result_dtype(end) is float64 for end in (start, stop))
        dtype = float64 if is_wide else get_default_dtype()
    num, dtype, start, stop = as_size(num, "num"), as_dtype(dtype), as_value(start, float64), as_value(stop, float64)
    steps = maximum(num - bool(endpoint), 1)
    index = iota_along((num, *[1] * max(start.ndim, stop.ndim)), 0)
    values = where(index == steps, stop, index * ((stop - start) / steps) + start)
    return as_value(floor(values) if is_integer(dtype) else values, dtype)


@public
def eye(N: SizeLike, M: SizeLike | None = None, k: int = 0, dtype: DTypeLike | None = None) -> Value:
    """An N by M matrix (by default square, and in the default float) with ones on its k-th diagonal.

    >>> regularized = gram + 1e-3 * sg.eye(gram.shape[0])
    """
    offsets = diagonal_offsets(as_size(N, "N"), as_size(N if M is None else M, "M"))
    return as_value(offsets == as_size(k, "k"), dtype_or_default(dtype))
