"""Kernels that must know their sizes to plan their calls, as a matmul must, in a plan whose sizes are open.

The plan puts such a kernel's pointers in registers and enters a subroutine, which is written when a shape first comes.
Repeated layers enter the same one. The subroutines that depend on the same sizes form a library, and are written
together; shapes that agree on those sizes share its words.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np

from staticgraph.executor.formulas import OpenWords
from staticgraph.executor.native.codegen.tables import linked
from staticgraph.executor.native.graph.kernel import Call, NativeKernel, OpenTable, Use
from staticgraph.executor.native.runtime import instructions as ins
from staticgraph.executor.native.runtime.calls import CallWriter
from staticgraph.ir.extents import Extent, Sizes

T = TypeVar("T")
_MAX_REMEMBERED = 32  # beside those that the cached plans hold


class Subroutine(NamedTuple):
    kernel: NativeKernel
    use: Use  # its pointers are registers
    may_stop: bool


class Draft:
    """The words of some subroutines, followed by their open tables. It serves all the shapes of one variant."""

    def __init__(self, subroutines: Sequence[Subroutine], sizes: Sizes, writer: CallWriter) -> None:
        self.writer = writer
        self.starts: list[int] = []  # in bytes
        self.calls: list[Sequence[Call]] = []
        for kernel, use, may_stop in subroutines:
            writer.may_stop = may_stop
            self.starts.append(8 * len(writer.words))
            self.calls.append(kernel.sized(sizes).calls(use))
            for call in self.calls[-1]:
                writer.call(call, site=0)  # the machine adds the caller's
            writer.emit(ins.LEAVE)
        words, writer.words = writer.words, []
        links = [i for i, word in enumerate(words) if isinstance(word, OpenTable)]  # which are to hold addresses
        table_starts: dict[int, int] = {}
        for link in links:
            table = cast(OpenTable, words[link])
            if id(table) not in table_starts:
                table_starts[id(table)] = 8 * len(words)
                words += table
            words[link] = table_starts[id(table)]
        threads = max(subroutine.use.threads for subroutine in subroutines)
        self.words, self.links = OpenWords(linked(words, threads)), np.array(links, int)


class Body:
    """A library's words for some sizes."""

    def __init__(self, draft: Draft, sizes: Sizes) -> None:
        self.draft, self.words = draft, draft.words(sizes)
        self.address = self.words.ctypes.data
        self.words[draft.links] += self.address


class Library:
    def __init__(self, depends_on: Sequence[Extent], new_writer: Callable[[], CallWriter] = CallWriter) -> None:
        self.depends_on, self.new_writer = depends_on, new_writer
        self.subroutines: dict[Subroutine, int] = {}  # and their numbers
        self.entries: list[tuple[int, int]] = []  # each word of the plan that is to hold an address, and of which one
        self._drafts: dict[Hashable, Draft] = {}
        self._bodies: dict[Hashable, Body] = {}

    def add(self, subroutine: Subroutine, entry: int) -> int:
        number = self.subroutines.setdefault(subroutine, len(self.subroutines))
        self.entries.append((entry, number))
        return number

    def body(self, sizes: Sizes) -> Body:
        key = tuple(map(sizes, self.depends_on))
        body = self._bodies.get(key)
        if body is None:
            variant = tuple([subroutine.kernel.sizes_key(sizes) for subroutine in self.subroutines])
            draft = self._drafts.get(variant)
            if draft is None:
                draft = _remember(self._drafts, variant, Draft(list(self.subroutines), sizes, self.new_writer()))
            body = _remember(self._bodies, key, Body(draft, sizes))
        return body


def _remember(known: dict[Hashable, T], key: Hashable, value: T) -> T:
    if len(known) == _MAX_REMEMBERED:
        del known[next(iter(known))]
    known[key] = value
    return value
