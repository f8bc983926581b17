"""The program cache: from what a run asks for to a selection, and from its feeds' shapes to a plan."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

V = TypeVar("V")

MAX_SELECTIONS = 64
MAX_PLANS = 64


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    size: int


class LeastRecentlyUsed(Generic[V]):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: OrderedDict[Hashable, V] = OrderedDict()

    def get(self, key: Hashable) -> V | None:
        value = self.entries.get(key)
        if value is not None:
            self.entries.move_to_end(key)
        return value

    def put(self, key: Hashable, value: V) -> V:
        self.entries[key] = value
        if len(self.entries) > self.capacity:
            self.entries.popitem(last=False)
        return value
