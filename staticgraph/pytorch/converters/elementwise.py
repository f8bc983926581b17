"""Arithmetic, comparisons, activations, and tensors made from a number or at random."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from staticgraph import ops
from staticgraph.ir.dtypes import bool_, float64, is_float
from staticgraph.ir.value import Spec
from staticgraph.ops.operands import as_value
from staticgraph.pytorch.converters.table import converts

_SAME_NAME = """ceil cos cosh erf exp expm1 floor i0 log log1p log2 reciprocal relu rsqrt sigmoid sign silu sin sinh
sqrt square tan tanh log_sigmoid log10 lgamma digamma erfc erfinv"""
_UNARY = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    "neg": ops.negative, "acos": ops.arccos, "asin": ops.arcsin, "atan": ops.arctan, "round.default": ops.round,
    "acosh": ops.arccosh, "asinh": ops.arcsinh, "atanh": ops.arctanh,
    "special_ndtr": ops.ndtr, "special_log_ndtr": ops.log_ndtr,
    "special_i0e": ops.i0e, "special_i1": ops.i1, "special_i1e": ops.i1e,
}  # fmt: skip
_BINARY: dict[str, Callable[..., Any]] = {
    "mul": ops.multiply, "div": ops.divide, "true_divide": ops.divide, "pow": ops.power, "atan2": ops.arctan2,
    "maximum max.other": ops.maximum, "minimum min.other": ops.minimum, "logaddexp": ops.logaddexp,
    "remainder": ops.remainder, "floor_divide": ops.floor_divide, "hypot": ops.hypot, "xlogy": ops.xlogy,
}  # fmt: skip
# These give bools, so their operands are not cast to the result's dtype.
_PREDICATES: dict[str, Callable[..., Any]] = {
    "eq": ops.equal, "ne": ops.not_equal, "lt": ops.less, "le": ops.less_equal, "gt": ops.greater,
    "ge": ops.greater_equal, "isnan": ops.isnan, "isinf": ops.isinf, "isfinite": ops.isfinite,
    "logical_and": ops.logical_and, "logical_or": ops.logical_or, "logical_xor": ops.logical_xor,
    "logical_not": ops.logical_not,
}  # fmt: skip
_BITWISE: dict[str, Callable[..., Any]] = {
    "bitwise_and __and__": ops.logical_and, "bitwise_or __or__": ops.logical_or,
    "bitwise_xor __xor__": ops.logical_xor, "bitwise_not": ops.logical_not,
}  # fmt: skip


def _in_result_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, result: function(*(as_value(x, result.dtype) for x in operands))


def _all_bool(*operands: Any) -> bool:
    return all(isinstance(x, bool) or str(getattr(x, "dtype", "")) == "torch.bool" for x in operands)


for _names, _function in (_UNARY | _BINARY).items():
    converts(_names)(_in_result_dtype(_function))
for _names, _function in _PREDICATES.items():
    converts(_names)(_function)
for _names, _function in _BITWISE.items():
    converts(_names, when=_all_bool)(_function)


def _scaled(x: Any, factor: Any, result: Spec) -> Any:
    x = as_value(x, result.dtype)
    return x if isinstance(factor, int | float) and factor == 1 else x * as_value(factor, result.dtype)


converts("add")(lambda x, y, alpha=1, *, result: as_value(x, result.dtype) + _scaled(y, alpha, result))
converts("sub")(lambda x, y, alpha=1, *, result: as_value(x, result.dtype) - _scaled(y, alpha, result))
converts("where.self")(lambda chosen, x, y, *, result: ops.where(chosen, *(as_value(v, result.dtype) for v in (x, y))))
converts("masked_fill")(lambda x, mask, value: ops.where(mask, as_value(value, x.dtype), x))
converts("round.decimals")(lambda x, *, decimals: ops.round(x, decimals))


converts("abs")(lambda x: ops.abs(x))
converts("exp2")(lambda x, *, result: ops.power(2, as_value(x, result.dtype)))
converts("polygamma")(lambda order, x: ops.polygamma(order, x))
converts("signbit")(lambda x: (x < 0) | (1 / x < 0))
converts("fmax")(_in_result_dtype(lambda x, y: ops.where((x >= y) | ops.isnan(y), x, y)))
converts("fmin")(_in_result_dtype(lambda x, y: ops.where((x <= y) | ops.isnan(y), x, y)))


@converts("trunc")
def _trunc(x: Any) -> Any:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


@converts("fmod")
def _fmod(x: Any, y: Any, *, result: Spec) -> Any:
    x, y = as_value(x, result.dtype), ops.abs(as_value(y, result.dtype))
    return ops.where(x < 0, -(-x % y), x % y)


@converts("div.Tensor_mode div.Scalar_mode")
def _divide(x: Any, y: Any, *, rounding_mode: str | None, result: Spec) -> Any:
    x, y = as_value(x, result.dtype), as_value(y, result.dtype)
    if rounding_mode == "trunc":
        return _trunc(x / y) if is_float(result.dtype) else (x - _fmod(x, y, result=result)) // y
    return x // y if rounding_mode == "floor" else x / y


@converts("clamp clip clamp_min")
def _clamp(x: Any, low: Any = None, high: Any = None, *, result: Spec) -> Any:
    low, high = (None if bound is None else as_value(bound, result.dtype) for bound in (low, high))
    return ops.clip(as_value(x, result.dtype), low, high)


converts("clamp_max")(lambda x, high, *, result: _clamp(x, None, high, result=result))


@converts("hardtanh relu6")
def _hardtanh(x: Any, low: float = 0, high: float = 6) -> Any:
    """Unlike `clip`, it passes no gradient on a bound."""
    return ops.where(x <= low, as_value(low, x.dtype), ops.where(x >= high, as_value(high, x.dtype), x))


converts("gelu")(lambda x, *, approximate: ops.gelu(x, approximate == "tanh"))
converts("leaky_relu")(lambda x, slope: ops.leaky_relu(x, slope))
converts("softplus")(lambda x, beta, threshold: ops.softplus(x, beta, threshold))


@converts("elu")
def _elu(x: Any, alpha: float, scale: float, gain: float) -> Any:
    return scale * ops.where(x > 0, x, alpha * ops.expm1(ops.where(x > 0, 0, x) * gain))


@converts("sinc")
def _sinc(x: Any, *, result: Spec) -> Any:
    """PyTorch's decomposition has a NaN gradient at 0."""
    angle = as_value(x, result.dtype) * math.pi
    safe = ops.where(angle == 0, 1, angle)
    return ops.where(angle == 0, 1 - angle * angle / 6, ops.sin(safe) / safe)


def _filled(value: Any, result: Spec) -> Any:
    return ops.full(result.shape, as_value(value, result.dtype))


_EMPTY = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
converts(f"zeros zeros_like new_zeros zero {_EMPTY}")(lambda *_, dtype=None, result: _filled(0, result))
converts("ones ones_like new_ones")(lambda *_, dtype, result: _filled(1, result))
converts("full full_like new_full scalar_tensor fill")(lambda *args, dtype=None, result: _filled(args[-1], result))
converts("copy")(lambda old, new, *, result: _filled(new, result))
converts("eye")(lambda *sizes, dtype, result: ops.eye(result.shape[0], result.shape[1], dtype=result.dtype))


@converts("arange")
def _arange(*bounds: Any, dtype: Any, result: Spec) -> Any:
    counts = ops.arange(result.shape[0])
    if len(bounds) == 1:
        return counts
    start, _, step = (*bounds, 1)[:3]
    counts = as_value(counts, float64) if is_float(result.dtype) else counts
    return counts * step + start


converts("rand rand_like")(lambda *_, dtype, result: ops.uniform(result.shape, dtype=result.dtype))
converts("randn randn_like")(lambda *_, dtype, result: ops.normal(result.shape, dtype=result.dtype))
converts("uniform uniform_")(lambda x, low, high: ops.uniform(x.shape, low, high, x.dtype))
converts("normal_ normal_functional")(lambda x, mean, std: ops.normal(x.shape, mean, std, x.dtype))
converts("randint.default")(lambda high, size, *, dtype, result: ops.randint(0, high, result.shape))
converts("randint.low")(lambda low, high, size, *, dtype, result: ops.randint(low, high, result.shape))
converts("randint_like.default")(lambda x, high, *, dtype: ops.randint(0, high, x.shape))
converts("randint_like.low_dtype")(lambda x, low, high, *, dtype: ops.randint(low, high, x.shape))


@converts("bernoulli bernoulli_")
def _bernoulli(x: Any, p: Any = None) -> Any:
    return as_value(ops.uniform(x.shape) < (x if p is None else p), bool_)


converts("randperm")(lambda count, *, dtype: ops.permutation(count))


@converts("multinomial")
def _multinomial(weights: Any, count: Any, replacement: bool, *, result: Spec) -> Any:
    if replacement:
        return ops.categorical(ops.log(weights)[..., None, :], result.shape)
    arrivals = -ops.log1p(-ops.uniform(weights.shape, dtype=weights.dtype))  # the first to arrive are drawn
    return ops.topk(ops.where(weights > 0, weights / arrivals, 0), count)[1]
