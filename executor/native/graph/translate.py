"""From a block of primitives to nodes. Views leave no node: they become index maps on the edges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from staticgraph.executor.native.graph import layout as layouts
from staticgraph.executor.native.graph import splitting
from staticgraph.executor.native.graph.donation import Donor
from staticgraph.executor.native.graph.journal import Table
from staticgraph.executor.native.graph.kernel import NativeKernel, Rule
from staticgraph.executor.native.graph.layout import Layout, broadcasting, cuts, dense_strides, layout_of, permuting
from staticgraph.executor.native.graph.nodes import (
    GENERATED,
    GUARDS,
    REDUCTIONS,
    RUNNING,
    Gather,
    Guard,
    Node,
    Pointwise,
    Scatter,
    View,
)
from staticgraph.executor.native.graph.region import Region
from staticgraph.ir.dtypes import bool_
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.registry import Kind
from staticgraph.ops.views import inverse_permutation, replaced
from staticgraph.passes.rewriter.rules import made_by

_FEW_CHANNELS = 7
_MIN_REUSE = 8


def translate(region: Region, block: Block, views: dict[Variable, View]) -> None:
    """Add the block's nodes to the region, and its variables to `views`."""
    donor = region.donor = Donor(region, block, views)
    for donor.position, op in enumerate(block.ops):
        region.origin, first_new = op.origin, len(region.nodes)
        has_effects = bool(op.blocks) or op.definition.kind is Kind.CALLBACK
        if not has_effects and all(0 in output.shape for output in op.outputs):
            views.update((output, region.literal(0, output.dtype, 0)) for output in op.outputs)
            continue
        operands = cast("list[View]", [None if operand is None else views[operand] for operand in op.operands])
        results = _rule(region, op).translate(region, op, operands)
        views.update(zip(op.outputs, [results] if isinstance(results, View) else results, strict=True))
        for output in op.outputs:
            donor.note(output)
        for node in region.nodes[first_new:] if op.definition.may_fail else ():
            node.may_fail = isinstance(node.attrs, Guard | NativeKernel)


def _rule(region: Region, op: Op) -> Rule:
    rule = None if op.definition.kind is Kind.CALLBACK else region.rules.get(op.type)
    if rule is not None and rule.accepts is not None:
        specs = [None if operand is None else operand.spec for operand in op.operands]
        rule = rule if rule.accepts(specs, op.attrs) else None
    return rule or region.rules["callback"]


def _memory_order(views: Sequence[View], shape: Sequence[int], follows_inputs: bool = True) -> list[int] | None:
    """The axes from slowest to fastest in the memory of a full-size operand, unless that is the usual order."""
    for view in sorted(views, key=lambda view: (view.node.op == "input") != follows_inputs):
        if view.node.op == "iota" or any(stride == 0 for _, stride in view.layout.modes):
            continue
        axes = layouts.split(view.layout, shape)
        if axes is not None:
            finest = {
                axis: min(typical(abs(stride)) for _, stride in modes) for axis, modes in enumerate(axes) if modes
            }
            chosen = sorted(finest, key=finest.__getitem__, reverse=True)
            return None if chosen == sorted(chosen) else [a for a, size in enumerate(shape) if size == 1] + chosen
    return None


def _restored(node: Node, shape: Sequence[int], order: Sequence[int]) -> View:
    """A node that holds the axes of `shape` in `order`, seen in the usual order."""
    return View(node, permuting([shape[axis] for axis in order], inverse_permutation(order)))


def in_one_nest(region: Region, views: Sequence[View], all_cuts: frozenset[int] = frozenset()) -> list[View]:
    """The views, with any copied whose digits could not share a loop nest with the others'."""
    result = []
    for view in views:
        if len(view.layout.modes) > 1:
            if layouts.nest(all_cuts | cuts(view.layout)):
                all_cuts |= cuts(view.layout)
            else:
                view = region.copy(view)
        result.append(view)
    return result


def _spread(region: Region, view: View, small: tuple[int, ...], large: tuple[int, ...]) -> View:
    return view if small == large else region.look(view, broadcasting(small, large))


def _made_contiguous(region: Region, view: View) -> View:
    """A small operand that is read many times over is first put in the order in which it is read."""
    modes = view.layout.modes
    if len(modes) < 2 or modes[-1][1] in (0, 1) or view.node.op == "iota":
        return view
    once = layout_of([mode for mode in modes if mode[1]], view.layout.offset)
    if typical(once.size) * _MIN_REUSE > typical(view.layout.size):
        return view
    strides = iter(dense_strides([size for size, stride in modes if stride]))
    dense = layout_of((size, next(strides) if stride else 0) for size, stride in modes)
    return View(region.copy(View(view.node, once)).node, dense)


def pointwise_rule(cost: int) -> Rule:
    """For an op that loop kernels can emit, in about `cost` vector instructions."""

    def translate_pointwise(region: Region, op: Op, operands: list[View]) -> View:
        keywords = tuple((name, str(value) if name == "dtype" else value) for name, value in op.attrs.items())
        return _element_by_element(region, op, operands, Pointwise(keywords, cost))

    return Rule(translate_pointwise)


def _guard(region: Region, op: Op, operands: list[View]) -> View:
    return _element_by_element(region, op, operands, Guard(op))


def _element_by_element(region: Region, op: Op, operands: list[View], attrs: Pointwise | Guard) -> View:
    (output,) = op.outputs
    shape = output.shape
    views = [_spread(region, view, x.shape, shape) for view, x in zip(operands, op.operands)]
    # State is updated as it is stored, but a fed image that is added to a convolution's result takes that one's order.
    follows_inputs = len(shape) < 3 or op.origin.role == "optimize"
    is_reordered = len(shape) > 1 and any(len(view.layout.modes) > 1 for view in views)
    order = _memory_order(views, shape, follows_inputs) if is_reordered else None
    if order is not None:  # so that, say, a channels-last image stays channels-last
        views = [region.look(view, permuting(shape, order)) for view in views]
    views = [_made_contiguous(region, view) for view in views]
    node = region.add(op.type, math.prod(shape), output.dtype, in_one_nest(region, views), attrs)
    return node.whole if order is None else _restored(node, shape, order)


def _along(region: Region, op: Op, view: View, axes: Sequence[int]) -> tuple[Node, list[int]]:
    """A node that works along some axes of its operand, and the order in which it has the others."""
    shape = op.operands[0].shape
    order = _memory_order([view], shape) or range(len(shape))
    kept, inner = [a for a in order if a not in axes], math.prod(shape[a] for a in axes)
    view = region.look(view, permuting(shape, kept + [a for a in order if a in axes]))
    node = region.add(op.type, op.outputs[0].size, op.outputs[0].dtype, in_one_nest(region, [view], frozenset([inner])))
    node.inner = inner
    return node, kept


def _reduction(region: Region, op: Op, operands: list[View]) -> View:
    if op.outputs[0].size == op.operands[0].size:
        return operands[0]
    node, kept = _along(region, op, operands[0], op.attrs["axis"])
    node = splitting.in_two_steps(region, node)
    usual = sorted(kept)
    return _restored(node, [op.operands[0].shape[axis] for axis in usual], [usual.index(axis) for axis in kept])


def _running(region: Region, op: Op, operands: list[View]) -> View:
    axis = op.attrs["axis"]
    if op.operands[0].shape[axis] == 1:
        return operands[0]
    node, kept = _along(region, op, operands[0], [axis])
    return _restored(node, op.outputs[0].shape, [*kept, axis])


def _windows(region: Region, op: Op, operands: list[View]) -> View:
    attrs, strides = op.attrs, dense_strides(op.operands[0].shape)
    steps = dict(zip(attrs["axes"], attrs["strides"]))
    outer = [stride * steps.get(axis, 1) for axis, stride in enumerate(strides)]
    inner = [strides[axis] * dilation for axis, dilation in zip(attrs["axes"], attrs["dilations"])]
    (image,), channels = operands, op.operands[0].shape[-1]
    # A few channels that lie apart would cut a convolution's sum into runs of that length.
    overlaps = typical(op.outputs[0].size) > typical(image.layout.size) > 1
    if overlaps and typical(channels) <= _FEW_CHANNELS and image.layout.modes[-1][1] != 1:
        image = region.copy(image)
    return region.look(image, layout_of(zip(op.outputs[0].shape, outer + inner)))


def _assembled(region: Region, output: Variable, pieces: Sequence[tuple[View, Layout]], overlap: bool = False) -> View:
    """An array that is written piece by piece; with `overlap`, each after the one before."""
    whole = Node("assemble", output.size, output.dtype, (), None, region.origin)
    for view, place in pieces:
        (view,) = in_one_nest(region, [view], cuts(place))
        piece = region.write(view, whole.buffer, place)
        piece.sources += whole.sources if overlap else ()
        whole.sources.append(piece)
    region.nodes.append(whole)
    return whole.whole


def _concat(region: Region, op: Op, operands: list[View]) -> View:
    (output,), axis, start = op.outputs, op.attrs["axis"], 0
    pieces, moved = [], []
    for view, part in zip(operands, op.operands):
        if part.size:
            starts = replaced((0,) * part.ndim, axis, start)
            place = layouts.region(output.shape, starts, (1,) * part.ndim, part.shape)
            inner = made_by(part, "concat")
            is_nested = inner is not None and inner.attrs["axis"] != axis and region.donor.uses[part] == 1
            if is_nested and _move_pieces(view.node, place):
                moved += view.node.sources
            else:
                pieces.append((view, place))
        start += part.shape[axis]
    pieces.sort(key=lambda piece: -typical(piece[1].size))  # a value is fused with the first piece that reads it
    whole = _assembled(region, output, pieces)
    for piece in moved:
        piece.buffer = whole.node.buffer
    whole.node.sources += moved
    return whole


def _move_pieces(whole: Node, place: Layout) -> bool:
    """Aim the pieces of an array at its place in a larger one, if they can all be."""
    places = [layouts.compose(place, cast(Layout, piece.place)) for piece in whole.sources]
    for piece, new in zip(whole.sources, places):
        if new is None or not layouts.nest(cuts(new) | cuts(piece.inputs[0].layout)):
            return False
    for piece, new in zip(whole.sources, places):
        piece.place = new
    return True


def _unslice(region: Region, op: Op, operands: list[View]) -> View:
    (output,), (x,), starts, steps = op.outputs, op.operands, op.attrs["starts"], op.attrs["steps"]
    if x.size == 0:
        return region.literal(0, x.dtype, output.size)
    inside = (operands[0], layouts.region(output.shape, starts, steps, x.shape))
    size = typical(output.size)
    if set(steps) != {1} or 2 * typical(x.size) < size or size < region.tuning.min_bordered_size:
        zeros = (region.literal(0, x.dtype, output.size), layouts.identity(output.size))
        return _assembled(region, output, [zeros, inside], overlap=True)
    borders = []
    for axis, (start, part, length) in enumerate(zip(starts, x.shape, output.shape)):
        for first, count in ((0, start), (start + part, length - start - part)):
            if count:
                corner = (*starts[:axis], first, *[0] * (x.ndim - axis - 1))
                place = layouts.region(output.shape, corner, steps, (*x.shape[:axis], count, *output.shape[axis + 1 :]))
                borders.append((region.literal(0, x.dtype, place.size), place))
    return _assembled(region, output, [*borders, inside])


def _indices(
    region: Region, views: Sequence[View], indices: Sequence[Variable], shape: tuple[int, ...], rest: int
) -> list[View]:
    return [_spread(region, view, index.shape + (1,) * rest, shape) for view, index in zip(views, indices)]


def _within_rows(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Layout:
    """For each element of `shape`, its place within the row that the indices choose; `strides` are the row's."""
    return layout_of(zip(shape, [0] * (len(shape) - len(strides)) + list(strides)), offset)


def _gathered(region: Region, table: Node, attrs: Gather, indices: Sequence[View], value: Variable) -> View:
    node = region.add("gather", value.size, value.dtype, in_one_nest(region, indices, cuts(attrs.within)), attrs)
    node.sources.append(table)
    return node.whole


def _gather(region: Region, op: Op, operands: list[View]) -> View:
    (output,), (x, *indices), table = op.outputs, op.operands, operands[0]
    strides = layouts.strides_along(table.layout, x.shape) if x.size else (0,) * x.ndim
    if strides is None:
        table, strides = region.copy(table), tuple(dense_strides(x.shape))
    count = len(indices)
    attrs = Gather(_within_rows(output.shape, strides[count:], table.layout.offset), strides[:count])
    views = _indices(region, operands[1:], indices, output.shape, x.ndim - count)
    return _gathered(region, table.node, attrs, views, output)


def _is_read(value: Variable) -> bool:
    """Whether any op looks at its elements."""
    return any(op.definition.kind is not Kind.VIEW or _is_read(op.outputs[0]) for op in value.users)


def _scatter(region: Region, op: Op, operands: list[View]) -> View:
    """The result lies in memory as the table does, and if it can, where the table does."""
    (x, value, *indices), table = op.operands, operands[0]
    if value.size == 0:
        return table
    if op.attrs["accumulate"] and x.dtype != bool_ and (total := _scatter_privately(region, op, operands)) is not None:
        return total
    strides = layouts.strides_along(table.layout, x.shape)
    keeps_order = table.node.op not in GENERATED and layouts.covers_once(table.layout, table.node.size)
    whole = Node("assemble", x.size, x.dtype, (), None, region.origin)
    slot = region.journal.slots.get(table.node.buffer) if region.journal else None
    # New state that nothing reads is written last of all, and so needs no journal.
    can_wait = slot is not None and region.parent is None and table.node.op == "input" and not _is_read(op.outputs[0])
    earlier = None if strides is None or can_wait else region.donor.donate(operands, 0)
    if earlier is not None:
        whole.buffer = table.node.buffer
    elif strides is not None and keeps_order:
        earlier, slot = [region.write(table.node.whole, whole.buffer)], None
    else:
        earlier, slot, strides = [region.write(table, whole.buffer)], None, tuple(dense_strides(x.shape))
        table = whole.whole
    assert strides is not None
    count, offset = len(indices), table.layout.offset
    within = _within_rows(value.shape, strides[count:], offset)
    places = _indices(region, operands[2:], indices, value.shape, x.ndim - count)
    if slot is not None and region.journal is not None:
        old = _gathered(region, table.node, Gather(within, strides[:count]), places, value)
        saved = [(old, value.spec), *zip(operands[2:], (index.spec for index in indices))]
        earlier.append(region.journal.save(region, Table(slot, x.shape, offset, strides), saved))
    views = in_one_nest(region, [operands[1], *places], cuts(within))
    views, within = splitting.by_columns(region, views, within, math.prod(x.shape[count:]))
    node = region.add("scatter", value.size, x.dtype, views, Scatter(strides[:count]))
    node.buffer, node.place, node.accumulates = whole.buffer, within, op.attrs["accumulate"]
    node.sources, whole.sources = earlier, [node]
    region.nodes.append(whole)
    return View(whole, table.layout)


def _scatter_privately(region: Region, op: Op, operands: list[View]) -> View | None:
    """Many additions to a small table: each thread makes its own, in a table of zeros."""
    x, value, *indices = op.operands
    width, strides = math.prod(x.shape[len(indices) :]), tuple(dense_strides(x.shape))[: len(indices)]
    count = splitting.private_tables(region, x.size, value.size, width, x.dtype.itemsize)
    if count == 1:
        return None
    places = _indices(region, operands[2:], indices, value.shape, x.ndim - len(indices))
    groups = splitting.in_parts([operands[1], *places], width, count)
    if groups is None:
        return None
    tables = Node("assemble", count * x.size, x.dtype, (), None, region.origin)
    tables.sources = [region.write(region.literal(0, x.dtype, tables.size), tables.buffer)]
    for views, parts in zip(groups, (count, 1)):  # the rows that are left over go to the first table
        size = views[0].layout.size
        place = layout_of([(parts, x.size), (size // parts // width, 0), (width, 1)])
        node = region.add("scatter", size, x.dtype, in_one_nest(region, views, cuts(place)), Scatter(strides))
        node.buffer, node.place, node.accumulates = tables.buffer, place, True
        node.sources, tables.sources = tables.sources, [node]
    region.nodes.append(tables)
    total = splitting.added_up(region, "sum", tables, x.size)
    return splitting.combined(region, "sum", region.dense(operands[0]), total).whole


def _transpose(region: Region, op: Op, operands: list[View]) -> View:
    return region.look(operands[0], permuting(op.operands[0].shape, op.attrs["axes"]))


def _broadcast_to(region: Region, op: Op, operands: list[View]) -> View:
    return _spread(region, operands[0], op.operands[0].shape, op.attrs["shape"])


def _slice(region: Region, op: Op, operands: list[View]) -> View:
    return region.look(operands[0], layouts.region(op.operands[0].shape, **op.attrs))


def _dim_value(region: Region, op: Op, operands: list[View]) -> View:
    """An open size, as that element of a count from 0, which is never stored and so has no end."""
    return region.copy(View(region.add("iota", 2, op.outputs[0].dtype), Layout((), op.attrs["dim"])))


# The ops that become index maps, or nodes that loop kernels compute.
RULES: dict[str, Rule] = {
    "constant": Rule(lambda region, op, operands: region.constant(op.attrs["value"], op.outputs[0].dtype)),
    "iota": Rule(lambda region, op, operands: region.add("iota", op.attrs["size"], op.outputs[0].dtype).whole),
    "dim_value": Rule(_dim_value),
    "reshape": Rule(lambda region, op, operands: operands[0]),
    "barrier": Rule(lambda region, op, operands: operands[0]),
    "transpose": Rule(_transpose),
    "broadcast_to": Rule(_broadcast_to),
    "slice": Rule(_slice),
    "windows": Rule(_windows),
    "concat": Rule(_concat),
    "unslice": Rule(_unslice),
    "gather": Rule(_gather),
    "scatter": Rule(_scatter),
    **dict.fromkeys(GUARDS, Rule(_guard)),
    **dict.fromkeys(REDUCTIONS, Rule(_reduction)),
    **dict.fromkeys(RUNNING, Rule(_running)),
}
