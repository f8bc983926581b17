"""Finding places in a sorted table, interpolating in one, and adding up by place."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from staticgraph.ir.dims import Dim, Shape, Size, as_size, check_shape, format_shape, may_equal, shapes_may_equal
from staticgraph.ir.dtypes import float32, float64, get_default_dtype, int64, is_inexact, is_integer
from staticgraph.ir.value import SizeLike, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.comparisons import isfinite, isnan
from staticgraph.ops.control import while_loop
from staticgraph.ops.creation import zeros
from staticgraph.ops.elementwise import maximum, minimum, where
from staticgraph.ops.gathering import CHECK_INDEX, GATHER, SCATTER
from staticgraph.ops.indexing import as_indices
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_choice, as_real, as_value, cast, promote, result_dtype
from staticgraph.ops.reductions import widened
from staticgraph.ops.registry import composite, no_gradient
from staticgraph.ops.sorting import argsort
from staticgraph.ops.views import concat, with_trailing_axes

__all__ = ["interp", "searchsorted", "segment_sum"]

_LONGEST_COUNTED = 64  # up to which comparing with every entry is faster than a binary search's gathers


def _would_round_integers(*items: ValueLike) -> bool:
    """Whether one is an array of integers, such as timestamps, that float32 could not tell apart."""
    return any(isinstance(item, Value | np.ndarray) and is_integer(item.dtype) for item in items)


def _count_leading(table: Value, holds: Callable[[Value], Value], shape: Shape) -> Value:
    """For each place in `shape`, how many entries of the table a test holds for. Those must be its first."""
    (size,) = table.shape
    if not isinstance(size, Dim) and size <= _LONGEST_COUNTED:
        return holds(with_trailing_axes(table, len(shape))).sum(0)

    def halve(place: Value, span: Value | int) -> tuple[Value, Value | int]:
        """Each answer lies from `place` to `place + span`."""
        step = (span + 1) // 2
        return where(holds(GATHER(table, place + (step - 1))), place + step, place), span // 2

    place = zeros(shape, int64)
    if isinstance(size, Dim):
        return while_loop(lambda place, span: span > 0, halve, (place, as_value(size)))[0]
    for halvings in range(size.bit_length()):
        place, _ = halve(place, size >> halvings)
    return place


@composite("searchsorted", gradient=no_gradient)
def _SEARCHSORTED(table: Value, x: Value, side: str) -> Value:
    """NaN counts as the greatest number, as in `sort`."""
    expect(table.ndim == 1, "a sorted vector", table)
    if side == "right":
        return where(isnan(x), table.size, _count_leading(table, lambda entry: entry <= x, x.shape))
    return where(
        isnan(x),
        _count_leading(table, lambda entry: ~isnan(entry), ()),
        _count_leading(table, lambda entry: entry < x, x.shape),
    )


@public
def searchsorted(a: ValueLike, v: ValueLike, side: str = "left", sorter: ValueLike | None = None) -> Value:
    """Where each element of `v` would go in the sorted vector `a`: before its equals, or with "right" after them.

    >>> bins = sg.searchsorted(edges, x, side="right") - 1
    """
    if _would_round_integers(a, v) and result_dtype(a, v) is float32:
        a, v = cast(a, float64), cast(v, float64)
    a, v = promote(a, v)
    table = a if sorter is None else GATHER(a, as_indices(sorter))
    return _SEARCHSORTED(table, v, side=as_choice(side, ("left", "right"), "side"))


def _between(y0: Value, y1: Value, fraction: Value) -> Value:
    """Exact at both ends and along a level line. An infinite end counts everywhere but at the other end."""
    is_finite = isfinite(y0) & isfinite(y1)
    rise = where(is_finite, y1 - y0, 0)
    line = where(fraction > 0.5, y1 - (1 - fraction) * rise, y0 + fraction * rise)
    return where(is_finite | isnan(fraction), line, where(fraction == 1, 0, y0) + where(fraction == 0, 0, y1))


@composite("interp")
def _INTERP(x: Value, knots: Value, heights: Value, left: Value | None, right: Value | None) -> Value:
    fits = knots.ndim == heights.ndim == 1 and may_equal(knots.size, heights.size) and knots.size != 0
    expect(fits, "xp and fp to be vectors of one length, not empty", knots, heights)
    upper = minimum(maximum(_SEARCHSORTED(knots, x, side="right"), 1), knots.size - 1)
    lower = maximum(upper - 1, 0)
    x0, x1, y0, y1 = (GATHER(table, index) for table in (knots, heights) for index in (lower, upper))
    is_before, is_after = x < x0, x > x1
    # What is not chosen stays finite, or its gradient would be 0 * inf.
    fraction = where(is_before | is_after, 0, x - x0) / where(x0 == x1, 1, x1 - x0)
    inside = where((x == x1) & (x0 == x1), y1, _between(y0, y1, fraction))
    return where(is_before, y0 if left is None else left, where(is_after, y1 if right is None else right, inside))


@public
def interp(
    x: ValueLike,
    xp: ValueLike,
    fp: ValueLike,
    left: ValueLike | None = None,
    right: ValueLike | None = None,
    period: float | None = None,
) -> Value:
    """At `x`, the broken line through the points (`xp`, `fp`), with `xp` rising. All three have gradients.

    Outside it is `left` or `right`, by default the nearest point's height; with a `period` there is no outside.

    >>> rate = sg.interp(step, [0, 100, 1000], [0, 1e-3, 0])
    """
    dtype = result_dtype(x, xp, fp, left, right)
    if _would_round_integers(x, xp) and (dtype if is_inexact(dtype) else get_default_dtype()) is float32:
        x, xp, fp = (cast(item, float64) for item in (x, xp, fp))
        left, right = (None if end is None else cast(end, float64) for end in (left, right))
        return as_value(interp(x, xp, fp, left, right, period), float32)
    x, xp, fp, left, right = promote(x, xp, fp, optional=(left, right), floating=True)
    if period is None:
        return _INTERP(x, xp, fp, left, right)
    period = abs(as_real(period, "period"))
    expect(period != 0, "a period that is not 0", period)
    expect(xp.ndim == 1 and shapes_may_equal(xp.shape, fp.shape), "xp and fp to be vectors of one length", xp, fp)
    order = argsort(xp % period)
    xp, fp = (xp % period)[order], fp[order]
    return _INTERP(
        x % period, concat([xp[-1:] - period, xp, xp[:1] + period]), concat([fp[-1:], fp, fp[:1]]), None, None
    )


@composite("segment_sum")
def _SEGMENT_SUM(x: Value, ids: Value, count: Size) -> Value:
    leading = x.shape[: ids.ndim]
    expect(shapes_may_equal(ids.shape, leading), f"ids of the leading shape {format_shape(leading)}", ids)
    totals = zeros(check_shape((count, *x.shape[ids.ndim :])), x.dtype)
    return SCATTER(totals, x, CHECK_INDEX(ids, size=count, wrap=False), accumulate=True)


@public
def segment_sum(x: ValueLike, ids: ValueLike, count: SizeLike) -> Value:
    """`count` rows, of which row i is the sum of the rows of `x` whose id is i. An id outside [0, count) is an error.

    >>> incoming = sg.segment_sum(messages, receivers, nodes.shape[0])
    """
    return _SEGMENT_SUM(widened(x), as_indices(ids), count=as_size(count, "count"))
