"""What `minimize` looks for in the program so far: running statistics to update, and an earlier step for its loss."""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph.errors import (
    user_source,
    warn,
)
from staticgraph.ir.context import default_main_program
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Value
from staticgraph.ops.state import UPDATE


def _is_batch_statistic(value: Variable) -> bool:
    op = value.op
    if op is not None and op.type == "cast" and op.origin.op_type == "cast":
        op = op.operands[0].op
    return op is not None and op.origin.op_type == "batch_norm"  # origins outlive decomposition


def statistics_updates(losses: Sequence[Variable]) -> list[Variable]:
    """The updates of running statistics by the batch norms that the losses pass through."""
    recorded, read = default_main_program().global_block().ops, set(losses)
    for op in reversed(recorded):
        if op.definition is not UPDATE and not read.isdisjoint(op.outputs):
            read.update(op.inputs)
    updates = [op for op in recorded if op.definition is UPDATE and op.operands[0] in read]
    return [op.outputs[0] for op in updates if _is_batch_statistic(op.operands[1])]


def warn_if_minimized(loss: Value, parameters: Sequence[Variable]) -> None:
    earlier = parameters[0].block.program.minimized.setdefault(loss.name, {})
    if name := next((parameter.name for parameter in parameters if parameter.name in earlier), None):
        warn(
            f"minimize: the loss {loss.name!r} was already minimized at {earlier[name]}, so a run now updates {name!r} "
            "twice, unless updates=[step] chooses. minimize records a step once, and each exe.run takes it"
        )
    earlier.update(dict.fromkeys([parameter.name for parameter in parameters], user_source()))
