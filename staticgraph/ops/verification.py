"""The rules that every block obeys.

Native code is generated from primitives whose types are inferred again once every size is known. So what must
hold here is that inference can be trusted: every attr is plain, bounded data, and blocks and state are well formed.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np

from staticgraph.errors import Error, InvalidValueError
from staticgraph.ir import dims
from staticgraph.ir.dims import Dim, shapes_may_equal
from staticgraph.ir.dtypes import DTYPES
from staticgraph.ir.extents import Extent
from staticgraph.ir.graph import Block, Op, Variable, allowance
from staticgraph.ir.value import Spec
from staticgraph.ops.inference import infer
from staticgraph.ops.registry import Kind

MAX_TERMS = 1024  # in the product of a shape's dims, which grows exponentially with its rank
MAX_EXPANSION = 30_000  # values that one composite's body may record, beyond some for each operand and output

# Attrs that inference has no reason to look at, but a back end does.
_ATTR_TYPES = {"keepdims": bool, "reverse": bool, "wrap": bool, "accumulate": bool, "stream": int}


def shape_problem(shape: dims.Shape) -> str | None:
    return None if _has_few_terms(shape) else f"has dims whose product has more than {MAX_TERMS} terms"


def _has_few_terms(items: tuple[Any, ...]) -> bool:
    return math.prod([len(item.terms) for item in items if type(item) is Dim]) <= MAX_TERMS


def is_plain(item: Any) -> bool:
    if isinstance(item, int):
        return -(2**63) <= item < 2**63
    if isinstance(item, tuple):
        return all(map(is_plain, item)) and _has_few_terms(item)
    if isinstance(item, Dim):
        return all(is_plain(n) and all(is_plain(atom.arguments) for atom in atoms) for atoms, n in item.terms)
    if isinstance(item, np.ndarray | np.dtype | np.generic):
        return (item if isinstance(item, np.dtype) else item.dtype) in DTYPES
    return item is None or isinstance(item, float | str | Extent)


def _fail(op: Op, problem: str) -> NoReturn:
    raise InvalidValueError(f"verify: {op.type} {problem}", op.source)


def verify_block(block: Block, defined: set[Variable]) -> None:
    latest: dict[object, Variable] = {}
    for op in block.ops:
        for operand in op.inputs:
            if operand not in defined:
                _fail(op, f"reads {operand.name!r}, which its block has not defined by then")
        _verify_sub_blocks(op, block)
        _verify_types(op)
        if op.definition.kind is Kind.STATE:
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
            if problem := shape_problem(output.shape):
                _fail(op, f"writes {output.name!r}, which {problem}")
            defined.add(output)
    for output in block.outputs:
        if output not in defined:
            raise InvalidValueError(f"verify: block {block.idx} returns {output.name!r}, which it does not define")


def _verify_sub_blocks(op: Op, block: Block) -> None:
    if bool(op.blocks) != op.definition.has_blocks:
        _fail(op, "takes no sub-blocks" if op.blocks else "lacks its sub-blocks")
    for inner in op.blocks:
        if inner.parent is not block:
            _fail(op, "has a sub-block that belongs elsewhere")
        for argument in inner.inputs:
            if problem := shape_problem(argument.shape):
                _fail(op, f"has the argument {argument.name!r}, which {problem}")
        verify_block(inner, set(inner.inputs))


def _verify_attrs(op: Op) -> None:
    for name, value in op.attrs.items():
        kind = _ATTR_TYPES.get(name)
        if name == "blocks" or not is_plain(value) or (kind is not None and type(value) is not kind):
            _fail(op, f"cannot have {value!r:.80} as its attr {name!r}")


def inferred_types(op: Op) -> list[Spec]:
    """The types that the op's outputs should have, trusting nothing in it."""
    _verify_attrs(op)
    allowance.values = MAX_EXPANSION + 16 * (len(op.operands) + len(op.outputs))
    try:
        return infer(op.definition, op.operands, op.attrs, op.blocks)
    except Error as error:
        _fail(op, f"is not well typed: {error.message:.500}")
    except Exception as error:  # a rule that is given what no builder records may fail in any way
        _fail(op, f"has the wrong operands or attrs: {str(error):.500}")
    finally:
        allowance.values = math.inf


def _verify_types(op: Op) -> None:
    specs = inferred_types(op)
    matches = [y.dtype is spec.dtype and shapes_may_equal(y.shape, spec.shape) for y, spec in zip(op.outputs, specs)]
    if len(specs) != len(op.outputs) or not all(matches):
        _fail(op, f"gives {', '.join(map(str, specs)):.500}, not {', '.join(str(y.spec) for y in op.outputs):.500}")
