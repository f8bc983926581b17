"""Weight penalties, for an optimizer's `weight_decay`. Each adds its gradient to the loss's, after clipping."""

from __future__ import annotations

from staticgraph import ops
from staticgraph.hints import hint_module
from staticgraph.ir.value import Value
from staticgraph.nn.arguments import number

__all__ = ["L1Decay", "L2Decay"]


class _Decay:
    def __init__(self, coeff: float = 0.0) -> None:
        self.coeff = number(self, "coeff", coeff)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.coeff})"


class L1Decay(_Decay):
    """The penalty `coeff * sum(abs(w))`."""

    def __call__(self, weight: Value) -> Value:
        return self.coeff * ops.sign(weight)


class L2Decay(_Decay):
    """The penalty `coeff / 2 * sum(w**2)`. A plain number for `weight_decay` means this."""

    def __call__(self, weight: Value) -> Value:
        return self.coeff * weight


hint_module(__name__)
