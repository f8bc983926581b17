"""From a request and its feeds' shapes to a plan, through the second level of the program cache."""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping
from functools import partial

from staticgraph.executor.backend import Backend, OpenBackend, Settings, new_backend
from staticgraph.executor.cache import LeastRecentlyUsed
from staticgraph.executor.families import Attempt, Opening, opening
from staticgraph.executor.plan import Plan
from staticgraph.executor.request import Request
from staticgraph.ir.collector import without_collection
from staticgraph.ir.dims import Atom
from staticgraph.ir.extents import Sizes

Shapes = tuple[tuple[int, ...], ...]


class Planner:
    def __init__(self, backend_name: str, settings: Settings, check_nan: bool, cache_bytes: int) -> None:
        self.backend_name, self.settings, self.check_nan = backend_name, settings, check_nan
        # By request and shapes, a plan; by request and family, the attempts to plan for all of that.
        self.cache: LeastRecentlyUsed[tuple[Request, Hashable], Plan | list[Attempt]] = LeastRecentlyUsed(cache_bytes)
        self._backend: Backend | None = None  # made for the first plan
        self._opens_sizes = False

    def __len__(self) -> int:
        return sum(isinstance(entry, Plan) for entry, _ in self.cache.entries.values())

    def forget(self, request: Request) -> None:
        for key in [key for key in self.cache.entries if key[0] is request]:
            self.cache.drop(key)

    @without_collection
    def plan(self, request: Request, shapes: Shapes, use_cache: bool) -> Plan:
        if self._backend is None:
            self._backend = new_backend(self.backend_name, self.settings)
            can_open = isinstance(self._backend, OpenBackend) and not self.check_nan
            self._opens_sizes = can_open and self.settings.tuning.open_sizes
        sizes = request.feeds.bind(shapes)
        plan = self._from_family(request, sizes, use_cache) if self._opens_sizes else None
        plan = plan or self._for_one_shape(request, sizes, self._backend)
        if use_cache:
            self.cache.put((request, shapes), plan, plan.bytes)
        return plan

    def _for_one_shape(self, request: Request, sizes: Mapping[Atom, int], backend: Backend) -> Plan:
        started = time.perf_counter()
        step = request.lower(sizes, self.settings, backend)
        seconds = {"lower": time.perf_counter() - started}
        if self.check_nan:
            runner = backend.compile_checking_nan(step, partial(request.lower, sizes, self.settings), seconds)
        else:
            runner = backend.compile(step, seconds)
        return Plan(request.selection.program, step, request.feeds.variables, request.capacities, runner, seconds)

    def _from_family(self, request: Request, sizes: Mapping[Atom, int], use_cache: bool) -> Plan | None:
        """With as many sizes open as can be; None if that is none."""
        fixed: set[Atom] = set()
        while (opened := opening(sizes, fixed)).symbols:
            attempt, values = self._attempt(request, opened, use_cache)
            if attempt.new_plan is not None:
                return attempt.new_plan(values)
            fixed.update(atom for atom, number in opened.symbols.items() if number in attempt.must_fix)
        return None

    def _attempt(self, request: Request, opened: Opening, use_cache: bool) -> tuple[Attempt, Sizes]:
        key = (request, (opened.key, *request.capacities.values()))
        attempts = self.cache.get(key) or []
        assert isinstance(attempts, list)
        for attempt in attempts:
            if (values := attempt.sizes_if_served(opened.values)) is not None:
                return attempt, values
        attempt = Attempt(request, opened, self.settings, self._backend)  # type: ignore[arg-type]
        if use_cache:
            self.cache.put(key, [*attempts, attempt], sum(each.bytes for each in [*attempts, attempt]))
        return attempt, attempt.family.actual
