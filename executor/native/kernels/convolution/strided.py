"""The input gradient of a strided convolution: for each tap, one product that is added where that tap read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from staticgraph.executor.native.graph.kernel import Call, NativeKernel, Use
from staticgraph.executor.native.graph.layout import dense_strides
from staticgraph.executor.native.kernels.convolution.geometry import Geometry
from staticgraph.executor.native.kernels.matmul.kernel import Matmul
from staticgraph.executor.native.kernels.matmul.product import Product

_MIN_DEPTH = 64  # of a product that repays loading and storing its part of the result


def pays(g: Geometry) -> bool:
    """Where the stride does not divide the kernel, the op's body fills the kernel up with zeros and multiplies them."""
    is_wasteful = any(step < taps and taps % step for taps, step in zip(g.kernel, g.stride))
    return is_wasteful and g.groups == 1 and g.outputs >= _MIN_DEPTH and g.inputs >= _MIN_DEPTH // 4


@dataclass(frozen=True)
class StridedInputGradient(NativeKernel):
    """Its inputs are the cotangent, and the filters as [taps, outputs, inputs]. Its output starts as zeros."""

    geometry: Geometry

    def _reach(self, axis: int, tap: int) -> tuple[int, int, int]:
        """The first position at which the tap lies on the input, where it then lies, and for how many positions."""
        g = self.geometry
        shift, step = tap * g.dilation[axis] - g.padding[axis], g.stride[axis]
        first, last = max(-(shift // step), 0), min((g.size[axis] - 1 - shift) // step, g.positions[axis] - 1)
        return first, first * step + shift, last + 1 - first

    def _products(self) -> Iterator[tuple[Matmul, int]]:
        """Each with its offset in the result, in bytes."""
        g = self.geometry
        a, c = dense_strides((g.batch, *g.positions, g.outputs)), dense_strides((g.batch, *g.size, g.inputs))
        itemsize = np.dtype(g.dtype).itemsize
        for tap, (i, j) in enumerate(itertools.product(*map(range, g.kernel))):
            (row, y, rows), (column, x, columns) = self._reach(0, i), self._reach(1, j)
            if rows > 0 and columns > 0:
                batch = (g.batch, a[0], 0, c[0]), (rows, a[1], 0, c[1] * g.stride[0])
                along_a_row = (columns, a[2], c[2] * g.stride[1])
                product = Product(g.dtype, batch, along_a_row, (g.inputs, 1), ((g.outputs, 1, g.inputs),))
                offsets = (row * a[1] + column * a[2]) * itemsize, tap * g.outputs * g.inputs * itemsize
                yield Matmul(product, offsets), (y * c[1] + x * c[2]) * itemsize

    @property
    def flops(self) -> int:
        g = self.geometry
        return 2 * g.batch * g.inputs * g.outputs * math.prod(g.positions + g.kernel)

    def calls(self, use: Use) -> list[Call]:
        return [
            call
            for matmul, offset in self._products()
            for call in matmul.calls(use._replace(outputs=[use.outputs[0].moved(offset)], accumulates=True))
        ]
