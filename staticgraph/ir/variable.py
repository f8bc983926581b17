"""A value in a program."""

from __future__ import annotations

import contextlib
import itertools
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

import staticgraph as sg
from staticgraph.errors import Error, InvalidTypeError, InvalidValueError
from staticgraph.hints import ValueHints
from staticgraph.ir.names import check_user_name, grad_var_name
from staticgraph.ir.value import Spec, Value

if TYPE_CHECKING:
    from staticgraph.ir.graph import Block, Op

# Everything is numbered as it is made, so serials are never reused and ops sort into a topological order.
serials = itertools.count()


class Variable(Value, ValueHints):
    """A value in a program, written once.

    `kind` is "data" (fed), "parameter" or "state" (kept in a Scope), "argument" (of a sub-block) or "result".
    """

    __slots__ = (
        "block", "shape", "dtype", "kind", "op", "_stops", "serial", "alias_of", "initial", "has_generated_name",
        "is_given", "_name", "__weakref__",
    )  # fmt: skip

    def __init__(self, block: Block, name: str, spec: Spec, kind: str = "result", op: Op | None = None) -> None:
        self.block, self.kind, self.op, self._name = block, kind, op, name
        self.shape, self.dtype = spec
        self._stops = kind in ("data", "state")
        self.serial = next(serials)
        self.alias_of: Variable | None = None  # what an argument captures, or the slot that an update writes
        self.initial: np.ndarray | None = None  # what state starts from when its Scope lacks it
        self.has_generated_name, self.is_given = True, False
        block.vars[name] = block.program.variables[name] = self

    @property
    def name(self) -> str:
        """What feeds, fetches and listings call it. A result can be given another."""
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        if self.kind != "result":
            raise InvalidValueError(f"{self._name!r} is fed or stored by name, so it is named when it is declared")
        if name != self._name:
            self.block.program.relabel(self, self.block.program.check_free(check_user_name(name)))

    @property
    def grad_name(self) -> str:
        """The name of the first gradient that is recorded for this value, by which it can be fetched."""
        return grad_var_name(self.primary.name)

    def rename(self, name: str) -> None:
        program = self.block.program
        del self.block.vars[self._name], program.variables[self._name]
        self._name, self.has_generated_name = name, False
        self.add_name(name)

    def add_name(self, name: str) -> None:
        """Answer to `name` too, as the counterpart of a variable that a pass merged into this one."""
        program = self.block.program
        self.block.vars[name] = program.variables[name] = self
        program.version += 1

    @property
    def stop_gradient(self) -> bool:
        """Whether gradients stop here. Set under the guard of a copy of the program, it is the counterpart's too."""
        return self._stops

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        self._stops = bool(stop)
        program = sg.default_main_program()
        if self.block.program.serial in program.ancestors:
            with contextlib.suppress(Error):  # the copy may lack it
                program.find(self)._stops = self._stops

    @property
    def persistable(self) -> bool:
        """Whether it keeps its value between runs, in a Scope."""
        return self.kind in ("parameter", "state")

    @property
    def trainable(self) -> bool:
        """Whether it is a parameter that gets a gradient. Set it before the backward pass is recorded."""
        return self.kind == "parameter" and not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable

    @property
    def primary(self) -> Variable:
        variable = self
        while variable.alias_of is not None:
            variable = variable.alias_of
        return variable

    @property
    def users(self) -> list[Op]:
        """The ops that read this value, in order. What a branch or loop captures is read by its control-flow op."""
        return list(self.block.users().get(self, ()))

    def __bool__(self) -> NoReturn:
        raise InvalidTypeError(
            f"{self._name!r} has no value until the program runs; branch on it with sg.cond or sg.where"
        )

    def _refuse_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidTypeError(f"{self._name!r} has no value until the program runs; fetch it with Executor.run")

    __array__ = __float__ = __int__ = __index__ = __round__ = _refuse_value

    def __format__(self, format_spec: str) -> str:
        return self._refuse_value() if format_spec else str(self)

    def __reduce__(self) -> Any:
        """Pickled together with its program, it comes back as that copy's variable."""
        return self.block.program.find, (self.name,)

    def __copy__(self) -> Variable:
        return self

    def __deepcopy__(self, memo: Any) -> Variable:
        if self.persistable:  # sharing it would tie the weights of a layer and its copy
            raise InvalidTypeError(
                f"{self._name!r} belongs to a program and cannot be copied; build a second layer, and move the "
                "weights with state_dict and set_state_dict"
            )
        return self

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise InvalidTypeError("a Variable is written once; sg.index_put and sg.where return a changed copy")

    def __repr__(self) -> str:
        return f"Variable({self._name!r}, {self.spec})"
