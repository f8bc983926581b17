"""The part of a program that one kind of run needs, before any feed's shape is known."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from staticgraph.errors import InvalidValueError
from staticgraph.ir.dataflow import dependents
from staticgraph.ir.dims import Atom, symbols_in
from staticgraph.ir.graph import Op, Origin, Variable
from staticgraph.ir.program import Program
from staticgraph.ir.value import Value
from staticgraph.ops.edits import settle
from staticgraph.passes.lower.effects import Effects
from staticgraph.passes.public.pruning import live_ops, update_values


@dataclass(eq=False)
class Selection:
    program: Program
    ops: list[Op]
    fetches: list[Variable]
    updates: set[Variable]  # the outputs of the update ops that run
    writes: dict[Variable, Variable]  # each updated slot's value at the end of the run
    declared: list[Variable]  # the data and state that the run reads
    symbols: set[Atom]  # in attrs: the dims that must be known even if no feed that has them is read
    random_origin: Origin | None  # of its first random op, if it has one
    effects: Effects = field(default_factory=Effects)


def select(
    program: Program, fetch_list: Sequence[Any], updates: Any = None, feed: Collection[Value | str] | None = None
) -> Selection:
    """What the fetches and the updates need, and the effects that `feed` is enough for; by default, all of them."""
    settle(program)
    program.make_checks()
    block = program.global_block()
    all_updates = [op.outputs[0] for op in block.ops if op.type == "update"]
    chosen = set(all_updates if updates is None else (program.find(v, "update") for v in update_values(updates)))
    for variable in chosen.difference(all_updates):
        raise InvalidValueError(f"updates: expected what minimize or assign returned, got {variable.name!r}")
    final = {value.primary: value for value in all_updates}
    writes = {value.primary: final[value.primary] for value in all_updates if value in chosen}
    fetches = [program.find(item, "fetch") for item in fetch_list]
    for variable in fetches:
        if variable.block is not block:
            raise InvalidValueError(
                f"the fetch {variable.name!r} is inside a cond, scan or while_loop; return it from there"
            )
    fetches = [final.get(variable, variable) for variable in fetches]
    ops = live_ops(program, [*fetches, *writes.values(), *_effects(program, feed)], chosen)
    read, known = _reads(ops, fetches, chosen), set(program.declared())
    for op in ops:  # an op may have been recorded on the output of one that was removed by hand
        for operand in op.inputs:
            if operand not in known and (op.type != "update" or op.outputs[0] in chosen):
                raise InvalidValueError(f"{op.type} reads {operand.name!r}, which no earlier op defines", op.source)
        known.update(op.outputs)
    for variable in fetches:
        if variable not in known:
            raise InvalidValueError(f"no op of the program computes the fetch {variable.name!r}")
    nested = _with_inner_ops(ops)
    return Selection(
        program, ops, fetches, chosen, writes,
        declared=[variable for variable in program.declared() if variable in read],
        symbols=_symbols(nested),
        random_origin=next((op.origin for op in nested if op.type == "random_key"), None),
    )  # fmt: skip


def _with_inner_ops(ops: list[Op]) -> list[Op]:
    return [*ops, *(inner for op in ops for child in op.blocks for block in child.walk() for inner in block.ops)]


def _symbols(ops: list[Op]) -> set[Atom]:
    return {atom for op in ops if op.attrs for atom in symbols_in(tuple(op.attrs.values()))}


def _effects(program: Program, feed: Collection[Value | str] | None) -> list[Variable]:
    """An output of each op that has effects, unless it needs a feed that is not given, or the size of one."""
    ops = program.global_block().ops
    effects = [op.outputs[0] for op in ops if op.has_effects]
    if not effects or feed is None:
        return effects
    given = {program.variables.get(key) if isinstance(key, str) else program.find(key, "feed") for key in feed}
    missing = [x for x in program.declared() if x.kind == "data" and x not in given]
    unknown = {atom for x in missing for atom in symbols_in(x.shape)}
    unknown -= {atom for x in given if x is not None for atom in symbols_in(x.shape)}
    missing += [y for op in ops if unknown & _symbols(_with_inner_ops([op])) for y in op.outputs]
    blocked = dependents(ops, missing)
    return [effect for effect in effects if effect not in blocked]


def _reads(ops: list[Op], fetches: list[Variable], chosen: set[Variable]) -> set[Variable]:
    """Every value that is looked at. An update that runs does not look at the value it replaces."""
    read = set(fetches)
    for op in reversed(ops):
        if op.type != "update":
            read.update(op.operands)
        elif op.outputs[0] in chosen:
            read.add(op.operands[1])
        elif op.outputs[0] in read:
            read.add(op.operands[0])
    return read
