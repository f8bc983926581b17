"""The QR factorisation, by Householder reflections with LAPACK's signs."""

from __future__ import annotations

from staticgraph.executor.native.codegen.llvm import Val
from staticgraph.executor.native.kernels.foreign import STATUS, WORKSPACE, Job
from staticgraph.executor.native.kernels.linalg import lanes
from staticgraph.executor.native.kernels.linalg.batches import Batch, rule
from staticgraph.executor.native.kernels.linalg.lanes import Builder, Index, Local, Stored, across_the_batch, is_small
from staticgraph.executor.native.kernels.linalg.lapack import Matrix, Routine, call, zeroed

_BLOCK = 48  # reflections that are applied together
_MAX_UNBLOCKED = 80 * 80  # elements


def _reflect(b: Builder, reflectors: Local, k: Index, tau: Val, x: Local, column: Index) -> None:
    """The k-th reflector's vector is 1, and then what lies below the diagonal."""
    along = tau * (x[k, column] + b.dot(k + 1, x.rows, lambda i: (reflectors[i, k], x[i, column])))
    x[k, column] = x[k, column] - along
    for i in b.range(k + 1, x.rows):
        x.subtract((i, column), reflectors[i, k], along)


def _make_reflector(b: Builder, a: Local, k: Index) -> Val:
    """The tau of the reflection I - tau v v.T that clears column k below the diagonal. v is left there instead."""
    below = b.largest(k + 1, a.rows, lambda i: a[i, k])
    is_clear, top = below.eq(0), a[k, k]
    scale = is_clear.select(1, (b.abs(top) > below).select(b.abs(top), below))  # so that no square overflows
    length = scale * b.sqrt(b.dot(k, a.rows, lambda i: (x := a[i, k] / scale, x)))
    new = a[k, k] = is_clear.select(top, -b.fn.intrinsic("copysign", length, top))
    for i in b.range(k + 1, a.rows):
        a[i, k] = a[i, k] / is_clear.select(1, top - new)
    return is_clear.select(0, (new - top) / new)


def orthogonalise(b: Builder, a: Local, columns: int) -> Local:
    """That many columns of Q. R is left in the upper triangle of `a`."""
    rank = min(a.rows, a.columns)
    taus = b.local(rank, 1)
    for k in b.range(0, rank):
        tau = taus[k, 0] = _make_reflector(b, a, k)
        for j in b.range(k + 1, a.columns):
            _reflect(b, a, k, tau, a, j)
    q = b.identity(a.rows, columns)
    for k in b.reversed(0, rank):
        for j in b.range(k, columns):
            _reflect(b, a, k, taus[k, 0], q, j)
    return q


@across_the_batch
def _qr_small(b: Builder, a: Stored, q: Stored, r: Stored) -> None:
    matrix = b.loaded(a)
    basis = orthogonalise(b, matrix, q.columns)
    b.fill(q, lambda i, j: basis[i, j])
    b.fill(r, lambda i, j: (b.number(i) <= b.number(j)).select(matrix[i, j], 0))


def _qr(a: Batch, complete: bool) -> list[Batch]:
    rows, columns, rank = a.rows, a.columns, min(a.rows, a.columns)
    inner = rows if complete else rank
    outputs = [a.like(rows, inner), a.like(inner, columns)]
    if is_small(a, alone=12, in_a_batch=48):
        return lanes.run("qr", _qr_small, [a], outputs, flops=4 * rows * rank * max(columns, inner))
    routine = Routine("qr", a)
    q, r, work = *map(routine.writes, outputs), routine.writes(a)
    factorise = _unblocked if rows * max(columns, inner) <= _MAX_UNBLOCKED else _blocked
    workspace = factorise(routine, a, work, q, r)
    return list(routine.results(workspace_bytes=workspace * a.dtype.itemsize)[:2])


def _upper_triangle(work: Matrix, r: Matrix) -> Job:
    return [*zeroed(r), call("lacpy", r.dtype, "U", min(r.rows, r.columns), r.columns, work, r)]


def _unblocked(routine: Routine, a: Batch, work: Matrix, q: Matrix, r: Matrix) -> int:
    """Returns how many elements of workspace it needs."""
    rows, rank, dtype = a.rows, min(a.rows, a.columns), a.dtype
    workspace = (WORKSPACE, WORKSPACE.moved(rank * dtype.itemsize), STATUS)  # the taus come first
    job = [call("geqr2", dtype, rows, a.columns, work, *workspace), *_upper_triangle(work, r)]
    job += [call("lacpy", dtype, "L", rows, rank, work, q), call("org2r", dtype, rows, q.columns, rank, q, *workspace)]
    routine.then(job, 4 * rows * rank * max(a.columns, q.columns))
    return rank + max(a.columns, q.columns)


def _blocked(routine: Routine, a: Batch, work: Matrix, q: Matrix, r: Matrix) -> int:
    """Likewise. Threads share the columns that each panel is applied to."""
    rows, columns, inner, dtype = a.rows, a.columns, q.columns, a.dtype
    every, rank = range(rows), min(rows, columns)
    width = min(_BLOCK if rank >= 4 * _BLOCK else _BLOCK // 3, rank)
    triangles = routine.writes(a.like(width, rank))  # each panel's reflections are I - V T V'
    panels = [range(rank)[start : start + width] for start in range(0, rank, width)]

    def reflect(own: range, x: Matrix, span: range, transposition: str) -> None:
        vectors, triangle = work.block(every[own.start :], own), triangles.block(range(len(own)), own)

        def job(part: range) -> Job:
            sizes, target = (vectors.rows, len(part), len(own)), x.block(every[own.start :], part)
            form = ("L", transposition, "F", "C")
            return [call("larfb", dtype, *form, *sizes, vectors, triangle, target, WORKSPACE, len(part))]

        routine.then_in_parts(span, job, 4 * vectors.rows * len(span) * len(own))

    for own in panels:
        panel, triangle = work.block(every[own.start :], own), triangles.block(range(len(own)), own)
        routine.then([call("geqrt3", dtype, panel.rows, len(own), panel, triangle, STATUS)], 3 * rows * len(own) ** 2)
        reflect(own, work, range(own.stop, columns), "T")
    routine.then([*_upper_triangle(work, r), call("laset", dtype, "A", rows, inner, 0.0, 1.0, q)], rows * inner)
    for own in reversed(panels):
        reflect(own, q, range(own.start, inner), "N")
    return max(columns, inner) * width


RULES = {"qr": rule(_qr)}
