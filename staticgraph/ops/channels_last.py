"""The arithmetic of convolutions, on images of [batch, *space, channels] and weights of [out, in / groups, *kernel].

Each is one matrix product over a strided view of patches. They are ops of their own so that a back end can claim them
after the transposes around them have cancelled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from staticgraph.ir.dims import Shape, check_shape
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Value
from staticgraph.ops.axes import BATCH_FIRST, SUMMED, AxisRule, Split
from staticgraph.ops.gathering import require_positive
from staticgraph.ops.inference import expect
from staticgraph.ops.products import MATMUL, as_rows
from staticgraph.ops.registry import OpDef, composite, per_input
from staticgraph.ops.shapes import flip, pad_with_zeros
from staticgraph.ops.views import SLICE, UNSLICE, WINDOWS, move_axis, with_axes, with_shape


def _both_batches(result_axis: int) -> AxisRule:
    return AxisRule(lambda op: [Split((0, 0), (result_axis,))] if op.operands[0].shape[0] != 1 else [])


BOTH_BATCHES = _both_batches(0)  # of an image and a cotangent


def _product(name: str, axes: AxisRule, flops: Callable[[Op], int], **fields: Any) -> Callable[..., OpDef]:
    return composite(name, axes=axes, flops=flops, linear_in=((0,), (1,)), is_costly=True, **fields)


def _flops(image: Value, weight: Value) -> int:
    """Each position of the convolution's result, or of its cotangent, meets the whole weight."""
    return 2 * math.prod(image.shape[:-1]) * weight.size


def check_rank(stride: Shape, *values: Value) -> None:
    expect(all(value.ndim == len(stride) + 2 for value in values), f"{len(stride)} spatial axes", *values)


def padded_image(image: Value, padding: Shape) -> Value:
    """With (before, after) zeros along each spatial axis, once a run has found that it has elements of its own."""
    padded = pad_with_zeros(image, [(0, 0), *map(check_shape, padding), (0, 0)])
    sizes = [size for size, new in zip(image.shape, padded.shape) if size != new]  # `windows` checks the rest
    return require_positive(padded, sizes, "expected an input with elements along each spatial axis")


def _patches(x: Value, kernel: Shape, stride: Shape, dilation: Shape, groups: int) -> Value:
    """From [N, *space, C] to [N, *positions, K], or to [groups, N, *positions, K], where K runs over (*kernel, C)."""
    rank, width = len(kernel), x.shape[-1] // groups
    if groups > 1:
        x = move_axis(with_shape(x, (*x.shape[:-1], groups, width)), -2, 0)
    channels = x.ndim - 1
    windows = WINDOWS(x, axes=tuple(range(channels - rank, channels)), sizes=kernel, strides=stride, dilations=dilation)
    return with_shape(move_axis(windows, channels, -1), (*windows.shape[:channels], math.prod(kernel) * width))


def _group_rows(x: Value) -> Value:
    return with_shape(x, (x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]))


def _split_outputs(weight: Value, groups: int) -> Value:
    return with_shape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))


def _correlate(x: Value, filters: Value, stride: Shape, dilation: Shape) -> Value:
    """[N, *space, C] with filters of [groups, *kernel, in, out] gives [N, *positions, groups * out]."""
    groups, *kernel, _, outputs = filters.shape
    patches = _patches(x, tuple(kernel), stride, dilation, groups)
    if groups == 1:
        return MATMUL(patches, with_shape(filters, (patches.shape[-1], outputs)))
    product = MATMUL(_group_rows(patches), with_shape(filters, (groups, patches.shape[-1], outputs)))
    return with_shape(move_axis(product, 0, 1), (*patches.shape[1:-1], groups * outputs))


_GRADIENT = per_input(
    lambda g, out, x, weight, **attrs: with_shape(INPUT_GRADIENT(g, weight, size=x.shape[1:-1], **attrs), x.shape),
    lambda g, out, x, weight, **attrs: WEIGHT_GRADIENT(x, g, shape=weight.shape, **attrs),
)


@_product("channels_last_conv", BATCH_FIRST, lambda op: _flops(op.outputs[0], op.operands[1]), gradient=_GRADIENT)
def CONVOLUTION(x: Value, weight: Value, stride: Shape, padding: Shape, dilation: Shape, groups: int) -> Value:
    check_rank(stride, x, weight)
    filters = with_axes(_split_outputs(weight, groups), [0, *range(3, x.ndim + 1), 2, 1])
    return _correlate(padded_image(x, padding), filters, stride, dilation)


@_product("channels_last_conv_weight_grad", _both_batches(SUMMED), lambda op: _flops(op.operands[1], op.outputs[0]))
def WEIGHT_GRADIENT(
    x: Value, g: Value, shape: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Value:
    check_rank(stride, x, g)
    (outputs, inputs), kernel = shape[:2], shape[2:]
    patches, rows = _patches(padded_image(x, padding), kernel, stride, dilation, groups), as_rows(g)
    if groups == 1:
        product = MATMUL(as_rows(patches).mT, rows)
    else:
        rows = move_axis(with_shape(rows, (rows.shape[0], groups, outputs // groups)), 1, 0)
        product = MATMUL(_group_rows(patches).mT, rows)
    filters, rank = with_shape(product, (groups, *kernel, inputs, outputs // groups)), len(kernel)
    return with_shape(with_axes(filters, [0, rank + 2, rank + 1, *range(1, rank + 1)]), shape)


@_product("channels_last_conv_input_grad", BATCH_FIRST, lambda op: _flops(*op.operands))
def INPUT_GRADIENT(
    g: Value, weight: Value, size: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Value:
    """The cotangent, spread out by the stride and padded, convolved with the flipped weight."""
    check_rank(stride, g, weight)
    is_depthwise = groups > 1 and weight.shape[1] == 1  # its phases would make products too thin to gain anything
    if max(stride) > 1 and max(dilation) == 1 and not is_depthwise:
        return _input_grad_by_phase(g, weight, size, stride, padding, groups)
    rank, batch, channels = len(size), g.shape[0], g.shape[-1]
    reach = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:])]
    # Padding wider than the kernel's reach calls for a margin that is cut off again.
    margins = [(max(before - r, 0), max(after - r, 0)) for (before, after), r in zip(padding, reach)]
    starts = [max(r - before, 0) for (before, _), r in zip(padding, reach)]
    needed = (batch, *(n + r for n, r in zip(size, reach)), channels)
    whole = (batch, *(a + n + b for n, (a, b) in zip(needed[1:], margins)), channels)
    g = UNSLICE(g, starts=(0, *starts, 0), steps=(1, *stride, 1), shape=whole)
    if whole != needed:
        g = SLICE(g, starts=(0, *(a for a, _ in margins), 0), steps=(1,) * g.ndim, sizes=needed)
    taps = range(3, rank + 3)
    filters = with_axes(flip(_split_outputs(weight, groups), taps), [0, *taps, 1, 2])
    return _correlate(g, filters, (1,) * rank, dilation)


def _input_grad_by_phase(g: Value, weight: Value, size: Shape, stride: Shape, padding: Shape, groups: int) -> Value:
    """A strided input gradient that does not multiply the zeros between the cotangent's elements.

    Position `j * stride + p` of the padded input meets only the taps `p::stride`. So each phase `p` becomes a
    channel of a gradient with stride 1, and those channels are then interleaved.
    """
    rank, (outputs, inputs, *kernel) = len(size), weight.shape
    phases = [min(k, s) for k, s in zip(kernel, stride)]  # any others meet no tap
    taps = [-(-k // s) for k, s in zip(kernel, stride)]
    rows = [(before + n + after + s - 1) // s for n, (before, after), s in zip(size, padding, stride)]
    weight = pad_with_zeros(weight, [(0, 0), (0, 0), *((0, t * p - k) for t, p, k in zip(taps, phases, kernel))])
    weight = with_shape(weight, (outputs, inputs, *_interleaved(taps, phases)))
    weight = with_axes(weight, [0, *range(3, weight.ndim, 2), 1, *range(2, weight.ndim, 2)])
    weight = with_shape(weight, (outputs, math.prod(phases) * inputs, *taps))
    ones = (1,) * rank
    y = INPUT_GRADIENT(g, weight, size=tuple(rows), stride=ones, padding=((0, 0),) * rank, dilation=ones, groups=groups)
    batch, channels = y.shape[0], groups * inputs
    y = with_shape(y, (batch, *rows, groups, *phases, inputs))
    y = with_axes(y, [0, *_interleaved(range(1, rank + 1), range(rank + 2, 2 * rank + 2)), rank + 1, 2 * rank + 2])
    gaps = _interleaved([(0, 0)] * rank, [(0, s - p) for s, p in zip(stride, phases)])
    y = pad_with_zeros(y, [(0, 0), *gaps, (0, 0), (0, 0)])
    y = with_shape(y, (batch, *(n * s for n, s in zip(rows, stride)), channels))
    starts = (0, *(before for before, _ in padding), 0)
    return SLICE(y, starts=starts, steps=(1,) * y.ndim, sizes=(batch, *size, channels))


def _interleaved(first: Iterable[Any], second: Iterable[Any]) -> list[Any]:
    return [item for pair in zip(first, second) for item in pair]
