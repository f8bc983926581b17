"""Defining a pointwise primitive: its type inference, and a gradient that undoes the broadcast."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.ir.dims import broadcast_shapes
from staticgraph.ir.dtypes import (
    COMPLEX,
    Category,
    bool_,
)
from staticgraph.ir.value import Spec
from staticgraph.ops.axes import POINTWISE
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import check_dtypes
from staticgraph.ops.registry import (
    GradientRule,
    Kind,
    OpDef,
    OpLike,
    define,
    holomorphic,
    no_gradient,
    one_per_output,
    per_input,
)
from staticgraph.ops.views import sum_to


def unbroadcasting(*rules: Callable[..., Any] | None) -> GradientRule:
    """Like `per_input`, and each gradient is summed back to its operand's shape."""
    rule = per_input(*rules)

    def gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        grads = rule(op, cotangents, wanted)
        return [None if g is None else sum_to(g, x.shape) for g, x in zip(grads, op.operands)]

    return gradient


def define_pointwise(name: str, **fields: Any) -> OpDef:
    """Define a pointwise primitive with an `infer` of its own."""
    return define(name, Kind.POINTWISE, axes=POINTWISE, flops=one_per_output, **fields)


def pointwise(
    name: str,
    arity: int,
    accepts: Category,
    compute: Callable[..., Any],
    *rules: Callable[..., Any] | None,
    predicate: bool = False,
    **fields: Any,
) -> OpDef:
    """Define a pointwise primitive on operands of one dtype, with a `rule(g, out, *operands)` for each."""

    def infer(*specs: Spec) -> Spec:
        expect(len(specs) == arity, f"{arity} operands", len(specs))
        dtype = check_dtypes(accepts, *specs)
        return Spec(broadcast_shapes(*(spec.shape for spec in specs)), bool_ if predicate else dtype)

    if rules:
        is_linear = any(0 in group and arity - 1 in group for group in fields.get("linear_in", ()))
        gradient = unbroadcasting(*rules)
        fields["gradient"] = holomorphic(gradient) if COMPLEX in accepts and not is_linear else gradient
    return define_pointwise(name, infer=infer, compute=compute, **fields)


def piecewise_constant(name: str, arity: int, accepts: Category, compute: Callable[..., Any], **fields: Any) -> OpDef:
    """Define a pointwise primitive that is constant between its jumps, and so has no gradient."""
    return pointwise(name, arity, accepts, compute, gradient=no_gradient, **fields)
