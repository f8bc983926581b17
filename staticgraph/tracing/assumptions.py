"""The Python values outside a function that its trace read. When one changes, the function is traced again."""

from __future__ import annotations

import dis
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import Source, UnsupportedError, user_source
from staticgraph.ir import nests
from staticgraph.ir.context import Watched
from staticgraph.ir.dims import RealDim
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Value
from staticgraph.nn.layer import Layer
from staticgraph.tracing.arguments import python_key

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
_PLAIN = (bool, int, float, str, bytes, np.generic, enum.Enum, type(None))
_MAX_WATCHED_ITEMS = 1024  # of a container or an array, since each call compares them
_LIBRARIES = frozenset({"staticgraph", "numpy", "scipy", *sys.stdlib_module_names})


def is_users(module: Any) -> bool:
    """Whether code of this module may branch on Tensors."""
    return str(module).partition(".")[0] not in _LIBRARIES


class Assumption(NamedTuple):
    what: str
    read: Callable[[], Any]
    value: Any


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same, a, b)))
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


def _count(holder: Any) -> int:
    return holder.size if isinstance(holder, np.ndarray) else len(holder)


def contents_of(holder: Any) -> Any:
    if isinstance(holder, np.ndarray):
        return holder.tobytes()
    return (*holder, *holder.values()) if isinstance(holder, dict) else tuple(holder)


class Assumptions:
    """Globals, closure variables, attributes and items, each as it was when first read."""

    def __init__(self) -> None:
        self.found: dict[Any, tuple[Assumption, Source]] = {}
        self.outer: dict[int, Any] = {}  # what was reached from outside, as opposed to made by the trace

    def add(self, key: Any, what: str, read: Callable[[], Any]) -> None:
        if key in self.found:
            return
        value = read()
        if value is not MISSING and not isinstance(value, Variable):
            if not isinstance(value, types.ModuleType):
                self.found[key] = (Assumption(what, read, value), user_source())
            self.add_outer(value, what)

    def add_outer(self, value: Any, what: str) -> None:
        if id(value) in self.outer:
            return
        self.outer[id(value)] = value
        if isinstance(value, types.MethodType):
            self.add_outer(value.__self__, what)
        elif isinstance(value, tuple):
            for part in value:
                self.add_outer(part, what)
        elif isinstance(value, list | dict | np.ndarray) and _count(value) <= _MAX_WATCHED_ITEMS:
            self.add((id(value), None), what, functools.partial(contents_of, value))

    def add_function(self, function: types.FunctionType) -> None:
        space = function.__globals__
        for name in sorted(global_names(function.__code__)):
            self.add((id(space), name), f"the global {name!r}", functools.partial(space.get, name, MISSING))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self.add(id(cell), f"the outer variable {name!r}", functools.partial(cell_value, cell))

    def add_attribute(self, holder: Any, name: str) -> None:
        is_outer = id(holder) in self.outer or isinstance(holder, Layer)
        if not is_outer or isinstance(holder, Value) or isinstance(getattr(type(holder), name, None), Watched):
            return
        if isinstance(holder, types.ModuleType) and not is_users(holder.__name__):
            return
        for owner in [*holder.__mro__] if isinstance(holder, type) else [holder, *type(holder).__mro__]:
            space = getattr(owner, "__dict__", {})
            if name in space:
                if not (isinstance(owner, type) and hasattr(space[name], "__get__")):  # no method or property
                    what = f"the attribute {name!r} of a {type(holder).__name__}"
                    self.add((id(holder), name), what, functools.partial(getattr, holder, name, MISSING))
                return

    def settle(self) -> list[Assumption]:
        """What still holds after the trace. What the function changes itself is its own business."""
        kept = []
        for assumption, source in self.found.values():
            now = assumption.read()
            if is_same(now, assumption.value):
                kept.append(assumption)
            elif any(isinstance(leaf, Variable | RealDim) for leaf in nests.flatten(now)[0]):
                raise UnsupportedError(
                    f"to_static: {assumption.what} is given a traced value, which would not happen again at later "
                    "calls; return the value, or keep it in a Tensor and change that with sg.assign",
                    source,
                )
        return kept
