"""Reductions, running sums and products of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from staticgraph import ops
from staticgraph.ir.value import Spec
from staticgraph.ops.operands import as_value
from staticgraph.pytorch.converters.shapes import at_least_1d
from staticgraph.pytorch.converters.table import converts


def _axes(x: Any, axes: Any) -> Any:
    """To PyTorch an empty list means every axis, and a scalar has an axis 0."""
    return None if x.ndim == 0 or axes == [] else axes


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(x: Any, axes: Any = None, keepdim: bool = False, *, dtype: Any = None, result: Spec) -> Any:
        return function(as_value(x, result.dtype), _axes(x, axes), keepdim)

    return convert


_REDUCTIONS = {
    "sum": ops.sum, "mean": ops.mean, "prod": ops.prod, "amax max.default": ops.max, "amin min.default": ops.min,
    "logsumexp": ops.logsumexp,
}  # fmt: skip
for _names, _function in _REDUCTIONS.items():
    converts(_names)(_reduction(_function))

converts("any")(lambda x, axes=None, keepdim=False: ops.any(x, axes if x.ndim else None, keepdim))
converts("all")(lambda x, axes=None, keepdim=False: ops.all(x, axes if x.ndim else None, keepdim))
converts("argmax")(lambda x, axis, keepdim: ops.argmax(x, _axes(x, axis), keepdim))
converts("argmin")(lambda x, axis, keepdim: ops.argmin(x, _axes(x, axis), keepdim))
converts("cumsum")(lambda x, axis, *, dtype, result: ops.cumsum(as_value(x, result.dtype), _axes(x, axis)))
converts("cumprod")(lambda x, axis, *, dtype, result: ops.cumprod(as_value(x, result.dtype), _axes(x, axis)))


def _spread_measure(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(x: Any, axes: Any, *, correction: Any, keepdim: bool) -> Any:
        return function(x, _axes(x, axes), keepdim, ddof=1 if correction is None else correction)

    return convert


converts("var.correction")(_spread_measure(ops.var))
converts("std.correction")(_spread_measure(ops.std))


@converts("linalg_vector_norm")
def _vector_norm(x: Any, order: float, axes: Any, keepdim: bool, *, dtype: Any, result: Spec) -> Any:
    return ops.norm(x if dtype is None else as_value(x, dtype), order, _axes(x, axes), keepdim)


def _along_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis, _, *, result: function(as_value(at_least_1d(x), result.dtype), axis)


converts("softmax _softmax")(_along_axis(ops.softmax))
converts("log_softmax _log_softmax")(_along_axis(ops.log_softmax))
converts("matmul mm bmm mv dot")(lambda a, b: ops.matmul(a, b))


@converts("linear")
def _linear(x: Any, weight: Any, bias: Any) -> Any:
    if weight.ndim == 2:
        return ops.linear(x, weight.T, bias)
    return x @ weight if bias is None else x @ weight + bias


@converts("einsum")
def _einsum(equation: str, operands: Sequence[Any], *, path: Any) -> Any:
    return ops.einsum(equation, *operands)


@converts("addbmm")
def _addbmm(x: Any, a: Any, b: Any, *, beta: Any, alpha: Any) -> Any:
    total = alpha * ops.einsum("bij,bjk->ik", a, b)
    return total if beta == 0 else total + beta * x


@converts("bilinear")
def _bilinear(x: Any, y: Any, weight: Any, bias: Any) -> Any:
    product = ops.einsum("...i,oij,...j->...o", x, weight, y)
    return product if bias is None else product + bias


converts("_cdist_forward")(lambda x, y, order, mode: ops.norm(x[..., None, :] - y[..., None, :, :], order, -1))


def _is_grouped_by_rows(x: Any, weights: Any, ends: Any, bias: Any = None, dtype: Any = None) -> bool:
    return x.ndim == 2 and weights.ndim == 3 and bias is None


@converts("_grouped_mm transformers.grouped_mm_fallback", when=_is_grouped_by_rows)
def _grouped_matmul(x: Any, weights: Any, ends: Any, bias: None = None, dtype: Any = None) -> Any:
    """The rows up to `ends[0]` times `weights[0]`, and so on, as in a mixture of experts.

    Each group is padded to whole blocks of the mean group's size, which takes at most two blocks a group. So the
    shapes are fixed, and the work is at most doubled.
    """
    rows, groups = x.shape[0], weights.shape[0]
    block = (rows + groups - 1) // groups
    ends = ops.cast(ends, "int64")
    starts = ops.pad(ends, [(1, 0)])[:-1]
    block_ends = ops.cumsum((ends - starts + block - 1) // block)
    block_starts = ops.pad(block_ends, [(1, 0)])[:-1]

    def group_of(count: Any, bounds: Any) -> Any:
        return (ops.arange(count)[:, None] >= bounds[:-1]).sum(-1)

    owners, group = group_of(2 * groups, block_ends), group_of(rows, ends)
    firsts = starts[owners] + (ops.arange(2 * groups) - block_starts[owners]) * block
    products = x[ops.minimum(firsts[:, None] + ops.arange(block), rows - 1)] @ weights[owners]
    is_used = ops.arange(rows) < ends[-1]
    places = ops.where(is_used, block_starts[group] * block + ops.arange(rows) - starts[group], 0)
    return ops.where(is_used[:, None], products.reshape(2 * groups * block, -1)[places], 0)


@converts("logcumsumexp")
def _logcumsumexp(x: Any, axis: int) -> Any:
    rows = at_least_1d(x).swapaxes(0, axis)

    def step(state: Any, row: Any) -> Any:
        """The sum is kept relative to the greatest element so far, so that large inputs cost it no digits."""
        old_peak, total = state
        peak = ops.stop_gradient(ops.maximum(old_peak, row))
        shift = ops.where(ops.isfinite(peak), peak, 0)
        total = total * ops.exp(old_peak - shift) + ops.exp(row - shift)
        return (peak, total), ops.log(total) + shift

    start = ops.full(rows.shape[1:], -math.inf, x.dtype), ops.zeros(rows.shape[1:], x.dtype)
    return ops.scan(step, start, rows)[1].swapaxes(0, axis)
