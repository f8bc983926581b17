"""Views, copies, and the ops that join, cut and pad."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from staticgraph import ops
from staticgraph.ir import dims
from staticgraph.ir.value import Spec
from staticgraph.ops.convolution import PADDING_MODES
from staticgraph.ops.creation import iota_along
from staticgraph.ops.operands import as_value
from staticgraph.ops.views import slice_axis
from staticgraph.pytorch.converters.table import converts


def at_least_1d(x: Any) -> Any:
    """PyTorch takes axis 0 of a scalar to be an axis of size 1."""
    return x if x.ndim else x.reshape([1])


def with_gradient_of(x: Any, value: Any) -> Any:
    """`value`, whose gradient goes to `x`."""
    return ops.stop_gradient(value) + ops.where(ops.isfinite(x), x - ops.stop_gradient(x), 0)


_RESHAPES = "view.default view_as _unsafe_view reshape reshape_as _reshape_alias flatten unflatten squeeze unsqueeze"
_COPIES = "alias clone contiguous lift_fresh lift_fresh_copy resolve_conj resolve_neg to _to_copy type_as"


@converts(f"{_RESHAPES} {_COPIES} prims.convert_element_type", put="put_reshaped")
def unchanged(x: Any, *args: Any, **kwargs: Any) -> Any:
    """Every result is cast and reshaped to PyTorch's type, and these ops do no more."""
    return x


converts("item _local_scalar_dense")(lambda x: ops.stop_gradient(x))
converts("permute", put="put_permuted")(lambda x, axes: x.transpose(list(axes)))
converts("transpose.int", put="put_transposed")(lambda x, first, second: x.swapaxes(first, second) if x.ndim else x)
converts("expand expand_as broadcast_to")(lambda x, *_, result: ops.broadcast_to(x, result.shape))
converts("repeat")(lambda x, repeats: ops.tile(x, repeats))
converts("flip")(lambda x, axes: ops.flip(x, axes) if x.ndim else x)
converts("roll")(lambda x, shifts, axes: ops.roll(x, shifts, axes or None))
converts("diagonal")(lambda x, offset, first, second: ops.diagonal(x, offset, first, second))
converts("tril")(lambda x, offset: ops.tril(x, offset))
converts("triu")(lambda x, offset: ops.triu(x, offset))
converts("stack")(lambda parts, axis, *, result: ops.stack([as_value(x, result.dtype) for x in parts], axis))
converts("unbind", when=lambda x, axis: isinstance(x.shape[axis], int))(lambda x, axis: ops.unstack(x, axis))


@converts("cat")
def _cat(parts: Sequence[Any], axis: int, *, result: Spec) -> Any:
    kept = [x for x in parts if x.shape != (0,)] or parts[:1]  # PyTorch lets an empty vector join anything
    return ops.concat([as_value(x, result.dtype) for x in kept], axis if kept[0].shape != (0,) else 0)


@converts("split_with_sizes")
def _split(x: Any, sizes: Sequence[Any], axis: int) -> list[Any]:
    return ops.split(x, list(itertools.accumulate(sizes))[:-1], axis)


@converts("slice.Tensor", put="slice_scatter")
def _slice(x: Any, axis: int, start: Any, stop: Any, step: int, *, result: Spec) -> Any:
    axis %= x.ndim
    if result.shape == x.shape:
        return x
    return slice_axis(x, axis, dims.slice_bound(0 if start is None else start, x.shape[axis]), result.shape[axis], step)


@converts("slice_scatter")
def _slice_scatter(x: Any, part: Any, axis: int, start: Any, stop: Any, step: int) -> Any:
    axis %= x.ndim
    if part.shape == x.shape:
        return part
    start, count, size = dims.slice_bound(0 if start is None else start, x.shape[axis]), part.shape[axis], x.shape[axis]
    if step != 1:
        return ops.index_put(x, (*[slice(None)] * axis, ops.arange(count) * step + start), part)
    before, after = slice_axis(x, axis, 0, start), slice_axis(x, axis, start + count, size - start - count)
    return ops.concat([piece for piece in (before, part, after) if piece.shape[axis] != 0] or [part], axis)


@converts("select.int", put="select_scatter")
def _select(x: Any, axis: int, index: Any) -> Any:
    return x[(*[slice(None)] * (axis % x.ndim), index)]


@converts("select_scatter")
def _select_scatter(x: Any, part: Any, axis: int, index: Any) -> Any:
    if not dims.is_size(index):
        return ops.index_put(x, (*[slice(None)] * (axis % x.ndim), index), part)
    return _slice_scatter(x, ops.expand_dims(as_value(part, x.dtype), axis), axis, index, None, 1)


@converts("unfold")
def _unfold(x: Any, axis: int, size: int, step: int, *, result: Spec) -> Any:
    if x.ndim == 0:
        return x.reshape([1])[:size]
    axis %= x.ndim
    windows = ops.take(x, ops.arange(result.shape[axis])[:, None] * step + ops.arange(size), axis)
    return windows.transpose([*range(axis + 1), *range(axis + 2, windows.ndim), axis + 1])


def _stays_within(x: Any, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> bool:
    """Whether `as_strided` reads only what a contiguous `x` itself holds."""
    last = (offset or 0) + sum((size - 1) * stride for size, stride in zip(shape, strides))
    return x.is_contiguous() and x.storage_offset() == 0 and (not isinstance(last, int) or last < x.numel())


@converts("as_strided", when=_stays_within)
def _as_strided(x: Any, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
    steps = [iota_along(tuple(shape), axis) * stride for axis, stride in enumerate(strides)]
    return ops.take(x, sum(steps, ops.constant(offset or 0)))


@converts("diagonal_scatter")
def _diagonal_scatter(x: Any, part: Any, offset: int, first: int, second: int) -> Any:
    positions = ops.diagonal(ops.arange(x.size).reshape(x.shape), offset, first, second)
    return ops.index_put(x.reshape([x.size]), (positions,), part)


@converts("pad")
def _pad(x: Any, widths: Sequence[Any], mode: str, value: Any) -> Any:
    """PyTorch lists the last axis first, and a negative width cuts."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2]))[::-1]
    grown = [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pairs]

    def cut(x: Any) -> Any:
        for axis, (pair, kept) in enumerate(zip(pairs, grown)):
            before, after = kept[0] - pair[0], kept[1] - pair[1]
            if before != 0 or after != 0:
                x = slice_axis(x, axis, before, x.shape[axis] - before - after)
        return x

    if mode == "circular":
        return ops.pad(cut(x), grown, "wrap")
    return cut(ops.pad(x, grown, PADDING_MODES.get(mode, mode), 0 if value is None else value) if x.ndim else x)


converts("constant_pad_nd")(lambda x, widths, value: _pad(x, widths, "constant", value))
