"""From a region's tasks to the words of a plan, compiling the kernels that are new."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from staticgraph.executor.native.graph.kernel import NativeKernel, Use
from staticgraph.executor.native.graph.nodes import Buffer, Control, Moving, Pointer
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.graph.schedule import Task, is_worth_interrupting, steps_of
from staticgraph.executor.native.kernels.loop.kernel import LoopKernel
from staticgraph.executor.native.runtime import instructions as ins
from staticgraph.executor.native.runtime import machine
from staticgraph.executor.native.runtime.calls import CallWriter
from staticgraph.executor.native.runtime.sites import Address, Capacity, NativeSite, PythonCall
from staticgraph.executor.native.runtime.subroutines import Library, Subroutine
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.extents import common_factor, extents_in, holds_extents, typical
from staticgraph.ir.value import Spec
from staticgraph.passes.tiling.shares import longest_share, piece_count

_WORK_BETWEEN_POLLS = 10**7  # a thousand times what a look at the clock costs


class Assembler(CallWriter):
    def __init__(self, region: Region, frame_register: int) -> None:
        super().__init__()
        self.registers = region.registers
        self.words = [0] * machine.HEADER_WORDS
        self.sites: list[NativeSite] = []
        self.libraries: dict[Hashable, Library] = {}
        self.parameters: list[Pointer] = []  # the registers that subroutines take their arguments in
        self.depth = self.unpolled_work = 0
        self.copied_counts: list[int] = []  # the words that must hold the number of registers
        self.frame_word = len(self.words) + 3  # is to hold where the frame starts in the arena
        self.set(frame_register, (ins.ARENA, 0))
        self.region(region)
        self.emit(ins.RETURN)
        self.register_count = next(self.registers)
        for index in self.copied_counts:
            self.words[index] = self.register_count

    def set(self, register: int, address: Address, other: int = ins.ZERO, factor: int = 0) -> int:
        self.emit(ins.SET, register, *address, other, factor)
        return register

    def region(self, region: Region) -> None:
        self.keep += [node.buffer.keep for node in region.nodes if node.buffer.keep is not None]
        for task in region.tasks:
            site = self.site(task)
            if not self.depth:
                self.may_stop = task.is_before_overwrites and task.work >= _WORK_BETWEEN_POLLS
            if isinstance(task.node.attrs, Control):
                self.depth += 1
                _CONTROL[task.node.op](self, task.node.attrs, site)
                self.depth -= 1
            else:
                self.kernel(task, site, region)
            self.unpolled_work += task.work
            if (self.may_stop or task.is_before_overwrites) and self.unpolled_work >= _WORK_BETWEEN_POLLS:
                self.poll()

    def poll(self) -> None:
        self.emit(ins.POLL)
        self.unpolled_work = 0

    def site(self, task: Task) -> int:
        nodes = sorted(task.group.members or [task.node], key=lambda node: node.position)
        kind = "loop" if task.node.is_fusible else task.node.op
        origins = tuple(dict.fromkeys(node.origin for node in (task.node, *nodes) if node.origin is not None))
        reads, writes = (tuple(buffer.number for buffer in buffers) for buffers in (task.reads, task.writes))
        ops = tuple(node.op for node in nodes)
        spec = None if isinstance(task.node.attrs, Control) else Spec((nodes[-1].size,), nodes[-1].dtype)
        self.sites.append(
            NativeSite(kind, origins, ops, reads, writes, str(spec or ""), self.depth, work=task.work, spec=spec)
        )
        return len(self.sites) - 1

    # Kernels

    def kernel(self, task: Task, number: int, region: Region) -> None:
        node, site = task.node, self.sites[number]
        loop = LoopKernel(task.loop, region) if task.loop else None
        kernel = loop if node.is_fusible else node.attrs
        assert isinstance(kernel, NativeKernel)
        use = Use(
            [Pointer(source.buffer) for source in node.sources],
            [Pointer(buffer) for buffer in (node.buffer, *node.other_outputs)],
            region.target,
            region.threads,
            region.tuning,
            node.accumulates,
            epilogue=[loop.code, *loop.arguments] if loop and loop is not kernel else (),
        )
        site.details, site.loop, site.flops = kernel, loop.kernel if loop else None, kernel.flops + _loop_flops(task)

        def run(use: Use) -> None:
            if holds_extents(kernel):
                self.enter(kernel, use, number)
                return
            calls = kernel.calls(use)
            site.count_pieces(calls)
            for call in calls:
                self.call(call, number)

        if node.starts_sum:
            self.branch(ins.START, (ins.TILE, 0), partial(run, use), partial(run, use._replace(accumulates=False)))
        else:
            run(use)

    def enter(self, kernel: NativeKernel, use: Use, site: int) -> None:
        given = [*use.inputs, *use.outputs, *use.epilogue]
        while len(self.parameters) < len(given):
            self.parameters.append(Pointer(Buffer(0, register=next(self.registers))))
        for parameter, argument in zip(self.parameters, given):
            if not isinstance(argument, Pointer) or argument.buffer.is_placed:  # an epilogue's input is never stored
                self.set(parameter.buffer.address()[0], self.address(argument))
        parameters = iter(self.parameters)
        inputs, outputs, epilogue = (
            tuple(itertools.islice(parameters, len(part))) for part in (use.inputs, use.outputs, use.epilogue)
        )
        use = use._replace(inputs=inputs, outputs=outputs, epilogue=epilogue)
        library = self.library(kernel, site)
        number = library.add(Subroutine(kernel, use, self.may_stop), self.emit(ins.ENTER, site, 0))
        self.sites[site].subroutine = (library, number)

    def library(self, kernel: NativeKernel, site: int) -> Library:
        sizes = list(dict.fromkeys(size // common_factor(size) for size in extents_in(kernel)))
        return self.libraries.setdefault((frozenset(sizes), kernel.serves_ranges), Library(sizes))

    # Control flow

    def load(self, buffer: Buffer | None, is_bool: bool) -> int:
        assert buffer is not None
        register = next(self.registers)
        self.emit(ins.LOAD, register, *buffer.address(), is_bool)
        return register

    def move(self, pointers: Sequence[Moving], index: int) -> None:
        for moving in pointers:
            assert moving.pointer.register is not None
            self.set(moving.pointer.register, moving.whole.address(), index, moving.stride)

    @contextmanager
    def counting(self, counter: int, stop: Address) -> Iterator[None]:
        """Repeat while the counter, which has its first value already, is below `stop`."""
        test = self.jump()
        top = len(self.words)
        yield
        self.set(counter, (counter, 1))
        self.land(test)
        self.land(self.emit(ins.JUMP_IF_LESS, counter, *stop, 0), top)

    def branch(self, register: int, bound: Address, if_less: Callable[[], None], otherwise: Callable[[], None]) -> None:
        to_less = self.emit(ins.JUMP_IF_LESS, register, *bound, 0)
        otherwise()
        to_end = self.jump()
        self.land(to_less)
        if_less()
        self.land(to_end)

    def cond(self, control: Control, site: int) -> None:
        if_true, if_false = (partial(self.region, region) for region in control.regions)
        self.branch(self.load(control.arguments[0], is_bool=True), (ins.ZERO, 1), if_false, if_true)

    def scan(self, control: Control, site: int) -> None:
        assert control.index is not None
        length, stop = control.op.attrs["length"], (ins.ZERO, control.op.attrs["length"])
        if control.arguments[0] is not None:
            stop = (self.load(control.arguments[0], is_bool=False), 0)
            self.sites[site].details = Capacity(length)
            fits = self.emit(ins.JUMP_IF_LESS, stop[0], ins.ZERO, length + 1, 0)
            self.emit(ins.FAIL, site, stop[0])
            self.land(fits)
        index = counter = self.set(next(self.registers), (ins.ZERO, 0))
        step_work = sum(task.work for task in control.regions[0].tasks)
        with self.counting(counter, stop):
            if control.op.attrs["reverse"]:
                index = self.set(next(self.registers), (stop[0], stop[1] - 1), counter, -1)
            self.emit(ins.STORE, index, *control.index.address())
            self.move(control.moving, index)
            self.region(control.regions[0])
            if is_worth_interrupting(control.op) or (
                self.may_stop and typical(length) * step_work >= _WORK_BETWEEN_POLLS
            ):
                self.poll()

    def while_loop(self, control: Control, site: int) -> None:
        assert control.index is not None
        counter, top = self.set(next(self.registers), (ins.ZERO, 0)), len(self.words)
        self.emit(ins.STORE, counter, *control.index.address())
        self.region(control.regions[0])
        to_end = self.emit(ins.JUMP_IF_LESS, self.load(control.arguments[0], is_bool=True), ins.ZERO, 1, 0)
        self.region(control.regions[1])
        self.set(counter, (counter, 1))
        self.poll()
        self.land(self.jump(), top)
        self.land(to_end)

    def tiles(self, control: Control, site: int) -> None:
        shares = control.op.attrs["shares"]
        if any(task.calls_python for region in control.regions for task in region.tasks):
            shares = (tuple(itertools.chain(*shares)),)  # workers run no Python; the same pieces give the same bits
        self.sites[site].pieces, self.sites[site].longest_share = piece_count(shares), longest_share(shares)
        prologue, body, *short = (partial(self.region, region) for region in control.regions)
        with self.for_each_piece(shares) as copied:
            self.copied_counts.append(copied)
            self.move(control.per_share, ins.SHARE)
            self.move(control.per_piece, ins.PIECE)
            prologue()
            with self.counting(self.set(ins.TILE, (ins.START, 0)), (ins.STOP, 0)):
                self.move(control.moving, ins.TILE)
                if short:
                    self.branch(ins.TILE, (ins.ZERO, sum(map(sum, shares)) - 1), body, *short)
                else:
                    body()
                if self.may_stop:
                    self.poll()

    def callback(self, control: Control, site: int) -> None:
        inputs = [None if buffer is None else buffer.address() for buffer in control.arguments]
        self.sites[site].details = PythonCall(control.op, inputs, [buffer.address() for buffer in control.outputs])
        self.emit(ins.PYTHON, site)


_CONTROL: dict[str, Callable[[Assembler, Control, int], None]] = {
    "cond": Assembler.cond,
    "scan": Assembler.scan,
    "while_loop": Assembler.while_loop,
    "tiles": Assembler.tiles,
    "callback": Assembler.callback,
}


def _loop_flops(task: Task) -> int:
    computed = [node for node in task.group.members if node.is_fusible and node.op not in ("copy", "gather")]
    return sum(steps_of(node) * (2 if node.op == "fma" else 1) for node in computed if is_float(node.dtype))
