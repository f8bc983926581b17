"""Finding the ops that treat the rows of a batch independently, from a seed outwards."""

from __future__ import annotations

import heapq
from collections import defaultdict

from staticgraph.ir.extents import common_divisor, typical
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.axes import SUMMED, Split, splits
from staticgraph.ops.elementwise import ADD
from staticgraph.ops.registry import Kind
from staticgraph.ops.views import RESHAPE
from staticgraph.passes.rewriter.rules import made_by


class Graph:
    """A step's ops as they stand, and what is left of the budget for searching them."""

    def __init__(self, block: Block, taken: set[Op], budget: int) -> None:
        self.ops, self.results, self.taken, self.budget = list(block.ops), set(block.outputs), taken, budget
        self.position = {op: i for i, op in enumerate(self.ops)}
        self.readers: dict[Variable, list[Op]] = defaultdict(list, block.users())
        self.followers = {op: {reader for y in op.outputs for reader in self.readers[y]} for op in self.ops}


class RowGroup:
    """A set of ops that are cut the same way, with no path that leaves it and comes back."""

    def __init__(self, graph: Graph, seed: Op, split: Split, min_units: int) -> None:
        self.graph, self.min_units = graph, min_units
        self.splits: dict[Op, Split] = {}
        self.axes: dict[Variable, int] = {}
        self.later: set[Op] = set()  # outside it, and depending on it
        self.units = 0  # every cut axis has a multiple of this size
        self.lacked_units = False  # whether an op was left out that a lower `min_units` would have let in
        if self.admit(seed, split):
            self.grow_forward(seed)
            self.grow_backward()
            self.drop_outer_reshapes()

    def admit(self, op: Op, split: Split) -> bool:
        units = common_divisor(self.units, *_cut_sizes(op, split))
        self.lacked_units |= 1 < typical(units) < self.min_units
        if typical(units) < self.min_units or op in self.graph.taken:
            return False
        self.units, self.splits[op] = units, split
        self.axes.update(zip(op.outputs, split.outputs))
        return True

    def grow_forward(self, seed: Op) -> None:
        graph, queue, seen = self.graph, [self.graph.position[seed]], {seed}
        while queue:
            op = graph.ops[heapq.heappop(queue)]
            if op in self.later:
                continue
            if op is not seed and not self.admit_reader(op):
                self.leave_for_later(op)
                continue
            for reader in graph.followers[op] - seen:
                seen.add(reader)
                heapq.heappush(queue, graph.position[reader])
        graph.budget -= len(self.splits) + len(self.later)

    def leave_for_later(self, op: Op) -> None:
        """The op, and all that depends on it."""
        reached = {op}
        while reached:
            self.later |= reached
            reached = set().union(*map(self.graph.followers.__getitem__, reached)) - self.later

    def admit_reader(self, op: Op) -> bool:
        if all(self.axes.get(operand) == SUMMED for operand in op.operands):
            return self.merges_sums(op) and self.admit(op, Split((SUMMED,) * len(op.operands), (SUMMED,)))
        return any(split.agrees(op, self.axes) and self.admit(op, split) for split in splits(op))

    def merges_sums(self, op: Op) -> bool:
        """Whether the op can be done on each tile's partial sums, and leaves no more of them to keep and no moving."""
        if not op.definition.is_linear_in(range(len(op.operands))):
            return False
        merges = op.definition.kind is Kind.POINTWISE and len(set(op.operands)) > 1
        is_aligned = op.definition is RESHAPE or (merges and len({x.shape for x in op.operands}) == 1)
        return is_aligned and all(self.graph.readers[x] == [op] and x not in self.graph.results for x in op.operands)

    def grow_backward(self) -> None:
        """Take in the producers that only this group reads."""
        graph = self.graph
        queue = [-graph.position[x.op] for op in self.splits for x in op.inputs if x.op and x.op not in self.splits]
        heapq.heapify(queue)
        seen = set(self.splits)
        while queue:
            op = graph.ops[-heapq.heappop(queue)]
            if op in seen or len(op.outputs) > 1 or op.outputs[0] in graph.results:
                continue
            seen.add(op)  # the latest come first, so its readers are settled by now
            (output,) = op.outputs
            if not all(reader in self.splits for reader in graph.readers[output]):
                continue
            if op.definition is ADD and any(made_by(viewed(x), "matmul") for x in op.operands):
                continue  # it is better off as that product's epilogue
            wanted = {
                a for r in graph.readers[output] for x, a in zip(r.operands, self.splits[r].operands) if x is output
            }
            if any({split.outputs[0]} == wanted and self.admit(op, split) for split in splits(op)):
                for operand in op.inputs:
                    if operand.op:
                        heapq.heappush(queue, -graph.position[operand.op])

    def drop_outer_reshapes(self) -> None:
        """A reshape on the way in or out does no work, and may forbid cuts that suit all the other ops."""
        for op in [op for op, split in self.splits.items() if op.definition is RESHAPE and split.outputs != (SUMMED,)]:
            (output,), is_first = op.outputs, op.operands[0] not in self.axes
            if is_first or not any(reader in self.splits for reader in self.graph.readers[output]):
                del self.splits[op], self.axes[output]
                self.later.update([] if is_first else [op])
        self.units = common_divisor(*(size for op, split in self.splits.items() for size in _cut_sizes(op, split)))

    def is_output(self, value: Variable) -> bool:
        return value in self.graph.results or any(reader not in self.splits for reader in self.graph.readers[value])


def _cut_sizes(op: Op, split: Split) -> list[int]:
    cut = [*zip(op.operands, split.operands), *zip(op.outputs, split.outputs), *(split.body or {}).items()]
    return [value.shape[axis] for value, axis in cut if axis is not None and axis != SUMMED]


def is_widening_view(op: Op) -> bool:
    """Whether it is a view that is no smaller than its operand, so that the operand is the one to keep."""
    return op.definition.kind is Kind.VIEW and typical(op.outputs[0].size) >= typical(op.operands[0].size)


def viewed(value: Variable) -> Variable:
    while value.op is not None and is_widening_view(value.op):
        value = value.op.operands[0]
    return value
