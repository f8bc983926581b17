"""From plain JSON data to a verified Program. Nothing in the data is trusted."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.autodiff.composite import composite_definition, lost_gradient
from staticgraph.autodiff.custom import gradient_as_written, own_type
from staticgraph.errors import Error, InvalidValueError, Source
from staticgraph.io.documents import fields, malformed, pairs, typed
from staticgraph.io.program_writer import COMPOSITE_PREFIX, STREAM_COUNT
from staticgraph.io.values import decode, decode_dtype
from staticgraph.ir.dims import check_shape
from staticgraph.ir.graph import Block, Op, Origin, Variable
from staticgraph.ir.program import Program
from staticgraph.ir.scopes import Level, with_levels
from staticgraph.ir.value import Spec
from staticgraph.ops.registry import REGISTRY, OpDef
from staticgraph.passes.public.verification import verify

_PROGRAM = {
    "training": bool, "random": dict, "declarations": list, "ops": list, "aliases": dict, "bypassed": list,
    "name_counts": dict, "origins": list,
}  # fmt: skip
_SEEDS = {"random_seed": str, "global_seed": str, "system_seed": str}
_VARIABLE, _FLAGS = {"name": str, "dtype": str, "shape": list}, {"stop_gradient": bool, "named": bool}
_OP = {"type": str, "inputs": list, "outputs": list, "origin": int}
_OP_EXTRAS = {"attrs": list, "blocks": list, "custom_gradient": bool}
_BLOCK = {"arguments": list, "ops": list, "results": list}
_ORIGIN = {"file": str, "line": int, "scope": str, "op": str, "role": str, "order": int}


def read_program(entry: Any, tensors: dict[str, np.ndarray]) -> Program:
    """Whatever is wrong with the data raises `InvalidValueError`."""
    try:
        program = _Reader(tensors).read(entry)
        verify(program)
    except Error as error:
        raise InvalidValueError(error.message) from None
    return program


def read_seed(text: Any) -> int:
    digits = typed(text, str, "a seed").removeprefix("-")
    if not (digits.isascii() and digits.isdecimal() and len(digits) < 20 and -(2**63) <= int(text) < 2**63):
        raise malformed("a 64-bit integer for a seed", text)
    return int(text)


def _count(item: Any, what: str) -> int:
    if not 0 <= typed(item, int, what) < 2**53:
        raise malformed(f"a count for {what}", item)
    return item


def _one_of(item: str, choices: tuple[str, ...], what: str) -> str:
    if item not in choices:
        raise malformed(f"{' or '.join(map(repr, choices))} for {what}", item)
    return item


def _origin(entry: Any) -> Origin:
    fields(entry, "an origin", _ORIGIN, {"levels": list})
    source = Source(f"{entry['file']}:{_count(entry['line'], 'a line')}")
    role = _one_of(entry["role"], ("forward", "backward", "optimize"), "a role")
    scope = with_levels(entry["scope"], map(_level, entry["levels"])) if "levels" in entry else entry["scope"]
    return Origin(source, scope, entry["op"], role, _count(entry["order"], "an order"))


def _level(item: Any) -> Level:
    if list(map(type, typed(item, list, "a level"))) != [str, str, int]:
        raise malformed("[name, kind, call] for a level", item)
    return Level(*item)


def _definition(entry: Any, attrs: dict[str, Any]) -> OpDef:
    name = entry["type"]
    if name.startswith(COMPOSITE_PREFIX):
        gradient = lost_gradient if entry.get("custom_gradient") else gradient_as_written
        return composite_definition(own_type(name.removeprefix(COMPOSITE_PREFIX)), attrs, gradient)
    if name not in REGISTRY or REGISTRY[name].is_call:
        raise InvalidValueError(f"there is no op type {name!r:.80}; a later release of staticgraph may have it")
    return REGISTRY[name]


class _Reader:
    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self.tensors, self.program = tensors, Program()
        self.origins: list[Origin] = []
        self.streams = 0

    def read(self, entry: Any) -> Program:
        fields(entry, "the program", _PROGRAM)
        program, block = self.program, self.program.global_block()
        program.training = entry["training"]
        self.random(entry["random"])
        self.origins = [_origin(origin) for origin in entry["origins"]]
        for declaration in entry["declarations"]:
            self.declare(declaration)
        for op in entry["ops"]:
            self.op(op, block)
        for name, target in sorted(entry["aliases"].items()):
            self.find(target, block).add_name(self.unused(name))
        program.bypassed = {typed(name, str, "a bypassed name") for name in entry["bypassed"]}
        program.name_counts = {stem: _count(n, "a name's count") for stem, n in entry["name_counts"].items()}
        program.name_counts[STREAM_COUNT] = self.streams
        return program

    def random(self, entry: Any) -> None:
        fields(entry, "the random settings", {"counter": str, "streams": int}, _SEEDS)
        program, seeds = self.program, {key: read_seed(entry[key]) for key in _SEEDS if key in entry}
        program.stream = _one_of(entry["counter"], ("main", "startup", "test"), "the random counter")
        program.random_seed, program.recorded_seed = seeds.get("random_seed"), seeds.get("global_seed")
        program.entropy = seeds.get("system_seed", program.entropy)
        self.streams = _count(entry["streams"], "the random streams")

    def unused(self, name: str) -> str:
        if not name or name in self.program.variables:
            raise malformed("a name that nothing else has", name)
        return name

    def find(self, name: Any, block: Block) -> Variable:
        if typed(name, str, "a variable's name") not in block.vars:
            raise InvalidValueError(f"{name!r:.80} is read, but its block has not defined it by then")
        return block.vars[name]

    def declare(self, entry: Any) -> None:
        fields(entry, "a declaration", {"kind": str, **_VARIABLE}, {"initial": dict, **_FLAGS})
        kind = _one_of(entry["kind"], ("data", "parameter", "state"), "a declaration's kind")
        common = {key: value for key, value in entry.items() if key not in ("kind", "initial")}
        variable = self.variable(common, self.program.global_block(), kind)
        variable.initial = decode(entry.get("initial"), self.tensors)

    def variable(self, entry: Any, block: Block, kind: str, op: Op | None = None) -> Variable:
        fields(entry, "a variable", _VARIABLE, _FLAGS)
        spec = Spec(check_shape(decode(entry["shape"], {})), decode_dtype(entry["dtype"]))
        variable = Variable(block, self.unused(entry["name"]), spec, kind, op)
        variable.stop_gradient, variable.has_generated_name = entry.get("stop_gradient", False), not entry.get("named")
        return variable

    def op(self, entry: Any, block: Block) -> None:
        name = fields(entry, "an op", _OP, _OP_EXTRAS)["type"]
        if not 0 <= entry["origin"] < len(self.origins):
            raise malformed(f"one of the {len(self.origins)} origins for {name}", entry["origin"])
        operands = [None if item is None else self.find(item, block) for item in entry["inputs"]]
        attrs = {key: decode(value, self.tensors) for key, value in pairs(entry.get("attrs", []), "attrs").items()}
        definition = _definition(entry, attrs)
        blocks = [self.block(inner, block, definition.is_loop) for inner in entry.get("blocks", ())]
        op = Op(definition, operands, attrs, blocks, self.origins[entry["origin"]])
        block.add_op(op, ())
        op.outputs += [self.variable(output, block, "result", op) for output in entry["outputs"]]
        if name == "update" and op.outputs and operands and operands[0] is not None:
            slot = op.outputs[0].alias_of = operands[0].primary
            self.program.latest[slot] = op.outputs[0]
        elif name == "random_key":  # a random op that is added later must not repeat this one's draws
            self.streams = max(self.streams, _count(attrs.get("stream"), "a random stream"))

    def block(self, entry: Any, parent: Block, is_loop: bool) -> Block:
        fields(entry, "a block", _BLOCK)
        block = Block(self.program, parent, is_loop)
        block.inputs = [self.variable(argument, block, "argument") for argument in entry["arguments"]]
        for op in entry["ops"]:
            self.op(op, block)
        block.outputs = [self.find(name, block) for name in entry["results"]]
        return block
