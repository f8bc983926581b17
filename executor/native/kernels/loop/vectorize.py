"""Choosing a kernel's vectors, and which of its sizes are left to run time."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from staticgraph.executor.native.codegen.transposing import run_length
from staticgraph.executor.native.graph.loop_ir import Kernel, Word, dependencies, is_crosswise, loops_of
from staticgraph.executor.native.graph.nodes import REDUCTIONS, RUNNING
from staticgraph.executor.native.kernels.loop.opening import MAX_UNROLLED_STEPS, opened
from staticgraph.executor.native.target import Target
from staticgraph.ir.extents import Extent, divides, generous, replace_extents, typical

MAX_KEPT_ROW = 4096  # of costly values that wait on the stack for another pass
_SHORT_ROW = 256
_MAX_FLOAT32_TERMS = 256  # in one running sum
_ALWAYS_MASKED_SIZE = 1024  # up to which one masked kernel serves every size, where masks are cheap
_GATHER_COST, _SCATTER_COST = 0.8, 2  # per lane
_MIN_ACROSS = 8
_MAX_TRANSPOSED = 8  # arrays; transposing takes long code


class Vectorized(NamedTuple):
    kernel: Kernel
    sizes: tuple[int, ...]  # of its loops
    words: tuple[int, ...]  # the value of each Word
    work: int  # about how many instructions it takes


@functools.lru_cache(1024)
def vectorize(kernel: Kernel, target: Target, min_blocked_size: int) -> Vectorized:
    """The loop that gives the fewest instructions is vectorised, and becomes the innermost of its kind."""
    exact, kernel = kernel.sizes, kernel._replace(sizes=tuple(map(typical, kernel.sizes)))
    sizes, outer, values = kernel.sizes, kernel.outer, kernel.values
    masks = dependencies(kernel)
    floats = [np.dtype(value.dtype).itemsize for value in values if value.dtype.startswith("float")]
    native = target.lanes(min(floats, default=8 if values[-1].dtype == "int64" else 4))
    choices = [(1, native)] if kernel.is_epilogue else [(outer - 1, 1), *_choices(kernel, masks, native)]
    work, axis, lanes = min((_work(kernel, masks, axis, lanes), -axis, lanes) for axis, lanes in choices)
    axis, last = -axis, outer if -axis < outer else len(sizes)

    # What varies with the batch is left open, so that a new batch size finds its kernels compiled.
    is_contiguous = all(value.strides[axis] in (0, 1) for value in values if value.argument >= 0)
    is_total = math.prod(sizes[:outer]) == 1
    sums_rows = len(sizes) == outer + 1 and sizes[-1] > MAX_UNROLLED_STEPS and (is_total or axis < outer)
    is_open = lanes > 1 and (last == 1 or (sums_rows and axis >= outer))
    is_short = is_open and target.has_avx512 and sizes[axis] <= _ALWAYS_MASKED_SIZE
    lanes = native if is_short else lanes
    if len(sizes) > outer and lanes == native and is_contiguous and not (is_short and is_total):
        lanes = _widened(kernel, masks, sizes[axis], native)

    may_block = lanes >= min(native, run_length(target, 4)) and math.prod(sizes) >= min_blocked_size
    across = _crosswise_loop(kernel, axis) if may_block else []
    order = [*(i for i in range(last) if i not in (axis, *across)), *across, axis, *range(last, len(sizes))]

    def ordered(items: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(items[i] for i in order) if items else ()

    fixed = ordered(exact)[1:]
    has_open_row = kernel.is_epilogue or sums_rows or (fixed and isinstance(fixed[-1], Extent))
    terms = math.prod(map(generous, exact[outer:]))
    kernel = kernel._replace(
        sizes=(0, *fixed[:-1], 0) if has_open_row else (0, *fixed),
        values=tuple(value._replace(strides=ordered(value.strides)) for value in values),
        stores=tuple(store._replace(strides=ordered(store.strides)) for store in kernel.stores),
        axis=last - 1,
        lanes=lanes,
        is_blocked=bool(across),
        is_ragged=is_short or not divides(lanes, exact[axis]),
        has_long_sums=terms // (lanes if axis >= outer else 1) > _MAX_FLOAT32_TERMS,
        longest_row=0 if sums_rows or len(sizes) != outer + 1 else _longest(exact[-1]),
    )
    words: dict[int, Word] = {}
    kernel = replace_extents(kernel, lambda size: words.setdefault(size, Word(len(words))))
    kernel, numbers = opened(kernel._replace(word_count=len(words)), tuple(words))
    return Vectorized(kernel, ordered(exact), numbers, int(work))


def _longest(row: int) -> int:
    if not isinstance(row, Extent):
        return row
    return next((bound for bound in (_SHORT_ROW, MAX_KEPT_ROW) if typical(row) <= bound and row <= bound), 0)


def _crosswise_loop(kernel: Kernel, axis: int) -> list[int]:
    """The loop, if any, along which the most arrays lie that vectors along `axis` would have to gather or scatter."""
    if len(kernel.sizes) > kernel.outer or any(store.indices for store in kernel.stores):
        return []
    accesses = [(v, v.dtype) for v in kernel.values] + [(s, kernel.values[s.value].dtype) for s in kernel.stores]
    counts = Counter(
        loop
        for loop, size in enumerate(kernel.sizes)
        for access, dtype in accesses
        if size >= _MIN_ACROSS and is_crosswise(access, dtype, loop, axis)
    )
    return [loop for loop, count in counts.most_common(1) if count <= _MAX_TRANSPOSED]


def _choices(kernel: Kernel, masks: list[int], native: int) -> Iterable[tuple[int, int]]:
    """A running total, and a scatter's writes, must happen one after another."""
    ordered = 0
    for store in kernel.stores:
        for index, _ in store.indices:
            ordered |= masks[index]
    if any(value.op in RUNNING for value in kernel.values):
        ordered |= -1 << kernel.outer
    return [(i, min(native, _power_of_two(n))) for i, n in enumerate(kernel.sizes) if n > 1 and not ordered >> i & 1]


def _work(kernel: Kernel, masks: list[int], axis: int, lanes: int) -> float:
    def steps(mask: int) -> int:
        depth = len(kernel.sizes) if mask >> kernel.outer else kernel.outer if mask else 0
        return math.prod(-(-size // lanes) if i == axis else size for i, size in enumerate(kernel.sizes[:depth]))

    def access(strides: tuple[int, ...], indices: tuple[int, ...], lane_cost: float) -> float:
        is_scattered = strides[axis] not in (0, 1) or any(masks[index] >> axis & 1 for index in indices)
        return lane_cost * lanes if is_scattered and lanes > 1 else 1

    total = sum(
        steps(loops_of(s.strides) | masks[s.value]) * access(s.strides, (), _SCATTER_COST) for s in kernel.stores
    )
    for value, mask in zip(kernel.values, masks):
        if value.op in REDUCTIONS:
            total += steps(-1) + steps(mask) * (2 * math.log2(lanes) if axis >= kernel.outer else 0)
        elif value.argument >= 0:
            total += steps(mask) * access(value.strides, value.operands, _GATHER_COST)
        else:
            total += steps(mask) * value.cost
    return total


def _widened(kernel: Kernel, masks: list[int], size: int, native: int) -> int:
    """Several vectors at a time, so that a reduction has independent running totals."""
    cost = sum(value.cost for value, mask in zip(kernel.values, masks) if mask >> kernel.outer)
    lanes = max(native, min(_power_of_two(size), native * (4 if cost <= 12 else 2 if cost <= 60 else 1)))
    while lanes > native and -size % lanes >= max(native, size // 8):
        lanes //= 2
    return lanes


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
