"""Replacing composite ops by their bodies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import staticgraph.ops  # noqa: F401  (fills the registry)
from staticgraph.autodiff.backward import as_list
from staticgraph.autodiff.composite import DEFINED_NAMES, expand_composite
from staticgraph.ir.collector import without_collection
from staticgraph.ir.graph import Block, Op, Origin
from staticgraph.ir.program import Program
from staticgraph.ir.scopes import COMPOSITE, Level, levels_of, with_levels
from staticgraph.ops.expansion import expand
from staticgraph.ops.registry import REGISTRY, OpDef, lookup
from staticgraph.passes.rewriter.rebuild import Rebuild, check_program
from staticgraph.passes.rewriter.recorders import record_here

PRIMITIVES = frozenset(name for name, definition in REGISTRY.items() if definition.body is None)


def _op_types(names: Any, program: Program) -> set[str]:
    known = {*DEFINED_NAMES, *(op.type for block in program.global_block().walk() for op in block.ops)}
    return {name if isinstance(name, str) and name in known else lookup(name).name for name in as_list(names)}


class _Decomposition(Rebuild):
    """Each composite that the user recorded becomes one more level in the scope of its parts, for pictures."""

    def __init__(self, program: Program, is_expanded: Callable[[OpDef], bool]) -> None:
        super().__init__(program, self.expand_users_own)
        self.is_expanded = is_expanded
        self.origins: dict[Op, Origin] = {}
        self.frame(program.global_block(), [])

    def expand_users_own(self, op: Op, inputs: list[Any]) -> list[Any] | None:
        return expand_composite(op, inputs, self.inline) if op.blocks and self.is_expanded(op.definition) else None

    def frame(self, block: Block, outer: list[tuple[int, Level]]) -> None:
        """`outer` has the levels for the composites around the block, each with its position."""
        for op in block.ops:
            levels, frames = list(levels_of(op.origin.scope)), list(outer)
            if self.is_expanded(op.definition) and op.type == op.origin.op_type and op.role != "backward":
                frames.append((len(levels) + len(outer), Level(op.type, COMPOSITE, self.new.fresh_call())))
            for position, level in frames:
                levels.insert(position, level)
            if frames:
                self.origins[op] = op.origin._replace(scope=with_levels(op.origin.scope, levels))
            for inner in op.blocks:
                self.frame(inner, frames)

    def origin(self, op: Op) -> Origin:
        return self.origins.get(op, op.origin)


@without_collection
def decompose(
    program: Program, whitelist: str | Iterable[str] | None = None, blacklist: str | Iterable[str] | None = None
) -> Program:
    """A program with composite ops replaced by `PRIMITIVES`, in sub-blocks and gradients too.

    With a whitelist only those op types are replaced. Those in the blacklist always stay.

    >>> plain = sg.passes.decompose(main, whitelist=["softmax"])
    """
    check_program(program, "decompose")
    chosen, kept = _op_types(whitelist, program), _op_types(blacklist, program)

    def is_expanded(definition: OpDef) -> bool:
        name = definition.name
        return definition.is_composite and name not in kept and (whitelist is None or name in chosen)

    def built_in(definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any], blocks: Sequence[Block]) -> Any:
        """It sees the ops that a body records too."""
        if not blocks and is_expanded(definition):
            return expand(definition, operands, attrs)
        return record_here(definition, operands, attrs, blocks)

    return _Decomposition(program, is_expanded).build(program.global_block().ops, built_in)
