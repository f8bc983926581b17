"""Shaping a step so that a back end can change a large array in place, at the cost of the elements that it touches.

The gradient of an indexed read is a few values in an array of zeros, and adding that to a total would cost the whole
array. Here the values are scattered into the total instead, in branches and inner loops too.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.ir.context import using
from staticgraph.ir.dataflow import position_of, use_counts
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.control_ops import COND, SCAN, WHILE_LOOP
from staticgraph.ops.elementwise import ADD
from staticgraph.ops.gathering import SCATTER
from staticgraph.ops.operands import CAST, as_value
from staticgraph.ops.views import RESHAPE, TRANSPOSE, UNSLICE, inverse_permutation, with_axes, with_shape
from staticgraph.passes.optimize.algebra import is_zeros
from staticgraph.passes.optimize.loops import added_to_carry
from staticgraph.passes.rewriter.in_place import rewrite_in_place
from staticgraph.passes.tuning import Tuning

_MAX_TOUCHED_PART = 1 / 16  # of an array; with more, one vectorised pass over it all is as fast


def rearranges(op: Op) -> bool:
    return op.definition is RESHAPE or op.definition is TRANSPOSE


def _captured(value: Variable) -> Variable | None:
    """The outer value that a block's argument stands for at every step."""
    op, block = value.block.op, value.block
    if op is None or value.op is not None or op.definition not in (COND, SCAN, WHILE_LOOP):
        return None
    place = position_of(value, block.inputs)
    varying = 0 if op.definition is COND else 1 + op.attrs["num_carry"] + op.attrs.get("num_xs", 0)
    return op.operands[place - len(block.inputs)] if place >= varying else None


def earlier_version(value: Variable) -> Variable | None:
    """The array that this one is a rearranged or partly overwritten form of, if it is one."""
    op = value.op
    if op is None:
        return None
    if rearranges(op) or op.definition is SCATTER:
        return op.operands[0]
    place = position_of(value, op.outputs)
    if op.definition is COND:
        firsts = {first_version(block.outputs[place]) for block in op.blocks}
        passed = (x for block in op.blocks for argument, x in zip(block.inputs, op.operands[1:]) if argument in firsts)
        return next(passed, None)
    if op.definition in (SCAN, WHILE_LOOP) and place < op.attrs["num_carry"]:
        return op.operands[place + (op.definition is SCAN)]
    return None


def first_version(value: Variable) -> Variable:
    while (earlier := earlier_version(value)) is not None:
        value = earlier
    return value


class _Accumulation:
    """A value is sparse if it is zeros with a few values added in."""

    def __init__(self, block: Block, tuning: Tuning) -> None:
        self.block, self.uses, self.min_size = block, use_counts(block), tuning.min_in_place_size
        self.sparse: dict[Variable, bool] = {}

    def rule(self, op: Op, inputs: list[Variable]) -> Any:
        if op.definition is not ADD or inputs[0].shape != inputs[1].shape or inputs[0] is inputs[1]:
            return None
        (output,) = op.outputs
        if typical(output.size) < self.min_size or not is_float(output.dtype):
            return None
        for total, term in (inputs, inputs[::-1]):
            if self.is_sparse(term) and (result := self.added(total, term)) is not None:
                self.uses[result] += self.uses[output] - 1
                return result
        return None

    def is_sparse(self, value: Variable) -> bool:
        chain = []  # followed without recursion, as an unrolled loop makes it long
        while value not in self.sparse and (base := self.base(value)) is not None:
            chain.append(value)
            value = base
        if value not in self.sparse:
            self.sparse[value] = self.starts_sparse(value)
        self.sparse.update(dict.fromkeys(chain, self.sparse[value]))
        return self.sparse[value]

    def base(self, value: Variable) -> Variable | None:
        """The operand that the value is sparse along with."""
        op = value.op
        if op is None:
            return None
        if op.definition is SCATTER:
            return op.operands[0] if op.attrs["accumulate"] and self.is_small(op.operands[1], value) else None
        is_widened = op.definition is CAST and is_float(op.operands[0].dtype)
        is_widened = is_widened and op.operands[0].dtype.itemsize <= value.dtype.itemsize
        return op.operands[0] if rearranges(op) or is_widened else None

    def is_small(self, part: Variable, whole: Variable) -> bool:
        return typical(part.size) <= max(1, typical(whole.size) * _MAX_TOUCHED_PART)

    def starts_sparse(self, value: Variable) -> bool:
        op = value.op
        if op is None or is_zeros(value):
            return _is_zeros_anywhere(value)
        if op.definition is UNSLICE:
            return self.is_small(op.operands[0], value)
        if op.definition is ADD:  # in a block that has yet to be rewritten
            return all(x.shape == value.shape and self.is_sparse(x) for x in op.operands)
        place = position_of(value, op.outputs)
        if op.definition is COND:
            return all(self.is_sparse(block.outputs[place]) for block in op.blocks)
        if op.definition is SCAN and place < op.attrs["num_carry"]:
            term = added_to_carry(op, place, use_counts(op.blocks[0]))
            return term is not None and _is_zeros_anywhere(op.operands[1 + place]) and self.is_sparse(term)
        return False

    def added(self, total: Any, term: Variable) -> Any:
        """`total + term`, or None if the term comes from a control-flow op that cannot be given the total."""
        chain: list[Op] = []
        while (base := self.base(term)) is not None:
            assert term.op is not None
            chain.append(term.op)
            term = base
        start = term.op
        if start is not None and start.blocks:
            if chain or not self.can_pass(total, term):
                return None
            self.sparse[term] = False
            return _started_from(total, term)
        if start is not None and start.definition is ADD:
            return None
        if total.op is not None and total.op.definition is UNSLICE:  # the term's zeros would clear its -0.0
            total = UNSLICE(total.op.operands[0] + 0, **total.op.attrs)
        for op in chain:  # into the arrangement that the chain starts in
            if op.definition is TRANSPOSE:
                total = with_axes(total, inverse_permutation(op.attrs["axes"]))
            elif op.definition is RESHAPE:
                total = with_shape(total, op.operands[0].shape)
        if start is not None and start.definition is UNSLICE:
            total = _added_to_region(total, start)
        for op in reversed(chain):
            if op.definition is SCATTER:
                total = SCATTER(total, as_value(op.operands[1], total.dtype), *op.operands[2:], accumulate=True)
            elif op.definition is not CAST:
                total = op.definition(total, **op.attrs)
        return total

    def can_pass(self, total: Variable, term: Variable) -> bool:
        """Whether only this sum reads the control-flow op's result, and the total is there before that op runs."""
        is_earlier = total.op is None or self.block.ops.index(total.op) < self.block.ops.index(term.op)
        return self.uses[term] == 1 and is_earlier


def _is_zeros_anywhere(value: Variable) -> bool:
    while (outer := _captured(value)) is not None:
        value = outer
    return is_zeros(value)


def _started_from(total: Variable, result: Variable) -> Variable:
    """Make a cond or scan add to the total what it has so far added to zeros."""
    op = result.op
    assert op is not None
    place = position_of(result, op.outputs)
    if op.definition is SCAN:
        op.restate([total if i == 1 + place else operand for i, operand in enumerate(op.operands)])
        return result
    op.restate([*op.operands, total])
    for block in op.blocks:
        outputs = list(block.outputs)
        with using(block=block):
            outputs[place] = ADD(block.add_argument(total.spec), outputs[place])
        block.set_interface(block.inputs, outputs)
    return result


def _added_to_region(total: Any, unslice: Op) -> Any:
    """The axes along which the region is not whole become indices."""
    (part,), starts, steps = unslice.operands, unslice.attrs["starts"], unslice.attrs["steps"]
    cut = [axis for axis in range(part.ndim) if part.shape[axis] != total.shape[axis] or steps[axis] != 1]
    if part.size == 0 or not cut:
        return total if cut else ADD(total, as_value(part, total.dtype))
    order = [*cut, *(axis for axis in range(part.ndim) if axis not in cut)]
    indices = np.ix_(*(starts[axis] + steps[axis] * np.arange(part.shape[axis], dtype="int64") for axis in cut))
    values = with_axes(as_value(part, total.dtype), order)
    result = SCATTER(with_axes(total, order), values, *map(as_value, indices), accumulate=True)
    return with_axes(result, inverse_permutation(order))


def accumulate_in_place(block: Block, tuning: Tuning) -> None:
    rewrite_in_place(block, _Accumulation(block, tuning).rule)
    for inner in [inner for op in block.ops for inner in op.blocks]:
        accumulate_in_place(inner, tuning)
