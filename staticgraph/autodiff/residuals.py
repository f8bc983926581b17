"""What the gradient of a branch or loop reads from the forward op, instead of computing it again.

The backward block starts as a copy of the forward one with its gradient after it. A saved value then becomes one more,
ordinary output of the forward op, so the next order flows through it, and the copies that nothing needs are dropped.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from staticgraph.ir import dims
from staticgraph.ir.context import context, using
from staticgraph.ir.dataflow import position_of
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.apply import localize
from staticgraph.ops.control_ops import COND, SCAN, stack_in_scan
from staticgraph.ops.creation import zeros_like
from staticgraph.ops.tracing import Replay

_TYPICAL_SIZE = 1000  # of a dynamic dim, for comparing sizes
_MIN_ARRAY_SIZE = 64  # a smaller one is saved whole, in one copy


class Recompute(Replay):
    """Replays a forward block as part of a gradient."""

    repeats_effects = False

    def __init__(self) -> None:
        super().__init__()
        self.copied: dict[Op, tuple[Op, int]] = {}  # for each new op with blocks: the old, and how many outputs it had

    def origin(self, op: Op) -> Any:
        assert context.origin is not None
        return op.origin._replace(role=context.origin.role, order=context.origin.order)

    def record(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        outputs = super().record(op, operands)
        if op.blocks and getattr(outputs[0], "op", None) is not None:
            self.copied[outputs[0].op] = (op, len(outputs))
        return outputs


def export(op: Op, value: Variable) -> Variable:
    """The output of a scan or cond that gives a value of its block. It is added when first needed."""
    first = op.attrs["num_carry"] if op.definition is SCAN else 0
    for result, output in zip(value.block.outputs[first:], op.outputs[first:]):
        if result is value and output.has_generated_name and not output.stop_gradient:
            return output
    if op.definition is SCAN:
        return stack_in_scan(op, value)
    for block in op.blocks:
        with using(block=block, origin=op.origin):
            result = value if block is value.block else localize(zeros_like(value), block)
        block.set_interface(block.inputs, [*block.outputs, result])
    return op.block.add_output(op, value.spec)


def _typical_size(value: Variable) -> int:
    return dims.substitute(value.size, dict.fromkeys(dims.symbols_in(value.shape), _TYPICAL_SIZE))


class Residuals:
    """Chooses among the copies in a backward block that gives `results`."""

    def __init__(self, replay: Recompute, forward: Block, body: Block, results: Iterable[Variable]) -> None:
        self.replay, self.body, self.results = replay, body, list(results)
        self.originals: dict[Variable, Variable] = {}
        for block in forward.walk():
            # An argument that stands for a captured value has no copy of its own.
            own = block.inputs[: 1 + block.op.attrs["num_carry"]] if block.op and block.op.definition is SCAN else []
            for old in [*own, *(y for op in block.ops for y in op.outputs if not y.stop_gradient)]:
                if old in replay.values:
                    self.originals.setdefault(replay.values[old], old)

    def needed(self, candidates: Iterable[Variable]) -> set[Variable]:
        """All that the results would still read, if those were saved."""
        saved, values = set(candidates), set(self.results)
        for op in reversed(self.body.ops):
            if any(y in values and y not in saved for y in op.outputs):
                values.update(op.inputs)
        return values

    def instead_of(self, array: Variable, others: Iterable[Variable]) -> list[Variable]:
        """The small values that are read off a large array, if saving those makes the array itself unneeded."""
        size, large, small = _typical_size(array), {array}, []
        if size < _MIN_ARRAY_SIZE:
            return []
        for op in self.body.ops:
            for y in op.outputs if not large.isdisjoint(op.operands) else ():
                if 2 * _typical_size(y) <= size and self.has_original(y):
                    small.append(y)
                else:
                    large.add(y)
        needed = self.needed([*small, *(value for value in others if value is not array)])
        small = [value for value in small if value in needed]
        return small if array not in needed and sum(map(_typical_size, small)) < size else []

    def has_original(self, copy: Variable) -> bool:
        return copy in self.originals or ((inner := self._exported(copy)) is not None and self.has_original(inner))

    def original(self, copy: Variable) -> Variable:
        """The forward block's value. What an inner op's gradient asked of that op's copy, the op now gives too."""
        if copy not in self.originals:
            inner = self._exported(copy)
            assert inner is not None and copy.op is not None
            self.originals[copy] = export(self.replay.copied[copy.op][0], self.original(inner))
        return self.originals[copy]

    def _exported(self, copy: Variable) -> Variable | None:
        """The inner value that an added output of a copied scan or cond gives."""
        op = copy.op
        if op is None or op not in self.replay.copied or op.definition not in (SCAN, COND):
            return None
        place = position_of(copy, op.outputs)
        if place < self.replay.copied[op][1]:
            return None
        inner = (block.outputs[place] for block in op.blocks)
        return next((value for value in inner if self.has_original(value)), None)
