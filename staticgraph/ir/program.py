"""The Program: a global block, the names in it, and what a run needs besides feeds."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import staticgraph as sg
from staticgraph.errors import InvalidTypeError, InvalidValueError, OutOfRangeError, Source, UnknownNameError, suggest
from staticgraph.hints import hint_busy_class
from staticgraph.ir.collector import without_collection
from staticgraph.ir.dataflow import live
from staticgraph.ir.flags import checks_flags
from staticgraph.ir.graph import Block, Op, Variable, serials
from staticgraph.ir.seeds import check_seed
from staticgraph.ir.value import Refs, Value

MAX_NODES = 60  # a picture of more is folded


class Program:
    """A static graph. Ops are recorded into it under `program_guard`, and an Executor runs it."""

    def __init__(self) -> None:
        self.serial = next(serials)
        self.version = 0  # moves with every change
        self.variables: dict[str, Variable] = {}  # of all blocks
        self.name_counts: dict[str, int] = {}
        self.latest: dict[Variable, Variable] = {}  # the current value of each slot that has been updated
        self.startup: Program | None = None
        self.training = True
        self.stream = "main"  # which random counter its runs advance
        self.recorded_seed: int | None = None  # what `seed(n)` was when it first needed one
        self.entropy = int.from_bytes(os.urandom(8), "little", signed=True)  # the seed when there is no other
        self.family = self.serial  # shared with clones and the results of passes
        self.ancestors: dict[int, int] = {}  # each one's serial, and the first variable serial it did not pass on
        self.relabelled: list[tuple[int, str, str]] = []  # when, from what and to what; an ancestor's come first
        self.bypassed: set[str] = set()  # results whose own gradient `simplify` has made meaningless
        self.edited: dict[Op | Block, None] = {}  # by hand, since the program was last checked
        self.minimized: dict[str, dict[str, Source]] = {}  # where, by the names of the loss and of the parameter
        self.checks: dict[Hashable, Callable[[], None] | None] = {}  # for the next run to make; None once it has
        self._random_seed: int | None = None
        self._global_block = Block(self)
        self._indices: tuple[int, dict[Block, int]] = (-1, {})

    @property
    def random_seed(self) -> int | None:
        """The seed of this program's random ops. It overrides `seed(n)`."""
        return self._random_seed

    @random_seed.setter
    def random_seed(self, seed: int | None) -> None:
        self._random_seed = None if seed is None else check_seed(seed)
        self.version += 1

    def global_block(self) -> Block:
        """The outermost block, which holds the data, the state and the top-level ops."""
        return self._global_block

    def block_indices(self) -> dict[Block, int]:
        if self._indices[0] != self.version:
            blocks = self._global_block.walk(only_visible=True)
            self._indices = (self.version, {block: i for i, block in enumerate(blocks)})
        return self._indices[1]

    @property
    def blocks(self) -> list[Block]:
        """The global block, and then those of its branches and loops."""
        return list(self.block_indices())

    def block(self, index: int) -> Block:
        """The block at this position of `blocks`."""
        if not isinstance(index, numbers.Integral):
            raise InvalidTypeError(f"block: expected an int, got {index!r}")
        blocks = self.blocks
        if not -len(blocks) <= index < len(blocks):
            raise OutOfRangeError(f"the program has {len(blocks)} blocks, got index {index}")
        return blocks[index]

    def list_vars(self) -> list[Variable]:
        """The variables of all the blocks."""
        return list(dict.fromkeys(variable for block in self.blocks for variable in block.vars.values()))

    def declared(self) -> list[Variable]:
        """The data, parameters and other state."""
        return [variable for variable in dict.fromkeys(self._global_block.vars.values()) if variable.op is None]

    def all_parameters(self) -> list[Variable]:
        """The parameters, frozen ones included, in the order in which they were made."""
        return [variable for variable in self.declared() if variable.kind == "parameter"]

    def fresh_name(self, stem: str) -> str:
        """`stem_0`, `stem_1` and so on. The counts are per program, so building a model again repeats its names."""
        while True:
            count = self.name_counts.get(stem, 0)
            self.name_counts[stem] = count + 1
            if (name := f"{stem}_{count}") not in self.variables:
                return name

    def fresh_call(self) -> int:
        """A number that tells one call of a layer from the others."""
        self.name_counts["<call>"] = count = self.name_counts.get("<call>", 0) + 1
        return count

    def check_free(self, name: str) -> str:
        """Make sure that nothing has this name. A result that got it by chance gives it up."""
        holder = self.variables.get(name)
        if holder is not None:
            if holder.persistable or not holder.has_generated_name or holder.name != name:
                raise InvalidValueError(f"the program already has a variable named {name!r}")
            self.relabel(holder, self.fresh_name(name))
        return name

    def relabel(self, variable: Variable, name: str) -> None:
        """Rename a variable that may have counterparts. They are found by name, so the change is remembered."""
        self.relabelled.append((next(serials), variable.name, name))
        if variable.name in self.bypassed:
            self.bypassed = self.bypassed - {variable.name} | {name}
        variable.rename(name)

    def _name_here(self, variable: Variable) -> str:
        """What an ancestor's variable is called in this program, whatever either has renamed since they parted."""
        owner, name = variable.block.program, variable.name
        parted = self.ancestors[owner.serial]
        for when, old, new in reversed(owner.relabelled):
            name = old if when > parted and name == new else name
        for when, old, new in self.relabelled:
            name = new if when > parted and name == old else name
        return name

    def find(self, item: Value | str, what: str = "variable") -> Variable:
        """This program's variable for a name, one of its own Variables, or one of the program it was made from."""
        if isinstance(item, str):
            if item not in self.variables:
                raise UnknownNameError(f"the program has no {what} named {item!r}{suggest(item, self.variables)}")
            return self.variables[item]
        if not isinstance(item, Variable):
            raise InvalidTypeError(f"expected a Variable or a name for the {what}, got {type(item).__name__}")
        owner = item.block.program
        if owner is self:
            return item
        if owner.serial not in self.ancestors:
            raise InvalidValueError(f"the {what} {item.name!r} belongs to another program")
        if item.serial >= self.ancestors[owner.serial]:
            raise InvalidValueError(f"the {what} {item.name!r} was recorded after this copy of its program was made")
        name = self._name_here(item)
        if name not in self.variables:
            raise UnknownNameError(f"the {what} {item.name!r} was left out of this copy of its program")
        return self.variables[name]

    def make_checks(self) -> None:
        """Warn of changes that came too late for this program, now that its recording is over."""
        for key, check in self.checks.items():
            self.checks[key] = None
            if check is not None:
                check()

    def derive(self) -> Program:
        """A relative with the same settings and declarations, and no ops yet."""
        new = Program()
        new.startup, new.training, new.stream, new.family = self.startup, self.training, self.stream, self.family
        new._random_seed, new.recorded_seed, new.entropy = self._random_seed, self.recorded_seed, self.entropy
        new.ancestors = self.ancestors | {self.serial: new.serial}
        new.name_counts, new.bypassed = dict(self.name_counts), set(self.bypassed)
        new.relabelled = list(self.relabelled)
        for variable in self.declared():
            _copy_variable(variable, new._global_block, None)
        return new

    @without_collection
    @checks_flags
    def clone(self, for_test: bool = False) -> Program:
        """An independent copy. `for_test` turns train mode off and drops every state update."""
        sg.ops.edits.settle(self)
        new = self.derive()
        if for_test:
            new.training, new.stream = False, "test"
        copies = {variable: new.variables[variable.name] for variable in self.declared()}
        _copy_ops(self._global_block, new._global_block, copies, for_test)
        new.latest = {} if for_test else {copies[slot]: copies[value] for slot, value in self.latest.items()}
        for name, variable in self._global_block.vars.items():
            if name not in new.variables and variable in copies:
                copies[variable].add_name(name)
        return new

    def to_dot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        stage: str = "built",
        depth: int | None = None,
        around: Value | str | None = None,
        max_nodes: int | None = MAX_NODES,
        feed: Mapping[Any, Any] | None = None,
        fetch_list: Refs | None = None,
        scope: str | None = None,
    ) -> str:
        """The program as Graphviz DOT text, also written to `path` if one is given. `viz.to_dot` has the options.

        >>> main.to_dot("attention.svg", around="scores", depth=2)
        """
        return sg.viz.to_dot(
            self, path, stage=stage, depth=depth, around=around, max_nodes=max_nodes, feed=feed, fetch_list=fetch_list,
            scope=scope,
        )  # fmt: skip

    def to_html(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        stage: str = "built",
        feed: Mapping[Any, Any] | None = None,
        fetch_list: Refs | None = None,
    ) -> str:
        """One offline page to explore the program in, also written to `path` if one is given.

        >>> main.to_html("train.html")
        """
        return sg.viz.to_html(self, path, stage=stage, feed=feed, fetch_list=fetch_list)

    def to_networkx(self) -> Any:
        """The program as a `networkx` directed graph."""
        return sg.viz.to_networkx(self)

    def to_json(self) -> str:
        """The program as versioned JSON text."""
        return sg.io.to_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> Program:
        """The program that `to_json` wrote, verified."""
        return sg.io.from_json(text)

    def _repr_svg_(self) -> str | None:
        return sg.viz.to_svg(self)

    def _repr_html_(self) -> str | None:
        return sg.viz.views.in_a_notebook(self)

    def __reduce__(self) -> Any:
        return Program.from_json, (self.to_json(),), {"startup": self.startup}

    def __deepcopy__(self, memo: Any) -> Program:
        return self.clone()

    def __copy__(self) -> Program:
        return self.clone()

    def __str__(self) -> str:
        return str(self._global_block)

    def __repr__(self) -> str:
        return f"<Program of {len(self._global_block.ops)} ops>"


hint_busy_class(Program)


def _copy_variable(old: Variable, block: Block, op: Op | None) -> Variable:
    new = Variable(block, old.name, old.spec, old.kind, op)
    new.stop_gradient, new.initial, new.has_generated_name = old.stop_gradient, old.initial, old.has_generated_name
    return new


def _copy_ops(old: Block, new: Block, copies: dict[Any, Any], drop_updates: bool = False) -> None:
    for op in _without_optimizer(old.ops) if drop_updates else old.ops:
        if drop_updates and op.type == "update":
            copies[op.outputs[0]] = copies[op.operands[0]]
            continue
        blocks = [_copy_block(block, new, copies) for block in op.blocks]
        copy = Op(op.definition, [None if v is None else copies[v] for v in op.operands], op.attrs, blocks, op.origin)
        new.add_op(copy, ())
        for output in op.outputs:
            copies[output] = _copy_variable(output, new, copy)
            copies[output].alias_of = copies.get(output.alias_of)
            copy.outputs.append(copies[output])


def _copy_block(old: Block, parent: Block, copies: dict[Any, Any]) -> Block:
    new = Block(parent.program, parent, old.is_loop)
    for argument in old.inputs:
        copies[argument] = _copy_variable(argument, new, None)
    _copy_ops(old, new, copies)
    new.inputs, new.outputs = [copies[v] for v in old.inputs], [copies[v] for v in old.outputs]
    return new


def _without_optimizer(ops: list[Op]) -> list[Op]:
    """The ops, less those of the optimizer that only updates read."""
    roots = [output for op in ops if op.role != "optimize" or op.type == "update" for output in op.outputs]
    return live(ops, roots, lambda op: [] if op.type == "update" else op.operands).ops
