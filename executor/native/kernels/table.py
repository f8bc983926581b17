"""How each op runs natively. An op that is not here runs in Python, or is decomposed if it is a composite."""

from __future__ import annotations

import importlib

from staticgraph.executor.native.codegen.maths import POINTWISE
from staticgraph.executor.native.graph import translate, translate_control
from staticgraph.executor.native.graph.kernel import Rule
from staticgraph.executor.native.kernels.matmul.kernel import MATMUL
from staticgraph.executor.native.kernels.selection import TOPK
from staticgraph.executor.native.kernels.sorting import ARGSORT

_COMMON: dict[str, Rule] = {
    **{name: translate.pointwise_rule(maths.cost) for name, maths in POINTWISE.items()},
    **translate.RULES,
    **translate_control.RULES,
    "matmul": MATMUL,
    "argsort_last": ARGSORT,
    "topk": TOPK,
}
# The modules here whose `RULES` are imported only when a program has one of these ops, so that others start sooner.
ON_DEMAND = {
    "attention": "scaled_dot_product_attention attention_grad",
    "convolution.rules": """channels_last_conv channels_last_conv_input_grad channels_last_conv_weight_grad
        channels_last_max_pool channels_last_max_pool_grad""",
    "extremes": "argmax argmin",
    "fft": "dft rdft irdft",
    "interleaving": "interleave deinterleave",
    "linalg.rules": "solve_triangular cholesky cholesky_gradient lu_factor lu_solve qr svd eigh",
}
_MODULES = {op_type: module for module, op_types in ON_DEMAND.items() for op_type in op_types.split()}


def rules_of(module: str) -> dict[str, Rule]:
    return importlib.import_module(f"{__package__}.{module}").RULES


class _Rules(dict[str, Rule]):
    def get(self, op_type: str, default: None = None) -> Rule | None:  # type: ignore[override]
        if op_type in _MODULES and op_type not in self:
            self.update(rules_of(_MODULES[op_type]))
        return super().get(op_type)


RULES = _Rules(_COMMON)
