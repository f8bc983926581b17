"""Kernels for small matrices. An algorithm is written for one matrix, and runs with one in each lane of a vector."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from staticgraph.errors import Error
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import I8, I32, I64, PTR, Function, Operand, Type, Val
from staticgraph.executor.native.codegen.maths import element_type
from staticgraph.executor.native.graph.kernel import Argument, Call, NativeKernel, Use
from staticgraph.executor.native.graph.layout import permuting
from staticgraph.executor.native.kernels.linalg.batches import Batch, Strided
from staticgraph.executor.native.target import Target
from staticgraph.ir.value import Spec

Index = Val | int

_MAX_UNROLLED = 4  # rows and columns, up to which a matrix stays in registers
_MIN_INTERLEAVED = 64  # entries
_SCRATCH_START = 64


class Stored:
    """The current matrices of an operand or result."""

    def __init__(self, layout: Strided, start: Val, strides: Sequence[Val], first: Val, lanes: int) -> None:
        """Where entries lie side by side, the other strides grow with the batch, so they are given at run time."""
        self.fn, self.type, self.lanes = start.fn, element_type(layout.dtype), lanes
        self.rows, self.columns, self.entry_stride = layout.rows, layout.columns, layout.entry_stride
        self.start = start.offset(self.type, first * layout.entry_stride)
        self.strides: Sequence[Index] = strides if layout.entry_stride == 1 else layout[-2:]

    def pointer(self, row: Index, column: Index, lane: int = 0) -> Val:
        return self.start.offset(self.type, row * self.strides[0] + column * self.strides[1] + lane * self.entry_stride)

    def __getitem__(self, index: tuple[Index, Index]) -> Val:
        if self.entry_stride == 1:
            return self.fn.load(self.type.times(self.lanes), self.pointer(*index))
        vector = self.fn.load(self.type, self.pointer(*index)).splat(self.lanes)
        for lane in range(1, self.lanes if self.entry_stride else 0):
            element = self.fn.load(self.type, self.pointer(*index, lane))
            vector = self.fn.emit(vector.type, f"insertelement {vector}, {element}, i64 {lane}")
        return vector

    def __setitem__(self, index: tuple[Index, Index], value: Operand) -> None:
        vector = self.fn.coerce(value, self.type.times(self.lanes))
        if self.entry_stride == 1:
            return self.fn.store(vector, self.pointer(*index))
        for lane in range(self.lanes):
            self.fn.store(vector.lane(lane), self.pointer(*index, lane))


class Local:
    """A matrix of vectors to work in."""

    def __init__(self, start: Val, type: Type, rows: int, columns: int) -> None:
        self.fn, self.start, self.type, self.rows, self.columns = start.fn, start, type, rows, columns

    def pointer(self, row: Index, column: Index) -> Val:
        return self.start.offset(self.type, (row * self.columns + column) * self.type.lanes)

    def __getitem__(self, index: tuple[Index, Index]) -> Val:
        return self.fn.load(self.type, self.pointer(*index))

    def __setitem__(self, index: tuple[Index, Index], value: Operand) -> None:
        self.fn.store(self.fn.coerce(value, self.type), self.pointer(*index))

    def subtract(self, index: tuple[Index, Index], x: Val, y: Val) -> None:
        """Take `x * y` from an element."""
        self[index] = self.fn.fma(-x, y, self[index])

    def swap_where(self, mask: Val, first: tuple[Index, Index], second: tuple[Index, Index]) -> None:
        x, y = self[first], self[second]
        self[first], self[second] = mask.select(y, x), mask.select(x, y)


class Builder:
    """What an algorithm is written with. Its loops are Python's: unrolled for the smallest matrices, else emitted."""

    def __init__(self, fn: Function, lanes: int, first: Strided) -> None:
        self.fn, self.type = fn, element_type(first.dtype).times(lanes)
        self.limits = np.finfo(first.dtype)
        self.is_unrolled = max(first.rows, first.columns) <= _MAX_UNROLLED
        self.scratch_used = _SCRATCH_START

    def range(self, start: Index, stop: Index) -> Iterator[Index]:
        if self.is_unrolled and isinstance(start, int) and isinstance(stop, int):
            yield from range(start, stop)
        else:
            with self.fn.loop(start, stop) as index:
                yield index

    def reversed(self, start: Index, stop: Index) -> Iterator[Index]:
        return (start + stop - 1 - index for index in self.range(start, stop))

    def const(self, value: float) -> Val:
        return self.fn.const(self.type, value)

    def number(self, index: Index) -> Val:
        """An index as a float in every lane."""
        return self.const(index) if isinstance(index, int) else index.to(self.type).splat(self.type.lanes)

    def max(self, i: Index, j: Index) -> Index:
        return max(i, j) if isinstance(i, int) and isinstance(j, int) else self.fn.intrinsic("smax", i, j)

    def min(self, i: Index, j: Index) -> Index:
        return min(i, j) if isinstance(i, int) and isinstance(j, int) else self.fn.intrinsic("smin", i, j)

    def abs(self, x: Val) -> Val:
        return self.fn.intrinsic("fabs", x)

    def sqrt(self, x: Val) -> Val:
        return self.fn.intrinsic("sqrt", x)

    def local(self, rows: int, columns: int) -> Local:
        if self.is_unrolled:
            return Local(self.fn.stack(self.type, rows * columns), self.type, rows, columns)
        start = self.fn.parameters[3].offset(I8, self.scratch_used)
        self.scratch_used += rows * columns * self.type.lanes * self.type.bits // 8
        return Local(start, self.type, rows, columns)

    def fill(self, matrix: Local | Stored, element: Callable[[Index, Index], Operand]) -> None:
        for i in self.range(0, matrix.rows):
            for j in self.range(0, matrix.columns):
                matrix[i, j] = element(i, j)

    def loaded(self, stored: Stored) -> Local:
        matrix = self.local(stored.rows, stored.columns)
        self.fill(matrix, lambda i, j: stored[i, j])
        return matrix

    def identity(self, rows: int, columns: int) -> Local:
        matrix = self.local(rows, columns)
        self.fill(matrix, lambda i, j: 0)
        for i in self.range(0, min(rows, columns)):
            matrix[i, i] = 1
        return matrix

    def lower_triangle(self, stored: Stored) -> Local:
        """The rest is left unset."""
        matrix = self.local(stored.rows, stored.rows)
        for i in self.range(0, stored.rows):
            for j in self.range(0, i + 1):
                matrix[i, j] = stored[i, j]
        return matrix

    def store_lower_triangle(self, matrix: Local, stored: Stored) -> None:
        for i in self.range(0, stored.rows):
            for j in self.range(0, i + 1):
                stored[i, j] = matrix[i, j]
            for j in self.range(i + 1, stored.rows):
                stored[i, j] = 0

    def dot(self, start: Index, stop: Index, pair: Callable[[Index], tuple[Val, Val]]) -> Val:
        total = self.fn.cell(self.const(0))
        for i in self.range(start, stop):
            total.set(self.fn.fma(*pair(i), total.get()))
        return total.get()

    def largest(self, start: Index, stop: Index, element: Callable[[Index], Val]) -> Val:
        """In size. It is NaN if any is, and 0 if there are none."""
        best = self.fn.cell(self.const(0))
        for i in self.range(start, stop):
            size = self.abs(element(i))
            best.set(((size > best.get()) | size.ne(size)).select(size, best.get()))
        return best.get()

    def if_any(self, mask: Val) -> AbstractContextManager[None]:
        """Skip a loop that would change no lane. Unrolled, it costs less than a mispredicted branch."""
        return nullcontext() if self.is_unrolled else self.fn.when(self.fn.any(mask))

    def fail_where(self, mask: Val) -> None:
        with self.fn.when(self.fn.any(mask)):
            self.fn.ret(1)


def across_the_batch(algorithm: Callable[..., None]) -> Callable[..., Function]:
    """The generator of a kernel that runs `algorithm(builder, *operands, *results, *settings)` on every entry.

    The kernel's arguments are the number of entries, and then each array with its row and column strides. A task is
    one vector of entries. The last overlaps the one before, and writes the same results again.
    """

    @functools.wraps(algorithm)
    def generate(target: Target, lanes: int, layouts: tuple[Strided, ...], *settings: Hashable) -> Function:
        fn = Function(target, I32, [PTR, I64, I64, PTR])
        arguments, begin, end, _ = fn.parameters
        last, builder = fn.word(arguments, 0) - lanes, Builder(fn, lanes, layouts[0])
        words = [
            (fn.word(arguments, i, PTR), [fn.word(arguments, i + 1), fn.word(arguments, i + 2)])
            for i in range(1, 3 * len(layouts), 3)
        ]
        with fn.loop(begin, end) as task:
            first = fn.intrinsic("smin", task * lanes, last)
            matrices = [Stored(layout, *given, first, lanes) for layout, given in zip(layouts, words)]
            algorithm(builder, *matrices, *settings)
        assert builder.scratch_used <= _scratch_bytes(lanes, layouts[0])
        return fn

    return generate


def _scratch_bytes(lanes: int, first: Strided) -> int:
    """Room for four square matrices and as many vectors."""
    side = max(first.rows, first.columns)
    return _SCRATCH_START + 4 * side * (side + 1) * lanes * np.dtype(first.dtype).itemsize


@dataclass(frozen=True, eq=False)
class AcrossTheBatch(NativeKernel):
    generate: Callable[..., Function]
    lanes: int
    layouts: tuple[Strided, ...]
    settings: tuple[Hashable, ...]
    offsets: Sequence[int]  # of the inputs, in bytes
    count: int
    flops_each: int
    error: Callable[[], Error] | None

    def calls(self, use: Use) -> list[Call]:
        fixed = tuple(x._replace(row_stride=0, column_stride=0) if x.entry_stride == 1 else x for x in self.layouts)
        code = jit.load(self.generate, use.target, self.lanes, fixed, *self.settings)
        starts = [*(start.moved(offset) for start, offset in zip(use.inputs, self.offsets)), *use.outputs]
        arguments: list[Argument] = [self.count]
        for start, layout in zip(starts, self.layouts, strict=True):
            arguments += [start, layout.row_stride, layout.column_stride]
        tasks, moves = -(-self.count // self.lanes), self.lanes * sum(x.rows * x.columns for x in self.layouts)
        shares = use.shares(tasks, tasks * 2 * (self.flops_each + moves))
        return [Call(code, arguments, shares, _scratch_bytes(self.lanes, self.layouts[0]))]

    @property
    def flops(self) -> int:
        return self.count * self.flops_each

    def failure(self, status: int, value: int) -> Error:
        assert self.error is not None
        return self.error()


def _lanes(a: Batch) -> int:
    """As many as the batch fills."""
    lanes = a.region.target.lanes(a.dtype.itemsize)
    while lanes > a.entries:
        lanes //= 2
    return lanes


def is_small(a: Batch, alone: int, in_a_batch: int) -> bool:
    """Whether a kernel of ours beats LAPACK, given the most rows and columns for which it does in those two cases."""
    return max(a.rows, a.columns) <= (in_a_batch if _lanes(a) >= 4 else alone)


def run(
    name: str,
    generate: Callable[..., Function],
    inputs: Sequence[Batch],
    outputs: Sequence[Spec],
    *settings: Hashable,
    flops: float,
    error: Callable[[], Error] | None = None,
) -> list[Batch]:
    """The results of an algorithm. All the inputs have the same batch, and `flops` is for one entry.

    Many very small results are stored with the batch as their last axis. The ops that follow keep that order, so they
    too run with one matrix in each lane, and the next such kernel loads whole vectors.
    """
    first, region, entries = inputs[0], inputs[0].region, inputs[0].entries
    is_interleaved = max(first.rows, first.columns) <= _MAX_UNROLLED and entries >= _MIN_INTERLEAVED
    views, layouts = zip(*(batch.strided() for batch in inputs))
    for shape, dtype in outputs:
        rows, columns = shape[-2:]
        strides = (1, columns * entries, entries) if is_interleaved else (rows * columns, columns, 1)
        layouts += (Strided(dtype.name, rows, columns, *strides),)
    offsets = [view.layout.offset * view.node.dtype.itemsize for view in views]
    kernel = AcrossTheBatch(generate, _lanes(first), layouts, settings, offsets, entries, int(flops), error)
    results = region.call(name, kernel, [view.node for view in views], outputs)
    if is_interleaved:
        results = [region.look(view, permuting((view.node.size // entries, entries), (1, 0))) for view in results]
    return [Batch(region, view, spec.shape) for view, spec in zip(results, outputs)]
