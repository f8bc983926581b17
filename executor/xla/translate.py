"""From a block to JAX calls, one op at a time. JAX only traces and compiles: the gradients are already ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from staticgraph.errors import UnsupportedError
from staticgraph.executor.interpreter import located
from staticgraph.executor.xla.callbacks import call_python
from staticgraph.executor.xla.failures import Failures, is_ok
from staticgraph.executor.xla.rule import Checked
from staticgraph.executor.xla.table import RULES
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.control_ops import COND, SCAN, WHILE_LOOP, CapacityExceeded, scan_parts
from staticgraph.ops.registry import Kind, OpDef

Outcome = tuple[list[Any], Array]  # some values, and the status after them


class Translator:
    def __init__(self) -> None:
        self.failures = Failures()

    def block(self, block: Block, inputs: Sequence[Variable], arguments: Sequence[Any], status: Array) -> Outcome:
        values: dict[Any, Any] = {None: None, **dict(zip(inputs, arguments, strict=True))}
        for op in block.ops:
            results, status = self.op(op, [values[operand] for operand in op.operands], status)
            for output, result in zip(op.outputs, results, strict=True):
                assert (result.shape, result.dtype) == output.spec, (op.type, result, output.spec)
                values[output] = result
        return [values[output] for output in block.outputs], status

    def call(self, block: Block, arguments: Sequence[Any], status: Array) -> Outcome:
        return self.block(block, block.inputs, arguments, status)

    def op(self, op: Op, operands: list[Any], status: Array) -> Outcome:
        definition = op.definition
        if definition.kind is Kind.CONTROL:
            return _CONTROL[definition](self, op, operands, status)
        if definition.kind is Kind.CALLBACK:
            return call_python(op, operands, status, self.failures)
        if not any(output.size for output in op.outputs):
            return [jnp.zeros(*output.spec) for output in op.outputs], status
        result = RULES[op.type](*operands, **op.attrs)
        if isinstance(result, Checked):
            result, has_failed, error, detail = result
            status = self.failures.check(status, has_failed, detail, lambda value: located(error(value), op.origin))
        return definition.listed(result), status

    def cond(self, op: Op, operands: list[Any], status: Array) -> Outcome:
        predicate, *captured = operands
        taken, other = op.blocks
        return lax.cond(
            predicate, lambda: self.call(taken, captured, status), lambda: self.call(other, captured, status)
        )

    def scan(self, op: Op, operands: list[Any], status: Array) -> Outcome:
        steps, carry, xs, captured = scan_parts(operands, op.attrs)
        length, reverse, count = op.attrs["length"], op.attrs["reverse"], len(carry)

        def advance(state: Outcome, row: tuple[Array, list[Array]]) -> tuple[Outcome, list[Array]]:
            outputs, status = self.call(op.blocks[0], [row[0], *state[0], *row[1], *captured], state[1])
            return (outputs[:count], status), outputs[count:]

        if steps is None:
            (carry, status), ys = lax.scan(advance, (carry, status), (jnp.arange(length), xs), length, reverse)
            return [*carry, *ys], status

        def visit(trip: Array, state: tuple[Outcome, list[Array]]) -> tuple[Outcome, list[Array]]:
            index = steps - 1 - trip if reverse else trip
            outcome, row = advance(state[0], (index, [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in xs]))
            return outcome, [lax.dynamic_update_index_in_dim(*pair, index, 0) for pair in zip(state[1], row)]

        status = self.failures.check(status, steps > length, steps, lambda needed: CapacityExceeded(needed, length))
        ys = [jnp.zeros(*y.spec) for y in op.outputs[count:]]
        if length:
            trips = jnp.where(is_ok(status), steps, 0)
            (carry, status), ys = lax.fori_loop(jnp.zeros_like(trips), trips, visit, ((carry, status), ys))
        return [*carry, *ys], status

    def while_loop(self, op: Op, operands: list[Any], status: Array) -> Outcome:
        (test, body), count = op.blocks, op.attrs["num_carry"]
        captured = operands[count:]

        def tested(trips: Array, carry: list[Array], status: Array) -> tuple[Array, Array, list[Array], Array]:
            """The test may fail too, so it is a part of the body. After a failure it might never turn false."""
            (goes_on,), status = self.call(test, [trips, *carry, *captured], status)
            return goes_on & is_ok(status), trips, carry, status

        def advance(state: Any) -> Any:
            _, trips, carry, status = state
            return tested(trips + 1, *self.call(body, [trips, *carry, *captured], status))

        first = tested(jnp.zeros((), "int64"), operands[:count], status)
        _, trips, carry, status = lax.while_loop(lambda state: state[0], advance, first)
        return [*carry, trips], status


_CONTROL = {COND: Translator.cond, SCAN: Translator.scan, WHILE_LOOP: Translator.while_loop}


def is_translated(definition: OpDef) -> bool:
    return definition in _CONTROL or definition.kind is Kind.CALLBACK or definition.name in RULES


def check_translated(block: Block) -> None:
    for op in (op for inner in block.walk() for op in inner.ops if not is_translated(op.definition)):
        message = f"the XLA back end cannot run the primitive {op.type!r}; use Executor(backend='native')"
        raise located(UnsupportedError(message), op.origin)
