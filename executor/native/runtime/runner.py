"""A plan for one shape, which one native call runs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from staticgraph.executor.limits import max_bytes, out_of_memory
from staticgraph.executor.native.graph.memory import padded
from staticgraph.executor.native.runtime import instructions as ins
from staticgraph.executor.native.runtime import machine
from staticgraph.executor.native.runtime.arena import Arenas
from staticgraph.executor.native.runtime.sites import Callback, NativeSite, Sites
from staticgraph.executor.native.runtime.template import Template
from staticgraph.executor.native.runtime.workers import POOL
from staticgraph.executor.profiling import Timing
from staticgraph.ir.extents import Sizes

_Entry = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.py_object)
_MAX_EVENTS = 1 << 16
_BYTES_PER_RUNNER = 8 << 10
_BYTES_PER_BODY = 4 << 10  # for tables of its own


class NativeRunner:
    def __init__(self, template: Template, arenas: Arenas, sizes: Sizes) -> None:
        assembler, self.template, self.arenas, self.sizes = template.assembler, template, arenas, sizes
        self.arena_bytes, total = sizes(template.frame_bytes), sizes(template.total_bytes)
        if total > max_bytes():
            raise out_of_memory(*sizes(template.largest), total)
        self.has_open_sizes = bool(sizes.symbols)
        self.words = words = template.words(sizes)
        self.bodies = {library: library.body(sizes) for library in assembler.libraries.values()}
        for library, body in self.bodies.items():
            for entry, number in library.entries:
                words[entry] = body.address + body.draft.starts[number]

        # The arena holds the registers, then each share's part, and then the frame.
        writers = [assembler, *(body.draft.writer for body in self.bodies.values())]
        self.shares = max([writer.shares for writer in writers])
        scratch_bytes = max([writer.scratch_bytes for writer in writers])
        self.first_share = padded(8 * assembler.register_count)
        self.share_bytes = padded(ins.REPORT_BYTES + scratch_bytes) + self.first_share
        frame_start = words[assembler.frame_word] = self.first_share + self.shares * self.share_bytes
        self.size = frame_start + self.arena_bytes
        words[machine.FIRST_SHARE], words[machine.SHARE_BYTES] = self.first_share, self.share_bytes

        self.journal = template.journal and template.journal.sized(sizes)
        self.journal_start = frame_start + (sizes(template.journal.memory.offset) if template.journal else 0)
        self.outputs, self.environments = sizes(template.outputs), template.environments
        self.packings = template.packings
        self.sites = Sites(assembler.sites, sizes, self.bodies)
        self.callback = Callback(self.sites)
        words[machine.SHARE_COUNT], words[machine.CALLBACK] = self.shares, id(self.callback)
        self.entry, self.address = _Entry(template.entry.address), words.ctypes.data
        self.after_run: Callable[[], None] | None = None
        arenas.register(template, self.size)

    @property
    def kernels(self) -> list[NativeSite]:
        return [self.sites[number] for number in range(len(self.template.assembler.sites))]

    @property
    def own_bytes(self) -> int:
        """About how much memory it holds beside its template's."""
        return (
            _BYTES_PER_RUNNER
            + self.words.nbytes
            + sum([body.words.nbytes + _BYTES_PER_BODY for body in self.bodies.values()])
        )

    def run(self, feeds: Sequence[np.ndarray], state: Sequence[np.ndarray]) -> list[np.ndarray]:
        if POOL.threads < self.shares:
            POOL.grow(self.shares, self.template.target)
        try:
            fetches = [np.empty(shape, dtype) for shape, dtype in self.outputs]
            arena = self.arenas.take(self.size, self.has_open_sizes)
        except MemoryError:
            raise out_of_memory(*self.sizes(self.template.largest)) from None
        if self.journal is not None:
            self.journal.open(arena[self.journal_start :])
        try:
            enter = self.enter_in_environments if self.environments else self.entry
            if enter(self.address, [*feeds, *state, *fetches, arena]):
                raise self.failure(arena)
        except BaseException:
            if self.journal is not None:
                self.journal.undo(arena[self.journal_start :], state)
            raise
        finally:
            self.arenas.idle.append(arena)
        if self.after_run is not None:
            self.after_run()
        return fetches

    def enter_in_environments(self, plan: int, arrays: list[np.ndarray]) -> int:
        with ExitStack() as stack:
            for environment in self.environments:
                stack.enter_context(environment)
            return self.entry(plan, arrays)

    def failure(self, arena: np.ndarray) -> BaseException:
        """The error of the first piece that failed."""
        starts = (self.first_share + share * self.share_bytes for share in range(self.shares))
        reports = (arena[start:][: 8 * (ins.FAILED_VALUE + 1)].view("int64").tolist() for start in starts)
        _, site, status, value = min(report for report in reports if report[ins.FAILED_SITE])
        return self.sites[site - 1].failure(status, value)

    @contextmanager
    def timing(self) -> Iterator[Timing]:
        """Time each kernel in the runs made meanwhile. A kernel's seconds are those of its slowest share."""
        kernels = self.kernels
        count = len(kernels)
        timing, times = (
            Timing([0.0] * count, [0] * count),
            np.zeros((self.shares, 1 + 2 * count + 3 * _MAX_EVENTS), "int64"),
        )

        def collect() -> None:
            nanoseconds, calls = times[:, 1 : 1 + 2 * count : 2], times[:, 2 : 1 + 2 * count : 2]
            timing.seconds[:] = (nanoseconds.max(0) / 1e9).tolist()
            timing.calls[:] = [int(total) // site.pieces for total, site in zip(calls.sum(0), kernels)]
            rows = [
                (share, row[1 + 2 * count :][: 3 * row[0]].reshape(-1, 3).tolist()) for share, row in enumerate(times)
            ]
            timing.events[:] = [(site, share, a / 1e9, b / 1e9) for share, events in rows for site, a, b in events]
            times[:, 0] = 0

        self.words[[machine.TIMES_WORDS, machine.SITE_COUNT, machine.MAX_EVENTS]] = times.shape[1], count, _MAX_EVENTS
        self.words[machine.TIMES], self.after_run, self.times = times.ctypes.data, collect, times
        try:
            yield timing
        finally:
            self.words[machine.TIMES], self.after_run = 0, None
