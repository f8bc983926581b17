"""The primitives that read and write at indices computed at run time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import InvalidValueError, OutOfRangeError
from staticgraph.ir import dims
from staticgraph.ir.dims import (
    Dim,
    Shape,
    Size,
    broadcast_shapes,
    check_shape,
    format_shape,
    is_static,
    shapes_may_equal,
)
from staticgraph.ir.dtypes import ANY, BOOL, INT, NUMBER, REAL, float32, float64, int64
from staticgraph.ir.extents import generous, typical
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec, Value
from staticgraph.ops.axes import WHOLE, AxisRule, Split, aligned, long_axes, over_leading_axes
from staticgraph.ops.creation import IOTA, full, zeros_like
from staticgraph.ops.elementwise import where
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_value, check_dtypes
from staticgraph.ops.pointwise import define_pointwise, unbroadcasting
from staticgraph.ops.registry import (
    KEEPS_FINITE,
    MIRRORS,
    Finiteness,
    Kind,
    OpLike,
    composite,
    define,
    no_gradient,
    per_input,
)
from staticgraph.ops.views import CONCAT, move_axis, slice_axis, with_axes, with_shape, with_trailing_axes

_PLACES_PER_SORTED_INDEX = 64


def index_error(index: int, size: int) -> OutOfRangeError:
    return OutOfRangeError(f"index {index} is out of range for an axis of size {size}")


def _infer_check_index(index: Spec, size: Size, wrap: bool) -> Spec:
    check_shape((size,))
    check_dtypes(INT, index)
    return Spec(index.shape, int64)


def _compute_check_index(index: np.ndarray, size: int, wrap: bool = True) -> np.ndarray:
    index = index.astype(int64)
    if np.maximum.reduce(index.view("uint64"), None, initial=0) < size:  # the usual case, in one pass
        return index
    outside = (index < (-size if wrap else 0)) | (index >= size)
    if outside.any():
        raise index_error(int(index[outside].flat[0]), size)
    return np.where(index < 0, index + size, index)


# The index in [0, size), or an IndexError. With `wrap`, a negative one counts from the end.
CHECK_INDEX = define_pointwise(
    "check_index", infer=_infer_check_index, compute=_compute_check_index, gradient=no_gradient, may_fail=True
)


class RequirementError(InvalidValueError):
    """A `require` op met a false condition."""


def _infer_require(x: Spec, holds: Spec, message: str) -> Spec:
    check_dtypes(BOOL, holds)
    expect(isinstance(message, str), "a message", message)
    return Spec(broadcast_shapes(x.shape, holds.shape), x.dtype)


def _compute_require(x: np.ndarray, holds: np.ndarray, message: str) -> np.ndarray:
    x, holds = np.broadcast_arrays(x, holds)
    if not holds.all():
        raise RequirementError(message)
    return x


# x, once `holds` is true everywhere; otherwise the run fails with the message.
REQUIRE = define_pointwise(
    "require", infer=_infer_require, compute=_compute_require, may_fail=True, linear_in=((0,),), finiteness=MIRRORS,
    gradient=unbroadcasting(lambda g, out, x, holds, message: g),
)  # fmt: skip


def require_positive(x: Value, sizes: Iterable[Size], message: str) -> Value:
    """`x`, once a run has found the dynamic sizes positive. Unlike `expect`, the check outlives decomposition."""
    for size in sizes:
        if isinstance(size, Dim):
            x = REQUIRE(x, as_value(size) > 0, message=message)
    return x


def _selected_shape(x: Spec, indices: Sequence[Spec]) -> Shape:
    expect(0 < len(indices) <= x.ndim, f"from 1 to {x.ndim} indices into {x}", len(indices))
    for index in indices:
        check_dtypes(INT, index)
    return broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :]


def _checked(x: np.ndarray, indices: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    return tuple(_compute_check_index(index, size) for index, size in zip(indices, x.shape))


def _infer_scatter(x: Spec, value: Spec, *indices: Spec, accumulate: bool) -> Spec:
    shape = _selected_shape(x, indices)
    expect(shapes_may_equal(value.shape, shape), f"values of shape {format_shape(shape)}", value)
    return Spec(x.shape, check_dtypes(NUMBER if accumulate else ANY, x, value))


def adds_many_terms(x: Value | np.ndarray, value: Value | np.ndarray) -> bool:
    """Whether a scatter adds so many terms to the average element that float32 would lose digits."""
    return x.dtype == float32 and dims.is_static(x.shape + value.shape) and generous(value.size) > 256 * typical(x.size)


def _compute_scatter(x: np.ndarray, value: np.ndarray, *indices: np.ndarray, accumulate: bool) -> np.ndarray:
    if accumulate and adds_many_terms(x, value):
        return _compute_scatter(x.astype(float64), value.astype(float64), *indices, accumulate=True).astype(float32)
    result, where = np.array(x), _checked(x, indices)
    if accumulate:
        np.add.at(result, where, value)
    else:  # flat and contiguous, so that NumPy writes in order
        flat = tuple(index.ravel() for index in np.broadcast_arrays(*where))
        result[flat] = np.ascontiguousarray(value).reshape(flat[0].size, *x.shape[len(indices) :])
    return result


@composite("last_writes")
def _LAST_WRITES(*indices: Value, sizes: Shape) -> Value:
    """Whether no later index names the same place. A few indices into a large array are sorted, not looked up."""
    shape = broadcast_shapes(*(index.shape for index in indices))
    count, places = math.prod(shape), math.prod(sizes)
    if count == 1:
        return full(shape, True)
    if not is_static((count, places)) or not 0 < typical(count) * _PLACES_PER_SORTED_INDEX < typical(places):
        order = with_shape(IOTA(size=count), shape)
        return GATHER(SCATTER(full(sizes, -1), order, *indices, accumulate=False), *indices) == order
    flat = as_value(0, int64)
    for index, size in zip(indices, sizes):
        flat = flat * size + CHECK_INDEX(index, size=size, wrap=True)
    order = ARGSORT_LAST(flat := with_shape(flat, (count,)))
    ordered = GATHER(flat, order)
    is_last = CONCAT(slice_axis(ordered, 0, 1, count - 1), full([1], -1), axis=0) != ordered
    return with_shape(SCATTER(is_last, is_last, order, accumulate=False), shape)


def _scatter_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    (g,), (x, value, *indices) = cotangents, op.operands
    accumulates = op.attrs["accumulate"]
    grads: list[Any] = [None] * len(wanted)
    if wanted[0]:
        grads[0] = g if accumulates else SCATTER(g, zeros_like(value), *indices, accumulate=False)
    if wanted[1]:
        grads[1] = GATHER(g, *indices)
    if wanted[1] and not accumulates:  # of the writes to one place, only the last reaches the result
        is_last = _LAST_WRITES(*indices, sizes=x.shape[: len(indices)])
        grads[1] = where(with_trailing_axes(is_last, x.ndim - len(indices)), grads[1], 0)
    return grads


def _gather_splits(op: Op) -> Iterator[Split]:
    """Along the axes of the indices. Every part may read any row of the table."""
    (table, *indices), (output,) = op.operands, op.outputs
    rank = output.ndim - (table.ndim - len(indices))
    for axis in long_axes(output):
        if axis < rank:
            yield Split((None, *(aligned(index.shape, rank, axis) for index in indices)), (axis,))


def _scatter_finiteness(op: Op) -> Finiteness:
    return Finiteness(passes_on=(0, 1)) if op.attrs["accumulate"] else KEEPS_FINITE


# x[indices], where the indices broadcast together and stand for the leading axes.
GATHER = define(
    "gather", Kind.INDEXING, may_fail=True, first_index=1, axes=AxisRule(_gather_splits), linear_in=((0,),),
    finiteness=KEEPS_FINITE,
    infer=lambda x, *indices: Spec(_selected_shape(x, indices), x.dtype),
    compute=lambda x, *indices: x[_checked(x, indices)],
    gradient=per_input(lambda g, out, x, *indices: SCATTER(zeros_like(x), g, *indices, accumulate=True)),
)  # fmt: skip
# A copy of x with `value` written, or added, at x[indices], in order.
SCATTER = define(
    "scatter", Kind.INDEXING, infer=_infer_scatter, compute=_compute_scatter, gradient=_scatter_gradient,
    may_fail=True, first_index=2, axes=WHOLE, linear_in=((0, 1),), finiteness=_scatter_finiteness,
)  # fmt: skip


def gather_axis(x: Value, index: Any, axis: int) -> Value:
    """The entries at `index` along one axis, which the axes of `index` replace."""
    rows, count = GATHER(move_axis(x, axis, 0), index), index.ndim
    return with_axes(rows, [*range(count, count + axis), *range(count), *range(count + axis, rows.ndim)])


def _infer_argsort_last(x: Spec) -> Spec:
    expect(x.ndim > 0, "at least one axis", x)
    check_dtypes(REAL, x)
    return Spec(x.shape, int64)


# The stable ascending order along the last axis, with NaN last.
ARGSORT_LAST = define(
    "argsort_last", Kind.ROUTINE, infer=_infer_argsort_last, gradient=no_gradient, axes=over_leading_axes(1),
    compute=lambda x: np.argsort(x, -1, "stable").astype(int64),
)  # fmt: skip
