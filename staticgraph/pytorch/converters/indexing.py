"""Reading and writing at indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph import ops
from staticgraph.ir.dtypes import bool_, is_float
from staticgraph.ir.value import Spec
from staticgraph.ops.creation import iota_along
from staticgraph.ops.operands import as_value
from staticgraph.ops.views import spread, with_shape, with_trailing_axes
from staticgraph.pytorch.converters.shapes import at_least_1d, with_gradient_of
from staticgraph.pytorch.converters.table import converts


def _is_mask(index: Any) -> bool:
    return index is not None and str(index.dtype) in ("torch.bool", "torch.uint8")


def _as_tuple(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@converts("index.Tensor _unsafe_index", when=lambda x, indices: not any(map(_is_mask, indices)))
def _index(x: Any, indices: Sequence[Any]) -> Any:
    return x[_as_tuple(indices)]


def _has_fixed_shapes(x: Any, indices: Sequence[Any], value: Any, accumulate: bool) -> bool:
    """A mask is fine if it stands alone and all the places that it selects get the same value."""
    given = [index for index in indices if index is not None]
    if not any(map(_is_mask, given)):
        return True
    after = x.ndim - next(i for i, index in enumerate(indices) if index is not None) - given[0].ndim
    is_one_value = all(isinstance(n, int) and n == 1 for n in value.shape[: max(value.ndim - after, 0)])
    return len(given) == 1 and str(given[0].dtype) == "torch.bool" and is_one_value  # uint8 would arrive as indices


@converts("index_put _unsafe_index_put", when=_has_fixed_shapes)
def _index_put(x: Any, indices: Sequence[Any], value: Any, accumulate: bool) -> Any:
    axis, first = next((axis, index) for axis, index in enumerate(indices) if index is not None)
    if first.dtype is not bool_:
        return ops.index_put(x, _as_tuple(indices), value, accumulate)
    mask = with_trailing_axes(first, x.ndim - axis - first.ndim)
    value = as_value(with_shape(value, value.shape[-x.ndim :]), x.dtype)
    return ops.where(mask, x + value if accumulate else value, x)


converts("index_select")(lambda x, axis, index: ops.take(at_least_1d(x), index, axis))
converts("take")(lambda x, index: ops.take(x, index))
converts("one_hot", when=lambda x, count: count != -1)(lambda x, count: ops.one_hot(x, count))


@converts("embedding", when=lambda table, ids, padding_idx, by_frequency, sparse: not by_frequency)
def _embedding(table: Any, ids: Any, padding_idx: int, by_frequency: bool, sparse: bool) -> Any:
    return ops.embedding(ids, table, sparse, None if padding_idx < 0 else padding_idx)


@converts("embedding_renorm_")
def _limit_norms(table: Any, ids: Any, limit: float, order: float) -> Any:
    rows = table[ids]
    norms = ops.norm(rows, order, -1, keepdims=True)
    return ops.index_put(table, (ids,), ops.where(norms > limit, rows * (limit / (norms + 1e-7)), rows))


def _along(index: Any, axis: int) -> tuple[Any, ...]:
    """The places that `gather` and `scatter` visit: `index` along the axis, and its own positions along the others."""
    return tuple(index if i == axis % index.ndim else iota_along(index.shape, i) for i in range(index.ndim))


@converts("gather")
def _gather(x: Any, axis: int, index: Any, *, sparse_grad: bool) -> Any:
    return ops.zeros(index.shape) if index.size == 0 else at_least_1d(x)[_along(at_least_1d(index), axis)]


def _scattered(source: Any, index: Any, dtype: np.dtype) -> Any:
    """One value for each index. The source may be a number, or larger than the index."""
    source = as_value(source, dtype)
    return source[tuple(slice(size) for size in index.shape)] if source.ndim else spread(source, index.shape)


@converts("scatter.src scatter.value")
def _scatter(x: Any, axis: int, index: Any, source: Any, accumulate: bool = False) -> Any:
    if index.size == 0:
        return x
    index = at_least_1d(index)
    return ops.index_put(at_least_1d(x), _along(index, axis), _scattered(source, index, x.dtype), accumulate)


converts("scatter_add")(lambda x, axis, index, source: _scatter(x, axis, index, source, accumulate=True))


@converts("scatter_reduce", when=lambda x, axis, index, source, reduce, include_self: reduce != "prod")
def _scatter_reduce(x: Any, axis: int, index: Any, source: Any, reduce: str, *, include_self: bool) -> Any:
    if index.size == 0:
        return x
    x, index = at_least_1d(x), at_least_1d(index)
    places, source = _along(index, axis), _scattered(source, index, x.dtype)
    is_reached = ops.index_put(ops.zeros(x.shape, bool_), places, True)
    own_counts = ops.ones(x.shape, bool_) if include_self else ~is_reached
    counts = ops.ones(source.shape, bool_)
    if reduce in ("amax", "amin"):  # the mean of those that tie for the extreme, so they share the gradient
        extreme = ops.stop_gradient(_extremes(x, places, source, own_counts, reduce))
        if not is_float(x.dtype):
            return extreme
        own_counts, counts = own_counts & (x == extreme), source == extreme[places]
    total = ops.index_put(ops.where(own_counts, x, 0), places, ops.where(counts, source, 0), accumulate=True)
    if reduce == "sum":
        return total
    count = ops.index_put(as_value(own_counts, x.dtype), places, as_value(counts, x.dtype), accumulate=True)
    if reduce == "mean":
        return total / count if is_float(x.dtype) else total // count
    return with_gradient_of(total / count, extreme)


def _extremes(x: Any, places: Sequence[Any], source: Any, own_counts: Any, reduce: str) -> Any:
    """Written in sorted order, the extreme comes last and so stays."""
    order = ops.argsort(source.reshape([source.size]), descending=reduce == "amin")
    flat_places = tuple(spread(place, source.shape).reshape([source.size])[order] for place in places)
    written = ops.index_put(x, flat_places, source.reshape([source.size])[order])
    return ops.where(own_counts, (ops.maximum if reduce == "amax" else ops.minimum)(written, x), written)


@converts("index_reduce", when=lambda x, axis, index, source, reduce, include_self: reduce != "prod")
def _index_reduce(x: Any, axis: int, index: Any, source: Any, reduce: str, *, include_self: bool) -> Any:
    source = at_least_1d(source)
    index = with_shape(index, (index.size, *[1] * (source.ndim - 1 - axis % source.ndim)))
    return _scatter_reduce(x, axis, spread(index, source.shape), source, reduce, include_self=include_self)


@converts("masked_scatter")
def _masked_scatter(x: Any, mask: Any, source: Any, *, result: Spec) -> Any:
    mask = spread(mask, result.shape)
    counted = ops.cumsum(mask).reshape(result.shape)
    return ops.where(mask, ops.take(ops.pad(source.reshape([source.size]), [(1, 0)]), counted), x)


def _has_plain_gradient(table: Any, ids: Any, offsets: Any, by_frequency: bool, *_: Any) -> bool:
    return not by_frequency


@converts("embedding_bag", when=_has_plain_gradient)
def _embedding_bag(
    table: Any,
    ids: Any,
    offsets: Any,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Any,
    has_last_offset: bool,
    padding_idx: int | None = None,
    *,
    results: Sequence[Spec],
) -> list[Any]:
    """Only the first result is the user's. The others are for PyTorch's own gradient."""
    count, width = results[0].shape
    starts = ops.index_put(ops.zeros([ids.size + 1], "int64"), (offsets,), 1, accumulate=True)
    bags = ops.cumsum(starts)[:-1] - 1
    if padding_idx is not None:  # to a spare bag, like whatever follows the last offset
        bags = ops.where(ids == padding_idx % table.shape[0], count, bags)
    rows = ops.embedding(ids, table, sparse)
    rows = rows if weights is None else rows * weights[:, None]
    empty = ops.zeros([count + 1, width], table.dtype)
    if (reduce := ("sum", "mean", "amax")[mode]) == "amax":
        reduced = _index_reduce(empty, 0, bags, rows, reduce, include_self=False)
    else:
        reduced = ops.index_put(empty, (bags,), rows, accumulate=True)
    if reduce == "mean":
        reduced = reduced / ops.maximum(ops.index_put(empty[:, :1], (bags,), 1, accumulate=True), 1)
    return [reduced[:count], *(ops.zeros(spec.shape) for spec in results[1:])]
