"""Writing into state before a run is sure to succeed. What was there is kept, so that a failure can put it back."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from staticgraph.executor.arrays import ALIGNMENT
from staticgraph.executor.native.graph.nodes import Buffer, Node, View
from staticgraph.ir.dtypes import bool_
from staticgraph.ir.extents import Sizes
from staticgraph.ir.value import Spec

if TYPE_CHECKING:
    from staticgraph.executor.native.graph.region import Region


class Table(NamedTuple):
    """A slot's elements as a scatter sees them. The offset and strides count elements."""

    slot: int
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]


class _Entry(NamedTuple):
    table: Table
    is_written: Buffer  # set once the rest is there, and before the state changes
    saved: list[tuple[Buffer, Spec]]  # the old values, and then their indices


class Journal:
    def __init__(self, slots: Sequence[Buffer]) -> None:
        self.slots = {buffer: i for i, buffer in enumerate(slots)}
        self.memory = Buffer(0)
        self.entries: list[_Entry] = []

    def _reserve(self, size: int) -> Buffer:
        buffer = Buffer(size, offset=self.memory.size)
        buffer.parent = self.memory
        self.memory.size += -(-size // ALIGNMENT) * ALIGNMENT
        return buffer

    def save(self, region: Region, table: Table, arrays: Sequence[tuple[View, Spec]]) -> Node:
        """The node that the scatter must wait for. `arrays` are the old values and their indices."""
        saved = [(self._reserve(view.layout.size * spec.dtype.itemsize), spec) for view, spec in arrays]
        writes = [region.write(view, buffer) for (view, _), (buffer, _) in zip(arrays, saved)]
        self.entries.append(_Entry(table, self._reserve(1), saved))
        mark = region.write(region.literal(True, bool_), self.entries[-1].is_written)
        mark.sources += writes
        return mark

    def close(self, region: Region) -> None:
        """Add the nodes that end a successful run, after which nothing is to be undone."""
        region.results += [region.write(region.literal(False, bool_), entry.is_written) for entry in self.entries]

    def sized(self, sizes: Sizes) -> Journal:
        def placed(buffer: Buffer) -> Buffer:
            return Buffer(sizes(buffer.size), offset=sizes(buffer.offset))

        other = copy.copy(self)
        other.entries = [
            _Entry(table, placed(is_written), [(placed(buffer), sizes(spec)) for buffer, spec in saved])
            for table, is_written, saved in self.entries
        ]
        return other

    def open(self, memory: np.ndarray) -> None:
        for entry in self.entries:
            memory[entry.is_written.offset] = 0

    def undo(self, memory: np.ndarray, state: Sequence[np.ndarray]) -> None:
        for table, is_written, saved in reversed(self.entries):
            if memory[is_written.offset]:
                old, *indices = (np.ndarray(spec.shape, spec.dtype, memory, at.offset) for at, spec in saved)
                array, width = state[table.slot], old.itemsize
                strides = [stride * width for stride in table.strides]
                np.ndarray(table.shape, array.dtype, array, table.offset * width, strides)[tuple(indices)] = old
