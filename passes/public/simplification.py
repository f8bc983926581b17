"""Those of the executor's passes that change no bit, applied to a user's program."""

from __future__ import annotations

from typing import Any

from staticgraph.ir.collector import without_collection
from staticgraph.ir.dtypes import is_differentiable
from staticgraph.ir.graph import Op, Variable
from staticgraph.ir.program import Program
from staticgraph.ops.elementwise import ASSIGN, STOP_GRADIENT
from staticgraph.passes.optimize.algebra import RULES
from staticgraph.passes.optimize.redundancy import fold_constants, share_subexpressions
from staticgraph.passes.rewriter.rebuild import Rebuild, check_program
from staticgraph.passes.rewriter.recorders import applying, chained, record_here


def _keep_copies(op: Op, inputs: list[Any]) -> list[Any] | None:
    """A copy is how a user asks for a value with a gradient of its own, so two are not merged."""
    return record_here(ASSIGN, inputs, {}) if op.definition is ASSIGN else None


class _SimplifyingRebuild(Rebuild):
    def adopt(self, old: Variable, new: Any, is_fresh: bool) -> Any:
        assert old.op is not None
        kept = {new, *(new.op.operands if new.op else ())}
        lost = [x for x in old.op.inputs if x.op and self.values[x] not in kept]
        if old.stop_gradient and not new.stop_gradient and is_differentiable(old.dtype):
            (new,) = record_here(STOP_GRADIENT, [new], {})  # a flag would bind all who share the value
        elif new.op is None or (new.alias_of is not None and old.alias_of is None):
            (new,) = record_here(ASSIGN, [new], {})
        elif not is_fresh:
            lost += [old] if any(new is self.values[x] for x in old.op.inputs) else [old, new]
        self.new.bypassed.update(variable.name for variable in lost)
        return self.keep_name(old, new)


@without_collection
def simplify(program: Program) -> Program:
    """A program that computes equal subexpressions once, folds constants and skips ops that change nothing.

    Results keep their bits, and parameters and data their gradients. An intermediate value that was merged
    or bypassed can still be fetched, but asking for its own gradient is an error.

    >>> smaller = sg.passes.simplify(main)
    """
    old = check_program(program, "simplify").global_block()
    rebuild = _SimplifyingRebuild(program, _keep_copies)
    new = rebuild.build(old.ops, chained([share_subexpressions, applying(RULES), fold_constants]))
    numbers = set(old.shared.values())
    new.global_block().remove_unused(rebuild.values[y] for op in old.ops for y in op.outputs if y not in numbers)
    return new
