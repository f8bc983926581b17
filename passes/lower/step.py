"""A run as a pure function, and what a back end wants of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from staticgraph.ir.extents import Sizes, holds_extents
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.program import Program
from staticgraph.ir.value import Spec
from staticgraph.ops.registry import OpDef
from staticgraph.passes.tuning import Tuning

SEED_FEED = "grad/random/seed"  # int64: whether the user chose a seed, that seed, and a salt for the stream and rank


def random_state_name(program: Program) -> str:
    """The slot that holds a program's fallback seed and its count of runs. No user's name can clash with it."""
    return f"grad/random/{program.stream}"


def sized_op(op: Op, sizes: Sizes) -> Op:
    """An op that has no blocks, as it is at these sizes. Unless that is the op itself, it stands in a new program."""
    values = [*op.inputs, *op.outputs]
    if not holds_extents([*op.attrs.values(), *(value.shape for value in values)]):
        return op
    block = Program().global_block()
    operands = [None if x is None else block.add_argument(sizes(x.spec)) for x in op.operands]
    new = Op(op.definition, operands, {name: sizes(value) for name, value in op.attrs.items()}, (), op.origin)
    block.add_op(new, [sizes(y.spec) for y in op.outputs])
    return new


@dataclass(frozen=True)
class Options:
    passes: Collection[str] = ()  # by their names in the pipeline
    claims: Callable[[OpDef, Sequence[Spec | None], Mapping[str, Any]], bool] | None = None  # composites to keep whole
    threads: int = 1
    tuning: Tuning = Tuning()


@dataclass(eq=False)
class Step:
    """Every size is an int or an `Extent`, and every op is a primitive or a composite that the back end claimed.

    The block's outputs are the fetches, and then the new values of the `written` slots.
    """

    options: Options
    program: Program = field(default_factory=Program)
    feeds: list[Variable] = field(default_factory=list)
    slots: list[Variable] = field(default_factory=list)  # the state that it reads or writes, named as in a Scope
    reads: set[Variable] = field(default_factory=set)  # the slots whose old values it needs
    written: list[Variable] = field(default_factory=list)

    @property
    def block(self) -> Block:
        return self.program.global_block()

    @property
    def results(self) -> Sequence[Variable]:
        return self.block.outputs

    @property
    def fetches(self) -> Sequence[Variable]:
        return self.results[: len(self.results) - len(self.written)]

    @property
    def writes(self) -> Mapping[Variable, Variable]:
        return dict(zip(self.written, self.results[len(self.results) - len(self.written) :]))
