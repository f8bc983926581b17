"""Taking a tile of pixels through one layer and the batch norms on either side of it.

A batch norm sums over the whole batch, so row tiling stops at each. What lies between two such sums can still be tiled:
the rest of one norm, its activation, a product or its two gradients, and the next norm's sums. Where the product is
light, as a 1x1 or depthwise convolution is, that spares most of the layer's trips to memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from staticgraph.ir.context import entering, using
from staticgraph.ir.dtypes import float32, float64
from staticgraph.ir.extents import Extent
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.value import Spec
from staticgraph.ops.apply import apply
from staticgraph.ops.operands import as_value
from staticgraph.ops.reductions import SUM
from staticgraph.ops.registry import Kind
from staticgraph.ops.views import TRANSPOSE, slice_axis, with_shape
from staticgraph.passes.lower.step import Step
from staticgraph.passes.tiling.layer_runs import Run, is_convolution, runs_of, source, typical_bytes
from staticgraph.passes.tiling.shares import MAX_SPARES, partition
from staticgraph.passes.tiling.tiles import TILES

_TILE_BYTES = 64 << 10  # of the widest value, so that all fit a second-level cache with room to spare
_MIN_TILE_ROWS = 96
_MAX_IMBALANCE = 1.15  # of the longest share over the mean


def tile_layers(step: Step) -> None:
    block, least_bytes = step.block, step.options.tuning.min_tiled_layer_bytes
    runs = list(runs_of(list(block.ops), least_bytes))
    sizes = [_tile_size(run, step.options.threads, least_bytes) for run in runs]
    if not any(sizes):
        return
    users, results = block.users(), set(block.outputs)
    replacements: dict[Variable, Variable] = {}
    block.set_ops([])
    for run, size in zip(runs, sizes):
        if not size:
            block.set_ops(run.ops, len(block.ops))
            continue
        outputs = [op.outputs[0] for op in run.members if _is_needed(op.outputs[0], run, users, results)]
        with entering(block.program, origin=run.products[0].origin, reads_latest=False):
            for op in run.ops:
                if op in run.first_rows:
                    replacements[op.outputs[0]] = _first_row(run, op)
                elif op not in run.members and op not in run.after:
                    block.add_op(op, ())
            replacements.update(_record_tiles(block, run, outputs, size, step.options.threads))
        block.set_ops([op for op in run.ops if op in run.after], len(block.ops))
    block.replace_uses(replacements)
    block.remove_unused(block.outputs)


def _units(run: Run) -> int:
    """The most equal parts that all its values can be cut into: pixels or, around a convolution, images."""
    images = [op.operands[0].shape[0] for op in run.products if is_convolution(op)]
    return math.gcd(*images, *(x.size // x.shape[-1] for x in run.matrices()))


def _tile_size(run: Run, threads: int, least_bytes: int) -> int:
    """The units in a tile, or 0 if the run is better left whole."""
    if not run.products or not any(op.definition is SUM for op in run.members):
        return 0
    if any(isinstance(x.size, Extent) for x in run.matrices()):  # one plan for all sizes is worth more
        return 0
    widest = max((x for x in run.matrices() if x.dtype is run.products[0].outputs[0].dtype), key=typical_bytes)
    if typical_bytes(widest) < least_bytes:
        return 0
    units, rows = _units(run), widest.size // widest.shape[-1]
    wanted = max(threads, min(typical_bytes(widest) // min(_TILE_BYTES, least_bytes), rows // _MIN_TILE_ROWS))
    best = max(1, units // wanted)

    def imbalance(size: int) -> float:
        return -(-units // (size * threads)) * size * threads / units

    def cost(size: int) -> float:
        """A short last tile takes a body of its own."""
        return imbalance(size) + 0.05 * (units % size > 0) + abs(math.log(size / best)) / 20

    size = min(range(max(1, best // 2), min(2 * best, units) + 1), key=cost)
    return size if size < units and imbalance(size) <= _MAX_IMBALANCE else 0


def _is_needed(value: Variable, run: Run, users: Mapping[Variable, list[Op]], results: set[Variable]) -> bool:
    """Whether anything outside the run reads it, if only through views."""
    outside = (op for op in users.get(value, ()) if op not in run.members and op not in run.first_rows)
    return value in results or any(
        op.definition.kind is not Kind.VIEW or _is_needed(op.outputs[0], run, users, results) for op in outside
    )


def _record_part(run: Run, ops: Iterable[Op], read: Callable[[Variable, bool], Any]) -> dict[Variable, Any]:
    """The ops on a part of the rows. `read` gives that part of a value from outside the run, or all of it."""
    parts: dict[Variable, Any] = {}

    def rows_of(value: Variable, trailing: int) -> Any:
        own, shape = source(value), value.shape[-trailing:]
        part = parts[own] if own in parts else read(own, True)
        return with_shape(part, (part.size // math.prod(shape), *shape))

    for op in ops:
        (y,), attrs = op.outputs, op.attrs
        with using(origin=op.origin):
            operands = [
                read(x, False) if rows is None else rows_of(rows, rows.ndim - 1 if is_convolution(op) else 1)
                for x, rows in zip(op.operands, run.members[op])
            ]
            if op.definition.kind is Kind.POINTWISE:
                operands = [with_shape(x, x.shape[-2:]) for x in operands]
            elif op.definition is SUM:
                attrs = {"axis": (0,), "keepdims": False}
            elif y in run.sums and not is_convolution(op):
                operands[0] = TRANSPOSE(operands[0], axes=(1, 0))
            (parts[y],) = apply(op.definition, operands, attrs)
    return parts


def _first_row(run: Run, op: Op) -> Any:
    x, (y,) = op.operands[0], op.outputs
    wanted, rows = {source(x)}, x.size // y.size
    for member, operands in reversed(run.members.items()):
        wanted.update(source(own) for own in operands if own is not None and member.outputs[0] in wanted)

    def read(value: Variable, is_cut: bool) -> Any:
        return slice_axis(with_shape(value, (value.size,)), 0, 0, value.size // rows) if is_cut else value

    parts = _record_part(run, [member for member in run.members if member.outputs[0] in wanted], read)
    return with_shape(parts[source(x)], y.shape)


def _record_tiles(block: Block, run: Run, outputs: list[Variable], size: int, threads: int) -> dict[Variable, Any]:
    """The outputs, from tiles of `size` units and perhaps a shorter last one."""
    units, (count, rest) = _units(run), divmod(_units(run), size)
    pairs = [pair for op, rows in run.members.items() for pair in zip(op.operands, rows)]
    sources = (source(rows) for _, rows in pairs if rows is not None)
    cut = list(dict.fromkeys(x for x in sources if x.op not in run.members))
    whole = list(dict.fromkeys(x for x, rows in pairs if rows is None))
    ys, sums = [y for y in outputs if y not in run.sums], [y for y in outputs if y in run.sums]

    def body_for(part: int) -> Block:
        body = Block(block.program, block, is_loop=True)
        arguments = {(x, True): body.add_argument(Spec((x.size // units * part,), x.dtype)) for x in cut}
        arguments |= {(x, False): body.add_argument(x.spec) for x in whole}
        with entering(block.program, block=body, origin=run.products[0].origin, reads_latest=False):
            parts = _record_part(run, run.members, lambda *key: arguments[key])
            is_long = {y: y.op.definition is SUM and y.dtype is float32 for y in sums}
            totals = [as_value(parts[y], float64) if is_long[y] else parts[y] for y in sums]
            body.outputs = [*(with_shape(parts[y], (parts[y].size,)) for y in ys), *totals]
        return body

    bodies = [body_for(part) for part in (size, rest) if part]
    flat = [(with_shape(x, (x.size,)), x.size // units) for x in cut]
    stacked = [with_shape(slice_axis(x, 0, 0, unit * size * count), (count, unit * size)) for x, unit in flat]
    last = [slice_axis(x, 0, unit * size * count, unit * rest) for x, unit in flat if rest]
    shares = partition(count + (rest > 0), threads, MAX_SPARES)
    stacks = apply(
        TILES, [*stacked, *last, *whole], {"shares": shares, "num_xs": len(cut), "axes": (0,) * len(ys)}, bodies
    )
    results = {y: with_shape(joined, y.shape) for y, joined in zip(ys, stacks)}
    for y, stack in zip(sums, stacks[len(ys) :]):
        with using(origin=y.op.origin):
            results[y] = with_shape(as_value(SUM(stack, axis=(0,), keepdims=False), y.dtype), y.shape)
    return results
