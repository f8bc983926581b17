"""Computing a weight's gradient in the order in which the weight is stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from staticgraph.ir.context import entering
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.products import MATMUL
from staticgraph.passes.algebra import made_by


def absorb_transposes(block: Block, roots: Iterable[Variable]) -> None:
    """Turn `(a.T @ b).T`, which `x @ w.T` gives for `w`, into `b.T @ a`, in place."""
    uses = Counter([*(operand for op in block.ops for operand in op.operands), *roots])
    ops = list(block.ops)
    list.clear(block.ops)
    for op in ops:
        product = made_by(op.operands[0], "matmul") if op.type == "transpose" and op.outputs[0].ndim == 2 else None
        flipped = product and uses[op.operands[0]] == 1 and made_by(product.operands[0], "transpose")
        if product and flipped:
            with entering(block.program, block=block, origin=product.origin, reads_latest=False):
                take_over(MATMUL(product.operands[1].mT, flipped.operands[0]), op, 0)
        else:
            list.append(block.ops, op)


def take_over(new: Variable, old: Op, index: int) -> None:
    """Swap `new` with an output of `old`, so that the readers of that output read the new value with no change."""
    op, taken = new.op, old.outputs[index]
    op.outputs[0], old.outputs[index] = taken, new
    taken.op, new.op = op, old
