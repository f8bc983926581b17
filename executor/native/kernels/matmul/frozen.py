"""Products with a weight that the step does not change, which its Scope may therefore keep packed.

The Scope decides when (`executor/packed.py`), so such a product is planned both ways. A packed weight comes as a tagged
pointer, one byte before its panels, and each way returns at once if the pointer is meant for the other.
"""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from staticgraph.executor.arrays import ALIGNMENT, aligned_empty
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.tables import Table
from staticgraph.executor.native.graph.kernel import Call, Use
from staticgraph.executor.native.graph.nodes import Buffer, Node
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.kernels.matmul.kernel import Matmul, is_worth_narrowing
from staticgraph.executor.native.kernels.matmul.plan import panel_width, plan_packing
from staticgraph.executor.native.kernels.matmul.product import Product
from staticgraph.executor.native.kernels.matmul.steps import generate_entry
from staticgraph.executor.native.target import Target
from staticgraph.ir.extents import Extent

_TAG = 1
_Routine = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True)
class Panels:
    """The packed form of a B of `depth` rows by `columns`."""

    target: Target
    dtype: str
    depth: int
    columns: int
    is_transposed: bool
    is_exact: bool  # or else it is in bfloat16

    def pack(self, array: np.ndarray) -> np.ndarray:
        term, column = (1, self.depth) if self.is_transposed else (self.columns, 1)
        n, k = (self.columns, column), ((self.depth, 1, term),)
        plan = plan_packing(Product(self.dtype, (), (1, 0, 0), n, k, narrow=not self.is_exact), self.target, 1)
        assert plan is not None
        routine, packed = plan[0], aligned_empty((ALIGNMENT + plan[1],), np.dtype("uint8"))[ALIGNMENT - _TAG :]
        assert isinstance(routine.descriptor, Table)
        arguments = np.array([routine.descriptor.address, array.ctypes.data, packed[_TAG:].ctypes.data], "int64")
        _Routine(routine.code.address)(arguments.ctypes.data, 0, 1, None)
        return packed

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        dtype, width = np.dtype(self.dtype), panel_width(self.target, self.dtype, self.columns)
        panels = packed[_TAG:].view(dtype).reshape(-1, self.depth, width)
        array = aligned_empty((self.columns, self.depth) if self.is_transposed else (self.depth, self.columns), dtype)
        matrix = array.T if self.is_transposed else array
        for first, panel in zip(range(0, self.columns, width), panels):
            matrix[:, first : first + width] = panel[:, : self.columns - first]
        return array


@dataclass(frozen=True)
class FrozenMatmul(Matmul):
    slot: int  # B's place in the step's state
    panels: Panels

    def calls(self, use: Use) -> list[Call]:
        (a, b), is_exact = use.inputs, self.panels.is_exact
        plain = Matmul(self.product._replace(sums_as_packed=is_exact), self.offsets)
        packed = Matmul(self.product._replace(packed=True, narrow=not is_exact), self.offsets)
        calls = [*plain.calls(use), *packed.calls(use._replace(inputs=[a, b.moved(_TAG)]))]
        return [call._replace(code=jit.load(generate_entry, use.target, True)) for call in calls]


def _panels(node: Node, region: Region) -> Panels | None:
    """How the node would have its second operand packed, if it is a product that gains by that."""
    if type(node.attrs) is not Matmul or node.attrs.offsets[1] or node.sources[0] is node.sources[1]:
        return None
    product, weight, tuning = node.attrs.product, node.sources[1], region.tuning.matmul
    (columns, column), depth = product.n, math.prod(size for size, _, _ in product.k)
    if any(isinstance(size, Extent) for size in (columns, *(size for size, _, _ in product.k))):
        return None
    if weight.size != depth * columns or weight.buffer.size < tuning.min_frozen_bytes or product.packed:
        return None
    is_transposed = column == depth
    stride = 1 if is_transposed else columns
    for size, _, b_stride in reversed(product.k):
        stride = stride * size if b_stride == stride else 0
    is_dense = stride > 0 and (is_transposed or column == 1) and not any(level[2] for level in product.batch)
    if not is_dense or product.k[-1][1] != 1 or product.m[1] == 1:
        return None
    if columns <= panel_width(region.target, product.dtype, columns):
        return None
    rows = math.prod(level[0] for level in (*product.batch, product.m))
    is_exact = not is_worth_narrowing(product, tuning)
    # Beyond one block of rows packing costs little, and the two ways would sum in different orders.
    if is_exact and rows > tuning.block_rows:
        return None
    return Panels(region.target, product.dtype, depth, columns, is_transposed, is_exact)


def _reads(region: Region) -> Iterator[tuple[Buffer, Node, int | None]]:
    """Each buffer that a node reads, and its place among the node's sources."""
    for node in region.nodes:
        yield from ((view.node.buffer, node, None) for view in node.inputs)
        yield from ((source.buffer, node, place) for place, source in enumerate(node.sources))


def use_frozen_weights(region: Region, slots: Sequence[Buffer]) -> None:
    """Mark the products of each slot that is not written, and that only products read which pack it alike."""
    if region.target.is_sanitized:
        return
    readers: dict[Buffer, list[tuple[Node, int | None]]] = defaultdict(list)
    for buffer, node, place in _reads(region):
        readers[buffer].append((node, place))
    for slot, buffer in enumerate(slots):
        if buffer in region.overwritten:
            continue
        wanted = {_panels(node, region) if place == 1 else None for node, place in readers[buffer]}
        if len(wanted) == 1 and (panels := wanted.pop()) is not None:
            for node, _ in readers[buffer]:
                assert isinstance(node.attrs, Matmul)
                node.attrs = FrozenMatmul(node.attrs.product, node.attrs.offsets, slot, panels)
