"""A batch of matrices as a view, and the forms in which kernels take it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.executor.native.graph.kernel import Rule
from staticgraph.executor.native.graph.layout import broadcasting, permuting, strides_along
from staticgraph.executor.native.graph.nodes import View
from staticgraph.executor.native.graph.region import Region
from staticgraph.ir.dataflow import use_counts
from staticgraph.ir.dims import broadcast_shapes
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec

_MAX_ELEMENTS = 1 << 28  # LAPACK counts in int32, and some workspaces hold five matrices


class Strided(NamedTuple):
    """Strides are in elements."""

    dtype: str
    rows: int
    columns: int
    entry_stride: int
    row_stride: int
    column_stride: int


class Batch(NamedTuple):
    region: Region
    view: View
    shape: tuple[int, ...]  # ends in rows and columns

    @property
    def entries(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.view.node.dtype

    @property
    def T(self) -> Batch:
        view = self.region.look(self.view, permuting((self.entries, self.rows, self.columns), (0, 2, 1)))
        return Batch(self.region, view, (*self.shape[:-2], self.columns, self.rows))

    def like(self, rows: int, columns: int, dtype: np.dtype | None = None) -> Spec:
        """The type of other matrices in the same batch."""
        return Spec((*self.shape[:-2], rows, columns), self.dtype if dtype is None else dtype)

    def spread(self, batch: tuple[int, ...]) -> Batch:
        shape = (*batch, self.rows, self.columns)
        return Batch(self.region, self.region.look(self.view, broadcasting(self.shape, shape)), shape)

    def strided(self, needs_runs: bool = False) -> tuple[View, Strided]:
        """It with one stride an axis, copied if need be. With `needs_runs`, rows or columns lie as BLAS wants."""
        view, sizes = self.view, (self.entries, self.rows, self.columns)
        strides = strides_along(view.layout, sizes)
        if strides is None or (needs_runs and not _has_runs(*sizes[1:], *strides[1:])):
            view = self.region.copy(view)
            strides = strides_along(view.layout, sizes)
        assert strides is not None
        return view, Strided(self.dtype.name, self.rows, self.columns, *strides)


def _has_runs(rows: int, columns: int, row_stride: int, column_stride: int) -> bool:
    by_rows = (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1)
    return by_rows or (row_stride == 1 and (column_stride >= rows or columns == 1))


def rule(
    translate: Callable[..., Batch | Sequence[Batch]], vectors: Sequence[int] = (), optional: Sequence[int] = ()
) -> Rule:
    """From `translate(*batches, **attrs)`. The operands at the positions `vectors` come as matrices of one column.

    If nothing reads the outputs at the positions `optional`, it gets `values_only=True`, and need not write them.
    """

    def translate_op(region: Region, op: Op, operands: list[View]) -> list[View]:
        shapes = [(*x.shape, 1) if i in vectors else x.shape for i, x in enumerate(op.operands)]
        attrs = dict(op.attrs)
        if optional:
            uses = use_counts(op.outputs[0].block)
            attrs["values_only"] = not any(uses[op.outputs[i]] for i in optional)
        results = translate(*(Batch(region, view, shape) for view, shape in zip(operands, shapes)), **attrs)
        return [result.view for result in ([results] if isinstance(results, Batch) else results)]

    def accepts(operands: Sequence[Spec | None], attrs: Mapping[str, Any]) -> bool:
        return all(x is not None and 0 not in x.shape and math.prod(x.shape[-2:]) < _MAX_ELEMENTS for x in operands)

    return Rule(translate_op, accepts)


def batch_of(*batches: Batch) -> tuple[int, ...]:
    return broadcast_shapes(*(batch.shape[:-2] for batch in batches))
