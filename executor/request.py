"""What a run asks for, apart from its feeds' shapes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from staticgraph.errors import InvalidTypeError, InvalidValueError, UnknownNameError, warn
from staticgraph.executor.backend import Backend, Settings
from staticgraph.executor.feeds import Feeds
from staticgraph.executor.inner_feeds import with_inner_feeds
from staticgraph.ir.context import default_main_program
from staticgraph.ir.dims import Atom, substitute
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Variable
from staticgraph.ir.nests import flatten
from staticgraph.ir.program import Program
from staticgraph.ops.control_ops import SCAN, CapacityExceeded
from staticgraph.passes.lower.selection import select
from staticgraph.passes.lower.step import Options, Step
from staticgraph.passes.pipeline import lower

_FIRST_CAPACITY = 16
_CHEAP_BYTES = 16 << 20
_CHEAP_RATIO = 4  # to the room for the loop that ran out


def _bytes_per_trip(step: Step) -> Counter[int]:
    """What the counted scans of each length stack at a step."""
    found: Counter[int] = Counter()
    for op in (op for block in step.block.walk() for op in block.ops):
        if op.definition is SCAN and op.operands[0] is not None:
            rows = op.blocks[0].outputs[op.attrs["num_carry"] :]
            found[op.attrs["length"]] += sum(typical(row.size) * row.dtype.itemsize for row in rows)
    return found


def program_to_run(program: Any, feed: Any, fetch_list: Any) -> Program:
    """The program that `run` was given, or else the default one, provided that the run is meant for that."""
    if isinstance(program, Program):
        return program
    way_out = "pass the program first, as in exe.run(main, feed, fetch_list)"
    if program is not None:
        raise InvalidTypeError(f"run: expected a Program, got {type(program).__name__}; {way_out}")
    default = default_main_program()
    first = fetch_list[0] if isinstance(fetch_list, list | tuple) and fetch_list else fetch_list
    if isinstance(first, Variable) and first.block.program.serial not in (default.serial, *default.ancestors):
        raise InvalidValueError(
            f"run was given no program, and the fetch {first.name!r} belongs to another program than the default one; "
            + way_out
        )
    if not default.variables:
        message = f"run was given no program, and the default main program is empty; {way_out}"
        if feed or isinstance(first, str):
            raise UnknownNameError(message)
        warn(message)
    return default


class Request:
    """One kind of run: a program, what to fetch, which feeds are given and which updates run."""

    def __init__(self, program: Program, feed: Mapping[Any, Any], fetch_list: Sequence[Any], updates: Any) -> None:
        self.selection = select(with_inner_feeds(program, feed), flatten(fetch_list)[0], updates, feed)
        self.feeds = Feeds(self.selection, feed)
        self.capacities: dict[Atom, int] = {}
        for atom in sorted(atom for atom in self.selection.symbols if atom.kind == "capacity"):
            self._reserve(atom, _FIRST_CAPACITY)
        self.first_capacities = self.capacities

    def lower(self, sizes: Mapping[Atom, int], settings: Settings, backend: Backend) -> Step:
        shapes = {feed: substitute(feed.shape, sizes) for feed in self.feeds.variables}
        options = Options(backend.passes, backend.claims, settings.threads, settings.tuning)
        return lower(self.selection, shapes, {**sizes, **self.capacities}, options)

    def grow(self, planned: Mapping[Atom, int], step: Step, exceeded: CapacityExceeded) -> None:
        """Make room for a loop that outran its capacity in a step that was planned with these.

        The other loops may well be as long, so those that it costs little to make room for grow along with it.
        """
        atom = next((atom for atom, size in planned.items() if size == exceeded.length), None)
        if atom is None:
            raise InvalidValueError(f"scan: expected at most {exceeded.length} steps, got {exceeded.needed}")
        size, per_trip = 1 << (exceeded.needed - 1).bit_length(), _bytes_per_trip(step)
        affordable = max(_CHEAP_BYTES // size, _CHEAP_RATIO * per_trip[exceeded.length])
        for other, length in planned.items():
            if self.capacities[other] < exceeded.needed and per_trip[length] <= affordable:
                self._reserve(other, size)

    def shrink(self) -> bool:
        """Give up the room that earlier runs needed, and say whether there was any."""
        had_grown, self.capacities = self.capacities != self.first_capacities, self.first_capacities
        return had_grown

    def _reserve(self, atom: Atom, size: int) -> None:
        """No two capacities are equal, so a scan's length tells whose it is."""
        taken = set(self.capacities.values())
        self.capacities = self.capacities | {atom: next(n for n in itertools.count(size) if n not in taken)}
