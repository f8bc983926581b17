"""What every back end tells the profiler, and how the interpreter does so."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from staticgraph.executor.interpreter import Interpreter
from staticgraph.ir.graph import Op, Origin
from staticgraph.ops.registry import flops


@dataclass(eq=False)
class Site:
    """A kernel or a piece of control flow in a compiled step."""

    kind: str
    origins: tuple[Origin, ...]  # the user's ops that it came from, the main one first
    ops: tuple[str, ...]  # the primitives in it
    reads: tuple[int, ...]  # numbers that stand for values or their buffers
    writes: tuple[int, ...]
    output: str
    depth: int  # in control flow
    flops: int = 0
    pieces: int = 1  # that it is cut into for threads
    work: int = 0  # a guess at its time on one thread, in flops; for control flow, of all that is in it
    longest_share: float = 1.0  # the part of that which its busiest thread does


@dataclass
class Timing:
    """Seconds and calls per kernel, and (kernel, thread, start, end) for the latest run."""

    seconds: list[float]
    calls: list[int]
    events: list[tuple[int, int, float, float]] = field(default_factory=list)


def _site(op: Op) -> Site:
    reads, writes = (tuple(value.serial for value in values) for values in (op.inputs, op.outputs))
    first = op.outputs[0]
    return Site(op.type, (op.origin,), (op.type,), reads, writes, str(first.spec), first.block.depth, flops(op))


class TimedInterpreter(Interpreter):
    """Each primitive is a kernel."""

    arena_bytes = 0
    record: Timing | None = None

    @functools.cached_property
    def numbers(self) -> dict[Op, int]:
        ops = [op for block in self.step.block.walk() for op in block.ops if op.type != "constant"]
        return {op: i for i, op in enumerate(sorted(ops, key=lambda op: op.serial))}

    @functools.cached_property
    def kernels(self) -> list[Site]:
        return [_site(op) for op in self.numbers]

    @contextmanager
    def timing(self) -> Iterator[Timing]:
        self.record = Timing([0.0] * len(self.kernels), [0] * len(self.kernels))
        try:
            yield self.record
        finally:
            self.record = None

    def run(self, feeds: Sequence[np.ndarray], state: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self.record is not None:
            self.record.events.clear()
        return super().run(feeds, state)

    def evaluate(self, op: Op, operands: list[Any]) -> Sequence[np.ndarray]:
        if self.record is None or op.blocks or op not in self.numbers:
            return super().evaluate(op, operands)
        start = time.perf_counter()
        results = super().evaluate(op, operands)
        end, index = time.perf_counter(), self.numbers[op]
        self.record.seconds[index] += end - start
        self.record.calls[index] += 1
        self.record.events.append((index, 0, start, end))
        return results
