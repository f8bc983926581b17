"""Where an optimizer keeps its rate, step count and moments: in a program's slots, or in eager Tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from staticgraph.errors import InvalidStateError, InvalidTypeError
from staticgraph.executor.scope import Scope
from staticgraph.ir.context import default_main_program, startup_of
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Spec
from staticgraph.ops.state import create_state, declare


def require_scope(scope: Any, caller: str) -> Scope:
    if scope is None:
        raise InvalidStateError(f"{caller}: the state of a program's optimizer lives in a Scope; pass scope=exe.scope")
    if not isinstance(scope, Scope):
        raise InvalidTypeError(f"{caller}: expected a Scope, such as exe.scope, got {type(scope).__name__}")
    return scope


class ProgramState:
    """The state for one set of parameters, in the programs that share a startup program.

    A slot is named `<parameter>.<optimizer>_<n>.<what>`, with the scalars under the first parameter. So names do
    not depend on what else was recorded, and differ between models that differ in their parameters' names.
    """

    def __init__(self, kind: str, parameters: Sequence[Variable]) -> None:
        main = default_main_program()
        taken = {v.name.rpartition(".")[0] for program in (main, startup_of(main)) for v in program.declared()}
        labels = (f"{kind}_{n}" for n in itertools.count())
        self.label = next(label for label in labels if all(f"{p.name}.{label}" not in taken for p in parameters))
        self.first = parameters[0].name
        self.slots: dict[tuple[str | None, str], Variable] = {}

    def slot(self, parameter: Any, what: str, spec: Spec, initial: Any) -> Any:
        main, owner = default_main_program(), None if parameter is None else parameter.name
        name = f"{owner or self.first}.{self.label}.{what}"
        known = self.slots.get((owner, what))
        if known is None:
            slot = self.slots[owner, what] = create_state(name, spec.shape, spec.dtype, initial)
            startup_of(main).variables[name].has_generated_name = True
        elif name in main.variables:
            return main.variables[name]
        else:
            slot = declare(main, name, spec, "state")
            slot.initial = known.initial
        slot.has_generated_name = True
        return slot

    def read(self, what: str, scope: Any, caller: str) -> Any:
        slot, scope = self.slots[None, what], require_scope(scope, caller)
        return (scope[slot] if slot in scope else slot.initial).item()  # type: ignore[union-attr]
