"""Padding a value once for all its shifted copies, which is what the gradient of a stencil adds up."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.views import SLICE, UNSLICE
from staticgraph.passes.rewriter.in_place import rewrite_in_place


def share_padding(block: Block) -> None:
    """Each becomes a view of one array, with the widest margin that any of them has on each side."""
    groups: dict[Variable, list[Op]] = defaultdict(list)
    for op in block.ops:
        for inner in op.blocks:
            share_padding(inner)
        if _adds_margins(op):
            groups[op.operands[0]].append(op)
    alike = {op: group for group in groups.values() if len(group) > 1 for op in group}
    padded: dict[Variable, tuple[Any, tuple[int, ...]]] = {}

    def rule(op: Op, inputs: list[Variable]) -> Any:
        if op not in alike:
            return None
        (x,), steps = inputs, op.attrs["steps"]
        if x not in padded:
            before = tuple(map(max, zip(*(other.attrs["starts"] for other in alike[op]))))
            reach = map(max, zip(*(_minus(other.attrs["shape"], other.attrs["starts"]) for other in alike[op])))
            shape = tuple(a + b for a, b in zip(before, reach))
            padded[x] = UNSLICE(x, starts=before, steps=steps, shape=shape), before
        whole, before = padded[x]
        return SLICE(whole, starts=_minus(before, op.attrs["starts"]), steps=steps, sizes=op.attrs["shape"])

    if alike:
        rewrite_in_place(block, rule)


def _adds_margins(op: Op) -> bool:
    """Whether it pads a value with zeros that make up less than a third of the result."""
    is_padding = op.definition is UNSLICE and set(op.attrs["steps"]) == {1}
    return is_padding and 3 * typical(op.operands[0].size) > 2 * typical(op.outputs[0].size)


def _minus(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(x - y for x, y in zip(a, b))
