"""What both directions do with one block of scores.

A block has a row for each key and a lane for each query. So a softmax's maximum and sum go down the rows, and no
vector is ever reduced across its lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from staticgraph.executor.native.codegen.llvm import I8, I32, I64, PTR, Function, Val
from staticgraph.executor.native.codegen.maths import element_type
from staticgraph.executor.native.codegen.maths.threefry import threefry
from staticgraph.executor.native.target import Target
from staticgraph.ops.dropout import MASK_BITS

QUERIES, KEYS = 64, 96  # of a block, which then fits the first-level cache
_TILE_ROWS = 6


class Variant(NamedTuple):
    """All that the code depends on. The lengths and the number of heads are arguments."""

    dtype: str
    width: int  # of queries and keys
    value_width: int
    scale: float
    is_causal: bool
    mask: str  # "", "bool" or "float"
    mask_has_rows: bool  # or else it is the same for every query
    dropout_p: float


class Matrix(NamedTuple):
    """Strides count elements."""

    start: Val
    row: int
    column: int = 1

    @property
    def T(self) -> Matrix:
        return Matrix(self.start, self.column, self.row)


class Emitter:
    """The arguments are the numbers below, the mask's table and the pointers that the caller names."""

    def __init__(self, target: Target, variant: Variant, pointers: Sequence[str]) -> None:
        self.fn = fn = Function(target, I32, [PTR, I64, I64, PTR])
        self.variant, self.element = variant, element_type(variant.dtype)
        self.lanes = target.lanes(self.element.bits // 8)
        self.vector = self.element.times(self.lanes)
        arguments, self.begin, self.end, self._free = fn.parameters
        numbers = [fn.word(arguments, i) for i in range(5)]
        self.queries, self.keys, self.parts, self.mask_row, self.mask_column = numbers
        names = ["mask_starts", "mask", "key", "training", *pointers]
        self.pointers = {name: fn.word(arguments, len(numbers) + i, PTR) for i, name in enumerate(names)}

    def scratch(self, rows: int, columns: int) -> Matrix:
        start, self._free = self._free, self._free.offset(self.element, rows * columns)
        return Matrix(start, columns)

    def rows_of(self, name: str, first_row: Val, width: int) -> Matrix:
        return Matrix(self.pointers[name].offset(self.element, first_row * width), width)

    def at(self, matrix: Matrix, row: Val | int, column: Val | int = 0) -> Val:
        return matrix.start.offset(self.element, row * matrix.row + column * matrix.column)

    def load(self, matrix: Matrix, row: Val | int, column: Val) -> Val:
        return self.fn.load(self.vector, self.at(matrix, row, column))

    def fill(self, matrix: Matrix, rows: Val | int, value: float) -> None:
        lanes = math.gcd(self.lanes, matrix.row)
        with self.fn.loop(0, rows * matrix.row, lanes) as index:
            self.fn.store(self.fn.const(self.element.times(lanes), value), matrix.start.offset(self.element, index))

    def copy(self, source: Matrix, target: Matrix, rows: Val, columns: int, factor: float = 1) -> None:
        with self.fn.loop(0, rows) as row, self.fn.loop(0, columns) as column:
            value = self.fn.load(self.element, self.at(source, row, column))
            self.fn.store(value * factor, self.at(target, row, column))

    def pack_across(self, source: Matrix, target: Matrix, count: Val, factor: float = 1) -> None:
        """Give each of `count` queries a lane of the target, and the other lanes zeros."""
        with self.fn.when(count < QUERIES):
            self.fill(target, source.row, 0)
        self.copy(source, target.T, count, source.row, factor)

    def multiply(self, a: Matrix, b: Matrix, c: Matrix, rows: Val | int, depth: Val | int, adds: bool = False) -> None:
        """`c = a @ b`, or `c += a @ b`. The rows of `b` and `c` are dense, and as long as each other."""
        fn, lanes = self.fn, math.gcd(self.lanes, c.row)
        span = lanes * (4 if fn.target.vector_registers >= 32 else 2)
        whole = c.row // span * span
        with fn.loop(0, rows, _TILE_ROWS, at_least_once=True) as first:
            # A tile that reaches past the end repeats the last row, and stores the same sums there again.
            tile = [fn.intrinsic("smin", first + i, rows - 1) for i in range(_TILE_ROWS)]
            with fn.loop(0, whole, span) as column:
                self._tile(a, b, c, tile, [column + i for i in range(0, span, lanes)], lanes, depth, adds)
            if whole < c.row:
                self._tile(a, b, c, tile, range(whole, c.row, lanes), lanes, depth, adds)

    def _tile(
        self, a: Matrix, b: Matrix, c: Matrix, rows: Sequence[Val], columns: Sequence[Val | int], lanes: int,
        depth: Val | int, adds: bool,
    ) -> None:  # fmt: skip
        fn, vector = self.fn, self.element.times(lanes)
        sums = [[fn.cell(fn.const(vector, 0)) for _ in columns] for _ in rows]
        starts = [self.at(a, row) for row in rows]
        with fn.loop(0, depth, at_least_once=True) as term:
            b_row = [fn.load(vector, self.at(b, term, column)) for column in columns]
            for start, row_sums in zip(starts, sums):
                factor = fn.load(self.element, start.offset(self.element, term * a.column)).splat(lanes)
                for total, b_vector in zip(row_sums, b_row):
                    total.set(fn.fma(factor, b_vector, total.get()))
        places = [self.at(c, row, column) for row in rows for column in columns]
        totals = [total.get() for row_sums in sums for total in row_sums]
        if adds:
            totals = [total + fn.load(vector, place) for total, place in zip(totals, places)]
        for result, place in zip(totals, places):
            fn.store(result, place)

    @contextmanager
    def each_key_block(self, first_query: Val, count: Val) -> Iterator[tuple[Val, Val]]:
        """The first key and the number of keys of each block that these queries can see."""
        stop = self.fn.intrinsic("smin", self.keys, first_query + count) if self.variant.is_causal else self.keys
        with self.fn.loop(0, stop, KEYS, at_least_once=True) as first:
            yield first, self.fn.intrinsic("smin", stop - first, KEYS)

    @contextmanager
    def each_vector(self, first_query: Val, keys: Val) -> Iterator[tuple[Val, Val, Val]]:
        """For each vector of a block: its row, its column and its lanes' queries, the last one for spare lanes."""
        fn = self.fn
        with fn.loop(0, QUERIES, self.lanes) as column:
            queries = fn.intrinsic("smin", fn.vector(I64, range(self.lanes)) + (first_query + column), self.queries - 1)
            with fn.loop(0, keys, at_least_once=True) as row:
                yield row, column, queries

    def mask(self, scores: Matrix, head: Val, first_query: Val, first_key: Val, keys: Val) -> None:
        fn, variant = self.fn, self.variant
        if variant.is_causal:
            with (
                fn.when(first_key + keys - 1 > first_query),
                self.each_vector(first_query, keys) as (row, column, queries),
            ):
                is_seen = queries.to(I32) >= (first_key + row).to(I32)
                fn.store(is_seen.select(self.load(scores, row, column), -math.inf), self.at(scores, row, column))
        if variant.mask:
            entry = I8 if variant.mask == "bool" else self.element
            start = self.pointers["mask"].offset(entry, fn.word(self.pointers["mask_starts"], head))
            with self.each_vector(first_query, keys) as (row, column, queries):
                place = start.offset(entry, (first_key + row) * self.mask_column)
                place = place.offset(entry, queries * self.mask_row) if variant.mask_has_rows else place
                given, score = fn.load(entry.times(place.type.lanes), place), self.load(scores, row, column)
                masked = given.ne(0).select(score, -math.inf) if variant.mask == "bool" else score + given
                fn.store(masked, self.at(scores, row, column))

    def drop(
        self, pairs: Sequence[tuple[Matrix, Matrix]], head: Val, first_query: Val, first_key: Val, keys: Val
    ) -> None:
        """Dropout from each pair's first block into its second, with the draws that the composite would make."""
        fn, p = self.fn, self.variant.dropout_p
        key, is_training = fn.word(self.pointers["key"], 0), fn.load(I8, self.pointers["training"]).ne(0)
        with self.each_vector(first_query, keys) as (row, column, queries):
            values = [fn.cell(self.load(source, row, column)) for source, _ in pairs]
            with fn.when(is_training):
                bits = threefry(key.splat(self.lanes), (queries + head * self.queries) * self.keys + (first_key + row))
                is_kept = (bits.to(I32) & (2**MASK_BITS - 1)) >= round(p * 2**MASK_BITS)
                for value in values:
                    value.set(value.get() * is_kept.select(fn.const(self.vector, 1 / (1 - p) if p < 1 else 0), 0))
            for value, (_, target) in zip(values, pairs):
                fn.store(value.get(), self.at(target, row, column))
