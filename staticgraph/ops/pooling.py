"""Pooling: a reduction over sliding windows, with the channels last inside."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.ir import dims
from staticgraph.ir.dims import Shape
from staticgraph.ir.dtypes import bool_, is_float, is_integer
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.axes import BATCH_FIRST
from staticgraph.ops.channels_last import BOTH_BATCHES, CONVOLUTION, check_rank, padded_image
from staticgraph.ops.convolution import SPATIAL_AXES, batched, check_room, per_axis
from staticgraph.ops.creation import IOTA, ones
from staticgraph.ops.elementwise import maximum, minimum, where
from staticgraph.ops.gathering import require_positive
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_float, as_int, as_value
from staticgraph.ops.reductions import max, min, sum
from staticgraph.ops.registry import KEEPS_FINITE, OpDef, composite, per_input
from staticgraph.ops.shapes import pad_with_zeros
from staticgraph.ops.views import OVERLAP_ADD, SLICE, WINDOWS, move_axis, with_last_axis, with_shape, with_trailing_axes

__all__ = ["avg_pool2d", "avg_pool3d", "max_pool2d", "max_pool3d"]


def _padding_pairs(
    x: Value, kernel_size: Shape, stride: Shape, padding: Shape, ceil_mode: bool, dilation: Shape
) -> tuple[Value, Shape]:
    """`x`, checked and channels-last, and the padding (before, after) each spatial axis."""
    rank, pairs = len(kernel_size), []
    expect(x.ndim == rank + 2, f"an input of shape [batch,channels,{SPATIAL_AXES.get(rank)}]", x)
    for size, taps, step, pad, gap in zip(x.shape[2:], kernel_size, stride, padding, dilation):
        span, after = gap * (taps - 1) + 1, pad
        expect(2 * pad <= taps, "padding of at most half the kernel_size", padding)
        if ceil_mode:  # a last window may hang over the end, if it starts before the padding there
            last = dims.minimum((size + 2 * pad - span + step - 1) // step, (size + pad - 1) // step)
            after = dims.maximum(dims.maximum(last, 0) * step + span - size - pad, pad)
            expect(isinstance(last, dims.Dim) or last >= 0, f"an input that holds a window of {kernel_size}", x)
            x = require_positive(x, [last + 1], f"expected an input that holds a window of {kernel_size}")
        pairs.append((pad, after))
    check_room(x, kernel_size, tuple(pairs), dilation)
    return move_axis(x, 1, -1), tuple(pairs)


class _Windows:
    """How windows lie over an image of [N, *space, C]. They are read as [N, *positions, C, *kernel_size]."""

    def __init__(self, image: Value, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape) -> None:
        check_rank(stride, image)
        self.image, self.kernel_size, self.padding = image, kernel_size, padding
        self.within = tuple(range(image.ndim, image.ndim + len(kernel_size)))  # the axes that run within a window
        self.steps = {"axes": tuple(range(1, image.ndim - 1)), "strides": stride, "dilations": dilation}
        self.widths = [(0, 0), *padding, (0, 0)]
        self.is_padded = self.widths != [(0, 0)] * image.ndim

    def over(self, image: Value) -> Value:
        return WINDOWS(image, sizes=self.kernel_size, **self.steps)

    def per_window(self, x: Value) -> Value:
        return with_trailing_axes(x, len(self.within))

    def inside(self) -> Value:
        """Where the padded image is the input's own."""
        return pad_with_zeros(ones((1, *self.image.shape[1:-1], 1), bool_), self.widths)

    def read(self, fill: Any = None) -> Value:
        image = padded_image(self.image, self.padding)
        return self.over(where(self.inside(), image, fill) if self.is_padded and fill is not None else image)

    def add_back(self, windows: Value) -> Value:
        """The adjoint of `read`."""
        shape, starts = self.image.shape, tuple(before for before, _ in self.widths)
        padded = tuple(before + size + after for size, (before, after) in zip(shape, self.widths))
        image = OVERLAP_ADD(windows, shape=padded, **self.steps)
        return SLICE(image, starts=starts, steps=(1,) * len(shape), sizes=shape) if self.is_padded else image


def _lowest(x: Value) -> Any:
    return -np.inf if is_float(x.dtype) else int(np.iinfo(x.dtype).min)


def _first_maximum(layout: _Windows, windows: Value) -> Value:
    """True at one place in each window: its first greatest element, or its first NaN."""
    count = math.prod(layout.kernel_size)
    places = as_value(with_shape(IOTA(size=count), layout.kernel_size), windows.dtype)
    is_best = (windows == layout.per_window(max(windows, layout.within))) | (windows != windows)
    if layout.is_padded:
        is_best = is_best & layout.over(layout.inside())
    return places == layout.per_window(min(where(is_best, places, count - 1), layout.within))


def _greatest(image: Value, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Value:
    layout = _Windows(image, kernel_size, stride, padding, dilation)
    return max(layout.read(_lowest(image)), layout.within)


@composite("channels_last_max_pool", axes=BATCH_FIRST, value_body=_greatest, finiteness=KEEPS_FINITE)
def _FIRST_GREATEST(image: Value, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Value:
    """`max` would share the gradient among ties, so the first maximum is picked out."""
    if not is_float(image.dtype):
        return _greatest(image, kernel_size, stride, padding, dilation)
    layout = _Windows(image, kernel_size, stride, padding, dilation)
    windows = layout.read(_lowest(image))
    return sum(where(_first_maximum(layout, windows), windows, -0.0), layout.within)


@composite("channels_last_max_pool_grad", axes=BOTH_BATCHES)
def _FIRST_GREATEST_GRAD(
    image: Value, g: Value, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> Value:
    layout = _Windows(image, kernel_size, stride, padding, dilation)
    chosen = _first_maximum(layout, layout.read(_lowest(image)))
    return layout.add_back(where(chosen, layout.per_window(g), 0))


def _max_pool(x: Value, ceil_mode: bool, **attrs: Any) -> Value:
    image, attrs["padding"] = _padding_pairs(x, ceil_mode=ceil_mode, **attrs)
    return move_axis(_FIRST_GREATEST(image, **attrs), -1, 1)


def _max_pool_gradient(g: Value, x: Value, ceil_mode: bool, **attrs: Any) -> Value:
    image, attrs["padding"] = _padding_pairs(x, ceil_mode=ceil_mode, **attrs)
    return move_axis(_FIRST_GREATEST_GRAD(image, move_axis(g, 1, -1), **attrs), -1, 1)


def _define_max_pool(name: str) -> OpDef:
    backward = composite(f"{name}_grad")(_max_pool_gradient)
    gradient = per_input(lambda g, out, x, **attrs: backward(g, x, **attrs))
    return composite(name, axes=BATCH_FIRST, gradient=gradient)(_max_pool)


def _window_sums(x: Value, kernel_size: Shape, stride: Shape, padding: Shape, ceil_mode: bool) -> Value:
    """Over windows that overlap it is a depthwise convolution, whose gradient is one pass."""
    dilation, channels = (1,) * len(kernel_size), x.shape[1]
    image, pairs = _padding_pairs(x, kernel_size, stride, padding, ceil_mode, dilation)
    overlaps = any(step < taps for step, taps in zip(stride, kernel_size))
    if overlaps and len(kernel_size) == 2 and all(map(dims.is_static, [*pairs, (channels,)])) and channels > 1:
        filters = ones((channels, 1, *kernel_size), x.dtype)
        return CONVOLUTION(image, filters, stride=stride, padding=pairs, dilation=dilation, groups=channels)
    layout = _Windows(image, kernel_size, stride, pairs, dilation)
    return sum(layout.read(), layout.within)


def _window_attrs(rank: int, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    sizes = per_axis(kernel_size, rank, "kernel_size")
    return {
        "kernel_size": sizes,
        "stride": sizes if stride is None or not dims.as_shape(stride) else per_axis(stride, rank, "stride"),
        "padding": per_axis(padding, rank, "padding", least=0),
        "ceil_mode": bool(ceil_mode),
    }


def _avg_pool(x: Value, count_include_pad: bool, divisor_override: int | None, **attrs: Any) -> Value:
    totals = _window_sums(x, **attrs)
    divisor: Any = math.prod(attrs["kernel_size"]) if divisor_override is None else divisor_override
    expect(divisor != 0, "a divisor that is not 0", divisor)
    if divisor_override is None and (attrs["ceil_mode"] or (any(attrs["padding"]) and not count_include_pad)):
        divisor = as_value(1)
        per_side = zip(totals.shape[1:], x.shape[2:], attrs["kernel_size"], attrs["stride"], attrs["padding"])
        for windows, size, taps, step, pad in per_side:
            starts, margin = IOTA(size=windows) * step - pad, pad if count_include_pad else 0
            divisor = with_last_axis(divisor) * (minimum(starts + taps, size + margin) - maximum(starts, -margin))
        divisor = with_last_axis(divisor)
    return move_axis(totals / divisor, -1, 1)


_MAX_POOLS = {rank: _define_max_pool(f"max_pool{rank}d") for rank in (2, 3)}
_AVG_POOLS = {rank: composite(f"avg_pool{rank}d", axes=BATCH_FIRST)(_avg_pool) for rank in (2, 3)}


def _record_max_pool(
    rank: int, x: ValueLike, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Value:
    x, attrs = as_value(x), _window_attrs(rank, kernel_size, stride, padding, ceil_mode)
    attrs["dilation"] = per_axis(dilation, rank, "dilation")
    return batched(lambda x: _MAX_POOLS[rank](x, **attrs), x if is_integer(x.dtype) else as_float(x), rank)


def _record_avg_pool(
    rank: int, x: ValueLike, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool, count_include_pad: bool,
    divisor_override: int | None,
) -> Value:  # fmt: skip
    attrs = _window_attrs(rank, kernel_size, stride, padding, ceil_mode)
    attrs["count_include_pad"] = bool(count_include_pad)
    attrs["divisor_override"] = None if divisor_override is None else as_int(divisor_override, "divisor_override")
    return batched(lambda x: _AVG_POOLS[rank](x, **attrs), as_float(x), rank)


@public
def max_pool2d(
    x: ValueLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> Value:
    """The greatest element of each window of [batch, channels, height, width]. Of a tie, the first gets the gradient.

    The stride is by default the window's size. With `ceil_mode`, a last window may hang over the edge.

    >>> halved = sg.max_pool2d(images, 3, stride=2, padding=1)
    """
    return _record_max_pool(2, x, kernel_size, stride, padding, dilation, ceil_mode)


@public
def max_pool3d(
    x: ValueLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> Value:
    """`max_pool2d` of volumes: [batch, channels, depth, height, width]."""
    return _record_max_pool(3, x, kernel_size, stride, padding, dilation, ceil_mode)


@public
def avg_pool2d(
    x: ValueLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """The mean of each window of [batch, channels, height, width]. Padding counts as zeros, unless it is left out.

    >>> halved = sg.avg_pool2d(images, 2)
    """
    return _record_avg_pool(2, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


@public
def avg_pool3d(
    x: ValueLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """`avg_pool2d` of volumes: [batch, channels, depth, height, width]."""
    return _record_avg_pool(3, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
