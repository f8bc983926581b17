"""The one way an op happens: it is recorded into a block, or it runs eagerly."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

import staticgraph as sg
from staticgraph.errors import Error, InvalidTypeError, InvalidValueError, user_source
from staticgraph.hints import explain_call
from staticgraph.ir.context import context, current_block, entering, using
from staticgraph.ir.flags import check_flags, flags_of
from staticgraph.ir.graph import Block, Op, Origin, Variable
from staticgraph.ir.value import Value
from staticgraph.ops.inference import blame, infer
from staticgraph.ops.registry import Kind, OpDef, lookup

P = ParamSpec("P")
R = TypeVar("R")
_NESTS = (tuple, list, dict)


class EagerMode(Protocol):
    def apply(self, definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
        """Run an op now. `constant`, `train_mode` and `random_key` come this way too."""

    def to_variable(self, tensor: Any, block: Block) -> Variable:
        """What a Tensor stands for in the program being recorded."""

    def prepare_gradient(self, tensor: Any, block: Block) -> None:
        """The program being recorded is about to be differentiated for a Tensor."""

    def create_slot(self, kind: str, value: Any, name: str | None, stem: str) -> Any:
        """A persistable Tensor that starts as `value`."""


class Hooks:
    eager: EagerMode  # staticgraph.eager sets it


def apply(
    definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any], blocks: Sequence[Block] = ()
) -> list[Any]:
    """The outputs of an op on Values. An absent optional operand is None."""
    if context.rewrite is not None:
        return context.rewrite(definition, operands, attrs, blocks)
    block = current_block()
    if block is None:
        for operand in operands:
            if type(operand) is Variable:
                with using(block=block_of(operands), is_unguarded=True):
                    return apply(definition, operands, attrs, blocks)
        return Hooks.eager.apply(definition, operands, attrs)
    return record(block, definition, operands, attrs, blocks)


def record(
    block: Block, definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any], blocks: Sequence[Block] = ()
) -> list[Variable]:
    local = [None if operand is None else localize(operand, block) for operand in operands]
    specs = infer(definition, local, attrs, blocks)
    origin = context.origin or Origin(user_source(), context.scope, definition.name, context.role)
    outputs = block.add_op(Op(definition, local, attrs, blocks, origin), specs)
    if definition.stops_gradient:
        outputs[0].stop_gradient = True
    elif definition.kind is Kind.STATE:
        slot = outputs[0].alias_of = outputs[0].op.operands[0].primary
        block.program.latest[slot] = outputs[0]
    elif not context.is_grad_enabled:
        for output in outputs:
            output.stop_gradient = True
    return outputs


def resolve(value: Any, block: Block) -> Variable:
    """The variable of the block's program that `value` means here: a counterpart, a slot's latest value."""
    if type(value) is not Variable:
        if not isinstance(value, Value):
            raise InvalidTypeError(f"expected a Variable, got {type(value).__name__}")
        # A Python int of converted code has a Variable of its own.
        value = value.variable if hasattr(type(value), "variable") else Hooks.eager.to_variable(value, block)  # type: ignore[attr-defined]
    program = block.program
    if value.block.program is not program:
        value = program.find(value)
    if value.op is None and context.reads_latest:
        return program.latest.get(value, value)
    return value


def localize(value: Any, block: Block) -> Variable:
    """`value` as a variable of `block`, captured from the blocks around it if need be."""
    variable = resolve(value, block)
    return variable if variable.block is block else capture(variable, block)


def capture(variable: Variable, block: Block) -> Variable:
    if variable.block is block:
        return variable
    if block.parent is None:
        raise InvalidValueError(
            f"{variable.name!r} was made inside a cond, scan or while_loop and is not visible here; return it instead"
        )
    outer = capture(variable, block.parent)
    if outer not in block.captures:
        block.captures[outer] = block.add_argument(outer.spec)
        block.captures[outer].alias_of = outer
    return block.captures[outer]


def block_of(items: Iterable[Any]) -> Block | None:
    """The global block of the Variables among `items`, nests included; of related programs, the latest copy's."""
    found = None
    for item in items:
        if type(item) is Variable:
            block: Block | None = item.block.program.global_block()
        elif isinstance(item, _NESTS):
            block = block_of(item.values() if isinstance(item, dict) else item)
        else:
            continue
        if block is not None and (found is None or block.program.serial > found.program.serial):
            found = block
    return found


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that users call on Values.

    Outside any guard it enters the program of its Variables, so the constants it makes are recorded too.
    Its errors carry its name, an unknown keyword gets a hint, and a `bool` parameter takes only a bool.
    """
    flags = flags_of(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            if flags:
                check_flags(flags, args, kwargs)
            if context.block is None:
                default = current_block()
                block = block_of((*args, *kwargs.values()) if kwargs else args) or default
                if block is not None:
                    with using(block=block, is_unguarded=default is None):
                        return function(*args, **kwargs)
            return function(*args, **kwargs)
        except Error as error:
            raise blame(error, function.__name__)  # noqa: B904
        except TypeError as error:
            explain_call(error, function, args, kwargs)
            raise

    return call


def append_op(block: Block, type: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Op:
    """Attrs may be spelt as the op stores them, or as the arguments of its public function."""
    definition = lookup(type)
    if definition.kind in (Kind.CONTROL, Kind.STATE):
        raise InvalidValueError(f"append_op: record {type!r} through its function, such as sg.cond or sg.assign")
    if block.parent is not None and block is not context.block:
        raise InvalidValueError("append_op: a sub-block is closed once its control-flow op is recorded")
    inputs = [inputs] if isinstance(inputs, Value | str) else inputs
    if not isinstance(inputs, tuple | list) or not isinstance(attrs, Mapping):
        raise InvalidTypeError(
            f"append_op: expected a list of inputs and a dict of attrs, got {inputs!r} and {attrs!r}"
        )
    operands = [block.program.find(item) if isinstance(item, str) else item for item in inputs]
    with entering(block.program, block=block):
        try:
            return record(block, definition, operands, attrs)[0].op
        except (TypeError, ValueError, AttributeError) as error:
            failure = error
        try:
            function = sg.ops.indexing.getitem if type == "getitem" else getattr(sg.ops, type, None)
            if callable(function):
                takes_list = type in ("concat", "stack", "add_n")
                result = function(*([operands] if takes_list else operands), **attrs)
                return (result[0] if isinstance(result, tuple | list) else result).op
        except TypeError as error:
            failure = error
    raise failure if isinstance(failure, Error) else InvalidTypeError(f"{type}: wrong inputs or attrs: {failure}")
