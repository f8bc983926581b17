"""Planning a transform: its passes and their tables. New lengths need new tables, but seldom new machine code.

A task copies some lines into scratch, takes them through Stockham's passes between two buffers there, and copies the
result out. Vectors run either across neighbouring lines ("columns"), or along one line that lies in one piece.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from staticgraph.executor.arrays import aligned_copy
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.graph.kernel import Argument, Call, NativeKernel, Use
from staticgraph.executor.native.graph.layout import permuting
from staticgraph.executor.native.graph.nodes import View
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.kernels.fft.butterflies import generate_pass
from staticgraph.executor.native.kernels.fft.driver import LINE_BYTES, Header, generate_driver
from staticgraph.executor.native.target import Target
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec
from staticgraph.ops.fourier import weights
from staticgraph.ops.views import inverse_permutation
from staticgraph.passes.lower.fourier import prime_factors, roots_of_unity

_LONGEST_COLUMNS = 4096  # points; more would not stay in the cache
_SHORTEST_LINE = 4  # vectors


def translate(region: Region, op: Op, operands: list[View]) -> list[View]:
    x, result, axis, length = op.operands[0], op.outputs[0], op.attrs["axis"], op.attrs["length"]
    lanes, points = region.target.lanes(x.dtype.itemsize), length if op.type == "dft" else length // 2
    others = [i for i in range(x.ndim) if i != axis]
    if math.prod(x.shape[axis + 1 :]) >= lanes and points <= _LONGEST_COLUMNS:
        order, is_line = list(range(x.ndim)), False
    else:
        is_line = points >= _SHORTEST_LINE * lanes or (x.size < x.shape[axis] * lanes and points >= lanes)
        order = [*others, axis] if is_line else [axis, *others]
    shape, place = tuple(result.shape[i] for i in order), order.index(axis)
    outer, inner = math.prod(shape[:place]), math.prod(shape[place + 1 :])
    settings = {name: value for name, value in op.attrs.items() if name != "axis"}
    kernel = Transform(op.type, x.dtype, is_line, outer, x.shape[axis], inner, **settings)
    inputs = [region.dense(region.look(view, permuting(x.shape, order))) for view in operands]
    outputs = region.call(op.type, kernel, inputs, [Spec(shape, x.dtype)] * len(op.outputs))
    return [region.look(view, permuting(shape, inverse_permutation(order))) for view in outputs]


def radices(points: int, target: Target) -> list[int]:
    """Powers of two first, so that the runs that later passes work on fill whole vectors."""
    factors, powers = prime_factors(points), []
    twos = factors.count(2)
    while twos:  # a butterfly of 8 overflows 16 registers, but still beats two passes
        bits = twos if twos <= 3 else 3 if twos > 4 and target.vector_registers > 16 else 2
        powers.append(2**bits)
        twos -= bits
    return powers + sorted((factor for factor in factors if factor > 2), reverse=True)


@functools.lru_cache(256)
def _twiddles(radix: int, groups: int, repeats: int, dtype: np.dtype) -> np.ndarray:
    """For each output of a butterfly but the first: the real part of its factor in each group, then the imaginary."""
    factors = roots_of_unity(np.outer(np.arange(1, radix), np.arange(groups)), radix * groups)
    return aligned_copy(np.stack([factors.real, factors.imag], 1).repeat(repeats, -1).astype(dtype))


@dataclass(frozen=True)
class Transform(NativeKernel):
    """Along the middle axis of [outer, given, inner], to [outer, count, inner]."""

    op_type: str
    dtype: np.dtype
    is_line: bool
    outer: int
    given: int
    inner: int
    length: int
    count: int
    scaling: float
    mirrored: bool = False

    @property
    def points(self) -> int:
        """A real transform is a complex one of half the length, on the even elements and the odd."""
        return self.length if self.op_type == "dft" else self.length // 2

    @property
    def flops(self) -> int:
        return self.outer * self.inner * round(5 * self.points * math.log2(self.length))

    def calls(self, use: Use) -> list[Call]:
        size = self.dtype.itemsize
        width = 1 if self.is_line else LINE_BYTES // size
        blocks = -(-self.inner // width)
        # A vector may run over the end of a line. An odd number of cache lines keeps the buffers' sets apart.
        buffer_bytes = (((self.points + 1) * width * size // LINE_BYTES + 4) | 1) * LINE_BYTES
        passes = self._passes(use.target, width)
        header = Header(
            use.inputs[0], use.inputs[-1], use.outputs[0], use.outputs[-1], self.points, self.given, self.count,
            self.inner, blocks, buffer_bytes // size, self._factors(), len(passes),
        )  # fmt: skip
        code = jit.load(generate_driver, use.target, self.dtype.name, self.op_type, self.is_line)
        work = (self.flops + 16 * self.outer * self.inner * self.length) // use.target.lanes(size)
        arguments = [*header, *(word for words in passes for word in words)]
        return [Call(code, arguments, use.shares(self.outer * blocks, work), 4 * buffer_bytes)]

    def _passes(self, target: Target, run: int) -> list[list[Argument]]:
        """Each pass's words. `run` counts the neighbouring elements that share their factors."""
        passes: list[list[Argument]] = []
        groups, lanes = self.points, target.lanes(self.dtype.itemsize)
        for radix in radices(self.points, target):
            groups //= radix
            short_run = run if run < lanes else 0
            used_lanes = min(lanes // run, groups) * run if short_run else lanes
            code = jit.load(generate_pass, target, self.dtype.name, radix, short_run, used_lanes, groups > 1)
            passes.append([code, groups, run, _twiddles(radix, groups, short_run or 1, self.dtype)])
            run *= radix
        return passes

    def _factors(self) -> np.ndarray:
        """The scale of a complex transform; for a real one, the rows that `driver._recombine` reads."""
        if self.op_type == "dft":
            return np.array([self.length**-self.scaling], self.dtype)
        count = self.points + 1
        twiddles = roots_of_unity(np.arange(count), self.length)
        scales = weights(self.length, count, self.scaling, self.mirrored)
        if self.op_type == "rdft":
            scales, twiddles = scales / 2, -1j * twiddles
        else:
            scales, twiddles = scales / weights(self.length, count, 0, True), 1j * twiddles.conj()
        return np.stack([scales, scales * twiddles.real, scales * twiddles.imag]).astype(self.dtype)
