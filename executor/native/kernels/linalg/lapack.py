"""Calls of SciPy's BLAS and LAPACK. Each has one thread: ours share out a batch, or a large matrix's blocks."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from staticgraph.errors import Error
from staticgraph.executor.locks import Guarded
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import Function
from staticgraph.executor.native.graph.nodes import Node, View
from staticgraph.executor.native.kernels.foreign import At, CCall, Foreign, Job, Phase
from staticgraph.executor.native.kernels.linalg.batches import Batch
from staticgraph.ir.value import Spec

if TYPE_CHECKING:
    from threadpoolctl import LibController

_MIN_PART = 32  # rows or columns that one thread takes
_MIN_SHARED_FLOPS = 400_000


@functools.cache
def _address(name: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack

    capsule = {**cython_lapack.__pyx_capi__, **cython_blas.__pyx_capi__}[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule))


class _OneThread(Guarded):
    """While any run is inside, BLAS starts no threads of its own. They would spin, on the cores that ours need."""

    def __init__(self) -> None:
        super().__init__()
        self.runs = 0
        self.limited: list[tuple[LibController, int]] = []

    @functools.cached_property
    def libraries(self) -> list[LibController]:
        """Only those that are loaded are found, and a plan that calls SciPy's has loaded it."""
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas").lib_controllers

    def __enter__(self) -> None:
        with self.lock:
            if not self.runs:
                self.limited = [(library, count) for library in self.libraries if (count := library.num_threads) != 1]
                for library, _ in self.limited:
                    library.set_num_threads(1)
            self.runs += 1

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.runs -= 1
            for library, count in () if self.runs else self.limited:
                library.set_num_threads(count)


_ONE_THREAD = _OneThread()


class Matrix(NamedTuple):
    """A matrix in one of a kernel's arrays. To Fortran, one that is stored `by_rows` is its transpose."""

    start: At
    dtype: np.dtype
    rows: int
    columns: int
    stride: int  # from one column to the next, or one row to the next, in elements
    by_rows: bool

    @property
    def T(self) -> Matrix:
        return self._replace(rows=self.columns, columns=self.rows, by_rows=not self.by_rows)

    def block(self, rows: range, columns: range) -> Matrix:
        slow, fast = (rows.start, columns.start) if self.by_rows else (columns.start, rows.start)
        start = self.start.moved((slow * self.stride + fast) * self.dtype.itemsize)
        return self._replace(start=start, rows=len(rows), columns=len(columns))

    @property
    def transposition(self) -> str:
        return "T" if self.by_rows else "N"

    def triangle(self, lower: bool) -> str:
        return "L" if lower != self.by_rows else "U"


def call(name: str, dtype: np.dtype, *arguments: Matrix | At | str | int | float) -> CCall:
    """A routine, named without its letter for the dtype. A Matrix stands for its start and its leading dimension."""
    is_single = dtype.itemsize == 4
    passed: list[At | int | bytes] = []
    for argument in arguments:
        if isinstance(argument, Matrix):
            passed += [argument.start, struct.pack("i", argument.stride)]
        elif isinstance(argument, At):
            passed.append(argument)
        elif isinstance(argument, str):
            passed.append(argument.encode())
        else:
            passed.append(struct.pack("i" if isinstance(argument, int) else "f" if is_single else "d", argument))
    return CCall(_address(("s" if is_single else "d") + name), passed)


def subtract_product(c: Matrix, a: Matrix, b: Matrix) -> Job:
    """c -= a @ b"""
    if c.by_rows:
        return subtract_product(c.T, b.T, a.T)
    sizes = (c.rows, c.columns, a.columns)
    return [call("gemm", c.dtype, a.transposition, b.transposition, *sizes, -1.0, a, b, 1.0, c)] if all(sizes) else []


def by_triangle(name: str, a: Matrix, b: Matrix, lower: bool, diagonal: str = "N") -> Job:
    """b = inverse(a) @ b for "trsm", and b = a @ b for "trmm". A `diagonal` of "U" is taken to be all ones."""
    if b.by_rows:
        side, form = "R", (a.triangle(lower), a.T.transposition, diagonal, b.columns, b.rows)
    else:
        side, form = "L", (a.triangle(lower), a.transposition, diagonal, b.rows, b.columns)
    return [call(name, b.dtype, side, *form, 1.0, a, b)] if b.rows and b.columns else []


def zeroed(a: Matrix, part: str = "all") -> Job:
    """Zeros in "all" of `a`, or strictly "above" its diagonal."""
    if part == "above":
        a = a.block(range(min(a.rows, a.columns - 1)), range(1, a.columns))
    fortran = a.T if a.by_rows else a
    which = "A" if part == "all" else a.triangle(lower=False)
    return [call("laset", a.dtype, which, fortran.rows, fortran.columns, 0.0, 0.0, a)] if a.rows and a.columns else []


class Routine:
    """A kernel while it is put together: first its inputs, then its outputs, then the phases of its work."""

    def __init__(self, name: str, like: Batch) -> None:
        self.name, self.region, self.entries = name, like.region, like.entries
        self.nodes: list[Node] = []
        self.inputs: list[tuple[int, int]] = []
        self.outputs: list[tuple[Spec | View, Spec, bool]] = []  # how each starts, its type as stored, and by_rows
        self.phases: list[Phase] = []
        self.codes: list[jit.Code] = []

    def reads(self, batch: Batch, by_rows: bool = False) -> Matrix:
        """An input, as it lies if BLAS can take that, or certainly `by_rows`."""
        assert not self.outputs
        view, layout = batch.strided(needs_runs=True)
        has_rows = layout.column_stride == 1 or layout.columns == 1
        has_rows = has_rows and (layout.row_stride >= layout.columns or layout.rows == 1)
        if by_rows and not (has_rows and (layout.columns > 1 or layout.row_stride <= 1)):
            return self.reads(batch._replace(view=self.region.copy(view)))
        size = batch.dtype.itemsize
        self.nodes.append(view.node)
        self.inputs.append((view.layout.offset * size, layout.entry_stride * size))
        stride = max(layout.row_stride, batch.columns) if has_rows else max(layout.column_stride, batch.rows)
        return Matrix(At(len(self.inputs) - 1), batch.dtype, batch.rows, batch.columns, stride, has_rows)

    def writes(self, output: Batch | Spec, by_rows: bool = False) -> Matrix:
        """An output, stored by columns unless `by_rows`. One that is given as a batch starts as a copy of it."""
        *batch, rows, columns = output.shape
        stored = Spec((*batch, rows, columns) if by_rows else (*batch, columns, rows), output.dtype)
        first = (output if by_rows else output.T).view if isinstance(output, Batch) else stored
        self.outputs.append((first, stored, by_rows))
        start = At(len(self.inputs) + len(self.outputs) - 1)
        return Matrix(start, output.dtype, rows, columns, stored.shape[-1], by_rows)

    def own_call(self, generate: Callable[..., Function], description: Sequence[Hashable], *passed: At | int) -> CCall:
        """A call of a function of ours, for a step that LAPACK has no routine for."""
        self.codes.append(jit.load(generate, self.region.target._replace(is_sanitized=False), *description))
        return CCall(self.codes[-1].address, passed)

    def then(self, job: Job, flops: float) -> None:
        """Work for one thread."""
        if self.phases and len(self.phases[-1].jobs) == 1:
            (before,), earlier = self.phases.pop()
            job, flops = [*before, *job], earlier + flops
        self.phases.append(Phase([job], flops))

    def then_in_parts(self, span: range, job: Callable[[range], Job], flops: float) -> None:
        """Work on rows or columns that do not depend on each other, shared between the threads that a batch leaves."""
        parts = min(self.threads, len(span) // _MIN_PART, int(flops) // _MIN_SHARED_FLOPS)
        if parts <= 1:
            return self.then(job(span) if span else [], flops)
        cuts = [len(span) * i // parts // 8 * 8 for i in range(parts)]
        self.phases.append(Phase([job(span[a:b]) for a, b in itertools.pairwise([*cuts, len(span)])], flops))

    @property
    def threads(self) -> int:
        """For each entry."""
        return max(1, self.region.threads // self.entries)

    def results(self, error: Callable[[], Error] | None = None, workspace_bytes: int = 0) -> Sequence[Batch]:
        strides = [math.prod(stored.shape[-2:]) * stored.dtype.itemsize for _, stored, _ in self.outputs]
        called = {step.address for jobs, _ in self.phases for job in jobs for step in job}
        environment = _ONE_THREAD if called - {code.address for code in self.codes} else None
        kernel = Foreign(
            self.phases, self.entries, self.inputs, strides, workspace_bytes, error, environment, self.codes
        )
        views = self.region.call(self.name, kernel, self.nodes, [first for first, _, _ in self.outputs])
        batches = [Batch(self.region, view, stored.shape) for view, (_, stored, _) in zip(views, self.outputs)]
        return [batch if by_rows else batch.T for batch, (_, _, by_rows) in zip(batches, self.outputs)]


def as_one_system(a: Batch, b: Batch) -> tuple[Batch, Callable[[Batch], Batch]]:
    """If one matrix serves the whole batch, all of b's columns side by side; and what puts a solution in b's form."""
    if a.entries > 1 or b.entries == 1:
        return b, lambda x: x
    merged = Batch(b.region, b.T.view, (b.entries * b.columns, b.rows)).T
    return merged, lambda x: Batch(b.region, x.T.view, (*b.shape[:-2], b.columns, b.rows)).T
