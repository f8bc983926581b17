"""Timing the kernels of a run."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import InvalidTypeError, InvalidValueError
from staticgraph.executor import Executor, Scope
from staticgraph.ir.program import Program
from staticgraph.ir.value import Refs, size_in_bytes
from staticgraph.passes.rewriter.rebuild import check_program
from staticgraph.profiler.report import KernelTime, Profile


def profile(
    program: Program,
    executor: Executor,
    feed: Mapping[Any, Any] | None = None,
    fetch_list: Refs | None = None,
    *,
    scope: Scope | None = None,
    updates: Any = None,
    runs: int = 20,
) -> Profile:
    """Time `executor.run(program, feed, fetch_list, scope, updates=updates)` kernel by kernel, over `runs` runs.

    It works on a copy of the state, so the scope and the executor stay as they were. NaN checks are left out.

    >>> print(sg.profile(main, exe, feed={"x": batch}, fetch_list=[loss]))
    """
    if callable(program):
        raise InvalidTypeError("profile: expected a Program; a converted function or layer has .profile(*arguments)")
    check_program(program, "profile")
    if not isinstance(executor, Executor):
        raise InvalidTypeError(f"profile: expected an Executor, got {type(executor).__name__}")
    if scope is not None and not isinstance(scope, Scope):
        raise InvalidTypeError(f"profile: expected a Scope, got {type(scope).__name__}")
    if isinstance(runs, bool) or not isinstance(runs, int | np.integer) or runs < 1:
        raise InvalidValueError(f"profile: expected at least 1 for runs, got {runs!r}")
    own = executor._for_profiling()
    step = own.plan_info(program, feed, fetch_list, updates).step
    original = executor.scope if scope is None else scope
    with original.lock:
        start = {slot.name: original[slot] for slot in step.reads if slot in original}
    own.scope.update(start)
    own.run(program, feed, fetch_list, updates=updates)  # it warms the caches, and finds how long its loops are
    request, arrays, plan = own.prepare(program, feed, fetch_list, updates)
    runner = plan.runner

    def timed_run() -> float:
        # Every run is the same step, so it takes the same branches and its loops are as long.
        for slot in plan.step.writes:
            if slot in plan.step.reads:
                own.scope.arrays[slot.name][...] = start.get(slot.name, slot.initial)
        request.selection.effects.start_again()  # the first run has printed
        began = time.perf_counter()
        plan.run(arrays, own.scope)
        return time.perf_counter() - began

    seconds = statistics.median(timed_run() for _ in range(runs))
    samples = []
    with runner.timing() as record:
        for _ in range(runs):
            before = np.array(record.seconds)
            timed_run()
            samples.append(wall_seconds(record.events, record.seconds - before))
    # Medians, because one run that the system interrupts would outweigh all the others.
    typical = np.median(samples, axis=0)
    kernels = [
        KernelTime(i, k.kind, k.ops, k.origins, k.output, float(typical[i]), calls, k.flops * calls)
        for i, (k, calls) in enumerate(zip(runner.kernels, (round(total / runs) for total in record.calls)))
    ]
    return Profile(
        kernels=kernels,
        seconds=seconds,
        arena_bytes=runner.arena_bytes,
        state_bytes=sum(map(size_in_bytes, plan.step.slots)),
        compile_seconds=dict(plan.compile_seconds),
        _program=program.clone(),
        _sites=runner.kernels,
        _events=list(record.events),
    )


def wall_seconds(events: Sequence[tuple[int, int, float, float]], longest: np.ndarray) -> np.ndarray:
    """Each kernel's part of the clock time: a moment is split between the events under way in it.

    `longest` is each kernel's time on its slowest thread, which has to do if a long run overflowed the event log.
    """
    if not events:
        return longest
    kernels, _, starts, ends = np.array(events).T
    kernels = kernels.astype(int)
    if (np.bincount(kernels, ends - starts, len(longest)) < 0.9 * longest).any():
        return longest
    moments = np.unique([starts, ends])
    active = np.searchsorted(np.sort(starts), moments, "right") - np.searchsorted(np.sort(ends), moments, "right")
    elapsed = np.concatenate([[0], np.cumsum(np.diff(moments) / np.maximum(active[:-1], 1))])
    parts = elapsed[np.searchsorted(moments, ends)] - elapsed[np.searchsorted(moments, starts)]
    return np.bincount(kernels, parts, len(longest))
