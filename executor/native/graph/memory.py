"""Placing a region's temporaries in its frame, so that those which are never alive together share memory."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import TYPE_CHECKING

from staticgraph.executor.arrays import ALIGNMENT
from staticgraph.executor.native.graph.nodes import Buffer
from staticgraph.executor.native.graph.region import Region
from staticgraph.ir.extents import Extent, chosen, common_factor, typical

if TYPE_CHECKING:
    from staticgraph.executor.native.graph.schedule import Task

_PAGE = 4096
_UNITS = 256  # about how many a buffer of an open size is measured in
_MIN_ODD_UNITS = 32


def padded(size: int) -> int:
    """Whole cache lines; and an odd number of them, so that equal arrays do not all fall in the same cache sets."""
    size = -(-size // ALIGNMENT) * ALIGNMENT
    return size | ALIGNMENT if size >= _PAGE else size


def _measure(size: int) -> tuple[int, int]:
    """A unit, and how many times that a buffer takes. The unit is 1, or else open and in step with the size."""
    if not isinstance(size, Extent):
        return 1, padded(size)
    factor = common_factor(size)
    count = size // factor
    grain = 1 << (typical(count) // _UNITS).bit_length()
    units = chosen(_units, count, grain) if typical(count) >= _MIN_ODD_UNITS else count
    each = -(-factor * grain // ALIGNMENT) * ALIGNMENT
    return units, each | ALIGNMENT if each >= _PAGE // 4 else each


def _units(count: int, grain: int) -> int:
    """An odd number, for the same reason as in `padded`."""
    return -(-count // grain) | 1


class _Heap:
    """Its addresses count units. Open sizes cannot be compared, so each unit has a heap of its own."""

    def __init__(self) -> None:
        self.top = 0
        self.starts: dict[Buffer, int] = {}
        self.holes: list[tuple[int, int]] = []  # (start, end), in order

    def take(self, size: int) -> int:
        fitting = [(end - start, i) for i, (start, end) in enumerate(self.holes) if end - start >= size]
        if not fitting:
            start = self.holes.pop()[0] if self.holes and self.holes[-1][1] == self.top else self.top
            self.top = start + size
            return start
        i = min(fitting)[1]
        start, end = self.holes[i]
        self.holes[i : i + 1] = [(start + size, end)] if start + size < end else []
        return start

    def give_back(self, start: int, end: int) -> None:
        i = bisect.bisect(self.holes, (start, end))
        if i < len(self.holes) and self.holes[i][0] == end:
            end = self.holes.pop(i)[1]
        if i and self.holes[i - 1][1] == start:
            i -= 1
            start = self.holes.pop(i)[0]
        self.holes.insert(i, (start, end))


def place_buffers(region: Region) -> None:
    foreign = {node.buffer for node in region.nodes if node.op == "input"}.union(old for _, old in region.overwrites)
    last_use: dict[Buffer, Task] = {}
    writers: dict[Buffer, int] = defaultdict(int)
    for task in region.tasks:
        last_use.update(dict.fromkeys([*task.reads, *task.writes, *task.temporaries], task))
        for buffer in task.writes:
            writers[buffer] += 1
    heaps: dict[int, _Heap] = defaultdict(_Heap)
    largest = 0
    live: set[Buffer] = set()
    for task in region.tasks:
        dying = [buffer for buffer in task.reads if buffer in live and last_use[buffer] is task]
        for buffer in [*task.writes, *task.temporaries]:
            if buffer.is_placed or buffer in foreign:
                continue
            # Writing over an operand that is no longer needed keeps the working set small.
            reused = next((old for old in dying if old.size == buffer.size and _may_reuse(task, old, buffer)), None)
            unit, length = _measure(buffer.size)
            heap = heaps[unit]
            if reused is not None and writers[buffer] == 1:
                dying.remove(reused)
                live.remove(reused)
                heap.starts[buffer] = heap.starts[reused]
            else:
                heap.starts[buffer] = heap.take(length) if length else 0
            buffer.parent = region.frame
            live.add(buffer)
            if typical(buffer.size) > largest:
                largest, region.frame.origin = typical(buffer.size), buffer.origin
        for buffer in [*dying, *task.writes, *task.temporaries]:
            if buffer in live and last_use[buffer] is task:
                live.remove(buffer)
                unit, length = _measure(buffer.size)
                if length:
                    heaps[unit].give_back(heaps[unit].starts[buffer], heaps[unit].starts[buffer] + length)
    for unit, heap in heaps.items():
        for buffer, start in heap.starts.items():
            buffer.offset = region.frame.size + start * unit
        region.frame.size += heap.top * unit


def _may_reuse(task: Task, old: Buffer, new: Buffer) -> bool:
    return old not in task.writes and new in task.writes and task.may_overwrite(old, new)
