"""Kernels that must know their sizes to plan their calls, as a matmul must, in a plan whose sizes are open.

The plan puts such a kernel's pointers in registers and enters a subroutine, which is written when a shape first comes.
Repeated layers enter the same one, and shapes that agree on the kernel's own sizes share its words.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from staticgraph.executor.native.graph.kernel import Call, NativeKernel, Use
from staticgraph.executor.native.runtime import instructions as ins
from staticgraph.executor.native.runtime.calls import CallWriter
from staticgraph.ir.extents import Extent, Sizes


@dataclass(eq=False)
class Body:
    """A subroutine for some sizes."""

    words: np.ndarray
    address: int
    calls: Sequence[Call]
    writer: CallWriter  # knows what the words need


class Subroutine:
    def __init__(
        self, kernel: NativeKernel, use: Use, new_writer: Callable[[], CallWriter], depends_on: Sequence[Extent]
    ) -> None:
        self.kernel, self.use, self.new_writer, self.depends_on = kernel, use, new_writer, depends_on
        self.entries: list[int] = []  # the plan's words that are to hold its address
        self._bodies: weakref.WeakValueDictionary[tuple[object, ...], Body] = weakref.WeakValueDictionary()

    def body(self, sizes: Sizes) -> Body:
        key = tuple(map(sizes, self.depends_on))
        body = self._bodies.get(key)
        if body is None:
            writer, calls = self.new_writer(), self.kernel.sized(sizes).calls(self.use)
            for call in calls:
                writer.call(call, site=0)  # the machine adds the caller's
            writer.emit(ins.LEAVE)
            words = np.array(sizes(writer.words), np.int64)
            writer.words.clear()
            body = self._bodies[key] = Body(words, words.ctypes.data, calls, writer)
        return body
