"""Why a loss gives no parameter a gradient."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from staticgraph.autodiff.walk import carries_gradient
from staticgraph.ir.dataflow import live
from staticgraph.ir.dtypes import is_differentiable
from staticgraph.ir.graph import Op, Variable


def why_unconnected(loss: Variable, parameters: Sequence[Variable], blocked: Collection[Variable]) -> str:
    """A clause that names the last op at which a path from the parameters to the loss breaks."""
    ops, read = live(loss.block.ops, [loss])
    carrying, last = {parameter for parameter in parameters if parameter not in blocked}, None
    for op in ops:
        if any(operand.primary in carrying for operand in op.inputs):
            passed = [y for y in op.outputs if op.definition.is_differentiable and carries_gradient(y)]
            carrying.update(y for y in passed if y not in blocked)
            last = next(((op, y) for y in op.outputs if y in read and y not in carrying), last)
    if last is not None:
        return f"; the path breaks at {last[0].origin.op_type}, recorded at {last[0].source}, {_fault(*last, blocked)}"
    if loss in carrying:
        return "; the gradient of a custom op, a branch or a loop on the way is None"
    if unchosen := [value.name for value in read if value is not None and value.kind == "parameter"]:
        return f"; those that it reads, such as {min(unchosen)!r}, are frozen or were not listed"
    return "; it reads no parameter"


def _fault(op: Op, result: Variable, blocked: Collection[Variable]) -> str:
    if not is_differentiable(result.dtype):
        return f"whose result is {result.dtype}"
    if not op.definition.is_differentiable:
        return "which has no gradient"
    if result in blocked:
        return "whose result is in no_grad_set"
    return "whose result has stop_gradient set, or was recorded under no_grad"
