"""`argmax` and `argmin` of long rows in one pass. It finds the block that holds the answer, and then looks in it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import I32, I64, PTR, Function, Val
from staticgraph.executor.native.codegen.maths import element_type
from staticgraph.executor.native.graph.kernel import Call, NativeKernel, Rule, Use
from staticgraph.executor.native.graph.nodes import View
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.target import Target
from staticgraph.ir.dtypes import REAL, category_of
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec
from staticgraph.passes.tuning import Tuning

_BLOCK_VECTORS = 8
_MIN_LENGTH = 1024  # which is longer than a block of any type


@dataclass(frozen=True)
class Extreme(NativeKernel):
    dtype: str
    largest: bool
    rows: int
    length: int

    def calls(self, use: Use) -> list[Call]:
        code = jit.load(generate_extreme, use.target, self.dtype, self.largest)
        shares = use.shares(self.rows, self.rows * self.length // 2)
        return [Call(code, [self.length, *use.inputs, *use.outputs], shares)]


def _row_length(shape: Sequence[int], axis: int | None) -> int:
    """0 unless the rows lie one after another."""
    return math.prod(shape) if axis is None else shape[axis] if shape and math.prod(shape[axis + 1 :]) == 1 else 0


def _pays(operands: Sequence[Spec | None], attrs: Mapping[str, Any], tuning: Tuning) -> bool:
    """Otherwise two reductions are as fast: they fuse with their neighbours, and threads can share one row."""
    (x,) = operands
    if x is None or category_of(x.dtype) not in REAL:
        return False
    length = _row_length(x.shape, attrs["axis"])
    return length >= _MIN_LENGTH and (length < tuning.min_chunked_size or math.prod(x.shape) > length)


def _translate(largest: bool, region: Region, op: Op, operands: list[View]) -> View:
    (x,), (positions,) = op.operands, op.outputs
    kernel = Extreme(x.dtype.name, largest, positions.size, x.size // positions.size)
    return region.call(op.type, kernel, [region.dense(operands[0])], [positions.spec])[0]


RULES = {
    "argmax": Rule(functools.partial(_translate, True), pays=_pays),
    "argmin": Rule(functools.partial(_translate, False), pays=_pays),
}


def generate_extreme(target: Target, dtype: str, largest: bool) -> Function:
    """The arguments are the row length, the rows and the result."""
    fn, element = Function(target, I32, [PTR, I64, I64, PTR]), element_type(dtype)
    arguments, begin, end, _ = fn.parameters
    length, lanes = fn.word(arguments, 0), target.lanes(element.bits // 8)
    size = _BLOCK_VECTORS * lanes

    def beats(a: Val, b: Val) -> Val:
        return a > b if largest else a < b

    def better(a: Val, b: Val) -> Val:
        return beats(a, b).select(a, b)

    with fn.loop(begin, end) as row:
        keys, found = fn.word(arguments, 1, PTR).offset(element, row * length), fn.label()
        best, place = fn.cell(fn.load(element, keys)), fn.cell(fn.const(I64, 0))
        with fn.loop(0, length, size) as step:
            start = fn.intrinsic("smin", step, length - size)  # the last block overlaps the one before it
            vectors = [fn.load(element.times(lanes), keys.offset(element, start + i)) for i in range(0, size, lanes)]
            if element.is_float:
                with fn.when(fn.any(functools.reduce(Val.__or__, (vector.ne(vector) for vector in vectors)))):
                    place.set(start)
                    best.set(math.nan)
                    fn.jump(found)
            top = functools.reduce(better, vectors)
            with fn.when(fn.any(beats(top, best.get()))):
                best.set(functools.reduce(better, map(top.lane, range(lanes))))
                place.set(start)
        fn.place(found)
        with fn.forever() as first:
            key = fn.load(element, keys.offset(element, place.get()))
            fn.jump_if(key.eq(best.get()) | key.ne(key), first)
            place.set(place.get() + 1)
        fn.store(place.get(), fn.word(arguments, 2, PTR).offset(I64, row))
    return fn
