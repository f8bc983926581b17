"""What a picture is made of before it is folded: one node for each op, feed, slot or kernel."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from staticgraph.executor.profiling import Site
from staticgraph.ir.dtypes import is_inexact
from staticgraph.ir.graph import Block, Op, Origin, Variable
from staticgraph.ir.printing import format_attr, format_op
from staticgraph.ir.scopes import levels_of
from staticgraph.ops.control_ops import scan_parts

T = TypeVar("T")
_ROLES = ("backward", "forward", "optimize")
_MAX_LEVELS = 16
_BLOCK_TITLES = {"cond": ("if true", "if false"), "while_loop": ("condition", "body")}


class Phase(NamedTuple):
    """A role and a derivative order. A forward op's order is the highest among the gradients that it uses."""

    role: str
    order: int

    @property
    def position(self) -> tuple[bool, int, int]:
        return self.role == "optimize", self.order, _ROLES.index(self.role)

    @property
    def title(self) -> str:
        if self.role == "forward":
            return f"Forward, on order {self.order}" if self.order else "Forward"
        return "Optimizer" if self.role == "optimize" else f"Gradient, order {self.order}"


FORWARD = Phase("forward", 0)


class Frame(NamedTuple):
    """One step down to a node: a level of its scope, a branch or loop, or the gradient of one op."""

    name: str
    kind: str = ""  # a layer's class, or what else it is if it is no name scope
    key: Hashable = None  # tells it from others of its name

    @property
    def title(self) -> str:
        """A position in a `Sequential` says little by itself."""
        return f"{self.name}: {self.kind}" if self.name.isdecimal() and self.kind else self.name


CONTROL, GRADIENT = "control flow", "gradient rule"  # kinds of frames


class Output(NamedTuple):
    """One of a node's results."""

    node: Node
    place: int


@dataclass(eq=False)
class Node:
    kind: str  # op, kernel, data, state, argument, or outside for what a layer is given
    title: str
    results: list[str]
    tooltip: str
    phase: Phase = FORWARD
    path: tuple[Frame, ...] = ()
    inputs: list[Node] = field(default_factory=list)
    origins: tuple[Origin, ...] = ()
    variables: tuple[Variable, ...] = ()
    op_types: tuple[str, ...] = ()
    scope: str = ""
    op: Op | None = None
    operands: Sequence[Output | str] = ()  # in order, with a constant as its text
    carried_from: Node | None = None  # for a loop's carry, what makes its next value
    seconds: float = 0.0

    @property
    def is_declared(self) -> bool:
        """Whether it is there from the start, and so is no work."""
        return self.kind in ("data", "state", "outside")


def _phase(origin: Origin, inputs: Iterable[Node]) -> Phase:
    if origin.role == "forward":
        return Phase("forward", max((node.phase.order for node in inputs), default=0))
    return Phase(origin.role, max(origin.order, 1) if origin.role == "backward" else 0)


def _frames(scope: str, outer: str = "") -> tuple[Frame, ...]:
    """Those of a scope, less the ones that it shares with that of the branch or loop around it."""
    levels = levels_of(scope)
    shared = len(shared_start([levels, levels_of(outer)]))
    return tuple(Frame(*level) for level in levels[shared:][:_MAX_LEVELS])


def frame_gradients(nodes: Sequence[Node]) -> None:
    """Put a frame around the ops of each gradient rule that has several."""
    work = [node for node in nodes if node.kind == "op"]
    for _, group in itertools.groupby(work, lambda node: (id(node.origins[0]), node.path)):
        first, *others = group
        if others and first.origins[0].role == "backward":
            frame = Frame(f"gradient of {first.origins[0].op_type}", GRADIENT, first)
            for node in (first, *others):
                node.path += (frame,)


def readers_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in node.inputs:
            readers[source].append(node)
    return readers


def shared_start(paths: Iterable[tuple[T, ...]]) -> tuple[T, ...]:
    return tuple(steps[0] for steps in itertools.takewhile(lambda steps: len(set(steps)) == 1, zip(*paths)))


def _typed(variable: Variable) -> str:
    """A gradient's name goes without its scope, which the frames around it show."""
    name = variable.name.rpartition("/")[2] if "@GRAD" in variable.name else variable.name
    return str(variable.spec) if variable.has_generated_name else f"{name}: {variable.spec}"


class OpNodes:
    """The nodes of some top-level ops, in an order in which each comes after its inputs."""

    def __init__(self, ops: Sequence[Op], declared: Sequence[Variable] = (), keep: Variable | None = None) -> None:
        self.nodes: list[Node] = []
        self.outputs: dict[Variable, Output] = {}
        self.inline: dict[Variable, str] = {}  # constants are written in their readers' labels
        blocks = [block for op in ops for child in op.visible_blocks for block in child.walk(only_visible=True)]
        self.read: set[Variable | None] = {
            x for op in [*ops, *(op for b in blocks for op in b.ops)] for x in op.operands
        }
        self.read.discard(keep)
        self.keep = keep
        self.add_ops(ops, (), "", None)
        for variable in declared:
            if variable not in self.outputs:
                self.declare(variable, FORWARD, ())

    def declare(self, variable: Variable, phase: Phase, path: tuple[Frame, ...]) -> None:
        kind = "data" if variable.kind == "data" else "state"
        tooltip = f"{variable.kind} {variable.name}: {variable.spec}"
        node = Node(kind, variable.name, [str(variable.spec)], tooltip, phase, () if kind == "data" else path)
        self.add(node, [variable], [])

    def add(self, node: Node, variables: Sequence[Variable], operands: Iterable[Variable | None]) -> None:
        node.variables = tuple(variables)
        node.operands = [self.outputs.get(x) or self.inline.get(x, x.name) for x in operands if x is not None]
        self.outputs.update((variable, Output(node, place)) for place, variable in enumerate(variables))
        self.nodes.append(node)

    def inputs(self, variables: Iterable[Variable | None]) -> list[Node]:
        return list(dict.fromkeys(self.outputs[x].node for x in variables if x in self.outputs))

    def add_ops(self, ops: Sequence[Op], base: tuple[Frame, ...], scope: str, outer: Phase | None) -> None:
        for op in ops:
            if (text := self.as_constant(op)) is not None:
                self.inline[op.outputs[0]] = text
                continue
            path, operands = base + _frames(op.origin.scope, scope), list(op.operands)
            phase = outer or _phase(op.origin, self.inputs(operands))
            for operand in op.inputs:
                if operand.op is None and operand.kind != "argument" and operand not in self.outputs:
                    self.declare(operand, phase, path)
            if op.visible_blocks:
                path += (Frame(_control_title(op), CONTROL, op),)
                operands = drawn = self.add_blocks(op, path, phase)
            elif op.type == "update" and op.role == "optimize":  # its title names the slot, which saves a long edge
                drawn = operands[1:]
            else:
                drawn = operands
            tooltip = f"{op.source}\n{format_op(op)}"
            node = Node("op", self.title(op), list(map(_typed, op.outputs)), tooltip, phase, path, self.inputs(drawn))
            node.op, node.origins, node.op_types, node.scope = op, (op.origin,), (op.type,), op.origin.scope
            self.add(node, op.outputs, operands)

    def as_constant(self, op: Op) -> str | None:
        if len(op.outputs) != 1 or not op.outputs[0].has_generated_name or op.outputs[0] not in self.read:
            return None
        if op.type == "constant":
            return _constant_text(op)
        if op.type == "dim_value":
            return str(op.attrs["dim"])
        if op.type in ("train_mode", "random_key"):
            return op.type.replace("_", " ")
        return self.inline.get(op.operands[0]) if op.type in ("broadcast_to", "cast") else None

    def title(self, op: Op) -> str:
        if op.visible_blocks:
            return f"{op.type} results"
        if op.type == "constant":
            return f"constant {_constant_text(op)}"
        if op.type == "update":
            return f"update {op.outputs[0].primary.name}"
        if not any(operand in self.inline for operand in op.operands):
            return op.type
        return f"{op.type}({', '.join(self.inline.get(operand, '·') for operand in op.inputs)})"

    def add_blocks(self, op: Op, path: tuple[Frame, ...], phase: Phase) -> list[Variable | None]:
        """Draw the sub-blocks, and return what the op's own node reads."""
        reads = list(op.operands[:1] if op.type in ("cond", "scan") else ())
        nodes, returned = {}, {output for block in op.blocks for output in block.outputs}
        for i, (title, operand) in enumerate(_arguments(op)):
            inner = [block.inputs[i] for block in op.blocks]
            is_used = any(x in self.read or x is self.keep or x in returned for x in inner)
            if title is not None and is_used:
                start = f", from {self.inline[operand]}" if operand in self.inline else ""
                node = Node("argument", title + start, [str(inner[0].spec)], inner[0].name, phase, path)
                node.inputs, node.scope, nodes[i] = self.inputs([operand]), op.origin.scope, node
                self.add(node, inner[:1], [operand])
                self.outputs.update(dict.fromkeys(inner, Output(node, 0)))
            elif operand in self.inline:
                self.inline.update(dict.fromkeys(inner, self.inline[operand]))
            elif operand in self.outputs:
                self.outputs.update(dict.fromkeys(inner, self.outputs[operand]))
        for block, title in zip(op.blocks, _BLOCK_TITLES.get(op.type, [""] * len(op.blocks))):
            self.add_ops(block.ops, (*path, Frame(title, CONTROL, block)) if title else path, op.origin.scope, phase)
            reads += block.outputs
        body: Block = op.blocks[-1]
        for i, output in enumerate(body.outputs[: op.attrs.get("num_carry", 0)], start=1):
            if i in nodes and output in self.outputs:
                nodes[i].carried_from = self.outputs[output].node
        return reads


def _constant_text(op: Op) -> str:
    value = op.attrs["value"]
    if value.ndim == 0:
        return f"{value.item():.6g}" if is_inexact(value.dtype) else str(value.item())
    return format_attr(value) if value.size <= 4 else str(op.outputs[0].spec)


def _control_title(op: Op) -> str:
    if op.type != "scan":
        return op.type
    steps = f"length {op.attrs['length']}" if op.operands[0] is None else "as long as its loop ran"
    return f"scan, {steps}" + (", in reverse" if op.attrs["reverse"] else "")


def _arguments(op: Op) -> list[tuple[str | None, Variable | None]]:
    """For each argument of the op's blocks: its title, or None if it only stands for its operand, and that operand."""
    if op.type == "scan":
        _, carry, xs, captured = scan_parts(op.operands, op.attrs)
    elif op.type == "while_loop":
        carry, xs, captured = op.operands[: op.attrs["num_carry"]], [], op.operands[op.attrs["num_carry"] :]
    else:
        return [(None, x) for x in op.inputs[len(op.inputs) - len(op.blocks[0].inputs) :]]
    return [("step", None), *(("carry", x) for x in carry), *(("row", x) for x in xs), *((None, x) for x in captured)]


def main_origins(kind: str, origins: tuple[Origin, ...]) -> tuple[Origin, ...]:
    """The ops that a kernel is put down to. What is fused into a matrix product counts as part of it."""
    return origins if kind == "loop" else origins[:1]


def kernel_nodes(kernels: Sequence[Site]) -> list[Node]:
    """One node for each kernel, with an edge from the latest writer of each buffer that it reads."""
    nodes: list[Node] = []
    writers: dict[int, Node] = {}
    for index, kernel in enumerate(kernels):
        inputs = list(dict.fromkeys(writers[buffer] for buffer in kernel.reads if buffer in writers))
        origins = main_origins(kernel.kind, kernel.origins)
        phases = [_phase(origin, inputs) for origin in origins]
        phase = max(phases or [node.phase for node in inputs] or [FORWARD], key=lambda phase: phase.position)
        scopes = Counter(origin.scope for origin, own in zip(origins, phases) if own == phase)
        scope = scopes.most_common(1)[0][0] if scopes else ""
        tooltip = "\n".join([*dict.fromkeys(origin.source for origin in kernel.origins), " ".join(kernel.ops)])
        result = ", ".join(filter(None, [kernel.output, "in a loop" if kernel.depth else ""]))
        node = Node("kernel", f"#{index} {kernel.kind}", [result], tooltip, phase, _frames(scope), inputs)
        node.origins, node.op_types, node.scope = kernel.origins, kernel.ops, scope
        node.operands = [Output(source, 0) for source in inputs]
        writers.update(dict.fromkeys(kernel.writes, node))
        nodes.append(node)
    return nodes
