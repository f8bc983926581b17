"""One op's tangents from its operands' tangents. None stands for zeros on both sides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from staticgraph.autodiff.calls import Call, traits
from staticgraph.autodiff.walk import ReverseWalk
from staticgraph.ir.dtypes import is_differentiable, is_float
from staticgraph.ir.graph import Variable, serials
from staticgraph.ir.value import Value
from staticgraph.ops.apply import apply
from staticgraph.ops.axes import SUMMED
from staticgraph.ops.creation import zeros_like
from staticgraph.ops.elementwise import add_n
from staticgraph.ops.views import BROADCAST_TO, replaced, spread, with_leading_axes

Tangents: TypeAlias = Sequence[Value | None]


def sum_present(terms: Iterable[Value | None]) -> Value | None:
    """The sum of those that are not None, or None if all are."""
    present = [term for term in terms if term is not None]
    return None if not present else present[0] if len(present) == 1 else add_n(present)


def has_diagonal_jacobian(call: Call) -> bool:
    """Such a Jacobian is its own transpose, so the gradient rule is the forward rule too."""
    values = [x for x in (*call.operands, *call.outputs) if x is not None and is_differentiable(x.dtype)]
    is_real = all(is_float(x.dtype) and x.dtype is call.outputs[0].dtype for x in values)
    return is_real and len(call.outputs) == 1 and call.definition.gradient is not None and traits(call).is_pointwise


def push_forward(call: Call, tangents: Tangents) -> list[Value | None]:
    """For any op with a gradient."""
    return [_through_diagonal(call, tangents)] if has_diagonal_jacobian(call) else _by_transposing(call, tangents)


def _through_diagonal(call: Call, tangents: Tangents) -> Value | None:
    shape, terms = call.outputs[0].shape, []
    for place, tangent in enumerate(tangents):
        if tangent is not None:  # on an operand of the result's shape, the rule has nothing to sum
            wide = call._replace(operands=replaced(call.operands, place, spread(call.operands[place], shape)))
            wanted = [i == place for i in range(len(tangents))]
            terms.append(ReverseWalk([]).differentiate(wide, [spread(tangent, shape)], wanted)[place])
    return sum_present(terms)


def _by_transposing(call: Call, tangents: Tangents) -> list[Value | None]:
    """A gradient rule is linear in its cotangents. Differentiating it for them gives the forward rule."""
    cotangents = {i: zeros_like(y) for i, y in enumerate(call.outputs) if is_differentiable(y.dtype)}
    for cotangent in cotangents.values():
        cotangent.stop_gradient = False
    first, places = next(serials), range(len(call.outputs))
    wanted = [tangent is not None for tangent in tangents]
    grads = ReverseWalk([]).differentiate(call, [cotangents.get(i) for i in places], wanted)
    pairs = [(grad, tangent) for grad, tangent in zip(grads, tangents) if grad is not None and tangent is not None]
    found = ReverseWalk(cotangents.values(), first=first).run([g for g, _ in pairs], [t for _, t in pairs])
    return list(map(dict(zip(cotangents, found)).get, places))


def apply_linear(call: Call, group: Sequence[int], tangents: Tangents, first: int) -> list[Value | None]:
    """For an op that is linear in a group of its operands: the op itself, with their tangents in their places."""
    if all(tangents[i] is None for i in group):
        return [None] * len(call.outputs)
    if any(tangents[i] is None for i in group) and has_diagonal_jacobian(call):  # it adds no zeros
        return [_through_diagonal(call, tangents)]
    operands = list(call.operands)
    for i in group:
        operands[i] = zeros_like(operands[i]) if tangents[i] is None else tangents[i]
    return list(apply_once_for_all_rows(call, operands, first))


def _is_own_broadcast(value: Any, first: int) -> bool:
    """One from before `first` may be the user's, who can ask for its gradient, so no derivative may go round it."""
    op = value.op if isinstance(value, Variable) else None
    return op is not None and op.definition is BROADCAST_TO and op.serial > first


def unrepeated(value: Any, first: int) -> Value:
    """The value that broadcasts recorded since `first` repeat, with as many axes."""
    source = value
    while _is_own_broadcast(source, first):
        source = source.op.operands[0]
    return with_leading_axes(source, value.ndim - source.ndim)


def apply_once_for_all_rows(call: Call, operands: Sequence[Any], first: int) -> list[Value]:
    """The op on other operands. A tangent starts the same in every row, and one row then stands for all of them.

    The executor would find that too, but only after a gradient had been recorded for the repeats.
    """
    definition, axes = call.definition, call.definition.axes
    repeats = [_is_own_broadcast(x, first) for x in operands]
    op: Any = call
    for split in axes.splits(op) if axes and any(repeats) and not definition.may_fail else ():
        cuts = [(i, axis) for i, axis in enumerate(split.operands) if axis is not None]
        (output, *others), axis = call.outputs, split.outputs[0]
        if others or axis == SUMMED or not cuts or any(operands[i].shape[a] != output.shape[axis] for i, a in cuts):
            continue
        if all(repeats[i] and unrepeated(operands[i], first).shape[a] == 1 for i, a in cuts):
            thin = list(operands)
            for i, a in cuts:
                thin[i] = spread(unrepeated(operands[i], first), replaced(operands[i].shape, a, 1))
            attrs = {**call.attrs, axes.shape: replaced(output.shape, axis, 1)} if axes and axes.shape else call.attrs
            return [spread(apply(definition, thin, attrs)[0], output.shape)]
    return apply(definition, operands, call.attrs)
