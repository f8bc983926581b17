"""From the log of a trace to what later calls do: the guards that they check, and the writes that they repeat."""

from __future__ import annotations

import operator
import warnings
import weakref
from collections.abc import Collection, Mapping
from itertools import chain, repeat
from typing import Any

from staticgraph.eager.tensor import Tensor
from staticgraph.errors import Source, UnsupportedError
from staticgraph.ir import nests
from staticgraph.tracing.watch.places import (
    COLLECTIONS,
    MISSING,
    Contents,
    Entry,
    Fact,
    Memory,
    Place,
    Position,
    members,
    referents,
)
from staticgraph.tracing.watch.reads import Reads, Record, Use
from staticgraph.tracing.watch.snapshots import is_traced, objects_in

AS_KEY = "an argument or a traced value cannot be a key of an outer or returned dict or set; key it by a name"
_ITEMS_BEFORE_WARNING = 50_000  # about a millisecond of comparing at each call
_BYTES_PER_ITEM = 128  # of an array, which are compared in the time of one item


class Guards:
    """The places that a program takes as given, each with what it must hold."""

    def __init__(self, records: Collection[Record], never: str | None = None) -> None:
        self._never = never  # why the program serves for one call only
        self._copies = [(r.place, r.before) for r in records if isinstance(r.place, Contents | Memory)]
        others = [record for record in records if not isinstance(record.place, Contents | Memory)]
        entries = [record for record in others if isinstance(record.place, Entry)]
        others = entries + [record for record in others if not isinstance(record.place, Entry)]
        self._places, self._values = [record.place for record in others], [record.before for record in others]
        self._dicts, self._keys = [record.place.holder for record in entries], [record.place.key for record in entries]
        self._readers = [record.place.read for record in others[len(entries) :]]

    def why_stale(self) -> str | None:
        """What has changed, or None."""
        if self._never is not None:
            return self._never
        found = chain(map(dict.get, self._dicts, self._keys, repeat(MISSING)), map(operator.call, self._readers))
        if not all(map(operator.is_, found, self._values)):  # the usual case runs no Python code
            for number, place in enumerate(self._places):
                now = place.read()
                if not place.holds_same(now, self._values[number]):
                    return f"{place} changed"
                self._values[number] = now
        for place, value in self._copies:
            if not place.holds_same(place.read(), value):
                return f"{place} changed"
        return None


class Outcome:
    """What a finished trace leaves: its guards, its writes to outer places, and what it has to warn of."""

    def __init__(self, reads: Reads, is_complete: bool, result: Any = None, captured: Collection[Any] = ()) -> None:
        self._reads, self._captured = reads, captured
        self.writes: list[tuple[Place, Any]] = []
        self.warnings = dict(reads.warnings)
        self._never = reads.unrepeatable if is_complete else "a debugger or profiler kept its code from being watched"
        self.warns_of_tracing = False  # at every call
        self._guarded: list[Record] = []
        _forget_traced_caches(reads)
        records = [record for record in reads.records.values() if record.use is not Use.NONE]
        dropped = {id(record.before): record for record in records if self._is_dropped(record, result)}
        for record in records:
            if dropped.get(id(record.before)) is record:
                self._guard_by_value(record)
            elif id(record.place.holder) not in dropped:
                self._settle(record)
        self._warn_of_large_contents()
        self.guards = Guards(self._guarded, self._never)
        self.keys = _tensors_used_as_keys(records)

    def undo_writes(self) -> None:
        """Leave the places as they were: every call makes the writes once its run has succeeded, the first too."""
        for place, _ in reversed(self.writes):
            place.write(self._reads.records[place.id].before)

    def _is_dropped(self, record: Record, result: Any) -> bool:
        """Whether the place held the only reference to a container, and the trace has let go of that."""
        old = record.before
        if not record.is_sole_holder or type(old) not in COLLECTIONS or record.place.read() is old:
            return False
        if isinstance(record.place, Fact) or record.use < Use.PASS or not record.is_certain:
            return False
        return not any(item is old for item in objects_in([result, *self._reads.held_now()], self._reads.outer))

    def _guard_by_value(self, record: Record) -> None:
        """What was done to a dropped container is lost anyway, and any other with its contents would do as well."""
        place, kind, contents = record.place, type(record.before), self._reads.records[id(record.before), Contents]

        def read() -> Any:
            is_fit = place.is_sole_holder() and type(place.read()) is kind
            return members(Contents(place.read(), "").read()) if is_fit else None

        self._check_not_carried(contents, place.read())
        self._guarded.append(
            Record(Fact(place.holder, place.name, read), members(contents.before), Use.READ, record.source)
        )
        self.writes.append((place, place.read()))

    def _settle(self, record: Record) -> None:
        place, now = record.place, record.place.read()
        if place.holds_same(now, record.before) and (not isinstance(place, Position) or place.is_exact):
            if not isinstance(place, Position) and (record.is_certain or not is_traced(now)):
                self._guarded.append(record)
        elif isinstance(place, Position):
            self._never, self.warns_of_tracing = f"it advances {place.name!r}", True
            self.warnings[record.source] = (
                f"{place.name!r} advances an iterator or a random generator outside the function, which is therefore "
                "traced at every call; pass the value in as a Tensor, or use staticgraph's random ops"
            )
        elif not record.is_certain:
            return  # its holder is most likely the trace's own
        elif isinstance(place, Fact):
            self._never = f"it changes {place}"
        elif record.use is Use.TALLY:
            if any(map(is_traced, objects_in([now], self._reads.outer))):
                raise self._carries(record)
            self.warnings[record.source] = (
                f"{place} changes only while the function is traced, since nothing in it reads the tally; "
                "count outside it, or in a Tensor with sg.assign"
            )
        else:
            if record.use > Use.WRITE:
                self._check_not_carried(record, now)
                self._guarded.append(record)
            self.writes.append((place, now))

    def _check_not_carried(self, record: Record, now: Any) -> None:
        """A Tensor that the program reads, and replaces by its result, would need another program at each call."""
        after = objects_in([now], self._reads.outer)
        if any(map(is_traced, after)):
            kept = set(map(id, after))
            before = nests.flatten(record.before)[0]
            captured = set(map(id, self._captured))
            if any(id(item) in captured and id(item) not in kept for item in before):
                raise self._carries(record)

    def _carries(self, record: Record) -> UnsupportedError:
        return UnsupportedError(
            f"to_static: {record.place} carries a traced value from one call to the next; return the value, "
            "or keep it in a Tensor and change that with sg.assign",
            record.source,
        )

    def _warn_of_large_contents(self) -> None:
        compared = 0
        for record in self._guarded:
            if isinstance(record.place, Contents | Memory):
                is_memory = isinstance(record.place, Memory)
                compared += len(record.before[2]) // _BYTES_PER_ITEM if is_memory else len(record.before)
                if compared > _ITEMS_BEFORE_WARNING:
                    self.warnings[record.source] = (
                        f"{record.place.name!r} is large, and every call compares it to see whether it changed; "
                        "make it a Tensor or a read-only array, or take what you need from it outside the function"
                    )
                    return


def warn_once(messages: Mapping[Source, str], warned: set[Source]) -> None:
    """Give the warnings for the lines that are not yet in `warned`."""
    for source, message in messages.items():
        if source not in warned:
            warned.add(source)
            warnings.warn_explicit(f"to_static: {message}", RuntimeWarning, source.file, source.line)


def _tensors_used_as_keys(records: Collection[Record]) -> dict[int, Source]:
    """By id, with the line that reads the dict or set. The Variable that stands for an argument would not find it."""
    tables = [r for r in records if isinstance(r.place, Contents) and isinstance(r.place.holder, dict | set)]
    found = {}
    for table in tables:
        for part in nests.flatten([*table.before] if table.use is Use.READ else [])[0]:
            key = part() if isinstance(part, weakref.ref) else part
            if type(key) is Tensor:
                found[id(key)] = table.source
    return found


def _forget_traced_caches(reads: Reads) -> None:
    """Empty each `functools.cache` that holds a traced value, and take no other's growth for a change."""
    for cache in reads.caches:
        tables = [part for part in referents(cache) if type(part) is dict]
        if any(map(is_traced, objects_in([*referents(cache), *map(members, tables)], reads.outer))):
            cache.cache_clear()
        for table in tables:
            if (record := reads.records.get((id(table), Contents))) is not None:
                record.before = record.place.read()


def remove_traced_values(reads: Reads) -> None:
    """After a trace has failed, put back what was in each outer place that it left a traced value in."""
    for record in reversed(reads.records.values()):
        place = record.place
        if record.is_certain and not isinstance(place, Fact | Position | Memory):
            now = place.read()
            if not place.holds_same(now, record.before) and any(map(is_traced, objects_in([now], reads.outer))):
                place.write(record.before)
