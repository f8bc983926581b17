"""All the state that some objects lead to, and what it held at one moment."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

from staticgraph.autodiff.rows import RowSparse
from staticgraph.eager.tensor import Tensor
from staticgraph.ir.dims import Dim, RealDim
from staticgraph.ir.value import Value
from staticgraph.nn.layer import Layer
from staticgraph.tracing.watch.mentions import mentions_of
from staticgraph.tracing.watch.places import (
    COLLECTIONS,
    PLAIN,
    Attribute,
    Cell,
    Contents,
    Entry,
    Memory,
    Place,
    Position,
    attributes_of,
    has_position,
    is_users,
    is_writable_buffer,
    members,
    referents,
)

_HOLDERS = (types.MethodType, types.BuiltinMethodType, functools.partial, property, staticmethod, classmethod)
_OPAQUE_MODULES = ("staticgraph.", "logging", "threading")


def is_traced(item: Any) -> bool:
    """Whether it stands for a value that only a run knows."""
    return issubclass(type(item), Value | Dim | RealDim) and type(item) is not Tensor


@functools.lru_cache(4096)
def _global_names(code: types.CodeType) -> list[str]:
    """The globals that the code, or a function in it, reads or writes."""
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _global_names(part)]
    return sorted({*mentions_of(code).globals, *inner})


def places_in(item: Any, name: str) -> list[Place]:
    """The places that belong to the object itself."""
    if isinstance(item, types.FunctionType):
        module = str(item.__globals__.get("__name__"))
        cells = [Cell(cell, name) for name, cell in zip(item.__code__.co_freevars, item.__closure__ or ())]
        if not is_users(module):  # only the closures in which converted code hands its blocks on
            return list(cells) if module == "staticgraph.tracing.convert.runtime" else []
        return [*cells, *(Entry(item.__globals__, name) for name in _global_names(item.__code__))]
    if isinstance(item, type):
        names = [name for name in vars(item) if not name.startswith("_abc_")] if is_users(item.__module__) else []
        return [Attribute(item, name) for name in names]
    if isinstance(item, COLLECTIONS):
        return [Contents(item, name)]
    if is_writable_buffer(item):
        return [Memory(item, name)]
    if has_position(item):
        return [Position(item, name)]
    kinds = [kind for kind in type(item).__mro__ if is_users(kind.__module__)]
    slots = [name for kind in kinds for name, part in vars(kind).items() if type(part) is types.MemberDescriptorType]
    return [Attribute(item, slot) for slot in slots]


def _held_by(item: Any) -> list[Any]:
    """What the object holds other than in its places."""
    if isinstance(item, types.FunctionType):
        return [item.__defaults__, item.__kwdefaults__, vars(item).get("__wrapped__")]
    if isinstance(item, types.GeneratorType):
        return [] if item.gi_frame is None else list(item.gi_frame.f_locals.values())
    if isinstance(item, RowSparse):
        return [item.ids, item.rows]
    if isinstance(item, _HOLDERS) or has_position(item):
        return referents(item)
    own, parts = attributes_of(item), list(item) if isinstance(item, tuple | frozenset) else []
    if isinstance(item, Layer) or not type(item).__module__.startswith(_OPAQUE_MODULES):
        return [*parts, own]
    return [*parts, own and own.get("__wrapped__")]


def _named_parts(item: Any, places: list[Place], name: str) -> Iterator[tuple[Any, str]]:
    for place in places:
        if isinstance(place, Contents):
            yield from ((part, name) for part in members(place.read()))
        elif not isinstance(place, Memory | Position):
            yield place.read(), place.name
    if not isinstance(item, type):
        yield from ((part, name) for part in _held_by(item))


def parts_of(item: Any) -> list[Any]:
    """The objects that this one holds, its class and a function's globals aside."""
    if isinstance(item, type | types.ModuleType | Value | Dim | RealDim):
        return []
    places = [place for place in places_in(item, "") if not isinstance(place, Entry)]
    return [part for part, _ in _named_parts(item, places, "")]


def objects_in(roots: Iterable[Any], skipped: Container[int] = ()) -> list[Any]:
    """The roots and all that they hold, without looking into the objects whose ids are `skipped`."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        item = pending.pop()
        if type(item) not in PLAIN and id(item) not in found:
            found[id(item)] = item
            pending += () if id(item) in skipped else parts_of(item)
    return list(found.values())


def reachable(roots: Iterable[Any]) -> list[Place]:
    """The places that code could get at from the roots, through methods and globals too."""
    found: dict[Any, Place] = {}
    seen: dict[int, Any] = {}
    pending = collections.deque((root, "") for root in roots)  # breadth first, for the shortest names
    while pending:
        item, name = pending.popleft()
        if type(item) in PLAIN or id(item) in seen or isinstance(item, Value | Dim | RealDim | types.ModuleType):
            continue
        seen[id(item)] = item
        places = places_in(item, name)
        found.update((place.id, place) for place in places)
        pending += _named_parts(item, places, name)
        pending += [(kind, name) for kind in type(item).__mro__ if is_users(kind.__module__)]
    return list(found.values())


class Snapshot:
    """What the places held at one moment."""

    def __init__(self, places: list[Place]) -> None:
        self.places, self.values = places, [place.read() for place in places]
        self.contents = {id(p.holder): value for p, value in zip(places, self.values) if isinstance(p, Contents)}
        self.joins: list[tuple[Any, Any]] = []  # (a new container, an older one that it may stand for)

    def restore(self) -> None:
        for place, value in zip(self.places, self.values):
            if not place.holds_same(place.read(), value):
                place.write(value)

    def differences(self, other: Snapshot) -> list[int]:
        rows = enumerate(zip(self.places, self.values, other.values))
        return [i for i, (place, a, b) in rows if not place.holds_same(a, b)]

    def items_of(self, container: Any) -> Any:
        """The contents that a list, dict or tuple had then."""
        return self.contents.get(id(container), container)
