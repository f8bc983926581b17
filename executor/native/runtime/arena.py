"""The memory that runs work in. An executor's plans share it, since only one of them runs in it at a time."""

from __future__ import annotations

import weakref

import numpy as np

from staticgraph.executor.arrays import aligned_empty

_MAX_SPARE_BYTES = 256 << 20


class Arenas:
    """The arenas that no run is using. Popping and appending are atomic, so threads need no lock."""

    def __init__(self) -> None:
        self.idle: list[np.ndarray] = []
        self._needs: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def register(self, template: object, size: int) -> None:
        """Note a new plan's need, and let go of arenas that only forgotten plans needed."""
        self._needs[template] = max(size, self._needs.get(template, 0))
        if any(arena.size > 2 * max(self._needs.values()) for arena in self.idle):
            self.idle.clear()

    def take(self, size: int, may_grow: bool) -> np.ndarray:
        """If later runs may need more, a new arena has room to spare. Pages that none reaches take no memory."""
        try:
            arena = self.idle.pop()
            if arena.size >= size:
                return arena
            del arena
        except IndexError:
            pass
        spare = min(size, _MAX_SPARE_BYTES) if may_grow else 0
        return aligned_empty((size + spare,), np.dtype("uint8"))
