"""How an op's axes map from its operands to its outputs: the one rule behind tiling, moving transposes and `vmap`.

A rule says along which axes the op works independently, and which of its attrs speak of axes. From the second,
`restate` gives the attrs of the same op on values whose axes have been permuted, resized or added to.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from staticgraph.ir.dims import Shape
from staticgraph.ir.graph import Op, Variable

SUMMED = -1  # in place of an output's axis: the parts' results are added up


class Split(NamedTuple):
    """A way to compute an op in independent parts: the axis along which each operand and output is cut.

    An operand with None is read whole by every part.
    """

    operands: tuple[int | None, ...]
    outputs: tuple[int, ...]
    body: Mapping[Variable, int | None] | None = None  # for a loop, the axes of its body's variables

    def agrees(self, op: Op, axes: Mapping[Variable, int | None]) -> bool:
        """Whether it cuts each operand in `axes` as that is already cut."""
        return all(axes.get(operand, axis) == axis for operand, axis in zip(op.operands, self.operands))

    def is_consistent(self, op: Op) -> bool:
        """Whether a value that the op reads twice is cut the same way both times."""
        return self.agrees(op, dict(zip(op.operands, self.operands)))


@dataclass(frozen=True)
class AxisRule:
    splits: Callable[[Op], Iterable[Split]]
    naming: tuple[str, ...] = ()  # the attrs that hold an axis, or a tuple of axes
    per_axis: Mapping[str, int | None] = field(default_factory=dict)  # those with an entry an axis, and a new axis's
    shape: str | None = None  # the attr that holds the result's shape
    permutes: bool = False  # whether permuting its operands' axes just permutes its result's
    # If its operands' leading axes broadcast: how many trailing ones each keeps, or None for one that has no others.
    core_ranks: Callable[[Op], Sequence[int | None] | None] = lambda op: None

    def restate(self, attrs: Mapping[str, Any], axes: tuple[int | None, ...], shape: Shape) -> dict[str, Any]:
        """The attrs for values whose axis i was `axes[i]`, or is new where that is None, and a result of `shape`."""
        new = dict(attrs)
        for name, neutral in self.per_axis.items():
            new[name] = tuple(neutral if axis is None else attrs[name][axis] for axis in axes)
        for name in self.naming:
            if isinstance(new[name], tuple):
                moved = [axes.index(axis) for axis in new[name]]
                new[name] = tuple(sorted(moved) if self.permutes else moved)
            else:
                new[name] = axes.index(new[name])
        if self.shape is not None:
            new[self.shape] = shape
        return new


def splits(op: Op) -> Iterator[Split]:
    """Every way to cut a primitive with static shapes, from its first axis to its last."""
    if op.definition.axes is not None and op.operands and not any(0 in output.shape for output in op.outputs):
        yield from op.definition.axes.splits(op)


def long_axes(value: Variable) -> list[int]:
    """The axes that there is something to cut of."""
    return [axis for axis, size in enumerate(value.shape) if size != 1]


def aligned(shape: Shape, rank: int, axis: int) -> int | None:
    """An operand's own axis for an axis of the result that it is broadcast to; None where it is repeated."""
    own = axis - (rank - len(shape))
    return own if own >= 0 and shape[own] != 1 else None


def over_leading_axes(*core_ranks: int | None, result_rank: int | None = None) -> AxisRule:
    """For an op on the last `core_ranks[i]` axes of operand i, whose other axes broadcast, as a batch of matrices does.

    An operand with None is read whole. With any further operand, such as a random key, the rule does not hold.
    `result_rank` counts the first output's own trailing axes; by default they are as many as the first operand's.
    """

    def cores(op: Op) -> list[int | None] | None:
        further = op.operands[len(core_ranks) :]
        return [*core_ranks, *[None] * len(further)] if all(x is None for x in further) else None

    def batch_splits(op: Op) -> Iterator[Split]:
        rank = op.outputs[0].ndim - ((core_ranks[0] or 0) if result_rank is None else result_rank)
        pairs = zip(op.operands, cores(op) or ())
        batches = [() if x is None or core is None else x.shape[: max(x.ndim - core, 0)] for x, core in pairs]
        for axis in long_axes(op.outputs[0]):
            if batches and axis < rank:
                yield Split(tuple(aligned(batch, rank, axis) for batch in batches), (axis,) * len(op.outputs))

    return AxisRule(batch_splits, core_ranks=cores)


def also_by_columns(rule: AxisRule, place: int) -> AxisRule:
    """For a solver: each column of its result also comes from that column of one operand alone."""

    def column_splits(op: Op) -> Iterator[Split]:
        yield from rule.splits(op)
        (output,), last = op.outputs, op.operands[place].ndim - 1
        if output.shape[-1] != 1:
            yield Split(tuple(last if i == place else None for i in range(len(op.operands))), (output.ndim - 1,))

    return replace(rule, splits=column_splits)


def _first_axis_splits(op: Op) -> Iterator[Split]:
    if op.outputs[0].shape[0] != 1:
        yield Split((0, *[None] * (len(op.operands) - 1)), (0,) * len(op.outputs))


def no_core(op: Op) -> list[int]:
    return [0] * len(op.operands)


def except_where(is_worked_on: Callable[[Op, int], bool]) -> Callable[[Op], Iterator[Split]]:
    """The splits of an op whose operands and results share their axes, of which it leaves some alone."""

    def untouched_splits(op: Op) -> Iterator[Split]:
        for axis in long_axes(op.outputs[0]):
            if not is_worked_on(op, axis):
                yield Split((axis,) * len(op.operands), (axis,) * len(op.outputs))

    return untouched_splits


def broadcasting_splits(op: Op) -> Iterator[Split]:
    (output,) = op.outputs
    for axis in long_axes(output):
        yield Split(tuple(aligned(x.shape, output.ndim, axis) for x in op.operands), (axis,))


def _reducing_splits(op: Op) -> Iterator[Split]:
    reduced = op.attrs["axis"]
    for axis in long_axes(op.operands[0]):
        if axis not in reduced:
            yield Split((axis,), (axis if op.attrs["keepdims"] else axis - sum(a < axis for a in reduced),))
        elif op.definition.is_linear_in([0]):
            yield Split((axis,), (SUMMED,))


def reshaping_splits(op: Op) -> Iterator[Split]:
    """Two axes correspond where as many elements lie before the one as before the other."""
    (x,), (output,) = op.operands, op.outputs
    for axis in long_axes(output):
        before = math.prod(output.shape[:axis])
        yield from (Split((own,), (axis,)) for own in long_axes(x) if math.prod(x.shape[:own]) == before)


WHOLE = AxisRule(lambda op: ())  # it is never cut
POINTWISE = AxisRule(broadcasting_splits, permutes=True, core_ranks=no_core)
BATCH_FIRST = AxisRule(_first_axis_splits)  # the first operand is a batch of images, say, and the rest are weights
REDUCING = AxisRule(_reducing_splits, naming=("axis",), permutes=True)
ALONG_AXIS = AxisRule(except_where(lambda op, axis: axis == op.attrs["axis"]), naming=("axis",), permutes=True)
