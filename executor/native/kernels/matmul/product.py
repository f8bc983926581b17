"""What a caller asks for, and what it gets back."""

from __future__ import annotations

from typing import NamedTuple

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.tables import Table
from staticgraph.executor.native.graph.kernel import OpenTable
from staticgraph.passes.tiling.shares import Shares


class Product(NamedTuple):
    """C = A B over strided operands. Strides are in elements; those of A and B may be zero or negative.

    With `epilogue`, C is not written. Each finished block goes, while it is in cache, to
    `void epilogue(ptr own_args, ptr block, i64 block_row_stride, i64 row_begin, i64 row_end, i64 column_begin,
    i64 column_end)`. Rows are numbered flat over batch and m. Column bounds are multiples of the lane count, or n.
    """

    dtype: str  # "float32" or "float64"
    batch: tuple[tuple[int, int, int, int], ...]  # (size, a_stride, b_stride, c_stride), outermost first
    m: tuple[int, int, int]  # (size, a_stride, c_stride)
    n: tuple[int, int]  # (size, b_stride); C's stride is 1
    k: tuple[tuple[int, int, int], ...]  # (size, a_stride, b_stride), outermost first
    accumulate: bool = False  # C += A B; never together with an epilogue
    epilogue: bool = False
    packed: bool = False  # B is the buffer that plan_packing's routine wrote
    capacities: tuple[tuple[int, int], ...] = ()  # each size that is an extent, and the most that it can be
    narrow: bool = False  # which is in bfloat16
    sums_as_packed: bool = False  # B is not packed, but a product of few rows is to give the bits that it would then


class Routine(NamedTuple):
    """A kernel `i32 f(ptr args, i64 begin, i64 end, ptr scratch)` that does tasks [begin, end).

    `args` holds 64-bit words, the descriptor's address first. Then come A, B and C for a product; A, B, the
    epilogue and its own arguments for a product with an epilogue; B and the buffer for packing.
    """

    code: jit.Code
    descriptor: Table | OpenTable
    shares: Shares  # of one task to a piece
    scratch_bytes: int
    longest_share: float = 1.0  # the busiest thread's part of the arithmetic
