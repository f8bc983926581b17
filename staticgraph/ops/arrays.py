"""NumPy's everyday array functions that are a few views, products or differences."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from staticgraph.errors import InvalidTypeError, UnsupportedError
from staticgraph.ir.context import context
from staticgraph.ir.dims import Size, as_size, check_shape, is_size, may_equal, shapes_may_equal
from staticgraph.ir.dtypes import bool_, is_integer
from staticgraph.ir.value import Axes, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import diagonal_offsets
from staticgraph.ops.elementwise import ASSIGN, where
from staticgraph.ops.gathering import gather_axis
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_axes, as_axis, as_choice, as_int, as_value, promote
from staticgraph.ops.products import matmul
from staticgraph.ops.registry import composite
from staticgraph.ops.shapes import diagonal, pad_with_zeros, stack, unstack
from staticgraph.ops.views import (
    BROADCAST_TO,
    CONCAT,
    RESHAPE,
    TRANSPOSE,
    move_axis,
    repeated,
    replaced,
    spread,
    with_axes,
    with_shape,
)

__all__ = ["cross", "diag", "diff", "meshgrid", "moveaxis", "repeat", "tensordot", "trace"]


@public
def moveaxis(x: ValueLike, source: Axes, destination: Axes) -> Value:
    """`x` with some axes moved to new places, and the others in their order.

    >>> channels_last = sg.moveaxis(images, 1, -1)
    """
    x = as_value(x)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    expect(len(sources) == len(destinations), "as many destinations as sources", source, destination)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources)):
        order.insert(place, axis)
    return TRANSPOSE(x, axes=tuple(order))


@composite("diag")
def _DIAG(x: Value, k: int) -> Value:
    expect(x.ndim in (1, 2), "a vector or a matrix", x)
    if x.ndim == 2:
        return diagonal(x, k)
    by_column = pad_with_zeros(x, [(max(k, 0), max(-k, 0))])
    return where(diagonal_offsets(by_column.size, by_column.size) == k, by_column, as_value(0, x.dtype))


@public
def diag(v: ValueLike, k: int = 0) -> Value:
    """The square matrix with a vector on its k-th diagonal, or the k-th diagonal of a matrix.

    >>> second_difference = sg.diag(ones, 1) + sg.diag(ones, -1) - 2 * sg.eye(ones.size + 1)
    """
    return _DIAG(as_value(v), k=as_int(k, "k"))


@public
def trace(x: ValueLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    """The sum along the diagonal of two axes.

    >>> traces = sg.trace(matrices, axis1=-2, axis2=-1)
    """
    return diagonal(x, offset, axis1, axis2).sum(-1)


@composite("cross")
def _CROSS(a: Value, b: Value) -> Value:
    expect(may_equal(a.shape[-1], 3) and may_equal(b.shape[-1], 3), "vectors of 3 elements", a, b)
    (a0, a1, a2), (b0, b1, b2) = (unstack(with_shape(x, (*x.shape[:-1], 3)), -1) for x in (a, b))
    return stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], -1)


@public
def cross(
    a: ValueLike, b: ValueLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Value:
    """The cross product of vectors of 3 elements. `axis` says where they lie in `a`, `b` and the result alike.

    >>> normals = sg.cross(edges[:, 0], edges[:, 1])
    """
    a, b = promote(a, b)
    if axis is not None:
        axisa = axisb = axisc = axis
    return move_axis(_CROSS(move_axis(a, axisa, -1), move_axis(b, axisb, -1)), -1, axisc)


@public
def meshgrid(*vectors: ValueLike, indexing: str = "xy", sparse: bool = False) -> tuple[Value, ...]:
    """Each vector repeated along the axes of the others. With `indexing="xy"` the first two axes are exchanged.

    >>> x, y = sg.meshgrid(sg.linspace(0, 1, 64), sg.linspace(0, 2, 128))
    """
    values, places = [as_value(vector) for vector in vectors], list(range(len(vectors)))
    if as_choice(indexing, ("xy", "ij"), "indexing") == "xy":
        places[:2] = places[1::-1]
    shape = tuple(values[place].size for place in places)
    lines = [RESHAPE(x, shape=replaced((1,) * len(shape), place, x.size)) for x, place in zip(values, places)]
    return tuple(line if sparse else BROADCAST_TO(line, shape=shape) for line in lines)


@composite("repeat")
def _REPEAT(x: Value, repeats: Size, axis: int) -> Value:
    check_shape((repeats,))
    return repeated(x, axis, repeats)


@public
def repeat(x: ValueLike, repeats: ValueLike, axis: int | None = None) -> Value:
    """Each entry along an axis (without one, of the flattened `x`) `repeats` times, or as often as its own count says.

    A program needs the counts when it is recorded, since they decide the shape.

    >>> doubled = sg.repeat(x, 2, axis=0)
    """
    x = as_value(x)
    if axis is None or x.ndim == 0:
        x = with_shape(x, (x.size,))
    axis = as_axis(axis or 0, x.ndim)
    if isinstance(repeats, Value):
        if context.block is not None:
            raise UnsupportedError("counts that are computed give a shape that depends on data; pass an array")
        repeats = repeats.numpy()
    if is_size(repeats):
        return _REPEAT(x, repeats=as_size(repeats, "repeats"), axis=axis)
    counts = np.asarray(repeats)
    if counts.size and not is_integer(counts.dtype):
        raise InvalidTypeError(f"expected integers for repeats, got {repeats!r:.80}")
    expect(counts.ndim <= 1 and (counts >= 0).all(), "a count or a vector of counts, none negative", repeats)
    if counts.size == 1:
        return _REPEAT(x, repeats=counts.item(), axis=axis)
    expect(may_equal(counts.size, x.shape[axis]), f"a count for each entry along axis {axis} of {x.spec}", counts.size)
    sources = np.repeat(np.arange(counts.size), counts.astype("int64"))
    return gather_axis(with_shape(x, replaced(x.shape, axis, counts.size)), as_value(sources), axis)


@composite("tensordot")
def _TENSORDOT(a: Value, b: Value, left: tuple[int, ...], right: tuple[int, ...]) -> Value:
    inner = tuple(a.shape[i] for i in left)
    fits = shapes_may_equal(inner, tuple(b.shape[i] for i in right))
    expect(fits, f"equal sizes along the axes {left} and {right}", a, b)
    rows, columns = [i for i in range(a.ndim) if i not in left], [i for i in range(b.ndim) if i not in right]
    front, back = [a.shape[i] for i in rows], [b.shape[i] for i in columns]
    a = with_shape(with_axes(a, [*rows, *left]), (math.prod(front), math.prod(inner)))
    b = with_shape(with_axes(b, [*right, *columns]), (math.prod(inner), math.prod(back)))
    return with_shape(matmul(a, b), (*front, *back))


@public
def tensordot(a: ValueLike, b: ValueLike, axes: int | Sequence[Axes] = 2) -> Value:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes.

    >>> per_image = sg.tensordot(images, images[0], 3)
    """
    a, b = promote(a, b)
    if not isinstance(axes, Sequence):
        count = as_int(axes, "axes")
        expect(0 <= count <= min(a.ndim, b.ndim), f"from 0 to {min(a.ndim, b.ndim)} axes to sum over", count)
        axes = range(a.ndim - count, a.ndim), range(count)
    expect(len(axes) == 2, "a number of axes, or the axes of a and those of b", axes)
    return _TENSORDOT(a, b, left=as_axes(axes[0], a.ndim), right=as_axes(axes[1], b.ndim))


@composite("diff")
def _DIFF(x: Value, n: int, axis: int) -> Value:
    expect(n >= 0, "an order of at least 0", n)
    lead = (slice(None),) * axis
    for _ in range(n):
        later, earlier = x[(*lead, slice(1, None))], x[(*lead, slice(-1))]
        x = later != earlier if x.dtype is bool_ else later - earlier
    return x if n else ASSIGN(x)


@public
def diff(
    x: ValueLike, n: int = 1, axis: int = -1, prepend: ValueLike | None = None, append: ValueLike | None = None
) -> Value:
    """The `n`-th difference of neighbours along an axis, after `prepend` and `append` are joined on.

    >>> steps = sg.diff(times, prepend=0)
    """
    x, before, after = promote(x, optional=(prepend, append))
    axis, n = as_axis(axis, x.ndim), as_int(n, "n")
    parts = [part for part in (before, x, after) if part is not None]
    if len(parts) > 1 and n:
        x = CONCAT(*(part if part.ndim else spread(part, replaced(x.shape, axis, 1)) for part in parts), axis=axis)
    return _DIFF(x, n=n, axis=axis)
