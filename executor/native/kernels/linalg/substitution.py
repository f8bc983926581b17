"""Triangular systems with many right-hand sides, with vectors across those. BLAS's trsm is slow for few rows."""

from __future__ import annotations

from staticgraph.executor.native.codegen.llvm import I32, I64, PTR, VOID, Function, Val
from staticgraph.executor.native.codegen.maths import element_type
from staticgraph.executor.native.kernels.foreign import STATUS, WORKSPACE, Job
from staticgraph.executor.native.kernels.linalg.batches import Batch
from staticgraph.executor.native.kernels.linalg.lapack import Matrix, Routine
from staticgraph.executor.native.target import Target

_TILE_ROWS, _TILE_VECTORS = 4, 3
_MIN_COLUMNS = 8
_MAX_ROWS = 320  # beyond which the matrix leaves the second-level cache


def suits(right: Batch) -> bool:
    return right.columns >= _MIN_COLUMNS and right.rows <= _MAX_ROWS


def workspace_bytes(routine: Routine, rows: int) -> int:
    return rows * _TILE_VECTORS * routine.region.target.vector_bytes


def substituted(routine: Routine, a: Matrix, b: Matrix, x: Matrix, lower: bool, has_unit_diagonal: bool = False) -> Job:
    """x = inverse(a) @ b, where both are stored by rows and may be one. A zero on the diagonal fails."""
    down, across = (a.stride, 1) if a.by_rows else (1, a.stride)
    # An upper triangle is a lower one with its rows and columns reversed.
    first, sign = (range(1), 1) if lower else (range(a.rows - 1, a.rows), -1)
    matrix = (a.block(first, first).start, sign * down, sign * across)
    sides = [word for side in (b, x) for word in (side.block(first, range(1)).start, sign * side.stride)]
    arguments = (*matrix, *sides, x.rows, x.columns, WORKSPACE, STATUS)
    return [routine.own_call(_generate_substitution, (x.dtype.name, has_unit_diagonal), *arguments)]


def _generate_substitution(target: Target, dtype: str, has_unit_diagonal: bool) -> Function:
    """A strip of columns at a time, in tiles that stay in registers. The workspace holds the strip's solved rows."""
    fn, type = Function(target, VOID, [PTR, I64, I64, PTR, I64, PTR, I64, I64, I64, PTR, PTR]), element_type(dtype)
    a, down, across, b, b_stride, x, x_stride, rows, columns, strip, status = fn.parameters
    lanes = target.lanes(type.bits // 8)
    vector, width = type.times(lanes), _TILE_VECTORS * lanes

    def element(i: Val, j: Val) -> Val:
        return fn.load(type, a.offset(type, i * down + j * across))

    def tile(top: Val, height: int, left: Val, masks: list[Val | None]) -> None:
        def vectors(start: Val) -> list[tuple[Val, Val | None]]:
            return [(start.offset(type, v * lanes), mask) for v, mask in enumerate(masks)]

        starts = [b.offset(type, (top + i) * b_stride + left) for i in range(height)]
        sums = [[fn.cell(fn.load(vector, *where)) for where in vectors(start)] for start in starts]

        def subtract(i: int, j: Val, known: list[Val]) -> None:
            factor = element(top + i, j).splat(lanes)
            for total, term in zip(sums[i], known):
                total.set(fn.fma(-factor, term, total.get()))

        with fn.loop(0, top) as j:
            known = [fn.load(vector, pointer) for pointer, _ in vectors(strip.offset(type, j * width))]
            for i in range(height):
                subtract(i, j, known)
        for i in range(height):
            row, known = top + i, [total.get() for total in sums[i]]
            if not has_unit_diagonal:
                reciprocal = 1 / element(row, row)
                known = [value * reciprocal for value in known]
            for v, (value, where) in enumerate(zip(known, vectors(x.offset(type, row * x_stride + left)))):
                fn.store(value, strip.offset(type, row * width + v * lanes))
                fn.store(value, *where)
            for later in range(i + 1, height):
                subtract(later, row, known)

    def solve_strip(left: Val, masks: list[Val | None]) -> None:
        tall = rows & -_TILE_ROWS
        for start, stop, height in ((0, tall, _TILE_ROWS), (tall, rows, 1)):
            with fn.loop(start, stop, height) as top:
                tile(top, height, left, masks)

    if not has_unit_diagonal:
        with fn.loop(0, rows) as i, fn.when(element(i, i).eq(0)):
            fn.store(fn.const(I32, 1), status)
    whole = columns - columns % width
    with fn.loop(0, whole, width) as left:
        solve_strip(left, [None] * _TILE_VECTORS)
    with fn.loop(whole, columns, lanes) as left:
        solve_strip(left, [fn.first_lanes(columns - left, lanes)])
    return fn


def swapped_rows(routine: Routine, x: Matrix, pivots: Matrix, backwards: bool) -> Job:
    """LAPACK's laswp, for an `x` that is stored by rows."""
    arguments = (x.start, x.stride, x.rows, x.columns, pivots.start)
    return [routine.own_call(_generate_swaps, (x.dtype.name, backwards), *arguments)]


def _generate_swaps(target: Target, dtype: str, backwards: bool) -> Function:
    fn, type = Function(target, VOID, [PTR, I64, I64, I64, PTR]), element_type(dtype)
    x, stride, rows, columns, pivots = fn.parameters
    vector = type.times(target.lanes(type.bits // 8))
    whole = columns & -vector.lanes
    with fn.loop(0, rows) as step:
        row = rows - 1 - step if backwards else step
        pair = [x.offset(type, i * stride) for i in (row, fn.load(I32, pivots.offset(I32, row)).to(I64) - 1)]
        for piece, start, stop in ((vector, 0, whole), (type, whole, columns)):
            with fn.loop(start, stop, piece.lanes) as j:
                pointers = [first.offset(type, j) for first in pair]
                for value, pointer in zip([fn.load(piece, pointer) for pointer in pointers], reversed(pointers)):
                    fn.store(value, pointer)
    return fn
