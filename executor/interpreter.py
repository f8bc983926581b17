"""Running a step with one NumPy call per primitive."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from staticgraph.errors import Error
from staticgraph.executor.limits import max_bytes, out_of_memory
from staticgraph.ir.graph import Block, Op, Origin, Variable
from staticgraph.ir.value import size_in_bytes
from staticgraph.ops.control_ops import CapacityExceeded, present, scan_parts
from staticgraph.ops.expansion import body_of
from staticgraph.ops.registry import Kind
from staticgraph.passes.lower.step import Step


def located(error: Error, origin: Origin) -> Error:
    """An error met while running, as one of the op that the user recorded."""
    return type(error)(f"{origin.op_type}: {error.message}", origin.source)


def check_sizes(step: Step, limit: int) -> None:
    """Refuse a value of more bytes than the limit, unless it is only a view."""
    results = set(step.results)
    for op in (op for block in step.block.walk() for op in reversed(block.ops)):
        for output in op.outputs:
            size = size_in_bytes(output)
            if size > limit and (op.definition.kind is not Kind.VIEW or output in results):
                raise out_of_memory(size, op.origin)


class Interpreter:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.last_uses: dict[Op, list[Variable]] = {}
        check_sizes(step, max_bytes())
        results = set(step.results)
        for block in step.block.walk():
            seen = results.union(block.outputs)
            for op in reversed(block.ops):
                self.last_uses[op] = [v for v in dict.fromkeys([*op.inputs, *op.outputs]) if v not in seen]
                seen.update(op.operands)

    def run(self, feeds: Sequence[np.ndarray], state: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The fetches. The state arrays are updated in place, all or none."""
        step = self.step
        values: dict[Any, Any] = {None: None, **dict(zip(step.feeds, feeds)), **dict(zip(step.slots, state))}
        arrays = dict(zip(step.slots, state))
        with np.errstate(all="ignore"):
            self.run_ops(step.block, values)
        fetches = [self.copy(variable, values) for variable in step.fetches]
        writes = [(arrays[slot], self.copy(value, values)) for slot, value in step.writes.items()]
        commit(writes)
        return fetches

    def copy(self, variable: Variable, values: dict[Any, Any]) -> np.ndarray:
        try:
            return np.array(values[variable], order="C")
        except MemoryError:
            raise out_of_memory(values[variable].nbytes, variable.op and variable.op.origin) from None

    def run_ops(self, block: Block, values: dict[Any, Any]) -> None:
        for op in block.ops:
            values.update(zip(op.outputs, self.evaluate(op, [values[operand] for operand in op.operands]), strict=True))
            for variable in self.last_uses[op]:
                del values[variable]

    def call(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        values: dict[Any, Any] = {None: None, **dict(zip(block.inputs, arguments, strict=True))}
        self.run_ops(block, values)
        return [values[output] for output in block.outputs]

    def evaluate(self, op: Op, operands: list[Any]) -> Sequence[np.ndarray]:
        if op.type == "cond":
            return self.call(op.blocks[0 if operands[0] else 1], operands[1:])
        if op.type == "scan":
            return self.scan(op, operands)
        if op.type == "while_loop":
            return self.while_loop(op, operands)
        if op.blocks:
            return op.definition.compute(*operands, **op.attrs, blocks=[partial(self.call, b) for b in op.blocks])
        return compute(op, operands)

    def scan(self, op: Op, operands: list[Any]) -> list[np.ndarray]:
        steps, carry, xs, captured = scan_parts(operands, op.attrs)
        length, count = op.attrs["length"], len(carry)
        if steps is not None and steps > length:
            raise CapacityExceeded(int(steps), length)
        ys = [np.zeros(output.shape, output.dtype) for output in op.outputs[count:]]
        indices = range(length if steps is None else int(steps))
        for index in reversed(indices) if op.attrs["reverse"] else indices:
            outputs = self.call(
                op.blocks[0], [np.array(index, "int64"), *carry, *(x[index, ...] for x in xs), *captured]
            )
            carry = outputs[:count]
            for stacked, y in zip(ys, outputs[count:]):
                stacked[index] = y
        return [*carry, *ys]

    def while_loop(self, op: Op, operands: list[Any]) -> list[np.ndarray]:
        (test, body), count = op.blocks, op.attrs["num_carry"]
        carry, trips = operands[:count], 0
        while self.call(test, arguments := [np.array(trips, "int64"), *carry, *operands[count:]])[0]:
            carry, trips = self.call(body, arguments), trips + 1
        return [*carry, np.array(trips, "int64")]


def compute(op: Op, operands: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """The results of an op that has no blocks, by its NumPy rule."""
    definition = op.definition
    if definition.kind is Kind.CALLBACK:  # it gets copies, which it may keep or change, and its errors pass through
        results = definition.compute(*(None if x is None else np.array(x, order="C") for x in operands), **op.attrs)
        return [np.array(result, order="C") for result in definition.listed(results)]
    if definition.compute is None:
        return _through_body(op, operands)
    try:
        results = definition.compute(*operands, **op.attrs)
    except Error as error:
        raise located(error, op.origin) from None
    except MemoryError:
        raise out_of_memory(max(size_in_bytes(y) for y in op.outputs), op.origin) from None
    return [np.asarray(result) for result in definition.listed(results)]


def _through_body(op: Op, operands: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """A composite that a back end claimed. That is rare enough for its body to be recorded anew each time."""
    block = body_of(op, origin=op.origin)
    block.remove_unused(block.outputs)
    values: dict[Any, Any] = {None: None, **dict(zip(block.inputs, present(operands)))}
    for part in block.ops:
        values.update(zip(part.outputs, compute(part, [values[x] for x in part.operands]), strict=True))
    return [np.asarray(values[output]) for output in block.outputs]


def commit(writes: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
    """Copy each value into its array: all of them, even if Ctrl-C comes meanwhile."""

    def write_all() -> None:
        for array, value in writes:
            array[...] = value

    try:
        write_all()
    except KeyboardInterrupt:
        write_all()
        raise
