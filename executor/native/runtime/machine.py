"""The three fixed native functions: the entry from Python, the interpreter of a plan, and a worker's loop.

A fork posts a job in each worker's mailbox. The forking thread does the first share and then any that no worker
has claimed yet, so a busy, sleeping or missing worker costs time but never changes a result. A thread that has
finished its share steals the pieces that its neighbours have not begun.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

from staticgraph.executor.native.codegen.llvm import I1, I8, I32, I64, PTR, VOID, Function, Type, Val
from staticgraph.executor.native.graph.kernel import MAX_ARGUMENTS
from staticgraph.executor.native.runtime import instructions as ins
from staticgraph.executor.native.target import Target
from staticgraph.executor.system import SYSTEM as OPERATING_SYSTEM
from staticgraph.executor.system import address_of

# The words of a plan's header, which its instructions follow.
INTERPRET, SYSTEM, POOL, FIRST_SHARE, SHARE_BYTES, SHARE_COUNT, ARRAY_COUNT, CALLBACK = range(8)
TIMES, TIMES_WORDS, SITE_COUNT, MAX_EVENTS, HEADER_WORDS = range(8, 13)
# The pool is a line that says whether it is in use, and then one mailbox for each share.
MAILBOX_WORDS = 16
STATE, JOB_CODE, JOB_PLAN, JOB_START, JOB_REGISTERS, JOB_COPIED, JOB_STATUS, IS_ASLEEP, LOCK = range(9)
IDLE, POSTED, CLAIMED, DONE = range(4)
MAX_CALL_WORDS = 2 * MAX_ARGUMENTS + 8  # the sanitizer passes the buffers too

_PYTHON_FUNCTIONS = (
    "PyList_GetItem", "PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", "PyObject_CallOneArg",
    "Py_DecRef", "PyThread_acquire_lock", "PyThread_release_lock",
)  # fmt: skip
_SYSTEM_FUNCTIONS = (*_PYTHON_FUNCTIONS, "yield", "clock")
_DATA_POINTER_OFFSET = object.__basicsize__  # in a NumPy array, it follows the object's header
_SPIN_NANOSECONDS = 500_000  # before an idle worker sleeps; by the clock, since a spin takes from 1 to 50
_SPINS_BETWEEN_YIELDS = 1 << 7
_NEIGHBOURS = 7  # that a thread offers to help; asking each costs a cache miss
_POLL_NANOSECONDS = 50_000_000  # taking the GIL from a busy thread costs 5 ms
_DEFAULT_MXCSR = 0x1F80  # no traps, no flushing, rounding to nearest
_THREAD, _ARRAYS, _LAST_POLL, _CALL_WORDS = range(4)  # what the entry keeps for the calling thread


@functools.cache
def system_table() -> ctypes.Array[ctypes.c_void_p]:
    """The addresses of the C functions that the machine calls."""
    system = OPERATING_SYSTEM
    addresses = [address_of(ctypes.pythonapi, name) for name in _PYTHON_FUNCTIONS]
    addresses += [address_of(system.library, name) for name in (system.yield_function, system.clock().function)]
    table = (ctypes.c_void_p * len(addresses))(*addresses)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # workers may read it while the interpreter shuts down
    return table


def _system(table: Val, name: str, result: Type, *arguments: Val) -> Val:
    return table.fn.call(table.fn.word(table, _SYSTEM_FUNCTIONS.index(name), PTR), result, *arguments)


def _put(words: Val, index: Val | int, value: Val | int) -> None:
    words.fn.store(value if isinstance(value, Val) else words.fn.const(I64, value), words.offset(I64, index))


def _peek(words: Val, index: int) -> Val:
    return words.fn.emit(I64, f"load atomic i64, {words.offset(I64, index)} seq_cst, align 8")


def _exchange(words: Val, index: int, value: int) -> Val:
    return words.fn.emit(I64, f"atomicrmw xchg {words.offset(I64, index)}, i64 {value} seq_cst")


def _count(words: Val, index: int) -> Val:
    return words.fn.emit(I64, f"atomicrmw add {words.offset(I64, index)}, i64 1 monotonic")


def _release(words: Val, index: int, value: int) -> None:
    words.fn.statement(f"store atomic i64 {value}, {words.offset(I64, index)} release, align 8")


def _swap_if(words: Val, index: int, old: int, new: int) -> Val:
    fn = words.fn
    pair = fn.emit(Type("{ i64, i1 }"), f"cmpxchg {words.offset(I64, index)}, i64 {old}, i64 {new} seq_cst seq_cst")
    return fn.emit(I1, f"extractvalue {pair}, 1")


def _relax(table: Val, spins: Val) -> Val:
    """One turn of a wait, and whether it yielded. Yielding lets whatever shares this core get on."""
    fn = table.fn
    if fn.target.is_x86:
        fn.call_named("llvm.x86.sse2.pause", VOID)
    else:
        fn.call_named("llvm.aarch64.isb", VOID, fn.const(I32, 15))  # ARM's own `yield` does nothing on most cores
    yields = (spins & (_SPINS_BETWEEN_YIELDS - 1)).eq(_SPINS_BETWEEN_YIELDS - 1)
    with fn.when(yields):
        _system(table, "yield", I32)
    return yields


def _now(table: Val) -> Val:
    """In nanoseconds."""
    fn, clock = table.fn, OPERATING_SYSTEM.clock()
    words = fn.stack(I64, 2)
    _put(words, 1, 0)
    _system(table, "clock", I32, *(fn.const(I32, argument) for argument in clock.arguments), words)
    ticks, rate = fn.word(words, 0), clock.ticks_per_second
    return ticks / rate * 10**9 + ticks % rate * 10**9 / rate + fn.word(words, 1)


def _float_mode(fn: Function) -> Val:
    """This thread's rounding, and whether it flushes subnormals. Other libraries change those."""
    if not fn.target.is_x86:
        return fn.call_named("llvm.aarch64.get.fpcr", I64)
    word = fn.stack(I32)
    fn.call_named("llvm.x86.sse.stmxcsr", VOID, word)
    return fn.emit(I32, f"load i32, {word}")


def _set_float_mode(fn: Function, mode: Val | None = None) -> None:
    """By default to IEEE's, so that a piece gives the same bits on whichever thread takes it."""
    if not fn.target.is_x86:
        fn.call_named("llvm.aarch64.set.fpcr", VOID, fn.const(I64, 0) if mode is None else mode)
        return
    word = fn.stack(I32)
    fn.statement(f"store {fn.const(I32, _DEFAULT_MXCSR) if mode is None else mode}, {word}")
    fn.call_named("llvm.x86.sse.ldmxcsr", VOID, word)


def generate_entry(target: Target) -> Function:
    """`i32 f(plan, arrays)`, called with the GIL. The list's arrays fill the registers; the last is the arena."""
    fn = Function(target, I32, [PTR, PTR])
    plan, arrays = fn.parameters
    table, count = fn.word(plan, SYSTEM, PTR), fn.word(plan, ARRAY_COUNT)

    def data(index: Val) -> Val:
        return fn.load(PTR, _system(table, "PyList_GetItem", PTR, arrays, index).offset(I8, _DATA_POINTER_OFFSET))

    registers = data(count)
    for register in (ins.ZERO, ins.IS_INTERRUPTED, ins.CALLER):
        _put(registers, register, 0)
    _put(registers, ins.ARENA, registers)
    with fn.loop(0, count) as i:
        _put(registers, i + ins.FIRST_FREE_REGISTER, data(i))
    with fn.loop(0, fn.word(plan, SHARE_COUNT)) as share:
        _put(registers.offset(I8, fn.word(plan, FIRST_SHARE) + fn.word(plan, SHARE_BYTES) * share), ins.FAILED_SITE, 0)
    call = fn.stack(I64, _CALL_WORDS)
    _put(call, _ARRAYS, arrays)
    _put(call, _LAST_POLL, 0)
    _put(call, _THREAD, _system(table, "PyEval_SaveThread", PTR))
    zero, callers_mode = fn.const(I64, 0), _float_mode(fn)
    _set_float_mode(fn)
    status = fn.call(fn.word(plan, INTERPRET, PTR), I32, plan, fn.const(I64, HEADER_WORDS), registers, zero, zero, call)
    _set_float_mode(fn, callers_mode)
    _system(table, "PyEval_RestoreThread", VOID, fn.word(call, _THREAD, PTR))
    fn.ret(status)
    return fn


def generate_worker(target: Target) -> Function:
    """`void f(words)`, where the words are the system table, a mailbox and a share. It never returns."""
    fn = Function(target, VOID, [PTR])
    table, box, share = (fn.word(fn.parameters[0], i, type) for i, type in enumerate((PTR, PTR, I64)))
    spins, deadline = fn.cell(fn.const(I64, 0)), fn.cell(fn.const(I64, 0))
    with fn.forever():
        with fn.when(_peek(box, STATE).eq(POSTED)):
            with fn.when(_swap_if(box, STATE, POSTED, CLAIMED)):
                plan, start, registers = (
                    fn.word(box, JOB_PLAN, PTR),
                    fn.word(box, JOB_START),
                    fn.word(box, JOB_REGISTERS, PTR),
                )
                job = (plan, start, registers, fn.word(box, JOB_COPIED), share, fn.const(PTR, 0))
                _set_float_mode(fn)
                _put(box, JOB_STATUS, fn.call(fn.word(box, JOB_CODE, PTR), I32, *job).to(I64))
                _release(box, STATE, DONE)
            spins.set(0)
        has_yielded = _relax(table, spins.get())
        spins.set(spins.get() + 1)
        with fn.when(spins.get().eq(_SPINS_BETWEEN_YIELDS)):  # most waits are over before this
            deadline.set(_now(table) + _SPIN_NANOSECONDS)
        with fn.when(has_yielded), fn.when(_now(table) > deadline.get()):
            awake = fn.label()
            _exchange(box, IS_ASLEEP, 1)
            with fn.when(_peek(box, STATE).eq(POSTED)):  # if the poster saw the flag, its wake-up must be used up
                fn.jump_if(_exchange(box, IS_ASLEEP, 0).eq(1), awake)
            _system(table, "PyThread_acquire_lock", I32, fn.word(box, LOCK, PTR), fn.const(I32, 1))
            fn.place(awake)
            spins.set(0)
    return fn


def generate_interpreter(target: Target) -> Function:
    """`i32 f(plan, start, registers, copied, share, call)`: 0, or 1 after a failure."""
    return _Interpreter(target).fn


class _Interpreter:
    def __init__(self, target: Target) -> None:
        self.fn = fn = Function(target, I32, [PTR, I64, PTR, I64, I64, PTR])
        self.plan, start, given, copied, self.share, self.caller = fn.parameters
        self.table = fn.word(self.plan, SYSTEM, PTR)
        self.arena = fn.word(given, ins.ARENA)
        self.report = self.report_of(self.share)
        # A share's copy of the registers is at the end of its part of the arena.
        private = self.report.offset(I8, fn.word(self.plan, SHARE_BYTES) - copied * 8)
        self.has_copy = copied.ne(0)
        self.registers = self.has_copy.select(private, given)
        with fn.loop(0, copied) as i:
            _put(private, i, fn.word(given, i))
        self.piece, self.begin, self.end, self.finished_shares = (fn.cell(fn.const(I64, 0)) for _ in range(4))
        self.return_position = fn.cell(start)
        self.position, self.top = fn.cell(start), fn.label()
        fn.place(self.top)
        self.words = self.plan.offset(I64, self.position.get())
        self.code = self.word(0)
        for emit in (self.call, self.fork, self.claim, self.subroutine, self.arithmetic, self.python):
            emit()
        fn.ret(0)

    def report_of(self, share: Val) -> Val:
        return (self.arena + self.fn.word(self.plan, FIRST_SHARE) + self.fn.word(self.plan, SHARE_BYTES) * share).to(
            PTR
        )

    def word(self, index: Val | int) -> Val:
        return self.fn.word(self.words, index)

    def register(self, index: Val | int) -> Val:
        return self.fn.word(self.registers, self.word(index))

    def address(self, index: Val | int) -> Val:
        return self.register(index) + self.word(index + 1)

    @contextmanager
    def case(self, code: int, length: Val | int) -> Iterator[None]:
        with self.fn.when(self.code.eq(code)):
            self.position.set(self.position.get() + length)
            yield
            self.fn.jump(self.top)

    def fail(self, site: Val, status: Val | int, value: Val) -> None:
        _put(self.report, ins.FAILED_PIECE, self.piece.get())
        for index, item in ((ins.FAILED_SITE, site + 1), (ins.FAILED_STATUS, status), (ins.FAILED_VALUE, value)):
            _put(self.report, index, item)
        self.fn.ret(1)

    def call(self) -> None:
        fn = self.fn
        with self.case(ins.CALL, 5):
            site, tasks, count = self.word(2) + fn.word(self.registers, ins.CALLER), self.word(3), self.word(4)
            self.position.set(self.position.get() + count * 2)
            arguments, scratch = fn.stack(I64, MAX_CALL_WORDS), self.report.offset(I8, ins.REPORT_BYTES)
            with fn.loop(0, count) as i:
                _put(arguments, i, self.address(i * 2 + 5))
            begin, end, started = fn.cell(fn.const(I64, 0)), fn.cell(tasks), fn.cell(fn.const(I64, 0))
            with fn.when(tasks.eq(0)):
                begin.set(self.begin.get())
                end.set(self.end.get())
                fn.jump_if(begin.get().eq(end.get()), self.top)  # at small open sizes a piece may be empty
            times = fn.word(self.plan, TIMES)
            with fn.when(times.ne(0)):
                started.set(_now(self.table))
            status = fn.call(self.word(1).to(PTR), I32, arguments, begin.get(), end.get(), scratch)
            with fn.when(status.ne(0)):
                self.fail(site, status.to(I64), fn.word(scratch, 0))
            with fn.when(times.ne(0)):
                self.record(
                    times.to(PTR).offset(I64, fn.word(self.plan, TIMES_WORDS) * self.share), site, started.get()
                )

    def record(self, times: Val, site: Val, started: Val) -> None:
        """A share's times are its count of events, (nanoseconds, calls) for each site, and (site, start, end)s."""
        fn, now = self.fn, _now(self.table)
        totals, events = times.offset(I64, site * 2 + 1), fn.word(times, 0)
        _put(totals, 0, fn.word(totals, 0) + now - started)
        _put(totals, 1, fn.word(totals, 1) + 1)
        with fn.when(events < fn.word(self.plan, MAX_EVENTS)):
            event = times.offset(I64, fn.word(self.plan, SITE_COUNT) * 2 + 1 + events * 3)
            for i, item in enumerate((site, started, now)):
                _put(event, i, item)
            _put(times, 0, events + 1)

    def fork(self) -> None:
        fn = self.fn
        with self.case(ins.FORK, 4):
            start, copied = self.position.get() + ins.JUMP_WORDS, self.word(3)
            shares = fn.word(self.plan, start + 1)
            with fn.when(fn.word(self.plan, start + 2) > shares), fn.loop(0, shares) as share:
                _put(self.report_of(share), ins.TAKEN, 0)
            pool, myself = fn.word(self.plan, POOL, PTR), Val(fn, PTR, f"@{Function.NAME}")
            status = fn.cell(fn.const(I32, 0))

            def run(share: Val) -> None:
                status.set(
                    status.get() | fn.call(myself, I32, self.plan, start, self.registers, copied, share, self.caller)
                )

            took_pool = fn.cell(fn.const(I1, 0))
            with fn.when(self.word(2) > 0):
                took_pool.set(_swap_if(pool, 0, 0, 1))
            has_pool = took_pool.get()
            with fn.when(has_pool), fn.loop(1, shares) as share:
                box = pool.offset(I64, share * MAILBOX_WORDS)
                job = (fn.word(self.plan, INTERPRET), self.plan, start, self.registers, copied)
                for index, item in zip((JOB_CODE, JOB_PLAN, JOB_START, JOB_REGISTERS, JOB_COPIED), job):
                    _put(box, index, item)
                _exchange(box, STATE, POSTED)
                with fn.when(_peek(box, IS_ASLEEP).ne(0)), fn.when(_exchange(box, IS_ASLEEP, 0).ne(0)):
                    _system(self.table, "PyThread_release_lock", VOID, fn.word(box, LOCK, PTR))
            with fn.loop(0, shares) as share:
                taken = fn.label()
                with fn.when(has_pool & share.ne(0)):
                    fn.jump_if(~_swap_if(pool.offset(I64, share * MAILBOX_WORDS), STATE, POSTED, IDLE), taken)
                run(share)
                fn.place(taken)
            with fn.when(has_pool):
                with fn.loop(1, shares) as share:
                    box = pool.offset(I64, share * MAILBOX_WORDS)
                    with fn.when(_peek(box, STATE).ne(IDLE)):
                        spins = fn.cell(fn.const(I64, 0))
                        with fn.forever() as done:
                            fn.jump_if(_peek(box, STATE).eq(DONE), done)
                            with fn.when(_relax(self.table, spins.get())), fn.when(self.word(1).ne(0)):
                                self.handle_signals()
                            spins.set(spins.get() + 1)
                        status.set(status.get() | fn.word(box, JOB_STATUS).to(I32))
                _release(pool, 0, 0)
            with fn.when(status.get().ne(0) | self.is_interrupted()):
                fn.ret(1)

    def claim(self) -> None:
        fn, finished = self.fn, self.finished_shares
        with self.case(ins.CLAIM, 5):
            shares, pieces = self.word(1), self.word(2)
            self.position.set(self.position.get() + shares + pieces)
            with fn.when(pieces.eq(shares)):  # no thread has a piece to spare, so none need ask
                with fn.when(finished.get().ne(0)):
                    fn.ret(0)
                finished.set(1)
                self.piece.set(self.share)
            with fn.when(pieces > shares), fn.forever() as found:
                with fn.when(finished.get().eq(shares) | (finished.get() > _NEIGHBOURS)):
                    fn.ret(0)
                owner = (self.share + finished.get()) % shares
                self.piece.set(self.word(owner + 3) + _count(self.report_of(owner), ins.TAKEN))
                fn.jump_if(self.piece.get() < self.word(owner + 4), found)
                finished.set(finished.get() + 1)
            self.begin.set(self.word(shares + self.piece.get() + 4))
            self.end.set(self.word(shares + self.piece.get() + 5))
            with fn.when(self.has_copy):
                for index, item in enumerate((self.share, self.piece.get(), self.begin.get(), self.end.get())):
                    _put(self.registers, ins.SHARE + index, item)

    def subroutine(self) -> None:
        with self.case(ins.ENTER, 3):
            self.return_position.set(self.position.get())
            self.position.set((self.word(2) - self.plan.to(I64)) >> 3)
            _put(self.registers, ins.CALLER, self.word(1))
        with self.case(ins.LEAVE, 1):
            self.position.set(self.return_position.get())
            _put(self.registers, ins.CALLER, 0)

    def arithmetic(self) -> None:
        fn = self.fn
        with self.case(ins.SET, 6):
            _put(self.registers, self.word(1), self.address(2) + self.register(4) * self.word(5))
        with self.case(ins.JUMP_IF_LESS, ins.JUMP_WORDS), fn.when(self.register(1) < self.address(2)):
            self.position.set(self.position.get() + self.word(4))
        with self.case(ins.STORE, 4):
            fn.store(self.register(1), self.address(2).to(PTR))
        with self.case(ins.LOAD, 5):
            with fn.when(self.word(4).ne(0)):
                _put(self.registers, self.word(1), fn.load(I8, self.address(2).to(PTR)).ne(0).to(I64))
            with fn.when(self.word(4).eq(0)):
                _put(self.registers, self.word(1), fn.load(I64, self.address(2).to(PTR)))
        with self.case(ins.FAIL, 3):
            self.fail(self.word(1), 0, self.register(2))

    @contextmanager
    def with_gil(self) -> Iterator[None]:
        _system(self.table, "PyEval_RestoreThread", VOID, self.fn.word(self.caller, _THREAD, PTR))
        yield
        _system(self.table, "PyEval_SaveThread", PTR)
        _set_float_mode(self.fn)

    def is_interrupted(self) -> Val:
        return _peek(self.arena.to(PTR), ins.IS_INTERRUPTED).ne(0)

    def handle_signals(self) -> None:
        """Only the calling thread can. It tells the others through a register."""
        fn, table = self.fn, self.table
        with fn.when(self.caller.to(I64).ne(0) & ~self.is_interrupted()):
            now, last = _now(table), fn.word(self.caller, _LAST_POLL)
            with fn.when(last.eq(0)):
                _put(self.caller, _LAST_POLL, now)
            with fn.when(last.ne(0) & (now - last > _POLL_NANOSECONDS)):
                with self.with_gil():
                    raised = _system(table, "PyErr_CheckSignals", I32)
                _put(self.caller, _LAST_POLL, _now(table))
                with fn.when(raised.ne(0)):
                    _release(self.arena.to(PTR), ins.IS_INTERRUPTED, 1)

    def python(self) -> None:
        """An exception stays set, and is raised when the entry returns."""
        fn, table = self.fn, self.table
        with self.case(ins.PYTHON, 2):
            _put(self.arena.to(PTR), ins.SITE, self.word(1))
            _put(self.arena.to(PTR), ins.REGISTERS, self.registers)
            with self.with_gil():
                arrays = fn.word(self.caller, _ARRAYS, PTR)
                result = _system(table, "PyObject_CallOneArg", PTR, fn.word(self.plan, CALLBACK, PTR), arrays)
                _system(table, "Py_DecRef", VOID, result)
            with fn.when(result.to(I64).eq(0)):
                fn.ret(1)
        with self.case(ins.POLL, 1):
            self.handle_signals()
            with fn.when(self.is_interrupted()):
                fn.ret(1)
