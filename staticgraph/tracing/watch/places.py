"""The places in which Python keeps state, each of which can be read, compared and put back."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import io
import operator
import queue
import random
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from staticgraph.errors import UnsupportedError

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
PLAIN = (bool, int, float, complex, str, bytes, range, np.generic, enum.Enum, type(None), type(MISSING))
COLLECTIONS = (collections.OrderedDict, dict, list, set, collections.deque)  # a subclass before its base
IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE: a class that is written in C
_RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_LIBRARIES = frozenset({"staticgraph", "numpy", "scipy", *sys.stdlib_module_names})


def is_users(module: Any) -> bool:
    """Whether the module of this name is anything but staticgraph, NumPy, SciPy and the standard library."""
    return str(module).partition(".")[0] not in _LIBRARIES and not str(module).startswith("namedtuple_")


def is_same(a: Any, b: Any) -> bool:
    """Whether no code could tell the two apart, other than by `is` on immutable values."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same, a, b)))
    if isinstance(a, np.generic):
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()
    if isinstance(a, float | complex | range):
        return repr(a) == repr(b)  # 0.0 is not -0.0, and NaN is NaN
    return type(a) in (int, str, bytes) and a == b


def attributes_of(item: Any) -> dict[str, Any] | None:
    """The object's own `__dict__`, without running a `__getattr__` of the user's."""
    if isinstance(item, type) or not any("__dict__" in vars(kind) for kind in type(item).__mro__):
        found = getattr(item, "__dict__", None) if type(item).__module__ in ("_thread", "builtins", "weakref") else None
    else:
        found = item.__dict__
    return found if isinstance(found, dict) else None


class Place:
    """`read()` gives what it holds now. Two places with one `id` are the same place."""

    read: Callable[[], Any]

    def __init__(self, holder: Any, key: Hashable, name: str) -> None:
        self.holder, self.key, self.name, self.id = holder, key, name, (id(holder), key)
        self.owner: Any = None  # the object whose attribute it is

    def __str__(self) -> str:
        if self.owner is None:
            return f"what is in {self.name!r}" if isinstance(self, Contents | Memory) else repr(self.name)
        owner = getattr(self.owner, "__name__", "") if isinstance(self.owner, type | types.ModuleType) else ""
        return f"the attribute {self.name!r} of {owner or f'a {type(self.owner).__name__}'}"

    def write(self, value: Any) -> None:
        raise UnsupportedError(f"to_static: {self.name!r} cannot change where a Tensor decides")

    def holds_same(self, a: Any, b: Any) -> bool:
        return is_same(a, b)

    def is_sole_holder(self) -> bool:
        """Whether nothing else refers to what it holds."""
        return sys.getrefcount(self.read()) == 2


class Fact(Place):
    """Something about an object that is not stored by name, such as its class or its number of attributes."""

    def __init__(self, holder: Any, name: str, read: Callable[[], Any]) -> None:
        super().__init__(holder, (Fact, name), name)
        self.read = read


class Entry(Place):
    """An item of a dict: a global, an attribute of an instance, or one of the user's own."""

    def __init__(self, holder: dict[Any, Any], key: Hashable, owner: Any = None) -> None:
        super().__init__(holder, key, str(key))
        self.owner = owner
        self.read = functools.partial(dict.get, holder, key, MISSING)

    def write(self, value: Any) -> None:
        if value is MISSING:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


class Attribute(Place):
    """An attribute of a class, or one in an instance's `__slots__`."""

    def __init__(self, holder: Any, name: str) -> None:
        super().__init__(holder, name, name)
        self.owner, is_class = holder, isinstance(holder, type)
        self.base: Any = type if is_class else object
        self.read = functools.partial(vars(holder).get, name, MISSING) if is_class else self._read_slot

    def _read_slot(self) -> Any:
        try:
            return object.__getattribute__(self.holder, self.name)
        except AttributeError:
            return MISSING

    def write(self, value: Any) -> None:
        if value is not MISSING:
            self.base.__setattr__(self.holder, self.name, value)
        elif self.read() is not MISSING:
            self.base.__delattr__(self.holder, self.name)


class Cell(Place):
    """A variable that functions share."""

    def __init__(self, cell: types.CellType, name: str) -> None:
        super().__init__(cell, Cell, name)

    def read(self) -> Any:
        try:
            return self.holder.cell_contents
        except ValueError:
            return MISSING

    def write(self, value: Any) -> None:
        self.holder.cell_contents = value
        if value is MISSING:
            del self.holder.cell_contents


class Contents(Place):
    """All that a list, dict, set or deque holds, as a plain list or dict. A subclass's methods are not called."""

    def __init__(self, holder: Any, name: str) -> None:
        super().__init__(holder, Contents, name)
        self.base: Any = next(kind for kind in COLLECTIONS if isinstance(holder, kind))

    def read(self) -> Any:
        if isinstance(self.holder, dict):
            return dict(self.base.items(self.holder))
        return list(self.base.__iter__(self.holder))

    def write(self, value: Any) -> None:
        self.base.clear(self.holder)
        (self.base.update if isinstance(self.holder, dict | set) else self.base.extend)(self.holder, value)

    def holds_same(self, a: Any, b: Any) -> bool:
        return is_same(members(a), members(b))


def members(contents: Any) -> tuple[Any, ...]:
    """The objects in a plain list or dict, keys included."""
    return (*contents, *contents.values()) if isinstance(contents, dict) else tuple(contents)


class Memory(Place):
    """The elements of an array, a bytearray or any other buffer."""

    def __init__(self, holder: Any, name: str) -> None:
        super().__init__(holder, Memory, name)

    def array(self) -> np.ndarray:
        try:
            return np.asarray(self.holder if isinstance(self.holder, np.ndarray) else memoryview(self.holder))
        except (ValueError, NotImplementedError):  # a format that NumPy lacks, such as a pointer's
            return np.frombuffer(self.holder, "uint8")

    def read(self) -> Any:
        array = self.array()
        return array.dtype, array.shape, tuple(array.flat) if array.dtype.hasobject else array.tobytes()

    def write(self, value: Any) -> None:
        (dtype, shape, elements), array = value, self.array()
        if array.shape != shape:
            super().write(value)
        array.flat[:] = elements if dtype.hasobject else np.frombuffer(elements, dtype)

    def holds_same(self, a: Any, b: Any) -> bool:
        return a[:2] == b[:2] and is_same(a[2], b[2])


def c_base(kind: type) -> type:
    """The nearest of its bases that is written in C, and so may keep state that is no attribute."""
    return next(
        base for base in kind.__mro__ if base.__flags__ & IMMUTABLE_TYPE or base.__module__ == "pybind11_builtins"
    )


def is_writable_buffer(item: Any) -> bool:
    """Whether it has elements that can be written, if only through the array that it is a view of."""
    while isinstance(item, np.ndarray):
        if item.flags.writeable:
            return True
        item = item.base
    if isinstance(item, PLAIN) or c_base(type(item)) is object:
        return False
    try:
        return not memoryview(item).readonly
    except (TypeError, ValueError):
        return False


class Position(Place):
    """How far an iterator, a file or a random generator has come. It cannot be put back."""

    def __init__(self, holder: Any, name: str) -> None:
        super().__init__(holder, Position, name)
        # Otherwise it may have advanced though it reads the same.
        self.is_exact = isinstance(holder, (*_RANDOM_GENERATORS, io.IOBase)) or hasattr(holder, "__length_hint__")

    def read(self) -> Any:
        return _position(self.holder)

    def write(self, value: Any) -> None:
        raise UnsupportedError(f"to_static: the iterator {self.name!r} cannot advance where a Tensor decides")


def has_position(item: Any) -> bool:
    """An iterator of the user's own class has none: its attributes are its state."""
    if type(item) in weakref.ProxyTypes:  # which have every special method
        return False
    if isinstance(item, io.IOBase):
        return not item.closed and item.readable() and not item.isatty()
    return isinstance(item, (*_RANDOM_GENERATORS, queue.SimpleQueue)) or (
        isinstance(item, Iterator) and not is_users(type(item).__module__)
    )


def _position(item: Any) -> Any:
    if isinstance(item, random.Random):
        return random.Random.getstate(item)
    if isinstance(item, _RANDOM_GENERATORS):
        source: Any = getattr(item, "bit_generator", item)
        state = source.get_state(False) if hasattr(source, "get_state") else source.state
        with np.printoptions(threshold=sys.maxsize):
            return repr(state)
    frame = getattr(item, "gi_frame", None)
    if frame is not None:
        return (frame.f_lasti, *frame.f_locals.values())
    with contextlib.suppress(Exception):  # a text file that is being iterated will not tell
        if isinstance(item, io.IOBase):
            return item.tell()
        return (operator.length_hint(item), repr(item), *map(_position, filter(has_position, referents(item))))
    return object() if isinstance(item, io.IOBase) else None


def referents(item: Any) -> list[Any]:
    """What an object that is written in C holds: a partial's arguments, a property's getter, a view's dict."""
    if isinstance(item, weakref.ref):
        return [item()]
    if isinstance(item, contextvars.ContextVar):
        return [item.get(None)]
    return [part for part in gc.get_referents(item) if not isinstance(part, type) and part is not attributes_of(item)]
