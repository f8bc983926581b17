"""What is decided once for a whole product: which way its vectors run, and the sizes of its tiles and panels."""

from __future__ import annotations

from staticgraph.executor.native.kernels.matmul.product import Product
from staticgraph.executor.native.kernels.matmul.shapes import (
    best_panel,
    is_worth_swapping,
    swapped_heights,
    swapped_panel,
    tallest_tile,
    tile_heights,
)
from staticgraph.executor.native.kernels.matmul.steps import Steps, repeat
from staticgraph.executor.native.kernels.matmul.work import COLUMNS, Axis, Body, Work, dense, exchanged, merged, total
from staticgraph.executor.native.target import Target
from staticgraph.passes.tuning import MatmulTuning

FEW_ROWS = 24  # below which reading B takes about as long as the arithmetic


class Form:
    """A tile is up to `tallest` rows by one `panel` of columns, and `work` is the whole product.

    `machine` is the real target, and `target` the one that tiles use, whose vectors may be shorter.
    """

    def __init__(self, product: Product, target: Target, tuning: MatmulTuning, may_swap: bool) -> None:
        self.itemsize = item = {"float32": 4, "float64": 8}[product.dtype]
        self.n, self.epilogue, self.cheap_masks = product.n[0], product.epilogue, target.has_avx512
        self.machine, self.tuning = target, tuning
        self.kept_bytes = min(tuning.kept_bytes, target.l2_bytes // 2)
        self.narrow, self.sums_as_packed = product.narrow, product.sums_as_packed
        self.packed_itemsize = 2 if product.narrow else item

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
            self.work = exchanged(self.work)._replace(far=total(self.work.terms) * width * item > self.kept_bytes)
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

    def heights(self, rows: int, tallest: int) -> list[tuple[int, int]]:
        return (swapped_heights if self.swapped else tile_heights)(rows, tallest)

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

    def as_packed(self, work: Work) -> Work:
        columns = work.columns[0]._replace(b=total(work.terms) * self.packed_itemsize)
        return work._replace(columns=(columns,), terms=merged(dense(work.terms, "b", self.panel_stride)), packed=True)
