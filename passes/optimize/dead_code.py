"""Dead code elimination, through branches and loops."""

from __future__ import annotations

import itertools

from staticgraph.ir.dataflow import grown_to_fixpoint, live
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.control_ops import COND, SCAN, scan_parts


def eliminate_dead_code(block: Block) -> None:
    """Drop the ops, and the results of a cond or scan, that no output depends on, and what only they read."""
    needed = set(block.outputs)
    for op in reversed(block.ops):
        if not needed.isdisjoint(op.outputs):
            if op.blocks:
                _trim(op, needed)
            needed.update(op.operands)
    block.remove_unused(block.outputs)


def _trim(op: Op, needed: set[Variable]) -> None:
    if op.definition is COND:
        read = _keep_results(op, [output in needed for output in op.outputs])
        _keep_arguments(op, read)
        op.restate(list(itertools.compress(op.operands, [True, *read])))
    elif op.definition is SCAN:
        count, kept = op.attrs["num_carry"], _needed_of_scan(op, needed)
        read = [True, *kept[:count], *_keep_results(op, kept)[1 + count :]]
        _keep_arguments(op, read)
        counts = {"num_carry": sum(kept[:count]), "num_xs": sum(scan_parts(read, op.attrs).xs)}
        op.restate(list(itertools.compress(op.operands, read)), op.attrs | counts)
    else:
        for block in op.blocks:
            eliminate_dead_code(block)


def _needed_of_scan(op: Op, needed: set[Variable]) -> list[bool]:
    """A carry is also needed if a later step reads it on the way to something that is."""
    (body,), count = op.blocks, op.attrs["num_carry"]

    def read_by_a_step(kept: list[bool]) -> list[bool]:
        used = live(body.ops, itertools.compress(body.outputs, kept)).values
        return [argument in used for argument in body.inputs[1 : 1 + count]] + kept[count:]

    return grown_to_fixpoint([output in needed for output in op.outputs], read_by_a_step)


def _keep_results(op: Op, kept: list[bool]) -> list[bool]:
    """Returns whether each argument of the op's blocks is still read."""
    op.outputs = list(itertools.compress(op.outputs, kept))
    used: set[Variable] = set()
    for block in op.blocks:
        block.set_interface(block.inputs, list(itertools.compress(block.outputs, kept)))
        eliminate_dead_code(block)
        used |= live(block.ops, block.outputs).values
    return [not used.isdisjoint(arguments) for arguments in zip(*(block.inputs for block in op.blocks))]


def _keep_arguments(op: Op, kept: list[bool]) -> None:
    for block in op.blocks:
        block.set_interface(list(itertools.compress(block.inputs, kept)), block.outputs)
