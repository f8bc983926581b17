"""Ops with sub-blocks, and Python callbacks. Each sub-block becomes a region that is compiled by itself."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from staticgraph.executor.native.graph import layout as layouts
from staticgraph.executor.native.graph.journal import Journal, Table
from staticgraph.executor.native.graph.kernel import NativeKernel, Rule
from staticgraph.executor.native.graph.layout import layout_of
from staticgraph.executor.native.graph.nodes import Buffer, Control, Moving, Node, View
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.graph.schedule import finish
from staticgraph.executor.native.graph.translate import in_one_nest, translate
from staticgraph.ir.dataflow import use_counts
from staticgraph.ir.dtypes import bool_, int64
from staticgraph.ir.extents import chosen, typical
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.value import Spec, size_in_bytes
from staticgraph.ops.control_ops import COND, SCAN, scan_parts
from staticgraph.passes.optimize.in_place import earlier_version, first_version
from staticgraph.passes.rewriter.rules import made_by
from staticgraph.passes.tiling.shares import piece_count

_TYPICAL_TRIPS = 16


class _Builder:
    def __init__(self, region: Region, op: Op) -> None:
        self.region, self.op, self.origin = region, op, region.origin
        self.results = [Node("assemble", y.size, y.dtype, (), None, self.origin) for y in op.outputs]
        self.views = [node.whole if node.size else region.literal(0, node.dtype, 0) for node in self.results]
        for i, (y, node) in enumerate(zip(op.outputs, self.results)):
            if y in region.homes:
                node.buffer, layout = region.homes[y]
                node.size, self.views[i] = node.buffer.size // y.dtype.itemsize, View(node, layout)
        self.control = Control(op, outputs=[node.buffer for node in self.results])
        self.sources: list[Node] = []

    def argument(self, view: View | None) -> None:
        node = self.region.dense(view) if view and view.layout.size else None
        self.sources += [node] if node else []
        self.control.arguments.append(node.buffer if node else None)

    def temporary(self, size: int) -> Buffer:
        self.control.temporaries.append(Buffer(size, self.origin))
        return self.control.temporaries[-1]

    def take_over(self, output: int, operands: list[View], index: int) -> bool:
        """Let an output be an operand's own memory, if that may change.

        The op may fail halfway, so state may change only where the journal can keep up: in a branch that writes parts.
        """
        region, view = self.region, operands[index]
        is_state = region.journal is not None and view.node.buffer in region.journal.slots
        if is_state and not (self.op.definition is COND and _changes_parts(self.op, output, index)):
            return False
        if not view.is_whole or self.op.outputs[output] in region.homes:
            return False
        earlier = region.donor.donate(operands, index)
        if earlier is not None:
            self.sources += earlier
            self.results[output].buffer = self.control.outputs[output] = view.node.buffer
        return earlier is not None

    def start_carry(self, operands: list[View], first: int) -> None:
        """The carry is the operands from `first` on."""
        copied = [i for i in range(self.op.attrs["num_carry"]) if not self.take_over(i, operands, first + i)]
        self.start([operands[first + i] for i in copied], [self.control.outputs[i] for i in copied])

    def start(self, views: Sequence[View], buffers: Sequence[Buffer]) -> None:
        """Give output buffers their first contents."""
        self.sources += [self.region.write(view, buffer) for view, buffer in zip(views, buffers) if buffer.size]

    def inner(self, repeats: int, threads: int | None = None) -> Region:
        region = self.region
        self.control.regions.append(Region(region.compilation, threads or region.threads, region, repeats))
        return self.control.regions[-1]

    def rows(self, inner: Region, view: View, x: Variable) -> View:
        """The row of `x` that the current step reads."""
        if x.size == 0:
            return inner.literal(0, x.dtype, math.prod(x.shape[1:]))
        shape = (x.shape[0], x.size // x.shape[0])
        axes = layouts.split(view.layout, shape)
        if axes is None or len(axes[0]) > 1:
            return self.rows(inner, self.region.copy(view), x)
        row, stride = layout_of(axes[1], view.layout.offset), axes[0][0][1] if axes[0] else 0
        if stride == 0:
            return inner.import_view(View(view.node, row))
        self.sources.append(view.node)
        pointer = inner.pointer(view.node.buffer.size)
        self.control.moving.append(Moving(pointer, view.node.buffer, stride * x.dtype.itemsize))
        node = inner.input(pointer, x.dtype)
        return View(node, row)

    def row_of_output(self, inner: Region, y: Variable, whole: Buffer, pointers: list[Moving]) -> Buffer:
        size = size_in_bytes(y)
        pointers.append(Moving(inner.pointer(size), whole, size))
        return pointers[-1].pointer

    def run(self, inner: Region, block: Block, arguments: Sequence[View]) -> dict[Variable, View]:
        views = dict(zip(block.inputs, arguments, strict=True))
        translate(inner, block, views)
        return views

    def done(self) -> list[View]:
        region = self.region
        region.origin = self.origin
        for inner in self.control.regions:
            finish(inner)
            self.sources += [outside for outside, node in inner.imports.items() if node.readers]
        node = region.add(self.op.type if self.op.blocks else "callback", 0, bool_, attrs=self.control)
        node.sources = self.sources
        for result in self.results:
            result.sources.append(node)
            region.nodes.append(result)
        return self.views


def _carried(inner: Region, variables: Sequence[Variable], buffers: Sequence[Buffer]) -> list[View]:
    return [
        inner.input(b, v.dtype).whole if v.size else inner.literal(0, v.dtype, 0) for v, b in zip(variables, buffers)
    ]


def _changes_parts(cond: Op, output: int, operand: int) -> bool:
    return all(first_version(block.outputs[output]) is block.inputs[operand - 1] for block in cond.blocks)


def _replace_state(region: Region, journal: Journal, old: View, new: View) -> None:
    """For a branch whose result did not come about in place after all: the whole array goes into the journal."""
    (size, dtype), buffer = (old.node.size, old.node.dtype), old.node.buffer
    saved = journal.save(region, Table(journal.slots[buffer], (size,), 0, (1,)), [(old, Spec((size,), dtype))])
    result = region.copy(new)
    result.node.sources.append(saved)
    region.overwrite(result, buffer)


def _cond(region: Region, op: Op, operands: list[View]) -> list[View]:
    builder = _Builder(region, op)
    taken: dict[int, Buffer] = {}  # by operand
    for place, y in enumerate(op.outputs):
        earlier = earlier_version(y)
        index = next((i for i, x in enumerate(op.operands) if x is earlier and i not in taken), None)
        if index is not None and builder.take_over(place, operands, index):
            taken[index] = builder.control.outputs[place]
    builder.argument(operands[0])
    for block in op.blocks:
        inner = builder.inner(1)
        inner.overwritten.update(taken.values())
        journal = inner.journal = region.journal
        arguments = [
            inner.input(taken[i], view.node.dtype).whole if i in taken else inner.import_view(view)
            for i, view in enumerate(operands[1:], 1)
        ]
        olds = {taken[i]: arguments[i - 1] for i in taken}
        views = builder.run(inner, block, arguments)
        for output, buffer in zip(block.outputs, builder.control.outputs):
            view = views[output]
            if journal and buffer in journal.slots and not (view.is_whole and view.node.buffer is buffer):
                _replace_state(inner, journal, olds[buffer], view)
            else:
                (inner.overwrite if buffer in olds else inner.deliver)(view, buffer)
    return builder.done()


def _reads_only_visited_rows(op: Op, ys: Variable) -> bool:
    """Whether all that reads a counted scan's ys is scans of the same count. The other rows may then hold anything."""

    def steps_through(reader: Op) -> bool:
        if reader.definition is not SCAN:
            return False
        steps, carry, _, captured = scan_parts(reader.operands, reader.attrs)
        return steps is op.operands[0] and not any(x is ys for x in carry + captured)

    return not any(y is ys for y in op.block.outputs) and all(map(steps_through, ys.users))


def _scan(region: Region, op: Op, operands: list[View]) -> list[View]:
    builder, (block,) = _Builder(region, op), op.blocks
    builder.start_carry(operands, 1)
    steps, carry, xs, captured = scan_parts(operands, op.attrs)
    control, count = builder.control, len(carry)
    builder.argument(steps)
    for ys, buffer in zip(op.outputs[count:], control.outputs[count:]) if steps is not None else ():
        if not _reads_only_visited_rows(op, ys):
            builder.start([region.literal(0, ys.dtype, ys.size)], [buffer])
    inner, control.index = builder.inner(op.attrs["length"] if steps is None else _TYPICAL_TRIPS), builder.temporary(8)
    inner.overwritten.update(control.outputs[:count])
    arguments = [inner.input(control.index, int64).whole, *_carried(inner, op.outputs[:count], control.outputs)]
    arguments += [builder.rows(inner, view, x) for view, x in zip(xs, scan_parts(op.operands, op.attrs).xs)]
    views = builder.run(inner, block, arguments + [inner.import_view(view) for view in captured])
    for y, ys, whole in zip(block.outputs[count:], op.outputs[count:], control.outputs[count:]):
        row = builder.row_of_output(inner, y, whole, control.moving)
        if ys in region.homes:
            control.moving[-1].stride = region.homes[ys][1].modes[0][1] * y.dtype.itemsize
        inner.deliver(views[y], row)
    for output, buffer in zip(block.outputs[:count], control.outputs):
        inner.overwrite(views[output], buffer)
    return builder.done()


def _while_loop(region: Region, op: Op, operands: list[View]) -> list[View]:
    builder, count = _Builder(region, op), op.attrs["num_carry"]
    control = builder.control
    builder.start_carry(operands, 0)
    control.index, control.arguments = control.outputs[-1], [builder.temporary(1)]
    for block in op.blocks:
        inner = builder.inner(_TYPICAL_TRIPS)
        inner.overwritten.update(control.outputs[:count] if block is op.blocks[1] else ())
        arguments = [inner.input(control.index, int64).whole, *_carried(inner, op.outputs[:count], control.outputs)]
        views = builder.run(inner, block, arguments + [inner.import_view(view) for view in operands[count:]])
        if block is op.blocks[0]:
            inner.deliver(views[block.outputs[0]], control.temporaries[0])
        else:
            for output, buffer in zip(block.outputs, control.outputs):
                inner.overwrite(views[output], buffer)
    return builder.done()


def _tiles(region: Region, op: Op, operands: list[View]) -> list[View]:
    builder, shares, num_xs = _Builder(region, op), op.attrs["shares"], op.attrs["num_xs"]
    control, prologue, count = builder.control, builder.inner(1, threads=1), sum(map(sum, shares))
    num_ys, frames = len(op.attrs["axes"]), []
    totals = op.blocks[0].outputs[num_ys:]
    sums = [builder.row_of_output(prologue, y, b, control.per_piece) for y, b in zip(totals, control.outputs[num_ys:])]
    zeroed: dict[Buffer, Variable] = {}
    for is_short, block in enumerate(op.blocks):
        inner = builder.inner(count // len(shares), threads=1)
        if is_short:
            arguments = [inner.import_view(view) for view in operands[num_xs : 2 * num_xs]]
        else:
            arguments = [builder.rows(inner, view, x) for view, x in zip(operands[:num_xs], op.operands)]
        arguments += [inner.import_view(view) for view in operands[len(op.blocks) * num_xs :]]
        views = _tile_results(builder, block, arguments, count - len(op.blocks) + is_short)
        uses = use_counts(block)
        for total, buffer in zip(block.outputs[num_ys:], sums):
            terms = _terms(total, uses)
            if count == piece_count(shares) and len(terms) == 1:
                inner.deliver(views[total], buffer)
                continue
            nodes = [_accumulate(inner, term, views[term], buffer, uses) for term in terms]
            if len(nodes) == 1 and isinstance(nodes[0].attrs, NativeKernel):
                nodes[0].starts_sum = True
            else:
                zeroed[buffer] = total
        frames.append(inner.frame)
    prologue.results += [prologue.write(prologue.literal(0, y.dtype, y.size), buffer) for buffer, y in zeroed.items()]
    result, largest = builder.done(), max(frames, key=lambda frame: typical(frame.size))
    own = prologue.pointer(chosen(max, 0, *(frame.size for frame in frames)))
    for frame in frames:
        frame.parent = own
    control.per_share.append(Moving(own, builder.temporary(own.size * len(shares)), own.size))
    control.temporaries[-1].origin = largest.origin
    return result


def _tile_results(builder: _Builder, block: Block, arguments: list[View], last_index: int) -> dict[Variable, View]:
    """Translate a tile's body, so that its rows of each result land in the array that joins all the tiles'."""
    op, control, homes = builder.op, builder.control, []
    inner = control.regions[-1]
    for y, usual, joined, axis, whole in zip(
        block.outputs, op.blocks[0].outputs, op.outputs, op.attrs["axes"], control.outputs
    ):
        stride = math.prod(usual.shape[axis:]) * y.dtype.itemsize
        control.moving.append(Moving(pointer := inner.pointer(whole.size - stride * last_index), whole, stride))
        homes.append((pointer, place := layouts.region(joined.shape, (0,) * y.ndim, (1,) * y.ndim, y.shape)))
        if len(place.modes) > 1 and y.op is not None and y.op.type == "scan":
            inner.homes[y] = homes[-1]
    views = builder.run(inner, block, arguments)
    for y, (buffer, place) in zip(block.outputs, homes):
        if y in inner.homes:
            inner.results.append(views[y].node)
        elif place == layouts.identity(y.size):
            inner.deliver(views[y], buffer)
        else:
            inner.results.append(inner.write(in_one_nest(inner, [views[y]], layouts.cuts(place))[0], buffer, place))
    return views


def _terms(total: Variable, uses: Counter[Variable]) -> list[Variable]:
    """The values whose sum is `total`, so that each can be added to the running sum by itself."""
    terms, pending = [], [total]
    while pending:
        value = pending.pop()
        op = made_by(value, "add") or made_by(value, "reshape")
        if op is not None and uses[value] == 1 and all(x.size == value.size for x in op.operands):
            pending += op.operands
        else:
            terms.append(value)
    return terms


def _accumulate(inner: Region, term: Variable, view: View, buffer: Buffer, uses: Counter[Variable]) -> Node:
    """The node that adds a term to a running sum: the term's own kernel, if that can and nothing else reads it."""
    node = view.node
    can_accumulate = isinstance(node.attrs, NativeKernel) and node.attrs.can_accumulate
    if not (can_accumulate and uses[term] == 1 and made_by(term, node.op)):
        node = inner.write(view, buffer)
        # Right after what it adds, and not at the end of the tile, so that the term need not be kept.
        inner.nodes.insert(inner.nodes.index(view.node) + 1, inner.nodes.pop())
        node.origin = view.node.origin
    node.buffer, node.place, node.accumulates = buffer, layouts.identity(node.size), True
    inner.results.append(node)
    return node


def _callback(region: Region, op: Op, operands: list[View]) -> list[View]:
    builder = _Builder(region, op)
    for view in operands:
        builder.argument(view)
    return builder.done()


RULES: dict[str, Rule] = {
    "cond": Rule(_cond),
    "scan": Rule(_scan),
    "while_loop": Rule(_while_loop),
    "tiles": Rule(_tiles),
    "callback": Rule(_callback),  # for every op that runs in Python
}
