"""A step made ready to run, and how it meets a Scope."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from staticgraph.errors import InvalidStateError, OutOfMemoryError
from staticgraph.executor.arrays import aligned_empty
from staticgraph.executor.backend import DeviceRunner, PackingRunner, Runner
from staticgraph.executor.cache import plan_bytes
from staticgraph.executor.paging import page_out
from staticgraph.executor.profiling import Site
from staticgraph.executor.scope import Scope
from staticgraph.ir.dims import Atom
from staticgraph.ir.graph import Variable
from staticgraph.ir.program import Program
from staticgraph.ir.seeds import Seeds, chosen_seed
from staticgraph.ir.value import size_in_bytes
from staticgraph.passes.lower.step import SEED_FEED, Step


class PlanInfo(NamedTuple):
    """What a run was compiled to."""

    step: Step  # the lowered program
    kernels: Sequence[Site]
    arena_bytes: int  # for its temporaries
    compile_seconds: Mapping[str, float]  # by stage


def _new_array(slot: Variable, contents: np.ndarray | None) -> np.ndarray:
    try:
        array = aligned_empty(slot.shape, slot.dtype)
    except MemoryError:
        raise OutOfMemoryError(
            f"the {slot.kind} {slot.name!r} needs {size_in_bytes(slot)} bytes, which is more than is available"
        ) from None
    if contents is not None:
        array[...] = contents
    return array


class _Binding:
    """The key under which a Scope keeps a step's state arrays."""


class Plan:
    def __init__(
        self,
        program: Program,
        step: Step,
        given: Sequence[Variable],
        capacities: Mapping[Atom, int],
        runner: Runner,
        compile_seconds: dict[str, float],
    ) -> None:
        self.program, self.step, self.runner, self.compile_seconds = program, step, runner, compile_seconds
        self.capacities, self.bytes = capacities, plan_bytes(step)
        self.binding = _Binding()
        self.device_runner = runner if isinstance(runner, DeviceRunner) else None
        self.packings = runner.packings if isinstance(runner, PackingRunner) else {}
        names = [variable.name for variable in given]
        self.is_random = any(feed.name == SEED_FEED for feed in step.feeds)
        self.positions = [names.index(feed.name) for feed in step.feeds if feed.name != SEED_FEED]
        self.initialises = [
            slot.name for slot in step.writes if slot.has_generated_name and program.stream == "startup"
        ]

    def with_runner(self, runner: Runner, own_bytes: int) -> Plan:
        """The same step at other sizes."""
        other = copy.copy(self)
        other.runner, other.bytes = runner, own_bytes
        return other

    @property
    def info(self) -> PlanInfo:
        return PlanInfo(self.step, self.runner.kernels, self.runner.arena_bytes, dict(self.compile_seconds))

    def run(self, given: Sequence[np.ndarray], scope: Scope) -> list[np.ndarray]:
        feeds = [given[position] for position in self.positions]
        if self.is_random:
            seed = chosen_seed(self.program)
            salt = zlib.crc32(self.program.stream.encode()) << 31 | Seeds.rank()
            feeds.append(np.array([seed is not None, seed or 0, salt], "int64"))
        with scope.lock:
            if self.packings:
                scope.packed.count_run()
            state = scope.bindings.get(self.binding)
            if state is None:
                return self._bind_and_run(feeds, scope)
            if self.device_runner is not None:
                return self.device_runner.run_on_device(feeds, scope.device_copies)
            if scope.device_copies.values:
                scope.device_copies.release_all()
            return self.runner.run(feeds, state)

    def _bind_and_run(self, feeds: list[np.ndarray], scope: Scope) -> list[np.ndarray]:
        step = self.step
        self._check_owners(scope)
        started = {
            slot.name: _new_array(slot, slot.initial)
            for slot in step.slots
            if slot in step.reads and slot.initial is not None and slot.name not in scope
        }
        written = set(step.written)
        arrays = started | {
            slot.name: scope.array_for(slot) if slot in written else scope.readable(slot, self.packings.get(place))
            for place, slot in enumerate(step.slots)
            if slot in step.reads and slot.name not in started
        }
        fresh = any(slot not in step.reads and not scope.holds(slot) for slot in step.slots)
        # A slot that has no array yet gets one only if the run succeeds, and then the others must wait with it.
        staged = {slot.name: _new_array(slot, arrays.get(slot.name)) for slot in step.writes if fresh}
        sources = arrays | staged
        state = tuple(sources[slot.name] if slot.name in sources else scope.array_for(slot) for slot in step.slots)
        if started:
            scope.install(started)
        try:
            fetches = self.runner.run(feeds, state)
        except Exception:
            for name in started:
                del scope[name]
            raise
        if staged:
            scope.install(staged)
        elif not self.initialises:
            scope.bindings[self.binding] = state
        scope.owners.update(dict.fromkeys(self.initialises, self.program.family))
        if self.program.stream == "startup":
            page_out(op.attrs["value"] for op in step.block.ops if op.type == "constant")
        return fetches

    def _check_owners(self, scope: Scope) -> None:
        for name in self.initialises:
            if scope.owners.get(name, self.program.family) != self.program.family:
                raise InvalidStateError(
                    f"this startup program would overwrite {name!r}, a generated name that an unrelated program "
                    "initialised; build one of them under name_scope, or give it another Scope"
                )
