"""Letting an op change its operand's memory instead of a copy of it, when nothing later needs what was there."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from staticgraph.executor.native.graph.layout import covers_once
from staticgraph.executor.native.graph.nodes import Node, View
from staticgraph.ir.dataflow import use_counts
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Block, Variable

if TYPE_CHECKING:
    from staticgraph.executor.native.graph.region import Region


class Donor:
    """It follows the translation of a block, op by op."""

    def __init__(self, region: Region, block: Block, views: dict[Variable, View]) -> None:
        self.region, self.block, self.views, self.position = region, block, views, 0
        self.last_use = {x: i for i, op in enumerate(block.ops) for x in op.operands}
        self.last_use.update(dict.fromkeys(block.outputs, len(block.ops)))
        self.aliases: dict[Node, list[Variable]] = defaultdict(list)
        for variable in views:
            self.note(variable)

    @functools.cached_property
    def uses(self) -> Counter[Variable]:
        return use_counts(self.block)

    def note(self, variable: Variable) -> None:
        node = self.views[variable].node
        if node.op in ("input", "assemble"):
            self.aliases[node].append(variable)

    def donate(self, operands: list[View], index: int) -> list[Node] | None:
        """The nodes that must be done before the current op writes over that operand, or None if it may not.

        Small parts of it that are still needed are copied out first, and `operands` then has the copies.
        """
        region, (node, layout) = self.region, operands[index]
        is_temporary = node.op == "assemble" and not node.buffer.is_claimed and not node.buffer.is_placed
        is_free = is_temporary or node.buffer in region.overwritten
        if (
            not is_free
            or typical(node.size) < max(2, region.tuning.min_in_place_size)
            or not covers_once(layout, node.size)
        ):
            return None
        later = [variable for variable in self.aliases[node] if self.last_use.get(variable, -1) > self.position]
        beside = [i for i, view in enumerate(operands) if i != index and view is not None and view.node is node]
        copied = sum(variable.size for variable in later) + sum(operands[i].layout.size for i in beside)
        if 2 * typical(copied) > typical(node.size):
            return None
        for variable in later:
            self.views[variable] = region.copy(self.views[variable])
            self.note(variable)
        for i in beside:
            operands[i] = region.copy(operands[i])
        del self.aliases[node]
        return [node, *self.readers(node)]

    def readers(self, node: Node) -> list[Node]:
        found = []
        for other in reversed(self.region.nodes):
            if other is node:
                break
            if node in other.sources or any(view.node is node for view in other.inputs):
                found.append(other)
        return found
