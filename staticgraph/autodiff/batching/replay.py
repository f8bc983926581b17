"""Replaying the ops of one row on a whole batch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.autodiff.batching.control import CONTROL_RULES, with_own_rule
from staticgraph.autodiff.batching.rules import on_whole_batch
from staticgraph.autodiff.batching.values import Batched, Rows, along, batched_values, is_batched
from staticgraph.autodiff.calls import has_users_rule
from staticgraph.ir.dims import Size
from staticgraph.ir.dtypes import is_differentiable
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.value import Value, size_in_bytes
from staticgraph.ops.control_ops import INDEX, apply_scan, record_cond, trace_scan_body
from staticgraph.ops.creation import IOTA
from staticgraph.ops.elementwise import STOP_GRADIENT
from staticgraph.ops.expansion import body_of
from staticgraph.ops.operands import CONSTANT, as_value
from staticgraph.ops.registry import Kind
from staticgraph.ops.tracing import Replay, close, trace


class Batcher(Replay):
    """Its values are `Rows`. An op that reads no batch is recorded as it was, once."""

    def __init__(self, size: Size, active: Sequence[Value] = ()) -> None:
        super().__init__()
        self.size = size
        self.active = active  # which rows would have entered each block around this op; the rest only stand in

    def inline(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        for old, new in zip(block.inputs, arguments, strict=True):
            self.values[old] = self.adopt(old, new, is_fresh=False)
        self.run(block.ops)
        return [self.values[output] for output in block.outputs]

    def adopt(self, old: Variable, new: Any, is_fresh: bool) -> Any:
        value = new.value if isinstance(new, Batched) else new
        if old.stop_gradient and not value.stop_gradient and is_differentiable(value.dtype):
            return Batched(STOP_GRADIENT(value), new.axis) if isinstance(new, Batched) else STOP_GRADIENT(value)
        return new

    def record(self, op: Op, operands: list[Any]) -> Sequence[Rows]:
        definition = op.definition
        if definition is CONSTANT and any(op.outputs[0] is x for x in op.outputs[0].block.shared.values()):
            return [as_value(op.attrs["value"].item(), op.outputs[0].dtype)]  # rules can see that it is a literal
        if not any(map(is_batched, operands)):
            return super().record(op, operands)
        if definition in CONTROL_RULES:
            return CONTROL_RULES[definition](self, op, operands)
        if definition.has_effect:
            self.for_each_active_row(op, operands[0])
            return operands
        outputs = on_whole_batch(op, operands, self.size)
        if outputs is not None:
            return outputs
        if definition.body is None and not definition.is_call:
            return self.row_by_row(op, operands)
        if has_users_rule(definition):
            return with_own_rule(self, op, operands)
        return self.through_body(op, operands)

    def through_body(self, op: Op, operands: Sequence[Rows]) -> list[Rows]:
        body = op.blocks[0] if op.blocks else body_of(op, origin=op.origin)
        return Batcher(self.size, self.active).inline(body, [x for x in operands if x is not None])

    def row_by_row(self, op: Op, operands: Sequence[Rows]) -> list[Batched]:
        """What is right for any op: a scan over the batch."""

        def step(index: Value, carry: list[Value], rows: list[Value]) -> Sequence[Value]:
            remaining = iter(rows)
            return Replay().record(op, [next(remaining) if is_batched(x) else x for x in operands])

        batches = [along(x, 0, self.size) for x in operands if is_batched(x)]
        outputs = apply_scan(trace_scan_body(step, [], batches), [], batches, self.size, False, None)
        return [Batched(y, 0) for y in outputs]

    def for_each_active_row(self, op: Op, x: Batched) -> None:
        def step(index: Value, carry: list[Value], rows: list[Value]) -> Sequence[Value]:
            def perform() -> list[Value]:
                op.definition(rows[0], **op.attrs)
                return [index]

            is_active = functools.reduce(operator.and_, rows[1:], as_value(True))
            return record_cond(is_active, perform, lambda: [index])

        batches = [along(x, 0, self.size), *self.active]
        apply_scan(trace_scan_body(step, [], batches), [], batches, self.size, False, None)

    def inline_for(self, active: Value, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """The outputs of a block that only some rows would enter."""
        return Batcher(self.size, [*self.active, active]).inline(block, arguments)

    def map(self, function: Callable[..., Sequence[Value | None]], arguments: Sequence[Rows]) -> list[Rows]:
        """`function` of each row. None passes through, on the way in and on the way out."""
        row = RowFunction(function, arguments)
        return row(self.size, arguments)


class RowFunction:
    """A function, recorded for one row of some batches. It is a loop's body, so its random ops differ by row."""

    def __init__(self, function: Callable[..., Sequence[Value | None]], arguments: Sequence[Rows]) -> None:
        def record(index: Value, *rows: Value) -> list[Value]:
            remaining = iter(rows)
            results = function(*(next(remaining) if is_batched(x) else x for x in arguments))
            self.is_present = [result is not None for result in results]
            return [result for result in results if result is not None]

        self.block = trace(record, [INDEX, *(x.spec for x in arguments if isinstance(x, Batched))], is_loop=True)
        self.block.remove_unused(self.block.outputs)
        self.captured = close(self.block)
        self.block.discard()

    def bytes_per_row(self) -> Size:
        """Of all that it computes for one row, which is more than is ever held at once."""
        count = len(self.block.inputs) - len(self.captured)
        batched = batched_values(self.block, [i < count for i in range(len(self.block.inputs))])
        inner = [y for block in list(self.block.walk())[1:] for op in block.ops for y in op.outputs]
        stored = [y for y in (*batched, *inner) if y.op is not None and y.op.definition.kind is not Kind.VIEW]
        return sum(map(size_in_bytes, stored))

    def __call__(self, size: Size, arguments: Sequence[Rows]) -> list[Rows]:
        batches = [Batched(IOTA(size=size), 0), *filter(is_batched, arguments)]
        outputs = iter(Batcher(size).inline(self.block, [*batches, *self.captured]))
        return [next(outputs) if is_present else None for is_present in self.is_present]
