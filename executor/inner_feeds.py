"""Feeding a value that the program would otherwise compute."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from staticgraph.errors import InvalidValueError, UnknownNameError
from staticgraph.ir.graph import Variable
from staticgraph.ir.program import Program


def with_inner_feeds(program: Program, keys: Iterable[Any]) -> Program:
    """The program, or a copy in which each fed result is a `data` of that name, read wherever the result was."""
    fed = [program.variables.get(key) if isinstance(key, str) else program.find(key, "feed") for key in keys]
    results = [variable for variable in fed if variable is not None and variable.kind != "data"]
    if not results:
        return program
    for variable in results:
        _check_feedable(variable)
    copy = program.clone()
    block = copy.global_block()
    replacements = {}
    for old in dict.fromkeys(copy.find(variable) for variable in results):
        name, other_names = old.name, [name for name, variable in block.vars.items() if variable is old]
        old.rename(copy.fresh_name(f"{name}.unfed"))
        replacements[old] = new = Variable(block, name, old.spec, "data")
        for other in other_names:
            new.add_name(other)
    block.replace_uses(replacements)
    return copy


def _check_feedable(variable: Variable) -> None:
    if variable.block.parent is not None:
        raise InvalidValueError(
            f"the feed {variable.name!r} is inside a cond, scan or while_loop, where none can be fed"
        )
    if (slot := variable.primary).persistable:
        raise UnknownNameError(
            f"the {slot.kind} {slot.name!r} is not fed; write it with exe.scope[{slot.name!r}] = array"
        )
