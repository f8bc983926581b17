"""Recording a function as a sub-block, and replaying recorded ops through the builder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from staticgraph.ir.context import context, using
from staticgraph.ir.dtypes import is_differentiable
from staticgraph.ir.graph import Block, Op, Variable, serials
from staticgraph.ir.value import Spec
from staticgraph.ops.apply import apply, capture, localize
from staticgraph.ops.elementwise import ASSIGN, STOP_GRADIENT


def trace(function: Callable[..., Sequence[Any]], specs: Iterable[Spec], is_loop: bool = False) -> Block:
    """A sub-block of the current one that holds what `function` records on arguments of these types."""
    parent = context.block
    assert parent is not None
    block = Block(parent.program, parent, is_loop)
    arguments = [block.add_argument(spec) for spec in specs]
    try:
        with using(block=block):
            block.outputs = [localize(output, block) for output in function(*arguments)]
    except BaseException:
        block.discard()
        raise
    return block


def close(*blocks: Block) -> list[Variable]:
    """Give the blocks of one op the same trailing arguments, and return the outer variables to pass for them."""
    outer: dict[Variable, None] = {}
    for block in blocks:
        used = {operand for op in block.ops for operand in op.operands}.union(block.outputs)
        outer.update((variable, None) for variable, argument in block.captures.items() if argument in used)
    for block in blocks:
        own = [argument for argument in block.inputs if argument.alias_of is None]
        block.inputs = own + [capture(variable, block) for variable in outer]
        block.forget(argument for variable, argument in block.captures.items() if variable not in outer)
        for argument in block.inputs:
            argument.alias_of = None
        block.captures = {}
    return list(outer)


class Replay:
    """Records ops again on other operands, wherever the context points. `values` maps old variables to new."""

    repeats_effects = True  # not in a copy that runs beside the original, as a gradient's does

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {None: None}

    def inline(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """The outputs of a closed block on these arguments."""
        for old, new in zip(block.inputs, arguments, strict=True):
            self.values[old] = STOP_GRADIENT(new) if old.stop_gradient else new
        self.run(block.ops)
        return [self.values[output] for output in block.outputs]

    def run(self, ops: Iterable[Op]) -> None:
        with using(origin=context.origin, reads_latest=False):
            for op in ops:
                context.origin = self.origin(op)
                first = next(serials)
                outputs = self.record(op, [self.values[operand] for operand in op.operands])
                for old, new in zip(op.outputs, outputs):
                    self.values[old] = self.adopt(old, new, is_fresh=getattr(new, "serial", -1) > first)

    def origin(self, op: Op) -> Any:
        return op.origin

    def attrs(self, op: Op) -> Mapping[str, Any]:
        return op.attrs

    def record(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if op.definition.has_effect and not self.repeats_effects:
            return [ASSIGN(operands[0])]
        if op.blocks:
            return op.definition.rebuild(op, operands, self.attrs(op), self.inline)
        return apply(op.definition, operands, self.attrs(op))

    def adopt(self, old: Variable, new: Any, is_fresh: bool) -> Any:
        """What stands for `old` from here on: `new`, passing gradients just as `old` did."""
        if new.stop_gradient != old.stop_gradient and is_differentiable(new.dtype):
            new = new if is_fresh else ASSIGN(new)
            new.stop_gradient = old.stop_gradient
        return new
