"""Liveness and use counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from staticgraph.ir.graph import Block, Op, Variable


class Live(NamedTuple):
    ops: list[Op]
    values: set[Variable]


def live(ops: Sequence[Op], roots: Iterable[Variable], reads: Callable[[Op], Iterable[Variable]] | None = None) -> Live:
    """The ops that the roots depend on, in order, and the roots with all that those ops read.

    `reads` gives the operands of an op that count; by default, all.
    """
    values, found = set(roots), []
    for op in reversed(ops):
        if not values.isdisjoint(op.outputs):
            values.update(op.operands if reads is None else reads(op))
            found.append(op)
    return Live(found[::-1], values)


def dependents(ops: Iterable[Op], sources: Iterable[Variable]) -> set[Variable]:
    """The sources, and every value that is computed from one."""
    values = set(sources)
    for op in ops:
        if not values.isdisjoint(op.operands):
            values.update(op.outputs)
    return values


def position_of(value: Variable, values: Iterable[Variable]) -> int:
    """`list.index` would compare elementwise."""
    return next(i for i, other in enumerate(values) if other is value)


def grown_to_fixpoint(flags: Sequence[bool], step: Callable[[list[bool]], Sequence[bool]]) -> list[bool]:
    """Which of a loop's carry has a property at any step, given which has it at first and what one `step` passes on."""
    found = list(flags)
    while (grown := [old or new for old, new in zip(found, step(found))]) != found:
        found = grown
    return found


def use_counts(block: Block) -> Counter[Variable]:
    """How often each value is an operand of the block's ops, or one of its outputs."""
    return Counter([*(operand for op in block.ops for operand in op.operands), *block.outputs])
