"""Containers that count edits made by hand, so that a cached plan never outlives what it was made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Edits:
    """Hand edits are rare, so one count serves every program and no container needs an owner."""

    count = 0


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    def edit(*args: Any, **kwargs: Any) -> Any:
        Edits.count += 1
        return method(*args, **kwargs)

    return edit


class TrackedList(list[T]):
    __slots__ = ()


class TrackedDict(dict[str, Any]):
    __slots__ = ()


for _name in ("setitem", "delitem", "iadd", "imul"):
    setattr(TrackedList, f"__{_name}__", _counted(getattr(list, f"__{_name}__")))
for _name in ("append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse"):
    setattr(TrackedList, _name, _counted(getattr(list, _name)))
for _name in ("__setitem__", "__delitem__", "__ior__", "update", "pop", "popitem", "clear", "setdefault"):
    setattr(TrackedDict, _name, _counted(getattr(dict, _name)))
