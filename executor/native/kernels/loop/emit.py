"""LLVM for a loop kernel: explicit vectors, masked tails, and each value in the outermost loop it can be in.

A kernel is `i32 f(arguments, begin, end, scratch)`. `arguments` holds the first and last loops' sizes, then pointers,
then each `Word`; `begin` and `end` count the first loop's steps. It returns 0, or one more than the number of the guard
that failed, with the offending index in `scratch`. An epilogue has the signature that the matmul calls.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext

from staticgraph.executor.native.codegen.llvm import F64, I1, I8, I32, I64, PTR, VOID, Cell, Function, Type, Val
from staticgraph.executor.native.codegen.maths import POINTWISE, element_type
from staticgraph.executor.native.graph.loop_ir import Kernel, Store, Value, Word, dependencies, is_crosswise
from staticgraph.executor.native.graph.nodes import REDUCTIONS, RUNNING
from staticgraph.executor.native.kernels.loop.blocks import BLOCK_ROWS, Block, lane_offsets
from staticgraph.executor.native.kernels.loop.opening import COSTLY, MAX_UNROLLED_STEPS
from staticgraph.executor.native.kernels.loop.vectorize import MAX_KEPT_ROW
from staticgraph.executor.native.target import Target

_COMBINE = {
    "sum": "add",
    "cumsum": "add",
    "prod": "multiply",
    "cumprod": "multiply",
    "max": "maximum",
    "min": "minimum",
}
_MAX_KEPT_BYTES = 32 << 10  # in all: a thread's stack may be small
_ROWS_AHEAD = 2  # in an epilogue, whose block is a part of each row
_BYTES_AHEAD = 2048
_FLUSH_TO_ZERO = 1 << 15  # in x86's control register


def generate_loop(target: Target, kernel: Kernel) -> Function:
    return _Emitter(target, kernel).fn


@contextmanager
def _flushing_subnormals(fn: Function) -> Iterator[None]:
    saved, changed = fn.stack(I32), fn.stack(I32)
    fn.call_named("llvm.x86.sse.stmxcsr", VOID, saved)
    fn.statement(f"store {fn.emit(I32, f'load i32, {saved}') | _FLUSH_TO_ZERO}, {changed}")
    fn.call_named("llvm.x86.sse.ldmxcsr", VOID, changed)
    yield
    fn.call_named("llvm.x86.sse.ldmxcsr", VOID, saved)


class _Point:
    """A place in the loop nest: the indices so far, the mask of a vector's real lanes, the values computed."""

    def __init__(self, indices: tuple[Val | int, ...], mask: Val | None, known: dict[Hashable, Val]) -> None:
        self.indices, self.mask, self.known = indices, mask, known

    def inside(self, index: Val | int, mask: Val | None) -> _Point:
        return _Point((*self.indices, index), self.mask if mask is None else mask, dict(self.known))


class _Emitter:
    def __init__(self, target: Target, kernel: Kernel) -> None:
        self.kernel, self.values = kernel, kernel.values
        self.masks = dependencies(kernel)
        self.stages: list[int] = []  # how many passes over the inner loops must come before each value
        for value in kernel.values:
            self.stages.append(max((self.stages[i] for i in value.operands), default=0) + (value.op in REDUCTIONS))
        self.totals: dict[int, Cell] = {}
        self.rows: dict[int, Val] = {}  # costly values that an earlier pass left on the stack
        self.kept_bytes = 0
        if kernel.is_epilogue:
            self.fn = fn = Function(target, VOID, [PTR, PTR, I64, I64, I64, I64, I64])
            arguments, self.block, self.block_stride, *bounds = fn.parameters
            self.bounds = {0: (bounds[0], bounds[1]), 1: (bounds[2], bounds[3])}
        else:
            self.fn = fn = Function(target, I32, [PTR, I64, I64, PTR])
            arguments, begin, end, self.scratch = fn.parameters
            if kernel.axis == 0 and kernel.lanes > 1:
                begin, end = begin * kernel.lanes, fn.intrinsic("smin", end * kernel.lanes, fn.word(arguments, 0))
            self.bounds = {0: (begin, end)}
            if len(kernel.sizes) > 1 and kernel.sizes[-1] == 0:
                self.bounds[len(kernel.sizes) - 1] = (fn.const(I64, 0), fn.word(arguments, 1))
        count = 1 + max([value.argument for value in kernel.values] + [store.argument for store in kernel.stores])
        self.pointers = [fn.word(arguments, 2 + i, PTR) for i in range(count)]
        self.words = [fn.word(arguments, 2 + count + i) for i in range(kernel.word_count)]
        with _flushing_subnormals(fn) if kernel.flushes and target.is_x86 else nullcontext():
            self.outer_loops(_Point((), None, {}))

    def number(self, item: Word | int) -> Val | int:
        return self.words[item.index] if isinstance(item, Word) else item

    # Loops

    def loop(self, point: _Point, body: Callable[[_Point], None]) -> None:
        """Run `body` at each step of the next loop."""
        fn, kernel, level = self.fn, self.kernel, len(point.indices)
        start, stop = self.bounds.get(level, (0, self.number(kernel.sizes[level])))
        step = kernel.lanes if level == kernel.axis else 1
        is_ragged = level == kernel.axis and kernel.is_ragged
        if isinstance(stop, int) and stop <= step:
            body(point.inside(0, fn.first_lanes(stop, step) if is_ragged else None))
        elif not is_ragged or fn.target.has_avx512:
            with fn.loop(start, stop, step, at_least_once=True) as index:
                body(point.inside(index, fn.first_lanes(stop - index, step) if is_ragged else None))
        else:  # masks are slow here, so only the last vector has one
            tail = stop - ((stop - start) & (step - 1))
            with fn.loop(start, tail, step) as index:
                body(point.inside(index, None))
            with fn.when(fn.coerce(tail, I64) < stop):
                body(point.inside(tail, fn.first_lanes(stop - tail, step)))

    def outer_loops(self, point: _Point) -> None:
        level, outer = len(point.indices), self.kernel.outer
        for i, mask in enumerate(self.masks):
            if mask < 1 << level and not self.stages[i]:
                self.compute(i, point)
        if level == outer - 2 and self.kernel.is_blocked:
            start, stop = self.bounds.get(level, (0, self.number(self.kernel.sizes[level])))
            with self.fn.loop(start, stop, BLOCK_ROWS, at_least_once=True) as first:
                rows = self.fn.intrinsic("smin", stop - first, self.fn.const(I64, BLOCK_ROWS))
                self.loop(point.inside(first, None), lambda corner: self.one_block(point, corner, rows))
            return
        if level < outer:
            self.loop(point, self.outer_loops)
            return
        is_per_row = [not any(store.strides[outer:]) for store in self.kernel.stores]
        if len(self.kernel.sizes) > outer:
            self.passes(point, [store for store, per_row in zip(self.kernel.stores, is_per_row) if not per_row])
        self.store_all([store for store, per_row in zip(self.kernel.stores, is_per_row) if per_row], point)

    def one_block(self, outside: _Point, corner: _Point, rows: Val) -> None:
        """A few steps of the second last loop, at one step of the last."""
        fn, kernel, axis, (first, column) = self.fn, self.kernel, self.kernel.axis, corner.indices[-2:]

        def block(access: Value | Store, i: int) -> Block | None:
            if not is_crosswise(access, self.values[i].dtype, axis - 1, axis):
                return None
            start = self.pointers[access.argument].offset(self.type(i), self.position(access.strides, corner))
            return Block(self.type(i).times(kernel.lanes), start, self.number(access.strides[axis]), rows, corner.mask)

        loads = {i: found for i, value in enumerate(self.values) if (found := block(value, i))}
        stores = {store: found for store in kernel.stores if (found := block(store, store.value))}
        for source in loads.values():
            source.fill()
        with fn.loop(0, rows, at_least_once=True) as row:
            point = outside.inside(row + first, None).inside(column, corner.mask)
            point.known.update((i, fn.load(source.vector, source.row(row))) for i, source in loads.items())
            for i in range(len(self.values)):
                self.compute(i, point)
            for store, results in stores.items():
                fn.store(point.known[store.value].splat(kernel.lanes), results.row(row))
            self.store_all([store for store in kernel.stores if store not in stores], point)
        for store, results in stores.items():
            results.flush(store.accumulates)

    def passes(self, point: _Point, stores: list[Store]) -> None:
        """The passes over the inner loops. Each finishes the reductions that the one before made possible."""
        unrolled, self.rows = self.unrolled_points(point), {}
        reductions = [i for i, value in enumerate(self.values) if value.op in REDUCTIONS]
        for stage in range(max(self.stages) + 1):
            for i, mask in enumerate(self.masks):
                if self.stages[i] == stage and not mask >> self.kernel.outer:
                    self.compute(i, point)
            summed = [i for i in reductions if self.stages[i] == stage + 1]
            stored = [store for store in stores if self.stages[store.value] == stage]
            if not summed and not stored:
                continue
            for i in summed + [i for i, value in enumerate(self.values) if value.op in RUNNING]:
                self.totals[i] = self.fn.cell(self.identity(i))
            kept = {} if unrolled else self.rows_to_keep(stage)

            def body(
                inside: _Point, summed: list[int] = summed, stored: list[Store] = stored, kept: dict[int, Val] = kept
            ) -> None:
                if len(inside.indices) < len(self.kernel.sizes):
                    return self.loop(inside, body)
                for i in summed:
                    self.accumulate(i, inside)
                for i, row in kept.items():
                    self.fn.store(self.compute(i, inside), row.offset(self.type(i), inside.indices[-1]))
                self.store_all(stored, inside)

            for inside in unrolled:
                inside.known.update(point.known)
                body(inside)
            if not unrolled:
                body(point)
            self.rows.update(kept)
            for i in summed:
                point.known[i] = self.finish(i)

    def unrolled_points(self, point: _Point) -> list[_Point]:
        """Every step of the inner loops, if they are few: their values then stay in registers between passes."""
        kernel = self.kernel
        if any(isinstance(size, Word) for size in kernel.sizes[kernel.outer :]):
            return []
        ranges = [
            range(0, kernel.sizes[i], kernel.lanes if i == kernel.axis else 1)
            for i in range(kernel.outer, len(kernel.sizes))
        ]
        steps = math.prod(map(len, ranges))
        if steps != 1 and (
            steps == 0 or steps > MAX_UNROLLED_STEPS or steps * len(self.values) * kernel.lanes > 64 * 40
        ):
            return []
        points = []
        for indices in itertools.product(*ranges):
            left = kernel.sizes[-1] - indices[-1]
            is_partial = kernel.axis >= kernel.outer and left < kernel.lanes
            mask = self.fn.first_lanes(left, kernel.lanes) if is_partial else point.mask
            points.append(_Point((*point.indices, *indices), mask, {}))
        return points

    def rows_to_keep(self, stage: int) -> dict[int, Val]:
        """Stack space for the costly values of this pass that a later one needs again."""
        kernel = self.kernel
        if (
            len(kernel.sizes) != kernel.outer + 1
            or kernel.axis < kernel.outer
            or not 0 < kernel.longest_row <= MAX_KEPT_ROW
        ):
            return {}
        pending = [i for i, value in enumerate(self.values) if self.stages[i] - (value.op in REDUCTIONS) > stage]
        seen, kept = set(pending), {}
        while pending:
            for i in self.values[pending.pop()].operands:
                if i not in seen and i not in self.rows and self.masks[i] >> kernel.outer:
                    seen.add(i)
                    size = kernel.longest_row * self.type(i).bits // 8
                    is_costly = self.stages[i] <= stage and self.values[i].cost >= COSTLY and self.type(i) != I1
                    if is_costly and self.kept_bytes + size <= _MAX_KEPT_BYTES:
                        self.kept_bytes += size
                        kept[i] = self.fn.stack(
                            self.type(i).times(kernel.lanes), -(-kernel.longest_row // kernel.lanes)
                        )
                    else:
                        pending.append(i)
        return kept

    # Reductions

    def identity(self, i: int) -> Val:
        kernel, op, type = self.kernel, _COMBINE[self.values[i].op], self.type(i)
        if op == "add" and type.is_float and (kernel.has_long_sums or self.values[i].op == "cumsum"):
            type = F64
        greatest = math.inf if type.is_float else 1 if type == I1 else 2 ** (type.bits - 1) - 1
        least = -math.inf if type.is_float else 0 if type == I1 else -greatest - 1
        zero = -0.0 if self.values[i].op == "cumsum" else 0
        return self.fn.const(
            type.times(kernel.lanes), {"add": zero, "multiply": 1, "maximum": least, "minimum": greatest}[op]
        )

    def accumulate(self, i: int, point: _Point) -> Val:
        total, value = self.totals[i], self.values[i]
        old, term = total.get(), self.compute(value.operands[0], point).to(total.type).splat(self.kernel.lanes)
        new = POINTWISE[_COMBINE[value.op]].emit(old, term)
        total.set(new if point.mask is None or self.kernel.axis < self.kernel.outer else point.mask.select(new, old))
        return new

    def finish(self, i: int) -> Val:
        total, combine = self.totals[i].get(), POINTWISE[_COMBINE[self.values[i].op]].emit
        while self.kernel.axis >= self.kernel.outer and total.type.lanes > 1:
            half = total.type.lanes // 2
            halves = [total.shuffle(total, range(a, a + half)) if half > 1 else total.lane(a) for a in (0, half)]
            total = combine(*halves)
        return total.to(self.type(i))

    # Values

    def type(self, i: int) -> Type:
        return element_type(self.values[i].dtype)

    def lanes(self, i: int) -> int:
        return self.kernel.lanes if self.masks[i] >> self.kernel.axis & 1 else 1

    def compute(self, i: int, point: _Point) -> Val:
        if i not in point.known:
            point.known[i] = self.evaluate(i, self.values[i], point)
        return point.known[i]

    def evaluate(self, i: int, value: Value, point: _Point) -> Val:
        fn, type, lanes = self.fn, self.type(i), self.lanes(i)
        mask = point.mask if lanes > 1 else None
        if i in self.rows:
            return fn.load(type.times(lanes), self.rows[i].offset(type, point.indices[-1]))
        if value.op in RUNNING:
            return self.accumulate(i, point).to(type)
        if value.op == "literal":
            (text,) = value.attrs
            return fn.const(type, float(text) if type.is_float else text == "True" if type == I1 else int(text))
        if value.op == "iota":
            first = fn.coerce(self.position(value.strides, point), I64) + self.number(value.attrs[0])
            return first + lane_offsets(fn, self.number(value.strides[self.kernel.axis]), lanes).to(I64)
        if value.op == "product":
            (row, column), (first_row, _), (first_column, _) = point.indices, self.bounds[0], self.bounds[1]
            address = self.block.offset(type, (row - first_row) * self.block_stride - first_column).offset(type, column)
            return fn.load(type.times(lanes), address, mask)
        if value.op in ("load", "gather"):
            address = self.address(value.argument, type, value.strides, tuple(zip(value.operands, value.attrs)), point)
            return self.read(type, lanes, address, mask)
        operands = [self.compute(operand, point).splat(lanes) for operand in value.operands]
        attrs = dict(value.attrs)
        if value.op == "require":
            self.fail_where(~operands[1], i, None, mask)
            return operands[0]
        if value.op == "check_index":
            index, size = operands[0].to(I64), self.number(attrs["size"])
            self.fail_where((index < (-size if attrs["wrap"] else 0)) | (index >= size), i, index, mask)
            return (index < 0).select(index + size, index)
        if (negated := attrs.pop("negated", None)) is not None:
            operands[negated] = -operands[negated]
        return POINTWISE[value.op].emit(*operands, **attrs)

    def fail_where(self, bad: Val, i: int, index: Val | None, mask: Val | None) -> None:
        fn, bad = self.fn, bad if mask is None else bad & mask
        with fn.when(fn.any(bad)):
            if index is not None:
                index = bad.select(index, 0)
                if index.type.lanes > 1:
                    index = fn.call_named(f"llvm.vector.reduce.umax.{index.type.suffix}", I64, index)
                fn.store(index, self.scratch)
            fn.ret(i + 1)

    # Memory

    def position(self, strides: tuple[int, ...], point: _Point) -> Val | int:
        """The sum of index times stride, with its partial sums shared between accesses."""
        total: Val | int = 0
        for level, (index, stride) in enumerate(zip(point.indices, strides)):
            if stride and not (isinstance(index, int) and index == 0):
                key = strides[: level + 1]
                if key not in point.known:
                    term = index if stride == 1 else index * self.number(stride)
                    point.known[key] = self.fn.coerce(term if isinstance(total, int) else total + term, I64)
                total = point.known[key]
        return total

    def address(
        self, argument: int, type: Type, strides: tuple[int, ...], indices: tuple[tuple[int, int], ...], point: _Point
    ) -> Val:
        """A pointer to the first lane if the lanes are consecutive or all the same; else one pointer per lane."""
        fn, type, kernel = self.fn, I8 if type == I1 else type, self.kernel
        pointer = self.pointers[argument].offset(type, self.position(strides, point))
        step = strides[kernel.axis] if kernel.lanes > 1 else 0
        varying = []
        for index, stride in indices:
            term = self.compute(index, point) * self.number(stride)
            if term.type.lanes == 1:
                pointer = pointer.offset(type, term)
            else:
                varying.append(term)
        if varying:
            return pointer.offset(type, sum(varying, lane_offsets(fn, self.number(step), kernel.lanes).to(I64)))
        if step in (0, 1):
            return pointer
        return pointer.offset(type, lane_offsets(fn, self.number(step), kernel.lanes))

    def prefetch(self, address: Val, type: Type, strides: tuple[int, ...]) -> None:
        """Ask early for lines that will be written: each must first be taken from the cores that have read it."""
        if strides[0] and strides[self.kernel.axis] == 1 and self.kernel.lanes > 1:
            rows_ahead = address.offset(type, _ROWS_AHEAD * self.number(strides[0]))
            self.fn.prefetch(rows_ahead if self.kernel.is_epilogue else address.offset(I8, _BYTES_AHEAD), to_write=True)

    def read(self, type: Type, lanes: int, address: Val, mask: Val | None) -> Val:
        if type == I1:
            return self.fn.load(I8.times(lanes), address, mask).ne(0)
        return self.fn.load(type.times(lanes), address, mask)

    def store_all(self, stores: list[Store], point: _Point) -> None:
        """All the loads come before any store, so a result may overwrite an operand."""
        results = [self.compute(store.value, point) for store in stores]
        for store, result in zip(stores, results):
            type, lanes = self.type(store.value), self.kernel.lanes if store.strides[self.kernel.axis] else 1
            address = self.address(store.argument, type, store.strides, store.indices, point)
            mask, result = point.mask if lanes > 1 else None, result.splat(lanes)
            if self.kernel.prefetches and not store.indices and type != I1:
                self.prefetch(address, type, store.strides)
            if store.accumulates:
                result = self.read(type, lanes, address, mask) + result
            self.fn.store(result.to(I8) if type == I1 else result, address, mask)
