"""Keeping a float32 total in float64 while a long loop or a large scatter adds to it, as a long `sum` is kept."""

from __future__ import annotations

from typing import Any

from staticgraph.ir.dataflow import use_counts
from staticgraph.ir.dtypes import float32, float64
from staticgraph.ir.extents import generous
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.control_ops import SCAN, apply_scan, scan_parts, trace_scan_body
from staticgraph.ops.elementwise import ADD
from staticgraph.ops.gathering import SCATTER, adds_many_terms
from staticgraph.ops.operands import as_value
from staticgraph.ops.tracing import Replay
from staticgraph.passes.optimize.loops import added_to_carry
from staticgraph.passes.rewriter.in_place import rewrite_in_place

_MAX_FLOAT32_STEPS = 256


def _is_long_scatter(op: Op) -> bool:
    return op.definition is SCATTER and op.attrs["accumulate"] and adds_many_terms(*op.operands[:2])


def widen_long_sums(block: Block) -> None:
    if any(op.blocks or _is_long_scatter(op) for op in block.ops):
        rewrite_in_place(block, _widened)
        for inner in [inner for op in block.ops for inner in op.blocks]:
            widen_long_sums(inner)


def _widened(op: Op, inputs: list[Variable]) -> list[Any] | None:
    if _is_long_scatter(op):
        wide = [as_value(operand, float64) for operand in inputs[:2]]
        return [as_value(SCATTER(*wide, *inputs[2:], **op.attrs), float32)]
    if op.definition is not SCAN or (inputs[0] is None and generous(op.attrs["length"]) <= _MAX_FLOAT32_STEPS):
        return None
    (old,), (steps, carry, xs, captured) = op.blocks, scan_parts(inputs, op.attrs)
    uses = use_counts(old)
    found = {i: added_to_carry(op, i, uses) for i, start in enumerate(carry) if start.dtype is float32}
    terms = {i: term for i, term in found.items() if term is not None}
    if not terms:
        return None

    def step(index: Any, state: list[Any], rows: list[Any]) -> list[Any]:
        replay, narrow = Replay(), [as_value(value, start.dtype) for value, start in zip(state, carry)]
        results = replay.inline(old, [index, *narrow, *rows, *captured])
        for i, term in terms.items():
            results[i] = ADD(state[i], as_value(replay.values[term], float64))
        return results

    wide = [as_value(start, float64) if i in terms else start for i, start in enumerate(carry)]
    body = trace_scan_body(step, wide, xs)
    body.remove_unused(body.outputs)
    outputs = apply_scan(body, wide, xs, op.attrs["length"], op.attrs["reverse"], steps)
    return [as_value(new, output.dtype) for new, output in zip(outputs, op.outputs)]
