"""Running an op now, and what a Tensor means inside a program."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.eager.draws import draws
from staticgraph.eager.graph import Node
from staticgraph.eager.kernels import MAX_KERNELS, Kernel, value_function
from staticgraph.eager.staging import Stage
from staticgraph.eager.tensor import Tensor, generate_name
from staticgraph.errors import Error, InvalidTypeError, InvalidValueError, OutOfMemoryError
from staticgraph.ir.context import context, entering, using
from staticgraph.ir.dtypes import is_differentiable
from staticgraph.ir.graph import Block, Variable
from staticgraph.ir.names import check_user_name
from staticgraph.ir.program import Program
from staticgraph.ops.apply import record
from staticgraph.ops.inference import attrs_key, blame, infer
from staticgraph.ops.operands import CONSTANT
from staticgraph.ops.registry import REGISTRY, Kind, OpDef
from staticgraph.ops.state import create_slot

_kernels: dict[Hashable, Kernel] = {}
# For each program, the Tensors that it has a copy of, by the name of the copy.
_copied: weakref.WeakKeyDictionary[Program, dict[str, weakref.ref[Tensor]]] = weakref.WeakKeyDictionary()


@np.errstate(all="ignore")
def _run_kernel(
    key: Hashable, definition: OpDef, operands: Sequence[Any], arrays: list[Any], attrs: Mapping[str, Any]
) -> tuple[Kernel, Any]:
    kernel = _kernels.get(key)
    if kernel is None:
        if len(_kernels) >= MAX_KERNELS:
            _kernels.clear()
        kernel = _kernels[key] = Kernel(definition, operands, attrs)
    try:
        return kernel, None if kernel.run is None else kernel.run(*arrays)
    except Error as error:
        raise blame(error, definition.name) from None
    except MemoryError as error:
        raise OutOfMemoryError(f"{definition.name}: {error}") from None


def _run_directly(definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[np.ndarray]:
    """An op whose Python code runs at every call."""
    if definition.body is not None:
        with using(is_grad_enabled=False):
            return [output.share() for output in value_function(definition, attrs)(*operands)]
    if definition.name == "train_mode":
        return [np.array(True)]
    if definition.name == "random_key":
        return [draws.next_key()]
    infer(definition, operands, attrs)
    assert definition.compute is not None
    results = definition.compute(*(None if x is None else x.numpy() for x in operands), **attrs)
    return [np.array(result, order="C") for result in definition.listed(results)]


def link(node: Node, results: Sequence[np.ndarray]) -> list[Tensor]:
    """The Tensors that `node` produced."""
    outputs = list(map(Tensor, results))
    for output in outputs:
        output.vertex = node.add_output(output.shape, output.dtype)
    return outputs


class Eager:
    """What `ops.apply` turns to for Tensors."""

    def apply(self, definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
        if definition is CONSTANT:
            return [Tensor(attrs["value"])]
        key: list[Any] = [definition, attrs_key(attrs) if attrs else ()]
        arrays: list[Any] = []
        links: list[Any] = []
        needs_gradient = False
        for operand in operands:
            if operand is None:
                key.append(None)
                arrays.append(None)
                links.append(None)
                continue
            key += operand.shape, operand.dtype
            arrays.append(operand.array)
            operand.is_sole_owner = False
            vertex = operand.vertex
            if vertex is None or vertex.stop_gradient:
                links.append(None)
            else:
                links.append(vertex)
                needs_gradient = True
        kernel = results = None
        is_plain = definition.kind is not Kind.CALLBACK and (definition.compute or definition.body) is not None
        if is_plain and REGISTRY.get(definition.name) is definition:
            kernel, results = _run_kernel(tuple(key), definition, operands, arrays, attrs)
        if results is None:
            results = _run_directly(definition, operands, attrs)
        needs_gradient = needs_gradient and (definition.has_many_outputs or is_differentiable(results[0].dtype))
        if needs_gradient and context.is_grad_enabled and definition.is_differentiable:
            return link(Node(definition, attrs, links, arrays, results, kernel), results)
        return list(map(Tensor, results))

    def create_slot(self, kind: str, value: Any, name: str | None, stem: str) -> Tensor:
        tensor = Tensor(value.numpy())
        stem = f"{context.scope}/{stem}" if context.scope else stem
        tensor.kind, tensor.name = kind, generate_name(stem) if name is None else check_user_name(name)
        return tensor

    def prepare_gradient(self, tensor: Any, block: Block) -> None:
        if isinstance(block.program, Stage):
            block.program.reveal_paths_from(tensor)

    def to_variable(self, tensor: Any, block: Block) -> Variable:
        if isinstance(block.program, Stage):
            return block.program.stand_in(tensor)
        if context.tracer is not None:
            return context.tracer.capture(tensor)
        if tensor.persistable:
            return _copy_into(block.program, tensor)
        if context.is_unguarded:
            raise InvalidTypeError(
                "an eager Tensor cannot be mixed with a Variable outside program_guard, because every run would "
                "see this one value; build it under the guard, or pass tensor.numpy() for a constant"
            )
        value = tensor.numpy()
        value.flags.writeable = False
        return record(block, CONSTANT, [], {"value": value})[0]


def has_copy_in_a_program(tensor: Tensor) -> bool:
    return any(tensor.name in copied for copied in _copied.values())


def _copy_into(program: Program, tensor: Tensor) -> Variable:
    """The program's slot for a persistable Tensor. It starts from the value that the Tensor has at first use."""
    name, copied = str(tensor.name), _copied.setdefault(program, {})
    if name not in program.variables:
        start = np.asarray(tensor.share(), order="C").view()  # no copy: a pretrained model's weights are large
        start.flags.writeable = False
        with entering(program):
            slot = create_slot(tensor.kind, tensor.shape, tensor.dtype, name, lambda *_: CONSTANT(value=start), "")
        slot.stop_gradient, copied[name] = tensor.stop_gradient, weakref.ref(tensor)
    slot = program.variables[name]
    if not slot.persistable or slot.spec != tensor.spec or (name in copied and copied[name]() is not tensor):
        raise InvalidValueError(f"the program already has another variable named {name!r}")
    return slot
