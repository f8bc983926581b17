"""The LU factorisation with partial pivoting, and solving with it."""

from __future__ import annotations

from staticgraph.executor.native.codegen.llvm import I32, I64, PTR, VOID, Function
from staticgraph.executor.native.kernels.foreign import STATUS, WORKSPACE, CCall, Job
from staticgraph.executor.native.kernels.linalg import lanes, substitution
from staticgraph.executor.native.kernels.linalg.batches import Batch, batch_of, rule
from staticgraph.executor.native.kernels.linalg.elimination import generate_elimination, workspace_elements
from staticgraph.executor.native.kernels.linalg.lanes import Builder, Stored, across_the_batch, is_small
from staticgraph.executor.native.kernels.linalg.lapack import (
    Matrix,
    Routine,
    as_one_system,
    by_triangle,
    call,
    subtract_product,
)
from staticgraph.executor.native.kernels.linalg.triangular import is_small_system, solve_checked, substitute
from staticgraph.executor.native.target import Target
from staticgraph.ir.dtypes import int32
from staticgraph.ops.linalg.matrices import singular

_BLOCK = 64  # columns that one thread factors, while the others wait
_MAX_WHOLE = 144  # rows


@across_the_batch
def _factor_small(b: Builder, a: Stored, factors: Stored, pivots: Stored) -> None:
    fn, lu, size = b.fn, b.loaded(a), a.rows
    for k in b.range(0, size):
        largest, chosen = fn.cell(b.abs(lu[k, k])), fn.cell(b.number(k))
        for i in b.range(k + 1, size):
            is_larger = b.abs(lu[i, k]) > largest.get()
            largest.set(is_larger.select(b.abs(lu[i, k]), largest.get()))
            chosen.set(is_larger.select(b.number(i), chosen.get()))
        pivots[k, 0] = chosen.get().to(I32) + 1
        for i in b.range(k + 1, size):
            with b.if_any(is_chosen := chosen.get().eq(b.number(i))):
                for j in b.range(0, size):
                    lu.swap_where(is_chosen, (k, j), (i, j))
        pivot = lu[k, k].eq(0).select(1, lu[k, k])
        for i in b.range(k + 1, size):
            multiple = lu[i, k] = lu[i, k] / pivot
            for j in b.range(k + 1, size):
                lu.subtract((i, j), multiple, lu[k, j])
    b.fill(factors, lambda i, j: lu[j, i])


def _swapped_rows(x: Matrix, pivots: Matrix, rows: range, step: int = 1) -> Job:
    return [call("laswp", x.dtype, x.columns, x, rows.start + 1, rows.stop, pivots.start, step)] if x.columns else []


def _factor(a: Batch) -> list[Batch]:
    size = a.rows
    if is_small(a, alone=12, in_a_batch=16):
        outputs = [a.like(size, size), a.like(size, 1, int32)]
        return lanes.run("lu_factor", _factor_small, [a], outputs, flops=2 * size**3 / 3)
    routine, every = Routine("lu_factor", a), range(size)
    lu, pivots = routine.writes(a), routine.writes(a.like(size, 1, int32))
    width = size if size <= _MAX_WHOLE else _BLOCK if size >= 12 * _BLOCK else _BLOCK // 2
    for start in range(0, size, width):
        _eliminate(routine, lu, pivots, every[start : start + width])

    def swap_earlier(columns: range) -> Job:
        panels = [(every[i : i + width], every[i + width :]) for i in range(0, size - width, width)]
        parts = [(range(max(own.start, columns.start), min(own.stop, columns.stop)), after) for own, after in panels]
        return [swap for part, after in parts for swap in _swapped_rows(lu.block(every, part), pivots, after)]

    routine.then_in_parts(every[:-1], swap_earlier, 16 * size * (size - width))
    factors, swaps = routine.results(workspace_bytes=workspace_elements(size, width) * a.dtype.itemsize)
    return [factors.T, swaps]


def _eliminate(routine: Routine, lu: Matrix, pivots: Matrix, own: range) -> None:
    """One step of the right-looking factorisation: a panel, and then the columns after it."""
    every, width = range(lu.rows), len(own)
    panel, after = lu.block(every[own.start :], own), every[own.stop :]
    arguments = (panel.start, panel.rows, width, panel.stride, pivots.block(own, range(1)).start, own.start, WORKSPACE)
    factorise = routine.own_call(generate_elimination, [lu.dtype.name], *arguments)
    routine.then([factorise], (panel.rows - width / 3) * width**2)

    def update(columns: range) -> Job:
        upper = lu.block(own, columns)
        return [
            *_swapped_rows(lu.block(every, columns), pivots, own),
            *by_triangle("trsm", lu.block(own, own), upper, lower=True, diagonal="U"),
            *subtract_product(lu.block(after, columns), lu.block(after, own), upper),
        ]

    routine.then_in_parts(after, update, len(after) * width * (2 * len(after) + width))


@across_the_batch
def _solve_small(
    b: Builder, factors: Stored, pivots: Stored, right: Stored, solution: Stored, transposed: bool
) -> None:
    size = factors.rows
    lu, x, swaps = b.local(size, size), b.local(size, 1), b.local(size, 1)
    b.fill(lu, lambda i, j: factors[i, j] if transposed else factors[j, i])
    b.fill(swaps, lambda i, _: (pivots[i, 0] - 1).to(b.type))
    for i in b.range(0, size):
        b.fail_where(lu[i, i].eq(0))

    def permute() -> None:
        for k in b.reversed(0, size) if transposed else b.range(0, size):
            for i in b.range(k + 1, size):
                x.swap_where(swaps[k, 0].eq(b.number(i)), (k, 0), (i, 0))

    with b.fn.loop(0, right.columns) as column:
        b.fill(x, lambda i, _: right[i, column])
        if not transposed:
            permute()
        substitute(b, lu, x, lower=True, has_unit_diagonal=not transposed)
        substitute(b, lu, x, lower=False, has_unit_diagonal=transposed)
        if transposed:
            permute()
        for i in b.range(0, size):
            solution[i, column] = x[i, 0]


def _generate_pivot_check(target: Target) -> Function:
    """`void f(pivots, count, status)`. A program from a file may hold any pivots, and LAPACK trusts them."""
    fn = Function(target, VOID, [PTR, I64, PTR])
    pivots, count, status = fn.parameters
    with fn.loop(0, count) as i:
        row = fn.load(I32, pivots.offset(I32, i)).to(I64)
        with fn.when((row < 1) | (row > count)):
            fn.store(fn.const(I32, 1), status)
    return fn


def _solve(factors: Batch, pivots: Batch, right: Batch, transposed: bool) -> Batch:
    right, size = right.spread(batch := batch_of(factors, right)), factors.rows
    each = [factors.spread(batch), pivots.spread(batch)]
    if is_small_system(each[0], right):
        outputs, flops = [right.like(size, right.columns)], 2 * size**2 * right.columns
        return lanes.run("lu_solve", _solve_small, [*each, right], outputs, transposed, flops=flops, error=singular)[0]
    right, restored = as_one_system(factors, right)
    routine, every = Routine("lu_solve", right), range(size)
    lu, given = (routine.reads(x, by_rows=True) for x in ((factors, pivots) if factors.entries == 1 else each))
    x = routine.writes(right, by_rows=substitution.suits(right))
    matrix = lu if transposed else lu.T  # they are stored by columns

    def solve(columns: range) -> Job:
        part = x.block(every, columns)
        job: list[CCall] = []
        for lower in (True, False):
            has_unit_diagonal = lower != transposed
            if x.by_rows:
                job += substitution.substituted(routine, matrix, part, part, lower, has_unit_diagonal)
            else:
                job += solve_checked(matrix, part, lower, "U" if has_unit_diagonal else "N")
        if x.by_rows:
            swaps = substitution.swapped_rows(routine, part, given, backwards=transposed)
        else:
            swaps = _swapped_rows(part, given, every, -1 if transposed else 1)
        return [*job, *swaps] if transposed else [*swaps, *job]

    routine.then([routine.own_call(_generate_pivot_check, (), given.start, size, STATUS)], size)
    routine.then_in_parts(range(x.columns), solve, 2 * size**2 * x.columns)
    return restored(routine.results(singular, substitution.workspace_bytes(routine, size))[0])


RULES = {"lu_factor": rule(_factor), "lu_solve": rule(_solve, vectors=[1])}
