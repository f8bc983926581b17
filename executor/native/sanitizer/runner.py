"""The sanitizer, for finding faults in this back end. STATICGRAPH_CHECK_MEMORY=1 turns it on.

A kernel may read only the buffers that its task reads, write only those that it writes, and read a byte of the arena
only if the same value was last written there. The plan and its memory layout are those of a normal run, but each
kernel is called through Python, and the shares of a fork take turns on one thread.
"""

from __future__ import annotations

import copy
import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import InvalidStateError
from staticgraph.executor.locks import Guarded
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.tables import Table
from staticgraph.executor.native.graph.kernel import Call, NativeKernel, OpenTable
from staticgraph.executor.native.graph.nodes import Buffer, Control
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.graph.schedule import Task
from staticgraph.executor.native.runtime import instructions as ins
from staticgraph.executor.native.runtime import machine
from staticgraph.executor.native.runtime.assembler import Assembler
from staticgraph.executor.native.runtime.calls import CallWriter
from staticgraph.executor.native.runtime.runner import NativeRunner
from staticgraph.executor.native.runtime.sites import Address
from staticgraph.executor.native.runtime.subroutines import Library
from staticgraph.executor.native.runtime.template import Template
from staticgraph.executor.native.sanitizer import hooks
from staticgraph.executor.native.sanitizer.hooks import READ, WRITE
from staticgraph.ir.extents import extents_in

_Kernel = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_FAULTS = {
    hooks.READ_OUTSIDE: "read outside its buffers",
    hooks.WRITE_OUTSIDE: "wrote outside its buffers",
    hooks.READ_UNWRITTEN: "read arena memory that was never written, or that another value has taken",
}
_TAKEN_POOL = np.ones(1, "int64")  # a fork that finds the pool in use does every share itself
_table = Guarded()  # its lock is held by the run that is using the process's table
_running: list[SanitizingRunner] = []  # that run, and any that its callbacks have started


class _Range(NamedTuple):
    size: int
    rights: int
    tag: int  # the same for all the buffers that are meant to hold one value


class _Call(NamedTuple):
    """Without a kernel, it only counts its ranges as written."""

    site: int
    kernel: Callable[..., int] | None
    argument_count: int
    ranges: list[_Range]


class _SanitizingAssembler(Assembler):
    """Sends each call to `trampoline`, with the arena, the call's number and its buffers before its own arguments."""

    def __init__(self, region: Region, frame_register: int, trampoline: int, calls: list[_Call]) -> None:
        self.trampoline, self.calls = trampoline, calls
        self.frames: set[Buffer] = set()
        self.wholes: dict[Buffer, Buffer] = {}  # what each moving pointer moves through
        self.tags: dict[Buffer, int] = {}
        self.touched: list[tuple[Buffer, int]] = []
        self.caller = 0  # the site whose subroutine is being written
        super().__init__(region, frame_register)

    def region(self, region: Region) -> None:
        self.frames.add(region.frame)
        super().region(region)

    def site(self, task: Task) -> int:
        site, control = super().site(task), task.node.attrs
        rereads = task.loop is None or any(node.accumulates for node in task.group.members)
        self.touched = [*((b, WRITE | READ * rereads) for b in task.writes), *((b, READ) for b in task.reads)]
        if isinstance(control, Control):
            pointers = [*control.moving, *control.per_share, *control.per_piece]
            self.wholes.update((moving.pointer, moving.whole) for moving in pointers)
            # The machine itself writes a loop's index, and Python a callback's results.
            self.mark_written(control.outputs if task.node.op == "callback" else [control.index], site)
        return site

    def mark_written(self, buffers: Sequence[Buffer | None], site: int) -> None:
        """For writes that no hook sees."""
        touched = self.touched
        for buffer in filter(None, buffers):  # one by one, since a call has only so many arguments
            self.touched = [(buffer, WRITE)]
            self.emit_call(0, site, 1, [])
        self.touched = touched

    def tag(self, buffer: Buffer) -> int:
        while (outer := self.wholes.get(buffer, buffer.parent)) is not None and outer not in self.frames:
            buffer = outer
        return self.tags.setdefault(buffer, len(self.tags) + 1)

    def described(self, site: int, kernel: Callable[..., int] | None, arguments: Sequence[Address]) -> list[Address]:
        ranges, addresses = [], []
        for buffer, rights in self.touched:
            # The row that a loop's step reads may be spread over the whole array.
            while rights == READ and buffer in self.wholes and self.wholes[buffer].size == buffer.size:
                buffer = self.wholes[buffer]
            ranges.append(_Range(buffer.size, rights, self.tag(buffer)))
            addresses.append(buffer.address())
        self.calls.append(_Call(site, kernel, len(arguments), ranges))
        return [(ins.ARENA, 0), (ins.ZERO, len(self.calls) - 1), *addresses, *arguments]

    def library(self, kernel: NativeKernel, site: int) -> Library:
        """One for each site and shape, since its calls describe the site's buffers."""
        now = copy.copy(self)

        def new_writer() -> CallWriter:
            writer = copy.copy(now)
            CallWriter.__init__(writer)
            writer.caller = site
            return writer

        symbols = next(extents_in(kernel)).family.symbols
        return self.libraries.setdefault(len(self.libraries), Library(symbols, new_writer))

    def call(self, call: Call, site: int) -> None:
        touched = self.touched
        tables = [argument for argument in call.arguments if isinstance(argument, np.ndarray)]
        self.touched = [*touched, *((Buffer(t.nbytes, None, ins.ZERO, t.ctypes.data), READ) for t in tables)]
        for table in call.arguments:
            if isinstance(table, Table):
                self.touched.append((Buffer(table.array.nbytes, None, ins.ZERO, table.address), READ))
            elif isinstance(table, OpenTable):
                self.touched.append((Buffer(8 * len(table), None, *self.address(table)), READ))
        if call.is_foreign:
            self.mark_written([buffer for buffer, rights in touched if rights & WRITE], site)
        super().call(call, site)
        self.touched = touched

    def emit_call(self, code: jit.Code | int, site: int, tasks: int, arguments: Sequence[Address]) -> None:
        kernel = _Kernel(code.address) if isinstance(code, jit.Code) else None
        described = self.described(self.caller + site, kernel, arguments)
        super().emit_call(self.trampoline, site, tasks, described)


class SanitizingTemplate(Template):
    def __init__(self, *arguments: Any) -> None:
        self.calls: list[_Call] = []
        self.trampoline = _Kernel(lambda *words: _running[-1].guarded_call(*words))
        super().__init__(*arguments)
        self.checker = jit.load(hooks.generate_checker, self.target)

    def new_assembler(self, region: Region, frame_register: int) -> Assembler:
        address = ctypes.cast(self.trampoline, ctypes.c_void_p).value
        assert address is not None
        return _SanitizingAssembler(region, frame_register, address, self.calls)


class SanitizingRunner(NativeRunner):
    template: SanitizingTemplate

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.fault: BaseException | None = None
        self.words[machine.POOL] = _TAKEN_POOL.ctypes.data

    def run(self, feeds: Sequence[np.ndarray], state: Sequence[np.ndarray]) -> list[np.ndarray]:
        with _table.lock:
            self.shadow, self.fault = np.zeros(self.size, "int32"), None
            _running.append(self)
            try:
                return super().run(feeds, state)
            finally:
                del self.shadow, _running[-1]

    def failure(self, arena: np.ndarray) -> BaseException:
        return self.fault or super().failure(arena)

    def guarded_call(self, words: int, begin: int, end: int, scratch: int) -> int:
        """ctypes would print an exception and carry on."""
        try:
            return self._call(words, begin, end, scratch) if self.fault is None else 1
        except BaseException as error:
            self.fault = error
            return 1

    def _call(self, words: int, begin: int, end: int, scratch: int) -> int:
        arena, number = (ctypes.c_int64 * 2).from_address(words)
        call = self.sizes(self.template.calls[number])
        starts = list((ctypes.c_int64 * len(call.ranges)).from_address(words + 16))
        if call.kernel is None:
            for start, (size, _, tag) in zip(starts, call.ranges):
                if 0 <= start - arena < self.size:
                    self.shadow[start - arena :][:size] = tag
            return 0
        arguments = words + 16 + 8 * len(starts)
        # No call leaves anything in scratch for the next.
        scratch_bytes = self.share_bytes - self.first_share - ins.REPORT_BYTES
        self.shadow[scratch - arena :][:scratch_bytes] = 0
        ranges = [*zip(starts, call.ranges), (scratch, _Range(scratch_bytes, READ | WRITE, -1))]
        ranges.append((arguments, _Range(8 * call.argument_count, READ, 0)))
        entries = [self.template.checker.address, hooks.NO_FAULT, 0, len(ranges)]
        for start, (size, rights, tag) in ranges:
            shadow = self.shadow.ctypes.data + 4 * (start - arena) if 0 <= start - arena < self.size else 0
            entries += (start, start + size, rights, shadow, tag)
        # Of two operands in one place, the later would vouch for reads of the earlier.
        operands = sorted(item for item in ranges if item[1].rights == READ and 0 <= item[0] - arena < self.size)
        for (start, first), (following, second) in itertools.pairwise(operands):
            if following < start + first.size and second.size and first.tag != second.tag:
                raise self._fault(call, ranges, hooks.READ_UNWRITTEN, following)
        table = hooks.table()
        table[: len(entries)] = entries
        status = call.kernel(arguments, begin, end, scratch)
        if table[hooks.FAULT]:
            raise self._fault(call, ranges, int(table[hooks.FAULT]), int(table[hooks.FAULT_ADDRESS]))
        return status

    def _fault(self, call: _Call, ranges: list[tuple[int, _Range]], fault: int, address: int) -> InvalidStateError:
        site = self.sites[call.site]
        start, nearest = min(ranges, key=lambda item: max(item[0] - address, address - item[0] - item[1].size + 1))
        return InvalidStateError(
            f"a fault in staticgraph: {site.kind} kernel {call.site} ({', '.join(site.ops)}) {_FAULTS[fault]}, "
            f"at byte {address - start} of a buffer of {nearest.size}",
            site.origins[0].source if site.origins else None,
        )
