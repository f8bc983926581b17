"""Ordering reads of an array before the write that replaces it, so that a back end can make that write in place."""

from __future__ import annotations

from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.gathering import GATHER, SCATTER
from staticgraph.ops.registry import Kind
from staticgraph.passes.optimize.algebra import is_zeros
from staticgraph.passes.optimize.in_place import rearranges

_MAX_HOISTED_OPS = 64


def read_before_writing(block: Block) -> None:
    """Move the gathers from an array ahead of a scatter into it, so that the old array need not outlive the scatter."""
    ordered: dict[Op, None] = {}
    for op in block.ops:
        for inner in op.blocks:
            read_before_writing(inner)
        if op.definition is SCATTER and op not in ordered:
            for gather in _gathers_from(op.operands[0], block):
                ordered.update(dict.fromkeys(_still_to_run(gather, ordered)))
        ordered[op] = None
    block.set_ops(ordered)


def _gathers_from(table: Variable, block: Block) -> list[Op]:
    while table.op is not None and rearranges(table.op):
        table = table.op.operands[0]
    gathers, views = [], [] if is_zeros(table) else [table]
    while views:
        for op in block.users().get(view := views.pop(), ()):
            if op.definition.kind is Kind.VIEW:
                views += op.outputs
            elif op.definition is GATHER and op.operands[0] is view:
                gathers.append(op)
    return gathers


def _still_to_run(op: Op, done: dict[Op, None]) -> list[Op]:
    """The op after those that it waits for, or nothing if they are many, or do more than compute and look up."""
    found: dict[Op, None] = {}
    pending = [op]
    while pending:
        last = pending[-1]
        is_plain = last.definition.kind in (Kind.POINTWISE, Kind.VIEW, Kind.SOURCE) or last.definition is GATHER
        if last not in done and (not is_plain or len(found) + len(pending) > _MAX_HOISTED_OPS):
            return []
        waits_for = [x.op for x in last.inputs if x.op is not None and x.op not in done and x.op not in found]
        if waits_for and last not in done:
            pending += waits_for
        else:
            found[pending.pop()] = None
    return list(found)
