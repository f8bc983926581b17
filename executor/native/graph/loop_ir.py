"""A fused kernel as plain data. LLVM is emitted from this alone, so equal kernels are compiled once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from staticgraph.executor.native.graph.nodes import REDUCTIONS, RUNNING


@dataclass(frozen=True)
class Word:
    """In place of a size, a stride or an attr: the number that a call passes this many words after its pointers."""

    index: int

    def __str__(self) -> str:
        return f"n{self.index}"


class Value(NamedTuple):
    """One step. "load", "gather", "iota" and "product" have a stride per loop; the first two read an argument."""

    op: str
    dtype: str
    operands: tuple[int, ...] = ()
    attrs: tuple[Any, ...] = ()
    argument: int = -1
    strides: tuple[int, ...] = ()
    cost: int = 2  # in vector instructions


class Store(NamedTuple):
    value: int
    argument: int
    strides: tuple[int, ...]
    accumulates: bool = False
    indices: tuple[tuple[int, int], ...] = ()  # of a scatter: each index value and its stride


class Kernel(NamedTuple):
    """Loops from outermost to innermost; those from `outer` on are what the reductions run along.

    A first or last size of 0 is given at run time: always the first, and the last of an epilogue or of a sum over rows.
    """

    sizes: tuple[int, ...]
    outer: int
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    is_epilogue: bool
    flushes: bool  # whether subnormal results become zero
    axis: int = 0  # the loop that is vectorised
    lanes: int = 1
    is_ragged: bool = False  # whether that loop may end in a part of a vector
    has_long_sums: bool = False  # too long for float32, so they are kept in float64
    is_blocked: bool = False  # whether the last two loops go by blocks, in which some arrays are transposed
    longest_row: int = 0  # that the last loop can have, or 0 if that is not known
    word_count: int = 0
    prefetches: bool = False  # whether other cores may hold the lines that it writes

    def __str__(self) -> str:
        loops = ", ".join(
            f"i{i}<{size or '?'}" + f" by {self.lanes}" * (i == self.axis) for i, size in enumerate(self.sizes)
        )
        lines = [f"for {loops}:"]
        for i, value in enumerate(self.values):
            place = [f"arg{value.argument}"] * (value.argument >= 0) + [_listed(value.strides)] * bool(value.strides)
            items = [*place, *(f"%{operand}" for operand in value.operands), *map(str, value.attrs)]
            lines.append(f"  %{i}: {value.dtype} = {value.op} {' '.join(items)}")
        lines += [
            f"  arg{s.argument} {_listed(s.strides)} {'+=' if s.accumulates else '='} %{s.value}" for s in self.stores
        ]
        return "\n".join(lines)


def _listed(strides: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, strides))}]"


def loops_of(strides: tuple[int, ...]) -> int:
    return sum(1 << i for i, stride in enumerate(strides) if stride)


def is_crosswise(access: Value | Store, dtype: str, across: int, axis: int) -> bool:
    """Whether it is a plain access that is contiguous along the loop `across`, and not along the vectors' `axis`."""
    is_plain = access.op == "load" if isinstance(access, Value) else not access.indices
    return is_plain and dtype != "bool" and access.strides[across] == 1 and access.strides[axis] not in (0, 1)


def dependencies(kernel: Kernel) -> list[int]:
    """For each value, a bit for each loop that it varies along."""
    masks: list[int] = []
    outer, loops = kernel.outer, len(kernel.sizes)
    for value in kernel.values:
        mask = loops_of(value.strides)
        for operand in value.operands:
            mask |= masks[operand]
        masks.append((1 << outer) - 1 if value.op in REDUCTIONS else (1 << loops) - 1 if value.op in RUNNING else mask)
    return masks
