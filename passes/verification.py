"""The rules that every program obeys."""

from __future__ import annotations

from typing import NoReturn

from staticgraph.errors import Error, InvalidValueError
from staticgraph.ir.dims import shapes_may_equal
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.program import Program
from staticgraph.ops.inference import infer
from staticgraph.passes.rebuild import check_program


def verify(program: Program) -> None:
    """Raise if a value is read before it is written or written twice, a block is not closed, or a type is wrong."""
    _verify_block(check_program(program, "verify").global_block(), set(program.declared()))


def _fail(op: Op, problem: str) -> NoReturn:
    raise InvalidValueError(f"verify: {op.type} {problem}", op.source)


def _verify_block(block: Block, defined: set[Variable]) -> None:
    latest: dict[object, Variable] = {}
    for op in block.ops:
        for operand in op.inputs:
            if not isinstance(operand, Variable) or operand not in defined:
                _fail(op, f"reads {getattr(operand, 'name', operand)!r}, which its block has not defined by then")
        for inner in op.blocks:
            if inner.parent is not block:
                _fail(op, "has a sub-block that belongs elsewhere")
            _verify_block(inner, set(inner.inputs))
        _verify_types(op)
        if op.type == "update":
            slot = op.operands[0].primary
            if (
                not slot.persistable
                or latest.get(slot, slot) is not op.operands[0]
                or op.outputs[0].alias_of is not slot
            ):
                _fail(op, f"does not follow the latest value of a parameter or state, but {op.operands[0].name!r}")
            latest[slot] = op.outputs[0]
        for output in op.outputs:
            if output in defined or output.op is not op or output.block is not block:
                _fail(op, f"writes {output.name!r}, which is written elsewhere too")
            if block.vars.get(output.name) is not output:
                _fail(op, f"writes {output.name!r}, but that name means another variable")
            defined.add(output)
    for output in block.outputs:
        if output not in defined:
            raise InvalidValueError(f"verify: block {block.idx} returns {output.name!r}, which it does not define")


def _verify_types(op: Op) -> None:
    try:
        specs = infer(op.definition, op.operands, op.attrs, op.blocks)
    except Error as error:
        _fail(op, f"is not well typed: {error.message}")
    except (TypeError, ValueError, AttributeError, IndexError, KeyError, ZeroDivisionError) as error:
        _fail(op, f"has the wrong operands or attrs: {error}")
    matches = [y.dtype is spec.dtype and shapes_may_equal(y.shape, spec.shape) for y, spec in zip(op.outputs, specs)]
    if len(specs) != len(op.outputs) or not all(matches):
        _fail(op, f"gives {', '.join(map(str, specs))}, not {', '.join(str(y.spec) for y in op.outputs)}")
