"""A fused group of nodes as a native kernel."""

from __future__ import annotations

import copy
import math

from staticgraph.errors import Error
from staticgraph.executor.interpreter import located
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.graph.describe import Loop
from staticgraph.executor.native.graph.kernel import Argument, Call, NativeKernel, Use
from staticgraph.executor.native.graph.nodes import Guard
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.kernels.loop.emit import generate_loop
from staticgraph.executor.native.kernels.loop.spreading import spread
from staticgraph.executor.native.kernels.loop.vectorize import Vectorized, vectorize
from staticgraph.ir.extents import SPREAD, Extent, Sizes, typical
from staticgraph.ops.gathering import RequirementError, index_error
from staticgraph.passes.lower.step import sized_op
from staticgraph.passes.tiling.shares import stretched

_MIN_PREFETCHED = 1 << 13  # elements


def _vectorized(loop: Loop, region: Region) -> Vectorized:
    kernel = spread(loop.kernel, region.threads, region.tuning.min_chunked_size)
    found = vectorize(kernel, region.target, region.tuning.min_blocked_size)
    prefetches = region.threads > 1 and typical(math.prod(found.sizes)) >= _MIN_PREFETCHED
    return found._replace(kernel=found.kernel._replace(prefetches=prefetches))


class LoopKernel(NativeKernel):
    def __init__(self, loop: Loop, region: Region) -> None:
        self.kernel, self.sizes, words, self.work = _vectorized(loop, region)
        self.guards = loop.guards
        self.code = jit.load(generate_loop, region.target, self.kernel)
        self.arguments: list[Argument] = [self.sizes[0], self.sizes[-1], *loop.arguments, *words]

    def calls(self, use: Use) -> list[Call]:
        kernel, rows = self.kernel, self.sizes[0]
        tasks = -(-rows // kernel.lanes) if kernel.axis == 0 else rows
        # A scatter's writes must happen in order, unless each step of the first loop has places of its own.
        if any(store.indices and not store.strides[0] for store in kernel.stores):
            return [Call(self.code, self.arguments, ((tasks,),))]
        size = math.prod(self.sizes)
        if not isinstance(size, Extent):
            return [Call(self.code, self.arguments, use.shares(tasks, self.work))]
        shares = stretched(use.shares(typical(tasks), self.work * SPREAD), tasks)
        least_shared = 2 * use.tuning.min_work_per_thread * typical(size) // max(self.work, 1)
        return [Call(self.code, self.arguments, shares, surplus=size - least_shared)]

    def sized(self, sizes: Sizes) -> LoopKernel:
        other = copy.copy(self)
        other.guards = {i: Guard(sized_op(guard.op, sizes)) for i, guard in self.guards.items()}
        return other

    def failure(self, status: int, value: int) -> Error:
        op = self.guards[status - 1].op
        error = RequirementError(op.attrs["message"]) if op.type == "require" else index_error(value, op.attrs["size"])
        return located(error, op.origin)
