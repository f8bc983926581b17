"""The Laplacian, carried forward as one sum and not as a second derivative for each direction.

The Laplacian of an op's result is its operands' Laplacians pushed forward like any tangent, plus the op's own
curvature: its second derivative along the operands' first derivatives, summed over the directions. So only first
derivatives are computed for each direction, and a linear op adds nothing. This is known as the forward Laplacian, or
collapsed Taylor mode.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from staticgraph.autodiff.batching.replay import RowFunction
from staticgraph.autodiff.batching.values import Batched, along
from staticgraph.autodiff.calls import Call
from staticgraph.autodiff.results import can_be_recorded, derivatives, in_a_program, one_float, require_real
from staticgraph.autodiff.taylor.first_order import has_diagonal_jacobian, sum_present, unrepeated
from staticgraph.autodiff.taylor.walk import Jet, TaylorWalk, labelled, path_between
from staticgraph.ir.graph import serials
from staticgraph.ir.value import Value
from staticgraph.ops.apply import public
from staticgraph.ops.creation import eye, ones_like, or_zeros
from staticgraph.ops.inference import expect
from staticgraph.ops.reductions import SUM
from staticgraph.ops.views import spread, with_shape


class Curvature(NamedTuple):
    """An op's own part of its output's Laplacian: the factor, if any, times the sum of `term` over the directions."""

    output: Value
    origin: Any
    term: Value
    factor: Value | None


def _jets(call: Call, origin: Any, tangents: Sequence[tuple[Value, Value]], order: int, first: int) -> list[Jet]:
    """The outputs' derivatives as the operands move in a straight line."""
    walk = TaylorWalk(order, own_since=first)
    for operand, tangent in tangents:
        walk.seed(operand, [tangent])
    walk.step(call, origin)
    return [walk.jet(y) for y in call.outputs]


def _curvatures(path: Sequence[tuple[Call, Any]], x: Value, direction: Value) -> list[Curvature]:
    first = next(serials)
    tangents, curvatures = {x: spread(direction, x.shape)}, []
    for call, origin in path:
        moving = {v.primary: tangents[v.primary] for v in call.operands if v is not None and v.primary in tangents}
        is_scalar_function = len(moving) == 1 and has_diagonal_jacobian(call)
        jets = _jets(call, origin, list(moving.items()), 1 if is_scalar_function else 2, first)
        tangents.update((y, jet[0]) for y, jet in zip(call.outputs, jets) if jet[0] is not None)
        if not is_scalar_function:
            curvatures += [
                Curvature(y, origin, jet[1], None) for y, jet in zip(call.outputs, jets) if jet[1] is not None
            ]
            continue
        # The second derivative of a function of one number is the same in every direction.
        ((operand, tangent),) = moving.items()
        with labelled(origin, 2):
            ((_, second),) = _jets(call, origin, [(operand, ones_like(operand))], 2, first)
            if second is not None:
                thin = unrepeated(tangent, first)
                curvatures.append(Curvature(call.outputs[0], origin, thin * thin, second))
    return curvatures


def _directions(x: Value) -> Value:
    """The unit vectors of one row, along axis 1. So the rows stay outermost, and a few at a time fit the cache."""
    count = math.prod(x.shape[1:])
    return with_shape(eye(count, dtype=x.dtype), (1, count, *x.shape[1:]))


def _collapsed(u: Value, x: Value) -> Value | None:
    path, directions = list(path_between([x], [u])), Batched(_directions(x), 1)
    count = directions.value.shape[1]
    curvatures: list[Curvature] = []

    def along_one(direction: Value) -> list[Value | None]:
        curvatures.extend(_curvatures(path, x, direction))
        return [part for curvature in curvatures for part in (curvature.term, curvature.factor)]

    parts, walk = RowFunction(along_one, [directions])(count, [directions]), TaylorWalk(1)
    for curvature, terms, factor in zip(curvatures, parts[::2], parts[1::2]):
        with labelled(curvature.origin, 2):
            axis = terms.axis if isinstance(terms, Batched) else 0
            summed = SUM(along(terms, axis, count), axis=(axis,), keepdims=False)
            walk.seed(curvature.output, [spread(summed if factor is None else summed * factor, curvature.output.shape)])
    for call, origin in path:
        walk.step(call, origin)
    return walk.derivative(u, 1)


def _one_by_one(u: Value, x: Value) -> Value | None:
    directions = _directions(x)[0]
    return sum_present(TaylorWalk(2).run({x: [spread(direction, x.shape)]}, [u])[0][1] for direction in directions)


@public
def laplacian(u: Value, x: Value) -> Value:
    """For `x` of [n, d] and rows that do not interact: each row's sum of second derivatives, in the shape of `u`.

    It costs about `d` forward passes, as one batch, and can be trained through.

    >>> residual = sg.laplacian(net(x), x) + source
    """
    u, x = one_float(u, "target"), one_float(x, "input")
    require_real([x])
    expect(x.ndim >= 2, "an input of shape [rows,dims], which is [1,dims] for one point", x)

    def compute() -> list[Value]:
        if not can_be_recorded([u], [x]):
            return or_zeros([_one_by_one(u, x)], [u])
        return in_a_program(lambda: or_zeros([_collapsed(one_float(u, "target"), one_float(x, "input"))], [u]))

    return derivatives("laplacian", [u], [x], compute)[0]
