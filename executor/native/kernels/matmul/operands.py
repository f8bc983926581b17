"""When a block of A or B is first copied into scratch, and in what order."""

from __future__ import annotations

from staticgraph.executor.native.kernels.matmul.form import FEW_ROWS, Form
from staticgraph.executor.native.kernels.matmul.microkernel import CACHE_LINE
from staticgraph.executor.native.kernels.matmul.packing import PackATable, PackTable, packing_a_step, packing_step
from staticgraph.executor.native.kernels.matmul.steps import SCRATCH, A, B, C, Steps, redirect, repeat
from staticgraph.executor.native.kernels.matmul.work import (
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
from staticgraph.ir.extents import Extent, divides, typical

_IN_PLACE_ROWS = 96  # up to which packing a B with contiguous rows costs more than it saves
_ROWS_PACKED_TOGETHER = 16  # of B, each read from start to end, so that the hardware prefetches it
_TILED_A_VECTORS = 3  # in a panel, up to which A is read so often that a copy tile by tile pays


class Operands:
    """Plans the copies of one product, and keeps count of the scratch that they take."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.scratch_bytes = self.scratch_used = 0

    def with_a_ready(self, work: Work, body: Body) -> Steps:
        """Run `body`, on a copy of A if that is used often, and lies in short runs or crowds a few cache sets."""
        form = self.form
        panels = -(-work.columns[0].size // form.panel)
        if len(work.terms) > 1 or panels < (2 if self.aliases(work.terms[0].a) else 4):
            return body(work)
        (*outer, row), (term,) = work.rows, work.terms
        if not outer and row.a == form.itemsize and _length(term.a) >= form.tuning.page_bytes // 4:
            if form.panel <= _TILED_A_VECTORS * form.lanes and row.open_size is None:
                return self.with_a_in_tiles(work, body)
            return self.with_a_copied(work, TERMS, row, body)
        if term.a != form.itemsize or not row.a:
            return body(work)
        if outer:
            is_worth_copying = row.size < FEW_ROWS <= total(work.rows) and len(merged(dense(work.rows, "a", 1))) == 1
        else:
            is_worth_copying = divides(form.tuning.page_bytes, row.a) and row.size >= 48
        return self.with_a_copied(work, ROWS, term, body) if is_worth_copying else body(work)

    def with_a_copied(self, work: Work, field: int, along: Axis, body: Body) -> Steps:
        """Copy A's lines, which run `along` one axis and are counted by the levels of the other `field`."""
        form = self.form
        levels = work.rows if field == ROWS else work.terms
        stride = round_up(along.size * form.itemsize, CACHE_LINE) | CACHE_LINE  # odd, to use every set
        copied = work.along(field, merged(dense(levels, "a", stride)))
        buffer, steps = self.with_scratch(total(levels) * stride, body, copied)
        *outer, lines = dense(levels, "c", stride)
        table = PackTable(lines.real_size, lines.a, stride, along.real_size, along.a)
        copy = loop_over(tuple(outer), [packing_step(form.target, form.itemsize, A, table)])
        return redirect(copy, C, SCRATCH, buffer) + redirect(steps, A, SCRATCH, buffer)

    def with_a_in_tiles(self, work: Work, body: Body) -> Steps:
        """Copy a transposed A so that each tile reads one stretch of memory."""
        form = self.form
        (row,), (term,) = work.rows, work.terms
        heights, a_term = form.heights(row.size, form.tallest), form.tallest * form.itemsize
        a_tile = round_up(term.size * a_term, CACHE_LINE) | CACHE_LINE
        copied = work._replace(terms=(term._replace(a=a_term),), a_tile=a_tile)
        buffer, steps = self.with_scratch(sum(count for _, count in heights) * a_tile, body, copied)
        copies, start, place = [], 0, buffer
        for height, count in heights:
            copy = packing_a_step(
                form.machine, form.itemsize, height, PackATable(term.real_size, term.a, a_term, count, a_tile)
            )
            copies += redirect(repeat([copy], (row.a, 0, 0), start), C, SCRATCH, place)
            start, place = start + height * count, place + count * a_tile
        return copies + redirect(steps, A, SCRATCH, buffer)

    def is_one_panel(self, work: Work) -> bool:
        form = self.form
        (columns,) = work.columns
        stride = _length(work.terms[-1].b)
        aligned = columns.size % form.lanes == 0 and stride % form.target.vector_bytes == 0
        whole_vectors = aligned or (form.cheap_masks and columns.size <= form.lanes)
        return columns.b == form.itemsize and whole_vectors and stride <= form.panel_stride

    def reads_in_place(self, work: Work) -> bool:
        form = self.form
        (columns,) = work.columns
        if columns.b != form.itemsize or not (form.cheap_masks or columns.size % form.lanes == 0):
            return False
        stride = _length(work.terms[-1].b)
        awkward = stride % form.target.vector_bytes or stride > form.tuning.page_bytes
        most_rows = FEW_ROWS - 1 if self.aliases(stride) else _IN_PLACE_ROWS // (3 if awkward else 1)
        return self.is_one_panel(work) or total(work.rows) <= most_rows

    def aliases(self, stride: int) -> bool:
        """Whether lines that far apart all fall in one or two sets of the first-level cache."""
        return _length(stride) > 0 and _length(stride) % (self.form.tuning.page_bytes // 2) == 0

    def with_b_ready(self, work: Work, body: Body) -> Steps:
        """Run `body` on a B that tiles read well, packing it first if need be."""
        form = self.form
        if work.packed or self.reads_in_place(work):
            return body(work)
        size = round_up(work.columns[0].size, form.panel) * total(work.terms) * form.itemsize
        buffer, steps = self.with_scratch(size, body, form.as_packed(work)._replace(far=False))
        return redirect(self.pack_b(work), C, SCRATCH, buffer) + redirect(steps, B, SCRATCH, buffer)

    def pack_b(self, work: Work) -> Steps:
        """Copy B into panels at C."""
        form = self.form
        *outer, term = merged(dense(tuple(level._replace(a=0) for level in work.terms), "c", form.panel_stride))

        def one_panel(part: Work) -> Steps:
            (columns,), (term,) = part.columns, part.terms
            table = PackTable(term.real_size, term.b, form.panel_stride, columns.size, columns.b)
            return [packing_step(form.target, form.itemsize, B, table, form.narrow)]

        columns = work.columns[0]._replace(c=total(work.terms) * form.packed_itemsize)
        has_long_rows = columns.b == form.itemsize and columns.size > 2 * form.panel
        depth = _ROWS_PACKED_TOGETHER if has_long_rows else term.size
        whole = work._replace(columns=(columns,), terms=(term,), accumulate=True)  # so no part is planned as a first
        return loop_over(tuple(outer), cut(whole, TERMS, depth, lambda part: form.each_panel(part, one_panel)))

    def with_scratch(self, size: int, body: Body, work: Work) -> tuple[int, Steps]:
        """Plan `body` while `size` bytes of scratch are set aside. Returns their offset too."""
        offset = self.scratch_used
        self.scratch_used += round_up(size, CACHE_LINE)
        self.scratch_bytes = max(self.scratch_bytes, self.scratch_used)
        steps = body(work)
        self.scratch_used = offset
        return offset, steps


def _length(stride: int) -> int:
    return typical(stride) if isinstance(stride, Extent) else abs(stride)
