"""Taking a tile of rows through a whole run of ops, on one thread and with no barrier.

Most of a training step treats the rows of a batch independently, and only sums over them into the weights'
gradients. Such a run becomes one `tiles` op, whose body is the same ops on a few rows: its temporaries stay in
cache, and each thread keeps its own running sums.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from staticgraph.ir.context import entering, using
from staticgraph.ir.dtypes import float32, float64
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.value import Spec
from staticgraph.ops.apply import apply
from staticgraph.ops.axes import SUMMED, splits
from staticgraph.ops.control_ops import SCAN
from staticgraph.ops.operands import as_value
from staticgraph.ops.reductions import SUM
from staticgraph.ops.registry import Kind
from staticgraph.ops.views import TRANSPOSE, replaced, slice_axis, with_shape
from staticgraph.passes.lower.step import Options, Step
from staticgraph.passes.tiling.grouping import Graph, RowGroup, is_widening_view, viewed
from staticgraph.passes.tiling.sizing import Cut, Tiling, best_cut, tiling
from staticgraph.passes.tiling.tiles import TILES

_MAX_FLOAT32_TILES = 64  # in one running sum
_SEARCH_BUDGET = 20  # visits per op, which keeps the pass linear

_Attempt = tuple[Op, tuple[int, ...], int]  # a seed, the axes of its outputs, and the fewest units allowed


def tile_rows(step: Step) -> None:
    block, options = step.block, step.options
    seeds = [op for op in block.ops if op.definition.kind is Kind.PRODUCT or op.definition is SCAN]
    graph = Graph(block, set(), _SEARCH_BUDGET * len(block.ops))
    tried: set[_Attempt] = set()
    frozen = set(step.slots).difference(step.written)
    for seed in seeds:
        if seed.type == "matmul" and seed.outputs[0].shape[:-1] == (1,) and viewed(seed.operands[1]) in frozen:
            continue  # one row could only be cut along the weight, which is read faster whole and packed
        if graph.budget > 0 and seed in graph.position and (best := _best_group(graph, seed, options, tried)):
            _replace(block, *best, seed, options)
            graph = Graph(block, graph.taken, graph.budget - len(graph.ops))


def _best_group(graph: Graph, seed: Op, options: Options, tried: set[_Attempt]) -> tuple[RowGroup, Cut] | None:
    """Along the seed's first axis, or along a later one if that leaves threads idle.

    A group may stop at ops with fewer units than there are threads, such as attention over a few sequences, or take
    them in and use fewer threads.
    """
    choices = []
    for rank, split in enumerate(splits(seed)):
        if split.outputs == (SUMMED,) or (rank > 0 and split.operands[0] is None):
            break
        for least in dict.fromkeys([max(options.threads, 2), 2]):
            if (seed, split.outputs, least) in tried:
                continue
            group = RowGroup(graph, seed, split, least)
            alike = [op for op in group.splits if op.definition is seed.definition]
            covered = [least] if group.lacked_units else [least, 2]
            tried.update((op, group.splits[op].outputs, n) for op in alike for n in covered)
            if group.splits and (cut := best_cut(group, options)):
                choices.append((group, cut))
        if options.threads <= 2 or any(2 * cut.threads > options.threads for _, cut in choices):
            break
    return min(choices, key=lambda choice: choice[1].relative_time, default=None)


def _replace(block: Block, group: RowGroup, cut: Cut, seed: Op, options: Options) -> None:
    graph = group.graph
    ops = [op for op in graph.ops if op in group.splits]
    # A view is taken again outside: a convolution's windows, for one, are many times the size of their image.
    needed = {y for op in ops for y in op.outputs if group.is_output(y)}
    views = set()
    for op in reversed(ops):
        if is_widening_view(op) and op.outputs[0] in needed and group.axes[op.outputs[0]] != SUMMED:
            views.add(op)
            needed.add(op.operands[0])
    outputs = [y for op in ops if op not in views for y in op.outputs if y in needed]
    outputs.sort(key=lambda value: group.axes[value] == SUMMED)
    after = group.later.union(views, graph.ops[graph.position[ops[-1]] + 1 :])  # or its values would wait in memory
    block.set_ops([op for op in graph.ops if op not in group.splits and op not in after])
    start = len(block.ops)
    with entering(block.program, origin=seed.origin, reads_latest=False):
        results = _record_tiles(block, group, ops, outputs, tiling(group, cut, options))
    graph.taken.update(block.ops[start:])
    end = len(block.ops)
    block.set_ops([op for op in graph.ops if op in after], end)
    block.replace_uses(dict(zip(outputs, results)), end)


def _to_front(rank: int, axis: int) -> tuple[int, ...]:
    return (axis, *range(axis), *range(axis + 1, rank))


def _record_tiles(block: Block, group: RowGroup, ops: list[Op], outputs: list[Variable], plan: Tiling) -> list[Any]:
    """The outputs, from whole tiles and perhaps a shorter last one."""
    units, (size, count, rest, shares) = group.units, plan
    pairs = (pair for op in ops for pair in zip(op.operands, group.splits[op].operands))
    reads = dict.fromkeys((x, axis) for x, axis in pairs if x is not None and x not in group.axes)
    cut, whole = [(x, a) for x, a in reads if a is not None], [(x, a) for x, a in reads if a is None]
    num_ys = sum(group.axes[y] != SUMMED for y in outputs)
    bodies = [_body(block, group, ops, [*cut, *whole], outputs, part) for part in (size, rest) if part]
    for body in bodies if typical(count) > _MAX_FLOAT32_TILES * len(shares) else ():
        with entering(block.program, block=body, origin=ops[0].origin):
            body.outputs[num_ys:] = [_widened(total) for total in body.outputs[num_ys:]]
    stacked, last = [], []
    for x, axis in cut:
        shape = _shape_of_part(x.shape, axis, units, size)
        tiles = with_shape(slice_axis(x, axis, 0, shape[axis] * count), (*shape[:axis], count, *shape[axis:]))
        stacked.append(TRANSPOSE(tiles, axes=_to_front(len(shape) + 1, axis)))
        last += [slice_axis(x, axis, shape[axis] * count, x.shape[axis] // units * rest)] if rest else []
    attrs = {"shares": shares, "num_xs": len(cut), "axes": tuple(group.axes[y] for y in outputs[:num_ys])}
    with using(origin=ops[0].origin):
        stacks = apply(TILES, [*stacked, *last, *(x for x, _ in whole)], attrs, bodies)
    results = stacks[:num_ys]
    for y, stack in zip(outputs[num_ys:], stacks[num_ys:]):
        with entering(block.program, origin=y.op.origin):
            results.append(as_value(SUM(stack, axis=(0,), keepdims=False), y.dtype))
    return results


def _body(parent: Block, group: RowGroup, ops: list[Op], reads: list[Any], outputs: list[Variable], size: int) -> Block:
    body = Block(parent.program, parent, is_loop=True)
    parts = {(x, a): body.add_argument(Spec(_shape_of_part(x.shape, a, group.units, size), x.dtype)) for x, a in reads}
    for op in ops:
        split = group.splits[op]
        inputs = [None if x is None else parts[x, axis] for x, axis in zip(op.operands, split.operands)]
        results = _copy_op(op, inputs, split.outputs, split.body, body, group.units, size)
        parts.update(zip(zip(op.outputs, split.outputs), results))
    body.outputs = [parts[y, group.axes[y]] for y in outputs]
    return body


def _widened(total: Variable) -> Variable:
    op = viewed(total).op
    return as_value(total, float64) if total.dtype is float32 and op is not None and op.definition is SUM else total


def _copy_op(
    op: Op, operands: list[Any], axes: Iterable[int | None], inner_axes: Any, block: Block, units: int, size: int
) -> list[Variable]:
    specs = [Spec(_shape_of_part(y.shape, axis, units, size), y.dtype) for y, axis in zip(op.outputs, axes)]
    blocks = [_copy_body(body, inner_axes, block, units, size) for body in op.blocks]
    return block.add_op(Op(op.definition, operands, _attrs_of_part(op, specs[0].shape), blocks, op.origin), specs)


def _copy_body(old: Block, axes: Mapping[Variable, int | None], parent: Block, units: int, size: int) -> Block:
    new = Block(parent.program, parent, is_loop=True)
    parts = {x: new.add_argument(Spec(_shape_of_part(x.shape, axes.get(x), units, size), x.dtype)) for x in old.inputs}
    for op in old.ops:
        results = _copy_op(op, [parts[x] for x in op.operands], map(axes.get, op.outputs), None, new, units, size)
        parts.update(zip(op.outputs, results))
    new.outputs = [parts[y] for y in old.outputs]
    return new


def _shape_of_part(shape: tuple[int, ...], axis: int | None, units: int, part: int) -> tuple[int, ...]:
    return shape if axis is None or axis == SUMMED else replaced(shape, axis, shape[axis] // units * part)


def _attrs_of_part(op: Op, shape: tuple[int, ...]) -> Mapping[str, Any]:
    rank = max(value.ndim for value in [*op.inputs, *op.outputs])
    return op.definition.axes.restate(op.attrs, tuple(range(rank)), shape) if op.definition.axes else op.attrs
