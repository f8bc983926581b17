"""Effects as dataflow. Each takes a token from the one before it, and the last token is written to a slot.

So no later pass and no back end has to know of effects: none can drop, merge or reorder them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.ir.dtypes import bool_
from staticgraph.ir.graph import Block, Op
from staticgraph.ir.value import Spec, Value
from staticgraph.ops.control_ops import COND, SCAN, Inline
from staticgraph.ops.effects import EffectLog
from staticgraph.ops.operands import as_value
from staticgraph.ops.registry import KEEPS_FINITE, REGISTRY, Kind, OpDef, no_gradient

TOKEN = Spec((), bool_)  # always true
TOKEN_SLOT = "grad/effects"  # no user's name can clash with it


class Effects(EffectLog):
    """Those of one kind of run. Its steps perform each through `definition`, which takes a value and a token."""

    def __init__(self) -> None:
        super().__init__()
        self.definition = OpDef(
            "effect", Kind.CALLBACK, lambda *operands, **attrs: TOKEN, self._compute, no_gradient,
            may_fail=True, finiteness=KEEPS_FINITE,
        )  # fmt: skip

    def _compute(self, x: np.ndarray, token: np.ndarray, op_type: str, **attrs: Any) -> np.ndarray:
        self.perform(REGISTRY[op_type], x, attrs)
        return token


class TokenChain:
    """Records the ops that have effects. `inline` lowers a block, and so comes back here for those in it."""

    def __init__(self, effects: Effects, inline: Inline) -> None:
        self.effects, self.inline = effects, inline
        self.token: Value | None = None

    def record(self, op: Op, operands: list[Any], attrs: Mapping[str, Any]) -> Sequence[Any]:
        token = as_value(True) if self.token is None else self.token
        if not op.blocks:
            self.token = self.effects.definition(operands[0], token, op_type=op.type, **attrs)
            return operands[:1]
        record = self._branch if op.definition is COND else self._loop
        self.token, *outputs = record(op, operands, attrs, token)
        return outputs

    def _through(self, block: Block, arguments: Sequence[Any], token: Value) -> list[Any]:
        self.token = token
        outputs = self.inline(block, arguments)
        return [self.token, *outputs]

    def _branch(self, op: Op, operands: list[Any], attrs: Mapping[str, Any], token: Value) -> list[Any]:
        return op.definition.rebuild(op, operands, attrs, lambda block, given: self._through(block, given, token))

    def _loop(self, op: Op, operands: list[Any], attrs: Mapping[str, Any], token: Value) -> list[Any]:
        """The token is the first of the carry."""

        def inline(block: Block, arguments: Sequence[Any]) -> list[Any]:
            index, carried, *rest = arguments
            results = self._through(block, [index, *rest], carried)
            is_condition = block is not op.blocks[-1]
            return [results[1] & results[0]] if is_condition else results

        first = 1 if op.definition is SCAN else 0
        operands = [*operands[:first], token, *operands[first:]]
        return op.definition.rebuild(op, operands, {**attrs, "num_carry": attrs["num_carry"] + 1}, inline)
