"""Warnings for `eval()` and `freeze()` on a layer whose program is already recorded.

Outside a guard they come at once. Under one, more may yet be recorded in the new mode, so they wait for the next run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.errors import user_source, warn
from staticgraph.ir.context import context, current_block
from staticgraph.ir.graph import Op, Variable, serials
from staticgraph.ir.program import Program
from staticgraph.ops.state import TRAIN_MODE


def check_eval(names: set[str], slots: Sequence[Any]) -> None:
    """`names` are those of a layer and its sublayers, as they stand in the scopes of their ops."""
    program = _program_of(slots)

    def is_theirs(op: Op) -> bool:
        return op.role == "forward" and not names.isdisjoint(op.origin.scope.split("/"))

    if program is not None and program.training:
        ops = (op for block in program.blocks for op in block.ops)
        if any(op.definition is TRAIN_MODE and is_theirs(op) for op in ops):
            message = (
                "eval() holds for the calls that follow, and what is already recorded stays in train mode; "
                "to evaluate, run main.clone(for_test=True)"
            )
            _warn_unless(program, message, is_theirs)


def check_freeze(parameters: Sequence[Any]) -> None:
    program = _program_of(parameters)
    if program is not None:
        names = {parameter.name for parameter in parameters if parameter.trainable}
        if any(slot.name in names and new.op and new.op.role == "optimize" for slot, new in program.latest.items()):
            message = (
                "freeze() holds for the gradients that are recorded from now on, and the updates already recorded "
                "still train these parameters; call it before minimize"
            )
            _warn_unless(program, message, lambda op: op.role == "backward")


def _program_of(slots: Sequence[Any]) -> Program | None:
    if context.tracer is not None:
        return None
    block = current_block() or next((slot.block for slot in slots if isinstance(slot, Variable)), None)
    return None if block is None else block.program


def _warn_unless(program: Program, message: str, makes_use: Callable[[Op], bool]) -> None:
    """`makes_use` says of a later op that the change was meant for it."""
    if current_block() is None:
        warn(message)
        return
    now, source = next(serials), user_source()

    def check() -> None:
        if not any(op.serial > now and makes_use(op) for block in program.blocks for op in block.ops):
            warn(message, source)

    if (source, message) not in program.checks:  # once for each line, which may be in a training loop
        program.checks[source, message] = check
        program.version += 1
