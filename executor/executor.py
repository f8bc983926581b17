"""The Executor: it turns a request into a plan once, and then only runs it."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias, Unpack

import numpy as np

from staticgraph.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError
from staticgraph.executor.backend import BACKENDS, Settings, new_backend, runnable
from staticgraph.executor.cache import DEFAULT_CACHE_BYTES, MAX_SELECTIONS, CacheInfo, LeastRecentlyUsed
from staticgraph.executor.limits import MAX_THREADS, default_threads
from staticgraph.executor.locks import Guarded
from staticgraph.executor.plan import Plan, PlanInfo
from staticgraph.executor.planner import Planner, Shapes
from staticgraph.executor.request import Request, program_to_run
from staticgraph.executor.scope import Scope
from staticgraph.hints import NoKeywords, hint_busy_class, refuse_keywords
from staticgraph.ir.flags import Flag, check_flags, checks_flags
from staticgraph.ir.graph import Variable
from staticgraph.ir.program import Program
from staticgraph.ir.value import Value
from staticgraph.ops.control_ops import CapacityExceeded
from staticgraph.passes.public.pruning import update_values
from staticgraph.passes.tuning import Tuning

logger = logging.getLogger("staticgraph")

Fetches: TypeAlias = "Value | str | Iterable[Fetches]"
# What `minimize` or `assign` returned, or a list of such results.
Updates: TypeAlias = Value | str | Iterable[Any]

_RUN_FLAGS = [Flag("use_program_cache", None, may_be_none=False)]
_KEY_PARTS = ("the program changed", "other fetches", "other feeds", "other updates")


def _key(item: Any) -> Hashable:
    if type(item) is Variable:
        return item.serial
    if type(item) in (list, tuple):
        return tuple(map(_key, item))
    if not isinstance(item, str):
        hint = "; a gradient is None where there is no path" if item is None else ""
        hint = "; what minimize returned goes in updates=[...]" if hasattr(item, "updates") else hint
        raise InvalidTypeError(f"run: expected a Variable or a name, got {type(item).__name__}{hint}")
    return item


class Executor(Guarded):
    """Runs programs, and keeps their state in `scope`.

    `backend` is "native", "numpy" for the reference interpreter, or "xla" for JAX's default device or the `device`
    named: "cpu", "gpu", "gpu:1". `threads` defaults to STATICGRAPH_NUM_THREADS, or the physical cores that this process
    may use. With `check_nan`, the first op to turn finite inputs into NaN or inf raises. `cache_bytes` bounds the
    memory that cached plans hold. With `matmul_precision="bfloat16"`, float32 products may round their operands to
    bfloat16 where that is faster. `tuning` holds the compiler's thresholds.
    """

    @checks_flags
    def __init__(
        self,
        backend: str = "native",
        scope: Scope | None = None,
        threads: int | None = None,
        check_nan: bool = False,
        *,
        device: str | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        matmul_precision: str = "float32",
        tuning: Tuning | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(backend, str) or backend not in BACKENDS:
            expected = " or ".join(map(repr, BACKENDS))
            raise InvalidValueError(f"Executor: expected {expected} for backend, got {backend!r}")
        if tuning is not None and not isinstance(tuning, Tuning):
            raise InvalidTypeError(f"Executor: expected a Tuning for tuning, got {type(tuning).__name__}")
        if device is not None and not isinstance(device, str):
            raise InvalidTypeError(f"Executor: expected a name such as 'gpu' for device, got {type(device).__name__}")
        if device not in (None, "cpu") and backend != "xla":
            raise InvalidValueError(f"Executor: the {backend} back end runs on the CPU; {device!r} needs backend='xla'")
        if not isinstance(matmul_precision, str) or matmul_precision not in ("float32", "bfloat16"):
            raise InvalidValueError(
                f"Executor: expected 'float32' or 'bfloat16' for matmul_precision, got {matmul_precision!r}"
            )
        if threads is None:
            threads = default_threads()
        if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or not 0 < threads <= MAX_THREADS:
            raise InvalidValueError(f"Executor: expected from 1 to {MAX_THREADS} threads, got {threads!r}")
        if isinstance(cache_bytes, bool) or not isinstance(cache_bytes, int | np.integer) or cache_bytes < 0:
            raise InvalidValueError(f"Executor: expected a number of bytes for cache_bytes, got {cache_bytes!r}")
        self._backend_name, self._check_nan, self._cache_bytes = runnable(backend), check_nan, int(cache_bytes)
        self._settings = Settings(int(threads), tuning or Tuning(), device, matmul_precision)
        self.scope = Scope() if scope is None else _checked_scope(scope)
        self.clear_cache()
        if backend == "xla":  # a missing JAX or device is reported at this line, and not at the first run
            new_backend(backend, self._settings)

    @property
    def backend(self) -> str:
        """Which back end runs the programs. It is fixed, since the cached plans depend on it."""
        return self._backend_name

    @property
    def threads(self) -> int:
        """How many threads a run may use. It is fixed, since the cached plans depend on it."""
        return self._settings.threads

    @property
    def check_nan(self) -> bool:
        """Whether runs check for NaN and inf. It is fixed, since the cached plans depend on it."""
        return self._check_nan

    def _for_profiling(self) -> Executor:
        """A new executor that compiles as this one does, but checks for no NaN."""
        other = Executor(self.backend)
        other._settings = self._settings
        other.clear_cache()
        return other

    def cache_info(self) -> CacheInfo:
        """How many runs needed no new plan, how many did, and how many plans are kept."""
        return CacheInfo(self._hits, self._misses, len(self._planner))

    def clear_cache(self) -> None:
        """Forget every plan, and start the counts again."""
        with self.lock:
            self._requests: LeastRecentlyUsed[tuple[Any, ...], Request] = LeastRecentlyUsed(MAX_SELECTIONS)
            self._planner = Planner(self.backend, self._settings, self.check_nan, self._cache_bytes)
            self._hits = self._misses = 0

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[Any, Any] | None = None,
        fetch_list: Fetches | None = None,
        scope: Scope | None = None,
        use_program_cache: bool = True,
        updates: Updates | None = None,
        **refused: Unpack[NoKeywords],
    ) -> list[np.ndarray]:
        """Run a program, and return the fetches as new arrays. A run that raises changes no state.

        Feeds and fetches are Variables or names. A fed result stands in for the op that computes it, and nested
        fetches give one flat list. By default every state update runs; `updates` lists the only ones that do, as
        `minimize` or `assign` returned them.

        >>> (value,) = exe.run(main, feed={"x": batch}, fetch_list=[loss])
        """
        if refused:
            refuse_keywords(Executor.run, refused)
        scope = self.scope if scope is None else _checked_scope(scope)
        if use_program_cache is not True:  # checked here, as a decorator would slow every run
            check_flags(_RUN_FLAGS, (), {"use_program_cache": use_program_cache})
        misses = self._misses
        request, arrays, plan = self.prepare(program, feed, fetch_list, updates, use_program_cache)
        request.selection.effects.start()
        try:
            while True:
                try:
                    return plan.run(arrays, scope)
                except CapacityExceeded as exceeded:
                    request.selection.effects.start_again()
                    shapes = tuple([array.shape for array in arrays])
                    with self.lock:
                        request.grow(plan.capacities, plan.step, exceeded)
                        if self._misses == misses:  # it was counted as a hit
                            self._hits, self._misses = max(self._hits - 1, 0), self._misses + 1
                        reason = f"a loop ran {exceeded.needed} times, more than was planned for"
                        plan = self._plan(request, shapes, reason, use_program_cache)
        except OutOfMemoryError:  # one runaway loop must not make every later run ask for as much
            with self.lock:
                request.shrink()
                if plan.capacities != request.capacities:
                    self._planner.cache.drop((request, tuple([array.shape for array in arrays])))
            raise

    def plan_info(
        self, program: Program | None = None, feed: Any = None, fetch_list: Any = None, updates: Any = None
    ) -> PlanInfo:
        """What `run` would compile these arguments to. Nothing runs.

        >>> [kernel.kind for kernel in exe.plan_info(main, {"x": batch}, [loss]).kernels]
        """
        _, _, plan = self.prepare(program, feed, fetch_list, updates)
        return plan.info

    def prepare(
        self, program: Program | None, feed: Any, fetch_list: Any, updates: Any, use_cache: bool = True
    ) -> tuple[Request, list[np.ndarray], Plan]:
        """Everything short of running: the request, its checked feeds and their plan."""
        if type(program) is not Program:
            program = program_to_run(program, feed, fetch_list)
        if type(feed) is not dict:
            feed = {} if feed is None else feed
            if not isinstance(feed, Mapping):
                raise InvalidTypeError(f"run: expected a dict for feed, got {type(feed).__name__}")
        if not isinstance(fetch_list, list | tuple):
            fetch_list = [] if fetch_list is None else [fetch_list]
        key = (
            program.serial, program.version, tuple(map(_key, fetch_list)), tuple(map(_key, feed)),
            None if updates is None else tuple(map(_key, update_values(updates))),
        )  # fmt: skip
        with self.lock:
            known = self._requests.get(key) if use_cache else None
            request = known or Request(program, feed, fetch_list, updates)
            arrays = request.feeds.read(feed.values())
            shapes = tuple([array.shape for array in arrays])
            plan = self._planner.cache.get((request, shapes))
            if type(plan) is Plan:
                self._hits += 1
                return request, arrays, plan
            reason = self._why_missed(key, known, shapes) if use_cache else "the cache is off"
            try:
                plan = self._plan(request, shapes, reason, use_cache)
            except OutOfMemoryError:
                if not request.shrink():
                    raise
                reason = "the room kept for an earlier run's loops does not fit"
                plan = self._plan(request, shapes, reason, use_cache)
            self._misses += 1
            for evicted in self._requests.put(key, request) if use_cache else ():
                self._planner.forget(evicted)
            return request, arrays, plan

    def _why_missed(self, key: tuple[Any, ...], known: Request | None, shapes: Any) -> str:
        if known is not None:
            return f"new feed shapes {dict(zip((feed.name for feed in known.feeds.variables), shapes))}"
        earlier = [other for other in self._requests.entries if other[0] == key[0]]
        if not earlier:
            return "the program is not in the cache"
        return ", ".join(part for part, old, new in zip(_KEY_PARTS, earlier[-1][1:], key[1:]) if old != new)

    def _plan(self, request: Request, shapes: Shapes, reason: str, use_cache: bool) -> Plan:
        logger.info("planning a run: %s", reason)
        return self._planner.plan(request, shapes, use_cache)


hint_busy_class(Executor)


def _checked_scope(scope: Any) -> Scope:
    if type(scope) is not Scope and not isinstance(scope, Scope):
        raise InvalidTypeError(f"expected a Scope, got {type(scope).__name__}")
    return scope
