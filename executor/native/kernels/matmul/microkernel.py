"""The microkernel: a tile of a few rows of C by a few vectors, summed over k without touching memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import F32, F64, I8, Cell, Function, Val
from staticgraph.executor.native.codegen.tables import Link
from staticgraph.executor.native.codegen.transposing import vectors_to_runs
from staticgraph.executor.native.kernels.matmul.bfloat16 import BFLOAT16, widened
from staticgraph.executor.native.kernels.matmul.shapes import row_pieces, tallest_tile
from staticgraph.executor.native.kernels.matmul.steps import Table, new_kernel, opaque, walk
from staticgraph.executor.native.target import Target
from staticgraph.ir.extents import Extent, chosen

CACHE_LINE = 64
UNROLLED_TERMS = 4
# Along what A's elements are consecutive, where the code counts on that.
ANY_STRIDES, ALONG_TERMS, ALONG_ROWS = range(3)


class TileTable(NamedTuple):
    """What a tile kernel reads at run time. Strides are in bytes."""

    tiles: int
    a_tile: int
    c_tile: int
    a_row: int
    c_row: int
    runs: int  # k has two levels: `runs` runs of `depth` steps
    a_run: int
    b_run: int
    depth: int
    a_term: int
    b_term: int
    accumulate: int
    last_lanes: int
    c_fetch_rows: int  # each run prefetches this many of the tile's rows of C
    c_fetch_total: int
    fetch_rows: int  # each run prefetches this many rows of `fetch_bytes`, walking on from the fourth pointer
    fetch_bytes: int
    fetch_stride: int
    fetch_total: int


class _AnyHeight(Link):
    """The microkernel for an open number of rows."""

    def __init__(self, heights: _Heights, rows: int) -> None:
        self._heights, self._rows = heights, rows

    @property
    def codes(self) -> list[jit.Code]:
        return self._heights.usual

    @property
    def address(self) -> int:
        return chosen(self._heights.address, self._rows)


class _Heights:
    """One microkernel in every height. They stay loaded: there are only so many."""

    def __init__(self, target: Target, itemsize: int, *variant: int) -> None:
        tallest = tallest_tile(target, variant[0])
        self._codes = [jit.load(generate_microkernel, target, itemsize, rows + 1, *variant) for rows in range(tallest)]
        self.usual = self._codes[max(tallest // 2 - 1, 0) :]  # compiled at once, so that no later shape has to wait

    def address(self, rows: int) -> int:
        return self._codes[rows - 1].address


_heights = functools.cache(_Heights)


def microkernel(target: Target, itemsize: int, rows: int, *variant: int) -> jit.Code | Link:
    """The code of `generate_microkernel`. The number of rows may be open."""
    if isinstance(rows, Extent):
        return _AnyHeight(_heights(target, itemsize, *variant), rows)
    return jit.load(generate_microkernel, target, itemsize, rows, *variant)


def generate_microkernel(
    target: Target,
    itemsize: int,
    rows: int,
    vectors: int,
    ragged: bool,
    mask_b: bool,
    swapped: bool = False,
    adds: bool = False,
    narrow: bool = False,
    a_order: int = ANY_STRIDES,
) -> Function:
    """A column of tiles against one panel of B.

    A ragged tile masks the last vector of C, and that of B with `mask_b`. Where masks are dear, B is padded instead.
    A swapped tile has long code for its stores, so it knows beforehand whether it `adds` to C. A `narrow` B is
    in bfloat16. Knowing the `a_order` frees the registers for steps of `UNROLLED_TERMS` terms. Those take a sixth fewer
    instructions, which counts when another thread shares the core.
    """
    fn = new_kernel(target)
    element, lanes = F32 if itemsize == 4 else F64, target.lanes(itemsize)
    vector = element.times(lanes)
    stored = BFLOAT16.times(lanes) if narrow else vector
    _, a, b, c, ahead, _ = fn.parameters
    table = Table(fn, TileTable._fields)
    c_masks = [None] * (vectors - 1) + [fn.first_lanes(table.last_lanes, lanes) if ragged else None]
    b_masks = c_masks if mask_b else [None] * vectors
    # The rows that share a pointer. Each one's offset may take a register.
    span = rows if rows <= 8 or a_order == ALONG_ROWS else -(-rows // 2)
    a_rows = _multiples(itemsize if a_order == ALONG_ROWS else table.a_row, span)
    terms = 1 if a_order == ANY_STRIDES else UNROLLED_TERMS
    fetch_left, fetch_at = fn.cell(table.fetch_total), fn.cell(ahead)

    def add_term(a_at: list[Val], b_at: Val) -> None:
        b_row = [fn.load(stored, b_at.offset(stored, v * lanes), mask) for v, mask in enumerate(b_masks)]
        b_row = list(map(widened, b_row)) if narrow else b_row
        for row, row_sums in enumerate(sums):
            factor = fn.load(element, a_at[row // span].offset(I8, a_rows[row % span])).splat(lanes)
            for total, b_vector in zip(row_sums, b_row):
                total.set(fn.fma(factor, b_vector, total.get()))

    with walk(fn, table.tiles, (a, lambda: table.a_tile), (c, lambda: table.c_tile)) as (a_tile, c_tile):
        c_left, c_at = fn.cell(table.c_fetch_total), fn.cell(c_tile)
        sums = [[fn.cell(fn.const(vector, 0)) for _ in range(vectors)] for _ in range(rows)]
        with walk(fn, table.runs, (a_tile, lambda: table.a_run), (b, lambda: table.b_run)) as (a_run, b_run):
            with fn.when(c_left.get() > 0):
                with walk(fn, table.c_fetch_rows, (c_at.get(), lambda: table.c_row)) as (c_row,):
                    for byte in range(0, vectors * target.vector_bytes + 1, CACHE_LINE):
                        fn.prefetch(c_row.offset(I8, min(byte, vectors * target.vector_bytes - 1)), 2)
                c_at.set(c_row.offset(I8, table.c_row))
                c_left.set(c_left.get() - table.c_fetch_rows)
            with fn.when(fetch_left.get() > 0):
                with walk(fn, table.fetch_rows, (fetch_at.get(), lambda: table.fetch_stride)) as (start,):
                    _fetch(start, table.fetch_bytes)
                fetch_at.set(start.offset(I8, table.fetch_stride))
                fetch_left.set(fetch_left.get() - table.fetch_rows)
            a_term = itemsize if a_order == ALONG_TERMS else table.a_term
            (*a_terms, a_step), (*b_terms, b_step) = _multiples(a_term, terms + 1), _multiples(table.b_term, terms + 1)
            a_starts = [a_run, a_run.offset(I8, table.a_row * span)] if span < rows else [a_run]
            movers = [(b_run, lambda: b_step), *((start, lambda: a_step) for start in a_starts)]
            with walk(fn, table.depth, *movers) as (b_at, *a_at):
                for a_offset, b_offset in zip(a_terms, b_terms):
                    add_term([start.offset(I8, a_offset) for start in a_at], b_at.offset(I8, b_offset))
                    if a_order != ALONG_TERMS:
                        fn.prefetch(a_at[0].offset(I8, a_term * 8).offset(I8, a_offset).offset(element, rows - 1))
        if swapped:
            totals = [[total.get() for total in row_sums] for row_sums in sums]
            _store_swapped(totals, c_tile, table.c_row, table.last_lanes if ragged else None, adds)
        else:
            with fn.when(table.accumulate.ne(0)):
                for total, place, mask in _stores(sums, c_tile, table.c_row, c_masks):
                    total.set(total.get() + fn.load(vector, place, mask))
            for total, place, mask in _stores(sums, c_tile, table.c_row, c_masks):
                fn.store(total.get(), place, mask)
    return fn


def _multiples(stride: Val | int, count: int) -> list[Val | int]:
    return [0, *(stride * i if isinstance(stride, int) else opaque(stride * i) for i in range(1, count))]


def _fetch(start: Val, size: Val) -> None:
    with start.fn.loop(0, size, CACHE_LINE, at_least_once=True) as offset:
        start.fn.prefetch(start.offset(I8, offset), 2)


def _stores(
    sums: list[list[Cell]], c_row: Val, stride: Val, masks: list[Val | None]
) -> Iterator[tuple[Cell, Val, Val | None]]:
    for row_sums in sums:
        for index, (total, mask) in enumerate(zip(row_sums, masks)):
            yield total, c_row.offset(total.type, index * total.type.lanes), mask
        c_row = c_row.offset(I8, stride)


def _store_swapped(sums: list[list[Val]], c_row: Val, stride: Val, last_lanes: Val | None, accumulate: bool) -> None:
    """Each lane of the tile becomes a row of C. `last_lanes` of the last vector are real, or all if it is None."""
    fn, vector = c_row.fn, sums[0][0].type
    itemsize, done = vector.bits // 8, fn.label()
    for index, column in enumerate(zip(*sums)):
        runs, start = {}, 0
        for piece in row_pieces(len(sums), fn.target, itemsize):
            runs[start] = vectors_to_runs(list(column[start : start + piece]))
            start += piece
        for lane in range(vector.lanes):
            if last_lanes is not None and index == len(sums[0]) - 1 and lane:
                fn.jump_if(last_lanes.eq(lane), done)
            for start, parts in runs.items():
                part, place = next(parts), c_row.offset(vector, start)
                fn.store(part + fn.load(part.type, place) if accumulate else part, place)
            c_row = c_row.offset(I8, stride)
    fn.place(done)
