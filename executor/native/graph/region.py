"""A block's nodes while they are made, and the ways that values get into and out of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from staticgraph.executor.arrays import ALIGNMENT, aligned_copy
from staticgraph.executor.native.graph.kernel import NativeKernel, Rule
from staticgraph.executor.native.graph.layout import Layout, compose, identity, repeated
from staticgraph.executor.native.graph.nodes import GENERATED, Buffer, Literal, Node, View
from staticgraph.executor.native.target import Target
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Origin, Variable
from staticgraph.ir.value import Spec
from staticgraph.ops.registry import flushes_subnormals
from staticgraph.passes.tuning import Tuning

if TYPE_CHECKING:
    from staticgraph.executor.native.graph.donation import Donor
    from staticgraph.executor.native.graph.journal import Journal
    from staticgraph.executor.native.graph.nodes import Attrs
    from staticgraph.executor.native.graph.schedule import Task

# Other float constants are read from memory, so that kernels which differ only in them are one kernel.
_COMMON_FLOATS = frozenset({0, 1, -1, 2, 0.5, np.inf, -np.inf})


class Compilation(NamedTuple):
    """What all the regions of a step share."""

    target: Target
    tuning: Tuning
    rules: Mapping[str, Rule]  # by op type
    registers: itertools.count[int]  # the free ones


class Region:
    def __init__(self, compilation: Compilation, threads: int, parent: Region | None = None, repeats: int = 1) -> None:
        self.compilation, self.threads, self.parent = compilation, threads, parent
        self.target, self.tuning, self.rules, self.registers = compilation
        self.repeats = typical(repeats)  # about how often it runs for each run of its parent
        self.origin: Origin | None = parent.origin if parent else None
        self.nodes: list[Node] = []
        self.results: list[Node] = []
        self.overwrites: list[tuple[Node, Buffer]] = []  # next values of buffers that the region also reads
        self.overwritten: set[Buffer] = set()  # those buffers, which it may therefore also change in place on the way
        self.journal: Journal | None = None  # if they are state
        self.donor: Donor  # set when its block is translated
        self.imports: dict[Node, Node] = {}
        self.homes: dict[Variable, tuple[Buffer, Layout]] = {}  # where a scan is to put its ys, if not in one piece
        self.packed: dict[Hashable, Node] = {}  # operands that were packed here for a loop inside
        self.frame = Buffer(0)  # holds the region's temporaries
        self.tasks: list[Task] = []

    def add(self, op: str, size: int, dtype: np.dtype, inputs: Sequence[View] = (), attrs: Attrs = None) -> Node:
        node = Node(op, size, dtype, inputs, attrs, self.origin)
        node.flushes_subnormals = self.origin is not None and flushes_subnormals(self.origin)
        self.nodes.append(node)
        return node

    def call(
        self, name: str, kernel: NativeKernel, inputs: Sequence[Node], outputs: Sequence[Spec | View]
    ) -> list[View]:
        """The outputs of a native kernel, each dense and in order.

        An output that is given as a view starts as a copy of it, for the kernel to change in place.
        """
        results, sources = [], list(inputs)
        for output in outputs:
            spec = Spec((output.layout.size,), output.node.dtype) if isinstance(output, View) else output
            results.append(Node("assemble", math.prod(spec.shape), spec.dtype, (), None, self.origin))
            if isinstance(output, View) and output.layout.size:
                sources.append(self.write(output, results[-1].buffer))
        first, *others = results
        assert first.size, "an empty output cannot come first"
        node = self.add(name, first.size, first.dtype, attrs=kernel)
        node.sources, node.buffer, node.other_outputs = sources, first.buffer, [other.buffer for other in others]
        for other in others:
            other.sources.append(node)
        self.nodes += others
        return [node.whole, *(other.whole if other.size else self.literal(0, other.dtype, 0) for other in others)]

    def pointer(self, size: int) -> Buffer:
        """A buffer whose address is put in a register at run time."""
        return Buffer(size, self.origin, next(self.registers))

    def input(self, buffer: Buffer, dtype: np.dtype) -> Node:
        node = self.add("input", buffer.size // dtype.itemsize, dtype)
        node.buffer = buffer
        return node

    def literal(self, value: float, dtype: np.dtype, size: int = 1) -> View:
        return View(self.add("literal", 1, dtype, attrs=Literal(repr(dtype.type(value).item()))), repeated(size))

    def constant(self, array: np.ndarray, dtype: np.dtype) -> View:
        if array.size == 1 and (not is_float(dtype) or array.item() in _COMMON_FLOATS):
            return self.literal(array.item(), dtype)
        is_ready = array.flags.c_contiguous and array.flags.aligned
        if not is_ready or (ALIGNMENT < array.nbytes < 1 << 20 and array.ctypes.data % ALIGNMENT):
            array = aligned_copy(array)
        buffer = Buffer(array.nbytes, self.origin, 0, array.ctypes.data)
        buffer.keep = array
        return self.input(buffer, dtype).whole

    def copy(self, view: View) -> View:
        return self.add("copy", view.layout.size, view.node.dtype, [view]).whole

    def dense(self, view: View) -> Node:
        """A node whose buffer holds the view's elements, densely and in order."""
        return view.node if view.is_whole else self.copy(view).node

    def look(self, view: View, layout: Layout) -> View:
        """The view through one more index map, copying first if the two do not compose."""
        composed = compose(view.layout, layout)
        return View(self.copy(view).node, layout) if composed is None else View(view.node, composed)

    def write(self, view: View, buffer: Buffer, place: Layout | None = None) -> Node:
        """A node that copies the view into the buffer, or into a part of it."""
        node = self.copy(view).node
        node.buffer, node.place = buffer, place or identity(node.size)
        return node

    def _claim(self, view: View) -> Node:
        """A node with exactly the view's elements, whose buffer is still free to be put anywhere."""
        node = view.node
        is_foreign = node.op == "input" or node.buffer in self.overwritten
        if not view.is_whole or node.op in GENERATED or is_foreign or node.buffer.is_claimed:
            node = self.copy(view).node
        node.buffer.is_claimed = True
        self.results.append(node)
        return node

    def deliver(self, view: View, buffer: Buffer) -> None:
        """Make the view's elements end up in a buffer that the region does not read."""
        if buffer.size:
            self._claim(view).buffer.parent = buffer

    def overwrite(self, view: View, buffer: Buffer) -> None:
        """Make them end up in a buffer whose old contents the region may read."""
        if view.is_whole and view.node.buffer is buffer:  # unchanged, or changed in place
            self.results += [view.node] if view.node.op != "input" else []
        elif buffer.size:
            self.overwrites.append((self._claim(view), buffer))

    def import_view(self, view: View) -> View:
        """A view of the parent's, as one of this region."""
        outside = view.node
        if outside.op in GENERATED:
            return View(self.add(outside.op, outside.size, outside.dtype, attrs=outside.attrs), view.layout)
        if outside not in self.imports:
            self.imports[outside] = self.input(outside.buffer, outside.dtype)
            self.imports[outside].outside = outside
        return View(self.imports[outside], view.layout)
