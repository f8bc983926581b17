"""Ops and blocks, and through this module the Variables between them."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import staticgraph as sg
from staticgraph.errors import InvalidValueError, Source, UnknownNameError, suggest
from staticgraph.ir.dataflow import live
from staticgraph.ir.tracked import TrackedDict, TrackedList
from staticgraph.ir.value import Spec
from staticgraph.ir.variable import Variable as Variable
from staticgraph.ir.variable import serials as serials

if TYPE_CHECKING:
    from staticgraph.ir.program import Program

MAX_BLOCK_DEPTH = 24


class Allowance(threading.local):
    """How many more values this thread may record. `verify` bounds it, as an attr may say how long a body loops."""

    values: float = math.inf


allowance = Allowance()


class Origin(NamedTuple):
    """Where an op came from. Gradient ops and the parts of a composite inherit it."""

    source: Source
    scope: str
    op_type: str  # of the op that the user recorded
    role: str = "forward"
    order: int = 0  # how many times that op has been differentiated


class Derivative(NamedTuple):
    """What `order` calls of `gradients` for `x` make of `of`."""

    of: Variable
    x: Variable
    order: int


class Op:
    """One operation. Its `operands`, `inputs` and `attrs` may be edited by hand; docs/passes.md says how."""

    __slots__ = ("definition", "_operands", "outputs", "_attrs", "blocks", "block", "origin", "serial")
    block: Block  # the one that holds it

    def __init__(
        self,
        definition: Any,
        operands: Iterable[Any],
        attrs: Mapping[str, Any],
        blocks: Sequence[Block],
        origin: Origin,
    ) -> None:
        self.definition, self.blocks, self.origin = definition, tuple(blocks), origin
        self._operands: TrackedList[Any] = TrackedList(operands, self, "operands")
        self._attrs = TrackedDict(attrs, self, "attrs")
        self.outputs: list[Variable] = []
        self.serial = next(serials)
        for block in blocks:
            block.op = self

    @property
    def type(self) -> str:
        """The name of the op, such as `matmul`."""
        return self.definition.name

    @property
    def operands(self) -> list[Any]:
        """The inputs by position, with None for an absent optional one."""
        return self._operands

    @operands.setter
    def operands(self, operands: Iterable[Variable | None]) -> None:
        sg.ops.edits.set_operands(self, operands)

    @property
    def inputs(self) -> list[Variable]:
        """The operands that are present."""
        for operand in self._operands:
            if operand is None:
                return TrackedList([present for present in self._operands if present is not None], self, "inputs")
        return self._operands

    @inputs.setter
    def inputs(self, inputs: Iterable[Variable]) -> None:
        sg.ops.edits.set_inputs(self, inputs)

    @property
    def attrs(self) -> dict[str, Any]:
        """The op's settings, such as `axis`."""
        return self._attrs

    @attrs.setter
    def attrs(self, attrs: Mapping[str, Any]) -> None:
        sg.ops.edits.set_attrs(self, attrs)

    @property
    def visible_blocks(self) -> tuple[Block, ...]:
        """Its sub-blocks, unless it is a user's composite, whose body shows only once it is decomposed."""
        return () if self.definition.is_composite else self.blocks

    @property
    def has_effects(self) -> bool:
        """Whether it is an op such as `Print`, or holds one."""
        return self.definition.has_effect or any(op.has_effects for block in self.blocks for op in block.ops)

    def restate(self, operands: Iterable[Any], attrs: Mapping[str, Any] | None = None) -> None:
        """A pass's edit: unlike one made by hand, it is trusted."""
        self._operands.store(operands)
        if attrs is not None:
            self._attrs.store(attrs)
        self.block.program.version += 1

    @property
    def role(self) -> str:
        """Whether it is a "forward", "backward" or "optimize" op of a training step."""
        return self.origin.role

    @property
    def source(self) -> Source:
        """The user's line that recorded it, as `file:line`."""
        return self.origin.source

    def __repr__(self) -> str:
        from staticgraph.ir.printing import format_op

        return format_op(self)


class Block:
    """A list of ops. A sub-block is closed: it reads only its `inputs`, and its op gets its `outputs`."""

    def __init__(self, program: Program, parent: Block | None = None, is_loop: bool = False) -> None:
        self.program, self.parent, self.is_loop = program, parent, is_loop
        self.depth: int = 0 if parent is None else parent.depth + 1
        if self.depth > MAX_BLOCK_DEPTH:
            raise InvalidValueError(f"control flow may nest {MAX_BLOCK_DEPTH} deep, and this is deeper")
        self.op: Op | None = None  # the one that holds a sub-block, once it is closed
        self._ops: TrackedList[Op] = TrackedList((), self, "ops")
        self._inputs: TrackedList[Variable] = TrackedList((), self, "inputs")
        self._outputs: TrackedList[Variable] = TrackedList((), self, "outputs")
        self.vars: dict[str, Variable] = {}
        self.captures: dict[Variable, Variable] = {}  # from the parent's variable to this block's argument
        self.shared: dict[Any, Variable] = {}  # scalar constants, recorded once for all their uses
        self.tangent_ops: dict[Any, Op] = {}  # the inner ops of derivatives, which later ones may reuse
        self.derivatives: dict[Variable, Derivative] = {}  # the results of `gradients` in one coordinate
        self._users: tuple[int, dict[Variable, list[Op]]] = (-1, {})

    @property
    def ops(self) -> list[Op]:
        """In the order in which they run."""
        return self._ops

    @ops.setter
    def ops(self, ops: Iterable[Op]) -> None:
        sg.ops.edits.set_ops(self, ops)

    @property
    def inputs(self) -> list[Variable]:
        """A sub-block's arguments. In a loop, the first is the iteration's index."""
        return self._inputs

    @inputs.setter
    def inputs(self, inputs: list[Variable]) -> None:
        (Block.set_interface if self.op is None else sg.ops.edits.set_interface)(self, inputs, self._outputs)

    @property
    def outputs(self) -> list[Variable]:
        """What a sub-block gives its op."""
        return self._outputs

    @outputs.setter
    def outputs(self, outputs: list[Variable]) -> None:
        (Block.set_interface if self.op is None else sg.ops.edits.set_interface)(self, self._inputs, outputs)

    @property
    def idx(self) -> int:
        return self.program.block_indices().get(self, -1)

    @property
    def parent_idx(self) -> int:
        return -1 if self.parent is None else self.parent.idx

    def has_var(self, name: str) -> bool:
        """Whether the block has a variable of this name."""
        return name in self.vars

    def var(self, name: str) -> Variable:
        """The block's variable of this name."""
        if name not in self.vars:
            raise UnknownNameError(f"the block has no variable {name!r}{suggest(name, self.vars)}")
        return self.vars[name]

    def append_op(self, type: str, inputs: Sequence[Any], attrs: Mapping[str, Any] | None = None) -> Op:
        """Record an op by its type, as in `block.append_op("softmax", [x], {"axis": 0})`."""
        return sg.ops.apply.append_op(self, type, inputs, {} if attrs is None else attrs)

    def add_op(self, op: Op, specs: Iterable[Spec]) -> list[Variable]:
        """Append a checked op, and give it outputs of these types."""
        op.block = self
        self._ops.push(op)
        return [self.add_output(op, spec) for spec in specs]

    def add_output(self, op: Op, spec: Spec) -> Variable:
        allowance.values -= 1
        if allowance.values < 0:
            raise InvalidValueError("it expands into too many ops")
        program, scope = self.program, op.origin.scope
        output = Variable(self, program.fresh_name(f"{scope}/{op.type}" if scope else op.type), spec, "result", op)
        op.outputs.append(output)
        program.version += 1
        return output

    def add_argument(self, spec: Spec) -> Variable:
        argument = Variable(self, self.program.fresh_name("arg"), spec, "argument")
        self._inputs.push(argument)
        return argument

    def set_ops(self, ops: Iterable[Op], start: int = 0) -> None:
        """A pass's edit of the ops from position `start` on: unlike one made by hand, it is trusted."""
        self._ops.store(ops, start)
        self.program.version += 1

    def set_interface(self, inputs: Iterable[Variable], outputs: Iterable[Variable]) -> None:
        """A pass's edit of the arguments and results."""
        self._inputs.store(inputs)
        self._outputs.store(outputs)
        self.program.version += 1

    def replace_uses(self, replacements: Mapping[Variable, Variable], start: int = 0) -> None:
        """A pass's edit: the ops from position `start` on, and the block's outputs, read other values."""
        for op in self._ops[start:]:
            if not replacements.keys().isdisjoint(op.operands):
                op.restate([replacements.get(operand, operand) for operand in op.operands])
        self.set_interface(self._inputs, [replacements.get(output, output) for output in self._outputs])

    def users(self) -> Mapping[Variable, list[Op]]:
        """The ops that read each value."""
        if self._users[0] != self.program.version:
            found: dict[Variable, list[Op]] = {}
            for op in self._ops:
                for operand in dict.fromkeys(op.operands):
                    found.setdefault(operand, []).append(op)
            self._users = (self.program.version, found)
        return self._users[1]

    def is_within(self, outer: Block) -> bool:
        block: Block | None = self
        while block is not None and block is not outer:
            block = block.parent
        return block is outer

    def walk(self, only_visible: bool = False) -> Iterator[Block]:
        """This block and all the blocks inside it."""
        yield self
        for op in self._ops:
            if op.blocks:
                for block in op.visible_blocks if only_visible else op.blocks:
                    yield from block.walk(only_visible)

    def forget(self, variables: Iterable[Variable]) -> None:
        """Drop the names of variables that are gone."""
        for variable in variables:
            self.vars.pop(variable.name, None)
            self.program.variables.pop(variable.name, None)
        self.program.version += 1

    def remove_unused(self, roots: Iterable[Variable], start: int = 0) -> None:
        """Drop the ops from position `start` on that no root depends on, nor any effect."""
        ops = self._ops[start:]
        kept, values = live(ops, roots)
        if len(kept) < len(ops) and (effects := [op for op in set(ops).difference(kept) if op.has_effects]):
            kept = live(ops, [*values, *(op.outputs[0] for op in effects)]).ops
        if len(kept) < len(ops):
            for op in set(ops).difference(kept):
                self.forget(op.outputs)
                for block in op.blocks:
                    block.discard()
            self.set_ops(kept, start)

    def discard(self) -> None:
        """Drop the names of a sub-block that no op keeps."""
        for block in self.walk():
            block.forget(list(block.vars.values()))

    def __str__(self) -> str:
        from staticgraph.ir.printing import format_block

        return "\n".join(format_block(self))
