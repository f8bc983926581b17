"""Where parameters and other state live between runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from staticgraph.errors import InvalidStateError, InvalidTypeError, InvalidValueError, UnknownNameError, suggest
from staticgraph.executor.arrays import aligned_copy, convert, read_array
from staticgraph.executor.device import DeviceCopies
from staticgraph.executor.locks import Guarded
from staticgraph.executor.packed import PackedWeights, Packing
from staticgraph.hints import hint_busy_class
from staticgraph.ir.dims import format_shape
from staticgraph.ir.dtypes import as_dtype
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Spec
from staticgraph.ops.operands import to_array


def _name_of(key: Any) -> str:
    if not isinstance(key, str | Variable):
        raise InvalidTypeError(f"scope: expected a name or a Variable, got {type(key).__name__}")
    return key if isinstance(key, str) else key.name


class Scope(Guarded, MutableMapping[str, np.ndarray]):
    """State by name. `scope[name]` reads a copy, and `scope[name] = array` writes."""

    __eq__, __hash__ = object.__eq__, object.__hash__
    fork_waits_seconds = 5.0

    def __init__(self) -> None:
        super().__init__()
        self._arrays: dict[str, np.ndarray] = {}
        self.device_copies = DeviceCopies(self._arrays)
        self.bindings: WeakKeyDictionary[Any, tuple[np.ndarray, ...]] = WeakKeyDictionary()  # each plan's arrays
        self.packed = PackedWeights(self._arrays, self.bindings.clear)
        self.owners: dict[str, int] = {}  # the family of the startup program that initialised a generated name
        self._undeclared: set[str] = set()  # written before any program said what dtype they have

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays themselves, which runs update in place. They are current until a run on a device.

        A run with rounded weights sees a change to one only if it was looked up here since the run before.
        """
        self.packed.may_replace = False
        if self.device_copies.values or self.packed.forms:
            with self.lock:
                self.device_copies.release_all()
                self.packed.release_all()
        return self._arrays

    def __getitem__(self, key: Any) -> np.ndarray:
        with self.lock:
            self.device_copies.download(name := self._known(key))
            return self.packed.copy(name)

    def __setitem__(self, key: Any, value: Any) -> None:
        name = _name_of(key)
        what = f"scope[{name!r}]"
        with self.lock:
            old = self._arrays.get(name)
            if old is None or name in self._undeclared:
                self.install({name: aligned_copy(to_array(read_array(value, what)))})
                self._undeclared.add(name)
                return
            array = convert(value, old.dtype, what)
            if array.shape != old.shape:
                raise InvalidValueError(
                    f"{what}: expected shape {format_shape(old.shape)}, got {format_shape(array.shape)}"
                )
            self._release(name)
            self._arrays[name][...] = array

    def __delitem__(self, key: Any) -> None:
        with self.lock:
            name = self._known(key)
            self.bindings.clear()
            self._release(name)
            del self._arrays[name]
            self.owners.pop(name, None)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str | Variable) and _name_of(key) in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._arrays))

    def __len__(self) -> int:
        return len(self._arrays)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Scope of {len(self)} arrays>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has arrays of its own, since runs update them in place."""
        with self.lock:
            return type(self), (), ({name: self[name] for name in self._arrays}, set(self._undeclared))

    def __setstate__(self, state: tuple[dict[str, np.ndarray], set[str]]) -> None:
        arrays, self._undeclared = state
        self._arrays.update({name: aligned_copy(array) for name, array in arrays.items()})

    def _known(self, key: Any) -> str:
        name = _name_of(key)
        if name not in self._arrays:
            raise UnknownNameError(
                f"the scope has no {name!r}{suggest(name, self._arrays) or '; run the startup program'}"
            )
        return name

    def _release(self, name: str) -> None:
        self.device_copies.release(name)
        self.packed.release(name)

    def install(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take these C-ordered, writable arrays as they are, all at once."""
        with self.lock:
            self.bindings.clear()
            for name in arrays:
                self._release(name)
            self._arrays.update(arrays)
            self._undeclared.difference_update(arrays)

    def holds(self, slot: Variable) -> bool:
        """Whether there is an array of exactly the slot's type."""
        array = self._arrays.get(slot.name)
        return array is not None and slot.name not in self._undeclared and (array.shape, array.dtype) == slot.spec

    def array_for(self, slot: Variable) -> np.ndarray:
        """The slot's own array, checked against its declared type. It is current until the next run."""
        with self.lock:
            self._check(slot)
            self.packed.release(slot.name)
            return self._arrays[slot.name]

    def readable(self, slot: Variable, packing: Packing | None) -> np.ndarray:
        """As `array_for`, for a plan that only reads the slot, and that can also read it with this packing."""
        self._check(slot)
        if packing is not None:
            return self.packed.pack(slot.name, packing)
        self.packed.restore(slot.name)
        return self._arrays[slot.name]

    def _check(self, slot: Variable) -> None:
        name = slot.name
        if name not in self._arrays:
            raise InvalidStateError(
                f"the {slot.kind} {name!r} is not initialised; run the startup program first, or load a checkpoint"
            )
        self.device_copies.release(name)
        array = self._arrays[name]
        if name in self._undeclared and array.shape == slot.shape:
            array = aligned_copy(convert(array, slot.dtype, f"scope[{name!r}]"))
            self.install({name: array})
        if array.shape != slot.shape or array.dtype != slot.dtype:
            found = Spec(array.shape, as_dtype(array.dtype))
            raise InvalidValueError(f"the {slot.kind} {name!r}: expected {slot.spec}, but the scope holds {found}")


hint_busy_class(Scope)
