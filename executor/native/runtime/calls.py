"""Writing calls of kernels as words, with the forks that share them between threads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np

from staticgraph.executor.native.codegen.jit import Code
from staticgraph.executor.native.codegen.tables import Word
from staticgraph.executor.native.graph.kernel import Argument, Call
from staticgraph.executor.native.graph.nodes import Pointer
from staticgraph.executor.native.runtime import instructions as ins
from staticgraph.executor.native.runtime import machine
from staticgraph.executor.native.runtime.sites import Address
from staticgraph.ir.extents import Extent
from staticgraph.passes.tiling.shares import Shares, piece_count


class CallWriter:
    def __init__(self) -> None:
        self.words: list[Word] = []
        self.keep: list[object] = []  # what the words point to
        self.scratch_bytes, self.shares = 8, 1  # the most that any call needs
        self.may_stop = False  # whether a signal may end the run in the call at hand

    def emit(self, *words: Word) -> int:
        """Append words, and return the number of the last, so that a jump's distance can be filled in later."""
        self.words += words
        return len(self.words) - 1

    def jump(self) -> int:
        return self.emit(ins.JUMP_IF_LESS, ins.ZERO, ins.ZERO, 1, 0)

    def land(self, jump: int, target: int | None = None) -> None:
        """Make a jump go to the target, by default the next word to be written."""
        self.words[jump] = (len(self.words) if target is None else target) - jump - 1

    @contextmanager
    def for_each_piece(self, shares: Shares, surplus: int = 1) -> Iterator[int]:
        """Gives the number of the word that says how many registers each share copies: at first none."""
        self.shares = max(self.shares, len(shares))
        copied = self.emit(ins.FORK, self.may_stop, surplus, 0)
        skip, top = self.jump(), len(self.words)
        self.emit(ins.CLAIM, len(shares), piece_count(shares))
        self.emit(0, *itertools.accumulate(map(len, shares)), 0, *itertools.accumulate(itertools.chain(*shares)))
        yield copied
        self.land(self.jump(), top)
        self.land(skip)

    def call(self, call: Call, site: int) -> None:
        self.keep += [call.code, call.keep]
        self.scratch_bytes = max(self.scratch_bytes, int(call.scratch_bytes))
        arguments = [self.address(argument) for argument in call.arguments]
        if len(call.shares) == 1:
            self.emit_call(call.code, site, sum(call.shares[0]), arguments)
            return
        with self.for_each_piece(call.shares, call.surplus):
            self.emit_call(call.code, site, 0, arguments)

    def address(self, argument: Argument) -> Address:
        if isinstance(argument, Pointer):
            register, start = argument.buffer.address()
            return register, start + argument.offset
        if not isinstance(argument, int | Extent):
            self.keep.append(argument)
        # Code, tables and extents become numbers later.
        return ins.ZERO, argument.ctypes.data if isinstance(argument, np.ndarray) else cast(int, argument)

    def emit_call(self, code: Code | int, site: int, tasks: int, arguments: Sequence[Address]) -> None:
        assert len(arguments) <= machine.MAX_CALL_WORDS
        self.emit(ins.CALL, code, site, tasks, len(arguments), *itertools.chain(*arguments))
