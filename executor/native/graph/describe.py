"""From a fused group to its loops, not yet vectorised, and the arguments to call that with."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from staticgraph.executor.native.graph.fusion import Access, Group
from staticgraph.executor.native.graph.layout import Layout, compose, identity, sizes_between, strides_along
from staticgraph.executor.native.graph.loop_ir import Kernel, Store, Value
from staticgraph.executor.native.graph.nodes import Gather, Guard, Literal, Node, Pointer, Pointwise, Scatter
from staticgraph.ir.extents import divides


class Loop(NamedTuple):
    """A kernel with what one use of it needs."""

    kernel: Kernel
    arguments: list[Pointer]
    guards: dict[int, Guard]  # by value


class _Builder:
    def __init__(self, group: Group) -> None:
        self.group = group
        if group.anchor is not None:
            self.sizes, self.outer = [group.size // group.columns, group.columns], 2
        else:
            inner = group.inner or 1
            within = {cut for cut in group.cuts if divides(cut, inner)}
            outer = sizes_between((cut // inner for cut in group.cuts - within), group.size // inner) or [1]
            self.sizes = outer + sizes_between(within, inner)
            self.outer = len(outer)
        self.values: list[Value] = []
        self.numbers: dict[Access, int] = {}
        self.arguments: dict[Pointer, int] = {}
        self.guards: dict[int, Guard] = {}

    def strides(self, layout: Layout | None) -> tuple[int, ...]:
        assert layout is not None
        return _strides(layout, tuple(self.sizes))

    def argument(self, node: Node, layout: Layout | None) -> int:
        assert layout is not None
        return self.arguments.setdefault(Pointer(node.buffer, layout.offset * node.dtype.itemsize), len(self.arguments))

    def number(self, access: Access) -> int:
        if access in self.numbers:
            return self.numbers[access]
        node, layout = access
        if access not in self.group.operands:
            value = Value("load", _name(node.dtype), (), (), self.argument(node, layout), self.strides(layout))
        else:
            operands = tuple([self.number(operand) for operand in self.group.operands[access]])
            if node.op in ("copy", "scatter"):
                return operands[0]
            value = self.computed(node, layout, operands)
        self.numbers[access] = len(self.values)
        self.values.append(value)
        return len(self.values) - 1

    def computed(self, node: Node, layout: Layout, operands: tuple[int, ...]) -> Value:
        dtype, attrs = _name(node.dtype), node.attrs
        if isinstance(attrs, Pointwise):
            return Value(node.op, dtype, operands, attrs.keywords, cost=attrs.cost)
        if isinstance(attrs, Literal):
            return Value("literal", dtype, attrs=(attrs.text,), cost=0)
        if isinstance(attrs, Gather):
            within = compose(attrs.within, layout)
            table = self.argument(node.sources[0], within)
            return Value("gather", dtype, operands, attrs.strides, table, self.strides(within))
        if isinstance(attrs, Guard):
            self.guards[len(self.values)] = attrs
            # A message stays out of the kernel: it is a user's text, and kernels that differ only in it are one.
            return Value(node.op, dtype, operands, () if node.op == "require" else tuple(attrs.op.attrs.items()))
        if node is self.group.anchor:
            return Value("product", dtype, strides=(1, 1))
        if node.op == "iota":
            return Value("iota", dtype, attrs=(layout.offset,), strides=self.strides(layout))
        return Value(node.op, dtype, operands)

    def store(self, node: Node, layout: Layout) -> Store:
        value, place = self.number((node, layout)), compose(node.place or identity(node.size), layout)
        indices: tuple[tuple[int, int], ...] = ()
        if isinstance(node.attrs, Scatter):
            indices = tuple(zip(map(self.number, self.group.operands[node, layout][1:]), node.attrs.strides))
        return Store(value, self.argument(node, place), self.strides(place), node.accumulates, indices)


@functools.cache
def _name(dtype: np.dtype) -> str:
    """NumPy works it out anew each time."""
    return dtype.name


@functools.lru_cache(4096)
def _strides(layout: Layout, sizes: tuple[int, ...]) -> tuple[int, ...]:
    strides = strides_along(layout, sizes)
    assert strides is not None
    return strides


def _flushes_subnormals(group: Group) -> bool:
    """Where a gradient stays zero, an optimizer's moments decay into subnormals, which are many times slower."""
    all_may = all(node.flushes_subnormals and node.op != "copy" for node in group.members if node.is_stored)
    return all_may and not any(node.may_fail for node in group.members)


def describe(group: Group) -> Loop:
    builder = _Builder(group)
    members = sorted(group.members.items(), key=lambda member: member[0].position)
    for access in members:  # in order, which keeps the recursion shallow
        builder.number(access)
    stores = tuple(builder.store(node, layout) for node, layout in members if node.is_stored)
    kernel = Kernel(
        tuple(builder.sizes),
        builder.outer,
        tuple(builder.values),
        stores,
        is_epilogue=group.anchor is not None,
        flushes=_flushes_subnormals(group),
    )
    return Loop(kernel, list(builder.arguments), builder.guards)
