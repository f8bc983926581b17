"""From a product to its loop nest, in blocks that fit the caches."""

from __future__ import annotations

import math

from staticgraph.executor.native.kernels.matmul.form import FEW_ROWS, Form
from staticgraph.executor.native.kernels.matmul.operands import Operands
from staticgraph.executor.native.kernels.matmul.product import Product, Routine
from staticgraph.executor.native.kernels.matmul.sharing import share
from staticgraph.executor.native.kernels.matmul.steps import (
    EXTRA,
    NULL,
    SCRATCH,
    B,
    C,
    Steps,
    assemble,
    epilogue_step,
    redirect,
)
from staticgraph.executor.native.kernels.matmul.tiles import NO_FETCH, RUN, Fetch, tile_steps
from staticgraph.executor.native.kernels.matmul.work import (
    COLUMNS,
    ROWS,
    TERMS,
    Axis,
    Work,
    cut,
    dense,
    loop_over,
    round_up,
    total,
)
from staticgraph.executor.native.target import Target
from staticgraph.passes.tuning import MatmulTuning

_STREAMS = 48  # rows of B that few rows of A read side by side, each from start to end
_WIDE_BLOCK_ROWS = 96  # of C, finished at a time against a B that is packed in the last-level cache
_USUAL = MatmulTuning()


def plan_product(product: Product, target: Target, threads: int, tuning: MatmulTuning = _USUAL) -> Routine:
    """The routine that computes `product` on up to `threads` threads."""
    form = Form(product, target, tuning, may_swap=True)
    planner = _Planner(form)
    tile = (form.row_unit if form.swapped else 1, form.column_unit)
    shares, longest = share(form.work, threads, tile, form.lanes, planner.task, tuning)
    if product.epilogue:
        shares = [[redirect(steps, C, NULL) for steps in pieces] for pieces in shares]
    order = (2, 1, 3) if form.swapped else (1, 2, 3)
    routine = assemble(shares, order, target, planner.operands.scratch_bytes, is_open=bool(product.capacities))
    return routine._replace(longest_share=longest)


def plan_packing(
    product: Product, target: Target, threads: int, tuning: MatmulTuning = _USUAL
) -> tuple[Routine, int] | None:
    """The routine that packs B for `product._replace(packed=True)`, and the bytes that it writes.

    None when B varies over the batch or is as good as packed. The format depends only on the dtype, the
    target and the sizes of n and k.
    """
    form = Form(product._replace(packed=False), target, tuning, may_swap=False)
    operands, work = Operands(form), form.work
    if total(work.batch) > 1 or operands.is_one_panel(work):
        return None
    (columns,), column_bytes = work.columns, total(work.terms) * form.packed_itemsize
    # Packing moves about as much as a product with this many rows computes.
    copying = work._replace(rows=(Axis(8, 0, 0, 0),), columns=(columns._replace(c=column_bytes),))
    shares, longest = share(copying, threads, (1, form.panel), form.lanes, operands.pack_b, tuning)
    routine = assemble(shares, (0, 1, 2), target, 0)._replace(longest_share=longest)
    return routine, round_up(columns.size, form.panel) * column_bytes


def panel_width(target: Target, dtype: str, columns: int) -> int:
    """The columns in each panel of a packed B that has this many."""
    return Form(Product(dtype, (), (1, 0, 0), (columns, 1), ((1, 0, 0),)), target, _USUAL, may_swap=False).panel


class _Planner:
    """Each method plans one level of the nest, from `task` down to `tiles`."""

    def __init__(self, form: Form) -> None:
        self.form, self.operands = form, Operands(form)
        self.planned_tiles: dict[tuple[Work, Fetch], Steps] = {}

    def task(self, work: Work) -> Steps:
        entry = work._replace(batch=())
        return loop_over(work.batch, self.with_epilogue(entry) if self.form.epilogue else self.multiply(entry))

    def with_epilogue(self, work: Work) -> Steps:
        """Finish C block by block, in scratch."""
        form = self.form
        rows = total(work.rows)
        width = min(form.kept_bytes // (total(work.terms) * form.itemsize), 512)
        # With a deep sum, few columns of B fit that cache, and all of A would be read or packed again for each few.
        wide = min(2 * form.tuning.shared_bytes // (total(work.terms) * form.itemsize), 8 * _WIDE_BLOCK_ROWS)
        least_rows = _WIDE_BLOCK_ROWS if work.rows[-1].a == form.itemsize else form.tuning.block_rows
        if width < 2 * _WIDE_BLOCK_ROWS <= min(wide, work.columns[0].size) and rows > least_rows and not form.swapped:

            def wide_blocks(part: Work) -> Steps:
                return self.finish_rows(part._replace(far=True), _WIDE_BLOCK_ROWS)

            return cut(work, COLUMNS, wide, lambda part: self.operands.with_b_ready(part, wide_blocks), form.panel)
        if rows <= form.tuning.block_rows or form.swapped or width < min(2 * form.panel, work.columns[0].size):
            height = min(rows, form.tuning.block_rows)
            width = max(
                form.tuning.epilogue_bytes // (height * form.itemsize), (2 if rows == height else 4) * form.panel
            )
            return cut(work, COLUMNS, width, lambda part: self.finish_rows(part, height), form.column_unit)

        def blocks(part: Work) -> Steps:  # B stays in cache for the whole sum
            return self.finish_rows(part, max(form.tuning.epilogue_bytes // (part.columns[0].size * form.itemsize), 48))

        return cut(work, COLUMNS, width, lambda part: self.operands.with_b_ready(part, blocks), form.panel)

    def finish_rows(self, work: Work, limit: int) -> Steps:
        form = self.form
        consecutive = real_rows = 1  # a block's rows must have consecutive numbers
        for level in reversed(work.rows):
            if level.c != real_rows * form.n:
                break
            consecutive, real_rows = consecutive * level.size, real_rows * level.real_size
        return cut(work, ROWS, min(limit, consecutive), self.finish_block, min(form.row_unit, consecutive))

    def finish_block(self, work: Work) -> Steps:
        form = self.form
        (columns,), rows = work.columns, total(work.rows)
        real_rows = math.prod(level.real_size for level in work.rows)
        stride = round_up(columns.size, form.machine.lanes(form.itemsize))
        in_scratch = work._replace(
            rows=dense(work.rows, "c", stride * form.itemsize), columns=(columns._replace(c=form.itemsize),)
        )
        block, steps = self.operands.with_scratch(rows * stride * form.itemsize, self.multiply, in_scratch)
        return [
            *redirect(steps, C, SCRATCH, block),
            epilogue_step(form.machine, block, stride, real_rows, columns.size, form.n),
        ]

    def multiply(self, work: Work) -> Steps:
        """From here down, the rows of a swapped product are the columns of C."""
        if not self.form.swapped:
            return self.blocks(work)
        return loop_over(work.rows[:-1], self.blocks(work._replace(rows=work.columns, columns=work.rows[-1:])))

    def blocks(self, work: Work) -> Steps:
        """Cut A into blocks that stay in the second-level cache while B streams past."""
        form = self.form
        rows = total(work.rows)
        (columns,) = work.columns
        long_rows = (
            not (work.packed or form.sums_as_packed)
            and columns.b == form.itemsize
            and columns.size * form.itemsize >= form.tuning.page_bytes // 4
        )
        if rows < FEW_ROWS and work.far and long_rows:
            return cut(work, TERMS, _STREAMS, self.block, RUN)
        if 2 * rows <= 3 * form.tuning.block_rows:
            return cut(work, TERMS, form.kept_bytes // (rows * form.itemsize), self.block, RUN)

        def row_blocks(part: Work, height: int = form.tuning.block_rows) -> Steps:
            return cut(part, ROWS, height, self.blocks, form.tallest)

        small = total(work.terms) * round_up(columns.size, form.panel) * form.itemsize <= form.kept_bytes // 2
        if small:
            return self.operands.with_b_ready(work, row_blocks)
        if work.packed or rows <= 2 * form.tuning.block_rows:
            return row_blocks(work)

        def packed_once(part: Work) -> Steps:
            return self.operands.with_b_ready(
                part, lambda ready: row_blocks(ready._replace(far=True), form.tuning.block_rows // 2)
            )

        def column_blocks(part: Work) -> Steps:
            return cut(
                part, COLUMNS, form.tuning.shared_bytes // (total(part.terms) * form.itemsize), packed_once, form.panel
            )

        return cut(work, TERMS, form.kept_bytes // (form.tuning.block_rows * form.itemsize), column_blocks, RUN)

    def block(self, work: Work) -> Steps:
        return self.operands.with_a_ready(work, self.panels)

    def panels(self, work: Work) -> Steps:
        """Sweep the rows over each slice of B in turn, while the next slice is fetched."""
        form = self.form
        # Well enough from the second-level cache.
        streams = (work.packed or form.sums_as_packed) and work.terms[-1].a == form.itemsize
        depth = (
            form.tuning.slice_depth
            if streams
            else min(form.tuning.slice_bytes // form.panel_stride, form.tuning.slice_depth)
        )
        outer, (columns,) = work.terms[0], work.columns
        if not (work.far and total(work.rows) >= FEW_ROWS and len(work.terms) == 1):
            return form.each_panel(work, lambda panel: cut(panel, TERMS, depth, self.slice, RUN))

        def inner(part: Work) -> Steps:
            return self.slice(part, part.terms[0].size * outer.b)

        def final(part: Work) -> Steps:
            return self.slice(part, form.panel * columns.b - (outer.size - part.terms[0].size) * outer.b)

        return form.each_panel(work, lambda panel: cut(panel, TERMS, depth, inner, RUN, final))

    def slice(self, work: Work, ahead: int = 0) -> Steps:
        """Part of one panel of B against a block of rows. The next part is `ahead` bytes on."""
        form = self.form
        (columns,), term = work.columns, work.terms[-1]
        if not ahead:
            return self.operands.with_b_ready(work, self.tiles)
        lines, along = (term, columns) if work.packed or columns.b == form.itemsize else (columns, term)
        fetch = (lines.size, along.size * form.packed_itemsize + (not work.packed), lines.b)
        return redirect(self.operands.with_b_ready(work, lambda ready: self.tiles(ready, fetch)), EXTRA, B, ahead)

    def tiles(self, work: Work, fetch: Fetch = NO_FETCH) -> Steps:
        if (work, fetch) not in self.planned_tiles:
            self.planned_tiles[work, fetch] = tile_steps(self.form, work, fetch)
        return self.planned_tiles[work, fetch]
