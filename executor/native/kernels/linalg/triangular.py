"""Triangular systems, and Cholesky factors."""

from __future__ import annotations

from staticgraph.executor.native.kernels.foreign import STATUS, Job
from staticgraph.executor.native.kernels.linalg import lanes, substitution
from staticgraph.executor.native.kernels.linalg.batches import Batch, batch_of, rule
from staticgraph.executor.native.kernels.linalg.lanes import Builder, Local, Stored, across_the_batch, is_small
from staticgraph.executor.native.kernels.linalg.lapack import (
    Matrix,
    Routine,
    as_one_system,
    by_triangle,
    call,
    subtract_product,
    zeroed,
)
from staticgraph.ops.linalg.matrices import singular
from staticgraph.ops.linalg.triangular import not_positive_definite

_BLOCK = 96  # columns of a factor that are finished at a time


def substitute(b: Builder, a: Local | Stored, x: Local, lower: bool, has_unit_diagonal: bool = False) -> None:
    """Solve a triangular system for the column `x`, in place."""
    for j in b.range(0, a.rows) if lower else b.reversed(0, a.rows):
        known = x[j, 0] = x[j, 0] if has_unit_diagonal else x[j, 0] / a[j, j]
        for i in b.range(j + 1, a.rows) if lower else b.range(0, j):
            x.subtract((i, 0), a[i, j], known)


def is_small_system(a: Batch, right: Batch) -> bool:
    return not substitution.suits(right) and is_small(a, alone=12, in_a_batch=32 if right.columns <= 2 else 12)


@across_the_batch
def _solve_small(b: Builder, a: Stored, right: Stored, solution: Stored, lower: bool) -> None:
    for i in b.range(0, a.rows):
        b.fail_where(a[i, i].eq(0))
    matrix, x = b.loaded(a) if right.columns > 2 else a, b.local(a.rows, 1)
    with b.fn.loop(0, right.columns) as column:
        b.fill(x, lambda i, _: right[i, column])
        substitute(b, matrix, x, lower)
        for i in b.range(0, a.rows):
            solution[i, column] = x[i, 0]


def solve_checked(a: Matrix, x: Matrix, lower: bool, diagonal: str = "N") -> Job:
    """As "trsm" for an `x` that is stored by columns, but a zero on the diagonal fails."""
    return [call("trtrs", x.dtype, a.triangle(lower), a.transposition, diagonal, x.rows, x.columns, a, x, STATUS)]


def _solve(a: Batch, right: Batch, lower: bool) -> Batch:
    right = right.spread(batch := batch_of(a, right))
    if is_small_system(each := a.spread(batch), right):
        outputs, flops = [right.like(right.rows, right.columns)], a.rows**2 * right.columns
        operands = [each, right]
        return lanes.run("solve_triangular", _solve_small, operands, outputs, lower, flops=flops, error=singular)[0]
    right, restored = as_one_system(a, right)
    routine, rows = Routine("solve_triangular", right), range(a.rows)
    matrix, columns, flops = routine.reads(a if a.entries == right.entries else each), range(right.columns), a.rows**2
    if substitution.suits(right):
        given, x = routine.reads(right, by_rows=True), routine.writes(right.like(a.rows, right.columns), by_rows=True)

        def solve(part: range) -> Job:
            return substitution.substituted(routine, matrix, given.block(rows, part), x.block(rows, part), lower)
    else:
        x = routine.writes(right)

        def solve(part: range) -> Job:
            return solve_checked(matrix, x.block(rows, part), lower)

    routine.then_in_parts(columns, solve, flops * right.columns)
    return restored(routine.results(singular, substitution.workspace_bytes(routine, a.rows))[0])


@across_the_batch
def _cholesky_small(b: Builder, a: Stored, result: Stored) -> None:
    factor, size = b.lower_triangle(a), a.rows
    for j in b.range(0, size):
        b.fail_where(factor[j, j] <= 0)
        pivot = factor[j, j] = b.sqrt(factor[j, j])
        for i in b.range(j + 1, size):
            below = factor[i, j] = factor[i, j] / pivot
            for k in b.range(j + 1, i + 1):
                factor.subtract((i, k), below, factor[k, j])
    b.store_lower_triangle(factor, result)


def _blocks(size: int, width: int) -> list[tuple[range, range, range]]:
    """For each block of columns: those before it, its own, and those after it."""
    return [(range(size)[:i], range(size)[i : i + width], range(size)[i + width :]) for i in range(0, size, width)]


def _cholesky(a: Batch) -> Batch:
    size = a.rows
    if is_small(a, alone=12, in_a_batch=48):
        outputs, flops = [a.like(size, size)], size**3 / 3
        return lanes.run("cholesky", _cholesky_small, [a], outputs, flops=flops, error=not_positive_definite)[0]
    routine = Routine("cholesky", a)
    factor = routine.writes(a, by_rows=True)
    for before, own, after in _blocks(size, _BLOCK if routine.threads > 1 and size >= 3 * _BLOCK else size):
        _finish_columns(routine, factor, before, own, after)
    return routine.results(not_positive_definite)[0]


def _finish_columns(routine: Routine, factor: Matrix, before: range, own: range, after: range) -> None:
    """One step of the left-looking factorisation, whose updates split evenly by rows."""
    corner, beside, width = factor.block(own, own), factor.block(own, before), len(own)

    def update(rows: range) -> Job:
        return subtract_product(factor.block(rows, own), factor.block(rows, before), beside.T)

    def divide(rows: range) -> Job:
        return [*by_triangle("trsm", corner, factor.block(rows, own).T, lower=True), *zeroed(factor.block(own, rows))]

    routine.then_in_parts(range(own.start, factor.rows), update, 2 * (width + len(after)) * width * len(before))
    factorise = call("potrf", factor.dtype, corner.triangle(lower=True), width, corner, STATUS)
    routine.then([factorise, *zeroed(corner, "above")], width**3 / 3)
    routine.then_in_parts(after, divide, len(after) * width**2)


@across_the_batch
def _cholesky_gradient_small(b: Builder, stored_factor: Stored, given: Stored, result: Stored) -> None:
    """The steps of `_cholesky_small`, backwards."""
    factor, g, size = b.lower_triangle(stored_factor), b.lower_triangle(given), given.rows
    for j in b.reversed(0, size):
        for i in b.range(j + 1, size):
            for k in b.range(j + 1, i + 1):
                g.subtract((i, j), g[i, k], factor[k, j])
                g.subtract((k, j), g[i, k], factor[i, j])
        for i in b.range(j + 1, size):
            g[i, j] = g[i, j] / factor[j, j]
            g.subtract((j, j), g[i, j], factor[i, j])
        g[j, j] = g[j, j] / (factor[j, j] * 2)
    b.store_lower_triangle(g, result)


def _cholesky_gradient(factors: Batch, given: Batch) -> Batch:
    """It takes a sixth of the arithmetic of the formula with whole matrices."""
    size = factors.rows
    if is_small(factors, alone=12, in_a_batch=48):
        outputs, flops = [given.like(size, size)], 2 * size**3 / 3
        return lanes.run("cholesky_gradient", _cholesky_gradient_small, [factors, given], outputs, flops=flops)[0]
    routine = Routine("cholesky_gradient", factors)
    factor, g = routine.reads(factors), routine.writes(given, by_rows=True)
    for before, own, after in reversed(_blocks(size, _BLOCK if size >= 6 * _BLOCK else _BLOCK // 3)):
        _pull_back_columns(routine, factor, g, before, own, after)
    routine.then([call("scal", g.dtype, size, 0.5, g.start, size + 1)], size)
    return routine.results()[0]


def _pull_back_columns(routine: Routine, factor: Matrix, g: Matrix, before: range, own: range, after: range) -> None:
    """One step of Murray's blocked algorithm (arXiv:1602.07527). It leaves twice the diagonal's gradient."""
    corner, for_corner, width = factor.block(own, own), g.block(own, own), len(own)

    def below(rows: range) -> Job:
        divided = by_triangle("trsm", corner.T, g.block(rows, own).T, lower=False)
        return [*divided, *subtract_product(g.block(rows, before), g.block(rows, own), factor.block(own, before))]

    def from_below(columns: range) -> Job:
        return subtract_product(g.block(own, columns), g.block(after, own).T, factor.block(after, columns))

    def from_corner(columns: range) -> Job:
        return subtract_product(g.block(own, columns), for_corner, factor.block(own, columns))

    routine.then_in_parts(after, below, len(after) * width * (width + 2 * len(before)))
    routine.then_in_parts(range(own.stop), from_below, 2 * width * own.stop * len(after))
    job = [*by_triangle("trmm", corner.T, for_corner, lower=False)]
    for i in range(1, width):  # mirror the lower triangle
        row, column = for_corner.block(range(i, i + 1), range(i)), for_corner.block(range(i), range(i, i + 1))
        job.append(call("copy", g.dtype, i, row.start, 1, column))
    for side in (for_corner, for_corner.T):
        job += by_triangle("trsm", corner.T, side, lower=False)
    routine.then(job, 3 * width**3)
    routine.then_in_parts(before, from_corner, 2 * width**2 * len(before))
    routine.then(zeroed(for_corner, "above"), 0)


RULES = {"solve_triangular": rule(_solve), "cholesky": rule(_cholesky), "cholesky_gradient": rule(_cholesky_gradient)}
