"""A matrix times its own transpose is symmetric, so the blocks above the diagonal are not computed."""

from __future__ import annotations

from staticgraph.ir.extents import holds_extents, typical
from staticgraph.ir.value import Value
from staticgraph.ops.products import MATMUL
from staticgraph.ops.views import concat, slice_axis
from staticgraph.passes.rewriter.rules import made_by

_MIN_ROWS = 128
_MIN_TERMS = 256  # with fewer, putting the blocks together costs what was saved
_MIN_WORK = 1 << 24  # multiply-adds


def is_large_gram_product(a: Value, b: Value) -> bool:
    if a.ndim != 2 or holds_extents(a.shape[0]):  # halves of an open size would multiply the plans
        return False
    if a.shape[0] < _MIN_ROWS or typical(a.shape[1]) < _MIN_TERMS or typical(a.size) * a.shape[0] < _MIN_WORK:
        return False
    return any((op := made_by(x, "transpose")) is not None and op.operands[0] is y for x, y in ((a, b), (b, a)))


def gram_product(a: Value) -> Value:
    """`a @ a.T`, by halves. The two on the diagonal come back here if they are still large."""
    half = a.shape[0] // 32 * 16
    top, bottom = slice_axis(a, 0, 0, half), slice_axis(a, 0, half, a.shape[0] - half)
    below = MATMUL(bottom, top.mT)
    return concat([concat([MATMUL(top, top.mT), below.mT], 1), concat([below, MATMUL(bottom, bottom.mT)], 1)], 0)
