"""Writing a program as an ONNX model: first it is reduced to ops that have emitters, then each is emitted."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

import staticgraph
from staticgraph.errors import Error, UnsupportedError
from staticgraph.executor import Scope
from staticgraph.io.disk import as_path, write_atomically
from staticgraph.io.forward import forward_part
from staticgraph.io.layout import bytes_of
from staticgraph.io.state import state_of
from staticgraph.ir import dims
from staticgraph.ir.context import context
from staticgraph.ir.dtypes import is_complex
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.mpi import on_saving_rank
from staticgraph.ir.program import Program
from staticgraph.onnx.emitters import EMITTERS, IR_VERSION, OPSET, reverse
from staticgraph.onnx.expansions import EXPANSIONS
from staticgraph.onnx.reading import subgraphs
from staticgraph.onnx.writer import Writer, value_info
from staticgraph.ops.apply import record
from staticgraph.ops.control_ops import INDEX, TRUTH, scan_parts
from staticgraph.ops.expansion import expand
from staticgraph.ops.inference import blame
from staticgraph.ops.operands import as_value
from staticgraph.ops.registry import Kind, OpDef
from staticgraph.ops.views import spread
from staticgraph.passes.lower.complex_pairs import meets_complex, split_control, split_op
from staticgraph.passes.optimize.algebra import scalar_of
from staticgraph.passes.rewriter.rebuild import Rebuild

_INLINE_LIMIT = 2**31 - 2**26  # a protobuf holds 2 GB, and the nodes need some of it
_DRAWS = ("uniform", "normal", "randint")


def export_model(path: Any, feed_vars: Any, fetch_vars: Any, scope: Scope) -> None:
    def write() -> None:
        program, feeds, fetches = forward_part(feed_vars, fetch_vars, "onnx.export")
        with scope.lock:
            weights = state_of(program, scope)
            model = _Export(_Reduction(program).reduce(), feeds, fetches).model(weights)
            _save(model, weights, as_path(path))

    try:
        on_saving_rank(write)
    except Error as error:
        raise blame(error, "onnx.export") from None


def _save(model: onnx.ModelProto, weights: Mapping[str, np.ndarray], path: str) -> None:
    """Give the initializers their contents, in the file itself or, if they are too large, in one beside it."""
    arrays = {tensor.name: weights[tensor.name] for tensor in model.graph.initializer}
    is_external = sum(array.nbytes for array in arrays.values()) > _INLINE_LIMIT
    initializers, offset = [], 0
    for name, array in arrays.items():
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=data_type)
        if is_external:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {
                "location": os.path.basename(path) + ".data",
                "offset": offset,
                "length": array.nbytes,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
            offset += array.nbytes
        contents = [] if is_external else _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, bytes_of(array))
        initializers += _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, tensor.SerializeToString(), *contents)
    if is_external:
        write_atomically(path + ".data", *map(bytes_of, arrays.values()))
    model.graph.ClearField("initializer")
    graph = _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, model.graph.SerializeToString(), *initializers)
    model.ClearField("graph")
    write_atomically(path, model.SerializeToString(), *graph)


def _field(number: int, *pieces: Any) -> list[Any]:
    """A length-delimited field of a protobuf message, in pieces. The library would copy the weights several times."""
    head, length = bytearray([number << 3 | 2]), sum(map(len, pieces))
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return [bytes([*head, length]), *pieces]


class _Reduction(Rebuild):
    """Decomposes and expands until only emitters' ops are left, and drops the side of train mode that is off."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.streams: set[int] = set()

    def reduce(self) -> Program:
        return self.build(self.old.global_block().ops, self.rewrite)

    def record(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if op.type == "cond" and (taken := scalar_of(operands[0])) is not None:
            return self.inline(op.blocks[0 if taken else 1], operands[1:])
        return super().record(op, operands)

    def rewrite(
        self, definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any], blocks: Sequence[Block]
    ) -> list[Any]:
        name, emitter = definition.name, EMITTERS.get(definition.name)
        if definition.has_effect or (definition.is_identity and emitter is None):
            return [operands[0]]
        if name == "train_mode":
            return [as_value(False)]
        if name == "where" and (taken := scalar_of(operands[0])) is not None:
            return [spread(operands[1 if taken else 2], dims.broadcast_shapes(*(x.shape for x in operands)))]
        if name in _DRAWS:
            self.claim_stream(operands[0])
        if not blocks and definition.kind is not Kind.CALLBACK and meets_complex(definition, operands, attrs):
            # ONNX's runtimes have no complex numbers, so those within the model become pairs of reals.
            return (
                split_op(definition, operands, attrs)
                if definition.body is None
                else expand(definition, operands, attrs)
            )
        if definition.kind is not Kind.CALLBACK and (emitter is None or not emitter.when(*operands, **attrs)):
            body = EXPANSIONS.get(name) or definition.value_body or definition.body
            if body is not None:
                outputs = body(*operands, **attrs)
                return definition.listed(outputs)
        assert context.block is not None
        outputs = record(context.block, definition, operands, attrs, blocks)
        return split_control(outputs) if blocks else outputs

    def claim_stream(self, key: Any) -> None:
        """A gradient may repeat a draw from its key, and ONNX's random ops have none."""
        while key.op is not None and key.op.operands:
            key = key.op.operands[0]
        stream = None if key.op is None else key.op.attrs.get("stream")
        if stream is None or stream in self.streams:
            raise UnsupportedError("a random draw that a gradient repeats has no ONNX form")
        self.streams.add(stream)


class _Export:
    def __init__(self, program: Program, feeds: Sequence[Variable], fetches: Sequence[Variable]) -> None:
        self.program, self.feeds = program, [program.find(feed.name) for feed in feeds]
        self.fetches = [(fetch.name, fetch.spec, program.find(fetch.name)) for fetch in fetches]
        self.writer = Writer(variable.name for variable in [*program.declared(), *fetches])
        self.problems: dict[str, None] = {}

    def model(self, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        """The model, with initializers that have only their names."""
        w, declared = self.writer, self.program.declared()
        w.names.update((v, w.constant(weights[v.name]) if v.kind == "state" else v.name) for v in declared)
        for feed in reversed(self.feeds):
            for axis, size in enumerate(feed.shape):
                if isinstance(size, dims.Dim) and size.atom is not None and size.atom.kind in dims.SYMBOL_KINDS:
                    w.symbols[size.atom] = functools.partial(w.op, "Shape", feed, start=axis, end=axis + 1)
        results = self.emit(self.program.global_block(), [variable for *_, variable in self.fetches])
        if self.problems:
            raise UnsupportedError(f"ONNX has no form for {'; '.join(self.problems)}")
        outputs, used = [], {variable.name for variable in declared}
        for (name, spec, _), result in zip(self.fetches, results):
            name = w.fresh(name) if name in used else name
            used.add(name)
            w.nodes.append(helper.make_node("Identity", [result], [name]))
            outputs.append(value_info(name, spec))
        read = _names_read(w.nodes)
        parameters = [onnx.TensorProto(name=v.name) for v in declared if v.kind == "parameter" and v.name in read]
        nodes = [node for node in w.nodes if node.op_type != "Constant" or node.output[0] in read]
        inputs = [value_info(feed.name, feed.spec) for feed in self.feeds]
        return helper.make_model(
            helper.make_graph(nodes, "main", inputs, outputs, parameters),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="staticgraph",
            producer_version=staticgraph.__version__,
        )

    def emit(self, block: Block, outputs: Sequence[Variable]) -> list[str]:
        """Write the block's ops that the outputs depend on into the open graph."""
        w, needed, live = self.writer, set(outputs), []
        for op in reversed(block.ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.operands)
                live.append(op)
                if op.type == "scan" and op.operands[0] is not None:
                    self.bind_capacity(op)
        for op in reversed(live):
            try:
                results = self.emit_op(op)
            except UnsupportedError as error:
                self.problems[f"{error.message} (at {op.source})"] = None
                results = ["?"] * len(op.outputs)
            w.names.update(zip(op.outputs, [results] if isinstance(results, str) else results, strict=True))
        return [w.names[output] for output in outputs]

    def bind_capacity(self, scan: Op) -> None:
        """The executor guesses a bound on a while loop's trips. In ONNX the count itself can be the length."""
        w, steps, length = self.writer, scan.operands[0], scan.attrs["length"]

        def count() -> str:
            if steps not in w.names:
                raise UnsupportedError("the history of a while loop, sized before the loop has run")
            return w.reshape(steps, (1,))

        if isinstance(length, dims.Dim) and length.atom is not None and length.atom not in w.symbols.parents:
            w.symbols[length.atom] = count

    def emit_op(self, op: Op) -> Any:
        if op.definition.kind is Kind.CALLBACK:
            raise UnsupportedError(f"{op.type}, which runs in Python")
        if op.type in ("cond", "scan", "while_loop"):
            return getattr(self, f"emit_{op.type}")(op)
        if any(is_complex(x.dtype) for x in (*op.inputs, *op.outputs)):
            raise UnsupportedError("complex inputs, parameters or outputs; use their real and imaginary parts")
        if op.type not in EMITTERS:
            is_random = op.type in ("threefry", "random_key")
            raise UnsupportedError(f"the random bits behind {op.origin.op_type}" if is_random else op.type)
        return EMITTERS[op.type].write(self.writer, *op.operands, **op.attrs)

    def inline(self, block: Block, arguments: Sequence[Any]) -> list[str]:
        self.writer.names.update(zip(block.inputs, map(self.writer.name_of, arguments), strict=True))
        return self.emit(block, block.outputs)

    def emit_cond(self, op: Op) -> list[str]:
        predicate, *captured = op.operands
        taken, other = (
            self.writer.subgraph([], [y.spec for y in block.outputs], functools.partial(self.inline, block, captured))
            for block in op.blocks
        )
        return self.writer.many("If", len(op.outputs), predicate, then_branch=taken, else_branch=other)

    def emit_scan(self, op: Op) -> list[str]:
        """As a Loop, because ONNX's Scan needs an input to scan and cannot make zero steps."""
        w, (body,), length, backwards = self.writer, op.blocks, op.attrs["length"], op.attrs["reverse"]
        _, carry, xs, captured = scan_parts(op.operands, op.attrs)

        def step(trip: str, goes_on: str, *state: str) -> list[str]:
            index = w.op("Sub", w.size(length - 1), trip) if backwards else trip
            return [goes_on, *self.inline(body, [index, *state, *(w.op("Gather", x, index) for x in xs), *captured])]

        trips = w.size(length)
        graph = w.subgraph([INDEX, TRUTH, *(c.spec for c in carry)], [TRUTH, *(y.spec for y in body.outputs)], step)
        results = w.many("Loop", len(op.outputs), trips, np.True_, *carry, body=graph)
        for i in range(len(carry), len(results)):  # after zero steps the runtime does not know a row's shape
            rows = w.op("Reshape", results[i], w.sizes(op.outputs[i].shape), allowzero=1)
            results[i] = reverse(w, rows, (0,)) if backwards else rows
        return results

    def emit_while_loop(self, op: Op) -> list[str]:
        w, (test, body), count = self.writer, op.blocks, op.attrs["num_carry"]
        carry, captured = op.operands[:count], op.operands[count:]

        def step(trip: str, goes_on: str, *state: str) -> list[str]:
            new, done = self.inline(body, [trip, *state[:-1], *captured]), w.op("Add", trip, w.size(1))
            return [*self.inline(test, [done, *new, *captured]), *new, done]

        (starts,) = self.inline(test, [w.size(0), *op.operands])
        specs = [output.spec for output in op.outputs]
        graph = w.subgraph([INDEX, TRUTH, *specs], [TRUTH, *specs], step)
        return w.many("Loop", len(specs), None, starts, *carry, w.size(0), body=graph)


def _names_read(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    inner = [_names_read(graph.node) for node in nodes for graph in subgraphs(node)]
    return {name for node in nodes for name in node.input}.union(*inner)
