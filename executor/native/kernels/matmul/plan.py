"""From a product to its loop nest: what to pack, and how to block for the caches."""

from __future__ import annotations

import math

from staticgraph.executor.native.kernels.matmul.microkernel import CACHE_LINE, TileTable, microkernel
from staticgraph.executor.native.kernels.matmul.packing import PackATable, PackTable, packing_a_step, packing_step
from staticgraph.executor.native.kernels.matmul.product import Product, Routine
from staticgraph.executor.native.kernels.matmul.shapes import (
    best_panel,
    is_worth_swapping,
    open_heights,
    swapped_heights,
    swapped_panel,
    tallest_tile,
    tile_heights,
)
from staticgraph.executor.native.kernels.matmul.sharing import share
from staticgraph.executor.native.kernels.matmul.steps import (
    EXTRA,
    NULL,
    SCRATCH,
    A,
    B,
    C,
    Step,
    Steps,
    assemble,
    epilogue_step,
    redirect,
    repeat,
)
from staticgraph.executor.native.kernels.matmul.work import (
    COLUMNS,
    ROWS,
    TERMS,
    Axis,
    Body,
    Work,
    cut,
    dense,
    exchanged,
    loop_over,
    merged,
    round_up,
    total,
)
from staticgraph.executor.native.target import Target
from staticgraph.ir.extents import Extent, chosen, divides, typical
from staticgraph.passes.tuning import MatmulTuning

_FEW_ROWS = 24  # below which reading B takes about as long as the arithmetic
_STREAMS = 48  # rows of B that are then read side by side, each from start to end
_IN_PLACE_ROWS = 96  # up to which packing a B with contiguous rows costs more than it saves
_WIDE_BLOCK_ROWS = 96  # of C, finished at a time against a B that is packed in the last-level cache
_RUN = 16  # terms between bursts of prefetches
_LEAD = 1  # runs from the last prefetch of C to its use
_USUAL = MatmulTuning()

Fetch = tuple[int, int, int]  # rows to prefetch, the bytes of each, and their stride


def plan_product(product: Product, target: Target, threads: int, tuning: MatmulTuning = _USUAL) -> Routine:
    """The routine that computes `product` on up to `threads` threads."""
    planner = _Planner(product, target, tuning, may_swap=True)
    tile = (planner.row_unit if planner.swapped else 1, planner.column_unit)
    shares, longest = share(planner.work, threads, tile, planner.lanes, planner.task, tuning)
    if product.epilogue:
        shares = [[redirect(steps, C, NULL) for steps in pieces] for pieces in shares]
    is_open = bool(product.capacities)
    routine = assemble(shares, (2, 1, 3) if planner.swapped else (1, 2, 3), target, planner.scratch_bytes, is_open)
    return routine._replace(longest_share=longest)


def plan_packing(
    product: Product, target: Target, threads: int, tuning: MatmulTuning = _USUAL
) -> tuple[Routine, int] | None:
    """The routine that packs B for `product._replace(packed=True)`, and the bytes that it writes.

    None when B varies over the batch or is as good as packed. The format depends only on the dtype, the
    target and the sizes of n and k.
    """
    planner = _Planner(product._replace(packed=False), target, tuning, may_swap=False)
    work = planner.work
    if total(work.batch) > 1 or planner.is_one_panel(work):
        return None
    (columns,), column_bytes = work.columns, total(work.terms) * planner.packed_itemsize
    # Packing moves about as much as a product with this many rows computes.
    copying = work._replace(rows=(Axis(8, 0, 0, 0),), columns=(columns._replace(c=column_bytes),))
    shares, longest = share(copying, threads, (1, planner.panel), planner.lanes, planner.pack_b, tuning)
    routine = assemble(shares, (0, 1, 2), target, 0)._replace(longest_share=longest)
    return routine, round_up(columns.size, planner.panel) * column_bytes


def panel_width(target: Target, dtype: str, columns: int) -> int:
    """The columns in each panel of a packed B that has this many."""
    return _Planner(Product(dtype, (), (1, 0, 0), (columns, 1), ((1, 0, 0),)), target, _USUAL, may_swap=False).panel


def _length(stride: int) -> int:
    return typical(stride) if isinstance(stride, Extent) else abs(stride)


def _per_run(rows: int, tiles: int, runs: int) -> int:
    return -(-rows // max(tiles * runs, 1))


class _Planner:
    """Each method plans one level of the nest, from `task` down to `tiles`."""

    def __init__(self, product: Product, target: Target, tuning: MatmulTuning, may_swap: bool) -> None:
        self.itemsize = item = {"float32": 4, "float64": 8}[product.dtype]
        self.n, self.epilogue, self.cheap_masks = product.n[0], product.epilogue, target.has_avx512
        self.machine, self.tuning = target, tuning
        self.narrow, self.sums_as_packed = product.narrow, product.sums_as_packed
        self.packed_itemsize = 2 if product.narrow else item
        self.scratch_bytes = self.scratch_used = 0

        capacities = dict(product.capacities)

        def axis(size: int, a: int, b: int, c: int) -> Axis:
            return Axis(capacities.get(size, size), a * item, b * item, c * item, size if size in capacities else None)

        m, a_row, c_row = product.m
        terms = merged(axis(size, a, b, 0) for size, a, b in product.k)
        outer = tuple(
            axis(size, a, 0 if product.packed else b, c) for size, a, b, c in (*product.batch, (m, a_row, 0, c_row))
        )
        if self.epilogue:  # C's pointer counts positions instead
            outer = dense(outer, "c", self.n)
        self.work = Work(
            merged(level for level in outer if level.b),
            merged(level for level in outer if not level.b),
            (Axis(self.n, 0, product.n[1] * item if self.n > 1 else item, 1 if self.epilogue else item),),
            terms,
            product.accumulate,
            packed=False,
            far=total(terms) * self.n * item > self.tuning.far_b_bytes,
        )
        may_swap = may_swap and not (product.packed or product.sums_as_packed or self.work.rows[-1].open_size)
        self.swapped = may_swap and is_worth_swapping(self.work, target, item, tuning)
        width = self.work.rows[-1].size if self.swapped else self.n
        if target.vector_bytes == 64 and width * item <= 32:  # half vectors will do, and they broadcast faster
            target = target._replace(vector_bytes=32)
        self.target, self.lanes = target, target.lanes(item)
        across = -(-width // self.lanes)
        vectors, _ = swapped_panel(target, across, self.n) if self.swapped else best_panel(target, across)
        if self.swapped:
            self.work = exchanged(self.work)._replace(
                far=total(self.work.terms) * width * item > self.tuning.kept_bytes
            )
        self.panel, self.panel_stride = vectors * self.lanes, vectors * self.lanes * self.packed_itemsize
        self.tallest = tallest_tile(target, vectors)
        # C is best cut at multiples of these.
        self.row_unit = self.panel if self.swapped else self.tallest
        self.column_unit = self.machine.lanes(item) if self.swapped else self.panel
        if product.packed:
            self.work = self.as_packed(self.work)
        c_bytes = total(outer) * self.n * item * (8 if product.accumulate else 1)  # loads stall, where stores queue
        in_order = self.n <= self.panel * (1 if product.accumulate else 2)  # which the hardware prefetches by itself
        self.far_c = c_bytes > self.tuning.far_c_bytes and not (self.epilogue or self.swapped or in_order)
        self.planned_tiles: dict[tuple[Work, Fetch], Steps] = {}

    def task(self, work: Work) -> Steps:
        entry = work._replace(batch=())
        return loop_over(work.batch, self.with_epilogue(entry) if self.epilogue else self.multiply(entry))

    def with_epilogue(self, work: Work) -> Steps:
        """Finish C block by block, in scratch."""
        rows = total(work.rows)
        width = min(self.tuning.kept_bytes // (total(work.terms) * self.itemsize), 512)
        # With a deep sum, few columns of B fit that cache, and all of A would be read or packed again for each few.
        wide = min(2 * self.tuning.shared_bytes // (total(work.terms) * self.itemsize), 8 * _WIDE_BLOCK_ROWS)
        least_rows = _WIDE_BLOCK_ROWS if work.rows[-1].a == self.itemsize else self.tuning.block_rows
        if width < 2 * _WIDE_BLOCK_ROWS <= min(wide, work.columns[0].size) and rows > least_rows and not self.swapped:

            def wide_blocks(part: Work) -> Steps:
                return self.finish_rows(part._replace(far=True), _WIDE_BLOCK_ROWS)

            return cut(work, COLUMNS, wide, lambda part: self.with_b_ready(part, wide_blocks), self.panel)
        if rows <= self.tuning.block_rows or self.swapped or width < min(2 * self.panel, work.columns[0].size):
            height = min(rows, self.tuning.block_rows)
            width = max(
                self.tuning.epilogue_bytes // (height * self.itemsize), (2 if rows == height else 4) * self.panel
            )
            return cut(work, COLUMNS, width, lambda part: self.finish_rows(part, height), self.column_unit)

        def blocks(part: Work) -> Steps:  # B stays in cache for the whole sum
            return self.finish_rows(part, max(self.tuning.epilogue_bytes // (part.columns[0].size * self.itemsize), 48))

        return cut(work, COLUMNS, width, lambda part: self.with_b_ready(part, blocks), self.panel)

    def finish_rows(self, work: Work, limit: int) -> Steps:
        consecutive = real_rows = 1  # a block's rows must have consecutive numbers
        for level in reversed(work.rows):
            if level.c != real_rows * self.n:
                break
            consecutive, real_rows = consecutive * level.size, real_rows * level.real_size
        return cut(work, ROWS, min(limit, consecutive), self.finish_block, min(self.row_unit, consecutive))

    def finish_block(self, work: Work) -> Steps:
        (columns,), rows = work.columns, total(work.rows)
        real_rows = math.prod(level.real_size for level in work.rows)
        stride = round_up(columns.size, self.machine.lanes(self.itemsize))
        in_scratch = work._replace(
            rows=dense(work.rows, "c", stride * self.itemsize), columns=(columns._replace(c=self.itemsize),)
        )
        block, steps = self.with_scratch(rows * stride * self.itemsize, self.multiply, in_scratch)
        return [
            *redirect(steps, C, SCRATCH, block),
            epilogue_step(self.machine, block, stride, real_rows, columns.size, self.n),
        ]

    def multiply(self, work: Work) -> Steps:
        """From here down, the rows of a swapped product are the columns of C."""
        if not self.swapped:
            return self.blocks(work)
        return loop_over(work.rows[:-1], self.blocks(work._replace(rows=work.columns, columns=work.rows[-1:])))

    def blocks(self, work: Work) -> Steps:
        """Cut A into blocks that stay in the second-level cache while B streams past."""
        rows = total(work.rows)
        (columns,) = work.columns
        long_rows = (
            not (work.packed or self.sums_as_packed)
            and columns.b == self.itemsize
            and columns.size * self.itemsize >= self.tuning.page_bytes // 4
        )
        if rows < _FEW_ROWS and work.far and long_rows:
            return cut(work, TERMS, _STREAMS, self.block, _RUN)
        if 2 * rows <= 3 * self.tuning.block_rows:
            return cut(work, TERMS, self.tuning.kept_bytes // (rows * self.itemsize), self.block, _RUN)

        def row_blocks(part: Work, height: int = self.tuning.block_rows) -> Steps:
            return cut(part, ROWS, height, self.blocks, self.tallest)

        small = total(work.terms) * round_up(columns.size, self.panel) * self.itemsize <= self.tuning.kept_bytes // 2
        if small:
            return self.with_b_ready(work, row_blocks)
        if work.packed or rows <= 2 * self.tuning.block_rows:
            return row_blocks(work)

        def packed_once(part: Work) -> Steps:
            return self.with_b_ready(
                part, lambda ready: row_blocks(ready._replace(far=True), self.tuning.block_rows // 2)
            )

        def column_blocks(part: Work) -> Steps:
            return cut(
                part, COLUMNS, self.tuning.shared_bytes // (total(part.terms) * self.itemsize), packed_once, self.panel
            )

        return cut(work, TERMS, self.tuning.kept_bytes // (self.tuning.block_rows * self.itemsize), column_blocks, _RUN)

    def block(self, work: Work) -> Steps:
        """Copy a block of A first, if it is used often and its lines would crowd a few cache sets."""
        if len(work.rows) > 1 or len(work.terms) > 1 or work.columns[0].size < 4 * self.panel:
            return self.panels(work)
        (row,), (term,) = work.rows, work.terms
        if row.a == self.itemsize and _length(term.a) >= self.tuning.page_bytes // 4:
            # Four bytes of A or more to a multiply-add.
            if self.itemsize * self.lanes >= 4 * self.panel and row.open_size is None:
                return self.with_a_in_tiles(work)
            field, lines, along = TERMS, term, row
        elif term.a == self.itemsize and row.a and divides(self.tuning.page_bytes, row.a) and row.size >= 48:
            field, lines, along = ROWS, row, term
        else:
            return self.panels(work)
        stride = round_up(along.size * self.itemsize, CACHE_LINE) | CACHE_LINE  # odd, to use every set
        buffer, steps = self.with_scratch(
            lines.size * stride, self.panels, work.along(field, (lines._replace(a=stride),))
        )
        table = PackTable(lines.real_size, lines.a, stride, along.real_size, along.a)
        copy = packing_step(self.target, self.itemsize, A, table)
        return redirect([copy], C, SCRATCH, buffer) + redirect(steps, A, SCRATCH, buffer)

    def with_a_in_tiles(self, work: Work) -> Steps:
        """Copy a transposed A so that each tile reads one stretch of memory."""
        (row,), (term,) = work.rows, work.terms
        heights, a_term = self.heights(row.size, self.tallest), self.tallest * self.itemsize
        a_tile = round_up(term.size * a_term, CACHE_LINE) | CACHE_LINE
        copied = work._replace(terms=(term._replace(a=a_term),), a_tile=a_tile)
        buffer, steps = self.with_scratch(sum(count for _, count in heights) * a_tile, self.panels, copied)
        copies, start, place = [], 0, buffer
        for height, count in heights:
            copy = packing_a_step(
                self.machine, self.itemsize, height, PackATable(term.real_size, term.a, a_term, count, a_tile)
            )
            copies += redirect(repeat([copy], (row.a, 0, 0), start), C, SCRATCH, place)
            start, place = start + height * count, place + count * a_tile
        return copies + redirect(steps, A, SCRATCH, buffer)

    def heights(self, rows: int, tallest: int) -> list[tuple[int, int]]:
        return (swapped_heights if self.swapped else tile_heights)(rows, tallest)

    def panels(self, work: Work) -> Steps:
        """Sweep the rows over each slice of B in turn, while the next slice is fetched."""
        # Well enough from the second-level cache.
        streams = (work.packed or self.sums_as_packed) and work.terms[-1].a == self.itemsize
        depth = (
            self.tuning.slice_depth
            if streams
            else min(self.tuning.slice_bytes // self.panel_stride, self.tuning.slice_depth)
        )
        outer, (columns,) = work.terms[0], work.columns
        if not (work.far and total(work.rows) >= _FEW_ROWS and len(work.terms) == 1):
            return self.each_panel(work, lambda panel: cut(panel, TERMS, depth, self.slice, _RUN))

        def inner(part: Work) -> Steps:
            return self.slice(part, part.terms[0].size * outer.b)

        def final(part: Work) -> Steps:
            return self.slice(part, self.panel * columns.b - (outer.size - part.terms[0].size) * outer.b)

        return self.each_panel(work, lambda panel: cut(panel, TERMS, depth, inner, _RUN, final))

    def each_panel(self, work: Work, body: Body) -> Steps:
        (columns,) = work.columns
        count, rest = divmod(columns.size, self.panel)
        steps = []
        for width, start, repeats in ((self.panel, 0, count), (rest, count * self.panel, 1)):
            if width and repeats:
                steps += repeat(
                    body(work.along(COLUMNS, (columns.sized(width),))), columns.strides, start, repeats, self.panel
                )
        return steps

    def slice(self, work: Work, ahead: int = 0) -> Steps:
        """Part of one panel of B against a block of rows. The next part is `ahead` bytes on."""
        (columns,), term = work.columns, work.terms[-1]
        if not ahead:
            return self.with_b_ready(work, self.tiles)
        lines, along = (term, columns) if work.packed or columns.b == self.itemsize else (columns, term)
        fetch = (lines.size, along.size * self.packed_itemsize + (not work.packed), lines.b)
        return redirect(self.with_b_ready(work, lambda ready: self.tiles(ready, fetch)), EXTRA, B, ahead)

    def tiles(self, work: Work, fetch: Fetch = (0, 0, 0)) -> Steps:
        if (work, fetch) not in self.planned_tiles:
            self.planned_tiles[work, fetch] = self.new_tiles(work, fetch)
        return self.planned_tiles[work, fetch]

    def new_tiles(self, work: Work, fetch: Fetch) -> Steps:
        if len(work.terms) > 2:
            return cut(work, TERMS, total(work.terms[1:]), self.tiles)
        *outer, row = work.rows
        if outer and row.size < 4:  # let tiles run along a longer level
            *outer, row = sorted(work.rows, key=lambda level: level.size)
        run, term = (Axis(1, 0, 0, 0), *work.terms)[-2:]
        if (fetch[0] or self.far_c) and run.size == 1 and term.open_size is None and term.size % _RUN == 0:
            run, term = Axis(term.size // _RUN, term.a * _RUN, term.b * _RUN, 0), term.sized(_RUN)
        vectors = -(-work.columns[0].size // self.lanes)
        last_lanes = work.columns[0].size - (vectors - 1) * self.lanes
        mask_b = last_lanes < self.lanes and not work.packed  # packed rows are padded, as are blocks in scratch
        ragged = mask_b or (last_lanes < self.lanes and (self.swapped or not self.epilogue))
        tallest = self.tallest if work.a_tile else tallest_tile(self.target, vectors)
        heights = self.heights(row.size, tallest) if row.open_size is None else open_heights(row.open_size, tallest)
        swapped = self.swapped and work.columns[0].c != self.itemsize  # a lone dense column is stored as it is
        c_row = work.columns[0].c if swapped else row.c
        steps: Steps = []
        a_start = c_start = 0
        for height, count in heights:
            c_fetch_rows = chosen(_per_run, height, 1, run.size - _LEAD) if self.far_c else 0
            fetch_rows = chosen(_per_run, fetch[0], count, run.size) if fetch[0] else 0
            table = TileTable(
                tiles=count, a_tile=work.a_tile or height * row.a, c_tile=height * row.c, a_row=row.a, c_row=c_row,
                runs=run.real_size, a_run=run.a, b_run=run.b, depth=term.real_size, a_term=term.a, b_term=term.b,
                accumulate=work.accumulate, last_lanes=last_lanes,
                c_fetch_rows=c_fetch_rows, c_fetch_total=height if self.far_c else 0,
                fetch_rows=fetch_rows, fetch_bytes=fetch[1], fetch_stride=fetch[2],
                fetch_total=0 if steps else fetch[0],
            )  # fmt: skip
            form = (ragged, mask_b, swapped, swapped and work.accumulate, self.narrow)
            repeats = chosen(min, count, 1) if steps else 1
            code = microkernel(self.target, self.itemsize, height, vectors, *form)
            steps.append(Step(code, table, offsets=(a_start, 0, c_start, 0), repeats=repeats))
            a_start, c_start = a_start + count * table.a_tile, c_start + count * table.c_tile
        return loop_over(tuple(outer), steps)

    # Packing B

    def is_one_panel(self, work: Work) -> bool:
        (columns,) = work.columns
        stride = _length(work.terms[-1].b)
        aligned = columns.size % self.lanes == 0 and stride % self.target.vector_bytes == 0
        whole_vectors = aligned or (self.cheap_masks and columns.size <= self.lanes)
        return columns.b == self.itemsize and whole_vectors and stride <= self.panel_stride

    def reads_in_place(self, work: Work) -> bool:
        (columns,) = work.columns
        if columns.b != self.itemsize or not (self.cheap_masks or columns.size % self.lanes == 0):
            return False
        stride = _length(work.terms[-1].b)
        awkward = stride % self.target.vector_bytes or stride > self.tuning.page_bytes
        return self.is_one_panel(work) or total(work.rows) <= _IN_PLACE_ROWS // (3 if awkward else 1)

    def with_b_ready(self, work: Work, body: Body) -> Steps:
        """Run `body` on a B that tiles read well, packing it first if need be."""
        if work.packed or self.reads_in_place(work):
            return body(work)
        size = round_up(work.columns[0].size, self.panel) * total(work.terms) * self.itemsize
        buffer, steps = self.with_scratch(size, body, self.as_packed(work)._replace(far=False))
        return redirect(self.pack_b(work), C, SCRATCH, buffer) + redirect(steps, B, SCRATCH, buffer)

    def as_packed(self, work: Work) -> Work:
        columns = work.columns[0]._replace(b=total(work.terms) * self.packed_itemsize)
        return work._replace(columns=(columns,), terms=merged(dense(work.terms, "b", self.panel_stride)), packed=True)

    def pack_b(self, work: Work) -> Steps:
        """Copy B into panels at C."""
        *outer, term = merged(dense(tuple(level._replace(a=0) for level in work.terms), "c", self.panel_stride))

        def one_panel(part: Work) -> Steps:
            (columns,) = part.columns
            table = PackTable(term.real_size, term.b, self.panel_stride, columns.size, columns.b)
            return loop_over(tuple(outer), [packing_step(self.target, self.itemsize, B, table, self.narrow)])

        columns = work.columns[0]._replace(c=total(work.terms) * self.packed_itemsize)
        return self.each_panel(work.along(COLUMNS, (columns,)), one_panel)

    def with_scratch(self, size: int, body: Body, work: Work) -> tuple[int, Steps]:
        """Plan `body` while `size` bytes of scratch are set aside. Returns their offset too."""
        offset = self.scratch_used
        self.scratch_used += round_up(size, CACHE_LINE)
        self.scratch_bytes = max(self.scratch_bytes, self.scratch_used)
        steps = body(work)
        self.scratch_used = offset
        return offset, steps
