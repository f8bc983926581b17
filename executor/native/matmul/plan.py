"""From a product to its loop nest: what to pack, and how to block for the caches."""

from __future__ import annotations

from staticgraph.executor.native import jit
from staticgraph.executor.native.matmul.packing import PackTable, packing_step
from staticgraph.executor.native.matmul.product import Product, Routine
from staticgraph.executor.native.matmul.sharing import share
from staticgraph.executor.native.matmul.steps import (
    ARGUMENTS,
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
from staticgraph.executor.native.matmul.tiles import (
    CACHE_LINE,
    TileTable,
    generate_tiles,
    panel_vectors,
    tallest_tile,
    tile_heights,
)
from staticgraph.executor.native.matmul.work import (
    COLUMNS,
    ROWS,
    TERMS,
    Axis,
    Body,
    Work,
    cut,
    dense,
    loop_over,
    merged,
    round_up,
    total,
)
from staticgraph.executor.native.target import Target

_PANEL_BYTES = 32 << 10  # of B, swept by every tile of a block of rows: in the first-level cache
_CHUNK_BYTES = 512 << 10  # of the operand that is kept in the second-level cache
_CHUNK_DEPTH = 512
_BLOCK_ROWS = 96
_FEW_ROWS = 256  # up to which A is the operand that is kept
_EPILOGUE_BYTES = 64 << 10
_PACK_ROWS = 48
_FAR_BYTES = 1 << 20
_PACK_A_STRIDE = 1024
_RUN = 16
_FETCH = 1


def plan_product(product: Product, target: Target, threads: int) -> Routine:
    """The routine that computes `product` on up to `threads` threads."""
    planner = _Planner(product, target)
    tasks = share(planner.work, threads, planner.panel, planner.lanes, planner.task)
    pointers = (A, B, NULL, ARGUMENTS) if product.epilogue else (A, B, C, NULL)
    return assemble(tasks, pointers, target, planner.scratch_bytes)


def plan_packing(product: Product, target: Target, threads: int) -> tuple[Routine, int] | None:
    """The routine that packs B for `product._replace(packed=True)`, and the bytes that it writes.

    None when B varies over the batch or is as good as packed. The format depends only on the dtype, the
    target and the sizes of n and k.
    """
    planner = _Planner(product._replace(packed=False), target)
    work = planner.work
    if total(work.batch) > 1 or planner.is_one_panel(work):
        return None
    (columns,), column_bytes = work.columns, total(work.terms) * planner.itemsize
    # Packing moves about as much as a product with this many rows computes.
    copying = work._replace(rows=(Axis(8, 0, 0, 0),), columns=(columns._replace(c=column_bytes),))
    tasks = share(copying, threads, planner.panel, planner.lanes, planner.pack_b)
    return assemble(tasks, (NULL, A, B, NULL), target, 0), round_up(columns.size, planner.panel) * column_bytes


class _Planner:
    """Each method plans one level of the nest, from `task` down to `tiles`."""

    def __init__(self, product: Product, target: Target) -> None:
        self.target, self.epilogue = target, product.epilogue
        self.itemsize = item = {"float32": 4, "float64": 8}[product.dtype]
        self.lanes = target.lanes(item)
        self.n = product.n[0]
        vectors = panel_vectors(target, -(-self.n // self.lanes))
        self.panel, self.panel_stride = vectors * self.lanes, vectors * target.vector_bytes
        self.tallest = tallest_tile(target, vectors)
        self.scratch_bytes = self.scratch_used = 0

        m, a_row, c_row = product.m
        outer = tuple(
            Axis(size, a * item, 0 if product.packed else b * item, c * item)
            for size, a, b, c in (*product.batch, (m, a_row, 0, c_row))
        )
        if self.epilogue:  # C's pointer counts positions instead
            outer = dense(outer, "c", self.n)
        self.work = Work(
            merged(axis for axis in outer if axis.b),
            merged(axis for axis in outer if not axis.b),
            (Axis(self.n, 0, product.n[1] * item if self.n > 1 else item, 1 if self.epilogue else item),),
            merged(Axis(size, a * item, b * item, 0) for size, a, b in product.k),
            product.accumulate,
            False,
        )
        if product.packed:
            self.work = self.as_packed(self.work)
        depth = total(self.work.terms)
        self.far_b = total(self.work.batch) * depth * self.n * item > _FAR_BYTES
        self.far_c = not self.epilogue and total(outer) * self.n * item > _FAR_BYTES
        self.far_a = total(self.work.rows) * depth * item > _FAR_BYTES

    def task(self, work: Work) -> Steps:
        entry = work._replace(batch=())
        return loop_over(work.batch, self.with_epilogue(entry) if self.epilogue else self.chunks(entry))

    def with_epilogue(self, work: Work) -> Steps:
        """Finish C block by block, in scratch."""
        rows, depth = total(work.rows), total(work.terms)
        if rows <= _FEW_ROWS:
            width = max(_EPILOGUE_BYTES // (rows * self.itemsize), 2 * self.panel)
            return cut(work, COLUMNS, width, lambda part: self.finish_rows(part, rows), self.panel)
        width = min(_CHUNK_BYTES // (depth * self.itemsize), 512)
        if width < min(2 * self.panel, work.columns[0].size):  # B cannot stay in cache for the whole sum
            return cut(work, COLUMNS, 4 * self.panel, lambda part: self.finish_rows(part, _FEW_ROWS), self.panel)

        def blocks(part: Work) -> Steps:
            return self.finish_rows(part, max(_EPILOGUE_BYTES // (part.columns[0].size * self.itemsize), 48))

        return cut(work, COLUMNS, width, lambda part: self.with_b_ready(part, blocks), self.panel)

    def finish_rows(self, work: Work, limit: int) -> Steps:
        consecutive = 1  # a block's rows must have consecutive numbers
        for level in reversed(work.rows):
            if level.c != consecutive * self.n:
                break
            consecutive *= level.size
        return cut(work, ROWS, min(limit, consecutive), self.finish_block, min(self.tallest, consecutive))

    def finish_block(self, work: Work) -> Steps:
        (columns,), rows = work.columns, total(work.rows)
        stride = round_up(columns.size, self.lanes)
        in_scratch = work._replace(
            rows=dense(work.rows, "c", stride * self.itemsize), columns=(columns._replace(c=self.itemsize),)
        )
        block, steps = self.with_scratch(rows * stride * self.itemsize, self.chunks, in_scratch)
        return [
            *redirect(steps, C, SCRATCH, block),
            epilogue_step(self.target, block, stride, rows, columns.size, self.n),
        ]

    def chunks(self, work: Work) -> Steps:
        """Keep a chunk of one operand in the second-level cache while the other streams past."""
        rows = total(work.rows)
        if rows <= _FEW_ROWS:
            return cut(work, TERMS, _CHUNK_BYTES // (rows * self.itemsize), self.block, _RUN)

        def row_blocks(part: Work) -> Steps:
            return cut(part, ROWS, _BLOCK_ROWS, self.block, self.tallest)

        def column_chunks(part: Work) -> Steps:
            width = _CHUNK_BYTES // (total(part.terms) * self.itemsize)
            return cut(part, COLUMNS, width, lambda chunk: self.with_b_ready(chunk, row_blocks), self.panel)

        return cut(work, TERMS, _CHUNK_DEPTH, column_chunks, _RUN)

    def block(self, work: Work) -> Steps:
        row, term = work.rows[-1], work.terms[-1]
        scattered = row.a == self.itemsize and abs(term.a) >= _PACK_A_STRIDE and len(work.rows) == 1
        if not (scattered and work.columns[0].size >= 4 * self.panel):
            return self.panels(work)
        stride = round_up(row.size * self.itemsize, CACHE_LINE) | CACHE_LINE  # odd, to use every cache set
        packed = work._replace(terms=dense(work.terms, "a", stride))
        buffer, steps = self.with_scratch(total(work.terms) * stride, self.panels, packed)
        copy = packing_step(self.target, self.itemsize, A, PackTable(term.size, term.a, stride, row.size, row.a))
        copies = loop_over(dense(work.terms, "c", stride)[:-1], [copy])
        return redirect(copies, C, SCRATCH, buffer) + redirect(steps, A, SCRATCH, buffer)

    def panels(self, work: Work) -> Steps:
        depth = min(_PANEL_BYTES // self.panel_stride, _CHUNK_DEPTH)
        return self.each_panel(work, lambda part: cut(part, TERMS, depth, self.slice, _RUN))

    def each_panel(self, work: Work, body: Body) -> Steps:
        (columns,) = work.columns
        count, rest = divmod(columns.size, self.panel)
        steps = []
        for width, start, repeats in ((self.panel, 0, count), (rest, count * self.panel, 1)):
            if width and repeats:
                steps += repeat(
                    body(work.along(COLUMNS, (columns.sized(width),))), columns[1:], start, repeats, self.panel
                )
        return steps

    def slice(self, work: Work) -> Steps:
        """One panel of B, shallow enough for the first-level cache, against a block of rows."""
        (columns,), term = work.columns, work.terms[-1]
        if work.packed or not self.far_b or not _FETCH or len(work.terms) > 1:
            return self.with_b_ready(work, self.tiles)
        if columns.b == self.itemsize:
            fetch = (term.size, columns.size * self.itemsize + CACHE_LINE - 1, term.b)
        else:
            fetch = (columns.size, term.size * self.itemsize + CACHE_LINE - 1, columns.b)
        steps = self.with_b_ready(work, lambda ready: self.tiles(ready, fetch))
        return redirect(steps, EXTRA, B, term.size * term.b)

    def tiles(self, work: Work, fetch: tuple[int, int, int] = (0, 0, 0)) -> Steps:
        if len(work.terms) > 2:
            return cut(work, TERMS, total(work.terms[1:]), self.tiles)
        *outer, row = work.rows
        if outer and row.size < 4:  # let tiles run along a longer level
            *outer, row = sorted(work.rows, key=lambda level: level.size)
        run, term = (Axis(1, 0, 0, 0), *work.terms)[-2:]
        if fetch[0] and run.size == 1 and term.size % _RUN == 0:
            run, term = Axis(term.size // _RUN, term.a * _RUN, term.b * _RUN, 0), term.sized(_RUN)
        vectors = -(-work.columns[0].size // self.lanes)
        last_lanes = work.columns[0].size - (vectors - 1) * self.lanes
        ragged = last_lanes < self.lanes and not (self.epilogue and work.packed)
        steps, start = [], 0
        for height, count in tile_heights(row.size, tallest_tile(self.target, vectors)):
            table = TileTable(
                *(count, height * row.a, height * row.c, row.c),
                *(run.size, run.a, run.b, term.size, term.a, term.b),
                *(work.accumulate, last_lanes, height if self.far_c else 0),
                *(-(-fetch[0] // (count * run.size)), fetch[1], fetch[2], 0 if start else fetch[0]),
            )
            code = jit.load(generate_tiles, self.target, self.itemsize, height, vectors, ragged)
            steps += repeat([Step(code, (*table, *(index * row.a for index in range(height))))], row[1:], start)
            start += height * count
        return loop_over(tuple(outer), steps)

    # Packing B

    def is_one_panel(self, work: Work) -> bool:
        (columns,) = work.columns
        whole_vectors = self.target.has_avx512 or columns.size % self.lanes == 0
        return columns.b == self.itemsize and whole_vectors and abs(work.terms[-1].b) <= self.panel_stride

    def reads_in_place(self, work: Work) -> bool:
        (columns,) = work.columns
        if columns.b != self.itemsize or not (self.target.has_avx512 or columns.size % self.lanes == 0):
            return False
        return self.is_one_panel(work) or total(work.rows) <= _PACK_ROWS

    def with_b_ready(self, work: Work, body: Body) -> Steps:
        """Run `body` on a B that tiles read well, packing it first if need be."""
        if work.packed or self.reads_in_place(work):
            return body(work)
        size = round_up(work.columns[0].size, self.panel) * total(work.terms) * self.itemsize
        buffer, steps = self.with_scratch(size, body, self.as_packed(work))
        return redirect(self.pack_b(work), C, SCRATCH, buffer) + redirect(steps, B, SCRATCH, buffer)

    def as_packed(self, work: Work) -> Work:
        columns = work.columns[0]._replace(b=total(work.terms) * self.itemsize)
        return work._replace(columns=(columns,), terms=merged(dense(work.terms, "b", self.panel_stride)), packed=True)

    def pack_b(self, work: Work) -> Steps:
        """Copy B into panels at C."""
        *outer, term = merged(dense(tuple(level._replace(a=0) for level in work.terms), "c", self.panel_stride))

        def one_panel(part: Work) -> Steps:
            (columns,) = part.columns
            table = PackTable(term.size, term.b, self.panel_stride, columns.size, columns.b)
            return loop_over(tuple(outer), [packing_step(self.target, self.itemsize, B, table)])

        columns = work.columns[0]._replace(c=total(work.terms) * self.itemsize)
        return self.each_panel(work.along(COLUMNS, (columns,)), one_panel)

    def with_scratch(self, size: int, body: Body, work: Work) -> tuple[int, Steps]:
        """Plan `body` while `size` bytes of scratch are set aside. Returns their offset too."""
        offset = self.scratch_used
        self.scratch_used += round_up(size, CACHE_LINE)
        self.scratch_bytes = max(self.scratch_bytes, self.scratch_used)
        steps = body(work)
        self.scratch_used = offset
        return offset, steps
