"""The log of a trace: each place outside it that its code used, with what that held before the trace changed it.

An object is *outer* once it has been found in such a place. Everything else was made by the trace.
"""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import enum
import functools
import operator
import os
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any

from staticgraph.errors import Source, user_source
from staticgraph.ir.dims import Dim, RealDim
from staticgraph.ir.value import Value
from staticgraph.nn.layer import Layer
from staticgraph.tracing.watch.places import (
    COLLECTIONS,
    IMMUTABLE_TYPE,
    MISSING,
    PLAIN,
    Attribute,
    Cell,
    Contents,
    Entry,
    Fact,
    Memory,
    Place,
    Position,
    attributes_of,
    c_base,
    has_position,
    is_users,
    is_writable_buffer,
    members,
    referents,
)

CACHED_FUNCTION = type(functools.cache(len))
_CODE_AND_DEFAULTS = ("__code__", "__defaults__", "__kwdefaults__")
_C_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_HIDING_STATE = ("_hashlib", "_blake2", "_md5", "_sha1", "_sha2", "_sha3", "zlib", "_bz2", "_lzma", "_csv")
_WRAPPED = ("__wrapped__", "_layer")  # where a wrapper keeps what it forwards to


class Use(enum.IntEnum):
    """What code does with a place. A later member implies the earlier ones."""

    NONE = 0
    WRITE = 1
    TALLY = 2  # `n += 1` or `log.append(v)`, which tells the code nothing about what was there
    PASS = 3  # read only to get at one attribute or item, which is reported next
    READ = 4


@dataclasses.dataclass
class Record:
    place: Place
    before: Any
    use: Use
    source: Source
    is_certain: bool = True  # False if the holder may have been made by the trace
    is_sole_holder: bool = False  # nothing but the place referred to `before`


class Reads:
    def __init__(self) -> None:
        self.records: dict[Any, Record] = {}
        self.outer: dict[int, Any] = {}
        self.made: dict[int, Any] = {}  # instances whose `__init__` the trace ran
        self.warnings: dict[Source, str] = {}
        self.unrepeatable: str | None = None  # what the trace did that no program can do again
        self.caches: list[Any] = []
        self.functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)  # by the id of their code
        self.has_run: dict[int, types.CodeType] = {}
        self.names: dict[str, Source] = {}  # attributes that unconverted code read, of an object that is not known
        self.line: Source | None = None  # stands in for the running line while the hook looks ahead
        self.is_conditional = False  # in a block that a Tensor may skip, which leaves a written place as it was
        self._depth: dict[int, Use] = {}  # how far each outer object has been looked into
        self._first_names: dict[int, str] = {}  # of outer objects, for messages
        self._entries: dict[int, list[Record]] = collections.defaultdict(list)  # by the id of their dict
        self._pending: collections.deque[tuple[Any, Use, str]] = collections.deque()
        self.reach(os.environ, Use.NONE)

    def is_outer(self, item: Any) -> bool:
        return id(item) in self.outer

    def held_now(self) -> list[Any]:
        """What is now in the outer places that the trace used."""
        places = [record.place for record in self.records.values() if record.use is not Use.NONE]
        return [place.read() for place in places if not isinstance(place, Fact | Memory | Position)]

    def note(self, place: Place, use: Use, is_certain: bool = True) -> Any:
        """Log a use of the place. Gives what it held at first."""
        use = Use.READ if self.is_conditional and use is not Use.NONE else use
        record = self.records.get(place.id)
        if record is None:
            is_sole_holder = place.is_sole_holder()
            record = Record(place, place.read(), Use.NONE, self.line or user_source(), is_certain, is_sole_holder)
            self.records[place.id] = record
            if isinstance(place, Entry):
                self._entries[id(place.holder)].append(record)
        elif record.use is Use.WRITE and not place.holds_same(place.read(), record.before):
            return MISSING  # overwritten, so what it held no longer matters
        record.is_certain |= is_certain
        if use is Use.TALLY > record.use:
            record.source = self.line or user_source()
        record.use = Use.READ if (record.use, use) == (Use.TALLY, Use.WRITE) else max(record.use, use)
        is_opaque = isinstance(place, Contents | Memory | Position) or (isinstance(place, Fact) and use is Use.PASS)
        if is_certain and not is_opaque:
            self.reach(record.before, use if use in (Use.TALLY, Use.READ) else Use.NONE, place.name)
        return record.before

    def reach(self, item: Any, use: Use = Use.READ, name: str = "a module") -> None:
        """Take `item` for outer. `use` is what may be done with its contents."""
        self._pending.append((item, use, name))
        if len(self._pending) > 1:  # an outer call is working through the queue, so deep nests need no deep stack
            return
        try:
            while self._pending:
                self._look_into(*self._pending[0])
                self._pending.popleft()
        finally:
            self._pending.clear()

    def _look_into(self, item: Any, use: Use, name: str) -> None:
        if type(item) in PLAIN or self._depth.get(id(item), -1) >= use:
            return
        is_new = not self.is_outer(item)
        self.outer[id(item)], self._depth[id(item)] = item, use
        name = self._first_names.setdefault(id(item), name)
        if isinstance(item, Value):
            return
        if is_new:
            self._meet(item, name)
        if isinstance(item, COLLECTIONS):
            self._look_into_collection(item, use, name)
        elif use is Use.NONE:
            return
        elif isinstance(item, tuple | frozenset):
            self._reach_all((tuple if isinstance(item, tuple) else frozenset).__iter__(item), name)  # type: ignore[arg-type]
        elif is_writable_buffer(item):
            elements = self.note(Memory(item, name), Use.READ)[2]
            self._reach_all(elements if isinstance(elements, tuple) else (), name)
        elif isinstance(item, types.SimpleNamespace) and use is Use.READ:  # it is shown and compared in C, like a dict
            self.reach(vars(item), Use.READ, name)
        elif has_position(item):
            self.note(Position(item, name), Use.READ)

    def _look_into_collection(self, item: Any, use: Use, name: str) -> None:
        before = self.note(Contents(item, name), use)
        if use is Use.READ:
            self._reach_all(members(before), name)
            for record in list(self._entries.get(id(item), ())):
                self.note(record.place, Use.READ)

    def _reach_all(self, items: Iterable[Any], name: str) -> None:
        for item in items:
            if type(item) not in PLAIN:
                self.reach(item, Use.READ, name)

    def _meet(self, item: Any, name: str) -> None:
        """Log what Python uses without any code naming it: the class, and what a wrapper or a function holds."""
        if isinstance(item, types.FunctionType):
            self.outer.update((id(cell), cell) for cell in item.__closure__ or ())
            self.functions[id(item.__code__)].append(item)
            if id(item.__code__) in self.has_run:
                self.note_function(item)
        elif isinstance(item, type):
            self._note_methods(item)
        elif isinstance(item, types.ModuleType):
            self.outer[id(vars(item))] = vars(item)
        elif isinstance(item, CACHED_FUNCTION):
            self.caches.append(item)
            self._reach_all(referents(item), name)
        elif isinstance(item, operator.attrgetter | operator.methodcaller):
            self.note_names_in(repr(item))
        elif isinstance(item, functools.partial) and item.func in (getattr, hasattr):
            self.note_names_in(" ".join(part for part in item.args if type(part) is str))
            self._reach_all(item.args, name)
        elif isinstance(item, contextvars.ContextVar):
            self.note(Fact(item, name, functools.partial(item.get, MISSING)), Use.READ)
        elif not type(item).__flags__ & IMMUTABLE_TYPE or isinstance(item, types.SimpleNamespace):
            self.note(Fact(item, "__class__", functools.partial(type, item)), Use.READ)
        elif not isinstance(item, (*COLLECTIONS, tuple, frozenset, types.GeneratorType, types.FrameType)):
            self._reach_all(referents(item), name)
        if isinstance(item, collections.defaultdict):
            self._note_field(item, "default_factory")
        module = c_base(type(item)).__module__
        if (is_users(module) or module in _HIDING_STATE) and not callable(item) and not is_writable_buffer(item):
            self.cannot_watch(f"what is in {name!r}, a {type(item).__name__},")
        for wrapped in _WRAPPED:
            if wrapped in (attributes_of(item) or ()) and not isinstance(item, types.FunctionType):
                self._note_attribute(item, wrapped, Use.READ)
        for attribute, source in self.names.items():
            self._note_named(item, attribute, source)

    def _note_methods(self, kind: type) -> None:
        if kind.__flags__ & IMMUTABLE_TYPE:
            return
        self._reach_all([*kind.__mro__[1:], type(kind)], kind.__name__)
        if not is_users(kind.__module__) and not kind.__module__.startswith("staticgraph."):
            return
        self.note(Fact(kind, "__mro__", lambda: kind.__mro__), Use.READ)
        own = vars(kind)  # copying an instance adds `__slotnames__`
        self.note(Fact(kind, "__dict__", lambda: len(own) - ("__slotnames__" in own)), Use.READ)
        for name, member in list(vars(kind).items()):
            is_method = callable(member) or isinstance(member, property | classmethod)
            if is_method and (is_users(kind.__module__) or name.startswith("__")):
                self.note(Attribute(kind, name), Use.READ)

    def run(self, code: types.CodeType) -> None:
        """Log that the outer functions with this code may have been called."""
        if id(code) not in self.has_run:
            self.has_run[id(code)] = code
            for function in list(self.functions.get(id(code), ())):
                self.note_function(function)

    def note_function(self, function: types.FunctionType) -> None:
        for name in _CODE_AND_DEFAULTS:
            if name == "__code__" or getattr(function, name):
                self.note(Fact(function, name, functools.partial(getattr, function, name)), Use.READ)

    def note_cell(self, cell: types.CellType, name: str, use: Use) -> Any:
        return self.note(Cell(cell, name), use) if self.is_outer(cell) else MISSING

    def note_global(self, space: dict[str, Any], name: str, use: Use) -> Any:
        self.outer[id(space)] = space
        return self.note(Entry(space, name), use)

    def note_item(self, holder: Any, key: Any, use: Use) -> None:
        if not self.is_outer(holder):
            return
        if type(holder) is dict and type(key) in (str, int):
            self.note(Entry(holder, key), use)
        else:
            self.reach(holder, Use.TALLY if use is Use.TALLY else Use.READ)

    def note_attribute(self, holder: Any, name: str, use: Use) -> None:
        """Log a use of `holder.name` by code that says which object it means."""
        if isinstance(holder, super):
            holder = holder.__self__  # type: ignore[attr-defined]
        if isinstance(holder, types.ModuleType):
            self.reach(holder, Use.NONE)
            if not is_users(holder.__name__):
                getattr(holder, name, None)  # a library's lazy import is no change
        if issubclass(type(holder), Value | Dim | RealDim) or id(holder) in self.made:
            return
        if self.is_outer(holder):
            if not isinstance(holder, types.SimpleNamespace) or name.startswith("__"):
                self.reach(holder, Use.TALLY if use is Use.TALLY else Use.READ)
            if name in ("__getattribute__", "__getstate__", "__reduce_ex__"):
                self.note_all_attributes(holder)
        self._note_attribute(holder, name, use)

    def _note_attribute(self, holder: Any, name: str, use: Use) -> list[Any]:
        """Log every place in which Python looks for the attribute, and give what they hold."""
        if name in getattr(type(holder), "_not_watched", ()):
            return []
        is_outer, own, found = self.is_outer(holder), attributes_of(holder), []
        if own is not None and not isinstance(holder, Value):
            if is_outer and not isinstance(holder, types.ModuleType):
                self.note(Fact(holder, "__dict__", functools.partial(getattr, holder, "__dict__")), Use.PASS)
            found.append(self.note(Entry(own, name, holder), use, is_outer))
            if name == "__dict__" and is_outer:
                self.reach(own, Use.READ if use is Use.READ else Use.NONE, f"vars({type(holder).__name__})")
        for kind in (*holder.__mro__, *type(holder).__mro__) if isinstance(holder, type) else type(holder).__mro__:
            member = vars(kind).get(name, MISSING)
            if kind.__flags__ & IMMUTABLE_TYPE:
                if is_outer and isinstance(member, _C_FIELDS):
                    self._note_field(holder, name)
                continue
            if member is MISSING and kind is not holder:
                continue  # a class's own size tells when it gains a member
            if isinstance(member, types.MemberDescriptorType) and not isinstance(holder, type):
                found.append(self.note(Attribute(holder, name), use, is_outer))
            else:
                class_use = use if kind is holder or use is not Use.WRITE else Use.PASS
                found.append(self.note(Attribute(kind, name), class_use, is_outer or self.is_outer(kind)))
        if own is not None and name not in own and name not in _WRAPPED:
            for wrapped in [own[key] for key in _WRAPPED if key in own]:
                found += self._note_attribute(wrapped, name, use)
        return [value for value in found if value is not MISSING]

    def _note_field(self, holder: Any, name: str) -> None:
        """An attribute that is kept in C, unless each read makes a new object, as an array's `T` does."""
        place = Fact(holder, name, functools.partial(getattr, holder, name, MISSING))
        if name not in ("__class__", "__dict__") and place.holds_same(place.read(), place.read()):
            self.note(place, Use.READ)

    def note_names(self, names: Mapping[str, Source]) -> None:
        """Log reads of these attributes of every outer object, those that are met later included."""
        for name, source in names.items():
            if name not in self.names:
                self.names[name] = source
                for item in list(self.outer.values()):
                    self._note_named(item, name, source)

    def note_names_in(self, text: str) -> None:
        """`attrgetter("a.b")` and `"{0.a}".format` read attributes in C."""
        self.note_names(dict.fromkeys(re.findall(r"\w+", text), self.line or user_source()))

    def _note_named(self, item: Any, name: str, source: Source) -> None:
        if _has_attribute(item, name):
            line, self.line = self.line, source
            self._note_attribute(item, name, Use.READ)
            self.line = line

    def follow(self, roots: Iterable[Any], uses: Mapping[str, Use], is_reflective: bool = False) -> None:
        """Log the uses of these attributes, of the roots and of all that they lead to.

        Reflective code may use any attribute of those objects, and may ask which they have.
        """
        pending, seen = list(roots), set()
        while pending:
            item = pending.pop()
            if id(item) in seen or not self.is_outer(item) or isinstance(item, Value):
                continue
            seen.add(id(item))
            if isinstance(item, (*COLLECTIONS, tuple)):
                record = self.records.get((id(item), Contents))
                pending += item if isinstance(item, tuple) else members(record.before) if record else ()
            for name, use in uses.items():
                if _has_attribute(item, name) or (use is Use.WRITE and attributes_of(item) is not None):
                    pending += self._note_attribute(item, name, use)
            if is_reflective:
                self.note_all_attributes(item)

    def note_all_attributes(self, item: Any) -> None:
        if isinstance(item, types.ModuleType) and not is_users(item.__name__):
            return
        if type(item).__module__.startswith("staticgraph.") and not isinstance(item, Layer):
            return
        own = attributes_of(item)
        if own is not None:
            self.reach(
                own, Use.NONE if isinstance(item, types.ModuleType) else Use.READ, f"vars({type(item).__name__})"
            )
        kinds = item.__mro__ if isinstance(item, type) else type(item).__mro__
        inherited = [name for kind in kinds if is_users(kind.__module__) for name in vars(kind)]
        for name in [*(own or ()), *inherited]:
            if isinstance(name, str) and not name.startswith(("__", "_abc_")):
                self._note_attribute(item, name, Use.READ)

    def note_everything(self) -> None:
        """Log all the state of the instances that have been met, and of those that they hold."""
        seen: set[int] = set()
        while pending := [item for key, item in self.outer.items() if key not in seen]:
            seen.update(map(id, pending))
            for item in pending:
                if not isinstance(item, Value | type | types.ModuleType | types.FunctionType):
                    self.note_all_attributes(item)

    def note_size(self, item: Any) -> None:
        """Log how many attributes the object has, for code that may look for one that it lacks."""
        if self.is_outer(item) and (own := attributes_of(item)) is not None:
            self.note(Fact(own, "__dict__", own.__len__), Use.READ)

    def cannot_watch(self, what: str, source: Source | None = None) -> None:
        message = f"{what} cannot be watched, so later calls keep what this one saw; pass the value in as a Tensor"
        self.warnings.setdefault(source or self.line or user_source(), message)


def _has_attribute(item: Any, name: str) -> bool:
    if name in (attributes_of(item) or ()):
        return True
    kinds = item.__mro__ if isinstance(item, type) else type(item).__mro__
    return any(name in vars(kind) and not kind.__flags__ & IMMUTABLE_TYPE for kind in kinds)
