"""The native half of the sanitizer: a call before each load and store, and the function that it calls.

The function looks the access up in a table of the ranges that the running kernel may touch. A range in the arena
also has a shadow, which says for each byte which value was last written there.
"""

from __future__ import annotations

import functools

import numpy as np

from staticgraph.executor.native.codegen.llvm import I1, I8, I32, I64, PTR, Function, Type, Val
from staticgraph.executor.native.target import Target

SYMBOL = "staticgraph_watch"
# The words of the table, which the ranges follow.
CHECKER, FAULT, FAULT_ADDRESS, RANGE_COUNT, HEADER_WORDS = range(5)
START, END, RIGHTS, SHADOW, TAG, RANGE_WORDS = range(6)
READ, WRITE = 1, 2
NO_FAULT, READ_OUTSIDE, WRITE_OUTSIDE, READ_UNWRITTEN = range(4)
MAX_RANGES = 1024


@functools.cache
def table() -> np.ndarray:
    """The process's one table, which sanitized code knows as SYMBOL."""
    return np.zeros(HEADER_WORDS + RANGE_WORDS * MAX_RANGES, "int64")


def _is_kernels_own(pointer: Val) -> bool:
    """Whether it points into the function's stack, its constants or its list of arguments."""
    ref = pointer.fn.bases.get(pointer.ref, pointer.ref)
    return ref == "%p0" or ref.startswith(("%s", "@"))


def watch_access(type: Type, pointer: Val, mask: Val | None, is_write: bool) -> None:
    """Make the function return, in place of the access that follows, if that is a fault."""
    if _is_kernels_own(pointer):
        return
    fn, size = pointer.fn, type.bits // 8
    fn._globals[f"@{SYMBOL} = external global i64"] = None
    words, is_scattered = Val(fn, PTR, f"@{SYMBOL}"), pointer.type.lanes > 1
    lanes, flags = type.lanes, fn.const(PTR, 0)
    if is_scattered:
        listed = fn.stack(pointer.type)
        fn.statement(f"store {pointer}, {listed}")
        pointer = listed
    if mask is not None and lanes > 1:
        flags = fn.stack(I8.times(lanes))
        fn.statement(f"store {mask.to(I8)}, {flags}")
    elif not is_scattered:
        lanes, size = 1, size * lanes
    numbers = (fn.const(I64, number) for number in (lanes, size, is_scattered, is_write))
    checker = fn.emit(PTR, f"load ptr, {words.offset(I64, CHECKER)}")
    with fn.when(fn.call(checker, I32, words, pointer, flags, *numbers).ne(0)):
        fn.ret(None if fn.result.element == "void" else 1)


def generate_checker(target: Target) -> Function:
    """`i32 f(table, pointer, flags, lanes, size, is_scattered, is_write)`: 1 once there has been a fault."""
    fn = Function(target, I32, [PTR, PTR, PTR, I64, I64, I64, I64])
    words, pointer, flags, lanes, size, is_scattered, is_write = fn.parameters
    with fn.when(fn.word(words, FAULT).ne(NO_FAULT)):
        fn.ret(1)
    with fn.loop(0, lanes) as lane:
        done = fn.label()
        with fn.when(flags.to(I64).ne(0)):
            fn.jump_if(fn.load(I8, flags.offset(I8, lane)).eq(0), done)
        address = fn.cell(pointer.to(I64) + lane * size)
        with fn.when(is_scattered.ne(0)):
            address.set(fn.word(pointer, lane))
        first, fault = address.get(), fn.cell(is_write + READ_OUTSIDE)
        with fn.loop(0, fn.word(words, RANGE_COUNT)) as i:
            entry = words.offset(I64, i * RANGE_WORDS + HEADER_WORDS)
            start, end, shadow = fn.word(entry, START), fn.word(entry, END), fn.word(entry, SHADOW)
            with fn.when((first >= start) & (first <= end - size) & (fn.word(entry, RIGHTS) & is_write + READ).ne(0)):
                fn.jump_if(shadow.eq(0), done)
                tags, tag = shadow.to(PTR).offset(I32, first - start), fn.word(entry, TAG).to(I32)
                with fn.when(is_write.ne(0)):
                    with fn.loop(0, size) as byte:
                        fn.store(tag, tags.offset(I32, byte))
                    fn.jump(done)
                is_written = fn.cell(fn.const(I1, 1))
                with fn.loop(0, size) as byte:
                    is_written.set(is_written.get() & fn.load(I32, tags.offset(I32, byte)).eq(tag))
                fn.jump_if(is_written.get(), done)
                fault.set(READ_UNWRITTEN)
        fn.store(fault.get(), words.offset(I64, FAULT))
        fn.store(first, words.offset(I64, FAULT_ADDRESS))
        fn.ret(1)
        fn.place(done)
    return fn
