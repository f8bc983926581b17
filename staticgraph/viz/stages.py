"""The forms that a program takes between being recorded and being run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.autodiff.backward import as_list
from staticgraph.errors import InvalidValueError, UnknownNameError, suggest
from staticgraph.executor import Executor
from staticgraph.executor.profiling import Site
from staticgraph.ir import dims
from staticgraph.ir.graph import Op, Variable
from staticgraph.ir.nests import flatten
from staticgraph.ir.program import Program
from staticgraph.ir.value import Refs
from staticgraph.ops.registry import Kind
from staticgraph.passes import decompose
from staticgraph.passes.lower.selection import select
from staticgraph.passes.public.pruning import live_ops

Feed = Mapping[Any, Any]  # arrays by Variable or name
STAGES = ("built", "forward", "backward", "decomposed", "kernels")
DEFAULT_SIZE = 8
_ROLES_KEPT = {"forward": ("forward",), "backward": ("forward", "backward")}


def check_stage(stage: str, caller: str) -> None:
    if stage not in STAGES:
        raise InvalidValueError(f"{caller}: expected a stage among {', '.join(STAGES)}, got {stage!r}")


def ops_at(program: Program, stage: str, fetch_list: Refs | None) -> tuple[Program, list[Op]]:
    """The program at any stage but the kernels, and those of its top-level ops that belong to the stage."""
    if stage == "decomposed":
        program = decompose(program)
    ops = (
        list(program.global_block().ops) if fetch_list is None else select(program, flatten(as_list(fetch_list))[0]).ops
    )
    if stage in _ROLES_KEPT:
        ops = live_ops(program, (output for op in ops if op.role in _ROLES_KEPT[stage] for output in op.outputs))
    return program, ops


def declared_for(program: Program, ops: Sequence[Op]) -> list[Variable]:
    """The feeds and slots that the ops read, or all of them for a whole program."""
    if len(ops) == len(program.global_block().ops):
        return program.declared()
    read = {operand for op in ops for operand in op.operands}
    return [variable for variable in program.declared() if variable in read]


def default_fetches(program: Program) -> list[Variable]:
    """The results that nothing but a gradient or an optimizer reads: a loss, a prediction."""
    ops = program.global_block().ops
    read = {operand for op in ops for operand in op.operands}
    read_forward = {operand for op in ops if op.role == "forward" for operand in op.operands}
    trains = any(op.role == "optimize" for op in ops)
    fetches = []
    for op in ops:
        if op.type == "update" or op.definition.kind is Kind.SOURCE:
            continue
        if op.role == "forward" and read_forward.isdisjoint(op.outputs):
            fetches += [output for output in op.outputs if output not in read] or op.outputs[:1]
        elif op.role == "backward" and not trains:
            fetches += [output for output in op.outputs if output not in read and not output.has_generated_name]
    return fetches


def feed_shapes(
    program: Program, sizes: Mapping[str, int], given: Iterable[str] = ()
) -> dict[Variable, tuple[int, ...]]:
    """The shape of each feed, with its dynamic dims taken from `sizes` by name."""
    feeds = [variable for variable in program.declared() if variable.kind == "data"]
    atoms = {atom.arguments[0]: atom for variable in feeds for atom in dims.symbols_in(variable.shape)}
    for name in sizes:
        if name not in atoms:
            hint = suggest(name, atoms) or f"; it has {list(atoms)}"
            raise UnknownNameError(f"the program has no dynamic dim named {name!r}{hint}")
    values = {atom: sizes.get(name, DEFAULT_SIZE) for name, atom in atoms.items()}
    return {variable: dims.substitute(variable.shape, values) for variable in feeds if variable.name not in given}


def kernels_of(program: Program, feed: Feed | None, fetch_list: Refs | None) -> Sequence[Site]:
    """What the native back end makes of a run. Nothing runs, so only the feeds' shapes matter."""
    if feed is None:
        feed = {x.name: np.zeros(shape, x.dtype) for x, shape in feed_shapes(program, {}).items()}
    fetches = default_fetches(program) if fetch_list is None else fetch_list
    return Executor().plan_info(program, feed, fetches).kernels
