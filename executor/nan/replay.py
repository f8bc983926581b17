"""The interpreter that names the first op to make a NaN or an inf.

It judges the ops that the user recorded, not their parts: neighbouring primitives that share one Origin are one
op, and only the values that leave it count.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import NonFiniteError
from staticgraph.executor.nan.alarm import is_finite, new_faults
from staticgraph.executor.nan.iterations import Iterations
from staticgraph.executor.profiling import TimedInterpreter
from staticgraph.ir.dtypes import is_complex, is_inexact
from staticgraph.ir.graph import Block, Op, Origin, Variable
from staticgraph.ir.printing import describe_origin
from staticgraph.ops.registry import Kind
from staticgraph.passes.lower.step import Step

_MAX_INPUTS_SHOWN = 4


@dataclass(eq=False)
class _UserOp:
    origin: Origin
    parts: list[Op]
    inputs: list[Variable]  # the floats that it reads from outside
    forward: _UserOp | None = None  # what it is the gradient of, where that can be told
    results: list[Variable] = field(default_factory=list)
    last_uses: list[Variable] = field(default_factory=list)


class _Fault(NamedTuple):
    """The primitive that first made a value non-finite, and where."""

    op: Op
    element: tuple[int, ...]
    is_from_mask: bool  # its operands came from a deliberate inf, like the 0 whose log a logsumexp of -inf takes


def _user_ops(block: Block, kept: set[Variable]) -> list[_UserOp]:
    user_ops = []
    touching: dict[tuple[Any, ...], list[_UserOp]] = {}
    for _, group in itertools.groupby(block.ops, lambda op: op if op.blocks else id(op.origin)):
        parts = list(group)
        made = {output for op in parts if op.type != "constant" for output in op.outputs}
        inputs = [x for op in parts for x in op.inputs if x not in made and is_inexact(x.dtype)]
        user_op = _UserOp(parts[0].origin, parts, list(dict.fromkeys(inputs)))
        user_ops.append(user_op)
        key, links = user_op.origin[:3], [x for x in user_op.inputs if x.op is None or x.op.type != "constant"]
        if user_op.origin.role == "backward":
            related = {other.forward or other for x in links for other in touching.get((key, x), ())[:2]}
            user_op.forward = related.pop() if len(related) == 1 else None
        # The gradient of a loop computes forward ops again, under its own role.
        is_forward = user_op.origin.role != "backward" or [op.type for op in parts] == [user_op.origin.op_type]
        if is_forward or user_op.forward:
            for variable in [*links, *made] if is_forward and not user_op.forward else made:
                touching.setdefault((key, variable), []).append(user_op)
    read, alive = set(kept), set(kept)
    for user_op in reversed(user_ops):
        outputs = [output for op in user_op.parts for output in op.outputs]
        operands = [operand for op in user_op.parts for operand in op.inputs]
        user_op.results = [output for output in outputs if output in read]
        used = [*operands, *outputs, *(user_op.forward.inputs if user_op.forward else ())]
        user_op.last_uses = [variable for variable in dict.fromkeys(used) if variable not in alive]
        read.update(operands)
        alive.update(used)
    return user_ops


class NanFinder(TimedInterpreter):
    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self.user_ops = {block: _user_ops(block, {*step.results, *block.outputs}) for block in step.block.walk()}
        self.iterations = Iterations(step.block)

    def scan(self, op: Op, operands: list[Any]) -> list[np.ndarray]:
        if operands[0] is not None:
            self.iterations.count(op, int(operands[0]))
        return super().scan(op, operands)

    def call(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        if not block.is_loop or block.op is None:
            return super().call(block, arguments)
        with self.iterations.at(block.op, int(arguments[0])):
            return super().call(block, arguments)

    def run_ops(self, block: Block, values: dict[Any, Any]) -> None:
        is_whole_step = block is self.step.block
        # For each value with a NaN that no op made, the feed or state that it came from.
        carriers = {x: x for x in [*self.step.feeds, *self.step.reads] if _has_nan(values[x])} if is_whole_step else {}
        for user_op in self.user_ops[block]:
            self.run_user_op(user_op, values, carriers)
            for variable in user_op.last_uses:
                del values[variable]
        for result in self.step.results if is_whole_step else ():
            if result in carriers and result.op is not None:
                origin, source = result.op.origin, carriers[result]
                kind = "feed" if source.kind == "data" else source.kind
                raise NonFiniteError(
                    f"NaN in the {kind} {source.name!r}; it reaches the result of {describe_origin(origin)}, "
                    f"{_where(origin)}"
                )

    def run_user_op(self, user_op: _UserOp, values: dict[Any, Any], carriers: dict[Variable, Variable]) -> None:
        faults: dict[Variable, _Fault] = {}
        outer = [x for x in user_op.inputs if x in values] if len(user_op.parts) > 1 else []
        masked = {x for x in outer if not is_finite(values[x])}
        for op in user_op.parts:
            operands = [values[operand] for operand in op.operands]
            is_from_mask = not masked.isdisjoint(op.operands)
            if is_from_mask:
                masked.update(op.outputs)
            for output, result in zip(op.outputs, self.evaluate(op, operands), strict=True):
                values[output] = result
                if is_finite(result):
                    continue
                carrier = next((carriers[x] for x in op.inputs if x in carriers), None)
                if carrier is not None and _has_nan(result):
                    carriers[output] = carrier
                if op.type == "constant":
                    masked.add(output)
                if op.blocks or op.type == "constant":
                    continue
                earlier, new = [faults[x] for x in op.inputs if x in faults], new_faults(op, operands, result)
                if earlier:
                    faults[output] = min(earlier, key=lambda fault: (fault.is_from_mask, fault.op.serial))
                if new.any() and (not earlier or faults[output].is_from_mask):
                    index = tuple(map(int, np.unravel_index(new.argmax(), new.shape)))
                    faults[output] = _Fault(op, index, is_from_mask and not np.isnan(result[new]).any())
        for output in user_op.results:
            if output in faults and not faults[output].is_from_mask:
                clauses = [_explain(user_op, output, faults[output], values), self.iterations.describe()]
                raise NonFiniteError("; ".join(filter(None, clauses)), user_op.origin.source)


def _has_nan(array: np.ndarray) -> bool:
    return is_inexact(array.dtype) and bool(np.isnan(array).any())


def _where(origin: Origin) -> str:
    return origin.source.brief + (f", scope {origin.scope}" if origin.scope else "")


def _explain(user_op: _UserOp, result: Variable, fault: _Fault, values: dict[Any, Any]) -> str:
    origin, array = user_op.origin, values[result]
    index: tuple[int, ...] | None = None
    if fault.op.definition.kind is Kind.POINTWISE and fault.op.outputs[0].shape == result.shape:
        index = None if np.isfinite(array[fault.element]) else fault.element
    value = array[index] if index is not None else np.nan if _has_nan(array) else array[np.isinf(array)].flat[0]
    if origin.role != "backward" and fault.op.type == origin.op_type:
        subject = _UserOp(origin, [fault.op], [x for x in fault.op.inputs if is_inexact(x.dtype)])
    else:
        subject = user_op.forward or user_op
    if any(op.definition.kind not in (Kind.POINTWISE, Kind.SOURCE) for op in subject.parts):
        index = None
    inputs = _without_own_constants(subject)
    shown = [_describe(variable, values[variable], index, array.shape) for variable in inputs[:_MAX_INPUTS_SHOWN]]
    shown += ["more"] * (len(inputs) > _MAX_INPUTS_SHOWN)
    message = f"{_number(value)} in {describe_origin(origin)}, {_where(origin)}"
    if shown:
        is_gradient = subject is user_op and origin.role == "backward"
        verb = "it read" if is_gradient else "its input was" if len(shown) == 1 else "its inputs were"
        listed = " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
        message += f"; {verb} {listed}" + (f" at {list(index)}" if index else "")
    return message


def _without_own_constants(user_op: _UserOp) -> list[Variable]:
    """The numbers in a composite's formula are not its inputs."""
    if [op.type for op in user_op.parts if op.type != "constant"] == [user_op.origin.op_type]:
        return user_op.inputs
    return [x for x in user_op.inputs if x.op is None or x.op.type != "constant" or x.ndim] or user_op.inputs


def _describe(variable: Variable, array: np.ndarray, index: Sequence[int] | None, shape: tuple[int, ...]) -> str:
    if array.size == 1:
        return _number(array.item())
    fits = array.ndim <= len(shape) and all(n in (1, m) for n, m in zip(array.shape[::-1], shape[::-1]))
    if index is not None and fits:
        return _number(np.broadcast_to(array, shape)[tuple(index)])
    if array.size == 0:
        return f"an empty {variable.spec}"
    if is_complex(array.dtype):
        return f"{variable.spec} of sizes from {_number(np.abs(array).min())} to {_number(np.abs(array).max())}"
    low, high = _number(array.min()), _number(array.max())
    return f"{variable.spec} full of {low}" if low == high else f"{variable.spec} from {low} to {high}"


def _number(value: Any) -> str:
    return "NaN" if np.isnan(value) else f"{value:g}"
