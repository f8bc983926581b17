"""Which iteration of which loops the interpreter is in, as the user would count them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from staticgraph.ir.graph import Block, Op
from staticgraph.ir.scopes import Level
from staticgraph.ops.checkpointing import REST, SEGMENTS, part_of
from staticgraph.ops.control_ops import SCAN


class Iterations:
    """A checkpointed loop is a scan of short scans, and then one for the rest. Its iterations count through all."""

    def __init__(self, step: Block) -> None:
        self.open: list[tuple[Op, int]] = []  # outermost first
        self.in_segments: dict[int, int] = {}  # how many iterations of each checkpointed loop come before its rest
        for op in (op for block in step.walk() for op in block.ops if op.definition is SCAN):
            if op.operands[0] is None:
                self.count(op, op.attrs["length"])

    def count(self, scan: Op, steps: int) -> None:
        """Take note of a scan's number of steps."""
        part = part_of(scan)
        if part is not None and part.name == SEGMENTS:
            self.in_segments[part.call] = steps * _segment_length(scan)

    @contextmanager
    def at(self, loop: Op, index: int) -> Iterator[None]:
        self.open.append((loop, index))
        try:
            yield
        finally:
            self.open.pop()

    def describe(self) -> str:
        """As in "in iteration 3 of the loop at train.py:8", innermost first."""
        clauses, before = [], 0
        for loop, index in self.open:
            part = part_of(loop) or Level("")
            index += before + (self.in_segments.get(part.call, 0) if part.name == REST else 0)
            before = index * _segment_length(loop) if part.name == SEGMENTS else 0
            if part.name != SEGMENTS:
                clauses.append(f"in iteration {index} of the loop at {loop.source.brief}")
        return ", ".join(reversed(clauses))


def _segment_length(segments: Op) -> int:
    return next((op.attrs["length"] for op in segments.blocks[0].ops if op.definition is SCAN), 0)
