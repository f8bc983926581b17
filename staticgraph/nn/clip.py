"""Gradient clipping, for an optimizer's `grad_clip`. Each is also a function of a list of (parameter, gradient)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from staticgraph import ops
from staticgraph.autodiff.sparse import distinct_values, values_of, with_values
from staticgraph.ir.dtypes import float64
from staticgraph.ir.value import Value
from staticgraph.nn.arguments import number, require
from staticgraph.ops.operands import as_value

Pairs = Sequence[tuple[Any, Any]]


class ClipGradByValue:
    """Clips each element to [min, max]; `min` defaults to `-max`."""

    def __init__(self, max: float, min: float | None = None) -> None:
        self.max = number(self, "max", max, low=0 if min is None else -math.inf)
        self.min = -self.max if min is None else number(self, "min", min, low=-math.inf)
        require(self, self.min <= self.max, "min <= max", f"{min} and {max}")

    def __call__(self, params_grads: Pairs) -> Pairs:
        return [(p, with_values(g, ops.clip(values_of(g), self.min, self.max))) for p, g in params_grads]


def _joint_norm(parts: Sequence[Value]) -> Value:
    """The norm of all their elements. float64 holds the squares of float32; its own need the care of `norm`."""
    if any(part.dtype is float64 for part in parts):
        return ops.norm(ops.stack([ops.norm(as_value(part, float64)) for part in parts]))
    return ops.sqrt(ops.add_n([as_value(part, float64).square().sum() for part in parts]))


class _ClipByNorm:
    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = number(self, "clip_norm", clip_norm)
        require(self, clip_norm > 0, "a clip_norm above 0", clip_norm)

    def _clip_together(self, params_grads: Pairs) -> Pairs:
        if not params_grads:
            return []
        norm = _joint_norm([as_value(distinct_values(grad)) for _, grad in params_grads])
        scale = self.clip_norm / ops.maximum(norm, self.clip_norm)
        scaled = [values_of(g) * as_value(scale, values_of(g).dtype) for _, g in params_grads]
        return [(p, with_values(g, values)) for (p, g), values in zip(params_grads, scaled)]


class ClipGradByNorm(_ClipByNorm):
    """Scales each gradient down, on its own, to an L2 norm of at most `clip_norm`."""

    def __call__(self, params_grads: Pairs) -> Pairs:
        return [self._clip_together([pair])[0] for pair in params_grads]


class ClipGradByGlobalNorm(_ClipByNorm):
    """Scales all gradients down, by one factor, to a joint L2 norm of at most `clip_norm`.

    >>> optimizer = sg.optimizer.Adam(grad_clip=sg.nn.ClipGradByGlobalNorm(1.0))
    """

    def __call__(self, params_grads: Pairs) -> Pairs:
        return self._clip_together(params_grads)
