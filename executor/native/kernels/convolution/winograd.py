"""A 3x3 convolution and its gradients by Winograd's method: 36 multiplications for a tile of 16 outputs, not 144.

Between the transforms lie 36 matrix products. Of their two operands, the smaller is transformed first and whole. The
other is transformed a block at a time into a thread's scratch, multiplied there, and transformed back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.graph.kernel import Call, NativeKernel, Use
from staticgraph.executor.native.graph.nodes import Pointer
from staticgraph.executor.native.kernels.convolution import transforms
from staticgraph.executor.native.kernels.convolution.geometry import Geometry
from staticgraph.executor.native.kernels.convolution.transforms import PATCH, PLANES, TAPS, TILE, Filters, Tiles
from staticgraph.executor.native.kernels.matmul.microkernel import CACHE_LINE
from staticgraph.executor.native.kernels.matmul.plan import plan_product
from staticgraph.executor.native.kernels.matmul.product import Product
from staticgraph.executor.native.kernels.matmul.shapes import best_panel, tallest_tile
from staticgraph.executor.native.kernels.matmul.work import round_up
from staticgraph.executor.native.kernels.stages import Moved, Scratch, Stage, Word, staged_call
from staticgraph.executor.native.target import Target
from staticgraph.ir.extents import typical
from staticgraph.passes.tuning import Tuning

_ITEM = 4
_CHANNEL_UNIT = 8  # so that no vector needs a mask
_FILTER = TAPS * _ITEM
_BLOCK_BYTES = 200 << 10  # of the blocks in scratch together, if that leaves enough tiles to a block
_MIN_TILES, _MAX_TILES = 24, 128  # in a block, which all meet a panel of filters while it is in the nearest cache
_MIN_TILES_SUMMED = 64  # in a block, which are added up before the running sums are touched
_WIDEST_BLOCK = 64  # in channels
# Costs, in multiply-adds of a product.
_TILE_COST = 450  # of transforming one channel of a tile
_FILTER_COST = 400

_planned = functools.lru_cache(256)(plan_product)


def _tile_count(batch: int, size: tuple[int, int]) -> int:
    return batch * math.prod(-(-n // TILE) for n in size)


def pays(g: Geometry, tuning: Tuning) -> bool:
    """Whether the method applies, and saves more than its transforms cost."""
    applies = (g.dtype, g.kernel, g.stride, g.dilation, g.groups) == ("float32", (3, 3), (1, 1), (1, 1), 1)
    if not (applies and tuning.winograd) or g.inputs % _CHANNEL_UNIT or g.outputs % _CHANNEL_UNIT:
        return False
    filters, tiles = g.inputs * g.outputs, _tile_count(g.batch, g.positions)
    cost = tiles * (PLANES * filters + _TILE_COST * (g.inputs + g.outputs)) + _FILTER_COST * filters
    return typical(cost) * tuning.min_winograd_gain < typical(TAPS * filters * g.batch * math.prod(g.positions))


class _Image(NamedTuple):
    size: tuple[int, int]
    channels: int
    padding: tuple[int, int] = (0, 0)


class _Planes(NamedTuple):
    """36 matrices."""

    rows: int
    columns: int

    @property
    def stride(self) -> int:
        """In bytes: an odd number of cache lines, so that a tile's 36 places fall in different sets."""
        return round_up(self.rows * self.columns * _ITEM, CACHE_LINE) | CACHE_LINE

    @property
    def size(self) -> int:
        return PLANES * self.stride


def _each_plane(a: _Planes, b: _Planes, c: _Planes) -> tuple[int, int, int, int]:
    """The level of a product's batch that runs over the planes."""
    return PLANES, a.stride // _ITEM, b.stride // _ITEM, c.stride // _ITEM


def _divisor(total: int, unit: int, most: int) -> int:
    """The largest multiple of `unit` that divides `total` and is at most `most`, or else `unit`."""
    return max(n for n in range(unit, max(most, unit) + 1, unit) if total % n == 0)


@dataclass(frozen=True)
class _Winograd(NativeKernel):
    """What the convolution and the weight's gradient share. `result` is the image that the tiles cover."""

    batch: int
    source: _Image
    result: _Image
    target: Target
    threads: int
    tuning: Tuning

    @property
    def tiles(self) -> int:
        return _tile_count(self.batch, self.result.size)

    @property
    def lanes(self) -> int:
        return math.gcd(self.target.lanes(_ITEM), self.source.channels, self.result.channels)

    @property
    def flops(self) -> int:
        return 2 * PLANES * self.tiles * self.source.channels * self.result.channels

    def panel(self, channels: int) -> int:
        """How many columns of a product lie together: as many as a microkernel takes, if that divides them."""
        lanes = self.target.lanes(_ITEM)
        best = best_panel(self.target, -(-channels // lanes))[0] * lanes
        fitting = _divisor(channels, self.lanes, best)
        return fitting if fitting >= min(best, 2 * lanes) else _divisor(channels, self.lanes, 4 * best)

    def block_of_tiles(self, most: int, multiple: int = 1) -> int:
        """At most about `most` tiles, such that the blocks are even, and their number a multiple of `multiple`."""
        blocks = round_up(-(-self.tiles // most), multiple)
        return -(-self.tiles // blocks)

    def tiles_stage(self, code: jit.Code, image: _Image, start: Word, planes: Word, first: Word, of: _Planes) -> Stage:
        down, across = (-(-n // TILE) for n in self.result.size)
        zeros = np.zeros(self.lanes, np.float32)
        where = (self.batch, *image.size, down, across, *image.padding, image.channels * _ITEM)
        return Stage(
            code, Tiles(start, planes, zeros, first, of.rows, *where, of.columns, of.stride), self.lanes * _ITEM
        )

    def tiles_in(self, size: int) -> jit.Code:
        return jit.load(transforms.generate_tiles_in, self.target, self.lanes, size)

    def product_stage(self, product: Product, a: Word, b: Word, c: Word) -> Stage:
        routine = _planned(product, self.target, 1, self.tuning.matmul)
        return Stage(routine.code, [routine.descriptor, a, b, c], routine.scratch_bytes)

    def call(self, use: Use, tasks: int, scratch: Scratch, first: list[Stage], *loop: Stage, steps: int = 0) -> Call:
        work = self.flops // 2 // self.lanes
        return staged_call(self.target, use.shares(tasks, work), scratch, first, loop, steps)._replace(weight=work + 1)

    def transforming(self, use: Use, tasks: int, stage: Stage, cost: int) -> Call:
        work = cost // self.lanes
        return staged_call(self.target, use.shares(tasks, work), Scratch(), [stage], (), 0)._replace(weight=work + 1)


class Convolution(_Winograd):
    """Its inputs are the image and the weight; its second output is workspace."""

    flips = False

    @property
    def keeps_filters(self) -> bool:
        return self.result.channels <= self.tiles

    @functools.cached_property
    def blocks(self) -> tuple[_Planes, _Planes, _Planes]:
        """A block of transformed patches, one of filters, and their product."""
        inputs, outputs, panel = self.source.channels, self.result.channels, self.panel(self.result.channels)
        height = tallest_tile(self.target, 2)
        if self.keeps_filters:
            width = _divisor(outputs, panel, _WIDEST_BLOCK)
            most = max(_BLOCK_BYTES // (PLANES * _ITEM * (inputs + width)) // height, _MIN_TILES // height) * height
            tiles = min(most, round_up(self.block_of_tiles(most, self.threads), height))
        else:
            width, tiles = panel, self.block_of_tiles(_MAX_TILES)
        return _Planes(tiles, inputs), _Planes(inputs, width), _Planes(tiles, width)

    @property
    def counts(self) -> tuple[int, int]:
        """How many blocks of tiles there are, and of filters."""
        products = self.blocks[2]
        return -(-self.tiles // products.rows), self.result.channels // products.columns

    @property
    def workspace_bytes(self) -> int:
        return self.counts[self.keeps_filters] * self.blocks[self.keeps_filters].size

    def patches_stage(self, image: Pointer, planes: Word) -> Stage:
        patches = self.blocks[0]
        return self.tiles_stage(self.tiles_in(PATCH), self.source, image, planes, Moved(0, patches.rows), patches)

    def filters_stage(self, weight: Pointer, planes: Word) -> Stage:
        filters, panel = self.blocks[1], self.panel(self.result.channels)
        inner = self.result.channels if self.flips else self.source.channels
        row, column = (inner * _FILTER, _FILTER) if self.flips else (_FILTER, inner * _FILTER)
        start, sizes = Moved(weight, filters.columns * column), (filters.columns // panel, panel, filters.stride)
        code = jit.load(transforms.generate_filters_in, self.target, self.lanes, self.flips)
        return Stage(code, Filters(start, planes, filters.rows, row, column, *sizes))

    def calls(self, use: Use) -> list[Call]:
        (image, weight), (result, workspace), scratch = use.inputs, use.outputs, Scratch()
        (patches, filters, products), (tile_blocks, filter_blocks) = self.blocks, self.counts
        block, products_at = scratch.take(self.blocks[not self.keeps_filters].size), scratch.take(products.size)
        a: Word
        b: Word
        if self.keeps_filters:
            tasks, steps = tile_blocks, filter_blocks
            kept, own = self.filters_stage(weight, Moved(workspace, filters.size)), self.patches_stage(image, block)
            a, b = block, Moved(workspace, per_step=filters.size)
            first, start = Moved(0, per_task=products.rows), Moved(result, per_step=products.columns * _ITEM)
        else:
            tasks, steps = filter_blocks, tile_blocks
            kept, own = self.patches_stage(image, Moved(workspace, patches.size)), self.filters_stage(weight, block)
            a, b = Moved(workspace, per_step=patches.size), block
            first, start = Moved(0, per_step=products.rows), Moved(result, per_task=products.columns * _ITEM)
        depth, panel = self.source.channels, self.panel(self.result.channels)
        product = Product(
            "float32",
            batch=(_each_plane(*self.blocks), (filters.columns // panel, 0, depth * panel, panel)),
            m=(patches.rows, depth, products.columns),
            n=(panel, 1),
            k=((depth, 1, panel),),
        )
        code = jit.load(transforms.generate_tiles_out, self.target, self.lanes)
        loop = (
            self.product_stage(product, a, b, products_at),
            self.tiles_stage(code, self.result, start, products_at, first, products),
        )
        cost = depth * (_FILTER_COST * self.result.channels if self.keeps_filters else _TILE_COST * self.tiles)
        return [self.transforming(use, steps, kept, cost), self.call(use, tasks, scratch, [own], *loop, steps=steps)]


class _FlippedConvolution(Convolution):
    flips = True


class WeightGradient(_Winograd):
    """Its inputs are the image and the cotangent; its second output is workspace."""

    @property
    def parts(self) -> int:
        """How many threads have enough tiles to repay sums of their own."""
        return min(self.threads, self.tiles // self.source.channels)

    @property
    def block_of_inputs(self) -> int:
        return _divisor(self.source.channels, self.panel(self.source.channels), _WIDEST_BLOCK // 2)

    @property
    def keeps_sums(self) -> bool:
        """Whether each thread sums over its own tiles; if not, it takes all the tiles for a few of the filters."""
        return self.parts == self.threads or self.parts > self.source.channels // self.block_of_inputs

    @functools.cached_property
    def blocks(self) -> tuple[_Planes, _Planes, _Planes]:
        """A block of transformed cotangents, one of patches, and their product."""
        inputs, outputs = self.source.channels, self.result.channels
        if self.keeps_sums:
            most = max(_BLOCK_BYTES // (PLANES * _ITEM * (inputs + outputs)), _MIN_TILES_SUMMED)
            tiles = self.block_of_tiles(most, self.parts)
        else:
            tiles, inputs = self.tiles, self.block_of_inputs
            outputs = _divisor(outputs, self.lanes, _WIDEST_BLOCK)
        return _Planes(tiles, outputs), _Planes(tiles, inputs), _Planes(outputs, inputs)

    @property
    def workspace_bytes(self) -> int:
        cotangents, _, sums = self.blocks
        return self.parts * sums.size if self.keeps_sums else self.result.channels // sums.rows * cotangents.size

    @property
    def product(self) -> Product:
        cotangents, patches, sums = self.blocks
        return Product(
            "float32",
            batch=(_each_plane(*self.blocks),),
            m=(sums.rows, 1, sums.columns),
            n=(sums.columns, 1),
            k=((patches.rows, cotangents.columns, patches.columns),),
        )

    def filters_stage(self, weight: Word, planes: Word, rows: int, copies: int) -> Stage:
        sums, code = self.blocks[2], jit.load(transforms.generate_filters_out, self.target, self.lanes)
        strides = (self.source.channels * _FILTER, _FILTER)
        return Stage(code, Filters(weight, planes, rows, *strides, 1, sums.columns, sums.stride, copies, sums.size))

    def calls(self, use: Use) -> list[Call]:
        return self.calls_by_tiles(use) if self.keeps_sums else self.calls_by_filters(use)

    def calls_by_tiles(self, use: Use) -> list[Call]:
        (image, cotangent), (weight, workspace), scratch = use.inputs, use.outputs, Scratch()
        cotangents, patches, sums = self.blocks
        a, b, blocks = scratch.take(cotangents.size), scratch.take(patches.size), -(-self.tiles // patches.rows)
        steps = -(-blocks // self.parts)

        def add_block(first: Word, accumulate: bool) -> list[Stage]:
            return [
                self.tiles_stage(self.tiles_in(TILE), self.result, cotangent, a, first, cotangents),
                self.tiles_stage(self.tiles_in(PATCH), self.source, image, b, first, patches),
                self.product_stage(self.product._replace(accumulate=accumulate), a, b, Moved(workspace, sums.size)),
            ]

        start = add_block(Moved(0, steps * patches.rows), accumulate=False)
        rest = add_block(Moved(patches.rows, steps * patches.rows, patches.rows), accumulate=True)
        cost = sums.rows * sums.columns * (_FILTER_COST + PLANES * self.parts)
        rows = Moved(weight, sums.columns * _FILTER), Moved(workspace, sums.columns * _ITEM)
        return [
            self.call(use, self.parts, scratch, start, *rest, steps=steps - 1),
            self.transforming(use, sums.rows, self.filters_stage(*rows, 1, self.parts), cost),
        ]

    def calls_by_filters(self, use: Use) -> list[Call]:
        (image, cotangent), (weight, workspace), scratch = use.inputs, use.outputs, Scratch()
        cotangents, patches, sums = self.blocks
        b, c = scratch.take(patches.size), scratch.take(sums.size)
        tasks, steps = self.source.channels // sums.columns, self.result.channels // sums.rows
        channels, planes = Moved(cotangent, sums.rows * _ITEM), Moved(workspace, cotangents.size)
        kept = self.tiles_stage(self.tiles_in(TILE), self.result, channels, planes, 0, cotangents)
        own = self.tiles_stage(self.tiles_in(PATCH), self.source, Moved(image, sums.columns * _ITEM), b, 0, patches)
        multiply = self.product_stage(self.product, Moved(workspace, per_step=cotangents.size), b, c)
        filters = Moved(weight, sums.columns * _FILTER, sums.rows * self.source.channels * _FILTER)
        store = self.filters_stage(filters, c, sums.rows, 1)
        return [
            self.transforming(use, steps, kept, _TILE_COST * self.tiles * self.result.channels),
            self.call(use, tasks, scratch, [own], multiply, store, steps=steps),
        ]


Planner = Callable[[Geometry, Target, int, Tuning], Convolution | WeightGradient]


def forward(g: Geometry, target: Target, threads: int, tuning: Tuning) -> Convolution:
    source, result = _Image(g.size, g.inputs, g.padding), _Image(g.positions, g.outputs)
    return Convolution(g.batch, source, result, target, threads, tuning)


def input_gradient(g: Geometry, target: Target, threads: int, tuning: Tuning) -> Convolution:
    """The cotangent convolved with the flipped filters."""
    source = _Image(g.positions, g.outputs, (2 - g.padding[0], 2 - g.padding[1]))
    return _FlippedConvolution(g.batch, source, _Image(g.size, g.inputs), target, threads, tuning)


def weight_gradient(g: Geometry, target: Target, threads: int, tuning: Tuning) -> WeightGradient:
    source, result = _Image(g.size, g.inputs, g.padding), _Image(g.positions, g.outputs)
    return WeightGradient(g.batch, source, result, target, threads, tuning)
