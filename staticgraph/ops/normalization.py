"""Layer, RMS, group and batch normalisation.

Each gradient computes the statistics again from the input, so higher orders see how they depend on it.
The executor shares them with the forward op.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from staticgraph.errors import UnsupportedError
from staticgraph.ir.context import context
from staticgraph.ir.dims import Size, may_equal, shapes_may_equal
from staticgraph.ir.dtypes import float64
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.axes import BATCH_FIRST, over_leading_axes
from staticgraph.ops.elementwise import ASSIGN, stop_gradient, where
from staticgraph.ops.inference import expect
from staticgraph.ops.maths import rsqrt
from staticgraph.ops.moments import inverse_rms, moments, wide_moments
from staticgraph.ops.operands import as_int, as_real, as_value, promote
from staticgraph.ops.reductions import sum
from staticgraph.ops.registry import OpLike, composite, per_input
from staticgraph.ops.state import TRAIN_MODE, assign
from staticgraph.ops.views import spread, sum_to, with_shape, with_trailing_axes

__all__ = ["batch_norm", "group_norm", "layer_norm", "rms_norm"]


def _check_vectors(size: Size, **vectors: Any) -> None:
    for name, vector in vectors.items():
        expect(vector is None or shapes_may_equal(vector.shape, (size,)), f"a {name} of shape [{size}]", vector)


def _affine(x: Value, weight: Value, bias: Value | None = None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _row_mean(x: Value) -> Value:
    return sum(x, -1, keepdims=True) / x.shape[-1]


def _standard_rows(x: Value, eps: float) -> tuple[Value, Value]:
    """`x` with mean 0 and variance 1 along the last axis, and each row's factor."""
    rows = moments(x, (x.ndim - 1,), eps)
    return rows.centred * rows.factor, rows.factor


def _unit_rows(x: Value, eps: float) -> tuple[Value, Value]:
    """`x` scaled to a mean square of 1 along the last axis, and each row's factor."""
    factor = inverse_rms(x, (x.ndim - 1,), eps)
    return x * factor, factor


@composite("layer_norm_grad")
def _LAYER_NORM_GRAD(g: Value, x: Value, eps: float) -> Value:
    unit, factor = _standard_rows(x, eps)
    return (g - _row_mean(g) - unit * _row_mean(g * unit)) * factor


@composite(
    "layer_norm",
    axes=over_leading_axes(1, None, None),
    gradient=per_input(
        lambda g, out, x, weight, bias, eps: _LAYER_NORM_GRAD(_affine(g, weight), x, eps=eps),
        lambda g, out, x, weight, bias, eps: sum_to(g * _LAYER_NORM(x, None, None, eps=eps), weight.shape),
        lambda g, out, x, weight, bias, eps: sum_to(g, bias.shape),
    ),
)
def _LAYER_NORM(x: Value, weight: Value, bias: Value, eps: float) -> Value:
    expect(x.ndim > 0, "at least one axis", x)
    _check_vectors(x.shape[-1], weight=weight, bias=bias)
    return _affine(_standard_rows(x, eps)[0], weight, bias)


@public
def layer_norm(
    x: ValueLike, weight: ValueLike | None = None, bias: ValueLike | None = None, eps: float = 1e-5
) -> Value:
    """`x` with mean 0 and variance 1 along its last axis, times `weight`, plus `bias`.

    >>> y = sg.layer_norm(x, gain, bias)
    """
    return _LAYER_NORM(*promote(x, optional=(weight, bias), floating=True), eps=as_real(eps, "eps"))


@composite("rms_norm_grad")
def _RMS_NORM_GRAD(g: Value, x: Value, eps: float) -> Value:
    unit, factor = _unit_rows(x, eps)
    return (g - unit * _row_mean(g * unit)) * factor


@composite(
    "rms_norm",
    axes=over_leading_axes(1, None),
    gradient=per_input(
        lambda g, out, x, weight, eps: _RMS_NORM_GRAD(_affine(g, weight), x, eps=eps),
        lambda g, out, x, weight, eps: sum_to(g * _RMS_NORM(x, None, eps=eps), weight.shape),
    ),
)
def _RMS_NORM(x: Value, weight: Value, eps: float) -> Value:
    expect(x.ndim > 0, "at least one axis", x)
    _check_vectors(x.shape[-1], weight=weight)
    return _affine(_unit_rows(x, eps)[0], weight)


@public
def rms_norm(x: ValueLike, weight: ValueLike | None = None, eps: float | None = None) -> Value:
    """`x` with a mean square of 1 along its last axis, times `weight`. By default `eps` is the dtype's epsilon.

    >>> y = sg.rms_norm(x, gain, eps=1e-6)
    """
    x, weight = promote(x, optional=(weight,), floating=True)
    return _RMS_NORM(x, weight, eps=as_real(np.finfo(x.dtype).eps if eps is None else eps, "eps"))


def _per_channel(vector: Value, x: Value) -> Value:
    return None if vector is None else with_trailing_axes(vector, x.ndim - 2)


def _group_means(per_channel: Value, num_groups: int) -> Value:
    """For [batch, channels, 1, ...]: in each channel's place, the mean over its group."""
    batch, channels = per_channel.shape[:2]
    groups = with_shape(per_channel, (batch, num_groups, channels // num_groups))
    return with_shape(spread(_row_mean(groups), groups.shape), per_channel.shape)


def _unit_groups(x: Value, num_groups: int, eps: float) -> tuple[Value, Value]:
    """`x` normalised, and each channel's factor.

    Where it can, it takes each channel's moments first. That reads an image in whichever order it lies.
    """
    if x.dtype is float64 or x.ndim == 2:
        (batch, channels), width = x.shape[:2], x.shape[1] // num_groups
        groups = moments(with_shape(x, (batch, num_groups, width * math.prod(x.shape[2:]))), (2,), eps)
        factor = with_shape(spread(groups.factor, (batch, num_groups, width)), (batch, channels, *[1] * (x.ndim - 2)))
        return with_shape(groups.centred, x.shape) * factor, factor
    means, variances = wide_moments(x, tuple(range(2, x.ndim)))
    centre = _group_means(means, num_groups)
    factor = as_value(rsqrt(_group_means(variances + (means - centre).square(), num_groups) + eps), x.dtype)
    return (x - as_value(centre, x.dtype)) * factor, factor


def _group_norm_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    (g,), (x, weight, _) = cotangents, op.operands
    unit, factor = _unit_groups(x, **op.attrs)
    space, gain = tuple(range(2, x.ndim)), _per_channel(weight, x)
    total, projection = sum(g, space, keepdims=True), sum(g * unit, space, keepdims=True)
    grads: list[Value | None] = [None, None, None]
    if wanted[0]:
        shift, slope = (_group_means(_affine(s, gain), op.attrs["num_groups"]) for s in (total, projection))
        count = math.prod(x.shape[2:])
        grads[0] = (_affine(g, gain) - _affine(unit, slope / count, shift / count)) * factor
    for position, sums in ((1, projection), (2, total)):
        if wanted[position]:
            grads[position] = with_shape(sum(sums, 0), op.operands[position].shape)
    return grads


@composite("group_norm", axes=BATCH_FIRST, gradient=_group_norm_gradient)
def _GROUP_NORM(x: Value, weight: Value, bias: Value, num_groups: int, eps: float) -> Value:
    expect(x.ndim >= 2, "an input of shape [batch,channels,...]", x)
    channels = x.shape[1]
    fits = num_groups > 0 and may_equal(channels % num_groups, 0)
    expect(fits, f"a number of groups that divides {channels} channels", num_groups)
    _check_vectors(channels, weight=weight, bias=bias)
    return _affine(_unit_groups(x, num_groups, eps)[0], _per_channel(weight, x), _per_channel(bias, x))


@public
def group_norm(
    x: ValueLike, num_groups: int, weight: ValueLike | None = None, bias: ValueLike | None = None, eps: float = 1e-5
) -> Value:
    """Each sample's groups of channels (axis 1) normalised, then scaled and shifted per channel.

    >>> y = sg.group_norm(images, num_groups=3)
    """
    operands = promote(x, optional=(weight, bias), floating=True)
    return _GROUP_NORM(*operands, num_groups=as_int(num_groups, "num_groups"), eps=as_real(eps, "eps"))


def _batch_axes(x: Value) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _unit_channels(
    x: Value, running_mean: Value, running_var: Value, training: Value, eps: float
) -> tuple[Value, Value]:
    """`x` normalised by the batch's statistics or the running ones, and each channel's factor."""
    batch = moments(x, _batch_axes(x), eps)
    centred, factor = batch.centred, with_shape(batch.factor, x.shape[1:2])
    if running_mean is not None:
        centred = where(training, centred, x - _per_channel(running_mean, x))
        factor = where(training, factor, rsqrt(where(training, 1, running_var + eps)))
    return centred * _per_channel(factor, x), factor


def _batch_norm_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    g, (x, running_mean, running_var, weight, _, training) = cotangents[0], op.operands
    if g is None:
        return [None] * len(wanted)
    axes, count = _batch_axes(x), math.prod(x.shape[:1] + x.shape[2:])
    total: Any = sum(g, axes) if wanted[0] or wanted[1] or wanted[4] else None
    if not any(wanted[:4]):
        return [None, None, None, None, total, None]
    unit, factor = _unit_channels(x, running_mean, running_var, training, op.attrs["eps"])
    projection: Any = sum(g * unit, axes) if wanted[0] or wanted[2] or wanted[3] else None
    gain: Any = _affine(factor, weight) if any(wanted[:3]) else None
    grads = [None, None, None, projection, total, None]
    if wanted[0]:
        through_statistics = _affine(unit, _per_channel(projection / count, x), _per_channel(total / count, x))
        grads[0] = (g - where(training, through_statistics, 0)) * _per_channel(gain, x)
    if wanted[1]:
        grads[1] = where(training, 0, -total * gain)
    if wanted[2]:
        grads[2] = where(training, 0, -0.5 * projection * gain * factor)
    return grads


@composite("batch_norm", has_many_outputs=True, gradient=_batch_norm_gradient)
def BATCH_NORM(
    x: Value,
    running_mean: Value,
    running_var: Value,
    weight: Value,
    bias: Value,
    training: Value,
    momentum: float,
    eps: float,
    unbiased: bool = True,
) -> list[Value]:
    """The result and, if there are running statistics, their next values."""
    expect(x.ndim >= 2, "an input of shape [batch,channels,...]", x)
    expect((running_mean is None) == (running_var is None), "both running statistics or neither", "one")
    _check_vectors(x.shape[1], running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    unit, _ = _unit_channels(x, running_mean, running_var, training, eps)
    y = _affine(unit, _per_channel(weight, x), _per_channel(bias, x))
    if running_mean is None:
        return [y]
    batch, count = moments(x, _batch_axes(x), eps), as_value(math.prod(x.shape[:1] + x.shape[2:]), x.dtype)
    centre, variance = with_shape(batch.mean, running_mean.shape), with_shape(batch.variance, running_mean.shape)
    # One value has no unbiased variance, and a NaN would stay in the running statistics for good.
    moves = training & (count > int(unbiased))
    pairs = ((running_mean, centre), (running_var, variance * (count / (count - 1)) if unbiased else variance))
    return [y, *(stop_gradient(where(moves, old * (1 - momentum) + new * momentum, old)) for old, new in pairs)]


@public
def batch_norm(
    x: ValueLike,
    running_mean: ValueLike | None = None,
    running_var: ValueLike | None = None,
    weight: ValueLike | None = None,
    bias: ValueLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    """Each channel (axis 1) normalised, times `weight`, plus `bias`.

    With `training`, in a program in train mode, it uses the batch's statistics and moves the running ones towards
    them by `momentum`, as state updates. Otherwise it uses the running ones, or the batch's if there are none.

    >>> y = sg.batch_norm(images, running_mean, running_var, training=True)
    """
    updates = bool(training) and running_mean is not None
    x, *statistics, weight, bias = promote(x, optional=(running_mean, running_var, weight, bias), floating=True)
    if updates and context.block is not None and context.block.parent is not None:
        raise UnsupportedError(
            "running statistics cannot be updated inside control flow or vmap; call it outside, in eval mode or with "
            "no running statistics, or use layer_norm"
        )
    if updates and context.block is None:  # eagerly they change in place, and the gradient reads the old values
        statistics = [None if statistic is None else ASSIGN(statistic) for statistic in statistics]
    mode = TRAIN_MODE() if updates else as_value(running_mean is None)
    attrs = {"momentum": as_real(momentum, "momentum"), "eps": as_real(eps, "eps")}
    y, *moved = BATCH_NORM(x, *statistics, weight, bias, mode, **attrs)
    for slot, value in zip((running_mean, running_var), moved if updates else ()):
        assign(as_value(value, getattr(slot, "dtype", None)), cast(Value, slot))  # it refuses anything else
    return y
