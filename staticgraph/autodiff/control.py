"""The gradient of a cond is a cond, and the gradient of a loop is a scan in the other direction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staticgraph.autodiff.residuals import Recompute, Residuals, export
from staticgraph.autodiff.walk import carries_gradient, pull_back
from staticgraph.ir import dims
from staticgraph.ir.context import context
from staticgraph.ir.dataflow import dependents
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.apply import localize
from staticgraph.ops.checkpointing import count_in_segments
from staticgraph.ops.control_ops import (
    COND,
    SCAN,
    WHILE_LOOP,
    apply_scan,
    record_cond,
    scan_parts,
    trace_scan_body,
)
from staticgraph.ops.creation import or_zeros, zeros_like
from staticgraph.ops.expansion import is_costly
from staticgraph.ops.tracing import Replay


def _flows(block: Block) -> list[set[int]]:
    """For each output, the positions of the arguments that its gradient can reach."""
    reach = {x: 1 << i for i, x in enumerate(block.inputs) if carries_gradient(x)}
    for op in block.ops:
        if op.definition.is_differentiable:
            mask = 0
            for operand in op.operands:
                mask |= reach.get(operand, 0)
            reach.update((y, mask) for y in op.outputs if carries_gradient(y))
    return [{i for i in range(len(block.inputs)) if reach.get(y, 0) >> i & 1} for y in block.outputs]


def _pull_back_block(
    block: Block, arguments: Sequence[Any], cotangents: Sequence[Any], places: Sequence[int], replay: Replay
) -> list[Any]:
    """The gradients of the arguments at `places`, None where the block gives none."""
    wanted = [i in places for i in range(len(arguments))]
    grads = pull_back(lambda *values: replay.inline(block, values), arguments, cotangents, wanted)
    return [grads[i] for i in places]


def _is_in_loop(block: Block) -> bool:
    return block.is_loop or (block.parent is not None and _is_in_loop(block.parent))


def _read_saved_parts(op: Op, forward: Block, replay: Recompute, grads: list[Any]) -> list[Any]:
    """Let a backward branch do without the large arrays that it captures, so that the loop need not save them."""
    body = context.block
    assert body is not None
    grads = [localize(grad, body) for grad in grads]
    residuals = Residuals(replay, forward, body, grads)
    parts: list[Variable] = []
    for array in list(body.captures.values()):
        parts += residuals.instead_of(array, parts)
    saved = {copy: localize(export(op, residuals.original(copy)), body) for copy in dict.fromkeys(parts)}
    body.replace_uses(saved)
    grads = [saved.get(grad, grad) for grad in grads]
    body.remove_unused(grads)
    return grads


def _cond_gradient(op: Op, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    predicate, *captured = op.operands
    reached = {i for block in op.blocks for flow, g in zip(_flows(block), cotangents) if g is not None for i in flow}
    places = [i for i in sorted(reached) if wanted[i + 1]]

    def branch(block: Block) -> list[Any]:
        replay, seeds = Recompute(), [*cotangents, *[None] * (len(op.outputs) - len(cotangents))]
        grads = or_zeros(_pull_back_block(block, captured, seeds, places, replay), [captured[i] for i in places])
        return _read_saved_parts(op, block, replay, grads) if _is_in_loop(op.block) else grads

    grads = record_cond(predicate, lambda: branch(op.blocks[0]), lambda: branch(op.blocks[1])) if places else []
    found = dict(zip(places, grads))
    return [found.get(i - 1) for i in range(len(wanted))]


def _carrying_places(op: Op, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[int]:
    """The body's arguments that lie on a path from a wanted operand to a cotangent, over any number of steps."""
    flows, count = _flows(op.blocks[0]), op.attrs["num_carry"]
    active = {i for i, want in enumerate(wanted) if want}
    while grown := {1 + i for i in range(count) if flows[i] & active} - active:
        active |= grown
    reached = {1 + i for i in range(count) if cotangents[i] is not None}
    reached.update(i for flow, g in zip(flows, cotangents) if g is not None for i in flow)
    while grown := {j for i in range(count) if 1 + i in reached for j in flows[i]} - reached:
        reached |= grown
    return sorted(active & reached)


def _read_saved_values(op: Op, body: Block, replay: Recompute, position: int) -> list[Variable]:
    """Turn the saved values that the backward body uses into xs, and return what to pass for them.

    Those are the costly values and the carry or, of a large carry, only what each step reads from it.
    """
    forward = op.blocks[0]
    carry = [replay.values[old] for old in scan_parts(forward.inputs, op.attrs).carry]
    varying = dependents(forward.ops, forward.inputs[: 1 + len(carry) + op.attrs["num_xs"]])
    costly = [y for inner in forward.ops if inner.outputs[0] in varying and is_costly(inner) for y in inner.outputs]
    candidates = carry + [replay.values[old] for old in costly if not old.stop_gradient]
    residuals = Residuals(replay, forward, body, body.outputs)
    for array in carry:
        candidates += residuals.instead_of(array, candidates)
    needed, arguments = residuals.needed(candidates), list(body.inputs)
    saved = {copy: body.add_argument(copy.spec) for copy in dict.fromkeys(candidates) if copy in needed}
    body.inputs = [*arguments[:position], *saved.values(), *arguments[position:]]
    stacks = [export(op, residuals.original(copy)) for copy in saved]
    body.replace_uses(saved)
    body.remove_unused(body.outputs)
    return stacks


def _scan_gradient(op: Op, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    (forward,), count = op.blocks, op.attrs["num_carry"]
    cotangents = [*cotangents, *[None] * (len(op.outputs) - len(cotangents))]
    steps, carry, xs, captured = scan_parts(op.operands, op.attrs)
    places = _carrying_places(op, cotangents, wanted)
    if not any(wanted[i] for i in places):
        return [None] * len(wanted)
    carried = [i for i in places if i <= count]
    stacked = [i for i in places if count < i <= count + len(xs)]
    summed = [i for i in places if i > count + len(xs)]
    seeded = [j for j in range(count, len(cotangents)) if cotangents[j] is not None]
    replay = Recompute()

    def step(index: Any, state: list[Any], rows: list[Any]) -> list[Any]:
        body = context.block
        assert body is not None
        seeds = dict(zip([i - 1 for i in carried], state)) | dict(zip(seeded, rows[len(xs) :]))
        # Stand-ins for the forward carry, until it is known which of it has to be saved.
        stand_ins = [Variable(body, body.program.fresh_name("arg"), c.spec, "argument") for c in carry]
        arguments = [index, *stand_ins, *rows[: len(xs)], *captured]
        outputs = [seeds.get(j) for j in range(len(forward.outputs))]
        grads = dict(zip(places, _pull_back_block(forward, arguments, outputs, places, replay)))
        totals = [total if grads[i] is None else total + grads[i] for i, total in zip(summed, state[len(carried) :])]
        passed = or_zeros([grads[i] for i in carried + stacked], [arguments[i] for i in carried + stacked])
        results = [localize(v, body) for v in (*passed[: len(carried)], *totals, *passed[len(carried) :])]
        replay.values.update(zip(scan_parts(forward.inputs, op.attrs).carry, stand_ins))
        body.forget(stand_ins)
        return results

    state = or_zeros([cotangents[i - 1] for i in carried], [op.operands[i] for i in carried])
    state += [zeros_like(op.operands[i]) for i in summed]
    rows = xs + [cotangents[j] for j in seeded]
    body = trace_scan_body(step, state, rows)
    rows += _read_saved_values(op, body, replay, 1 + len(state) + len(rows))
    grads = apply_scan(body, state, rows, op.attrs["length"], not op.attrs["reverse"], steps)
    found = dict(zip(carried + summed + stacked, grads))
    return [found.get(i) if want else None for i, want in enumerate(wanted)]


def _while_gradient(op: Op, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """The forward loop has counted its trips, so it can be differentiated as a scan of that many steps."""
    count, trips = op.attrs["num_carry"], op.outputs[-1]
    capacity = dims.symbol(trips.block.program.fresh_name("trips"), "capacity")

    def as_scan(*operands: Any) -> list[Any]:
        carry, captured = operands[:count], operands[count:]

        def step(index: Any, state: list[Any], rows: list[Any]) -> list[Any]:
            return Recompute().inline(op.blocks[1], [index, *state, *captured])

        if "checkpoint" in op.attrs:
            return count_in_segments(step, list(carry), capacity, trips, op.attrs["checkpoint"])
        return apply_scan(trace_scan_body(step, carry, []), carry, [], capacity, False, trips)

    return pull_back(as_scan, op.operands, cotangents[:count], wanted)


CONTROL_GRADIENTS = {COND: _cond_gradient, SCAN: _scan_gradient, WHILE_LOOP: _while_gradient}
