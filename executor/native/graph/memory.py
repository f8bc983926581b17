"""Placing a region's temporaries in its frame, so that those which are never alive together share memory."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from staticgraph.executor.arrays import ALIGNMENT
from staticgraph.executor.native.graph.nodes import Buffer
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.graph.stretches import Stretch, pack, top
from staticgraph.ir.extents import Extent, chosen, common_factor, typical

if TYPE_CHECKING:
    from staticgraph.executor.native.graph.schedule import Task

_PAGE = 4096
_UNITS = 256  # about how many a buffer of an open size is measured in
_MIN_ODD_UNITS = 32
_LARGE_BYTES = 4 << 20  # of one buffer, from which the frame's size matters more than what is cached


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


def place_buffers(region: Region) -> None:
    """Open sizes cannot be compared, so the buffers of each unit are packed by themselves."""
    for unit, stretch_of in _stretches(region).items():
        stretches = list(dict.fromkeys(stretch_of.values()))
        is_large = max(stretch.length for stretch in stretches) * typical(unit) >= _LARGE_BYTES
        starts = pack(stretches, is_large)
        start_of = dict(zip(stretches, starts))
        for buffer, stretch in stretch_of.items():
            buffer.offset = region.frame.size + start_of[stretch] * unit
        region.frame.size += top(stretches, starts) * unit


def _stretches(region: Region) -> dict[int, dict[Buffer, Stretch]]:
    """By unit, what each temporary needs, counted in tasks. One that is written over another shares its stretch."""
    foreign = {node.buffer for node in region.nodes if node.op == "input"}.union(old for _, old in region.overwrites)
    last_use: dict[Buffer, int] = {}
    writers: dict[Buffer, int] = defaultdict(int)
    for moment, task in enumerate(region.tasks):
        last_use.update(dict.fromkeys([*task.reads, *task.writes, *task.temporaries], moment))
        for buffer in task.writes:
            writers[buffer] += 1
    found: dict[int, dict[Buffer, Stretch]] = defaultdict(dict)
    largest = 0
    placed: set[Buffer] = set()
    for moment, task in enumerate(region.tasks):
        dying = [buffer for buffer in task.reads if buffer in placed and last_use[buffer] == moment]
        for buffer in [*task.writes, *task.temporaries]:
            if buffer.is_placed or buffer in foreign:
                continue
            # Writing over an operand that is no longer needed keeps the working set small.
            reused = next((old for old in dying if old.size == buffer.size and _may_reuse(task, old, buffer)), None)
            unit, length = _measure(buffer.size)
            if reused is not None and writers[buffer] == 1:
                dying.remove(reused)
                found[unit][buffer] = found[unit][reused]
                found[unit][buffer].last = last_use[buffer]
            else:
                found[unit][buffer] = Stretch(length, moment, last_use[buffer])
            buffer.parent = region.frame
            placed.add(buffer)
            if typical(buffer.size) > largest:
                largest, region.frame.origin = typical(buffer.size), buffer.origin
    return found


def _may_reuse(task: Task, old: Buffer, new: Buffer) -> bool:
    return old not in task.writes and new in task.writes and task.may_overwrite(old, new)
