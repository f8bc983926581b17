"""One plan for a whole family of feed shapes, so that a new shape costs only a little arithmetic.

Which plan runs a shape follows from that shape alone. Its sizes name the family, and within one a plan serves only the
sizes that would have led to the same plan (`ir/extents.py`). So results never depend on which shapes came before.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from staticgraph.executor.backend import OpenBackend, Settings
from staticgraph.executor.plan import Plan
from staticgraph.executor.request import Request
from staticgraph.ir.dims import Atom
from staticgraph.ir.extents import Family, NeedsFixedSize, Sizes

logger = logging.getLogger("staticgraph")

_TYPICAL_SIZES = {8: 4, 256: 64}  # by the top of each range
_RANGE = 32  # how many times larger the top of each range is than that of the one before
_REFUSAL_BYTES = 16 << 10


def _typical(size: int) -> int:
    """What the plans are tuned for whose sizes are from 2 to 8, to 256, to 8,192 and so on."""
    top = min(_TYPICAL_SIZES)
    while top < size:
        top *= _RANGE
    return _TYPICAL_SIZES.get(top, top // 8)


class Opening(NamedTuple):
    """Which of a run's sizes are left open. Those that are equal share a symbol."""

    sizes: Mapping[Atom, int]
    symbols: Mapping[Atom, int]  # the number of each open size's symbol
    values: Sequence[int]  # of the symbols

    @property
    def key(self) -> Hashable:
        """What the runs of one family have in common."""
        fixed = [size for atom, size in self.sizes.items() if atom not in self.symbols]
        return tuple(self.symbols.items()), tuple(fixed), tuple(map(_typical, self.values))


def opening(sizes: Mapping[Atom, int], fixed: Collection[Atom]) -> Opening:
    """A size of 0 or 1 changes what ops mean, and so is never open."""
    numbers: dict[int, int] = {}
    symbols = {
        atom: numbers.setdefault(size, len(numbers)) for atom, size in sizes.items() if size > 1 and atom not in fixed
    }
    return Opening(sizes, symbols, list(numbers))


class Attempt:
    """What came of planning with open sizes: a way to make plans, or the symbols that have to be fixed."""

    def __init__(self, request: Request, opened: Opening, settings: Settings, backend: OpenBackend) -> None:
        names = {number: str(atom) for atom, number in reversed(list(opened.symbols.items()))}
        typical = list(map(_typical, opened.values))
        self.family = family = Family([names[number] for number in sorted(names)], opened.values, typical)
        self.new_plan: Callable[[Sizes], Plan] | None = None
        self.must_fix: Collection[int] = range(len(names))
        self.bytes = _REFUSAL_BYTES
        sizes = {**opened.sizes, **{atom: family.symbols[number] for atom, number in opened.symbols.items()}}
        try:
            self._compile(request, sizes, settings, backend)
        except Exception as error:  # if the fault is the program's, planning for the one shape reports it
            if type(error) is MemoryError:  # that says nothing about these sizes
                raise
            logger.info("planning for one shape at a time: %s", error, exc_info=logger.isEnabledFor(logging.DEBUG))
            self.must_fix = error.symbols if isinstance(error, NeedsFixedSize) else self.must_fix
        self.guards = family.seal()

    def _compile(self, request: Request, sizes: Mapping[Atom, int], settings: Settings, backend: OpenBackend) -> None:
        started = time.perf_counter()
        step = request.lower(sizes, settings, backend)
        seconds = {"lower": time.perf_counter() - started}
        new_runner = backend.compile_open(step, seconds)
        runner = new_runner(self.family.actual)
        first = Plan(request.selection.program, step, request.feeds.variables, request.capacities, runner, seconds)

        def new_plan(sizes: Sizes) -> Plan:
            runner = new_runner(sizes)
            return first.with_runner(runner, runner.own_bytes)

        self.new_plan, self.bytes = new_plan, first.bytes

    def sizes_if_served(self, values: Sequence[int]) -> Sizes | None:
        sizes = Sizes(self.family, values)
        # In their order, since a later guard may make no sense where an earlier one fails.
        return sizes if all(sizes(guard) >= 0 for guard in self.guards) else None
