"""Running a transformation eagerly: its ops are recorded aside, with Variables for the Tensors, and then run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from staticgraph.autodiff.calls import Call, call_of, has_users_rule
from staticgraph.autodiff.walk import ReverseWalk
from staticgraph.eager.backward import check_visible
from staticgraph.eager.graph import Vertex
from staticgraph.eager.tensor import Tensor
from staticgraph.errors import UnsupportedError, user_source
from staticgraph.ir import dims
from staticgraph.ir.context import context, entering, using
from staticgraph.ir.graph import Block, Op, Origin, Variable
from staticgraph.ir.program import Program
from staticgraph.ir.value import Value
from staticgraph.ops.apply import localize
from staticgraph.ops.control import scan
from staticgraph.ops.control_ops import COND, SCAN, WHILE_LOOP, CapacityExceeded, present, scan_parts
from staticgraph.ops.creation import IOTA, zeros
from staticgraph.ops.effects import EffectLog
from staticgraph.ops.elementwise import ASSIGN, STOP_GRADIENT
from staticgraph.ops.operands import as_value
from staticgraph.ops.random import RANDOM_KEY
from staticgraph.ops.registry import Kind, OpDef
from staticgraph.ops.shapes import pad_with_zeros
from staticgraph.ops.tracing import Replay

Capacities = dict[dims.Atom, int]


class Stage(Program):
    """What `compute` records. Each Tensor that it reads has an argument that stands in for it."""

    def __init__(self, compute: Callable[[], Sequence[Value]]) -> None:
        super().__init__()
        self.tensors: dict[Variable, Tensor] = {}
        self.stand_ins: dict[Hashable, Variable] = {}
        self.owners: dict[Vertex, Variable] = {}
        with entering(self):
            self.outputs = [localize(y, self.global_block()) for y in compute()]

    def run(self, keys: Sequence[Value]) -> list[Value]:
        """The outputs as Tensors, given the key of each random op."""
        block, capacities, effects = self.global_block(), Capacities(), EffectLog()
        block.remove_unused(self.outputs)
        while True:
            replay = EagerReplay(keys, capacities, effects)
            replay.values.update(self.tensors)
            with contextlib.suppress(CapacityExceeded):  # the replay has raised that capacity for the next try
                replay.run(block.ops)
                return [replay.values[y] for y in self.outputs]
            effects.start_again()

    def stand_in(self, tensor: Tensor) -> Variable:
        key = (tensor.vertex, id(tensor.array))
        if key not in self.stand_ins:
            variable = self.stand_ins[key] = self.global_block().add_argument(tensor.spec)
            self.tensors[variable] = Tensor(tensor.share(), tensor.vertex)  # as it is now
            if tensor.vertex is not None and self.owners.setdefault(tensor.vertex, variable) is not variable:
                variable.alias_of = self.owners[tensor.vertex]  # a leaf that has changed its value has one gradient
        return self.stand_ins[key]

    def reveal_paths_from(self, source: Tensor) -> None:
        """Link the stand-ins by the eager ops that lead to them from `source`. They have run, so are in no block."""
        linked = [tensor.primary for tensor in self.tensors.values() if tensor.op is not None]
        check_visible(linked, [source])
        for node in ReverseWalk([source]).find_path(linked)[0]:
            if not can_be_staged(node.definition):
                raise UnsupportedError(
                    f"eagerly, this gradient cannot pass through {node.definition.name!r}, which ran outside the "
                    "function; call that inside it, or detach() its result"
                )
            call = call_of(node)
            operands = [None if x is None else self.stand_in(x) for x in call.operands]
            op = Op(call.definition, operands, call.attrs, (), Origin(user_source(), context.scope, call.type))
            op.serial, op.block = node.serial, self.global_block()
            for tensor in call.outputs:
                op.outputs.append(output := self.stand_in(tensor))
                output.op, output.stop_gradient = op, tensor.stop_gradient


def can_be_staged(definition: OpDef) -> bool:
    """A converted function's call and a `PyLayer` have only a gradient, which works on Tensors alone."""
    return definition.infer is not None or definition.body is not None


def run_staged(compute: Callable[[], Sequence[Value]]) -> list[Value]:
    """The values that `compute` records, as Tensors that the eager graph leads to."""
    stage = Stage(compute)
    if any(variable.persistable for variable in stage.declared()):
        raise UnsupportedError("eagerly, a parameter cannot be created inside the function; create it before")
    return stage.run([RANDOM_KEY(stream=0) for _ in range(stage.name_counts.get("<random>", 0))])


class EagerReplay(Replay):
    """Runs recorded ops on Tensors, with Python's own branches and loops."""

    def __init__(self, keys: Sequence[Value], capacities: Capacities, effects: EffectLog) -> None:
        super().__init__()
        self.keys, self.capacities, self.effects = keys, capacities, effects

    def attrs(self, op: Op) -> Mapping[str, Any]:
        for atom in dims.symbols_in(tuple(op.attrs.values())):
            self.capacities.setdefault(atom, 1)
        return {name: dims.substitute(value, self.capacities) for name, value in op.attrs.items()}

    def inline(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self.values.update((old, self.adopt(old, new, False)) for old, new in zip(block.inputs, arguments, strict=True))
        self.run(block.ops)
        return [self.values[output] for output in block.outputs]

    def adopt(self, old: Variable, new: Any, is_fresh: bool) -> Any:
        return STOP_GRADIENT(new) if old.stop_gradient and not new.stop_gradient else new

    def record(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if op.definition is RANDOM_KEY:
            return [self.keys[op.attrs["stream"] - 1]]
        if op.definition.has_effect:
            self.effects.perform(op.definition, operands[0].numpy(), op.attrs)
            return [ASSIGN(operands[0])]
        if op.definition is COND:
            return self.inline(op.blocks[0 if operands[0] else 1], operands[1:])
        if op.definition is SCAN:
            return self.scan(op, operands)
        if op.definition is WHILE_LOOP:
            return self.while_loop(op, operands)
        return self.call(op, operands) if op.definition.is_call else super().record(op, operands)

    def scan(self, op: Op, operands: list[Any]) -> list[Any]:
        steps, carry, xs, captured = scan_parts(operands, op.attrs)
        length = self.attrs(op)["length"]
        count = length if steps is None else int(steps)
        if count > length:
            for atom in set(dims.symbols_in(op.attrs["length"])):
                self.capacities[atom] = max(count, 2 * self.capacities[atom])
            raise CapacityExceeded(count, length)

        def step(state: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = self.inline(op.blocks[0], [rows[0], *state, *rows[1:], *captured])
            return outputs[: len(carry)], outputs[len(carry) :]

        if not count:
            shapes = [dims.substitute(y.shape, self.capacities) for y in op.outputs[len(carry) :]]
            return [*carry, *(zeros(shape, y.dtype) for shape, y in zip(shapes, op.outputs[len(carry) :]))]
        rows = [IOTA(size=count), *(x if count == length else x[:count] for x in xs)]
        carry, ys = scan(step, carry, rows, reverse=op.attrs["reverse"])
        return [*carry, *(pad_with_zeros(y, [(0, length - count), *[(0, 0)] * (y.ndim - 1)]) for y in ys)]

    def while_loop(self, op: Op, operands: list[Any]) -> list[Any]:
        (test, body), count = op.blocks, op.attrs["num_carry"]
        carry, captured, trips = operands[:count], operands[count:], 0
        while self.inline(test, [as_value(trips), *carry, *captured])[0]:
            carry, trips = self.inline(body, [as_value(trips), *carry, *captured]), trips + 1
        return [*carry, as_value(trips)]

    def call(self, op: Op, operands: list[Any]) -> list[Any]:
        """With a rule of its own it is one eager op, whose gradient is staged in its turn."""
        if not has_users_rule(op.definition):
            return self.inline(op.blocks[0], present(operands))
        count = len(operands)

        def gradient(call: Any, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
            places: list[int] = []

            def rule() -> list[Value]:
                inputs, outputs, seeds = map(_as_variables, (call.operands[:count], call.outputs, cotangents))
                with using(origin=op.origin._replace(role="backward")):
                    own = Call(op.definition, inputs, outputs, op.attrs, op.blocks)
                    grads = op.definition.gradient(own, seeds, wanted[:count])
                places.extend(i for i, grad in enumerate(grads) if wanted[i] and grad is not None)
                return [grads[i] for i in places]

            results = Stage(rule).run(self.keys) if context.block is None else rule()
            found = dict(zip(places, results))
            return [found.get(i) for i in range(len(wanted))]

        with using(is_grad_enabled=False):
            results = [STOP_GRADIENT(y) for y in self.inline(op.blocks[0], present(operands))]
        body = lambda *values: values[count:]
        return OpDef(op.type, Kind.COMPOSITE, body=body, gradient=gradient, has_many_outputs=True)(*operands, *results)


def _as_variables(values: Sequence[Value | None]) -> list[Variable | None]:
    assert context.block is not None
    return [None if value is None else localize(value, context.block) for value in values]
