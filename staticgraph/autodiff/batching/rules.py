"""One op on a batch, as one op on larger operands. Each rule reads the op's `AxisRule`, and knows no op by name.

A rule gets the op as it was recorded for one row, and returns None if it does not apply.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from staticgraph.autodiff.batching.values import Batched, Rows, along, broadcasting, is_batched
from staticgraph.autodiff.calls import Call, is_built_in, traits
from staticgraph.errors import Error
from staticgraph.ir.dims import Shape, Size, broadcast_shapes, symbol
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec, Value
from staticgraph.ops.apply import apply
from staticgraph.ops.axes import POINTWISE, SUMMED, AxisRule, Split
from staticgraph.ops.creation import iota_along
from staticgraph.ops.inference import infer
from staticgraph.ops.registry import Kind
from staticgraph.ops.views import inserted, replaced, with_leading_axes, with_shape

_SOME_SIZE = symbol("rows", "unnamed")  # stands for the batch when an op is asked for its splits, which skip axes of 1


def on_whole_batch(op: Op, operands: Sequence[Rows], size: Size) -> list[Batched] | None:
    """The op's outputs from the first rule that applies."""
    axes = POINTWISE if op.definition.body is not None and traits(op).is_pointwise else op.definition.axes
    if axes is None or op.blocks or not is_built_in(op.definition):
        return None
    for rule in (_by_indexing, _by_merging, _by_broadcasting, _by_adding_an_axis):
        outputs = rule(op, axes, operands, size)
        if outputs is not None:
            return outputs
    return None


def _widest(operands: Sequence[Rows]) -> Batched:
    """The operand that the others are moved to suit."""
    return max((x for x in operands if isinstance(x, Batched)), key=lambda x: sum(size != 1 for size in x.shape))


def _restated(op: Op, axes: AxisRule, axis: int, shape: Shape) -> Mapping[str, Any]:
    rank = max(value.ndim for value in [*op.inputs, *op.outputs])
    return axes.restate(op.attrs, (*range(axis), None, *range(axis, rank)), shape)


def _splits_on(op: Op, axes: AxisRule, shapes: Sequence[Shape | None], attrs: Mapping[str, Any]) -> Iterator[Split]:
    """The splits that the op would have on operands of other shapes; none if it refuses those."""
    operands = [None if shape is None else Spec(shape, x.dtype) for x, shape in zip(op.operands, shapes)]
    try:
        call: Any = Call(op.definition, operands, infer(op.definition, operands, attrs), attrs)
    except Error:
        return
    yield from axes.splits(call)


def _by_broadcasting(op: Op, axes: AxisRule, operands: Sequence[Rows], size: Size) -> list[Batched] | None:
    """The op broadcasts its leading axes, so the batch becomes one more of them."""
    cores = axes.core_ranks(op)
    if cores is None or any(core is None and is_batched(x) for x, core in zip(operands, cores)):
        return None
    ranks = [x.ndim - core for x, core in zip(op.operands, cores) if x is not None and core is not None]
    rank = max(0, *ranks, op.outputs[0].ndim if axes.shape else 0)
    widest = _widest(operands)
    axis = widest.axis + rank + (cores[operands.index(widest)] or 0) - len(widest.shape)
    axis = max(0, min(axis, rank))
    values = [x if core is None else broadcasting(x, rank + core, axis) for x, core in zip(operands, cores)]
    first = operands[0]
    if cores[0] and isinstance(first, Value) and (op.definition.is_composite or op.definition.is_identity):
        # The others may have to broadcast to this one, as a mask does.
        values[0] = along(with_leading_axes(first, rank + cores[0] - first.ndim), axis, size)
    if axes.shape is None:
        return [Batched(y, axis) for y in apply(op.definition, values, op.attrs)]
    shape = op.outputs[0].shape
    missing = rank - len(shape)
    (y,) = apply(op.definition, values, _restated(op, axes, axis, inserted((1,) * missing + shape, axis, size)))
    axis = max(axis - missing, 0)
    return [Batched(with_shape(y, inserted(shape, axis, size)), axis)]


def _by_adding_an_axis(op: Op, axes: AxisRule, operands: Sequence[Rows], size: Size) -> list[Batched] | None:
    """Every operand gets the batch as a new axis, which the attrs then leave alone."""
    takes_scalar_for_row = op.definition.body is not None and not op.outputs[0].ndim
    if takes_scalar_for_row or any(x is None for x in operands):
        return None
    for axis in dict.fromkeys([_widest(operands).axis if axes.permutes or axes.shape else 0, 0]):
        if axes.shape and axis > op.outputs[0].ndim:
            continue
        shapes = [inserted(x.shape, axis, _SOME_SIZE) for x in op.operands]
        attrs = _restated(op, axes, axis, inserted(op.outputs[0].shape, axis, _SOME_SIZE))
        for split in _splits_on(op, axes, shapes, attrs):
            is_in_place = not axes.shape or split.outputs == (axis,)
            if split.operands == (axis,) * len(operands) and SUMMED not in split.outputs and is_in_place:
                attrs = _restated(op, axes, axis, inserted(op.outputs[0].shape, axis, size))
                outputs = apply(op.definition, [along(x, axis, size) for x in operands], attrs)
                return list(map(Batched, outputs, split.outputs))
    return None


def _by_merging(op: Op, axes: AxisRule, operands: Sequence[Rows], size: Size) -> list[Batched] | None:
    """The batch joins an axis that the op is cut along: a product's rows, a solver's columns, a convolution's batch.

    That makes one large product of many small ones, and its gradient for the other operand another.
    """
    places = [i for i, x in enumerate(operands) if is_batched(x)]
    kind = op.definition.kind
    if len(places) > 1 or axes.permutes or axes.shape or kind is Kind.VIEW:
        return None
    (place,), rows, cores = places, _widest(operands), axes.core_ranks(op)
    if cores is not None and kind not in (Kind.PRODUCT, Kind.ROUTINE):
        return None
    broadcast = len(rows.shape) - (cores[place] or 0) if cores and kind is Kind.ROUTINE else 0  # these need no merging
    # Next to the batch axis, nothing has to move.
    for axis in sorted(range(broadcast, len(rows.shape)), key=lambda axis: abs(axis + 0.5 - rows.axis)):
        shapes = [None if x is None else x.shape for x in op.operands]
        shapes[place] = replaced(rows.shape, axis, _SOME_SIZE)
        wanted = replaced((None,) * len(operands), place, axis)
        for split in _splits_on(op, axes, shapes, op.attrs):
            if split.operands == wanted and SUMMED not in split.outputs:
                is_inner = rows.axis > axis
                x = with_shape(along(rows, axis + is_inner, size), replaced(rows.shape, axis, rows.shape[axis] * size))
                outputs = apply(op.definition, replaced(operands, place, x), op.attrs)
                return [
                    Batched(with_shape(new, inserted(old.shape, cut + is_inner, size)), cut + is_inner)
                    for old, new, cut in zip(op.outputs, outputs, split.outputs)
                ]
    return None


def _by_indexing(op: Op, axes: AxisRule, operands: Sequence[Rows], size: Size) -> list[Batched] | None:
    """A gather or a scatter: an array, perhaps values to write, and then indices into the array's leading axes."""
    first = op.definition.first_index
    if first is None:
        return None
    array, values, indices = operands[0], operands[1:first], operands[first:]
    count, selected = len(indices), broadcast_shapes(*(index.shape for index in op.operands[first:]))
    rank, is_of_elements = len(selected), selected and op.operands[0].ndim == count
    is_trailing = isinstance(array, Batched) and array.axis >= count
    arguments: list[Value | None]
    if not any(map(is_batched, indices)) and (is_trailing or is_of_elements):  # each index moves the whole batch
        axis = array.axis if isinstance(array, Batched) and is_trailing else count
        selected_axis = axis - count + rank
        arguments = [along(array, axis, size), *(along(x, selected_axis, size) for x in values)]
        arguments += [broadcasting(index, rank, 0) for index in indices]
    else:
        axis = selected_axis = 0
        arguments = [broadcasting(index, rank, 0) for index in indices]
        if isinstance(array, Batched) or values:  # each row has an array of its own, which one more index picks
            rows = iota_along((size, *selected), 0)
            arguments = [along(array, 0, size), *(along(x, 0, size) for x in values), rows, *arguments]
        else:
            arguments = [array, *arguments]
    (output,) = apply(op.definition, arguments, op.attrs)
    return [Batched(output, axis if values else selected_axis)]
