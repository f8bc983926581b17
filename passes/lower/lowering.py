"""From a selection and its feeds' shapes to a pure function of primitives.

One replay specialises the dims and decomposes. Unlike the public passes it erases what only matters to later
gradients: copies, `stop_gradient` and custom rules.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import Error
from staticgraph.ir import dims
from staticgraph.ir.context import entering, using
from staticgraph.ir.dtypes import int64
from staticgraph.ir.extents import Extent, holds_extents
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.value import Spec, Value
from staticgraph.ops.control_ops import present
from staticgraph.ops.elementwise import where
from staticgraph.ops.expansion import expand
from staticgraph.ops.inference import infer
from staticgraph.ops.operands import DIM_VALUE, as_value
from staticgraph.ops.random import THREEFRY
from staticgraph.ops.registry import Kind, OpDef
from staticgraph.ops.tracing import Replay
from staticgraph.ops.views import slice_axis, sum_to, with_shape
from staticgraph.passes.lower.complex_pairs import split_control
from staticgraph.passes.lower.effects import TOKEN, TOKEN_SLOT, TokenChain
from staticgraph.passes.lower.selection import Selection
from staticgraph.passes.lower.step import SEED_FEED, Options, Step, random_state_name
from staticgraph.passes.rewriter.recorders import Wrapper, chained

_MAX_DECIDING_DEPTH = 8


class Lowering(Replay):
    def __init__(
        self, selection: Selection, sizes: Mapping[dims.Atom, int], options: Options, wrappers: Sequence[Wrapper]
    ) -> None:
        """`sizes` has the value of each symbol, and `wrappers` the passes that see each primitive as it is recorded."""
        super().__init__()
        self.selection, self.sizes, self.record_primitive = selection, sizes, chained(wrappers)
        self.step = Step(options)
        self.writes: dict[Variable, Any] = {}
        self.run_key: Any = None
        self.effects = TokenChain(selection.effects, self.inline)

    def lower(self, shapes: Mapping[Variable, dims.Shape]) -> Step:
        selection, step = self.selection, self.step
        for old in dict.fromkeys([*selection.declared, *selection.writes]):
            new = self.values[old] = self.declare(old.name, Spec(shapes.get(old, old.shape), old.dtype), old.kind)
            new.initial, new.has_generated_name = old.initial, old.has_generated_name
        step.reads.update(self.values[old] for old in selection.declared if old.persistable)
        with entering(step.program, rewrite=self.rewrite, reads_latest=False):
            if selection.random_origin is not None:
                with using(origin=selection.random_origin):
                    self.run_key = self.make_run_key()
            # What only a skipped update would have read is never computed.
            self.values = (
                dict.fromkeys(v for op in selection.ops if op.type == "update" for v in op.operands) | self.values
            )
            self.run(selection.ops)
        self.writes.update((self.values[slot], self.values[value]) for slot, value in selection.writes.items())
        if self.effects.token is not None:
            slot = self.declare(TOKEN_SLOT, TOKEN, "state")
            slot.has_generated_name, self.writes[slot] = False, self.effects.token
        step.written = list(self.writes)
        step.block.outputs = [*(self.values[old] for old in selection.fetches), *self.writes.values()]
        step.block.remove_unused(step.results)
        return step

    def declare(self, name: str, spec: Spec, kind: str) -> Variable:
        variable = Variable(self.step.block, name, spec, kind)
        (self.step.feeds if kind == "data" else self.step.slots).append(variable)
        return variable

    def make_run_key(self) -> Any:
        program = self.selection.program
        given = self.declare(SEED_FEED, Spec((3,), int64), "data")
        state = self.declare(random_state_name(program), Spec((2,), int64), "state")
        state.initial, state.has_generated_name = np.array([program.entropy, 0], int64), False
        self.step.reads.add(state)
        self.writes[state] = state + np.array([0, 1])

        def entry(vector: Value, index: int) -> Any:
            return with_shape(slice_axis(vector, 0, index, 1), ())

        seed = where(entry(given, 0), entry(given, 1), entry(state, 0))
        return THREEFRY(THREEFRY(seed, entry(given, 2)), entry(state, 1))

    def inline(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(block.inputs, arguments, strict=True))
        self.run(block.ops)
        return [self.values[output] for output in block.outputs]

    def attrs(self, op: Op) -> Mapping[str, Any]:
        if not self.sizes:
            return op.attrs
        return {name: dims.substitute(value, self.sizes) for name, value in op.attrs.items()}

    def record(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if op.type == "update":
            if op.outputs[0] not in self.selection.updates:
                return operands[:1]
            infer(op.definition, [op.outputs[0], operands[1]], {})
            return operands[1:]
        if op.definition.is_call:
            return self.inline(op.blocks[0], present(operands))
        if op.type == "cond" and (taken := _known_value(operands[0])) is not None:
            return self.inline(op.blocks[0 if taken else 1], operands[1:])
        if op.has_effects:
            return self.effects.record(op, operands, self.attrs(op))
        return super().record(op, operands)

    def adopt(self, old: Variable, new: Any, is_fresh: bool) -> Any:
        return new

    def rewrite(
        self, definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any], blocks: Sequence[Block]
    ) -> list[Any]:
        if definition.body is not None and not self.is_claimed(definition, operands, attrs):
            if definition.infer is not None:
                infer(definition, operands, attrs)
            return expand(definition, operands, attrs, definition.value_body)
        is_open = definition is DIM_VALUE and isinstance(attrs["dim"], Extent)
        if definition.is_identity or (definition.name in _RESOLVED and not is_open):
            infer(definition, operands, attrs)
            return [operands[0] if definition.is_identity else _RESOLVED[definition.name](self, *operands, **attrs)]
        outputs = self.record_primitive(definition, operands, attrs, blocks)
        return split_control(outputs) if blocks and "complex_pairs" in self.step.options.passes else outputs

    def is_claimed(self, definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> bool:
        claims = self.step.options.claims
        return claims is not None and claims(definition, [None if x is None else x.spec for x in operands], attrs)


def _known_value(value: Variable, depth: int = _MAX_DECIDING_DEPTH) -> np.ndarray | None:
    """A few numbers that follow from sizes alone. The branch that they rule out need not make sense at these sizes."""
    op = value.op
    if op is None or holds_extents([value.shape, *op.attrs.values()]):  # the branch is then chosen as it runs
        return None
    if not depth or len(op.outputs) > 1 or value.size > dims.MAX_RANK or op.definition.compute is None:
        return None
    if op.definition.kind is Kind.CALLBACK or len(op.operands) > dims.MAX_RANK:
        return None
    operands = []
    for operand in op.operands:
        if (known := _known_value(operand, depth - 1)) is None:
            return None
        operands.append(known)
    with np.errstate(all="ignore"), contextlib.suppress(Error):
        return np.asarray(op.definition.compute(*operands, **op.attrs))
    return None


# What these stand for is known once the sizes and the program are.
_RESOLVED: dict[str, Any] = {
    "sum_to": lambda lowering, x, shape: sum_to(x, shape),
    "dim_value": lambda lowering, dim: as_value(dim, int64),
    "train_mode": lambda lowering: as_value(lowering.selection.program.training),
    "random_key": lambda lowering, stream: THREEFRY(lowering.run_key, as_value(stream, int64)),
}
