"""A step compiled to the words of a plan."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager

from staticgraph.executor.formulas import OpenWords
from staticgraph.executor.limits import max_bytes, out_of_memory
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.tables import linked
from staticgraph.executor.native.graph.journal import Journal
from staticgraph.executor.native.graph.kernel import NativeKernel
from staticgraph.executor.native.graph.nodes import Buffer
from staticgraph.executor.native.graph.region import Compilation, Region
from staticgraph.executor.native.graph.schedule import finish
from staticgraph.executor.native.graph.translate import translate
from staticgraph.executor.native.kernels.matmul.frozen import FrozenMatmul, use_frozen_weights
from staticgraph.executor.native.kernels.table import RULES
from staticgraph.executor.native.runtime import instructions as ins
from staticgraph.executor.native.runtime import machine
from staticgraph.executor.native.runtime.assembler import Assembler
from staticgraph.executor.native.runtime.workers import POOL
from staticgraph.executor.native.target import Target
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Origin
from staticgraph.ir.value import size_in_bytes
from staticgraph.passes import pipeline
from staticgraph.passes.lower.step import Step
from staticgraph.passes.tuning import Tuning

_MAX_ELEMENTS = 1 << 56  # of a value that is never stored, so that index arithmetic cannot overflow


@contextmanager
def _timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Machine code is loaded wherever it is first needed, but its time counts as a stage of its own."""
    started, loading = time.perf_counter(), jit.clock.seconds
    yield
    loading = jit.clock.seconds - loading
    seconds[stage] = time.perf_counter() - started - loading
    seconds["machine code"] = seconds.pop("machine code", 0) + loading


def _check_sizes(step: Step) -> None:
    limit = max_bytes()
    for variable in step.results:
        if size_in_bytes(variable) > limit:
            raise out_of_memory(size_in_bytes(variable), variable.op and variable.op.origin)
    for op in (op for block in step.block.walk() for op in block.ops):
        for output in op.outputs:
            if output.size > _MAX_ELEMENTS:
                raise out_of_memory(size_in_bytes(output), op.origin)


def _compile(step: Step, target: Target, threads: int, tuning: Tuning) -> Region:
    """The first free registers hold the feeds, the slots and the fetches, in that order."""
    region = Region(Compilation(target, tuning, RULES, itertools.count(ins.FIRST_FREE_REGISTER)), threads)
    inputs = {variable: region.pointer(size_in_bytes(variable)) for variable in [*step.feeds, *step.slots]}
    outputs = [region.pointer(size_in_bytes(variable)) for variable in step.fetches]
    views = {
        v: region.input(buffer, v.dtype).whole if v.size else region.literal(0, v.dtype, 0)
        for v, buffer in inputs.items()
    }
    region.overwritten.update(inputs[slot] for slot in step.written)
    journal = region.journal = Journal([inputs[slot] for slot in step.slots])
    translate(region, step.block, views)
    for slot, value in step.writes.items():
        region.origin = value.op and value.op.origin
        region.overwrite(views[value], inputs[slot])
    for fetch, buffer in zip(step.fetches, outputs):
        region.origin = fetch.op and fetch.op.origin
        region.deliver(views[fetch], buffer)
    use_frozen_weights(region, [inputs[slot] for slot in step.slots])
    finish(region, is_atomic=True)
    if journal.entries:
        journal.memory.parent, journal.memory.offset = region.frame, region.frame.size
        region.frame.size += journal.memory.size
        journal.close(last := Region(region.compilation, 1, region))
        finish(last)
        region.tasks += last.tasks
    return region


class Template:
    """What runs of every size share. Its words are final, except where they depend on open sizes."""

    def __init__(self, step: Step, target: Target, threads: int, tuning: Tuning, seconds: dict[str, float]) -> None:
        """Each stage's time is noted in `seconds`."""
        _check_sizes(step)
        with _timed(seconds, "tile"):
            pipeline.finish(step)
        with _timed(seconds, "fuse"):
            region = _compile(step, target, threads, tuning)
        with _timed(seconds, "assemble"):
            self._assemble(step, region)

    def new_assembler(self, region: Region, frame_register: int) -> Assembler:
        return Assembler(region, frame_register)

    def _assemble(self, step: Step, region: Region) -> None:
        self.target, self.largest = region.target._replace(is_sanitized=False), _largest(region)
        self.frame_bytes, self.total_bytes = (
            region.frame.size,
            region.frame.size + sum(map(size_in_bytes, step.fetches)),
        )
        if self.total_bytes > max_bytes():
            raise out_of_memory(*self.largest, self.total_bytes)
        frame_register = region.frame.register = next(region.registers)
        assembler = self.assembler = self.new_assembler(region, frame_register)
        kernels = [site.details for site in assembler.sites if isinstance(site.details, NativeKernel)]
        self.environments = {kernel.environment for kernel in kernels if kernel.environment is not None}
        self.packings = {kernel.slot: kernel.panels for kernel in kernels if isinstance(kernel, FrozenMatmul)}
        self.journal = region.journal if region.journal and region.journal.entries else None
        self.outputs = [(variable.shape, variable.dtype) for variable in step.fetches]

        self.interpreter, self.entry = (
            jit.load(generate, self.target) for generate in (machine.generate_interpreter, machine.generate_entry)
        )
        words, assembler.words = assembler.words, []
        words[machine.INTERPRET], words[machine.POOL] = self.interpreter, POOL.address
        words[machine.SYSTEM] = ctypes.addressof(machine.system_table())
        words[machine.ARRAY_COUNT] = len(step.feeds) + len(step.slots) + len(step.fetches)
        self.words = OpenWords(linked(words, region.threads))


def _largest(region: Region) -> tuple[int, Origin | None]:
    """The size and origin of the largest thing that a run allocates."""
    buffers: list[Buffer] = [buffer for task in region.tasks for buffer in (*task.writes, *task.temporaries)]
    largest = max(buffers, key=lambda buffer: typical(buffer.size), default=region.frame)
    return largest.size, largest.origin
