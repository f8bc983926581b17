"""Products of many tiny matrices, which would each leave most of a microkernel's tile empty."""

from __future__ import annotations

import math

from staticgraph.executor.native.kernels.linalg import lanes
from staticgraph.executor.native.kernels.linalg.batches import Batch, batch_of, rule
from staticgraph.executor.native.kernels.linalg.lanes import Builder, Stored, across_the_batch
from staticgraph.ir.extents import holds_extents, typical
from staticgraph.ir.graph import Op

_MIN_ENTRIES = 8
_MAX_ELEMENTS = 108  # of both operands and the result together


def is_tiny(op: Op) -> bool:
    (a, b), (result,) = op.operands, op.outputs
    elements = sum(math.prod(x.shape[-2:]) for x in (a, b, result))
    return (
        not holds_extents(elements) and elements <= _MAX_ELEMENTS and typical(math.prod(b.shape[:-2])) >= _MIN_ENTRIES
    )


@across_the_batch
def _multiply_small(b: Builder, left: Stored, right: Stored, result: Stored) -> None:
    rows = [[right[k, j] for j in range(right.columns)] for k in range(right.rows)]
    for i in range(left.rows):
        totals = [b.const(0)] * right.columns
        for k, row in enumerate(rows):
            factor = left[i, k]
            totals = [b.fn.fma(factor, x, total) for x, total in zip(row, totals)]
        for j, total in enumerate(totals):
            result[i, j] = total


def _multiply(a: Batch, b: Batch) -> Batch:
    left, right = (x.spread(batch_of(a, b)) for x in (a, b))
    outputs, flops = [left.like(a.rows, b.columns)], 2 * a.rows * a.columns * b.columns
    return lanes.run("matmul", _multiply_small, [left, right], outputs, flops=flops)[0]


TINY_MATMUL = rule(_multiply)
