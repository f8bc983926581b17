"""Giving threads independent parts of what is in itself one sequence: a long reduction, or a scatter."""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph.executor.native.graph import layout as layouts
from staticgraph.executor.native.graph.layout import Layout, compose, cuts, layout_of, permuting
from staticgraph.executor.native.graph.nodes import Node, Pointwise, View
from staticgraph.executor.native.graph.region import Region
from staticgraph.ir.extents import divides, typical
from staticgraph.passes.tiling.shares import divided, part_count

_COMBINING = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_LINE_BYTES = 64  # threads that wrote to one cache line would take it from each other
_STRIP_COLUMNS, _CACHED_ROWS = 32, 128
_WRITES_PER_COPIED_ELEMENT = 4  # that repay zeroing a thread's own table and adding it in


def _parts(view: View, rows: int, length: int, width: int, count: int) -> View | None:
    """Of a view of (rows, length, width), as many whole parts of the length as it has, with the parts outermost."""
    each, _ = divided(length, count)
    return _through(view, layout_of([(count, each * width), (rows, length * width), (each * width, 1)]), each * width)


def _rest(view: View, rows: int, length: int, width: int, count: int) -> View | None:
    """What `_parts` leaves over."""
    rest = divided(length, count)[1] * width
    return _through(view, layout_of([(rows, length * width), (rest, 1)], length * width - rest), rest)


def _through(view: View, layout: Layout, cut: int) -> View | None:
    composed = compose(view.layout, layout)
    return View(view.node, composed) if composed and layouts.nest(cuts(composed) | {cut}) else None


def reduced(region: Region, op: str, view: View, size: int) -> Node:
    """The reduction of each of the view's `size` rows."""
    if view.layout.size == size:
        return region.dense(view)
    node = region.add(op, size, view.node.dtype, [view])
    node.inner = view.layout.size // size
    return node


def added_up(region: Region, op: str, copies: Node, size: int) -> Node:
    """The reduction over a node's consecutive copies of a result."""
    return reduced(region, op, View(copies, permuting((copies.size // size, size), (1, 0))), size)


def combined(region: Region, op: str, a: Node, b: Node) -> Node:
    return region.add(_COMBINING[op], a.size, a.dtype, [a.whole, b.whole], Pointwise((), 1))


def in_two_steps(region: Region, node: Node) -> Node:
    """A long reduction to a few results is first made over chunks of rows, which threads can share."""
    (view,), size, length, tuning = node.inputs, node.size, node.inner, region.tuning
    runs_down_columns = abs(view.layout.modes[-1][1]) != 1
    is_long = typical(view.layout.size) >= tuning.min_chunked_size and typical(length) >= tuning.max_chunks**2
    if not is_long or not (runs_down_columns or size == 1 or typical(size) < region.threads):
        return node
    # A chunk is read one strip of columns after another, which is slow unless it fits the cache.
    has_strips = runs_down_columns and typical(size) > _STRIP_COLUMNS and type(length) is int
    cached_chunks = length // _CACHED_ROWS if has_strips else 0
    chunks = part_count(length, max(tuning.max_chunks, region.threads, cached_chunks), region.threads)
    each, left = divided(length, chunks)
    most = _parts(view, size, length, 1, chunks)
    rest = _rest(view, size, length, 1, chunks) if left else None
    if chunks in (1, length) or most is None or (rest is None and left):
        return node
    node.size, node.inner, node.inputs = chunks * size, each, [most]
    node.buffer.size *= chunks
    total = added_up(region, node.op, node, size)
    return total if rest is None else combined(region, node.op, total, reduced(region, node.op, rest, size))


def _scatter_threads(region: Region, writes: int) -> int:
    return min(region.threads, typical(writes) // region.tuning.min_writes_per_thread)


def _column_blocks(region: Region, writes: int, width: int, itemsize: int) -> int:
    most = min(_scatter_threads(region, writes), typical(width) * itemsize // _LINE_BYTES)
    return next((count for count in range(most, 1, -1) if divides(count, width)), 1)


def by_columns(region: Region, views: list[View], place: Layout, width: int) -> tuple[list[View], Layout]:
    """A scatter's operands and its place, in blocks of columns. Each element still gets its writes in their order."""
    count = _column_blocks(region, place.size, width, views[0].node.dtype.itemsize)
    order = permuting((place.size // width, count, width // count), (1, 0, 2))
    moved = [compose(layout, order) for layout in (place, *(view.layout for view in views))]
    found = [layout for layout in moved if layout is not None]
    if count == 1 or len(found) < len(moved) or not layouts.nest(frozenset().union(*map(cuts, found))):
        return views, place
    return [View(view.node, layout) for view, layout in zip(views, found[1:])], found[0]


def private_tables(region: Region, table: int, writes: int, width: int, itemsize: int) -> int:
    """How many threads should each add to a table of their own; 1 if blocks of columns would do as well."""
    rows, repaid = writes // width, typical(writes) // (_WRITES_PER_COPIED_ELEMENT * typical(table))
    count = min(_scatter_threads(region, writes), repaid, typical(rows))
    return count if count > _column_blocks(region, writes, width, itemsize) and rows > count else 1


def in_parts(views: Sequence[View], width: int, count: int) -> list[list[View]] | None:
    """A scatter's operands for its first rows in `count` even parts, and for any rows left over."""
    rows = views[0].layout.size // width
    groups = [
        [take(view, 1, rows, width, count) for view in views] for take in (_parts, _rest)[: 2 - divides(count, rows)]
    ]
    found = [[view for view in group if view is not None] for group in groups]
    return found if all(len(group) == len(views) for group in found) else None
