"""The primitives that move elements without computing on them, and their adjoints."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

import staticgraph as sg
from staticgraph.errors import OutOfRangeError
from staticgraph.ir import dims
from staticgraph.ir.dims import Dim, Shape, Size, as_shape, check_shape, format_shape, may_equal
from staticgraph.ir.dtypes import ANY, INEXACT, widest
from staticgraph.ir.graph import Op, Variable
from staticgraph.ir.value import Axes, ShapeLike, Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.axes import (
    ALONG_AXIS,
    WHOLE,
    AxisRule,
    Split,
    broadcasting_splits,
    except_where,
    long_axes,
    no_core,
    reshaping_splits,
)
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_axes, as_axis, as_value, check_axes, check_dtypes, promote_list
from staticgraph.ops.registry import (
    EVERY,
    KEEPS_FINITE,
    MIRRORS,
    PASSES_ON,
    Finiteness,
    Kind,
    OpDef,
    OpLike,
    composite,
    define,
    one_per_input,
    per_input,
)

__all__ = ["broadcast_to", "concat", "reshape", "swapaxes", "transpose"]

V = TypeVar("V", Variable, Value)  # an op on a Variable gives a Variable


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def inserted(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis:])


def removed(items: Sequence[Any], axis: int) -> tuple[Any, ...]:
    return (*items[:axis], *items[axis + 1 :])


def _moving(name: str, kind: Kind, finiteness: Finiteness = MIRRORS, **fields: Any) -> OpDef:
    """Define a primitive whose result holds only its operands' elements, and zeros."""
    return define(name, kind, linear_in=(EVERY,), finiteness=finiteness, **fields)


def _infer_reshape(x: Spec, shape: Shape) -> Spec:
    size = math.prod(x.shape)
    expect(may_equal(math.prod(check_shape(shape)), size), f"a shape of {size} elements for {x}", format_shape(shape))
    return Spec(shape, x.dtype)


RESHAPE = _moving(
    "reshape", Kind.VIEW, infer=_infer_reshape, compute=lambda x, shape: x.reshape(shape),
    axes=AxisRule(reshaping_splits, shape="shape"),
    gradient=per_input(lambda g, out, x, shape: RESHAPE(g, shape=x.shape)),
)  # fmt: skip


@public
def reshape(x: ValueLike, shape: ShapeLike) -> Value:
    """The same elements in another shape. One size may be -1, and any may be a dim such as `x.shape[0]`.

    >>> rows = sg.reshape(images, [images.shape[0], -1])
    """
    x, shape = as_value(x), as_shape(shape)
    if -1 in shape:
        axis = shape.index(-1)
        rest = math.prod(check_shape(replaced(shape, axis, 1)))
        fits = rest != 0 and may_equal(x.size % rest, 0)
        expect(fits, f"a shape of {x.size} elements for {x.spec}", format_shape(shape))
        shape = replaced(shape, axis, x.size // rest)
    return RESHAPE(x, shape=shape)


def with_shape(x: V, shape: Sequence[Any]) -> V:
    """`reshape`, recording nothing when the shape is already right."""
    return x if x.shape == tuple(shape) else RESHAPE(x, shape=tuple(shape))


def with_last_axis(x: Value) -> Value:
    """`x[..., None]`."""
    return RESHAPE(x, shape=(*x.shape, 1))


def with_trailing_axes(x: V, count: int) -> V:
    """With so many new axes of size 1 at the end."""
    return with_shape(x, x.shape + (1,) * count)


def with_leading_axes(x: V, count: int) -> V:
    """With so many new axes of size 1 in front."""
    return with_shape(x, (1,) * count + x.shape)


def _infer_transpose(x: Spec, axes: tuple[int, ...]) -> Spec:
    check_axes(axes, x.ndim)
    hint = " (swapaxes exchanges two)" if len(axes) == 2 else ""
    expect(len(axes) == x.ndim, f"all the axes of {x}{hint}", axes)
    return Spec(tuple(x.shape[axis] for axis in axes), x.dtype)


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _transpose_splits(op: Op) -> Iterator[Split]:
    return (Split((op.attrs["axes"][axis],), (axis,)) for axis in long_axes(op.outputs[0]))


TRANSPOSE = _moving(
    "transpose", Kind.VIEW, infer=_infer_transpose, compute=lambda x, axes: x.transpose(axes),
    axes=AxisRule(_transpose_splits, naming=("axes",), per_axis={"axes": None}),
    gradient=per_input(lambda g, out, x, axes: TRANSPOSE(g, axes=inverse_permutation(axes))),
)  # fmt: skip


def with_axes(x: V, axes: Sequence[int]) -> V:
    """`transpose`, recording nothing when the order is already right."""
    return x if tuple(axes) == tuple(range(x.ndim)) else TRANSPOSE(x, axes=tuple(axes))


def move_axis(x: Value, source: int, destination: int) -> Value:
    source, destination = as_axis(source, x.ndim), as_axis(destination, x.ndim)
    return with_axes(x, inserted(removed(range(x.ndim), source), destination, source))


@public
def transpose(x: ValueLike, axes: Axes | None = None) -> Value:
    """`x` with its axes in the order given; by default, reversed.

    >>> channels_last = sg.transpose(images, [0, 2, 3, 1])
    """
    x = as_value(x)
    return TRANSPOSE(x, axes=tuple(reversed(range(x.ndim))) if axes is None else as_axes(axes, x.ndim))


@public
def swapaxes(x: ValueLike, axis1: int, axis2: int) -> Value:
    """`x` with two axes exchanged."""
    x = as_value(x)
    a, b = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return TRANSPOSE(x, axes=replaced(replaced(range(x.ndim), a, b), b, a))


def check_broadcast(small: Shape, large: Shape) -> None:
    fits = len(small) <= len(large) and all(a == 1 or may_equal(a, b) for a, b in zip(small[::-1], large[::-1]))
    expect(fits, f"a shape that broadcasts to {format_shape(large)}", format_shape(small))


def _infer_broadcast_to(x: Spec, shape: Shape) -> Spec:
    check_broadcast(x.shape, check_shape(shape))
    return Spec(shape, x.dtype)


BROADCAST_TO = _moving(
    "broadcast_to", Kind.VIEW, infer=_infer_broadcast_to, compute=lambda x, shape: np.broadcast_to(x, shape),
    axes=AxisRule(broadcasting_splits, shape="shape", core_ranks=no_core),
    gradient=per_input(lambda g, out, x, shape: sum_to(g, x.shape)),
)  # fmt: skip


@public
def broadcast_to(x: ValueLike, shape: ShapeLike) -> Value:
    """`x` repeated along new axes and axes of size 1."""
    return BROADCAST_TO(as_value(x), shape=as_shape(shape))


def spread(x: V, shape: Sequence[Any]) -> V:
    """`broadcast_to`, recording nothing when the shape is already right."""
    return x if x.shape == tuple(shape) else BROADCAST_TO(x, shape=tuple(shape))


def repeated(x: Value, axis: int, times: Size) -> Value:
    """Each entry along an axis, so many times in a row."""
    copies = spread(with_shape(x, inserted(x.shape, axis + 1, 1)), inserted(x.shape, axis + 1, times))
    return RESHAPE(copies, shape=replaced(x.shape, axis, x.shape[axis] * times))


def _infer_sum_to(x: Spec, shape: Shape) -> Spec:
    check_broadcast(check_shape(shape), x.shape)
    return Spec(shape, check_dtypes(INEXACT, x))


def _summed_axes(large: Shape, small: Shape) -> tuple[int, ...]:
    extra = len(large) - len(small)
    return (*range(extra), *(extra + i for i, size in enumerate(small) if size == 1 and large[extra + i] != 1))


SUM_TO = define(
    "sum_to", Kind.REDUCTION, infer=_infer_sum_to, axes=AxisRule(WHOLE.splits, shape="shape", core_ranks=no_core),
    linear_in=(EVERY,), flops=one_per_input, finiteness=PASSES_ON,
    compute=lambda x, shape: x.sum(_summed_axes(x.shape, shape), widest(x.dtype)).astype(x.dtype).reshape(shape),
    gradient=per_input(lambda g, out, x, shape: spread(g, x.shape)),
)  # fmt: skip


def sum_to(x: Value, shape: Shape) -> Value:
    """The adjoint of broadcasting. The op itself is recorded only where a dynamic dim may turn out to be 1."""
    if x.shape == shape:
        return x
    if any(isinstance(small, Dim) and small != large for small, large in zip(shape[::-1], x.shape[::-1])):
        return SUM_TO(x, shape=shape)
    axes = _summed_axes(x.shape, shape)
    return with_shape(x.sum(axes, keepdims=len(shape) == x.ndim) if axes else x, shape)


def _check_region(whole: Shape, starts: Shape, steps: tuple[int, ...], sizes: Shape) -> None:
    is_typed = type(starts) is type(steps) is tuple and all(map(dims.is_plain_size, starts))
    expect(is_typed and all(type(step) is int and step for step in steps), "starts and nonzero steps", starts, steps)
    expect(
        len(whole) == len(starts) == len(steps) == len(sizes), f"a start, step and size for {len(whole)} axes", starts
    )
    for axis, (length, start, step, size) in enumerate(zip(whole, starts, steps, sizes)):
        if dims.is_static((length, start, size)) and size:
            for index in (start, start + step * (size - 1)):
                if not 0 <= index < length:
                    raise OutOfRangeError(f"an index is out of range for axis {axis} of {format_shape(whole)}")


def _region(starts: Shape, steps: tuple[int, ...], sizes: Shape) -> tuple[Any, ...]:
    stops = [start + step * size for start, step, size in zip(starts, steps, sizes)]
    parts = zip(starts, stops, steps, sizes)
    return (*(slice(a, b if b >= 0 else None, step) if size else slice(0) for a, b, step, size in parts), ...)


def _infer_slice(x: Spec, starts: Shape, steps: tuple[int, ...], sizes: Shape) -> Spec:
    _check_region(x.shape, starts, steps, check_shape(sizes))
    return Spec(sizes, x.dtype)


def _infer_unslice(x: Spec, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Spec:
    _check_region(check_shape(shape), starts, steps, x.shape)
    return Spec(shape, x.dtype)


def _compute_unslice(x: np.ndarray, starts: Shape, steps: tuple[int, ...], shape: Shape) -> np.ndarray:
    result = np.zeros(shape, x.dtype)
    result[_region(starts, steps, x.shape)] = x
    return result


def _is_sliced(op: Op, axis: int) -> bool:
    return op.attrs["steps"][axis] != 1 or op.operands[0].shape[axis] != op.outputs[0].shape[axis]


def _region_axes(shape_attr: str) -> AxisRule:
    return AxisRule(except_where(_is_sliced), per_axis={"starts": 0, "steps": 1}, shape=shape_attr, permutes=True)


# Along each axis, `sizes` elements from `starts` on, `steps` apart. A step may be negative.
SLICE = _moving(
    "slice", Kind.VIEW, KEEPS_FINITE, infer=_infer_slice, axes=_region_axes("sizes"),
    compute=lambda x, starts, steps, sizes: x[_region(starts, steps, sizes)],
    gradient=per_input(lambda g, out, x, starts, steps, sizes: UNSLICE(g, starts=starts, steps=steps, shape=x.shape)),
)  # fmt: skip
# Zeros of `shape`, with x where that slice would read: padding, dilation, and the gradient of a slice.
UNSLICE = _moving(
    "unslice", Kind.INDEXING, infer=_infer_unslice, compute=_compute_unslice, axes=_region_axes("shape"),
    gradient=per_input(lambda g, out, x, starts, steps, shape: SLICE(g, starts=starts, steps=steps, sizes=x.shape)),
)  # fmt: skip


def slice_axis(x: Value, axis: int, start: Any, size: Any, step: int = 1) -> Value:
    starts, steps = replaced((0,) * x.ndim, axis, start), replaced((1,) * x.ndim, axis, step)
    return SLICE(x, starts=starts, steps=steps, sizes=replaced(x.shape, axis, size))


def _infer_concat(*parts: Spec, axis: int) -> Spec:
    expect(parts, "at least one value", "none")
    shape = parts[0].shape
    check_axes((axis,), len(shape))
    for part in parts:
        fits = part.ndim == len(shape) and dims.shapes_may_equal(
            replaced(part.shape, axis, 0), replaced(shape, axis, 0)
        )
        expect(fits, f"shapes that differ only along axis {axis}", *parts)
        shape = tuple(b if isinstance(a, Dim) and not isinstance(b, Dim) else a for a, b in zip(shape, part.shape))
    return Spec(replaced(shape, axis, sum(part.shape[axis] for part in parts)), check_dtypes(ANY, *parts))


def _concat_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    axis = op.attrs["axis"]
    sizes = [part.shape[axis] for part in op.operands]
    starts = itertools.accumulate(sizes, initial=0)
    return [slice_axis(cotangents[0], axis, a, n) if want else None for a, n, want in zip(starts, sizes, wanted)]


CONCAT = _moving(
    "concat", Kind.INDEXING, infer=_infer_concat, compute=lambda *parts, axis: np.concatenate(parts, axis),
    gradient=_concat_gradient, axes=ALONG_AXIS,
)  # fmt: skip


@public
def concat(arrays: Iterable[ValueLike], axis: int | None = 0) -> Value:
    """The values joined along an existing axis; with `axis=None`, flattened first.

    >>> features = sg.concat([x, y], axis=-1)
    """
    parts = promote_list(arrays)
    if axis is None:
        parts, axis = [with_shape(part, [part.size]) for part in parts], 0
    return CONCAT(*parts, axis=as_axis(axis, parts[0].ndim))


def _infer_windows(x: Spec, axes: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> Spec:
    check_axes(axes, x.ndim)
    for numbers in (sizes, strides, dilations):
        is_valid = (
            type(numbers) is tuple and len(numbers) == len(axes) and all(type(n) is int and n > 0 for n in numbers)
        )
        expect(is_valid, f"{len(axes)} positive ints", numbers)
    shape = x.shape
    for axis, size, stride, dilation in zip(axes, sizes, strides, dilations):
        room = x.shape[axis] - dilation * (size - 1) - 1
        expect(isinstance(room, Dim) or room >= 0, f"an input that holds a window of {sizes}", x)
        shape = replaced(shape, axis, room // stride + 1)
    return Spec(shape + sizes, x.dtype)


def _compute_windows(x: np.ndarray, axes: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> np.ndarray:
    shape = _infer_windows(Spec(x.shape, x.dtype), axes, sizes, strides, dilations).shape
    outer = [step * (strides[axes.index(axis)] if axis in axes else 1) for axis, step in enumerate(x.strides)]
    inner = [x.strides[axis] * dilation for axis, dilation in zip(axes, dilations)]
    return np.lib.stride_tricks.as_strided(x, shape, outer + inner, writeable=False)


def _is_windowed(op: Op, axis: int) -> bool:
    return axis >= op.operands[0].ndim or axis in op.attrs["axes"]


# Sliding windows: each of `axes` counts positions, and one new trailing axis for each runs within the window.
WINDOWS = _moving(
    "windows", Kind.VIEW, KEEPS_FINITE, infer=_infer_windows, compute=_compute_windows,
    axes=AxisRule(except_where(_is_windowed), naming=("axes",)),
    gradient=per_input(lambda g, out, x, sizes, **attrs: OVERLAP_ADD(g, shape=x.shape, **attrs)),
)  # fmt: skip


def _overlap_add_gradient(g: Value, out: Value, x: Value, shape: Shape, **attrs: Any) -> Value:
    return WINDOWS(g, sizes=x.shape[len(shape) :], **attrs)


@composite("overlap_add", gradient=per_input(_overlap_add_gradient))
def OVERLAP_ADD(x: Value, shape: Shape, axes: Shape, strides: Shape, dilations: Shape) -> Value:
    """The adjoint of `windows`: every window added back where it came from."""
    rank = len(shape)
    positions, sizes = x.shape[:rank], x.shape[rank:]
    if sizes == strides and all(dilation == 1 for dilation in dilations):  # the windows tile the input
        order = [i for axis in range(rank) for i in ([axis, rank + axes.index(axis)] if axis in axes else [axis])]
        tiled = tuple(n * (sizes[axes.index(axis)] if axis in axes else 1) for axis, n in enumerate(positions))
        x = RESHAPE(TRANSPOSE(x, axes=tuple(order)), shape=tiled)
        return x if tiled == shape else UNSLICE(x, starts=(0,) * rank, steps=(1,) * rank, shape=shape)
    for axis, stride, dilation in reversed(list(zip(axes, strides, dilations))):
        inner, parts = x.shape[:-1], []
        for k in range(x.shape[-1]):
            starts, steps = replaced((0,) * len(inner), axis, k * dilation), replaced((1,) * len(inner), axis, stride)
            column = RESHAPE(slice_axis(x, len(inner), k, 1), shape=inner)
            parts.append(UNSLICE(column, starts=starts, steps=steps, shape=replaced(inner, axis, shape[axis])))
        x = sg.add_n(parts)
    return x
