"""The Python values outside a function that its trace read. When one changes, the function is traced again."""

from __future__ import annotations

import dis
import enum
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import Source, UnsupportedError, user_source
from staticgraph.ir import nests
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Value
from staticgraph.tracing.arguments import python_key

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
_PLAIN = (bool, int, float, str, bytes, np.generic, enum.Enum, type(None))


class Assumption(NamedTuple):
    what: str
    read: Callable[[], Any]
    value: Any


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, _PLAIN) and python_key(a) == python_key(b)


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@functools.lru_cache(1024)
def global_names(code: types.CodeType) -> frozenset[str]:
    """The globals that the code, or a function in it, reads or writes."""
    names = {op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")}
    return frozenset(names.union(*(global_names(c) for c in code.co_consts if isinstance(c, types.CodeType))))


def _item(holder: Any, key: Any) -> Any:
    try:
        return holder[key]
    except LookupError:
        return MISSING


class Assumptions:
    """Globals, closure variables, attributes and items, each as it was when first read."""

    def __init__(self) -> None:
        self.found: dict[Any, tuple[Assumption, Source]] = {}
        self.outer: dict[int, Any] = {}  # what was reached from outside, as opposed to made by the trace

    def add(self, key: Any, what: str, read: Callable[[], Any]) -> None:
        value = read()
        if key not in self.found and value is not MISSING and not isinstance(value, types.ModuleType | Variable):
            self.found[key] = (Assumption(what, read, value), user_source())
            self.add_outer(value)

    def add_outer(self, value: Any) -> None:
        self.outer[id(value)] = value

    def add_function(self, function: types.FunctionType) -> None:
        space = function.__globals__
        for name in sorted(global_names(function.__code__)):
            self.add((id(space), name), f"the global {name!r}", functools.partial(space.get, name, MISSING))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self.add(id(cell), f"the outer variable {name!r}", functools.partial(cell_value, cell))

    def add_attribute(self, holder: Any, name: str) -> None:
        space = getattr(holder, "__dict__", None)
        if type(space) is dict and not isinstance(holder, Value):
            what = f"the attribute {name!r} of a {type(holder).__name__}"
            self.add((id(space), name), what, functools.partial(space.get, name, MISSING))

    def add_item(self, holder: Any, key: Any) -> None:
        if type(holder) in (dict, list) and id(holder) in self.outer and type(key) in (int, str):
            self.add((id(holder), key), f"the item {key!r}", functools.partial(_item, holder, key))

    def settle(self, ignored: Any) -> list[Assumption]:
        """What still holds after the trace. What the function changes itself is its own business."""
        kept = []
        for key, (assumption, source) in self.found.items():
            now = assumption.read()
            if is_same(now, assumption.value):
                kept += [assumption] * (key not in ignored)
            elif any(isinstance(leaf, Variable) for leaf in nests.flatten(now)[0]):
                raise UnsupportedError(
                    f"to_static: {assumption.what} is read and then replaced by a traced value, which later calls "
                    "would not see; return the value, or keep it in a Tensor and change that with sg.assign",
                    source,
                )
        return kept
