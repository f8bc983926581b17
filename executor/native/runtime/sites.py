"""What the native back end remembers about each place in a plan, to explain a failure there or to call Python."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from staticgraph.executor.interpreter import compute, located
from staticgraph.executor.native.graph.kernel import Call, NativeKernel
from staticgraph.executor.native.graph.loop_ir import Kernel
from staticgraph.executor.native.kernels.loop.kernel import LoopKernel
from staticgraph.executor.native.runtime import instructions as ins
from staticgraph.executor.profiling import Site
from staticgraph.ir.extents import Sizes
from staticgraph.ir.graph import Op, Variable
from staticgraph.ir.value import Spec, size_in_bytes
from staticgraph.ops.collective import Collective
from staticgraph.ops.control_ops import CapacityExceeded
from staticgraph.ops.registry import Kind
from staticgraph.passes.lower.step import sized_op
from staticgraph.passes.tiling.shares import longest_share, piece_count

if TYPE_CHECKING:
    from staticgraph.executor.native.runtime.subroutines import Body, Library

Address = tuple[int, int]  # a register, and a constant to add


class Capacity(NamedTuple):
    """Of a scan whose number of steps is known only at run time."""

    steps: int


class PythonCall(NamedTuple):
    op: Op
    inputs: Sequence[Address | None]  # None where absent or empty
    outputs: Sequence[Address]


@dataclass(eq=False)
class NativeSite(Site):
    details: NativeKernel | Capacity | PythonCall | None = field(default=None, repr=False)
    loop: Kernel | None = field(default=None, repr=False)  # its vectorised loops, or its epilogue's
    spec: Spec | None = field(default=None, repr=False)  # of its output
    subroutine: tuple[Library, int] | None = field(default=None, repr=False)  # and its number there

    def count_pieces(self, calls: Sequence[Call]) -> None:
        self.pieces = sum(piece_count(call.shares) if len(call.shares) > 1 else 1 for call in calls)
        longest = sum(call.weight * (call.longest_share or longest_share(call.shares)) for call in calls)
        self.longest_share = longest / sum(call.weight for call in calls)

    def sized(self, sizes: Sizes, bodies: Mapping[Library, Body]) -> NativeSite:
        details = self.details
        if isinstance(details, NativeKernel):
            details = details.sized(sizes)
        elif isinstance(details, PythonCall):
            details = sizes(details)._replace(op=sized_op(details.op, sizes))
        site = replace(self, details=details, flops=sizes(self.flops), output=str(sizes(self.spec) or ""))
        if self.subroutine is not None:
            library, number = self.subroutine
            site.count_pieces(bodies[library].draft.calls[number])
        return site

    def failure(self, status: int, value: int) -> Exception:
        details = self.details
        if isinstance(details, Capacity):
            return CapacityExceeded(value, details.steps)
        assert isinstance(details, NativeKernel)
        error = details.failure(status, value)
        # A loop kernel holds many ops, and knows whose guard failed.
        return error if isinstance(details, LoopKernel) else located(error, self.origins[0])


class Sites(dict[int, NativeSite]):
    """A plan's sites at one shape's sizes, by number. Each is worked out when it is first asked for."""

    def __init__(self, sites: Sequence[NativeSite], sizes: Sizes, bodies: Mapping[Library, Body]) -> None:
        self._sites, self._sizes, self._bodies = sites, sizes, bodies

    def __missing__(self, number: int) -> NativeSite:
        return self.setdefault(number, self._sites[number].sized(self._sizes, self._bodies))


class Callback:
    """What the machine calls, with the run's arrays, to run an op in Python."""

    def __init__(self, sites: Sites) -> None:
        self.sites = sites

    def __call__(self, arrays: list[np.ndarray]) -> None:
        words = arrays[-1][: 8 * ins.FIRST_FREE_REGISTER].view("int64")
        call = self.sites[int(words[ins.SITE])].details
        assert isinstance(call, PythonCall)
        op, registers = call.op, int(words[ins.REGISTERS])
        inputs = [None if x is None else _array(x, registers, at) for x, at in zip(op.operands, call.inputs)]
        outputs = [_array(y, registers, at) for y, at in zip(op.outputs, call.outputs)]
        if isinstance(op.definition, Collective):
            op.definition.compute_into(inputs, outputs, **op.attrs)  # type: ignore[arg-type]
            return
        # Like a kernel, a primitive's NumPy rule makes NaN and inf in silence. A user's function warns as it likes.
        with nullcontext() if op.definition.kind is Kind.CALLBACK else np.errstate(all="ignore"):
            results = compute(op, inputs)
        for output, result in zip(outputs, results, strict=True):
            output[...] = result


def _array(variable: Variable, registers: int, address: Address | None) -> np.ndarray:
    if address is None or variable.size == 0:
        return np.empty(variable.shape, variable.dtype)
    start = ctypes.c_int64.from_address(registers + 8 * address[0]).value + address[1]
    memory = (ctypes.c_char * size_in_bytes(variable)).from_address(start)
    return np.frombuffer(memoryview(memory), variable.dtype).reshape(variable.shape)
