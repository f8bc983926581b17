"""The innermost level of a product's nest: the calls of the microkernel."""

from __future__ import annotations

import math

from staticgraph.executor.native.kernels.matmul.form import Form
from staticgraph.executor.native.kernels.matmul.microkernel import (
    ALONG_ROWS,
    ALONG_TERMS,
    ANY_STRIDES,
    UNROLLED_TERMS,
    TileTable,
    microkernel,
)
from staticgraph.executor.native.kernels.matmul.shapes import open_heights, tallest_tile
from staticgraph.executor.native.kernels.matmul.steps import Step, Steps
from staticgraph.executor.native.kernels.matmul.work import TERMS, Axis, Work, cut, loop_over, total
from staticgraph.ir.extents import chosen

RUN = 16  # terms between bursts of prefetches, at the least
_LONGEST_RUN = 64
_MAX_ALIASED_ROWS = 7  # that all fall in one set of the first-level cache, which has 8 ways and must hold B too
_LEAD = 1  # runs from the last prefetch of C to its use

Fetch = tuple[int, int, int]  # rows to prefetch, the bytes of each, and their stride
NO_FETCH = (0, 0, 0)


def tile_steps(form: Form, work: Work, fetch: Fetch = NO_FETCH) -> Steps:
    """Sweep the rows over one panel of B, which is ready, and prefetch `fetch` meanwhile."""
    if len(work.terms) > 2:
        return cut(work, TERMS, total(work.terms[1:]), lambda part: tile_steps(form, part))
    *outer, row = work.rows
    if outer and row.size < 4:  # let tiles run along a longer level
        *outer, row = sorted(work.rows, key=lambda level: level.size)
    run, term = (Axis(1, 0, 0, 0), *work.terms)[-2:]
    if (fetch[0] or form.far_c) and run.size == 1 and term.open_size is None and term.size % RUN == 0:
        length = math.gcd(term.size, _LONGEST_RUN)
        run, term = Axis(term.size // length, term.a * length, term.b * length, 0), term.sized(length)
    vectors = -(-work.columns[0].size // form.lanes)
    last_lanes = work.columns[0].size - (vectors - 1) * form.lanes
    mask_b = last_lanes < form.lanes and not work.packed  # packed rows are padded, as are blocks in scratch
    ragged = mask_b or (last_lanes < form.lanes and (form.swapped or not form.epilogue))
    tallest = form.tallest if work.a_tile else tallest_tile(form.target, vectors)
    if type(row.a) is int and row.a and row.a % form.tuning.page_bytes == 0:
        tallest = min(tallest, _MAX_ALIASED_ROWS)
    heights = form.heights(row.size, tallest) if row.open_size is None else open_heights(row.open_size, tallest)
    swapped = form.swapped and work.columns[0].c != form.itemsize  # a lone dense column is stored as it is
    c_row = work.columns[0].c if swapped else row.c
    a_order, depth = _unrolling(form, work, row, term)
    steps: Steps = []
    a_start = c_start = 0
    for height, count in heights:
        c_fetch_rows = chosen(_per_run, height, 1, run.size - _LEAD) if form.far_c else 0
        fetch_rows = chosen(_per_run, fetch[0], count, run.size) if fetch[0] else 0
        table = TileTable(
            tiles=count, a_tile=work.a_tile or height * row.a, c_tile=height * row.c, a_row=row.a, c_row=c_row,
            runs=run.real_size, a_run=run.a, b_run=run.b, depth=depth, a_term=term.a, b_term=term.b,
            accumulate=work.accumulate, last_lanes=last_lanes,
            c_fetch_rows=c_fetch_rows, c_fetch_total=height if form.far_c else 0,
            fetch_rows=fetch_rows, fetch_bytes=fetch[1], fetch_stride=fetch[2],
            fetch_total=0 if steps else fetch[0],
        )  # fmt: skip
        variant = (ragged, mask_b, swapped, swapped and work.accumulate, form.narrow, a_order)
        repeats = chosen(min, count, 1) if steps else 1
        code = microkernel(form.target, form.itemsize, height, vectors, *variant)
        steps.append(Step(code, table, offsets=(a_start, 0, c_start, 0), repeats=repeats))
        a_start, c_start = a_start + count * table.a_tile, c_start + count * table.c_tile
    return loop_over(tuple(outer), steps)


def _unrolling(form: Form, work: Work, row: Axis, term: Axis) -> tuple[int, int]:
    """What the microkernel may know of A, and how many steps it then takes."""
    has_room = form.target.is_x86 and form.target.has_fma  # elsewhere LLVM spills the sums of an unrolled tile
    is_regular = term.open_size is None and term.size % UNROLLED_TERMS == 0 and form.itemsize in (term.a, row.a)
    streams_b = form.swapped and work.far and not work.packed  # which the hardware prefetches best for one load
    if streams_b or not (has_room and is_regular):
        return ANY_STRIDES, term.real_size
    return ALONG_TERMS if term.a == form.itemsize else ALONG_ROWS, term.size // UNROLLED_TERMS


def _per_run(rows: int, tiles: int, runs: int) -> int:
    return -(-rows // max(tiles * runs, 1))
