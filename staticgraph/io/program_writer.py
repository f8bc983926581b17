"""From a Program to plain JSON data."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from staticgraph.autodiff.calls import has_users_rule
from staticgraph.errors import UnsupportedError
from staticgraph.io.values import DTYPE_NAMES, encode
from staticgraph.ir.graph import Block, Op, Origin, Variable
from staticgraph.ir.program import Program
from staticgraph.ir.scopes import Level, levels_of
from staticgraph.ir.seeds import Seeds
from staticgraph.ops.registry import REGISTRY
from staticgraph.passes.public.verification import verify

STREAM_COUNT = "<random>"  # where `name_counts` keeps the number of random streams
COMPOSITE_PREFIX = "composite:"  # before the type of a user's composite, whose body is saved as its block


def write_program(program: Program, tensors: dict[str, np.ndarray] | None = None) -> dict[str, Any]:
    """Large constants go into `tensors`, if that is given."""
    for block in program.global_block().walk():
        for op in block.ops:
            _check_storable(op)
    verify(program)  # what could not be loaded is not saved
    return _Writer(tensors).program(program)


def _check_storable(op: Op) -> None:
    if op.type == "custom_vjp":
        raise UnsupportedError(
            "a program with a custom_vjp cannot be saved, because its gradient rule is Python code; "
            "save_inference_model keeps its forward part, and sg.save the parameters",
            op.source,
        )
    if REGISTRY.get(op.type) is not op.definition and not op.definition.is_call:
        raise UnsupportedError(
            f"the custom op {op.type!r} cannot be saved, because it is Python code; write it in sg ops, or build "
            "the program again from your script and keep its parameters with sg.save",
            op.source,
        )


class _Writer:
    def __init__(self, tensors: dict[str, np.ndarray] | None) -> None:
        self.tensors = tensors
        self.origins: dict[tuple[Origin, tuple[Level, ...]], int] = {}

    def program(self, program: Program) -> dict[str, Any]:
        block, counts = program.global_block(), dict(program.name_counts)
        streams = counts.pop(STREAM_COUNT, 0)
        seeds = {"random_seed": program.random_seed, "global_seed": program.recorded_seed}
        if streams:  # otherwise left out, so that building a program again gives the same text
            seeds["system_seed"] = program.entropy
            seeds["global_seed"] = Seeds.seed if program.recorded_seed is None else program.recorded_seed
        ops = [self.op(op) for op in block.ops]
        return {
            "training": program.training,
            "random": {
                "counter": program.stream,
                "streams": streams,
                **{key: str(seed) for key, seed in seeds.items() if seed is not None},
            },
            "declarations": [{"kind": v.kind, **self.variable(v)} for v in program.declared()],
            "ops": ops,
            "aliases": {
                name: v.name for name, v in sorted(block.vars.items()) if name != v.name and block.vars.get(v.name) is v
            },
            "bypassed": sorted(program.bypassed),
            "name_counts": dict(sorted(counts.items())),
            "origins": [_origin(origin, levels) for origin, levels in self.origins],
        }

    def variable(self, variable: Variable) -> dict[str, Any]:
        entry = {"name": variable.name, "dtype": DTYPE_NAMES[variable.dtype], "shape": encode(variable.shape)}
        if variable.stop_gradient:
            entry["stop_gradient"] = True
        if not variable.has_generated_name:
            entry["named"] = True
        if variable.initial is not None:
            entry["initial"] = encode(variable.initial, self.tensors)
        return entry

    def op(self, op: Op) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "type": COMPOSITE_PREFIX + op.type if op.definition.is_call else op.type,
            "inputs": [None if operand is None else operand.name for operand in op.operands],
            "outputs": [self.variable(output) for output in op.outputs],
        }
        if op.attrs:
            entry["attrs"] = [[name, encode(value, self.tensors)] for name, value in op.attrs.items()]
        if op.blocks:
            entry["blocks"] = [self.block(block) for block in op.blocks]
        if op.definition.is_call and has_users_rule(op.definition):
            entry["custom_gradient"] = True
        entry["origin"] = self.origins.setdefault((op.origin, levels_of(op.origin.scope)), len(self.origins))
        return entry

    def block(self, block: Block) -> dict[str, Any]:
        return {
            "arguments": [self.variable(argument) for argument in block.inputs],
            "ops": [self.op(op) for op in block.ops],
            "results": [output.name for output in block.outputs],
        }


def _origin(origin: Origin, levels: tuple[Level, ...]) -> dict[str, Any]:
    source = origin.source
    file = PureWindowsPath(source.file).name  # with no folders, which would tell of the machine; it splits at / too
    entry = {
        "file": file, "line": source.line, "scope": str(origin.scope), "op": origin.op_type, "role": origin.role,
        "order": origin.order,
    }  # fmt: skip
    return entry if levels == levels_of(str(origin.scope)) else entry | {"levels": list(map(list, levels))}
