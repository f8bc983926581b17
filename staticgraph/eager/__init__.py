"""Eager mode: ops run at once, on Tensors, and leave a graph behind for the reverse walk."""

from staticgraph.eager.backward import grad, no_grad
from staticgraph.eager.mode import Eager as _Eager
from staticgraph.eager.tensor import Tensor, to_tensor
from staticgraph.ops.apply import Hooks as _Hooks

__all__ = ["Tensor", "grad", "no_grad", "to_tensor"]

_Hooks.eager = _Eager()
