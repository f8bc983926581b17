"""Addresses for stretches of memory that are each needed for a while. Addresses and lengths count some unit."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MAX_WASTE = 0.1  # of the most that is needed at once
_MAX_SEARCHED = 2000  # stretches, since each is held against all the others


@dataclass(eq=False)
class Stretch:
    length: int
    first: int  # the moments at which it is needed, both included
    last: int


def pack(stretches: Sequence[Stretch], is_large: bool) -> list[int]:
    """Where each starts. They come in the order of their first moments.

    Memory that was just given back is probably cached, so it is used again first, unless that wastes much of a lot.
    """
    starts = _in_order(stretches)
    if is_large and len(stretches) <= _MAX_SEARCHED and top(stretches, starts) > (1 + _MAX_WASTE) * _peak(stretches):
        return min(starts, _longest_first(stretches), key=lambda found: top(stretches, found))
    return starts


def top(stretches: Sequence[Stretch], starts: Sequence[int]) -> int:
    return max(start + stretch.length for stretch, start in zip(stretches, starts))


def _peak(stretches: Sequence[Stretch]) -> int:
    changes = sorted(change for s in stretches for change in ((s.first, s.length), (s.last + 1, -s.length)))
    return max(itertools.accumulate(change for _, change in changes))


def _in_order(stretches: Sequence[Stretch]) -> list[int]:
    heap, starts, moment = _Heap(), [], 0
    ending: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for stretch in stretches:
        for past in range(moment, stretch.first):
            for start, end in ending.pop(past, ()):
                heap.give_back(start, end)
        moment = stretch.first
        starts.append(heap.take(stretch.length) if stretch.length else 0)
        if stretch.length:
            ending[stretch.last].append((starts[-1], starts[-1] + stretch.length))
    return starts


def _longest_first(stretches: Sequence[Stretch]) -> list[int]:
    """Each goes as low as it can beside those already placed whose moments overlap its own."""
    lengths, firsts, lasts = np.array([(s.length, s.first, s.last) for s in stretches]).T
    starts = np.full(len(stretches), -1)
    for i in np.argsort(-lengths, kind="stable"):
        others = np.flatnonzero((starts >= 0) & (firsts <= lasts[i]) & (lasts >= firsts[i]))
        start = 0
        for low, length in sorted(zip(starts[others].tolist(), lengths[others].tolist())):
            if low - start >= lengths[i]:
                break
            start = max(start, low + length)
        starts[i] = start
    return starts.tolist()


class _Heap:
    def __init__(self) -> None:
        self.top = 0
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
