"""Kernels that one thread runs back to back on one block of data, which meanwhile stays in its cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.jit import Code
from staticgraph.executor.native.codegen.llvm import I8, I32, I64, PTR, Function, Val
from staticgraph.executor.native.codegen.tables import Table
from staticgraph.executor.native.graph.kernel import Argument, Call
from staticgraph.executor.native.kernels.matmul.microkernel import CACHE_LINE
from staticgraph.executor.native.kernels.matmul.work import round_up
from staticgraph.executor.native.target import Target
from staticgraph.passes.tiling.shares import Shares

_MAX_ARGUMENTS = 24  # of one stage
_ZERO, _SCRATCH = 0, 1  # in the table, what a word is added to; the call's own arguments follow


class InScratch(NamedTuple):
    offset: int


class Moved(NamedTuple):
    """A number or an address that grows with the task and with the step of the task's loop."""

    start: Argument | InScratch
    per_task: int = 0
    per_step: int = 0


Word: TypeAlias = "Argument | InScratch | Moved"


class Stage(NamedTuple):
    """A kernel that is called for its task 0."""

    code: Code
    arguments: Sequence[Word]
    scratch_bytes: int = 0


class Scratch:
    """Hands out parts of a thread's scratch."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> InScratch:
        self.size += round_up(size, CACHE_LINE)
        return InScratch(self.size - round_up(size, CACHE_LINE))


def staged_call(
    target: Target, shares: Shares, scratch: Scratch, first: Sequence[Stage], loop: Sequence[Stage] = (), steps: int = 0
) -> Call:
    """Each task runs the `first` stages, and then those of the `loop` for each of `steps` steps."""
    outer: list[Argument] = []

    def encoded(word: Word) -> tuple[int, int, int, int]:
        start, *growth = word if isinstance(word, Moved) else (word, 0, 0)
        if isinstance(start, InScratch | int):
            base = (_ZERO, start) if isinstance(start, int) else (_SCRATCH, start.offset)
        else:
            outer.append(start)
            base = (_SCRATCH + len(outer), 0)
        return (*base, *growth)  # type: ignore[return-value]

    table: list[int | Code] = [scratch.size]
    for stages, repeats in ((first, 1), (loop, steps)):
        body: list[int | Code] = []
        for stage in stages:
            assert len(stage.arguments) <= _MAX_ARGUMENTS
            body += [stage.code, len(stage.arguments), *(n for w in stage.arguments for n in encoded(w))]
        table += [repeats, len(body), *body]
    own_scratch = max(stage.scratch_bytes for stage in (*first, *loop))
    code = jit.load(generate_driver, target)
    return Call(code, [Table(table), *outer], shares, scratch.size + own_scratch)


def generate_driver(target: Target) -> Function:
    fn = Function(target, I32, [PTR, I64, I64, PTR])
    outer, begin, end, scratch = fn.parameters
    table, arguments = fn.word(outer, 0, PTR), fn.stack(I64, _MAX_ARGUMENTS)
    own_scratch = scratch.offset(I8, fn.word(table, 0))

    def decoded(entry: Val, task: Val, step: Val) -> Val:
        source, offset, per_task, per_step = (fn.word(entry, i) for i in range(4))
        given = fn.word(outer, fn.intrinsic("smax", source - _SCRATCH, 0))
        base = source.eq(_ZERO).select(fn.const(I64, 0), source.eq(_SCRATCH).select(scratch.to(I64), given))
        return base + offset + task * per_task + step * per_step

    with fn.loop(begin, end) as task:
        section = fn.cell(table.offset(I64, 1))
        with fn.loop(0, 2):
            repeats, length, body = fn.word(section.get(), 0), fn.word(section.get(), 1), section.get().offset(I64, 2)
            with fn.loop(0, repeats) as step:
                position = fn.cell(fn.const(I64, 0))
                with fn.forever() as done:
                    fn.jump_if(position.get() >= length, done)
                    stage = body.offset(I64, position.get())
                    count = fn.word(stage, 1)
                    with fn.loop(0, count) as i:
                        fn.store(decoded(stage.offset(I64, 2 + 4 * i), task, step), arguments.offset(I64, i))
                    fn.call(fn.word(stage, 0, PTR), I32, arguments, fn.const(I64, 0), fn.const(I64, 1), own_scratch)
                    position.set(position.get() + 2 + 4 * count)
            section.set(body.offset(I64, length))
    return fn
