"""A native kernel that calls C functions through their addresses. It is all one table, so it needs no new code."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from staticgraph.errors import Error
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import I8, I32, I64, PTR, VOID, Function
from staticgraph.executor.native.graph.kernel import Argument, Call, NativeKernel, Use
from staticgraph.executor.native.target import Target

_MAX_PARAMETERS = 16
_MAX_ARRAYS = 8
_NOWHERE, _TABLE, _SCRATCH = range(-3, 0)
_CALL_COST = 200  # in vector instructions


class At(NamedTuple):
    """An address in the current entry of one of the kernel's arrays, which count its inputs and then its outputs."""

    array: int
    offset: int = 0  # in bytes

    def moved(self, offset: int) -> At:
        return At(self.array, self.offset + offset)


STATUS = At(_SCRATCH, 8)  # an int32 that a function may set, to make the kernel fail
WORKSPACE = At(_SCRATCH, 64)


class CCall(NamedTuple):
    """A function of pointers and integers, whose result is ignored. Up to 8 bytes are passed by reference."""

    address: int
    arguments: Sequence[At | int | bytes]


Job = Sequence[CCall]  # for one thread to do in order


class Phase(NamedTuple):
    """Jobs of about equal length that may run side by side."""

    jobs: Sequence[Job]
    flops: float  # of them all, for one entry


@dataclass(frozen=True, eq=False)
class Foreign(NativeKernel):
    """Runs the phases in order, on each of `count` entries."""

    phases: Sequence[Phase]
    count: int
    inputs: Sequence[tuple[int, int]]  # where each one's first entry starts and the stride to the next, in bytes
    outputs: Sequence[int]  # the stride of each
    workspace_bytes: int = 0
    error: Callable[[], Error] | None = None
    environment: AbstractContextManager[None] | None = None
    keep: object = None  # whatever keeps the functions in memory

    def calls(self, use: Use) -> list[Call]:
        code = jit.load(generate_caller, use.target)
        arrays = [*(start.moved(offset) for start, (offset, _) in zip(use.inputs, self.inputs)), *use.outputs]
        strides = [*(stride for _, stride in self.inputs), *self.outputs]
        assert len(arrays) == len(strides) <= _MAX_ARRAYS
        pairs: list[Argument] = [word for array, stride in zip(arrays, strides) for word in (array, stride)]
        calls = []
        for jobs, flops in (phase for phase in self.phases if phase.jobs):
            work = self.count * (int(flops) // use.target.lanes(4) + _CALL_COST * len(jobs))
            arguments: list[Argument] = [_table(jobs), len(jobs), len(arrays), *pairs]
            shares, scratch = use.shares(self.count * len(jobs), work), WORKSPACE.offset + self.workspace_bytes
            calls.append(Call(code, arguments, shares, scratch, self.keep, is_foreign=True))
        return calls

    @property
    def flops(self) -> int:
        return self.count * int(sum(phase.flops for phase in self.phases))

    def failure(self, status: int, value: int) -> Error:
        assert self.error is not None, f"a foreign function failed with {value}"
        return self.error()


def _table(jobs: Sequence[Job]) -> np.ndarray:
    """Where each job's calls start, and where the last ends; the calls; and what they are passed by reference.

    A call is its function, and then an array and an offset for every parameter that any function may have.
    """
    call_words = 1 + 2 * _MAX_PARAMETERS
    words = list(itertools.accumulate((len(job) * call_words for job in jobs), initial=len(jobs) + 1))
    constants: dict[bytes, int] = {}
    for address, arguments in itertools.chain(*jobs):
        assert len(arguments) <= _MAX_PARAMETERS
        words.append(address)
        for argument in arguments:
            if isinstance(argument, bytes):
                argument = At(_TABLE, 8 * (words[len(jobs)] + constants.setdefault(argument, len(constants))))
            words += argument if isinstance(argument, At) else (_NOWHERE, argument)
        words += (_NOWHERE, 0) * (_MAX_PARAMETERS - len(arguments))
    tail = np.frombuffer(b"".join(constant.ljust(8, b"\0") for constant in constants), "int64")
    return np.concatenate([np.array(words, "int64"), tail])


def generate_caller(target: Target) -> Function:
    """The arguments are the table, the numbers of jobs and of arrays, and then each array and its stride.

    In every C calling convention the caller cleans up, so a function may be passed more words than it takes.
    """
    fn = Function(target, I32, [PTR, I64, I64, PTR])
    arguments, begin, end, scratch = fn.parameters
    table, jobs = fn.word(arguments, 0, PTR), fn.word(arguments, 1)
    starts = fn.stack(I64, _MAX_ARRAYS - _NOWHERE).offset(I64, -_NOWHERE)
    for array, start in ((_NOWHERE, fn.const(PTR, 0)), (_TABLE, table), (_SCRATCH, scratch)):
        fn.store(start, starts.offset(I64, array))
    status = scratch.offset(I8, STATUS.offset)
    fn.store(fn.const(I32, 0), status)
    with fn.loop(begin, end) as task:
        entry, job = task / jobs, task % jobs
        with fn.loop(0, fn.word(arguments, 2)) as i:
            start = fn.word(arguments, i * 2 + 3) + fn.word(arguments, i * 2 + 4) * entry
            fn.store(start, starts.offset(I64, i))
        with fn.loop(fn.word(table, job), fn.word(table, job + 1), 1 + 2 * _MAX_PARAMETERS) as position:
            call = table.offset(I64, position)
            passed = [
                fn.word(starts, fn.word(call, 2 * i + 1)) + fn.word(call, 2 * i + 2) for i in range(_MAX_PARAMETERS)
            ]
            fn.call(fn.word(call, 0, PTR), VOID, *passed)
            with fn.when(fn.load(I32, status).ne(0)):
                fn.store(fn.load(I32, status).to(I64), scratch)
                fn.ret(1)
    return fn
