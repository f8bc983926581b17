"""Weights that no run changes, which a Scope keeps in the form that a back end's products read fastest.

An exact packed form takes the place of its array, so the weight is held once. Whatever else needs the array gets it
back first. A rounded form lies beside its array, and is dropped when that may change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from staticgraph.errors import OutOfMemoryError

_FIRST_WAIT = 2  # runs
_RUNS_THAT_REPAY = 64  # packing and unpacking


class Packing(Protocol):
    """A form of a weight. Equal packings give the same form."""

    @property
    def is_exact(self) -> bool:
        """Whether it can be undone. Products then give the same bits from either form."""

    def pack(self, array: np.ndarray) -> np.ndarray: ...

    def unpack(self, packed: np.ndarray) -> np.ndarray: ...


class PackedWeights:
    """Of a Scope's arrays, by name. Each method leaves them true if it is interrupted."""

    def __init__(self, arrays: dict[str, np.ndarray], unbind: Callable[[], None]) -> None:
        """`unbind` makes every plan look its arrays up again."""
        self._arrays, self._unbind = arrays, unbind
        self.forms: dict[str, tuple[Packing, np.ndarray]] = {}
        self.may_replace = True  # until something outside holds the arrays themselves
        self._runs, self._wait = 0, _FIRST_WAIT

    def count_run(self) -> None:
        """Exact forms wait for a few runs, and for four times as many whenever they were undone before they paid."""
        self._runs += 1
        if self._runs == self._wait:
            self._unbind()

    def has(self, name: str, packing: Packing | None) -> bool:
        return name in self.forms and self.forms[name][0] == packing

    def pack(self, name: str, packing: Packing) -> np.ndarray:
        """What a plan that takes this form is to read: the form or, if it is not yet due, the array."""
        if self.has(name, packing):
            return self.forms[name][1]
        self.release(name)
        array = self._arrays[name]
        if packing.is_exact and not (self.may_replace and self._runs >= self._wait):
            return array
        try:
            packed = packing.pack(array)
        except MemoryError:
            raise OutOfMemoryError(f"there is no memory left to pack the weight {name!r} in") from None
        self._unbind()
        self.forms[name] = packing, packed
        if packing.is_exact:  # only its type stays
            self._arrays[name] = np.broadcast_to(array.dtype.type(np.nan), array.shape)
        return packed

    def _is_replaced(self, name: str) -> bool:
        return name in self.forms and self.forms[name][0].is_exact

    def copy(self, name: str) -> np.ndarray:
        if not self._is_replaced(name):
            return self._arrays[name].copy()
        packing, packed = self.forms[name]
        return packing.unpack(packed).reshape(self._arrays[name].shape)

    def restore(self, name: str) -> None:
        """Before the Scope's array is read."""
        if self._is_replaced(name):
            self.release(name)

    def release(self, name: str) -> None:
        """Before the Scope's array may be written or replaced."""
        if name not in self.forms:
            return
        self._unbind()
        if self._is_replaced(name):
            if self._runs >= self._wait:
                has_paid = self._runs - self._wait >= _RUNS_THAT_REPAY
                self._runs, self._wait = 0, _FIRST_WAIT if has_paid else 4 * self._wait
            self._arrays[name] = self.copy(name)
        del self.forms[name]

    def release_all(self) -> None:
        for name in list(self.forms):
            self.release(name)
