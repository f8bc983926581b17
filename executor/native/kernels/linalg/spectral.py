"""Singular values and symmetric eigenvalues: Jacobi's rotations for small matrices, divide and conquer for others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from staticgraph.executor.native.codegen.llvm import I1, I32, I64, PTR, VOID, Cell, Function, Val
from staticgraph.executor.native.codegen.maths import element_type
from staticgraph.executor.native.kernels.foreign import STATUS, WORKSPACE, Job
from staticgraph.executor.native.kernels.linalg import lanes
from staticgraph.executor.native.kernels.linalg.batches import Batch, rule
from staticgraph.executor.native.kernels.linalg.lanes import Builder, Index, Local, Stored, across_the_batch, is_small
from staticgraph.executor.native.kernels.linalg.lapack import Matrix, Routine, call
from staticgraph.executor.native.kernels.linalg.orthogonal import orthogonalise
from staticgraph.executor.native.target import Target
from staticgraph.ops.linalg.spectral import not_converged

_MAX_SWEEPS = 30  # convergence is quadratic, and takes fewer than ten
_BLOCK = 64  # LAPACK's widest, which sets how much workspace it can use


def _scaled(b: Builder, rows: int, columns: int, element: Callable[[Index, Index], Val]) -> tuple[Local, Val]:
    """The matrix over its largest element, so that no square overflows, and that element. NaN and inf fail."""
    matrix = b.local(rows, columns)
    b.fill(matrix, element)
    largest = b.largest(0, rows, lambda i: b.largest(0, columns, lambda j: matrix[i, j]))
    b.fail_where(~(largest <= float(b.limits.max)))
    scale = largest.eq(0).select(1, largest)
    b.fill(matrix, lambda i, j: matrix[i, j] / scale)
    return matrix, scale


@contextmanager
def _sweeps(b: Builder) -> Iterator[Cell]:
    """Repeat until a sweep leaves the cell false in every lane."""
    done = b.fn.label()
    with b.fn.loop(0, _MAX_SWEEPS):
        has_rotated = b.fn.cell(b.fn.const(I1.times(b.type.lanes), 0))
        yield has_rotated
        b.fn.jump_if(~b.fn.any(has_rotated.get()), done)
    b.fn.place(done)


def _rotation(b: Builder, first: Val, second: Val, between: Val, rotates: Val) -> tuple[Val, Val, Val]:
    """The tangent, cosine and sine that make [[first, between], [between, second]] diagonal.

    A lane that has converged is not rotated at all, so that no result depends on the matrices beside it.
    """
    half = (second - first) * 0.5
    root = b.fn.intrinsic("copysign", b.sqrt(b.fn.fma(half, half, between * between)), half)
    tangent = rotates.select(between / (half + root), 0)
    cosine = 1 / b.sqrt(b.fn.fma(tangent, tangent, 1))
    return tangent, cosine, tangent * cosine


def _rotate_columns(b: Builder, x: Local, p: Index, q: Index, cosine: Val, sine: Val) -> None:
    for i in b.range(0, x.rows):
        left, right = x[i, p], x[i, q]
        x[i, p], x[i, q] = b.fn.fma(cosine, left, -(sine * right)), b.fn.fma(cosine, right, sine * left)


def _sort(b: Builder, keys: Local, *matrices: Local) -> None:
    """Put a row of keys in ascending order, and the matrices' columns with them."""
    for p in b.range(0, keys.columns):
        for q in b.range(p + 1, keys.columns):
            with b.if_any(is_out_of_order := keys[0, q] < keys[0, p]):
                for matrix in (keys, *matrices):
                    for i in b.range(0, matrix.rows):
                        matrix.swap_where(is_out_of_order, (i, p), (i, q))


def _generate_finite_check(target: Target, dtype: str, is_triangle: bool) -> Function:
    """`void f(lines, count, length, status)`. With `is_triangle`, line i has i + 1 elements that count."""
    fn, type = Function(target, VOID, [PTR, I64, I64, PTR]), element_type(dtype)
    lines, count, length, status = fn.parameters
    with fn.loop(0, count) as line, fn.loop(0, line + 1 if is_triangle else length) as i:
        x = fn.load(type, lines.offset(type, line * length + i))
        with fn.when((x - x).ne(0)):
            fn.store(fn.const(I32, 1), status)
    return fn


def _require_finite(routine: Routine, a: Matrix, is_triangle: bool = False) -> Job:
    """LAPACK may print, or loop for ever, on NaN and inf."""
    lines = (a.rows, a.columns) if a.by_rows else (a.columns, a.rows)
    return [routine.own_call(_generate_finite_check, (a.dtype.name, is_triangle), a.start, *lines, STATUS)]


@across_the_batch
def _svd_small(b: Builder, a: Stored, u: Stored, s: Stored, v: Stored) -> None:
    """Rotate pairs of columns until all are orthogonal. Reflections then find U, even where a column has vanished."""
    rows, columns, eps = a.rows, a.columns, float(b.limits.eps)
    (x, scale), right = _scaled(b, rows, columns, lambda i, j: a[i, j]), b.identity(columns, columns)

    def product(p: Index, q: Index) -> Val:
        return b.dot(0, rows, lambda i: (x[i, p], x[i, q]))

    with _sweeps(b) as has_rotated:
        for p in b.range(0, columns):
            for q in b.range(p + 1, columns):
                first, second, between = product(p, p), product(q, q), product(p, q)
                rotates = between * between > b.fn.fma(first * second, rows * eps**2, eps**5)
                has_rotated.set(has_rotated.get() | rotates)
                _, cosine, sine = _rotation(b, first, second, between, rotates)
                for matrix in (x, right):
                    _rotate_columns(b, matrix, p, q, cosine, sine)
    keys = b.local(1, columns)
    b.fill(keys, lambda _, j: -product(j, j))
    _sort(b, keys, x, right)
    left = orthogonalise(b, x, u.columns)
    b.fill(u, lambda i, j: left[i, j])
    b.fill(s, lambda i, _: b.sqrt(-keys[0, i]) * scale)
    b.fill(v, lambda i, j: (x[j, j] < 0).select(-right[i, j], right[i, j]))


def _svd(a: Batch, full_matrices: bool, values_only: bool) -> list[Batch]:
    rows, columns = a.rows, a.columns
    if rows < columns:
        u, s, vh = _svd(a.T, full_matrices, values_only)
        return [vh.T, s, u.T]
    outputs = [a.like(rows, rows if full_matrices else columns), a.like(columns, 1), a.like(columns, columns)]
    if columns <= 16 and is_small(a, alone=4, in_a_batch=32):
        u, s, v = lanes.run("svd", _svd_small, [a], outputs, flops=40 * rows * columns**2, error=not_converged)
        return [u, s, v.T]
    routine = Routine("svd", a)
    left, values, right, work = *map(routine.writes, outputs), routine.writes(a)
    length = 4 * columns**2 + 7 * columns + _BLOCK * (rows + 3 * columns + _BLOCK + 1)
    workspace = (WORKSPACE, length, WORKSPACE.moved(length * a.dtype.itemsize), STATUS)
    extent = "N" if values_only else "A" if full_matrices else "S"
    factorise = call("gesdd", a.dtype, extent, rows, columns, work, values.start, left, right, *workspace)
    flops = 4 * rows * columns**2 if values_only else 6 * rows * columns**2 + 14 * columns**3
    routine.then([*_require_finite(routine, work), factorise], flops)
    return list(routine.results(not_converged, length * a.dtype.itemsize + 32 * columns)[:3])


@across_the_batch
def _eigh_small(b: Builder, a: Stored, values: Stored, vectors: Stored) -> None:
    size, eps, lower = a.rows, float(b.limits.eps), b.lower_triangle(a)
    x, scale = _scaled(b, size, size, lambda i, j: lower[b.max(i, j), b.min(i, j)])
    basis = b.identity(size, size)
    with _sweeps(b) as has_rotated:
        for p in b.range(0, size):
            for q in b.range(p + 1, size):
                first, second, between = x[p, p], x[q, q], x[p, q]
                rotates = between * between > b.fn.fma(b.abs(first * second), eps**2 / 4, eps**5)
                has_rotated.set(has_rotated.get() | rotates)
                tangent, cosine, sine = _rotation(b, first, second, between, rotates)
                for matrix in (x, basis):
                    _rotate_columns(b, matrix, p, q, cosine, sine)
                x[p, p], x[q, q] = b.fn.fma(-tangent, between, first), b.fn.fma(tangent, between, second)
                x[p, q] = x[q, p] = rotates.select(0, between)
                for i in b.range(0, size):
                    x[p, i], x[q, i] = x[i, p], x[i, q]
    keys = b.local(1, size)
    b.fill(keys, lambda _, j: x[j, j])
    _sort(b, keys, basis)
    b.fill(values, lambda i, _: keys[0, i] * scale)
    b.fill(vectors, lambda i, j: basis[i, j])


def _eigh(a: Batch, values_only: bool) -> list[Batch]:
    size = a.rows
    if is_small(a, alone=4, in_a_batch=16):
        outputs = [a.like(size, 1), a.like(size, size)]
        return lanes.run("eigh", _eigh_small, [a], outputs, flops=40 * size**3, error=not_converged)
    routine = Routine("eigh", a)
    values, x = routine.writes(a.like(size, 1)), routine.writes(a, by_rows=True)
    length, integers = 2 * size**2 + 6 * size + 1 + _BLOCK * (size + _BLOCK + 1), 5 * size + 3
    workspace = (WORKSPACE, length, WORKSPACE.moved(length * a.dtype.itemsize), integers, STATUS)
    factorise = call(
        "syevd", a.dtype, "N" if values_only else "V", x.triangle(lower=True), size, x, values.start, *workspace
    )
    routine.then([*_require_finite(routine, x, is_triangle=True), factorise], (4 / 3 if values_only else 9) * size**3)
    eigenvalues, by_rows = routine.results(not_converged, length * a.dtype.itemsize + 4 * integers)
    return [eigenvalues, by_rows.T]


RULES = {"svd": rule(_svd, optional=[0, 2]), "eigh": rule(_eigh, optional=[1])}
