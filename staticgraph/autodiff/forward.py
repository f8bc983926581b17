"""Derivatives along a direction, on Variables and on eager Tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from staticgraph.autodiff.backward import as_list, as_seed
from staticgraph.autodiff.results import derivatives, floats, one_float, reverse
from staticgraph.autodiff.taylor.first_order import sum_present
from staticgraph.autodiff.taylor.walk import TaylorWalk
from staticgraph.ir.value import Refs, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import ones_like, or_zeros
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_int


def forward(targets: Sequence[Value], sources: Sequence[Value], tangents: Sequence[Value | None]) -> list[Any]:
    """The targets' tangents, with None for zeros."""
    given: dict[Any, tuple[Value, list[Value]]] = {}
    for source, tangent in zip(sources, tangents, strict=True):
        if tangent is not None:
            given.setdefault(source.primary, (source, []))[1].append(tangent)
    seeds = {source: [sum_present(parts)] for source, parts in given.values()}
    return [jet[0] for jet in TaylorWalk(1).run(seeds, targets)]


def _tangents(tangents: Any, inputs: Sequence[Value]) -> list[Any]:
    tangents = as_list(tangents)
    if len(inputs) == 1 and inputs[0].ndim and tangents and all(isinstance(t, int | float) for t in tangents):
        tangents = [tangents]
    expect(len(tangents) == len(inputs), f"{len(inputs)} tangents, one for each input", len(tangents))
    return list(map(as_seed, tangents, inputs))


@public
def jvp(targets: Refs, inputs: Refs, tangents: ValueLike) -> list[Value]:
    """How each target changes as the inputs move along the tangents: a list with one entry for each target.

    An input whose tangent is None stays fixed. A target that does not depend on the inputs gets zeros.

    >>> (change,) = sg.jvp(sg.tanh(x), x, direction)
    """
    ys, xs = floats(targets, "target"), floats(inputs, "input")
    vectors = _tangents(tangents, xs)
    return derivatives("jvp", ys, xs, lambda: or_zeros(forward(ys, xs, vectors), ys))


@public
def derivative(u: Value, x: Value, order: int = 1) -> Value:
    """`jvp` with a tangent of ones, `order` times over. It has the shape of `u`, and is zeros where it vanishes.

    With `x` of [n, 1] and rows that do not interact, it is each row's derivative. The products with weights grow with
    the order, and the pointwise work with its square.

    >>> residual = sg.derivative(u, t) - nu * sg.derivative(u, x, order=2)
    """
    u, x, order = one_float(u, "target"), one_float(x, "input"), as_int(order, "the order")
    expect(order >= 0, "an order of at least 0", order)

    def compute() -> list[Value]:
        return or_zeros(TaylorWalk(order).run({x: [ones_like(x)]}, [u])[0][-1:], [u]) if order else [u]

    return derivatives("derivative", [u], [x], compute)[0]


@overload
def hvp(y: Value, x: Value, v: ValueLike) -> Value: ...
@overload
def hvp(y: Value, x: Sequence[Value], v: Sequence[ValueLike | None]) -> list[Value]: ...
@public
def hvp(y: Value, x: Any, v: Any) -> Value | list[Value]:
    """The Hessian of the sum of `y` for `x`, times `v`. Lists for `x` and `v` give a list.

    >>> curvature = sg.hvp(loss, weight, direction)
    """
    y, xs = one_float(y, "target"), floats(x, "input")
    vectors = _tangents(v, xs)

    def compute() -> list[Value]:
        pairs = [(g, w) for g, w in zip(reverse([y], xs, [None]), vectors) if g is not None and w is not None]
        return or_zeros(reverse([g for g, _ in pairs], xs, [w for _, w in pairs]) if pairs else [None] * len(xs), xs)

    products = derivatives("hvp", [y], xs, compute)
    return products if isinstance(x, list | tuple) else products[0]
