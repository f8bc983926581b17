"""NumPy's indexing, and the ops that look up and place elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import InvalidTypeError, OutOfRangeError, UnsupportedError
from staticgraph.ir import dims
from staticgraph.ir.context import context
from staticgraph.ir.dims import Dim, Shape, Size, as_size, broadcast_shapes, format_shape
from staticgraph.ir.dtypes import INT, as_dtype, bool_, int32, int64, is_integer
from staticgraph.ir.value import DTypeLike, SizeLike, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.axes import over_leading_axes
from staticgraph.ops.creation import IOTA, iota_along, zeros_like
from staticgraph.ops.elementwise import stop_gradient, where
from staticgraph.ops.gathering import CHECK_INDEX, GATHER, SCATTER, gather_axis, index_error
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_axis, as_int, as_part_of, as_value, check_axes, check_dtypes
from staticgraph.ops.products import as_rows
from staticgraph.ops.registry import composite, per_input
from staticgraph.ops.sparse import SPARSE_ROWS
from staticgraph.ops.views import (
    RESHAPE,
    SLICE,
    UNSLICE,
    inverse_permutation,
    spread,
    with_axes,
    with_last_axis,
    with_shape,
)

__all__ = ["dynamic_slice", "embedding", "index_put", "one_hot", "sequence_mask", "take", "take_along_axis"]

# An `index` attr is a tuple of these, of sizes, of None and of (start, stop, step). Each ARRAY is an operand.
_ARRAY, _ELLIPSIS = "array", "..."


def as_indices(item: ValueLike) -> Value:
    """`item` as an integer Value. Like NumPy, it takes an empty list for integers."""
    is_empty = isinstance(item, list | tuple) and not item
    value = as_value(np.array(item, int64) if is_empty else list(item) if isinstance(item, range) else item)
    if not is_integer(value.dtype):
        raise InvalidTypeError(f"expected integer indices, got {value.spec}")
    return value


def _as_mask(item: ValueLike) -> np.ndarray | None:
    """The bool array that an index entry is, if it is one."""
    if isinstance(item, Value):
        if item.dtype is bool_ and context.block is not None:
            raise UnsupportedError("a bool index gives a shape that depends on data; use sg.where in a program")
        return item.numpy() if item.dtype is bool_ else None
    first = item
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, bool | np.bool_) or (isinstance(first, np.ndarray) and first.dtype == bool_):
        mask = np.asarray(item)
        return mask if mask.dtype == bool_ else None
    return None


def _encode(shape: Shape, index: Any) -> tuple[tuple[Any, ...], list[Any]]:
    """An index as an attr and a list of integer Values."""
    entries: list[Any] = []
    arrays, masks = [], {}
    for item in index if isinstance(index, tuple) else (index,):
        if item is None or item is Ellipsis:
            entries.append(item and _ELLIPSIS)
        elif isinstance(item, slice):
            start, stop = (None if end is None else as_size(end, "a slice's bound") for end in (item.start, item.stop))
            entries.append((start, stop, 1 if item.step is None else as_int(item.step, "a slice's step")))
        elif (mask := _as_mask(item)) is not None:
            expect(mask.ndim, "a bool index with at least one axis", mask)
            masks[len(entries)] = mask
            entries += [_ARRAY] * mask.ndim
            arrays += [as_indices(positions) for positions in mask.nonzero()]
        elif dims.is_size(item):
            entries.append(as_size(item))
        else:
            entries.append(_ARRAY)
            arrays.append(as_indices(item))
    for place, mask in masks.items():
        axis = _first_axes(entries, len(shape))[place]
        if not dims.shapes_may_equal(mask.shape, covered := shape[axis : axis + mask.ndim]):
            raise OutOfRangeError(f"expected a mask of shape {format_shape(covered)}, got {format_shape(mask.shape)}")
    return tuple(entries), arrays


def _first_axes(index: Sequence[Any], rank: int) -> list[int]:
    """The axis at which each entry starts, and then the first axis that no entry covers."""
    count = sum(entry is not None and entry != _ELLIPSIS for entry in index)
    if count > rank or index.count(_ELLIPSIS) > 1:
        raise OutOfRangeError(
            f"expected at most {rank} indices and one '...', got {count} and {index.count(_ELLIPSIS)}"
        )
    axes = [0]
    for entry in index:
        axes.append(axes[-1] + (0 if entry is None else rank - count if entry == _ELLIPSIS else 1))
    return axes


def _position(index: Size, size: Size) -> Size:
    if dims.is_static((index, size)) and not -size <= index < size:
        raise index_error(index, size)  # type: ignore[arg-type]
    return dims.from_end(index, size)


class _Basic(NamedTuple):
    """What an index's ints, slices and new axes do."""

    region: dict[str, Shape] | None  # the attrs of a slice, unless it would be the whole
    shape: Shape  # of the result, which still has the axes that the arrays index
    array_axes: list[int]  # those axes
    place: int  # where the arrays' own axes go

    def of(self, x: Value) -> Value:
        return with_shape(x if self.region is None else SLICE(x, **self.region), self.shape)


def _basic(x: Value, index: Sequence[Any]) -> _Basic:
    regions: list[tuple[Any, int, Any]] = [(0, 1, size) for size in x.shape]
    shape: list[Size] = []
    array_axes, places, axes = [], {}, _first_axes(index, x.ndim)
    for place, (entry, axis, end) in enumerate(zip(index, axes, axes[1:])):
        if entry is None:
            shape.append(1)
        elif entry == _ELLIPSIS:
            shape += x.shape[axis:end]
        elif type(entry) is tuple:
            regions[axis] = dims.slice_region(entry[0], entry[1], entry[2], x.shape[axis])
            shape.append(regions[axis][2])
        elif entry == _ARRAY:
            places[place] = len(shape)
            array_axes.append(len(shape))
            shape.append(x.shape[axis])
        else:
            places[place] = len(shape)
            regions[axis] = (_position(entry, x.shape[axis]), 1, 1)
    shape += x.shape[axes[-1] :]
    is_whole = regions == [(0, 1, size) for size in x.shape]
    region = None if is_whole else dict(zip(("starts", "steps", "sizes"), zip(*regions)))
    # NumPy's rule: the arrays' axes stay in place if the arrays and ints are side by side, and else go first.
    is_adjacent = places and max(places) - min(places) + 1 == len(places)
    return _Basic(region, tuple(shape), array_axes, places[min(places)] if is_adjacent else 0)


def _result_order(rank: int, arrays: Sequence[Any], place: int) -> list[int]:
    """The transpose that moves the leading axes of a gather to `place`."""
    count = max(array.ndim for array in arrays)
    return [*range(count, count + place), *range(count), *range(count + place, rank)]


def _to_front(rank: int, axes: Sequence[int]) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _getitem_gradient(g: Value, out: Value, x: Value, *arrays: Value, index: tuple[Any, ...]) -> Value:
    """With arrays it is one scatter into zeros, whatever else the index has, so it costs what was read."""
    if arrays:
        return _INDEX_PUT(zeros_like(x), g, *arrays, index=index, accumulate=True)
    region = _basic(x, index).region
    if region is None:
        return RESHAPE(g, shape=x.shape)
    return UNSLICE(with_shape(g, region["sizes"]), starts=region["starts"], steps=region["steps"], shape=x.shape)


@composite("getitem", gradient=per_input(_getitem_gradient))
def _GETITEM(x: Value, *arrays: Value, index: tuple[Any, ...]) -> Value:
    basic = _basic(x, index)
    part, axes, place = basic.of(x), basic.array_axes, basic.place
    expect(len(axes) == len(arrays), f"{len(axes)} index arrays", len(arrays))
    if not arrays:
        return RESHAPE(x, shape=x.shape) if part is x else part
    gathered = GATHER(with_axes(part, _to_front(part.ndim, axes)), *arrays)
    return with_axes(gathered, _result_order(gathered.ndim, arrays, place))


@public
def getitem(x: ValueLike, index: Any) -> Value:
    """`x[index]`, with ints, dims, slices, None, `...`, integer arrays and bool arrays that are known now."""
    x = as_value(x)
    entries, arrays = _encode(x.shape, index)
    return _GETITEM(x, *arrays, index=entries)


def _fitted(value: Any, shape: Shape) -> Value:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = RESHAPE(value, shape=value.shape[1:])
    return spread(value, shape)


def _ints_as_arrays(x: Value, index: Sequence[Any], arrays: Sequence[Value]) -> tuple[Any, Any]:
    """The same index, which has only ints, arrays and whole axes, with a 0-d array for each int."""
    given, entries, operands = iter(arrays), [], []
    for entry, axis in zip(index, _first_axes(index, x.ndim)):
        is_int = dims.is_size(entry)
        entries.append(_ARRAY if is_int else entry)
        if entries[-1] == _ARRAY:
            operands.append(as_value(_position(entry, x.shape[axis])) if is_int else next(given))
    return tuple(entries), tuple(operands)


def _flat_positions(x: Value, index: tuple[Any, ...], arrays: Sequence[Value]) -> Value:
    """Where each element of `x[index]` lies in the flattened `x`. No table of all the positions is made."""
    table = with_shape(IOTA(size=x.size), x.shape)
    if not arrays or x.size == 0:
        return _GETITEM(table, *arrays, index=index)
    basic, axes = _basic(x, index), [a for entry, a in zip(index, _first_axes(index, x.ndim)) if entry == _ARRAY]
    offsets = sum(
        CHECK_INDEX(array, size=x.shape[axis], wrap=True) * math.prod(x.shape[axis + 1 :])
        for array, axis in zip(arrays, axes, strict=True)
    )
    part = with_axes(basic.of(table), _to_front(len(basic.shape), basic.array_axes))
    first_row = _GETITEM(part, index=(0,) * len(arrays))
    positions = with_shape(as_value(offsets), as_value(offsets).shape + (1,) * first_row.ndim) + first_row
    return with_axes(positions, _result_order(positions.ndim, arrays, basic.place))


@composite("index_put")
def _INDEX_PUT(x: Value, value: Any, *arrays: Value, index: tuple[Any, ...], accumulate: bool) -> Value:
    if accumulate and x.dtype is bool_:
        return _INDEX_PUT(as_value(x, int64), as_value(value, int64), *arrays, index=index, accumulate=True) != 0
    picks = [entry for entry in index if entry not in (_ELLIPSIS, (None, None, 1))]
    if not picks or any(entry is None or type(entry) is tuple for entry in picks):
        positions = _flat_positions(x, index, arrays)
        flat = SCATTER(with_shape(x, (x.size,)), _fitted(value, positions.shape), positions, accumulate=accumulate)
        return with_shape(flat, x.shape)
    index, arrays = _ints_as_arrays(x, index, arrays)
    _, _, axes, place = _basic(x, index)
    order = _to_front(x.ndim, axes)
    front = with_axes(x, order)
    shape = broadcast_shapes(*(array.shape for array in arrays)) + front.shape[len(arrays) :]
    moved = _result_order(len(shape), arrays, place)
    value = with_axes(_fitted(value, tuple(shape[axis] for axis in moved)), inverse_permutation(moved))
    return with_axes(SCATTER(front, value, *arrays, accumulate=accumulate), inverse_permutation(order))


@public
def index_put(x: ValueLike, indices: Any, value: ValueLike, accumulate: bool = False) -> Value:
    """A copy of `x` after `x[indices] = value`, or with `value` added there. Of repeated writes the last one stays.

    `indices` is anything that `x[...]` takes; a list of arrays counts as a tuple of them. A bool Variable may be
    the index when every place that it selects gets the same value.

    >>> counts = sg.index_put(sg.zeros([10]), (labels,), 1.0, accumulate=True)
    """
    x = as_value(x)
    value = as_part_of(x, value)
    if isinstance(indices, list) and indices and all(getattr(item, "ndim", 0) for item in indices):
        indices = tuple(indices)
    mask = indices[0] if isinstance(indices, tuple) and len(indices) == 1 else indices
    if isinstance(mask, Value) and mask.dtype is bool_ and value.ndim <= x.ndim - mask.ndim:
        expect(dims.shapes_may_equal(mask.shape, x.shape[: mask.ndim]), f"a mask of the leading axes of {x.spec}", mask)
        mask, value = with_shape(mask, mask.shape + (1,) * (x.ndim - mask.ndim)), spread(value, x.shape)
        return where(spread(mask, x.shape), x + value if accumulate else value, x)
    entries, arrays = _encode(x.shape, indices)
    return _INDEX_PUT(x, value, *arrays, index=entries, accumulate=bool(accumulate))


@composite("take")
def _TAKE(x: Value, indices: Value, axis: int | None) -> Value:
    if axis is None or x.ndim == 0:
        x = with_shape(x, (x.size,))
    return gather_axis(x, indices, as_axis(axis or 0, x.ndim))


@public
def take(x: ValueLike, indices: ValueLike, axis: int | None = None) -> Value:
    """The entries at `indices` along an axis; without one, of the flattened `x`."""
    x = as_value(x)
    return _TAKE(x, as_indices(indices), axis=None if axis is None else as_axis(axis, x.ndim or 1))


@composite("dynamic_slice")
def _DYNAMIC_SLICE(x: Value, start: Value, size: Size, axis: int) -> Value:
    expect(start.shape == (), "one number for start", start)
    check_axes((axis,), x.ndim)
    spare = x.shape[axis] - dims.check_shape((size,))[0]
    expect(isinstance(spare, Dim) or spare >= 0, f"a size of at most {x.shape[axis]}", size)
    first = where(start < 0, as_value(start, int64) + x.shape[axis], start)
    return gather_axis(x, CHECK_INDEX(first + IOTA(size=size), size=x.shape[axis], wrap=False), axis)


@public
def dynamic_slice(x: ValueLike, start: ValueLike, size: SizeLike, axis: int = 0) -> Value:
    """`size` entries along an axis, from a `start` that may be computed. A negative one counts from the end.

    A slice that does not lie within `x` is an error. To write one, give `index_put` the index `start + arange(size)`.

    >>> window = sg.dynamic_slice(signal, t, 16)
    """
    x = as_value(x)
    return _DYNAMIC_SLICE(x, as_indices(start), size=as_size(size, "size"), axis=as_axis(axis, x.ndim))


@composite("take_along_axis")
def TAKE_ALONG_AXIS(x: Value, indices: Value, axis: int) -> Value:
    expect(indices.ndim == x.ndim, f"indices with {x.ndim} axes", indices)
    return GATHER(x, *(indices if i == axis else iota_along(x.shape, i) for i in range(x.ndim)))


@public
def take_along_axis(x: ValueLike, indices: ValueLike, axis: int | None = -1) -> Value:
    """From each line of `x` along the axis, the entries that the same line of `indices` names."""
    x = as_value(x)
    if axis is None:
        x, axis = with_shape(x, (x.size,)), 0
    return TAKE_ALONG_AXIS(x, as_indices(indices), axis=as_axis(axis, x.ndim))


def _embedding_gradient(g: Value, out: Value, ids: Value, table: Value, sparse: bool, padding_idx: int | None) -> Value:
    ids = CHECK_INDEX(ids, size=table.shape[0], wrap=False)  # a run may need the gradient and not the rows
    if padding_idx is not None:
        g = where(with_last_axis(ids == padding_idx), 0, g)
    if sparse:
        return SPARSE_ROWS(as_rows(g), with_shape(ids, (ids.size,)), rows=table.shape[0])
    return SCATTER(zeros_like(table), g, ids, accumulate=True)


@composite("embedding", axes=over_leading_axes(0, None, result_rank=1), gradient=per_input(None, _embedding_gradient))
def _EMBEDDING(ids: Value, table: Value, sparse: bool, padding_idx: int | None) -> Value:
    expect(table.ndim == 2, "a table of shape [rows,width]", table)
    rows = GATHER(table, CHECK_INDEX(ids, size=table.shape[0], wrap=False))
    return rows if padding_idx is None else where(with_last_axis(ids == padding_idx), stop_gradient(rows), rows)


@public
def embedding(ids: ValueLike, table: ValueLike, sparse: bool = False, padding_idx: int | None = None) -> Value:
    """The rows of `table` that `ids` name. A negative id is out of range.

    The row `padding_idx` gets no gradient. With `sparse`, optimizers update only the rows that were read.
    """
    ids, table = as_indices(ids), as_value(table)
    if padding_idx is not None and table.ndim:
        padding_idx = _position(as_int(padding_idx, "padding_idx"), table.shape[0])  # type: ignore[assignment]
    return _EMBEDDING(ids, table, sparse=bool(sparse), padding_idx=padding_idx)


def is_class(labels: Value, count: Size) -> Value:
    """One-hot rows of bools. A label outside [0, count) fails the run."""
    labels, classes = CHECK_INDEX(labels, size=count, wrap=False), IOTA(size=count)
    if not isinstance(count, Dim) and count < 2**31:  # twice as many fit a vector register
        labels, classes = as_value(labels, int32), as_value(classes, int32)
    return with_last_axis(labels) == classes


_ONE_HOT = composite("one_hot")(lambda x, num_classes, dtype: as_value(is_class(x, num_classes), dtype))


@public
def one_hot(x: ValueLike, num_classes: SizeLike, dtype: DTypeLike = "int64") -> Value:
    """A new last axis that is 1 at each element's class and 0 elsewhere. A negative class is out of range."""
    count = as_size(num_classes, "num_classes")
    expect(isinstance(count, Dim) or count > 0, "a positive num_classes", count)
    return _ONE_HOT(as_indices(x), num_classes=count, dtype=as_dtype(dtype))


@composite("sequence_mask")
def _SEQUENCE_MASK(lengths: Value, maxlen: Size, dtype: np.dtype) -> Value:
    check_dtypes(INT, lengths)
    return as_value(IOTA(size=maxlen) < with_last_axis(lengths), dtype)


@public
def sequence_mask(lengths: ValueLike, maxlen: SizeLike | None = None, dtype: DTypeLike = "bool") -> Value:
    """A new last axis of size `maxlen` that is true at the positions before each length.

    In eager mode `maxlen` defaults to the greatest length.
    """
    lengths = as_indices(lengths)
    if maxlen is None:
        if context.block is not None:
            raise InvalidTypeError("a program's shapes cannot depend on values, so give maxlen, such as x.shape[1]")
        maxlen = int(lengths.numpy().max(initial=0))
    return _SEQUENCE_MASK(lengths, maxlen=as_size(maxlen, "maxlen"), dtype=as_dtype(dtype))
