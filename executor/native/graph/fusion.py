"""Grouping nodes into kernels, in one pass from the last node to the first.

A node joins the earliest group that reads it, so it is computed as late as it can be and no cycle can form.
A group has one index space: outer indices, and inner ones if it has reductions, which all share them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from staticgraph.executor.native.graph.kernel import MAX_ARGUMENTS, NativeKernel
from staticgraph.executor.native.graph.layout import (
    Layout,
    compose,
    covers_once,
    cuts,
    identity,
    layout_of,
    nest,
    repeated,
)
from staticgraph.executor.native.graph.nodes import GENERATED, GUARDS, REDUCTIONS, RUNNING, Gather, Node, Pointwise
from staticgraph.executor.native.graph.region import Region
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.extents import divides, typical
from staticgraph.passes.tuning import Tuning

Access = tuple[Node, Layout]  # a node, and which of its elements each point of a group's index space means
Time = tuple[float, ...]  # so that there is always room for one between two others

_ROOTS_ONLY = frozenset({*RUNNING, "scatter"})
_MAX_VALUES = 160
_MAX_STREAMS = 24
_MAX_RECOMPUTE_COST = 4
_MAX_UNCACHED_RECOMPUTE_COST = 32
_MAX_SCALAR_COST = 8
_MAX_ROW = 1 << 15  # beyond this a row is no longer in cache for a second pass
_MAX_POINTERS = MAX_ARGUMENTS - 6  # a call also passes two extents and, for an epilogue, four words of its matmul
_SIBLINGS_TRIED = 4


class Group:
    def __init__(self, root: Node, tuning: Tuning) -> None:
        self.root, self.tuning = root, tuning
        self.time: Time = (root.position, math.inf)  # every group that reads this one has a later time
        self.size = root.size  # of the index space
        self.inner = 0
        self.cuts: frozenset[int] = frozenset()
        self.members: dict[Node, Layout] = {}
        self.operands: dict[Access, list[Access]] = {}  # of all that it computes: members, and recomputed nodes
        self.loads: dict[Node, set[Layout]] = {}
        self.sources: dict[Node, None] = {}  # read from memory in some other way
        self.anchor: Node | None = None  # the native kernel, such as a matmul, whose epilogue this is
        self.columns = 0  # of the anchor's output

    def require(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.sources[node] = node.readers[self] = None

    def add(self, node: Node, layout: Layout, inner: int) -> bool:
        """Take the node in, if it fits. With `inner`, the index space gets or already has that inner size."""
        is_reduction = node.op in REDUCTIONS
        grows = is_reduction and layout.size == node.size and not self.inner
        if inner and (self.anchor or self.inner not in (0, inner)):
            return False
        outer = layout if grows or not is_reduction else _outer_part(layout, inner)
        assert outer is not None
        work = (
            layout_of([*((n, s * inner) for n, s in outer.modes), (inner, 1)], outer.offset * inner)
            if is_reduction
            else layout
        )
        if grows:
            layout = _extended(layout, inner)
        own_cuts = frozenset(cut * inner for cut in self.cuts) if grows else self.cuts
        extra = [node.place] if node.place else [node.attrs.within] if isinstance(node.attrs, Gather) else []
        for recomputes in (True, False):
            operands: dict[Access, list[Access]] = {}
            loads: list[Access] = []
            if not _expand(node, layout, work, operands, loads, recomputes):
                continue
            composed = [
                layout,
                *(compose(other, layout) for other in extra),
                *(read for _, read in [*loads, *operands]),
            ]
            if None in composed:
                continue
            total = own_cuts.union([inner] if inner else (), *(cuts(each) for each in composed if each))
            if self._fits(total, operands, loads):
                break
        else:
            return False
        if grows:
            self._extend(inner)
        self.cuts, self.inner = total, inner or self.inner
        self.members[node] = layout
        self.loads.pop(node, None)
        self.operands.update(operands)
        for source, read in loads:
            self.loads.setdefault(source, set()).add(read)
            source.readers[self] = None
        self.require(node.sources)
        return True

    def _fits(self, all_cuts: frozenset[int], operands: dict[Access, list[Access]], loads: list[Access]) -> bool:
        if self.members:
            streams = sum(node.size != 1 for node in self.loads.keys() | {source for source, _ in loads})
            if len(self.operands) + len(operands) > _MAX_VALUES or streams > _MAX_STREAMS:
                return False
            if not self._has_room_for(len(loads) + 2):  # the node may be stored, and may gather from a table
                return False
        if self.anchor is not None:
            return all_cuts <= {self.columns}
        return all_cuts == self.cuts or nest(all_cuts)

    def _has_room_for(self, pointers: int) -> bool:
        """Each slice of one array is a pointer of its own, though they are all one stream."""
        pointers += sum(map(len, self.loads.values()))
        if pointers + 2 * len(self.members) <= _MAX_POINTERS:
            return True
        return pointers + sum(node.is_stored + (node.op == "gather") for node in self.members) <= _MAX_POINTERS

    def _extend(self, inner: int) -> None:
        """Give the index space inner indices, on which nothing so far depends."""

        def moved(access: Access) -> Access:
            return access[0], _extended(access[1], inner)

        self.size *= inner
        self.members = dict(map(moved, self.members.items()))
        self.operands = {moved(access): list(map(moved, operands)) for access, operands in self.operands.items()}
        self.loads = {node: {_extended(read, inner) for read in reads} for node, reads in self.loads.items()}

    def take_producer(self, node: Node) -> bool:
        reads = self.loads.get(node, ())
        if len(reads) != 1 or node in self.sources or node.op in _ROOTS_ONLY:
            return False
        (layout,) = reads
        if isinstance(node.attrs, NativeKernel):
            return self._take_anchor(node, layout, node.attrs.epilogue_columns)
        if not node.is_fusible or (node.op in GUARDS and (self.anchor or self.root.op == "scatter")):
            return False
        if node.cost > _MAX_SCALAR_COST and self._is_scalar():
            return False
        if node.op in REDUCTIONS and self.root.op in _ROOTS_ONLY:
            return False
        if node.op == "gather" and self.root.op == "scatter" and node.sources[0].op == "input":
            return False  # it may read the rows that the scatter could otherwise overwrite in place
        if covers_once(layout, node.size):
            if self.inner and (len(node.readers) > 1 or node.is_stored) and abs(layout.modes[-1][1]) != 1:
                return False  # it is stored anyway, and that goes faster along rows than down columns
            if node.inner and typical(node.size) >= self.tuning.min_reordered_size and abs(layout.modes[-1][1]) != 1:
                return False  # reordering its result costs less than reordering each of its terms
            return not (node.inner and self.inner) and self.add(node, layout, node.inner)
        # Once per row: a reduction of that row, or something computed from one.
        inner = self.size // node.size if divides(node.size, self.size) else 0
        if inner not in (node.inner, 0 if node.inner else self.inner or node.row_size) or inner in (0, 1):
            return False
        if typical(inner) > _MAX_ROW:
            return False
        outer = _outer_part(layout, inner)
        is_per_row = outer is not None and covers_once(outer, node.size)
        return is_per_row and self.root.op not in _ROOTS_ONLY and self.add(node, layout, inner)

    def _is_scalar(self) -> bool:
        """A scatter of single elements writes them one after another, so nothing in its kernel is vectorised."""
        place = self.root.place
        return self.root.op == "scatter" and place is not None and self.size != 1 and not any(s for _, s in place.modes)

    def _take_anchor(self, node: Node, layout: Layout, columns: int) -> bool:
        if self.anchor or self.inner or layout != identity(node.size) or not self.cuts <= {columns} or node.accumulates:
            return False
        if columns in (0, 1) or self.root.op in _ROOTS_ONLY or any(member.op in GUARDS for member in self.members):
            return False
        if any(source in self.members for source in node.sources):
            return False
        self.anchor, self.columns = node, columns
        self.members[node], self.operands[node, layout] = layout, []
        del self.loads[node]
        self.require(node.sources)
        return True

    def take_recomputed(self, node: Node) -> None:
        """Compute the node again here, if it follows cheaply from what this group loads anyway."""
        reads = self.loads.get(node, ())
        if len(reads) != 1 or len(self.operands) >= _MAX_VALUES:
            return
        is_cached = typical(node.buffer.size) < self.tuning.uncached_bytes
        budget = _MAX_RECOMPUTE_COST if is_cached else _MAX_UNCACHED_RECOMPUTE_COST
        operands: dict[Access, list[Access]] = {}
        pending, scalars = [(node, read) for read in reads], []
        while pending:
            current, layout = access = pending.pop()
            if access in operands or access in self.operands:
                continue
            if current is not node and layout in self.loads.get(current, ()):
                continue
            if current.size == 1 and current is not node and current.op != "literal":
                scalars.append(access)
                continue
            budget -= current.cost
            if budget < 0 or (not current.is_pointwise and current.op != "literal"):
                return
            if not all(view.is_whole or view.node.size == 1 for view in current.inputs):
                return
            operands[access] = [(x, layout if x.size != 1 else repeated(self.size)) for x, _ in current.inputs]
            pending += operands[access]
        if not self._has_room_for(len(scalars)):
            return
        self.operands.update(operands)
        del self.loads[node], node.readers[self]
        for source, read in scalars:
            self.loads.setdefault(source, set()).add(read)
            source.readers[self] = None

    def take_sibling(self, node: Node) -> bool:
        """Compute the node here too, because it reads something just as this group does."""
        if self.root.op in _ROOTS_ONLY or node.op in GUARDS or node.size * (node.inner or 1) != self.size:
            return False
        if node.inner and node.inner != self.inner:
            return False
        return self.add(node, _extended(identity(node.size), node.inner or 1), node.inner)


def _extended(layout: Layout, inner: int) -> Layout:
    return layout_of([*layout.modes, (inner, 0)], layout.offset)


def _outer_part(layout: Layout, inner: int) -> Layout | None:
    """The layout over the outer indices, if it does not depend on the inner ones."""
    size, stride = layout.modes[-1] if layout.modes else (1, 0)
    if stride or not divides(inner, size):
        return None
    return layout_of([*layout.modes[:-1], (size // inner, 0)], layout.offset)


def _expand(
    node: Node,
    layout: Layout,
    work: Layout,
    operands: dict[Access, list[Access]],
    loads: list[Access],
    recomputes: bool,
) -> bool:
    """Note what the node reads, looking through the nodes that are cheaper to compute again than to store."""
    accesses = []
    for source, view in node.inputs:
        read = compose(view, work)
        if read is None:
            return False
        accesses.append((source, read))
        if source.op in GENERATED or (recomputes and source.recompute):
            if (source, read) not in operands and not _expand(source, read, read, operands, loads, recomputes):
                return False
        else:
            loads.append((source, read))
    operands[node, layout] = accesses
    return True


def _live_nodes(region: Region) -> list[Node]:
    for node in region.results:
        node.uses += 1
        node.is_stored = True
    for node in reversed(region.nodes):
        if node.uses:
            for view in node.inputs:
                view.node.uses += 1
            for source in node.sources:
                source.uses += 1
                source.is_stored = True
    return [node for node in region.nodes if node.uses]


def _contract(node: Node) -> None:
    """Turn a sum with a product that nothing else reads into one fused multiply-add."""
    for side in (1, 0):
        term = node.inputs[side]
        if term.node.op == "multiply" and term.node.uses == 1 and term.is_whole:
            inputs = [*term.node.inputs, node.inputs[1 - side]]
            if nest(frozenset().union(*(cuts(view.layout) for view in inputs))):
                negated = None if node.op == "add" else 0 if side else 2
                node.op, node.inputs, node.attrs = "fma", inputs, Pointwise((("negated", negated),), cost=1)
                term.node.uses = 0
                return


def _mark(node: Node) -> None:
    """Decide whether the node is recomputed by each reader, and note the reduction that it descends from."""
    same_size = [view.node for view in node.inputs if view.node.size == node.size]
    node.row_size = node.inner or next((source.row_size for source in same_size if source.row_size), 0)
    if not node.is_pointwise or node.is_stored:
        return
    cost, streams = node.cost, frozenset[Node]()
    for source, layout in node.inputs:
        if source.recompute is not None:
            cost, streams = cost + source.recompute[0], streams | source.recompute[1]
        elif source.op not in GENERATED and (
            typical(source.size) >= typical(node.size) or covers_once(layout, source.size)
        ):
            if not (source.is_stored or source.op == "input"):
                return
            streams |= {source}
    if cost <= _MAX_RECOMPUTE_COST and len(streams) <= 1:
        node.recompute = (cost, streams)


def _join_sibling(node: Node, before: Time) -> Group | None:
    for source, layout in node.inputs:
        if source.size not in (0, 1) and typical(layout.size) <= typical(source.size):
            for group in list(source.readers)[: -_SIBLINGS_TRIED - 1 : -1]:
                if group.time < before and source in group.loads and group.take_sibling(node):
                    return group
    return None


def _just_before(time: Time, node: Node) -> Time:
    return (*time[:-1], node.position, math.inf)


def _adds_up_chunks(node: Node) -> bool:
    """Whether it is the second step of a reduction."""
    return node.op in REDUCTIONS and node.inputs[0].node.op == node.op


def fuse(region: Region) -> list[Group]:
    """The region's groups, in an order that they can run in. Each node's `group` is the one that computes it."""
    nodes = _live_nodes(region)
    for node in nodes if region.target.has_fma else ():
        if node.op in ("add", "subtract") and is_float(node.dtype):
            _contract(node)
    for position, node in enumerate(nodes):
        node.position = position
        _mark(node)
    groups, results = [], set(region.results)
    for node in reversed(nodes):
        if node.op == "input" or not (node.readers or node in results):
            continue
        group = min(node.readers, key=lambda reader: reader.time, default=None)
        if len(node.readers) > 1 and not node.is_stored and node.is_pointwise and node.size != 1:
            for reader in [reader for reader in node.readers if reader is not group]:
                reader.take_recomputed(node)
        if group is None or not group.take_producer(node):
            before = (math.inf,) if group is None else group.time
            group = _join_sibling(node, before) if node.is_fusible and node.op not in _ROOTS_ONLY else None
        if group is None:
            group = Group(node, region.tuning)
            groups.append(group)
            if _adds_up_chunks(node) and node.readers:  # it waits, so that its chunks can join another sum's
                group.time = _just_before(min(reader.time for reader in node.readers), node)
            if node.is_fusible:
                fits = group.add(node, identity(node.size), node.inner)
                assert fits, node.op
            else:
                group.require(node.sources)
        node.group = group
        node.is_stored = node in results or any(reader is not group for reader in node.readers)
    return sorted(groups, key=lambda group: group.time)
