"""Kernels that must know their sizes to plan their calls, as a matmul must, in a plan whose sizes are open.

The plan puts such a kernel's pointers in registers and enters a subroutine, which is written when a shape first comes.
Repeated layers enter the same one, and shapes that agree on the kernel's own sizes share its words.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import cast

from staticgraph.executor.formulas import OpenWords
from staticgraph.executor.native.graph.kernel import NativeKernel, OpenTable, Use
from staticgraph.executor.native.runtime import instructions as ins
from staticgraph.executor.native.runtime.calls import CallWriter
from staticgraph.ir.extents import Extent, Sizes


class Draft:
    """A kernel's calls as words, followed by their open tables."""

    def __init__(self, kernel: NativeKernel, use: Use, writer: CallWriter) -> None:
        self.calls, self.writer = kernel.calls(use), writer
        for call in self.calls:
            writer.call(call, site=0)  # the machine adds the caller's
        writer.emit(ins.LEAVE)
        words, writer.words = writer.words, []
        self.links = [i for i, word in enumerate(words) if isinstance(word, OpenTable)]
        starts: dict[int, int] = {}
        for link in self.links:
            table = cast(OpenTable, words[link])
            if id(table) not in starts:
                starts[id(table)] = 8 * len(words)
                words += table
            words[link] = starts[id(table)]
        self.words = OpenWords(words)


class Body:
    """A subroutine for some sizes."""

    def __init__(self, draft: Draft, sizes: Sizes) -> None:
        self.draft, self.words = draft, draft.words(sizes)
        self.address = self.words.ctypes.data
        for link in draft.links:
            self.words[link] += self.address


class Subroutine:
    def __init__(
        self, kernel: NativeKernel, use: Use, new_writer: Callable[[], CallWriter], depends_on: Sequence[Extent]
    ) -> None:
        self.kernel, self.use, self.new_writer, self.depends_on = kernel, use, new_writer, depends_on
        self.entries: list[int] = []  # the plan's words that are to hold its address
        self._drafts: weakref.WeakValueDictionary[NativeKernel, Draft] = weakref.WeakValueDictionary()
        self._bodies: weakref.WeakValueDictionary[tuple[object, ...], Body] = weakref.WeakValueDictionary()

    def body(self, sizes: Sizes) -> Body:
        """It lasts, and so does its draft, while the cache has a plan that uses it."""
        key = tuple(map(sizes, self.depends_on))
        body = self._bodies.get(key)
        if body is None:
            kernel = self.kernel.sized(sizes)
            draft = self._drafts.get(kernel)
            if draft is None:
                draft = self._drafts[kernel] = Draft(kernel, self.use, self.new_writer())
            body = self._bodies[key] = Body(draft, sizes)
        return body
