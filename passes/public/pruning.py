"""Keeping only what some values depend on."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from staticgraph.autodiff.backward import as_list
from staticgraph.ir.collector import without_collection
from staticgraph.ir.dataflow import live
from staticgraph.ir.graph import Op, Variable
from staticgraph.ir.program import Program
from staticgraph.ops.state import UPDATE
from staticgraph.passes.rewriter.rebuild import Rebuild, check_program


def live_ops(program: Program, roots: Iterable[Variable], updates: Collection[Variable] | None = None) -> list[Op]:
    """The ops that the roots depend on. An update not among `updates` only passes its slot's previous value on."""

    def reads(op: Op) -> list[Variable]:
        is_skipped = updates is not None and op.definition is UPDATE and op.outputs[0] not in updates
        return op.operands[:1] if is_skipped else op.operands

    return live(program.global_block().ops, roots, reads).ops


def update_values(items: Any) -> list[Any]:
    """The Variables in what `minimize` or `assign` returned, or in a list of those."""
    if hasattr(items, "updates"):
        return update_values(items.updates)
    return [v for item in items for v in update_values(item)] if isinstance(items, list | tuple | set) else [items]


@without_collection
def prune(program: Program, targets: Any) -> Program:
    """A program with only the ops that the targets depend on.

    A target is a Variable, a name or what `minimize` returned. A parameter stands for its value at the end of a run.

    >>> forward_only = sg.passes.prune(main, [logits])
    """
    rebuild = Rebuild(check_program(program, "prune"))
    roots = [program.find(target, "target") for target in update_values(as_list([targets]))]
    return rebuild.build(live_ops(program, [program.latest.get(root, root) for root in roots]))
