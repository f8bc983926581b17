"""A fused kernel as plain data. LLVM is emitted from this alone, so equal kernels are compiled once."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from staticgraph.executor.native.fusion import Access, Group, cost_of
from staticgraph.executor.native.layout import Layout, compose, identity, sizes_between, strides_along
from staticgraph.executor.native.nodes import CHECKS, REDUCTIONS, RUNNING, Buffer, Node
from staticgraph.executor.native.target import Target

MAX_FLOAT32_TERMS = 256  # in one running sum; longer ones are kept in float64


class Value(NamedTuple):
    """One step. "load", "gather", "iota" and "product" have a stride per loop; the first two read an argument."""

    op: str
    dtype: str
    operands: tuple[int, ...] = ()
    attrs: tuple[Any, ...] = ()
    argument: int = -1
    strides: tuple[int, ...] = ()


class Store(NamedTuple):
    value: int
    argument: int
    strides: tuple[int, ...]
    accumulates: bool = False
    indices: tuple[tuple[int, int], ...] = ()  # of a scatter: each index value and its stride


class Kernel(NamedTuple):
    """Loops from outermost to innermost; those from `outer` on are what the reductions run along.

    A size of 0 is given at run time: always the first, and in a matmul's epilogue both.
    """

    sizes: tuple[int, ...]
    outer: int
    axis: int  # the loop that is vectorised
    lanes: int
    is_ragged: bool  # whether that loop ends in a part of a vector
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    is_epilogue: bool

    def __str__(self) -> str:
        loops = ", ".join(
            f"i{i}<{size or '?'}" + f" by {self.lanes}" * (i == self.axis) for i, size in enumerate(self.sizes)
        )
        lines = [f"for {loops}:"]
        for i, value in enumerate(self.values):
            place = [f"arg{value.argument}"] * (value.argument >= 0) + [str(list(value.strides))] * bool(value.strides)
            items = [*place, *(f"%{operand}" for operand in value.operands), *map(str, value.attrs)]
            lines.append(f"  %{i}: {value.dtype} = {value.op} {' '.join(items)}")
        lines += [
            f"  arg{s.argument} {list(s.strides)} {'+=' if s.accumulates else '='} %{s.value}" for s in self.stores
        ]
        return "\n".join(lines)


class Loop(NamedTuple):
    """A kernel with what one use of it needs."""

    kernel: Kernel
    arguments: list[tuple[Buffer, int]]  # each with an offset in bytes
    extent: int  # of the first loop
    work: int  # about how many vector instructions it takes
    checks: dict[int, Node]  # by value


def dependencies(values: tuple[Value, ...], loops: int, outer: int) -> list[int]:
    """For each value, a bit for each loop that it varies along."""
    masks: list[int] = []
    for value in values:
        mask = sum(1 << i for i, stride in enumerate(value.strides) if stride)
        for operand in value.operands:
            mask |= masks[operand]
        masks.append((1 << outer) - 1 if value.op in REDUCTIONS else (1 << loops) - 1 if value.op in RUNNING else mask)
    return masks


class _Builder:
    def __init__(self, group: Group) -> None:
        self.group = group
        if group.anchor is not None:
            columns = group.anchor.attrs.product.n[0]
            self.sizes, self.outer = [group.size // columns, columns], 2
        else:
            inner = group.inner or 1
            outer = sizes_between((place // inner for place in group.cuts if place > inner), group.size // inner) or [1]
            self.sizes = outer + sizes_between((place for place in group.cuts if place < inner), inner)
            self.outer = len(outer)
        self.values: list[Value] = []
        self.numbers: dict[Access, int] = {}
        self.arguments: dict[tuple[Buffer, int], int] = {}
        self.checks: dict[int, Node] = {}

    def strides(self, layout: Layout | None) -> tuple[int, ...]:
        assert layout is not None
        return _strides(layout, tuple(self.sizes))

    def argument(self, node: Node, layout: Layout | None) -> int:
        assert layout is not None
        return self.arguments.setdefault((node.buffer, layout.offset * node.dtype.itemsize), len(self.arguments))

    def number(self, access: Access) -> int:
        if access in self.numbers:
            return self.numbers[access]
        (node, layout), dtype = access, _NAMES[access[0].dtype]
        if access not in self.group.operands:
            value = Value("load", dtype, (), (), self.argument(node, layout), self.strides(layout))
        else:
            operands = tuple([self.number(operand) for operand in self.group.operands[access]])
            if node.op in ("copy", "scatter"):
                return operands[0]
            if node.op == "iota":
                value = Value("iota", dtype, (), (layout.offset,), -1, self.strides(layout))
            elif node.op == "matmul":
                value = Value("product", dtype, strides=(1, 1))
            elif node.op == "gather":
                within = compose(node.attrs[0], layout)
                value = Value(
                    "gather",
                    dtype,
                    operands,
                    node.attrs[1],
                    self.argument(node.sources[0], within),
                    self.strides(within),
                )
            else:
                value = Value(node.op, dtype, operands, () if node.op == "require" else node.attrs)
            if node.op in CHECKS:
                self.checks[len(self.values)] = node
        self.numbers[access] = len(self.values)
        self.values.append(value)
        return len(self.values) - 1

    def store(self, node: Node, layout: Layout) -> Store:
        value, place = self.number((node, layout)), compose(node.place or identity(node.size), layout)
        indices = self.group.operands[node, layout][1:] if node.op == "scatter" else []
        pairs = tuple(zip(map(self.number, indices), node.attrs)) if indices else ()
        return Store(value, self.argument(node, place), self.strides(place), node.accumulates, pairs)


_NAMES = {np.dtype(name): name for name in ("bool", "int32", "int64", "float32", "float64")}


@functools.lru_cache(4096)
def _strides(layout: Layout, sizes: tuple[int, ...]) -> tuple[int, ...]:
    strides = strides_along(layout, sizes)
    assert strides is not None
    return strides


def describe(group: Group, target: Target) -> Loop:
    builder = _Builder(group)
    members = sorted(group.members.items(), key=lambda member: member[0].position)
    for access in members:  # in order, which keeps the recursion shallow
        builder.number(access)
    stores = tuple(builder.store(node, layout) for node, layout in members if node.is_stored)
    kernel, extent, work = _vectorized(
        tuple(builder.sizes), builder.outer, tuple(builder.values), stores, group.anchor is not None, target
    )
    return Loop(kernel, list(builder.arguments), extent, work, builder.checks)


@functools.lru_cache(1024)
def _vectorized(
    sizes: tuple[int, ...],
    outer: int,
    values: tuple[Value, ...],
    stores: tuple[Store, ...],
    is_epilogue: bool,
    target: Target,
) -> tuple[Kernel, int, int]:
    """Choose the loop to vectorise by counting instructions, and make it the innermost of its kind."""
    masks = dependencies(values, len(sizes), outer)
    floats = [np.dtype(value.dtype).itemsize for value in values if value.dtype.startswith("float")]
    native = target.lanes(min(floats, default=8 if values[-1].dtype == "int64" else 4))
    fixed = {index for store in stores for index, _ in store.indices}
    runs = any(value.op in RUNNING for value in values)

    def work(axis: int, lanes: int) -> float:
        def count(mask: int) -> int:
            last = len(sizes) if mask >> outer else outer if mask else 0
            return math.prod(-(-size // lanes) if i == axis else size for i, size in enumerate(sizes[:last]))

        def access(strides: tuple[int, ...], indices: Any, penalty: float) -> float:
            is_scattered = strides[axis] not in (0, 1) or any(masks[index] >> axis & 1 for index in indices)
            return penalty * lanes if is_scattered and lanes > 1 else 1

        total = sum(count(_loops_of(s.strides) | masks[s.value]) * access(s.strides, (), 2) for s in stores)
        for value, mask in zip(values, masks):
            if value.op in REDUCTIONS:
                total += count(-1) + count(mask) * (2 * math.log2(lanes) if axis >= outer else 0)
            else:
                total += count(mask) * (
                    access(value.strides, value.operands, 0.8) if value.argument >= 0 else cost_of(value.op)
                )
        return total

    choices = [(1, native)] if is_epilogue else [(outer - 1, 1)]
    for axis, size in enumerate(sizes if not is_epilogue else ()):
        if size > 1 and not (runs and axis >= outer) and not any(masks[index] >> axis & 1 for index in fixed):
            choices.append((axis, min(native, _power_of_two(size))))
    estimate, axis, lanes = min((work(axis, lanes), -axis, lanes) for axis, lanes in choices)
    axis = -axis
    if len(sizes) > outer and lanes == native:  # several vectors at a time, for independent running totals
        cost = sum(cost_of(value.op) for value, mask in zip(values, masks) if mask >> outer)
        lanes = min(_power_of_two(sizes[axis]), native * (4 if cost <= 12 else 2 if cost <= 60 else 1))
        while lanes > native and -sizes[axis] % lanes >= max(native, sizes[axis] // 8):
            lanes //= 2
    last = outer if axis < outer else len(sizes)
    order = [*(i for i in range(last) if i != axis), axis, *range(last, len(sizes))]

    def ordered(items: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(items[i] for i in order) if items else ()

    kernel = Kernel(
        (0, 0) if is_epilogue else (0, *ordered(sizes)[1:]), outer, last - 1, lanes, sizes[axis] % lanes != 0,
        tuple(value._replace(strides=ordered(value.strides)) for value in values),
        tuple(store._replace(strides=ordered(store.strides)) for store in stores), is_epilogue,
    )  # fmt: skip
    return kernel, ordered(sizes)[0], int(estimate)


def _loops_of(strides: tuple[int, ...]) -> int:
    return sum(1 << i for i, stride in enumerate(strides) if stride)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
