"""Joining the Python values that two paths leave in one place: the ends of two branches, or of a loop's body."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.ir import dims
from staticgraph.ir.context import context
from staticgraph.ir.dims import RealDim
from staticgraph.ir.dtypes import bool_
from staticgraph.ir.value import Spec, Value
from staticgraph.ops.creation import zeros
from staticgraph.ops.operands import result_dtype
from staticgraph.ops.views import spread
from staticgraph.tracing.convert.kinds import kinds_of, with_kinds
from staticgraph.tracing.convert.numbers import (
    TracedInt,
    holding_dtype,
    is_flag,
    is_int,
    is_number,
    number_of,
    value_of,
)
from staticgraph.tracing.watch.places import MISSING, is_same
from staticgraph.tracing.watch.snapshots import Snapshot

ANYTHING: Any = object()  # in the place of a value that will never be read


class MismatchError(Exception):
    """Two values that no one Variable can stand for."""


def describe(item: Any) -> str:
    if isinstance(item, list | tuple | dict):
        return f"a {type(item).__name__} of {f'the keys {list(item)}' if isinstance(item, dict) else len(item)}"
    return str(item.spec) if isinstance(item, Value) else f"{item!r:.40}"


class Leaf:
    """Two numbers or Values, and the type of the Variable that stands for both.

    Python numbers stay weakly typed: they are kept in 64 bits, and take the dtype of the Values that they meet.
    """

    def __init__(self, a: Any, b: Any) -> None:
        self.sides = (a, b)
        known = [side for side in self.sides if side is not ANYTHING]
        if not all(is_number(side) or isinstance(side, Value | np.ndarray | np.generic) for side in known):
            raise MismatchError(describe(a), describe(b))
        typed = [side for side in known if not is_number(side)]
        self.is_weak, self.is_int = not typed, all(map(is_int, known))
        self.kinds = frozenset[type]().union(*map(kinds_of, known))
        if self.is_weak:
            self.spec = Spec((), bool_ if all(map(is_flag, known)) else holding_dtype(*known))
            return
        dtype = result_dtype(*(0 if is_int(side) and not is_flag(side) else side for side in known))
        self.spec = Spec(typed[0].shape, dtype)
        if len(typed) == 2 and not (dims.shapes_may_equal(a.shape, b.shape) and _dtypes_agree(a, b)):
            raise MismatchError(describe(a), describe(b))

    @property
    def type(self) -> tuple[Spec, bool, frozenset[Any]]:
        return self.spec, self.is_weak, self.kinds

    def value(self, side: int) -> Any:
        item = self.sides[side]
        return zeros(*self.spec) if item is ANYTHING else self.fit(item)

    def fit(self, item: Any) -> Any:
        value = value_of(item, self.spec.dtype)
        return spread(value, self.spec.shape) if is_number(item) else value

    def wrap(self, variable: Any) -> Any:
        """What Python code holds for the Variable."""
        if self.is_weak:
            return with_kinds(TracedInt(variable) if self.is_int else number_of(variable), self.kinds)
        for side in self.sides:
            if isinstance(side, Value) and not is_number(side):
                context.conversion.alternatives.setdefault(variable, []).append(side)
                context.conversion.alternatives.setdefault(side, []).append(variable)
        return with_kinds(variable, self.kinds)


def _dtypes_agree(a: Any, b: Any) -> bool:
    return a.dtype == b.dtype or not (isinstance(a, Value) and isinstance(b, Value))


Builder = Callable[[Callable[[Leaf], Any]], Any]


def merge(a: Any, b: Any, first: Snapshot, second: Snapshot) -> tuple[list[Leaf], Builder]:
    """The leaves in which the values differ, and a function that builds the joined value from a stand-in for each."""
    if is_same(a, b):
        return [], lambda _: a
    if a is MISSING or b is MISSING:
        raise MismatchError(describe(a), describe(b))
    model = b if a is ANYTHING else a
    if isinstance(model, list | tuple | dict):
        leaves, build = _merge_containers(model, first.items_of(a), second.items_of(b), first, second)

        def join(stand_in: Callable[[Leaf], Any]) -> Any:
            joined = build(stand_in)
            first.joins += [(joined, side) for side in (a, b) if id(side) in first.contents]
            return joined

        return leaves, join
    if (a is ANYTHING or b is ANYTHING) and not isinstance(model, Value | RealDim):
        return [], lambda _: model
    leaf = Leaf(a, b)
    return [leaf], lambda stand_in: stand_in(leaf)


def _merge_containers(model: Any, a: Any, b: Any, first: Snapshot, second: Snapshot) -> tuple[list[Leaf], Builder]:
    known = [side for side in (a, b) if side is not ANYTHING]
    is_dict = isinstance(model, dict)
    for side in known:
        is_alike = isinstance(side, dict if is_dict else list | tuple) and len(side) == len(known[0])
        if not is_alike or (is_dict and set(side) != set(known[0])):
            raise MismatchError(*(describe(side) for side in (a, b)))
    keys = list(known[0]) if is_dict else range(len(known[0]))
    parts = [merge(a if a is ANYTHING else a[key], b if b is ANYTHING else b[key], first, second) for key in keys]

    def build(stand_in: Callable[[Leaf], Any]) -> Any:
        items = [builder(stand_in) for _, builder in parts]
        if is_dict:
            joined = copy.copy(model)  # of the same class, and with a defaultdict's factory
            joined.clear()
            joined.update(zip(keys, items))
            return joined
        return type(model)(*items) if hasattr(model, "_fields") else type(model)(items)

    return [leaf for leaves, _ in parts for leaf in leaves], build
