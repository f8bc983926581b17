"""Edits that users make by hand, to a block's ops and to an op's inputs and attrs.

An edit that a recorded gradient would not follow is refused at once. Otherwise a program may be malformed between
one edit and the next, so it is only marked, and `settle` checks it before it is run, differentiated, copied or saved.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from staticgraph.errors import Error, InvalidStateError, InvalidTypeError
from staticgraph.ir.context import context
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.program import Program
from staticgraph.ops.inference import attrs_key
from staticgraph.ops.recorded_gradients import RecordedGradients
from staticgraph.ops.registry import Kind
from staticgraph.ops.verification import inferred_types, is_plain, verify_block


def _listed(items: Any, what: str) -> list[Any]:
    if not isinstance(items, Iterable) or isinstance(items, Variable | str | Mapping):
        raise InvalidTypeError(f"expected a list for {what}, got {type(items).__name__}")
    return list(items)


def _variables(items: Any, program: Program, what: str) -> list[Any]:
    """A name, or a Variable of the program that this one was made from, stands for this program's own."""
    return [None if item is None else program.find(item, what) for item in _listed(items, what + "s")]


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(a is b for a, b in zip(old, new))


def _mark(block: Block, op: Op | None = None) -> None:
    program = block.program
    program.version += 1
    program.edited[block if op is None else op] = None
    block.shared.clear()  # one of these numbers may have changed, moved or gone


def set_ops(block: Block, ops: Any) -> None:
    ops = _listed(ops, "a block's ops")
    for op in ops:
        if not isinstance(op, Op):
            raise InvalidTypeError(f"expected an Op, such as y.op, among a block's ops, got {type(op).__name__}")
    block.set_ops(ops)
    _mark(block)


def set_operands(op: Op, operands: Any) -> None:
    operands = _variables(operands, op.block.program, "input")
    if not _are_same(op.operands, operands):
        _change(op, operands, op.attrs)


def set_inputs(op: Op, inputs: Any) -> None:
    """They take the places of the operands that are present."""
    inputs = _listed(inputs, "inputs")
    absent = [i for i, operand in enumerate(op.operands) if operand is None]
    if absent and len(inputs) != len(op.operands) - len(absent):
        raise InvalidTypeError(f"{op.type} has an absent input, so add or remove one through op.operands, by position")
    for position in absent:
        inputs.insert(position, None)
    set_operands(op, inputs)


def set_attrs(op: Op, attrs: Any) -> None:
    if not isinstance(attrs, Mapping):
        raise InvalidTypeError(f"expected a dict for attrs, got {type(attrs).__name__}")
    if not is_plain(tuple(attrs.values())) or attrs_key(attrs) != attrs_key(op.attrs):
        _change(op, list(op.operands), attrs)


def set_interface(block: Block, inputs: Any, outputs: Any) -> None:
    """The arguments and results of a sub-block that an op already holds."""
    assert block.op is not None
    inputs, outputs = _variables(inputs, block.program, "argument"), _variables(outputs, block.program, "result")
    RecordedGradients(block.program).check_unchanged(block.op, block.op.inputs, block.program, "edit")
    block.set_interface(inputs, outputs)
    _mark(block.op.block, block.op)


def _change(op: Op, operands: list[Any], attrs: Mapping[str, Any]) -> None:
    program = op.block.program
    RecordedGradients(program).check_unchanged(op, operands, program, "edit")
    op.restate(operands, attrs)
    _mark(op.block, op)
    with contextlib.suppress(Error):  # so that what is recorded next sees the new types, if there are any yet
        if inferred_types(op) != [output.spec for output in op.outputs]:
            _retype(program)


def _retype(program: Program) -> None:
    """Give the outputs of the edited ops, and all that follows from them, the types that they now have."""
    changed: dict[Variable, Any] = {}
    try:
        for block in reversed(list(program.global_block().walk())):
            for op in block.ops:
                is_affected = op in program.edited or not changed.keys().isdisjoint(op.operands)
                if is_affected or any(not changed.keys().isdisjoint(inner.outputs) for inner in op.blocks):
                    for output, spec in zip(op.outputs, inferred_types(op)):
                        if spec != output.spec:
                            changed[output], (output.shape, output.dtype) = output.spec, spec
        for variable in changed.keys() & RecordedGradients(program).operands if changed else ():
            raise InvalidStateError(
                f"an edit made {variable.name!r} {variable.spec}, but its gradient was recorded for "
                f"{changed[variable]}; edit before append_backward"
            )
    except Error:
        for variable, spec in changed.items():
            variable.shape, variable.dtype = spec
        raise


def settle(program: Program) -> None:
    """Raise if hand edits have left the program malformed; otherwise bring what follows from its ops up to date."""
    if not program.edited:
        return
    _retype(program)
    blocks = list(program.global_block().walk())
    verify_block(blocks[0], set(program.declared()))
    unfinished = context.block
    while unfinished is not None and unfinished.program is program and unfinished.parent is not None:
        verify_block(unfinished, set(unfinished.inputs))
        blocks += unfinished.walk()
        unfinished = unfinished.parent
    for block in blocks:  # the reverse walk takes the order of ops from their serials
        for op, serial in zip(block.ops, sorted(op.serial for op in block.ops)):
            op.serial = serial
        block.derivatives.clear()
    updates = [op.outputs[0] for op in blocks[0].ops if op.definition.kind is Kind.STATE]
    program.latest = {value.primary: value for value in updates}
    program.edited.clear()
