"""Checking a run's feeds against what the program declares."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import InvalidValueError, UnknownNameError, suggest
from staticgraph.executor.arrays import convert
from staticgraph.ir import dims
from staticgraph.ir.dataflow import dependents
from staticgraph.ir.dims import Atom, Dim, format_shape
from staticgraph.ir.graph import Variable
from staticgraph.passes.lower.selection import Selection
from staticgraph.passes.public.pruning import live_ops


def _sizes_given_by(feed: Variable) -> set[Atom]:
    """The symbols that are a whole dim of a feed. One that is part of a dim, as in `2*n`, comes from another."""
    return {size.atom for size in feed.shape if isinstance(size, Dim) and size.atom is not None}


def _if_only_for_updates(selection: Selection, missing: Sequence[Variable]) -> str:
    """A clause for whoever predicts with a training program, whose updates want the label."""
    program = selection.program
    for_fetches = live_ops(program, selection.fetches, updates=())
    read = {*selection.fetches, *(operand for op in for_fetches if op.type != "update" for operand in op.operands)}
    unread = [variable for variable in missing if variable not in read]
    affected = dependents(selection.ops, unread)
    updates = [value.op for value in selection.writes.values() if value in affected]
    if not selection.fetches or not updates or len(unread) < len(missing):
        return ""
    first = min(updates, key=lambda op: (op.outputs[0].primary.kind != "parameter", op.serial))
    return (
        f". The fetches do not, but the update of {first.outputs[0].primary.name!r}, recorded at {first.source}, does. "
        "To predict, run main.clone(for_test=True), which has no updates and is not in train mode; "
        "or pass updates=[]"
    )


class Feeds:
    """The feeds of one kind of run, in the order the caller gives them."""

    def __init__(self, selection: Selection, keys: Iterable[Any]) -> None:
        program = selection.program
        declared = {variable.name: variable for variable in program.declared() if variable.kind == "data"}
        self.variables: list[Variable] = []
        for key in keys:
            name = key if isinstance(key, str) and key not in program.variables else program.find(key, "feed").name
            if name not in declared:
                hint = suggest(name, declared) or f"; it declares {list(declared)}"
                raise UnknownNameError(f"the program has no feed named {name!r}{hint}")
            self.variables.append(declared[name])
        given = set(self.variables)
        if len(given) < len(self.variables):
            raise InvalidValueError("a feed is given twice, by name and as a Variable")
        missing = [v for v in selection.declared if v.kind == "data" and v not in given]
        known = {atom for variable in [*given, *missing] for atom in _sizes_given_by(variable)}
        needed = selection.symbols.union(*(dims.symbols_in(variable.shape) for variable in given))
        for variable in declared.values():  # needed only for the size of a dim
            if unknown := needed.intersection(_sizes_given_by(variable)) - known:
                missing.append(variable)
                known |= unknown
        if missing:
            needs = ", ".join(f"{variable.name!r} ({variable.spec})" for variable in missing)
            raise UnknownNameError(f"missing feed: this run needs {needs}{_if_only_for_updates(selection, missing)}")
        self.dtypes = [variable.dtype for variable in self.variables]

    def read(self, values: Iterable[Any]) -> list[np.ndarray]:
        arrays = list(values)
        for i, dtype in enumerate(self.dtypes):
            array = arrays[i]
            if type(array) is not np.ndarray or array.dtype is not dtype or not array.flags.carray:
                arrays[i] = convert(array, dtype, f"the feed {self.variables[i].name!r}")
        return arrays

    def bind(self, shapes: Sequence[tuple[int, ...]]) -> dict[Atom, int]:
        """The size of each symbol, once the shapes are found to fit their declarations."""
        sizes: dict[Atom, int] = {}
        witnesses: dict[Atom, str] = {}
        for variable, shape in zip(self.variables, shapes):
            for declared, size in zip(variable.shape, shape):
                atom = declared.atom if isinstance(declared, Dim) else None
                if atom is not None and atom.kind in dims.SYMBOL_KINDS and atom not in sizes:
                    sizes[atom], witnesses[atom] = size, variable.name
        for variable, shape in zip(self.variables, shapes):
            expected = dims.substitute(variable.shape, sizes)
            if expected != shape:
                atoms = [
                    atom
                    for atom in dims.symbols_in(variable.shape)
                    if witnesses.get(atom, variable.name) != variable.name
                ]
                why = "".join(f", with {atom} = {sizes[atom]} as in {witnesses[atom]!r}" for atom in atoms)
                raise InvalidValueError(
                    f"the feed {variable.name!r}: expected shape {format_shape(variable.shape)}{why}, "
                    f"got {format_shape(shape)}"
                )
        return sizes
