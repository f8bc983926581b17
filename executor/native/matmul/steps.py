"""Loop nests as data, and the one function that walks them.

A step calls a kernel `count` times with four pointers, each taken from one of the caller's and moved by an
offset and a stride. The walker is itself a kernel whose table is a list of steps, so steps nest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from staticgraph.executor.native import jit
from staticgraph.executor.native.llvm import I8, I32, I64, PTR, VOID, Function, Val
from staticgraph.executor.native.matmul.product import Routine
from staticgraph.executor.native.target import Target

# Where a pointer comes from. The first four are passed down; an outermost step has no EXTRA to read.
A, B, C, EXTRA, SCRATCH, ARGUMENTS, NULL = range(7)
_POINTERS = 4
_STILL = (0, 0, 0, 0)
_STEP_WORDS = 4 + 3 * _POINTERS


class Step(NamedTuple):
    code: jit.Code | None  # None for the walker
    table: Sequence[int] | Sequence[Step]
    sources: Sequence[int] = (A, B, C, EXTRA)
    offsets: Sequence[int] = _STILL
    repeats: int = 1
    strides: Sequence[int] = _STILL


Steps = list[Step]


def group(steps: Steps) -> Step:
    """The steps as a single call."""
    return steps[0] if len(steps) == 1 and steps[0].repeats == 1 else Step(None, steps)


def repeat(steps: Steps, strides: Sequence[int], start: int, count: int = 1, every: int = 1) -> Steps:
    """The steps at positions start, start + every, ... of an axis along which A, B and C have these byte strides."""
    if count == 0 or (count == 1 and start == 0):
        return steps[: count * len(steps)]
    moves = (*strides, 0, 0, 0, 0)
    result = []
    for code, table, sources, offsets, repeats, own_strides in steps if count == 1 else [group(steps)]:
        if start:
            offsets = [offset + start * moves[source] for source, offset in zip(sources, offsets)]
        if count > 1:
            repeats, own_strides = count, [every * moves[source] for source in sources]
        result.append(Step(code, table, sources, offsets, repeats, own_strides))
    return result


def redirect(steps: Steps, pointer: int, source: int, offset: int = 0) -> Steps:
    """The steps, with `source + offset` wherever they used `pointer`."""
    return [
        Step(
            code,
            table,
            [source if old == pointer else old for old in sources],
            [own + offset if old == pointer else own for old, own in zip(sources, offsets)],
            repeats,
            strides,
        )
        for code, table, sources, offsets, repeats, strides in steps
    ]


def assemble(tasks: Sequence[Steps], pointers: Sequence[int], target: Target, scratch_bytes: int) -> Routine:
    """Lay the tasks out as one table. `pointers` says where their A, B, C and EXTRA come from."""
    walker = jit.load(generate_walker, target)
    outermost = []
    for steps in tasks:
        step = steps[0] if len(steps) == 1 else group(steps)
        outermost.append(step._replace(sources=[pointers[old] if old < SCRATCH else old for old in step.sources]))
    words: list[int] = []
    placed: dict[int, int] = {}
    codes = {walker}

    def place(table: Sequence, holds_steps: bool) -> int:
        if id(table) not in placed:
            start = placed[id(table)] = len(words)
            words.extend([0] * (_STEP_WORDS * len(table)) if holds_steps else table)
            for index, (code, inner, sources, offsets, repeats, strides) in enumerate(table if holds_steps else ()):
                at, callee = start + _STEP_WORDS * index, code or walker
                codes.add(callee)
                head = (callee.address, place(inner, code is None) - at, len(inner), repeats)
                words[at : at + _STEP_WORDS] = (*head, *sources, *offsets, *strides)
        return placed[id(table)]

    place(outermost, True)
    return Routine(walker, np.array(words, np.int64), codes, len(tasks), scratch_bytes)


def new_kernel(target: Target) -> Function:
    return Function(target, I32, [PTR, I64, I64, PTR])


def kernel_arguments(fn: Function, count: int) -> list[Val]:
    """The step's table, then the first `count` pointers that it passed."""
    return [fn.word(fn.parameters[0], index, PTR) for index in range(1 + count)]


def generate_walker(target: Target) -> Function:
    fn = new_kernel(target)
    arguments, begin, end, scratch = fn.parameters
    table = fn.word(arguments, 0, PTR)
    passed = fn.stack(I64, 1 + _POINTERS)
    with fn.loop(begin, end) as index:
        step = table.offset(I64, index * _STEP_WORDS)
        fn.store(step.offset(I64, fn.word(step, 1)), passed)
        slots = [passed.offset(I64, 1 + slot) for slot in range(_POINTERS)]
        for slot, place in enumerate(slots):
            source = fn.word(step, 4 + slot)
            inherited = source < SCRATCH
            own = source.eq(SCRATCH).select(scratch, source.eq(ARGUMENTS).select(arguments, 0))
            base = inherited.select(fn.word(arguments, inherited.select(source + 1, 0), PTR), own)
            fn.store(base.offset(I8, fn.word(step, 4 + _POINTERS + slot)), place)
        with fn.loop(0, fn.word(step, 3), at_least_once=True):
            fn.call(fn.word(step, 0, PTR), I32, passed, fn.const(I64, 0), fn.word(step, 2), scratch)
            for slot, place in enumerate(slots):
                fn.store(fn.load(PTR, place).offset(I8, fn.word(step, 4 + 2 * _POINTERS + slot)), place)
    return fn


def epilogue_step(target: Target, block: int, block_stride: int, rows: int, columns: int, n: int) -> Step:
    """Hand over the block at this offset in scratch. C counts row * n + column, and EXTRA is the routine's args."""
    code = jit.load(generate_epilogue_call, target)
    return Step(code, (block_stride, rows, columns, n), (SCRATCH, C, EXTRA, NULL), (block, 0, 0, 0))


def generate_epilogue_call(target: Target) -> Function:
    fn = new_kernel(target)
    table, block, position, arguments = kernel_arguments(fn, 3)
    block_stride, rows, columns, n = (fn.word(table, index) for index in range(4))
    row, column = position.to(I64) / n, position.to(I64) % n
    bounds = (row, row + rows, column, column + columns)
    fn.call(fn.word(arguments, 3, PTR), VOID, arguments.offset(I64, 4), block, block_stride, *bounds)
    return fn
