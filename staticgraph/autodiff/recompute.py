"""Recomputation: the backward pass reads copies of the forward ops, made from checkpoints when they are needed."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import Any

from staticgraph.ir.context import context
from staticgraph.ir.graph import Op, Variable
from staticgraph.ir.value import Spec
from staticgraph.ops.axes import WHOLE
from staticgraph.ops.registry import (
    Finiteness,
    Kind,
    define,
    per_input,
)
from staticgraph.ops.tracing import Replay

# x, but not before `after` exists. What is computed from it is never shared with what is computed from x.
BARRIER = define(
    "barrier", Kind.INDEXING, infer=lambda x, after: Spec(x.shape, x.dtype), compute=lambda x, after: x,
    gradient=per_input(lambda g, out, x, after: g), axes=WHOLE, linear_in=((0,),),
    finiteness=Finiteness(keeps_finite=True, passes_on=(0,)),
)  # fmt: skip


class Segment(Replay):
    """The ops whose serials lie in (first, last], recorded again on demand once the cotangent `after` exists."""

    repeats_effects = False

    def __init__(self, first: int, last: int, after: Variable) -> None:
        super().__init__()
        self.first, self.last, self.after = first, last, after
        self.copies: dict[Op, Op] = {}

    def origin(self, op: Op) -> Any:
        return op.origin._replace(role="backward")

    def repeats(self, op: Op) -> bool:
        """Callbacks may have effects, and updates must not run twice, so their results are kept."""
        return (
            self.first < op.serial <= self.last
            and op.definition.kind not in (Kind.SOURCE, Kind.STATE, Kind.CALLBACK)
            and op.outputs[0].block is context.block
        )

    def entry(self, value: Variable) -> Variable:
        """A value from outside. State and plain scalars need no barrier; a key does, or its mask would be kept."""
        source = value.op.type if value.op is not None and value.op.definition.kind is Kind.SOURCE else None
        is_plain = source is not None and source != "random_key" and not value.ndim
        return value if value.primary.persistable or is_plain else BARRIER(value, self.after)

    def record(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        outputs = super().record(op, operands)
        self.copies[op] = outputs[0].op
        return outputs

    def copy(self, op: Op) -> Op:
        missing: dict[Op, None] = {}
        pending = [op]
        while pending:
            wanted = pending.pop()
            if wanted in self.copies or wanted in missing:
                continue
            missing[wanted] = None
            for operand in wanted.inputs:
                if operand.op is not None and self.repeats(operand.op):
                    pending.append(operand.op)
                elif operand not in self.values:
                    self.values[operand] = self.entry(operand)
        self.run(sorted(missing, key=lambda item: item.serial))
        return self.copies[op]


class Recomputation:
    """Checkpoints cut the ops, in the order they were recorded, into segments.

    What follows the last checkpoint is differentiated at once, so it is not repeated.
    """

    def __init__(self, checkpoints: Iterable[Variable]) -> None:
        self.cuts = sorted({-1, *(value.op.serial for value in checkpoints if value.op is not None)})
        self.segment: Segment | None = None

    def differentiate(self, rule: Any, op: Op, cotangents: list[Any], wanted: list[bool]) -> Sequence[Any]:
        """`rule(op, cotangents, wanted)`, with a copy in the op's place where it has one."""
        index = bisect.bisect_left(self.cuts, op.serial)
        if index == len(self.cuts):
            return rule(op, cotangents, wanted)
        if self.segment is None or self.segment.last != self.cuts[index]:
            after = next(cotangent for cotangent in cotangents if cotangent is not None)
            self.segment = Segment(self.cuts[index - 1], self.cuts[index], after)
        if not self.segment.repeats(op):
            return rule(op, cotangents, wanted)
        copy = self.segment.copy(op)
        if not op.blocks:
            return rule(copy, cotangents, wanted)
        # Recording control flow again may reorder its captures, so gradients go back by value and not by position.
        places = {self.segment.values[operand]: i for i, operand in enumerate(op.operands) if wanted[i]}
        grads: list[Any] = [None] * len(wanted)
        for operand, grad in zip(copy.operands, rule(copy, cotangents, [x in places for x in copy.operands])):
            if grad is not None and operand in places:
                place = places[operand]
                grads[place] = grad if grads[place] is None else grads[place] + grad
        return grads
