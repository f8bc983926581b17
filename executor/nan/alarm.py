"""The few checks that let compiled code notice every new NaN and inf.

Most primitives pass a non-finite value on, so one check stands for the whole chain before it. A check goes only
after an op that can make such a value and that no checked op would pass it on from.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.executor.interpreter import Interpreter
from staticgraph.ir.context import entering, using
from staticgraph.ir.dtypes import float32, is_complex, is_float, is_inexact
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.comparisons import EQUAL, LESS, LOGICAL_AND, LOGICAL_OR, NOT_EQUAL
from staticgraph.ops.elementwise import ABS, MAXIMUM, WHERE
from staticgraph.ops.gathering import REQUIRE
from staticgraph.ops.operands import CONSTANT, to_array
from staticgraph.ops.reductions import MAX
from staticgraph.ops.registry import Kind
from staticgraph.passes.lower.step import Step
from staticgraph.passes.rewriter.in_place import rewrite_in_place
from staticgraph.passes.rewriter.rules import made_by

ALARM = "check_nan met a NaN or an inf"
_MIN_REHEARSED_SIZE = 1 << 15
_MIN_ROW = 128


class Allowance(NamedTuple):
    """What a value that is not always finite has held in healthy runs."""

    has_nan: bool
    is_made_here: bool  # from finite operands, inside a composite that ends finite


def new_faults(op: Op, operands: Sequence[Any], result: np.ndarray) -> np.ndarray:
    """Where a primitive made NaN from numbers, or inf from finite ones."""
    is_nan, is_inf = np.isnan(result), np.isinf(result)
    for operand in operands:
        if operand is not None and is_inexact(operand.dtype):
            had_nan, was_finite = np.isnan(operand), np.isfinite(operand)
            if op.definition.kind is not Kind.POINTWISE:
                had_nan, was_finite = had_nan.any(), was_finite.all()
            is_nan, is_inf = is_nan & ~had_nan, is_inf & was_finite
    return is_nan | is_inf


def is_finite(array: np.ndarray) -> bool:
    return not is_inexact(array.dtype) or bool(np.isfinite(array).all())


class Survey(Interpreter):
    """Adds the non-finite values of a run to `allowances`, by name: lowering a step again repeats its names."""

    def __init__(self, step: Step, allowances: Mapping[str, Allowance]) -> None:
        super().__init__(step)
        self.allowances = dict(allowances)

    def evaluate(self, op: Op, operands: list[Any]) -> Sequence[np.ndarray]:
        for variable, operand in zip(op.operands, operands):
            if variable is not None and variable.op is None and not is_finite(operand):
                self.note(variable, operand, False)
        results = super().evaluate(op, operands)
        for variable, result in zip(op.outputs, results):
            if not is_finite(result):
                self.note(variable, result, bool(new_faults(op, operands, result).any()))
        return results

    def note(self, variable: Variable, array: np.ndarray, is_made_here: bool) -> None:
        old = self.allowances.get(variable.name, Allowance(False, False))
        self.allowances[variable.name] = Allowance(
            old.has_nan or bool(np.isnan(array).any()), old.is_made_here or is_made_here
        )


def arm(step: Step, allowances: Mapping[str, Allowance]) -> None:
    """Make the step fail with ALARM, before any state changes, when a value is non-finite beyond its allowance."""
    for block in list(step.block.walk())[1:]:
        _insert_checks(block, _choose(block, [], allowances), allowances)
    chosen, tail = _choose(step.block, step.results, allowances), _update_tail(step)
    rehearsed = chosen & {op.outputs[0] for op in tail}
    inherited = _insert_checks(step.block, chosen - rehearsed, allowances)
    if rehearsed:
        _rehearse(step.block, tail, rehearsed, inherited)


def _choose(block: Block, leaving: Sequence[Variable], allowances: Mapping[str, Allowance]) -> set[Variable]:
    """The values to check. What leaves the step is watched too, for a NaN that was fed."""
    chosen, covered, results = set(), set(), set(leaving)
    results.update(x for y in leaving if is_complex(y.dtype) and y.op is not None for x in y.op.inputs)  # its parts
    for op in reversed(block.ops):
        is_suspect = _can_make(op) or any(operand.name in allowances for operand in op.inputs)
        for output in op.outputs:
            if not is_float(output.dtype) or output.size == 0:
                continue
            if op.type == "scatter" and not is_suspect and output in results and output.name not in allowances:
                results.add(op.operands[1])  # a few new rows must not cost a pass over the whole table
                continue
            allowance = allowances.get(output.name)
            if allowance is not None:
                can_tell = op.definition.kind is Kind.POINTWISE or not allowance.has_nan
                if can_tell and not allowance.is_made_here and (_can_make(op) or output in results):
                    chosen.add(output)
                continue
            if output not in covered and (is_suspect or output in results):
                chosen.add(output)
                covered.add(output)
            if output in covered:
                covered.update(_passed_on(op))
    return chosen


def _can_make(op: Op) -> bool:
    return not op.definition.finiteness_of(op).keeps_finite


def _passed_on(op: Op) -> list[Variable]:
    """The operands in which any NaN or inf makes some of the result non-finite."""
    positions = op.definition.finiteness_of(op).passes_on
    return [operand for i, operand in enumerate(op.operands) if operand is not None and i in positions]


def _insert_checks(block: Block, chosen: set[Variable], allowances: Mapping[str, Allowance]) -> dict[str, Allowance]:
    """Every reader of a chosen value reads its check instead, so the two share a kernel and a buffer.

    Returns the allowances, with those that the checks inherit.
    """
    inherited = dict(allowances)

    def rule(op: Op, inputs: list[Variable]) -> list[Variable] | None:
        checked = {}
        for output in filter(chosen.__contains__, op.outputs):
            check = checked[output] = REQUIRE(output, _holds(op, output, output, inputs, inherited), message=ALARM)
            if output.name in inherited:
                inherited[check.name] = inherited[output.name]
        return [checked.get(output, output) for output in op.outputs] if checked else None

    rewrite_in_place(block, rule)
    return inherited


def _update_tail(step: Step) -> list[Op]:
    """The large pointwise ops that lead only to new state, such as an optimizer's arithmetic."""
    wanted, tail = set(step.fetches), []
    for op in reversed(step.block.ops):
        is_plain = op.definition.kind is Kind.POINTWISE and not op.definition.may_fail and len(op.outputs) == 1
        if is_plain and op.outputs[0] not in wanted and op.outputs[0].size >= _MIN_REHEARSED_SIZE:
            tail.append(op)
        else:
            wanted.update(op.operands)
    return tail[::-1]


def _rehearse(block: Block, tail: Sequence[Op], chosen: set[Variable], allowances: Mapping[str, Allowance]) -> None:
    """Check a copy of the tail that stores nothing, and let the real one wait for the verdict.

    State is overwritten only after the last check. Computing it twice moves less memory than keeping it aside.
    """
    members = set(tail)
    block.set_ops([op for op in block.ops if op not in members])
    copies: dict[Variable, Variable] = {}
    conditions: list[Variable] = []
    for op in tail:
        (output,), operands = op.outputs, [copies.get(operand, operand) for operand in op.operands]
        with _recording(block, op):
            copies[output] = op.definition(*operands, **op.attrs)
            if output in chosen:
                conditions.append(_holds(op, output, copies[output], operands, allowances))
    with _recording(block, tail[-1]):
        verdicts = []
        for shape, alike in itertools.groupby(conditions, lambda condition: condition.shape):
            holds = functools.reduce(LOGICAL_AND, alike)
            faults = WHERE(holds, _scalar(0, float32), _scalar(1, float32))
            if math.prod(shape[1:]) >= _MIN_ROW:  # threads share out rows, but not one reduction
                faults = MAX(faults, axis=tuple(range(1, len(shape))), keepdims=False)
            verdicts.append(MAX(faults, axis=tuple(range(faults.ndim)), keepdims=False))
        is_sound = EQUAL(functools.reduce(MAXIMUM, verdicts), _scalar(0, float32))
        is_sound = REQUIRE(is_sound, is_sound, message=ALARM)
    waiting: dict[Variable, Variable] = {}
    for op in tail:
        for operand in op.operands:
            if operand not in copies and operand not in waiting and not made_by(operand, "constant"):
                with _recording(block, op):
                    waiting[operand] = WHERE(is_sound, operand, _scalar(0, operand.dtype))
        op.restate([waiting.get(operand, operand) for operand in op.operands])
        block.add_op(op, ())


def _recording(block: Block, op: Op) -> using:
    return entering(block.program, block=block, origin=op.origin, reads_latest=False)


def _scalar(value: float, dtype: np.dtype) -> Variable:
    return CONSTANT(value=to_array(value, dtype))


def _holds(
    op: Op, output: Variable, x: Variable, operands: Sequence[Any], allowances: Mapping[str, Allowance]
) -> Variable:
    """Where `x`, which stands for an output of the op on `operands`, is finite or only passes on what they held."""
    if output.name in allowances and op.definition.kind is not Kind.POINTWISE:
        return EQUAL(x, x)
    excuses = [LESS(ABS(x), _scalar(np.inf, x.dtype))]
    for original, operand in zip(op.operands, operands) if output.name in allowances else ():
        if original.name in allowances:
            excuses.append(LOGICAL_AND(EQUAL(ABS(operand), _scalar(np.inf, operand.dtype)), EQUAL(x, x)))
            if allowances[original.name].has_nan:
                excuses.append(NOT_EQUAL(operand, operand))
    return functools.reduce(LOGICAL_OR, excuses)
