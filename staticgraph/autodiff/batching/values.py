"""A batch of values, held as one value with an extra axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from staticgraph.ir.dataflow import dependents
from staticgraph.ir.dims import Shape, Size
from staticgraph.ir.graph import Block, Variable
from staticgraph.ir.value import Spec, Value
from staticgraph.ops.views import inserted, move_axis, removed, spread, with_leading_axes, with_shape


@dataclass(frozen=True, eq=False)
class Batched:
    """Row i of the batch is entry i along `axis`. The axis stays where it is for as long as ops allow."""

    value: Value
    axis: int

    @property
    def shape(self) -> Shape:
        """Of one row."""
        return removed(self.value.shape, self.axis)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.value.dtype)


# A plain value is the same in every row, and None is an absent operand.
Rows: TypeAlias = Batched | Value | None


def along(rows: Rows, axis: int, size: Size) -> Value:
    """All the rows as one value, with the batch on `axis`."""
    assert rows is not None
    if isinstance(rows, Batched):
        return move_axis(rows.value, rows.axis, axis)
    return spread(with_shape(rows, inserted(rows.shape, axis, 1)) if axis else rows, inserted(rows.shape, axis, size))


def broadcasting(rows: Rows, rank: int, axis: int) -> Value | None:
    """The operand for an op that broadcasts its rows to `rank` axes, and has the batch on `axis`."""
    if isinstance(rows, Batched):
        missing = rank - len(rows.shape)
        return move_axis(with_leading_axes(rows.value, missing), rows.axis + missing, axis)
    if rows is None or axis <= rank - rows.ndim:
        return rows
    return with_shape(rows, inserted(rows.shape, axis - (rank - rows.ndim), 1))


def is_batched(rows: Rows) -> bool:
    return isinstance(rows, Batched)


def batched_values(block: Block, batched: Sequence[bool]) -> set[Variable]:
    """The values of a block that differ by row, given which of its arguments do."""
    return dependents(block.ops, (x for x, varies in zip(block.inputs, batched, strict=True) if varies))
