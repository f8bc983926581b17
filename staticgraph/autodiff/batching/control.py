"""Branches, loops and users' gradient rules on a batch.

Where rows disagree on whether a block runs, it runs for all of them if any needs it. Those that do not need it stand
in for one that does, and drop the result. So no row computes what it would not have computed alone: a branch that is
not taken leaks no NaN and raises no error.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from staticgraph.autodiff.batching.values import Batched, Rows, along, batched_values, is_batched
from staticgraph.autodiff.calls import Call
from staticgraph.ir.dataflow import grown_to_fixpoint
from staticgraph.ir.dtypes import int64
from staticgraph.ir.graph import Block, Op
from staticgraph.ir.value import Value
from staticgraph.ops.apply import apply
from staticgraph.ops.control_ops import (
    COND,
    CUSTOM_VJP,
    SCAN,
    WHILE_LOOP,
    record_call,
    record_cond,
    scan_parts,
    trace_scan_body,
    trace_while_block,
)
from staticgraph.ops.creation import IOTA, zeros
from staticgraph.ops.elementwise import STOP_GRADIENT, where
from staticgraph.ops.gathering import gather_axis
from staticgraph.ops.operands import as_value
from staticgraph.ops.reductions import SUM, max_or_zero
from staticgraph.ops.statistics import any as any_of
from staticgraph.ops.tracing import close
from staticgraph.ops.views import with_trailing_axes

if TYPE_CHECKING:
    from staticgraph.autodiff.batching.replay import Batcher


def _batched_outputs(block: Block, batched: Sequence[bool]) -> list[bool]:
    reached = batched_values(block, batched)
    return [y in reached for y in block.outputs]


def _batched_carry(body: Block, carry: Sequence[Rows], others: Sequence[Rows]) -> list[bool]:
    """Which of a loop's carry is batched at any step."""
    fixed = list(map(is_batched, others))
    return grown_to_fixpoint(list(map(is_batched, carry)), lambda now: _batched_outputs(body, [False, *now, *fixed]))


def _stacked(batcher: Batcher, items: Sequence[Any], batched: Sequence[bool]) -> list[Value]:
    return [along(x, 0, batcher.size) if varies else x for x, varies in zip(items, batched, strict=True)]


def _as_rows(values: Sequence[Value], batched: Sequence[bool], axis: int = 0) -> list[Rows]:
    return [Batched(x, axis) if varies else x for x, varies in zip(values, batched, strict=True)]


def _select(active: Value, new: Value, old: Any, axis: int = 0) -> Value:
    return where(with_trailing_axes(active, new.ndim - axis - 1), new, old)


def _filled_with_active(active: Value, items: Sequence[Rows]) -> list[Rows]:
    """The items, with a copy of an active row in place of each that is not active."""
    donor = max_or_zero(where(active, IOTA(size=active.shape[0]), 0), 0, keepdims=True)

    def replace(x: Batched) -> Batched:
        return Batched(_select(active, x.value, gather_axis(STOP_GRADIENT(x.value), donor, x.axis), x.axis), x.axis)

    return [replace(x) if isinstance(x, Batched) else x for x in items]


def _for_active_rows(batcher: Batcher, block: Block, arguments: Sequence[Rows], active: Value) -> list[Value]:
    """The block's outputs, with the batch first. Some row must be active, and only those that are mean anything."""
    return [
        along(y, 0, batcher.size) for y in batcher.inline_for(active, block, _filled_with_active(active, arguments))
    ]


def _cond(batcher: Batcher, op: Op, operands: list[Any]) -> list[Rows]:
    predicate, *captured = operands
    if not is_batched(predicate):
        found = [_batched_outputs(block, list(map(is_batched, captured))) for block in op.blocks]
        batched = [a or b for a, b in zip(*found)]
        taken, other = (lambda b=block: _stacked(batcher, batcher.inline(b, captured), batched) for block in op.blocks)
        return _as_rows(record_cond(predicate, taken, other), batched)

    def if_needed(block: Block, active: Value) -> list[Value]:
        return record_cond(
            any_of(active),
            lambda: _for_active_rows(batcher, block, captured, active),
            lambda: [zeros((batcher.size, *y.shape), y.dtype) for y in op.outputs],
        )

    pairs = zip(if_needed(op.blocks[0], predicate.value), if_needed(op.blocks[1], ~predicate.value))
    return [Batched(_select(predicate.value, a, b), 0) for a, b in pairs]


def _scan(batcher: Batcher, op: Op, operands: list[Any]) -> list[Rows]:
    """With a step count for each row, as the gradient of a `while_loop` has, it takes the greatest."""
    (body,), (steps, carry, xs, captured) = op.blocks, scan_parts(operands, op.attrs)
    count, xs_batched = len(carry), list(map(is_batched, xs))
    if is_batched(steps):
        batched = [True] * len(op.outputs)
    else:
        batched = _batched_carry(body, carry, [*xs, *captured])
        batched += _batched_outputs(body, [False, *batched, *xs_batched, *map(is_batched, captured)])[count:]

    def step(index: Value, state: list[Value], rows: list[Value]) -> list[Value]:
        arguments = [index, *_as_rows(state, batched[:count]), *_as_rows(rows, xs_batched), *captured]
        if not is_batched(steps):
            return _stacked(batcher, batcher.inline(body, arguments), batched)
        active = index < steps.value
        outputs = _for_active_rows(batcher, body, arguments, active)
        unchanged = [*state, *(as_value(0, y.dtype) for y in outputs[count:])]
        return [_select(active, new, old) for new, old in zip(outputs, unchanged)]

    state = _stacked(batcher, carry, batched[:count])
    rows = [along(x, 1, batcher.size) if is_batched(x) else x for x in xs]
    most = max_or_zero(steps.value, 0, keepdims=False) if is_batched(steps) else steps
    new_body = trace_scan_body(step, state, rows)
    outputs = apply(SCAN, [most, *state, *rows, *close(new_body)], op.attrs, [new_body])
    return _as_rows(outputs[:count], batched[:count]) + _as_rows(outputs[count:], batched[count:], axis=1)


def _while_loop(batcher: Batcher, op: Op, operands: list[Any]) -> list[Rows]:
    (test, body), count = op.blocks, op.attrs["num_carry"]
    carry, captured = operands[:count], operands[count:]
    batched = _batched_carry(body, carry, captured)
    if _batched_outputs(test, [False, *batched, *map(is_batched, captured)])[0]:
        return _while_any_row_goes_on(batcher, op, carry, captured)

    def run(block: Block, index: Value, state: list[Value]) -> list[Any]:
        return batcher.inline(block, [index, *_as_rows(state, batched), *captured])

    state = _stacked(batcher, carry, batched)
    new_test = trace_while_block(lambda i, c: run(test, i, c), state)
    new_body = trace_while_block(lambda i, c: _stacked(batcher, run(body, i, c), batched), state)
    return _as_rows(_apply_while_like(op, new_test, new_body, state), [*batched, False])


def _while_any_row_goes_on(batcher: Batcher, op: Op, carry: list[Rows], captured: list[Rows]) -> list[Rows]:
    """The carry gains each row's count of trips, and whether it goes on."""
    (test, body), size = op.blocks, batcher.size

    def step(index: Value, state: list[Value]) -> list[Value]:
        *values, trips, active = state
        arguments = _filled_with_active(active, [*(Batched(x, 0) for x in values), *captured])
        outputs = batcher.inline_for(active, body, [index, *arguments])
        (goes_on,) = batcher.inline_for(active, test, [index + 1, *outputs, *arguments[len(values) :]])
        values = [_select(active, along(new, 0, size), old) for new, old in zip(outputs, values)]
        return [*values, trips + as_value(active, int64), active & along(goes_on, 0, size)]

    (starts,) = batcher.inline(test, [as_value(0, int64), *carry, *captured])
    state = [*(along(x, 0, size) for x in carry), zeros((size,), int64), along(starts, 0, size)]
    new_test = trace_while_block(lambda i, c: [any_of(c[-1])], state)
    outputs = _apply_while_like(op, new_test, trace_while_block(step, state), state)
    return [Batched(y, 0) for y in outputs[: len(op.outputs)]]


def _apply_while_like(op: Op, test: Block, body: Block, carry: Sequence[Value]) -> list[Value]:
    return apply(WHILE_LOOP, [*carry, *close(test, body)], {**op.attrs, "num_carry": len(carry)}, [test, body])


def with_own_rule(batcher: Batcher, op: Op, operands: list[Any]) -> list[Rows]:
    """A user's function with a gradient rule: the function is batched, and so is the rule, which sees one row."""
    present = [i for i, x in enumerate(operands) if x is not None]
    axes = [operands[i].axis if is_batched(operands[i]) else None for i in present]
    count, size = len(operands), batcher.size

    def rows_of(values: Sequence[Value]) -> list[Rows]:
        found = {i: x if axis is None else Batched(x, axis) for i, x, axis in zip(present, values, axes)}
        return [found.get(i) for i in range(count)]

    def forward(*values: Value) -> list[Value]:
        return [along(y, 0, size) for y in batcher.through_body(op, rows_of(values))]

    def gradient(new: Any, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        wants, end = [i in present and wanted[present.index(i)] for i in range(count)], count + len(op.outputs)

        def rule(*rows: Any) -> list[Any]:
            call = Call(op.definition, list(rows[:count]), list(rows[count:end]), op.attrs, op.blocks)
            return [
                g if want else None for g, want in zip(op.definition.gradient(call, list(rows[end:]), wants), wants)
            ]

        batches = [None if y is None else Batched(y, 0) for y in [*new.outputs, *cotangents]]
        grads = batcher.map(rule, [*rows_of(new.operands), *batches])
        return [_for_operand(grads[i], axis, size) for i, axis in zip(present, axes)]

    values = [operands[i] if axis is None else operands[i].value for i, axis in zip(present, axes)]
    return [Batched(y, 0) for y in record_call(dataclasses.replace(CUSTOM_VJP, gradient=gradient), forward, values, {})]


def _for_operand(grad: Rows, axis: int | None, size: Any) -> Value | None:
    """An operand that all rows share gets the sum of their gradients."""
    if grad is None:
        return None
    return SUM(along(grad, 0, size), axis=(0,), keepdims=False) if axis is None else along(grad, axis, size)


CONTROL_RULES: dict[Any, Callable[[Batcher, Op, list[Any]], list[Rows]]] = {
    COND: _cond, SCAN: _scan, WHILE_LOOP: _while_loop,
}  # fmt: skip
