"""The types of an op's outputs, from the types of its operands."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import Error, InvalidValueError
from staticgraph.ir.context import context, entering
from staticgraph.ir.dims import check_shape
from staticgraph.ir.graph import Block
from staticgraph.ir.program import Program
from staticgraph.ir.scopes import layer_clause
from staticgraph.ir.value import Spec
from staticgraph.ops.registry import REGISTRY, Kind, OpDef

_MAX_REMEMBERED = 8192
_remembered: dict[Hashable, list[Spec]] = {}


def exact_key(item: Any) -> Any:
    """A key that tells 1, 1.0, True, 0.0 and -0.0 apart, also inside tuples and arrays."""
    kind = type(item)
    if kind is int or kind is str:
        return item
    if kind is tuple:
        return tuple([part if type(part) is int else exact_key(part) for part in item])
    if kind is np.ndarray:
        return (kind, item.dtype, item.shape, item.tobytes())
    return (kind, item.hex() if isinstance(item, float) else item)


def attrs_key(attrs: Mapping[str, Any]) -> Hashable:
    return tuple([(name, exact_key(value)) for name, value in attrs.items()]) if attrs else ()


def infer(
    definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any], blocks: Sequence[Block] = ()
) -> list[Spec]:
    """The output types, or an error that names the op. An operand is None or has a shape and a dtype."""
    try:
        if blocks or definition.kind is Kind.SOURCE or REGISTRY.get(definition.name) is not definition:
            return _infer(definition, operands, {**attrs, "blocks": blocks} if blocks else attrs)
        key = (definition, attrs_key(attrs), *[None if v is None else (v.shape, v.dtype) for v in operands])
        specs = _remembered.get(key)
        if specs is None:
            if len(_remembered) >= _MAX_REMEMBERED:
                _remembered.clear()
            specs = _remembered[key] = _infer(definition, operands, attrs)
        return specs
    except Error as error:
        raise blame(error, definition.name) from None


def blame(error: Error, op_type: str) -> Error:
    """The error, naming the op and the line that recorded it. For a part of a user's op, that op comes first."""
    message, names = error.message, [op_type]
    if context.origin is not None:
        error.source, outer = context.origin.source, context.origin.op_type
        error.within = layer_clause(context.origin.scope)
        message, names = message.removeprefix(f"{outer}: "), [op_type, outer]
    for name in names:
        message = message if message.startswith(f"{name}: ") else f"{name}: {message}"
    error.message, error.args = message, (message,)
    return error


def _infer(definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Spec]:
    specs = [None if operand is None else Spec(operand.shape, operand.dtype) for operand in operands]
    if definition.infer is not None:
        result = definition.infer(*specs, **attrs)
    else:
        assert definition.body is not None
        scratch = Program()
        with entering(scratch):
            result = definition.body(*[s and scratch.global_block().add_argument(s) for s in specs], **attrs)
    return [Spec(check_shape(r.shape), r.dtype) for r in definition.listed(result)]


def expect(condition: object, expected: str, *got: Any) -> None:
    if not condition:
        raise InvalidValueError(f"expected {expected}, got {' and '.join(str(getattr(g, 'spec', g)) for g in got)}")
