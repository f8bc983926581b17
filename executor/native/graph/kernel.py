"""The protocol of native kernels: whatever a plan calls is one of these.

A kernel is added in a file of its own under `kernels/`, with a row in `kernels/table.py`. The row's `Rule` translates
the op, usually to `region.call(kernel, ...)`. When memory has been placed, the kernel says which calls do its work.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from staticgraph.errors import Error
from staticgraph.executor.native.graph.nodes import Pointer, View
from staticgraph.executor.native.target import Target
from staticgraph.ir.extents import Sizes, extents_in
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec
from staticgraph.passes.tiling.shares import Shares, partition
from staticgraph.passes.tuning import Tuning

if TYPE_CHECKING:
    from staticgraph.executor.native.codegen.jit import Code
    from staticgraph.executor.native.codegen.tables import Table, Word
    from staticgraph.executor.native.graph.region import Region

MAX_ARGUMENTS = 512  # of one call
_SHARES_PER_SPARE = 8  # how much longer than the least a share must be, for each piece that may be stolen


class Rule(NamedTuple):
    """How an op becomes nodes. A composite that has a rule is claimed: it is kept whole if it `accepts` and `pays`.

    A primitive that has no rule, or whose rule does not accept it, runs its NumPy rule in a call back into Python.
    `translate` gets None for an absent operand, and is not called if every output is empty.
    """

    translate: Callable[[Region, Op, list[View]], View | Sequence[View]]
    accepts: Callable[[Sequence[Spec | None], Mapping[str, Any]], bool] | None = None  # operands' types, and attrs
    pays: Callable[[Sequence[Spec | None], Mapping[str, Any], Tuning], bool] | None = None  # more than decomposing


class OpenTable(list["Word"]):
    """A table of which some words are extents. Only a kernel that `sized` gave may pass one."""


# Each becomes one 64-bit word. An array is a table that the kernel only reads. The plan keeps tables and code alive.
Argument: TypeAlias = "int | Pointer | np.ndarray | Table | OpenTable | Code"


class Call(NamedTuple):
    """`i32 code(ptr arguments, i64 begin, i64 end, ptr scratch)` does the tasks from `begin` up to `end`.

    It returns 0, or a positive status to fail with, after putting an int64 for the message at the start of scratch.
    """

    code: Code
    arguments: Sequence[Argument]
    shares: Shares = ((1,),)  # how many tasks each thread has; by default there is one, for the calling thread
    scratch_bytes: int = 0  # that each thread has to itself; a large workspace is better made an unread output
    keep: object = None  # what its tables point into
    is_foreign: bool = False  # it runs code that was compiled elsewhere, which the sanitizer cannot watch
    longest_share: float = 0  # the busiest thread's part of the work, if the tasks are not equal
    weight: float = 1  # of its work, against that of the kernel's other calls
    surplus: int = 1  # where sizes are open: other threads are woken only if this turns out positive


class Use(NamedTuple):
    """One use of a kernel: where its values lie, and what it may run on."""

    inputs: Sequence[Pointer]  # the start of each node that was given to `Region.call`
    outputs: Sequence[Pointer]
    target: Target
    threads: int
    tuning: Tuning
    accumulates: bool = False  # it must add to its output
    epilogue: Sequence[Argument] = ()  # the code that takes each block of its output, and that code's arguments

    def shares(self, tasks: int, work: int) -> Shares:
        """Equal tasks, of `work` vector instructions in all, shared between as many threads as that repays."""
        assert tasks > 0
        least = self.tuning.min_work_per_thread
        threads = max(1, min(self.threads, tasks, work // least))
        return partition(tasks, threads, work // (threads * least * _SHARES_PER_SPARE))


class NativeKernel(ABC):
    """The `attrs` of a node that is computed by calls of its own."""

    can_accumulate = False  # whether it honours `Use.accumulates`
    environment: AbstractContextManager[None] | None = None  # entered around each run of a plan that has the kernel

    @abstractmethod
    def calls(self, use: Use) -> Sequence[Call]:
        """They run in order, each on all its threads. Nothing in scratch lasts from one to the next."""

    def sized(self, sizes: Sizes) -> NativeKernel:
        """The kernel for one shape. A frozen dataclass that holds open sizes gets `calls` only in this form.

        It may keep extents that its calls can take. Those calls then serve all the shapes of one `sizes_key`.
        """
        return sizes(self)

    def sizes_key(self, sizes: Sizes) -> Hashable:
        """What is equal for the shapes that `sized` gives one kernel for."""
        return tuple(map(sizes, extents_in(self)))

    @property
    def serves_ranges(self) -> bool:
        """Whether most shapes share their `sizes_key` with others."""
        return False

    @property
    def flops(self) -> int:
        return 0

    @property
    def epilogue_columns(self) -> int:
        """The length of its output's rows if it honours `Use.epilogue`, as `matmul.Product` defines it; else 0."""
        return 0

    def failure(self, status: int, value: int) -> Error:
        """The error that a call's status stands for. Only the kernel of an op that `may_fail` may fail."""
        raise NotImplementedError
