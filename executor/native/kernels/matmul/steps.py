"""Loop nests as data, and the one function that walks them.

A step calls a kernel any number of times with four pointers, each taken from one of the caller's and moved by an
offset and a stride. The walker is itself a kernel whose table is a list of steps, so steps nest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from staticgraph.executor.native.codegen import jit, tables
from staticgraph.executor.native.codegen.llvm import I8, I32, I64, PTR, VOID, Function, Val
from staticgraph.executor.native.graph.kernel import OpenTable
from staticgraph.executor.native.kernels.matmul.product import Routine
from staticgraph.executor.native.target import Target

# Where a pointer comes from. A step passes the first four down.
A, B, C, EXTRA, SCRATCH, NULL = range(6)
_POINTERS = 4
_STILL = (0, 0, 0, 0)
_STEP_WORDS = 3 + 3 * _POINTERS


class Step(NamedTuple):
    code: jit.Code | tables.Link | None  # None for the walker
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
        if count != 1:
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


def assemble(
    shares: list[list[Steps]], operands: Sequence[int], target: Target, scratch_bytes: int, is_open: bool = False
) -> Routine:
    """Lay the pieces out as one table. `operands` says which words of args are A, B and C; EXTRA is args itself."""
    tasks = [steps for pieces in shares for steps in pieces]
    entry, walker = jit.load(generate_entry, target), jit.load(generate_walker, target)
    words: list[tables.Word] = [*operands, *[0] * (2 * len(tasks))]
    placed: dict[int, int] = {}

    def link(at: int, code: jit.Code | tables.Link | None, table: Sequence) -> None:
        """Write the kernel's address at `at`, then the distance from there to its table."""
        if id(table) not in placed:
            start = placed[id(table)] = len(words)
            words.extend(table if code else [len(table), *[0] * (_STEP_WORDS * len(table))])
            for index, step in enumerate(() if code else table):
                record = start + 1 + _STEP_WORDS * index
                link(record, step.code, step.table)
                words[record + 2 : record + _STEP_WORDS] = (step.repeats, *step.sources, *step.offsets, *step.strides)
        words[at : at + 2] = (code or walker, placed[id(table)] - at)

    for index, steps in enumerate(tasks):
        call = (steps[0].code, steps[0].table) if steps == [Step(steps[0].code, steps[0].table)] else (None, steps)
        link(len(operands) + 2 * index, *call)
    descriptor = OpenTable(words) if is_open else tables.Table(words)
    return Routine(entry, descriptor, tuple((1,) * len(pieces) for pieces in shares), scratch_bytes)


def new_kernel(target: Target) -> Function:
    """Its parameters are its table, then A, B, C, EXTRA and scratch."""
    return Function(target, VOID, [PTR] * (2 + _POINTERS))


class Table:
    """A kernel's view of its table. Each use reads afresh, which keeps general registers free for inner loops."""

    def __init__(self, fn: Function, fields: Sequence[str]) -> None:
        self._fn, self._fields = fn, fields

    def __getattr__(self, name: str) -> Val:
        return self._fn.word(self._fn.parameters[0], self._fields.index(name))


def opaque(value: Val) -> Val:
    """The same value, hidden from LLVM's strength reduction, which would spend a register on each address."""
    return value.fn.emit(value.type, f'call {value.type} asm "", "=r,0"({value})')


@contextmanager
def walk(fn: Function, count: Val, *movers: tuple[Val, Callable[[], Val | int]]) -> Iterator[list[Val]]:
    """Loop `count` times, at least once, over pointers that each move by what their function gives."""
    left, cells = fn.cell(count), [fn.cell(start) for start, _ in movers]
    with fn.forever() as done:
        pointers = [cell.get() for cell in cells]
        yield pointers
        for cell, pointer, (_, stride) in zip(cells, pointers, movers):
            cell.set(opaque(pointer.offset(I8, stride())))
        left.set(left.get() - 1)
        fn.jump_if(left.get().eq(0), done)


def _call(fn: Function, link: Val, *pointers: Val) -> None:
    fn.call(fn.word(link, 0, PTR), VOID, link.offset(I64, fn.word(link, 1)), *pointers)


def generate_entry(target: Target, checks_tag: bool = False) -> Function:
    """With `checks_tag`, a product does nothing if B's address is odd."""
    fn = Function(target, I32, [PTR, I64, I64, PTR])
    arguments, begin, end, scratch = fn.parameters
    if checks_tag:
        end = (fn.word(arguments, 2) & 1).eq(0).select(end, begin)
    with fn.loop(begin, end) as task:
        table = fn.word(arguments, 0, PTR)
        operands = [fn.word(arguments, fn.word(table, index), PTR) for index in range(3)]
        _call(fn, table.offset(I64, 3 + 2 * task), *operands, arguments, scratch)
    return fn


def generate_walker(target: Target) -> Function:
    fn = new_kernel(target)
    table, *given = fn.parameters
    sources = fn.stack(I64, NULL + 1)
    for index, pointer in enumerate([*given, fn.const(PTR, 0)]):
        fn.store(pointer, sources.offset(I64, index))
    with walk(fn, fn.word(table, 0), (table.offset(I64, 1), lambda: fn.const(I64, 8 * _STEP_WORDS))) as (step,):
        movers = [
            (
                fn.word(sources, fn.word(step, 3 + slot), PTR).offset(I8, fn.word(step, 3 + _POINTERS + slot)),
                functools.partial(fn.word, step, 3 + 2 * _POINTERS + slot),
            )
            for slot in range(_POINTERS)
        ]
        with fn.when(fn.word(step, 2).ne(0)), walk(fn, fn.word(step, 2), *movers) as pointers:
            _call(fn, step, *pointers, fn.word(sources, SCRATCH, PTR))
    return fn


def epilogue_step(target: Target, block: int, block_stride: int, rows: int, columns: int, n: int) -> Step:
    """Hand over the block at this offset in scratch. C counts row * n + column, and EXTRA is the routine's args."""
    code = jit.load(generate_epilogue_call, target)
    return Step(code, (block_stride, rows, columns, n), (SCRATCH, C, EXTRA, NULL), (block, 0, 0, 0))


def generate_epilogue_call(target: Target) -> Function:
    fn = new_kernel(target)
    table, block, position, arguments = fn.parameters[:4]
    block_stride, rows, columns, n = (fn.word(table, index) for index in range(4))
    row, column = position.to(I64) / n, position.to(I64) % n
    bounds = (row, row + rows, column, column + columns)
    fn.call(fn.word(arguments, 3, PTR), VOID, arguments.offset(I64, 4), block, block_stride, *bounds)
    return fn
