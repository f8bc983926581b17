"""Max pooling over windows that overlap, and its gradient, with vectors along the channels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import I32, I64, PTR, Function, Val
from staticgraph.executor.native.codegen.maths import element_type
from staticgraph.executor.native.graph.kernel import Call, NativeKernel, Use
from staticgraph.executor.native.kernels.convolution.geometry import Geometry, channel_lanes
from staticgraph.executor.native.target import Target

_MIN_CHANNEL_UNIT = 4
_MAX_UNROLLED = 16  # taps of a row
_BAND = 16  # rows of the input in a task of the gradient, in strides


def pays(g: Geometry) -> bool:
    """Windows that lie side by side are only a view, which loop kernels read as fast and can fuse with."""
    overlaps = g.kernel != g.stride or g.dilation != (1, 1) or g.padding != (0, 0)
    return overlaps and g.inputs % _MIN_CHANNEL_UNIT == 0 and g.kernel[1] <= _MAX_UNROLLED


@dataclass(frozen=True)
class MaxPool(NativeKernel):
    """Its inputs are the image and, for the gradient, the cotangent."""

    geometry: Geometry
    is_gradient: bool = False

    def calls(self, use: Use) -> list[Call]:
        g = self.geometry
        lanes, band = channel_lanes(use.target, g.dtype, g.inputs), _BAND * g.stride[0]
        generate = generate_max_pool_gradient if self.is_gradient else generate_max_pool
        code = jit.load(generate, use.target, g.dtype, lanes, g.kernel[1], g.dilation[1])
        tasks = g.batch * (-(-g.size[0] // band) if self.is_gradient else g.positions[0])
        work = 4 * g.batch * math.prod(g.positions + g.kernel) * g.inputs // lanes
        sizes = [g.inputs, *g.size, *g.positions, *g.stride, *g.padding, g.kernel[0], g.dilation[0], band]
        return [Call(code, [use.inputs[0], use.inputs[-1], *use.outputs, *sizes], use.shares(tasks, work))]


class _Emitter:
    def __init__(self, target: Target, dtype: str, lanes: int, taps: int, gap: int) -> None:
        self.fn = fn = Function(target, I32, [PTR, I64, I64, PTR])
        self.element, self.vector = element_type(dtype), element_type(dtype).times(lanes)
        self.taps, self.gap = taps, gap
        self.image, self.cotangent, self.output = (fn.word(fn.parameters[0], i, PTR) for i in range(3))
        sizes = [fn.word(fn.parameters[0], i) for i in range(3, 15)]
        self.channels, self.height, self.width, self.rows, self.columns = sizes[:5]
        self.row_stride, self.column_stride, self.top, self.left, self.row_taps, self.row_gap, self.band = sizes[5:]

    @contextmanager
    def each_window(self, sample: Val, row: Val) -> Iterator[tuple[Val, Val, Val]]:
        """For each vector of a row of the result: its index, and its window's first column and first element."""
        with (
            self.fn.loop(0, self.columns, at_least_once=True) as column,
            self.fn.loop(0, self.channels, self.vector.lanes, at_least_once=True) as channel,
        ):
            x = column * self.column_stride - self.left
            corner = (sample * self.height + row * self.row_stride - self.top) * self.width + x
            position = (sample * self.rows + row) * self.columns + column
            yield position * self.channels + channel, x, corner * self.channels + channel

    def taps_backwards(self, row: Val, x: Val, corner: Val, low: Val | int, high: Val) -> Iterator[tuple[Val, Val]]:
        """Inside a loop over the taps that lie in the rows from `low` up to `high`: each one's number and index."""
        fn = self.fn
        with fn.loop(0, self.row_taps, at_least_once=True) as counter:
            i = self.row_taps - 1 - counter
            y, start = row * self.row_stride - self.top + i * self.row_gap, (i * self.taps).to(self.element)
            with fn.when((y >= low) & (y < high)):
                first = corner + i * self.row_gap * self.width * self.channels
                for j in reversed(range(self.taps)):
                    with fn.when((x + j * self.gap >= 0) & (x + j * self.gap < self.width)):
                        yield start + j, first + self.channels * (j * self.gap)

    def first_maximum(self, row: Val, x: Val, corner: Val) -> tuple[Val, Val]:
        """A window's first greatest element or first NaN, and the number of its tap."""
        fn = self.fn
        best, chosen = fn.cell(fn.const(self.vector, -math.inf)), fn.cell(fn.const(self.vector, -1))
        for tap, index in self.taps_backwards(row, x, corner, 0, self.height):
            value = fn.load(self.vector, self.image.offset(self.element, index))
            wins = (value >= best.get()) | value.ne(value)
            best.set(wins.select(value, best.get()))
            chosen.set(wins.select(tap, chosen.get()))
        return best.get(), chosen.get()


def generate_max_pool(target: Target, dtype: str, lanes: int, taps: int, gap: int) -> Function:
    """A task is a row of the result."""
    e = _Emitter(target, dtype, lanes, taps, gap)
    fn = e.fn
    with fn.loop(fn.parameters[1], fn.parameters[2]) as task:
        sample, row = task / e.rows, task % e.rows
        with e.each_window(sample, row) as (index, x, corner):
            fn.store(e.first_maximum(row, x, corner)[0], e.output.offset(e.element, index))
    return fn


def generate_max_pool_gradient(target: Target, dtype: str, lanes: int, taps: int, gap: int) -> Function:
    """A task owns a band of the input's rows, and adds up what the windows that reach into it give them."""
    e = _Emitter(target, dtype, lanes, taps, gap)
    fn = e.fn
    bands, row_length = (e.height + e.band - 1) / e.band, e.width * e.channels
    with fn.loop(fn.parameters[1], fn.parameters[2]) as task:
        sample, low = task / bands, task % bands * e.band
        high = fn.intrinsic("smin", low + e.band, e.height)
        with fn.loop((sample * e.height + low) * row_length, (sample * e.height + high) * row_length, lanes) as i:
            fn.store(fn.const(e.vector, 0), e.output.offset(e.element, i))
        first = fn.intrinsic("smax", low + e.top - (e.row_taps - 1) * e.row_gap, 0) / e.row_stride
        last = fn.intrinsic("smin", (high - 1 + e.top) / e.row_stride + 1, e.rows)
        with fn.loop(first, last) as row, e.each_window(sample, row) as (position, x, corner):
            chosen = e.first_maximum(row, x, corner)[1]
            cotangent = fn.load(e.vector, e.cotangent.offset(e.element, position))
            for tap, index in e.taps_backwards(row, x, corner, low, high):
                address = e.output.offset(e.element, index)
                fn.store(fn.load(e.vector, address) + chosen.eq(tap).select(cotangent, 0), address)
    return fn
