"""Ops that rearrange, join, cut and pad, with NumPy's arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from staticgraph.ir import dims
from staticgraph.ir.context import context
from staticgraph.ir.dims import Dim, Shape, Size, as_shape, as_size, check_shape, may_equal, shapes_may_equal
from staticgraph.ir.value import Axes, ShapeLike, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import IOTA, diagonal_offsets, zeros
from staticgraph.ops.elementwise import ASSIGN, clip, where
from staticgraph.ops.gathering import GATHER, REQUIRE, gather_axis
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_axes, as_axis, as_choice, as_int, as_value, promote_list
from staticgraph.ops.registry import composite, per_input
from staticgraph.ops.views import (
    CONCAT,
    RESHAPE,
    SLICE,
    UNSLICE,
    inserted,
    inverse_permutation,
    removed,
    replaced,
    slice_axis,
    spread,
    with_axes,
    with_shape,
)

__all__ = [
    "diagonal", "expand_dims", "flatten", "flip", "pad", "roll", "split", "squeeze", "stack", "tile", "tril", "triu",
    "unstack",
]  # fmt: skip

_reshape_back = per_input(lambda g, out, x, **attrs: RESHAPE(g, shape=x.shape))


@composite("squeeze", gradient=_reshape_back)
def _SQUEEZE(x: Value, axis: tuple[int, ...]) -> Value:
    axes = as_axes(axis, x.ndim)
    expect(all(may_equal(x.shape[i], 1) for i in axes), f"size 1 along the axes {axes}", x)
    return RESHAPE(x, shape=tuple(size for i, size in enumerate(x.shape) if i not in axes))


@public
def squeeze(x: ValueLike, axis: Axes | None = None) -> Value:
    """`x` without the given axes of size 1; by default, without all that are declared as 1."""
    x = as_value(x)
    if axis is None or (x.ndim == 0 and as_axes(axis, 1)):
        axis = [i for i, size in enumerate(x.shape) if size == 1]
        for size in x.shape if context.tracer is not None else ():  # eager code would drop it
            if isinstance(size, Dim):
                x = REQUIRE(x, as_value(size) != 1, message="squeeze: a dynamic size is 1; say which axes to drop")
    return _SQUEEZE(x, axis=as_axes(axis, x.ndim))


@composite("expand_dims", gradient=_reshape_back)
def _EXPAND_DIMS(x: Value, axis: tuple[int, ...]) -> Value:
    rank, sizes = x.ndim + len(axis), iter(x.shape)
    axes = as_axes(axis, rank)
    return RESHAPE(x, shape=tuple(1 if i in axes else next(sizes) for i in range(rank)))


@public
def expand_dims(x: ValueLike, axis: Axes) -> Value:
    """`x` with new axes of size 1 at these places in the result."""
    x, axes = as_value(x), axis if isinstance(axis, tuple | list) else [axis]
    return _EXPAND_DIMS(x, axis=as_axes(axes, x.ndim + len(axes)))


@composite("flatten", gradient=_reshape_back)
def _FLATTEN(x: Value, start_axis: int, stop_axis: int) -> Value:
    shape = x.shape or (1,)
    start, stop = as_axis(start_axis, len(shape)), as_axis(stop_axis, len(shape))
    expect(start <= stop, "a start_axis that is not after the stop_axis", start_axis, stop_axis)
    return RESHAPE(x, shape=(*shape[:start], math.prod(shape[start : stop + 1]), *shape[stop + 1 :]))


@public
def flatten(x: ValueLike, start_axis: int = 0, stop_axis: int = -1) -> Value:
    """`x` with the axes from `start_axis` to `stop_axis`, both included, merged into one.

    >>> features = sg.flatten(images, 1)
    """
    return _FLATTEN(as_value(x), start_axis=as_int(start_axis, "an axis"), stop_axis=as_int(stop_axis, "an axis"))


@composite("stack", gradient=lambda op, cotangents, wanted: _UNSTACK(cotangents[0], **op.attrs))
def _STACK(*parts: Value, axis: int) -> Value:
    expect(all(shapes_may_equal(part.shape, parts[0].shape) for part in parts), "values of one shape", *parts)
    return CONCAT(*(RESHAPE(part, shape=inserted(part.shape, axis, 1)) for part in parts), axis=axis)


@public
def stack(arrays: Iterable[ValueLike], axis: int = 0) -> Value:
    """The values joined along a new axis.

    >>> points = sg.stack([x, y], axis=-1)
    """
    parts = promote_list(arrays)
    return _STACK(*parts, axis=as_axis(axis, parts[0].ndim + 1))


def _rejoin(x: Value, pieces: Sequence[Any], sizes: Sequence[Size], axis: int) -> Value:
    """The gradient of cutting `x` up: one concat, with a block of zeros for each run of absent pieces."""
    parts = []
    for is_absent, run in itertools.groupby(zip(pieces, sizes), lambda pair: pair[0] is None):
        if is_absent:
            parts.append(zeros(replaced(x.shape, axis, sum(size for _, size in run)), x.dtype))
        else:
            parts += [with_shape(piece, replaced(x.shape, axis, size)) for piece, size in run]
    return with_shape(CONCAT(*parts, axis=axis), x.shape)


@composite(
    "split", has_many_outputs=True, gradient=lambda op, pieces, wanted: [_rejoin(op.operands[0], pieces, **op.attrs)]
)
def _SPLIT(x: Value, sizes: Shape, axis: int) -> list[Value]:
    expect(may_equal(sum(check_shape(sizes)), x.shape[axis]), f"parts that add up to axis {axis} of {x.spec}", sizes)
    return [slice_axis(x, axis, start, size) for start, size in zip(itertools.accumulate(sizes, initial=0), sizes)]


@public
def split(x: ValueLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Value]:
    """A list of that many equal parts, or of the parts between the given indices.

    >>> q, k, v = sg.split(projected, 3, axis=-1)
    """
    x = as_value(x)
    axis = as_axis(axis, x.ndim)
    length = x.shape[axis]
    if isinstance(indices_or_sections, tuple | list | range) or getattr(indices_or_sections, "ndim", 0) == 1:
        indices = as_shape(indices_or_sections)
        cuts = [0, *(dims.slice_bound(index, length) for index in indices), length]
        sizes = tuple(stop - start for start, stop in itertools.pairwise(cuts))
        ascends = all(dims.is_nonnegative(b - a) for a, b in itertools.pairwise((0, *indices)))
        if not ascends and not all(map(dims.is_nonnegative, sizes)):  # the parts may overlap
            return [slice_axis(x, axis, start, dims.maximum(size, 0)) for start, size in zip(cuts, sizes)]
    else:
        count = as_int(indices_or_sections, "the number of sections")
        expect(count > 0 and may_equal(length % count, 0), f"a number of sections that divides {length}", count)
        sizes = (length // count,) * count
    return list(_SPLIT(x, sizes=sizes, axis=axis))


@composite(
    "unstack",
    has_many_outputs=True,
    gradient=lambda op, pieces, wanted: [_rejoin(op.operands[0], pieces, [1] * len(pieces), **op.attrs)],
)
def _UNSTACK(x: Value, axis: int) -> list[Value]:
    expect(not isinstance(x.shape[axis], Dim), f"a fixed size along axis {axis} (sg.scan takes any)", x)
    return [RESHAPE(slice_axis(x, axis, i, 1), shape=removed(x.shape, axis)) for i in range(x.shape[axis])]


@public
def unstack(x: ValueLike, axis: int = 0) -> list[Value]:
    """A list of the slices along an axis of fixed size.

    >>> red, green, blue = sg.unstack(images, axis=1)
    """
    x = as_value(x)
    axis = as_axis(axis, x.ndim)
    return [] if x.shape[axis] == 0 else list(_UNSTACK(x, axis=axis))


@composite("tile")
def _TILE(x: Value, reps: Shape) -> Value:
    rank = max(x.ndim, len(check_shape(reps)))
    pairs = list(zip((1,) * (rank - len(reps)) + reps, (1,) * (rank - x.ndim) + x.shape))
    x = with_shape(x, [n for count, size in pairs for n in ((size,) if count == 1 else (1, size))])
    x = spread(x, [n for count, size in pairs for n in ((size,) if count == 1 else (count, size))])
    return RESHAPE(x, shape=tuple(count * size for count, size in pairs))


@public
def tile(x: ValueLike, reps: ShapeLike) -> Value:
    """`x` repeated `reps` times along each axis.

    >>> copies = sg.tile(x, [2, 1])
    """
    return _TILE(as_value(x), reps=as_shape(reps))


@composite("flip", gradient=per_input(lambda g, out, x, axis: _FLIP(g, axis=axis)))
def _FLIP(x: Value, axis: tuple[int, ...]) -> Value:
    axes = as_axes(axis, x.ndim)
    starts = tuple(size - 1 if i in axes else 0 for i, size in enumerate(x.shape))
    return SLICE(x, starts=starts, steps=tuple(-1 if i in axes else 1 for i in range(x.ndim)), sizes=x.shape)


@public
def flip(x: ValueLike, axis: Axes | None = None) -> Value:
    """`x` reversed along an axis, a tuple of axes or all of them."""
    x = as_value(x)
    return _FLIP(x, axis=as_axes(axis, x.ndim))


@composite("roll", gradient=per_input(lambda g, out, x, shift, axis: roll(g, [-n for n in shift], axis)))
def _ROLL(x: Value, shift: Shape, axis: tuple[int, ...] | None) -> Value:
    y = with_shape(x, (x.size,)) if axis is None else x
    for count, i in zip(shift, (0,) * len(shift) if axis is None else axis, strict=True):
        length = y.shape[i]
        moved = count % dims.maximum(length, 1)
        if moved != 0:
            y = CONCAT(slice_axis(y, i, length - moved, moved), slice_axis(y, i, 0, length - moved), axis=i)
    return RESHAPE(y, shape=x.shape)


@public
def roll(x: ValueLike, shift: ShapeLike, axis: Axes | None = None) -> Value:
    """`x` shifted along the axes, with what falls off one end coming in at the other; without axes, as if flat.

    >>> left_neighbours = sg.roll(x, 1, axis=-1)
    """
    x, shifts = as_value(x), as_shape(shift)
    if axis is None:
        return _ROLL(x, shift=shifts, axis=None)
    axes = tuple(as_axis(i, x.ndim) for i in as_shape(axis))
    shifts, axes = shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts) if len(axes) == 1 else axes
    expect(len(shifts) == len(axes), "one shift for each axis", shift, axis)
    return _ROLL(x, shift=shifts, axis=axes)


def pad_with_zeros(x: Value, widths: Sequence[Sequence[Size]]) -> Value:
    """`x` with (before, after) zeros along each axis, recording nothing when there are none."""
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True))
    if shape == x.shape:
        return x
    return UNSLICE(x, starts=tuple(before for before, _ in widths), steps=(1,) * x.ndim, shape=shape)


def _mirrored(position: Any, size: Size, repeats_edge: bool) -> Value:
    period = dims.maximum(2 * size - 2 + 2 * repeats_edge, 1)
    phase = position % period
    return where(phase < size, phase, period - repeats_edge - phase)


# For each mode, the element that a position outside [0, size) reads.
_PAD_SOURCES = {
    "edge": lambda position, size: clip(position, 0, size - 1),
    "wrap": lambda position, size: position % size,
    "reflect": lambda position, size: _mirrored(position, size, repeats_edge=False),
    "symmetric": lambda position, size: _mirrored(position, size, repeats_edge=True),
}
_PAD_MODES = ("constant", *_PAD_SOURCES)


def _margins(x: Value, axis: int, before: Size, after: Size, mode: str) -> list[Value]:
    """What goes before and after `x` along an axis that is longer than both, as views of it."""
    size = x.shape[axis]
    if mode == "wrap":
        return [slice_axis(x, axis, size - before, before), slice_axis(x, axis, 0, after)]
    if mode == "edge":
        ends = ((0, before), (size - 1, after))
        return [spread(slice_axis(x, axis, end, 1), replaced(x.shape, axis, width)) for end, width in ends]
    skipped = int(mode == "reflect")
    return [slice_axis(x, axis, before - 1 + skipped, before, -1), slice_axis(x, axis, size - 1 - skipped, after, -1)]


def _padded_from_itself(x: Value, sides: Sequence[tuple[int, Size, Size]], mode: str) -> Value:
    """The margins of an image come from `x`, and not from a copy that is padded along one axis, so it moves once."""
    if not sides:
        return x
    (axis, before, after), *others = sides
    size = x.shape[axis]
    expect(size != 0, f"elements along axis {axis} to pad with", x)
    if not (dims.is_static((before, after, size)) and max(before, after) < size):
        x = gather_axis(x, _PAD_SOURCES[mode](IOTA(size=before + size + after) - before, size), axis)
        return _padded_from_itself(x, others, mode)
    first, last = _margins(x, axis, before, after, mode)
    if len(others) > 1:  # each further axis would triple the parts
        return _padded_from_itself(CONCAT(first, x, last, axis=axis), others, mode)
    x, first, last = (_padded_from_itself(part, others, mode) for part in (x, first, last))
    return CONCAT(first, x, last, axis=axis)


@composite("pad")
def _PAD(x: Value, constant_values: Value, pad_width: Shape, mode: str) -> Value:
    as_choice(mode, _PAD_MODES, "mode")
    expect(len(pad_width) == x.ndim, f"widths for {x.ndim} axes", pad_width)
    widths = [check_shape(pair) for pair in pad_width]
    if mode == "constant" and constant_values is None:
        return ASSIGN(pad_with_zeros(x, widths))
    sides = [(axis, before, after) for axis, (before, after) in enumerate(widths) if before != 0 or after != 0]
    if mode != "constant":
        return ASSIGN(_padded_from_itself(x, sides, mode))
    for axis, before, after in sides:
        fills = [constant_values] * 2 if constant_values.ndim == 0 else spread(constant_values, (x.ndim, 2))[axis]
        first, last = (spread(fill, replaced(x.shape, axis, n)) for fill, n in zip(fills, (before, after)))
        x = CONCAT(first, x, last, axis=axis)
    return ASSIGN(x)


@public
def pad(x: ValueLike, pad_width: Any, mode: str = "constant", constant_values: ValueLike = 0) -> Value:
    """`x` extended by (before, after) elements along each axis. One pair, or one number, serves all axes.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".

    >>> sg.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    """
    x, mode = as_value(x), as_choice(mode, _PAD_MODES, "mode")
    is_sequence = lambda item: isinstance(item, tuple | list) or (isinstance(item, np.ndarray) and item.ndim > 0)
    is_nested = is_sequence(pad_width) and all(map(is_sequence, pad_width))
    pairs = [as_shape(pair) for pair in (pad_width if is_nested else [pad_width])]
    fits = len(pairs) in (1, x.ndim) and all(len(pair) in (1, 2) for pair in pairs)
    expect(fits, f"one (before, after) pair, or one for each of {x.ndim} axes", pad_width)
    widths = tuple((pair[0], pair[-1]) for pair in (pairs * x.ndim if len(pairs) == 1 else pairs))
    is_zero = isinstance(constant_values, int | float) and repr(float(constant_values)) == "0.0"
    expect(is_zero or mode == "constant", "constant_values only with the mode 'constant'", repr(mode))
    fill = None if is_zero else as_value(constant_values, x.dtype)
    return _PAD(x, fill, pad_width=widths, mode=mode)


def _offsets_of(x: Value) -> Value:
    expect(x.ndim > 0, "at least one axis", x)
    return diagonal_offsets(x.shape[-min(2, x.ndim)], x.shape[-1])


_TRIL = composite("tril")(lambda x, k: where(_offsets_of(x) <= k, x, as_value(0, x.dtype)))
_TRIU = composite("triu")(lambda x, k: where(_offsets_of(x) >= k, x, as_value(0, x.dtype)))


@public
def tril(x: ValueLike, k: int = 0) -> Value:
    """`x` with zeros above the k-th diagonal of its last two axes."""
    return _TRIL(as_value(x), k=as_size(k, "k"))


@public
def triu(x: ValueLike, k: int = 0) -> Value:
    """`x` with zeros below the k-th diagonal of its last two axes."""
    return _TRIU(as_value(x), k=as_size(k, "k"))


def _diagonal_gradient(g: Value, out: Value, x: Value, offset: int, axis1: int, axis2: int) -> Value:
    """Placed and not added, whichever way the diagonal was read."""
    pair = as_axes((axis1, axis2), x.ndim)
    (rows, columns), starts = (x.shape[i] for i in pair), (*[0] * (g.ndim - 1), max(-offset, 0))
    by_row = UNSLICE(g, starts=starts, steps=(1,) * g.ndim, shape=(*g.shape[:-1], rows))
    placed = where(diagonal_offsets(rows, columns) == offset, with_shape(by_row, (*by_row.shape, 1)), 0)
    return with_axes(placed, inverse_permutation([*(i for i in range(x.ndim) if i not in pair), *pair]))


@composite("diagonal", gradient=per_input(_diagonal_gradient))
def _DIAGONAL(x: Value, offset: int, axis1: int, axis2: int) -> Value:
    pair = as_axes((axis1, axis2), x.ndim)
    rest = [i for i in range(x.ndim) if i not in pair]
    (rows, columns), top, left = (x.shape[i] for i in pair), max(-offset, 0), max(offset, 0)
    count = dims.maximum(dims.minimum(rows - top, columns - left), 0)
    if isinstance(columns, Dim):  # a slice's step has to be fixed
        steps = IOTA(size=count)
        return with_axes(GATHER(with_axes(x, [*pair, *rest]), steps + top, steps + left), [*range(1, x.ndim - 1), 0])
    flat = with_shape(with_axes(x, [*rest, *pair]), [*(x.shape[i] for i in rest), rows * columns])
    return slice_axis(flat, len(rest), top * columns + left, count, columns + 1)


@public
def diagonal(x: ValueLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    """The diagonal of two axes, as the last axis of the result."""
    x = as_value(x)
    expect(x.ndim >= 2, "at least two axes", x)
    axis1, axis2 = as_axes((axis1, axis2), x.ndim)
    return _DIAGONAL(x, offset=as_int(offset, "the offset"), axis1=axis1, axis2=axis2)
