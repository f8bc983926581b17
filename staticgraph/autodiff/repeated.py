"""Noticing that repeated `gradients` make a higher derivative of a net in one coordinate, as in a PDE's residual.

Each reverse pass doubles the products with the weights, and each order of Taylor mode adds one. So from the third
order on, the result is taken from Taylor mode. The reverse pass is recorded all the same, since it names the gradients
on its way, and runs only if one of those is fetched.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from staticgraph.autodiff.calls import is_built_in
from staticgraph.autodiff.forward import derivative
from staticgraph.autodiff.walk import ReverseWalk
from staticgraph.ir.context import using
from staticgraph.ir.dtypes import is_complex, is_differentiable
from staticgraph.ir.graph import Derivative, Op, Origin, Variable
from staticgraph.ops.axes import SUMMED, splits
from staticgraph.ops.elementwise import ASSIGN
from staticgraph.ops.expansion import body_of, is_costly
from staticgraph.ops.reductions import SUM
from staticgraph.ops.views import with_shape

_LEAST_ORDER = 3  # up to the second, both modes take as many products


def cheapest_forms(gradients: list[Any], target: Variable, xs: Sequence[Variable]) -> list[Any]:
    """The gradients of the sum of `target` for `xs`, of which some may have passed their names on to equal values."""
    while target not in set(xs) and target.op is not None and target.op.definition is SUM and not target.stop_gradient:
        target = target.op.operands[0]
    coordinates = {
        x: gradient
        for x, gradient in zip(xs, gradients)
        if gradient is not None and gradient.block is x.block is target.block and _has_one_element_a_row(x)
    }
    if not coordinates or _open_path(coordinates, target) is None:  # one walk for all: each bias is among them
        return gradients
    forms = {x: _cheapest_form(gradient, target, x) for x, gradient in coordinates.items()}
    return [forms.get(x, gradient) for x, gradient in zip(xs, gradients)]


def _has_one_element_a_row(x: Variable) -> bool:
    return x.ndim > 0 and all(size == 1 for size in x.shape[1:])


def _cheapest_form(gradient: Variable, target: Variable, x: Variable) -> Variable:
    block = gradient.block
    lower = block.derivatives.get(target)
    found = lower._replace(order=lower.order + 1) if lower and lower.x is x else Derivative(target, x, 1)
    if found.order >= _LEAST_ORDER and (axis := _row_axis(found.of, x)) is not None:
        name = gradient.name
        gradient.rename(block.program.fresh_name("reversed"))
        gradient = _by_taylor_mode(found, axis, gradient.op.origin)
        gradient.rename(name)
    block.derivatives[gradient] = found
    return gradient


def _by_taylor_mode(wanted: Derivative, axis: int, origin: Origin) -> Variable:
    u, x, order = wanted
    others = [other for other, size in enumerate(u.shape) if other != axis and size != 1]
    each = derivative(u, x, order)
    with using(origin=origin):
        return ASSIGN(with_shape(each.sum(others) if others else each, x.shape).astype(x.dtype))


def _open_path(xs: Iterable[Variable], y: Variable) -> list[Op] | None:
    """The ops from `xs` to y, unless one has its gradient switched off: that may differ from one call to the next."""
    path, _ = ReverseWalk(xs).find_path([y])
    outputs = [output for op in path for output in op.outputs if is_differentiable(output.dtype)]
    return None if any(output.stop_gradient for output in outputs) else path


def _row_axis(u: Variable, x: Variable) -> int | None:
    """The axis of `u` whose entry i depends on row i of `x` alone, if there is one and products lie between them."""
    path, axes = _open_path([x], u), {x: 0}
    if path is None or not _follow_rows(path, axes) or is_complex(x.dtype) or is_complex(u.dtype):
        return None
    return axes.get(u) if any(map(is_costly, path)) else None


def _follow_rows(ops: Iterable[Op], axes: dict[Variable, int]) -> bool:
    """Add each value that depends on those in `axes`, with the axis of its rows. False if an op may mix them."""
    for op in ops:
        moving = [x for x in op.inputs if x in axes]
        if not moving or not op.definition.is_differentiable:
            continue
        if op.blocks or not is_built_in(op.definition):
            return False
        if op.definition.body is not None:
            body = body_of(op)
            inner = {argument: axes[x] for argument, x in zip(body.inputs, op.inputs) if x in axes}
            if not _follow_rows(body.ops, inner):
                return False
            found = [inner.get(y) for y in body.outputs]
        else:
            split = next((split for split in splits(op) if split.agrees(op, axes)), None)
            if split is None or SUMMED in split.outputs:
                return False
            found = list(split.outputs)
        for y, axis in zip(op.outputs, found):
            if axis is not None and is_differentiable(y.dtype):
                if y.shape[axis] != moving[0].shape[axes[moving[0]]]:  # a reshape has cut or joined the rows
                    return False
                axes[y] = axis
    return True
