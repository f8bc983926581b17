"""Keeping broadcasts lazy: an op on broadcast values is done on the small ones, and its result broadcast."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from staticgraph.ir.value import Value
from staticgraph.ops.inference import infer
from staticgraph.ops.registry import Kind, OpDef
from staticgraph.ops.views import spread, with_shape
from staticgraph.passes.rewriter.recorders import Recorder
from staticgraph.passes.rewriter.rules import made_by


def unbroadcast(value: Value) -> Value:
    op = made_by(value, "broadcast_to")
    return value if op is None else op.operands[0]


def delay_broadcasts(following: Recorder) -> Recorder:
    def recorder(definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
        kind = definition.kind
        if (kind is Kind.POINTWISE or kind is Kind.VIEW) and any(made_by(x, "broadcast_to") for x in operands):
            sources, specs = list(map(unbroadcast, operands)), infer(definition, operands, attrs)
            shape = specs[0].shape
            if kind is Kind.POINTWISE and (0 not in shape or not definition.may_fail):
                return [spread(small, shape) for small in definition.listed(definition(*sources, **attrs))]
            if kind is Kind.VIEW and sources[0].size == 1:
                return [spread(with_shape(sources[0], ()), shape)]
        return following(definition, operands, attrs)

    return recorder
