"""Forward mode through control flow: the same branch or loop carries the derivatives along, and keeps no history."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.autodiff.calls import Call
from staticgraph.autodiff.residuals import Recompute
from staticgraph.autodiff.taylor.walk import Jet, TaylorWalk
from staticgraph.autodiff.walk import carries_gradient
from staticgraph.ir.dataflow import grown_to_fixpoint
from staticgraph.ir.graph import Block, Variable, serials
from staticgraph.ir.value import Value
from staticgraph.ops.apply import apply
from staticgraph.ops.control_ops import (
    COND,
    SCAN,
    WHILE_LOOP,
    scan_parts,
    trace_scan_body,
    trace_while_block,
)
from staticgraph.ops.creation import zeros_like
from staticgraph.ops.tracing import close, trace


def _moves(jet: Jet) -> bool:
    return any(derivative is not None for derivative in jet)


def _moving_outputs(block: Block, moving: Sequence[bool]) -> list[bool]:
    reached = {x for x, moves in zip(block.inputs, moving, strict=True) if moves and carries_gradient(x)}
    for op in block.ops:
        if op.definition.is_differentiable and not reached.isdisjoint(op.operands):
            reached.update(filter(carries_gradient, op.outputs))
    return [y in reached for y in block.outputs]


def _moving_carry(body: Block, carry: Sequence[Jet], others: Sequence[Jet]) -> list[bool]:
    """Which of a loop's carry has a derivative at any step."""
    fixed = list(map(_moves, others))
    return grown_to_fixpoint(list(map(_moves, carry)), lambda now: _moving_outputs(body, [False, *now, *fixed]))


def _flat(values: Sequence[Value], jets: Sequence[Jet], moving: Sequence[bool]) -> list[Value]:
    """Every derivative of the values that move, with zeros spelt out."""
    moved = [(x, jet) for x, jet, moves in zip(values, jets, moving, strict=True) if moves]
    return [zeros_like(x) if derivative is None else derivative for x, jet in moved for derivative in jet]


def _jets(flat: Sequence[Value], moving: Sequence[bool], order: int) -> list[Jet]:
    remaining = iter(flat)
    return [[next(remaining) if moves else None for _ in range(order)] for moves in moving]


def _through(block: Block, arguments: Sequence[Value], jets: Sequence[Jet]) -> tuple[list[Value], list[Jet]]:
    """A block's outputs and their derivatives."""
    first = next(serials)
    outputs = Recompute().inline(block, arguments)
    seeds = {x: jet for x, jet in zip(arguments, jets, strict=True) if _moves(jet)}
    return outputs, TaylorWalk(max(map(len, jets))).run(seeds, outputs, first)


def _close(*blocks: Block) -> list[Variable]:
    for block in blocks:
        block.remove_unused(block.outputs)
    return close(*blocks)


def _cond(call: Call, jets: list[Jet]) -> list[Jet]:
    (predicate, *captured), order = call.operands, len(jets[0])
    found = [_moving_outputs(block, list(map(_moves, jets[1:]))) for block in call.blocks]
    moving = [a or b for a, b in zip(*found)]
    if not any(moving):
        return _jets([], moving, order)
    blocks = [trace(lambda b=block: _flat(*_through(b, captured, jets[1:]), moving), []) for block in call.blocks]
    return _jets(apply(COND, [predicate, *_close(*blocks)], {}, blocks), moving, order)


def _scan(call: Call, jets: list[Jet]) -> list[Jet]:
    (body,), order = call.blocks, len(jets[0])
    (steps, carry, xs, captured), given = scan_parts(call.operands, call.attrs), scan_parts(jets, call.attrs)
    count, moving_xs = len(carry), list(map(_moves, given.xs))
    moving = _moving_carry(body, given.carry, [*given.xs, *given.captured])
    moving_ys = _moving_outputs(body, [False, *moving, *moving_xs, *map(_moves, given.captured)])[count:]

    def step(index: Value, state: list[Value], rows: list[Value]) -> list[Value]:
        arguments = [index, *state[:count], *rows[: len(xs)], *captured]
        seeds = [[], *_jets(state[count:], moving, order), *_jets(rows[len(xs) :], moving_xs, order), *given.captured]
        outputs, found = _through(body, arguments, seeds)
        return [*outputs[:count], *_flat(outputs, found, moving + moving_ys)]

    state, rows = carry + _flat(carry, given.carry, moving), xs + _flat(xs, given.xs, moving_xs)
    new_body = trace_scan_body(step, state, rows)
    attrs = {**call.attrs, "num_carry": len(state), "num_xs": len(rows)}
    outputs = apply(SCAN, [steps, *state, *rows, *_close(new_body)], attrs, [new_body])
    return _jets(outputs[count:], moving + moving_ys, order)


def _while_loop(call: Call, jets: list[Jet]) -> list[Jet]:
    (test, body), count, order = call.blocks, call.attrs["num_carry"], len(jets[0])
    carry, captured = list(call.operands[:count]), call.operands[count:]
    moving = _moving_carry(body, jets[:count], jets[count:])

    def step(index: Value, state: list[Value]) -> list[Value]:
        seeds = [[], *_jets(state[count:], moving, order), *jets[count:]]
        outputs, found = _through(body, [index, *state[:count], *captured], seeds)
        return [*outputs, *_flat(outputs, found, moving)]

    state = carry + _flat(carry, jets[:count], moving)
    blocks = [
        trace_while_block(lambda index, state: Recompute().inline(test, [index, *state[:count], *captured]), state),
        trace_while_block(step, state),
    ]
    outputs = apply(WHILE_LOOP, [*state, *_close(*blocks)], {**call.attrs, "num_carry": len(state)}, blocks)
    return _jets(outputs[count:], [*moving, False], order)


CONTROL_RULES: dict[Any, Callable[[Call, list[Jet]], list[Jet]]] = {COND: _cond, SCAN: _scan, WHILE_LOOP: _while_loop}
