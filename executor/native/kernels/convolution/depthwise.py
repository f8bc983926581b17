"""A depthwise convolution and its gradients: vectors along the channels, and a few pixels of a row at a time.

The kernels read the padding from a row of zeros, and a strided input gradient skips the taps that meet nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import I8, I32, I64, PTR, VOID, Function, Val
from staticgraph.executor.native.codegen.maths import element_type
from staticgraph.executor.native.graph.kernel import Call, NativeKernel, Use
from staticgraph.executor.native.kernels.convolution.geometry import Geometry, channel_lanes
from staticgraph.executor.native.kernels.matmul.microkernel import CACHE_LINE
from staticgraph.executor.native.kernels.matmul.steps import opaque
from staticgraph.executor.native.target import Target

_BYTES_AHEAD = 1024
_LAST = 11  # among the arguments: the output, or the epilogue and then its own
_BLOCK = 4  # pixels
_MAX_STRIDE, _MAX_WIDTH = 4, 32
_MIN_CHANNEL_UNIT = 4
_MAX_BLOCKS_SUMMED = 1024  # in one running sum


def applies(g: Geometry) -> bool:
    is_depthwise = g.inputs == g.outputs == g.groups and g.groups % _MIN_CHANNEL_UNIT == 0
    return is_depthwise and g.stride[1] <= _MAX_STRIDE and g.kernel[1] <= _MAX_WIDTH


class Stencil(NamedTuple):
    """What the code depends on. The sizes of the images and the padding above them are arguments."""

    dtype: str
    lanes: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    left: int
    is_transposed: bool = False  # it goes from the positions to the input
    has_epilogue: bool = False  # which takes each row of the result from scratch

    @property
    def block(self) -> int:
        return math.lcm(_BLOCK, self.stride[1]) if self.is_transposed else _BLOCK

    @property
    def advance(self) -> int:
        """How many pixels of the source lie between two blocks."""
        return self.block // self.stride[1] if self.is_transposed else self.block * self.stride[1]

    def meetings(self) -> list[tuple[int, int, int]]:
        """Each (tap of a row, pixel of a block, pixel of the source) that are multiplied together."""
        step, found = self.stride[1], []
        for tap in range(self.kernel[1]):
            for pixel in range(self.block):
                shift = tap * self.dilation[1] - self.left
                if not self.is_transposed:
                    found.append((tap, pixel, pixel * step + shift))
                elif (pixel - shift) % step == 0:
                    found.append((tap, pixel, (pixel - shift) // step))
        return found


@dataclass(frozen=True)
class Depthwise(NativeKernel):
    """Its inputs are an image, and the filters as [taps, channels]."""

    geometry: Geometry
    is_transposed: bool = False

    @property
    def flops(self) -> int:
        g = self.geometry
        return 2 * g.batch * g.inputs * math.prod(g.positions + g.kernel)

    @property
    def epilogue_columns(self) -> int:
        return self.geometry.inputs

    def calls(self, use: Use) -> list[Call]:
        g = self.geometry
        rows = g.batch * (g.size if self.is_transposed else g.positions)[0]
        return [self.call(generate_filtering, use, rows)]

    def call(self, generate: jit.Generator, use: Use, tasks: int) -> Call:
        g = self.geometry
        lanes = channel_lanes(use.target, g.dtype, g.inputs)
        stencil = Stencil(
            g.dtype, lanes, g.kernel, g.stride, g.dilation, g.padding[1], self.is_transposed, bool(use.epilogue)
        )
        source, tiled = (g.positions, g.size) if self.is_transposed else (g.size, g.positions)
        sizes = [g.inputs, *source, *tiled, g.padding[0], g.batch, tasks]
        arguments = [*use.inputs, np.zeros(lanes, g.dtype), *sizes, *(use.epilogue or use.outputs)]
        row_bytes = tiled[1] * g.inputs * np.dtype(g.dtype).itemsize if use.epilogue else 0
        return Call(
            jit.load(generate, use.target, stencil), arguments, use.shares(tasks, self.flops // lanes), row_bytes
        )


@dataclass(frozen=True)
class DepthwiseWeightGradient(Depthwise):
    """Its inputs are an image and the cotangent. It gives [parts, taps, channels], whose parts are to be added up."""

    parts: int = 1

    @property
    def epilogue_columns(self) -> int:
        return 0

    def calls(self, use: Use) -> list[Call]:
        return [self.call(generate_weight_gradient, use, self.parts)]


def part_count(g: Geometry, threads: int) -> int:
    rows = g.batch * g.positions[0]
    return min(rows, threads * -(-rows * g.positions[1] // (_BLOCK * _MAX_BLOCKS_SUMMED * threads)))


class _Emitter:
    """The loops that the kernels share. They run over the blocks of one image, and read around each in the source."""

    def __init__(self, target: Target, stencil: Stencil) -> None:
        self.fn = fn = Function(target, I32, [PTR, I64, I64, PTR])
        self.stencil, self.element = stencil, element_type(stencil.dtype)
        self.vector = self.element.times(stencil.lanes)
        self.source, self.second, self.zeros, self.output = (
            fn.word(fn.parameters[0], i, PTR) for i in (0, 1, 2, _LAST)
        )
        sizes = [fn.word(fn.parameters[0], i) for i in range(3, _LAST)]
        self.channels, self.source_height, self.source_width, self.height, self.width = sizes[:5]
        self.top, self.batch, self.tasks = sizes[5:]

    def row_of(self, image: Val, row: Val) -> Val:
        return image.offset(self.element, row * self.width * self.channels)

    def each_block(self, row: Val, body: Callable[[_Block], None]) -> None:
        """The body is emitted twice: for blocks that lie wholly inside both images, and for the others."""
        fn, stencil = self.fn, self.stencil
        reads = [source for _, _, source in stencil.meetings()]
        sample, y = row / self.height, row % self.height
        with fn.loop(0, (self.width + (stencil.block - 1)) / stencil.block, at_least_once=True) as index:
            x, source_x = index * stencil.block, index * stencil.advance
            is_inside = (source_x + min(reads) >= 0) & (source_x + max(reads) < self.source_width)
            is_inside &= x + stencil.block <= self.width
            for condition, has_checks in ((is_inside, False), (~is_inside, True)):
                with fn.when(condition), fn.loop(0, self.channels, stencil.lanes, at_least_once=True) as channel:
                    body(_Block(self, sample, y, x, source_x, channel, has_checks))


class _Block(NamedTuple):
    """One vector of channels of a few pixels."""

    emitter: _Emitter
    sample: Val
    y: Val
    x: Val
    source_x: Val
    channel: Val
    has_checks: bool

    def pixels(self, row: Val) -> Iterator[tuple[Val, Val]]:
        """The address of each of its pixels in a row, and whether the image has it."""
        e = self.emitter
        start = row.offset(e.element, self.x * e.channels)
        self.prefetch(start, e.stencil.block)
        for pixel in range(e.stencil.block):
            yield start.offset(e.element, self.channel + e.channels * pixel), self.x + pixel < e.width

    def prefetch(self, start: Val, pixels: int) -> None:
        """Its share of a later block, in the order of memory: the hardware cannot follow reads across pixels."""
        e, itemsize = self.emitter, self.emitter.element.bits // 8
        ahead = start.offset(e.element, (self.channel + e.channels) * pixels)
        for offset in range(0, pixels * e.stencil.lanes * itemsize, CACHE_LINE):
            e.fn.prefetch(ahead.offset(I8, _BYTES_AHEAD + offset))

    def load(self, address: Val, is_there: Val) -> Val:
        e = self.emitter
        return e.fn.load(e.vector, is_there.select(address, e.zeros) if self.has_checks else address)

    @contextmanager
    def each_source_row(self) -> Iterator[tuple[Val, Callable[[int], Val]]]:
        """The number of the row's first tap, and a function that reads a pixel of the row."""
        e, fn, stencil = self.emitter, self.emitter.fn, self.emitter.stencil
        step, gap = stencil.stride[0], stencil.dilation[0]
        with fn.loop(0, stencil.kernel[0], at_least_once=True) as i:
            reached = self.y + e.top - i * gap
            y = reached / step if stencil.is_transposed else self.y * step + i * gap - e.top
            exists = (y >= 0) & (y < e.source_height)
            with fn.when(exists & (y * step).eq(reached) if stencil.is_transposed else exists):
                pixel = (self.sample * e.source_height + y) * e.source_width + self.source_x
                row = e.source.offset(e.element, pixel * e.channels)
                self.prefetch(row, stencil.advance)
                start, loaded = opaque(row.offset(e.element, self.channel)), {}

                def read(offset: int) -> Val:
                    if offset not in loaded:
                        x, address = self.source_x + offset, start.offset(e.element, e.channels * offset)
                        loaded[offset] = self.load(address, (x >= 0) & (x < e.source_width))
                    return loaded[offset]

                yield i * stencil.kernel[1], read

    def tap(self, filters: Val, tap: Val) -> Val:
        return filters.offset(self.emitter.element, tap * self.emitter.channels + self.channel)


def generate_filtering(target: Target, stencil: Stencil) -> Function:
    """A task is a row of the result."""
    e = _Emitter(target, stencil)
    fn = e.fn

    def body(block: _Block) -> None:
        totals = [fn.cell(fn.const(e.vector, 0)) for _ in range(stencil.block)]
        with block.each_source_row() as (first_tap, read):
            weights = [fn.load(e.vector, block.tap(e.second, first_tap + tap)) for tap in range(stencil.kernel[1])]
            for tap, pixel, source in stencil.meetings():
                totals[pixel].set(fn.fma(read(source), weights[tap], totals[pixel].get()))
        for total, (address, is_there) in zip(totals, block.pixels(result)):
            with fn.when(is_there) if block.has_checks else nullcontext():
                fn.store(total.get(), address)

    arguments, begin, end, scratch = fn.parameters
    with fn.loop(begin, end) as row:
        result = scratch if stencil.has_epilogue else e.row_of(e.output, row)
        e.each_block(row, body)
        if stencil.has_epilogue:
            bounds = (row * e.width, (row + 1) * e.width, fn.const(I64, 0), e.channels)
            fn.call(e.output, VOID, arguments.offset(I64, _LAST + 1), scratch, e.channels, *bounds)
    return fn


def generate_weight_gradient(target: Target, stencil: Stencil) -> Function:
    """A task sums over a part of the cotangent's rows."""
    e = _Emitter(target, stencil)
    fn = e.fn
    size, rows = e.channels * math.prod(stencil.kernel), e.batch * e.height

    def body(block: _Block) -> None:
        pixels = list(block.pixels(e.row_of(e.second, row)))
        cotangents = [block.load(*pixel) for pixel in pixels]
        with block.each_source_row() as (first_tap, read):
            terms = [fn.const(e.vector, 0)] * stencil.kernel[1]
            for tap, pixel, source in stencil.meetings():
                more = fn.fma(read(source), cotangents[pixel], terms[tap])
                terms[tap] = pixels[pixel][1].select(more, terms[tap]) if block.has_checks else more
            for tap, term in enumerate(terms):
                address = block.tap(sums, first_tap + tap)
                fn.store(fn.load(e.vector, address) + term, address)

    with fn.loop(fn.parameters[1], fn.parameters[2]) as part:
        sums = e.output.offset(e.element, part * size)
        with fn.loop(0, size, stencil.lanes) as i:
            fn.store(fn.const(e.vector, 0), sums.offset(e.element, i))
        with fn.loop(rows * part / e.tasks, rows * (part + 1) / e.tasks) as row:
            e.each_block(row, body)
    return fn
