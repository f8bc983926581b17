"""Putting elements in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staticgraph.ir.dims import Dim, Size, as_size, check_shape, may_equal
from staticgraph.ir.dtypes import bool_, int32
from staticgraph.ir.value import SizeLike, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import iota_along, zeros_like
from staticgraph.ops.gathering import ARGSORT_LAST, SCATTER
from staticgraph.ops.indexing import TAKE_ALONG_AXIS
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_axis, as_value
from staticgraph.ops.registry import OpDef, OpLike, composite
from staticgraph.ops.shapes import flip
from staticgraph.ops.views import move_axis, slice_axis, with_last_axis, with_shape

__all__ = ["argsort", "sort", "topk"]


@composite("argsort")
def _ARGSORT(x: Value, axis: int, descending: bool) -> Value:
    keys = move_axis(as_value(x, int32) if x.dtype is bool_ else x, axis, -1)
    # Reversing before and after keeps equal elements in their order, with no negation to overflow.
    order = keys.shape[-1] - 1 - flip(ARGSORT_LAST(flip(keys, -1)), -1) if descending else ARGSORT_LAST(keys)
    return move_axis(order, -1, axis)


@composite("sort")
def _SORT(x: Value, axis: int, descending: bool) -> Value:
    return TAKE_ALONG_AXIS(x, _ARGSORT(x, axis=axis, descending=descending), axis=axis)


def _topk_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Value]:
    """It reads the op's own indices, so that nothing is sorted again."""
    (x,), axis = op.operands, op.attrs["axis"]
    places = [op.outputs[1] if i == axis else iota_along(x.shape, i) for i in range(x.ndim)]
    return [SCATTER(zeros_like(x), cotangents[0], *places, accumulate=True)]


@composite("topk", has_many_outputs=True, gradient=_topk_gradient)
def _TOPK(x: Value, k: Size, axis: int, largest: bool) -> list[Value]:
    spare = x.shape[axis] - check_shape((k,))[0]
    expect(isinstance(spare, Dim) or spare >= 0, f"a k of at most {x.shape[axis]}", k)
    indices = slice_axis(_ARGSORT(x, axis=axis, descending=largest), axis, 0, k)
    return [TAKE_ALONG_AXIS(x, indices, axis=axis), indices]


def _ordered(op: OpDef, x: ValueLike, axis: int | None, descending: bool) -> Value:
    x = as_value(x)
    lines = with_shape(x, (x.size,)) if axis is None or x.ndim == 0 else x
    result = op(lines, axis=as_axis(axis or 0, lines.ndim), descending=bool(descending))
    return result if axis is None else with_shape(result, x.shape)


@public
def argsort(x: ValueLike, axis: int | None = -1, descending: bool = False) -> Value:
    """The indices that sort `x` along an axis. Equal elements keep their order, and NaN counts as the greatest.

    >>> ranking = sg.argsort(logits, descending=True)
    """
    return _ordered(_ARGSORT, x, axis, descending)


@public
def sort(x: ValueLike, axis: int | None = -1, descending: bool = False) -> Value:
    """`x` in the order of `argsort`."""
    return _ordered(_SORT, x, axis, descending)


@public
def topk(x: ValueLike, k: SizeLike, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The `k` greatest (or least) elements along an axis, best first, and their indices.

    >>> scores, classes = sg.topk(logits, 3)
    """
    x, k = as_value(x), as_size(k, "k")
    lines = x if x.ndim else with_last_axis(x)
    values, indices = _TOPK(lines, k=k, axis=as_axis(axis, lines.ndim), largest=bool(largest))
    return (with_shape(values, ()), with_shape(indices, ())) if not x.ndim and may_equal(k, 1) else (values, indices)
