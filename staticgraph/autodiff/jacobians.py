"""Jacobians and Hessians: one forward or reverse pass, mapped over all the unit vectors at once."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

from staticgraph.autodiff.batching.diagonal import RowsInteractError, for_each_row
from staticgraph.autodiff.batching.replay import RowFunction
from staticgraph.autodiff.batching.values import Batched, along
from staticgraph.autodiff.calls import has_users_rule
from staticgraph.autodiff.forward import forward
from staticgraph.autodiff.results import can_be_recorded, derivatives, floats, in_a_program, require_real, reverse
from staticgraph.autodiff.walk import ReverseWalk
from staticgraph.ir import dims
from staticgraph.ir.context import context
from staticgraph.ir.dims import Size, may_equal
from staticgraph.ir.dtypes import is_complex
from staticgraph.ir.value import Value
from staticgraph.ops.apply import public
from staticgraph.ops.control import scan
from staticgraph.ops.creation import IOTA, or_zeros
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_value
from staticgraph.ops.views import move_axis, slice_axis, spread, with_shape

_PIECE_BYTES = 1 << 27  # of all that a pass computes, for the unit vectors that go through it together
_USUAL_TRIPS = 64  # of a while loop, for that estimate

Pass = Callable[[Value], list[Value]]


def _unit_vector(index: Value, like: Value, batch_rank: int) -> Value:
    """A one at this place of `like`; with a `batch_rank` of 1, at this place of each of its rows."""
    shape = like.shape[batch_rank:]
    return spread(with_shape(as_value(IOTA(size=math.prod(shape)) == index, like.dtype), shape), like.shape)


def _for_each_index(function: Pass, count: Size) -> list[Value]:
    """The results for 0, 1, ..., count - 1, stacked. As many as memory allows are computed together."""
    if context.block is None:
        return scan(lambda _, index: (None, function(index)), None, IOTA(size=count))[1]
    if count == 1:
        return [with_shape(y, (1, *y.shape)) for y in function(as_value(0))]
    indices = [Batched(IOTA(size=count), 0)]
    row = RowFunction(function, indices)
    cost = row.bytes_per_row()
    cost = dims.substitute(cost, {atom: _USUAL_TRIPS for atom in dims.symbols_in(cost) if atom.kind == "capacity"})
    most = dims.maximum(_PIECE_BYTES // dims.maximum(cost, 1), 1)
    pieces = dims.maximum((count + most - 1) // most, 1)
    if pieces == 1:
        return [along(y, 0, count) for y in row(count, indices)]
    size = (count + pieces - 1) // pieces

    def piece(carry: None, some: Value) -> tuple[None, list[Value]]:
        return None, [along(y, 0, size) for y in row(size, [Batched(some, 0)])]

    _, stacks = scan(piece, None, with_shape(IOTA(size=pieces * size), (pieces, size)))
    return [slice_axis(with_shape(y, (pieces * size, *y.shape[2:])), 0, 0, count) for y in stacks]


def _has_only_built_in_rules(ys: Sequence[Value], xs: Sequence[Value]) -> bool:
    """Those are linear in their cotangents and can be transposed. A user's may be anything."""
    path, _ = ReverseWalk(xs).find_path([y.primary for y in ys])
    blocks = [block for op in path for child in op.blocks for block in child.walk()]
    ops = [*path, *(op for block in blocks for op in block.ops)]
    return not any(has_users_rule(op.definition) for op in ops)


def _by_columns(ys: Sequence[Value], x: Value, batch_rank: int) -> list[Value]:
    def column(index: Value) -> list[Value]:
        return or_zeros(forward(ys, [x], [_unit_vector(index, x, batch_rank)]), ys)

    return [move_axis(block, 0, -1) for block in _for_each_index(column, _basis_size([x], batch_rank))]


def _by_rows(y: Value, xs: Sequence[Value], batch_rank: int) -> list[Value]:
    def row(index: Value) -> list[Value]:
        return or_zeros(reverse([y], xs, [_unit_vector(index, y, batch_rank)]), xs)

    return [move_axis(block, 0, batch_rank) for block in _for_each_index(row, _basis_size([y], batch_rank))]


def _by_examples(y: Value, xs: Sequence[Value]) -> list[Value]:
    """One backward pass for each element of a row of `y`, however many rows it has. They must not interact."""

    def for_element(index: Value) -> list[Value]:
        seed = _unit_vector(index, y, 1)
        return for_each_row(lambda seed: or_zeros(reverse([y], xs, [seed]), xs), seed, _basis_size(xs, 0))

    return [move_axis(block, 0, 1) for block in _for_each_index(for_element, _basis_size([y], 1))]


def _basis_size(values: Sequence[Value], batch_rank: int) -> Size:
    """How many unit vectors they take."""
    return sum(math.prod(value.shape[batch_rank:]) for value in values)


def _are_fewer(some: Size, others: Size) -> bool:
    """A dynamic count is taken to be the greater."""
    return isinstance(some, int) and not (isinstance(others, int) and others <= some)


def _cheapest_blocks(ys: Sequence[Value], xs: Sequence[Value], batch_rank: int) -> list[Sequence[Value]]:
    if any(is_complex(y.dtype) for y in ys):  # a backward pass would give only the real part
        return list(zip(*(_by_columns(ys, x, batch_rank) for x in xs)))
    if not _has_only_built_in_rules(ys, xs):
        return [_by_rows(y, xs, batch_rank) for y in ys]
    has_examples = not batch_rank and context.block is not None and all(y.ndim and y.shape[0] not in (0, 1) for y in ys)
    if has_examples and _are_fewer(_basis_size(ys, 1), _basis_size(xs, 0)):
        with contextlib.suppress(RowsInteractError):
            return [_by_examples(y, xs) for y in ys]
    inputs, outputs = _basis_size(xs, batch_rank), _basis_size(ys, batch_rank)
    if outputs == 1 or _are_fewer(outputs, inputs) or not isinstance(inputs, int):
        return [_by_rows(y, xs, batch_rank) for y in ys]
    return list(zip(*(_by_columns(ys, x, batch_rank) for x in xs)))


def _blocks(ys: Sequence[Value], xs: Sequence[Value], batch_rank: int) -> list[Value]:
    """The Jacobian of each target for each input, target by target."""
    rows = zip(ys, _cheapest_blocks(ys, xs, batch_rank))
    return [with_shape(block, y.shape + x.shape[batch_rank:]) for y, row in rows for x, block in zip(xs, row)]


def _jacobians(ys: Sequence[Value], xs: Sequence[Value], batch_rank: int) -> list[Value]:
    if not can_be_recorded(ys, xs):
        return _blocks(ys, xs, batch_rank)
    return in_a_program(lambda: _blocks(floats(ys, "target"), floats(xs, "input"), batch_rank))


def _arguments(y: Any, x: Any, batch_axis: int | None) -> tuple[list[Value], list[Value], int]:
    """The targets, the inputs, and how many leading axes they share."""
    ys, xs = floats(y, "target"), floats(x, "input")
    require_real(xs)
    expect(ys and xs, "at least one target and one input", len(ys), len(xs))
    expect(batch_axis is None or (batch_axis == 0 and batch_axis is not False), "None or 0 for batch_axis", batch_axis)
    for value in (*ys, *xs) if batch_axis is not None else ():
        fits = value.ndim and ys[0].ndim and may_equal(value.shape[0], ys[0].shape[0])
        expect(fits, "the same rows in each target and input (a weight needs no batch_axis)", ys[0], value)
    return ys, xs, int(batch_axis is not None)


def _nested(blocks: list[Value], *levels: tuple[Any, int]) -> Any:
    """The blocks in a list for each argument that was one. A level is an argument and its number of values."""
    if not levels:
        return blocks[0]
    (given, count), inner = levels[0], levels[1:]
    size = len(blocks) // count
    parts = [_nested(blocks[i * size : (i + 1) * size], *inner) for i in range(count)]
    return parts[0] if isinstance(given, Value | str) else parts


@overload
def jacobian(y: Value, x: Value, batch_axis: Literal[0] | None = None) -> Value: ...
@overload
def jacobian(y: Value, x: Sequence[Value], batch_axis: Literal[0] | None = None) -> list[Value]: ...
@overload
def jacobian(y: Sequence[Value], x: Value, batch_axis: Literal[0] | None = None) -> list[Value]: ...
@overload
def jacobian(y: Sequence[Value], x: Sequence[Value], batch_axis: Literal[0] | None = None) -> list[list[Value]]: ...
@public
def jacobian(y: Any, x: Any, batch_axis: Literal[0] | None = None) -> Any:
    """The derivative of each element of `y` for each element of `x`, with the shape `y.shape + x.shape`.

    A list for `y`, for `x` or for both gives lists, nested in that order. With `batch_axis=0` the rows do not interact,
    and each gets its own Jacobian: the shape is `y.shape + x.shape[1:]`.

    >>> deformation = sg.jacobian(net(points), points, batch_axis=0)
    """
    ys, xs, batch_rank = _arguments(y, x, batch_axis)
    return _nested(derivatives("jacobian", ys, xs, lambda: _jacobians(ys, xs, batch_rank)), (y, len(ys)), (x, len(xs)))


@overload
def hessian(y: Value, x: Value, batch_axis: Literal[0] | None = None) -> Value: ...
@overload
def hessian(y: Value, x: Sequence[Value], batch_axis: Literal[0] | None = None) -> list[list[Value]]: ...
@overload
def hessian(y: Sequence[Value], x: Value | Sequence[Value], batch_axis: Literal[0] | None = None) -> list[Any]: ...
@public
def hessian(y: Any, x: Any, batch_axis: Literal[0] | None = None) -> Any:
    """The second derivatives of each element of `y` for `x`, with the shape `y.shape + x.shape + x.shape`.

    Lists and `batch_axis` are as for `jacobian`, and a list for `x` nests twice. For its trace, use `laplacian`.

    >>> (aa, ab), (ba, bb) = sg.hessian(loss, [a, b])
    """
    ys, xs, batch_rank = _arguments(y, x, batch_axis)

    def slopes_of(y: Value) -> list[Value]:
        if math.prod(y.shape[batch_rank:]) != 1 or is_complex(y.dtype):
            return _jacobians([y], xs, batch_rank)
        grads = or_zeros(reverse([y], xs, [None]), xs)
        return [with_shape(grad, y.shape + x.shape[batch_rank:]) for grad, x in zip(grads, xs)]

    blocks = derivatives("hessian", ys, xs, lambda: _jacobians([g for y in ys for g in slopes_of(y)], xs, batch_rank))
    return _nested(blocks, (y, len(ys)), (x, len(xs)), (x, len(xs)))
