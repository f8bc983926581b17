"""Not computing a value more often than it must be: CSE, constant folding and LICM."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import Error
from staticgraph.ir.context import context, using
from staticgraph.ir.dims import is_static
from staticgraph.ir.extents import holds_extents
from staticgraph.ir.graph import Variable
from staticgraph.ops.inference import attrs_key, infer
from staticgraph.ops.operands import CONSTANT, to_array
from staticgraph.ops.registry import OpDef
from staticgraph.ops.views import BROADCAST_TO
from staticgraph.passes.rewriter.recorders import Recorder
from staticgraph.passes.rewriter.rules import made_by

_MAX_CONSTANT_SIZE = 4096  # of one that is compared with others, or made by folding


def share_subexpressions(following: Recorder) -> Recorder:
    """Common subexpression elimination. A sub-block also reuses what the blocks around it have."""
    seen: dict[Hashable, list[Variable]] = {}

    def recorder(definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
        if definition is CONSTANT and attrs["value"].size > _MAX_CONSTANT_SIZE:
            return following(definition, operands, attrs)
        serials = [-1 if operand is None else operand.serial for operand in operands]
        if definition.is_commutative:
            serials.sort()
        key, block = (definition, attrs_key(attrs), *serials), context.block
        assert block is not None
        outputs = seen.get(key)
        if outputs is None or (outputs[0].block is not block and not block.is_within(outputs[0].block)):
            outputs = seen[key] = following(definition, operands, attrs)
        return outputs

    return recorder


def fold_constants(following: Recorder) -> Recorder:
    def recorder(definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
        return _folded(definition, operands, attrs) or following(definition, operands, attrs)

    return recorder


def _folded(definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any] | None:
    if definition.compute is None or not operands or definition is BROADCAST_TO:  # a broadcast is cheaper left as it is
        return None
    for operand in operands:
        if operand is None or made_by(operand, "constant") is None:
            return None
    specs = infer(definition, operands, attrs)
    if holds_extents([*specs, *attrs.values()]):
        return None
    if not all(is_static(spec.shape) and math.prod(spec.shape) <= _MAX_CONSTANT_SIZE for spec in specs):
        return None
    try:
        with np.errstate(all="ignore"):
            result = definition.compute(*(operand.op.attrs["value"] for operand in operands), **attrs)
    except Error:  # it may sit in a branch that is never taken
        return None
    return [CONSTANT(value=to_array(value, spec.dtype)) for value, spec in zip(definition.listed(result), specs)]


def hoist_invariants(following: Recorder) -> Recorder:
    """Loop-invariant code motion. What may fail stays, as the loop may take no step."""

    def recorder(definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
        block = context.block
        assert block is not None
        if not block.is_loop or definition.may_fail:
            return following(definition, operands, attrs)
        depth = max((operand.block.depth for operand in operands if operand is not None), default=0)
        while block.is_loop and block.depth > depth:
            assert block.parent is not None
            block = block.parent
        with using(block=block):
            return following(definition, operands, attrs)

    return recorder
